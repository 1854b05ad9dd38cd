"""A `cupy` that computes with NumPy. It has two devices, and no implicit copy to the host.

It has only names that CuPy 14 has, which a test on a real GPU confirms.
"""

import contextlib
import functools
import importlib.machinery
import operator
import sys
import types

import array_api_strict
import numpy as np

# The Array API's names that CuPy lacks, and those of its other names that are needed.
_ABSENT = {"vecdot", "unstack", "linalg", "fft"}
_BEYOND_THE_STANDARD = """
    arccos arccosh arcsin arcsinh arctan arctan2 arctanh array ascontiguousarray bool_ broadcast_to
    concatenate copy cumsum cumprod diagonal dtype float16 integer intp invert issubdtype
    complexfloating floating left_shift power right_shift swapaxes trace transpose unique
"""
_LINALG = "cholesky det eigh eigvalsh inv lstsq matrix_rank norm pinv qr slogdet solve svd"
_TAKE_HOST_ARRAYS = ("array", "asarray")
_METHODS = "all any astype copy item max mean min ravel reshape squeeze sum tolist transpose view"
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor"
_OTHER_OPERATORS = "lt le eq ne gt ge neg pos abs invert"

_DEVICE_COUNT = 2
_current = [0]


class CUSOLVERError(RuntimeError):
    def __init__(self, status):
        super().__init__({7: "CUSOLVER_STATUS_INTERNAL_ERROR"}[status])


class Device:
    compute_capability = "90"
    mem_info = (2**36, 2**36)

    def __init__(self, device=None):
        self.id = _current[-1] if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def __enter__(self):
        if self.id >= _DEVICE_COUNT:
            raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        _current.append(self.id)
        return self

    def __exit__(self, *_):
        _current.pop()


class ndarray:
    __array_ufunc__ = None  # NumPy's scalars then leave arithmetic to this class.
    __hash__ = None

    def __init__(self, values, device):
        self._values, self.device = np.asarray(values), device

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __getattr__(self, name):
        if name in ("shape", "ndim", "size", "dtype", "itemsize", "nbytes", "strides"):
            return getattr(self._values, name)
        if name in ("T", "mT"):
            return ndarray(getattr(self._values, name), self.device)
        raise AttributeError(name)

    @property
    def data(self):
        return types.SimpleNamespace(ptr=self._values.ctypes.data)

    def get(self):
        return self._values.copy()

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[at] for at in range(len(self)))

    def __bool__(self):
        return bool(self._values)

    def __float__(self):
        return float(self._values)

    def __int__(self):
        return int(self._values)

    def __getitem__(self, index):
        return ndarray(self._values[_unwrapped(index)], self.device)

    def __setitem__(self, index, values):
        _unwrapped(self)[_unwrapped(index)] = _unwrapped(values)


def _unwrapped(value):
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, ndarray):
        if value.device.id != _current[-1]:
            raise ValueError("The array's device is different from the current device")
        return value._values
    if type(value) in (list, tuple):
        return type(value)(map(_unwrapped, value))
    return value


def _wrapped(value):
    if isinstance(value, np.ndarray | np.generic):
        return ndarray(value, Device())
    return tuple(map(_wrapped, value)) if isinstance(value, tuple) else value


def _on_device(function):
    @functools.wraps(function)
    def call(*args, **options):
        if "device" in options:
            raise TypeError("got an unexpected keyword argument 'device'")
        options = {name: _unwrapped(value) for name, value in options.items()}
        with np.errstate(all="ignore"):
            result = function(*_unwrapped(args), **options)
        same = (x for x in args if isinstance(x, ndarray) and x._values is result)
        return next(same, _wrapped(result))

    return call


def _from_anywhere(function):
    def call(values, *args, **options):
        is_here = isinstance(values, ndarray) and values.device.id == _current[-1]
        if is_here:
            return _on_device(function)(values, *args, **options)
        on_host = values.get() if isinstance(values, ndarray) else values
        return _wrapped(np.array(function(on_host, *args, **options)))

    return call


def ElementwiseKernel(inputs, output, operation, name):
    """Only for an operation that is also Python, on operands of the one type T."""
    names = [declaration.split()[1] for declaration in inputs.split(",")]

    def compute(*operands):
        (dtype,) = {operand.dtype for operand in operands if isinstance(operand, np.ndarray)}
        values = {n: np.asarray(x, dtype) for n, x in zip(names, operands, strict=True)}
        exec(operation, {"sqrt": np.sqrt}, values)
        return values[output.split()[1]]

    return _on_device(compute)


def _add_methods():
    for name in _METHODS.split():
        setattr(ndarray, name, _on_device(getattr(np.ndarray, name)))
    for name in _ARITHMETIC.split():
        for special in (f"__{name}__", f"__r{name}__", f"__i{name}__"):
            setattr(ndarray, special, _on_device(getattr(np.ndarray, special)))
    for name in _OTHER_OPERATORS.split():
        setattr(ndarray, f"__{name}__", _on_device(getattr(operator, name)))


def _names_of(library, names):
    found = {name: getattr(library, name) for name in names if hasattr(library, name)}
    for name, value in found.items():
        if name in _TAKE_HOST_ARRAYS:
            found[name] = _from_anywhere(value)
        elif callable(value) and not isinstance(value, type):
            found[name] = _on_device(value)
    return found


def contents():
    """The names in each module."""
    standard = {name for name in array_api_strict.__all__ if not name.startswith("_")} - _ABSENT
    classes = {"ndarray": ndarray, "ElementwiseKernel": ElementwiseKernel}
    return {
        "cupy": _names_of(np, [*standard, *_BEYOND_THE_STANDARD.split()]) | classes,
        "cupy.linalg": _names_of(np.linalg, _LINALG.split()),
        "cupy.fft": _names_of(np.fft, np.fft.__all__),
        "cupy.cuda": {"Device": Device},
        "cupy.cuda.cusolver": {"CUSOLVERError": CUSOLVERError},
        "cupy.cuda.device": {"Device": Device},
        "cupy.cuda.runtime": {"getDeviceCount": lambda: _DEVICE_COUNT},
        "cupyx": {"errstate": lambda *, linalg: contextlib.nullcontext()},
    }


def install():
    _add_methods()
    for name, names in contents().items():
        module = sys.modules[name] = types.ModuleType(name)
        vars(module).update(names, __spec__=importlib.machinery.ModuleSpec(name, None))
        parent, _, own = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], own, module)
    sys.modules["cupy"].__version__ = "14.0.0"
