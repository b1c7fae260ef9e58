"""The user's model, together with whatever a method adds to it."""

import itertools
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from flatshot.core.episodes import Nested
from flatshot.core.errors import FlatshotError, require_known
from flatshot.engine import Layout, Network, call
from flatshot.engine.losses import Structured
from flatshot.engine.network import is_tracking_norm
from flatshot.methods.context import is_norm
from flatshot.methods.graph import GraphReader
from flatshot.methods.method import IN_LOOP, IN_TASK, OUTSIDE, Method
from flatshot.methods.part_tensors import AnyPart, PartTensors
from flatshot.methods.parts import Setup
from flatshot.methods.sections import Sections, in_models_names
from flatshot.models import CoLearner, co_learner_for, is_built_in

HEAD_ADVICE = "name the layer that gives the model's outputs with head="
_LOOP_PARTS = tuple(f"parts.{role}." for role in IN_LOOP)


class Outputs(NamedTuple):
    prediction: Tensor
    features: Tensor | None = None
    """The head's input."""
    co_prediction: Tensor | None = None
    structured: Structured | None = None


class MetaModel(nn.Module):
    """Owns the model, the co-learner, the context, the graph reader, each step's norms and the parts' tensors."""

    def __init__(
        self, model: nn.Module, method: Method, head: str | Literal[False] | None, co_learner: CoLearner | None
    ) -> None:
        super().__init__()
        check_model(model)
        self.parts = nn.ModuleDict()  # First, since a checkpoint's optimiser knows parameters by their order.
        self.model = model
        self.head_name = _find_head(model, head)
        self.head_is_confirmed = head is not None or is_built_in(model)
        """Until the model has run, the head is only its last linear layer."""
        frozen = {id(layer.running_mean) for layer in model.modules() if is_tracking_norm(layer) and not layer.training}
        self.frozen_norms = tuple(name for name, buffer in self.named_buffers() if id(buffer) in frozen)
        """The stored means of the norms that keep their statistics, whatever the mode."""
        self.resting_at_first: tuple[str, ...] | None = tuple(
            name for name, layer in model.named_modules() if not layer.training
        )
        """The layers that came in `eval()` mode, until the model has run and shown which norms that freezes."""
        self.uses_head = method.needs_classes or any(part.reads_features for part in method.parts.values())
        self.users_parts = tuple(part for role in IN_TASK if not (part := method.parts[role]).is_built_in)
        """With these among its attributes the engine knows that a task runs the user's Python, and follows that."""
        self.co_learner = self.co_reads = None
        if method.co_learner is not None:
            self.co_learner, self.co_reads = co_learner or co_learner_for(model) or self._linear_co_learner()
            require_known("layer", self.co_reads, dict(model.named_modules()))
        elif co_learner is not None:
            raise FlatshotError(f"a co-learner was given, but {method.name} has none; add co_learner=γ to the method")
        self.context = method.adapts.context_for(model)
        self.reader = GraphReader(model, method) if method.subgraphs or method.scales_features else None
        self.step_norms = None
        if method.step_norms and (norms := [self.get_parameter(name).detach().flatten() for name in self.norm_names()]):
            self.step_norms = nn.Parameter(torch.cat(norms).repeat(method.inner_steps - 1, 1))
        for role in (*IN_TASK, *IN_LOOP, *OUTSIDE):  # Those outside see the tensors of the others.
            if (part := method.parts[role]).has_tensors:
                self.parts[role] = PartTensors(part, self.setup_for(role, method))
        for addition in (self.co_learner, self.context, self.reader, self.parts):
            if addition is not None:
                addition.to(self.first_trainable())

    @classmethod
    def of(cls, network: Network) -> Self:
        assert isinstance(network.module, cls)
        return network.module

    def decisions(self) -> dict[str, Any]:
        """What running the model has settled, as a run keeps it."""
        norms = list(self.frozen_norms)
        return {"head": self.head_name, "head_is_confirmed": self.head_is_confirmed, "frozen_norms": norms}

    def restore_decisions(self, saved: Mapping[str, Any]) -> None:
        self.head_is_confirmed, self.frozen_norms = saved["head_is_confirmed"], tuple(saved["frozen_norms"])

    def first_trainable(self) -> Tensor:
        """Its device and dtype are everyone's."""
        for parameter in self.model.parameters():
            if parameter.requires_grad:
                return parameter
        raise FlatshotError("the model has no trainable parameter")

    @property
    def head(self) -> nn.Module:
        if self.head_name is None:
            raise FlatshotError(
                f"this method needs a head, and no linear layer gives the model's outputs; {HEAD_ADVICE}"
            )
        return self.model.get_submodule(self.head_name)

    def linear_head(self) -> nn.Linear:
        if not isinstance(head := self.head, nn.Linear):
            raise FlatshotError(f"the head must be an nn.Linear for this method, not a {type(head).__name__}")
        return head

    def _linear_co_learner(self) -> CoLearner:
        head = self.linear_head()
        assert self.head_name is not None
        return CoLearner(nn.Linear(head.in_features, head.out_features), self.head_name)

    def names_in(self, *layers: nn.Module | None) -> list[str]:
        """The trainable parameters of `layers`, each once and under its first name."""
        wanted = {id(parameter) for layer in layers if layer is not None for parameter in layer.parameters()}
        return [name for name, each in self.named_parameters() if each.requires_grad and id(each) in wanted]

    def norm_names(self) -> list[str]:
        return self.names_in(*filter(is_norm, self.model.modules()))

    def adapted_names(self, method: Method) -> list[str]:
        """What the inner loop changes. `task_made_names` come last, unless the head `keeps_its_place`."""
        if method.is_metric:
            return []
        parameters = _Parameters(self)
        chosen = set(method.adapts.select(parameters))
        for name in sorted(chosen - set(parameters.all)):
            require_known("trainable parameter", name, parameters.all)
        if method.step_norms:
            chosen -= set(parameters.norms)
        names = [f"model.{name}" for name in parameters.all if name in chosen]
        if method.co_mode.adapts:
            names += self.names_in(self.co_learner)
        made = self.task_made_names(method)
        names = [name for name in names if method.head.keeps_its_place or name not in made]
        names += [name for name in made if name not in names]
        if not names:
            raise FlatshotError(f"{method.name} adapts the {method.adapts.kind}, which has no trainable parameter here")
        return names

    def task_made_names(self, method: Method) -> list[str]:
        """What each task starts afresh: the context, from zero, and then the head, from the support set."""
        names = ["context.vector"] if self.context is not None else []
        if method.starts_head:
            head = self.linear_head()
            own = {id(parameter): name for name, parameter in self.named_parameters()}
            if head.bias is None:
                raise FlatshotError("a head that starts from the support set needs a bias")
            names += [own[id(head.weight)], own[id(head.bias)]]
        return names

    def sections(self, method: Method) -> Sections:
        trainable = {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}
        tensors: dict[str, Tensor] = dict(trainable)
        adapted, made = self.adapted_names(method), self.task_made_names(method)
        if made:
            tensors |= dict(self.named_parameters()) | dict(self.named_buffers())
        norms = self.norm_names() if self.step_norms is not None else []
        of_steps = ["step_norms"] * ("step_norms" in trainable)
        in_loop = [name for name in trainable if name.startswith(_LOOP_PARTS)]
        taken = {*adapted, *norms, *of_steps, *in_loop}
        shared = norms + [name for name in trainable if name not in taken]
        if self.step_norms is not None and self.step_norms.shape[1] != Layout.of(tensors, norms).size:
            raise FlatshotError(
                f"the model's trainable norms have changed, and {method.name} keeps values for each of the earlier "
                "ones; make a new Learner"
            )
        groups = [name for name in adapted if name not in made], shared, of_steps, in_loop, adapted, made
        return Sections(*(Layout.of(tensors, names) for names in groups))

    def setup_for(self, role: str, method: Method, sections: Sections | None = None, ways: int = 0) -> Setup:
        """What the part in this role sees. With `ways`, once the head is resized to that many classes."""
        sections = sections or self.sections(method)
        head = None if self.head_name is None else self.head
        sizes = (head.in_features, ways or head.out_features) if isinstance(head, nn.Linear) else None
        weights = sections.adapted_for(ways)
        if role in OUTSIDE:
            weights = sections.movable if role == "outer" else sections.theta
        return Setup(in_models_names(weights), sizes, method.inner_lr, method.inner_steps)

    def lend(self, role: str, part: AnyPart, tensors: Mapping[str, Tensor], *rows: int) -> AnyPart:
        """`part`, with its own among `tensors`, and with a copy of its state for each of the `rows`."""
        return self.tensors_of(role).lend(part, f"parts.{role}", tensors, *rows) if part.has_tensors else part

    def tensors_of(self, role: str) -> PartTensors:
        own = self.parts[role]
        assert isinstance(own, PartTensors)
        return own

    @property
    def has_learned_layers(self) -> bool:
        """Whether any part has built a module."""
        return any(isinstance(own.learned, nn.Module) for own in self.parts.values())

    @contextmanager
    def bare(self) -> Iterator[None]:
        """Within this a pass leaves out all that depends on which layer is the head."""
        before, self.uses_head, self.co_reads = (self.uses_head, self.co_reads), False, None
        try:
            yield
        finally:
            self.uses_head, self.co_reads = before

    def forward(self, x: Nested, context: Nested, *, each_layer_once: bool = False) -> Outputs:
        watched = {self.co_reads, self.head_name if self.uses_head else None, self.context and self.context.site}
        calls: dict[str, list[tuple[Tensor, Any, int]]] = {name: [] for name in watched if isinstance(name, str)}
        with ExitStack() as hooks:
            for name, seen in calls.items():
                layer = self.model.get_submodule(name)
                hooks.enter_context(
                    layer.register_forward_hook(lambda _, x, y, seen=seen: seen.append((x[0], y, _writes_to(y))))
                )
            if (steer := self.context) is not None:
                site = self.model.get_submodule(steer.site)
                hooks.enter_context(site.register_forward_hook(lambda _, x, y: steer(y)))
            prediction, structured = self._call(x, context)
        for name, seen in calls.items():
            if not seen:
                raise FlatshotError(f"layer {name!r} never runs in the model's forward pass; {HEAD_ADVICE}")

        features = co_prediction = None
        if self.uses_head:
            features = (prediction if self.head_name is None else calls[self.head_name][-1][0]).flatten(1)
        if self.co_learner is not None and self.co_reads is not None:
            read, written, writes = calls[self.co_reads][-1]
            ends_there = written is prediction and writes == _writes_to(prediction) >= 0
            co_prediction = self.co_learner(read)
            if self.co_reads == self.head_name and not ends_there and not each_layer_once:
                co_prediction = self._finish(x, context, co_prediction, len(calls[self.co_reads]))
        return Outputs(prediction, features, co_prediction, structured)

    def _call(self, x: Nested, context: Nested) -> tuple[Tensor, Structured | None]:
        outputs = (call if self.reader is None else self.reader.read)(self.model, x, context)
        if isinstance(outputs, MutableMapping) and isinstance(outputs.get("logits"), Tensor):
            return outputs["logits"], Structured(outputs)
        if not isinstance(outputs, Tensor):
            raise FlatshotError(
                f"the model must return a tensor, or a dict with logits, not a {type(outputs).__name__}"
            )
        return outputs, None

    def _finish(self, x: Nested, context: Nested, in_place_of_head: Tensor, head_calls: int) -> Tensor:
        """Put the co-learner's output through whatever the model does after its head, such as a log-softmax."""
        count = itertools.count(1)
        with self.head.register_forward_hook(lambda *_: in_place_of_head if next(count) == head_calls else None):
            return self._call(x, context)[0]


