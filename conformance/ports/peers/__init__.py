"""Other libraries as ports, set up to compute our algorithms. See docs/peers.md."""

import functools
import importlib

from shampoo_ref.conformance.model import Case, Outputs, Profile
from shampoo_ref.conformance.port import Capabilities, Port, Unavailable
from shampoo_ref.conformance.ports.peers.field import LIBRARIES

# Each has a module here with `port()`, which passes a case's options on to the library. The other
# libraries are checked at their own defaults.
CONFIGURABLE = (
    *("meta", "google", "pytorch-optimizer", "torch-optimizer"),
    *("pytorch-optimizer-soap", "torch-muon", "optax-muon"),
)
# No peer preconditions a parameter without axes.
ORDERS = tuple(range(1, 9))


def open_peer(name: str) -> Port:
    """The peer is imported when first needed, and is `Unavailable` if that fails."""
    if name not in CONFIGURABLE:
        raise ValueError(f"the peer must be one of {', '.join(CONFIGURABLE)}; got {name!r}")
    return _Peer(name)


class _Peer(Port):
    def __init__(self, name: str) -> None:
        self.name = name

    @functools.cached_property
    def _port(self) -> Port:
        try:
            module = importlib.import_module(f"{__name__}.{self.name.replace('-', '_')}")
        except (ImportError, AttributeError) as error:
            raise Unavailable(
                f"{self.name} is not importable ({error}): {LIBRARIES[self.name].where}"
            ) from None
        port: Port = module.port()
        return port

    def capabilities(self) -> Capabilities:
        return self._port.capabilities()

    def answer(self, case: Case, profile: Profile) -> Outputs:
        return self._port.answer(case, profile)
