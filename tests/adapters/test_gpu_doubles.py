"""The GPU's tests, against test doubles. This shows which calls are made, and is no GPU run."""

import subprocess
import sys

import pytest

FILES = [
    "tests/adapters/test_gpu.py",
    *(f"tests/core/test_{name}.py" for name in ("devices", "checkpoints", "narrow_parameters")),
]


@pytest.mark.parametrize("file", FILES)
def test_the_gpu_code_runs_on_the_doubles(file, pytestconfig):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.support.gpu_doubles", file]
    command += ["-k", "not Jax and not jit"]
    run = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr
