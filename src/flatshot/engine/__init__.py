"""Losses, gradients and Hessian-vector products of any module, for many tasks at once."""

from flatshot.engine import state
from flatshot.engine.batch import Batch
from flatshot.engine.core import Engine
from flatshot.engine.kernels.norms import NORMS, as_in_support
from flatshot.engine.losses import Loss, LossFunction
from flatshot.engine.network import Network, Task, TaskFunction, call
from flatshot.engine.runtime.workload import Workload
from flatshot.engine.weights import Layout, Partition, Weights

__all__ = [
    "NORMS",
    "Batch",
    "Engine",
    "Layout",
    "Loss",
    "LossFunction",
    "Network",
    "Partition",
    "Task",
    "TaskFunction",
    "Weights",
    "Workload",
    "as_in_support",
    "call",
    "state",
]
