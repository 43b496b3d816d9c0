"""What followed the manual of 0.1.0 still works. The folder holds that release's own output."""

import json
import re
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from maskspec import check, reference
from maskspec_spec.law import Rank, expect_equal, law, require
from maskspec_spec.laws import LAWS
from maskspec_spec.oracle.masks import visible_in
from maskspec_spec.trial import Trial

RELEASE = Path(__file__).parent / "release_0_1"
EXAMPLES = (RELEASE / "examples.md").read_text()


@pytest.mark.parametrize("source", re.findall("```python\n(.*?)```", EXAMPLES, re.S), ids=len)
def test_an_example_runs(source):
    exec(source, {})


def test_the_law_that_it_showed_can_be_added():
    [source] = re.findall("```py\n(.*?)```", EXAMPLES, re.S)
    names = (Rank, Trial, expect_equal, law, require, visible_in)
    with patch.dict(LAWS):
        exec(source, {each.__name__: each for each in names})
        assert check(reference.causal_mask, "causal_mask", laws=["mask.last-query"])


def assert_keeps_fields(old, new):
    assert type(old) is type(new)
    if isinstance(old, dict):
        for name, value in old.items():
            assert_keeps_fields(value, new[name])
    elif isinstance(old, list) and old:
        assert_keeps_fields(old[0], new[0])


def test_a_report_keeps_its_fields():
    old = json.loads((RELEASE / "report.json").read_text())
    new = json.loads(check(lambda n: torch.zeros(n, n), "causal_mask", raises=False).to_json())
    assert_keeps_fields(old, new)
    assert (new["version"], new["status"]) == (old["version"], old["status"])


@pytest.mark.skipif(not shutil.which("node"), reason="no Node.js")
def test_its_child_passes(cli):
    assert cli("check", "--command", f"node {RELEASE / 'child.js'}", "--as", "causal_mask")[0] == 0
