"""Store the files that a release writes, for test_releases.py. Run it once for each release:

    python tests/releases/write.py COMMIT

It runs that commit's code, and writes COMMIT.tar.xz beside this script.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from runs import STEPS, JaxRun, TorchRun, cases_of

HERE = Path(__file__).resolve().parent
LONGEST_VECTOR = 28_400  # Characters.


def main(commit):
    with tempfile.TemporaryDirectory() as scratch:
        source, files = Path(scratch, "source"), Path(scratch, "files")
        code = subprocess.check_output(["git", "archive", commit], cwd=HERE.parents[1])
        with tarfile.open(fileobj=io.BytesIO(code)) as archive:
            archive.extractall(source, filter="data")
        files.mkdir()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(source), str(HERE)])}
        command = [sys.executable, "-c", f"import write; write.write_files({commit!r})"]
        subprocess.run(command, cwd=files, env=environment, check=True)
        with tarfile.open(HERE / f"{commit}.tar.xz", "w:xz") as archive:
            for path in sorted(path for path in files.rglob("*") if path.is_file()):
                content = path.read_bytes()
                if scratch.encode() in content:
                    sys.exit(f"{path} holds an absolute path")
                member = tarfile.TarInfo(path.relative_to(files).as_posix())
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def write_files(commit):
    """Into the current folder, by relative paths, since some formats record the path."""
    for name, case in cases_of(commit).items():
        Path(name).mkdir()
        write_torch(case, Path(name))
        write_recording(case, Path(name))
        write_jax(case, Path(name))
    write_vectors(Path("vectors"))


def write_torch(case, folder):
    import torch
    import torch.distributed.checkpoint as dcp

    run = TorchRun(case)
    for number in range(1, STEPS + 1):
        run.step(number)
    run.optimizer.save(folder / "torch.safetensors")
    torch.save(run.optimizer.state_dict(), folder / "torch.pt")
    dcp.save(run.distributed_state(flattened=False), checkpoint_id=folder / "distributed")
    dcp.save(run.distributed_state(flattened=True), checkpoint_id=folder / "flattened")
    np.savez(folder / "torch-update.npz", **run.step(STEPS + 1))


def write_recording(case, folder):
    from shampoo_ref.conformance.recorder import record

    run = TorchRun(case)
    with record(run.optimizer, folder / "recording.npz"):
        for number in range(1, STEPS + 1):
            run.step(number)


def write_jax(case, folder):
    import orbax.checkpoint as ocp
    from flax import serialization

    run = JaxRun(case)
    for number in range(1, STEPS + 1):
        run.step(number)
    run.tx.checkpoint(run.state, run.params).save(folder / "jax.safetensors")
    (folder / "flax.msgpack").write_bytes(serialization.to_bytes(run.state))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save((folder / "orbax").absolute(), run.state)
    # Orbax puts the absolute path in this note, and only ever looks whether the note exists.
    (folder / "orbax" / "commit_success.txt").write_text("")
    np.savez(folder / "jax-update.npz", **run.step(STEPS + 1))


def write_vectors(folder):
    """Each exported file, cut down to the shortest vector of each kind."""
    export = [sys.executable, "-m", "shampoo_ref.conformance", "export"]
    can_generate = "--generated" in subprocess.check_output([*export, "--help"], text=True)
    subprocess.run([*export, folder, *(["--generated"] if can_generate else [])], check=True)
    (folder / "schema.json").unlink()
    for path in folder.iterdir():
        exported, shortest = json.loads(path.read_text()), {}
        for text in sorted(map(json.dumps, exported["vectors"]), key=len):
            if len(text) <= LONGEST_VECTOR:
                vector = json.loads(text)
                kind, _, _ = vector["case"]["id"].rpartition("/")
                shortest.setdefault(kind, vector)
        path.write_text(json.dumps(exported | {"vectors": list(shortest.values())}))


if __name__ == "__main__":
    main(*sys.argv[1:])
