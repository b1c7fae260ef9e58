"""Examples that are already in Python: arrays, or a `torch.utils.data.Dataset`."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from flatshot.core.errors import FlatshotError
from flatshot.core.inputs import ArrayInputs, ClassTarget, ImageInputs, InputSpec, VectorInputs
from flatshot.datasets.groups import Grouped, plan_groups
from flatshot.datasets.identity import content_key, digest_of, without_copies
from flatshot.datasets.images.depth import fit_white, white_notes
from flatshot.datasets.images.reading import choose_shape, read_pixels, survey
from flatshot.datasets.splitting import EpisodeSize, Labelled, SplitOptions, noting_copies, plan, sizes_of
from flatshot.datasets.stores import Pixels, unit_range
from flatshot.datasets.tasks import Splits, Store

_SURVEYED_ITEMS = 32


def from_arrays(
    x: Any, y: Iterable[Any], *, groups: Iterable[Any] | None = None, times: Any = None, **options: Unpack[SplitOptions]
) -> Splits:
    """Tasks from examples and their labels, in arrays.

    Bytes with three or four dimensions are images, and come out as float32 `[C, H, W]` in [0, 1]. Anything else keeps
    its shape and values: as int64 if it is of whole numbers, such as token ids, and otherwise as float32.

    Of images that are exact copies only the first is used, and with `groups` the first in each group.

    Args:
        x: The examples, `[examples, ...]`.
        y: Each one's class, which may be any hashable label. With `groups`, floating-point `y` is regression.
        groups: Each one's group. Each group is then a task.
        times: `[examples]` numbers, by which each group's support set precedes its queries.
        **options: `ways`, `shots`, `queries`, `test_queries`, `split_seed` and `held_out`, as for `load`.

    Examples:
        >>> import torch
        >>> import flatshot as fs
        >>> data = fs.datasets.from_arrays(torch.rand(120, 8), torch.arange(120) % 12, ways=3, shots=2)
        >>> data.train.sample(4).support_x.shape
        torch.Size([4, 6, 8])
    """
    examples, labels = as_tensor(x), list(y)
    if examples.ndim < 2 or len(examples) != len(labels) or not examples.numel():
        raise FlatshotError(
            f"x has shape {list(examples.shape)} and y {len(labels)} labels; "
            "x must be [examples, ...], not empty, with one label for each example"
        )
    if groups is not None:
        return _from_groups(examples, labels, list(groups), None if times is None else as_tensor(times), **options)
    if times is not None:
        raise FlatshotError("times order the examples of each group, so they need groups")
    members = members_of(labels)
    digest, copies = digest_of(examples, members), 0
    # Equal vectors may well be different examples. Equal images, standardised or not, are the same one.
    if examples.ndim > 2:
        members, copies = without_copies(members, list(map(content_key, examples)))
    with noting_copies(copies) as notes:
        classes, size, recorded = plan(sizes_of(members), {}, EpisodeSize(), **options)
    store, spec = _store(examples)
    labelled = Labelled(store, members, classes, spec, digest=digest, copies=copies)
    return replace(labelled.tasks("", size, **recorded), notes=notes)


def _from_groups(
    examples: Tensor, y: list[Any], groups: list[Any], times: Tensor | None, **options: Unpack[SplitOptions]
) -> Splits:
    if len(groups) != len(y) or (times is not None and (times.shape != (len(y),) or not times.isfinite().all())):
        raise FlatshotError(f"each of the {len(y)} examples needs one group and, if times are given, one finite time")
    store, spec = _store(examples)
    if np.asarray(y[0]).dtype.kind == "f":
        targets = as_values(y).float()
        spec = replace(spec, outputs=targets[0].numel())
    else:
        classes, targets = number_classes(y)
        spec = replace(spec, target=ClassTarget(classes=tuple(map(str, classes))))
    members = members_of(groups)
    digest, copies = digest_of(examples, targets, members, times), 0
    times = times.double() if times is not None and times.is_floating_point() else times  # NumPy has no bfloat16.
    if spec.are_pixels or examples.ndim > 3:
        # Groups may share their images by design, as when each is one person's ratings of them.
        group_of = {number: name for name, numbers in members.items() for number in numbers.tolist()}
        members, copies = without_copies(members, [(group_of[n], content_key(x)) for n, x in enumerate(examples)])
    with noting_copies(copies) as notes:
        split, recorded = plan_groups(members, times, **options)
    return replace(Grouped(store, targets, members, spec, times, digest=digest).tasks("", split, recorded), notes=notes)


def from_dataset(
    dataset: Any,
    *,
    image_size: int | Sequence[int] | None = None,
    channels: int | None = None,
    **options: Unpack[SplitOptions],
) -> Splits:
    """Tasks from a `Dataset` of `(input, label)` pairs, which are kept in memory.

    PIL images are prepared as a folder's are. Other inputs are treated as by `from_arrays`.

    Args:
        dataset: Anything with a length that gives its items by number.
        image_size: The side, or `(height, width)`, that PIL images are resized to.
        channels: 1 to make PIL images grey, or 3 for colour.
        **options: `ways`, `shots`, `queries`, `test_queries`, `split_seed` and `held_out`, as for `load`.

    Examples:
        >>> import torch
        >>> import flatshot as fs
        >>> dataset = torch.utils.data.TensorDataset(torch.rand(120, 8), torch.arange(120) % 12)
        >>> fs.datasets.from_dataset(dataset, ways=3).train.sample(4).support_x.shape
        torch.Size([4, 3, 8])
    """
    if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__") or not len(dataset):
        raise FlatshotError("the data set must have a length above zero and give its items by number")
    numbers = range(len(dataset))
    if isinstance(_pair(dataset, 0)[0], Image.Image):
        sample = [_pair(dataset, number)[0] for number in numbers[:: len(numbers) // _SURVEYED_ITEMS + 1]]
        return _from_images(dataset, choose_shape(sample, image_size, channels), **options)
    if image_size is not None or channels is not None:
        raise FlatshotError("image_size and channels apply to PIL images, and this data set gives arrays")
    examples, labels = [], []
    for number in numbers:
        example, label = _pair(dataset, number)
        examples.append(as_tensor(example))
        labels.append(label)
        if examples[-1].shape != examples[0].shape:
            raise FlatshotError(
                f"item {number} has shape {list(examples[-1].shape)} and item 0 {list(examples[0].shape)}; "
                "resize or pad them alike"
            )
    return from_arrays(torch.stack(examples), labels, **options)


def _from_images(dataset: Any, shape: tuple[int, ...], **options: Unpack[SplitOptions]) -> Splits:
    pixels, surveys, labels = np.empty((len(dataset), *shape), np.uint8), [], []
    for number in range(len(dataset)):
        image, label = _pair(dataset, number)
        surveys.append(survey(image))
        if not surveys[-1].brightest:
            pixels[number] = read_pixels(image, ImageInputs(shape))
        labels.append(label)
    members, (keys, brightest) = members_of(labels), zip(*surveys, strict=True)
    digest = digest_of(keys, members)
    members, copies = without_copies(members, keys)
    with noting_copies(copies) as notes:
        classes, size, recorded = plan(sizes_of(members), {}, EpisodeSize(), **options)

    white = fit_white(brightest, (members[name] for name in classes["train"]))
    spec = ImageInputs(shape, white=white)
    for number in np.flatnonzero(brightest).tolist():  # The 16-bit images, now that their range is known.
        pixels[number] = read_pixels(_pair(dataset, number)[0], spec)
    labelled = Labelled(Pixels(torch.from_numpy(pixels)), members, classes, spec, digest=digest, copies=copies)
    return replace(labelled.tasks("", size, **recorded), notes=notes + white_notes(white, brightest))


def _pair(dataset: Any, number: int) -> tuple[Any, Any]:
    item = dataset[number]
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise FlatshotError(f"item {number} of the data set is not an (input, label) pair")
    return item[0], item[1]


def as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu()
    try:
        return torch.from_numpy(np.require(values, requirements=["C", "W", "E"]))
    except (TypeError, ValueError) as error:
        raise FlatshotError("inputs must be numbers, in arrays that all have the same shape") from error


def as_values(y: Any) -> Tensor:
    """Targets for regression, as float64."""
    try:
        values = torch.from_numpy(np.array(y.tolist() if isinstance(y, Tensor) else y, np.float64))
    except (TypeError, ValueError) as error:
        raise FlatshotError(f"the targets must be numbers: {error}") from None
    _require_finite(values)
    return values


def number_classes(labels: Iterable[Any]) -> tuple[list[Any], Tensor]:
    """The different labels in order, and each example's place among them."""
    examples = _examples_by_label(labels)
    classes = sorted(examples, key=lambda label: (0, label) if isinstance(label, int | float) else (1, str(label)))
    places = torch.empty(sum(map(len, examples.values())), dtype=torch.int64)
    for place, label in enumerate(classes):
        places[examples[label]] = place
    return classes, places


