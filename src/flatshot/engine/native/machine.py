"""This processor, and LLVM's machine code for it, which is kept on disk."""

import ctypes
import functools
import hashlib
import os
import stat
import threading
from array import array
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from flatshot.core.torch_internals import openmp_team
from flatshot.datasets.cache import cache_folder

Entry = Callable[[int], None]
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_ONE_AT_A_TIME = threading.Lock()


class Processor(NamedTuple):
    triple: str
    name: str
    features: str
    register_bytes: int
    registers: int


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding  # It is large, and a short job never needs it.

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@functools.cache
def processor() -> Processor:
    llvm = _llvm()
    features = llvm.get_host_cpu_features()
    registers = (64, 32) if features.get("avx512f") else (32, 16) if features.get("avx") else (16, 16)
    if features.get("neon"):
        registers = 16, 32
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten(), *registers)


def lanes(dtype: torch.dtype) -> int:
    """Narrow types count as float32, which they are mostly computed with."""
    return processor().register_bytes // max(4, dtype.itemsize)


class Library:
    """The functions of `source`, compiled and loaded. They last as long as this does."""

    def __init__(self, source: str) -> None:
        llvm, target = _llvm(), processor()
        name = hashlib.sha256(f"{llvm.llvm_version_info} {target} {source}".encode()).hexdigest()
        file = cache_folder() / "kernels" / name
        with _ONE_AT_A_TIME:
            if (code := _stored(file)) is None:
                _store(file, code := machine_code(source, target))
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine(target))
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def entry(self, name: str) -> Entry:
        return _ENTRY(self._engine.get_function_address(name))


def threads() -> int:
    return torch.get_num_threads() if openmp_team() else 1


def run(entry: Entry, table: "array[int]", threads: int) -> None:
    """On so many of PyTorch's own threads at once. Python's others go on meanwhile."""
    if threads > 1:
        openmp_team()(entry, table.buffer_info()[0], threads, 0)
    else:
        entry(table.buffer_info()[0])


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def start_threads() -> int:
    """The address of what `run` starts threads with."""
    return address_of(openmp_team())


def machine_code(source: str, target: Processor) -> bytes:
    llvm, machine = _llvm(), _target_machine(target)
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # The kernels are already vectorised and tiled, so LLVM's full pipeline would only take longer.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    code: bytes = machine.emit_object(module)
    return code


def _target_machine(target: Processor) -> Any:
    kind = _llvm().Target.from_triple(target.triple)
    return kind.create_target_machine(target.name, target.features, opt=2, jit=True)


def _stored(file: Path) -> bytes | None:
    """It is about to be run, so a file that is damaged, or that another user could have written, counts as none."""
    with suppress(OSError), file.open("rb") as stream:
        status, checksum, code = os.fstat(stream.fileno()), stream.read(_CHECKSUM_BYTES), stream.read()
        is_own = status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        if is_own and hashlib.sha256(file.name.encode() + code).digest() == checksum:
            return code
    return None


def _store(file: Path, code: bytes) -> None:
    with suppress(OSError):  # It is only compiled again.
        file.parent.mkdir(parents=True, exist_ok=True)
        file.unlink(missing_ok=True)
        with open(file, "xb", opener=functools.partial(os.open, mode=0o600)) as stream:
            stream.write(hashlib.sha256(file.name.encode() + code).digest() + code)
