"""The manual's examples run, its links lead somewhere, and the API reference builds.

A comment on the line before a python block limits where it runs:

    <!-- test: gpu -->            only on a GPU
    <!-- test: needs torch -->    only where that module is installed
    <!-- test: skip -->           nowhere; it is only compiled
"""

import importlib.util
import re
import subprocess
import sys

import pytest

from tests.fresh_process import ROOT, child_environment

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"^(?:<!-- test: (?P<marker>[^\n]*) -->\n)?```python\n(?P<code>.*?)^```$",
    re.MULTILINE | re.DOTALL,
)
FENCED = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def runs_on(marker, device):
    match (marker or "").split():
        case []:
            return True
        case ["gpu"]:
            return device == "cuda"
        case ["needs", module]:
            return importlib.util.find_spec(module) is not None
        case ["skip"]:
            return False
    raise ValueError(f"unknown marker {marker!r}")


def examples(page, device):
    """The blocks that run on the device, as one program with the page's own line numbers."""
    text, program = page.read_text(encoding="utf-8"), ""
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "a python block is indented or not closed"
    for block in blocks:
        above = text.count("\n", 0, block.start("code"))
        compile("\n" * above + block["code"], str(page), "exec")
        if runs_on(block["marker"], device):
            program += "\n" * (above - program.count("\n")) + block["code"]
    return program


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_examples_run(page, device, tmp_path):
    """In a process of their own, because examples use the default device as a reader would."""
    program = examples(page, device)
    if not program:
        return
    environment = child_environment()
    if device == "cpu":
        environment |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    runner = "import sys; exec(compile(sys.stdin.read(), sys.argv[1], 'exec'))"
    result = subprocess.run(
        [sys.executable, "-c", runner, str(page)],
        input=program,
        capture_output=True,
        encoding="utf-8",
        cwd=tmp_path,
        env=environment,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr


@each_page
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if re.match(r"[a-z]+:", link):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (
            anchor and target.suffix == ".md" and anchor not in anchors(target)
        ):
            broken.append(link)
    assert broken == []


@pytest.mark.slow
def test_the_api_reference_holds_the_pytorch_adapter():
    pytest.importorskip("torch")
    module = pytest.importorskip("pdoc.doc").Module.from_name("te_runtime.torch")
    assert {it.name for it in module.flattened_own_members if it.docstring} == {*module.obj.__all__}


@pytest.mark.slow
def test_the_api_reference_holds_every_public_name(tmp_path):
    pytest.importorskip("pdoc")
    pytest.importorskip("flax")
    result = subprocess.run(
        [ROOT / "scripts" / "docs", tmp_path],
        capture_output=True,
        encoding="utf-8",
        env=child_environment() | {"PYTHON": sys.executable},
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    parts = "", ".jax", ".jax.nnx", ".jax.linen", ".jax.checkpoint_policies"
    for module in (f"te_runtime{part}" for part in parts):
        html = (tmp_path / f"{module.replace('.', '/')}.html").read_text(encoding="utf-8")
        documented = set(re.findall(r'<section id="(\w+)">', html))
        names = set(importlib.import_module(module).__all__) - {"checkpoint_policies"}
        assert documented == names, module
