"""The libraries of docs/peers.md, each at its own defaults. `python -m benchmarks.field` runs
`identify` on them, and stores what it finds in field.json.
"""

import functools
import importlib
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from shampoo_ref.conformance.model import Description, Floats
from shampoo_ref.conformance.port import Unavailable

FINDINGS = Path(__file__).with_name("field.json")
# For those that have no default.
_LR = 0.01


class Finding(msgspec.Struct, frozen=True):
    version: str
    description: Description


class Library(NamedTuple):
    """`make` takes the imported module, and returns what `identify` takes.

    `source` is a package on PyPI, or the address of a repository that has none.
    """

    title: str
    source: str
    module: str
    make: Callable[[Any], Any]

    @property
    def where(self) -> str:
        return f"it is in {self.source}" if "/" in self.source else f"pip install {self.source}"

    def load(self) -> Any:
        try:
            module = importlib.import_module(self.module)
        except (ImportError, AttributeError, SyntaxError) as error:
            raise Unavailable(f"{self.module} is not importable ({error}): {self.where}") from None
        return self.make(module)

    def version(self) -> str:
        """Empty for a repository."""
        try:
            return "" if "/" in self.source else metadata.version(self.source).partition("+")[0]
        except metadata.PackageNotFoundError:
            return ""


@functools.cache
def findings() -> dict[str, Finding]:
    return msgspec.json.decode(FINDINGS.read_bytes(), type=dict[str, Finding])


def _in_torch(name: str, **needed: Any) -> Callable[[Any], Any]:
    return lambda module: lambda params: getattr(module, name)(params, **needed)


def _meta(config: str) -> Callable[[Any], Any]:
    return lambda meta: (
        lambda params: meta.DistributedShampoo(params, preconditioner_config=getattr(meta, config))
    )


def _levanter(module: Any) -> Any:
    import optax

    return optax.chain(module.scale_by_soap(), optax.scale(-_LR))


def _pytorch_optimizer_muon(module: Any) -> Any:
    return lambda params: module.Muon([{"params": params, "use_muon": True}])


def _keras(keras: Any) -> Any:
    def train(param: Floats, gradients: Iterable[Floats]) -> Iterator[Any]:
        optimizer, variable = keras.optimizers.Muon(), keras.Variable(param)
        for gradient in gradients:
            optimizer.apply([keras.ops.convert_to_tensor(gradient)], [variable])
            yield variable.numpy()

    return train


def _mlx(optimizers: Any) -> Any:
    core = importlib.import_module("mlx.core")

    def train(param: Floats, gradients: Iterable[Floats]) -> Iterator[Any]:
        optimizer, params = optimizers.Muon(_LR), {"w": core.array(param)}
        for gradient in gradients:
            params = optimizer.apply_gradients({"w": core.array(gradient)}, params)
            core.eval(params, optimizer.state)
            yield params["w"]

    return train


def _tinygrad(tinygrad: Any) -> Any:
    def train(param: Floats, gradients: Iterable[Floats]) -> Iterator[Any]:
        tensor = tinygrad.Tensor(param)
        optimizer = tinygrad.nn.optim.Muon([tensor])

        @tinygrad.TinyJit  # type: ignore[untyped-decorator]
        def step(gradient: Any) -> None:
            tensor.grad = gradient
            optimizer.step()

        for gradient in gradients:
            with tinygrad.Context(TRAINING=1):
                step(tinygrad.Tensor(gradient).realize())
            yield tensor.numpy()

    return train


