"""The pure interface, and where the core may and may not reach."""

import collections
import copy
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import array_api_strict as strict
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import shampoo_ref as sr
from shampoo_ref.adapters import torch as adapter
from shampoo_ref.adapters.numpy import Shampoo
from shampoo_ref.adapters.torch.backend import TorchBackend
from shampoo_ref.backend import require_array_api
from tests.support.interfaces import Core, contents, draw, function_name, supported

TRAINING = {"block_size": 4, "refresh_every": 3, "graft": "adam", "weight_decay": 0.1}


def test_importing_loads_only_numpy_and_array_api_compat():
    script = (
        "import sys; before = set(sys.modules); import shampoo_ref; "
        "new = {name.split('.')[0] for name in set(sys.modules) - before}; "
        "print(*new - sys.stdlib_module_names)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {name for name in loaded if name[0] != "_"} == {
        "shampoo_ref",
        "numpy",
        "array_api_compat",
    }


def test_a_step_is_pure_and_keeps_the_nesting(algorithm):
    pair = collections.namedtuple("pair", "w b")
    params = {"layers": [pair(np.ones((3, 2), np.float32), np.ones(2))], "gain": (np.ones(()),)}
    for array in (*params["layers"][0], *params["gain"]):
        array.flags.writeable = False
    optimizer = getattr(sr, function_name(algorithm))(**supported(algorithm, **TRAINING))
    _, state = optimizer.step(params, params, optimizer.init(params))
    before = contents(optimizer.checkpoint(state, params))
    stepped, _ = optimizer.step(params, params, state)
    np.testing.assert_equal(optimizer.step(params, params, copy.deepcopy(state))[0], stepped)
    np.testing.assert_equal(contents(optimizer.checkpoint(state, params)), before)
    assert list(before) == ["layers.0.w", "layers.0.b", "gain.0"]
    assert stepped["layers"][0].w.dtype == np.float32
    assert type(stepped["gain"][0]) is np.ndarray
    assert stepped["gain"][0] < 1


def test_the_core_runs_on_torch_and_jax_arrays():
    import jax

    grad = np.diag([3.0, -0.5])
    optimizer = sr.shampoo(lr=1.0)
    with jax.enable_x64(True):
        for array in (torch.tensor(grad), jax.numpy.asarray(grad)):
            stepped, _ = optimizer.step(0 * array, array, optimizer.init(array))
            np.testing.assert_allclose(stepped, -np.sign(grad), atol=1e-11)


def test_a_device_without_float64_names_the_option():
    import jax.numpy as jnp

    with pytest.raises(TypeError, match='state_dtype="float32"'):
        sr.shampoo().init(jnp.ones(2))


def test_arrays_stay_on_their_devices(algorithm):
    run = Core(algorithm, {"w": np.ones((5, 3))}, **supported(algorithm, **TRAINING))
    run.params["b"] = strict.ones(3, device=strict.Device("CPU_DEVICE"))
    run.state = run.optimizer.init(run.params)
    for _ in range(4):
        run.take(run.params)
    assert run.params["w"].device == strict.Device("device1") != run.params["b"].device
    with pytest.raises(ValueError, match=r"'b' is on device.*its gradient is on"):
        run.take(run.params | {"b": run.array(np.ones(3))})


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ([], "no parameters"),
        ([[1.0, 2.0]], "'0.0' must be a dense.*float"),
        ({"w": np.ones(2), "v": torch.ones(2)}, "'v' must be a dense numpy array; got Tensor"),
        ({"w": np.ma.ones(2)}, "'w' must be a dense numpy array; got MaskedArray"),
    ],
)
def test_what_is_not_an_array_is_refused(params, message):
    for start in (sr.shampoo().init, Shampoo):
        with pytest.raises((TypeError, ValueError), match=message):
            start(params)


def test_a_sparse_gradient_and_a_read_only_parameter_are_refused():
    from scipy.sparse import eye_array

    params = [np.ones((2, 2)), np.ones(2)]
    optimizer = Shampoo(params)
    with pytest.raises(TypeError, match=r"'0' must be a dense.*dia_array"):
        optimizer.step([eye_array(2), params[1]])
    params[1].flags.writeable = False
    with pytest.raises(ValueError, match="'1' is read-only"):
        optimizer.step(params)
    assert (params[0] == 1).all()


