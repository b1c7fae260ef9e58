"""Lets a built-in model say how it was made, so that a run can rebuild it without storing code."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import nn

from flatshot.core.errors import require_known

Arguments = ParamSpec("Arguments")
Model = TypeVar("Model", bound=nn.Module)


class Blueprint(NamedTuple):
    name: str
    options: dict[str, Any]


class CoLearner(NamedTuple):
    module: nn.Module
    reads: str
    """The layer of the model whose input it reads."""


_BUILDERS: dict[str, Callable[..., nn.Module]] = {}
_CO_LEARNERS: dict[str, Callable[[Any], CoLearner]] = {}


def built_in(
    co_learner: Callable[[Any], CoLearner] | None = None,
) -> Callable[[Callable[Arguments, Model]], Callable[Arguments, Model]]:
    """Register a function that makes a model from JSON values, and the one that makes that model's co-learner."""

    def register(builder: Callable[Arguments, Model]) -> Callable[Arguments, Model]:
        @functools.wraps(builder)
        def build_and_label(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Model:
            arguments = inspect.signature(builder).bind(*args, **kwargs)
            arguments.apply_defaults()
            model = builder(*args, **kwargs)
            vars(model)["_blueprint"] = Blueprint(builder.__name__, dict(arguments.arguments)), repr(model)
            return model

        _BUILDERS[builder.__name__] = build_and_label
        if co_learner is not None:
            _CO_LEARNERS[builder.__name__] = co_learner
        return build_and_label

    return register


def build(blueprint: Blueprint, seed: int = 0) -> nn.Module:
    """A fresh model whose weights depend only on `seed`."""
    require_known("model", blueprint.name, _BUILDERS)
    with seeded(seed):
        return _BUILDERS[blueprint.name](**blueprint.options)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Layers made within this draw their weights from `seed`, and leave the caller's random state as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def blueprint_of(model: nn.Module) -> Blueprint | None:
    """`None` for the user's own model, and for a built-in one whose layers have been changed."""
    blueprint, layers = vars(model).get("_blueprint", (None, None))
    return blueprint if layers == repr(model) else None


def is_built_in(model: nn.Module) -> bool:
    """Whether it is one of flatshot's own networks, unchanged, whose last linear layer is known to be its head."""
    return blueprint_of(model) is not None


def co_learner_for(model: nn.Module) -> CoLearner | None:
    """The paper's co-learner for a built-in model, freshly initialised."""
    blueprint = blueprint_of(model)
    return _CO_LEARNERS[blueprint.name](model) if blueprint and blueprint.name in _CO_LEARNERS else None
