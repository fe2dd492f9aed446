import re

import pytest

from support import ROOT, corpus, module, python
from support.servers import torchrun

EXAMPLES = ROOT / "examples"
module("torch")


def test_the_demo_and_its_plain_loop():
    shown = python(EXAMPLES / "demo.py")
    assert "Bit-identical" in shown.stdout
    assert "does not match its checksum" in shown.stdout
    assert "resumed from step 60" in shown.stderr


def test_fsdp2(tmp_path):
    assert "step 16" in torchrun(2, EXAMPLES / "fsdp2.py", tmp_path, capture_output=True).stdout


def test_lightning(tmp_path):
    module("lightning")
    assert "width 8" in python(EXAMPLES / "lightning_trainer.py", tmp_path).stdout


def test_jax(tmp_path):
    module("optax")
    assert "[0. 1. 2.]" in python(EXAMPLES / "jax_loop.py", tmp_path).stdout


def test_rescuing_caffe(tmp_path):
    shown = python(EXAMPLES / "rescue_caffe.py", corpus.SAMPLES / "caffe" / "v1_layers.caffemodel", tmp_path / "out")
    assert shown.stdout == "Rescued conv1.weight, conv1.bias, fc.weight, fc.bias\n"


def python_blocks(page):
    """Those that need more than the prelude are run in tests/ecosystem and tests/real_frameworks."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    elsewhere = re.compile("import attach|# From (Orbax|DeepSpeed)")
    return [] if page.name == "accelerate.md" else [block for block in blocks if not elsewhere.search(block)]


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if python_blocks(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, tmp_path):
    """A page's blocks run in order, after a prelude that makes the objects which the docs take for granted."""
    code = "\n".join(["from support.docs_prelude import *", *python_blocks(page), "print('the end')"])
    if "import jax" in code:
        module("jax")
    assert python(code, cwd=tmp_path).stdout.endswith("the end\n")


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")], ids=lambda page: page.name
)
def test_the_links_in_the_docs_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_files_that_the_architecture_page_names_exist():
    names = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / "architecture.md").read_text())
    files = [path.as_posix() for folder in ("src", "tests") for path in (ROOT / folder).rglob("*.py")]
    assert len(names) > 30
    assert [name for name in names if not any(file.endswith(f"/{name}") for file in files)] == []
