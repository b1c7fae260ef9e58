"""Meta-learning methods, as equations. A method is a composition of parts, and the named ones are presets."""

from flatshot.methods import presets  # noqa: F401  It registers them.
from flatshot.methods.adapts import Adapts, All, BodyOnly, Context, HeadOnly, NoNorm, Parameters
from flatshot.methods.cooperation import AdaptingCoLearner, Cooperation, FixedCoLearner, NoiseCoLearner
from flatshot.methods.directions import ASAM, GSAM, SAGM, SAM, Direction, Plain
from flatshot.methods.heads import ClassMeans, Head, Linear, LinearStart, Matching, Prototypes, Support
from flatshot.methods.inner_losses import InnerLoss, SupportPass, TaskLoss
from flatshot.methods.loop import InnerLoop
from flatshot.methods.method import Method
from flatshot.methods.parts import Composition, Count, NonNegative, Part, Setup
from flatshot.methods.published import ALFA, Curvature, MeTAL, Ridge
from flatshot.methods.rates import Fixed, PerStep, PerWeight, Rates
from flatshot.methods.registry import METHODS, method, register, setting_types
from flatshot.methods.solvers import Implicit, Reptile, Solver, Unrolled

__all__ = [
    "ALFA",
    "ASAM",
    "GSAM",
    "METHODS",
    "SAGM",
    "SAM",
    "AdaptingCoLearner",
    "Adapts",
    "All",
    "BodyOnly",
    "ClassMeans",
    "Composition",
    "Context",
    "Cooperation",
    "Count",
    "Curvature",
    "Direction",
    "Fixed",
    "FixedCoLearner",
    "Head",
    "HeadOnly",
    "Implicit",
    "InnerLoop",
    "InnerLoss",
    "Linear",
    "LinearStart",
    "Matching",
    "MeTAL",
    "Method",
    "NoNorm",
    "NoiseCoLearner",
    "NonNegative",
    "Parameters",
    "Part",
    "PerStep",
    "PerWeight",
    "Plain",
    "Prototypes",
    "Rates",
    "Reptile",
    "Ridge",
    "Setup",
    "Solver",
    "Support",
    "SupportPass",
    "TaskLoss",
    "Unrolled",
    "method",
    "register",
    "setting_types",
]
