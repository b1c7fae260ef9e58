"""Each diagnostic on a case with a known answer. Most use least squares, where everything has a closed form."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn
from torch.distributions import Normal, kl_divergence
from zoo import assert_close, make

import flatshot as fs
from flatshot import analysis
from flatshot.analysis.bounds import largest_rate
from flatshot.datasets import Tasks
from flatshot.report.findings import TASKS, examine

RATE = 0.1


class LeastSquares:
    def __init__(self, name="maml", **settings):
        self.x, self.y, self.query_x, self.query_y = (torch.randn(8, width).double() for width in (5, 1, 5, 1))
        self.episodes = fs.Episodes(self.x[None], self.y[None], self.query_x[None], self.query_y[None])
        model = nn.Sequential(nn.Linear(5, 1, bias=False)).double()
        method = fs.method(name, inner_lr=RATE, inner_steps=1, **settings)
        self.learner, self.theta = fs.Learner(model, method, engine=fs.Engine("plain")), model[0].weight[0].detach()

    def adapt(self, w):
        return w - RATE * 2 * self.x.T @ (self.x @ w - self.y[:, 0]) / 8

    def query_loss(self, w):
        return F.mse_loss(self.query_x @ w, self.query_y[:, 0])

    def outer_loss(self, w):
        return self.query_loss(self.adapt(w))


@pytest.mark.parametrize("name", ["maml", "fomaml"])
def test_sharpness_and_curvature_of_a_quadratic(name):
    case = LeastSquares(name)
    gradient, hessian = torch.func.grad(case.outer_loss)(case.theta), torch.func.hessian(case.outer_loss)(case.theta)
    offset = 0.3 * gradient / gradient.norm()
    gap, cosine = analysis.sharpness(case.learner, case.episodes, alpha=0.3)
    assert gap == pytest.approx(float(gradient @ offset + offset @ hessian @ offset / 2))
    assert cosine == pytest.approx(float(F.cosine_similarity(gradient, gradient + hessian @ offset, dim=0)))

    curvature = analysis.curvature(case.learner, case.episodes, probes=200)
    assert curvature.top_eigenvalue == pytest.approx(float(torch.linalg.eigvalsh(hessian)[-1]), rel=1e-4)
    assert curvature.smoothness == curvature.top_eigenvalue
    assert abs(curvature.trace - hessian.trace()) < 1.5 * curvature.trace_ci95 < 0.2 * hessian.trace()


@pytest.mark.parametrize("delta", [0.02, 2.0])
def test_the_surrogate_gap_is_that_of_the_papers_equation_6(delta):
    case = LeastSquares()
    slope = torch.func.grad(case.outer_loss)
    gradient = slope(case.theta)
    perturbed = case.theta + 0.3 * gradient / gradient.norm() - delta * gradient
    gap, cosine = analysis.sharpness(case.learner, case.episodes, alpha=0.3, delta=delta)
    assert gap == pytest.approx(float(case.outer_loss(perturbed) - case.outer_loss(case.theta)))
    assert cosine == pytest.approx(float(F.cosine_similarity(gradient, slope(perturbed), dim=0)))


def test_the_report_measures_the_gap_at_the_runs_own_delta(tmp_path):
    data = fs.datasets.load("sinusoid")
    method = fs.method("dgs-maml", outer_delta=0.003, inner_lr=0.01, inner_steps=1)
    learner = fs.Learner(fs.models.mlp(width=4), method, engine=fs.Engine("plain"))
    learner.fit(data.train, steps=1)
    learner.save(tmp_path / "run")
    found, episodes = examine("run", tmp_path / "run", {"device": "cpu"}), data.val.sample(TASKS, seed=learner.seed)
    assert found.results["sharpness"] == pytest.approx(analysis.sharpness(learner, episodes, delta=0.003))
    assert found.results["gap_without_delta"] == pytest.approx(analysis.sharpness(learner, episodes).surrogate_gap)


def test_curvature_of_a_relu_network_in_float32_is_that_of_its_exact_hessian():
    model, episodes = fs.models.mlp(width=3), fs.datasets.load("sinusoid").train.sample(1)
    names, shapes = zip(*((name, each.shape) for name, each in model.named_parameters()), strict=True)

    def loss(flat, examples):
        pieces = flat.split([shape.numel() for shape in shapes])
        weights = {name: piece.view(shape) for name, piece, shape in zip(names, pieces, shapes, strict=True)}
        return F.mse_loss(torch.func.functional_call(model, weights, examples.x[0].double()), examples.y[0].double())

    def outer_loss(flat):
        return loss(flat - 0.01 * torch.func.grad(loss)(flat, episodes.support), episodes.query)

    hessian = torch.func.jacrev(torch.func.grad(outer_loss))(
        nn.utils.parameters_to_vector(model.parameters()).detach().double()
    )
    learner = fs.Learner(model, fs.method("maml", inner_lr=0.01, inner_steps=1), engine=fs.Engine("plain"))
    curvature, eigenvalues = analysis.curvature(learner, episodes), torch.linalg.eigvalsh(hessian)
    assert curvature.top_eigenvalue == pytest.approx(float(eigenvalues[-1]), rel=1e-3)
    assert curvature.smoothness == pytest.approx(float(eigenvalues.abs().max()), rel=1e-3)


def test_the_landscape_and_the_scores_of_a_line():
    x = torch.tensor([[[1.0], [2.0]]])
    model, episodes = nn.Linear(1, 1, bias=False), fs.Episodes(x, 3 * x, x, 3 * x)
    nn.init.ones_(model.weight)
    learner = fs.Learner(model, fs.method("maml", inner_lr=0.1, inner_steps=1), engine=fs.Engine("plain"))
    # The loss is 2.5 (w − 3)², and each step halves the way to 3.
    slices = analysis.landscape(learner, episodes, [-0.5, 0, 0.5])
    assert sorted(slices.before) == pytest.approx([2.5 * (w - 3) ** 2 for w in (1.5, 1, 0.5)])
    assert sorted(slices.after) == pytest.approx([2.5 * (w - 3) ** 2 for w in (3, 2, 1)], abs=1e-6)
    scores = analysis.score_by_inner_steps(learner, episodes, steps=(0, 1, 2))
    assert {steps: score.mse for steps, score in scores.items()} == pytest.approx({0: 10, 1: 2.5, 2: 0.625})


def test_cka_is_one_where_nothing_adapts_and_follows_its_formula_elsewhere():
    model, episodes = make("mlp", tasks=1)
    learner = fs.Learner(model, fs.method("anil", inner_lr=1.0))
    before, after = (learner(episodes, inner_steps=steps)[0] for steps in (0, 5))
    before, after = before - before.mean(0), after - after.mean(0)
    expected = (before.T @ after).norm() ** 2 / ((before.T @ before).norm() * (after.T @ after).norm())
    assert analysis.cka(learner, episodes) == pytest.approx({"body": 1, "head": float(expected)})
    assert expected < 0.99


@pytest.mark.parametrize("sign", [1, -1])
def test_a_co_learner_that_copies_the_head_agrees_with_it_and_its_negative_does_not(sign):
    model, episodes = nn.Sequential(nn.Linear(1, 3), nn.Linear(3, 1, bias=False)), LeastSquares().episodes
    episodes = fs.Episodes(episodes.support_x[..., :1], episodes.support_y, episodes.query_x[..., :1], episodes.query_y)
    method = fs.method("boil", co_learner=0.5, inner_lr=0.0)
    learner = fs.Learner(model, method, loss=lambda outputs, y: (outputs * y).mean(), engine=fs.Engine("plain"))
    learner.co_learner.weight.data = sign * model[1].weight.data
    body = analysis.head_agreement(learner, episodes)["0"]
    assert body.cosine == pytest.approx(sign)
    assert body.co_learner_norm == pytest.approx(body.head_norm / 2)


class Fixed(Tasks):
    split = "train"

    def __init__(self, episodes, ways=None):
        self.episodes, self.ways = episodes, ways

    def draw(self, keys):
        return self.episodes


def test_the_convergence_bound_holds_where_its_assumptions_do():
    case = LeastSquares("maml", outer="sagm", alpha=0.01, delta=0.05)
    first_loss, first_gradient = float(case.outer_loss(case.theta)), torch.func.grad(case.outer_loss)(case.theta)
    smoothness = analysis.curvature(case.learner, case.episodes).smoothness
    optimizer = torch.optim.SGD(case.learner.parameters(), lr=0.1)
    learner = fs.Learner(case.learner.model, case.learner.method, optimizer=optimizer, engine=fs.Engine("plain"))
    learner.fit(Fixed(case.episodes), 30, meta_batch=1, validate_every=1)
    curves = analysis.convergence(learner, smoothness, outer_lr=0.1)
    assert curves.rates_are_small and not analysis.convergence(learner, smoothness, outer_lr=10).rates_are_small
    assert curves.measured[0] == pytest.approx(float(first_gradient @ first_gradient))
    assert curves.bound[-1] == pytest.approx(4 * first_loss / (0.1 * 30) + (smoothness * 0.01) ** 2)
    assert all(measured < bound for measured, bound in zip(curves.measured, curves.bound, strict=True))


def test_the_counterexample_to_the_papers_rate():
    """On the Huber loss, where docs/analysis.md quotes 2.5e-3 against the 5.2e-5 that the paper promises."""
    steps, rate, total = 10_000, 0.01, 0.0
    theta = nn.Parameter(torch.ones(1, dtype=torch.float64))
    # The paper adds the two gradients, and flatshot averages them.
    optimizer = fs.optim.SAGM(torch.optim.SGD([theta], lr=2 * rate), alpha=rate, delta=rate)

    def huber_slope():
        theta.grad = theta.detach().clamp(-1, 1)
        return float(theta.grad)

    for _ in range(steps):
        total += optimizer.step(huber_slope) ** 2
    # To first order θ decays as exp(−2γt), and its square sums to 1/4γ.
    assert total / steps == pytest.approx(1 / (4 * rate * steps), rel=0.02)


def test_the_largest_rate_inverts_the_divergence():
    assert largest_rate(0.0, 0.1) == pytest.approx(1 - math.exp(-0.1))
    assert largest_rate(0.5, math.log(1.25)) == pytest.approx(0.8)
    assert largest_rate(0.3, 1e4) == 1


def two_points(margin, distance):
    """A classifier that is right on both points by `margin`, a prior at `distance` from it, and their one task."""
    x, y = torch.eye(2)[None], torch.arange(2)[None]
    model = nn.Linear(2, 2, bias=False)
    model.weight.data = margin * torch.eye(2)
    learner = fs.Learner(model, fs.method("maml", inner_steps=0), engine=fs.Engine("plain"))
    learner.episodes_seen = 1000
    prior = copy.deepcopy(learner)
    prior.model.weight.data[0, 0] += distance
    return learner, prior, Fixed(fs.Episodes(x, y, x, y), ways=2)


def test_pac_bayes_of_a_perfect_classifier_and_of_one_far_from_its_prior():
    learner, prior, tasks = two_points(margin=1.0, distance=0.2)
    result = analysis.pac_bayes(learner, prior, tasks, draws=50, risk=0.08)
    assert (result.error, result.spread, result.vacuous) == (0, 0.1, False)
    assert result.divergence == pytest.approx(float(kl_divergence(Normal(0, 0.1), Normal(0.2, 0.1))))
    # Four spreads and two steps each take 1% of the risk. No error in 50 draws puts the Clopper-Pearson limit at
    # 8.80%, and Maurer's bound allows (2 + ln(2 √1000 / 0.01)) / 1000 = 0.010752 nats beyond that.
    limit = stats.binomtest(0, 50, alternative="less").proportion_ci(0.99).high
    assert result.bound > limit
    assert stats.entropy([limit, 1 - limit], [result.bound, 1 - result.bound]) == pytest.approx(0.010752, rel=1e-4)
    assert_close(learner.model.weight.detach(), torch.eye(2))
    assert analysis.pac_bayes(*two_points(margin=1.0, distance=20), draws=50).vacuous


def test_pac_bayes_is_above_an_error_that_is_known_exactly():
    result = analysis.pac_bayes(*two_points(margin=0.1, distance=1.5), draws=200)
    # A point is wrong when the difference of two weights' noise exceeds the margin.
    true_error = stats.norm.sf(0.1, scale=math.sqrt(2) * result.spread)
    assert result.spread == 0.1
    assert result.error == pytest.approx(true_error, abs=0.06)  # Three standard errors of 400 points.
    assert true_error < result.bound < 0.7
