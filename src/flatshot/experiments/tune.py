"""Search a method's rates and radii on the validation classes, with Optuna."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from flatshot.core.errors import DivergedError, FlatshotError, require_count
from flatshot.core.extras import need
from flatshot.experiments.observer import Observer
from flatshot.experiments.settings import Settings
from flatshot.experiments.setup import Experiment, set_up
from flatshot.storage import migrations, runs
from flatshot.training.fitting import Fit

STUDY, CONFIG = "study.log", "config.toml"
_RANGES = {"alpha": (0.001, 0.5), "delta": (0.0005, 2.0), "co_learner": (0.05, 2.0)}
_CHANCES_TO_PRUNE = 5


def tune(
    source: str, folder: Path, asked: Settings, trials: int = 20, observer: Observer | None = None
) -> dict[str, Any]:
    """Bring the study in `folder` up to `trials`, and write the best one's config. Settings in `asked` stay fixed."""
    optuna, observer = need("optuna"), observer or Observer()
    require_count("trials", trials)
    if asked.delta == "auto":
        raise FlatshotError("tuning searches δ itself; leave out --delta auto")
    default = set_up(source, asked)
    start = {name: value for name, value in _searchable(default).items() if getattr(asked, name) is None and value}
    if not start:
        raise FlatshotError("every rate and radius is fixed by an option, so there is nothing to tune")
    ranges = {name: _RANGES.get(name, (value / 10, value * 5)) for name, value in start.items()}
    study = _open_study(folder, {"data": default.data_identity, **default.settings_identity}, start, default.copies)

    def objective(trial: Any) -> float:
        values = {name: trial.suggest_float(name, *bounds, log=True) for name, bounds in ranges.items()}
        return _try(set_up(source, replace(asked, **values), default.recipe).start_from(default), trial)

    default.pretrain()
    states = optuna.trial.TrialState
    with observer.stage(f"tuning {default.settings.method}", trials) as advance:
        while (done := len(study.get_trials(states=(states.COMPLETE, states.PRUNED)))) < trials:
            # Seeded by the count, so that a study that was stopped goes on as if it had not been.
            study.sampler = optuna.samplers.TPESampler(n_startup_trials=5, seed=(default.learner.seed + done) % 2**32)
            study.optimize(objective, n_trials=1)
            advance(done + 1)
    if not study.get_trials(states=(states.COMPLETE,)):
        raise FlatshotError("every trial diverged; fix a lower --inner-lr, or set --clip")

    best: dict[str, Any] = {name: float(f"{value:.3g}") for name, value in study.best_params.items()}
    config = replace(asked, device=None, **best)
    runs.replace_file(folder / CONFIG, config.to_toml().encode())
    return {
        "method": default.settings.method,
        "best": best,
        "validation": study.best_trial.user_attrs["validation"],
        "best_step": study.best_trial.user_attrs.get("best_step"),
        "trials": done,
        "pruned": len(study.get_trials(states=(states.PRUNED,))),
        "config": str(folder / CONFIG),
    }


def _searchable(experiment: Experiment) -> dict[str, float | None]:
    method = experiment.learner.method
    radii = method.inner.settings() | method.outer.settings()
    return {
        "inner_lr": None if method.is_metric else method.inner_lr,
        "outer_lr": experiment.learner.optimizer.defaults["lr"],
        "co_learner": method.co_learner,
        **{name: radii.get(name) for name in ("alpha", "delta")},
    }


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
    pruned, plan = need("optuna").TrialPruned, experiment.plan
    plan.setdefault("validate_every", max(1, plan["steps"] // _CHANCES_TO_PRUNE))
    merits = []

    def report(fit: Fit) -> None:
        if fit.is_due and fit.validation is not None:
            merits.append(fit.best_merit)
            if fit.best_step in (0, fit.step):
                trial.set_user_attr("validation", fit.validation.to_json() if fit.best_step else fit.start_validation)
                trial.set_user_attr("best_step", fit.best_step)
            trial.report(fit.best_merit, fit.step)
            if fit.step < fit.plan.steps and trial.should_prune():
                raise pruned

    try:
        experiment.fit(report=report, **plan)
    except DivergedError:
        raise pruned from None
    if not merits or not math.isfinite(merits[-1]):
        raise pruned
    return merits[-1]
