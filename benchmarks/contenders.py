"""One meta-gradient of MAML or DGS-MAML in each library, with transductive norm so that all do the same work.

A contender takes a model, episodes, a workload and whether the method is DGS-MAML. It returns a function that computes
the outer direction as a list of tensors.
"""

import os
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, replace_all_batch_norm_modules_, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import ALPHA, DELTA, INNER_LR, Workload

import flatshot as fs

Step = Callable[[], list]
STEPS_OF_A_FIT = 1000


def direction(gradient_at: Callable[[list], list], weights: list, matching: bool) -> list:
    """The gradient, or DGS-MAML's. Written in arithmetic alone, so that JAX can use it too."""
    clean = gradient_at(weights)
    if not matching:
        return list(clean)
    scale = ALPHA / sum((each**2).sum() for each in clean) ** 0.5 - DELTA
    perturbed = gradient_at([w + scale * g for w, g in zip(weights, clean, strict=True)])
    return [(g + p) / 2 for g, p in zip(clean, perturbed, strict=True)]


def descend(gradient_at: Callable[[list], list], weights: list, matching: bool) -> list:
    return [w - INNER_LR * d for w, d in zip(weights, direction(gradient_at, weights, matching), strict=True)]


def flatshot(model: nn.Module, episodes: fs.Episodes, work: Workload, matching: bool, **options) -> Step:
    """With `call="step"` the optimiser steps too, and `call="fit"` takes `STEPS_OF_A_FIT` on fresh episodes."""
    settings = {"inner_lr": INNER_LR, "inner_steps": work.inner_steps} | options.pop("settings", {})
    method = fs.method("dgs-maml", alpha=ALPHA, delta=DELTA, **settings) if matching else fs.method("maml", **settings)
    call = options.pop("call", "backward")
    learner = fs.Learner(model, method, **{"norm": "transductive"} | options)
    tasks, parameters = work.source() if call == "fit" else None, list(model.parameters())

    def step() -> list:
        if call == "fit":
            learner.fit(tasks, STEPS_OF_A_FIT, meta_batch=work.tasks)
        elif call == "step":
            learner.step(episodes)
        else:
            learner.zero_grad()
            learner.backward(episodes)
        return [parameter.grad for parameter in parameters]

    return step


def _task_by_task(model: nn.Module, episodes: fs.Episodes, matching: bool, query_loss: Callable) -> Step:
    """Each task's graph is freed before the next is built, which is both faster and smaller than summing first."""

    def meta_gradient(theta: list) -> list:
        theta = [each.detach().requires_grad_() for each in theta]
        for task in zip(*episodes.support[:2], *episodes.query[:2], strict=True):
            with sdpa_kernel(SDPBackend.MATH):
                (query_loss(theta, *task) / len(episodes)).backward()
        return [each.grad for each in theta]

    return lambda: direction(meta_gradient, list(model.parameters()), matching)


def higher(model: nn.Module, episodes: fs.Episodes, work: Workload, matching: bool) -> Step:
    import higher

    functional = higher.monkeypatch(replace_all_batch_norm_modules_(model), track_higher_grads=False)

    def query_loss(weights: list, x: Tensor, y: Tensor, query_x: Tensor, query_y: Tensor) -> Tensor:
        def gradient_at(point: list) -> list:
            return torch.autograd.grad(work.loss(functional(x, params=point), y), point, create_graph=True)

        for _ in range(work.inner_steps):
            weights = descend(gradient_at, weights, matching)
        return work.loss(functional(query_x, params=weights), query_y)

    return _task_by_task(model, episodes, matching, query_loss)


def _loss_function(model: nn.Module, work: Workload) -> Callable[[list, Tensor, Tensor], Tensor]:
    names = [name for name, _ in replace_all_batch_norm_modules_(model).named_parameters()]
    return lambda weights, x, y: work.loss(functional_call(model, dict(zip(names, weights, strict=True)), (x,)), y)


def torchopt(model: nn.Module, episodes: fs.Episodes, work: Workload, matching: bool) -> Step:
    import torchopt

    loss, optimizer = _loss_function(model, work), torchopt.sgd(INNER_LR)

    def query_loss(weights: list, x: Tensor, y: Tensor, query_x: Tensor, query_y: Tensor) -> Tensor:
        def gradient_at(point: list) -> list:
            return torch.autograd.grad(loss(point, x, y), point, create_graph=True)

        state = optimizer.init(weights)
        for _ in range(work.inner_steps):
            updates, state = optimizer.update(direction(gradient_at, weights, matching), state, inplace=False)
            weights = torchopt.apply_updates(weights, updates, inplace=False)
        return loss(weights, query_x, query_y)

    return _task_by_task(model, episodes, matching, query_loss)


