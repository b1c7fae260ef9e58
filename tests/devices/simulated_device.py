"""A second device, `sim`, that computes on the CPU and keeps CUDA's rules.

Its tensors cannot be mixed with the host's. Whatever would make the host wait for a GPU is noted, and spoils a capture.
A graph replays the operators that it saw, on the memory that they saw, and runs no Python of the library's. After a
spoilt capture the device is left as PyTorch 2.11 leaves CUDA. `install` changes the process for good.
"""

import functools
import itertools
import traceback
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext

import torch
from torch.utils import backend_registration

aten = torch.ops.aten
HOST = torch.device("cpu")
_ON_HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# The first have no kernel of their own on the CPU, and CUDA's differ from what they would decompose into.
_WHOLE = {"copy_", "convolution", "convolution_backward", "native_layer_norm", "arange", "eye", "linspace"}
_METADATA_ONLY = {"set_", "is_set_to"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_READ_BY_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Stream:
    def __init__(self, device=None):
        self.waited_for = []

    def wait_stream(self, other):
        self.waited_for.append(other)


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    def __init__(self):
        self.kernels, self.made, self.is_spoilt, self.pool = [], weakref.WeakSet(), False, None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.pool = pool or backend.graph_pool_handle()
        assert backend.current is not backend.default_stream, "a capture needs a stream of its own"
        assert backend.pool_users.get(self.pool) != 0, "a pool that was released cannot be used again"
        assert self.pool not in backend.spoilt_pools, "the allocator of pinned memory is still recording to this pool"
        backend.pool_users[self.pool] += 1
        backend.allocating_to.add(self.pool)
        backend.capturing, backend.generator_is_capturing = self, True

    def capture_end(self):
        backend.capturing = None
        if self.is_spoilt:
            backend.spoilt_pools.add(self.pool)
            raise RuntimeError("operation failed due to a previous error during capture")
        backend.allocating_to.remove(self.pool)
        backend.generator_is_capturing = False
        backend.graphs.add(self)
        weakref.finalize(self, backend._cuda_releasePool, 0, self.pool)
        self._scramble()  # A capture computes nothing.

    def replay(self):
        backend.replays += 1
        for other in backend.graphs:
            if other.pool == self.pool:
                other._scramble()
        with torch.no_grad():
            for operator, args, kwargs, results in self.kernels:
                fresh = _tensors(operator(*args, **kwargs))
                for result, value in zip(results, fresh, strict=True):
                    if result is not value:
                        result.untyped_storage().copy_(value.untyped_storage())

    def _scramble(self):
        for storage in self.made:
            storage.on_host.fill_(255)


class Backend(backend_registration._DummyBackendModule):
    """`torch.sim`, which stands in for `torch.cuda`."""

    Stream, CUDAGraph = Stream, Graph

    def __init__(self):
        self.has_float64, self.waits, self.replays = True, None, 0
        self.current = self.default_stream = Stream()
        self.capturing, self.generator_is_capturing = None, False
        self.graphs, self.pool_users = weakref.WeakSet(), Counter()
        self.allocating_to, self.spoilt_pools = set(), set()
        self.graph_pool_handle = functools.partial(next, itertools.count(1))
        self.memory = self

    def _cuda_endAllocateToPool(self, device, pool):
        self.allocating_to.remove(pool)

    def _cuda_releasePool(self, device, pool):
        self.pool_users[pool] -= 1

    def empty_cache(self):
        assert not self.allocating_to, "the allocator believes that a capture is under way"

    def synchronize(self, device=None):
        _wait("a synchronisation")

    def current_stream(self, device=None):
        return self.current

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def device(self, device):
        return nullcontext()

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    # The kernels draw from the host's generator.
    def manual_seed(self, seed):
        torch.default_generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


backend = Backend()


@contextmanager
def waits():
    """Gives a list of the places where the host waits for the device within this."""
    backend.waits = places = []
    try:
        yield places
    finally:
        backend.waits = None


def _wait(reason):
    if backend.waits is not None:
        frames = [frame for frame in traceback.extract_stack() if "/flatshot/" in frame.filename]
        backend.waits.append(f"{reason} at {frames[-1].filename}:{frames[-1].lineno}" if frames else reason)
    _refuse_in_capture(reason)


def _refuse_in_capture(reason):
    if backend.capturing is not None:
        backend.capturing.is_spoilt = True
        raise RuntimeError(f"{reason} is not permitted when stream is capturing")


def _is_here(value):
    return isinstance(value, torch.Tensor) and value.device.type == "sim"


def _tensors(values):
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, torch.Tensor) else []


def _each(function, values):
    if isinstance(values, list | tuple):
        return (list if isinstance(values, list) else tuple)(_each(function, value) for value in values)
    return function(values)


def _device_storage(on_host):
    storage = torch._C._construct_storage_from_data_pointer(
        on_host.data_ptr(), torch.device("sim", 0), on_host.nbytes()
    )
    storage.on_host = on_host
    return storage


