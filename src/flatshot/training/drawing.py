"""A learner's next meta-batch."""

from operator import is_

from torch import Tensor

from flatshot.core.episodes import Episodes, tensors_in
from flatshot.core.torch_internals import writes_to
from flatshot.datasets.tasks import Tasks

_MOST_BYTES, _MOST_EPISODES = 2**28, 1000
# On a CPU a larger draw would leave the cache, and save nothing.
_MOST_BYTES_ON_CPU = 2**23


class MetaBatches:
    """Draws many at once: a draw takes a hundred small operators, and so can take longer than a step."""

    def __init__(self, tasks: Tasks, size: int) -> None:
        self._tasks, self._size = tasks, size
        self._drawn: list[Episodes] = []
        self._seed, self._first, self._at_once = 0, 0, 1
        self._attributes: list[object] = []
        self._writes: list[int] = []

    @property
    def is_steady(self) -> bool:
        """Whether it draws ahead, and so is known to give one shape and to run none of the user's Python."""
        return self._at_once > 1

    def at(self, seed: int, first: int, still_wanted: int) -> Episodes:
        """The one that begins with episode number `first`. No more than `still_wanted` are drawn."""
        place, offset = divmod(first - self._first, self._size)
        if seed == self._seed and 0 <= place < len(self._drawn) and not offset and self._tasks_are_as_they_were():
            return self._drawn[place]
        tasks = self._tasks
        drawn = tasks.draw(tasks.keys(self._size * min(self._at_once, still_wanted), seed=seed, first=first))
        self._at_once = max(1, self._most_episodes_like(drawn) // self._size)
        is_cut = self._at_once > 1 or len(drawn) > self._size
        self._drawn, self._seed, self._first = drawn.split(self._size) if is_cut else [], seed, first
        self._attributes = list(vars(tasks).values())
        self._writes = _writes_to(self._attributes)
        return self._drawn[0] if is_cut else drawn

    def _most_episodes_like(self, drawn: Episodes) -> int:
        tasks = self._tasks
        if not type(tasks).__module__.startswith("flatshot."):  # The user's own may pad to the longest of a draw.
            return 1
        episode_bytes = sum(tensor.nbytes for tensor in tensors_in((drawn.support, drawn.query))) // len(drawn)
        if tasks.device.type != "cpu":
            return min(_MOST_BYTES // episode_bytes, _MOST_EPISODES)
        if (ranked := tasks.ranked_per_episode) is None:
            return 1
        return min(_MOST_BYTES_ON_CPU // (episode_bytes + 8 * ranked), _MOST_EPISODES)

    def _tasks_are_as_they_were(self) -> bool:
        """`report` may change them, as a curriculum does."""
        now = list(vars(self._tasks).values())
        return all(map(is_, now, self._attributes)) and _writes_to(now) == self._writes


def _writes_to(attributes: list[object]) -> list[int]:
    return [writes_to(each) if type(each) is Tensor and not each.is_inference() else 0 for each in attributes]
