"""The convergence bound that holds for gradient matching, and a PAC-Bayes bound. docs/analysis.md has both."""

import copy
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from flatshot.core import prng
from flatshot.core.errors import FlatshotError, require_count
from flatshot.datasets import Tasks
from flatshot.training.learner import Learner

SPREADS = (0.003, 0.01, 0.03, 0.1)
"""The values of σ that `pac_bayes` tries. They are fixed in advance, and the bound pays for the choice."""


class Convergence(NamedTuple):
    steps: list[int]
    measured: list[float]
    """The mean of ‖∇F‖² over the steps so far, each on its own meta-batch."""
    bound: list[float]
    rates_are_small: bool
    """Whether the outer rate and δ are at most 1/L, as the bound needs."""


class PacBayes(NamedTuple):
    bound: float
    """On the expected query error of new tasks from the training classes, with weights drawn from the posterior."""
    vacuous: bool
    """Whether it is no better than guessing."""
    error: float
    """Measured on training tasks, with weights drawn from the posterior."""
    spread: float
    divergence: float
    tasks: int


def convergence(learner: Learner, smoothness: float, outer_lr: float) -> Convergence:
    """The gradient norms that `fit` recorded, beside 4(L₀ − L*)/(γT) + L²α², taking L* = 0 and `smoothness` for L.

    The bound is for plain descent on exact gradients, so for Adam on meta-batches it is a yardstick and no promise.

    Args:
        learner: One that `fit` has trained.
        smoothness: Such as `curvature(...).smoothness`.
        outer_lr: γ, the outer learning rate that it was trained with.
    """
    if not learner.history or not outer_lr > 0:
        raise FlatshotError("this needs a learner that `fit` has trained, and its outer rate")
    steps = [row["step"] for row in learner.history]
    spans = zip(itertools.pairwise([0, *steps]), learner.history, strict=True)
    sums = itertools.accumulate((end - start) * row["squared_gradient"] for (start, end), row in spans)
    alpha, delta = (getattr(learner.method.outer, name, 0.0) for name in ("alpha", "delta"))
    return Convergence(
        steps,
        [total / count for total, count in zip(sums, steps, strict=True)],
        [4 * learner.history[0]["first_loss"] / (outer_lr * count) + (smoothness * alpha) ** 2 for count in steps],
        max(outer_lr, delta) * smoothness <= 1,
    )


def pac_bayes(learner: Learner, untrained: Learner, tasks: Tasks, *, draws: int = 100, risk: float = 0.05) -> PacBayes:
    """A bound that holds with probability 1 − `risk`. The prior is N(θ₀, σ²I) and the posterior N(θ, σ²I).

    Args:
        learner: A classifier that `fit` has trained, which holds θ.
        untrained: Holds θ₀, which must not depend on the data.
        tasks: What `fit` was given.
        draws: The pairs of weights and a training task that measure the posterior's error. The bound allows for that
            sampling.
        risk: The probability that the bound fails.
    """
    require_count("draws", draws)
    if tasks.ways is None or not learner.episodes_seen:
        raise FlatshotError("the PAC-Bayes bound is on the error of a classifier that `fit` has trained")
    sampled, count = copy.deepcopy(learner), learner.episodes_seen
    theta, first = _vector(learner), _vector(untrained).to(learner.device)
    keys = prng.derive(prng.root(learner.seed, "posterior"), torch.arange(draws, device=learner.device))
    numbers = (prng.derive(keys, -2) % count).tolist()
    risk_each, results = risk / (2 * len(SPREADS)), []
    for spread in SPREADS:
        error = 0.0
        for key, number in zip(keys, numbers, strict=True):
            weights = theta + spread * prng.normal(key, len(theta)).to(theta)
            nn.utils.vector_to_parameters(weights, [each for each in sampled.parameters() if each.requires_grad])
            error += (
                1 - sampled.evaluate(tasks.sample(1, seed=learner.seed, first=number), metric="accuracy").accuracy
            ) / draws
        divergence = float((theta - first).square().sum()) / (2 * spread**2)
        on_all_training_tasks = largest_rate(error, math.log(1 / risk_each) / draws)
        bound = largest_rate(on_all_training_tasks, (divergence + math.log(2 * math.sqrt(count) / risk_each)) / count)
        results.append(PacBayes(bound, bound >= 1 - 1 / tasks.ways, error, spread, divergence, count))
    return min(results)


def largest_rate(observed: float, divergence: float) -> float:
    """The largest p whose Bernoulli divergence kl(observed ‖ p) is at most `divergence`."""
    from scipy.optimize import brentq
    from scipy.special import rel_entr

    def excess(p: float) -> float:
        return float(rel_entr(observed, p) + rel_entr(1 - observed, 1 - p)) - divergence

    highest = 1 - 1e-12
    return 1.0 if observed >= highest or excess(highest) <= 0 else float(brentq(excess, observed, highest))


def _vector(learner: Learner) -> Tensor:
    return nn.utils.parameters_to_vector(each for each in learner.parameters() if each.requires_grad).detach()
