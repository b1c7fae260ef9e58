"""The commands' work, from Python."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from flatshot.experiments import comparison, tuning
from flatshot.experiments.config import Settings
from flatshot.experiments.experiment import Experiment
from flatshot.experiments.observer import Observer
from flatshot.experiments.recipes import resolve
from flatshot.experiments.settings import gather
from flatshot.experiments.setup import Source
from flatshot.methods import Method

MakesModel = Callable[..., nn.Module]


def configure(
    data: Source,
    method: str | Method | None = None,
    *,
    model: str | MakesModel | None = None,
    config: str | PathLike[str] | None = None,
    **settings: Any,
) -> Experiment:
    """The settings, the data and the learner that `flatshot train` would use, ready to fit.

    Args:
        data: A benchmark's name, a folder of class folders, a table's file, or the `Splits` that
            `datasets.from_arrays` and its kin give.
        method: A name, which gets the defaults for this data, or the result of `flatshot.method`, which is used as it
            is. By default the best recipe for the data.
        model: A built-in model's name, or a function that makes a fresh model. It is called with those that it accepts
            of `inputs` (the values in one input), `outputs`, `shape` and `ways`, and for images `channels` and `size`.
            The model takes `[examples, *shape]` to `[examples, outputs]`.
        config: A TOML file of settings, or a run's `run.json`. The keywords win over it.
        **settings: Any option of `flatshot train`, with underscores, and any setting of your own parts.

    Returns:
        An experiment whose `config` has the resolved settings, and whose `fit` and `test` do as the command does.

    Examples:
        >>> import flatshot as fs
        >>> experiment = fs.configure("sinusoid", "maml", steps=5, episodes=20)
        >>> experiment.config.inner_lr, experiment.config.meta_batch
        (0.01, 25)
        >>> experiment.fit().steps_taken, experiment.test().episodes
        (5, 20)
    """
    return Experiment.of(data, resolve(data, _asked(config, method=method, model=model, **settings)))


def compare(
    data: Source,
    methods: str | Method | Sequence[str | Method] | Mapping[str, str | Method],
    *,
    out: str | PathLike[str],
    model: str | MakesModel | None = None,
    seeds: int = 3,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    seconds: float | None = None,
    tune: int = 0,
    config: str | PathLike[str] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train methods on the same episodes over several seeds, and say which differences are real.

    Args:
        data: As for `configure`.
        methods: Names or results of `flatshot.method`. As a dict, its keys are what the tables call them.
        out: A folder for the runs and the tables. The same call resumes it.
        model: As for `configure`.
        seeds: Runs of each method.
        sweep: Values to compare for a setting, such as `{"delta": [0.01, 0.1]}`. With several, every combination.
        seconds: Give each run this long, instead of equal steps.
        tune: First tune each method, for this many trials.
        config: As for `configure`.
        **settings: As for `configure`. A setting of a method goes to the methods that have it.

    Returns:
        What `flatshot compare --json` prints: `methods` has each one's `mean`, `ci95`, `scores` and `runs`, and
        `differences` each pair's `mean`, `ci95` and `verdict`.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> import flatshot as fs
        >>> with TemporaryDirectory() as out:
        ...     result = fs.compare("sinusoid", ["maml", "anil"], out=out, seeds=1, steps=1, episodes=5)
        >>> [row["name"] for row in result["methods"]]
        ['maml', 'anil']
    """
    asked = _asked(config, model=model, **settings)
    named = comparison.by_label([methods] if isinstance(methods, str | Method) else methods)
    return comparison.compare(
        data, Path(out), asked, named, Observer(), seeds=seeds, sweep=sweep or {}, seconds=seconds, trials=tune
    )


def tune(
    data: Source,
    method: str | Method | None = None,
    *,
    out: str | PathLike[str] = "tuning",
    model: str | MakesModel | None = None,
    trials: int = 20,
    config: str | PathLike[str] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Search a method's learning rates and other numbers on the validation classes, with Optuna.

    Args:
        data: As for `configure`.
        method: As for `configure`. The search begins at its values.
        out: The study's folder. The same call resumes it.
        model: As for `configure`.
        trials: Trainings in all, with any that are done.
        config: As for `configure`.
        **settings: As for `configure`. What is given here stays fixed.

    Returns:
        What `flatshot tune --json` prints: the `best` settings, their `validation` score, and the `config` file that
        `configure` and `flatshot train` take.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> import flatshot as fs
        >>> with TemporaryDirectory() as out:
        ...     fs.tune("sinusoid", "maml", out=out, trials=1, steps=2, validation_episodes=5)["best"]
        {'inner_lr': 0.01, 'outer_lr': 0.01}
    """
    return tuning.tune(data, Path(out), _asked(config, method=method, model=model, **settings), trials, Observer())


def _asked(config: str | PathLike[str] | None, **settings: Any) -> Settings:
    return gather(settings, None if config is None else Path(config))
