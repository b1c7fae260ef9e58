"""Lets a model say how it was made, so that a run can rebuild it without storing code."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import nn

from flatshot.core.errors import FlatshotError, require_known

Arguments = ParamSpec("Arguments")
Model = TypeVar("Model", bound=nn.Module)


class Blueprint(NamedTuple):
    """The function that makes a model, and its arguments as JSON values."""

    name: str
    """That of a built-in model, or `module:function` for the user's own."""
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
            return labelled(builder(*args, **kwargs), Blueprint(builder.__name__, dict(arguments.arguments)))

        _BUILDERS[builder.__name__] = build_and_label
        if co_learner is not None:
            _CO_LEARNERS[builder.__name__] = co_learner
        return build_and_label

    return register


def labelled(model: Model, blueprint: Blueprint) -> Model:
    """The model, which `blueprint_of` now knows for as long as its layers stay as they are."""
    vars(model)["_blueprint"] = blueprint, repr(model)
    return model


def build(blueprint: Blueprint, seed: int = 0) -> nn.Module:
    """A fresh built-in model. The blueprint of a user's own is refused, since a run never calls code by itself.

    Args:
        blueprint: The model's name and arguments.
        seed: Alone decides the weights.

    Examples:
        >>> build(Blueprint("mlp", {"inputs": 3, "outputs": 2})).head
        Linear(in_features=40, out_features=2, bias=True)
    """
    if ":" in blueprint.name:
        module = blueprint.name.partition(":")[0]
        is_importable = module != "__main__" and "<" not in blueprint.name
        option = f"--import {module}" if is_importable else "--model MODULE:FUNCTION"
        raise FlatshotError(
            f"the run used your own model, {blueprint.name}, and never calls code by itself; add {option}, "
            "or in Python pass a fresh one as model="
        )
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
    """`None` for a model that the user made directly, and for one whose layers have been changed."""
    blueprint, layers = vars(model).get("_blueprint", (None, None))
    return blueprint if layers == repr(model) else None


def is_built_in(model: nn.Module) -> bool:
    """Whether it is one of flatshot's own networks, unchanged, whose last linear layer is known to be its head."""
    return (blueprint := blueprint_of(model)) is not None and blueprint.name in _BUILDERS


def co_learner_for(model: nn.Module) -> CoLearner | None:
    """The paper's co-learner for a built-in model, freshly initialised."""
    blueprint = blueprint_of(model)
    return _CO_LEARNERS[blueprint.name](model) if blueprint and blueprint.name in _CO_LEARNERS else None
