"""A real network's float32 gradients, and Shampoo's exact steps on them at any size."""

import numpy as np
import torch


def mlp_gradients(width, steps, batch=32, seed=0):
    """Of the hidden layer of an MLP in training. Each has the batch's rank, plus its rounding."""
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(20, width), torch.nn.Linear(width, width), torch.nn.Linear(width, 10)]
    model = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1], torch.nn.Tanh(), layers[2])
    optimizer, found = torch.optim.Adam(model.parameters()), []
    for _ in range(steps):
        inputs = torch.randn(batch, 20)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), inputs[:, :10].argmax(1)).backward()
        found.append(layers[1].weight.grad.numpy().copy())
        optimizer.step()
    return found


def exact_updates(gradients, theta, beta, eps=1e-12):
    """At lr 1, from the SVD of the weighted history, which has twice a Gram matrix's digits.

    Classic Shampoo has θ = 0 and β = 1.
    """

    def root(history):
        vectors, values, _ = np.linalg.svd(np.hstack(history), full_matrices=False)
        ridge = max(eps, 2.0**-42 * np.linalg.norm(values**2))
        return vectors * (values**2 + ridge) ** -0.25 @ vectors.T

    momentum, history = 0, []
    for grad in np.asarray(gradients, np.float64):
        momentum = theta * momentum + (1 - theta) * grad
        history = [*(beta**0.5 * old for old in history), ((1 - beta) or 1) ** 0.5 * grad]
        yield -root(history) @ momentum @ root([old.T for old in history])


def updates_of(interface, algorithm, gradients):
    """At lr 1. Each step starts from a zero parameter, whose rounding then hides nothing."""
    run, updates = interface(algorithm, {"w": 0 * gradients[0]}, lr=1.0), []
    for grad in gradients:
        updates.append(run.step({"w": grad}).values()["w"].astype(np.float64))
        with torch.no_grad():
            run.params["w"] *= 0
    return updates
