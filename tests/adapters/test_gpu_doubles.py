"""The GPU's tests, against test doubles. This shows which calls are made, and is no GPU run."""

import subprocess
import sys

import pytest

from benchmarks import gpu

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


BLOCKED = """
import runpy, sys
for name in "accelerate cvxpy hypothesis jsonschema lightning matplotlib orbax psutil".split():
    sys.modules[name] = None
for name in "pytorch_optimizer sklearn torch_optimizer transformers".split():
    sys.modules[name] = None
sys.argv = sys.argv[1:]
runpy.run_module(sys.argv[0], run_name="__main__")
"""


def test_make_gpu_needs_only_the_packages_that_it_lists(pytestconfig, tmp_path):
    words = {word for command in gpu.checks("cpu", tmp_path).values() for word in command}
    collect = ["pytest", "--collect-only", "--disable-plugin-autoload"]
    collect += sorted(word for word in words if word.endswith(".py"))
    speed = [*gpu.timed("cpu", tmp_path)["jax"][1:], "--refresh-every=2"]
    for command in (collect, speed):
        run = subprocess.run(
            [sys.executable, "-c", BLOCKED, *command],
            capture_output=True,
            text=True,
            cwd=pytestconfig.rootpath,
        )
        assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]
    assert "JAX float64" in (tmp_path / "jax.json").read_text()
