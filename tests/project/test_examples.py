"""The framework examples run, and learn."""

import collections
import gc
import math
import re
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch

from benchmarks.training.contenders import CONTENDERS, build
from examples import flax_transformer, huggingface_trainer, lightning_mlp, torch_conv_net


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


def test_guide_gives_the_recipe_that_was_measured(pytestconfig):
    page = (pytestconfig.rootpath / "docs/guide.md").read_text(encoding="utf-8")
    names = {"model": torch.nn.Linear(3, 2), "schedule": 0.02}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    measured = build("the recipe", names["model"], CONTENDERS["the recipe"].start)
    assert names["optimizer"].state_dict()["param_groups"] == measured.state_dict()["param_groups"]

    params = {"kernel": np.ones((3, 2), np.float32)}
    transformation = names["transformation"]
    updates, _ = transformation.update(params, transformation.init(params), params)
    # Adam's first step is lr on every entry, and the decay adds a tenth.
    np.testing.assert_allclose(updates["kernel"], -0.022, rtol=0.01)
