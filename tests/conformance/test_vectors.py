"""The stored vectors are the oracle's, and are fit to ship."""

import codecs
import json
import math

import jsonschema
import msgspec
import pytest

from shampoo_ref.conformance import vectors
from shampoo_ref.conformance.checking.results import expected_outputs, worst_error
from shampoo_ref.conformance.cli import main
from shampoo_ref.conformance.family import family_names, load_family
from shampoo_ref.conformance.generation.drafts import Drafter
from shampoo_ref.conformance.generation.tolerances import (
    UnfitCase,
    expected_of,
    make_vector,
    tolerance,
)
from shampoo_ref.conformance.model import Array
from shampoo_ref.conformance.oracle.exact import Arithmetic
from shampoo_ref.conformance.ports.backends.base import METHODS


def is_small(case):
    return math.prod(case.param.shape if case.param else ()) <= 100


@pytest.mark.parametrize("name", family_names())
def test_a_sample_recomputes(name):
    family = load_family(name)
    for vector in [v for v in vectors.load_vectors(name) if is_small(v.case)][::7]:
        profile, stored = next(iter(vector.tolerances.items()))
        ar = Arithmetic(profile)
        expected = expected_of(family, vector.case, ar)
        assert worst_error(expected_outputs(vector), expected) <= 2**-52, vector.case.id
        assert sorted(ar.rules) == vector.rules
        # The perturbed runs use this machine's LAPACK.
        assert stored / 4 <= tolerance(family.oracle, vector.case, expected, profile) <= stored * 4


@pytest.mark.parametrize("name", family_names())
def test_every_case_is_stored(name):
    drafted = [(draft.case.id, draft.case.options) for draft in load_family(name).cases(0)]
    assert drafted == [(v.case.id, v.case.options) for v in vectors.load_vectors(name)]


def test_ids_are_unique_and_the_files_are_small():
    ids = [vector.case.id for vector in vectors.load_vectors()]
    assert len(set(ids)) == len(ids)
    assert sum(vectors.path_of(name).stat().st_size for name in family_names()) <= 5e6


def test_every_option_of_shampoo_has_a_vector_in_both_precisions():
    wanted = METHODS["adamw_shampoo"].declarations().keys()
    for profile in ("float64", "float32"):
        cases = [v.case for v in vectors.load_vectors("shampoo") if profile in v.tolerances]
        pinned = {option for case in cases for option in case.options}
        inert = {"on_nonfinite", "solver", "state_device", "log_metrics", "seed"}
        assert wanted - pinned <= {"state_dtype", *inert}


def test_tolerances_follow_the_conditioning():
    family, drafter = load_family("shampoo"), Drafter("shampoo", 0, {"lr": 1.0})

    def vector(eps):
        return make_vector(family, drafter.trajectory("singular", "", (6,), 2, eps=eps))

    easy, hard = vector(1.0), vector(1e-10)
    assert hard.tolerances["float64"] > 1000 * easy.tolerances["float64"]
    assert "float32" in easy.tolerances
    assert "float32" not in hard.tolerances
    # The second gradient's new direction is as weak as the ridge.
    first = drafter.random("first", 6)
    gradients = [first, first + 2**-21 * drafter.random("second", 6)]
    with pytest.raises(UnfitCase, match="ill-conditioned"):
        make_vector(family, drafter.trajectory("unfit", "", gradients=gradients, eps=1e-30))


def test_export_writes_plain_json_that_fits_its_schema(tmp_path):
    folder = tmp_path / "new" / "folder"
    assert main(["export", str(folder)]) == 0
    validator = jsonschema.Draft202012Validator(json.loads((folder / "schema.json").read_bytes()))
    for name in family_names():
        file = json.loads((folder / f"{name}.json").read_bytes(), parse_constant=pytest.fail)
        assert len(file["vectors"]) == len(vectors.load_vectors(name))
        file["vectors"] = file["vectors"][::10]
        validator.validate(file)
        assert not validator.is_valid(file | {"version": 5})


def test_export_onto_a_file_names_the_cause(tmp_path, capsys):
    (tmp_path / "file").write_text("kept")
    assert main(["export", str(tmp_path / "file")]) == 2
    assert "File exists" in capsys.readouterr().err
    assert (tmp_path / "file").read_text() == "kept"


def test_regenerate_rewrites_one_family(tmp_path, monkeypatch, capsys):
    family, stored = load_family("shampoo"), vectors.load_vectors("shampoo")[:2]
    drafts = iter(family.cases(0))
    monkeypatch.setitem(vars(family), "cases", lambda seed: [next(drafts), next(drafts)])
    monkeypatch.setattr(vectors, "FOLDER", tmp_path)
    assert main(["regenerate", "shampoo"]) == 0
    (written,) = tmp_path.iterdir()
    found = json.loads(written.read_bytes())["vectors"]
    assert [v["expected"] for v in found] == [
        json.loads(msgspec.json.encode(v.expected)) for v in stored
    ]
    assert main(["regenerate", "soup"]) == 2
    assert "no family 'soup'" in capsys.readouterr().err


def test_an_array_must_fill_its_shape():
    with pytest.raises(msgspec.ValidationError, match="does not hold 3 entries"):
        msgspec.json.decode(b'{"shape": [2, 2], "data": [1, 2, 3]}', type=Array)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"expected": [{}]}, "lacks its expected arrays"),
        ({"tolerances": {"float64": -1}}, "tolerances above zero"),
        ({"expected": [{"update": {"shape": [], "data": [0]}}]}, "4 gradients for 1 expected"),
        ({"expected": [{"update": {"shape": [], "data": [0]}}] * 4}, "updates of shape [5, 3]"),
    ],
)
def test_a_bad_file_is_not_blamed_on_the_port(change, cause, tmp_path, capsys):
    (vector,) = [v for v in vectors.load_vectors() if v.case.id == "shampoo/trajectory/tall"]
    changed = [msgspec.to_builtins(vector) | change]
    file = {"version": 1, "family": "mine", "credit": "", "vectors": changed}
    (path := tmp_path / "bad.json").write_text(json.dumps(file), "utf-8")
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--backend=numpy", f"--vectors={path}"])
    assert cause in capsys.readouterr().err


def test_a_file_above_the_limit_is_refused_by_its_size(tmp_path, capsys):
    with (path := tmp_path / "huge.json").open("wb") as file:
        file.truncate(vectors.SIZE_LIMIT + 1)
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--backend=numpy", f"--vectors={path}"])
    assert "larger than the limit of 256 MiB" in capsys.readouterr().err


def test_a_file_may_begin_with_a_bom(tmp_path):
    (path := tmp_path / "bom.json").write_bytes(
        codecs.BOM_UTF8 + vectors.path_of("composite").read_bytes()
    )
    assert vectors.read_file(path) == vectors.load_file("composite")
