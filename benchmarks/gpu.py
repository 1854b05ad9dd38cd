"""Everything that needs a GPU: the checks, and then the benchmarks.

It needs no network and installs nothing. `--device cpu` rehearses it, with small shapes.
"""

import argparse
import importlib.util
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

# How long each stage may take, with 16 cores. The most valuable go first.
_SECONDS = {"checks": 1500, "meta": 420, "dash": 180, "jax": 600, "solvers": 180}
_REHEARSAL_SLOWDOWN = 10

_PACKAGES = [
    *("numpy", "array_api_compat", "array_api_strict", "jinja2", "mpmath", "msgspec", "rich"),
    *("safetensors", "threadpoolctl", "torch", "jax", "optax", "flax", "scipy"),
    *("pytest", "pytest_timeout"),
]
_FOR_EVERY_BACKEND = [
    f"tests/core/test_{name}.py" for name in ("hard_inputs", "large_stacks", "solvers")
]
# Each compiles for minutes.
_PARTS_FOR_JAX = (
    "odd_shapes",
    "gradient and not odd_shapes",
    "not gradient and not odd_shapes",
)
_EAGER_FILES = ("checkpoints", "devices", "layouts", "narrow_parameters", "screened_step")
_FOR_EAGER_BACKENDS = [
    *(f"tests/core/test_{name}.py" for name in _EAGER_FILES),
    "tests/adapters/test_torch.py",
    "tests/adapters/test_gpu.py",
]
_DESCRIBE = (
    "import importlib, json, sys; from benchmarks.machine import describe_machine; "
    "[importlib.import_module(name) for name in sys.argv[2:]]; "
    "print(json.dumps(describe_machine(sys.argv[1])))"
)


def checks(device: str, out: Path) -> dict[str, list[str]]:
    """They are independent, and mostly wait for the host, so they run side by side."""
    commands = {}
    for backend, profile in itertools.product(backends(device), ("float64", "mixed", "float32")):
        name = f"check-{backend}-{profile}"
        commands[name] = [
            *("-m", "shampoo_ref.conformance", "check", "--thorough"),
            *(f"--backend={backend}", f"--profile={profile}", f"--device={device}"),
            f"--json={out}/{name}.json",
        ]
    tests = ["-m", "pytest", "-v", f"--device={device}"]  # Each result is logged as it comes.
    for file in _FOR_EVERY_BACKEND:
        commands[f"{Path(file).stem}-eager"] = [*tests, file, "-k", "not Jax and not jit"]
    for at, words in enumerate(_PARTS_FOR_JAX):
        commands[f"tests-jax-{at}"] = [
            *tests,
            *_FOR_EVERY_BACKEND,
            "-k",
            f"(Jax or jit) and {words}",
        ]
    for file in _FOR_EAGER_BACKENDS:
        commands[Path(file).stem] = [*tests, file, "-k", "not Jax and not jit"]
    return commands


def timed(device: str, out: Path) -> dict[str, list[str]]:
    """Each has the GPU to itself, and writes its file as it goes."""
    models, sizes = (["--workloads=text-8x1"], ["--sizes=40"]) if device == "cpu" else ([], [])
    programs = {name: ["benchmarks.gpu_speed", name, *models] for name in ("meta", "dash", "jax")}
    programs["solvers"] = ["benchmarks.solvers", *sizes]
    return {
        name: ["-m", *program, f"--device={device}", f"--json={out}/{name}.json"]
        for name, program in programs.items()
    }


def run(commands: dict[str, list[str]], out: Path, seconds: float) -> Iterator[tuple[str, str]]:
    """Each command's verdict, as it ends. Its output goes to a log in `out`."""
    # JAX would otherwise reserve most of the GPU.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1"}
    running, deadline = {}, time.monotonic() + seconds
    for name, command in commands.items():
        with (out / f"{name}.log").open("w") as log:
            running[name] = subprocess.Popen(
                [sys.executable, *command], stdout=log, stderr=log, env=environment, process_group=0
            )
    try:
        while running and time.monotonic() < deadline:
            time.sleep(0.2)
            for name in [name for name, process in running.items() if process.poll() is not None]:
                yield name, "failed" if running.pop(name).returncode else "passed"
    finally:
        for process in running.values():
            os.killpg(process.pid, signal.SIGKILL)  # With any workers that it started.
    for name in running:
        yield name, "out of time"


def backends(device: str) -> list[str]:
    return ["cupy" if device == "cuda" else "numpy", "torch", "jax"]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, required=True, help="for report.json and the logs")
    parser.add_argument("--stages", nargs="+", choices=list(_SECONDS), default=list(_SECONDS))
    args, start = parser.parse_args(argv), time.monotonic()
    needed = dict.fromkeys([*_PACKAGES, *backends(args.device)])
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        sys.exit(f"Cannot run without these packages: {', '.join(missing)}")
    probe = [sys.executable, "-c", _DESCRIBE, args.device, *backends(args.device)]
    described = subprocess.run(probe, capture_output=True, text=True)
    if described.returncode:
        sys.exit(f"Cannot run on {args.device}: {described.stderr.strip().splitlines()[-1]}")
    args.out.mkdir(parents=True, exist_ok=True)
    stages = {"checks": checks(args.device, args.out)}
    stages |= {name: {name: command} for name, command in timed(args.device, args.out).items()}
    verdicts = {name: "not run" for stage in args.stages for name in stages[stage]}
    report = {"version": 1, "machine": json.loads(described.stdout), "verdicts": verdicts}
    for old in args.out.glob("*.json"):
        if old.stem in (*verdicts, "report"):
            old.unlink()
    for stage in args.stages:
        seconds = _SECONDS[stage] * (1 if args.device == "cuda" else _REHEARSAL_SLOWDOWN)
        for name, verdict in run(stages[stage], args.out, seconds):
            verdicts[name], report["seconds"] = verdict, round(time.monotonic() - start)
            print(f"{name}: {verdict}", flush=True)
            (args.out / "report.json").write_text(json.dumps(report, indent=1))
    return 0 if set(verdicts.values()) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
