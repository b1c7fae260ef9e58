"""Sine waves of random amplitude and phase (Finn, Abbeel and Levine, 2017)."""

import math

from torch import Tensor

from flatshot.core import prng
from flatshot.core.episodes import Episodes
from flatshot.core.inputs import VectorInputs
from flatshot.datasets.identity import digest_of
from flatshot.datasets.splitting import SPLITS, EpisodeSize
from flatshot.datasets.tasks import Origin, Splits, Tasks


class SineWaves(Tasks):
    """Regression of y = A·sin(x − p), with A in [0.1, 5], p in [0, π] and x in [−5, 5]."""

    def __init__(self, split: str, shots: int, queries: int, origin: Origin | None = None) -> None:
        self.split, self.shots, self.queries, self.origin = split, shots, queries, origin

    @property
    def ranked_per_episode(self) -> int:
        return 0

    def draw(self, keys: Tensor) -> Episodes:
        amplitude, phase, x = prng.uniform(keys, 2 + self.shots + self.queries, 1).tensor_split((1, 2), dim=1)
        x = x * 10 - 5
        y = x.sub(phase, alpha=math.pi).sin_().mul_(amplitude * 4.9 + 0.1)
        support_x, query_x = x.tensor_split((self.shots,), dim=1)
        support_y, query_y = y.tensor_split((self.shots,), dim=1)
        return Episodes(support_x, support_y, query_x, query_y)


def sinusoid(source: str, size: EpisodeSize, split_seed: int) -> Splits:
    """Three separate streams of waves."""
    options = size.options() | {"ways": None, "split_seed": split_seed}
    origin = Origin(source, options, VectorInputs((1,), outputs=1), digest_of("sine waves"))
    train, val, test = (SineWaves(split, size.shots, size.queries_in(split), origin) for split in SPLITS)
    return Splits(train, val, test)
