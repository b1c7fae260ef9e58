"""What one input is and how raw input becomes one, so that a run prepares new inputs as its training did."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

from flatshot.core.errors import require_known

Json: TypeAlias = Mapping[str, Any]
Modality: TypeAlias = Literal["image", "text"]
Pooling: TypeAlias = Literal["sentence-transformers", "pooler", "class-token", "mean"]


class Tokenizing(NamedTuple):
    """What is done to a text before a backbone reads it, and so what the user of an export must do."""

    prompt: str
    max_length: int
    padding: Literal["longest", "max_length"]


@dataclass(frozen=True)
class BackboneRecord:
    """A pretrained backbone as a run keeps it. `name` and `revision` find it, and the rest decides its features."""

    name: str
    blocks: int
    """How many of its last blocks adapt."""
    side: int | None
    """Of the images that it sees; `None` if it reads text."""
    revision: str | None = None
    files: str = ""
    """The digest of its files."""
    pooling: Pooling | None = None
    tokenizing: Tokenizing | None = None
    weights: str = ""
    """The digest of its weights, which format 1 kept in place of the four fields above."""
    shape: tuple[int, ...] = ()
    """Of one input's features, once they have been computed."""

    @property
    def kind(self) -> Modality:
        return "text" if self.side is None else "image"

    def named(self, name: str) -> Self:
        """The same backbone, to be looked for under `name`."""
        return self if name == self.name else replace(self, name=name, revision=None)

    def to_json(self) -> dict[str, Any]:
        cut = {"blocks": self.blocks, "side": self.side}
        shape = {"shape": list(self.shape)} if self.shape else {}
        if self.weights:
            return {"name": self.name, **cut, "weights": self.weights, **shape}
        found = {"name": self.name, "revision": self.revision, "files": self.files}
        tokenizing = self.tokenizing._asdict() if self.tokenizing else {}
        return {**found, "kind": self.kind, "pooling": self.pooling, **cut, **tokenizing, **shape}

    @classmethod
    def from_json(cls, saved: Json) -> Self:
        plain = saved.keys() & {"name", "blocks", "side", "revision", "files", "pooling", "weights"}
        tokenizing = Tokenizing(*(saved[key] for key in Tokenizing._fields)) if "prompt" in saved else None
        return cls(**{key: saved[key] for key in plain}, tokenizing=tokenizing, shape=tuple(saved.get("shape", ())))


@dataclass(frozen=True)
class Column:
    """A table's column. Targets that came as arrays have no `name`."""

    name: str = ""
    _: KW_ONLY
    reading: Json | None = None
    """How its cells are spelled, which `datasets.tables` alone understands. Format 1 did not record it."""

    def to_json(self) -> dict[str, Any]:
        fields = {key: value for key, value in vars(self).items() if key != "reading"} | {"reading": self.reading}
        return {key: _listed(value) for key, value in fields.items() if value not in (None, (), "")}

    @classmethod
    def from_json(cls, saved: Json) -> Self:
        fields: Json = {key: tuple(value) if isinstance(value, list) else value for key, value in saved.items()}
        return cls(**fields)


@dataclass(frozen=True, kw_only=True)
class NumberColumn(Column):
    """A feature that becomes a standard score, with a flag beside it if training had `gaps`."""

    mean: float
    scale: float
    gaps: bool


@dataclass(frozen=True, kw_only=True)
class CategoryColumn(Column):
    """A feature that becomes one-hot."""

    categories: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class ValueTarget(Column):
    """Values, which episodes give as changes from an anchor, in steps of `scale`."""

    scale: float


@dataclass(frozen=True, kw_only=True)
class ClassTarget(Column):
    classes: tuple[str, ...] = ()
    """Those that all groups share. Empty if the classes are the tasks."""


