"""`load`: tasks from a benchmark's name, a folder or a table."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from flatshot.core.errors import FlatshotError, require_count, require_known
from flatshot.core.inputs import InputSpec
from flatshot.datasets.benchmarks.registry import BENCHMARKS
from flatshot.datasets.benchmarks.sinusoid import sinusoid
from flatshot.datasets.features import Pretrained
from flatshot.datasets.images.folders import load_folder
from flatshot.datasets.tables.loading import Roles, load_table
from flatshot.datasets.tasks import Splits


def load(
    source: Any,
    *,
    ways: int | None = None,
    shots: int | None = None,
    queries: int | None = None,
    test_queries: int | None = None,
    split_seed: int = 0,
    held_out: Sequence[int] | None = None,
    image_size: int | Sequence[int] | None = None,
    channels: int | None = None,
    target: str | None = None,
    group: str | None = None,
    time: str | None = None,
    text: str | None = None,
    features: Sequence[str] | None = None,
    drop: Sequence[str] | None = None,
    categorical: Sequence[str] | None = None,
    target_type: str | None = None,
    backbone: str | os.PathLike[str] | None = None,
    backbone_blocks: int = 0,
    backbone_size: int | None = None,
    device: torch.device | str = "cpu",
    prepared_as: InputSpec | None = None,
) -> Splits:
    """The training, validation and test tasks of a benchmark, a folder of class folders, or a table or data frame.

    What is left out takes the data set's default.

    Args:
        source: A name in `BENCHMARKS`, the path of a folder or a table, or a data frame.
        ways: Classes per episode.
        shots: Support examples per class, or per group.
        queries: Counts per class, in every split unless `test_queries` gives validation and testing their own.
        test_queries: Queries per class in validation and testing.
        split_seed: Draws the classes or groups of each split, where none is published.
        held_out: How many of your own classes or groups go to validation and to testing.
        image_size: The side, or `(height, width)`, that a folder's images are resized to.
        channels: 1 to make a folder's images grey, or 3 for colour.
        target: The table's column to predict. Its classes are the tasks, unless `group` names a column that is.
        group: The column whose values are the tasks, such as patients.
        time: The column by which each group's support set precedes its queries.
        text: The column to read as the input.
        features: The columns to read as the input. By default all that have no other role.
        drop: Columns to leave out of the input.
        categorical: Columns whose numbers are only codes.
        target_type: `classes` or `values`. By default numbers are values, unless there are just two different ones.
        backbone: A Hugging Face model or its folder. Inputs become its features.
        backbone_blocks: How many of its last blocks are left to the model, to adapt.
        backbone_size: The side of the images that it sees, if not its own.
        device: Where the backbone's features are computed.
        prepared_as: A run's `origin.spec`, whose scaling and categories are then used instead of fitted ones.

    Examples:
        >>> import flatshot as fs
        >>> data = fs.datasets.load("digits", ways=5, shots=1)
        >>> data.train.sample(4).support_x.shape
        torch.Size([4, 5, 1, 8, 16])
    """
    if not isinstance(prepared_as, InputSpec | None):
        raise FlatshotError(f"prepared_as must be a run's origin.spec, not a {type(prepared_as).__name__}")
    require_count("split_seed", split_seed, minimum=0)
    asked: dict[str, Any] = {"ways": ways, "shots": shots, "queries": queries, "test_queries": test_queries}
    own: dict[str, Any] = {"split_seed": split_seed, "held_out": held_out, **asked}
    pixels: dict[str, Any] = {"image_size": image_size, "channels": channels}
    roles, kind = Roles(target, group, time, text, features, drop, categorical, target_type), kind_of(source)
    if kind == "table":
        _refuse(pixels, "is an option for a folder of images, and this is a table")
    else:
        _refuse(roles.given(), f"is an option for a table, and {source} is not one")
    if kind == "benchmark":
        _refuse(
            {"held_out": held_out, **pixels}, f"is an option for a folder of images, and {source} is a fixed benchmark"
        )
    if backbone is None:
        _refuse({"backbone_blocks": backbone_blocks or None, "backbone_size": backbone_size}, "needs a backbone")
    pretrained = None
    if backbone:
        pretrained = Pretrained.named(
            os.fspath(backbone),
            backbone_blocks,
            backbone_size,
            "text" if kind == "table" else "image",
            device,
            prepared_as.backbone if prepared_as else None,
        )

    if kind == "table":
        return load_table(source, roles, pretrained, prepared_as, **own)
    if kind == "folder":
        folder = Path(source).expanduser().resolve()
        return load_folder(folder, pretrained=pretrained, prepared_as=prepared_as, **own, **pixels)
    name = os.fspath(source)
    benchmark = BENCHMARKS[name]
    size = benchmark.episode.unless_given(**asked)
    if pretrained and benchmark.kind != "image":
        raise FlatshotError(f"a backbone reads images or text, and {name} has {benchmark.kind} inputs")
    if benchmark.read is None:
        _refuse({"ways": ways}, f"do not apply: {name} is regression, so it has no ways")
        return sinusoid(name, size, split_seed)
    if pretrained:
        features_of = pretrained.of_images(benchmark.read(split_seed))
        return features_of.tasks(name, size, split_seed=split_seed, **pretrained.options())
    return benchmark.read(split_seed).tasks(name, size, split_seed=split_seed)


def kind_of(source: Any) -> str:
    """`benchmark`, `folder` or `table`."""
    if not isinstance(source, str | os.PathLike):
        return "table"
    name, path = os.fspath(source), Path(source).expanduser()
    if source not in BENCHMARKS and name and path.exists():
        return "folder" if path.is_dir() else "table"
    if name not in BENCHMARKS and (path.name != name or path.suffix):
        raise FlatshotError(f"{name} is not a folder or a file; give class folders, a table or a benchmark's name")
    require_known("data set", name, BENCHMARKS)
    return "benchmark"


def _refuse(options: dict[str, Any], reason: str) -> None:
    for option, value in options.items():
        if value is not None:
            raise FlatshotError(f"{option} {reason}")
