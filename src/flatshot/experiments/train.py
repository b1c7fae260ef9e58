"""Train, choose a checkpoint on the validation classes, test it, and write the run. Or go on with one."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from flatshot import datasets
from flatshot.backbones.recorded import as_named, reopen
from flatshot.core import ranks
from flatshot.core.errors import FlatshotError
from flatshot.core.extras import need
from flatshot.experiments.baselines import baselines
from flatshot.experiments.delta import choose_delta
from flatshot.experiments.evaluate import report_of
from flatshot.experiments.observer import Observer
from flatshot.experiments.settings import Settings
from flatshot.experiments.setup import Experiment, origin_of, set_up
from flatshot.storage import migrations, runs
from flatshot.storage.checkpoints import read_latest
from flatshot.storage.runs import BEGUN, CHECKPOINTS
from flatshot.training.evaluation import Evaluation
from flatshot.training.fitting import Fit

# These change how a run is computed or watched, and not what it is.
_MAY_CHANGE = ("device", "chunk", "tensorboard")
_PRETRAINING = "pretraining"


def train(source: str, folder: Path, asked: Settings, observer: Observer | None = None) -> dict[str, Any]:
    """Returns the result as JSON values. The run's description holds it too."""
    observer = observer or Observer()
    experiment = set_up(source, asked, ranks.from_first(lambda: _earlier_recipe(folder, asked)))
    identity = experiment.data_identity
    with ExitStack() as stack:
        begun = ranks.from_first(lambda: _open(folder, experiment, asked, stack))
        if "result" in begun:
            where = {"data": identity["source"], "run": str(folder)}
            return {**begun["result"], **where, "resumed_from": experiment.settings.steps}
        prepared_as = ranks.from_first(partial(_earlier_inputs, folder, experiment))
        if prepared_as is not None:
            experiment = set_up(source, asked, experiment.recipe, prepared_as)
        for note in experiment.data.notes:
            observer.say(note)
        ranks.from_first(partial(runs.write_json, folder / BEGUN, begun))
        if steps := experiment.settings.pretrain_steps:
            with observer.stage("pre-training", steps) as advance, _advising(observer):
                experiment.pretrain(lambda fit: advance(fit.step), folder / CHECKPOINTS / _PRETRAINING)
        if asked.delta == "auto":
            begun["chosen_delta"] = begun.get("chosen_delta") or choose_delta(source, asked, experiment, observer)
            chosen = replace(asked, delta=begun["chosen_delta"])
            experiment = set_up(source, chosen, experiment.recipe, prepared_as).start_from(experiment)
            ranks.from_first(partial(runs.write_json, folder / BEGUN, begun))

        resumed_from = _fit(experiment, folder, observer, stack)
        # Only now has a checkpoint of format 1, which has no digest, had its say on the data.
        ranks.from_first(partial(runs.write_json, folder / BEGUN, begun | {"data": identity}))
        began, test = time.monotonic(), _test(experiment, observer)
        settings, learner = experiment.settings, experiment.learner
        seconds = learner.seconds_trained + time.monotonic() - began
        result = {
            **report_of(test, experiment.data.test),
            **({} if source in datasets.BENCHMARKS else _against_baselines(experiment, test)),
            "method": settings.method,
            "data": identity["source"],
            "steps": settings.steps,
            "best_step": learner.history[-1].get("best_step") if learner.history else None,
            "device": str(learner.device),
            "seconds": round(seconds, 1),
        }
        description = {"settings": settings.given(), "result": result} | learner.describe()
        ranks.from_first(partial(runs.write, folder, description, learner.meta_model.state_dict(), learner.history))
    return result | {"run": str(folder), "resumed_from": resumed_from}


@contextmanager
def _advising(observer: Observer) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        observer.say("stopped; the same command goes on from the last checkpoint")
        raise


def _earlier_recipe(folder: Path, asked: Settings) -> Settings | None:
    """The defaults that the run was begun with, unless another method is asked for now."""
    if not _has_progress(folder):
        return None
    begun = runs.read_json(folder / BEGUN)
    recipe = Settings.of(begun["recipe"])
    return recipe if asked.method in (recipe.method, begun.get("named_method", recipe.method)) else None


def _earlier_inputs(folder: Path, experiment: Experiment) -> dict[str, Any] | None:
    """How the run has read its inputs so far, if they would now be read otherwise."""
    inputs: dict[str, Any] | None = _latest_identity(folder).get("data", {}).get("inputs")
    now = origin_of(experiment.data.test).inputs
    if inputs and "white" in now:
        inputs = migrations.with_full_range(inputs)
    return None if inputs == now else inputs


def _latest_identity(folder: Path) -> dict[str, Any]:
    saved = read_latest(folder / CHECKPOINTS) or read_latest(folder / CHECKPOINTS / _PRETRAINING)
    return dict(saved["identity"]) if saved else {}


def _has_progress(folder: Path) -> bool:
    """Without any, nothing can be lost, and a training that failed at once may be tried with other settings."""
    return (folder / BEGUN).exists() and ((folder / runs.DESCRIPTION).exists() or _has_checkpoint(folder))


def _has_checkpoint(folder: Path) -> bool:
    return any((folder / CHECKPOINTS).rglob("step-*"))


