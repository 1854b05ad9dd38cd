"""Our own adapters as ports. Each module imports its framework, and sets `PORT`."""

import functools
import importlib
import os
import zlib

from shampoo_ref.conformance.model import Case, Outputs, Profile
from shampoo_ref.conformance.port import Capabilities, Port, Unavailable

NAMES = ("numpy", "torch", "jax", "cupy")
SOLVERS = ("auto", "eigh", "newton_schulz")
_ONE_IN = 48


def open_backend(name: str, device: str | None = None, solver: str | None = None) -> Port:
    """One of `NAMES`, or "strict" for the pure core under array-api-strict.

    The framework is imported when first needed, and is `Unavailable` if that fails.
    """
    if name not in (*NAMES, "strict"):
        raise ValueError(f"the backend must be one of {', '.join(NAMES)}; got {name!r}")
    return _Backend(name, device, solver)


def compiles_as_users_do(case: Case) -> bool:
    """Whether the case is in JAX's sample. Compiling every case in that way would take too long."""
    is_sampled = zlib.crc32(case.id.encode()) % _ONE_IN == 0
    return is_sampled and case.tier == "trajectory" and not case.schedule


class _Backend(Port):
    def __init__(self, name: str, device: str | None, solver: str | None) -> None:
        self.name, self.device, self.solver = name, device, solver
        # Compiling takes nearly all of JAX's time, and releases the GIL.
        self.threads = min(os.cpu_count() or 1, 8) if name == "jax" else 1

    @functools.cached_property
    def _port(self) -> Port:
        try:
            module = importlib.import_module(f"{__name__}.{self.name}")
        except ImportError as error:
            cause = str(error).strip().partition("\n")[0]
            raise Unavailable(
                f'{cause}. It needs: pip install "shampoo-ref[{self.name}]"'
            ) from None
        port: Port = module.PORT(self.device, self.solver)
        return port

    def capabilities(self) -> Capabilities:
        return self._port.capabilities()

    def answer(self, case: Case, profile: Profile) -> Outputs:
        return self._port.answer(case, profile)
