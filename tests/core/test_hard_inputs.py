"""Inputs that break other Shampoo libraries, through every interface and every optimizer."""

import copy
import functools
import tracemalloc

import numpy as np
import pytest

import shampoo_ref as sr
from shampoo_ref.theory import step_bound
from tests.support.expected import exact_total
from tests.support.interfaces import JaxJit, NumPy, draw, relative_error, supported

# Most tests share these shapes and options, and so JAX's compiled steps.
SHAPES = {"first": (4, 3), "second": (4, 3)}
ZEROS = {name: np.zeros(shape) for name, shape in SHAPES.items()}
GRADIENTS = draw(SHAPES, 4)
# However ill-conditioned the oracle finds a case, no error may be larger than this.
LOOSEST = 1e-3


def single(arrays):
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def spoiled(value):
    grads = {name: grad.copy() for name, grad in GRADIENTS[1].items()}
    grads["second"][2, 1] = value
    return grads


def assert_exact(run, algorithm, gradients, profile="float64", **options):
    for name, value in run.values().items():
        steps = [grads[name] for grads in gradients]
        expected, tolerance = exact_total(algorithm, steps, profile, **options)
        assert relative_error(value, expected) <= min(tolerance, LOOSEST), name


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_nonfinite_gradient_is_refused_and_nothing_is_lost(interface, algorithm, value):
    run = interface(algorithm, ZEROS, lr=1.0)
    for grads in GRADIENTS:
        before = run.snapshot()
        with pytest.raises(sr.NonFiniteError, match="gradient of parameter 'second'"):
            run.step(spoiled(value))
        np.testing.assert_equal(run.snapshot(), before)
        run.step(grads)
    unbroken = interface(algorithm, ZEROS, lr=1.0).step(*GRADIENTS)
    np.testing.assert_equal(run.snapshot(), unbroken.snapshot())


def assert_skips(make):
    run = make().step(GRADIENTS[0], spoiled(np.nan), *GRADIENTS[1:3], spoiled(np.inf))
    np.testing.assert_equal(run.snapshot(), make().step(*GRADIENTS[:3]).snapshot())
    assert run.checkpoint().skipped_steps == 2


def test_a_skipped_step_is_skipped_whole_and_counted(interface, algorithm):
    options = supported(algorithm, on_nonfinite="skip", weight_decay=0.1, refresh_every=2)
    assert_skips(lambda: interface(algorithm, GRADIENTS[3], **options))


def test_under_jit_a_nonfinite_step_is_always_skipped(algorithm):
    assert_skips(lambda: JaxJit(algorithm, ZEROS, lr=1.0))


@pytest.mark.parametrize("scale", [1e20, 1e-20])
def test_extreme_float32_gradients_give_the_exact_update(interface, algorithm, scale):
    gradients = [single({name: scale * g for name, g in grads.items()}) for grads in GRADIENTS[:2]]
    run = interface(algorithm, single(ZEROS), lr=1.0).step(*gradients)
    assert_exact(run, algorithm, gradients, "mixed")


@pytest.mark.parametrize("name", ["AdamWShampoo", "Shampoo", "FullMatrixAdaGrad", "SOAP"])
def test_overflow_of_float32_state_is_refused(interface, name):
    run = interface(name, single(ZEROS), state_dtype="float32").step(single(GRADIENTS[0]))
    before = run.snapshot()
    with pytest.raises(sr.NonFiniteError, match=r"'second'.* overflowed.*float64"):
        run.step(single(spoiled(1e21)))
    np.testing.assert_equal(run.snapshot(), before)


def test_state_that_is_large_but_finite_is_not_refused(interface):
    # Each entry of the factor is 1e38, so their sum and its top eigenvalue overflow float32.
    grads = {"w": np.full(16, 1e19, np.float32)}
    run = interface("Shampoo", {"w": np.zeros(16, np.float32)}, lr=1.0, state_dtype="float32")
    np.testing.assert_allclose(run.step(grads).values()["w"], -0.25, rtol=2e-3)


def test_adagrad_refuses_a_gradient_that_its_state_cannot_see(interface):
    run = interface("FullMatrixAdaGrad", single(ZEROS), state_dtype="float32")
    with pytest.raises(sr.NonFiniteError, match="underflowed float32"):
        run.step(single({name: 1e-25 * grad for name, grad in GRADIENTS[0].items()}))


DEGENERATE = {
    "zero": np.zeros((4, 3)),
    "rank one": np.outer([1.0, -2, 0.5, 3], [0.25, 1, -1]) / 64,
    "repeated singular values": np.eye(4, 3)[::-1],
}


