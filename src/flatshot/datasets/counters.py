"""Columns that number a table's rows. Rows usually lie class by class, so such a column gives the class away."""

import re

import torch
from torch import Tensor

_PANDAS_INDEX = re.compile(r"Unnamed: \d+(\.\d+)*|level_0|__index_level_\d+__")
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|idx|index|key|row|no|nr|number)\W*$)|[a-z]I[dD]$|#$")
_FEWEST_ROWS = 8
_TOO_MANY_TIES = 10
"""If chance would give this many equal values, a column that has none was handed out rather than measured."""


def is_saved_index(name: str) -> bool:
    return bool(_PANDAS_INDEX.fullmatch(name))


def numbers_the_rows(name: str, values: Tensor, tasks: int) -> bool:
    """Whether `values`, in the table's order, are row numbers or identifiers. It has `tasks` classes or groups."""
    values = values[~values.isnan()]
    if len(values) < _FEWEST_ROWS or not torch.equal(values, values.round()):
        return False
    steps, spaces = values.diff(), values.sort().values.diff()
    # Joined files count from the start again, but less often than a count of each group's visits does.
    if 2 * (int((steps != 1).sum()) + 1) <= tasks:
        return True
    if not spaces.all():
        return False
    is_in_order, is_even = abs(steps.sign().sum()) == len(steps), spaces.min() == spaces.max()
    ties_by_chance = (spaces.min() / spaces).median() * len(values) / 3
    return bool(is_in_order or is_even or _IDENTIFIER.search(name) or ties_by_chance >= _TOO_MANY_TIES)
