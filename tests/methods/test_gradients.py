"""Checks of the meta-gradient that need no second implementation."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from zoo import MODULES, WAYS, Net, assert_close, episodes_of, gradient_of, images, linear, make, vectors

import flatshot as fs
from flatshot.methods import ASAM, GSAM, SAGM, SAM


def learner_for(module, name, *, norm="support", path="tuned", **settings):
    model, episodes = make(module)
    method = fs.method(name, **{"inner_steps": 2} | settings)
    return fs.Learner(model, method, norm=norm, engine=fs.Engine(path)), episodes


@pytest.mark.parametrize("module", MODULES)
def test_finite_differences_confirm_it_and_not_the_first_order_one(module):
    learner, episodes = learner_for(module, "maml", inner="sagm", co_learner=0.5)
    parameters = [parameter for parameter in learner.parameters() if parameter.requires_grad]
    theta = nn.utils.parameters_to_vector(parameters).detach()
    line = F.normalize(torch.randn_like(theta), dim=0)

    def loss_at(distance):
        nn.utils.vector_to_parameters(theta + distance * line, parameters)
        return learner.outer_loss(episodes)

    slope = (loss_at(1e-6) - loss_at(-1e-6)) / 2e-6
    loss_at(0)
    assert_close(gradient_of(learner, episodes) @ line, slope, tolerance=1e-7)
    first_order = gradient_of(*learner_for(module, "fomaml", inner="sagm", co_learner=0.5))
    assert abs(first_order @ line - slope) > 1e-5


@pytest.mark.parametrize("module", ["conv-blocks", "dropout"])
def test_dgs_maml_without_offsets_and_cml_without_weight_are_maml(module):
    maml = gradient_of(*learner_for(module, "maml"))
    assert_close(gradient_of(*learner_for(module, "dgs-maml", alpha=0, delta=0)), maml, tolerance=1e-12)
    cml = gradient_of(*learner_for(module, "cml", co_learner=0))
    assert_close(cml[: len(maml)], maml, tolerance=1e-12)
    assert not cml[len(maml) :].any()


def test_dgs_maml_without_delta_is_not_sharp_maml_until_the_clean_gradient_goes():
    sharp = gradient_of(*learner_for("mlp", "sharp-maml"))
    assert (gradient_of(*learner_for("mlp", "dgs-maml", delta=0)) - sharp).norm() > 1e-4
    assert_close(gradient_of(*learner_for("mlp", "dgs-maml", delta=0, clean=0)), sharp)


@pytest.mark.parametrize("direction", [SAM(), ASAM(), GSAM(), SAGM()])
@pytest.mark.parametrize("scale", [0, 1e-22])
def test_a_vanishing_gradient_gives_a_finite_meta_gradient(direction, scale):
    model = nn.Linear(1, 1)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    x = torch.ones(2, 3, 1)
    learner = fs.Learner(model, fs.method("maml", inner=direction, outer="plain"), engine=fs.Engine("plain"))
    assert gradient_of(learner, fs.Episodes(x, scale * x, x, x)).isfinite().all()
    assert not direction.offset(torch.zeros(2, 3), torch.ones(2, 3), torch.tensor([True, False, False])).any()


@pytest.mark.parametrize("module", ["batch-norm", "conv-blocks", "used-twice"])
@pytest.mark.parametrize(("norm", "independent"), [("support", True), ("running", True), ("transductive", False)])
def test_only_transductive_predictions_depend_on_the_other_queries(module, norm, independent):
    learner, episodes = learner_for(module, "dgs-maml", norm=norm, co_learner=1.0)
    few = slice(1, 2 if independent else 3)
    apart = dataclasses.replace(episodes, query_x=episodes.query_x[:, few], query_y=episodes.query_y[:, few])
    for head in ("head", "co-learner"):
        gap = (learner(episodes, predict_with=head)[:, few] - learner(apart, predict_with=head)).abs().max()
        assert gap < 1e-12 if independent else gap > 1e-3


@pytest.mark.parametrize("norm", ["support", "transductive"])
@pytest.mark.parametrize(
    ("module", "method", "loss"),
    [
        ("conv-blocks", "maml", None),
        ("batch-norm", "proto-maml", None),
        ("batch-norm", "cml", nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0]).double())),
    ],
)
def test_padding_is_as_good_as_absent(module, method, loss, norm):
    model, episodes = make(module)
    learner = fs.Learner(model, fs.method(method, inner_steps=2), norm=norm, loss=loss)
    kept = [(torch.tensor([1, 2, 3, 5]), torch.arange(5)), (torch.arange(6), torch.tensor([2, 3, 4]))] * 2
    masks = [torch.zeros(y.shape, dtype=torch.bool) for y in (episodes.support_y, episodes.query_y)]
    unpadded = []
    for task, (support, query) in enumerate(kept[:3]):
        masks[0][task, support] = masks[1][task, query] = True
        x, y, query_x, query_y = (*episodes[task : task + 1].support[:2], *episodes[task : task + 1].query[:2])
        unpadded.append(fs.Episodes(x[:, support], y[:, support], query_x[:, query], query_y[:, query]))
    padded = fs.Episodes(*episodes.support[:2], *episodes.query[:2], *masks)
    for examples in (padded.support, padded.query):
        examples.x[~examples.mask], examples.y[~examples.mask] = torch.nan, -1

    gradient, scores = gradient_of(learner, padded), learner.evaluate(padded).scores
    learner.engine = fs.Engine("plain")
    assert_close(gradient, sum(gradient_of(learner, one) for one in unpadded) / 3)
    assert_close(scores, torch.cat([learner.evaluate(one).scores for one in unpadded]))


def test_context_is_shared_by_the_tasks():
    class LookUp(Net):
        def forward(self, rows, table):
            return super().forward(table[rows])

    table, episodes = vectors(9), episodes_of(lambda *leading: torch.randint(9, leading))
    looking_up, direct = LookUp(linear(), nn.Tanh()).double(), Net(linear(), nn.Tanh()).double()
    direct.load_state_dict(looking_up.state_dict())
    looked_up = fs.Episodes(table[episodes.support_x], episodes.support_y, table[episodes.query_x], episodes.query_y)
    assert_close(
        gradient_of(fs.Learner(looking_up), dataclasses.replace(episodes, context=table)),
        gradient_of(fs.Learner(direct), looked_up),
    )


def test_the_co_learner_goes_through_what_follows_the_head():
    model, episodes = make("mlp")
    expected = gradient_of(fs.Learner(model, "cml"), episodes)
    assert_close(
        gradient_of(fs.Learner(nn.Sequential(model, nn.LogSoftmax(1)), "cml", loss=F.nll_loss), episodes), expected
    )


def test_a_column_of_outputs_is_not_broadcast_against_flat_targets():
    model, x, y = fs.models.mlp().double(), torch.randn(2, 6, 1).double(), torch.randn(2, 6).double()
    learner = fs.Learner(model, fs.method("maml", inner_lr=0.01), loss=F.mse_loss)
    flat, column = fs.Episodes(x, y, x, y), fs.Episodes(x, y[..., None], x, y[..., None])
    assert_close(gradient_of(learner, flat), gradient_of(learner, column))
    assert learner.evaluate(flat).mse == pytest.approx(learner.evaluate(column).mse)


@pytest.mark.parametrize("norm", ["support", "transductive"])
def test_conv4_with_the_papers_co_learner_is_the_same_on_every_path(norm):
    episodes = episodes_of(lambda *leading: torch.rand(*leading, 1, 17, 19).double(), shots=1)
    model = fs.models.conv4(1, (17, 19), WAYS, width=10).double()
    method = fs.method("dgs-maml", inner_steps=1, co_learner=1.0)
    tuned, plain = (fs.Learner(model, method, norm=norm, engine=fs.Engine(path)) for path in ("tuned", "plain"))
    assert_close(gradient_of(tuned, episodes), gradient_of(plain, episodes))


def test_a_first_block_in_slices_is_the_same(monkeypatch):
    monkeypatch.setattr("flatshot.engine.kernels.fusion._SLICE_BYTES", 4000)
    model, episodes = make("conv-blocks")[0], episodes_of(images, queries=7)
    tuned, plain = (fs.Learner(model, "maml", engine=fs.Engine(path)) for path in ("tuned", "plain"))
    assert_close(gradient_of(tuned, episodes), gradient_of(plain, episodes))
