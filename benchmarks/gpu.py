"""Everything that needs a GPU, within ten minutes: `check`, the hard inputs, then the benchmark.

It needs no network and installs nothing. `--device cpu` rehearses it, with small shapes.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

# When the checks and the benchmark must end, in seconds. A rehearsal may have few cores.
_DEADLINES = {"cuda": (270, 570), "cpu": (900, 1200)}

_TESTS = [
    "tests/core/test_hard_inputs.py",
    "tests/core/test_checkpoints.py",
    "tests/adapters/test_torch.py",
]
_DESCRIBE = (
    "import importlib, json, sys; from benchmarks.machine import describe_machine; "
    "[importlib.import_module(name) for name in sys.argv[2:]]; "
    "print(json.dumps(describe_machine(sys.argv[1])))"
)


def checks(device: str, out: Path) -> dict[str, list[str]]:
    """They are independent, and mostly wait for the host, so they run side by side."""
    commands = {}
    for backend in _backends(device):
        check = ["-m", "shampoo_ref.conformance", "check", f"--backend={backend}"]
        commands[f"check-{backend}"] = [
            *check,
            f"--device={device}",
            f"--json={out}/{backend}.json",
        ]
    tests = ["-m", "pytest", "-q", f"--device={device}"]
    commands["tests-eager"] = [*tests, *_TESTS, "-k", "not Jax and not jit"]
    commands["tests-jax"] = [*tests, _TESTS[0], "-k", "Jax or jit"]
    return commands


def benchmark(device: str, out: Path) -> list[str]:
    command = ["-m", "benchmarks.speed", f"--device={device}", f"--json={out}/speed.json"]
    small = ["--workloads", "matrix"] if device == "cpu" else []
    return [*command, "--skip", "Google", "eigenvectors", "--rounds=2", *small]


def run(commands: dict[str, list[str]], out: Path, deadline: float) -> dict[str, str]:
    """Each command's verdict. Its output goes to a log in `out`."""
    # JAX would otherwise reserve most of the GPU.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    processes = {}
    for name, command in commands.items():
        with (out / f"{name}.log").open("w") as log:
            processes[name] = subprocess.Popen(
                [sys.executable, *command], stdout=log, stderr=log, env=environment
            )
    verdicts = {}
    for name, process in processes.items():
        try:
            status = process.wait(max(deadline - time.monotonic(), 0))
            verdicts[name] = "failed" if status else "passed"
        except subprocess.TimeoutExpired:
            process.kill()
            verdicts[name] = "out of time"
        print(f"{name}: {verdicts[name]}", flush=True)
    return verdicts


def _backends(device: str) -> list[str]:
    return ["cupy" if device == "cuda" else "numpy", "torch", "jax"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, required=True, help="for report.json and the logs")
    args, start = parser.parse_args(), time.monotonic()
    probe = [sys.executable, "-c", _DESCRIBE, args.device, *_backends(args.device)]
    described = subprocess.run(probe, capture_output=True, text=True)
    if described.returncode:
        sys.exit(f"Cannot run on {args.device}: {described.stderr.strip().splitlines()[-1]}")
    args.out.mkdir(parents=True, exist_ok=True)
    speed = args.out / "speed.json"
    speed.unlink(missing_ok=True)
    checks_end, benchmark_ends = (start + seconds for seconds in _DEADLINES[args.device])
    verdicts = run(checks(args.device, args.out), args.out, checks_end)
    verdicts |= run({"speed": benchmark(args.device, args.out)}, args.out, benchmark_ends)
    report: dict[str, Any] = {"version": 1, "machine": json.loads(described.stdout)}
    report |= {"verdicts": verdicts, "seconds": round(time.monotonic() - start)}
    report["speed"] = json.loads(speed.read_text())["cells"] if speed.exists() else []
    (args.out / "report.json").write_text(json.dumps(report, indent=1))
    return 0 if set(verdicts.values()) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
