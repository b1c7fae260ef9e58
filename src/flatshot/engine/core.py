"""Audits a module, and decides whether to trace it and how many tasks to compute at once."""

import functools
import math
import weakref
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from flatshot.core import ranks
from flatshot.core.episodes import Episodes, map_tensors, tensors_in
from flatshot.core.errors import FlatshotError, require_count, require_known
from flatshot.engine.audit import Trial, audit
from flatshot.engine.autotuning.chooser import Chooser
from flatshot.engine.autotuning.policy import Policy, has_machine_code
from flatshot.engine.batch import Inputs
from flatshot.engine.keys import Key, signature
from flatshot.engine.network import Network, Probe
from flatshot.engine.runtime.precision import PRECISIONS, arithmetic
from flatshot.engine.survey import Backoff, Request, Survey, Traces
from flatshot.engine.weights import Partition
from flatshot.engine.workload import Runner, Workload

PATHS = ("tuned", "plain", "compiled")

# On a CPU, batching saves Python's time until the operators are large, and then only costs cache.
_CPU_CHUNK_BYTES = 192 * 2**20
_BYTES_WORTH_A_THREAD = 8 * 2**20
# Beyond this a step's Python is lost in its arithmetic.
_MOST_BYTES_REPLAYED = 32 * 2**20
# A Hessian-vector product holds several times the activations of a forward pass.
_GPU_MEMORY_SHARE = 1 / 8
_SHAPES_TRACED_AT_FIRST_SIGHT = 6


@functools.lru_cache(maxsize=64)
def _audits_of(key: Key) -> dict[Hashable, float]:
    """For each audit that a module has passed on one shape of task, the bytes of activations per byte of input."""
    return {}


class Engine:
    """How a learner computes. Every choice gives the same answer, up to rounding.

    The `tuned` path traces the module, and on a CPU compiles the traces where there is enough work to repay that.
    `compiled` always compiles them, and `plain` runs the module's own Python, task by task.
    `chunk` fixes the number of tasks computed at once. `precision="full"` is the
    model's own dtype; `tf32` lets a GPU round the factors of convolutions and matrix products to TensorFloat-32, and
    `bf16` runs them in bfloat16. With `distributed`, every rank of `torch.distributed` makes the same calls with the
    same episodes, computes its share of the tasks, and gets the whole answer.

    To `autotune` is to check and time the forms of each convolution, and the compiled trace, and take the fastest. By
    default a GPU does so where there is enough work to repay it. `choices` are those of an earlier run, to
    be taken again without timing.
    """

    def __init__(
        self,
        path: str = "tuned",
        precision: str = "full",
        chunk: int | None = None,
        distributed: bool = False,
        *,
        autotune: bool | None = None,
        choices: Mapping[str, str] | None = None,
    ) -> None:
        require_known("path", path, PATHS)
        require_known("precision", precision, PRECISIONS)
        if chunk is not None:
            require_count("chunk", chunk)
        if not isinstance(autotune, bool | None):
            raise FlatshotError(f"autotune must be True, False or None, not {autotune!r}")
        if autotune and path == "plain":
            raise FlatshotError("the plain path runs the model's own Python, so it has nothing to autotune")
        self.path, self.precision, self.chunk, self.distributed = path, precision, chunk, distributed
        self.autotune, self.autotuning = autotune, Policy(False if path == "plain" else autotune, precision)
        self._backoff = Backoff(_SHAPES_TRACED_AT_FIRST_SIGHT)
        self._runners: dict[tuple[Key, bool, Chooser | None], Runner] = {}
        self.keep_choices({} if choices is None else choices)

    @property
    def choices(self) -> dict[str, str]:
        """What autotuning has chosen so far, by device and shape."""
        choices = dict(self.autotuning.chooser.kept)
        for (*_, chooser), runner in self._runners.items():
            if runner.traces is not None and chooser is self.autotuning.chooser:
                choices |= runner.traces.choices
        return choices

    def keep_choices(self, choices: Mapping[str, str]) -> None:
        """Take an earlier run's from now on, wherever they pass their check."""
        if not (isinstance(choices, Mapping) and all(isinstance(name, str) for name in choices.values())):
            raise FlatshotError(f"choices must be those of an engine, a dict of names, not {choices!r:.80}")
        if not choices.items() <= self.choices.items():
            self.autotuning.keep(self.choices | dict(choices))

    def __reduce__(self) -> Any:
        return functools.partial(Engine, distributed=self.distributed, autotune=self.autotune, **self.to_json()), ()

    def to_json(self) -> dict[str, Any]:
        return {"path": self.path, "precision": self.precision, "chunk": self.chunk, "choices": self.choices}

    def circumstances(self, episodes: Episodes) -> Hashable:
        """An `Assignment` serves for as long as its network and these stay the same."""
        return weakref.ref(self), self.path, self.precision, torch.get_default_dtype(), signature(episodes.parts)

    def runner_for(self, key: Key, *, compiles: bool, autotunes: bool) -> Runner:
        way = key, compiles, self.autotuning.chooser if autotunes else None
        if self.path != "plain" and way not in self._runners and self._backoff.allows(key):
            self._runners[way] = Runner(Traces(*way))
        return self._runners.get(way) or Runner(traces=None)