def _as_device_tensor(tensor):
    """On the same memory."""
    if tensor.dtype == torch.float64 and not backend.has_float64:
        raise TypeError("Cannot convert a tensor to float64, which this device does not support")
    storage = _device_storage(tensor.untyped_storage())
    if backend.capturing is not None:
        backend.capturing.made.add(storage)
    empty, layout = torch._C._acc.create_empty_tensor((0,), tensor.dtype), (tensor.shape, tensor.stride())
    return aten.set_.source_Storage_storage_offset.redispatch(
        _ON_HOST, empty, storage, tensor.storage_offset(), *layout
    )


def _as_host_tensor(tensor):
    storage = getattr(tensor.untyped_storage(), "on_host", None)
    if storage is None:
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _enforce_rules(operator, name, args, kwargs):
    tensors = _tensors([*args, *kwargs.values()])
    hosts = [tensor for tensor in tensors if not _is_here(tensor)]
    if name == "copy_":
        is_non_blocking = kwargs.get("non_blocking", args[2:] and args[2])
        if hosts:
            (_refuse_in_capture if is_non_blocking and _is_here(args[0]) else _wait)("a copy with the host")
    elif name in _INDEXING:
        indices = _tensors(args[1])
        if not _is_here(args[0]) or any(each.ndim and not _is_here(each) for each in _tensors(args[2:])):
            raise RuntimeError(f"indices and values should be on the same device as the indexed tensor ({operator})")
        if any(index.dtype == torch.bool or not _is_here(index) for index in indices):
            _wait("indexing by a mask or from the host")
    elif any(tensor.ndim for tensor in hosts) or (hosts and operator._schema.is_mutable and not _is_here(tensors[0])):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found sim:0 and cpu ({operator})")
    elif _READ_BY_HOST.intersection(operator.tags):
        _wait(f"reading a value ({name})")
    elif torch.Tag.nondeterministic_seeded in operator.tags and backend.generator_is_capturing:
        assert backend.capturing is not None, "Offset increment outside graph capture encountered unexpectedly"


def _kernel(operator, name):
    takes_tensor = [str(argument.type) == "Tensor" for argument in operator._schema.arguments]

    def run(*args, **kwargs):
        _enforce_rules(operator, name, args, kwargs)
        originals = {}

        def lower(value):
            if isinstance(value, torch.device):
                return HOST
            if not isinstance(value, torch.Tensor):
                return value
            # A graph keeps the value that a scalar of the host's had at the capture.
            lowered = _as_host_tensor(value) if _is_here(value) else value.clone() if backend.capturing else value
            originals[id(lowered)] = value, lowered
            return lowered

        def lift(value):
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) not in originals:
                return _as_device_tensor(value)
            original = originals[id(value)][0]
            if original.shape != value.shape:  # An `out` argument, or `resize_`.
                original.data = _as_device_tensor(value)
            return original

        args, kwargs = _each(lower, args), {key: _each(lower, value) for key, value in kwargs.items()}
        args = _with_numbers_wrapped(args, takes_tensor)
        results = operator(*args, **kwargs)
        if backend.capturing is not None and "empty" not in name:
            backend.capturing.kernels.append((operator, args, kwargs, _tensors(results)))
        return _each(lift, results)

    return run


def _with_numbers_wrapped(args, takes_tensor):
    """The dispatcher hands over `x + 1` with a plain 1, which not every operator takes back."""
    return [
        torch.tensor(value, dtype=torch.result_type(_tensors(args)[0], value))
        if is_tensor and isinstance(value, int | float)
        else value
        for value, is_tensor in zip(args, takes_tensor, strict=False)
    ]


def _register_kernels(library):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace != "aten" or has_kernel(qualified, "CompositeImplicitAutograd"):
            continue
        if has_kernel(qualified, "CPU") or name in _WHOLE:
            operator = getattr(getattr(aten, name), overload or "default")
            is_metadata = operator.is_view or name in _METADATA_ONLY
            kernel = functools.partial(operator.redispatch, _ON_HOST) if is_metadata else _kernel(operator, name)
            library.impl(operator, kernel, "PrivateUse1")


def _teach_storages():
    """PyTorch has no allocator for this device, which `deepcopy` and `torch.save` would ask for."""
    kind = torch.UntypedStorage
    clone, cpu = kind.clone, kind.cpu
    kind.clone = lambda own: _device_storage(clone(own.on_host)) if hasattr(own, "on_host") else clone(own)
    kind.cpu = lambda own: clone(own.on_host) if hasattr(own, "on_host") else cpu(own)


@functools.cache
def install():
    backend_registration._setup_privateuseone_for_python_backend("sim", backend_module=backend)
    backend.library = torch.library.Library("aten", "IMPL")
    _register_kernels(backend.library)
    _teach_storages()
    torch.autograd.set_multithreading_enabled(False)
    return torch.device("sim", 0)