@dataclass(frozen=True)
class InputSpec:
    """What one input is. Each `kind` has a subclass, and all of them answer the questions below.

    Examples:
        >>> spec = InputSpec.from_json({"kind": "image", "shape": [1, 28, 28], "inverted": True})
        >>> type(spec).__name__, spec.shape, spec.are_pixels
        ('ImageInputs', (1, 28, 28), True)
        >>> spec.to_json()
        {'kind': 'image', 'shape': [1, 28, 28], 'inverted': True}
    """

    kind: ClassVar[str]
    shape: tuple[int, ...] = ()
    _: KW_ONLY
    backbone: BackboneRecord | None = None
    """Set if the model reads this backbone's features of the inputs."""
    target: ClassTarget | ValueTarget | None = None
    outputs: int | None = None
    """How many values each example has for a target, if they are given unscaled."""

    @property
    def is_known(self) -> bool:
        """False for the user's own episodes, of which nothing was recorded."""
        return not isinstance(self, UnknownInputs)

    @property
    def are_pixels(self) -> bool:
        """Whether the model reads images themselves."""
        return isinstance(self, ImageInputs) and self.backbone is None

    @property
    def are_tokens(self) -> bool:
        """Whether the model reads the tokens that enter a backbone's last blocks."""
        return self.backbone is not None and self.backbone.blocks > 0

    @property
    def model_shape(self) -> tuple[int, ...]:
        """Of what the model reads for one input."""
        return self.backbone.shape if self.backbone else self.shape

    @property
    def unit(self) -> float | None:
        """Set if targets are changes from an anchor, in steps of this many of their own units."""
        return self.target.scale if isinstance(self.target, ValueTarget) else None

    @property
    def is_anchored(self) -> bool:
        """Whether each input comes beside an anchor's, as for a table's values."""
        return self.unit is not None

    @property
    def is_regression(self) -> bool:
        return self.is_anchored or self.outputs is not None

    @property
    def shared_classes(self) -> tuple[str, ...]:
        """The classes that mean the same in every task, in the order of the outputs."""
        return self.target.classes if isinstance(self.target, ClassTarget) else ()

    @property
    def group_column(self) -> str | None:
        """The name of the table's column whose values are the tasks."""
        return self.group.name if isinstance(self, RowInputs) and self.group else None

    @property
    def is_timed(self) -> bool:
        """Whether a table's column puts each group's rows in order."""
        return isinstance(self, RowInputs) and self.time is not None

    def to_json(self) -> dict[str, Any]:
        """As runs, checkpoints and exports keep it."""
        optional = {
            "outputs": self.outputs,
            "target": self.target and self.target.to_json(),
            "backbone": self.backbone and self.backbone.to_json(),
        }
        return self._own_json() | {key: value for key, value in optional.items() if value is not None}

    @staticmethod
    def from_json(saved: Json) -> "InputSpec":
        """From what `to_json` gave, in this release or an earlier one."""
        if not saved:
            return UnknownInputs()
        require_known("kind of input", saved.get("kind", ""), _SPEC_BY_KIND)
        spec, target, backbone = _SPEC_BY_KIND[saved["kind"]], saved.get("target"), saved.get("backbone")
        return spec(
            tuple(saved["shape"]),
            backbone=backbone and BackboneRecord.from_json(backbone),
            target=target and (ValueTarget if "scale" in target else ClassTarget).from_json(target),
            outputs=saved.get("outputs"),
            **spec._own_fields(saved),
        )

    def _own_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "shape": list(self.shape)}

    @classmethod
    def _own_fields(cls, saved: Json) -> dict[str, Any]:
        return {}


class UnknownInputs(InputSpec):
    """The user's own episodes: tensors, or tuples and dicts of them."""

    kind = "unknown"

    def _own_json(self) -> dict[str, Any]:
        return {}


class ArrayInputs(InputSpec):
    """Arrays that are taken as they come, such as token ids."""

    kind = "array"


class VectorInputs(InputSpec):
    kind = "vector"


class NodeInputs(InputSpec):
    """Node numbers in a graph. `shape` is that of a node's features."""

    kind = "node"


@dataclass(frozen=True, kw_only=True)
class ImageInputs(InputSpec):
    """Images of `shape` `[C, H, W]`, in [0, 1]."""

    kind = "image"
    inverted: bool = False
    white: int | None = None
    """The level that is white in a 16-bit file."""

    def _own_json(self) -> dict[str, Any]:
        return super()._own_json() | {"inverted": self.inverted} | ({"white": self.white} if self.white else {})

    @classmethod
    def _own_fields(cls, saved: Json) -> dict[str, Any]:
        return {"inverted": saved["inverted"], "white": saved.get("white")}


@dataclass(frozen=True, kw_only=True)
class RowInputs(InputSpec):
    """Rows of a table. `shape` is that of the vector that one becomes."""

    target: ClassTarget | ValueTarget
    group: Column | None = None
    time: Column | None = None

    def _own_json(self) -> dict[str, Any]:
        saved = {"target": self.target.to_json(), "kind": self.kind, **self._columns_json()}
        for role, column in ({"group": self.group, "time": self.time} if self.group else {}).items():
            saved[role] = column and column.name
            if column and column.reading:
                saved[f"{role}_reading"] = dict(column.reading)
        return saved | super()._own_json()

    def _columns_json(self) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def _own_fields(cls, saved: Json) -> dict[str, Any]:
        roles = (role for role in ("group", "time") if saved.get(role))
        return {role: Column(saved[role], reading=saved.get(f"{role}_reading")) for role in roles}


@dataclass(frozen=True, kw_only=True)
class TableInputs(RowInputs):
    kind = "table"
    columns: tuple[NumberColumn | CategoryColumn, ...]

    def _columns_json(self) -> dict[str, Any]:
        return {"columns": [column.to_json() for column in self.columns]}

    @classmethod
    def _own_fields(cls, saved: Json) -> dict[str, Any]:
        columns = ((NumberColumn if "mean" in each else CategoryColumn).from_json(each) for each in saved["columns"])
        return super()._own_fields(saved) | {"columns": tuple(columns)}


@dataclass(frozen=True, kw_only=True)
class TextInputs(RowInputs):
    kind = "text"
    column: str

    def _columns_json(self) -> dict[str, Any]:
        return {"column": self.column}

    @classmethod
    def _own_fields(cls, saved: Json) -> dict[str, Any]:
        return super()._own_fields(saved) | {"column": saved["column"]}


_SPEC_BY_KIND: dict[str, type[InputSpec]] = {
    spec.kind: spec for spec in (ArrayInputs, VectorInputs, NodeInputs, ImageInputs, TableInputs, TextInputs)
}


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
