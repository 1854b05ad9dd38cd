import re
import socket
import subprocess
import sys
from pathlib import Path

from shampoo_ref.conformance.cli import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "distributed.py"


def torchrun(processes, *arguments):
    """The losses that the example prints."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    done = subprocess.run([*launcher, EXAMPLE, *arguments], capture_output=True, timeout=200)
    assert done.returncode == 0, done.stderr.decode()
    return [float(loss) for loss in re.findall(rb"loss (\S+)", done.stdout)]


def test_the_example_trains_under_ddp_and_resumes_under_fsdp(tmp_path):
    first = torchrun(2, "--checkpoint", tmp_path)
    second = torchrun(2, "--checkpoint", tmp_path, "--fsdp")
    assert first[-1] < first[0] / 3
    assert second[0] < first[0] / 3


def test_check_runs_the_vectors_sharded(capsys):
    cases = [f"--case={pattern}" for pattern in ("*/trajectory/*", "*/model/*", "shampoo/large/*")]
    assert main(["check", "--world-size", "3", "--profile", "float64", *cases]) == 0
    assert "3 processes" in capsys.readouterr().out
