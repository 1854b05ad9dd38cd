"""The framework examples run, and learn."""

import ast
import collections
import gc
import math
import re
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch

from examples import flax_transformer, huggingface_trainer, lightning_mlp, torch_conv_net
from shampoo_ref.recipe.settings import RECOMMENDED


def test_torch_conv_net():
    assert torch_conv_net.main() > 0.85


def test_lightning_resumes_as_if_unbroken():
    resumed, unbroken = lightning_mlp.main(), lightning_mlp.fit(epochs=4)
    assert resumed.callback_metrics["loss"] < math.log(10) / 10
    weights = resumed.model.state_dict(), unbroken.model.state_dict()
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_flax_transformer_beats_character_frequencies():
    counts = np.array(list(collections.Counter("".join(topics.values())).values()))
    shares = counts / counts.sum()
    assert np.mean(flax_transformer.main()[-10:]) < 0.9 * -(shares @ np.log(shares))


def live_bytes(dtype):
    """The memory behind every live tensor, which counts hidden copies and a view's whole base."""
    gc.collect()
    tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor and x.dtype is dtype)
    storages = (x.untyped_storage() for x in tensors if x.is_cpu and x.layout is torch.strided)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.timeout(900)
def test_distilgpt2(tmp_path):
    held_by_others = live_bytes(torch.float64)
    trainer, (before, after, resumed) = huggingface_trainer.main(tmp_path)
    assert after < before - 0.1
    assert resumed == after
    promised = trainer.optimizer.optimizer.summary().state_bytes
    # The model is float32, so all that is float64 is the optimizer's.
    held = live_bytes(torch.float64) - held_by_others
    print(f"state: {held:,} bytes held, {promised:,} in the summary")
    assert held == pytest.approx(promised, rel=0.1)


def test_the_guide_runs_and_gives_the_recommended_options(pytestconfig):
    page = (pytestconfig.rootpath / "docs/guide.md").read_text(encoding="utf-8")
    names = {"model": torch.nn.Linear(3, 2), "params": {"kernel": np.ones((3, 2), np.float32)}}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    table = page.partition("| option | value | why |")[2].partition("\n\n")[0]
    listed = dict(re.findall(r"^\| `(\w+)` \| `?(.*?)`? \|", table, re.MULTILINE))
    assert len(listed) == 6
    assert {
        name: ast.literal_eval(text) for name, text in listed.items()
    }.items() <= RECOMMENDED.items()
