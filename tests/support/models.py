"""Small Torch models, and their twins in Flax."""

import flax.linen as fnn
import jax.numpy as jnp
from torch import nn

VOCABULARY, WIDTH, HEADS = 20, 12, 2


class TorchBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, eps=1e-6)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 31), nn.Linear(31, WIDTH)

    def forward(self, x):
        heads = (
            layer(self.norm(x)).unflatten(2, (HEADS, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        x = x + self.out(
            nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        )
        return x + self.down(self.up(x).tanh())


class TorchTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(TorchBlock(), TorchBlock())
        self.last = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.last(self.layers(self.wte(tokens)))


class FlaxBlock(fnn.Module):
    use_bias: bool = True

    @fnn.compact
    def __call__(self, x, _=None):
        attention = fnn.MultiHeadAttention(HEADS, use_bias=self.use_bias, name="attention")
        x = x + attention(fnn.LayerNorm(use_bias=self.use_bias, name="norm")(x))
        hidden = jnp.tanh(fnn.Dense(31, use_bias=self.use_bias, name="up")(x))
        return x + fnn.Dense(WIDTH, use_bias=self.use_bias, name="down")(hidden), None


class FlaxTransformer(fnn.Module):
    scanned: bool = False
    tied: bool = False
    use_bias: bool = True

    @fnn.compact
    def __call__(self, tokens):
        embedding = fnn.Embed(VOCABULARY, WIDTH, name="wte")
        x = embedding(tokens)
        if self.scanned:
            scan = fnn.scan(
                FlaxBlock, variable_axes={"params": 0}, split_rngs={"params": True}, length=2
            )
            x, _ = scan(self.use_bias, name="layers")(x, None)
        for number in () if self.scanned else range(2):
            x, _ = FlaxBlock(self.use_bias, name=f"layers_{number}")(x)
        return embedding.attend(x) if self.tied else fnn.Dense(VOCABULARY, name="last")(x)


class FlaxVision(fnn.Module):
    """The layers of a ViT, a ResNet and a mixture of experts."""

    @fnn.compact
    def __call__(self, images):
        x = fnn.Conv(WIDTH, (4, 4), 4, name="patch_embed")(images)
        x = fnn.GroupNorm(2)(fnn.Conv(WIDTH, (3, 3), use_bias=False, name="stem")(x))
        x = x.reshape(len(x), -1, WIDTH)
        zeros = fnn.initializers.zeros
        x += self.param("cls_token", zeros, (1, 1, WIDTH))
        x += self.param("pos_embed", zeros, (1, *x.shape[1:]))
        x = jnp.einsum("btd,edf->btf", x, self.param("experts_up", zeros, (4, WIDTH, 8)))
        x = fnn.Dense(8)(x)
        return fnn.Dense(5)(x)
