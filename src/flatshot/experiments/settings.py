"""Reads settings from options, keywords and config files, and checks their names and types."""

import csv
import io
import json
import os
import tomllib
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal

import tomli_w
from pydantic import TypeAdapter
from torch import nn

from flatshot import methods
from flatshot.core.errors import FlatshotError, require_known
from flatshot.experiments.config import METHOD, NAMES, SETTINGS, Config, Settings, only, to_json, without
from flatshot.experiments.own_code import OwnModel, import_module, require_passed
from flatshot.methods import Method
from flatshot.methods.parts import Part

_TYPE_NAMES = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}


class Text(str):
    """A value as it was typed on a command line, which is read as its setting's type."""


def gather(given: Mapping[str, Any], file: Path | None = None) -> Settings:
    """What the user asks for: `given`, over a config `file`. The modules that these name are imported.

    A JSON file is a run's record, and not the user's word, so the modules that it names must be among the `given`.
    """
    given = _named(given)
    filed = _read(file) if file else {}
    is_record = file is not None and file.suffix.lower() == ".json"
    if file and is_record:
        require_passed(file, modules_of(filed | given | {"imports": filed.get("imports")}), modules_of(given))
        if file.name == "run.json" and given.get("method") not in (None, method := filed.get("method")):
            raise FlatshotError(f"{file} holds every rate that {method} used, which need not suit {given['method']}")
    imports = list(dict.fromkeys([*_imports_of(filed), *_imports_of(given)]))
    for module in imports:
        import_module(module)
    values = filed | given | {"imports": imports or None}
    if isinstance(model := values.get("model"), nn.Module):
        raise FlatshotError("model must be a function that makes the model, since each training needs a fresh one")
    if isinstance(model, str) and ":" in model:
        values["model"] = OwnModel.recorded(model) if is_record and "model" not in given else OwnModel.of(str(model))
    elif callable(model):
        values["model"] = OwnModel.of(model)
    return checked(values)


def checked(values: Mapping[str, Any]) -> Settings:
    """The settings that have a value, each as its type. This imports nothing, so it may be given a run's record."""
    declared = {name: setting.annotation for name, setting in SETTINGS.items()}
    # The parts know the types of their own settings. Only δ has a value that is none of theirs, which is "auto".
    types = declared | methods.setting_types() | without(declared, METHOD) | only(declared, "delta")
    settings: Settings = {}
    for name, value in _named(values).items():
        require_known("setting", name, types)
        if name == "method" and isinstance(value, dict | Method):
            settings[name] = _method(value)
        elif name == "model" and isinstance(value, OwnModel):
            settings[name] = value
        elif isinstance(value, Part):
            raise FlatshotError(f"give {name} by its name, or give the part to flatshot.method and pass on the result")
        elif name in SETTINGS and NAMES in SETTINGS[name].traits:
            settings[name] = _with_commas(name, value)
        else:
            settings[name] = _typed(name, value, str if name in ("method", "model") else types[name])
    return settings


def assignments(texts: Iterable[str]) -> dict[str, Text]:
    """From `KEY=VALUE`, as `--set` takes it."""
    values = {}
    for text in texts:
        name, is_assigned, value = text.partition("=")
        if not is_assigned:
            raise FlatshotError(f"--set takes KEY=VALUE, as in inner_lr=0.1; not {text!r}")
        values[name.strip()] = Text(value.strip())
    return values


def modules_of(settings: Mapping[str, Any]) -> list[str]:
    """Those that the settings name: their imports, and that of a model of the user's."""
    model = settings.get("model")
    name = model.name if isinstance(model, OwnModel) else model
    return _imports_of(settings) + ([name.partition(":")[0]] if isinstance(name, str) and ":" in name else [])


def to_toml(settings: Settings) -> str:
    """A config file that gives these settings again."""

    def without_nulls(table: Mapping[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in table.items() if value is not None}
        return {key: without_nulls(value) if isinstance(value, dict) else value for key, value in kept.items()}

    imports = {"import": _imports_of(settings) or None}
    return tomli_w.dumps(without_nulls(imports | to_json(without(settings, "imports"))))


def _read(file: Path) -> Settings:
    try:
        text = file.read_text(encoding="utf-8-sig")
        values = json.loads(text) if file.suffix.lower() == ".json" else tomllib.loads(text)
        if not isinstance(values, dict) or not isinstance(values := values.get("settings", values), dict):
            raise FlatshotError("it must map settings to values")
        more = values.pop("set", {})
        return _named(values | (more if isinstance(more, dict) else assignments(_typed("set", more, list[str]))))
    except (OSError, ValueError) as error:
        raise FlatshotError(f"cannot use the config {file}: {getattr(error, 'strerror', error)}") from None


def _named(values: Mapping[str, Any]) -> Settings:
    """Keys may be written as options are."""
    given = {key.replace("-", "_"): value for key, value in values.items() if value is not None}
    return {"imports" if key == "import" else key: value for key, value in given.items()}


def _imports_of(settings: Mapping[str, Any]) -> list[str]:
    return Config({}, checked({"imports": settings.get("imports")})).imports or []


def _method(value: Method | dict[str, Any]) -> Method:
    try:
        return value if isinstance(value, Method) else Method.from_json(value)
    except (KeyError, TypeError) as error:
        raise FlatshotError(f"method must be a name, or a method as a run records it: {error!r}") from None


def _with_commas(name: str, value: Any) -> str:
    if isinstance(value, str):
        return str(value)
    csv.writer(line := io.StringIO(), lineterminator="").writerow(_typed(name, value, list[str]))
    return line.getvalue()


def _typed(name: str, value: Any, annotation: Any) -> Any:
    is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
    choices = [each for each in (typing.get_args(annotation) if is_union else [annotation]) if each is not NoneType]
    if type(value) in choices or (type(value) is int and float in choices):
        return value
    if isinstance(value, Text) and choices == [str]:
        return str(value)
    try:
        adapter = TypeAdapter(annotation)
        if not isinstance(value, Text):
            return adapter.validate_json(json.dumps(value, default=_plain), strict=True)
        return adapter.validate_json(value) if value.startswith("[") else adapter.validate_python(str(value))
    except (TypeError, ValueError):
        raise FlatshotError(f"{name} must be {' or '.join(map(_describe, choices))}, not {value!r}") from None


def _plain(value: Any) -> Any:
    """For NumPy's numbers, and paths."""
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)


def _describe(annotation: Any) -> str:
    if typing.get_origin(annotation) is Literal:
        return " or ".join(map(repr, typing.get_args(annotation)))
    return _TYPE_NAMES.get(annotation, str(annotation))
