"""The methods of the two papers, and those that they compare with."""

from typing import Any

from flatshot.methods.directions import SAGM, SAM
from flatshot.methods.registry import register
from flatshot.methods.solvers import Implicit, Reptile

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

_ON_GRAPHS: dict[str, Any] = {"first_order": True, "inner_lr": 0.05, "inner_steps": 20}
register("g-meta", "Classifies a node by its 2-hop subgraph", "Huang and Zitnik, 2020", subgraphs=True, **_ON_GRAPHS)
register("amm-gnn", "Scales a graph's features for each task", "Wang et al., 2020", scales_features=True, **_ON_GRAPHS)
