"""A user's table as tasks: its groups, or else the classes of its target."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from flatshot.core.errors import FlatshotError, require_known
from flatshot.core.inputs import InputSpec
from flatshot.datasets.coded import Array, Coded, first_rows
from flatshot.datasets.features import Pretrained
from flatshot.datasets.groups import Grouped, plan_groups
from flatshot.datasets.identity import KeyOf, content_keys, digest_of, without_copies
from flatshot.datasets.ragged import Ragged, stable_order
from flatshot.datasets.splitting import EpisodeSize, Labelled, SplitOptions, plan
from flatshot.datasets.tables.cells import as_name, filled, folded
from flatshot.datasets.tables.columns import (
    CategoryFeature,
    Feature,
    NameColumn,
    NumberFeature,
    QuantityColumn,
    encode_table,
    fit_features,
)
from flatshot.datasets.tables.counters import is_saved_index, numbers_the_rows
from flatshot.datasets.tables.files import Table, read_table
from flatshot.datasets.tables.ngrams import Ngrams
from flatshot.datasets.tables.readings import Dates, Names, fit_quantities, holds_quantities, in_one_case
from flatshot.datasets.tables.schema import ClassLabels, Schema, ValueLabels
from flatshot.datasets.tables.texts import read_texts
from flatshot.datasets.tasks import Splits, Store

_MOST_CLASSES = 1000
_SAMPLED = 100


@dataclass(frozen=True)
class Roles:
    """What each column is for. `load` describes them."""

    target: str | None = None
    group: str | None = None
    time: str | None = None
    text: str | None = None
    features: Sequence[str] | None = None
    drop: Sequence[str] | None = None
    categorical: Sequence[str] | None = None
    target_type: str | None = None

    def __post_init__(self) -> None:
        if self.target_type is not None:
            require_known("target_type", self.target_type, ("classes", "values"))
        lists = self.features, self.drop, self.categorical
        for is_wrong, problem in [
            (any(isinstance(names, str) for names in lists), "features, drop and categorical are lists of columns"),
            (self.features and self.drop, "give features or drop, not both"),
            (self.text and any(lists), "text is the only input, so features, drop and categorical do not apply"),
            (self.time and not self.group, "time orders the rows of each group, so it needs group"),
            (self.target_type == "values" and not self.group, "to predict values, name the tasks' column with group"),
        ]:
            if is_wrong:
                raise FlatshotError(problem)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class _Rows:
    """What each row of a table is, and the rows of each task: a group, or else a class."""

    labels: Coded[str] | None
    """`None` if the target is values."""
    texts: list[str] | None
    times: Tensor | None
    members: dict[str, Tensor]
    notes: list[str]


@dataclass(frozen=True, eq=False)
class _RowNames(Sequence[str]):
    """Written only when asked for."""

    numbers: Array
    texts: list[str] | None

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self[each] for each in range(len(self))[place]]
        return f"row {self.numbers[int(place)]}" + (f": {self.texts[place]}" if self.texts else "")


def load_table(
    source: Any,
    roles: Roles,
    pretrained: Pretrained | None,
    prepared_as: InputSpec | None,
    **options: Unpack[SplitOptions],
) -> Splits:
    """Scaling and categories see the training rows alone, and nothing is fitted if `prepared_as` is given."""
    path = str(Path(source).expanduser().resolve()) if isinstance(source, str | os.PathLike) else ""
    if roles.target is None:
        raise FlatshotError(f"{path or 'this'} is not a folder, so it is read as a table; name its target column")
    if pretrained and pretrained.backbone.blocks and roles.group:
        raise FlatshotError("with groups the backbone stays frozen; leave out backbone_blocks")
    if pretrained and not roles.text:
        raise FlatshotError("a backbone reads images or text; name the table's text column with text")
    table = read_table(source, [name for name in (roles.target, roles.group, roles.time, roles.text) if name])
    target = table.find(roles.target)
    if target in [table.find(name) for name in (roles.group, roles.time, roles.text, *(roles.features or ())) if name]:
        raise FlatshotError(f"column {target!r} is the target, so it cannot also be an input, the group or the time")
    schema = Schema.from_spec(prepared_as) if prepared_as else _fit_roles(table, roles, target)
    if not schema.has_readings:
        schema = schema.with_readings_of(table)
    rows = _read_rows(table, schema)

    if schema.group:
        split, recorded = plan_groups(rows.members, rows.times, **options)
    else:
        _require_classes(table, target, rows.members, roles)
        sizes = {name: len(numbers) for name, numbers in rows.members.items()}
        with _explaining(rows.notes):
            split, size, recorded = plan(sizes, {}, EpisodeSize(), **options)
    recorded |= roles.given() | (pretrained.options() if pretrained else {})
    counters: list[str] = []
    if not prepared_as:
        training = [rows.members[name] for name in split["train"]]
        schema = replace(schema, target=_scaled(table, schema.target, training))
        if not schema.text:
            features, counters = _choose_features(table, roles, torch.cat(training), rows.members.values())
            schema = replace(schema, features=features)

    store, spec = _prepare(table, schema, rows.texts, pretrained)
    names = _RowNames(table.rows, rows.texts)
    digest, key_of = _identity(table, schema, rows)
    if schema.group:
        grouped = Grouped(store, _read_targets(table, schema.target), rows.members, spec, rows.times, names, digest)
        splits = replace(grouped, key_of=key_of).tasks(path, split, recorded)
    else:
        labelled = Labelled(store, rows.members, split, spec, names=names, digest=digest, key_of=key_of)
        splits = labelled.tasks(path, size, **recorded)
    alone = sum(len(rows.members[name]) for name in rows.members.keys() - set[str]().union(*split.values()))
    return replace(splits, notes=_notes(schema, counters, rows.notes, alone))


def _fit_roles(table: Table, roles: Roles, target: str) -> Schema:
    """What has to be known before the rows are split."""
    group, time, text = (name and table.find(name) for name in (roles.group, roles.time, roles.text))
    return Schema(
        _fit_shared_target(table, target, roles.target_type)
        if group
        else ClassLabels(target, Names.of_column(table, target)),
        text=text,
        group=NameColumn(group, Names.of_column(table, group)) if group else None,
        time=QuantityColumn(time, fit_quantities(table, time)) if time else None,
    )


def _fit_shared_target(table: Table, column: str, kind: str | None) -> ClassLabels | ValueLabels:
    cells = table.columns[column]
    are_values = kind == "values" or (kind is None and holds_quantities(table, column))
    some = filled(cells.take(np.arange(0, len(cells), 1 + len(cells) // _SAMPLED)).distinct.values)
    if not are_values or len({folded(as_name(cell)) for cell in some}) <= 2:
        reading = Names.of_column(table, column)
        classes = sorted(set(in_one_case(cells.distinct.map(reading.name)).values) - {""})
        if len(classes) < 2:
            raise FlatshotError(f"{table.source}, column {column!r}, is the same in every row")
        if not are_values or (kind is None and len(classes) == 2):
            if len(classes) > _MOST_CLASSES:
                raise FlatshotError(f"{table.source}, column {column!r}, has more than {_MOST_CLASSES:,} classes")
            return ClassLabels(column, reading, tuple(classes))
    return ValueLabels(column, fit_quantities(table, column, advice=", or set target_type to classes"), scale=1.0)


def _scaled(table: Table, target: ClassLabels | ValueLabels, training: list[Tensor]) -> ClassLabels | ValueLabels:
    if isinstance(target, ClassLabels):
        return target
    groups = Ragged.of(training)
    spread = groups.looked_up(target.values(table)).centred().std()
    return ValueLabels(target.name, fit_quantities(table, target.name, groups.values), float(spread) or 1.0)


def _read_rows(table: Table, schema: Schema) -> _Rows:
    labels = schema.target.names(table) if isinstance(schema.target, ClassLabels) else None
    texts = read_texts(table, schema.text) if schema.text else None
    is_kept = labels.spread(bool, bool) if labels else ~table.columns[table.find(schema.target.name)].gaps()
    kept = np.flatnonzero(is_kept & np.array(list(map(bool, texts))) if texts else is_kept)
    notes = []
    if lacking := len(table.rows) - len(kept):
        notes.append(f"left out {lacking:,} rows with no target{' or no text' * bool(texts)}")

    spelled = read_groups(table, schema.group, kept) if schema.group else labels
    assert spelled is not None
    keys = in_one_case(spelled) if schema.has_readings else spelled
    if keys is not spelled:
        rows = kept[first_rows((in_use := spelled.take(kept)).codes, len(in_use.values))]
        if merged := sorted((spelled[row], keys[row]) for row in rows if spelled[row] != keys[row]):
            others = f", and likewise for {len(merged) - 1:,} other spellings" * (len(merged) > 1)
            notes.append(f"took {merged[0][0]!r} for {merged[0][1]!r}{others}")
    members = _members(keys, kept)

    if texts and schema.has_readings:
        # Runs of characters, and most backbones, see neither case nor spacing.
        # Groups may each answer the same text in their own way, as raters do.
        contents = [(key if schema.group else "", folded(text)) for key, text in zip(keys, texts, strict=True)]
        members, copies = without_copies(members, contents)
        if copies:
            notes.append(f"left out {copies:,} rows whose text is a copy of another's")
    return _Rows(labels, texts, read_times(table, schema.time, kept) if schema.time else None, members, notes)


def read_groups(table: Table, column: NameColumn, rows: Array) -> Coded[str]:
    groups = column.names(table)
    _require_filled(table, column.name, rows[~groups.spread(bool, bool)[rows]])
    return groups


def read_times(table: Table, column: QuantityColumn, rows: Array) -> Tensor:
    times = column.values(table)
    _require_filled(table, column.name, rows[np.isnan(times.numpy())[rows]])
    return times


def _require_filled(table: Table, column: str, empty: Array) -> None:
    for row in empty:
        raise FlatshotError(f"{table.source}, row {table.rows[row]}, has no {column!r}; fill it in or delete the row")


def _members(keys: Coded[str], rows: Array) -> dict[str, Tensor]:
    keys = keys.take(rows)
    sizes = keys.counts()
    return dict(zip(sizes, torch.from_numpy(rows[stable_order(keys.codes)]).split([*sizes.values()]), strict=True))


def _require_classes(table: Table, target: str, members: dict[str, Tensor], roles: Roles) -> None:
    has_single = min(map(len, members.values()), default=0) == 1
    if roles.target_type is None and has_single and holds_quantities(table, target):
        raise FlatshotError(
            f"{table.source}, column {target!r}, has values rather than classes; name the tasks' column with group"
        )


@contextmanager
def _explaining(notes: list[str]) -> Iterator[None]:
    """A class that is too small here may not look it in the file."""
    try:
        yield
    except FlatshotError as error:
        raise FlatshotError(f"{error} ({'; '.join(notes)})" if notes else str(error)) from None


def _choose_features(
    table: Table, roles: Roles, training: Tensor, tasks: Collection[Tensor]
) -> tuple[list[Feature], list[str]]:
    """The features, and the names of the columns that were left out for numbering the rows."""
    categorical = {table.find(name) for name in roles.categorical or ()}
    named = categorical | {table.find(name) for name in (roles.time, *(roles.features or ())) if name}
    unused = {table.find(name) for name in (roles.target, roles.group, *(roles.drop or ())) if name}
    chosen = {table.find(name) for name in roles.features or table.columns.keys() - unused}
    counters = set(filter(is_saved_index, chosen - named))
    features = fit_features(table, chosen - counters, categorical, training)
    counters |= {
        each.name
        for each in features
        if isinstance(each, NumberFeature) and each.name not in named and not isinstance(each.reading, Dates)
        if numbers_the_rows(each.name, each.values(table), tasks)
    }
    if not (features := [each for each in features if each.name not in counters]):
        but = f" but {min(counters)!r}, which numbers the rows; to use it, name it in features" if counters else ""
        raise FlatshotError(f"{table.source} has no feature column that varies over the training rows{but}")
    return features, sorted(counters)


def _prepare(
    table: Table, schema: Schema, texts: list[str] | None, pretrained: Pretrained | None
) -> tuple[Store, InputSpec]:
    if texts is None:
        encoded = encode_table(table, schema.features)
        return encoded, schema.to_spec(encoded.shape[1])
    if pretrained is None:
        return Ngrams(texts), schema.to_spec(Ngrams.WIDTH)
    features, backbone = pretrained.of_texts(texts)
    return features, schema.to_spec(backbone.shape[-1], backbone)


def _identity(table: Table, schema: Schema, rows: _Rows) -> tuple[str, KeyOf]:
    """The digest, and each row's key, of the columns in use as they were understood. The rest does not count."""
    features = [each.names(table) if isinstance(each, NameColumn) else each.values(table) for each in schema.features]
    target = schema.target.values(table) if isinstance(schema.target, ValueLabels) else rows.labels
    in_a_row = (*features, rows.texts, target if schema.group else None)
    columns = [each.numpy() if isinstance(each, Tensor) else each for each in in_a_row if each is not None]
    digest = digest_of(features, rows.texts, target, rows.times, rows.members)
    return digest, lambda numbers: content_keys([_some(column, numbers) for column in columns])


