"""Reads what format 1 wrote as format 2. A file stays as it is until its training goes on.

Format 1 knew data by its path alone, so its digest is empty here, and the path goes on standing in for it.
"""

from collections.abc import Collection, Mapping
from typing import Any

# A run keeps the head and the norms that it was trained with. Its targets are decided when it is next used.
_AS_TRAINED: dict[str, Any] = {"head_is_confirmed": True, "frozen_norms": [], "targets": None, "metric": None}
_MOVED_TENSORS = {"rates": "parts.rates.learned", "moments": "parts.solver.moments"}
_COUNTS = ("queries", "test_queries", "train_queries", "train_shots")


def upgraded(name: str, contents: dict[str, Any]) -> dict[str, Any]:
    """The contents of the JSON file called `name`."""
    if contents["format"] > 1:
        return contents
    match name:
        case "run.json":
            if data := contents["data"]:
                data = data | {"digest": "", "inputs": with_full_range(data["inputs"])}
            contents = _AS_TRAINED | contents | {"data": data, "method": _with_parts(contents["method"])}
            if about := contents.get("predictor"):
                contents["predictor"] = about | {"prediction": _prediction_with_part(about["prediction"])}
        case "begun.json":
            return _with_unknown_digest(contents)
        case "plan.json":
            plan = {key: _with_unknown_files(value) for key, value in contents["plan"].items()}
            return contents | {"plan": _with_unknown_digest(plan)}
    return contents


def weights_name(name: str) -> str:
    """Of a tensor in a run's or a predictor's weights."""
    return _MOVED_TENSORS.get(name, name)


def learners_name(name: str) -> str:
    """Of a tensor in a learner's `state_dict`."""
    owner, _, rest = name.partition(".")
    return f"meta_model.{weights_name(rest)}" if owner == "assembly" else name


def _with_parts(method: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 had names for four of the parts, and their settings beside them."""
    rest = {key: value for key, value in method.items() if key not in ("temperature", "context_size")}
    context = {"context_size": method["context_size"]} if method["adapts"] == "context" else {}
    return rest | {
        "rates": {"kind": method["rates"]},
        "adapts": {"kind": method["adapts"], **context},
        "head": _head_as_part(method),
        "inner_loss": {"kind": "task"},
        "co_mode": {"kind": method["co_mode"]},
    }


def _head_as_part(settings: Mapping[str, Any]) -> dict[str, Any]:
    own = {"temperature": settings["temperature"]} if settings["head"] == "matching" else {}
    return {"kind": settings["head"], **own}


def _prediction_with_part(prediction: Mapping[str, Any]) -> dict[str, Any]:
    by_co_learner = prediction["head"] == "co-learner"
    head = {"kind": "linear"} if by_co_learner else _head_as_part(prediction)
    return {"head": head, "ways": prediction["ways"], "by_co_learner": by_co_learner}


def upgraded_study(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that a study was begun with. They have no number, and format 1 shows in their `data`."""
    return _with_unknown_files(_with_unknown_digest(settings)) if isinstance(settings["data"], str) else settings


def upgraded_identity(checkpoint: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """What a checkpoint says of its training. What format 1 did not record is taken to have been as it is `now`."""
    identity: dict[str, Any] = checkpoint["identity"]
    return identity if checkpoint["format"] > 1 else _completed(identity, now)


def with_full_range(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 took every 16-bit image to use all its bits."""
    return ({"white": 2**16 - 1} if inputs.get("kind") == "image" else {}) | dict(inputs)


def allowing_for_copies(earlier: Mapping[str, Any], now: Mapping[str, Any], copies: int) -> dict[str, Any]:
    """Format 1 counted copied images as examples. With `copies` left out, its episodes may have to be smaller."""
    return _with_lower_counts(earlier, now) if copies and not earlier["data"]["digest"] else dict(earlier)


def _with_lower_counts(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    lowered = dict(earlier)
    for key in earlier.keys() & now.keys():
        if isinstance(earlier[key], Mapping) and isinstance(now[key], Mapping):
            lowered[key] = _with_lower_counts(earlier[key], now[key])
        elif key in _COUNTS:
            lowered[key] = min(earlier[key], now[key])
    return lowered


def signs_of_data(inputs: Mapping[str, Any], trained_classes: Collection[str]) -> dict[str, Any]:
    """What format 1 noted of its data's content, for want of a digest."""
    means = {
        f"the mean of {each['name']}": f"{each['mean']:.9g}" for each in inputs.get("columns", ()) if "mean" in each
    }
    return means | ({"trained_classes": sorted(trained_classes)} if trained_classes else {})


def _with_unknown_digest(record: dict[str, Any]) -> dict[str, Any]:
    return record | {"data": {"source": record["data"], "digest": ""}}


def _with_unknown_files(settings: Any) -> Any:
    has_backbone = isinstance(settings, dict) and "backbone" in settings
    return settings | {"backbone": {"name": settings["backbone"], "files": ""}} if has_backbone else settings


def _completed(earlier: Any, now: Any) -> Any:
    if isinstance(earlier, list) and isinstance(now, list) and len(earlier) == len(now):
        return list(map(_completed, earlier, now))
    if not (isinstance(earlier, Mapping) and isinstance(now, Mapping)):
        return earlier
    # Format 1 said nothing of tasks that have no origin.
    recorded = {key: value for key, value in earlier.items() if not (key == "data" and value is None)}
    if isinstance(backbone := earlier.get("backbone"), Mapping):  # It knew a backbone by other means.
        recorded["backbone"] = {"name": backbone["name"], "files": ""}
    if "own_co_learner" in earlier:
        del recorded["head"]  # It was only a guess.
        recorded["method"] = _with_parts(earlier["method"])
        recorded["shapes"] = {learners_name(name): shape for name, shape in earlier["shapes"].items()}
    if "white" in now:
        recorded = with_full_range(recorded)
    if now.get("copies"):
        recorded = _with_lower_counts(recorded, now)
    if "source" in earlier:
        recorded["digest"] = ""
    return {key: _completed(recorded[key], value) if key in recorded else value for key, value in now.items()}
