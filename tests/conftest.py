import os
from unittest import mock

import pytest

# Enough devices for a 2×2 mesh. It must be set before JAX starts.
os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=4"
)
# JAX would otherwise reserve most of a GPU that Torch and CuPy share with it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"], help="for the hard inputs")


def pytest_generate_tests(metafunc):
    """`interface` runs a test through each way in, and `algorithm` on each optimizer.

    `@pytest.mark.without(*prefixes)` leaves out those to which the test does not apply.
    """
    left_out = tuple(
        name for mark in metafunc.definition.iter_markers("without") for name in mark.args
    )
    if "interface" in metafunc.fixturenames:
        from tests.support.interfaces import BY_DEVICE

        runs = BY_DEVICE[metafunc.config.getoption("--device")]
        runs = [run for run in runs if not run.__name__.startswith(left_out)]
        metafunc.parametrize("interface", runs, ids=lambda run: run.__name__)
    if "algorithm" in metafunc.fixturenames:
        from tests.support.interfaces import ALGORITHMS

        metafunc.parametrize("algorithm", [a for a in ALGORITHMS if not a.startswith(left_out)])


@pytest.fixture
def screened(monkeypatch):
    """Even a tiny model takes the step of a large one: screened, and written in place."""
    from shampoo_ref.backend import Backend
    from shampoo_ref.runtime import screen

    monkeypatch.setattr(Backend, "small_model", lambda self, device: 0)
    monkeypatch.setattr("shampoo_ref.adapters.tuning.GPU_SMALL_MODEL", 0)
    monkeypatch.setattr(screen, "unvouched", spy := mock.Mock(wraps=screen.unvouched))
    yield
    assert spy.called, "no step took the path of a large model"


@pytest.fixture
def device(request):
    return request.config.getoption("--device")
