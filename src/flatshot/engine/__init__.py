"""Losses, gradients and Hessian-vector products of any module, for many tasks at once."""

from flatshot.engine import state
from flatshot.engine.audit import Trial
from flatshot.engine.batch import Batch
from flatshot.engine.core import Assignment, Engine
from flatshot.engine.kernels.norms import NORMS, as_in_support
from flatshot.engine.losses import Loss, LossFunction
from flatshot.engine.network import Network, Task, TaskFunction, call
from flatshot.engine.watch import Memo
from flatshot.engine.weights import Layout, Partition, Weights
from flatshot.engine.workload import Workload

__all__ = [
    "NORMS",
    "Assignment",
    "Batch",
    "Engine",
    "Layout",
    "Loss",
    "LossFunction",
    "Memo",
    "Network",
    "Partition",
    "Task",
    "TaskFunction",
    "Trial",
    "Weights",
    "Workload",
    "as_in_support",
    "call",
    "state",
]
