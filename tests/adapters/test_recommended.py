"""Roles, `recommended`, and options by leaf."""

import fnmatch
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers as hf
from flax import serialization, traverse_util
from torch import nn

import shampoo_ref as sr
from shampoo_ref.adapters import jax as for_jax
from shampoo_ref.adapters import torch as for_torch
from tests.support import models
from tests.support.interfaces import relative_error

SIZES = {"hidden_size": 48, "intermediate_size": 112, "num_hidden_layers": 2}
DECODER = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 64}
# Each model, and the roles of its parameters with two or more axes. Any other of them is a matrix.
HUGGING_FACE = {
    "GPT-2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=2)),
        {"*.w[tp]e.*": "embedding"},
    ),
    "Llama": (
        lambda: hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=1)),
        {"*embed_tokens*": "embedding", "lm_head*": "output"},
    ),
    "Mixtral": (
        lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER)),
        {"*embed_tokens*": "embedding", "lm_head*": "output", "*.experts.*": "matrix stack"},
    ),
    "ViT": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(num_hidden_layers=2)),
        {
            "*cls_token": "vector",
            "*position_embeddings": "embedding",
            "*patch_embeddings*": "convolution",
            "classifier*": "output",
        },
    ),
    "ResNet": (
        lambda: hf.ResNetForImageClassification(hf.ResNetConfig()),
        {"*convolution*": "convolution", "classifier*": "output"},
    ),
}


def assert_roles(summary, expected):
    for row in summary.parameters:
        matches = [role for pattern, role in expected.items() if fnmatch.fnmatch(row.name, pattern)]
        is_vector = len(row.shape) < 2 or row.name.endswith(("bias", "scale"))
        assert row.role == ("vector" if is_vector else [*matches, "matrix"][0]), row.name
        assert row.state_bytes <= 56 * math.prod(row.shape), row.name


@pytest.mark.parametrize("name", HUGGING_FACE)
def test_hugging_faces_models_need_no_override(name):
    build, expected = HUGGING_FACE[name]
    with torch.device("meta"):
        model = build().bfloat16()
    assert_roles(for_torch.recommended(model).summary(), expected)


def shapes_of(model, *shape, dtype=int):
    return jax.eval_shape(model.init, jax.random.key(0), jnp.zeros(shape, dtype))["params"]


@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize("plain", [False, True])
def test_a_flax_transformer_needs_no_override(scanned, plain):
    params = shapes_of(models.FlaxTransformer(scanned, tied=plain, use_bias=not plain), 1, 4)
    summary, stack = for_jax.recommended().summary(params), " stack" * scanned
    expected = {"wte*": "embedding", "last*": "output", "*attention*": f"attention{stack}"}
    assert_roles(summary, expected | {"*": f"matrix{stack}"})
    for row in summary.parameters:
        assert not row.role.startswith("attention") or row.blocks == {(12, 12): 1 + scanned}


def test_flaxs_other_layers_get_the_roles_of_torchs():
    summary = for_jax.recommended().summary(shapes_of(models.FlaxVision(), 1, 8, 8, 3, dtype=float))
    expected = dict.fromkeys(["patch_embed*", "stem*"], "convolution") | {"cls_token": "vector"}
    expected |= {"pos_embed": "embedding", "experts*": "matrix stack", "Dense_1*": "output"}
    assert_roles(summary, expected)


def test_every_matrix_keeps_within_56_bytes_a_weight():
    shapes = np.exp(np.random.default_rng(0).uniform(0.7, 9, (100, 2))).astype(int).tolist()
    params = {str(shape): jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes}
    assert_roles(for_jax.recommended().summary(params), {})


def test_an_unknown_layout_is_refused_until_it_is_overridden():
    model = nn.ParameterDict({"mixer": torch.zeros(3, 4, 8)})
    with pytest.raises(ValueError, match=r"'mixer'.*roles=\{'mixer': 'stack'\}"):
        for_torch.recommended(model)
    for role, blocks in [
        ("stack", {(4, 4): 6}),
        ({"batch_axes": (1,), "block_size": (None, (5, 3))}, {(3, 5): 4, (3, 3): 4}),
    ]:
        (row,) = for_torch.recommended(model, roles={"mix*": role}).summary().parameters
        assert row.blocks == blocks
    with pytest.raises(ValueError, match="'mixr' matches no parameter"):
        for_torch.mixed_groups(model, roles={"mixr": "stack"})
    with pytest.raises(ValueError, match="must be one of matrix"):
        for_torch.mixed_groups(model, roles={"mixer": "expert"})


