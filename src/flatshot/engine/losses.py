"""A task's loss, over its real examples only."""

import copy
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flatshot.core.episodes import Examples
from flatshot.core.errors import FlatshotError
from flatshot.core.targets import TargetSpec, align

LossFunction = Callable[[Any, Tensor], Tensor]
"""`(outputs, targets)` of one task to their mean loss."""

Kind = Literal["classes", "binary", "values"]
_KNOWN: dict[LossFunction, tuple[type[nn.Module], Kind]] = {
    F.cross_entropy: (nn.CrossEntropyLoss, "classes"),
    F.nll_loss: (nn.NLLLoss, "classes"),
    F.binary_cross_entropy_with_logits: (nn.BCEWithLogitsLoss, "binary"),
    F.binary_cross_entropy: (nn.BCELoss, "binary"),
    F.mse_loss: (nn.MSELoss, "values"),
    F.l1_loss: (nn.L1Loss, "values"),
    F.smooth_l1_loss: (nn.SmoothL1Loss, "values"),
    F.huber_loss: (nn.HuberLoss, "values"),
}
_BY_MODULE = {module: function for function, (module, _) in _KNOWN.items()}
_OPTIONS = ("weight", "pos_weight", "ignore_index", "reduction", "label_smoothing", "beta", "delta")
NAMED_LOSSES: dict[str, LossFunction] = {function.__name__: function for function in _KNOWN}


class Known(NamedTuple):
    """One of PyTorch's losses, whether it came as a function, a `functools.partial` of one, or a module."""

    function: Callable[..., Tensor]
    options: dict[str, Any]

    @property
    def kind(self) -> Kind:
        return _KNOWN[self.function][1]

    @property
    def is_plain_mean(self) -> bool:
        return self.options.get("reduction", "mean") == "mean" and self.options.get("weight") is None

    @property
    def ignore_index(self) -> int:
        return int(self.options.get("ignore_index", -100))


@dataclass(frozen=True)
class Structured:
    """What a model returned if that is more than its logits, as a Hugging Face model does."""

    whole: MutableMapping[str, Any]

    def around(self, logits: Tensor, mask: Tensor | None) -> Any:
        """With other `logits`, and the real examples alone."""
        whole = copy.copy(self.whole)
        whole["logits"] = logits
        for name, value in list(whole.items()):
            if mask is not None and isinstance(value, Tensor) and value.shape[:1] == mask.shape:
                whole[name] = value[mask]
        return whole


@dataclass(frozen=True)
class _Original:
    layer: nn.Module

    def __deepcopy__(self, memo: Any) -> "_Original":
        return self


