"""The JAX adapter, in a process for each core. Nearly all of its time is compiling."""

import contextlib
import functools
import multiprocessing
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from shampoo_ref.conformance.model import Case, Outputs, Profile
from shampoo_ref.conformance.port import Capabilities, Port
from shampoo_ref.conformance.ports.backends import compiles_as_users_do, open_backend

_MOST_PROCESSES = 8
# The same program, with less time spent on its machine code.
_QUICK_COMPILING = {
    "cpu": (
        "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
        "--xla_cpu_parallel_codegen_split_count=1"
    ),
    "gpu": "--xla_gpu_autotune_level=0",
}


@contextlib.contextmanager
def pooled_jax(device: str | None, solver: str | None) -> Iterator[Port]:
    with contextlib.ExitStack() as stack:
        yield _Pooled(stack, device, solver)


class _Pooled(Port):
    """Each thread that asks has a process of its own."""

    threads = min(os.cpu_count() or 1, _MOST_PROCESSES)

    def __init__(self, stack: contextlib.ExitStack, device: str | None, solver: str | None) -> None:
        self.stack, self.local = stack, threading.local()
        self.choice = device, solver
        self.port = open_backend("jax", device, solver)
        self.port.capabilities()  # It raises if JAX or the device is missing.
        import jax

        platform = jax.devices((device or "").partition(":")[0] or None)[0].platform
        self.flags = _QUICK_COMPILING.get(platform)

    def capabilities(self) -> Capabilities:
        return self.port.capabilities()

    def answer(self, case: Case, profile: Profile) -> Outputs:
        # This process has XLA's own defaults. A TPU cannot be shared with other processes.
        if compiles_as_users_do(case) or self.flags is None:
            return self.port.answer(case, profile)
        if not hasattr(self.local, "process"):
            try:
                self.local.process = self._start(self.flags)
            except BrokenProcessPool:  # XLA aborts on a flag that its version lacks.
                self.local.process = self._start("")
        outputs: Outputs = self.local.process.submit(_answer, self.choice, case, profile).result()
        return outputs

    def _start(self, flags: str) -> ProcessPoolExecutor:
        process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.stack.enter_context(process).submit(_open, self.choice, flags).result()
        return process


_port = functools.cache(functools.partial(open_backend, "jax"))


def _open(choice: tuple[str | None, str | None], flags: str) -> None:
    os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}".strip()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # The processes have the cores already.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # They share the GPU, too.
    _port(*choice).capabilities()


def _answer(choice: tuple[str | None, str | None], case: Case, profile: Profile) -> Outputs:
    return _port(*choice).answer(case, profile)
