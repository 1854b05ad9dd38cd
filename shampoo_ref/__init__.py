"""The golden reference for Shampoo optimizers: one exact core, on the Array API."""

import os

from shampoo_ref import methods, variants
from shampoo_ref.algorithms.shampoo_options import ALGOPERF
from shampoo_ref.runtime.checkpoint import Checkpoint, CheckpointError
from shampoo_ref.runtime.fork import Fork
from shampoo_ref.runtime.guards import NonFiniteError
from shampoo_ref.runtime.pure import Optimizer, from_method
from shampoo_ref.runtime.stages import StageError
from shampoo_ref.runtime.state import State

# Without symlinks, as on Windows, Git writes the links to adapters/ and conformance/ as files.
if os.path.isfile(os.path.join(__path__[0], "adapters")):
    __path__.append(os.path.dirname(__path__[0]))

__version__ = "0.1.0.dev0"

adamw_shampoo = from_method(methods.AdamWShampoo)
shampoo = from_method(methods.Shampoo)
full_matrix_adagrad = from_method(methods.FullMatrixAdaGrad)
soap = from_method(methods.SOAP)
kl_shampoo = from_method(methods.KLShampoo)
muon = from_method(methods.Muon)

__all__ = [
    "ALGOPERF",
    "Checkpoint",
    "CheckpointError",
    "Fork",
    "NonFiniteError",
    "Optimizer",
    "StageError",
    "State",
    "adamw_shampoo",
    "from_method",
    "full_matrix_adagrad",
    "kl_shampoo",
    "methods",
    "muon",
    "shampoo",
    "soap",
    "variants",
]
