"""The reader of a table's rows."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from flatshot.core.errors import FlatshotError
from flatshot.core.inputs import InputSpec
from flatshot.datasets.coded import Coded
from flatshot.datasets.tables.columns import CategoryFeature, RowEncoder, read_features
from flatshot.datasets.tables.files import Table, match_column, read_table
from flatshot.datasets.tables.loading import read_groups, read_times
from flatshot.datasets.tables.readings import in_one_case
from flatshot.datasets.tables.schema import Schema, ValueLabels
from flatshot.prediction.readers.arrays import Reader
from flatshot.prediction.readers.items import Items


class RowReader(Reader):
    input_names: Sequence[str] = ("rows",)

    def __init__(self, spec: InputSpec, floats: torch.dtype) -> None:
        super().__init__(spec, floats)
        self.schema = Schema.from_spec(spec)

    def gather(self, raw: Any) -> Items:
        return self._items(read_table(raw, self._needed))

    def pair(self, raw: Any, y: Iterable[Any]) -> Items:
        if self.schema.time is None:
            return self._as_examples(super().pair(raw, y))
        table = read_table(raw, self._needed)
        return self._in_order(table, self._items(table).labelled(y), range(len(table.rows)))

    def examples(self, source: Any) -> Items:
        """Rows with no target are left out, as in training."""
        target = self.schema.target
        table = read_table(source, [*self._needed, target.name])
        targets: Sequence[Any]
        if isinstance(target, ValueLabels):
            targets = target.values(table).tolist()
            labelled = [place for place, value in enumerate(targets) if not math.isnan(value)]
        else:
            targets = (target.names(table) if target.classes else in_one_case(target.names(table))).tolist()
            labelled = [place for place, label in enumerate(targets) if label]
        if not labelled:
            raise FlatshotError(f"{table.source} has no row with a {table.find(target.name)!r}")
        return self._in_order(table, replace(self._items(table), targets=targets), labelled)

    def match_groups(self, groups: Iterable[str], known: Iterable[str]) -> dict[str, str]:
        return self.schema.group.reading.match(groups, known) if self.schema.group else {}

    def _in_order(self, table: Table, items: Items, places: Sequence[int]) -> Items:
        """Oldest first, if the run was trained so."""
        if self.schema.time:
            places = sorted(places, key=read_times(table, self.schema.time, np.array(places)).tolist().__getitem__)
        return self._as_examples(items.take(places))

    def _as_examples(self, items: Items) -> Items:
        if blank := set(self.unanswerable(items)):
            items = items.take([place for place in range(len(items)) if place not in blank])
        return replace(items, groups=in_one_case(Coded.of(items.groups)).tolist()) if items.groups else items

    @property
    def _needed(self) -> list[str]:
        return [self.schema.text] if self.schema.text else [feature.name for feature in self.schema.features]

    def _values(self, table: Table) -> Items:
        values = read_features(table, self.schema.features)
        for feature in self.schema.features:
            if isinstance(feature, CategoryFeature):
                feature.warn_of_unseen(table)
        return Items(values, [f"row {row}" for row in table.rows])

    def _items(self, table: Table) -> Items:
        items, group = self._values(table), self.schema.group
        if group is None or match_column(group.name, table.columns) is None:
            return items
        return replace(items, groups=read_groups(table, group, np.arange(len(table.rows))).tolist())

    @functools.cached_property
    def encoder(self) -> nn.Module:
        return super().encoder if self.schema.text else RowEncoder(self.schema.features)