def torch_func(model: nn.Module, episodes: fs.Episodes, work: Workload, matching: bool) -> Step:
    """The whole task is inside `vmap`: differentiating around it is wrong through norms. A CUDA graph on a GPU."""
    loss = _loss_function(model, work)

    def query_loss(weights: list, x: Tensor, y: Tensor, query_x: Tensor, query_y: Tensor) -> Tensor:
        for _ in range(work.inner_steps):
            weights = descend(lambda point: grad(loss)(point, x, y), weights, matching)
        return loss(weights, query_x, query_y)

    def meta_gradient(theta: list) -> list:
        with sdpa_kernel(SDPBackend.MATH):
            rows = vmap(grad(query_loss), (None, 0, 0, 0, 0))(theta, *episodes.support[:2], *episodes.query[:2])
        return [each.mean(0) for each in rows]

    theta = [parameter.detach() for parameter in model.parameters()]
    if not episodes.support_y.is_cuda:
        return lambda: direction(meta_gradient, theta, matching)
    from flatshot.engine.runtime.cuda_graph import CudaGraph

    graph = CudaGraph(lambda point: direction(meta_gradient, point, matching), theta)
    return lambda: graph(theta)


def jax(model: nn.Module, episodes: fs.Episodes, work: Workload, matching: bool) -> Step:
    """`jit` and `vmap`, channels last and pooling by reshape. Written for Conv-4 and MLPs."""
    import jax
    import jax.numpy as jnp

    def block(x, kernel, bias, scale, shift):
        x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "OIHW", "NHWC")) + bias
        x = (x - x.mean((0, 1, 2))) * jax.lax.rsqrt(x.var((0, 1, 2)) + 1e-5) * scale + shift
        count, half, width = len(x), x.shape[1] // 2, x.shape[3]
        x = x[:, : 2 * half, : 2 * half].reshape(count, half, 2, half, 2, width)
        # Under `jit` on a CPU, `x.max((2, 4))` here has a wrong gradient in JAX 0.10.
        for axis in (4, 2):
            first, second = jnp.unstack(x, axis=axis)
            x = jnp.where(first >= second, first, second)
        return jax.nn.relu(x)

    def loss(weights, x, y):
        *body, head, bias = weights
        if work.is_small:
            for index in range(0, len(body), 2):
                x = jax.nn.relu(x @ body[index].T + body[index + 1])
        else:
            for index in range(0, len(body), 4):
                x = block(x, *body[index : index + 4])
            x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        outputs = x @ head.T + bias
        if not work.ways:
            return ((outputs - y) ** 2).mean()
        return -jnp.take_along_axis(jax.nn.log_softmax(outputs), y[:, None], 1).mean()

    def query_loss(weights, x, y, query_x, query_y):
        for _ in range(work.inner_steps):
            weights = descend(lambda point: jax.grad(loss)(point, x, y), weights, matching)
        return loss(weights, query_x, query_y)

    @jax.jit
    def outer(theta, data):
        mean_loss = jax.grad(lambda point: jax.vmap(query_loss, (None, 0, 0, 0, 0))(point, *data).mean())
        return direction(mean_loss, theta, matching)

    def convert(tensor: Tensor):
        return jnp.asarray((tensor.movedim(2, -1) if tensor.ndim == 5 else tensor).detach().cpu().numpy())

    theta, data = list(map(convert, model.parameters())), list(map(convert, episodes.support[:2] + episodes.query[:2]))
    return lambda: jax.block_until_ready(outer(theta, data))


PEERS = {"higher": higher, "torchopt": torchopt, "torch.func": torch_func, "jax": jax}
VARIANTS = {
    "flatshot": {},
    "flatshot, fit": {"call": "fit"},
    "flatshot, step": {"call": "step"},
    "flatshot, step, not compiled": {"call": "step", "engine": {"autotune": False}},
    "flatshot, not autotuned": {"engine": {"autotune": False}},
    "flatshot, bf16": {"engine": {"precision": "bf16", "autotune": torch.cuda.is_available()}},
    "flatshot, support norm": {"norm": "support"},
    "flatshot, with co-learner": {"settings": {"co_learner": 1.0}},
    "flatshot, plain path": {"engine": {"path": "plain", "autotune": False}},
}


def set_up(contender: str, precision: str, model: nn.Module, episodes: fs.Episodes, *rest) -> Step:
    """With float32 products at this `precision` in every library, for the rest of the process."""
    if contender in VARIANTS:
        # A long `fit` compiles or autotunes, and a few timed steps would not.
        engine = {"precision": precision, "autotune": True} | VARIANTS[contender].get("engine", {})
        return flatshot(model, episodes, *rest, **VARIANTS[contender] | {"engine": fs.Engine(**engine)})
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "tensorfloat32" if precision == "tf32" else "highest"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return PEERS[contender](model, episodes, *rest)
