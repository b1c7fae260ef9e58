"""Times each method beside a plain PyTorch loop of the same method, and prints the Markdown table of docs/speed.md.

    python benchmarks/methods.py

Conv-4 with 64 filters on 5-way 1-shot 28×28 images, 15 queries a class, 4 tasks, transductive norm, and each method's
own number of inner steps. The loops take the short cuts that their methods allow: ANIL's computes its features once.
"""

import statistics
import sys
import time
from collections.abc import Callable
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor
from workloads import conv4_workload

import flatshot as fs
from flatshot.methods import SAGM, SAM, Implicit, Reptile
from flatshot.methods.solvers import conjugate_gradients

WORK = conv4_workload("", channels=1, size=28, ways=5, shots=1, queries=15, tasks=4)
WITH_OWN_TENSORS = ("r2d2", "meta-curvature", "alfa", "metal")
"""The loops of Meta-SGD and MAML++ keep their rates fixed, which only flatters them."""
PARTS_IN_THE_LOOP = {
    *("plain", "sam", "sagm", "unrolled", "reptile", "implicit", "task", "metal", "adapts", "noise"),
    *("fixed", "per-weight", "per-step", "curvature", "alfa", "all", "head", "body", "context"),
    *("linear", "class-means", "prototypes", "matching", "ridge"),
}
Weights = list[Tensor]