class _Parameters:
    def __init__(self, meta_model: MetaModel) -> None:
        self._meta_model = meta_model
        self.all = self._in(meta_model.model)

    @property
    def head(self) -> list[str]:
        return self._in(self._meta_model.head)

    @property
    def norms(self) -> list[str]:
        return self._in(*filter(is_norm, self._meta_model.model.modules()))

    def _in(self, *layers: nn.Module) -> list[str]:
        return [name.removeprefix("model.") for name in self._meta_model.names_in(*layers)]


def _writes_to(output: Any) -> int:
    """How many in-place operations it has had, or −1 if that is not counted."""
    return output._version if isinstance(output, Tensor) and not output.is_inference() else -1


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise FlatshotError(f"the model must be an instance of nn.Module, not {model!r:.80}")
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise FlatshotError(f"parameter {name!r} is lazy; run the model once on real input first")
    kinds = {(p.dtype, p.device): name for name, p in model.named_parameters() if p.requires_grad}
    if len(kinds) > 1:
        raise FlatshotError(
            f"trainable parameters must share a dtype and a device: {' and '.join(kinds.values())} differ"
        )


def _find_head(model: nn.Module, name: str | Literal[False] | None) -> str | None:
    layers = dict(model.named_modules())
    if name is False:
        return None
    if name is not None:
        require_known("layer", name, layers)
        return name
    return next((name for name, layer in reversed(layers.items()) if isinstance(layer, nn.Linear)), None)
