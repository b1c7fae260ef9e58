"""A table's feature columns as a model's inputs. Training and prediction both come through here."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from flatshot.core.errors import FlatshotError, FlatshotWarning
from flatshot.datasets.coded import Coded
from flatshot.datasets.tables.cells import TRUTHS, folded
from flatshot.datasets.tables.files import Table, column_key
from flatshot.datasets.tables.readings import Names, Quantities, fit_quantities, holds_quantities

MOST_CATEGORIES, MOST_INPUTS = 1000, 10_000
_FEW_CATEGORIES = 20
_BLOCK_ROWS = 2**14
_FARTHEST = 10
"""In standard deviations. A wild value would otherwise wreck the adaptation."""


@dataclass(frozen=True)
class QuantityColumn:
    name: str
    reading: Quantities

    def values(self, table: Table) -> Tensor:
        return self.reading.read(table, table.find(self.name))


@dataclass(frozen=True)
class NameColumn:
    name: str
    reading: Names

    def names(self, table: Table) -> Coded[str]:
        return self.reading.read(table, table.find(self.name))


@dataclass(frozen=True)
class NumberFeature(QuantityColumn):
    mean: float
    scale: float
    gaps: bool

    @property
    def width(self) -> int:
        return 1 + self.gaps


@dataclass(frozen=True)
class CategoryFeature(NameColumn):
    categories: tuple[str, ...]

    @property
    def width(self) -> int:
        return len(self.categories)

    def values(self, table: Table) -> Tensor:
        """Each cell's place among the categories, or −1."""
        names, places = self.names(table), {category: place for place, category in enumerate(self.categories)}
        found = {name: places[category] for name, category in self._match(names.values).items()}
        return torch.from_numpy(names.spread(lambda name: found.get(name, -1), float))

    def _match(self, names: list[str]) -> dict[str, str]:
        """A column of true and false may have been saved as 1 and 0, or in another language."""
        matches = self.reading.match(names, self.categories)
        truths = {TRUTHS.get(category): category for category in self.categories if category}
        if truths.keys() == {0, 1}:
            return {name: truths[TRUTHS[folded(name)]] for name in set(names) if folded(name) in TRUTHS} | matches
        return matches

    def warn_of_unseen(self, table: Table) -> None:
        names, column = self.names(table), table.find(self.name)
        matches = self._match(names.values)
        problems = {}
        if unseen := [name for name in names.values if name not in matches]:
            others = f" (nor were {len(unseen) - 1:,} other values)" * (len(unseen) > 1)
            problems[unseen[0]] = f"was not seen in training{others}, and counts as none of the categories"
        if matches.get(""):
            problems[""] = f"is read as {matches['']!r}, which pandas turns into an empty cell"
        for name, problem in problems.items():
            where = table.locate(column, table.columns[column].distinct[names.first_row(name)])
            warnings.warn(f"{where} {problem}", FlatshotWarning, stacklevel=2)


Feature: TypeAlias = NumberFeature | CategoryFeature


def fit_features(table: Table, names: Collection[str], categorical: Collection[str], training: Tensor) -> list[Feature]:
    """Scaling and categories from the `training` rows alone. Columns that do not vary there are left out."""
    fitted = [
        _fit_numbers(table, name, training)
        if name not in categorical and holds_quantities(table, name)
        else _fit_categories(table, name, training, asked=name in categorical)
        for name in sorted(set(names), key=lambda name: (column_key(name), name))
    ]
    features = [feature for feature in fitted if feature is not None]
    if (width := RowEncoder(features).width) > MOST_INPUTS:
        raise FlatshotError(f"{table.source} gives {width:,} numbers and categories; the limit is {MOST_INPUTS:,}")
    return features


def _fit_numbers(table: Table, name: str, training: Tensor) -> Feature | None:
    reading = fit_quantities(table, name, training, ", or name the column in categorical or drop")
    values = reading.read(table, name).numpy()[training.numpy()]
    known = torch.from_numpy(values[~np.isnan(values)])
    varies, gaps = len(known) > 0 and bool(known.max() > known.min()), 0 < len(known) < len(values)
    if not (varies or gaps):
        return None
    return NumberFeature(name, reading, float(known.mean()), float(known.std()) if varies else 1.0, gaps)


def _fit_categories(table: Table, name: str, training: Tensor, *, asked: bool) -> Feature | None:
    reading = Names.of_column(table, name)
    cells = reading.read(table, name).map(folded)
    count = len(cells.values)
    if count > (MOST_CATEGORIES if asked else min(MOST_CATEGORIES, max(_FEW_CATEGORIES, len(cells) // 2))):
        raise FlatshotError(
            f"{table.source}, column {name!r}, has {count:,} different texts such as {max(cells.values)[:40]!r}, "
            "too many to be categories; name it in drop"
        )
    seen = list(compress(cells.values, np.bincount(cells.codes[training.numpy()])))
    return CategoryFeature(name, reading, tuple(sorted(seen))) if len(seen) > 1 else None


def read_features(table: Table, features: Sequence[Feature]) -> Tensor:
    """Float64 `[rows, features]`: numbers as they are, or NaN, and each category's place in its list, or −1."""
    return torch.stack([feature.values(table) for feature in features], dim=1)


def encode_table(table: Table, features: Sequence[Feature]) -> Tensor:
    """What `RowEncoder` makes of `read_features`, a few rows at a time so that they stay in the processor's cache."""
    encoder, columns = RowEncoder(features), [feature.values(table) for feature in features]
    encoded = torch.from_numpy(np.empty((len(table.rows), encoder.width), np.float32))
    for block, *pieces in zip(*(each.split(_BLOCK_ROWS) for each in (encoded, *columns)), strict=True):
        block.copy_(encoder(torch.stack(pieces).T))
    return encoded


class RowEncoder(nn.Module):
    """From `read_features` to one-hot categories and standard scores. A gap is the mean, with a flag beside it."""

    def __init__(self, features: Sequence[Feature]) -> None:
        super().__init__()
        self.features, self.width = features, sum(feature.width for feature in features)

    def forward(self, rows: Tensor) -> Tensor:
        pieces = []
        for feature, values in zip(self.features, rows.split(1, dim=-1), strict=True):
            if isinstance(feature, CategoryFeature):
                pieces.append(values == torch.arange(feature.width, dtype=rows.dtype, device=rows.device))
                continue
            mean, scale = rows.new_tensor([feature.mean, feature.scale]).unbind()
            scores = ((values - mean) / scale).float().clamp(-_FARTHEST, _FARTHEST)
            pieces += [torch.where(values.isnan(), 0, scores), *[values.isnan()] * feature.gaps]
        return torch.cat([piece.float() for piece in pieces], dim=-1)
