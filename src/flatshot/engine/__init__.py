"""Losses, gradients and Hessian-vector products of any module, for many tasks at once."""

from flatshot.engine import state
from flatshot.engine.batch import Batch
from flatshot.engine.core import Engine
from flatshot.engine.losses import Loss, LossFunction
from flatshot.engine.network import Measure, Network, Task, call
from flatshot.engine.norms import NORMS, as_in_support
from flatshot.engine.weights import Layout, Partition, Weights
from flatshot.engine.workload import Workload

__all__ = [
    "NORMS",
    "Batch",
    "Engine",
    "Layout",
    "Loss",
    "LossFunction",
    "Measure",
    "Network",
    "Partition",
    "Task",
    "Weights",
    "Workload",
    "as_in_support",
    "call",
    "state",
]
