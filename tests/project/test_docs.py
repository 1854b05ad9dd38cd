import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from tests.support.expected import exact_total
from tests.support.interfaces import draw, relative_error

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/checkpoints.md"])
def test_the_examples_run_and_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / page).read_text(encoding="utf-8")
    assert examples(text)
    for example in examples(text):
        exec(example, {})
    assert capsys.readouterr().out == "".join(re.findall(r"```text\n(.*?)```", text, re.DOTALL))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for target, anchor in links:
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("p", [1, 2, 3, np.inf])
@pytest.mark.parametrize("scale", [1.0, 1e4])  # At the larger, the ridge rule acts.
def test_the_specifications_numpy_version_matches_the_oracle(p, scale):
    (code,) = examples((ROOT / "docs/specification.md").read_text(encoding="utf-8"))
    assert len(code.splitlines()) <= 30
    exec(code, names := {})
    gradients = [scale * grads["w"] for grads in draw({"w": (5, 3)}, 4)]
    options = {"betas": (0.9, 0.99), "weight_decay": 0.1}
    *_, found = names["adamw_shampoo"](np.zeros((5, 3)), gradients, lr=1.0, p=p, **options)
    options |= {"q": 1} if p == np.inf else {"p": p}
    expected, tolerance = exact_total("AdamWShampoo", gradients, **options)
    assert relative_error(found, expected) <= tolerance


def test_the_guides_accumulated_step_takes_the_mean_gradient():
    import jax
    import optax

    from shampoo_ref.adapters.jax import shampoo

    page = (ROOT / "docs/guide.md").read_text(encoding="utf-8")
    (code,) = (code for code in examples(page) if "accumulated_step" in code)
    tx, params = shampoo(1.0), jax.numpy.zeros((3, 3))
    names = {"jax": jax, "optax": optax, "tx": tx, "loss": lambda w, batch: (w * batch).sum()}
    exec(code, names)
    batches = np.float32([grads["w"] for grads in draw({"w": (3, 3)}, 2)])
    found, _ = jax.jit(names["accumulated_step"])(params, tx.init(params), batches)
    left, _, right = np.linalg.svd(batches.mean(0))  # The first step is the polar factor.
    assert relative_error(found, -left @ right) < 1e-5


def test_the_table_of_options_is_that_of_their_declarations():
    table = runpy.run_path(str(ROOT / "docs/options_table.py"))["table"]()
    assert table in (ROOT / "docs/options.md").read_text(encoding="utf-8")


def test_the_map_names_every_file_of_the_core():
    page = (ROOT / "docs/source.md").read_text(encoding="utf-8")
    folders = [ROOT / "shampoo_ref" / name for name in ("algorithms", "linalg", "runtime")]
    files = [path.name for folder in folders for path in folder.glob("[a-z]*.py")]
    assert [name for name in files if name not in page] == []