def members_of(labels: Iterable[Any]) -> dict[str, Tensor]:
    numbers = _examples_by_label(labels)
    name_of = str if len(set(map(str, numbers))) == len(numbers) else repr
    return {name_of(label): torch.tensor(examples) for label, examples in numbers.items()}


def _examples_by_label(labels: Iterable[Any]) -> dict[Any, list[int]]:
    numbers = defaultdict(list)
    for number, label in enumerate(labels):
        # A tensor hashes by identity, which would make every example its own class.
        if isinstance(label, Tensor | np.ndarray | np.generic):
            label = label.item() if label.reshape(-1).shape == (1,) else label.tolist()
        if label is None or not isinstance(label, Hashable) or label != label:
            raise FlatshotError(f"example {number} has the label {label!r}; each needs one class, a name or a number")
        numbers[label].append(number)
    return numbers


def as_inputs(examples: Tensor, floats: torch.dtype = torch.float32) -> Tensor:
    """`examples` as episodes would give them."""
    if _are_pixels(examples):
        return unit_range(_channels_first(examples)).to(floats)
    examples = examples.to(floats) if examples.is_floating_point() or examples.dtype == torch.bool else examples.long()
    _require_finite(examples)
    return examples


def _require_finite(values: Tensor) -> None:
    if not (finite := values.isfinite()).all():
        raise FlatshotError(f"example {int(torch.where(~finite)[0][0])} has a value that is missing or infinite")


def _are_pixels(examples: Tensor) -> bool:
    return examples.dtype == torch.uint8 and examples.ndim in (3, 4)


def _store(examples: Tensor) -> tuple[Store, InputSpec]:
    if _are_pixels(examples):
        pixels = _channels_first(examples)
        return Pixels(pixels), ImageInputs(tuple(pixels.shape[1:]))
    examples = as_inputs(examples)
    shape = tuple(examples.shape[1:])
    if examples.is_floating_point() and shape[:-2] in ((1,), (3,)) and examples.min() >= 0 and examples.max() <= 1:
        return examples, ImageInputs(shape)
    return examples, VectorInputs(shape) if len(shape) == 1 and examples.is_floating_point() else ArrayInputs(shape)


def _channels_first(pixels: Tensor) -> Tensor:
    if pixels.ndim == 3:
        return pixels[:, None]
    if pixels.shape[1] in (1, 3):
        return pixels
    if pixels.shape[3] in (1, 3):
        return pixels.permute(0, 3, 1, 2).contiguous()
    raise FlatshotError(f"images of shape {list(pixels.shape[1:])} need 1 or 3 channels, first or last")
