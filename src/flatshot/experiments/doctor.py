"""Checks a device against the CPU, times it, and gathers what a bug report needs."""

import copy
import importlib.metadata
import platform
import shutil
import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import flatshot
from flatshot import methods, models
from flatshot.core import prng
from flatshot.core.devices import float64_device
from flatshot.core.episodes import Episodes
from flatshot.engine import Engine
from flatshot.engine.autotuning.chooser import Chooser
from flatshot.engine.examination import examine_convolution, examine_first_block
from flatshot.engine.kernels.convolution import Geometry
from flatshot.engine.runtime.precision import arithmetic
from flatshot.engine.runtime.timing import name_of, times_of
from flatshot.experiments.config import Config, Settings
from flatshot.experiments.observer import Observer
from flatshot.experiments.setup import choose_device
from flatshot.training.learner import Learner

_TASKS, _WAYS, _SIDE, _WIDTH = 4, 5, 28, 64
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-2}
# A CUDA graph is captured at the second step, and first replayed at the third.
_STEPS = 3


def examine(asked: Settings, observer: Observer) -> dict[str, Any]:
    """As JSON values. A fault of the device is a finding, and is not raised."""
    config = Config({}, asked)
    device, engine = choose_device(config.device), Engine(precision=config.precision)
    chooser = Chooser(engine.precision, uses_cache=False)
    checks: dict[str, Callable[[], str]] = {
        "meta-gradients": partial(_meta_gradients, device),
        "kernels": partial(_kernels, chooser, device),
        "speed": partial(_speed, engine, device),
    }
    findings = []
    for name, check in checks.items():
        observer.say(f"checking {name}")
        findings.append({"check": name} | _finding(check))
    return {"machine": _machine(device), "checks": findings, "kernels": list(_kernel_times(chooser))}


def _finding(check: Callable[[], str]) -> dict[str, Any]:
    """A warning counts as a fault, since here it says that a faster path was given up."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "running without a CUDA graph")
        warnings.filterwarnings("ignore", "going on without")
        try:
            return {"passed": True, "finding": check()}
        except Exception as error:
            return {"passed": False, "finding": f"{type(error).__name__}: {error}"}


def _meta_gradients(device: torch.device) -> str:
    """In float64 where there is one: in float32, rounding flips pooling choices and hides a small fault."""
    dtype = torch.float64 if float64_device(device) == device else torch.float32
    method = methods.method("dgs-maml", inner_steps=1, co_learner=0.5)
    with models.seeded(0):
        model = models.conv4(1, _SIDE, _WAYS, width=8).to(dtype)
    ours, plain = Learner(copy.deepcopy(model).to(device), method), Learner(model, method, engine=Engine("plain"))
    errors = []
    for step in range(_STEPS):
        ours.load_state_dict(plain.state_dict())
        for learner in (ours, plain):
            learner.step(_episodes(step))
        got, expected = (
            torch.cat([each.grad.flatten().cpu() for each in learner.parameters() if each.grad is not None])
            for learner in (ours, plain)
        )
        errors.append((got - expected).norm() / expected.norm())
    error, name = float(torch.stack(errors).max()), str(dtype).removeprefix("torch.")
    finding = f"{_STEPS} steps of DGS-MAML with a co-learner are within {error:.0e} of the CPU's plain path, in {name}"
    if not error <= _TOLERANCES[dtype]:
        raise ArithmeticError(f"{finding}, where {_TOLERANCES[dtype]:.0e} is allowed")
    return finding


def _kernels(chooser: Chooser, device: torch.device) -> str:
    """Those of Conv-4's first two blocks."""
    like = torch.zeros((), device=device, dtype=torch.bfloat16 if chooser.precision == "bf16" else torch.float32)
    with arithmetic(chooser.precision, device):
        for examine_block, channels, side in (examine_first_block, 1, _SIDE), (examine_convolution, _WIDTH, _SIDE // 2):
            shapes = (_WAYS * _WAYS, _TASKS * channels, side, side), (_TASKS * _WIDTH, channels, 3, 3)
            examine_block(chooser, Geometry(*shapes, [1, 1], [1, 1], [1, 1], _TASKS), like)
    if chooser.dropped:
        raise ArithmeticError("; ".join(f"{name}: {reason}" for name, reason in chooser.dropped.items()))
    return f"every form of {len(chooser.made)} operators agrees with float64"


def _speed(engine: Engine, device: torch.device) -> str:
    with models.seeded(0):
        learner = Learner(models.conv4(1, _SIDE, _WAYS, width=_WIDTH).to(device), "maml", engine=engine)
    step = partial(learner.step, _episodes(0).to(device))
    milliseconds = 1e3 * statistics.median(times_of(step, device, rounds=2 * _STEPS + 1))
    return f"{milliseconds:.1f} ms for a step of MAML on Conv-4: {_TASKS} tasks of {_WAYS} ways, {_SIDE}×{_SIDE} images"


def _episodes(number: int) -> Episodes:
    """One shot and five queries of each class, all noise."""
    images = prng.uniform(torch.tensor(number), _TASKS, 6 * _WAYS, 1, _SIDE, _SIDE)
    labels = torch.arange(_WAYS).repeat(_TASKS, 6)
    return Episodes(images[:, :_WAYS], labels[:, :_WAYS], images[:, _WAYS:], labels[:, _WAYS:])


def _kernel_times(chooser: Chooser) -> Iterator[dict[str, Any]]:
    for question, times in chooser.seconds.items():
        operator = question.partition(": ")[2].partition(",")[0]
        for form, seconds in times.items():
            yield {"operator": operator, "form": form, "microseconds": round(1e6 * seconds)}


def _machine(device: torch.device) -> dict[str, Any]:
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    about = {
        "flatshot": flatshot.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "torch": torch.__version__,
        "triton": installed.get("triton"),
        "c_compiler": next(filter(shutil.which, ("gcc", "clang", "cl")), None),
        "device": name_of(device),
        "threads": torch.get_num_threads(),
    }
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        about |= {"capability": f"{card.major}.{card.minor}", "memory_gib": round(card.total_memory / 2**30)}
        about |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    return about
