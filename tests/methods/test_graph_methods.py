"""The GCN and the graph methods, against dense equations on the whole adjacency matrix."""

import dataclasses
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

import flatshot as fs
from flatshot.core import prng, seeds
from flatshot.datasets.graphs import Graph, LabelledGraph
from flatshot.engine.randomness import KeyedRandomness
from flatshot.experiments.recipes import recipe
from flatshot.experiments.setup import make_method
from flatshot.methods.graph import sample

NODES, FEATURES = 72, 20
PLAIN, TUNED = "plain", "tuned"


def splits(density=0.1):
    """Six classes that show in the features. The last node has no link."""
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(NODES) % 6
    x = torch.rand(NODES, FEATURES, generator=generator)
    x = x * (x > 1 - density) + F.one_hot(y, FEATURES)
    edges = torch.randint(NODES - 1, (2, 90), generator=generator)
    return fs.datasets.from_graph(LabelledGraph(x, edges, y), shots=2, queries=3)


def episodes_of(tasks=2, density=0.1):
    return splits(density).train.sample(tasks).to(dtype=torch.float64)


def learner_for(name, path=PLAIN, dropout=0.0, norm="support", **settings):
    torch.manual_seed(0)
    model = fs.models.gcn(FEATURES, 2, width=6, dropout=dropout).double()
    method = fs.method(name, **({} if name == "protonet" else {"inner_steps": 2, "inner_lr": 0.3}) | settings)
    return fs.Learner(model, method, norm=norm, engine=fs.Engine(path))


def adjacency_of(graph):
    links = torch.eye(NODES, dtype=torch.float64).index_put(tuple(graph.edges), torch.ones((), dtype=torch.float64))
    return links / links.sum(1, keepdim=True)


def linear(x, w, layer):
    return x @ w[f"{layer}.weight"].T + w[f"{layer}.bias"]


def encode(w, nodes, x, adjacency, subgraphs):
    def convolve(x, a):
        return linear(a @ (a @ x @ w["model.conv1.weight"] + w["model.conv1.bias"]).relu(), w, "model.conv2")

    if not subgraphs:
        return convolve(x, adjacency)[nodes]
    within_two_hops = (adjacency @ adjacency)[nodes] > 0
    return torch.stack([convolve(x[near], adjacency[near][:, near]).mean(0) for near in within_two_hops])


def direction_of(loss_at, w, names, matching, create_graph):
    def gradient(at):
        slopes = torch.autograd.grad(loss_at(at), [at[name] for name in names], create_graph=create_graph)
        return dict(zip(names, slopes, strict=True))

    clean = gradient(w)
    if not matching:
        return clean
    length = 0.05 / sum(g.square().sum() for g in clean.values()).sqrt() - 0.01
    perturbed = gradient(w | {name: w[name] + length * g for name, g in clean.items()})
    return {name: (clean[name] + perturbed[name]) / 2 for name in names}


def task_loss(w, method, graph, support, support_y, query, query_y):
    x, adjacency = graph.features, adjacency_of(graph)
    if method.name == "amm-gnn":
        x = x * (1 + 0.01 * linear(x[sample(support)].T, w, "reader.attention").T)

    def support_loss(w):
        features = encode(w, support, x, adjacency, method.name == "g-meta")
        return F.cross_entropy(linear(features, w, "model.head"), support_y)

    adapted = [name for name in w if name.startswith("model.")]
    for _ in range(method.inner_steps):
        direction = direction_of(support_loss, w, adapted, method.inner.kind == "sagm", not method.first_order)
        w = w | {name: w[name] - method.inner_lr * direction[name] for name in adapted}
    features = encode(w, query, x, adjacency, method.name == "g-meta")
    loss = F.cross_entropy(linear(features, w, "model.head"), query_y)
    if method.co_learner:
        co_prediction = linear(linear(features, w, "co_learner.0").relu(), w, "co_learner.2")
        loss = loss + method.co_learner * F.cross_entropy(co_prediction, query_y)
    return loss


