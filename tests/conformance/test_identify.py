"""`identify` finds what is there, and nothing else. benchmarks/descriptions.py has longer runs."""

import json
import random

import pytest
import pytorch_optimizer
import torch

from benchmarks.descriptions import black_box, contradiction
from shampoo_ref.conformance.checking.runner import check_port
from shampoo_ref.conformance.identify import identify
from shampoo_ref.conformance.identify.boxes import BoxPort
from shampoo_ref.conformance.identify.confirmation import like_vectors
from shampoo_ref.conformance.identify.storing import read_description
from shampoo_ref.conformance.model import Description
from tests.support import random_descriptions


def muon(theta=0.85):
    options = {"lr": 0.02, "betas": [theta, 0.95], "iterations": 4}
    conventions = {"norm_eps_added": 1e-6}
    return black_box(Description(algorithm="muon", options=options, conventions=conventions))


@pytest.fixture(scope="module")
def found():
    return identify(muon(), progress=False)


def test_it_finds_the_settings_and_conventions(found):
    assert found.conforms
    assert found.algorithm == "muon"
    assert found.options == {"lr": 0.02, "betas": [0.85, 0.95], "iterations": 4}
    assert found.conventions == {"norm_eps_added": 1e-6}
    assert "muon(lr=0.02, betas=(0.85, 0.95), iterations=4)" in str(found)


def test_a_mistake_matches_but_does_not_conform():
    options = {"lr": 0.01, "betas": [0.9, 0.97], "eps": 1e-8, "refresh_every": 3}
    wrong = Description(algorithm="soap", options=options, mistakes=["SoapCountsItsFirstStep"])
    found = identify(black_box(wrong), progress=False)
    assert (found.matches, found.conforms) == (True, False)
    assert found.mistakes == wrong.mistakes


def test_shampoo_that_merges_small_matrices_is_not_taken_for_adagrad():
    description = random_descriptions.draw(random.Random(88))
    assert "merge" in description.options
    optimizer = black_box(description)
    found = identify(optimizer, progress=False)
    assert (found.matches, found.algorithm) == (True, description.algorithm)
    assert contradiction(optimizer, found, 0) == ""


def test_a_clamped_eps_that_first_shows_on_a_probe_for_decay_is_found():
    description = random_descriptions.draw(random.Random(489))
    found = identify(black_box(description), progress=False)
    assert (found.matches, found.conventions) == (True, {"eps_clamped": True})
    assert found.options["eps"] == pytest.approx(description.options["eps"], rel=0.01)


def test_adamw_is_not_taken_for_a_soap_that_never_refreshes():
    found = identify(lambda params: torch.optim.AdamW(params), progress=False)
    assert found.options["diagonal"]
    assert str(found).startswith("It matches AdamW.")


def test_lion_is_no_match_and_cannot_be_saved(tmp_path):
    found = identify(lambda params: pytorch_optimizer.Lion(params), progress=False)
    assert not found.matches
    assert "They part at step" in str(found)
    with pytest.raises(ValueError, match="none to save"):
        found.save(tmp_path / "lion.json")


def test_an_optimizer_that_does_not_move_is_refused():
    with pytest.raises(ValueError, match="does not move"):
        identify(lambda params: torch.optim.SGD(params, lr=0), progress=False)


@pytest.mark.parametrize(("theta", "verdict"), [(0.85, "passed"), (0.86, "failed")])
def test_a_saved_description_holds_another_optimizer_to_it(found, tmp_path, theta, verdict):
    found.save(tmp_path / "muon.json")
    description = read_description(tmp_path / "muon.json")
    assert description == found.description
    assert check_port(BoxPort(muon(theta), "other"), like_vectors(description)).verdict == verdict


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2"),
        ({"algorithm": "lion"}, "algorithm must be one of"),
        ({"mistakes": ["Unheard"]}, "unknown mistake"),
    ],
)
def test_a_bad_description_is_refused(found, tmp_path, change, message):
    path = tmp_path / "muon.json"
    found.save(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        read_description(path)
