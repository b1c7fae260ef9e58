"""Adapting to more classes than a model's own head has outputs."""

import warnings
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from flatshot.core.episodes import Episodes
from flatshot.core.errors import FlatshotError, FlatshotWarning
from flatshot.methods import ClassMeans, LinearStart, Method, Prototypes, Support
from flatshot.methods.adaptable import Adaptable
from flatshot.methods.bilevel import Bilevel
from flatshot.methods.method import DEFAULT_PARTS
from flatshot.methods.part_tensors import depends_on_weights
from flatshot.prediction.adapted import adapt_to, own_copy

_MEANS_MARGIN = 2.0
"""The logit by which a class's mean leads a typical other one's. Chosen on validation classes."""


@dataclass(frozen=True)
class _Widened(LinearStart, abstract=True):
    """The trained outputs in turn, plus class means.

    The body has learned to adapt under the trained outputs, and the means tell apart the classes that share one.
    Features that were not trained for distances have any scale, so the distance between the means is taken as the unit.
    """

    weight: Tensor
    bias: Tensor
    takes_padding: ClassVar[bool] = True
    keeps_its_place: ClassVar[bool] = True

    def __post_init__(self) -> None:
        """It is never saved, so its settings may be tensors."""

    def start(self, support: Support) -> tuple[Tensor, Tensor]:
        weight, bias = ClassMeans().start(support)
        share = _MEANS_MARGIN / torch.pdist(weight / 2).square().mean().clamp(min=1e-12)
        rows = torch.arange(len(bias), device=bias.device) % len(self.bias)
        return self.weight[rows] + share * weight, self.bias[rows] + share * bias


def widened(own: Adaptable, ways: int) -> Adaptable:
    """`own`, from `own_copy`, with a head that is made from the support set and so suits `ways` classes.

    A part whose tensors were laid out for the trained head gives way to the default one, and so does a solver that
    needs every weight to start from θ. The co-learner, whose outputs are fixed, is left out.
    """
    method, meta_model = own.method, own.meta_model
    meta_model.uses_head = True
    head = meta_model.head_name and meta_model.head
    has_no_body = isinstance(head, nn.Module) and meta_model.names_in(head) == meta_model.names_in(meta_model.model)
    if not isinstance(head, nn.Linear) or head.bias is None or has_no_body:
        return replace(own, method=Method(method.name, head=Prototypes(), inner_steps=0))

    roles = "inner", "solver", "rates", "inner_loss"
    plainest = {role: DEFAULT_PARTS[role] for role in (*roles, "outer", "co_mode")}
    changed = replace(method, head=_Widened(head.weight.detach(), head.bias.detach()), co_learner=None, **plainest)
    has_same_weights = meta_model.adapted_names(changed) == meta_model.adapted_names(method)
    for role in roles:
        if any((part := method.parts[role]).objections(changed)):
            continue
        kept = replace(changed, **{role: part})  # type: ignore[arg-type]
        if part.has_tensors:
            if not has_same_weights and depends_on_weights(part, meta_model.setup_for(role, method)):
                continue
            if not Bilevel(kept, meta_model.sections(kept), ways).suits_ways(meta_model, role):
                continue
        changed = kept
    if lost := [part.kind for role in roles if (part := method.parts[role]).learns and changed.parts[role] is not part]:
        message = (
            f"{' and '.join(lost)} learned values for the trained head alone, so {ways} classes adapt without them"
        )
        warnings.warn(message, FlatshotWarning, stacklevel=2)
    return replace(own, method=changed)


def predict_one_by_one(adaptable: Adaptable, episodes: Episodes, inner_steps: int | None, predict_with: str) -> Tensor:
    """The queries' outputs for more classes than the head has: each episode gets what a predictor would give."""
    if adaptable.norm == "transductive" or predict_with != "head" or episodes.context is not None:
        raise FlatshotError("more ways than were trained need the head, a norm that is not transductive, and no graph")
    own, episodes = widened(own_copy(adaptable), episodes.count_ways()), adaptable.own(episodes)
    if inner_steps is not None and not own.method.is_metric:
        own = replace(own, method=replace(own.method, test_steps=inner_steps))
    tasks = zip(episodes.support_x, episodes.support_y, episodes.query_x, strict=True)
    return torch.stack([adapt_to(own, x, y)(queries) for x, y, queries in tasks])