def block(x: Tensor, kernel: Tensor, bias: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.batch_norm(F.conv2d(x, kernel, bias, padding=1), None, None, scale, shift, training=True)


def body(weights: Weights, x: Tensor, film: Tensor | None = None) -> Tensor:
    """The last block's output, before it is pooled."""
    for index in range(4):
        x = block(F.max_pool2d(x, 2) if index else x, *weights[4 * index : 4 * index + 4])
        if index == 2 and film is not None:
            x = x * (1 + film[:64, None, None]) + film[64:, None, None]
        x = F.relu(x)
    return x


def features(weights: Weights, x: Tensor, film: Tensor | None = None) -> Tensor:
    return F.max_pool2d(body(weights, x, film), 2).flatten(1)


def follow(rule: fs.methods.Direction, gradient_at: Callable[[Weights], Weights], weights: Weights) -> Weights:
    clean = gradient_at(weights)
    if not isinstance(rule, SAM | SAGM):
        return clean
    scale = rule.alpha / torch.cat([each.flatten() for each in clean]).norm() - getattr(rule, "delta", 0)
    perturbed = gradient_at([w + scale * g for w, g in zip(weights, clean, strict=True)])
    return perturbed if isinstance(rule, SAM) else [(g + p) / 2 for g, p in zip(clean, perturbed, strict=True)]


def grad(loss: Tensor, weights: Weights, **options) -> Weights:
    return list(torch.autograd.grad(loss, weights, materialize_grads=True, **options))


def ridge_scores(logarithms: Tensor, support: Tensor, y: Tensor, queries: Tensor) -> Tensor:
    (penalty, scale), (support, queries) = logarithms.exp(), (F.pad(x, (0, 1), value=1) for x in (support, queries))
    gram = support @ support.T + penalty * torch.eye(len(support)).to(support)
    return scale * queries @ support.T @ torch.linalg.solve(gram, F.one_hot(y).to(support))


def curved(matrices: Weights, direction: Weights) -> Weights:
    """Meta-Curvature's map of each gradient."""
    remaining, mapped = iter(matrices), []
    for each in direction:
        if each.ndim == 1:
            mapped.append(next(remaining) * each)
        elif each.ndim == 2:
            mapped.append(next(remaining) @ each @ next(remaining).T)
        else:
            outputs, inputs, filters = islice(remaining, 3)
            mapped.append((outputs @ (inputs @ (each.flatten(2) @ filters.T)).flatten(1)).view_as(each))
    return mapped


def alfa_step(learned: Weights, rate: float, weights: Weights, direction: Weights, step: int) -> Weights:
    """`learned` is the generator's three layers, and then each step's factors."""
    hidden = F.linear(torch.stack([each.mean() for each in direction + weights]), *learned[:2]).relu()
    generated = F.linear(F.linear(hidden, *learned[2:4]).relu(), *learned[4:6])
    rates, kept = (learned[6 + step] * (1 + generated)).chunk(2)
    return [b * w - rate * a * d for b, w, a, d in zip(kept, weights, rates, direction, strict=True)]


def metal_loss(learned: Weights, weights: Weights, outputs: Tensor, y: Tensor) -> Tensor:
    """`learned` is one step's gains, the three tensors of its loss network, and its adapter's two layers."""

    def standardised(values: Tensor) -> Tensor:
        return (values - values.mean()) / (values.var() + 1e-8).sqrt()

    state = torch.stack([F.cross_entropy(outputs, y), *(each.mean() for each in weights)])
    changes = learned[0] * F.linear(F.linear(standardised(state), *learned[4:6]).relu(), *learned[6:8])
    weight, bias, last = ((1 + changes[i]) * learned[1 + i] + changes[3 + i] for i in range(3))
    rows = standardised(torch.cat([state.expand(len(y), -1), outputs, F.one_hot(y)], 1))
    return state[0] + F.linear(F.linear(rows, weight, bias).relu(), last).mean()


def task_gradient(method: fs.Method, theta: Weights, x: Tensor, y: Tensor, query_x: Tensor, query_y: Tensor) -> Weights:
    """θ is Conv-4's 18 tensors, and then whatever the method adds."""
    weights, extra = list(theta), theta[18:]
    if method.head.kind == "ridge":
        scores = ridge_scores(extra[0], features(weights, x), y, features(weights, query_x))
        return grad(F.cross_entropy(scores, query_y), theta)
    if method.head.kind != "linear":
        support = features(weights, x)  # With one shot, these are the class means.
        weights[16:18] = 2 * support, -support.square().sum(1)
    if method.head.kind == "matching":
        cosines = F.normalize(features(weights, query_x)) @ F.normalize(support).T
        return grad(F.cross_entropy(cosines, query_y), theta)
    if method.adapts.kind == "context":
        weights.append(torch.zeros(100, requires_grad=True))
    fixed_features = features(weights, x) if method.adapts.kind == "head" else None
    moving = {"head": [16, 17], "body": range(16), "context": [19]}.get(method.adapts.kind, range(18))
    moving = [i for i in moving if not (method.step_norms and i < 16 and i % 4 > 1)]
    moving += range(18, len(theta)) if method.co_mode.kind == "adapts" else []

    def loss(point: Weights, x: Tensor, y: Tensor, *, on_support: bool, own: float = 1, co: float = 1) -> Tensor:
        full = list(weights)
        for index, tensor in zip(moving, point, strict=True):
            full[index] = tensor
        if on_support and fixed_features is not None:
            return F.cross_entropy(F.linear(fixed_features, *full[16:18]), y)
        maps = body(full, x, extra[0] @ full[19] if method.adapts.kind == "context" else None)
        outputs = F.linear(F.max_pool2d(maps, 2).flatten(1), *full[16:18])
        if on_support and method.inner_loss.kind == "metal":
            return metal_loss(extra[8 * step : 8 * step + 8], point, outputs, y)
        total = F.cross_entropy(outputs, y) if own else 0
        if co and method.co_learner and (method.co_mode.kind == "adapts" or not on_support):
            maps = F.max_pool2d(F.relu(block(F.relu(block(maps, *full[18:22])), *full[22:26])), 2)
            total = total + F.cross_entropy(F.linear(maps.flatten(1), *full[26:28]), y)
        return total

    unrolled = method.is_second_order and not isinstance(method.solver, Implicit)
    point, early_losses = [weights[index] for index in moving], []
    for step in range(method.inner_steps):
        direction = follow(
            method.inner, lambda p: grad(loss(p, x, y, on_support=True), p, create_graph=unrolled), point
        )
        if isinstance(method.solver, Reptile):
            direction = [each / (each.square().sqrt() + 1e-8) for each in direction]
        if method.rates.kind == "curvature":
            direction = curved(extra, direction)
        if method.rates.kind == "alfa":
            point = alfa_step(extra, method.inner_lr, point, direction, step)
        else:
            point = [w - method.inner_lr * d for w, d in zip(point, direction, strict=True)]
        if method.multi_step and step + 1 < method.inner_steps:
            early_losses.append(loss(point, query_x, query_y, on_support=False))
    if isinstance(method.solver, Reptile):
        return [start - end.detach() for start, end in zip(theta, point, strict=True)]
    if method.co_mode.kind == "noise":
        own, co = (loss(point, query_x, query_y, on_support=False, own=i, co=1 - i) for i in (1, 0))
        noise = [torch.randn_like(each) * each.std() for each in grad(co, theta, retain_graph=True)]
        return [g + n for g, n in zip(grad(own, theta), noise, strict=True)]
    gradient = grad(sum(early_losses) + loss(point, query_x, query_y, on_support=False), theta)
    if isinstance(method.solver, Implicit):
        flat = torch.nn.utils.parameters_to_vector
        slope = flat(grad(loss(point, x, y, on_support=True), point, create_graph=True))

        def apply(vector: Tensor) -> Tensor:
            return vector + torch.cat([each.flatten() for each in grad(slope @ vector, point, retain_graph=True)]) / 2

        solution = conjugate_gradients(apply, flat(gradient), method.solver.cg_steps)
        return [piece.view_as(w) for piece, w in zip(solution.split([w.numel() for w in point]), point, strict=True)]
    return gradient


def plain_step(learner: fs.Learner, episodes: fs.Episodes) -> Weights:
    def mean_gradient(theta: Weights) -> Weights:
        theta = [each.detach().requires_grad_() for each in theta]
        tasks = zip(*episodes.support[:2], *episodes.query[:2], strict=True)
        rows = [task_gradient(learner.method, theta, *task) for task in tasks]
        return [sum(column) / len(rows) for column in zip(*rows, strict=True)]

    parts = [learner.model, learner.co_learner, learner.meta_model.context]
    parts += [learner.meta_model.parts] * (learner.method.name in WITH_OWN_TENSORS)
    return follow(learner.method.outer, mean_gradient, [each for part in parts if part for each in part.parameters()])


def reason_to_skip(method: fs.Method) -> str | None:
    if method.subgraphs or method.scales_features:
        return "it reads a graph; see benchmarks/graphs.py"
    unknown = {part.kind for part in method.parts.values()} - PARTS_IN_THE_LOOP
    return f"the plain loop has no {min(unknown)}" if unknown else None


def main() -> None:
    print("| Method | flatshot, ms | Plain loop, ms | Speed-up |\n|---|--:|--:|--:|")
    episodes = WORK.episodes()
    for name, preset in fs.methods.METHODS.items():
        if reason := reason_to_skip(preset.method):
            print(f"skipped {name}: {reason}", file=sys.stderr)
            continue
        learner, times = fs.Learner(WORK.model(), name, norm="transductive", engine=fs.Engine("compiled")), ([], [])
        for _ in range(4):
            for step, spent in zip((fs.Learner.backward, plain_step), times, strict=True):
                start = time.perf_counter()
                step(learner, episodes)
                spent.append(1e3 * (time.perf_counter() - start))
        ours, plain = (statistics.median(spent[1:]) for spent in times)
        print(f"| `{name}` | {ours:.0f} | {plain:.0f} | {plain / ours:.1f}× |", flush=True)


if __name__ == "__main__":
    main()
