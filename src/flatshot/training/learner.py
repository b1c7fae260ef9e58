"""The learner: a model and a method, ready to train and to evaluate."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from flatshot import methods
from flatshot.backbones.recorded import require_same_features
from flatshot.core import prng, ranks
from flatshot.core.episodes import Episodes, Examples, map_tensors
from flatshot.core.errors import DivergedError, FlatshotError, require_count, require_known, require_rate
from flatshot.core.targets import TargetSpec
from flatshot.datasets import Origin, Tasks
from flatshot.engine import NORMS, Engine, Layout, Loss, LossFunction, Network, Workload, state
from flatshot.engine.runtime.precision import arithmetic
from flatshot.engine.snapshot import Snapshot
from flatshot.methods import Method, Reptile
from flatshot.methods.bilevel import AfterAdapting, Bilevel
from flatshot.methods.meta_model import MetaModel
from flatshot.methods.objectives import Prediction, QueryLoss, to_class_means
from flatshot.methods.outer import MetaBatch, OuterStep
from flatshot.models import CoLearner, blueprint_of, seeded
from flatshot.prediction import Predictor
from flatshot.prediction.adapted import needs_more_outputs, predict_one_by_one
from flatshot.prediction.examples import adapt
from flatshot.storage import runs
from flatshot.training import inspection, optimizers
from flatshot.training.evaluation import Evaluation, equal_batches
from flatshot.training.fitting import Fit, Plan, fit_together
from flatshot.training.scores import METRICS, MetricFunction, as_metric, default_metric, score, without_spare

_EPISODES_INSPECTED = 8


class Learner(nn.Module):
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
            joins it. By default Adam at `outer_lr`, 0.001, and for Reptile plain descent at 1.
        head: The name of the last layer, or `False` if the model has no head and gives features. By default the linear
            layer whose output is the model's, if there is one.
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
        metric: str | None = None,
        norm: str = "support",
        optimizer: Optimizer | optimizers.MakesOptimizer | None = None,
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
        if outer_lr is not None:
            require_rate("outer_lr", outer_lr)
            if optimizer is not None:
                raise FlatshotError("outer_lr is for the default optimiser; set the rate on your own instead")
        self.method = methods.method(method) if isinstance(method, str) else method
        with seeded(prng.root(seed, "assembly")):
            self.assembly = MetaModel(model, self.method, head, co_learner)
        self.loss, self.norm, self.seed, self.engine = Loss(loss).attach(model), norm, seed, engine or Engine()
        self.metric = metric
        self.steps_taken = self.episodes_seen = 0
        self.seconds_trained = 0.0
        self.origin: Origin | None = None
        """The data that `fit` last trained on."""
        self.trained_classes: list[str] = []
        self.history: list[dict[str, Any]] = []
        self._has_own_co_learner, self._has_own_optimizer = co_learner is not None, optimizer is not None
        self._outer_lr = outer_lr
        self._optimizer = None if optimizer is None else optimizers.adopt(optimizer, self, model)
        self._trainable_so_far = [parameter for parameter in self.parameters() if parameter.requires_grad]
        self._modes_at_first = {layer: layer.training for layer in model.modules()}
        if self.engine.distributed:
            self.load_state_dict(ranks.from_first(lambda: {key: each.cpu() for key, each in self.state_dict().items()}))

    @property
    def meta_model(self) -> MetaModel:
        return self.assembly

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
        """The outer optimiser. The default one follows the model if a layer is replaced."""
        if self._optimizer is None:
            reptile = isinstance(self.method.solver, Reptile)
            rate = self._outer_lr if self._outer_lr is not None else 1.0 if reptile else 0.001
            fused = self.device.type in ("cpu", "cuda")
            self._optimizer = (torch.optim.SGD if reptile else torch.optim.Adam)(self.parameters(), rate, fused=fused)
        return self._optimizer

    def _keep_optimizer_whole(self, parameters: dict[str, nn.Parameter]) -> None:
        known = set(map(id, self._trainable_so_far))
        trainable = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        if added := {name: parameter for name, parameter in trainable.items() if id(parameter) not in known}:
            if self._has_own_optimizer:
                optimizers.require_held(self.optimizer, added)
            elif self._optimizer is not None:
                optimizers.follow(self._optimizer, list(parameters.values()))
            self._trainable_so_far = list(trainable.values())

    @property
    def default_schedule(self) -> str:
        if self._has_own_optimizer:
            return "constant"
        return "linear" if isinstance(self.method.solver, Reptile) else "cosine"

    def backward(self, episodes: Episodes) -> Tensor:
        """Add the method's outer direction to each parameter's `.grad`, and return the outer loss."""
        layout, (outer,) = self.outer_step(episodes)
        self.receive(layout, outer)
        return outer.loss

    def outer_step(self, episodes: Episodes) -> tuple[Layout, list[OuterStep]]:
        with arithmetic(self.engine.precision, self.device):
            problem, workload, theta = self.prepare(episodes, training=True, trains=True)
            outer = MetaBatch(problem, workload, self.steps_taken).outer_step(theta)
            self.advance_state(workload, 0, outer)
        return problem.theta, [outer]

    def advance_state(self, workload: Workload, task: int, outer: OuterStep) -> None:
        """Let the layers update what they keep, on one of the workload's tasks, unless the step will be refused."""
        if not outer.is_finite:
            return
        network, inputs = workload.network, workload.inputs
        if network.module is not self.assembly:
            network = dataclasses.replace(network, module=self.assembly, loss=self.loss)

        def forward(examples: Examples) -> None:
            outputs = self.assembly(examples.x, inputs.context, each_layer_once=True)
            if self.loss.is_users_own:  # It may keep state too, or use up what the model has collected for it.
                scores, features = outputs.prediction, outputs.features
                if self.method.head != "linear":
                    scores = to_class_means(features, features, examples, int(examples.y.max()) + 1)
                with Snapshot(self.loss.aliases(), has_contents=False).restored():
                    self.loss(scores, examples, outputs.structured)

        with arithmetic(self.engine.precision, inputs.keys.device):
            state.advance(network, forward, map_tensors(lambda tensor: tensor[task], inputs.support), inputs.keys[task])

    def receive(self, layout: Layout, outer: OuterStep) -> None:
        """The end of `backward`, for a step that may have been found in a population."""
        if not outer.is_finite:
            raise DivergedError(
                f"the loss or its gradient is not finite at step {self.steps_taken + 1}, which was not applied; "
                f"look for NaN in the data, lower inner_lr ({self.method.inner_lr}) or the outer rate, or set clip"
            )
        parameters = dict(self.assembly.named_parameters())
        self._keep_optimizer_whole(parameters)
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
        self.inspect(tasks)
        fit_together([self], self.outer_step, plan, tasks, validate, report)
        return self

    @torch.inference_mode(False)
    def forward(
        self, episodes: Episodes, *, inner_steps: int | None = None, norm: str | None = None, predict_with: str = "head"
    ) -> Tensor:
        """Adapt to each support set, without dropout, and return the `[tasks, queries, ...]` outputs.

        `predict_with="co-learner"` is the paper's CML†.
        """
        return self._after_adapting(episodes, inner_steps, norm, predict_with)

    def _after_adapting(
        self, episodes: Episodes, inner_steps: int | None, norm: str | None, predict_with: str, *, as_loss: bool = False
    ) -> Tensor:
        self.method.require_predictor(predict_with)
        method = self.method if inner_steps is None else dataclasses.replace(self.method, test_steps=inner_steps)
        problem, workload, theta = self.prepare(episodes, training=False, norm=norm)
        prediction = problem.prediction if predict_with == "head" else Prediction("co-learner")
        measure = QueryLoss(prediction) if as_loss else prediction
        return workload.rows(AfterAdapting(problem, method.steps_at_test, measure), theta)[0]

    @torch.inference_mode(False)
    def adapt(self, examples: Any, y: Iterable[Any] | None = None, *, predict_with: str = "head") -> Predictor:
        """A predictor for the task that `examples` show. The learner itself is unchanged.

        `examples` is a folder of class folders, a table with the target column, or a dict from each class to its
        inputs. With `y` it is the inputs alone: files, images, texts, rows or arrays, as suits the run.
        """
        return adapt(self, examples, y, predict_with)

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
        """The mean score on the first `episodes` of `tasks`.

        `metric` replaces the learner's, and may be a function from one task's `(outputs, targets)` to a number.
        `report` gets the count done so far, and `inspect` each batch of episodes with its outputs.
        """
        require_count("episodes", episodes)
        if self.origin and isinstance(tasks, Tasks) and tasks.origin:
            require_same_features(self.origin.inputs, tasks.origin.inputs)
        spec = self.inspect(tasks)
        metric = metric or self.metric or default_metric(self.loss)
        if not callable(metric):
            require_known("metric", metric, METRICS)
        predict: Callable[..., Tensor] = self
        if (ways := getattr(tasks, "ways", None)) and needs_more_outputs(self, ways):
            if metric == "loss" and self.loss.is_users_own:
                raise FlatshotError("more ways than were trained cannot be scored by your own loss; name a metric")
            predict, norm = (
                partial(predict_one_by_one, self),
                norm or ("running" if self.norm == "running" else "support"),
            )
        if isinstance(tasks, Episodes):
            batches, episodes = iter([tasks]), len(tasks)
        else:
            batches = equal_batches(self.placed(tasks), episodes, self.seed if seed is None else seed)

        def outputs_for(batch: Episodes) -> Tensor:
            outputs = predict(batch, inner_steps=inner_steps, norm=norm, predict_with=predict_with)
            return without_spare(outputs, spec, batch, ways)

        scores: list[Tensor] = []
        for batch in batches:
            outputs, wanted = None, slice(episodes - sum(map(len, scores)))
            if metric == "loss" and predict is self:  # The loss may read more of the model's outputs than its logits.
                values = self._after_adapting(batch, inner_steps, norm, predict_with, as_loss=True).cpu().double()
            else:
                outputs = outputs_for(batch)
                values = score(
                    as_metric(self.loss) if metric == "loss" else metric, spec, outputs, self._own(batch).query
                )
            if inspect is not None:
                inspect(batch[wanted], (outputs_for(batch) if outputs is None else outputs)[wanted])
            scores.append(values * (getattr(tasks, "unit", None) or 1) ** 2 if metric == "mse" else values)
            if report is not None:
                report(min(episodes, sum(map(len, scores))))
        return Evaluation(
            metric if isinstance(metric, str) else "score", norm or self.norm, torch.cat(scores)[:episodes]
        )

    def inspect(self, tasks: Tasks | Episodes) -> TargetSpec:
        """What the targets are. The first call decides that, and confirms the head, by running the model."""
        if self.loss.spec is None:
            episodes = tasks if isinstance(tasks, Episodes) else self.placed(tasks).sample(_EPISODES_INSPECTED)
            with torch.inference_mode(False), torch.enable_grad(), arithmetic("full", self.device):
                network = self.network(training=False)
                self.loss.spec = inspection.inspect(network, self.method, self._own(episodes), self._modes_at_first)
            self._modes_at_first = {}
        return self.loss.spec_for(tasks.support_y if isinstance(tasks, Episodes) else None)

    def network(self, *, training: bool, norm: str | None = None) -> Network:
        return Network(self.assembly, self.loss, norm or self.norm, training, self.assembly.frozen_norms)

    def _own(self, episodes: Episodes) -> Episodes:
        """On the learner's device, in its dtype, and apart from any graph that made them."""
        like = self._like
        episodes.require_real_examples()
        return episodes.to(like.device, like.dtype).detach()

    def prepare(
        self,
        episodes: Episodes,
        *,
        training: bool,
        norm: str | None = None,
        differentiated: bool = False,
        trains: bool = False,
        members: Sequence["Learner"] = (),
    ) -> tuple[Bilevel, Workload, Tensor]:
        """The method's equations for this model, the engine made ready for `episodes`, and the present θ.

        Outside `training`, say if the result will be `differentiated`. If it `trains` the model, a gradient that
        would be lost is refused. The `members` of a population each get an equal run of the episodes, and a row of θ.
        """
        if not isinstance(episodes, Episodes):
            raise FlatshotError(f"expected flatshot.Episodes, not a {type(episodes).__name__}; tasks have .sample(n)")
        if trains and episodes.requires_grad:
            raise FlatshotError(
                "the episodes require a gradient, which would not be given; make whatever computed them a part of the "
                "model, or detach them"
            )
        like, learners = self._like, members or [self]
        episodes, each = self._own(episodes), len(episodes) // len(learners)
        self.inspect(episodes)
        problem = Bilevel.of(self.assembly, self.method, 0 if self.method.head == "linear" else episodes.count_ways())
        streams = torch.tensor([prng.root(learner.seed, "dropout", learner.steps_taken) for learner in learners])
        network = self.network(training=training, norm=norm)
        networks = [member.network(training=training) for member in members] or [network]
        state.shorten_embeddings([layer for each in networks for layer in each.layers])
        workload = self.engine.prepare(
            network,
            problem.partition,
            episodes,
            prng.derive(streams[:, None], torch.arange(each)).flatten().to(like.device),
            inner_loss=problem.first_loss,
            second_order=(training or differentiated) and self.method.is_second_order,
            trains=trains,
            members=torch.arange(len(episodes), device=like.device) // each if members else None,
        )
        with torch.no_grad():
            rows = [problem.flatten(each.tensors) for each in networks]
            return problem, workload, torch.stack(rows) if members else rows[0]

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
            "head_is_confirmed": self.assembly.head_is_confirmed,
            "frozen_norms": list(self.assembly.frozen_norms),
            "own_co_learner": self._has_own_co_learner,
            "method": self.method.to_json(),
            "loss": self.loss.name,
            "targets": self.loss.spec and self.loss.spec.to_json(),
            "metric": self.metric,
            "norm": self.norm,
            "seed": self.seed,
            "engine": self.engine.to_json(),
            "steps_taken": self.steps_taken,
            "episodes_seen": self.episodes_seen,
            "data": self.origin and dataclasses.asdict(self.origin),
            "trained_classes": self.trained_classes,
        }
