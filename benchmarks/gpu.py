"""Everything that needs a GPU, within ten minutes: the checks, and then the benchmarks.

It needs no network and installs nothing. `--device cpu` rehearses it, with small shapes.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

# When the checks and each timed stage must end, in seconds. A rehearsal may have few cores.
_DEADLINES = {"cuda": (200, 380, 470, 520, 580), "cpu": (1800, 1900, 2000, 2100, 2200)}

_PACKAGES = [
    *("numpy", "array_api_compat", "array_api_strict", "jinja2", "mpmath", "msgspec", "rich"),
    *("safetensors", "threadpoolctl", "torch", "jax", "optax", "flax", "scipy"),
    *("pytest", "pytest_timeout"),
]
_FOR_EVERY_BACKEND = [
    f"tests/core/test_{name}.py" for name in ("hard_inputs", "large_stacks", "solvers")
]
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
    for backend in backends(device):
        check = ["-m", "shampoo_ref.conformance", "check", f"--backend={backend}"]
        commands[f"check-{backend}"] = [
            *check,
            f"--device={device}",
            f"--json={out}/{backend}.json",
        ]
    tests = ["-m", "pytest", "-v", f"--device={device}"]  # Each result is logged as it comes.
    for file in _FOR_EVERY_BACKEND:
        commands[f"{Path(file).stem}-jax"] = [*tests, file, "-k", "Jax or jit"]
        commands[f"{Path(file).stem}-eager"] = [*tests, file, "-k", "not Jax and not jit"]
    for file in _FOR_EAGER_BACKENDS:
        commands[Path(file).stem] = [*tests, file, "-k", "not Jax and not jit"]
    return commands


def timed(device: str, out: Path) -> dict[str, list[str]]:
    """The most valuable go first. Each has the GPU to itself, and writes its file as it goes."""
    models, sizes = (["--workloads=text-8x1"], ["--sizes=40"]) if device == "cpu" else ([], [])
    speed = ["benchmarks.speed", *models, "--settings", "20", "1", "--rounds=2", "--skip"]
    programs = {
        "speed": [*speed, "JAX", "eigenvectors"],
        "dash": ["benchmarks.dash", *models],
        "solvers": ["benchmarks.solvers", *sizes],
        "speed-jax": [*speed, "Google", "Meta", "CuPy"],  # Most of its time goes to compiling.
    }
    return {
        name: ["-m", *program, f"--device={device}", f"--json={out}/{name}.json"]
        for name, program in programs.items()
    }


def run(commands: dict[str, list[str]], out: Path, deadline: float) -> Iterator[tuple[str, str]]:
    """Each command's verdict, as it ends. Its output goes to a log in `out`."""
    # JAX would otherwise reserve most of the GPU.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1"}
    running = {}
    for name, command in commands.items():
        with (out / f"{name}.log").open("w") as log:
            running[name] = subprocess.Popen(
                [sys.executable, *command], stdout=log, stderr=log, env=environment
            )
    while running:
        time.sleep(0.2)
        for name, process in list(running.items()):
            if (status := process.poll()) is not None or time.monotonic() > deadline:
                running.pop(name).kill()
                yield name, {None: "out of time", 0: "passed"}.get(status, "failed")


def backends(device: str) -> list[str]:
    return ["cupy" if device == "cuda" else "numpy", "torch", "jax"]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, required=True, help="for report.json and the logs")
    args, start = parser.parse_args(argv), time.monotonic()
    needed = dict.fromkeys([*_PACKAGES, *backends(args.device)])
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        sys.exit(f"Cannot run without these packages: {', '.join(missing)}")
    probe = [sys.executable, "-c", _DESCRIBE, args.device, *backends(args.device)]
    described = subprocess.run(probe, capture_output=True, text=True)
    if described.returncode:
        sys.exit(f"Cannot run on {args.device}: {described.stderr.strip().splitlines()[-1]}")
    args.out.mkdir(parents=True, exist_ok=True)
    stages = [checks(args.device, args.out)]
    stages += [{name: command} for name, command in timed(args.device, args.out).items()]
    verdicts = {name: "not run" for stage in stages for name in stage}
    report = {"version": 1, "machine": json.loads(described.stdout), "verdicts": verdicts}
    for old in args.out.glob("*.json"):
        if old.stem in (*verdicts, *backends(args.device), "report"):
            old.unlink()
    for stage, seconds in zip(stages, _DEADLINES[args.device], strict=True):
        for name, verdict in run(stage, args.out, start + seconds):
            verdicts[name], report["seconds"] = verdict, round(time.monotonic() - start)
            print(f"{name}: {verdict}", flush=True)
            (args.out / "report.json").write_text(json.dumps(report, indent=1))
    return 0 if set(verdicts.values()) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