@pytest.mark.parametrize("kind", DEGENERATE)
def test_degenerate_gradients_give_the_exact_update(interface, algorithm, kind):
    gradients = [dict.fromkeys(SHAPES, scale * DEGENERATE[kind]) for scale in (1, 2)]
    run = interface(algorithm, ZEROS, lr=1.0).step(*gradients)
    assert_exact(run, algorithm, gradients)
    if algorithm == "AdamWShampoo":
        bound = step_bound(0.95, 0.95, 1) + step_bound(0.95, 0.95, 2)
        assert np.linalg.norm(run.values()["first"], 2) <= bound * 1.001


@pytest.mark.parametrize("shape", [(), (8,), (1, 8), (64, 8), (4, 3, 2, 2)], ids=str)
def test_odd_shapes_give_the_exact_update(interface, algorithm, shape):
    if algorithm == "FullMatrixAdaGrad" and shape == (64, 8):
        shape = (16, 2)  # The oracle would need a quarter of an hour for 512 entries.
    gradients = draw({"w": shape}, 2)
    folded = {"merge": "first"} if algorithm == "Muon" else {}
    run = interface(algorithm, {"w": np.zeros(shape)}, lr=1.0, **folded).step(*gradients)
    assert run.values()["w"].shape == shape
    assert_exact(run, algorithm, gradients)


ONE_ENTRY = {"scalar": (), "matrix": (1, 1), "cut": (2, 2, 1)}
RESTING = {
    "AdamWShampoo": dict(sr.ALGOPERF) | {"refresh_every": 2, "start_step": 2, "merge": 1},
    "Shampoo": {"graft": "adagrad", "refresh_every": 2},
    "Muon": {"merge": "first"},
}


def test_under_jit_blocks_of_one_entry_take_every_step(algorithm):
    """XLA rewrites the divisions of such blocks alone, since nothing is broadcast in them."""
    options = RESTING.get(algorithm, {}) | {"block_size": 1}
    zeros = {name: np.zeros(shape) for name, shape in ONE_ENTRY.items()}
    run = JaxJit(algorithm, zeros, lr=1.0, **options)
    start = run.params, run.state
    for sizes in ([0, 0, 0], [0, 0, 1, 0, -1], [1e20, 0, 1e20], [0, 1e-140, 0]):
        with run.scope():  # Each step donates them.
            run.params, run.state = copy.deepcopy(start)
        gradients = [{name: zero + size for name, zero in zeros.items()} for size in sizes]
        run.step(*gradients)
        assert run.state.count == len(sizes)
        assert_exact(run, algorithm, gradients, **options)


def test_under_jit_a_zero_factor_of_one_entry_takes_the_least_eps():
    zeros = {"scalar": np.zeros((), np.float32)}
    options = {"state_dtype": "float32", "eps": 2e-38, "bias_correction": True}
    run = JaxJit("AdamWShampoo", zeros, **options).step(zeros)
    assert (run.state.count, run.values()["scalar"]) == (1, 0)


def test_an_empty_parameter_is_left_alone(interface, algorithm):
    empty = {"empty": np.zeros((0, 8))}
    run = interface(algorithm, ZEROS | empty, lr=1.0).step(*(g | empty for g in GRADIENTS))
    run.restore(run.checkpoint())
    alone = interface(algorithm, ZEROS, lr=1.0).step(*GRADIENTS)
    np.testing.assert_equal(run.values(), alone.values() | empty)
    assert interface(algorithm, empty).step(empty).values()["empty"].shape == (0, 8)


def test_views_are_updated_in_place(algorithm):
    from shampoo_ref.adapters import numpy as adapter

    base = np.zeros((3, 8))
    optimizer = getattr(adapter, algorithm)([base[:, ::2].T], lr=1.0)
    for grads in GRADIENTS:
        optimizer.step([np.asfortranarray(grads["first"])])
    expected = NumPy(algorithm, ZEROS, lr=1.0).step(*GRADIENTS).values()["first"]
    np.testing.assert_array_equal(base[:, ::2].T, expected)
    assert not base[:, 1::2].any()


@pytest.mark.without("Core")  # The Array API has no float16.
def test_float16_is_float64_rounded_once(interface, algorithm):
    halves = [{n: g.astype(np.float16) for n, g in grads.items()} for grads in GRADIENTS[:2]]
    zeros = {name: array.astype(np.float16) for name, array in ZEROS.items()}
    steps = 2 if algorithm == "SOAP" else 1  # Its first step does not move.
    run = interface(algorithm, zeros, lr=1.0).step(*halves[:steps])
    expected, _ = exact_total(algorithm, [grads["first"] for grads in halves[:steps]])
    np.testing.assert_array_equal(run.values()["first"], expected.astype(np.float16), strict=True)


