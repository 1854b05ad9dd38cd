"""The features that a port must name: mixed shapes, resuming, schedules of F, and 16 bits."""

import sys
from fractions import Fraction

import numpy as np
import optax
import pytest
import torch

from shampoo_ref.adapters import jax as our_jax
from shampoo_ref.adapters import torch as our_torch
from shampoo_ref.conformance.checking.runner import check_port
from shampoo_ref.conformance.generation.suite import recipes
from shampoo_ref.conformance.model import DEFAULT_FEATURES, FEATURES, Array, Case, narrowed
from shampoo_ref.conformance.oracle.float64 import Float64Oracle
from shampoo_ref.conformance.port import Capabilities
from shampoo_ref.conformance.testing import OptaxPort, SubprocessPort, TorchPort

MUON = {"algorithms": {"muon": ["lr", "betas", "weight_decay"]}, "protocol": 2}


def updates(algorithm, options, start, gradients, **more):
    arrays = {"param": Array.of([start]), "gradients": [Array.of([g]) for g in gradients]}
    case = Case(id="", tier="trajectory", algorithm=algorithm, options=options, **arrays, **more)
    return [step["update"].item() for step in Float64Oracle("float64").expected(case)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_is_torchs(dtype):
    values = np.float32(np.random.default_rng(0).standard_normal(10**5))
    values[:4] = 1 + np.float32([2**-8, 3 * 2**-8, 2**-11, 3 * 2**-11])  # Ties.
    expected = torch.tensor(values).to(getattr(torch, dtype)).double().numpy()
    assert np.array_equal(narrowed(values, dtype), expected)


@pytest.mark.parametrize(("dtype", "gap"), [("bfloat16", 2**-7), ("float16", 2**-10)])
def test_with_the_carry_a_parameter_is_the_exact_sum_rounded(dtype, gap):
    """Exact Muon moves a scalar by lr on each step."""
    options = {"lr": gap * 3 / 17, "iterations": "exact"}
    found = updates("muon", options, 1.0, [-1.0] * 40, param_dtype=dtype)
    assert np.cumsum(found).tolist() == [gap * round(Fraction(3 * k, 17)) for k in range(1, 41)]


def test_a_schedule_of_intervals_refreshes_on_the_specified_steps():
    """With gradients of 1, the factor is k, and a stale root repeats the last step."""
    options = {"lr": 1.0, "eps": 1e-30, "refresh_every": [[1, 2], [7, 5], [12, 3]]}
    refreshes = [1, 2, 4, 6, 10, 12, 15]
    expected = [-(max(r for r in refreshes if r <= k) ** -0.5) for k in range(1, 17)]
    assert updates("shampoo", options, 0.0, [1.0] * 16) == pytest.approx(expected, rel=1e-12)


def test_a_port_gets_only_the_features_that_it_names():
    def met(**claims):
        made = recipes(Capabilities(name="", algorithms={"soap": None}, protocol=2, **claims))
        return {feature for recipe in made for feature in recipe.case().features()}

    assert met() == set(DEFAULT_FEATURES)
    for feature in FEATURES[len(DEFAULT_FEATURES) :]:
        named = {"several_parameters", feature} if feature == "mixed_shapes" else {feature}
        assert met(features=list(named)) == named


def test_the_report_lists_the_others():
    port = TorchPort(
        lambda params, case: our_torch.Muon(params, **case.options), **MUON, orders=[1]
    )
    assert check_port(port).unclaimed == list(FEATURES[len(DEFAULT_FEATURES) :])


def test_a_named_feature_needs_protocol_2():
    report = check_port(TorchPort(None, algorithms={"muon": None}, features=["resume"]))
    assert report.message == "it claims the feature 'resume', which needs protocol 2"


class Forgetful(our_torch.Muon):
    def load_state_dict(self, state_dict):
        pass


@pytest.mark.parametrize(
    ("muon", "named"), [(our_torch.Muon, []), (Forgetful, ["ResumeLosesMomentum"])]
)
def test_torch_resumes_by_its_state_dict(muon, named):
    features = ["resume", "bfloat16_parameters", "float16_parameters"]
    port = TorchPort(lambda params, case: muon(params, **case.options), **MUON, features=features)
    report = check_port(port, patterns=["*/resume/*"] + ["*/narrow/*"] * (not named))
    assert report.verdict == ("failed" if named else "passed")
    assert [found.mistake for found in report.diagnoses] == named


class RemembersStart:
    """It keeps outside its state the parameters that it first saw, and scales by their norm."""

    def init(self, params):
        self.start = float(optax.tree.norm(params))
        return optax.tree.norm(params)

    def update(self, updates, norm, params):
        return [x * (self.start / norm).astype(x.dtype) for x in updates], norm


@pytest.mark.parametrize("hides_state", [False, True])
def test_optax_resumes_from_the_arrays_of_its_state(hides_state):
    def build(case):
        options = dict(case.options)
        ours = our_jax.muon(options.pop("lr"), b1=options.pop("betas")[0], **options)
        return optax.chain(ours, RemembersStart()) if hides_state else ours

    port = OptaxPort(build, **MUON, features=["resume", "bfloat16_parameters"])
    report = check_port(port, patterns=["*/resume/*", "*/narrow/*"])
    assert report.verdict == ("failed" if hides_state else "passed")


PROGRAM = """
import json, sys
import numpy as np

claims = {"name": "mine", "algorithms": {"full_matrix_adagrad": ["lr", "delta"]}, "orders": [1]}
for line in sys.stdin:
    request = json.loads(line)
    reply = {"protocol": 2, "capabilities": claims | {"features": ["resume"]}}
    if case := request.get("case"):
        assert not case.keys() & {"resume_after", "steps_taken"}
        factor, options, outputs = np.array(request.get("saved", 0.0)), case["options"], []
        for gradient in case["gradients"]:
            g = np.array(gradient["data"])
            factor = factor + np.outer(g, g)
            w, q = np.linalg.eigh(factor)
            h = options["delta"] + np.sqrt(np.where(w > 1e-12, w, 0))
            update = -options["lr"] * q @ (q.T @ g / h)
            outputs.append({"update": {"shape": update.shape, "data": update.tolist()}})
        reply = {"id": case["id"], "outputs": outputs} | SAVED
    print(json.dumps(reply), flush=True)
"""


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ('{"saved": factor.tolist()}', ""),
        ('{"saved": factor.astype("float32").tolist()}', "the update of step 2 is off by"),
        ("{}", 'it was asked to save, but its reply has no "saved"'),
    ],
)
def test_a_program_resumes_from_what_it_saved(saved, message, tmp_path):
    (path := tmp_path / "port.py").write_text(PROGRAM.replace("SAVED", saved), "utf-8")
    with SubprocessPort(f'"{sys.executable}" "{path}"', timeout=60) as port:
        result = check_port(port, patterns=["*/resume/*"]).results[0]
    assert result.verdict == ("failed" if message else "passed")
    assert result.message.startswith(message)
