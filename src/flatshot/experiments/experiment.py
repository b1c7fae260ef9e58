"""A configuration with the data and the learner that it describes."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from flatshot.core import ranks
from flatshot.core.errors import FlatshotError, NoImprovementWarning, require_count
from flatshot.core.inputs import InputSpec
from flatshot.datasets import Augmented, Splits, Tasks
from flatshot.engine import Engine
from flatshot.experiments.config import FIT, Config, Settings
from flatshot.experiments.observer import Observer
from flatshot.experiments.own_code import OwnModel, showing_where
from flatshot.experiments.setup import (
    Source,
    choose_device,
    load_data,
    make_method,
    make_model,
    suited_to,
)
from flatshot.training.evaluation import Evaluation
from flatshot.training.fitting import Fit, Plan
from flatshot.training.learner import Learner
from flatshot.training.population import Population
from flatshot.training.pretraining import pretrain

DELTAS = (0.001, 0.01, 0.1, 2.0)
"""What `--delta auto` chooses from: one from each order of magnitude in the paper's grid."""
_SHARE_FOR_CHOOSING, _FEWEST_STEPS_FOR_CHOOSING = 0.1, 50


@dataclass
class Experiment:
    """What `flatshot.configure` gives: the settings, the data and the learner of one training, ready to fit.

    Attributes:
        source: The data, as it was given.
        config: The resolved settings.
        data: The splits, with the training episodes at the size that the settings give.
        training: `data.train`, with any augmentation.
        learner: Untrained until `fit`.

    Examples:
        >>> import flatshot as fs
        >>> experiment = fs.configure("sinusoid", "maml", steps=5, episodes=20)
        >>> learner = experiment.fit()
        >>> experiment.test().metric
        'mse'
    """

    source: Source
    config: Config
    data: Splits
    training: Tasks
    learner: Learner

    @classmethod
    def of(cls, source: Source, config: Config, prepared_as: InputSpec | None = None) -> "Experiment":
        """A run that is resumed reads its inputs as they were `prepared_as`, whichever release resumes it."""
        # Everything that can be checked without the data is, since loading may mean a download.
        method, _ = make_method(config.settings), _engine(config)
        Plan(**config.arguments(FIT))
        require_count("episodes", config.episodes)
        require_count("seed", config.seed, minimum=0)
        require_count("pretrain_steps", config.pretrain_steps, minimum=0)
        method.require_predictor(config.predict_with)

        data, config = suited_to(load_data(source, config, prepared_as), config, method)
        training = Augmented(data.train, changes) if (changes := _augmentation(config)) else data.train
        return cls(source, config, data, training, _learner(config, data))

    def fit(self) -> Learner:
        """Train as `flatshot train` does, with any pre-training, and return the learner at its best on validation."""
        self.pretrain()
        if self.config.delta == "auto":
            chosen = self.varied({"delta": self.best_delta(Observer())})
            self.config, self.learner = chosen.config, chosen.learner
        return self.learner.fit(self.training, validate=self.data.val, **self.config.arguments(FIT))

    def test(self, report: Callable[[int], None] | None = None) -> Evaluation:
        """The learner's score on the test episodes.

        Args:
            report: Called with the number of episodes done so far.
        """
        config = self.config
        return self.learner.evaluate(self.data.test, config.episodes, predict_with=config.predict_with, report=report)

    def pretrain(self, report: Callable[[Fit], None] | None = None, checkpoints: Path | None = None) -> None:
        """The first stage of `fit`, if the settings have one."""
        if steps := self.config.pretrain_steps:
            changes = _augmentation(self.config)
            pretrain(self.learner, self.data.train, steps, augment=changes, checkpoints=checkpoints, report=report)

    def meta_train(self, report: Callable[[Fit], None], checkpoints: Path | None = None) -> None:
        """The last stage of `fit`, for a caller that says in its own words if training did not help."""
        plan = self.config.arguments(FIT)
        with warnings.catch_warnings(action="ignore", category=NoImprovementWarning):
            self.learner.fit(self.training, validate=self.data.val, checkpoints=checkpoints, report=report, **plan)

    def varied(self, changes: Settings) -> "Experiment":
        """With other settings of the method or its training, on the same data and from the model's present weights.

        Pre-training depends on none of those, so a search does it once.
        """
        config = Config(self.config.defaults, self.config.asked | changes)
        learner = _learner(config, self.data)
        learner.model.load_state_dict(self.learner.model.state_dict())
        learner.seconds_trained = self.learner.seconds_trained
        return replace(self, config=config, learner=learner)

    def best_delta(self, observer: Observer) -> float:
        """The δ that validates best after a short training of them all as one population."""
        whole = self.config.steps
        steps = max(round(_SHARE_FOR_CHOOSING * whole), min(_FEWEST_STEPS_FOR_CHOOSING, whole), 1)
        plan = self.config.arguments(FIT) | {"steps": steps, "validate_every": steps}
        population = Population([self.varied({"delta": delta}).learner for delta in DELTAS])
        with (
            observer.stage("choosing δ", steps) as advance,
            warnings.catch_warnings(action="ignore", category=NoImprovementWarning),
        ):
            fits = population.fit(self.training, validate=self.data.val, report=lambda fit: advance(fit.step), **plan)
        for delta, fit in zip(DELTAS, fits, strict=True):
            observer.say(f"δ = {delta}: validation {fit.validation or 'diverged'}")
        # Not `best_merit`, in which the start that they share would hide their differences.
        merits = [fit.validation.merit if fit.validation else -math.inf for fit in fits]
        return DELTAS[merits.index(max(merits))]


def _augmentation(config: Config) -> list[str]:
    return [] if config.augment == ["none"] else [name.strip() for name in config.augment]


def _engine(config: Config) -> Engine:
    return Engine(config.path, config.precision, config.chunk, distributed=ranks.count() > 1, autotune=config.autotune)


def _learner(config: Config, data: Splits) -> Learner:
    head: str | Literal[False] | None = False if config.head_layer == "none" else config.head_layer
    with _naming_the_option_for_heads():
        learner = Learner(
            make_model(config, data.test).to(choose_device(config.device)),
            make_method(config.settings),
            norm=config.norm,
            outer_lr=config.outer_lr,
            head=head,
            seed=config.seed,
            engine=_engine(config),
        )
        if isinstance(config.model, OwnModel):
            # This finds its head at the ways that it was made for, and a misfit before anything is written.
            with showing_where(f"the model of {config.model.name} failed"):
                learner.evaluate(data.val, 1)
    return learner


@contextmanager
def _naming_the_option_for_heads() -> Iterator[None]:
    """A learner's advice names its argument `head`, and the option of that name is the method's kind of head."""
    try:
        yield
    except FlatshotError as error:
        if "head=" not in str(error):
            raise
        raise FlatshotError(f"{error} (as a setting, that is --head-layer NAME, or --head-layer none)") from None
