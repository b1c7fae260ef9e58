"""The tasks to judge a run on: its own split wherever its data now lies, and never a class that it was trained on."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from flatshot import datasets
from flatshot.core.errors import FlatshotError
from flatshot.core.inputs import ImageInputs, InputSpec, RowInputs
from flatshot.datasets import ClassTasks, Origin, Splits, Tasks
from flatshot.datasets.sources import kind_of
from flatshot.datasets.stores import ConvertedImages
from flatshot.experiments.config import BACKBONE, CARRIED_OVER, TABLE, only
from flatshot.experiments.observer import Observer
from flatshot.experiments.overlap import Overlap, names_in, overlap_of
from flatshot.experiments.setup import origin_of
from flatshot.training.learner import Learner

_SMALLEST_EPISODE = {"ways": 2, "shots": 1, "queries": 1, "test_queries": 1}
_IN_PYTHON = "give other data of that kind to learner.evaluate, in Python"
_KINDS = {
    "image": ("images", "give a folder of class folders, or a benchmark of images"),
    "table": ("a table's rows", "give a table's file with the same columns"),
    "text": ("a table's texts", "give a table's file with the same columns"),
    "node": ("a graph's nodes", _IN_PYTHON),
    "vector": ("vectors", _IN_PYTHON),
    "array": ("arrays", _IN_PYTHON),
}
"""What each kind of input is called, and where more of it comes from."""

Options = dict[str, Any]


def tasks_for(
    learner: Learner, split: str, source: str | None = None, observer: Observer | None = None, **asked: Any
) -> Tasks:
    """One split of the learner's own data, or of `source` in the form that the learner reads."""
    run, is_named = learner.origin, bool(source)
    if not (source := source or (run.source if run else None)):
        raise FlatshotError("this run was not trained on a benchmark, a folder or a file; name its data with --data")
    if run is None or not run.spec.is_known:
        return _split_of(datasets.load(source, **asked, device=learner.device), split)
    benchmark = datasets.BENCHMARKS.get(source)
    if not (is_named or benchmark or Path(source).exists()):
        raise FlatshotError(f"the run's data is no longer at {source}; say where it is with --data")
    _require_same_kind(run.spec, source)

    def load(options: Options) -> tuple[Splits, Overlap]:
        data = datasets.load(source, **options, prepared_as=run.spec, device=learner.device)
        return data, overlap_of(data, run, learner.trained_classes)

    own, other = _options(run, asked, reads_files=benchmark is None)
    if benchmark:
        data, overlap = load(own if source == run.source else other)
    else:
        data, overlap = _load_files(load, own, other)
    tasks = _split_of(data, split)
    if (benchmark or not is_named) and split != "train" and (seen := overlap.trained.intersection(tasks.classes)):
        raise FlatshotError(f"{_noun(run)} {min(seen)!r} was trained on, but is in the {split} split of {source}")
    if overlap.has_changed and not is_named:
        raise FlatshotError(f"{source} has changed since training; restore it, or give it as --data to test on it so")
    if not benchmark:
        tasks = _regrouped(data, split, overlap, run, own, are_queries_asked="queries" in asked)
        _tell(observer or Observer(), overlap, run)
    return _as_the_run_reads(tasks, run.spec, is_benchmark=benchmark is not None)


def _require_same_kind(spec: InputSpec, source: str) -> None:
    """Before loading, which would blame one of the run's own options."""
    match kind_of(source):
        case "folder":
            fits, found = isinstance(spec, ImageInputs), "is a folder, which is read as images"
        case "table":
            fits, found = isinstance(spec, RowInputs), "is a file, which is read as a table"
        case _:
            kind = datasets.BENCHMARKS[source].kind
            fits, found = kind == spec.kind, f"has {_KINDS[kind][0]}"
    if not fits:
        reads, advice = _KINDS[spec.kind]
        raise FlatshotError(f"the run was trained on {reads}, and {source} {found}; {advice}")


