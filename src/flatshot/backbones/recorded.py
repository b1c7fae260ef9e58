"""The backbone that a run was trained on, from the `describe` that the run keeps."""

from typing import Any

from flatshot.backbones.files import whereabouts
from flatshot.backbones.first_release import upgraded
from flatshot.backbones.pretrained import Backbone
from flatshot.core.errors import FlatshotError

_NOT_IDENTITY = ("name", "revision", "shape")


def reopen(about: dict[str, Any]) -> Backbone:
    about = upgraded(about)
    as_recorded = {key: about[key] for key in ("blocks", "side", "kind", "revision", "pooling")}
    backbone = Backbone(whereabouts(about["name"], about["files"]), **as_recorded)
    _require_same(about, backbone.describe())
    return backbone


def as_named(about: dict[str, Any], name: str) -> dict[str, Any]:
    """The same backbone, to be looked for under `name`."""
    return about if name == about["name"] else about | {"name": name, "revision": None}


def identity(about: dict[str, Any]) -> dict[str, Any]:
    """All that decides a backbone's features, wherever its files are."""
    return {key: value for key, value in upgraded(about).items() if key not in _NOT_IDENTITY}


def require_same_features(trained: dict[str, Any], given: dict[str, Any]) -> None:
    """From the `Origin.inputs` of a run and of the tasks that it is given."""
    if "backbone" in trained and "backbone" in given and trained["backbone"] != given["backbone"]:
        _require_same(trained["backbone"], given["backbone"])


def _require_same(trained: dict[str, Any], given: dict[str, Any]) -> None:
    """Refuse features that are not those that a head was trained on."""
    before, now = identity(trained), identity(given)
    if before["files"] != now["files"]:
        raise FlatshotError(
            f"the files of backbone {given['name']} have changed since the run was trained, or are another model's; "
            "use the run's own, or train again"
        )
    for key in (key for key in before if before[key] != now.get(key)):
        raise FlatshotError(
            f"the run was trained on features of {given['name']} with {key} = {before[key]!r}, not {now.get(key)!r}; "
            "load the data with prepared_as=learner.origin.inputs, or train again"
        )
