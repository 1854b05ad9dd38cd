"""Other Shampoo libraries as ports, set up to compute our algorithms. See docs/peers.md."""

import functools
import importlib

from shampoo_ref.conformance.model import Case, Outputs, Profile
from shampoo_ref.conformance.port import Capabilities, Port, Unavailable

# Each has a module here with `port()`, and that module imports the peer.
_SOURCES = {
    "pytorch-optimizer": "pip install pytorch-optimizer",
    "torch-optimizer": "pip install torch-optimizer",
    "pytorch-optimizer-soap": "pip install pytorch-optimizer",
    "torch-muon": "pip install 'torch>=2.9'",
    "optax-muon": "pip install optax",
    "timm-muon": "pip install timm",
    "jordan-muon": "pip install muon-optimizer",
    "keras-muon": "pip install keras, and set KERAS_BACKEND",
    "nvidia-muon": "pip install emerging-optimizers",
    "meta": "it is the package distributed_shampoo, of github.com/facebookresearch/optimizers",
    "google": "it is the package precondition, of github.com/google-research/precondition",
}
NAMES = tuple(_SOURCES)
# No peer preconditions a parameter without axes.
ORDERS = tuple(range(1, 9))


def open_peer(name: str) -> Port:
    """The peer is imported when first needed, and is `Unavailable` if that fails."""
    if name not in NAMES:
        raise ValueError(f"the peer must be one of {', '.join(NAMES)}; got {name!r}")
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
                f"{self.name} is not importable ({error}): {_SOURCES[self.name]}"
            ) from None
        port: Port = module.port()
        return port

    def capabilities(self) -> Capabilities:
        return self._port.capabilities()

    def answer(self, case: Case, profile: Profile) -> Outputs:
        return self._port.answer(case, profile)