def _options(run: Origin, asked: Options, *, reads_files: bool) -> tuple[Options, Options]:
    """For loading the run's own data, and for loading other data."""
    own = {key: value for key, value in run.options.items() if key != "test_queries" or "queries" not in asked}
    other = only(own, CARRIED_OVER, TABLE, BACKBONE)
    if reads_files and isinstance(run.spec, ImageInputs):
        asked = {"channels": run.spec.shape[0], "image_size": list(run.spec.shape[1:])} | asked
    return own | asked, other | asked


def _load_files(
    load: Callable[[Options], tuple[Splits, Overlap]], own: Options, other: Options
) -> tuple[Splits, Overlap]:
    """Whether they are the run's own data shows only once they are read."""
    with suppress(FlatshotError):
        data, overlap = load(own)
        return (data, overlap) if overlap.is_own or overlap.has_same_names else load(other)
    # They may be its own all the same, with too few examples or classes left to fill all three splits as it did.
    smallest = own | {key: count for key, count in _SMALLEST_EPISODE.items() if key in own}
    try:
        data, overlap = load(smallest)
    except FlatshotError:
        data, overlap = load(smallest | {"held_out": None})
    return (data, overlap) if overlap.is_own else load(other)


def _regrouped(
    data: Splits,
    split: str,
    overlap: Overlap,
    run: Origin,
    own: Options,
    *,
    are_queries_asked: bool,
) -> Tasks:
    """The run's classes stay in the split they were in, and only new ones go where loading put them."""
    loaded = _split_of(data, split)
    origin, classes = origin_of(loaded), set(loaded.classes)
    if overlap.is_own:
        earlier = {"train": overlap.trained, **run.held_out}
        classes = classes.difference(*earlier.values()) | names_in(data).intersection(earlier.get(split, ()))
    if split != "train":
        classes -= overlap.trained
    options = origin.options | ({key: own[key] for key in _SMALLEST_EPISODE if key in own} if overlap.is_own else {})
    if data.pool is None or (classes == set(loaded.classes) and options == origin.options):
        return loaded

    if len(classes) < (ways := options.get("ways", 1)):
        fewer = f", or --ways {len(classes)}" if len(classes) > 1 else ""
        raise FlatshotError(
            f"the run was trained on {len(overlap.trained):,} of the {len(names_in(data)):,} classes or groups in "
            f"{origin.source}, and its {split} split has {len(classes)} others but needs {ways}; give other data{fewer}"
        )
    if isinstance(loaded, ClassTasks) and not are_queries_asked:
        spare = max(1, min(len(data.pool.members[name]) for name in classes) - options["shots"])
        options |= {key: min(options[key], spare) for key in ("queries", "test_queries") if key in options}
    return data.pool.tasks_of(split, sorted(classes), replace(origin, options=options))


def _tell(observer: Observer, overlap: Overlap, run: Origin) -> None:
    if overlap.is_own and overlap.has_changed:
        observer.say(f"this data differs from the run's but is akin to it, so each {_noun(run)} keeps its split")
    elif overlap.trained and not overlap.is_own:
        observer.say(f"left out what the run was trained on: {min(overlap.trained)!r}, {len(overlap.trained):,} in all")


def _as_the_run_reads(tasks: Tasks, spec: InputSpec, *, is_benchmark: bool) -> Tasks:
    given = origin_of(tasks).spec
    if given.is_regression != spec.is_regression:
        wanted, found = ("values", "classes") if spec.is_regression else ("classes", "values")
        raise FlatshotError(f"the run predicts {wanted}, and {origin_of(tasks).source} has {found} to predict")
    if isinstance(tasks, ClassTasks) and isinstance(spec, ImageInputs) and spec.are_pixels:
        # A benchmark is as its authors meant it. Files are read as the run would read them to predict.
        invert = spec.inverted and not is_benchmark
        if invert or given.shape != spec.shape:
            tasks.store = ConvertedImages(tasks.store, spec.shape, invert)
    elif given.shape != spec.shape:
        raise FlatshotError(f"the run reads inputs of shape {list(spec.shape)}, and these have {list(given.shape)}")
    return tasks


def _split_of(data: Splits, split: str) -> Tasks:
    return {"train": data.train, "val": data.val, "test": data.test}[split]


def _noun(run: Origin) -> str:
    return str(run.options.get("group", "class"))
