"""How sharp the outer loss F is around θ. Dropout is off throughout."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flatshot.core import prng
from flatshot.core.devices import as_float64, float64_device
from flatshot.core.episodes import Episodes
from flatshot.core.errors import FlatshotError, require_count
from flatshot.methods import SAGM
from flatshot.methods.adaptable import Adaptable
from flatshot.methods.bilevel import biases
from flatshot.methods.outer import MetaBatch
from flatshot.training.evaluation import half_interval
from flatshot.training.learner import Learner

# So short that it almost never crosses the kink of a ReLU or a pool, where the meta-gradient jumps.
_DIFFERENCE = 1e-9


class Sharpness(NamedTuple):
    surrogate_gap: float
    """F(θ + α g/‖g‖ − δ g) − F(θ)."""
    cosine: float
    """Between the gradients at those two points."""


class Curvature(NamedTuple):
    top_eigenvalue: float
    smoothness: float
    """The largest eigenvalue in size: an estimate of the smoothness constant, at this θ only."""
    trace: float
    trace_ci95: float


def sharpness(learner: Learner, episodes: Episodes, alpha: float = 0.05, delta: float = 0.0) -> Sharpness:
    """The surrogate gap of DGS-MAML's equation 6. At `delta` = 0 it is GSAM's, the rise within a radius `alpha`.

    Args:
        learner: Of any method but Reptile and iMAML. It is left unchanged.
        episodes: A batch of tasks, such as `data.val.sample(4)`.
        alpha: α in the offset (α/‖g‖ − δ) g.
        delta: δ in that offset.

    Examples:
        >>> import flatshot as fs
        >>> learner = fs.Learner(fs.models.mlp(), fs.method("maml", inner_lr=0.01, inner_steps=1))
        >>> fs.analysis.sharpness(learner, fs.datasets.load("sinusoid").val.sample(4)).surrogate_gap > 0
        True
    """
    direction = SAGM(alpha, delta)
    outer, theta = true_outer_loss(learner, episodes)
    loss, gradient = outer.loss_and_gradient(theta)
    movable = len(is_bias := biases(outer.problem.sections.movable, theta.device))
    offset = F.pad(direction.offset(gradient[:movable], theta[:movable], is_bias), (0, len(theta) - movable))
    perturbed_loss, perturbed = outer.loss_and_gradient(theta + offset)
    return Sharpness(float(perturbed_loss - loss), cosine(gradient, perturbed))


def curvature(learner: Learner, episodes: Episodes, *, iterations: int = 12, probes: int = 12) -> Curvature:
    """The extreme eigenvalues and the trace of the outer loss's Hessian, from differences of exact gradients.

    Args:
        learner: Of any method but Reptile and iMAML. It is left unchanged.
        episodes: A batch of tasks, such as `data.val.sample(4)`.
        iterations: Of Lanczos's method, for the eigenvalues.
        probes: Of Hutchinson's estimate, for the trace.
    """
    require_count("iterations", iterations)
    require_count("probes", probes, minimum=2)
    outer, theta = true_outer_loss(copy.deepcopy(learner).to(float64_device(learner.device)).double(), episodes)
    gradient = outer.loss_and_gradient(theta)[1]

    def hessian_times(unit: Tensor) -> Tensor:
        return (outer.loss_and_gradient(theta + _DIFFERENCE * unit)[1] - gradient) / _DIFFERENCE

    start, *keys = prng.derive(prng.root(learner.seed, "curvature"), torch.arange(probes + 1, device=theta.device))
    eigenvalues = _lanczos(hessian_times, prng.normal(start, len(theta)), iterations)
    units = (F.normalize(prng.normal(key, len(theta)).sign(), dim=0) for key in keys)
    traces = torch.stack([len(theta) * unit @ hessian_times(unit) for unit in units])
    return Curvature(
        float(eigenvalues.max()), float(eigenvalues.abs().max()), float(traces.mean()), half_interval(traces)
    )


def true_outer_loss(learner: Learner, episodes: Episodes) -> tuple[MetaBatch, Tensor]:
    """F and θ, where F's gradient is its true one even if the method trains with a first-order one."""
    if not learner.method.solver.unrolls:
        raise FlatshotError(
            f"this needs the true gradient of the outer loss, which {learner.method.name} does not take"
        )
    exact = replace(Adaptable.of(learner), method=replace(learner.method, first_order=False))
    problem, workload, theta = exact.prepare(episodes, training=False, differentiated=True)
    return MetaBatch(problem, workload, learner.steps_taken), theta


def cosine(first: Tensor, second: Tensor) -> float:
    """Zero if either vanishes."""
    return float(F.cosine_similarity(as_float64(first).flatten(), as_float64(second).flatten(), dim=0, eps=1e-100))


def _lanczos(times: Callable[[Tensor], Tensor], start: Tensor, iterations: int) -> Tensor:
    """The eigenvalues of a symmetric map on the space that its powers span, where the extreme ones settle first."""
    basis, images = F.normalize(start, dim=0)[None], []
    while True:
        images.append(fresh := times(basis[-1]))
        for _ in range(2):  # Once leaves too much rounding behind.
            fresh = fresh - basis.T @ (basis @ fresh)
        if len(basis) == min(iterations, len(start)) or fresh.norm() <= 1e-5 * images[-1].norm():
            eigenvalues: Tensor = torch.linalg.eigvalsh(basis @ torch.stack(images).T)
            return eigenvalues
        basis = torch.cat([basis, F.normalize(fresh, dim=0)[None]])
