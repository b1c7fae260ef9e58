"""The papers' networks, as ordinary modules, and their co-learners."""

from flatshot.models.blueprints import Blueprint, CoLearner, blueprint_of, build, co_learner_for, is_built_in, seeded
from flatshot.models.convolutional import conv4
from flatshot.models.dense import mlp
from flatshot.models.graph import gcn
from flatshot.models.own import Difference
from flatshot.models.residual import resnet12

__all__ = [
    "Blueprint",
    "CoLearner",
    "Difference",
    "blueprint_of",
    "build",
    "co_learner_for",
    "conv4",
    "gcn",
    "is_built_in",
    "mlp",
    "resnet12",
    "seeded",
]
