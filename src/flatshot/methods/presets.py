"""The named methods."""

import dataclasses
from typing import Any, NamedTuple

from flatshot.core.errors import FlatshotError, require_known
from flatshot.methods.directions import SAGM, SAM, Direction
from flatshot.methods.method import PARTS, Method, make_part
from flatshot.methods.solvers import Implicit, Reptile, Solver


class Preset(NamedTuple):
    method: Method
    summary: str
    paper: str
    own_settings: frozenset[str]
    """The fields that it was registered with, which a data set's general defaults leave alone."""


METHODS: dict[str, Preset] = {}


def register(name: str, summary: str, paper: str = "", **parts: Any) -> None:
    """Name a composition. `parts` are fields of `Method`; a data set's defaults fill in only the others."""
    METHODS[name] = Preset(Method(name, **parts), summary, paper, frozenset(parts))


def method(name: str, **settings: Any) -> Method:
    """The named method, changed by `settings`: any field of `Method`, or of its directions and solver.

    `inner`, `outer` and `solver` take a part or its name, such as `"sagm"`. `alpha` and `delta` set both levels, and
    `inner_alpha`, `outer_delta` and so on set one. `co_learner=γ` adds CML.
    """
    require_known("method", name, METHODS)
    chosen = METHODS[name].method
    parts = {role: settings.pop(role, getattr(chosen, role)) for role in PARTS}
    parts = {role: make_part(role, part) if isinstance(part, str) else part for role, part in parts.items()}
    unused = set(settings) - _FIELDS
    for role, part in parts.items():
        # A setting for one level comes second, and so wins over one for both.
        for prefix in ("", f"{role}_"):
            own = {key: settings[prefix + key] for key in part.settings() if prefix + key in settings}
            parts[role] = dataclasses.replace(parts[role], **own)
            unused -= {prefix + key for key in own}
    for key in sorted(unused):
        require_known("setting", key, sorted(_FIELDS | part_settings()))
        in_use = ", ".join(f"{role} is {part.kind}" for role, part in parts.items())
        raise FlatshotError(f"{name} has no use for {key} ({in_use})")
    return dataclasses.replace(chosen, **parts, **{key: settings[key] for key in settings.keys() & _FIELDS})


def setting_types() -> dict[str, Any]:
    """Every setting that `method` takes, with those of the parts imported so far, and its type annotation."""
    fields = [
        field for family in PARTS.values() for kind in family.kinds.values() for field in dataclasses.fields(kind)
    ]
    types = {field.name: field.type for field in (*fields, *dataclasses.fields(Method)) if field.name != "name"}
    types |= {name: types[name.partition("_")[2]] for name in part_settings() - types.keys()}
    return types | dict.fromkeys(PARTS, str)


def part_settings() -> set[str]:
    """Every setting that some direction or solver takes."""

    def of(family: type[Direction | Solver]) -> set[str]:
        return {field.name for kind in family.kinds.values() for field in dataclasses.fields(kind)}

    return of(Solver) | {prefix + key for key in of(Direction) for prefix in ("", "inner_", "outer_")}


_FIELDS = {field.name for field in dataclasses.fields(Method)} - {"name"}
_MAML, _SHARP, _CML = "Finn et al., 2017", "Abbas et al., 2022", "Cooperative Meta-Learning, UAI 2024"
_DGS = "DGS-MAML, 2025"

register("maml", "Learns where gradient descent should start", _MAML)
register("fomaml", "MAML without second derivatives", _MAML, first_order=True)
register("sharp-maml-low", "SAM in the inner loop", _SHARP, inner=SAM())
register("sharp-maml-up", "SAM in the outer loop", _SHARP, outer=SAM())
register("sharp-maml", "SAM in both loops", _SHARP, inner=SAM(), outer=SAM())
register("dgs-maml", "Gradient matching in both loops", _DGS, inner=SAGM(), outer=SAGM())
register("cml", "MAML with a co-learner that augments the meta-gradient", _CML, co_learner=1.0)
register("dgs-cml", "DGS-MAML with CML's co-learner", f"{_DGS}; {_CML}", inner=SAGM(), outer=SAGM(), co_learner=1.0)
register("cl", "CML's ablation in which the co-learner adapts too", _CML, co_learner=1.0, co_mode="adapts")
register("cml-noise", "CML's control: noise for the co-learner's gradient", _CML, co_learner=1.0, co_mode="noise")
register("anil", "Only the head adapts", "Raghu et al., 2020", adapts="head")
register("boil", "Only the body adapts", "Oh et al., 2021", adapts="body", inner_lr=0.5, inner_steps=1)
register(
    "meta-sgd", "Learns a rate for each weight", "Li et al., 2017", rates="per-weight", inner_lr=0.1, inner_steps=1
)
register(
    "maml++",
    "Rates and norms for each step, and a loss on every step",
    "Antoniou et al., 2019",
    rates="per-step",
    step_norms=True,
    multi_step=500,
)
register(
    "cavia", "Only a context vector adapts", "Zintgraf et al., 2019", adapts="context", inner_lr=1.0, inner_steps=2
)
register(
    "reptile",
    "Moves towards the adapted weights",
    "Nichol et al., 2018",
    solver=Reptile(),
    inner_lr=0.001,
    inner_steps=5,
)
register("imaml", "Differentiates the inner optimum implicitly", "Rajeswaran et al., 2019", solver=Implicit())
register("protonet", "Nearest class mean", "Snell et al., 2017", head="prototypes", inner_steps=0)
register("matchingnet", "Attention over the support set", "Vinyals et al., 2016", head="matching", inner_steps=0)
register("proto-maml", "MAML with a head started from class means", "Triantafillou et al., 2020", head="class-means")

_ON_GRAPHS = {"first_order": True, "inner_lr": 0.05, "inner_steps": 20}
register("g-meta", "Classifies a node by its 2-hop subgraph", "Huang and Zitnik, 2020", subgraphs=True, **_ON_GRAPHS)
register("amm-gnn", "Scales a graph's features for each task", "Wang et al., 2020", scales_features=True, **_ON_GRAPHS)
