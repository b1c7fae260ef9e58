"""How a run reads a table: the columns of its `InputSpec`, each with the reading that turns cells into values."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self, TypeVar

from flatshot.core.errors import FlatshotError
from flatshot.core.inputs import (
    BackboneRecord,
    CategoryColumn,
    ClassTarget,
    Column,
    InputSpec,
    Json,
    NumberColumn,
    RowInputs,
    TableInputs,
    TextInputs,
    ValueTarget,
)
from flatshot.datasets.coded import Coded
from flatshot.datasets.tables.columns import CategoryFeature, Feature, NameColumn, NumberFeature, QuantityColumn
from flatshot.datasets.tables.files import Table
from flatshot.datasets.tables.readings import Dates, Names, Numbers, NumbersOrDates, Quantities, fit_quantities

_Column = TypeVar("_Column", bound=NameColumn | QuantityColumn)
_Record = TypeVar("_Record", bound=Column)
_QUANTITIES: dict[str, type[Quantities]] = {"numbers": Numbers, "dates": Dates}


@dataclass(frozen=True)
class ValueLabels(QuantityColumn):
    scale: float


@dataclass(frozen=True)
class ClassLabels(NameColumn):
    classes: tuple[str, ...] = ()
    """Those that all groups share. Empty if the classes are the tasks."""

    def names(self, table: Table) -> Coded[str]:
        """Another table may have other classes, and among words `None` is one even if training had only numbers."""
        column = table.find(self.name)
        reading = self.reading
        if reading.are_numbers:
            reading = replace(reading, are_numbers=Names.of_column(table, column).are_numbers)
        names = reading.read(table, column)
        matches = reading.match(filter(None, names.values), self.classes)
        return names.map(lambda name: matches.get(name, name))


@dataclass(frozen=True)
class Schema:
    """The inputs are the `features`, or else the column `text`."""

    target: ClassLabels | ValueLabels
    features: Sequence[Feature] = ()
    text: str | None = None
    group: NameColumn | None = None
    time: QuantityColumn | None = None
    has_readings: bool = True
    """False for a run that was saved without them. It also kept copied texts, and names that differ only in case."""

    def to_spec(self, width: int, backbone: BackboneRecord | None = None) -> RowInputs:
        """Of rows that each become `width` numbers."""
        recorded, target = self._recorded, self.target
        roles: dict[str, Any] = {
            "target": recorded(ValueTarget if isinstance(target, ValueLabels) else ClassTarget, target),
            "group": self.group and recorded(Column, self.group),
            "time": self.time and recorded(Column, self.time),
        }
        if self.text:
            return TextInputs((width,), column=self.text, backbone=backbone, **roles)
        columns = [
            recorded(NumberColumn, each) if isinstance(each, NumberFeature) else recorded(CategoryColumn, each)
            for each in self.features
        ]
        return TableInputs((width,), columns=tuple(columns), **roles)

    def _recorded(self, kind: type[_Record], column: NameColumn | QuantityColumn) -> _Record:
        values = {field.name: getattr(column, field.name) for field in fields(kind)}
        values["reading"] = _reading_to_json(column.reading) if self.has_readings else None
        return kind(**values)

    @classmethod
    def from_spec(cls, spec: InputSpec) -> Self:
        """Where a run has no reading, its categories and scaling tell what they can."""
        if not isinstance(spec, RowInputs):
            raise FlatshotError(f"the run reads {spec.kind} inputs, and this is a table")
        features = list(map(_feature, spec.columns)) if isinstance(spec, TableInputs) else []
        group, time = spec.group, spec.time
        numbers = {each.name: each for each in features if isinstance(each, NumberFeature)}
        return cls(
            _labels(spec.target),
            features,
            spec.column if isinstance(spec, TextInputs) else None,
            NameColumn(group.name, _names(group.reading, Names())) if group else None,
            numbers.get(time.name) or QuantityColumn(time.name, _quantities(time.reading)) if time else None,
            has_readings=spec.target.reading is not None,
        )

    def with_readings_of(self, table: Table) -> Self:
        """For a run without readings, whose training took them from the whole table."""

        def refitted(column: _Column) -> _Column:
            name = table.find(column.name)
            is_names = isinstance(column, NameColumn)
            reading: Any = Names.of_column(table, name) if is_names else fit_quantities(table, name)
            if isinstance(column, NumberFeature) and isinstance(reading, Numbers) and reading.has_percent_signs:
                _require_same_scale(table, column, reading)
            return replace(column, reading=reading)

        return replace(
            self,
            target=refitted(self.target),
            features=list(map(refitted, self.features)),
            group=self.group and refitted(self.group),
            time=self.time and refitted(self.time),
        )


def _require_same_scale(table: Table, feature: NumberFeature, percentages: Numbers) -> None:
    """The run may have been trained on a workbook, in which 12% is 0.12."""
    name = table.find(feature.name)
    mean = float(percentages.read(table, name).nanmean())
    if abs(mean - feature.mean) > 3 * feature.scale > abs(mean / 100 - feature.mean):
        raise FlatshotError(f"{table.source}, column {name!r}, held fractions in training; write 12% as 0.12")


def _labels(target: ClassTarget | ValueTarget) -> ClassLabels | ValueLabels:
    if isinstance(target, ValueTarget):
        return ValueLabels(target.name, _quantities(target.reading), target.scale)
    unrecorded = Names.fit(target.classes) if target.classes else Names(are_numbers=True)
    return ClassLabels(target.name, _names(target.reading, unrecorded), target.classes)


def _feature(column: NumberColumn | CategoryColumn) -> Feature:
    if isinstance(column, CategoryColumn):
        return CategoryFeature(column.name, _names(column.reading, Names.fit(column.categories)), column.categories)
    reading = _quantities(column.reading, largest=abs(column.mean) + 3 * column.scale)
    return NumberFeature(column.name, reading, column.mean, column.scale, column.gaps)


def _reading_to_json(reading: Names | Quantities) -> Json:
    if isinstance(reading, Names):
        alike = {"alike": list(reading.alike)} if reading.alike else {}
        return {"kind": "names", "are_numbers": reading.are_numbers, **alike}
    return {"kind": "dates" if isinstance(reading, Dates) else "numbers", **vars(reading)}


def _quantities(saved: Json | None, largest: float | None = None) -> Quantities:
    if saved is None:
        return NumbersOrDates(largest=largest)
    return _QUANTITIES[saved["kind"]](**{key: value for key, value in saved.items() if key != "kind"})


def _names(saved: Json | None, unrecorded: Names) -> Names:
    return unrecorded if saved is None else Names(saved["are_numbers"], tuple(saved.get("alike", ())))
