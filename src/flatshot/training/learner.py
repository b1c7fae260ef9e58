"""The learner: a model and a method, ready to train and to evaluate."""

from collections.abc import Callable, Iterable
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from flatshot import methods
from flatshot.core import prng, ranks
from flatshot.core.episodes import Episodes
from flatshot.core.errors import FlatshotError, require_count, require_known
from flatshot.core.inputs import InputSpec, UnknownInputs
from flatshot.core.turns import Turns
from flatshot.datasets import Tasks
from flatshot.engine import NORMS, Engine, Loss, LossFunction, Memo
from flatshot.methods import Method
from flatshot.methods.adaptable import Adaptable
from flatshot.methods.meta_model import MetaModel
from flatshot.methods.outer import MetaBatch
from flatshot.models import CoLearner, blueprint_of, seeded
from flatshot.prediction import Predictor
from flatshot.prediction.examples import predictor_for
from flatshot.storage import migrations, runs
from flatshot.training import evaluating, trainable
from flatshot.training.evaluation import Evaluation
from flatshot.training.fitting import Fit, Plan
from flatshot.training.loop import fit_together
from flatshot.training.optimizers import MakesOptimizer, OuterOptimizer, take_step
from flatshot.training.scores import METRICS, MetricFunction
from flatshot.training.stepping import Step
from flatshot.training.trainable import Trainable


