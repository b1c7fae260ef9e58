"""Each query of an evaluation with its prediction, so that mistakes can be looked at."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from flatshot.core.episodes import Episodes
from flatshot.datasets import ClassTasks, GroupTasks, Tasks


class Listing:
    """Give `add` to `Learner.evaluate`, and read `rows` afterwards."""

    def __init__(self, tasks: Tasks, seed: int) -> None:
        self.rows: list[dict[str, Any]] = []
        self._tasks, self._seed, self._done = tasks, seed, 0

    def add(self, episodes: Episodes, outputs: Tensor) -> None:
        keys = self._tasks.keys(len(episodes), seed=self._seed, first=self._done)
        for key, y, output in zip(keys, episodes.query_y.cpu(), outputs.cpu(), strict=True):
            self.rows += ({"episode": self._done} | row for row in self._queries(key[None], y, output))
            self._done += 1

    def _queries(self, key: Tensor, y: Tensor, outputs: Tensor) -> Iterator[dict[str, Any]]:
        tasks, about = self._tasks, {}
        numbers, labels = torch.arange(len(y)), list[str]()
        if isinstance(tasks, ClassTasks):
            classes, examples = tasks.choose(key)
            numbers, labels = examples[0, :, tasks.shots :].flatten(), [tasks.classes[each] for each in classes[0]]
        elif isinstance(tasks, GroupTasks):
            groups, _, query = tasks.choose(key)
            real, labels, about = query.mask[0], list(tasks.labels), {"group": tasks.classes[int(groups)]}
            numbers, y, outputs = query.numbers[0, real], y[real], outputs[real]
            if tasks.unit is not None:
                y, outputs = tasks.targets[numbers], tasks.targets[numbers] + (outputs[:, 0] - y) * tasks.unit
        answers = _classes(y, outputs, labels) if labels else _values(y, outputs)
        for number, answer in zip(numbers.tolist(), answers, strict=True):
            yield about | {"input": str(tasks.names[number]) if tasks.names else f"example {number}"} | answer


def _classes(y: Tensor, outputs: Tensor, labels: Sequence[str]) -> Iterator[dict[str, Any]]:
    chances, guesses = outputs.softmax(1).max(1)
    for truth, guess, chance in zip(y.tolist(), guesses.tolist(), chances.tolist(), strict=True):
        yield {"target": labels[truth], "prediction": labels[guess], "probability": chance, "correct": truth == guess}


def _values(y: Tensor, outputs: Tensor) -> Iterator[dict[str, Any]]:
    for truth, guess in zip(y.flatten().tolist(), outputs.flatten().tolist(), strict=True):
        yield {"target": truth, "prediction": guess, "error": guess - truth}
