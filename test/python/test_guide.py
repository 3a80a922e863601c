"""The getting-started guide, from its first call to its C program."""

import os
import re
import shutil
import subprocess

import pytest
from test_examples import ROOT, run_page

import gemmc as g

pytest.importorskip("torch")


def listing(language):
    text = (ROOT / "docs/guide.md").read_text()
    (code,) = re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return code


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_guide(on_gpu, prefix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(g, "has_gpu", lambda: on_gpu)
    run_page("guide.md", "python")
    assert (tmp_path / "tuning.json").exists() == on_gpu
    shutil.copy(ROOT / "examples/squared_relu.c", tmp_path)
    # From a wheel, the guide's own command finds the runtime.
    settings = {} if str(prefix) == g.__path__[0] else {"PREFIX": str(prefix)}
    output = subprocess.check_output(["sh", "-ec", listing("sh")], env=os.environ | settings)
    assert output.decode().splitlines() == [f"M = {m}: right" for m in (1, 5, 133)]
