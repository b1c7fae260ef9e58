"""Predict from files: with a saved predictor, or with a run and examples to adapt it to."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flatshot.core.errors import FlatshotError
from flatshot.experiments.config import Settings
from flatshot.experiments.opening import open_predictor, open_run, recorded_config
from flatshot.prediction import Predictor
from flatshot.prediction.readers import Items, reader_for
from flatshot.storage import runs


class GroupPredictors:
    """Adapts once or, if the examples are a table of several groups, once for each group that is asked about."""

    def __init__(self, folder: Path, support: Path | None, asked: Settings) -> None:
        description = runs.read_description(folder)
        self._predictors: dict[str | None, Predictor] = {}
        self._examples: dict[str | None, Items] = {}
        self._support = support
        if "predictor" in description:
            if support is not None:
                raise FlatshotError(f"{folder} is already adapted; leave out --support, or give the run it came from")
            self._predictors[None] = open_predictor(folder, asked)
            self._reader = self._predictors[None].reader
            return
        if support is None:
            raise FlatshotError(f"{folder} is a run, which needs examples to adapt to; give them with --support")
        learner = open_run(folder, asked, takes="predict_with")
        predict_with = recorded_config(description, asked).predict_with
        self._adapt: Callable[[Items], Predictor] = lambda items: learner.adapt(items, predict_with=predict_with)
        self._reader = reader_for(learner.inputs, learner.meta_model.first_trainable().dtype)
        examples = self._reader.examples(support)
        groups = _places_by_group(examples)
        self._examples = {name if len(groups) > 1 else None: examples.take(rows) for name, rows in groups.items()}

    def predictor(self, group: str | None = None) -> Predictor:
        group = group if len(self._examples) > 1 else None
        if group not in self._predictors:
            if group not in self._examples:
                column = self._reader.spec.group_column
                raise FlatshotError(
                    f"{self._support} has no examples of {column} {group!r}"
                    if group
                    else f"{self._support} has examples of several values of {column!r}; a predictor serves one, "
                    "so give the inputs that column, or give one group's examples"
                )
            self._predictors[group] = self._adapt(self._examples[group])
        return self._predictors[group]

    def rows(self, sources: Sequence[str]) -> list[dict[str, Any]]:
        """One for each input, in order, as JSON values. A blank text's answers are None."""
        gathered = [self._reader.gather(source) for source in sources]
        rows = []
        for source, items in zip(sources, gathered, strict=True):
            answers: dict[int, dict[str, Any]] = {}
            by_group = _places_by_group(items)
            known = self._reader.match_groups(filter(None, by_group), filter(None, self._examples))
            for group, places in by_group.items():
                predictor = self.predictor(group and known.get(group, group))
                answers |= zip(places, _answers(predictor, items.take(places)), strict=True)
            prefix = f"{source}, " if len(sources) > 1 and self._reader.spec.kind == "table" else ""
            for place, name in enumerate(items.names):
                group_of = {"group": items.groups[place]} if items.groups else {}
                rows.append({"input": prefix + name} | group_of | answers[place])
        return rows


def _places_by_group(items: Items) -> dict[str | None, list[int]]:
    places: dict[str | None, list[int]] = defaultdict(list)
    for place in range(len(items)):
        places[items.groups[place] if items.groups else None].append(place)
    return places


def _answers(predictor: Predictor, items: Items) -> list[dict[str, Any]]:
    if (classes := predictor.classes) is None:
        values = predictor.predict(items)
        return [{"prediction": None if np.isnan(value).any() else value.tolist()} for value in values]
    blank = {"prediction": None, "probability": None, "probabilities": dict.fromkeys(map(str, classes))}
    return [
        blank
        if np.isnan(chances).any()
        else {
            "prediction": classes[chances.argmax()],
            "probability": float(chances.max()),
            "probabilities": dict(zip(map(str, classes), chances.tolist(), strict=True)),
        }
        for chances in predictor.predict_proba(items)
    ]
