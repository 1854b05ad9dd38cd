"""An MLP on scikit-learn's digits (Alpaydin and Kaynak, UCI), trained in three frameworks."""

import jax
import numpy as np
import optax
import torch
from sklearn.datasets import load_digits

from shampoo_ref.adapters import jax as jax_adapter
from shampoo_ref.adapters import numpy as numpy_adapter
from shampoo_ref.adapters import torch as torch_adapter

LR = 0.02
rng = np.random.default_rng(0)
IMAGES, LABELS = load_digits(return_X_y=True)
IMAGES = IMAGES / 16
HELD_OUT, TRAIN = np.split(rng.permutation(len(LABELS)), [360])
BATCHES = [(IMAGES[rows], LABELS[rows]) for rows in rng.choice(TRAIN, (200, 128))]
START = [rng.normal(0, 1 / 8, (64, 32)), np.zeros(32), rng.normal(0, 1 / 6, (32, 10)), np.zeros(10)]


def logits(params, images, tanh):
    w1, b1, w2, b2 = params
    return tanh(images @ w1 + b1) @ w2 + b2


def in_numpy():
    w1, b1, w2, _ = params = [param.copy() for param in START]
    optimizer, losses = numpy_adapter.AdamWShampoo(params, lr=LR), []
    for images, labels in BATCHES:
        hidden, odds = np.tanh(images @ w1 + b1), np.exp(logits(params, images, np.tanh))
        chances = odds / odds.sum(axis=1, keepdims=True)
        losses.append(-np.log(chances[np.arange(len(labels)), labels]).mean())
        top = (chances - np.eye(10)[labels]) / len(labels)
        bottom = top @ w2.T * (1 - hidden**2)
        optimizer.step([images.T @ bottom, bottom.sum(axis=0), hidden.T @ top, top.sum(axis=0)])
    return losses, params


def in_torch():
    params = [torch.tensor(param, requires_grad=True) for param in START]
    optimizer, losses = torch_adapter.AdamWShampoo(params, lr=LR), []
    for images, labels in BATCHES:
        scores = logits(params, torch.tensor(images), torch.tanh)
        loss = torch.nn.functional.cross_entropy(scores, torch.tensor(labels))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, [param.detach().numpy() for param in params]


def in_jax():
    tx = jax_adapter.adamw_shampoo(learning_rate=LR)

    def loss_of(params, images, labels):
        scores = logits(params, images, jax.numpy.tanh)
        return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()

    def step(carry, batch):
        params, state = carry
        loss, grads = jax.value_and_grad(loss_of)(params, *batch)
        updates, state = tx.update(grads, state)
        return (optax.apply_updates(params, updates), state), loss

    with jax.enable_x64(True):
        batches = tuple(map(np.stack, zip(*BATCHES, strict=True)))
        (params, _), losses = jax.lax.scan(step, (START, tx.init(START)), batches)
        return jax.device_get((losses, params))


def test_the_losses_agree_step_by_step_and_it_learns():
    runs = in_numpy(), in_torch(), in_jax()
    for losses, params in runs:
        np.testing.assert_allclose(losses, runs[0][0], rtol=1e-5)
        guesses = logits(params, IMAGES[HELD_OUT], np.tanh).argmax(axis=1)
        assert (guesses == LABELS[HELD_OUT]).mean() >= 0.95
