"""What loaded data shares with the data that a run was trained on, judged by content and names, not by place."""

from collections.abc import Collection
from dataclasses import dataclass

from flatshot.datasets import ClassTasks, Origin, Splits
from flatshot.datasets.identity import recognised
from flatshot.experiments.setup import origin_of


@dataclass(frozen=True)
class Overlap:
    is_own: bool
    """It is the run's own data, though it may have gained or lost examples and classes."""
    has_changed: bool
    """Its content is known to differ from the run's."""
    has_same_names: bool
    """Its classes are called as the run's were, each and all, whatever they hold."""
    trained: frozenset[str]
    """Its classes or groups that the run was trained on, under these names or others."""


def overlap_of(data: Splits, run: Origin, trained_classes: Collection[str]) -> Overlap:
    origin, names, learned = origin_of(data.test), names_in(data), set(trained_classes)
    is_same, shared = bool(run.digest) and origin.digest == run.digest, names & learned
    found: dict[str, set[str]] = {}
    if not is_same and run.marks and data.pool and data.pool.key_of:
        found = recognised(data.pool.members, data.pool.key_of, run.marks)
    namesakes = _namesakes(data, learned)
    if run.digest:
        is_akin = 2 * sum(name in found.get(name, ()) for name in shared) > len(shared)
        is_akin = is_akin or (not is_same and _shares_an_image(data, run, shared))
    else:  # A run of format 1 has only names to go by.
        is_akin = 2 * len(shared) > len(learned)
    is_own = is_same or is_akin or 2 * len(namesakes) > len(learned) or origin.source == run.source
    return Overlap(
        is_own=is_own,
        has_changed=bool(run.digest) and not is_same,
        has_same_names=names == learned.union(*run.held_out.values()),
        trained=frozenset(found).union(namesakes, shared if is_own else ()),
    )


def _namesakes(data: Splits, learned: Collection[str]) -> set[str]:
    """A class's name says what it is, in whatever examples. A number, or a group's name, only tells it from others."""
    words = {name.casefold() for name in learned if any(map(str.isalpha, name))}
    return {name for name in names_in(data) if name.casefold() in words and isinstance(data.test, ClassTasks)}


def _shares_an_image(data: Splits, run: Origin, names: Collection[str]) -> bool:
    """Unlike a row, the same image in a class of the same name is no coincidence."""
    if run.spec.kind != "image" or not (pool := data.pool) or not (key_of := pool.key_of):
        return False
    return any(set(run.marks.get(name, ())).intersection(key_of(pool.members[name].tolist())) for name in names)


def names_in(data: Splits) -> set[str]:
    return {*data.train.classes, *data.val.classes, *data.test.classes}
