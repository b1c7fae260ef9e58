"""The learner: a model and a method, ready to train and to evaluate."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from flatshot import keyed, methods, ranks, runs
from flatshot.backbones.recorded import require_same_features
from flatshot.datasets.tasks import Origin, Tasks
from flatshot.engine import NORMS, Engine, Layout, Loss, LossFunction, Network, Workload
from flatshot.episodes import Episodes
from flatshot.errors import DivergedError, FlatshotError, require_count, require_known, require_rate
from flatshot.evaluation import Evaluation, equal_batches, score
from flatshot.fitting import Fit, Plan, fit_together
from flatshot.methods import Method, Reptile
from flatshot.methods.assembly import Assembly
from flatshot.methods.bilevel import AfterAdapting, Bilevel
from flatshot.methods.measures import Prediction
from flatshot.methods.outer import MetaBatch, OuterStep
from flatshot.models import CoLearner, blueprint_of, seeded
from flatshot.prediction import Predictor
from flatshot.prediction.adapted import needs_more_outputs, predict_one_by_one
from flatshot.prediction.examples import adapt


class Learner(nn.Module):
    """Meta-trains `model`, in place, on its own device and in its own dtype.

    Args:
        model: Any module. Every trainable parameter is meta-learned.
        method: A name, or the result of `flatshot.method`.
        loss: `(outputs, targets)` of one task to their mean loss. By default cross-entropy for integer targets and
            mean squared error for floating-point ones.
        norm: Where batch norm gets its statistics: the `support` set, each set its own (`transductive`), or the stored
            `running` ones.
        optimizer: The outer optimiser, or a function from parameters to one. Whatever the method adds to the model
            joins it. By default Adam at `outer_lr`, 0.001, and for Reptile plain descent at 1.
        head: The name of the layer that gives the outputs, if it is not the last linear one.
        co_learner: Replaces the method's default co-learner.
        seed: Decides episodes, dropout masks and the first weights of what the method adds.
        engine: How to compute. The default is the fastest exact way.
    """

    def __init__(
        self,
        model: nn.Module,
        method: Method | str = "dgs-maml",
        *,
        loss: LossFunction | None = None,
        norm: str = "support",
        optimizer: Optimizer | Callable[[Iterable[nn.Parameter]], Optimizer] | None = None,
        outer_lr: float | None = None,
        head: str | None = None,
        co_learner: CoLearner | None = None,
        seed: int = 0,
        engine: Engine | None = None,
    ) -> None:
        super().__init__()
        require_known("norm", norm, NORMS)
        require_count("seed", seed, minimum=0)
        if outer_lr is not None:
            require_rate("outer_lr", outer_lr)
            if optimizer is not None:
                raise FlatshotError("outer_lr is for the default optimiser; set the rate on your own instead")
        self.method = methods.method(method) if isinstance(method, str) else method
        with seeded(keyed.root(seed, "assembly")):
            self.assembly = Assembly(model, self.method, head, co_learner)
        self.loss, self.norm, self.seed, self.engine = Loss(loss), norm, seed, engine or Engine()
        self.steps_taken = self.episodes_seen = 0
        self.seconds_trained = 0.0
        self.origin: Origin | None = None
        """The data that `fit` last trained on."""
        self.trained_classes: list[str] = []
        self.history: list[dict[str, Any]] = []
        self._has_own_co_learner, self._has_own_optimizer = co_learner is not None, optimizer is not None
        self._outer_lr = outer_lr
        self._optimizer = None if optimizer is None else self._adopt(optimizer)
        if self.engine.distributed:
            self.load_state_dict(ranks.from_first(lambda: {key: each.cpu() for key, each in self.state_dict().items()}))

    @property
    def model(self) -> nn.Module:
        return self.assembly.model

    @property
    def co_learner(self) -> nn.Module | None:
        return self.assembly.co_learner

    @property
    def device(self) -> torch.device:
        return self._like.device

    @property
    def optimizer(self) -> Optimizer:
        if self._optimizer is None:
            reptile = isinstance(self.method.solver, Reptile)
            rate = self._outer_lr if self._outer_lr is not None else 1.0 if reptile else 0.001
            fused = self.device.type in ("cpu", "cuda")
            self._optimizer = (torch.optim.SGD if reptile else torch.optim.Adam)(self.parameters(), rate, fused=fused)
        return self._optimizer

    def _adopt(self, optimizer: Optimizer | Callable[[Iterable[nn.Parameter]], Optimizer]) -> Optimizer:
        if not isinstance(optimizer, Optimizer):
            if not callable(optimizer):
                raise FlatshotError(f"optimizer must be one, or a function that makes one, not {optimizer!r}")
            return optimizer(self.parameters())
        held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if held.isdisjoint(self.model.parameters()):
            raise FlatshotError("the optimiser holds none of this model's parameters")
        held.update(self.model.parameters())
        if added := [(name, parameter) for name, parameter in self.named_parameters() if parameter not in held]:
            named = "param_names" in optimizer.param_groups[0]
            optimizer.add_param_group({"params": added if named else [parameter for _, parameter in added]})
        return optimizer

    @property
    def default_schedule(self) -> str:
        if self._has_own_optimizer:
            return "constant"
        return "linear" if isinstance(self.method.solver, Reptile) else "cosine"

    def backward(self, episodes: Episodes) -> Tensor:
        """Add the method's outer direction to each parameter's `.grad`, and return the outer loss."""
        layout, (outer,) = self._outer_step(episodes)
        self.receive(layout, outer)
        return outer.loss

    def _outer_step(self, episodes: Episodes) -> tuple[Layout, list[OuterStep]]:
        problem, workload, theta = self.prepare(episodes, training=True)
        return problem.theta, [MetaBatch(problem, workload, self.steps_taken).outer_step(theta)]

    def receive(self, layout: Layout, outer: OuterStep) -> None:
        """The end of `backward`, for a step that may have been found in a population."""
        if not math.isfinite(outer.loss + outer.direction.sum()):
            raise DivergedError(
                f"the loss or its gradient is not finite at step {self.steps_taken + 1}, which was not applied; "
                f"look for NaN in the data, lower inner_lr ({self.method.inner_lr}) or the outer rate, or set clip"
            )
        parameters = dict(self.assembly.named_parameters())
        for name, piece in layout.unflatten(outer.direction).items():
            if (parameter := parameters[name]).grad is None:
                parameter.grad = torch.empty_like(parameter).copy_(piece)
            else:
                parameter.grad += piece
        if self.assembly.moments is not None:
            self.assembly.moments += outer.moments_change
        self.steps_taken += 1

    def step(self, episodes: Episodes) -> Tensor:
        """One outer step: clear the gradients, `backward`, and the optimiser."""
        self.zero_grad()
        loss = self.backward(episodes)
        self.optimizer.step()
        return loss

    def outer_loss(self, episodes: Episodes) -> Tensor:
        """F(θ), with the dropout masks that the next `backward` will use."""
        problem, workload, theta = self.prepare(episodes, training=True)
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
        """Take `steps` outer steps on fresh episodes, and end on the weights that did best on `validate`.

        `schedule` is `cosine`, `linear`, `constant` or a PyTorch scheduler. By default the outer rate follows a cosine
        (Reptile's a line), and the rate of your own optimiser is left alone. With `average`, the weights that are
        validated and kept are a moving average over about that many steps. With a folder for `checkpoints`, the same
        call goes on from where an earlier one stopped.
        """
        plan = Plan(steps, meta_batch, schedule, validate_every, validation_episodes, checkpoints, average)
        fit_together([self], self._outer_step, plan, tasks, validate, report)
        return self

    @torch.inference_mode(False)
    def forward(
        self, episodes: Episodes, *, inner_steps: int | None = None, norm: str | None = None, predict_with: str = "head"
    ) -> Tensor:
        """Adapt to each support set, without dropout, and return the `[tasks, queries, ...]` outputs.

        `predict_with="co-learner"` is the paper's CML†.
        """
        self.method.require_predictor(predict_with)
        method = self.method if inner_steps is None else dataclasses.replace(self.method, test_steps=inner_steps)
        problem, workload, theta = self.prepare(episodes, training=False, norm=norm)
        prediction = problem.prediction if predict_with == "head" else Prediction("co-learner")
        return workload.rows(AfterAdapting(problem, method.steps_at_test, prediction), theta)[0]

    @torch.inference_mode(False)
    def adapt(self, examples: Any, y: Iterable[Any] | None = None, *, predict_with: str = "head") -> Predictor:
        """A predictor for the task that `examples` show. The learner itself is unchanged.

        `examples` is a folder of class folders, a table with the target column, or a dict from each class to its
        inputs. With `y` it is the inputs alone: files, images, texts, rows or arrays, as suits the run.
        """
        return adapt(self, examples, y, predict_with)

    def evaluate(
        self,
        tasks: Tasks | Episodes,
        episodes: int = 600,
        *,
        seed: int | None = None,
        inner_steps: int | None = None,
        norm: str | None = None,
        predict_with: str = "head",
        report: Callable[[int], None] | None = None,
        inspect: Callable[[Episodes, Tensor], None] | None = None,
    ) -> Evaluation:
        """Accuracy or mean squared error on the first `episodes` of `tasks`.

        `report` gets the count done so far, and `inspect` each batch of episodes with its outputs.
        """
        require_count("episodes", episodes)
        if self.origin and isinstance(tasks, Tasks) and tasks.origin:
            require_same_features(self.origin.inputs, tasks.origin.inputs)
        predict: Callable[..., Tensor] = self
        if (ways := getattr(tasks, "ways", None)) and needs_more_outputs(self, ways):
            predict, norm = (
                partial(predict_one_by_one, self),
                norm or ("running" if self.norm == "running" else "support"),
            )
        if isinstance(tasks, Episodes):
            batches, episodes = iter([tasks]), len(tasks)
        else:
            batches = equal_batches(self.placed(tasks), episodes, self.seed if seed is None else seed)
        scores: list[Tensor] = []
        for batch in batches:
            predictions = predict(batch, inner_steps=inner_steps, norm=norm, predict_with=predict_with)
            if ways is not None and predictions.ndim == 3:
                predictions = predictions[..., :ways]
            metric, values = score(predictions, batch.to(predictions.device, predictions.dtype).query, self.loss)
            if inspect is not None:
                wanted = slice(episodes - sum(map(len, scores)))
                inspect(batch[wanted], predictions[wanted])
            scores.append(values * (getattr(tasks, "unit", None) or 1) ** 2)
            if report is not None:
                report(min(episodes, sum(map(len, scores))))
        return Evaluation(metric, norm or self.norm, torch.cat(scores)[:episodes])

    def prepare(
        self,
        episodes: Episodes,
        *,
        training: bool,
        norm: str | None = None,
        differentiated: bool = False,
        members: Sequence["Learner"] = (),
    ) -> tuple[Bilevel, Workload, Tensor]:
        """The method's equations for this model, the engine made ready for `episodes`, and the present θ.

        Outside `training`, say if the result will be `differentiated`. The `members` of a population each get an equal
        run of the episodes, and a row of θ.
        """
        if not isinstance(episodes, Episodes):
            raise FlatshotError(f"expected flatshot.Episodes, not a {type(episodes).__name__}; tasks have .sample(n)")
        like, learners = self._like, members or [self]
        episodes, each = episodes.to(like.device, like.dtype), len(episodes) // len(learners)
        episodes.require_real_examples()
        problem = Bilevel.of(self.assembly, self.method, 0 if self.method.head == "linear" else episodes.count_ways())
        streams = torch.tensor([keyed.root(learner.seed, "dropout", learner.steps_taken) for learner in learners])
        network = Network(self.assembly, self.loss, norm or self.norm, training)
        workload = self.engine.prepare(
            network,
            problem.partition,
            episodes,
            keyed.derive(streams[:, None], torch.arange(each)).flatten().to(like.device),
            inner_loss=problem.first_loss,
            second_order=(training or differentiated) and self.method.is_second_order,
            members=torch.arange(len(episodes), device=like.device) // each if members else None,
        )
        with torch.no_grad():
            rows = [problem.flatten(dataclasses.replace(network, module=member.assembly).tensors) for member in members]
            return problem, workload, torch.stack(rows) if members else problem.flatten(network.tensors)

    @property
    def _like(self) -> Tensor:
        return self.assembly.first_trainable()

    def placed(self, tasks: Tasks) -> Tasks:
        """The tasks, on the learner's device."""
        if not isinstance(tasks, Tasks):
            raise FlatshotError(f"expected tasks such as data.train or data.test, not a {type(tasks).__name__}")
        return tasks if tasks.device == self.device else tasks.to(self.device)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write a run that `flatshot.load` and the command line can open. The folder must be new or empty."""

        def write() -> None:
            runs.claim(Path(folder))
            runs.write(Path(folder), self.describe(), self.assembly.state_dict(), self.history)

        ranks.from_first(write, distributed=self.engine.distributed)

    def describe(self) -> dict[str, Any]:
        """All but the weights that it takes to make this learner again, as JSON values."""
        blueprint = blueprint_of(self.model)
        return {
            "model": blueprint and blueprint._asdict(),
            "dtype": str(self._like.dtype).removeprefix("torch."),
            "frozen": [name for name, parameter in self.model.named_parameters() if not parameter.requires_grad],
            "head": self.assembly.head_name,
            "own_co_learner": self._has_own_co_learner,
            "method": self.method.to_json(),
            "loss": self.loss.name,
            "norm": self.norm,
            "seed": self.seed,
            "engine": self.engine.to_json(),
            "steps_taken": self.steps_taken,
            "episodes_seen": self.episodes_seen,
            "data": self.origin and dataclasses.asdict(self.origin),
            "trained_classes": self.trained_classes,
        }
