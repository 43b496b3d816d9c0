"""Every example in the docs runs, and what is generated or quoted is current."""

import re
import shlex
from pathlib import Path

import pytest

from maskspec import check, reference
from maskspec.foreign.vectors import vectors
from maskspec.reporting.specification import markdown
from maskspec_spec.contracts import CONTRACTS
from maskspec_spec.laws import LAWS, masks

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(language):
    return [
        pytest.param(block, id=path.stem)
        for path, text in PAGES.items()
        for block in re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)
    ]


@pytest.mark.parametrize("source", blocks("python"))
def test_python_example(source):
    exec(source, {})


@pytest.mark.parametrize("transcript", blocks("console"))
def test_console_example(transcript, cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    command, *shown = transcript.splitlines()
    printed = cli(*shlex.split(command)[2:])[1].splitlines()
    assert [line for line in shown if line.strip() != "..." and line not in printed] == []


def test_quoted_files_are_current():
    quoted = re.findall(r"<!-- (examples/\S+) -->\n```\w+\n(.*?)```", "".join(PAGES.values()), re.S)
    assert len(quoted) == 4
    for name, text in quoted:
        assert (ROOT / name).read_text() == text


def test_the_vector_shown_is_one_of_them():
    assert blocks("json")[0].values[0].strip() in vectors(CONTRACTS["causal_mask"])


def test_the_law_shown_can_be_added():
    page = PAGES[ROOT / "docs/architecture.md"]
    exec(re.search("```py\n(.*?)```", page, re.DOTALL)[1], dict(vars(masks)))
    try:
        options = {"contract": "causal_mask", "laws": ["mask.last-query"], "raises": False}
        assert check(reference.causal_mask, **options).status == "pass"
        assert check(lambda n: reference.attention_mask(n, n, 9), **options).status == "fail"
    finally:
        del LAWS["mask.last-query"]


def test_the_specification_is_current():
    assert PAGES[ROOT / "docs/specification.md"] == markdown() + "\n"


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for target in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (path.parent / target).exists(), f"{path.name}: {target}"
