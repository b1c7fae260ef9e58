"""A module as a pure function of its weights, its inputs and a random key."""

import inspect
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from traceback import walk_tb
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from flatshot.core.episodes import Episodes, Examples, Nested, map_tensors
from flatshot.core.errors import UnsupportedModuleError, require_known
from flatshot.core.torch_internals import AnyBatchNorm, BatchOrInstanceNorm
from flatshot.engine import stock
from flatshot.engine.kernels.norms import NORMS, Statistics
from flatshot.engine.kernels.stand_ins import StandIns, Swap
from flatshot.engine.losses import Loss, Structured
from flatshot.engine.randomness import KeyedRandomness
from flatshot.engine.runtime.switches import unfused_attention, unfused_recurrence
from flatshot.engine.snapshot import Snapshot, own_state

# Frozen parameters may be state that a layer writes to. Such ones are small, and a frozen base is not worth copying.
_FROZEN_BYTES_COPIED = 32 * 2**20
# The numbers of a task's random streams. Methods have those between.
_SUPPORT, _QUERY, _PARTS, _LOSSES = 0, 1, 15, 16


@dataclass(frozen=True)
class Network:
    module: nn.Module
    loss: Loss
    norm: str
    training: bool
    """False turns dropout off; true leaves each layer in the mode that the user set."""
    frozen_norms: Collection[str] = ()
    """The names of the stored means that are used whatever `norm` is."""
    is_stock: bool = False
    """Whether it is known to run none of the user's Python, and so to write to nothing."""
    fused: bool = False
    folded: bool = False
    """Whether a fused first block is left in operators that kernels are chosen for."""
    autocast: torch.dtype | None = None
    keys_each_draw: bool = True
    """False is faster, for a pass whose random values do not matter."""

    def __post_init__(self) -> None:
        require_known("norm", self.norm, NORMS)

    def but(self, **changes: Any) -> "Network":
        """As `dataclasses.replace` for the same module, without finding its layers and tensors again."""
        changed = object.__new__(Network)
        vars(changed).update(vars(self), _copied=self._copied, **changes)
        return changed

    def stock_settings(self) -> Hashable | None:
        """All that the module and the loss compute with but for `tensors`, or `None` if that cannot be known."""
        has_tensors = next(self.loss.buffers(), None) is not None
        return None if has_tensors else stock.settings_of([*self.layers, *self.loss.modules()])

    @cached_property
    def layers(self) -> list[nn.Module]:
        return list(self.module.modules())

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Every parameter and buffer once, under its first name."""
        return dict(itertools.chain(self.module.named_parameters(), self.module.named_buffers()))

    @cached_property
    def tracking_norms(self) -> list[BatchOrInstanceNorm]:
        return list(filter(is_tracking_norm, self.layers))

    @cached_property
    def has_batch_norms(self) -> bool:
        return any(isinstance(layer, AnyBatchNorm) for layer in self.layers)

    @cached_property
    def embeddings(self) -> list[nn.Embedding | nn.EmbeddingBag]:
        return [layer for layer in self.layers if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]

    @cached_property
    def _copied(self) -> tuple[list[int], list[int]]:
        """The ids of the tensors that a pass may write to: the state, and the trainable ones."""
        frozen = sorted((own for own in self.module.parameters() if not own.requires_grad), key=lambda own: own.nbytes)
        totals = itertools.accumulate(own.nbytes for own in frozen)
        small = (own for own, total in zip(frozen, totals, strict=True) if total <= _FROZEN_BYTES_COPIED)
        trainable = (own for own in self.tensors.values() if own.requires_grad)
        return [*map(id, (*self.module.buffers(), *small))], [*map(id, trainable)]

    @contextmanager
    def using(
        self, tensors: Mapping[str, Tensor], statistics: Statistics, key: Tensor, stream: int = 0
    ) -> Iterator[None]:
        """Within this, the module computes with `tensors`. Whatever it writes to itself is dropped afterwards."""
        replacements = {id(own): tensors[name] for name, own in self.tensors.items()}
        if not self.is_stock:
            state, trainable = ([replacements[own] for own in ids] for ids in self._copied)
            copies = Swap(_copies, _copies).run(state, trainable)  # One call on a tape, where each takes long.
            replacements |= zip(itertools.chain(*self._copied), copies, strict=True)
        statistics.names = {id(replacements[id(own)]): name for name, own in self.tensors.items()}
        states = {layer: self._state_of(layer, replacements) for layer in self.layers}
        with self.running(Snapshot(states, has_contents=not self.is_stock), statistics, key, stream):
            yield

    @contextmanager
    def running(self, snapshot: Snapshot, statistics: Statistics, key: Tensor, stream: int = 0) -> Iterator[None]:
        """Within this the layers are as in `snapshot`, and PyTorch is repeatable and twice differentiable."""
        statistics.frozen = self.frozen_norms
        with ExitStack() as stack:
            stack.enter_context(unfused_attention)
            if any(isinstance(layer, nn.RNNBase) for layer in self.layers):
                stack.enter_context(unfused_recurrence)
            if self.autocast is not None:
                stack.enter_context(torch.autocast(key.device.type, self.autocast, cache_enabled=False))
            stack.enter_context(StandIns(statistics, self.fused, self.folded))
            if self.keys_each_draw:
                stack.enter_context(KeyedRandomness(key, stream))
            stack.enter_context(snapshot.restored())
            try:
                yield
            except UnsupportedModuleError as error:
                raise UnsupportedModuleError(f"{self.describe(self.culprit(error))} {error}") from None

    def running_method(self, key: Tensor) -> AbstractContextManager[None]:
        """For a method's own code: within this it is repeatable and twice differentiable, as the model is."""
        return self.but(autocast=None).running(Snapshot({}), _OwnStatistics(), key, _PARTS)

    def _state_of(self, layer: nn.Module, replacements: dict[int, Tensor]) -> dict[str, Any]:
        state = dict(layer.__dict__) if self.is_stock else own_state(layer)
        for slots in ("_parameters", "_buffers"):
            state[slots] = {name: replacements.get(id(own)) for name, own in state[slots].items()}
        state["training"] = self.training and layer.training
        if isinstance(layer, AnyBatchNorm):
            # PyTorch's own would only count batches in training, but a subclass may compute otherwise.
            is_pytorchs = type(layer).forward.__module__.startswith("torch.")
            state["training"] &= not (is_pytorchs or self.norm == "running" or self.is_frozen(layer))
        return state

    def is_frozen(self, norm: BatchOrInstanceNorm) -> bool:
        return any(self.tensors.get(name) is norm.running_mean for name in self.frozen_norms if name in self.tensors)

    def culprit(self, error: BaseException) -> nn.Module:
        """The innermost layer that was running when `error` was raised."""
        layers = {id(layer) for layer in self.module.modules()}
        running = [frame.f_locals.get("self") for frame, _ in walk_tb(error.__traceback__)]
        return next((layer for layer in reversed(running) if id(layer) in layers and layer is not None), self.module)

    def describe(self, layer: nn.Module) -> str:
        if layer is self.loss:
            return "the loss"
        name = next((name for name, candidate in self.module.named_modules() if candidate is layer), None)
        where = "a layer of the method" if name is None else f"layer {name or 'model'!r}"
        return f"{where} ({type(layer).__name__})"