class Learner(Trainable):
    """Meta-trains `model`, in place, on its own device and in its own dtype.

    Args:
        model: Any module. Every trainable parameter is meta-learned.
        method: A name, or the result of `flatshot.method`.
        loss: `(outputs, targets)` of one task to their mean loss. By default cross-entropy for integer targets and
            mean squared error for floating-point ones.
        metric: The score that `evaluate` gives and `fit` keeps the best of: `accuracy`, `mse` or the `loss`. By default
            the one that suits a loss of PyTorch's, and under any other loss that loss.
        norm: Where batch norm gets its statistics: the `support` set, each set its own (`transductive`), or the stored
            `running` ones. A layer that is in `eval()` mode now keeps its stored ones, whichever this is.
        optimizer: The outer optimiser, or a function from parameters to one. Whatever the method adds to the model
            joins it. By default Adam, and for Reptile plain descent.
        outer_lr: The default optimiser's learning rate: 0.001, and for Reptile 1.
        head: The name of the last layer, or `False` if the model has no head and gives features. By default the linear
            layer whose output is the model's, if there is one.
        co_learner: Replaces the method's default co-learner.
        seed: Decides episodes, dropout masks and the first weights of what the method adds.
        engine: How to compute. The default is the fastest exact way.

    Examples:
        >>> import flatshot as fs
        >>> data = fs.datasets.load("sinusoid", shots=5)
        >>> learner = fs.Learner(fs.models.mlp(), fs.method("maml", inner_lr=0.01, inner_steps=1))
        >>> learner.fit(data.train, steps=5).evaluate(data.test, episodes=10).metric
        'mse'
    """

    def __init__(
        self,
        model: nn.Module,
        method: Method | str = "dgs-maml",
        *,
        loss: LossFunction | None = None,
        metric: str | None = None,
        norm: str = "support",
        optimizer: Optimizer | MakesOptimizer | None = None,
        outer_lr: float | None = None,
        head: str | Literal[False] | None = None,
        co_learner: CoLearner | None = None,
        seed: int = 0,
        engine: Engine | None = None,
    ) -> None:
        super().__init__()
        require_known("norm", norm, NORMS)
        if metric is not None:
            require_known("metric", metric, METRICS)
        require_count("seed", seed, minimum=0)
        self.method = methods.method(method) if isinstance(method, str) else method
        if not isinstance(self.method, Method):
            raise FlatshotError(f"method must be a name or the result of flatshot.method, not {method!r:.80}")
        with seeded(prng.root(seed, "assembly")):  # Another label would change every seeded result.
            self.meta_model = MetaModel(model, self.method, head, co_learner)
        self.loss, self.norm, self.seed, self.engine = Loss(loss).attach(model), norm, seed, engine or Engine()
        self.metric, self.trained_classes, self.history = metric, [], []
        self._has_own_co_learner, self._adapting, self.memo = co_learner is not None, Turns(), Memo()
        self._outer = OuterOptimizer(optimizer, outer_lr, self, model)
        if self.engine.distributed:
            self.load_state_dict(ranks.from_first(lambda: {key: each.cpu() for key, each in self.state_dict().items()}))

    @property
    def model(self) -> nn.Module:
        """The module that was given, with the same parameter objects."""
        return self.meta_model.model

    @property
    def co_learner(self) -> nn.Module | None:
        return self.meta_model.co_learner

    @property
    def inputs(self) -> InputSpec:
        """What the model reads, and how raw input becomes that, as far as the data of `fit` has shown."""
        return self.origin.spec if self.origin else UnknownInputs()

    def backward(self, episodes: Episodes) -> Tensor:
        """Add the method's outer direction to each parameter's `.grad`, as `loss.backward()` does.

        Args:
            episodes: One meta-batch.

        Returns:
            The outer loss, a scalar.
        """
        step = Step.of(self, episodes)
        step.accumulate()
        return step.outer.loss

    def step(self, episodes: Episodes) -> Tensor:
        """One outer step on a meta-batch: clear the gradients, `backward`, and the optimiser. Returns the loss."""
        self.zero_grad()
        loss = self.backward(episodes)
        take_step(self.optimizer)
        return loss

    def outer_loss(self, episodes: Episodes) -> Tensor:
        """F(θ) on a meta-batch, with the dropout masks that the next `backward` will use."""
        problem, workload, theta = Adaptable.of(self).prepare(episodes, training=True)
        return MetaBatch(problem, workload, self.steps_taken).loss(theta)

    def fit(
        self,
        tasks: Tasks,
        steps: int = 2000,
        *,
        validate: Tasks | None = None,
        meta_batch: int = 4,
        schedule: str | LRScheduler | None = None,
        validate_every: int | None = None,
        validation_episodes: int = 200,
        average: int | None = None,
        checkpoints: str | PathLike[str] | None = None,
        report: Callable[[Fit], None] | None = None,
    ) -> Self:
        """Train on fresh episodes, and end on the weights that did best on `validate`.

        Args:
            tasks: Such as `data.train`.
            steps: Outer steps.
            validate: Such as `data.val`. Without it training ends on the last weights.
            meta_batch: Tasks in each step.
            schedule: Of the outer learning rate: `cosine`, `linear`, `constant` or a PyTorch scheduler. By default a
                cosine (Reptile's a line), and the rate of your own optimiser is left alone.
            validate_every: Steps between validations: by default a tenth of them, and at least 100.
            validation_episodes: In each validation.
            average: Validate and keep a moving average of the weights, over about this many steps.
            checkpoints: A folder. The same call then resumes from where an earlier one stopped.
            report: Called after every step. A GPU finds a diverged step up to 50 steps late, and then takes and reports
                the steps before it again.
        """
        plan = Plan(steps, meta_batch, schedule, validate_every, validation_episodes, checkpoints, average)
        trainable.inspect(self, tasks)
        fit_together([self], lambda episodes: [Step.of(self, episodes)], plan, tasks, validate, report)
        return self

    @torch.inference_mode(False)
    def forward(
        self, episodes: Episodes, *, inner_steps: int | None = None, norm: str | None = None, predict_with: str = "head"
    ) -> Tensor:
        """Adapt to each support set, without dropout, and predict its queries.

        Args:
            episodes: Their query labels are not read.
            inner_steps: In place of the method's.
            norm: In place of the learner's.
            predict_with: The `head`, or the `co-learner`, which is the paper's CML†.

        Returns:
            The `[tasks, queries, ...]` outputs.
        """
        return evaluating.after_adapting(Adaptable.of(self, norm), episodes, inner_steps, predict_with)

    @torch.inference_mode(False)
    def adapt(self, examples: Any, y: Iterable[Any] | None = None, *, predict_with: str = "head") -> Predictor:
        """A predictor for the task that `examples` show. It has its own copy of the model.

        Args:
            examples: A folder of class folders, a table with the target column, or a dict from each class to its
                inputs. With `y` it is the inputs alone: files, images, texts, rows or arrays, as suits the run.
            y: Each example's class or value.
            predict_with: The `head` or the `co-learner`.
        """
        with self._adapting:  # A loss that names the learner's own layers is lent the copy's while it runs.
            return predictor_for(Adaptable.of(self), self.inputs, self.describe(), examples, y, predict_with)

    @torch.inference_mode(False)
    def evaluate(
        self,
        tasks: Tasks | Episodes,
        episodes: int = 600,
        *,
        metric: str | MetricFunction | None = None,
        seed: int | None = None,
        inner_steps: int | None = None,
        norm: str | None = None,
        predict_with: str = "head",
        report: Callable[[int], None] | None = None,
        inspect: Callable[[Episodes, Tensor], None] | None = None,
    ) -> Evaluation:
        """The mean score over episodes, with its interval.

        Args:
            tasks: Such as `data.test`, or episodes of your own, all of which are scored.
            episodes: How many to draw from `tasks`.
            metric: In place of the learner's: a name, or a function from one task's `(outputs, targets)` to a number.
            seed: Decides the episodes, in place of the learner's.
            inner_steps: In place of the method's.
            norm: In place of the learner's.
            predict_with: The `head` or the `co-learner`.
            report: Gets the count done so far.
            inspect: Gets each batch of episodes with its `[tasks, queries, ...]` outputs.
        """
        return evaluating.evaluate(
            self,
            tasks,
            episodes,
            metric=metric,
            seed=seed,
            inner_steps=inner_steps,
            norm=norm,
            predict_with=predict_with,
            report=report,
            inspect=inspect,
        )

    def save(self, folder: str | PathLike[str]) -> None:
        """Write a run that `flatshot.load` and the command line can open. The folder must be new or empty."""

        def write() -> None:
            runs.claim(Path(folder))
            runs.write(Path(folder), self.describe(), self.meta_model.state_dict(), self.history)

        ranks.from_first(write, distributed=self.engine.distributed)

    def describe(self) -> dict[str, Any]:
        """All but the weights that it takes to make this learner again, as JSON values."""
        blueprint = blueprint_of(self.model)
        return {
            "model": blueprint and blueprint._asdict(),
            "dtype": str(self.meta_model.first_trainable().dtype).removeprefix("torch."),
            "frozen": [name for name, parameter in self.model.named_parameters() if not parameter.requires_grad],
            **self.meta_model.decisions(),
            "own_co_learner": self._has_own_co_learner,
            "method": self.method.to_json(),
            "imports": self.method.modules(),
            "loss": self.loss.name,
            "targets": self.loss.spec and self.loss.spec.to_json(),
            "metric": self.metric,
            "norm": self.norm,
            "seed": self.seed,
            "engine": self.engine.to_json(),
            "steps_taken": self.steps_taken,
            "episodes_seen": self.episodes_seen,
            "data": self.origin and self.origin.to_json(),
            "trained_classes": self.trained_classes,
        }

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A `state_dict` of format 1, in a checkpoint or a file of the user's, has other names."""
        for name in [name for name in state_dict if name.startswith(prefix)]:
            state_dict[prefix + migrations.learners_name(name.removeprefix(prefix))] = state_dict.pop(name)
        super()._load_from_state_dict(state_dict, prefix, *rest)
