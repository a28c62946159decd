"""The manual's examples run, and its links lead somewhere."""

import doctest
import importlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autopar as ap

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
TEXTS = {name: path.read_text("utf-8") for name, path in PAGES.items()}
# A fragment that cannot run alone is fenced as `py`.
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
WITH_DOCTESTS = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted(ROOT.glob("autopar/**/*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.slow
@pytest.mark.parametrize("page", [name for name, text in TEXTS.items() if EXAMPLE.search(text)])
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, text = {"__name__": "example"}, TEXTS[page]
    for example in EXAMPLE.finditer(text):
        lines_before = "\n" * text.count("\n", 0, example.start(1))
        exec(compile(lines_before + example[1], PAGES[page], "exec"), names)


@pytest.mark.parametrize("module", WITH_DOCTESTS)
def test_docstring_examples(module):
    names = {"ap": ap, "jax": jax, "jnp": jnp, "np": np} | {n: getattr(ap, n) for n in ap.__all__}
    result = doctest.testmod(importlib.import_module(module), extraglobs=names)
    assert result.attempted and not result.failed


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", FENCED.sub("", TEXTS[page])
    ):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    assert [name for name in PAGES if f"(docs/{name})" not in TEXTS["README.md"]] == ["README.md"]


def test_the_reference_names_all_that_is_public():
    assert [
        name for name in ap.__all__ if not re.search(rf"`{name}\b", TEXTS["reference.md"])
    ] == []
