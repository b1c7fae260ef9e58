"""A learner's next meta-batch."""

from flatshot.core.episodes import Episodes, tensors_in
from flatshot.datasets.tasks import Tasks

_MOST_BYTES, _MOST_EPISODES = 2**28, 1000


class MetaBatches:
    """Off the CPU it draws many at once: one draw launches a hundred kernels, which can take longer than a step."""

    def __init__(self, tasks: Tasks, size: int) -> None:
        self._tasks, self._size = tasks, size
        # The user's own may pad its episodes to the longest of a draw.
        self._draws_ahead = tasks.device.type != "cpu" and type(tasks).__module__.startswith("flatshot.")
        self._drawn: Episodes | None = None
        self._seed, self._first, self._at_once = 0, 0, 1

    def at(self, seed: int, first: int, still_wanted: int) -> Episodes:
        """The one that begins with episode number `first`. No more than `still_wanted` are drawn."""
        start, drawn = first - self._first, self._drawn
        if drawn is None or seed != self._seed or not 0 <= start <= len(drawn) - self._size:
            count = self._size * min(self._at_once, still_wanted)
            drawn = self._tasks.draw(self._tasks.keys(count, seed=seed, first=first))
            if not self._draws_ahead:
                return drawn
            episode_bytes = sum(tensor.nbytes for tensor in tensors_in((drawn.support, drawn.query))) / count
            self._at_once = max(1, int(min(_MOST_BYTES / episode_bytes, _MOST_EPISODES) / self._size))
            self._drawn, self._seed, self._first, start = drawn, seed, first, 0
        return drawn[start : start + self._size]