def test_mixed_lays_out_stacks_and_attention_as_recommended_does():
    params = shapes_of(models.FlaxTransformer(scanned=True), 1, 4)
    weights, others = for_jax.muon(merge="last"), for_jax.muon(diagonal=True)
    rows = {row.name: row for row in for_jax.mixed(weights, others).summary(params).parameters}
    assert rows["layers.attention.query.kernel"].blocks == {(12, 12): 2}
    assert rows["layers.up.kernel"].blocks == {(12, 31): 2}
    wrapped = for_jax.mixed(optax.chain(weights), others)
    with pytest.raises(ValueError, match=r"Muon takes matrices|cannot pass through a wrapper"):
        jax.eval_shape(wrapped.init, params)


@pytest.mark.parametrize("form", ["state_dict", "portable"])
def test_a_torch_run_of_the_old_grouping_resumes_with_the_override_that_the_error_gives(form):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    named = list(model.named_parameters())
    old = for_torch.SOAP([{"params": named[::2]}, {"params": named[1::2], "diagonal": True}])
    model(torch.ones(3)).sum().backward()
    old.step()

    def resume(**roles):
        new = for_torch.SOAP(for_torch.mixed_groups(model, **roles))
        new.restore(old.checkpoint()) if form == "portable" else new.load_state_dict(
            old.state_dict()
        )
        return new.checkpoint().parameters

    with pytest.raises(sr.CheckpointError, match=r"roles=\{'1.weight': 'matrix'\}"):
        resume()
    np.testing.assert_equal(resume(roles={"1.weight": "matrix"}), old.checkpoint().parameters)


def test_so_does_a_jax_run():
    params = {"patch_embed": {"kernel": jnp.ones((2, 3))}, "head": {"kernel": jnp.ones((3, 2))}}
    parts = for_jax.adamw_shampoo(), for_jax.adamw_shampoo(diagonal=True)
    old = for_jax.mixed(*parts, lambda name, _: "embed" in name)
    _, state = old.update(params, old.init(params))
    saved = serialization.to_bytes(state)
    roles = {"patch_embed.kernel": "embedding", "head.kernel": "matrix"}
    with pytest.raises(sr.CheckpointError) as error:
        for_jax.mixed(*parts).restore(serialization.msgpack_restore(saved), params)
    assert f"roles={roles}" in str(error.value)
    resumed = serialization.from_bytes(for_jax.mixed(*parts, roles=roles).init(params), saved)
    np.testing.assert_equal(jax.tree.leaves(resumed), jax.device_get(jax.tree.leaves(state)))


@pytest.mark.parametrize(
    "mask", [{"a": True, "b": False}, lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)]
)
def test_the_mask_is_optaxs(mask):
    params = {"a": {"w": jnp.full((2, 2), 3.0)}, "b": jnp.ones(2)}
    ours = for_jax.adamw_shampoo(0.1, weight_decay=0.5, mask=mask, diagonal=True)
    theirs = optax.adamw(0.1, weight_decay=0.5, mask=mask)
    found, expected = (tx.update(params, tx.init(params), params)[0] for tx in (ours, theirs))
    for one, other in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4)


def test_any_option_may_differ_by_leaf_and_be_injected():
    own = {"learning_rate": 0.5, "b1": 0.5, "p": 1, "block_size": 2, "state_dtype": "float32"}
    grad = jnp.arange(12.0).reshape(4, 3) % 5
    params = {"a": grad, "b": grad}
    tx = optax.inject_hyperparams(for_jax.adamw_shampoo)(0.1, eps=0.1, per_leaf={"b": own})
    updates, _ = jax.jit(tx.update)(params, tx.init(params), params)
    for name, options in {"a": {"learning_rate": 0.1}, "b": own}.items():
        alone = for_jax.adamw_shampoo(eps=0.1, **options)
        assert relative_error(updates[name], alone.update(grad, alone.init(grad))[0]) < 1e-5
    with pytest.raises(TypeError, match=r"'b'.*spelled learning_rate"):
        for_jax.shampoo(per_leaf=lambda name, _: {"lr": 1.0} if name == "b" else {}).init(params)