class Assignment:
    """An engine's work on one network, as it is now, and on episodes like these.

    If it `trains`, no gradient may be lost.
    """

    def __init__(
        self, engine: Engine, network: Network, partition: Partition, episodes: Episodes, *, trial: Trial, trains: bool
    ) -> None:
        self._engine: Engine = weakref.proxy(engine)  # A learner keeps this after it is given another engine.
        self._partition, self._trial, self._trains = partition, trial, trains
        self._shapes = {name: shape for each in partition for name, shape in zip(each.names, each.shapes, strict=True)}
        settings, autocast = network.stock_settings(), torch.bfloat16 if engine.precision == "bf16" else None
        self._constants = {name: tensor for name, tensor in network.tensors.items() if name not in self._shapes}
        self.network = network.but(is_stock=settings is not None, autocast=autocast)
        support, query = map_tensors(lambda tensor: tensor[0], (episodes.support, episodes.query))
        self._key = Key(
            settings,
            signature((network.tensors, support, query, episodes.context)),
            (partition, network.norm, tuple(network.frozen_norms), network.training),
            (engine.precision, torch.get_default_dtype()),
        )
        self._input_bytes = sum(x.nbytes for x in tensors_in((support.x, query.x)))
        self._growth: float | None = None
        device = episodes.support_y.device
        self._always_compiles = self._compiles = engine.path == "compiled" and (
            device.type != "cpu" or has_machine_code(device, engine.precision)
        )

    def workload(self, episodes: Episodes, keys: Tensor, members: Tensor | None = None) -> Workload:
        """Get ready for `episodes`, whose dropout masks come from `keys`."""
        engine, device, tasks = self._engine, keys.device, len(episodes)
        work = self._key, tasks
        runner, survey = self._begin(episodes, keys, autotunes=engine.autotuning.applies_to(work))
        if self._growth is None or not self.network.is_stock:
            with arithmetic(engine.precision, device):
                self._growth = _audited(self._key, survey, self._trial)

        activations = self._growth * self._input_bytes
        share = ranks.share(tasks) if engine.distributed and ranks.count() > 1 else None
        tasks = tasks if share is None else max(1, share.stop - share.start)
        task_bytes = activations + 4 * self._partition.adapted.size
        compiled_so_far, policy, trains = self._compiles, engine.autotuning, self._trains
        self._compiles = self._always_compiles or policy.compiles(work, tasks * task_bytes, device, trains=trains)
        if policy.begins_to_pay(work, tasks * activations, device, trains=trains) or self._compiles != compiled_so_far:
            runner, survey = self._begin(episodes, keys, autotunes=policy.applies_to(work))
        chunk = engine.chunk or _chunk_size(task_bytes, tasks, device, is_compiled=self._compiles)
        is_small = keys.is_cpu and share is None and chunk >= tasks and tasks * task_bytes < _MOST_BYTES_REPLAYED
        constants = {name: tensor.detach() for name, tensor in self._constants.items()}
        inputs = Inputs(episodes.support, episodes.query, keys, constants, episodes.context, members)
        return Workload(self._partition, inputs, chunk, runner, survey, engine.precision, share, is_small, task_bytes)

    def _begin(self, episodes: Episodes, keys: Tensor, *, autotunes: bool) -> tuple[Runner, Survey]:
        def probe_of(network: Network) -> Probe:
            return Probe.of(network, episodes, keys[0], self._shapes)

        runner = self._engine.runner_for(self._key, compiles=self._compiles, autotunes=autotunes)
        network = self.network.but(folded=True) if autotunes or (self._compiles and keys.is_cpu) else self.network
        return runner, Survey(network, probe_of, runner.traces, trains=self._trains)


def _audited(key: Key, survey: Survey, trial: Trial) -> float:
    """The user's own layers are each audited for themselves, and again when they call other functions."""
    network, passed = survey.network, _audits_of(key)
    layers = () if network.is_stock else (*network.layers[1:], network.loss)
    question = trial, *map(weakref.ref, layers)
    if is_new := question not in passed:
        passed[question] = audit(survey.probe, trial)
    if layers:
        try:
            functions = survey.tape(Request(trial.loss, differentiated=True)).functions()
        except RuntimeError:
            audit(survey.probe, trial)  # It names the layer.
            raise
        if (question, functions) not in passed:
            passed[question, functions] = passed[question] if is_new else audit(survey.probe, trial)
    return passed[question]


def _chunk_size(task_bytes: float, tasks: int, device: torch.device, *, is_compiled: bool) -> int:
    """From shapes alone, never from timing or free memory, so that a run can be repeated."""
    budget, threads = float(_CPU_CHUNK_BYTES), 1
    if device.type == "cuda":
        budget = torch.cuda.get_device_properties(device).total_memory * _GPU_MEMORY_SHARE
    elif is_compiled:  # It takes one task at a time anyway, and shares a small step among threads by itself.
        budget, threads = (
            _MOST_BYTES_REPLAYED,
            1 if tasks * task_bytes < _MOST_BYTES_REPLAYED else torch.get_num_threads(),
        )
    else:
        threads = max(1, min(torch.get_num_threads(), int(tasks * task_bytes / _BYTES_WORTH_A_THREAD)))
    rounds = math.ceil(tasks / max(1, int(budget / task_bytes)) / threads)
    return math.ceil(tasks / (rounds * threads))
