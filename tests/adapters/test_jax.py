"""JAX's own conventions, with the real libraries. The guide is NumPy's run."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import shampoo_ref as sr
from shampoo_ref.adapters import jax as adapter
from shampoo_ref.adapters.jax import adamw_shampoo, mixed
from tests.support.expected import exact_total
from tests.support.interfaces import NumPy, draw, function_name, relative_error

SHAPES = {"b": (4,), "w": (5, 4)}
START, *GRADIENTS = draw(SHAPES, 7, dtype=np.float32)


def stepper(tx):
    def step(carry, grads):
        params, state = carry
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def train(tx, gradients=GRADIENTS, carry=None, wrap=jax.jit):
    params = jax.tree.map(jnp.array, START)
    return functools.reduce(wrap(stepper(tx)), gradients, carry or (params, tx.init(params)))


def guide(gradients=GRADIENTS, rates=None, **options):
    run = NumPy("AdamWShampoo", START, **options)
    for k, grads in enumerate(gradients):
        run.optimizer.lr = float(rates(k)) if rates else 0.1
        run.step(grads)
    return run


def assert_close(params, run):
    for name, value in run.values().items():
        assert relative_error(np.asarray(params[name]), value) < 3e-7, name


@pytest.mark.parametrize("x64", [False, True])
def test_scan_keeps_true_float64_and_the_users_setting(x64):
    tx, stacked = (
        adamw_shampoo(0.1, refresh_every=2),
        jax.tree.map(lambda *g: np.stack(g), *GRADIENTS),
    )
    with jax.enable_x64(x64):
        run = jax.jit(lambda c: jax.lax.scan(lambda c, g: (stepper(tx)(c, g), None), c, stacked))
        (params, state), _ = run((START, tx.init(START)))
        assert jax.config.jax_enable_x64 == x64
    expected = guide(refresh_every=2)
    assert_close(params, expected)
    ours, theirs = (
        c.parameters["w"] for c in (tx.checkpoint(state, params), expected.checkpoint())
    )
    for name in ("momentum", "factor0"):
        assert relative_error(ours.regions[0][name], theirs.regions[0][name]) < 1e-15


@pytest.mark.filterwarnings("ignore:step 3 was skipped")
def test_a_schedule_counts_the_steps_that_were_taken():
    schedule = optax.linear_schedule(0.0, 0.5, 6)
    bad = jax.tree.map(lambda grad: grad * np.nan, START)
    params, state = train(adamw_shampoo(schedule), [*GRADIENTS[:2], bad, *GRADIENTS[2:]])
    assert (state.count, state.skipped_steps) == (6, 1)
    assert_close(params, guide(rates=schedule))


def test_chain():
    params, _ = train(optax.chain(optax.clip(0.5), adamw_shampoo(0.2), optax.scale(0.5)))
    assert_close(params, guide(jax.tree.map(lambda grad: grad.clip(-0.5, 0.5), GRADIENTS)))


@pytest.mark.parametrize("wrap", [jax.jit, lambda step: step], ids=["jit", "eager"])
def test_inject_hyperparams(wrap):
    factory = optax.inject_hyperparams(adamw_shampoo, static_args="refresh_every")
    options = {"weight_decay": 0.25, "eps": 2**-10, "refresh_every": 2, "bias_correction": True}
    tx = factory(learning_rate=0.125, b1=0.5, b2=0.75, **options)
    params, state = train(tx, GRADIENTS[:3], wrap=wrap)
    state.hyperparams["learning_rate"] = jnp.float32(0.25)
    params, _ = train(tx, GRADIENTS[3:], (params, state), wrap)
    assert_close(params, guide(rates=lambda k: 0.125 * (1 + (k > 2)), betas=(0.5, 0.75), **options))


def test_inject_hyperparams_names_an_option_that_must_be_static():
    with pytest.raises(TypeError, match=r"block_size.*static_args"):
        optax.inject_hyperparams(adamw_shampoo)(0.1, block_size=2).init(START)


def test_multi_steps():
    # Eighths, so that their means are exact.
    eighths = jax.tree.map(lambda grad: np.round(8 * grad) / 8, GRADIENTS)
    params, _ = train(optax.MultiSteps(adamw_shampoo(0.1), 2), eighths)
    means = jax.tree.map(lambda a, b: (a + b) / 2, eighths[::2], eighths[1::2])
    assert_close(params, guide(means))


def test_vmap_over_learning_rates():
    def final(lr):
        return train(adamw_shampoo(lr, refresh_every=2), GRADIENTS[:3])[0]

    swept = jax.vmap(final)(jnp.array([0.125, 0.5]))
    for index, lr in enumerate((0.125, 0.5)):
        expected = guide(GRADIENTS[:3], lambda _, lr=lr: lr, refresh_every=2)
        assert_close({name: value[index] for name, value in swept.items()}, expected)


@pytest.mark.filterwarnings("error")
def test_donated_buffers():
    donating = functools.partial(jax.jit, donate_argnums=0)
    params, _ = train(adamw_shampoo(0.1, refresh_every=2), wrap=donating)
    assert_close(params, guide(refresh_every=2))


def test_bfloat16_is_float64_rounded():
    grad = jnp.asarray(GRADIENTS[0]["w"], jnp.bfloat16)
    tx = adamw_shampoo(1.0)
    update, _ = jax.jit(tx.update)(grad, tx.init(grad), 0 * grad)
    expected, _ = exact_total("AdamWShampoo", [np.asarray(grad, np.float64)])
    np.testing.assert_array_equal(update, expected.astype(jnp.bfloat16), strict=True)


def test_weight_decay_without_parameters_is_refused():
    tx = adamw_shampoo(weight_decay=0.1)
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        tx.update(GRADIENTS[0], tx.init(START))


def test_a_sparse_gradient_is_refused_by_name():
    from jax.experimental.sparse import BCOO

    tx = adamw_shampoo()
    with pytest.raises(TypeError, match=r"'w'.*dense.*BCOO"):
        tx.update(START | {"w": BCOO.fromdense(START["w"])}, tx.init(START))


def test_a_mask_leaves_other_leaves_to_another_optimizer():
    mask = {"b": False, "w": True}
    rest = optax.masked(optax.sgd(1.0), {"b": True, "w": False})
    params, _ = train(optax.chain(optax.masked(adamw_shampoo(0.1), mask), rest))
    assert relative_error(params["w"], guide().values()["w"]) < 3e-7
    assert relative_error(params["b"], START["b"] - sum(g["b"] for g in GRADIENTS)) < 3e-7


@pytest.mark.filterwarnings("ignore:step 3 was skipped")
def test_a_mixed_model_gets_adamw_for_vectors_and_skips_as_one():
    tx = mixed(adamw_shampoo(0.1), adamw_shampoo(0.01, 0.9, 0.99, diagonal=True))
    bad = GRADIENTS[0] | {"b": np.full(4, np.nan, np.float32)}
    params, _ = train(tx, [*GRADIENTS[:2], bad, *GRADIENTS[2:]])
    adamw, _ = train(optax.adamw(0.01, 0.9, 0.99, weight_decay=0.0))
    assert relative_error(params["w"], guide().values()["w"]) < 3e-7
    assert relative_error(params["b"], np.asarray(adamw["b"])) < 3e-7


def test_a_mixed_model_goes_on_from_torch():
    import torch

    from shampoo_ref.adapters.torch import AdamWShampoo, mixed_groups

    model = torch.nn.ParameterDict({name: torch.tensor(value) for name, value in START.items()})
    optimizer = AdamWShampoo(mixed_groups(model), lr=0.1)
    for grads in GRADIENTS[:3]:
        for name, param in model.items():
            param.grad = torch.tensor(grads[name])
        optimizer.step()
    tx = mixed(adamw_shampoo(0.1), adamw_shampoo(0.1, diagonal=True))
    params = {name: param.detach().numpy() for name, param in model.items()}
    params, state = train(tx, GRADIENTS[3:], (params, tx.restore(optimizer.checkpoint(), params)))
    assert relative_error(params["w"], guide().values()["w"]) < 3e-7
    assert relative_error(params["b"], guide(diagonal=True).values()["b"]) < 3e-7
    assert tx.summary(params).state_bytes == optimizer.summary().state_bytes
    optimizer.restore(tx.checkpoint(state, params))
    assert [optimizer.state[param]["step"] for param in model.values()] == [6, 6]


def test_flax_nnx():
    from flax import nnx

    model = nnx.Linear(5, 4, rngs=nnx.Rngs(0))
    model.kernel[...], model.bias[...] = jnp.array(START["w"]), jnp.array(START["b"])
    optimizer = nnx.Optimizer(model, adamw_shampoo(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, slope):
        def loss(model):
            return jnp.vdot(model.kernel[...], slope["w"]) + jnp.vdot(model.bias[...], slope["b"])

        optimizer.update(model, nnx.grad(loss)(model))

    for grads in GRADIENTS:
        step(model, optimizer, grads)
    assert_close({"w": model.kernel[...], "b": model.bias[...]}, guide())


def test_orbax_resumes_bitwise_and_refuses_other_options(tmp_path):
    import orbax.checkpoint as ocp

    tx = adamw_shampoo(0.1, refresh_every=3)
    params, state = train(tx, GRADIENTS[:4])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", tx.init(params))
        with pytest.raises(ValueError, match=r"p=3"):
            checkpointer.restore(
                tmp_path / "state", adamw_shampoo(refresh_every=3, p=3).init(params)
            )
    resumed = train(tx, GRADIENTS[4:], (params, restored))
    jax.tree.map(np.testing.assert_array_equal, resumed, train(tx))


def test_a_state_from_other_options_is_refused_under_jit():
    with pytest.raises(ValueError, match=r"made for \[p=3.0\].*\[p=2.0\]"):
        jax.jit(adamw_shampoo().update)(GRADIENTS[0], adamw_shampoo(p=3).init(START))


def test_parameters_with_different_step_counts_are_refused():
    saved = NumPy("AdamWShampoo", START).step(GRADIENTS[0] | {"b": None}).checkpoint()
    with pytest.raises(sr.CheckpointError, match="'b' has taken 0, 'w' has taken 1"):
        adamw_shampoo().restore(saved, START)


@pytest.mark.timeout(120)
def test_many_stacks_in_one_jit_do_not_deadlock():
    shapes = {str(size): (8 * size, size) for size in (32, 48, 64, 96, 112, 128)}
    (grads,) = draw(shapes, dtype=np.float32)
    parts = {name: adamw_shampoo(1.0, 0.0, 0.0, block_size=int(name)) for name in shapes}
    tx = optax.partition(parts, {name: name for name in shapes})
    updates, _ = jax.jit(tx.update)(grads, tx.init(grads))
    # With no averaging, each block's update is orthogonal.
    assert all(np.sum(u**2) == pytest.approx(len(u), rel=1e-3) for u in updates.values())


def test_a_failing_eigensolver_has_a_fallback(monkeypatch):
    real = jnp.linalg.eigh
    monkeypatch.setattr(jnp.linalg, "eigh", lambda *a, **k: [x * np.nan for x in real(*a, **k)])
    # An eps that no other test has, so that the step is traced afresh.
    params, state = train(adamw_shampoo(0.1, eps=0.0123, solver="eigh"))
    assert state.skipped_steps == 0
    assert_close(params, guide(eps=0.0123))


def test_a_donated_step_needs_little_scratch():
    shapes = {"embed": (20011, 256), "bias": (256,)} | {str(at): (256, 1024) for at in range(60)}
    params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    recipe = {"graft": "adam", "refresh_every": 10, "block_size": 256, "solver": "eigh"}
    tx = mixed(adamw_shampoo(weight_decay=0.1, **recipe), adamw_shampoo(diagonal=True))
    carry = params, jax.eval_shape(tx.init, params)
    compiled = jax.jit(stepper(tx), donate_argnums=0).lower(carry, params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.3 * tx.summary(params).state_bytes


@pytest.mark.parametrize("spoiled", ["embed", "w", "bias"])
def test_large_parts_of_a_mixed_model_skip_as_one(spoiled):
    """Prime numbers of rows and blocks, so that the last part overlaps the one before it."""
    shapes = {"embed": (4099, 128), "w": (64 * 97, 64), "bias": (3,)}
    start, *gradients = draw(shapes, 4, dtype=np.float32)
    options = {"block_size": 64, "refresh_every": 2, "weight_decay": 0.1, "eps": 1e-3}
    skip = {"on_nonfinite": "skip"}
    tx = mixed(adamw_shampoo(0.1, **options, **skip), adamw_shampoo(0.1, diagonal=True, **skip))
    bad = gradients[0] | {spoiled: gradients[0][spoiled].copy()}
    bad[spoiled].flat[-1] = np.inf
    params, _ = train(tx, [gradients[0], bad, *gradients[1:]], (start, tx.init(start)))
    for name, its in {"w": options, "embed": {"diagonal": True}}.items():
        alone = NumPy("AdamWShampoo", {name: start[name]}, lr=0.1, **its)
        assert_close(params, alone.step(*({name: grads[name]} for grads in gradients)))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("params", [START, None], ids=["params", "no params"])
def test_narrow_gradients_do_not_round_the_update(dtype, params):
    grads, tx = jax.tree.map(lambda g: jnp.asarray(g, dtype), GRADIENTS[0]), adamw_shampoo(2.0**-20)
    updates, _ = jax.jit(tx.update)(grads, tx.init(START), params)
    expected, _ = exact_total("AdamWShampoo", [np.asarray(grads["w"], np.float64)])
    assert relative_error(np.asarray(updates["w"]) * 2**20, expected) < 1e-7


def on_each_device(update):
    mesh, whole = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P()
    return jax.jit(jax.shard_map(update, mesh=mesh, in_specs=whole, out_specs=whole))


def two_runs(update):
    def first_of_two(*given):
        both = jax.vmap(update)(*jax.tree.map(lambda x: jnp.stack([x, x]), given))
        return jax.tree.map(lambda x: x[0], both)

    return jax.jit(first_of_two)


@pytest.mark.parametrize("wrap", [jax.jit, on_each_device, two_runs])
@pytest.mark.parametrize("on_nonfinite", ["raise", "skip"])
def test_under_jit_only_a_skipped_step_warns(wrap, on_nonfinite):
    part = functools.partial(adamw_shampoo, on_nonfinite=on_nonfinite)
    tx = mixed(part(), part(diagonal=True))
    update, state, messages = wrap(tx.update), tx.init(START), []
    for grads in (GRADIENTS[0], GRADIENTS[1] | {"w": START["w"] * np.nan}, GRADIENTS[1]):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            _, state = jax.block_until_ready(update(grads, state))
        messages.append({str(w.message).partition(" is not")[0] for w in caught})
    expected = {"step 2 was skipped, since the gradient or the step of parameter 'w'"}
    assert messages == [set(), expected if on_nonfinite == "raise" else set(), set()]


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: mixed(tx, optax.adam(0.1))])
def test_map_params_finds_nothing_of_ours_shaped_like_a_parameter(wrap):
    tx = wrap(adamw_shampoo())
    state = tx.init(START)
    marked = optax.tree.map_params(
        tx, lambda _: "param", state, transform_non_params=lambda _: "other"
    )
    assert jax.tree.structure(marked) == jax.tree.structure(state)
    assert jax.tree.leaves(marked).count("param") == (
        0 if isinstance(state, adapter.ShampooState) else 2
    )
    for its in (tx, wrap(adamw_shampoo())):  # The second has made no state.
        jax.tree.map(np.testing.assert_array_equal, optax.tree.map_params(its, abs, state), state)


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: mixed(tx, tx)])
def test_parameters_may_hold_functions_where_the_gradients_hold_none(wrap):
    tx, model = wrap(adamw_shampoo(0.1, weight_decay=0.5)), START | {"activation": jax.nn.relu}
    state = tx.init(START | {"activation": None})
    updates, _ = tx.update(GRADIENTS[0] | {"activation": None}, state, model)
    assert updates.pop("activation") is None
    assert_close(optax.apply_updates(START, updates), guide(GRADIENTS[:1], weight_decay=0.5))


def test_strict_promotion_and_injected_defaults_change_nothing(algorithm):
    factory = getattr(adapter, function_name(algorithm))
    tx = optax.inject_hyperparams(factory)(0.125)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        state, update, params = tx.init(START), jax.jit(tx.update), START
        for grads in GRADIENTS[:2]:
            updates, state = update(grads, state)
            params = optax.apply_updates(params, updates)
    expected = NumPy(algorithm, START, lr=0.125).step(*GRADIENTS[:2]).values()
    assert relative_error(np.asarray(params["w"]), expected["w"]) < 1e-6


@pytest.mark.parametrize("wrap", [jax.jit, lambda step: step], ids=["jit", "eager"])
def test_injected_weight_decay_without_parameters_is_refused(wrap):
    tx = optax.inject_hyperparams(adamw_shampoo)(weight_decay=0.1)
    with pytest.raises(Exception, match=r"update\(grads, state, params\)"):
        jax.block_until_ready(wrap(tx.update)(GRADIENTS[0], tx.init(START)))


def test_a_derivative_is_refused_unless_it_stops_before_the_step():
    tx = adamw_shampoo(1.0)

    def total(x, stop):
        return jnp.sum(x * tx.update(stop(x), tx.init(x))[0])

    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.jit(jax.grad(total), static_argnums=1)(jnp.ones(1), lambda x: x)
    assert jax.grad(total)(jnp.ones(1), jax.lax.stop_gradient) == pytest.approx(-(0.05**0.5))


@pytest.mark.parametrize("build", [adapter.muon, adapter.recommended])
def test_the_mask_says_which_leaves_decay_whatever_else_sets_the_decay(build):
    one = np.ones((1, 1), np.float32)
    params = {"fc": one, "fc.bias": one, "a": {"b": {"c": one}, "d": one}, "a.b": one}
    mask = {"fc": True, "fc.bias": False, "a": {"b": True, "d": False}, "a.b": False}
    tx = build(1.0, mask=mask, per_leaf={"*": {"weight_decay": 0.5}})
    updates, _ = tx.update(jax.tree.map(np.zeros_like, params), tx.init(params), params)
    expected = {"fc": -0.5, "fc.bias": 0, "a": {"b": {"c": -0.5}, "d": 0}, "a.b": 0}
    assert jax.tree.map(lambda update: update.item(), updates) == expected
