"""Meta-learning methods, as equations. A method is a composition of parts, and the named ones are presets."""

from flatshot.methods.directions import ASAM, GSAM, SAGM, SAM, Direction, Plain
from flatshot.methods.method import Method
from flatshot.methods.presets import METHODS, method, register, setting_types
from flatshot.methods.solvers import Implicit, InnerLoop, Reptile, Solver, Unrolled

__all__ = [
    "ASAM",
    "GSAM",
    "METHODS",
    "SAGM",
    "SAM",
    "Direction",
    "Implicit",
    "InnerLoop",
    "Method",
    "Plain",
    "Reptile",
    "Solver",
    "Unrolled",
    "method",
    "register",
    "setting_types",
]
