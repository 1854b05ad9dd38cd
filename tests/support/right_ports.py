"""Right ports that round differently. The suite must pass them all."""

from fractions import Fraction

import numpy as np
import scipy.linalg
import torch

from shampoo_ref.conformance.families.shampoo.plain import PlainShampoo
from shampoo_ref.conformance.port import Capabilities, Port


class Svd(PlainShampoo):
    def eigh(self, matrix):
        left, values, right = scipy.linalg.svd(matrix, lapack_driver="gesvd")
        return np.copysign(values, np.sum(left * right.T, axis=0)), left


class Schur(PlainShampoo):
    def eigh(self, matrix):
        triangle, vectors = scipy.linalg.schur(matrix)
        return triangle.diagonal(), vectors

    def inverse_root(self, factor, exponent, eps):
        """The ridge goes in before the decomposition, and nothing is clamped."""
        if factor.ndim == 1:
            return super().inverse_root(factor, exponent, eps)
        ridge = self.ridge(factor, eps) * np.eye(len(factor), dtype=self.dtype)
        values, vectors = self.eigh(factor + ridge)
        return vectors @ (vectors / values**exponent).T


class NewtonSchulz(PlainShampoo):
    """The coupled iteration for A^(−1/n), with products alone."""

    def inverse_root(self, factor, exponent, eps):
        if factor.ndim == 1:
            return super().inverse_root(factor, exponent, eps)
        power, n = Fraction(exponent).limit_denominator(100).as_integer_ratio()
        root = identity = np.eye(len(factor), dtype=self.dtype)
        ridged = factor + self.ridge(factor, eps) * identity
        scale = self.norm(ridged)
        rest, is_last = ridged / scale, False
        while not is_last:
            is_last = not np.abs(rest - identity).max() > self.u**0.5
            change = identity + (identity - rest) / n
            root, rest = root @ change, np.linalg.matrix_power(change, n) @ rest
        return np.linalg.matrix_power(root, power) * scale**-exponent


class TorchKernels(PlainShampoo):
    """NumPy's float32 eigh works in float64. Torch's does not."""

    def eigh(self, matrix):
        return tuple(part.numpy() for part in torch.linalg.eigh(torch.tensor(matrix)))

    def matmul(self, left, right):
        return (torch.tensor(left.copy()) @ torch.tensor(right.copy())).numpy()


class PlainFloat32Torch(Port):
    """What most ports are: float32 throughout, plain ε, and none of our code."""

    def capabilities(self):
        options = ["lr", "eps", "betas", "weight_decay"]
        algorithms = {"adamw_shampoo": options, "shampoo": options}
        return Capabilities(name="plain", algorithms=algorithms, profiles=["float32"])

    def answer(self, case, profile):
        lr, eps, decay = (case.options.get(name, 0) for name in ("lr", "eps", "weight_decay"))
        theta, beta = case.options.get("betas", (0, 1))
        x = torch.atleast_1d(torch.tensor(case.start(np.float32)))
        momentum, factors, outputs = torch.zeros_like(x), [0] * x.ndim, []
        for gradient in case.gradients:
            g = torch.tensor(gradient.numpy(np.float32)).view_as(x)
            direction = momentum = momentum.lerp(g, 1 - theta)
            for axis in range(x.ndim):
                rows = g.movedim(axis, 0).reshape(x.shape[axis], -1)
                factors[axis] = beta * factors[axis] + (1 - beta or 1) * rows @ rows.T
                values, vectors = torch.linalg.eigh(factors[axis] + eps * torch.eye(len(rows)))
                root = vectors @ torch.diag(values ** (-0.5 / x.ndim)) @ vectors.T
                direction = torch.tensordot(direction, root, dims=([0], [0]))
            old, x = x, x * (1 - lr * decay) - lr * direction
            outputs.append({"update": (x.double() - old).numpy().reshape(gradient.shape)})
        return outputs


RIGHT_PORTS = [PlainShampoo, Svd, Schur, NewtonSchulz, TorchKernels, PlainFloat32Torch]
