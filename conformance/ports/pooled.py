"""The JAX adapter on the CPU, in a process for each core. Nearly all of its time is compiling."""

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
_QUICK_COMPILING = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)


@contextlib.contextmanager
def pooled_jax(solver: str | None) -> Iterator[Port]:
    with contextlib.ExitStack() as stack:
        yield _Pooled(stack, solver)


class _Pooled(Port):
    """Each thread that asks has a process of its own."""

    threads = min(os.cpu_count() or 1, _MOST_PROCESSES)

    def __init__(self, stack: contextlib.ExitStack, solver: str | None) -> None:
        self.stack, self.solver, self.local = stack, solver, threading.local()
        self.port = open_backend("jax", None, solver)

    def capabilities(self) -> Capabilities:
        return self.port.capabilities()

    def answer(self, case: Case, profile: Profile) -> Outputs:
        if compiles_as_users_do(case):  # This process has XLA's own defaults.
            return self.port.answer(case, profile)
        if not hasattr(self.local, "process"):
            try:
                self.local.process = self._start(_QUICK_COMPILING)
            except BrokenProcessPool:  # XLA aborts on a flag that its version lacks.
                self.local.process = self._start("")
        outputs: Outputs = self.local.process.submit(_answer, self.solver, case, profile).result()
        return outputs

    def _start(self, flags: str) -> ProcessPoolExecutor:
        process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.stack.enter_context(process).submit(_open, self.solver, flags).result()
        return process


_port = functools.cache(functools.partial(open_backend, "jax", None))


def _open(solver: str | None, flags: str) -> None:
    os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}".strip()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # The processes have the cores already.
    _port(solver).capabilities()


def _answer(solver: str | None, case: Case, profile: Profile) -> Outputs:
    return _port(solver).answer(case, profile)
