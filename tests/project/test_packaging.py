"""Installed outside the checkout, with no extra, from a wheel and from a git URL."""

import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = ("shampoo_ref", "adapters", "conformance")


def call(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of the working tree's sources, so that building leaves nothing behind here."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in (*SOURCES, "tests", "docs", "examples", "benchmarks"):
        shutil.copytree(ROOT / name, folder / name, True, shutil.ignore_patterns("__pycache__"))
    for name in (
        "pyproject.toml",
        "MANIFEST.in",
        "Makefile",
        "README.md",
        "CHANGELOG.md",
        "LICENSE",
    ):
        shutil.copy(ROOT / name, folder)
    call("git", "init", cwd=folder)
    call("git", "add", ".", cwd=folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    call("git", *author, "commit", "-m", "Sources", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(checkout):
    """Built from the sdist."""
    call(sys.executable, "-m", "build", cwd=checkout)
    (found,) = checkout.glob("dist/*.whl")
    return found


def test_the_wheel_holds_every_source_under_one_top_level_name(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    expected = {
        Path("shampoo_ref", path.relative_to(ROOT))
        .as_posix()
        .replace("shampoo_ref/" * 2, "shampoo_ref/")
        for source in SOURCES
        for path in (ROOT / source).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert names == expected


def test_check_passes_from_a_wheel_and_from_a_git_url(checkout, wheel, tmp_path):
    venv.create(tmp_path, with_pip=True)
    pip, command = tmp_path / "bin" / "pip", tmp_path / "bin" / "shampoo-ref"
    for source in (wheel, f"git+{checkout.as_uri()}"):
        call(pip, "install", "--no-compile", source, cwd=tmp_path)
        table = call(command, "check", "--case=*/tall", "--case=muon/large/*", cwd=tmp_path)
        assert "passed" in table
        assert "not run" in table
        installed = {path.name for path in tmp_path.glob("lib/*/site-packages/*")}
        assert "shampoo_ref" in installed
        assert not installed & {"adapters", "conformance", "torch", "jax"}
        call(pip, "uninstall", "--yes", "shampoo-ref", cwd=tmp_path)


def test_a_checkout_without_symlinks_imports_from_its_own_root(checkout, tmp_path):
    """There, Python finds the checkout before any installed copy."""
    call("git", "clone", "-c", "core.symlinks=false", checkout, tmp_path, cwd=checkout)
    assert (tmp_path / "shampoo_ref" / "adapters").is_file()
    program = f"""
import sys
sys.path.append({sysconfig.get_path("purelib")!r})
from shampoo_ref.adapters import numpy
from shampoo_ref.conformance import cli
print(numpy.__file__)
print(cli.__file__)
"""
    # -S leaves out an editable install's own finder, which knows where the folders are.
    found = call(sys.executable, "-E", "-S", "-c", program, cwd=tmp_path).splitlines()
    assert [Path(path).relative_to(tmp_path).parts[0] for path in found] == list(SOURCES[1:])


def test_the_sdists_tests_run(checkout, wheel, tmp_path):
    with tarfile.open(*checkout.glob("dist/*.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    (folder,) = tmp_path.iterdir()
    chosen = "links_lead or version_1 or a_step_is_pure"  # Every file is imported.
    assert " passed" in call(sys.executable, "-m", "pytest", "-q", "-k", chosen, cwd=folder)


@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
def test_make_replaces_an_environment_that_another_python_left(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    stale = tmp_path / ".venv"
    (stale / "bin").mkdir(parents=True)
    (stale / "bin" / "python").symlink_to(tmp_path / "python3.8")
    for name in ("pyvenv.cfg", "has-dev", "bin/pip"):
        (stale / name).touch(0o755)
    command = "make", f"PYTHON={sys.executable}", ".venv/pyvenv.cfg"
    call(*command, cwd=tmp_path)
    assert not (stale / "has-dev").exists()
    call(stale / "bin" / "pip", "--version", cwd=tmp_path)
    (stale / "has-dev").touch()
    call(*command, cwd=tmp_path)
    assert (stale / "has-dev").exists()
