"""A model trains as it would in ordinary training: its layers keep their state, and no gradient is dropped."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from zoo import WAYS, WIDTH, Apply, Net, assert_close, episodes_of, gradient_of, images, linear, make, vectors

import flatshot as fs

ONE_STEP = fs.method("maml", inner_steps=1, inner_lr=0.3)
PATHS = ["tuned", "plain"]


def by_hand(model, episodes, criterion=F.cross_entropy):
    """One step of MAML in ordinary autograd, on copies of whatever the model writes to."""
    theta, total = dict(model.named_parameters()), 0

    def loss(weights, x, y):
        copies = {name: tensor.clone() for name, tensor in (*weights.items(), *model.named_buffers())}
        return criterion(functional_call(model, copies, x), y)

    for support_x, support_y, query_x, query_y in zip(*episodes.support[:2], *episodes.query[:2], strict=True):
        gradients = torch.autograd.grad(loss(theta, support_x, support_y), list(theta.values()), create_graph=True)
        adapted = {name: each - 0.3 * gradient for (name, each), gradient in zip(theta.items(), gradients, strict=True)}
        total = total + loss(adapted, query_x, query_y) / len(episodes)
    return torch.cat([each.flatten() for each in torch.autograd.grad(total, list(theta.values()))])


@pytest.mark.parametrize("normalise", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_goes_on_normalising(normalise):
    layer = normalise(nn.Linear(WIDTH, 16))
    learner = fs.Learner(Net(layer, nn.Tanh(), features=16).double(), ONE_STEP, outer_lr=0.03)
    episodes = episodes_of(vectors, 2)
    for _ in range(100):
        learner.step(episodes)
    layer(episodes.support_x[0])
    assert torch.linalg.matrix_norm(layer.weight, 2).item() == pytest.approx(1, abs=0.03)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.total = 0, torch.zeros((), dtype=torch.float64)
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        shifted = x - self.mean.clone() + self.calls / 10 + self.total.clone()
        if self.training:
            self.calls += 1
            self.total += 0.1
            self.mean.lerp_(x.detach().mean(0), 0.5)
        return shifted


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", ["maml", "dgs-cml", "reptile"])
def test_state_advances_once_an_outer_step_as_in_ordinary_training(name, path):
    body = Net(linear(), Counting(), nn.BatchNorm1d(WIDTH), nn.Tanh())
    model, episodes = nn.Sequential(body, nn.LogSoftmax(1)).double(), episodes_of(vectors, 2)
    ordinary, learner = copy.deepcopy(model), fs.Learner(model, fs.method(name, inner_steps=2), engine=fs.Engine(path))
    for _ in range(2):
        learner.backward(episodes), learner.evaluate(episodes), learner.outer_loss(episodes)
        ordinary(episodes.support_x[0])
    assert_close(model.state_dict(), ordinary.state_dict())
    assert (body.body[1].calls, float(body.body[1].total)) == (2, pytest.approx(0.2))


def test_a_predictor_stays_as_it_is_while_its_learners_layers_change():
    model, episodes = Net(linear(), Counting(), nn.Tanh()).double(), episodes_of(vectors, 1)
    learner = fs.Learner(model, ONE_STEP, engine=fs.Engine("plain"))
    predictor = learner.adapt(episodes.support_x[0], episodes.support_y[0])
    before = predictor.predict_proba(episodes.query_x[0])
    learner.step(episodes)
    model.head = nn.Identity()
    np.testing.assert_array_equal(predictor.predict_proba(episodes.query_x[0]), before)
    assert model.body[1].calls == 1 and isinstance(model.head, nn.Identity)


class Auxiliary(nn.Linear):
    def forward(self, x):
        outputs = super().forward(x)
        self.penalty = outputs.square().mean()
        self.kept[:] = [outputs.abs().mean()]
        return outputs


@pytest.mark.parametrize("path", PATHS)
def test_a_loss_reads_what_its_own_pass_left_in_the_model(path):
    layer = Auxiliary(WIDTH, WIDTH)
    model, episodes, layer.kept = Net(layer, nn.Tanh()).double(), episodes_of(vectors, 2), []

    def loss(outputs, y):
        return F.cross_entropy(outputs, y) + layer.penalty + layer.kept[0]

    learner = fs.Learner(model, ONE_STEP, loss=loss, engine=fs.Engine(path))
    first, second = gradient_of(learner, episodes), gradient_of(learner, episodes)
    assert_close([first, second], [by_hand(model, episodes, loss)] * 2)
    assert learner.loss.spec.kind == "classes"


def with_auxiliary_loss(method=ONE_STEP, **options):
    layer = Auxiliary(WIDTH, WIDTH)
    layer.kept, model = [], Net(layer, nn.Tanh()).double()
    return fs.Learner(model, method, loss=lambda outputs, y: F.cross_entropy(outputs, y) + layer.penalty, **options)


def test_a_copy_of_a_learner_has_the_auxiliary_loss_of_its_own_model():
    learner, episodes = with_auxiliary_loss(), episodes_of(vectors, 2)
    twin = copy.deepcopy(copy.deepcopy(learner))
    assert_close(gradient_of(twin, episodes), gradient_of(learner, episodes))


def test_padding_is_not_in_an_auxiliary_loss():
    learner, padded = with_auxiliary_loss(), episodes_of(vectors, 2)
    real = fs.Episodes(*(each[:, :4] for each in (*padded.support[:2], *padded.query[:2])))
    masks = {"support_mask": torch.arange(6).expand(2, -1) < 4, "query_mask": torch.arange(5).expand(2, -1) < 4}
    assert_close(gradient_of(learner, dataclasses.replace(padded, **masks)), gradient_of(learner, real))


@pytest.mark.parametrize("method", [ONE_STEP, "protonet"])
def test_terms_that_the_loss_uses_up_do_not_pile_up(method):
    layer = Apply(lambda x: layer.terms.append(x.square().mean()) or x)
    layer.terms, episodes = [], episodes_of(vectors, 2)

    def loss(outputs, y):
        total = F.cross_entropy(outputs, y) + sum(layer.terms)
        layer.terms.clear()
        return total

    learner = fs.Learner(Net(linear(), layer).double(), method, loss=loss)
    assert_close(gradient_of(learner, episodes), gradient_of(learner, episodes))
    assert not layer.terms


def test_a_loss_may_hold_the_model_and_penalise_its_gradient():
    class Penalised(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, outputs, y):
            loss = F.cross_entropy(outputs, y)
            return loss + torch.autograd.grad(loss, self.model.head.bias, create_graph=True)[0].square().sum()

    def written_out(outputs, y):
        return F.cross_entropy(outputs, y) + (outputs.softmax(1) - F.one_hot(y, WAYS)).mean(0).square().sum()

    model, episodes = make("mlp", tasks=2)
    learner = fs.Learner(model, ONE_STEP, loss=Penalised(model))
    assert_close(gradient_of(learner, episodes), by_hand(model, episodes, written_out))
    assert learner.evaluate(episodes).mean == pytest.approx(float(learner.outer_loss(episodes)))


class Caching(nn.Linear):
    def forward(self, x):
        weight = self.weight.tanh() if self.training else self.cache.setdefault("weight", self.weight.tanh())
        return x @ weight


@pytest.mark.parametrize("training", [True, False])
def test_a_cache_never_outlives_the_weights_that_filled_it(training):
    layer = Caching(WIDTH, WIDTH)
    model, episodes, layer.cache = Net(layer).double().train(training), episodes_of(vectors, 1), {}
    learner = fs.Learner(model, ONE_STEP, engine=fs.Engine("plain"))
    learner.step(episodes)
    cached = learner(episodes)
    layer.forward = lambda x: x @ layer.weight.tanh()
    assert_close(cached, learner(episodes))


def test_state_in_a_frozen_parameter_or_in_the_loss_advances_once_a_step():
    class Drifting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, outputs, y):
            self.calls += 1
            return self.calls.clone() * F.cross_entropy(outputs, y)

    layer = Apply(lambda x: x + layer.count.data.add_(1).clone())
    layer.count = nn.Parameter(torch.zeros(()), requires_grad=False)
    learner, episodes = fs.Learner(Net(linear(), layer).double(), ONE_STEP, loss=Drifting()), episodes_of(vectors, 2)
    learner.step(episodes), learner.step(episodes), learner.evaluate(episodes)
    assert layer.count == learner.loss.function.calls == 2


def test_a_batch_norm_with_its_own_forward_takes_its_training_branch():
    class Renorm(nn.BatchNorm1d):
        def forward(self, x):
            return self.weight * (x - (x.mean(0) if self.training else self.running_mean)) + self.bias

    model, episodes = Net(linear(), Renorm(WIDTH), nn.Tanh()).double(), episodes_of(vectors, 2)
    assert_close(gradient_of(fs.Learner(model, ONE_STEP, norm="transductive"), episodes), by_hand(model, episodes))


def test_a_frozen_network_outside_the_model_keeps_its_statistics():
    teacher = nn.BatchNorm1d(WAYS).double().requires_grad_(False).eval()
    model, episodes = nn.Sequential(make("mlp")[0], Apply(lambda x: teacher(x))), episodes_of(vectors, 2)

    def loss(outputs, y):
        return F.cross_entropy(teacher(outputs), y)

    assert_close(gradient_of(fs.Learner(model, ONE_STEP, loss=loss), episodes), by_hand(model, episodes, loss))


def test_a_model_that_differentiates_its_input_trains():
    class Force(nn.Sequential):
        def forward(self, x):
            x = x.detach().requires_grad_()
            return torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)[0]

    model, episodes = Force(linear(), nn.Tanh(), nn.Linear(WIDTH, 1, bias=False)).double(), episodes_of(vectors, 2)
    assert_close(gradient_of(fs.Learner(model, ONE_STEP), episodes), by_hand(model, episodes))


def test_stored_statistics_come_from_every_class_however_the_examples_are_ordered():
    y = torch.arange(5).repeat(1, 8)
    model, x = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 5)), y[..., None].float()
    learner = fs.Learner(model, ONE_STEP, engine=fs.Engine("plain"))
    for _ in range(40):
        learner.step(fs.Episodes(x, y, x, y))
    assert model[0].running_mean.item() == pytest.approx(2, abs=0.3)


def test_stored_statistics_follow_training_unless_they_are_in_use_or_the_step_fails():
    def trained(norm, spoilt=False):
        model = nn.Sequential(nn.BatchNorm1d(WIDTH, momentum=1.0), nn.Linear(WIDTH, WAYS)).double()
        learner = fs.Learner(model, ONE_STEP, norm=norm, engine=fs.Engine("plain"))
        if spoilt:
            with pytest.raises(fs.DivergedError):
                learner.step(dataclasses.replace(episodes, support_x=episodes.support_x * torch.nan))
        else:
            learner.step(episodes)
        return model[0].running_mean

    episodes = episodes_of(vectors)
    assert_close(trained("support"), episodes.support_x[0].mean(0))
    assert not trained("running").any() and not trained("support", spoilt=True).any()


class FrozenByHand(nn.Module):
    def __init__(self, like):
        super().__init__()
        self.weight, self.bias = like.weight, like.bias
        self.register_buffer("mean", like.running_mean)
        self.register_buffer("variance", like.running_var)

    def forward(self, x):
        return F.batch_norm(x, self.mean, self.variance, self.weight, self.bias, training=False)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("freeze", [nn.Module.eval, FrozenByHand])
def test_a_frozen_batch_norm_keeps_its_statistics_in_training_the_run_and_the_predictor(freeze, path, tmp_path):
    def build(freeze):
        model, _ = make("conv-blocks")
        model.body[0][1] = freeze(model.body[0][1])
        return model

    model, episodes = build(freeze), episodes_of(images, 2)
    expected, stored = by_hand(model, episodes), copy.deepcopy(model.body[0].state_dict())
    learner = fs.Learner(model, ONE_STEP, norm="transductive", engine=fs.Engine(path)).train()
    assert_close(gradient_of(learner, episodes), expected)
    assert_close(model.body[0].state_dict(), stored, tolerance=0)

    outputs = learner(episodes, norm="support")[0]
    learner.save(tmp_path / "run")
    loaded = fs.load(tmp_path / "run", model=build(freeze).train())
    assert_close(loaded(episodes, norm="support")[0], outputs)
    predictor = loaded.adapt(episodes.support_x[0], episodes.support_y[0])
    np.testing.assert_allclose(predictor.predict_proba(episodes.query_x[0]), outputs.softmax(1), atol=1e-9)


def test_calling_eval_later_freezes_nothing():
    model, episodes = make("batch-norm")
    learner = fs.Learner(model, ONE_STEP, engine=fs.Engine("plain"))
    expected = fs.Learner(copy.deepcopy(model), ONE_STEP, engine=fs.Engine("plain"))(episodes)
    assert_close(learner.eval()(episodes), expected)


@pytest.mark.parametrize("path", PATHS)
def test_a_parameter_in_a_loss_is_refused_unless_it_wants_no_gradient(path):
    model, episodes = make("mlp")
    scale = nn.Parameter(torch.ones(()), requires_grad=False)
    learner = fs.Learner(model, ONE_STEP, loss=lambda o, y: F.cross_entropy(o * scale, y), engine=fs.Engine(path))
    learner.step(episodes)
    scale.requires_grad_()
    with pytest.raises(fs.FlatshotError, match="would get no gradient"):
        learner.step(episodes)
    assert learner.evaluate(episodes).metric == "loss"


def test_an_encoder_before_the_episodes_is_refused():
    (model, episodes), encoder = make("mlp"), linear().double()
    encoded = dataclasses.replace(episodes, query_x=encoder(episodes.query_x))
    with pytest.raises(fs.FlatshotError, match="episodes require a gradient"):
        fs.Learner(model).step(encoded)
    assert not fs.Learner(model, engine=fs.Engine("plain"))(encoded).requires_grad


@pytest.mark.parametrize("role", ["solver", "inner", "outer"])
def test_a_parameter_in_a_part_of_the_method_is_refused(role, monkeypatch):
    monkeypatch.setattr(fs.methods.Solver, "kinds", dict(fs.methods.Solver.kinds))
    monkeypatch.setattr(fs.methods.Direction, "kinds", dict(fs.methods.Direction.kinds))
    rate = nn.Parameter(torch.tensor(0.1, dtype=torch.float64))

    class Learned(fs.methods.Solver):
        def adapt(self, loop):
            yield loop.start - rate * loop.gradient(loop.start, 0)

    class Scaled(fs.methods.Plain):
        def follow(self, gradient_at, weights, is_bias):
            return rate * gradient_at(weights)

    model, episodes = make("mlp")
    method = fs.method("maml", **{role: Learned() if role == "solver" else Scaled()})
    with pytest.raises(fs.FlatshotError, match="a part of the method reads a trainable tensor"):
        fs.Learner(model, method, engine=fs.Engine("plain")).step(episodes)


def test_a_head_that_is_replaced_trains_or_is_refused():
    def replaced(method=ONE_STEP, outputs=WAYS, **options):
        model, _ = make("mlp")
        learner = fs.Learner(model, method, engine=fs.Engine("plain"), **options)
        learner.step(episodes)
        model.head = nn.Linear(WIDTH, outputs).double()
        before = model.head.weight.clone()
        learner.step(episodes)
        return (model.head.weight - before).abs()

    episodes = episodes_of(vectors)
    assert_close(replaced(), torch.full((WAYS, WIDTH), 0.001).double(), tolerance=1e-6)  # Adam's first step.
    with pytest.raises(fs.FlatshotError, match=r"'model.head.weight' was added.*never train"):
        replaced(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1))
    with pytest.raises(fs.FlatshotError, match="make a new Learner"):
        replaced("meta-sgd", outputs=WAYS + 1)


def test_a_layer_that_is_unfrozen_is_refused_if_the_users_optimiser_lacks_it():
    model, episodes = make("frozen-and-unused")
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)
    learner = fs.Learner(model, ONE_STEP, optimizer=optimizer, engine=fs.Engine("plain"))
    weight = model.body[2].weight.requires_grad_()
    with pytest.raises(fs.FlatshotError, match=r"'model.body.2.weight'.*unfrozen"):
        learner.step(episodes)
    optimizer.add_param_group({"params": [weight]})
    expected = weight.detach().clone()
    learner.step(episodes)
    assert_close(weight.detach(), expected - 0.1 * weight.grad)


class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.odd, self.weight = nn.Parameter(torch.ones(1)), nn.Parameter(torch.randn(WIDTH // 2 + 1, 2))

    def forward(self, x):
        return self.odd * torch.fft.irfft(torch.fft.rfft(x) * torch.view_as_complex(self.weight), WIDTH)


@pytest.mark.parametrize("path", PATHS)
def test_a_real_pair_viewed_as_complex_trains(path):
    model, episodes = Net(linear(), Fourier(), nn.Tanh()).double(), episodes_of(vectors, 2)
    assert_close(gradient_of(fs.Learner(model, ONE_STEP, engine=fs.Engine(path)), episodes), by_hand(model, episodes))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("inplace", [False, True])
def test_hardsigmoid_trains_at_second_order(inplace, path):
    model, episodes = Net(linear(), Apply(lambda x: 4 * x), nn.Hardsigmoid(inplace)).double(), episodes_of(vectors, 2)
    ours = gradient_of(fs.Learner(model, ONE_STEP, engine=fs.Engine(path)), episodes)
    model.body[2] = Apply(lambda x: (x / 6 + 0.5).clamp(0, 1))
    assert_close(ours, by_hand(model, episodes))


def tokens(*leading):
    return torch.randint(7, (*leading, 3))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("options", [{"sparse": True}, {"max_norm": 1.0}, {"max_norm": 1.0, "padding_idx": 0}])
def test_embeddings_train_with_any_options(options, path):
    model, episodes = Net(nn.Embedding(7, WIDTH, **options), nn.Flatten(), features=12).double(), episodes_of(tokens, 2)
    ours = gradient_of(fs.Learner(model, ONE_STEP, engine=fs.Engine(path)), episodes)
    model.body[0].sparse = False
    assert_close(ours, by_hand(model, episodes), tolerance=1e-6)


@pytest.mark.parametrize("mode", ["mean", "sum", "max"])
@pytest.mark.parametrize("padding", [None, 0])
def test_a_bag_of_embeddings_gives_pytorchs_outputs_and_trains_at_second_order(mode, padding):
    bag = nn.EmbeddingBag(7, WIDTH, mode=mode, padding_idx=padding, sparse=mode != "max")
    model, episodes = Net(bag, nn.Tanh()).double(), episodes_of(tokens, 1)
    learner = fs.Learner(model, ONE_STEP, engine=fs.Engine("plain"))
    assert_close(learner(episodes, inner_steps=0)[0], model(episodes.query_x[0]))
    learner.backward(episodes)
    loss, bag.weight.data[1, 0] = learner.outer_loss(episodes), bag.weight.data[1, 0] + 1e-7
    assert_close((learner.outer_loss(episodes) - loss) / 1e-7, bag.weight.grad[1, 0], tolerance=1e-6)


@pytest.mark.parametrize("path", PATHS)
def test_the_users_own_autocast_changes_nothing(path):
    model, episodes = make("batch-norm")
    learner = fs.Learner(model.float(), fs.method("dgs-maml", inner_steps=1), engine=fs.Engine(path))
    with torch.autocast("cpu", torch.bfloat16):
        inside = gradient_of(learner, episodes), learner(episodes)
    assert_close(inside, (gradient_of(learner, episodes), learner(episodes)), tolerance=0)


@pytest.mark.parametrize(("precision", "expected"), [("full", "ieee"), ("bf16", "ieee"), ("tf32", "tf32")])
@pytest.mark.parametrize("users_choice", ["highest", "high"])
def test_tf32_is_on_only_when_chosen_and_the_users_switches_are_put_back(precision, expected, users_choice):
    def switches():
        backends = torch.backends
        return backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision, backends.cudnn.allow_tf32

    seen, (model, episodes) = set(), make("lstm")
    learner = fs.Learner(model, ONE_STEP, engine=fs.Engine("plain", precision))
    learner(episodes)
    model.head.register_forward_hook(lambda *_: seen.add(switches()))
    torch.set_float32_matmul_precision(users_choice)
    try:
        before = switches()
        learner.step(episodes), learner.evaluate(episodes)
        assert seen == {(expected, expected, expected == "tf32")}
        assert (switches(), torch.get_float32_matmul_precision()) == (before, users_choice)
    finally:
        torch.set_float32_matmul_precision("highest")