def _open(folder: Path, experiment: Experiment, asked: Settings, stack: ExitStack) -> dict[str, Any]:
    """Lock the folder, and return what the run is begun with. If it has already ended, its `result` is there too."""
    settings = {key: value for key, value in experiment.settings.given().items() if key not in _MAY_CHANGE}
    now: dict[str, Any] = {"data": experiment.data_identity, "settings": settings}
    if not (folder / BEGUN).exists():
        runs.claim(folder)
    stack.enter_context(runs.locked(folder))
    if not _has_progress(folder):
        return now | {"recipe": experiment.recipe.given(), "named_method": asked.method}

    earlier, is_finished = runs.read_json(folder / BEGUN), (folder / runs.DESCRIPTION).exists()
    earlier = migrations.allowing_for_copies(earlier, now, experiment.copies)
    description = runs.read_description(folder) if is_finished else {}
    before = earlier["settings"] | {"steps": settings["steps"]}
    if settings.get("delta") == earlier.get("chosen_delta", "none was chosen"):
        before["delta"] = settings["delta"]
    if "backbone" in before and "backbone" in settings:
        before["backbone"] = settings["backbone"]  # Its files decide, when it is opened as the run recorded it.
    runs.require_same(folder, {"data": earlier["data"], "settings": before}, now)
    if not earlier["data"]["digest"]:
        _require_no_sign_of_change(folder, description, experiment)
    if is_finished and description["settings"]["steps"] == settings["steps"]:
        runs.read_weights(folder, description)
        if backbone := description["data"]["inputs"].get("backbone"):
            reopen(as_named(backbone, settings["backbone"]))  # The result stands only if its files are unchanged.
        return {"result": description["result"]}
    if settings["steps"] < earlier["settings"]["steps"]:
        runs.require_same(folder, {"steps": earlier["settings"]["steps"]}, {"steps": settings["steps"]})
    if not _has_checkpoint(folder) and description["settings"]["steps"]:
        raise FlatshotError(f"{folder} has no checkpoint left to extend it from; choose another folder")
    return earlier | {"settings": earlier["settings"] | {"steps": settings["steps"]}}


def _require_no_sign_of_change(folder: Path, description: dict[str, Any], experiment: Experiment) -> None:
    """A run of format 1 has no digest, but what it noted of its data must still be true."""
    recorded, tasks = description or _latest_identity(folder), experiment.data.train
    if recorded["trained_classes"] not in ([], sorted(tasks.classes)):  # Names may be read otherwise today.
        origin, device = origin_of(tasks), experiment.learner.device
        tasks = datasets.load(
            origin.source, **origin.options, prepared_as=recorded["data"]["inputs"], device=device
        ).train
    now = migrations.signs_of_data(origin_of(tasks).inputs, tasks.classes)
    earlier = migrations.signs_of_data(recorded["data"]["inputs"], recorded["trained_classes"])
    runs.require_same(folder, now | {name: earlier[name] for name in earlier.keys() & now.keys()}, now)


def _fit(experiment: Experiment, folder: Path, observer: Observer, stack: ExitStack) -> int | None:
    """Returns the step that it resumed from, if it did."""
    settings, plan = experiment.settings, experiment.plan
    board = None
    if settings.tensorboard and ranks.own() == 0:
        need("tensorboard")
        board = stack.enter_context(need("torch.utils.tensorboard").SummaryWriter(folder / "tensorboard"))
    resumed_from = plan["steps"] or None  # If no step is left to report.

    with observer.stage(f"training {settings.method}", plan["steps"]) as advance, _advising(observer):

        def report(fit: Fit) -> None:
            nonlocal resumed_from
            resumed_from = fit.resumed_from
            advance(fit.step)
            if fit.is_due and fit.validation is not None:
                row = fit.history[-1]
                observer.say(f"step {fit.step}: loss {row['loss']:.4g}, validation {fit.validation}")
                if board is not None:
                    board.add_scalar("training/loss", row["loss"], fit.step)
                    board.add_scalar("training/squared_gradient", row["squared_gradient"], fit.step)
                    board.add_scalar(f"validation/{fit.validation.metric}", fit.validation.mean, fit.step)

        experiment.fit(checkpoints=folder / CHECKPOINTS, report=report)
    return resumed_from


def _against_baselines(experiment: Experiment, test: Evaluation) -> dict[str, Any]:
    data, origin, learner = experiment.data, origin_of(experiment.data.test), experiment.learner
    if origin.options.get("backbone_blocks"):
        # The fair comparison is with the whole frozen backbone, and not with the tokens halfway through it.
        frozen: dict[str, Any] = origin.options | {"backbone_blocks": 0}
        data = datasets.load(origin.source, **frozen, device=learner.device)
    results = baselines(data, test.episodes, learner.seed)
    return {
        "baselines": {name: report_of(result, data.test) for name, result in results.items()},
        "beaten_by": [name for name, result in results.items() if result.merit >= test.merit],
    }


def _test(experiment: Experiment, observer: Observer) -> Evaluation:
    options = experiment.settings.pick("episodes", "predict_with")
    with observer.stage("testing", options["episodes"]) as advance:
        return experiment.learner.evaluate(experiment.data.test, report=advance, **options)
