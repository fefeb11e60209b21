"""From a staged function to machine code, which is cached in memory and on disk."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from opserve.base import disk_cache
from opserve.base.deadline import check_deadline
from opserve.base.sources import imported_digest
from opserve.kernels.cpu.staging import I64, VOID, building
from opserve.kernels.cpu.target import TARGET

# Every compiled function takes the address of its arguments and one integer.
SIGNATURE = ir.FunctionType(VOID, [I64.as_pointer(), I64])

# A server's worker replaces this, so that compiling doesn't count against a call's time limit.
while_compiling: Callable[[], AbstractContextManager[Any]] = nullcontext

# Kernels are unrolled and vectorized as written, and only a user's loops by LLVM.
_LEVEL, _TURNED_OFF = 2, ("loop_unrolling", "loop_interleaving", "loop_vectorization", "slp_vectorization")

TOOLCHAIN = f"{llvmlite.__version__} {llvm.get_process_triple()} {TARGET} {_LEVEL} {_TURNED_OFF}"

_lock = threading.RLock()


class Code:
    """One function, loaded for as long as this object lives."""

    def __init__(
        self, key: str | None, build: Callable[[ir.Value, ir.Value], None], vectorizes: bool = False
    ) -> None:
        """`key` must determine what `build` emits. Without one, `build` always runs."""
        with _lock:
            self._load(_machine_code(key, build, vectorizes))

    def _load(self, machine_code: bytes) -> None:
        self._machine_code = machine_code
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address("kernel")

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded, (self._machine_code,)


@lru_cache(maxsize=512)
def _loaded(machine_code: bytes) -> Code:
    code = object.__new__(Code)
    with _lock:
        code._load(machine_code)
    return code


def _machine_code(key: str | None, build: Callable[[ir.Value, ir.Value], None], vectorizes: bool) -> bytes:
    """Found by its key and opserve's source; or else by its instructions, which take time to emit."""
    source = key and imported_digest()
    by_key = _cache_path("kernels", f"{source} {key}")
    if source and (machine_code := disk_cache.read(by_key)):
        return machine_code
    check_deadline()
    with while_compiling():
        instructions = _emit(build)
        if not (
            machine_code := disk_cache.read(
                by_instructions := _cache_path("objects", f"{vectorizes} {instructions}")
            )
        ):
            disk_cache.write(by_instructions, machine_code := _compile(instructions, vectorizes))
    if source and source == imported_digest():
        disk_cache.write(by_key, machine_code)
    return machine_code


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


def _compile(instructions: str, vectorizes: bool) -> bytes:
    parsed, machine = llvm.parse_assembly(instructions), _machine()
    parsed.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=_LEVEL)
    for option in _TURNED_OFF:
        setattr(tuning, option, vectorizes)
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return bytes(machine.emit_object(parsed))


def _cache_path(kind: str, key: str) -> Path:
    return disk_cache.folder() / kind / disk_cache.digest(f"{TOOLCHAIN} {key}")
