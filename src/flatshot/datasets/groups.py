"""Tasks that are groups of rows, such as patients: the target means the same in all, and its relation differs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from flatshot.core import prng
from flatshot.core.devices import float64_device
from flatshot.core.episodes import Episodes, map_tensors
from flatshot.core.errors import FlatshotError, require_count
from flatshot.core.inputs import InputSpec
from flatshot.datasets.identity import KeyOf
from flatshot.datasets.ragged import Ragged
from flatshot.datasets.splitting import (
    ClassSplit,
    EpisodeSize,
    check_held_out,
    default_held_out,
    draw_classes,
    split_pool,
)
from flatshot.datasets.tasks import Origin, Splits, Store, Tasks, is_known, look_up

_EPISODE = EpisodeSize(shots=10, queries=10)


class Rows(NamedTuple):
    """The `[tasks, examples]` numbers of a support or query set's rows. `mask` is false on padding."""

    numbers: Tensor
    mask: Tensor


@dataclass(frozen=True)
class Grouped:
    """A data set of groups: every row's input, target and time, and the numbers of each group's rows."""

    store: Store
    targets: Tensor
    members: dict[str, Tensor]
    spec: InputSpec
    """Its `target` lists the `classes`, or has the `scale` of values, in which episodes give them."""
    times: Tensor | None = None
    names: Sequence[str] = ()
    digest: str = ""
    key_of: KeyOf | None = None

    def tasks(self, source: str, groups: ClassSplit, options: dict[str, Any]) -> Splits:
        return split_pool(self, groups, Origin(source, options, self.spec, self.digest))

    def tasks_of(self, split: str, classes: Sequence[str], origin: Origin) -> "GroupTasks":
        return GroupTasks(self, classes, split, origin)


class GroupTasks(Tasks):
    """Each episode is one group: up to `shots` of its rows to learn from, and up to `queries` others.

    With times, a moment is drawn; the support set comes from before it, oldest first, and the queries from it onwards.

    A table's values differ most of all in their level, which needs no learning. So they are given as changes from the
    support set's `anchor`, and each input comes `beside` the anchor's own.

    `load` and `from_arrays` make these when they are given groups. Smaller groups are padded, and the episodes' masks
    are false on the padding.

    Examples:
        >>> import torch
        >>> import flatshot as fs
        >>> tasks = fs.datasets.from_arrays(torch.rand(90, 3), torch.rand(90), groups=torch.arange(90) % 6).train
        >>> episodes = tasks.sample(4)
        >>> episodes.query_x.shape, episodes.query_mask.sum(1).tolist()
        (torch.Size([4, 10, 3]), [5, 5, 5, 5])
    """

    def __init__(self, data: Grouped, groups: Sequence[str], split: str, origin: Origin) -> None:
        self.split, self.classes, self.origin, self.names = split, tuple(groups), origin, data.names
        self.shots, self.queries = origin.options["shots"], origin.options["queries"]
        if split != "train":
            self.queries = origin.options.get("test_queries", self.queries)
        self.labels: Sequence[str] = list(data.spec.shared_classes)
        self.ways, self.unit = len(self.labels) or None, data.spec.unit
        self.store, self.targets, self.is_timed = data.store, data.targets, data.times is not None

        members = Ragged.of(data.members[name] for name in groups)
        if data.times is None:
            cuts = Ragged.sized((members.sizes - 1).clamp(max=self.shots), torch.ones_like(members.sizes))
        else:
            members = members.sorted_by(data.times)
            cuts = self._cuts(members.looked_up(data.times))
        self._members, self._cuts_by_group = members, cuts
        self._largest = max(self.shots + self.queries, int(members.sizes.max()))

    @property
    def ranked_per_episode(self) -> int | None:
        return prng.room_to_choose(self._largest) if is_known(self.store) else None

    def _cuts(self, times: Ragged) -> Ragged:
        """Where the queries may begin: never between equal times, and after a full support set if possible."""
        is_later = times.values > times.values.roll(1)
        is_later[times.starts] = False
        changes = is_later.nonzero()[:, 0]
        groups = times.owners()[changes]
        cuts = changes - times.starts[groups]
        is_last = groups.diff(append=torch.tensor([-1])) != 0
        is_kept = (cuts >= self.shots) | is_last
        return Ragged.sized(cuts[is_kept], groups[is_kept].bincount())

    def choose(self, keys: Tensor) -> tuple[Tensor, Rows, Rows]:
        """Each episode's group, support rows and query rows, by number."""
        group, moment, early, late = (prng.derive(keys, number) for number in range(4))
        groups = group % len(self.classes)
        sizes = self._members.sizes[groups]
        cuts = self._cuts_by_group.pick(groups, (moment % self._cuts_by_group.sizes[groups])[:, None])
        shots, queries = (torch.arange(count, device=keys.device) for count in (self.shots, self.queries))
        if self.is_timed:
            support = prng.choose(early, self.shots, self._largest, cuts[:, 0]).sort().values
            query = cuts + prng.choose(late, self.queries, self._largest, sizes - cuts[:, 0])
        else:
            order = prng.choose(early, self.shots + self.queries, self._largest, sizes)
            support, query = order[:, : self.shots], order.gather(1, cuts + queries)

        def rows(places: Tensor, mask: Tensor) -> Rows:
            return Rows(self._members.pick(groups, torch.where(mask, places, places[:, :1])), mask)

        return groups, rows(support, shots < cuts), rows(query, queries < sizes[:, None] - cuts)

    def draw(self, keys: Tensor) -> Episodes:
        _, support, query = self.choose(keys)
        support_x, query_x = look_up(self.store, support.numbers), look_up(self.store, query.numbers)
        support_y, query_y = (self.targets[rows.numbers.to(self.targets.device)] for rows in (support, query))
        if self.unit is not None:
            place, level = (
                anchor(values, support.mask.to(values.device), self.is_timed) for values in (support_x, support_y)
            )
            support_x, query_x = beside(support_x, place), beside(query_x, place)
            support_y, query_y = (((y - level) / self.unit).float() for y in (support_y, query_y))
        support_y, query_y = support_y.to(keys.device), query_y.to(keys.device)
        return Episodes(support_x, support_y, query_x, query_y, support.mask, query.mask).vouched()

    def to(self, device: torch.device | str) -> Self:
        moved = super().to(device)
        moved.store = self.store.to(moved.device)
        moved.targets = self.targets.to(float64_device(moved.device))
        moved._members, moved._cuts_by_group = map_tensors(
            lambda tensor: tensor.to(device), (self._members, self._cuts_by_group)
        )
        return moved


