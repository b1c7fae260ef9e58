"""Times each method beside a plain PyTorch loop of the same method, and prints the Markdown table of docs/speed.md.

    python benchmarks/methods.py

Conv-4 with 64 filters on 5-way 1-shot 28×28 images, 15 queries a class, 4 tasks, transductive norm, and each method's
own number of inner steps. The loops take the short cuts that their methods allow: ANIL's computes its features once.
"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from workloads import conv4_workload

import flatshot as fs
from flatshot.methods import SAGM, SAM, Implicit, Reptile
from flatshot.methods.solvers import conjugate_gradients

WORK = conv4_workload("", channels=1, size=28, ways=5, shots=1, queries=15, tasks=4)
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


def task_gradient(method: fs.Method, theta: Weights, x: Tensor, y: Tensor, query_x: Tensor, query_y: Tensor) -> Weights:
    """θ is Conv-4's 18 tensors, and then whatever the method adds."""
    weights, extra = list(theta), theta[18:]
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
        total = F.cross_entropy(F.linear(F.max_pool2d(maps, 2).flatten(1), *full[16:18]), y) if own else 0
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


def plain_step(learner: fs.Learner, episodes: fs.Episodes) -> None:
    def mean_gradient(theta: Weights) -> Weights:
        theta = [each.detach().requires_grad_() for each in theta]
        tasks = zip(*episodes.support[:2], *episodes.query[:2], strict=True)
        rows = [task_gradient(learner.method, theta, *task) for task in tasks]
        return [sum(column) / len(rows) for column in zip(*rows, strict=True)]

    parts = [learner.model, learner.co_learner, learner.meta_model.context]
    follow(learner.method.outer, mean_gradient, [each for part in parts if part for each in part.parameters()])


def main() -> None:
    print("| Method | flatshot, ms | Plain loop, ms | Speed-up |\n|---|--:|--:|--:|")
    episodes = WORK.episodes()
    for name, preset in fs.methods.METHODS.items():
        if preset.method.subgraphs or preset.method.scales_features:
            continue
        learner, times = fs.Learner(WORK.model(), name, norm="transductive"), ([], [])
        for _ in range(4):
            for step, spent in zip((fs.Learner.backward, plain_step), times, strict=True):
                start = time.perf_counter()
                step(learner, episodes)
                spent.append(1e3 * (time.perf_counter() - start))
        ours, plain = (statistics.median(spent[1:]) for spent in times)
        print(f"| `{name}` | {ours:.0f} | {plain:.0f} | {plain / ours:.1f}× |", flush=True)


if __name__ == "__main__":
    main()
