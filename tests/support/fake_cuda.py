"""Torch's "cuda" tensors, held on the CPU, with CUDA's rules on devices."""

import types

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_ON_CUDA = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
_MAY_MIX_DEVICES = ("copy_", "__getitem__", "__setitem__")
_COPY_THEIR_DATA = ("tensor", "asarray", "as_tensor")


def _is_marked(tensor):
    """The mark is on the storage, so that views share it."""
    with torch._C.DisableTorchFunction():
        return tensor.layout is torch.strided and hasattr(tensor.untyped_storage(), "on_cuda")


def _marked(result):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(result):
            if tensor.layout is torch.strided:
                tensor.untyped_storage().on_cuda = True
    return result


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_cuda(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


def _moved(tensor, *args, **options):
    given = [*args, options.get("device")]
    devices = [x for x in given if isinstance(x, str | torch.device)]
    to_cuda = _is_cuda(devices[0]) if devices else _is_marked(tensor)
    if to_cuda != _is_marked(tensor):
        options["copy"] = True
    if _is_cuda(options.get("device")):
        options["device"] = "cpu"
    result = tensor.to(*("cpu" if _is_cuda(x) else x for x in args), **options)
    return _marked(result) if to_cuda else result


def _check_devices(name, tensors):
    """A CPU scalar may join any arithmetic."""
    if name in ("numpy", "__array__"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    on_cpu = [tensor for tensor in tensors if not _is_marked(tensor)]
    clash = any(tensor.ndim or name in ("stack", "cat") for tensor in on_cpu)
    if clash and name not in _MAY_MIX_DEVICES:
        raise RuntimeError(f"Expected all tensors to be on the same device ({name})")


class FakeCuda(TorchFunctionMode):
    def __torch_function__(self, function, types_, args=(), options=None):
        options, name = dict(options or {}), getattr(function, "__name__", "")
        if name == "__get__":
            field = getattr(function.__self__, "__name__", "")
            return _ON_CUDA[field] if field in _ON_CUDA and _is_marked(args[0]) else function(*args)
        if function is torch.device:
            return function(*args, **options)
        if name == "to":
            return _moved(*args, **options)
        if name in ("cpu", "cuda"):
            return _moved(args[0], name)
        tensors, target = _tensors((args, options)), options.get("device")
        from_cuda = any(map(_is_marked, tensors))
        if from_cuda:
            _check_devices(name, tensors)
        if _is_cuda(target):
            options["device"] = "cpu"
            if name in _COPY_THEIR_DATA and not from_cuda:
                return _marked(function(*args, **options).clone())
        result = function(*args, **options)
        stays = from_cuda and target is None and name != "copy_"
        return _marked(result) if _is_cuda(target) or stays else result


def install():
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.get_device_properties = lambda device=None: types.SimpleNamespace(total_memory=2**36)
    FakeCuda().__enter__()
