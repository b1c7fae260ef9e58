"""Train, choose a checkpoint on the validation classes, test it, and write the run. Or resume one."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from flatshot import datasets
from flatshot.backbones.recorded import reopen
from flatshot.core import ranks
from flatshot.core.errors import DivergedError, FlatshotError
from flatshot.core.extras import need
from flatshot.core.inputs import ImageInputs, InputSpec
from flatshot.datasets import Splits
from flatshot.experiments.baselines import baselines
from flatshot.experiments.config import MAY_CHANGE, Config, Settings, only, without
from flatshot.experiments.evaluate import report_of
from flatshot.experiments.experiment import Experiment
from flatshot.experiments.identity import copies_in, data_identity
from flatshot.experiments.observer import Observer
from flatshot.experiments.own_code import require_passed
from flatshot.experiments.recipes import resolve
from flatshot.experiments.settings import checked, modules_of
from flatshot.experiments.setup import Source, origin_of
from flatshot.storage import migrations, runs
from flatshot.storage.checkpoints import files_in, read_latest
from flatshot.storage.runs import BEGUN, CHECKPOINTS
from flatshot.training.evaluation import Evaluation
from flatshot.training.fitting import Fit

_PRETRAINING = "pretraining"


def train(source: Source, folder: Path, asked: Settings, observer: Observer) -> dict[str, Any]:
    """Returns the result as JSON values. The run's description holds it too."""
    experiment = Experiment.of(source, _config_for(source, folder, asked))
    identity = data_identity(experiment)
    with ExitStack() as stack:
        begun = ranks.from_first(lambda: _open(folder, experiment, stack))
        if "result" in begun:
            where = {"data": identity["source"], "run": str(folder)}
            return {**begun["result"], **where, "resumed_from": experiment.config.steps}
        if (prepared_as := ranks.from_first(partial(_earlier_inputs, folder, experiment))) is not None:
            experiment = Experiment.of(source, experiment.config, prepared_as)
        for note in experiment.data.notes:
            observer.say(note)
        ranks.from_first(partial(runs.write_json, folder / BEGUN, begun))
        if steps := experiment.config.pretrain_steps:
            with observer.stage("pre-training", steps) as advance, _advising(observer):
                experiment.pretrain(lambda fit: advance(fit.step), folder / CHECKPOINTS / _PRETRAINING)
        if experiment.config.delta == "auto":
            begun["chosen_delta"] = begun.get("chosen_delta") or experiment.best_delta(observer)
            experiment = experiment.varied({"delta": begun["chosen_delta"]})
            ranks.from_first(partial(runs.write_json, folder / BEGUN, begun))

        resumed_from = _fit(experiment, folder, observer, stack)
        # Only now has a checkpoint of format 1, which has no digest, had its say on the data.
        ranks.from_first(partial(runs.write_json, folder / BEGUN, begun | {"data": identity}))
        config, learner, began = experiment.config, experiment.learner, time.monotonic()
        with observer.stage("testing", config.episodes) as advance:
            test = experiment.test(advance)
        seconds = learner.seconds_trained + time.monotonic() - began
        result = {
            **report_of(test, experiment.data.test),
            **_against_baselines(experiment, test),
            "method": config.method_name,
            "data": identity["source"],
            "steps": config.steps,
            "best_step": learner.history[-1].get("best_step") if learner.history else None,
            "device": str(learner.device),
            "seconds": round(seconds, 1),
        }
        description = {"settings": config.to_json(), "result": result} | learner.describe()
        ranks.from_first(partial(runs.write, folder, description, learner.meta_model.state_dict(), learner.history))
    return result | {"run": str(folder), "resumed_from": resumed_from}


def train_unless_diverging(
    name: str, source: Source, folder: Path, asked: Settings, observer: Observer
) -> dict[str, Any]:
    """One of many trainings, which need not all succeed. The result is empty if it diverged."""
    observer.say(f"{name}, seed {asked['seed']}")
    try:
        result = train(source, folder, asked, observer)
    except DivergedError as error:
        observer.say(str(error))
        return {}
    if result.get("best_step") == 0:
        observer.say("no step validated as well as the starting weights, so the score is theirs")
    return result


def for_each_seed(source: Source, asked: Settings, count: int) -> list[Settings]:
    """A graph has so few classes that their draw decides the score, so there each seed draws its own."""
    benchmark, first = datasets.BENCHMARKS.get(source) if isinstance(source, str) else None, asked.get("seed", 0)
    redraws = benchmark is not None and benchmark.kind == "node"
    return [({"split_seed": seed} if redraws else {}) | asked | {"seed": seed} for seed in range(first, first + count)]


@contextmanager
def _advising(observer: Observer) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        observer.say("stopped; the same command resumes from the last checkpoint")
        raise


def _config_for(source: Source, folder: Path, asked: Settings) -> Config:
    """A run keeps the defaults that it was begun with, unless another method is asked for now."""
    begun = ranks.from_first(lambda: runs.read_json(folder / BEGUN) if _has_progress(folder) else {})
    require_passed(folder, modules_of(only(begun, "imports")), modules_of(asked))
    config = resolve(source, asked)
    return (
        Config(checked(begun["recipe"]), asked) if begun and begun["recipe"]["method"] == config.method_name else config
    )


