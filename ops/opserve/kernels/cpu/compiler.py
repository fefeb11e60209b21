"""From a staged function to machine code, which is cached in memory and on disk."""

import hashlib
import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import platformdirs
from llvmlite import ir

from opserve.kernels.cpu.staging import I64, VOID, building
from opserve.kernels.cpu.target import TARGET

# Every compiled function takes the address of its arguments and one integer.
SIGNATURE = ir.FunctionType(VOID, [I64.as_pointer(), I64])

# A server's worker replaces this, so that compiling doesn't count against a call's time limit.
while_compiling: Callable[[], AbstractContextManager[Any]] = nullcontext

_lock = threading.RLock()


class Code:
    """One function, loaded for as long as this object lives."""

    def __init__(self, key: str, build: Callable[[ir.Value, ir.Value], None]) -> None:
        """`key` must determine what `build` emits."""
        path = _cache_folder() / hashlib.sha256(f"{_toolchain()} {key}".encode()).hexdigest()
        with _lock:
            machine_code = _read(path)
            if machine_code is None:
                with while_compiling():
                    machine_code = _compile(build)
                _write(path, machine_code)
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
            self._engine.finalize_object()
            self.address: int = self._engine.get_function_address("kernel")


def _machine() -> llvm.TargetMachine:
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(TARGET.cpu, TARGET.features, opt=2, jit=True)


def _compile(build: Callable[[ir.Value, ir.Value], None]) -> bytes:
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
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # Kernels are unrolled and vectorized as written.
    tuning.loop_unrolling = tuning.loop_interleaving = False
    tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return bytes(machine.emit_object(parsed))


@cache
def _toolchain() -> str:
    """All that machine code depends on besides its own key."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return (
        f"{hashlib.sha256(sources).hexdigest()} {llvmlite.__version__} {llvm.get_process_triple()} {TARGET}"
    )


def _cache_folder() -> Path:
    return Path(os.environ.get("OPSERVE_CACHE_DIR") or platformdirs.user_cache_dir("opserve")) / "kernels"


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    return None


def _write(path: Path, machine_code: bytes) -> None:
    with suppress(OSError):  # on a read-only disk, each process compiles for itself
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(machine_code).digest() + machine_code)
        Path(file.name).replace(path)
