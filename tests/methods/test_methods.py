"""What defines each method, and how methods are composed."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from zoo import assert_close, gradient_of, make, vectors

import flatshot as fs
from flatshot.methods import METHODS, SAGM, SAM, Method
from flatshot.methods.adaptable import Adaptable
from flatshot.methods.adaptation import AfterAdapting


def learner_for(name, module="batch-norm", **settings):
    model, episodes = make(module)
    return fs.Learner(model, fs.method(name, **settings), engine=fs.Engine("plain")), episodes


def adapted(learner, episodes, steps=None):
    """Each task's weights after the inner loop, by name."""
    problem, workload, theta = Adaptable.of(learner).prepare(episodes, training=False)
    rows = workload.rows(AfterAdapting(problem, learner.method.inner_steps if steps is None else steps, None), theta)
    return problem.partition.adapted.unflatten(rows[0]) | problem.partition.shared.unflatten(rows[1])


@pytest.mark.parametrize(
    ("name", "settings", "moves"),
    [
        ("boil", {}, {"body.0.weight", "body.1.weight"}),
        ("anil", {}, {"head.weight"}),
        ("cavia", {}, set()),
        ("cml", {}, {"body.0.weight", "body.1.weight", "head.weight"}),
        ("cl", {}, {"body.0.weight", "body.1.weight", "head.weight", "co_learner.weight"}),
        ("maml", {"adapts": "no-norm"}, {"body.0.weight", "head.weight"}),
        ("boil", {"inner": "sagm", "co_learner": 1}, {"body.0.weight", "body.1.weight"}),
    ],
)
def test_the_rest_stays_bit_identical_in_the_inner_loop_but_is_meta_learned(name, settings, moves):
    learner, episodes = learner_for(name, **settings)
    after = adapted(learner, episodes)
    learner.backward(episodes)
    for key, before in learner.meta_model.named_parameters():
        should_move = key.removeprefix("model.").replace("bias", "weight") in moves
        if key != "model.body.0.bias":  # The norm cancels it.
            assert (after[key] != before).any() == should_move, key
            assert before.grad.any(), key


def test_cavias_context_starts_at_zero_and_has_the_papers_size():
    learner, episodes = learner_for("cavia")
    learner.step(episodes)
    assert not adapted(learner, episodes, steps=0)["context.vector"].any()
    assert adapted(learner, episodes)["context.vector"].count_nonzero() == 3 * 5
    context = fs.Learner(fs.models.conv4(), "cavia").meta_model.context
    assert (context.site, len(context.vector)) == ("block3.norm", 100)


def test_imaml_matches_the_closed_form_on_a_quadratic():
    model, proximal = nn.Linear(4, 1, bias=False).double(), 3.0
    episodes = fs.Episodes(vectors(1, 8), vectors(1, 8)[..., 0], vectors(1, 6), vectors(1, 6)[..., 0])
    method = fs.method("imaml", proximal=proximal, inner_lr=0.1, inner_steps=100, cg_steps=6)
    (x, y, query_x, query_y), theta = (
        (each[0] for each in (*episodes.support[:2], *episodes.query[:2])),
        model.weight[0],
    )
    best = torch.linalg.solve(2 * x.T @ x / 8 + proximal * torch.eye(4), 2 * x.T @ y / 8 + proximal * theta)
    (expected,) = torch.autograd.grad(F.mse_loss(query_x @ best, query_y), model.weight)
    assert_close(gradient_of(fs.Learner(model, method), episodes), expected[0])


def test_reptiles_step_is_the_mean_displacement_and_reads_no_query():
    learner, episodes = learner_for("reptile", "mlp", inner_lr=0.01)
    after = adapted(learner, episodes)
    learner.step(dataclasses.replace(episodes, query_x=torch.full_like(episodes.query_x, torch.nan)))
    for name, parameter in learner.meta_model.named_parameters():
        assert_close(parameter.detach(), after[name].mean(0))


def test_reptile_on_one_task_at_a_time_is_one_adam_that_never_restarts():
    learner, episodes = learner_for("reptile", "mlp", inner_lr=0.01, minibatch=100)
    model = copy.deepcopy(learner.model)
    adam = torch.optim.Adam(model.parameters(), lr=0.01, betas=(0.0, 0.999))
    for task in range(len(episodes)):
        learner.step(episodes[task : task + 1])
        for _ in range(learner.method.inner_steps):
            adam.zero_grad()
            F.cross_entropy(model(episodes.support_x[task]), episodes.support_y[task]).backward()
            adam.step()
    for ours, theirs in zip(learner.model.parameters(), model.parameters(), strict=True):
        assert_close(ours.detach(), theirs.detach())


@pytest.mark.parametrize(("name", "shape"), [("meta-sgd", (43,)), ("maml++", (5, 4))])
def test_rates_start_at_the_inner_rate_and_are_learned(name, shape):
    learner, episodes = learner_for(name, inner_lr=0.2)
    assert_close(learner.meta_model.parts.rates.learned.detach(), torch.full(shape, 0.2, dtype=torch.float64))
    learner.step(episodes)
    assert (learner.meta_model.parts.rates.learned != 0.2).float().mean() > 0.7