@pytest.mark.without("Jax")  # In JAX, None is a difference of structure.
def test_a_parameter_without_a_gradient_stands_still(interface, algorithm):
    options = supported(algorithm, lr=1.0, weight_decay=0.1, bias_correction=True, refresh_every=2)
    run = interface(algorithm, ZEROS, **options)
    for grads in GRADIENTS:
        run.step({"first": None, "second": grads["first"]}, dict.fromkeys(SHAPES), grads)
    expected = interface(algorithm, ZEROS, **options).step(*GRADIENTS).values()["first"]
    np.testing.assert_allclose(run.values()["first"], expected, rtol=0, atol=1e-7)
    assert {n: s.steps for n, s in run.checkpoint().parameters.items()} == {"first": 4, "second": 8}


@pytest.mark.parametrize(("dtype", "named"), [(np.complex64, "complex64"), (np.int32, "int32")])
def test_other_dtypes_are_refused_by_name(interface, algorithm, dtype, named):
    wrong = ZEROS | {"second": np.ones((4, 3), dtype)}
    if "Torch" in interface.__name__:  # Torch itself refuses the rest.
        wrong["second"] = wrong["second"].astype(np.complex64)
        named = "complex64"
    else:
        with pytest.raises(TypeError, match=f"gradient of parameter 'second'.*{named}"):
            interface(algorithm, ZEROS).step(wrong)
    with pytest.raises(TypeError, match=f"parameter 'second'.*{named}"):
        interface(algorithm, wrong)


@pytest.mark.parametrize(
    ("grads", "named"),
    [
        (ZEROS | {"second": np.ones((3, 4))}, r"second.*\(3, 4\)"),
        (ZEROS | {"second": np.ones((1, 3))}, r"second.*\(1, 3\)"),
        ({"first": ZEROS["first"]}, "second"),
        (ZEROS | {"third": ZEROS["first"]}, "third"),
    ],
    ids=["transposed", "broadcastable", "missing", "extra"],
)
@pytest.mark.without("Torch")  # A Torch gradient belongs to its parameter.
def test_mismatched_gradients_are_refused_by_name(interface, algorithm, grads, named):
    run = interface(algorithm, ZEROS, lr=1.0).step(GRADIENTS[0])
    before = run.snapshot()
    with pytest.raises(ValueError, match=named):
        run.step(grads)
    np.testing.assert_equal(run.snapshot(), before)


def test_a_parameter_that_changed_shape_is_refused(interface, algorithm):
    run = interface(algorithm, ZEROS, lr=1.0).step(GRADIENTS[0])
    changed = np.ones((3, 4))
    if "Torch" in interface.__name__:
        run.params["second"].grad = None
        run.params["second"].data = run.array(changed)
    elif issubclass(interface, NumPy):
        run.params["second"].shape = changed.shape
    else:
        run.params["second"] = run.array(changed)
    with pytest.raises(ValueError, match=r"second.*\(3, 4\)"):
        run.step(ZEROS | {"second": changed})


@pytest.mark.parametrize("name", ["AdamWShampoo", "Shampoo", "SOAP", "KLShampoo", "Muon"])
def test_an_embedding_trains_in_little_memory(name):
    (target,) = draw({"embedding": (50257, 64)}, dtype=np.float32)
    tracemalloc.start()
    run = NumPy(
        name,
        {"embedding": np.zeros_like(target["embedding"])},
        lr=0.1,
        **supported(name, max_dim=4096),
    )
    for _ in range(2):
        run.step({"embedding": run.params["embedding"] - target["embedding"]})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5e8
    assert relative_error(run.params["embedding"], target["embedding"]) < 1


def test_an_embedding_keeps_only_its_long_factor_diagonal(interface):
    (grads,) = draw({"embedding": (50257, 64)}, dtype=np.float32)
    run = interface("AdamWShampoo", {"embedding": 0 * grads["embedding"]}, max_dim=4096).step(grads)
    (state,) = run.checkpoint().parameters["embedding"].regions
    assert (state["factor0"].shape, state["factor1"].shape) == ((1, 50257), (1, 64, 64))
    assert np.vdot(run.values()["embedding"], grads["embedding"]) < 0


def test_state_that_cannot_fit_is_refused_before_it_is_allocated(interface):
    params = {"big": np.zeros((1000, 1000), np.float32)}
    with pytest.raises(ValueError, match=r"'big'.*1,000,000 entries.*8,000.0 GB.*block_size"):
        interface("FullMatrixAdaGrad", params)
    with pytest.raises(MemoryError, match=r"8.0 TB.*'big'.*block_size or max_dim"):
        interface("Shampoo", params, merge=10**6, max_dim=10**6)


