"""Sources of episodes: what `fit` and `evaluate` draw from."""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from numbers import Integral
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from flatshot.core import prng
from flatshot.core.episodes import Episodes, Nested, map_tensors, tensors_in
from flatshot.core.errors import FlatshotError, require_count
from flatshot.core.inputs import InputSpec, Json, UnknownInputs
from flatshot.datasets.identity import KeyOf, digest_of

_DIGESTED_EPISODES = 8


@dataclass(frozen=True)
class Origin:
    """Where tasks came from, so that a run can find its data and prepare new inputs alike.

    Examples:
        >>> import flatshot as fs
        >>> origin = fs.datasets.load("sinusoid", shots=5).train.origin
        >>> origin.spec.kind, origin.spec.is_regression
        ('vector', True)
        >>> fs.datasets.load(origin.source, **origin.options).train.shots
        5
    """

    source: str
    """A benchmark's name or an absolute path."""
    options: dict[str, Any] = field(default_factory=dict)
    """With these, `datasets.load(source, **options)` gives the same splits again."""
    spec: InputSpec = field(default_factory=UnknownInputs)
    """What one input is, and how raw input becomes one."""
    digest: str = ""
    """Of the data's content, so the same wherever it lies. Empty if that is not known."""
    held_out: dict[str, list[str]] = field(default_factory=dict, repr=False)
    """The classes or groups of "val" and "test", for data that can be recognised by its `marks`."""
    marks: dict[str, list[int]] = field(default_factory=dict, repr=False)
    """The content keys of a few examples of each training class, which find it again in data that has changed."""
    copies: int = 0
    """How many images were left out as exact copies of others."""

    @property
    def inputs(self) -> dict[str, Any]:
        """`spec` in JSON values."""
        return self.spec.to_json()

    def to_json(self) -> dict[str, Any]:
        """As a run keeps it."""
        # `asdict` takes a second to copy the marks of 100,000 groups.
        marks = {name: list(keys) for name, keys in self.marks.items()}
        saved = asdict(replace(self, marks={})) | {"marks": marks, "inputs": self.inputs}
        del saved["spec"]
        return saved

    @classmethod
    def from_json(cls, saved: Json) -> Self:
        """From what `to_json` gave, in this release or an earlier one."""
        fields = dict(saved)
        return cls(spec=InputSpec.from_json(fields.pop("inputs")), **fields)


class Tasks(ABC):
    """An endless, numbered sequence of episodes. An episode depends only on the seed and its number.

    For a source of your own, set `split` and write `draw`.

    Examples:
        >>> import flatshot as fs
        >>> tasks = fs.datasets.load("sinusoid").train
        >>> tasks.sample(4, seed=1).query_y[3].equal(tasks.sample(1, seed=1, first=3).query_y[0])
        True
    """

    split: str
    """The name of the stream, which keeps one seed's training and test episodes apart."""
    ways: int | None = None
    """Classes per episode; `None` for regression."""
    classes: Sequence[str] = ()
    """The classes or groups that episodes are drawn from."""
    names: Sequence[object] = ()
    """What each stored example is called, such as its file or row, if that is known."""
    unit: float | None = None
    """Set if episodes give values as changes from an anchor, in steps of this many of the target's own units."""
    origin: Origin | None = None
    device = torch.device("cpu")

    @property
    def ranked_per_episode(self) -> int | None:
        """How many random ranks a draw holds for each episode. `None` if a CPU may round a larger draw otherwise."""
        return None

    def sample(self, count: int, *, seed: int = 0, first: int = 0) -> Episodes:
        """Episodes number `first` to `first + count - 1`.

        Args:
            count: How many tasks to draw: the first dimension of every tensor.
            seed: Another seed gives another sequence.
            first: The number of the first one.
        """
        return self.draw(self.keys(count, seed=seed, first=first))

    def keys(self, count: int, *, seed: int = 0, first: int = 0) -> Tensor:
        """The random key of each episode that `sample` returns."""
        require_count("the number of episodes", count)
        return prng.derive(prng.root(seed, self.split), torch.arange(first, first + count, device=self.device))

    @abstractmethod
    def draw(self, keys: Tensor) -> Episodes:
        """One episode for each key, using no other randomness."""

    def to(self, device: torch.device | str) -> Self:
        """The same tasks, stored and drawn on `device`."""
        moved = copy.copy(self)
        moved.device = torch.device(device)
        return moved


