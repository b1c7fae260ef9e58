"""Search a method's learning rates and other numbers on the validation classes, with Optuna."""

import math
from pathlib import Path
from typing import Any

from flatshot.core.errors import DivergedError, FlatshotError, require_count
from flatshot.core.extras import need
from flatshot.experiments.config import METHOD, SETTINGS, Settings, only, without
from flatshot.experiments.experiment import Experiment
from flatshot.experiments.identity import copies_in, data_identity, settings_identity
from flatshot.experiments.observer import Observer
from flatshot.experiments.recipes import resolve
from flatshot.experiments.settings import to_toml
from flatshot.experiments.setup import Source, make_method
from flatshot.storage import migrations, runs
from flatshot.training.fitting import Fit

STUDY, CONFIG = "study.log", "config.toml"
_CHANCES_TO_PRUNE = 5


def tune(source: Source, folder: Path, asked: Settings, trials: int, observer: Observer) -> dict[str, Any]:
    """Bring the study in `folder` up to `trials`, and write the best one's config. Settings in `asked` stay fixed."""
    optuna = need("optuna")
    require_count("trials", trials)
    if asked.get("delta") == "auto":
        raise FlatshotError("tuning searches δ itself; leave out --delta auto")
    default = Experiment.of(source, resolve(source, asked))
    if not (start := without(_searchable(default), *asked)):
        raise FlatshotError("every learning rate and radius is fixed by an option, so there is nothing to tune")
    identity = {"data": data_identity(default), **settings_identity(default)}
    study = _open_study(folder, identity, start, copies_in(default))
    often = {"validate_every": default.config.validate_every or max(1, default.config.steps // _CHANCES_TO_PRUNE)}

    def objective(trial: Any) -> float:
        values = _rounded({name: trial.suggest_float(name, *_range(name, start[name]), log=True) for name in start})
        try:
            make_method(default.config.settings | values)
        except FlatshotError:  # A part may allow less than the range, as a momentum must stay below 1.
            raise optuna.TrialPruned from None
        return _try(default.varied(values | often), trial)

    default.pretrain()
    states = optuna.trial.TrialState
    with observer.stage(f"tuning {default.config.method_name}", trials) as advance:
        while (done := len(study.get_trials(states=(states.COMPLETE, states.PRUNED)))) < trials:
            # Seeded by the count, so that a study that was stopped resumes as if it had not been.
            study.sampler = optuna.samplers.TPESampler(n_startup_trials=5, seed=(default.learner.seed + done) % 2**32)
            study.optimize(objective, n_trials=1)
            advance(done + 1)
    if not study.get_trials(states=(states.COMPLETE,)):
        raise FlatshotError("every trial diverged; fix a lower --inner-lr, or set --clip")

    best = _rounded(study.best_params)
    runs.replace_file(folder / CONFIG, to_toml(without(asked, "device") | best).encode())
    return {
        "method": default.config.method_name,
        "best": best,
        "validation": study.best_trial.user_attrs["validation"],
        "best_step": study.best_trial.user_attrs.get("best_step"),
        "trials": done,
        "pruned": len(study.get_trials(states=(states.PRUNED,))),
        "config": str(folder / CONFIG),
    }


def _searchable(experiment: Experiment) -> dict[str, float]:
    """The learning rates come first. The order decides what a seed's trials are."""
    learner = experiment.learner
    values = {"inner_lr": 0.0, "outer_lr": learner.optimizer.defaults["lr"]} | only(learner.method.tunable(), METHOD)
    # A part's setting that is called as one of the model's or the data's is, such as `radius`, needs its role.
    for name in without(learner.method.tunable(), METHOD):
        parts = {role: part for role, part in learner.method.to_json().items() if isinstance(part, dict)}
        values |= {f"{role}_{name}": part[name] for role, part in parts.items() if name in part}
    return {name: value for name, value in values.items() if value > 0}


def _range(name: str, start: float) -> tuple[float, float]:
    usual = SETTINGS[name].search if name in SETTINGS else None
    return usual if usual and usual[0] <= start <= usual[1] else (start / 10, start * 5)


def _rounded(values: dict[str, float]) -> Settings:
    """A trial trains with these, so that the config, which people read, repeats it exactly."""
    return {name: float(f"{value:.3g}") for name, value in values.items()}


def _open_study(folder: Path, settings: dict[str, Any], start: dict[str, float], copies: int) -> Any:
    """A new study begins with the defaults, so that tuning cannot end worse than they validate."""
    optuna = need("optuna")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if not (folder / STUDY).exists():
        runs.claim(folder)
    journal, path = optuna.storages.journal, str(folder / STUDY)
    # The default lock is a symbolic link, which Windows lets few users make.
    storage = optuna.storages.JournalStorage(journal.JournalFileBackend(path, journal.JournalFileOpenLock(path)))
    pruner = optuna.pruners.MedianPruner(n_startup_trials=3)
    study = optuna.create_study(
        storage=storage, pruner=pruner, study_name="flatshot", direction="maximize", load_if_exists=True
    )
    if "settings" in study.user_attrs:
        earlier = migrations.upgraded_study(study.user_attrs["settings"])
        runs.require_same(folder, migrations.allowing_for_copies(earlier, settings, copies), settings)
    study.set_user_attr("settings", settings)
    if not any(trial.state.name in ("COMPLETE", "PRUNED", "WAITING") for trial in study.trials):
        study.enqueue_trial(start)
    return study


def _try(experiment: Experiment, trial: Any) -> float:
    """The best validation merit of one training, which stops early if it falls behind the median."""
    pruned, merits = need("optuna").TrialPruned, []

    def report(fit: Fit) -> None:
        if fit.is_due and fit.validation is not None:
            merits.append(fit.best_merit)
            if fit.best_step in (0, fit.step):
                trial.set_user_attr("validation", fit.validation.to_json() if fit.best_step else fit.start_validation)
                trial.set_user_attr("best_step", fit.best_step)
            trial.report(fit.best_merit, fit.step)
            if fit.step < experiment.config.steps and trial.should_prune():
                raise pruned

    try:
        experiment.meta_train(report)
    except DivergedError:
        raise pruned from None
    if not merits or not math.isfinite(merits[-1]):
        raise pruned
    return merits[-1]
