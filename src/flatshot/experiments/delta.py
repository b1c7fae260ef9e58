"""`--delta auto`: choose δ by a short population run."""

import math
import warnings
from dataclasses import replace

from flatshot.core.errors import NoImprovementWarning
from flatshot.experiments.observer import Observer
from flatshot.experiments.settings import Settings
from flatshot.experiments.setup import Experiment, set_up
from flatshot.training.population import Population

CANDIDATES = (0.001, 0.01, 0.1, 2.0)
"""One from each order of magnitude in the paper's grid."""
_SHARE_OF_STEPS, _FEWEST_STEPS = 0.1, 50


def choose_delta(source: str, asked: Settings, start: Experiment, observer: Observer) -> float:
    """The candidates share the weights of `start` and their episodes, and the one that validates best wins."""
    experiments = [set_up(source, replace(asked, delta=delta), start.recipe).start_from(start) for delta in CANDIDATES]
    data, plan = start.data, start.plan
    steps = max(round(_SHARE_OF_STEPS * plan["steps"]), min(_FEWEST_STEPS, plan["steps"]), 1)
    plan |= {"steps": steps, "validate_every": steps}
    with (
        observer.stage("choosing δ", steps) as advance,
        warnings.catch_warnings(action="ignore", category=NoImprovementWarning),
    ):
        population = Population([experiment.learner for experiment in experiments])
        fits = population.fit(start.training, validate=data.val, report=lambda fit: advance(fit.step), **plan)
    for delta, fit in zip(CANDIDATES, fits, strict=True):
        observer.say(f"δ = {delta}: validation {fit.validation or 'diverged'}")
    # Not `best_merit`, in which the start that they share would hide their differences.
    merits = [fit.validation.merit if fit.validation else -math.inf for fit in fits]
    return CANDIDATES[merits.index(max(merits))]