@functools.singledispatch
def identity_of(tasks: Tasks) -> dict[str, Any]:
    """What tells these tasks from others, as JSON values. Without a digest of their data, their first episodes do."""
    origin = tasks.origin or Origin("")
    digest = origin.digest
    # A user's subclass may borrow an origin, which does not say what it makes of that data.
    if not digest or not type(tasks).__module__.startswith("flatshot."):
        first = tasks.sample(_DIGESTED_EPISODES)
        digest += digest_of(tensors_in((first.support, first.query, first.context)))
    size = {name: getattr(tasks, name, None) for name in ("ways", "shots", "queries")}
    episodes = {"split": tasks.split} | {
        name: int(count) for name, count in size.items() if isinstance(count, Integral)
    }
    options = {name: value for name, value in origin.options.items() if name != "backbone"}  # The inputs describe it.
    data = {"digest": digest, "source": origin.source, "copies": origin.copies or None}
    return data | {"options": options, "inputs": origin.inputs} | episodes


class Store(Protocol):
    """Inputs by number. A tensor is the simplest one."""

    def __getitem__(self, numbers: Tensor, /) -> Nested:
        """The inputs, each of shape `[*numbers.shape, ...]`."""

    def to(self, device: torch.device, /) -> "Store": ...


def look_up(store: Store, numbers: Tensor) -> Nested:
    """`store[numbers]`. Indexing would copy a tensor's rows value by value."""
    if type(store) is Tensor and store.device == numbers.device:
        return store.index_select(0, numbers.flatten()).unflatten(0, numbers.shape)
    return store[numbers]


def is_known(store: Store) -> bool:
    """The user's own may give an input other values beside others, or at another time."""
    return isinstance(store, Tensor) or type(store).__module__.startswith("flatshot.")


