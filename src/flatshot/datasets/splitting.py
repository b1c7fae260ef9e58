"""From labelled examples to training, validation and test tasks that share no class."""

from collections.abc import Collection, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypedDict

from torch import Tensor

from flatshot.core import prng
from flatshot.core.episodes import Nested
from flatshot.core.errors import FlatshotError, require_count
from flatshot.core.inputs import InputSpec
from flatshot.datasets.identity import KeyOf, marks_of
from flatshot.datasets.tasks import ClassTasks, Origin, Pool, Splits, Store, check_episode_size

SPLITS = ("train", "val", "test")
_SHARES = {"val": 0.16, "test": 0.2}

ClassSplit: TypeAlias = dict[str, list[str]]
"""The names of the classes in each of `SPLITS`."""


@dataclass(frozen=True)
class EpisodeSize:
    """What one episode holds. `test_queries` replaces `queries` in validation and testing."""

    ways: int = 5
    shots: int = 1
    queries: int = 15
    test_queries: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                require_count(name, value, minimum=2 if name == "ways" else 1)

    def unless_given(
        self, ways: int | None, shots: int | None, queries: int | None, test_queries: int | None
    ) -> "EpisodeSize":
        """These defaults, replaced by what the user gave. `queries` alone sets every split's."""
        if queries is None and test_queries is None:
            test_queries = self.test_queries
        return EpisodeSize(
            self.ways if ways is None else ways,
            self.shots if shots is None else shots,
            self.queries if queries is None else queries,
            test_queries,
        )

    def queries_in(self, split: str) -> int:
        return self.queries if split == "train" else self.test_queries or self.queries

    def options(self) -> dict[str, Any]:
        return {name: int(value) for name, value in vars(self).items() if value is not None}


class SplitOptions(TypedDict, total=False):
    """What every source of a user's own classes takes. `load` describes them."""

    ways: int | None
    shots: int | None
    queries: int | None
    test_queries: int | None
    split_seed: int
    held_out: Sequence[int] | None


@dataclass(frozen=True)
class Labelled:
    """A classification data set: its examples, the numbers of each class's, and the classes of each split."""

    store: Store
    members: dict[str, Tensor]
    classes: ClassSplit
    spec: InputSpec
    context: Nested = None
    names: Sequence[object] = ()
    digest: str = ""
    """Of the examples and their classes as given, before anything was fitted to them or computed from them."""
    key_of: KeyOf | None = None
    """Given for examples that may turn up again in another folder or file."""
    copies: int = 0

    def tasks(self, source: str, size: EpisodeSize, **options: Any) -> Splits:
        """The three splits, with an origin that records `size` and `options`."""
        origin = Origin(source, size.options() | options, self.spec, self.digest, copies=self.copies)
        return split_pool(self, self.classes, origin)

    def tasks_of(self, split: str, classes: Sequence[str], origin: Origin) -> ClassTasks:
        options = origin.options
        size = EpisodeSize(options["ways"], options["shots"], options["queries"], options.get("test_queries"))
        tasks = ClassTasks(
            self.store,
            {name: self.members[name] for name in classes},
            split=split,
            ways=size.ways,
            shots=size.shots,
            queries=size.queries_in(split),
            context=self.context,
        )
        tasks.origin, tasks.names = origin, self.names
        return tasks


def split_pool(pool: Pool, classes: ClassSplit, origin: Origin) -> Splits:
    """The tasks of each split. Their origin also records what it takes to find the split again in changed data."""
    if pool.key_of is not None:
        marks = marks_of({name: pool.members[name] for name in classes["train"]}, pool.key_of)
        origin = replace(origin, held_out={split: list(classes[split]) for split in _SHARES}, marks=marks)
    train, val, test = (pool.tasks_of(split, classes[split], origin) for split in SPLITS)
    return Splits(train, val, test, pool=pool)


def draw_classes(names: Collection[str], held_out: Sequence[int], split_seed: int) -> ClassSplit:
    """A random split with `held_out` validation and test classes.

    A class's rank depends on its name alone, so adding classes never moves a training class into the test split.
    """
    ranked = sorted(names, key=lambda name: prng.root(split_seed, "class", name))
    val, test = held_out
    return {
        "train": sorted(ranked[test + val :]),
        "val": sorted(ranked[test : test + val]),
        "test": sorted(ranked[:test]),
    }


def plan(
    sizes: Mapping[str, int],
    given: ClassSplit,
    defaults: EpisodeSize,
    *,
    ways: int | None = None,
    shots: int | None = None,
    queries: int | None = None,
    test_queries: int | None = None,
    split_seed: int = 0,
    held_out: Sequence[int] | None = None,
) -> tuple[ClassSplit, EpisodeSize, dict[str, Any]]:
    """The split, the episode size and the options that repeat them, for a user's classes of these sizes.

    `given` has the classes that the user set aside for "val" or "test"; a split that it lacks is drawn from the rest.
    """
    require_count("split_seed", split_seed, minimum=0)
    size = defaults.unless_given(ways, shots, queries, test_queries)
    if queries is None:
        spare = max(1, min(sizes.values(), default=0) - size.shots)
        test_queries = test_queries or (size.test_queries and min(size.test_queries, spare))
        size = EpisodeSize(size.ways, size.shots, min(size.queries, spare), test_queries)
    pool = sizes.keys() - {name for names in given.values() for name in names}
    if held_out is None:
        held_out = default_held_out(len(pool), given, size.ways)
    check_held_out(held_out, given)
    classes = draw_classes(pool, held_out, split_seed) | given
    for split, names in classes.items():
        check_episode_size({name: sizes[name] for name in names}, split, size.ways, size.shots, size.queries_in(split))
    # The default counts depend on `ways`. Recorded, they keep the split when a run is evaluated with other ways.
    return classes, size, {"split_seed": int(split_seed), "held_out": list(map(int, held_out))}


def sizes_of(members: Mapping[str, Sized]) -> dict[str, int]:
    return {name: len(examples) for name, examples in members.items()}


@contextmanager
def noting_copies(count: int) -> Iterator[list[str]]:
    """Gives the note on `count` copied images, and adds it to a refusal: classes may be too small without them."""
    notes = [f"left out {count:,} exact {'copy' if count == 1 else 'copies'} of other images"] if count else []
    try:
        yield notes
    except FlatshotError as error:
        if not notes:
            raise
        raise FlatshotError(f"{error} ({notes[0]})") from None


def default_held_out(count: int, given: ClassSplit, ways: int) -> list[int]:
    drawn = [split for split in SPLITS if split not in given]
    if len(drawn) > 1 and count < (needed := ways * len(drawn)):
        fewer = f" or ask for {count // len(drawn)} ways" if count // len(drawn) >= 2 else ""
        raise FlatshotError(
            f"{ways} ways need {needed} classes ({ways} each for {', '.join(drawn)}), "
            f"but there are {count} to share; add classes{fewer}"
        )
    return [max(ways, round(share * count)) if split in drawn else 0 for split, share in _SHARES.items()]


def check_held_out(held_out: Sequence[int], given: ClassSplit) -> None:
    if not isinstance(held_out, Sequence) or len(held_out) != len(_SHARES):
        raise FlatshotError(f"held_out is the numbers of validation and test classes, not {held_out!r}")
    for split, count in zip(_SHARES, held_out, strict=True):
        require_count("held_out", count, minimum=0)
        if count and split in given:
            raise FlatshotError(f"held_out asks for {count} {split} classes, but the data has its own {split} split")
