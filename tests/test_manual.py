"""The manual: its programs run, its links lead somewhere, and the names that it shows exist."""

import functools
import re

import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import ROOT, run_python

pytestmark = [support.needs_tensorflow, support.needs_keras3]

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = sorted({*MANUAL, *ROOT.glob("*.md")})


def read(page):
    return page.read_text(encoding="utf-8")


def python_blocks(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub(r"^```.*?^```", "", read(page), flags=re.DOTALL | re.MULTILINE)


def programs():
    """A page's code is one program, but a `##` section that imports keras_hub is its own.

    One that sets a distribution needs JAX, and so `test_meshes.py` runs it.
    """
    for page in MANUAL:
        marks = [] if page.name == "README.md" else [pytest.mark.slow]
        blocks = []
        for section in re.split(r"^## ", read(page), flags=re.MULTILINE):
            code = "\n".join(python_blocks(section))
            if "import keras_hub" in code:
                yield pytest.param(code, id="finetuning", marks=marks)
            elif code and "set_distribution" not in code:
                blocks.append(code)
        if blocks:
            yield pytest.param("\n".join(blocks), id=page.name, marks=marks)


@pytest.mark.parametrize("program", list(programs()))
def test_a_pages_code_runs(program, tmp_path):
    if "import keras_hub" in program:
        pytest.importorskip(
            "keras_hub", reason='needs the extra "finetune", which CI installs last'
        )
    (tmp_path / "page.py").write_text(program, encoding="utf-8")
    run_python("-B", "page.py", cwd=tmp_path)


def anchors(page):
    """GitHub's anchors: a heading in lower case, without punctuation, with hyphens for spaces."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def exists(dotted_name):
    _, *attributes = dotted_name.split(".")
    try:
        functools.reduce(getattr, attributes, tfa)
    except (AttributeError, ImportError):
        return False
    return True


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_the_names_that_a_page_shows_exist(page):
    text = read(page)
    shown = set(re.findall(r"\btfa(?:_optreg)?(?:\.\w+)+", text))
    for module, imported in re.findall(r"^from (tfa_optreg\S*) import (.+)", text, re.MULTILINE):
        shown |= {f"{module}.{name}" for name in imported.split(", ")}
    own_classes = set(re.findall(r"^class (\w+)", text, re.MULTILINE))  # The page registers these.
    ours = {name for name in shown if name.split(".")[-1] not in own_classes}
    assert sorted(name for name in ours if not exists(name)) == []