class ClassTasks(Tasks):
    """Classification episodes, of classes in random order and distinct examples of each.

    Args:
        store: The inputs by number, such as a tensor `[examples, ...]`.
        members: From each class's name to the numbers of its examples in `store`.
        split: The name of the stream, such as "train".
        ways: Classes per episode.
        shots: Support examples per class.
        queries: Queries per class.
        context: What every episode passes to the model after its inputs, such as a `Graph`.

    Examples:
        >>> import torch
        >>> import flatshot as fs
        >>> members = {"wren": torch.arange(5), "robin": torch.arange(5, 10)}
        >>> tasks = fs.datasets.ClassTasks(torch.rand(10, 8), members, split="train", ways=2, shots=1, queries=3)
        >>> tasks.sample(1).query_y
        tensor([[0, 0, 0, 1, 1, 1]])
    """

    ways: int

    def __init__(
        self,
        store: Store,
        members: dict[str, Tensor],
        *,
        split: str,
        ways: int,
        shots: int,
        queries: int,
        context: Nested = None,
    ) -> None:
        check_episode_size({name: len(numbers) for name, numbers in members.items()}, split, ways, shots, queries)
        self.store, self.context, self.split, self.classes = store, context, split, tuple(members)
        self.ways, self.shots, self.queries = ways, shots, queries
        self._members = torch.cat(list(members.values()))
        self._sizes = torch.tensor([len(numbers) for numbers in members.values()])
        self._starts = self._sizes.cumsum(0) - self._sizes
        self._largest = int(self._sizes.max())

    @property
    def ranked_per_episode(self) -> int | None:
        return len(self.classes) + self.ways * prng.room_to_choose(self._largest) if is_known(self.store) else None

    def members(self, name: str) -> Tensor:
        """The numbers in `store` of one class's examples."""
        place = self.classes.index(name)
        return self._members[self._starts[place] :][: self._sizes[place]]

    def resized(self, shots: int, queries: int, ways: int | None = None) -> Self:
        """The same classes, in episodes of another size."""
        sizes = dict(zip(self.classes, self._sizes.tolist(), strict=True))
        resized = copy.copy(self)
        resized.ways, resized.shots, resized.queries = self.ways if ways is None else ways, shots, queries
        check_episode_size(sizes, self.split, resized.ways, shots, queries)
        return resized

    def choose(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Each episode's classes `[tasks, ways]` and examples `[tasks, ways, shots + queries]`, by number."""
        classes = prng.choose(prng.derive(keys, 0), self.ways, len(self.classes))
        class_keys = prng.derive(keys[:, None], classes + 1)
        places = prng.choose(class_keys, self.shots + self.queries, self._largest, self._sizes[classes])
        return classes, self._members[self._starts[classes][..., None] + places]

    def choose_from_all(self, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """For each key, `count` classes drawn with replacement and an example of each: both `[tasks, count]`."""
        of_class, of_example = prng.uniform(keys, 2, count).unbind(1)
        classes = (of_class * len(self.classes)).long().clamp(max=len(self.classes) - 1)
        places = (of_example * self._sizes[classes]).long().minimum(self._sizes[classes] - 1)
        return classes, self._members[self._starts[classes] + places]

    def draw(self, keys: Tensor) -> Episodes:
        support, query = self.choose(keys)[1].split([self.shots, self.queries], dim=2)
        labels = torch.arange(self.ways, device=keys.device)[:, None]
        return Episodes(
            look_up(self.store, support.flatten(1)),
            labels.expand_as(support).flatten(1),
            look_up(self.store, query.flatten(1)),
            labels.expand_as(query).flatten(1),
            context=self.context,
            ways=self.ways,
        ).vouched()

    def to(self, device: torch.device | str) -> Self:
        moved = super().to(device)
        moved.store = self.store.to(moved.device)
        moved.context, moved._members, moved._sizes, moved._starts = map_tensors(
            lambda tensor: tensor.to(device), (self.context, self._members, self._sizes, self._starts)
        )
        return moved


def check_episode_size(sizes: dict[str, int], split: str, ways: int, shots: int, queries: int) -> None:
    """Refuse episodes that classes of these sizes cannot fill."""
    require_count("ways", ways, minimum=2)
    require_count("shots", shots)
    require_count("queries", queries)
    if ways > len(sizes):
        raise FlatshotError(f"{ways} ways need {ways} classes, but the {split} split has {len(sizes)}")
    for name, size in sizes.items():
        if size < shots + queries:
            raise FlatshotError(
                f"class {name!r} has {size} examples but needs {shots + queries} "
                f"(shots {shots} + queries {queries}); add examples or ask for fewer"
            )


class Pool(Protocol):
    """All of a data set's classes or groups, whichever split they are in."""

    @property
    def members(self) -> Mapping[str, Tensor]: ...

    @property
    def key_of(self) -> KeyOf | None: ...

    def tasks_of(self, split: str, classes: Sequence[str], origin: Origin) -> Tasks:
        """Episodes of `classes` alone, of the size that the origin's options give."""


@dataclass(frozen=True)
class Splits:
    """A data set's tasks. No class or group is in two splits.

    Examples:
        >>> import flatshot as fs
        >>> data = fs.datasets.load("digits")
        >>> [len(tasks.classes) for tasks in (data.train, data.val, data.test)]
        [64, 16, 20]
    """

    train: Tasks
    val: Tasks
    test: Tasks
    notes: Sequence[str] = ()
    """How the data was understood, and what was left out."""
    pool: Pool | None = field(default=None, repr=False, compare=False)
    """All the classes or groups, from which other splits can be made."""
