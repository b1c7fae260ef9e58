"""From a learner and a user's examples to a predictor."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flatshot.core.episodes import Nested, map_tensors, tensors_in
from flatshot.core.errors import FlatshotError
from flatshot.core.inputs import InputSpec, UnknownInputs
from flatshot.core.targets import TargetSpec
from flatshot.datasets.groups import beside
from flatshot.methods.adaptable import Adaptable
from flatshot.prediction import targets
from flatshot.prediction.adapted import adapt_to, as_episode, output_shape, own_copy
from flatshot.prediction.predictor import Predictor
from flatshot.prediction.readers import Items, Reader, reader_for
from flatshot.prediction.targets import OutputSpec
from flatshot.prediction.widening import widened

MOST_SUPPORT_VALUES = 50_000_000


def predictor_for(
    trained: Adaptable,
    inputs: InputSpec,
    run: dict[str, Any],
    examples: Any,
    y: Iterable[Any] | None,
    predict_with: str,
) -> Predictor:
    """See `Learner.adapt`. `run` is the learner's description."""
    method, reader = trained.method, reader_for(inputs, trained.meta_model.first_trainable().dtype)
    method.require_predictor(predict_with)
    items = _labelled(reader, examples, y)
    x, own = _support_inputs(reader, items, trained.device), own_copy(trained)
    # A table's values are each predicted beside an anchor.
    as_read = beside(x, x[0]) if inputs.is_anchored else x
    shape = [] if method.needs_classes else output_shape(own, as_read)
    if (spec := own.loss.spec) is None:  # The learner has seen no episodes, so these examples decide.
        if method.needs_classes:
            episode = as_episode(x, targets.read_new_classes(items.targets)[1])
        else:
            episode = as_episode(as_read, targets.example_targets(inputs, own.loss, items.targets, math.prod(shape)))
        spec = own.loss.spec = own.inspect(episode)._replace(is_episodic=True)

    if not method.needs_classes and (as_trained := _as_trained(spec, inputs, x, items.targets, shape)):
        output_spec, labels = as_trained
    else:
        output_spec, labels = targets.read_new_classes(items.targets)
        classes = output_spec.classes or []
        if method.head.favours_large_classes:
            rows = _evened(labels)
            _require_room(x, len(rows), " once the classes are evened out")
            x, labels = map_tensors(lambda tensor: tensor[rows], (x, labels))
        if not method.needs_classes:
            if len(classes) > shape[0] or inputs.group_column is not None:
                if predict_with != "head":
                    raise FlatshotError("the co-learner predicts for no more classes than it was trained on")
                own = widened(own, len(classes))
            elif not (spec.is_episodic or inputs.is_known) and targets.read_numbered_classes(classes, shape[0]):
                # In the user's own episodes a label may always mean the same, so it keeps its output.
                output_spec = replace(output_spec, outputs=list(map(int, classes)))
                labels = torch.tensor(output_spec.outputs)[labels]

    by_co_learner = predict_with != "head"
    adapted = adapt_to(own, output_spec.model_inputs(x), labels, by_co_learner=by_co_learner)
    if own.loss.is_users_own and output_spec.classes and output_spec.link is None:
        scores = adapted(x).cpu().double()
        are_probabilities = bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-4).all())
        output_spec = replace(output_spec, is_normalised=are_probabilities)
    output_spec = replace(output_spec, group=items.groups[0] if items.groups else None)
    blanks = map_tensors(torch.ones_like, reader.read(items.take([0, 0])))
    return Predictor(adapted, reader, output_spec, run | own.meta_model.decisions(), blanks)


def _as_trained(
    spec: TargetSpec, inputs: InputSpec, x: Nested, y: Any, shape: list[int]
) -> tuple[OutputSpec, Tensor] | None:
    """What the examples' targets are to the model's own outputs, unless they are classes that are new to it."""
    if spec.kind == "classes":
        if len(shape) > 1:
            raise FlatshotError("a predictor gives one class for each input; for tags, call the learner on Episodes")
        if spec.is_floating and isinstance(y[0], list):  # Each is a distribution over the outputs.
            return OutputSpec(list(range(shape[0]))), targets.read_values(UnknownInputs(), x, y, shape[0])[1]
        is_shared = not (spec.is_episodic or spec.ways or spec.is_floating or inputs.is_known)
        return targets.read_numbered_classes(y, shape[0]) if is_shared else targets.read_shared_classes(inputs, y)
    if spec.kind == "binary":
        output_spec, labels = targets.read_binary(inputs, spec, y, math.prod(shape))
    elif spec.kind == "values" or inputs.is_anchored:
        output_spec, labels = targets.read_values(inputs, x, y, math.prod(shape))
    else:
        output_spec, labels = targets.read_outputs(spec, y, shape)
    is_as_trained = labels[0].numel() == math.prod(spec.shape)
    return output_spec, labels.reshape(-1, *spec.shape) if is_as_trained else labels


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
            f"the examples are from {len(groups)} values of {reader.spec.group_column!r}, and a predictor serves one "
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
