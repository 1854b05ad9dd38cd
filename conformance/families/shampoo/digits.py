"""Real gradients: an MLP, 64 → 16 → 10, in training on handwritten digits."""

import numpy as np

from shampoo_ref.conformance.generation.drafts import single
from shampoo_ref.conformance.model import Floats

CREDIT = (
    "The digits cases hold gradients computed on scikit-learn's copy of E. Alpaydin and C. Kaynak, "
    "Optical Recognition of Handwritten Digits, UCI Machine Learning Repository, 1998 (CC BY 4.0)."
)
BATCH = 8  # Fewer samples than either matrix has rows, so every gradient has low rank.
_HIDDEN, _LEARNING_RATE, _UNRECORDED_STEPS = 16, 0.1, 30


def record(seed: int, steps: int) -> dict[str, Floats]:
    """Gradients of the mean cross-entropy under SGD, by parameter, with the steps along axis 0."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    random = np.random.default_rng(seed)
    params = {
        "hidden": random.standard_normal((64, _HIDDEN)) / 8,
        "output": random.standard_normal((_HIDDEN, 10)) / 4,
        "bias": np.zeros(10),
    }
    history = []
    for _ in range(_UNRECORDED_STEPS + steps):
        batch = random.choice(len(labels), BATCH, replace=False)
        history.append(_gradients(params, images[batch] / 16, labels[batch]))
        params = {name: params[name] - _LEARNING_RATE * history[-1][name] for name in params}
    return {name: single([grads[name] for grads in history[-steps:]]) for name in params}


def _gradients(params: dict[str, Floats], images: Floats, labels: Floats) -> dict[str, Floats]:
    hidden = np.tanh(images @ params["hidden"])
    odds = np.exp(hidden @ params["output"] + params["bias"])
    at_logits = (odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[labels]) / len(labels)
    at_hidden = at_logits @ params["output"].T * (1 - hidden**2)
    return {
        "hidden": images.T @ at_hidden,
        "output": hidden.T @ at_logits,
        "bias": at_logits.sum(axis=0),
    }
