"""What tells one experiment from another when work is resumed, as `runs.require_same` compares it."""

from typing import Any

from flatshot.datasets import Splits
from flatshot.experiments.config import without
from flatshot.experiments.experiment import Experiment
from flatshot.experiments.setup import origin_of


def data_identity(experiment: Experiment) -> dict[str, Any]:
    """Data that came loaded has no settings to say how it was split, so its options do."""
    origin = origin_of(experiment.data.test)
    options = {"options": origin.options} if isinstance(experiment.source, Splits) else {}
    return {"source": origin.source, "digest": origin.digest} | options


def settings_identity(experiment: Experiment) -> dict[str, Any]:
    """For work whose every part loads the backbone afresh."""
    settings, name = without(experiment.config.to_json(), "imports"), experiment.config.backbone
    backbone = origin_of(experiment.data.test).spec.backbone
    return settings | ({"backbone": {"name": name, "files": backbone.files}} if backbone else {})


def copies_in(experiment: Experiment) -> int:
    return origin_of(experiment.data.test).copies
