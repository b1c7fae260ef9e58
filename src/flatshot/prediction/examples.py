"""From a learner and a user's examples to a predictor."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from flatshot.core.episodes import Nested, map_tensors, tensors_in
from flatshot.core.errors import FlatshotError
from flatshot.datasets.groups import beside
from flatshot.prediction import targets as meanings
from flatshot.prediction.adapted import adapt_to, for_more_classes, inspected, output_shape
from flatshot.prediction.predictor import Predictor, reader_of
from flatshot.prediction.readers import Items, Reader

if TYPE_CHECKING:
    from flatshot.training.learner import Learner

MOST_SUPPORT_VALUES = 50_000_000


def adapt(learner: "Learner", examples: Any, y: Iterable[Any] | None, predict_with: str) -> Predictor:
    method, reader = learner.method, reader_of(learner)
    method.require_predictor(predict_with)
    items = _labelled(reader, examples, y)
    x = _support_inputs(reader, items, learner.device)
    knows_its_labels = not (learner.loss.spec is None or learner.loss.spec.is_episodic or reader.inputs)
    # A table's values are each predicted beside an anchor.
    as_read = beside(x, x[0]) if "scale" in reader.inputs.get("target", {}) else x
    shape = output_shape(learner, as_read) if method.head == "linear" else []
    if learner.loss.spec is None and method.head == "linear":
        like = meanings.example_targets(reader.inputs, learner.loss, items.targets, math.prod(shape))
        learner = inspected(learner, as_read, like)
    elif learner.loss.spec is None:
        learner = inspected(learner, x, meanings.read_new_classes(items.targets)[1])

    if method.head == "linear" and (trained := _as_trained(learner, reader.inputs, x, items.targets, shape)):
        meaning, targets = trained
    else:
        meaning, targets = meanings.read_new_classes(items.targets)
        if method.head in ("linear", "matching"):  # These favour a class for having more examples.
            rows = _evened(targets)
            _require_room(x, len(rows), " once the classes are evened out")
            x, targets = map_tensors(lambda tensor: tensor[rows], (x, targets))
        if method.head == "linear":
            outputs, classes = shape[0], meaning.classes or []
            if len(classes) > outputs or "group" in reader.inputs:
                if predict_with != "head":
                    raise FlatshotError("the co-learner predicts for no more classes than it was trained on")
                method = for_more_classes(learner)
            elif knows_its_labels and meanings.read_numbered_classes(classes, outputs):
                # In the user's own episodes a label may always mean the same, so it keeps its output.
                meaning = replace(meaning, outputs=list(map(int, classes)))
                targets = torch.tensor(meaning.outputs)[targets]

    adapted = adapt_to(learner, method, meaning.model_inputs(x), targets.to(learner.device), predict_with)
    if learner.loss.is_users_own and meaning.classes and meaning.link is None:
        scores = adapted(x).double()
        meaning = replace(meaning, is_normalised=bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-4).all()))
    meaning = replace(meaning, group=items.groups[0] if items.groups else None)
    blanks = map_tensors(torch.ones_like, reader.read(items.take([0, 0])))
    return Predictor(adapted, reader, meaning, learner.describe(), blanks)


def _as_trained(
    learner: "Learner", inputs: dict[str, Any], x: Nested, y: Any, shape: list[int]
) -> tuple[meanings.OutputSpec, Tensor] | None:
    """What the examples' targets are to the model's own outputs, unless they are classes that are new to it."""
    spec = learner.loss.spec
    assert spec is not None
    if spec.kind == "classes":
        if len(shape) > 1:
            raise FlatshotError("a predictor gives one class for each input; for tags, call the learner on Episodes")
        if spec.is_floating and isinstance(y[0], list):  # Each is a distribution over the outputs.
            return meanings.OutputSpec(list(range(shape[0]))), meanings.read_values({}, x, y, shape[0])[1]
        is_shared = not (spec.is_episodic or spec.ways or spec.is_floating or inputs)
        return meanings.read_numbered_classes(y, shape[0]) if is_shared else meanings.read_shared_classes(inputs, y)
    if spec.kind == "binary":
        meaning, targets = meanings.read_binary(inputs, spec, y, math.prod(shape))
    elif spec.kind == "values" or "scale" in inputs.get("target", {}):
        meaning, targets = meanings.read_values(inputs, x, y, math.prod(shape))
    else:
        meaning, targets = meanings.read_outputs(spec, y, shape)
    is_as_trained = targets[0].numel() == math.prod(spec.shape)
    return meaning, targets.reshape(-1, *spec.shape) if is_as_trained else targets


def _labelled(reader: Reader, examples: Any, y: Iterable[Any] | None) -> Items:
    if isinstance(examples, Items):
        items = examples
    elif y is None:
        items = reader.examples(examples)
    else:
        items = reader.pair(examples, y)
    if not items:
        raise FlatshotError("there are no examples to adapt to")
    if len(groups := set(items.groups or ())) > 1:
        raise FlatshotError(
            f"the examples are from {len(groups)} values of {reader.inputs['group']!r}, and a predictor serves one "
            "group; adapt to each in turn, or use `flatshot predict`, which does"
        )
    return items


def _support_inputs(reader: Reader, items: Items, device: torch.device) -> Nested:
    _require_room(reader.prepare(items.take([0]), device), len(items))
    if not isinstance(items.values, list):
        return reader.prepare(items, device)
    # Zeros pad the tokens of batches with shorter texts.
    return torch.nn.utils.rnn.pad_sequence([x for each in items.batches() for x in reader.prepare(each, device)], True)


def _require_room(x: Nested, count: int, when: str = "") -> None:
    if count > (most := MOST_SUPPORT_VALUES // sum(tensor[0].numel() for tensor in tensors_in(x))):
        raise FlatshotError(f"there are {count:,} examples{when}, and the limit here is {most:,}; give fewer")


def _evened(places: Tensor) -> Tensor:
    """Rows that repeat the smaller classes' examples, since the inner loop was trained on classes of equal size."""
    sizes = places.bincount()
    turns = torch.arange(int(sizes.max())) % sizes[:, None]
    return places.argsort(stable=True)[(sizes.cumsum(0) - sizes)[:, None] + turns].flatten()