_META = "github.com/facebookresearch/optimizers"
_GOOGLE = "github.com/google-research/precondition"
LIBRARIES = {
    # Shampoo
    "meta": Library(
        "Meta's `DistributedShampoo`", _META, "distributed_shampoo", _meta("DefaultShampooConfig")
    ),
    "google": Library(
        "Google's `distributed_shampoo`",
        _GOOGLE,
        "precondition.distributed_shampoo",
        lambda module: module.distributed_shampoo(_LR, block_size=128),
    ),
    "tearfree": Library(
        "Google's `tearfree`",
        _GOOGLE,
        "precondition.tearfree.optimizer",
        lambda module: module.tearfree(_LR, module.TearfreeOptions()),
    ),
    "pytorch-optimizer": Library(
        "pytorch-optimizer's `Shampoo`",
        "pytorch-optimizer",
        "pytorch_optimizer",
        _in_torch("Shampoo"),
    ),
    "scalable-shampoo": Library(
        "pytorch-optimizer's `ScalableShampoo`",
        "pytorch-optimizer",
        "pytorch_optimizer",
        _in_torch("ScalableShampoo"),
    ),
    "torch-optimizer": Library(
        "torch-optimizer's `Shampoo`", "torch-optimizer", "torch_optimizer", _in_torch("Shampoo")
    ),
    # SOAP
    "authors-soap": Library(
        "the authors' `SOAP`", "github.com/nikhilvyas/SOAP", "soap", _in_torch("SOAP")
    ),
    "pytorch-optimizer-soap": Library(
        "pytorch-optimizer's `SOAP`", "pytorch-optimizer", "pytorch_optimizer", _in_torch("SOAP")
    ),
    "heavyball-soap": Library("HeavyBall's `SOAP`", "heavyball", "heavyball", _in_torch("SOAP")),
    "nvidia-soap": Library(
        "NVIDIA's `SOAP`",
        "emerging-optimizers",
        "emerging_optimizers.soap.soap",
        _in_torch("SOAP", lr=_LR),
    ),
    "meta-soap": Library(
        "Meta's `DefaultSOAPConfig`", _META, "distributed_shampoo", _meta("DefaultSOAPConfig")
    ),
    "meta-eigh-soap": Library(
        "Meta's `DefaultEigenvalueCorrectedShampooConfig`",
        _META,
        "distributed_shampoo",
        _meta("DefaultEigenvalueCorrectedShampooConfig"),
    ),
    "levanter-soap": Library(
        "Levanter's `scale_by_soap`",
        "github.com/stanford-crfm/levanter",
        "levanter.optim.soap",
        _levanter,
    ),
    "soap-jax": Library(
        "SOAP_JAX", "github.com/haydn-jones/SOAP_JAX", "soap_jax", lambda module: module.soap()
    ),
    # Muon
    "torch-muon": Library("`torch.optim.Muon`", "torch", "torch.optim", _in_torch("Muon")),
    "optax-muon": Library(
        "`optax.contrib.muon`", "optax", "optax.contrib", lambda module: module.muon(_LR)
    ),
    "jordan-muon": Library(
        "Keller Jordan's `SingleDeviceMuon`",
        "muon-optimizer",
        "muon",
        _in_torch("SingleDeviceMuon"),
    ),
    "timm-muon": Library("timm's `Muon`", "timm", "timm.optim.muon", _in_torch("Muon")),
    "keras-muon": Library("Keras's `Muon`", "keras", "keras", _keras),
    "nvidia-muon": Library(
        "NVIDIA's `Muon`",
        "emerging-optimizers",
        "emerging_optimizers.orthogonalized_optimizers.muon",
        _in_torch("Muon"),
    ),
    "pytorch-optimizer-muon": Library(
        "pytorch-optimizer's `Muon`",
        "pytorch-optimizer",
        "pytorch_optimizer",
        _pytorch_optimizer_muon,
    ),
    "deepspeed-muon": Library(
        "DeepSpeed's `SingleDeviceMuon`",
        "deepspeed",
        "deepspeed.runtime.zero.muon.original_muon",
        _in_torch("SingleDeviceMuon"),
    ),
    "heavyball-muon": Library("HeavyBall's `Muon`", "heavyball", "heavyball", _in_torch("Muon")),
    "dion-muon": Library("Dion's `Muon`", "github.com/microsoft/dion", "dion", _in_torch("Muon")),
    "moonlight-muon": Library(
        "Moonlight's `Muon`",
        "github.com/MoonshotAI/Moonlight",
        "toy_train",
        lambda module: lambda params: module.Muon(muon_params=params),
    ),
    "mlx-muon": Library("MLX's `Muon`", "mlx", "mlx.optimizers", _mlx),
    "tinygrad-muon": Library("tinygrad's `Muon`", "tinygrad", "tinygrad", _tinygrad),
}