def assert_matches_loop(learner, episodes):
    def outer_loss(w):
        tasks = zip(episodes.support_x, episodes.support_y, episodes.query_x, episodes.query_y, strict=True)
        return torch.stack([task_loss(w, learner.method, episodes.context, *task) for task in tasks]).mean()

    theta = dict(learner.meta_model.named_parameters())
    expected = direction_of(outer_loss, theta, list(theta), learner.method.outer.kind == "sagm", create_graph=False)
    torch.testing.assert_close(learner.backward(episodes), outer_loss(theta), rtol=0, atol=1e-8)
    torch.testing.assert_close({name: w.grad for name, w in theta.items()}, expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("co_learner", [None, 0.2])
@pytest.mark.parametrize("direction", ["plain", "sagm"])
@pytest.mark.parametrize("first_order", [True, False])
@pytest.mark.parametrize("name", ["g-meta", "amm-gnn", "maml"])
def test_the_meta_gradient_is_a_plain_loops(name, first_order, direction, co_learner):
    settings = {"first_order": first_order, "inner": direction, "outer": direction, "co_learner": co_learner}
    assert_matches_loop(learner_for(name, **settings), episodes_of())


@pytest.mark.parametrize("name", ["g-meta", "amm-gnn"])
def test_one_trace_serves_fields_of_every_size_and_dense_features(name, caplog):
    caplog.set_level("DEBUG", "flatshot")
    for episodes in (episodes_of(1), episodes_of(3, density=0.9)):
        learner = learner_for(name, TUNED, first_order=False, inner="sagm", outer="sagm", co_learner=0.2)
        assert_matches_loop(learner, episodes)
    assert "could not trace" not in caplog.text


@pytest.mark.parametrize("subgraphs", [False, True])
@pytest.mark.parametrize("dense_size", [0, 10**6])
def test_the_model_alone_is_the_dense_gcn(subgraphs, dense_size, monkeypatch):
    monkeypatch.setattr("flatshot.models.neighbourhoods._DENSE_SIZE", dense_size)
    learner, graph = learner_for("maml"), episodes_of().context
    w, nodes = dict(learner.meta_model.named_parameters()), torch.tensor([*range(NODES), 3, 3])
    expected = linear(encode(w, nodes, graph.features, adjacency_of(graph), subgraphs), w, "model.head")
    outputs = learner.model(nodes, graph, subgraphs=subgraphs), expected
    slopes = (torch.autograd.grad(each.square().sum(), learner.model.conv1.weight) for each in outputs)
    torch.testing.assert_close(*zip(outputs, slopes, strict=True), rtol=0, atol=1e-10)


def test_g_meta_reads_two_hops_and_no_further():
    model = learner_for("g-meta").model
    graph = Graph(torch.rand(6, FEATURES, dtype=torch.float64), torch.stack([torch.arange(5), torch.arange(1, 6)]))

    def hears(node):
        before = model(torch.tensor([0]), graph, subgraphs=True)
        graph.features[node] += 1
        return not torch.equal(model(torch.tensor([0]), graph, subgraphs=True), before)

    assert [hears(node) for node in range(6)] == [True, True, True, False, False, False]


def test_amm_gnn_with_no_attention_is_first_order_maml():
    learner, episodes = learner_for("amm-gnn"), episodes_of()
    unscaled = learner_for("fomaml")(episodes)
    assert not torch.allclose(learner(episodes), unscaled, rtol=0, atol=1e-6)
    for parameter in learner.meta_model.reader.parameters():
        parameter.data.zero_()
    torch.testing.assert_close(learner(episodes), unscaled, rtol=0, atol=1e-12)


def test_the_sample_depends_on_the_set_and_not_on_its_order():
    nodes = torch.arange(100, 130)
    assert len(set(sample(nodes).tolist()) & set(nodes.tolist())) == 10
    assert torch.equal(sample(nodes), sample(nodes.flip(0)))
    assert sample(nodes[:2]).unique(return_counts=True)[1].tolist() == [5, 5]


@pytest.mark.parametrize(
    ("name", "norm", "is_alone"),
    [
        ("g-meta", "support", True),
        ("amm-gnn", "support", True),
        ("amm-gnn", "running", True),
        ("amm-gnn", "transductive", False),
    ],
)
def test_only_transductive_looks_across_queries(name, norm, is_alone):
    learner, episodes = learner_for(name, norm=norm), episodes_of()
    fewer = dataclasses.replace(episodes, query_x=episodes.query_x[:, :2], query_y=episodes.query_y[:, :2])
    assert torch.allclose(learner(fewer), learner(episodes)[:, :2], rtol=0, atol=1e-12) == is_alone


@pytest.mark.parametrize("name", ["g-meta", "amm-gnn"])
def test_padding_is_never_read(name):
    episodes, outputs = episodes_of(), []
    mask = torch.tensor([True, True, True, False]).expand(2, -1)
    for filler in (0, 10**6):
        padded = dataclasses.replace(episodes, support_x=episodes.support_x.where(mask, filler), support_mask=mask)
        outputs.append(learner_for(name)(padded))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("stream", [None, 1])
@pytest.mark.parametrize("key", [0, -5, 2**63 - 1])
def test_what_the_host_draws_is_what_tensors_would(key, stream):
    """Stored runs were trained with those masks and samples."""
    with KeyedRandomness(torch.tensor(key), stream):
        seed = seeds.draw_seed(torch.ones(1))
    with KeyedRandomness(torch.tensor(key), stream):
        _, mask = torch.native_dropout(torch.ones(64), 0.5, True)
    assert f"{int(seed) % 2**64:064b}" == "".join(map(str, mask.int().tolist()))
    nodes = torch.arange(100, 130) + key % 7
    assert sample(nodes).equal(nodes[prng.derive(nodes.sum(), nodes).argsort()[:10]])


def test_dropout_keeps_the_mean():
    model, graph = learner_for("maml", dropout=0.3).model, episodes_of().context
    with torch.no_grad():
        draws = torch.stack([model(torch.arange(4), graph) for _ in range(400)])
        error = draws.mean(0) - model.eval()(torch.arange(4), graph)
    assert (error.abs() < 4 * draws.std(0) / 20).all()


@pytest.mark.parametrize("name", ["g-meta", "amm-gnn"])
def test_dropout_is_keyed_so_the_meta_gradient_is_the_losss_slope(name):
    learner, episodes = learner_for(name, TUNED, dropout=0.5, first_order=False), episodes_of(1)
    weight, line = learner.model.conv1.weight, torch.randn(FEATURES, 6, dtype=torch.float64)
    loss = learner.backward(episodes)
    assert learner.outer_loss(episodes) != loss, "the next step drops other units"
    plain, ends = learner_for(name, dropout=0.5), []
    for distance in (1e-6, -1e-6):
        plain.model.conv1.weight.data = weight.data + distance * line
        ends.append(plain.outer_loss(episodes))
    learner = learner_for(name, dropout=0.5, first_order=False)
    torch.manual_seed(1)
    torch.testing.assert_close(learner.backward(episodes), loss, rtol=0, atol=1e-12)
    torch.testing.assert_close(learner.model.conv1.weight.grad, weight.grad, rtol=0, atol=1e-10)
    assert float((ends[0] - ends[1]) / 2e-6) == pytest.approx(float((weight.grad * line).sum()), abs=1e-7)


@pytest.mark.parametrize("name", fs.methods.METHODS)
def test_every_method_trains_on_a_graph_from_its_recipe(name):
    steps = 0 if fs.method(name).is_metric else 2
    method = make_method(recipe("node", "citeseer", {"method": name}) | {"inner_steps": steps})
    learner = fs.Learner(fs.models.gcn(FEATURES, 2), method, engine=fs.Engine(PLAIN))
    before = learner.model.conv1.weight.clone()
    learner.fit(splits().train, 1, meta_batch=1)
    assert not torch.equal(learner.model.conv1.weight, before)


def test_a_saved_run_predicts_the_same(tmp_path):
    learner, episodes = learner_for("amm-gnn", subgraphs=True, co_learner=0.2), episodes_of()
    learner.step(episodes)
    learner.save(tmp_path / "run")
    assert torch.equal(fs.load(tmp_path / "run")(episodes), learner(episodes))


def test_a_graph_is_freed_with_its_data():
    graph = splits(density=0.9).train.context
    fs.models.gcn(FEATURES, 2)(torch.arange(3), graph)
    features = weakref.ref(graph.features)
    del graph
    gc.collect()
    assert features() is None


@pytest.mark.parametrize("name", ["g-meta", "amm-gnn"])
def test_a_graph_method_refuses_other_models_and_data(name):
    with pytest.raises(fs.FlatshotError, match=f"{name} changes how a GCN reads its graph"):
        fs.Learner(fs.models.mlp(), name)
    with pytest.raises(fs.FlatshotError, match="node numbers and their Graph"):
        learner_for(name).step(fs.datasets.load("sinusoid").train.sample(1))


def test_bad_graph_input_is_refused():
    model, graph, nodes = fs.models.gcn(FEATURES, 2), splits().train.context, torch.arange(2)
    with pytest.raises(fs.FlatshotError, match="from 0 to 71"):
        model(nodes - 1, graph)
    with pytest.raises(fs.FlatshotError, match="one or more"):
        model(nodes[:0], graph)
    with pytest.raises(fs.FlatshotError, match="reads 3 features, and the graph has 20"):
        fs.models.gcn(3, 2)(nodes, graph)
    with pytest.raises(fs.FlatshotError, match="detach"):
        model(nodes, graph._replace(features=graph.features.clone().requires_grad_()))
    with pytest.raises(fs.FlatshotError, match="Reptile"):
        fs.method("amm-gnn", solver="reptile")