def test_a_transformer_in_blocks_goes_on_in_flax():
    torch.manual_seed(0)
    model, twin = models.TorchTransformer().double(), models.FlaxTransformer()
    optimizer = for_torch.recommended(model, lr=0.003, weight_decay=0.1, block_size=8)
    for _ in range(20):  # The last of these refreshes the roots, and is repeated in Flax.
        tokens, before = torch.randint(20, (4, 6)), optimizer.checkpoint()
        start = {name: param.detach().clone() for name, param in model.named_parameters()}
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens).mT, tokens.roll(1, 1)).backward()
        optimizer.step()

    def in_flax(name):
        name = name.replace("layers.", "layers_").replace("norm.weight", "norm.scale")
        for layer in ("query", "key", "value", "out"):
            name = name.replace(f".{layer}.", f".attention.{layer}.")
        return name.replace("wte.weight", "wte.embedding").replace("weight", "kernel")

    names = {name: in_flax(name) for name in start}
    kernels = [name for name in names if names[name].endswith("kernel")]
    shapes = traverse_util.flatten_dict(shapes_of(twin, 1, 4), sep=".")

    def converted(arrays):
        turned = {name: x.T if name in kernels else x for name, x in arrays.items()}
        return {
            names[n]: x.detach().numpy().reshape(shapes[names[n]].shape) for n, x in turned.items()
        }

    def loss(params):
        logits = twin.apply({"params": params}, tokens.numpy())
        return optax.softmax_cross_entropy_with_integer_labels(
            logits, tokens.roll(1, 1).numpy()
        ).mean()

    with jax.enable_x64(True):
        params = traverse_util.unflatten_dict(converted(start), sep=".")
        tx = for_jax.recommended(0.003, weight_decay=0.1, block_size=8)
        state = tx.restore(before.transposed(*kernels).renamed(names), params)
        updates, _ = tx.update(jax.jit(jax.grad(loss))(params), state, params)
    expected = converted({name: param - start[name] for name, param in model.named_parameters()})
    for name, update in traverse_util.flatten_dict(jax.device_get(updates), sep=".").items():
        if not name.endswith("key.bias"):  # Its true gradient is zero.
            assert relative_error(update, expected[name]) < 1e-5, name


@pytest.mark.parametrize(
    ("kernels", "outputs"),
    [
        ({"Dense_0": (32, 3), "Dense_1": (64, 32), "Dense_2": (16, 64)}, ["Dense_0"]),
        ({"Dense_9": (8, 8), "Dense_10": (8, 8)}, ["Dense_10"]),
        ({"cell.dense_i": (8, 48), "cell.dense_h": (16, 48), "dec": (16, 8)}, ["dec"]),
        ({"Dense_0": (16, 32), "Dense_1": (32, 16), "table": None}, []),
        ({"time.Dense_0": (4, 8), "time.Dense_1": (8, 6), "conv_out": (3, 3, 6, 3)}, ["conv_out"]),
        ({"iou_head.proj_out": (8, 3), "iou_head.z": (8, 8)}, ["iou_head.proj_out"]),
    ],
)
def test_the_output_layer_of_a_tree(kernels, outputs):
    params = {
        name: {"kernel": np.ones(shape)} if shape else {"embedding": np.ones((50, 16))}
        for name, shape in kernels.items()
    }
    rows = for_jax.recommended().summary(params).parameters
    assert [row.name.removesuffix(".kernel") for row in rows if row.role == "output"] == outputs


def test_an_override_keeps_the_rest_of_a_layout_and_leaves_biases_alone():
    model = nn.Sequential(nn.Conv2d(4, 6, 3), nn.Linear(6, 6))
    roles = {"0.*": {"block_size": (None, 18)}, "1.*": "matrix"}
    rows = for_torch.recommended(model, roles=roles, p=1).summary().parameters
    assert {row.name: (row.role, row.factors) for row in rows} == {
        "0.weight": ("convolution", {(6, 6): 2}),
        "1.weight": ("matrix", {(6, 6): 1}),
        "0.bias": ("vector", {}),
        "1.bias": ("vector", {}),
    }