def _earlier_inputs(folder: Path, experiment: Experiment) -> InputSpec | None:
    """How the run has read its inputs so far, if they would now be read otherwise."""
    if not (recorded := _latest_identity(folder).get("data", {}).get("inputs")):
        return None
    now = origin_of(experiment.data.test).spec
    has_16_bits = isinstance(now, ImageInputs) and now.white is not None
    earlier = InputSpec.from_json(migrations.with_full_range(recorded) if has_16_bits else recorded)
    return None if earlier.to_json() == now.to_json() else earlier


def _latest_identity(folder: Path) -> dict[str, Any]:
    saved = read_latest(folder / CHECKPOINTS) or read_latest(folder / CHECKPOINTS / _PRETRAINING)
    return dict(saved["identity"]) if saved else {}


def _has_progress(folder: Path) -> bool:
    """Without any, nothing can be lost, and a training that failed at once may be tried with other settings."""
    stages = folder / CHECKPOINTS, folder / CHECKPOINTS / _PRETRAINING
    return (folder / BEGUN).exists() and ((folder / runs.DESCRIPTION).exists() or any(map(files_in, stages)))


def _open(folder: Path, experiment: Experiment, stack: ExitStack) -> dict[str, Any]:
    """Lock the folder, and return what the run is begun with. If it has already ended, its `result` is there too."""
    config = experiment.config
    settings = without(config.to_json(), MAY_CHANGE)
    now: dict[str, Any] = {"data": data_identity(experiment), "settings": settings}
    if not (folder / BEGUN).exists():
        runs.claim(folder)
    stack.enter_context(runs.locked(folder))
    if not _has_progress(folder):
        return now | {"recipe": config.defaults, "imports": config.imports}

    earlier, is_finished = runs.read_json(folder / BEGUN), (folder / runs.DESCRIPTION).exists()
    earlier = migrations.allowing_for_copies(earlier, now, copies_in(experiment))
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
        if backbone := InputSpec.from_json(description["data"]["inputs"]).backbone:
            reopen(backbone.named(settings["backbone"]))  # The result stands only if its files are unchanged.
        return {"result": description["result"]}
    if settings["steps"] < earlier["settings"]["steps"]:
        runs.require_same(folder, {"steps": earlier["settings"]["steps"]}, {"steps": settings["steps"]})
    if is_finished and not files_in(folder / CHECKPOINTS) and description["settings"]["steps"]:
        raise FlatshotError(f"{folder} has no checkpoint left to extend it from; choose another folder")
    return earlier | {"settings": earlier["settings"] | {"steps": settings["steps"]}}


def _require_no_sign_of_change(folder: Path, description: dict[str, Any], experiment: Experiment) -> None:
    """A run of format 1 has no digest, but what it noted of its data must still be true."""
    recorded, tasks = description or _latest_identity(folder), experiment.data.train
    if recorded["trained_classes"] not in ([], sorted(tasks.classes)):  # Names may be read otherwise today.
        origin, device = origin_of(tasks), experiment.learner.device
        spec = InputSpec.from_json(recorded["data"]["inputs"])
        tasks = datasets.load(origin.source, **origin.options, prepared_as=spec, device=device).train
    now = migrations.signs_of_data(origin_of(tasks).spec.to_json(), tasks.classes)
    earlier = migrations.signs_of_data(recorded["data"]["inputs"], recorded["trained_classes"])
    runs.require_same(folder, now | {name: earlier[name] for name in earlier.keys() & now.keys()}, now)


def _fit(experiment: Experiment, folder: Path, observer: Observer, stack: ExitStack) -> int | None:
    """Returns the step that it resumed from, if it did."""
    config, board = experiment.config, None
    if config.tensorboard and ranks.own() == 0:
        need("tensorboard")
        board = stack.enter_context(need("torch.utils.tensorboard").SummaryWriter(folder / "tensorboard"))
    resumed_from = config.steps or None  # If no step is left to report.

    with observer.stage(f"training {config.method_name}", config.steps) as advance, _advising(observer):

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

        experiment.meta_train(report, folder / CHECKPOINTS)
    return resumed_from


def _against_baselines(experiment: Experiment, test: Evaluation) -> dict[str, Any]:
    data, origin, learner = experiment.data, origin_of(experiment.data.test), experiment.learner
    is_loaded = isinstance(experiment.source, Splits)
    if origin.source in datasets.BENCHMARKS or origin.spec.kind in ("node", "array"):
        return {}  # A benchmark has published baselines, and numbers of nodes or tokens are no features.
    if origin.options.get("backbone_blocks"):
        # The fair comparison is with the whole frozen backbone, and not with the tokens halfway through it.
        frozen: dict[str, Any] = origin.options | {"backbone_blocks": 0}
        data = datasets.load(origin.source if is_loaded else experiment.source, **frozen, device=learner.device)
    results = baselines(data, test.episodes, learner.seed)
    return {
        "baselines": {name: report_of(result, data.test) for name, result in results.items()},
        "beaten_by": [name for name, result in results.items() if result.merit >= test.merit],
    }
