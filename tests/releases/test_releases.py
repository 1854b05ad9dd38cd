"""Every file that a release wrote opens by the documented call, and gives that release's step."""

import ast
import dataclasses
import json
import re
import tarfile
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
import torch.distributed.checkpoint as dcp
from flax import serialization
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import set_state_dict

import shampoo_ref as sr
from shampoo_ref.adapters.torch import load_by_name
from shampoo_ref.conformance.cli import main
from shampoo_ref.variants import NON_NEGATIVE, option
from tests.releases.runs import CASES, FIRST_RELEASE, STEPS, JaxRun, TorchRun, cases_of
from tests.support.interfaces import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

HERE = Path(__file__).parent
SECOND_RELEASE = "da05556"
RELEASES = [FIRST_RELEASE, SECOND_RELEASE]
STORED = [(release, name) for release in RELEASES for name in cases_of(release)]

TORCH_FORMS = ["torch.safetensors", "torch.pt", "distributed", "flattened"]
JAX_FORMS = ["jax.safetensors", "flax.msgpack", "orbax"]
OLD_ROLES = {"head.weight": "matrix"}

# The changelog sends these through a migration, since their structure is not today's.
MIGRATED = {
    (FIRST_RELEASE, "muon_convolution"): {"distributed", "flattened", "flax.msgpack", "orbax"},
    (FIRST_RELEASE, "bfloat16"): {"distributed", "flattened", "flax.msgpack", "orbax"},
    (SECOND_RELEASE, "muon"): {"orbax"},
    (SECOND_RELEASE, "muon_convolution"): {"orbax"},
    (SECOND_RELEASE, "bfloat16"): {"orbax"},
    (SECOND_RELEASE, "mixed"): {"orbax"},
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")
    for release in RELEASES:
        with tarfile.open(HERE / f"{release}.tar.xz") as archive:
            archive.extractall(folder / release, filter="data")
    return folder


def upgraded(release, name):
    """The case as the changelog says to build it."""
    is_regrouped = (release, name) == (FIRST_RELEASE, "mixed")
    return CASES[name]._replace(roles=OLD_ROLES if is_regrouped else None)


def load(run, path):
    if path.name == "torch.safetensors":
        run.optimizer.load(path)
    elif path.name == "torch.pt":
        run.optimizer.load_state_dict(torch.load(path, weights_only=True))
    elif path.name in ("distributed", "flattened"):
        saved = run.distributed_state(flattened=path.name == "flattened")
        dcp.load(saved, checkpoint_id=path)
        parts = {"model_state_dict": saved["model"], "optim_state_dict": saved["optimizer"]}
        set_state_dict(run.model, run.optimizer, **parts)
    elif path.name == "jax.safetensors":
        run.state = run.tx.restore(sr.Checkpoint.load(path), run.params)
    elif path.name == "flax.msgpack":
        run.state = serialization.from_bytes(run.state, path.read_bytes())
    else:
        run.state = ocp.StandardCheckpointer().restore(path, run.state)


def migrate(run, path):
    if path.name == "flax.msgpack":
        run.state = run.tx.restore(serialization.msgpack_restore(path.read_bytes()), run.params)
    elif path.name == "orbax":
        run.state = run.tx.restore(ocp.StandardCheckpointer().restore(path), run.params)
    else:
        dcp_to_torch_save(path, path.with_name("whole.pt"))
        saved = torch.load(path.with_name("whole.pt"), weights_only=True)
        load_by_name(run.model, run.optimizer, saved["optimizer"])


def assert_next_update(run, folder):
    is_torch = isinstance(run, TorchRun)
    expected = np.load(folder / ("torch-update.npz" if is_torch else "jax-update.npz"))
    found = run.step(STEPS + 1)
    assert found.keys() == expected.keys()
    for name, update in found.items():
        if (folder.parent.name, folder.name) == (FIRST_RELEASE, "bfloat16"):
            # With the carry, an update is a change of its parameter, whose spacing is up to 2⁻⁷.
            np.testing.assert_allclose(update, expected[name], rtol=0, atol=2**-7)
        else:
            assert relative_error(update, expected[name]) < (1e-11 if is_torch else 1e-6), name


def run_for(form, case):
    return TorchRun(case) if form in TORCH_FORMS else JaxRun(case)


@pytest.mark.parametrize("form", TORCH_FORMS + JAX_FORMS)
@pytest.mark.parametrize(("release", "name"), STORED)
def test_a_checkpoint_gives_the_update_that_its_release_gave(files, release, name, form):
    run, folder = run_for(form, upgraded(release, name)), files / release / name
    needs_migration = form in MIGRATED.get((release, name), ())
    (migrate if needs_migration else load)(run, folder / form)
    assert_next_update(run, folder)


@pytest.mark.parametrize("form", ["distributed", "flattened", "flax.msgpack", "orbax"])
def test_the_migration_names_the_roles_that_keep_the_old_groups(files, form):
    folder = files / FIRST_RELEASE / "mixed"
    with pytest.raises(sr.CheckpointError, match="pass it roles=") as refusal:
        migrate(run_for(form, CASES["mixed"]), folder / form)
    roles = ast.literal_eval(str(refusal.value).partition("roles=")[2])
    run = run_for(form, CASES["mixed"]._replace(roles=roles))
    migrate(run, folder / form)
    assert_next_update(run, folder)


@pytest.mark.parametrize("form", ["distributed", "flattened"])
@pytest.mark.parametrize(
    ("name", "ours", "refusing"),
    [
        ("recommended", 0.01, [load, migrate]),
        ("recommended", 0.0, [migrate]),  # Torch does not show us a key that we do not ask for.
        ("adamw_shampoo", 0.01, [load, migrate]),
    ],
)
def test_a_later_option_in_a_file_of_version_1_is_checked(files, form, name, ours, refusing):
    case = CASES[name]._replace(options=CASES[name].options | {"relative_ridge": ours})
    for call in refusing:
        with pytest.raises(sr.CheckpointError, match=rf"relative_ridge=.* {ours} here"):
            call(TorchRun(case), files / SECOND_RELEASE / name / form)


def with_new_options(method):
    """The class as a later release might declare it, with an option of each kind."""

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Later(method):
        shaping: float = option(0.0, NON_NEGATIVE, "")
        scheduled: float = option(0.0, NON_NEGATIVE, "", traceable=True)
        unsaved: float = option(0.0, NON_NEGATIVE, "", saved=False)
        sequence: tuple = (1.0, 2.0)

    Later.__name__ = method.__name__
    return Later


@pytest.mark.parametrize("release", RELEASES)
def test_a_new_option_asks_nothing_new_of_an_old_file(files, release, monkeypatch):
    from shampoo_ref.adapters import torch as adapter

    later = with_new_options(sr.methods.Shampoo)
    monkeypatch.setattr(sr.methods, "Shampoo", later)
    monkeypatch.setattr(adapter, "Shampoo", adapter.from_method(later))
    case, folder = CASES["shampoo"], files / release / "shampoo"
    for form in TORCH_FORMS + JAX_FORMS:
        run = run_for(form, case._replace(options=case.options | {"unsaved": 1.0}))
        load(run, folder / form)
        if form in TORCH_FORMS:
            assert run.optimizer.param_groups[0]["shaping"] == 0.0
            assert_next_update(run, folder)
        else:
            assert run.state.count == STEPS
        run = run_for(form, case._replace(options=case.options | {"shaping": 1.0}))
        with pytest.raises((ValueError, dcp.CheckpointException), match="shaping"):
            load(run, folder / form)


@pytest.mark.parametrize(("release", "name"), STORED)
def test_a_recording_replays(files, release, name):
    assert main(["replay", str(files / release / name / "recording.npz")]) == 0


@pytest.mark.parametrize("release", RELEASES)
def test_every_vector_runs_and_passes(files, release, tmp_path):
    paths = sorted((files / release / "vectors").iterdir())
    assert len(paths) >= 3
    for path in paths:
        report = tmp_path / "report.json"
        assert main(["check", "--backend=numpy", f"--vectors={path}", f"--json={report}"]) == 0
        for vector in json.loads(path.read_text())["vectors"]:
            assert json.dumps(vector["case"]["id"]) in report.read_text()


def test_no_file_holds_an_absolute_path(files):
    for path in filter(Path.is_file, files.rglob("*")):
        assert not re.search(rb"/(tmp|home|Users|var)/", path.read_bytes()), path
