from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np

from shampoo_ref.adapters.numpy import from_method
from shampoo_ref.conformance.variants import check_variant
from shampoo_ref.variants import AdamWShampoo


class Centered(AdamWShampoo):  # Its factors track G − M, the surprise in each gradient.
    def second_moments(self, step, state, keep, weight):
        surprise = step.grad - state["momentum"]
        return super().second_moments(replace(step, grad=surprise), state, keep, weight)


print(check_variant(Centered()))
a, b, solution = np.random.default_rng(0).standard_normal((3, 16, 16))
for name, method in {"Centered": Centered, "Shampoo": AdamWShampoo, "AdamW": AdamWShampoo}.items():
    x, losses = np.zeros((16, 16)), []
    optimizer = from_method(method)(x, lr=0.1, diagonal=name == "AdamW")
    for _ in range(300):
        residual = a @ (x - solution) @ b
        losses.append(np.sum(residual**2) / 2)
        optimizer.step(a.T @ residual @ b.T)
    plt.semilogy(losses, label=name)
plt.gca().set(xlabel="step", ylabel="loss", title="‖A(X − X*)B‖²/2, at one untuned learning rate")
plt.legend()
plt.savefig("variant.png")
