"""Each command of docs/through-the-passes.md prints the excerpt that follows it."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from gemmc.compiler._tools import find_tool

ROOT = Path(__file__).resolve().parents[2]
PAGE = (ROOT / "docs/through-the-passes.md").read_text()
SESSIONS = re.findall(r"^```console\n\$ (.*?)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def pattern(line):
    """The page renames values, and writes `...` for what it leaves out."""
    parts = (re.sub(r"%\w+", r"%\\w+", re.escape(part.strip())) for part in line.split("..."))
    return re.compile(".*".join(parts))


def missing_line(excerpt, output):
    """The first line of the excerpt that does not come, in its turn, in the output."""
    unread = iter(output.splitlines())
    for line in excerpt.splitlines():
        if not any(map(pattern(line).search, unread)):
            return line
    return None


def test_an_excerpt_must_keep_the_order_of_the_output():
    output = "%0 = pipe.wait %ring\npipe.release %ring[%0] : i32\n"
    assert missing_line("%slot = pipe.wait %r\npipe.release ...", output) is None
    assert missing_line("pipe.release ...\n%slot = pipe.wait %r", output) == "%slot = pipe.wait %r"
    assert len(SESSIONS) == PAGE.count("```console") > 0


@pytest.mark.parametrize(("command", "excerpt"), SESSIONS, ids=range(len(SESSIONS)))
def test_the_excerpt_is_in_the_output(command, excerpt):
    path = f"{Path(find_tool('gemm-opt')).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        command,
        shell=True,
        cwd=ROOT,
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert missing_line(excerpt, done.stdout) is None, done.stdout
    assert (done.returncode != 0) == ("error:" in excerpt)
