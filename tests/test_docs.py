"""The manual's examples run, and its links lead somewhere."""

import re

import pytest

from tests.conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(*pages):
    text = "".join((ROOT / page).read_text() for page in pages)
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert blocks
    return "\n".join(blocks)


@pytest.mark.slow
@pytest.mark.parametrize(
    "pages",
    [
        [
            "README.md",
            "docs/stopping.md",
            "docs/diagnosis.md",
            "docs/analysis.md",
            "docs/report.md",
        ],
        ["docs/watch.md", "docs/api.md", "docs/format.md", "docs/rules.md"],
        ["docs/reading.md", "docs/configuration.md"],
        ["docs/tensorboard.md", "docs/durability.md"],
    ],
    ids=str,
)
def test_examples_run_without_a_warning(run_python, pages):
    lines = run_python(examples(*pages)).stderr.splitlines()
    assert [line for line in lines if not line.startswith("tevent: ")] == []  # which watch prints


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