@pytest.mark.parametrize("name", ["meta-curvature", "alfa"])
def test_a_learned_rule_starts_as_maml(name):
    (learner, episodes), (maml, _) = learner_for(name), learner_for("maml")
    assert_close(learner(episodes), maml(episodes))


def test_meta_curvature_gives_a_long_axis_a_diagonal_matrix():
    (whole, episodes), (capped, _) = learner_for("meta-curvature"), learner_for("meta-curvature", largest_matrix=3)
    for matrix, kept in zip(*(each.meta_model.parts.parameters() for each in (whole, capped)), strict=True):
        kept.data.uniform_()
        matrix.data = kept.data if kept.shape == matrix.shape else kept.data.diag()
    assert max(tensor.numel() for tensor in capped.meta_model.parts.parameters()) == 3 * 3
    assert_close(capped(episodes), whole(episodes))


def test_maml_plus_plus_anneals_its_loss_to_the_last_step():
    learner, episodes = learner_for("maml++", inner_steps=2, multi_step=10)
    first, last = (
        F.cross_entropy(learner(episodes, inner_steps=steps).flatten(0, 1), episodes.query_y.flatten())
        for steps in (1, 2)
    )
    for learner.steps_taken, share in ((0, 0.5), (5, 0.25), (10, 0)):
        assert_close(learner.outer_loss(episodes), share * first + (1 - share) * last)
    assert learner.meta_model.step_norms.shape == (1, 8)


def test_proto_maml_starts_as_protonet_with_any_number_of_classes():
    labels = torch.arange(7).repeat(2, 2)
    episodes = fs.Episodes(vectors(2, 14), labels, vectors(2, 14), labels)
    proto_maml, protonet = learner_for("proto-maml", rates="per-weight")[0], learner_for("protonet")[0]
    assert_close(proto_maml(episodes, inner_steps=0).softmax(2), protonet(episodes).softmax(2))
    assert proto_maml.backward(episodes) != protonet.backward(episodes)


@pytest.mark.parametrize("name", ["protonet", "matchingnet", "proto-maml", "r2d2"])
def test_a_class_with_no_example_is_never_predicted(name):
    learner, episodes = learner_for(name)
    without = dataclasses.replace(episodes, support_mask=episodes.support_y != 1, query_mask=episodes.query_y != 1)
    assert not learner(without).softmax(2)[..., 1].any()
    assert learner.backward(without).isfinite()


def test_a_level_can_be_set_alone():
    method = fs.method("dgs-maml", alpha=0.1, outer_alpha=0.2, inner_delta=2)
    assert (method.inner, method.outer) == (SAGM(0.1, 2), SAGM(0.2, 0.01))
    fork = fs.method("dgs-maml", inner_clean=0, outer="sam")
    assert (fork.inner, fork.outer) == (SAGM(clean=0), SAM())


@pytest.mark.parametrize("name", METHODS)
def test_a_method_survives_json(name):
    assert Method.from_json(fs.method(name).to_json()) == fs.method(name)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("dgsmaml", {}, "did you mean 'dgs-maml'"),
        ("maml", {"iner_lr": 1}, "did you mean 'inner_lr'"),
        ("maml", {"inner": "sagn"}, "did you mean 'sagm'"),
        ("maml", {"inner_lr": -0.1}, "inner_lr must be"),
        ("maml", {"inner_steps": 1.5}, "inner_steps must be a whole number"),
        ("dgs-maml", {"alpha": float("nan")}, "alpha must be"),
        ("cml", {"co_learner": -1}, "co_learner must be"),
        ("sharp-maml", {"delta": 0.1}, "no use for delta"),
        ("protonet", {"inner": "sam"}, "no inner loop"),
        ("protonet", {"co_learner": 1}, "nothing adapts"),
        ("reptile", {"co_learner": 1}, "Reptile has none"),
        ("imaml", {"rates": "per-step"}, "does not differentiate the inner steps"),
        ("imaml", {"first_order": True}, "second-order by definition"),
        ("r2d2", {"inner": "sagm"}, "no inner loop, so inner='sagm' does not apply"),
        ("r2d2", {"clip": 1.0}, "no inner loop, so clip=1.0 does not apply"),
        ("r2d2", {"co_learner": 1}, "nothing adapts"),
        ("r2d2", {"penalty": 0}, "penalty must be above 0"),
        ("r2d2", {"scale": -1}, "scale must be above 0"),
        ("metal", {"first_order": True}, "first_order holds constant"),
        *((name, {"solver": "reptile"}, "does not differentiate") for name in ("meta-curvature", "alfa", "metal")),
    ],
)
def test_what_means_nothing_is_refused_with_the_reason(name, settings, message):
    with pytest.raises(fs.FlatshotError, match=message):
        fs.method(name, **settings)


def test_a_layer_that_never_runs_is_not_taken_for_the_head_and_cannot_be_named():
    model, episodes = make("mlp")
    expected = gradient_of(fs.Learner(model, "anil"), episodes)
    model.spare = nn.Linear(4, 3).double()
    assert_close(gradient_of(fs.Learner(model, "anil"), episodes)[: len(expected)], expected)
    with pytest.raises(fs.FlatshotError, match=r"'spare' never runs.*head="):
        fs.Learner(model, "anil", head="spare").backward(episodes)