class Task:
    """One task at given weights. Its passes run when first read, so an objective pays only for what it uses."""

    def __init__(
        self,
        network: Network,
        tensors: Mapping[str, Tensor],
        support: Examples,
        query: Examples,
        context: Nested,
        key: Tensor,
    ) -> None:
        self.tensors, self.key = tensors, key
        self.support, self.query = _fill_padding(support), _fill_padding(query)
        self.network, self._context = network, context
        self.support_statistics = Statistics(network.norm, self.support.mask)
        self._after: dict[int, tuple[Snapshot, dict[int, str]]] = {}

    @cached_property
    def support_outputs(self) -> Any:
        return self._run(_SUPPORT, self.support.x, self.support_statistics)

    @cached_property
    def query_outputs(self) -> Any:
        network, given = self.network, None
        if network.norm != "transductive":
            if not network.has_batch_norms and "support_outputs" not in vars(self):
                with suppress(_NeedsSupport):
                    return self._run(_QUERY, self.query.x, Statistics(network.norm, self.query.mask, _NoSupport()))
            _ = self.support_outputs
            given = self.support_statistics.measured
        return self._run(_QUERY, self.query.x, Statistics(network.norm, self.query.mask, given))

    def loss(self, outputs: Tensor, examples: Examples, structured: Structured | None = None) -> Tensor:
        """The user's own loss finds the layers as the pass left them, with its weights and any auxiliary loss."""
        network, number = self.network, _QUERY if examples is self.query else _SUPPORT
        with ExitStack() as stack:
            if number in self._after:
                statistics = Statistics(network.norm, None, given=[] if network.norm == "support" else None)
                snapshot, statistics.names = self._after[number]
                stack.enter_context(
                    network.but(autocast=None).running(snapshot, statistics, self.key, _LOSSES + number)
                )
                stack.enter_context(_with_own_buffers(network.loss).restored())
            loss: Tensor = network.loss(outputs, examples, structured)
        return loss

    def for_loss(self) -> "Task":
        """Without its padding, if the loss may read what a pass computed from all the rows."""
        return self.unpadded(queries=True) if self.network.loss.is_users_own else self

    def unpadded(self, *, queries: bool = False) -> "Task":
        """Without the support set's padding, and perhaps the queries'. Its shapes then depend on the data."""
        support, query = _real(self.support), _real(self.query) if queries else self.query
        if support is self.support and query is self.query:
            return self
        return Task(self.network, self.tensors, support, query, self._context, self.key)

    def with_support(self, rows: Tensor) -> "Task":
        """The same task with only these support examples."""
        return Task(self.network, self.tensors, take(self.support, rows), self.query, self._context, self.key)

    def _run(self, number: int, x: Nested, statistics: Statistics) -> Any:
        network = self.network
        x = map_tensors(torch.clone, x)  # An in-place first layer would otherwise change the data.
        with network.using(self.tensors, statistics, self.key, number):
            outputs = network.module(x, self._context)
            if network.loss.is_users_own:
                states = {layer: vars(layer) for layer in network.layers} | network.loss.aliases()
                self._after[number] = Snapshot(states), statistics.names
        if self.network.autocast is not None:
            return map_tensors(lambda output: output.float() if output.is_floating_point() else output, outputs)
        return outputs


