"""Runs every diagnostic that applies to a run, on its validation tasks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flatshot import analysis, models
from flatshot.core.errors import FlatshotError
from flatshot.datasets import ClassTasks
from flatshot.experiments.config import Settings
from flatshot.experiments.opening import open_run, own_model, recorded_config
from flatshot.experiments.run_tasks import tasks_for
from flatshot.methods import SAGM
from flatshot.storage import runs
from flatshot.training.learner import Learner

TASKS = 4
"""The number of validation tasks on which losses and gradients are measured."""


@dataclass
class Findings:
    name: str
    description: dict[str, Any]
    history: list[dict[str, Any]]
    results: dict[str, Any] = field(default_factory=dict)
    """By the name of the function in `flatshot.analysis`, but for `gap_without_delta`."""
    left_out: list[str] = field(default_factory=list)
    """Why others are missing."""
    delta: float = SAGM.delta
    """The δ of the surrogate gap: the run's own outer one, if it has one."""

    def attempt(self, diagnostic: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        try:
            self.results[diagnostic.__name__] = diagnostic(*arguments, **options)
        except FlatshotError as error:
            self.left_out.append(f"{diagnostic.__name__}: {error}")


def examine(name: str, folder: Path, asked: Settings) -> Findings:
    """`asked` may name a device, and the user's modules and model."""
    findings = Findings(name, runs.read_description(folder), runs.read_metrics(folder))
    config = recorded_config(findings.description, {})
    try:
        learner = open_run(folder, asked)
        validation = tasks_for(learner, "val")
    except FlatshotError as error:
        findings.left_out.append(f"diagnostics: {error}")
        return findings
    learner.history, episodes = findings.history, validation.sample(TASKS, seed=learner.seed)
    findings.delta = learner.method.to_json()["outer"].get("delta", findings.delta)
    findings.attempt(analysis.sharpness, learner, episodes, delta=findings.delta)
    if "sharpness" in findings.results:
        # Runs may differ in δ, so this is the gap that compares them.
        findings.results["gap_without_delta"] = analysis.sharpness(learner, episodes).surrogate_gap
    for diagnostic in (analysis.curvature, analysis.landscape, analysis.cka):
        findings.attempt(diagnostic, learner, episodes)
    findings.attempt(analysis.score_by_inner_steps, learner, validation)
    if learner.method.co_learner:
        findings.attempt(analysis.head_agreement, learner, episodes)
    if curvature := findings.results.get("curvature"):
        findings.attempt(analysis.convergence, learner, curvature.smoothness, config.outer_lr or 0.0)
    # Only `train` is known to have started from the seed's weights, which the prior must be centred on.
    if validation.ways and config.settings:
        training = tasks_for(learner, "train")
        if isinstance(training, ClassTasks) and config.train_shots and config.train_queries:
            training = training.resized(config.train_shots, config.train_queries)
        findings.attempt(analysis.pac_bayes, learner, _untrained(learner, findings.description, asked), training)
    return findings


def _untrained(learner: Learner, description: dict[str, Any], asked: Settings) -> Learner:
    if (model := own_model(description, asked)) is None:
        model = models.build(models.Blueprint(**description["model"]), learner.seed)
    return Learner(model, learner.method, head=description["head"] or None, seed=learner.seed)
