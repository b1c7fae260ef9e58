"""A method: inner direction × outer direction × solver × what adapts × rates × head × co-learner."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from flatshot.core.errors import FlatshotError, require_count, require_known, require_rate
from flatshot.methods.directions import Direction, Plain
from flatshot.methods.parts import Part
from flatshot.methods.solvers import Implicit, Reptile, Solver, Unrolled

PARTS: dict[str, type[Part]] = {"inner": Direction, "outer": Direction, "solver": Solver}
CHOICES = {
    "adapts": ("all", "head", "body", "no-norm", "context"),
    "rates": ("fixed", "per-weight", "per-step"),
    "head": ("linear", "class-means", "prototypes", "matching"),
    "co_mode": ("fixed", "adapts", "noise"),
}


@dataclass(frozen=True)
class Method:
    """What a learner computes. `flatshot.method` makes one from a name and settings."""

    name: str = "maml"
    inner: Direction = field(default_factory=Plain)
    outer: Direction = field(default_factory=Plain)
    solver: Solver = field(default_factory=Unrolled)
    inner_lr: float = 0.1
    inner_steps: int = 5
    test_steps: int | None = None
    """Inner steps when predicting, if not `inner_steps`."""
    first_order: bool = False
    """Treat inner directions as constants."""
    clip: float | None = None
    """The largest norm of an inner direction."""
    adapts: str = "all"
    """`all`, `head`, `body`, `no-norm` (all but the norm layers), or only a `context` vector."""
    context_size: int | None = None
    """Entries in that vector: by default 100 in a convolutional network and 5 in any other."""
    rates: str = "fixed"
    """`fixed`, learned `per-weight`, or learned `per-step` and tensor."""
    step_norms: bool = False
    """Give each inner step its own norm parameters, which do not adapt."""
    multi_step: int = 0
    """For this many outer steps the query loss is spread over all inner steps, and moves to the last."""
    head: str = "linear"
    """The model's own `linear` head, one started from `class-means`, or none: `prototypes` or `matching`."""
    temperature: float = 1.0
    """Divides the cosines of a `matching` head."""
    co_learner: float | None = None
    """γ, the weight of the co-learner's query loss."""
    co_mode: str = "fixed"
    """The co-learner stays `fixed` in the inner loop, `adapts` too, or has its gradient replaced by `noise`."""
    subgraphs: bool = False
    """On a graph, encode each node's 2-hop subgraph and take its mean."""
    scales_features: bool = False
    """On a graph, scale the features for each task by a learned map of some of its nodes."""

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            require_known(name, getattr(self, name), choices)
        require_rate("inner_lr", self.inner_lr)
        require_rate("temperature", self.temperature)
        for name in ("clip", "co_learner"):
            if getattr(self, name) is not None:
                require_rate(name, getattr(self, name))
        for name, minimum in {"inner_steps": 0, "multi_step": 0}.items():
            require_count(name, getattr(self, name), minimum)
        for name, minimum in {"test_steps": 0, "context_size": 1}.items():
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), minimum)
        for is_meaningless, reason in self._objections():
            if is_meaningless:
                raise FlatshotError(f"{self.name}: {reason}")

    def _objections(self) -> list[tuple[bool, str]]:
        reptile, implicit = isinstance(self.solver, Reptile), isinstance(self.solver, Implicit)
        per_step = self.rates != "fixed" or self.step_norms or self.multi_step > 0
        has_co_learner = self.co_learner is not None
        shapes_inner_loop = (
            self.inner != Plain() or self.solver != Unrolled() or self.adapts != "all" or self.first_order or per_step
        )
        return [
            (
                self.is_metric and bool(shapes_inner_loop or self.inner_steps or self.test_steps or self.clip),
                "it has no inner loop, so inner settings do not apply (an outer direction does; or try proto-maml)",
            ),
            (
                self.is_metric and has_co_learner,
                "a co-learner learns a task's labels through the adapted body, and here nothing adapts",
            ),
            (reptile and has_co_learner, "a co-learner adds to the query loss, and Reptile has none"),
            (
                reptile and (self.adapts != "all" or self.head != "linear" or self.scales_features),
                "Reptile learns only where the weights start, so all of them must adapt from there",
            ),
            (
                (reptile or implicit) and per_step,
                "it does not differentiate the inner steps, so cannot learn or weigh them",
            ),
            (implicit and self.first_order, "the implicit gradient is second-order by definition; try fomaml"),
            (self.co_mode != "fixed" and not has_co_learner, f"co_mode={self.co_mode!r} needs a co_learner"),
            (self.temperature != 1 and self.head != "matching", "temperature is for a matching head"),
            (self.temperature < 0.02, "a temperature below 0.02 would overflow the attention"),
            (self.context_size is not None and self.adapts != "context", "context_size needs adapts='context'"),
            (per_step and self.inner_steps == 0, "per-step settings need at least one inner step"),
        ]

    @property
    def is_metric(self) -> bool:
        """Whether it compares features instead of adapting weights."""
        return self.head in ("prototypes", "matching")

    @property
    def needs_classes(self) -> bool:
        """Whether its head is made from each support set's classes, and so suits any number of them."""
        return self.head != "linear"

    def tunable(self) -> dict[str, float]:
        """The settings that a search may vary on a logarithmic scale, with their values here."""
        radii = self.inner.settings() | self.outer.settings()
        values = {"inner_lr": None if self.is_metric else self.inner_lr, "co_learner": self.co_learner}
        values |= {name: radii.get(name) for name in ("alpha", "delta")}
        return {name: value for name, value in values.items() if value}

    @property
    def steps_at_test(self) -> int:
        return self.inner_steps if self.test_steps is None else self.test_steps

    @property
    def is_second_order(self) -> bool:
        return not (self.first_order or self.inner_steps == 0 or isinstance(self.solver, Reptile))

    def require_predictor(self, predict_with: str) -> None:
        require_known("predict_with", predict_with, ("head", "co-learner"))
        if predict_with == "co-learner" and self.co_learner is None:
            raise FlatshotError(f"there is no co-learner to predict with: {self.name} trains without one")

    def to_json(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return values | {name: {"kind": values[name].kind, **values[name].settings()} for name in PARTS}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Method":
        parts: dict[str, Any] = {name: make_part(name, **values[name]) for name in PARTS}
        return cls(**values | parts)


def make_part(role: str, kind: str, **settings: Any) -> Part:
    family = PARTS[role]
    require_known(family.__name__.lower(), kind, family.kinds)
    return family.kinds[kind](**settings)
