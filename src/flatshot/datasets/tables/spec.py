"""How a run reads a table, and the form in which `Origin.inputs` keeps that."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self, TypeVar

from flatshot.core.errors import FlatshotError
from flatshot.datasets.tables.columns import CategoryFeature, Feature, NameColumn, NumberFeature, QuantityColumn
from flatshot.datasets.tables.files import Table
from flatshot.datasets.tables.readings import Dates, Names, Numbers, NumbersOrDates, Quantities, fit_quantities

_Column = TypeVar("_Column", bound=NameColumn | QuantityColumn)
_QUANTITIES: dict[str, type[Quantities]] = {"numbers": Numbers, "dates": Dates}


@dataclass(frozen=True)
class ValueTarget(QuantityColumn):
    scale: float


@dataclass(frozen=True)
class ClassTarget(NameColumn):
    classes: tuple[str, ...] = ()
    """Those that all groups share. Empty if the classes are the tasks."""

    def names(self, table: Table) -> list[str]:
        """Another table may have other classes, and among words `None` is one even if training had only numbers."""
        column = table.find(self.name)
        reading = self.reading
        if reading.are_numbers:
            reading = replace(reading, are_numbers=Names.fit(table.columns[column]).are_numbers)
        names = reading.read(table, column)
        matches = reading.match(filter(None, names), self.classes)
        return [matches.get(name, name) for name in names]


@dataclass(frozen=True)
class TableSpec:
    """The inputs are the `features`, or else the column `text`."""

    target: ClassTarget | ValueTarget
    features: Sequence[Feature] = ()
    text: str | None = None
    group: NameColumn | None = None
    time: QuantityColumn | None = None
    has_readings: bool = True
    """False for a run that was saved without them. It also kept copied texts, and names that differ only in case."""

    def to_json(self) -> dict[str, Any]:
        inputs: dict[str, Any] = {"target": self._as_json(self.target)}
        if self.text:
            inputs |= {"kind": "text", "column": self.text}
        else:
            inputs |= {"kind": "table", "columns": list(map(self._as_json, self.features))}
        if self.group:
            for role, column in {"group": self.group, "time": self.time}.items():
                inputs[role] = column and column.name
                if column and self.has_readings:
                    inputs[f"{role}_reading"] = self._as_json(column)["reading"]
        return inputs

    def _as_json(self, column: NameColumn | QuantityColumn) -> dict[str, Any]:
        def as_lists(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: list(value) if isinstance(value, tuple) else value for key, value in fields if value != ()}

        about = asdict(column, dict_factory=as_lists)
        kind = next((kind for kind, reading in _QUANTITIES.items() if isinstance(column.reading, reading)), "names")
        reading = {"kind": kind} | about.pop("reading")
        return about | {"reading": reading} if self.has_readings else about

    @classmethod
    def from_json(cls, inputs: Mapping[str, Any]) -> Self:
        """Where a run has no reading, its categories and scaling tell what they can."""
        about, group, time = inputs["target"], inputs.get("group"), inputs.get("time")
        target: ClassTarget | ValueTarget
        if "scale" in about:
            target = ValueTarget(about["name"], _quantities(about.get("reading")), about["scale"])
        else:
            classes = tuple(about.get("classes", ()))
            unrecorded = Names.fit(classes) if classes else Names(are_numbers=True)
            target = ClassTarget(about["name"], _names(about.get("reading"), unrecorded), classes)
        features = list(map(_feature, inputs.get("columns", ())))
        as_feature = next((each for each in features if each.name == time and isinstance(each, NumberFeature)), None)
        return cls(
            target,
            features,
            inputs.get("column"),
            NameColumn(group, _names(inputs.get("group_reading"), Names())) if group else None,
            as_feature or QuantityColumn(time, _quantities(inputs.get("time_reading"))) if time else None,
            has_readings="reading" in about,
        )

    def with_readings_of(self, table: Table) -> Self:
        """For a run without readings, whose training took them from the whole table."""

        def refitted(column: _Column) -> _Column:
            name = table.find(column.name)
            is_names = isinstance(column, NameColumn)
            reading: Any = Names.fit(table.columns[name]) if is_names else fit_quantities(table, name)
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


def _feature(about: Mapping[str, Any]) -> Feature:
    if categories := tuple(about.get("categories", ())):
        return CategoryFeature(about["name"], _names(about.get("reading"), Names.fit(categories)), categories)
    reading = _quantities(about.get("reading"), largest=abs(about["mean"]) + 3 * about["scale"])
    return NumberFeature(about["name"], reading, about["mean"], about["scale"], about["gaps"])


def _quantities(saved: Mapping[str, Any] | None, largest: float | None = None) -> Quantities:
    if saved is None:
        return NumbersOrDates(largest=largest)
    return _QUANTITIES[saved["kind"]](**{key: value for key, value in saved.items() if key != "kind"})


def _names(saved: Mapping[str, Any] | None, unrecorded: Names) -> Names:
    return unrecorded if saved is None else Names(saved["are_numbers"], tuple(saved.get("alike", ())))
