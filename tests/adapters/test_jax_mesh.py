"""Sharded parameters give the single-device run, with the state sharded over the block axis."""

import contextlib

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from benchmarks import mesh_traffic
from shampoo_ref.adapters import jax as adapter
from tests.support.interfaces import NumPy, draw, function_name, relative_error, supported

SHAPES = {"w": (12, 12), "b": (4,)}
OPTIONS = {"eps": 1e-3, "delta": 1e-2, "block_size": 4, "refresh_every": 2, "weight_decay": 0.1}
START, *GRADIENTS = draw(SHAPES, 5)


@pytest.fixture(autouse=True)
def _x64():
    with jax.enable_x64(True):
        yield


def mesh_of(*shape, kind=AxisType.Auto):
    devices = jax.devices("cpu")[: np.prod(shape)]
    return jax.make_mesh(shape, ("x", "y")[: len(shape)], (kind,) * len(shape), devices=devices)


def shard(tree, mesh):
    specs = {"w": PartitionSpec(*mesh.axis_names), "b": PartitionSpec()}
    return {name: jax.device_put(x, NamedSharding(mesh, specs[name])) for name, x in tree.items()}


def train(tx, mesh, params, state, gradients):
    @jax.jit
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    for grads in gradients:
        params, state = step(params, state, shard(grads, mesh))
    return params, state


def assert_matches_one_process(algorithm, params):
    expected = NumPy(algorithm, START, lr=0.1, **supported(algorithm, **OPTIONS)).step(*GRADIENTS)
    for name, value in expected.values().items():
        assert relative_error(np.asarray(params[name]), value) < 1e-10


def run_on(mesh, algorithm="AdamWShampoo"):
    tx = getattr(adapter, function_name(algorithm))(0.1, **supported(algorithm, **OPTIONS))
    params = shard(START, mesh)
    params, state = train(tx, mesh, params, tx.init(params), GRADIENTS)
    assert_matches_one_process(algorithm, params)
    for array in state.stacks["4x4"].values():
        assert {len(part.data) for part in array.addressable_shards} == {-(-9 // mesh.size)}


def test_every_optimizer_on_a_two_dimensional_mesh(algorithm):
    run_on(mesh_of(2, 2), algorithm)


@pytest.mark.parametrize(
    ("devices", "kind", "ambient"),
    [(2, AxisType.Explicit, True), (3, AxisType.Explicit, False), (4, AxisType.Auto, True)],
)
def test_each_kind_of_mesh(devices, kind, ambient):
    mesh = mesh_of(devices, kind=kind)
    with jax.set_mesh(mesh) if ambient else contextlib.nullcontext():
        run_on(mesh)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_stack_large_enough_to_be_written_in_place(kind):
    mesh, (start, *gradients) = mesh_of(2, kind=kind), draw({"w": (640, 576), "b": (4,)}, 5)
    options = supported("AdamWShampoo", **OPTIONS) | {"block_size": 64, "eps": 1.0}
    tx, params = adapter.adamw_shampoo(0.1, **options), shard(start, mesh)
    params, _ = train(tx, mesh, params, tx.init(params), gradients)
    expected = NumPy("AdamWShampoo", start, lr=0.1, **options).step(*gradients).values()
    assert relative_error(np.asarray(params["w"]), expected["w"]) < 1e-10


def test_a_nan_on_one_device_skips_the_step_and_a_checkpoint_moves_between_meshes():
    tx = adapter.adamw_shampoo(0.1, **supported("AdamWShampoo", **OPTIONS))
    bad = draw(SHAPES, seed=1)[0]
    bad["w"][-1, -1] = np.nan
    params = shard(START, mesh_of(2, 2))
    params, state = train(tx, mesh_of(2, 2), params, tx.init(params), [*GRADIENTS[:2], bad])
    saved = tx.checkpoint(state, params)
    params = shard(jax.device_get(params), mesh_of(3))
    params, state = train(tx, mesh_of(3), params, tx.restore(saved, params), GRADIENTS[2:])
    assert state.skipped_steps == 1
    assert_matches_one_process("AdamWShampoo", params)


def test_each_device_decomposes_only_its_own_blocks():
    tx = adapter.shampoo(block_size=3)
    params = shard(START, mesh_of(4))
    program = str(jax.make_jaxpr(tx.update)(params, tx.init(params)))
    # There are 16 blocks of 3×3. The loop around `eigh` runs over L and R of a device's 4.
    assert "length=8" in program
    assert "length=32" not in program


@pytest.mark.parametrize("devices", [2, 4])
def test_each_number_of_a_matrix_travels_once(devices):
    sent = mesh_traffic.bytes_per_weight([(16, 8)] * 4, {}, devices)
    # The gradient, the parameter for its decay and the update, less each device's own part.
    assert sent == pytest.approx(12 * (1 - 1 / devices), abs=0.5)


def test_a_shard_inside_shard_map_is_refused():
    tx, mesh = adapter.shampoo(1.0, on_nonfinite="skip"), mesh_of(2)

    def update(grad, average):
        grad = jax.lax.pmean(grad, "x") if average else grad
        return tx.update(grad, tx.init(grad))[0]

    def run(average):
        specs = {"in_specs": PartitionSpec("x"), "out_specs": PartitionSpec()}
        step = jax.shard_map(lambda grad: update(grad, average), mesh=mesh, **specs)
        return jax.jit(step)(np.vstack([np.eye(2)] * 2))

    np.testing.assert_allclose(run(average=True), -np.eye(2), atol=1e-9)
    with pytest.raises(TypeError, match=r"'0' varies over the mesh axes \['x'\]"):
        run(average=False)


def test_linens_shardings_leave_the_state_sharded_if_they_leave_it_out():
    """The lines of docs/distributed.md."""
    import flax.linen as nn
    from flax.training.train_state import TrainState

    mesh, tx = mesh_of(4), adapter.muon(0.1, block_size=4)
    kernel_init = nn.with_partitioning(nn.initializers.normal(1.0), (None, "x"))
    model = nn.Dense(12, use_bias=False, kernel_init=kernel_init, param_dtype=float)

    def create():
        params = model.init(jax.random.key(0), np.ones((1, 12)))["params"]
        return TrainState.create(apply_fn=model.apply, params=params, tx=tx)

    def step(state):
        return state.apply_gradients(grads=state.params)

    with jax.set_mesh(mesh):
        shardings = nn.get_sharding(jax.eval_shape(create), mesh).replace(opt_state=None)
        first = jax.jit(create, out_shardings=shardings)()
        second = jax.jit(step, in_shardings=(shardings,), out_shardings=shardings)(first)
    for state in (first, second):
        shards = state.opt_state.stacks["4x4"]["momentum"].addressable_shards
        assert [len(shard.data) for shard in shards] == [3] * 4  # Nine blocks, padded to twelve.
    start = {"w": np.asarray(first.params["kernel"].value)}
    expected = NumPy("Muon", start, lr=0.1, block_size=4).step(start).values()["w"]
    assert relative_error(np.asarray(second.params["kernel"].value), expected) < 1e-10