def test_blocks_of_very_different_scale_are_independent(interface, algorithm):
    gradients = [{"first": g["first"], "second": 1e7 * g["second"]} for g in GRADIENTS[:2]]
    joined = [{"w": np.concatenate(list(grads.values()))} for grads in gradients]
    run = interface(algorithm, {"w": np.zeros((8, 3))}, lr=1.0, block_size=4).step(*joined)
    for block, name in zip(np.split(run.values()["w"], 2), SHAPES, strict=True):
        expected, tolerance = exact_total(algorithm, [grads[name] for grads in gradients])
        assert relative_error(block, expected) <= min(tolerance, LOOSEST)


@pytest.mark.parametrize(
    "options", [{"nesterov": True}, {"graft": "sgd", "start_step": 2}], ids=str
)
def test_neither_gradient_nor_momentum_is_overwritten(interface, options):
    params, given = {"w": np.ones((4, 3))}, {"w": GRADIENTS[0]["first"]}
    run = interface("AdamWShampoo", params, betas=(0.5, 0.5), weight_decay=0.1, **options)
    grads = run.convert(given)
    for share in (0.5, 0.75, 0.875):
        run.take(grads)
        np.testing.assert_array_equal(run.numpy(grads["w"]), given["w"])
        momentum = run.checkpoint().parameters["w"].regions[0]["momentum"][0]
        np.testing.assert_allclose(momentum, share * given["w"], rtol=1e-15)


@pytest.mark.parametrize("broken", [["eigh"], ["eigh", "svd"]], ids=" and ".join)
@pytest.mark.parametrize("kind", ["raises", "nan"])
@pytest.mark.without("Jax")  # test_jax.py breaks its compiled solver.
def test_a_failing_eigensolver(interface, monkeypatch, kind, broken):
    import array_api_compat

    run = interface("AdamWShampoo", ZEROS, lr=1.0, solver="eigh").step(GRADIENTS[0])
    before, linalg = run.snapshot(), array_api_compat.array_namespace(run.params["first"]).linalg
    calls = []

    def fail(real, matrices):
        calls.append(matrices)
        if kind == "raises":
            raise getattr(linalg, "LinAlgError", np.linalg.LinAlgError)("did not converge")
        return [part * np.nan for part in real(matrices)]

    for name in broken:
        monkeypatch.setattr(linalg, name, functools.partial(fail, getattr(linalg, name)))
    if broken == ["eigh"]:
        assert_exact(run.step(GRADIENTS[1]), "AdamWShampoo", GRADIENTS[:2])
    else:
        with pytest.raises(sr.NonFiniteError, match=r"'first'.*solver"):
            run.step(GRADIENTS[1])
        np.testing.assert_equal(run.snapshot(), before)
    assert len(calls) == 2 * len(broken)


@pytest.mark.parametrize("decay", [0.0, 1e-9])
@pytest.mark.parametrize(("dtype", "lr"), [(np.float16, 2000.0), (np.float32, 1e37)])
def test_a_step_that_would_overflow_a_parameter_is_refused(interface, algorithm, dtype, lr, decay):
    if dtype is np.float16 and interface.__name__ == "Core":  # The Array API has no float16.
        dtype, lr = np.float32, 1e36
    params = {name: np.full(shape, np.finfo(dtype).max) for name, shape in SHAPES.items()}
    params["first"] = params["first"] * 0
    options = {"lr": lr, "weight_decay": decay / lr}
    run = interface(algorithm, params, **options)
    grads = {"first": np.zeros((4, 3), dtype), "second": -np.eye(4, 3, dtype=dtype)}
    if algorithm == "SOAP":  # Its first step does not move.
        run.step(grads)
    before = run.snapshot()
    with pytest.raises(sr.NonFiniteError, match="parameter 'second'"):
        run.step(grads)
    np.testing.assert_equal(run.snapshot(), before)


@pytest.mark.without("Core")  # The Array API has no float16.
def test_a_long_step_that_a_float16_parameter_can_take_is_taken(interface):
    params, grads = {"w": np.full(1, 65504, np.float16)}, {"w": np.ones(1, np.float16)}
    assert interface("Shampoo", params, lr=224.0).step(grads).values()["w"] == 65280


def test_under_jit_a_step_that_would_overflow_float16_is_skipped():
    params, grads = {"w": np.full(1, 65504, np.float16)}, {"w": -np.ones(1, np.float16)}
    run = JaxJit("Shampoo", params, lr=200.0, on_nonfinite="skip").step(grads)
    assert (run.values()["w"], run.state.count, run.state.skipped_steps) == (65504, 0, 1)
