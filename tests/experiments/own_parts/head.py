from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

import flatshot as fs


@dataclass(frozen=True)
class Cosine(fs.methods.Head):
    """The cosine to each class's mean, with a learned weight for each feature."""

    sharpness: float = 5.0

    def build(self, setup):
        return nn.Parameter(torch.ones(setup.features))

    def scores(self, queries, support):
        return self.sharpness * F.normalize(queries * self.learned) @ F.normalize(support.class_means * self.learned).T


fs.methods.register("cosine-method", "A weighted cosine", head=Cosine())