def anchor(values: Tensor, mask: Tensor, is_timed: bool) -> Tensor:
    """`[tasks, 1, ...]`: each support set's latest value if it is in order of time, and otherwise its mean."""
    mask = mask.view(*mask.shape, *[1] * (values.ndim - 2))
    count = mask.sum(1, keepdim=True)
    return values.take_along_dim(count - 1, 1) if is_timed else (values * mask).sum(1, keepdim=True) / count


def beside(x: Tensor, place: Tensor) -> Tensor:
    """`[..., 2, features]`: each input with its anchor's."""
    return torch.stack([x, place.expand_as(x)], dim=-2)


def plan_groups(
    members: Mapping[str, Tensor],
    times: Tensor | None,
    *,
    ways: int | None = None,
    shots: int | None = None,
    queries: int | None = None,
    test_queries: int | None = None,
    split_seed: int = 0,
    held_out: Sequence[int] | None = None,
) -> tuple[ClassSplit, dict[str, Any]]:
    """The groups of each split, and the options that repeat them. A group needs two rows, at different times."""
    if ways is not None:
        raise FlatshotError("with groups, each task is one group, so there are no ways to choose")
    require_count("split_seed", split_seed, minimum=0)
    size = _EPISODE.unless_given(None, shots, queries, test_queries).options()
    del size["ways"]
    usable = list(members)
    if usable:
        rows = Ragged.of(members.values())
        usable = list(compress(usable, (rows.sizes > 1 if times is None else rows.looked_up(times).varies()).tolist()))
    held_out = default_held_out(max(3, len(usable)), {}, ways=1) if held_out is None else held_out
    check_held_out(held_out, {})
    groups = draw_classes(usable, held_out, split_seed)
    if not all(groups.values()):
        raise FlatshotError(
            f"training, validation and testing each need a group of their own, with two rows or more; "
            f"{len(usable)} of the {len(members)} groups have that many"
        )
    return groups, size | {"split_seed": int(split_seed), "held_out": list(map(int, held_out))}
