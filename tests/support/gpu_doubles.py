"""A plugin that runs the GPU's tests without one: pytest -p tests.support.gpu_doubles"""

from tests.support import fake_cuda, fake_cupy


def pytest_configure(config):
    config.option.device = "cuda"
    fake_cupy.install()
    fake_cuda.install()