class HostReads(TorchDispatchMode):
    """Counts the operations that would make the host wait for a GPU, and answers for it."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        reads = ("item.default", "is_nonzero.default", "_local_scalar_dense.default")
        if operation.__name__ in reads and args[0].is_meta:
            self.count += 1
            return 0.0
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("layers", [1, 12])
@pytest.mark.parametrize("options", [TRAINING, {"refresh_every": 3}, {"diagonal": True}], ids=str)
@pytest.mark.parametrize("name", ["AdamWShampoo", "Shampoo", "SOAP", "KLShampoo", "Muon"])
def test_a_step_between_refreshes_reads_back_once(name, options, layers, monkeypatch):
    """Any other copy to the host raises on the meta device."""
    shapes = [(6, 4), (4,), (3, 4) if name == "Muon" else (3, 2, 2)] * layers
    params = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]
    groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.5}]
    optimizer = getattr(adapter, name)(groups, **supported(name, **options))
    for param in params:
        param.grad = torch.empty_like(param)
    for _ in range(4):
        optimizer.step()
    together = []
    monkeypatch.setattr(TorchBackend, "read", lambda _, x: together.append(x) or [0.0] * len(x))
    monkeypatch.delattr(TorchBackend, "holds")
    with HostReads() as reads:
        optimizer.step()
    assert (len(together), reads.count) == (1, 0)


def test_adagrad_runs_on_the_meta_device():
    param = torch.empty(3, 2, device="meta", requires_grad=True)
    param.grad = torch.empty_like(param)
    optimizer = adapter.FullMatrixAdaGrad([param])
    optimizer.step()
    assert optimizer.state[param]["factor"].is_meta


def test_the_docstrings_example_runs():
    import doctest

    results = doctest.testmod(sr.runtime.pure)
    assert results.attempted > results.failed == 0


def test_threads_change_neither_the_result_nor_the_users_settings():
    import threadpoolctl

    from tests.support.interfaces import NumPy, Torch, relative_error

    # Large enough to be spread, and for Torch's strips and oneDNN's products.
    gradients = draw(dict.fromkeys("abc", (200, 400)), 2)
    zeros = {name: 0 * grad for name, grad in gradients[0].items()}
    options = {"lr": 1.0, "betas": (0.0, 0.0), "block_size": 200, "eps": 1.0}
    with threadpoolctl.threadpool_limits(2):
        before = threadpoolctl.threadpool_info(), torch.__config__.parallel_info()
        for interface in (NumPy, Torch):
            for dtype, tolerance in (("float64", 1e-12), ("float32", 1e-4)):
                run = interface("AdamWShampoo", zeros, state_dtype=dtype, **options)
                for name, value in run.step(gradients[0]).values().items():
                    left, s, right = np.linalg.svd(np.stack(np.hsplit(gradients[0][name], 2)))
                    expected = np.hstack((left * (s / np.hypot(s, 1))[:, None]) @ right)
                    assert relative_error(-value, expected) < tolerance
        assert (threadpoolctl.threadpool_info(), torch.__config__.parallel_info()) == before


def test_a_tiny_step_as_the_first_use_of_torch_leaves_its_threads_alone():
    def threads_after(work):
        script = f"import torch; {work}; print(torch.get_num_threads())"
        environment = os.environ | {"OMP_NUM_THREADS": "2"}
        return subprocess.check_output([sys.executable, "-c", script], env=environment)

    step = (
        "from shampoo_ref.adapters.torch import FullMatrixAdaGrad; "
        "p = torch.nn.Parameter(torch.tensor([1.0] * 8)); p.grad = p.detach(); "
        "FullMatrixAdaGrad([p]).step()"
    )
    assert threads_after(step) == threads_after("pass")


@pytest.mark.parametrize("name", ["numpy", "torch", "jax"])
def test_importing_an_adapter_changes_nothing_that_its_library_does_not(name):
    script = (
        f"import os, signal, warnings, {name.replace('jax', 'optax')}; "
        "look = lambda: (dict(os.environ), warnings.filters[:], signal.getsignal(2)); "
        f"before = look(); import shampoo_ref.adapters.{name}; assert look() == before"
    )
    subprocess.check_call([sys.executable, "-c", script], env={"PATH": os.environ["PATH"]})


@pytest.mark.parametrize("lacking", ["linalg.eigh", "take_along_axis", "array.mT"])
def test_a_library_that_lacks_part_of_the_standard_is_refused_by_name(lacking):
    library = types.ModuleType("partial")
    vars(library).update({name: getattr(np, name) for name in dir(np) if name != "__name__"})
    library.linalg = types.SimpleNamespace(**vars(np.linalg))

    class Array:
        shape, dtype, device, mT = (2, 2), np.dtype(float), "cpu", None

        def __array_namespace__(self, api_version=None):
            return library

    owner, _, name = lacking.rpartition(".")
    delattr({"linalg": library.linalg, "": library, "array": Array}[owner], name)
    opt, like = sr.shampoo(), np.zeros((2, 2))
    with pytest.raises(TypeError, match=f"partial lacks .*: {lacking}. Convert"):
        opt.init(Array())
    with pytest.raises(TypeError, match=lacking):
        opt.restore(opt.checkpoint(opt.init(like), like), Array())


def test_the_requirements_cover_all_that_the_core_calls():
    core, called = Path(sr.__file__).parent, set()
    for folder in ("algorithms", "backend", "linalg", "runtime"):
        for path in (core / folder).rglob("*.py"):
            called |= set(re.findall(r"\bxp\.((?:linalg\.)?\w+)", path.read_text("utf-8")))
    with pytest.raises(TypeError) as refusal:
        require_array_api(types.ModuleType("empty"), np.zeros(1))
    assert called - set(re.findall(r"\w+(?:\.\w+)?", str(refusal.value))) == {"__name__", "linalg"}
