"""A Flax NNX transformer that predicts the next character of Python's language reference."""

from pydoc_data.topics import topics

import jax
import numpy as np
import optax
from flax import nnx

from shampoo_ref.adapters.jax import recommended

CONTEXT, WIDTH = 32, 32


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.characters = nnx.Embed(128, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(CONTEXT, WIDTH, rngs=rngs)
        self.norms = nnx.List(nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(3))
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, text: jax.Array) -> jax.Array:
        x = self.characters(text) + self.positions.embedding[...]
        x += self.attention(self.norms[0](x), mask=nnx.make_causal_mask(text))
        x += self.down(nnx.gelu(self.up(self.norms[1](x))))
        return self.characters.attend(self.norms[2](x))


@nnx.jit
def train_step(model: Transformer, optimizer: nnx.Optimizer, text: jax.Array) -> jax.Array:
    def loss_of(model: Transformer) -> jax.Array:
        logits = model(text[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return loss


def main(steps: int = 150) -> list[float]:
    text = np.frombuffer("".join(topics.values()).encode("ascii", "ignore"), np.uint8)
    windows = np.lib.stride_tricks.sliding_window_view(text.astype(np.int32), CONTEXT + 1)
    model = Transformer(nnx.Rngs(0))
    schedule = optax.warmup_cosine_decay_schedule(0.0, 0.01, steps // 10, steps)
    optimizer = nnx.Optimizer(model, recommended(schedule), wrt=nnx.Param)

    batches = np.random.default_rng(0).integers(len(windows), size=(steps, 16))
    losses = [float(train_step(model, optimizer, windows[batch])) for batch in batches]
    print(f"loss: {losses[0]:.2f} at first, {np.mean(losses[-10:]):.2f} over the last 10 steps")
    return losses


if __name__ == "__main__":
    main()
