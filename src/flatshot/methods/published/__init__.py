"""Methods that are each one file, written with nothing but what `flatshot.methods` offers to everyone."""

from flatshot.methods.published.alfa import ALFA
from flatshot.methods.published.meta_curvature import Curvature
from flatshot.methods.published.metal import MeTAL
from flatshot.methods.published.r2d2 import Ridge

__all__ = ["ALFA", "Curvature", "MeTAL", "Ridge"]