def _some(column: Array | Coded[str] | list[str], rows: Sequence[int]) -> list[Any]:
    if isinstance(column, list):
        return [column[row] for row in rows]
    some: list[Any] = column.take(np.asarray(rows)).tolist()
    return some


def _read_targets(table: Table, target: ClassLabels | ValueLabels) -> Tensor:
    if isinstance(target, ValueLabels):
        return target.values(table)
    labels, places = target.names(table), {"": 0} | {name: place for place, name in enumerate(target.classes)}
    for label in labels.values:
        if label not in places:
            cell = table.columns[column := table.find(target.name)].distinct[labels.first_row(label)]
            raise table.refuse(column, cell, "is not one of the run's classes")
    return torch.from_numpy(labels.spread(places.__getitem__, np.int64))


def _notes(schema: Schema, counters: list[str], on_rows: list[str], alone: int) -> list[str]:
    numbers, categories = (
        [each.name for each in schema.features if isinstance(each, kind)] for kind in (NumberFeature, CategoryFeature)
    )
    predicted = "value" if isinstance(schema.target, ValueLabels) else "class"
    notes = {
        f"predicting the {predicted} in {schema.target.name!r}": True,
        f"numbers: {', '.join(numbers)}": numbers,
        f"categories: {', '.join(categories)}": categories,
        f"left out as row numbers or identifiers, unless named in features: {', '.join(counters)}": counters,
        **dict.fromkeys(on_rows, True),
        f"left out {alone:,} rows of groups that have only one row, or only one time": alone,
    }
    return [note for note, applies in notes.items() if applies]
