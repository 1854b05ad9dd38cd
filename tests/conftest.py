import os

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
    """`interface` runs a test through each way in, and `algorithm` on each optimizer."""
    if "interface" in metafunc.fixturenames:
        from tests.support.interfaces import BY_DEVICE

        runs = BY_DEVICE[metafunc.config.getoption("--device")]
        metafunc.parametrize("interface", runs, ids=lambda run: run.__name__)
    if "algorithm" in metafunc.fixturenames:
        from tests.support.interfaces import ALGORITHMS

        metafunc.parametrize("algorithm", ALGORITHMS)


@pytest.fixture
def device(request):
    return request.config.getoption("--device")
