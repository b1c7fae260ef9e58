"""Columns that number a table's rows. Rows usually lie class by class, so such a column gives the class away."""

import re
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from flatshot.datasets.ragged import Ragged

_PANDAS_INDEX = re.compile(r"Unnamed: \d+(\.\d+)*|level_0|__index_level_\d+__")
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])id\W*$)|[a-z]I[dD]$")
_NUMBERING = re.compile(r"(^|[\W_])(idx|index|key|row|no|nr|number)\W*$|#$", re.IGNORECASE)
_YEAR = re.compile(r"(year|jahr|^yr)$", re.IGNORECASE)
_FEWEST_ROWS = 8
_MOST_CODES = 20
"""So few identifiers more likely stand for kinds, such as treatments, than for people or things."""
_MOST_REPEATED = 0.05
_TOO_MANY_TIES = 10
"""If chance would give this many times the equal values that a column has, it was handed out rather than measured."""


def is_saved_index(name: str) -> bool:
    return bool(_PANDAS_INDEX.fullmatch(name))


def numbers_the_rows(name: str, values: Tensor, tasks: Collection[Tensor]) -> bool:
    """Whether `values`, in the table's order, are row numbers or identifiers. `tasks` are each task's rows."""
    if _YEAR.search(name) or (values[:_FEWEST_ROWS].frac().abs() > 0).any():
        return False
    values = torch.from_numpy(values.numpy()[~np.isnan(values.numpy())])
    if len(values) < _FEWEST_ROWS or not torch.equal(values, values.round()):
        return False
    steps, different = values.diff(), torch.from_numpy(np.unique(values.numpy()))
    # Joined files count from the start again, but less often than a count of each group's visits does.
    if 2 * (int((steps != 1).count_nonzero()) + 1) <= len(tasks):
        return True
    if _IDENTIFIER.search(name) and len(different) > min(_MOST_CODES, len(values) - 1):
        return True
    if (ties := len(values) - len(different)) > _MOST_REPEATED * len(values):
        return False
    spaces = different.diff()
    ties_by_chance = (spaces.min() / spaces).median() * len(values) / 3
    if _NUMBERING.search(name) or spaces.min() == spaces.max() or ties_by_chance >= _TOO_MANY_TIES * (1 + ties):
        return True
    # A table may be sorted by a measurement, but its tasks then overlap.
    return not ties and bool(abs(steps.sign().sum()) == len(steps)) and _lie_apart(tasks)


def _lie_apart(tasks: Collection[Tensor]) -> bool:
    """Whether most rows follow another of their task."""
    rows = Ragged.of(tasks)
    steps = rows.values.diff()[rows.owners().diff() == 0]
    return 2 * int((steps == 1).sum()) > len(steps)