class Loss(nn.Module):
    """`function`, or by default cross-entropy for classes and mean squared error for values."""

    def __init__(self, function: LossFunction | None = None) -> None:
        super().__init__()
        if not (function is None or callable(function)):
            raise FlatshotError(f"loss must be a function such as torch.nn.functional.mse_loss, not {function!r}")
        self.function = function
        self.spec: TargetSpec | None = None
        self.written_for: list[tuple[nn.Module, _Original]] = []
        """Each layer of the model, beside the one that a closure reads in its place once the learner is copied."""

    def attach(self, model: nn.Module) -> Self:
        own = set(model.parameters())
        if any(parameter.requires_grad and parameter not in own for parameter in self.parameters()):
            raise FlatshotError("the loss has trainable parameters; move them into the model")
        self.written_for = [(layer, _Original(layer)) for layer in model.modules()] if self.is_users_own else []
        return self

    def aliases(self) -> dict[nn.Module, dict[str, Any]]:
        """The attributes that the original layers need for a closure to find this copy's in them."""
        return {original.layer: vars(layer) for layer, original in self.written_for if original.layer is not layer}

    @property
    def name(self) -> str | None:
        """How a run records it: `None` for the default, a key of `NAMED_LOSSES`, or "own"."""
        if self.function is None:
            return None
        return next((name for name, known in NAMED_LOSSES.items() if known is self.function), "own")

    @property
    def known(self) -> Known | None:
        """`None` for the user's own, and for the default until there is a `spec` to choose it by."""
        function: Any = self.function
        if function is None:
            return self.spec and Known(F.cross_entropy if self.spec.kind == "classes" else F.mse_loss, {})
        if type(function) in _BY_MODULE:
            options = {name: getattr(function, name) for name in _OPTIONS if hasattr(function, name)}
            return Known(_BY_MODULE[type(function)], options)
        options = {}
        if isinstance(function, partial) and not function.args:
            function, options = function.func, function.keywords
        return Known(function, options) if any(function is each for each in _KNOWN) else None

    @property
    def is_users_own(self) -> bool:
        return self.function is not None and self.known is None

    def spec_for(self, targets: Tensor | None) -> TargetSpec:
        """The spec, with the label that the loss ignores now. Refuses `targets` of another kind."""
        spec, known = self.spec, self.known
        assert spec is not None
        if self.function is None and spec.kind == "classes" and targets is not None and targets.is_floating_point():
            raise FlatshotError(
                "this learner's first targets were classes, and these are floating-point; name the loss, such as "
                "loss=F.cross_entropy for distributions over the classes, or make a new Learner for values"
            )
        return spec._replace(ignored=(known.ignore_index,)) if known and known.kind == "classes" else spec

    def forward(self, outputs: Tensor, examples: Examples, structured: Structured | None = None) -> Tensor:
        """The user's own loss gets `outputs` in the structure that the model gave them in."""
        known, (outputs, targets), mask = self.known, self._matched(outputs, examples.y), examples.mask
        function = self.function if self.function is not None else known and known.function
        assert function is not None, "the default loss is chosen by its spec"
        if known is None and structured is not None:
            return function(structured.around(outputs, mask), targets if mask is None else targets[mask])
        if mask is None:
            return function(outputs, targets)
        if known is not None and not targets.is_floating_point():
            return function(outputs, torch.where(per_example(mask, targets), targets, known.ignore_index))
        if known is not None and known.is_plain_mean:
            return masked_mean(known.function(outputs, targets, **known.options | {"reduction": "none"}), mask)
        # Exact for any loss, though its shapes depend on the data and so it runs task by task.
        return function(outputs[mask], targets[mask])

    def _matched(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """In the shapes and types that the loss takes."""
        if (known := self.known) is None:
            return align(outputs, targets) if self.spec and self.spec.is_aligned else outputs, targets
        if known.kind != "classes":
            return align(outputs, targets), targets.to(outputs.dtype)
        if self.spec is not None and self.spec.class_axis != 1:
            outputs = outputs.movedim(self.spec.class_axis, 1)
        return outputs, targets if targets.is_floating_point() else targets.long()

    def check(self, outputs: Tensor, examples: Examples, structured: Structured | None = None) -> None:
        """Refuse outputs that do not suit the targets."""
        if (known := self.known) is None:
            return
        matched, targets = self._matched(outputs, examples.y)
        is_labels = not targets.is_floating_point()
        expected = matched.shape[:1] + matched.shape[2:] if is_labels else matched.shape
        if expected != targets.shape or (known.kind == "classes" and matched.ndim < 2):
            raise FlatshotError(f"the model's outputs are {list(outputs.shape)}, but the targets {list(targets.shape)}")
        if is_labels:
            require_outputs_for(targets[targets != known.ignore_index], matched.shape[1])


def require_outputs_for(labels: Tensor, outputs: int) -> None:
    """Refuse labels that no output stands for."""
    advice = "labels count from 0 within each task"
    if outputs == 1:
        advice = "classes need an output each, and one logit needs loss=F.binary_cross_entropy_with_logits"
    if labels.numel() and int(labels.min()) < 0:
        raise FlatshotError(f"there is a label {int(labels.min())}, which the loss does not ignore; {advice}")
    if labels.numel() and (largest := max(1, int(labels.max()))) >= outputs:
        raise FlatshotError(f"the model has {outputs} outputs, too few for label {largest}; {advice}")


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of `[*mask.shape, ...]` values over each task's real examples."""
    return torch.where(mask, values.reshape(*mask.shape, -1).mean(-1), 0).sum(-1) / mask.sum(-1)


def per_example(mask: Tensor, like: Tensor) -> Tensor:
    """Shaped to broadcast against `like`."""
    return mask.reshape(*mask.shape, *[1] * (like.ndim - mask.ndim))
