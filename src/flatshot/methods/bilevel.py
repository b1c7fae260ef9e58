"""A method on a model: how θ is laid out, and which losses the two levels have."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from flatshot.core.errors import FlatshotError
from flatshot.engine import Layout, Partition, Trial
from flatshot.engine.replay import constant
from flatshot.methods.directions import names_a_bias
from flatshot.methods.heads import Prototypes
from flatshot.methods.inner_losses import TaskLoss
from flatshot.methods.meta_model import HEAD_ADVICE, MetaModel
from flatshot.methods.method import IN_LOOP, OUTSIDE, Method
from flatshot.methods.objectives import Prediction, QueryLoss, SupportLoss
from flatshot.methods.part_tensors import shapes_for
from flatshot.methods.sections import Sections


@dataclass(frozen=True)
class Bilevel:
    """The problem that a method poses on a model. It holds no tensor, so equal problems share their traces."""

    method: Method
    sections: Sections
    ways: int
    """Classes per task, for heads that are made from the support set."""

    @classmethod
    def of(cls, meta_model: MetaModel, method: Method, ways: int = 0) -> "Bilevel":
        problem = cls(method, meta_model.sections(method), ways)
        for role, part in method.parts.items():
            if not part.has_tensors:
                continue
            own = meta_model.tensors_of(role).shapes
            if own != shapes_for(part, meta_model.setup_for(role, method, problem.sections)):
                raise FlatshotError(
                    f"the model's trainable parameters or its head have changed, and {method.name} keeps values for "
                    f"the earlier ones; make a new Learner, or {HEAD_ADVICE}"
                )
            if not problem.suits_ways(meta_model, role):
                raise FlatshotError(
                    f"{part.kind} keeps values for each of the {meta_model.linear_head().out_features} outputs of the "
                    f"model's head, and these tasks have {ways} classes"
                )
        return problem

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.method, self.sections, self.ways))

    def suits_ways(self, meta_model: MetaModel, role: str) -> bool:
        """Whether the tensors of the part in this role serve a head that is resized to `ways`."""
        part, method = self.method.parts[role], self.method
        if part.resizes or not method.starts_head:
            return True
        resized = meta_model.setup_for(role, method, self.sections, self.ways)
        return meta_model.tensors_of(role).shapes == shapes_for(part, resized)

    @functools.cached_property
    def theta(self) -> Layout:
        return self.sections.theta

    @functools.cached_property
    def partition(self) -> Partition:
        return Partition(self.sections.adapted_for(self.ways if self.method.starts_head else 0), self.sections.shared)

    @functools.cached_property
    def is_built_in(self) -> bool:
        """Whether all that runs outside the tasks is flatshot's own Python, which reads nothing but its settings."""
        return all(self.method.parts[role].is_built_in for role in (*IN_LOOP, *OUTSIDE))

    def support_loss(self, step: int = 0, minibatch: int | None = None) -> SupportLoss:
        method = self.method
        co_weight = method.co_learner or 0.0 if method.co_mode.adapts else 0.0
        own_step = max(0, min(step, method.inner_steps - 1)) if method.inner_loss.reads_step else None
        return SupportLoss(method.inner_loss, self.sections.adapted.names, co_weight, minibatch, own_step)

    @property
    def prediction(self) -> Prediction:
        return Prediction(self.method.head, self.ways) if self.method.is_metric else Prediction()

    @property
    def query_loss(self) -> QueryLoss:
        return QueryLoss(self.prediction, self.method.co_learner or 0.0)

    def trial(self, *, differentiated: bool) -> Trial:
        """What needs no adaptation first, and so what the engine can try the model on."""
        method, second_order = self.method, differentiated and self.method.is_second_order
        inner_loss = None if method.inner_loss == TaskLoss() else self.support_loss()
        if not method.needs_classes:
            return Trial(self.support_loss(), self.prediction, second_order, inner_loss)
        prediction = self.prediction if method.is_metric else Prediction(Prototypes(), self.ways)
        return Trial(QueryLoss(prediction), prediction, second_order, inner_loss)


@functools.cache
def biases(layout: Layout, device: torch.device) -> Tensor:
    """Which entries of a flat vector are biases."""
    pieces = zip(layout.names, layout.sizes, strict=True)
    return constant(torch.cat([torch.full((size,), names_a_bias(name)) for name, size in pieces]).to(device))
