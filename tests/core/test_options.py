import inspect
import math
import pydoc
from collections import UserList

import numpy as np
import pytest

import shampoo_ref as sr
from shampoo_ref.adapters import jax, numpy, torch
from tests.support.interfaces import Core, NumPy, draw, function_name

PARAMS = {"w": np.zeros((3, 2))}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"p": 2, "q": 3}, "p and q must be conjugate"),
        ({"p": 0.5}, r"p must be a number in \[1, inf\]"),
        ({"p": 3, "exponents": 0.5}, "either exponents or p"),
        ({"lr": -0.1}, "lr must be a finite number >= 0"),
        ({"lr": math.nan}, "lr must be"),
        ({"lr": "0.1"}, "lr must be"),
        ({"betas": (1.0, 0.9)}, r"betas must be.*\[0, 1\)"),
        ({"betas": (0.9, -0.1)}, r"betas must be.*\[0, 1\)"),
        ({"eps": 0}, "eps must be a finite number > 0"),
        ({"eps": 1e-40, "state_dtype": "float32"}, "eps must be in .* float32"),
        ({"weight_decay": math.inf}, "weight_decay must be"),
        ({"block_size": 2.5}, "block_size must be an integer"),
        ({"refresh_every": True}, "refresh_every must be an integer"),
        ({"graft": "lion"}, "graft must be 'adam' or 'rmsprop'"),
        ({"start_step": 5}, "start_step needs graft"),
        ({"state_dtype": "bfloat16"}, "state_dtype must be 'float64' or 'float32'"),
        ({"exponents": ()}, "exponents must be"),
        ({"exponents": (0.5,)}, r"'w'.*exponents has 1 values"),
    ],
    ids=str,
)
def test_an_invalid_option_is_refused_at_construction(interface, options, message):
    with pytest.raises(ValueError, match=message):
        interface("AdamWShampoo", PARAMS, **options)


def test_an_unknown_name_lists_the_options(interface, algorithm):
    with pytest.raises(TypeError, match=r"'blocksize'. Did you mean 'block_size'.*weight_decay"):
        interface(algorithm, PARAMS, blocksize=4)


def test_optax_says_how_it_spells_lr():
    with pytest.raises(TypeError, match="lr is spelled learning_rate"):
        jax.shampoo(lr=0.1)


def test_every_option_has_one_name_and_default_and_shows_in_help(algorithm):
    def defaults(factory):
        found = inspect.signature(factory).parameters
        skipped = ("params", "lr", "betas", "learning_rate", "b1", "b2", "mask", "per_leaf")
        return {name: repr(found[name].default) for name in found if name not in skipped}

    pure = getattr(sr, function_name(algorithm))
    others = getattr(numpy, algorithm), getattr(torch, algorithm), getattr(jax, pure.__name__)
    for factory in (pure, *others):
        assert defaults(factory) == defaults(pure)
        assert all(f"{name}: " in pydoc.render_doc(factory) for name in defaults(pure))


def test_numpy_scalars_act_as_python_numbers():
    (grads,) = draw({"w": (3, 2)}, dtype=np.float32)
    options = {"lr": 0.1, "eps": 1e-3, "betas": (0.5, 0.9), "block_size": 2}
    wrapped = {name: np.array(value)[()] for name, value in options.items()}
    runs = [NumPy("AdamWShampoo", grads, state_dtype="float32", **o) for o in (options, wrapped)]
    np.testing.assert_equal(*(run.step(grads).snapshot() for run in runs))


def test_q_alone_fixes_p():
    (grads,) = draw({"w": (3, 2)})
    left_sided = NumPy("AdamWShampoo", PARAMS, q=math.inf).step(grads)
    assert list(left_sided.checkpoint().parameters["w"].regions[0]) == ["momentum", "factor0"]
    np.testing.assert_equal(
        left_sided.snapshot(), NumPy("AdamWShampoo", PARAMS, p=1).step(grads).snapshot()
    )


def test_only_options_that_do_not_shape_the_state_can_be_replaced():
    assert sr.shampoo(0.1).replace(lr=0.2) == sr.shampoo(0.2)
    with pytest.raises(ValueError, match="block_size cannot change"):
        sr.shampoo().replace(block_size=4)
    with pytest.raises(ValueError, match="lr must be"):
        NumPy("Shampoo", PARAMS).optimizer.lr = -1


def test_any_sequence_and_any_array_of_one_entry_will_do(interface):
    plain = {"lr": 0.25, "betas": (0.5, 0.75), "batch_axes": (0,), "block_size": ((2, 1), None)}
    (grads,) = draw({"w": (2, 3, 2)})
    expected = interface("Muon", grads, **plain).step(grads)
    wrapped = {
        "lr": expected.array(np.array([0.25])) if interface is not Core else np.array([[0.25]]),
        "betas": UserList([np.array([0.5]), 0.75]),
        "batch_axes": np.array([0]),
        "block_size": UserList([range(2, 0, -1), None]),
    }
    found = interface("Muon", grads, **wrapped).step(grads)
    np.testing.assert_allclose(found.values()["w"], expected.values()["w"], rtol=1e-14)
    with pytest.raises(ValueError, match=r"lr must be.*\(0.25, 0.5\)"):
        interface("Muon", grads, lr=np.array([0.25, 0.5]))