@dataclass(frozen=True)
class Probe:
    """One real task at the module's own weights, to try the module on."""

    network: Network
    tensors: dict[str, Tensor]
    support: Examples
    query: Examples
    context: Nested
    key: Tensor

    @classmethod
    def of(cls, network: Network, episodes: Episodes, key: Tensor, shapes: Mapping[str, tuple[int, ...]]) -> "Probe":
        """The first of `episodes`. The tensors in `shapes` are trainable, and zero if the module's own has another."""
        tensors = {name: tensor.detach() for name, tensor in network.tensors.items()}
        for name, shape in shapes.items():
            own = tensors[name]
            tensors[name] = (own if own.shape == shape else own.new_zeros(shape)).requires_grad_()
        support, query = map_tensors(lambda tensor: tensor[0], (episodes.support, episodes.query))
        return cls(network, tensors, support, query, episodes.context, key)

    @property
    def weights(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors.values() if tensor.requires_grad]

    @property
    def inputs(self) -> Nested:
        return [self.tensors[name] for name in sorted(self.tensors)], self.support, self.query, self.context, self.key

    def task(self, draw: int = 0) -> Task:
        return Task(
            self.network, self.tensors, self.support, self.query, self.context, self.key + draw if draw else self.key
        )


TaskFunction = Callable[[Task], Tensor]
"""Something computed from one task, such as its support loss. Equal objectives share their compiled programs."""


def call(model: nn.Module, x: Nested, context: Nested) -> Any:
    """Call a model on nested inputs: spread over its arguments if they fit, and otherwise whole."""
    shared = () if context is None else (context,)
    if isinstance(x, Tensor):
        return model(x, *shared)
    args, kwargs = (shared, x) if isinstance(x, Mapping) else ((*x, *shared), {})
    if isinstance(x, Mapping) and shared:
        args, kwargs = (), {**x, "context": context}
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError:
        return model(x, *shared)
    return model(*args, **kwargs)


def _copies(state: list[Tensor], trainable: list[Tensor]) -> list[Tensor]:
    # A product copies a weight's derivatives too. `view_as_complex` cannot read a slice of a flat vector.
    return [*(tensor.clone() for tensor in state), *(tensor * 1 for tensor in trainable)]


def _with_own_buffers(loss: Loss) -> Snapshot:
    return Snapshot(
        {layer: own_state(layer) | {"_buffers": map_tensors(torch.clone, layer._buffers)} for layer in loss.modules()}
    )


class _OwnStatistics(Statistics):
    """A norm outside the model uses stored statistics if it has them, and otherwise those of its input."""

    def __init__(self) -> None:
        super().__init__("transductive", None)

    def uses_stored(self, stored_mean: Tensor | None) -> bool:
        return stored_mean is not None


class _NeedsSupport(BaseException):
    """Not an `Exception`, which the user's code might catch."""


class _NoSupport(Iterator[Any]):
    """In place of a support pass's statistics, which most models without batch norm never ask for."""

    def __next__(self) -> Any:
        raise _NeedsSupport


def _real(examples: Examples) -> Examples:
    return examples if examples.mask is None else take(examples._replace(mask=None), examples.mask)


def _fill_padding(examples: Examples) -> Examples:
    """Overwrite padding with a real example, so that even NaNs or out-of-range labels there are harmless."""
    mask = examples.mask
    if mask is None:
        return examples
    places = torch.arange(len(mask), device=mask.device)
    first = torch.where(mask, places, len(mask) - 1).float().amin().long()  # Unlike `argmax`, this is compiled.
    rows = torch.where(mask, places, first)
    return Examples(map_tensors(lambda x: x[rows], examples.x), examples.y[rows], mask)


def take(examples: Examples, rows: Tensor | slice) -> Examples:
    taken: Examples = map_tensors(lambda tensor: tensor[rows], examples)
    return taken


def is_tracking_norm(layer: nn.Module) -> TypeGuard[BatchOrInstanceNorm]:
    """Whether it is a batch or instance norm that stores statistics."""
    return isinstance(layer, BatchOrInstanceNorm) and layer.running_mean is not None
