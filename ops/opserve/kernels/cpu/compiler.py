"""From a staged function to machine code, which is cached in memory and on disk."""

import hashlib
import os
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import platformdirs
from llvmlite import ir

from opserve.base.files import replacing
from opserve.base.sources import source_digest
from opserve.kernels.cpu.staging import I64, VOID, building
from opserve.kernels.cpu.target import TARGET

# Every compiled function takes the address of its arguments and one integer.
SIGNATURE = ir.FunctionType(VOID, [I64.as_pointer(), I64])

# A server's worker replaces this, so that compiling doesn't count against a call's time limit.
while_compiling: Callable[[], AbstractContextManager[Any]] = nullcontext

# Kernels are unrolled and vectorized as written.
_LEVEL, _TURNED_OFF = 2, ("loop_unrolling", "loop_interleaving", "loop_vectorization", "slp_vectorization")

_lock = threading.RLock()


class Code:
    """One function, loaded for as long as this object lives."""

    def __init__(self, key: str, build: Callable[[ir.Value, ir.Value], None]) -> None:
        """`key` must determine what `build` emits."""
        with _lock:
            machine_code = _machine_code(key, build)
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
            self._engine.finalize_object()
            self.address: int = self._engine.get_function_address("kernel")


def _machine_code(key: str, build: Callable[[ir.Value, ir.Value], None]) -> bytes:
    """Found by its key and opserve's source; or else by its instructions, which take time to emit."""
    source = _imported_source(len(sys.modules))
    by_key = _cache_path("kernels", f"{source} {key}")
    if source and (machine_code := _read(by_key)):
        return machine_code
    with while_compiling():
        instructions = _emit(build)
        if not (machine_code := _read(by_instructions := _cache_path("objects", instructions))):
            _write(by_instructions, machine_code := _compile(instructions))
    if source and source == _imported_source(len(sys.modules)):
        _write(by_key, machine_code)
    return machine_code


@lru_cache(maxsize=1)
def _imported_source(module_count: int) -> str | None:
    """What was true of the imported modules stays so until there are more."""
    return source_digest()


def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(TARGET.cpu, TARGET.features, opt=_LEVEL, jit=True)


def _emit(build: Callable[[ir.Value, ir.Value], None]) -> str:
    module, machine = ir.Module(), _machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    function = ir.Function(module, SIGNATURE, "kernel")
    function.args[0].add_attribute("noalias")
    builder = ir.IRBuilder(function.append_basic_block())
    token = building.set(builder)
    try:
        body = builder.append_basic_block()
        builder.branch(body)  # the entry block is left to variables
        builder.position_at_end(body)
        build(*function.args)
        builder.ret_void()
    finally:
        building.reset(token)
    return str(module)


def _compile(instructions: str) -> bytes:
    parsed, machine = llvm.parse_assembly(instructions), _machine()
    parsed.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=_LEVEL)
    for option in _TURNED_OFF:
        setattr(tuning, option, False)
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return bytes(machine.emit_object(parsed))


def _cache_path(kind: str, key: str) -> Path:
    toolchain = f"{llvmlite.__version__} {llvm.get_process_triple()} {TARGET} {_LEVEL} {_TURNED_OFF}"
    folder = Path(os.environ.get("OPSERVE_CACHE_DIR") or platformdirs.user_cache_dir("opserve"))
    return folder / kind / hashlib.sha256(f"{toolchain} {key}".encode()).hexdigest()


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    return None


def _write(path: Path, machine_code: bytes) -> None:
    with suppress(OSError):  # on a read-only disk, each process compiles for itself
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, durable=False) as (draft,):  # the checksum shows what a power cut has damaged
            draft.write_bytes(hashlib.sha256(machine_code).digest() + machine_code)
