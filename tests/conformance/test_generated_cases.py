"""The generated cases, and the float64 oracle that gives their expected values."""

import itertools
import json

import pytest
from msgspec.structs import replace

from shampoo_ref.conformance.checking.results import expected_outputs, worst_error
from shampoo_ref.conformance.checking.runner import check_port
from shampoo_ref.conformance.cli import main
from shampoo_ref.conformance.family import family_names, load_family
from shampoo_ref.conformance.generation import recipes as stored
from shampoo_ref.conformance.generation.suite import EVERYTHING, entries, generated, recipes
from shampoo_ref.conformance.oracle.float64 import Float64Oracle, can_run
from shampoo_ref.conformance.port import Capabilities
from shampoo_ref.conformance.ports.backends.base import METHODS
from shampoo_ref.conformance.vectors import load_vectors, read_file
from tests.support.right_ports import RIGHT_PORTS

RECIPES = list(recipes(EVERYTHING))


def test_the_float64_oracle_agrees_with_mpmath():
    vectors = [vector for vector in load_vectors() if can_run(vector.case)]
    assert {vector.case.algorithm for vector in vectors} == set(METHODS)
    for vector in vectors:
        for profile, tolerance in vector.tolerances.items():
            found = Float64Oracle(profile).expected(vector.case)
            error = worst_error(found, expected_outputs(vector))
            assert error <= tolerance / 2, (vector.case.id, profile)


@pytest.mark.parametrize("name", METHODS)
def test_every_algorithm_has_large_and_long_cases_and_models(name):
    cases = [
        vector.case
        for entry in entries(replace(EVERYTHING, algorithms={name: None}))
        if entry.id.startswith(f"{name}/") and "pairwise" not in entry.id
        for vector in filter(None, [entry.vector()])
    ]
    lacking = {"refresh_schedules"} if name in ("muon", "full_matrix_adagrad") else set()
    tracks = [track for case in cases for track in case.tracks()]
    assert any(290 < length < 300 for track in tracks for length in track.param.shape)
    assert max(len(track.gradients) for track in tracks) >= 600
    assert {feature for case in cases for feature in case.features()} == set(
        EVERYTHING.features
    ) - lacking


def test_any_two_independent_settings_meet():
    settings = {
        "weight_decay": [0.25, None],
        "block_size": [4, None],
        "graft": ["adam", "rmsprop", "adagrad", "sgd", None],
        "refresh_every": [3, None],
        "nesterov": [True, None],
        "order": [1, 2, 3, 4],
        "profile": ["float64", "mixed", "float32"],
    }
    rows = [
        {name: x for name, x in recipe.options.items() if not isinstance(x, list)}
        | {"order": len(recipe.shape), "profile": recipe.profile}
        for recipe in RECIPES
        if (recipe.algorithm, recipe.kind) == ("adamw_shampoo", "pairwise")
    ]
    for one, other in itertools.combinations(settings, 2):
        wanted = set(itertools.product(settings[one], settings[other]))
        assert wanted <= {(row.get(one), row.get(other)) for row in rows}, (one, other)


def test_the_costly_tolerances_are_stored_and_up_to_date():
    fits = json.loads(stored.FITS.read_bytes())
    costly = [r for r in RECIPES if r.kind in ("large", "long") and r.profile != "bfloat16"]
    assert {recipe.id for recipe in costly} <= fits.keys()
    for recipe in [recipe for recipe in costly if recipe.shape == (19, 67, 7)][:3]:
        attempt, tolerance = stored.fit(recipe)
        assert fits[recipe.id] == [attempt, pytest.approx(tolerance, rel=0.6)]


def test_a_port_of_protocol_1_gets_only_what_that_can_express():
    claims = Capabilities(name="old", algorithms={"adamw_shampoo": None})
    made = list(recipes(claims))
    assert {recipe.kind for recipe in made} == {
        "pairwise",
        "shapes",
        "structure",
        "tensors",
        "large",
        "long",
    }
    assert not any(recipe.extra or "on_nonfinite" in recipe.options for recipe in made)


@pytest.mark.parametrize(
    "port", [*RIGHT_PORTS[-2:], *(load_family(name).plain for name in family_names())]
)
def test_a_right_port_passes_them(port):
    report = check_port(port())
    assert (report.verdict, report.diagnoses) == ("passed", [])


def test_they_can_be_exported_and_run_from_the_file(tmp_path, capsys):
    assert main(["export", "--generated", str(tmp_path)]) == 0
    (path,) = tmp_path.glob("generated*")
    files = [read_file(path), read_file(tmp_path / "features.json")]
    assert [file.version for file in files] == [2, 4]
    ids = {vector.case.id for file in files for vector in file.vectors}
    assert len(ids) > 0.95 * len({recipe.id for recipe in RECIPES})
    assert main(["check", "--backend=numpy", f"--vectors={path}", "--case=muon/model/*"]) == 0


def test_bfloat16_has_square_thin_and_long_cases():
    claims = Capabilities(name="muon", algorithms={"muon": ["lr", "betas"]}, profiles=["bfloat16"])
    cases = [vector.case for vector in generated(claims)]
    assert {(61, 61), (150, 15)} <= {case.param.shape for case in cases}
    assert max(len(case.gradients) for case in cases) > 256
