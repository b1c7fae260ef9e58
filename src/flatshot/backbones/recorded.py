"""The backbone that a run was trained on, from the record that the run keeps."""

from typing import Any

from flatshot.backbones.files import whereabouts
from flatshot.backbones.first_release import upgraded
from flatshot.backbones.pretrained import Backbone
from flatshot.core.errors import FlatshotError
from flatshot.core.inputs import BackboneRecord, InputSpec

_NOT_IDENTITY = ("name", "revision", "shape")


def reopen(record: BackboneRecord) -> Backbone:
    """The backbone as it was recorded. It is refused if its files have changed."""
    record = upgraded(record)
    place = whereabouts(record.name, record.files)
    backbone = Backbone(
        place, record.blocks, record.side, kind=record.kind, revision=record.revision, pooling=record.pooling
    )
    _require_same(record, backbone.record)
    return backbone


def identity(record: BackboneRecord) -> dict[str, Any]:
    """All that decides a backbone's features, wherever its files are."""
    return {key: value for key, value in upgraded(record).to_json().items() if key not in _NOT_IDENTITY}


def require_same_features(trained: InputSpec, given: InputSpec) -> None:
    """From the `Origin.spec` of a run and of the tasks that it is given."""
    if trained.backbone and given.backbone and trained.backbone != given.backbone:
        _require_same(trained.backbone, given.backbone)


def _require_same(trained: BackboneRecord, given: BackboneRecord) -> None:
    """Refuse features that are not those that a head was trained on."""
    before, now = identity(trained), identity(given)
    if before["files"] != now["files"]:
        raise FlatshotError(
            f"the files of backbone {given.name} have changed since the run was trained, or are another model's; "
            "use the run's own, or train again"
        )
    for key in (key for key in before if before[key] != now.get(key)):
        raise FlatshotError(
            f"the run was trained on features of {given.name} with {key} = {before[key]!r}, not {now.get(key)!r}; "
            "load the data with prepared_as=learner.origin.spec, or train again"
        )
