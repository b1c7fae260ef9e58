"""A method: inner direction × outer direction × solver × rates × what adapts × head × inner loss × co-learner."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from flatshot.core.errors import FlatshotError, require_count, require_known, require_rate
from flatshot.methods.adapts import Adapts, All
from flatshot.methods.cooperation import Cooperation, FixedCoLearner
from flatshot.methods.directions import Direction, Plain
from flatshot.methods.heads import Head, Linear
from flatshot.methods.inner_losses import InnerLoss, TaskLoss
from flatshot.methods.parts import Part
from flatshot.methods.rates import Fixed, Rates
from flatshot.methods.solvers import Solver, Unrolled

ROLES: dict[str, type[Part]] = {
    "inner": Direction,
    "outer": Direction,
    "solver": Solver,
    "rates": Rates,
    "adapts": Adapts,
    "head": Head,
    "inner_loss": InnerLoss,
    "co_mode": Cooperation,
}
IN_TASK = ("head", "inner_loss")
"""The roles of the parts that are written for one task, and that the engine batches with the model."""
IN_LOOP = ("inner", "solver", "rates")
"""Those of the parts that see a row for each task."""
OUTSIDE = ("outer", "co_mode")
"""Those of the parts that see the whole meta-batch's gradient."""


@dataclass(frozen=True)
class Method:
    """What a learner computes. `flatshot.method` makes one from a name and settings. A part may be given by name."""

    name: str = "maml"
    inner: Direction = field(default_factory=Plain)
    """Which way an inner step goes."""
    outer: Direction = field(default_factory=Plain)
    """What the optimiser gets in place of the meta-gradient."""
    solver: Solver = field(default_factory=Unrolled)
    """How a task is adapted to, and how the meta-gradient gets back through that."""
    rates: Rates = field(default_factory=Fixed)
    """How far an inner step goes."""
    adapts: Adapts = field(default_factory=All)
    """Which weights the inner loop changes."""
    head: Head = field(default_factory=Linear)
    """How class scores come from features."""
    inner_loss: InnerLoss = field(default_factory=TaskLoss)
    """What the inner loop descends."""
    co_mode: Cooperation = field(default_factory=FixedCoLearner)
    """What the co-learner does, if there is one."""
    co_learner: float | None = None
    """γ, the weight of the co-learner's query loss."""
    inner_lr: float = 0.1
    """β, the inner learning rate, or where learned ones start."""
    inner_steps: int = 5
    test_steps: int | None = None
    """Inner steps when predicting, if not `inner_steps`."""
    first_order: bool = False
    """Treat inner directions as constants."""
    clip: float | None = None
    """The largest norm of an inner direction."""
    step_norms: bool = False
    """Give each inner step its own norm parameters, which do not adapt."""
    multi_step: int = 0
    """For this many outer steps the query loss is spread over all inner steps, and moves to the last."""
    subgraphs: bool = False
    """On a graph, encode each node's 2-hop subgraph and take its mean."""
    scales_features: bool = False
    """On a graph, scale the features for each task by a learned map of some of its nodes."""

    def __post_init__(self) -> None:
        for role, part in self.parts.items():
            object.__setattr__(self, role, part_for(role, part))
        require_rate("inner_lr", self.inner_lr)
        for name in ("clip", "co_learner"):
            if getattr(self, name) is not None:
                require_rate(name, getattr(self, name))
        for name in ("inner_steps", "multi_step", *["test_steps"] * (self.test_steps is not None)):
            require_count(name, getattr(self, name), minimum=0)
        for reason in self._objections():
            raise FlatshotError(f"{self.name}: {reason}")

    def _objections(self) -> Iterator[str]:
        if self.is_metric:
            roles = *IN_LOOP, "adapts", "inner_loss"
            settings = "inner_steps", "test_steps", "clip", "first_order", "step_norms", "multi_step"
            inner = [f"{role}={part.kind!r}" for role in roles if (part := self.parts[role]) != DEFAULT_PARTS[role]]
            for setting in inner + [f"{name}={value}" for name in settings if (value := getattr(self, name))]:
                yield (
                    f"with head={self.head.kind!r} it has no inner loop, so {setting} does not apply (an outer "
                    "direction does; or try proto-maml)"
                )
            if self.co_learner is not None:
                yield "a co-learner learns a task's labels through the adapted body, and here nothing adapts"
        for role, part in self.parts.items():
            yield from part.objections(self)
            if part.learns and role not in (*IN_TASK, *IN_LOOP):
                yield f"as {role}, {part.kind} is not differentiated, so what it builds would never be learned"
        if self.needs_unrolling and not self.solver.unrolls:
            yield "it does not differentiate the inner steps, so cannot learn or weigh them"
        if self.adapts.has_state:
            yield "what adapts is chosen once, and can carry no state"
        if self.inner.learns and self.first_order:
            yield "a learned inner direction would get no gradient, since first_order holds it constant"
        if self.co_mode != DEFAULT_PARTS["co_mode"] and self.co_learner is None:
            yield f"co_mode={self.co_mode.kind!r} needs a co_learner"
        if (self.needs_unrolling or self.solver.learns) and self.inner_steps == 0:
            yield "per-step settings need at least one inner step"

    @property
    def parts(self) -> dict[str, Part]:
        """Each part, by its role."""
        return {role: getattr(self, role) for role in ROLES}

    @property
    def is_metric(self) -> bool:
        """Whether it compares features, and so has no inner loop."""
        return self.head.is_metric

    @property
    def needs_classes(self) -> bool:
        """Whether its head is made from each support set's classes, and so suits any number of them."""
        return self.head.needs_classes

    @property
    def starts_head(self) -> bool:
        """Whether the model's own head is started afresh for each task."""
        return self.needs_classes and not self.is_metric

    @property
    def adapts_everything(self) -> bool:
        """Whether all that is meta-learned is where the inner loop starts."""
        return self.adapts == All() and not (self.needs_classes or self.scales_features)

    @property
    def needs_unrolling(self) -> bool:
        """Whether something is learned or weighed through the inner steps themselves."""
        learns = self.rates.learns or self.inner.learns or self.inner_loss.learns
        return learns or self.step_norms or self.multi_step > 0

    @property
    def steps_at_test(self) -> int:
        return self.inner_steps if self.test_steps is None else self.test_steps

    @property
    def is_second_order(self) -> bool:
        return self.solver.is_second_order and self.inner_steps > 0 and not self.first_order

    def tunable(self) -> dict[str, float]:
        """The settings that a search may vary on a logarithmic scale, with their values here."""
        values = {"inner_lr": None if self.is_metric else self.inner_lr, "co_learner": self.co_learner}
        own = {name: value for name, value in values.items() if value}
        return own | {name: value for part in self.parts.values() for name, value in part.tunable().items()}

    def require_predictor(self, predict_with: str) -> None:
        require_known("predict_with", predict_with, ("head", "co-learner"))
        if predict_with == "co-learner" and self.co_learner is None:
            raise FlatshotError(f"there is no co-learner to predict with: {self.name} trains without one")

    def to_json(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return values | {role: part.to_json() for role, part in self.parts.items()}

    def modules(self) -> dict[str, str]:
        """Where each of the user's own parts is defined, by its role."""
        return {role: type(part).__module__ for role, part in self.parts.items() if not part.is_built_in}

    @classmethod
    def from_json(cls, values: Mapping[str, Any], modules: Mapping[str, str] | None = None) -> "Method":
        """The reverse of `to_json`. It imports nothing, and names which of the `modules` is lacking."""
        for role, module in (modules or {}).items():
            if (kind := values[role]["kind"]) not in ROLES[role].kinds:
                where = "the script that trained it" if module == "__main__" else module
                option = "MODULE" if module == "__main__" else module
                raise FlatshotError(
                    f"{values['name']} has your own {role}, {kind!r}, from {where}; "
                    f"import that first, or pass --import {option}"
                )
        parts: dict[str, Any] = {role: family.named(**values[role]) for role, family in ROLES.items()}
        return cls(**{**values, **parts})


DEFAULT_PARTS: dict[str, Any] = {
    each.name: each.default_factory() for each in dataclasses.fields(Method) if callable(each.default_factory)
}


def part_for(role: str, part: Part | str) -> Part:
    family = ROLES[role]
    if isinstance(part, str):
        return family.named(part)
    if not isinstance(part, family):
        raise FlatshotError(f"{role} must be a name or an instance of fs.methods.{family.__name__}, not {part!r:.80}")
    return part
