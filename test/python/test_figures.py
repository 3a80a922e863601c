"""The manual's figures are those of its data file, and of the kernels that it shows."""

import copy
import inspect
import runpy

import pytest
from test_examples import ROOT, run_page

import gemmc as g
from gemmc.bench import _readme, _results

FIGURES = runpy.run_path(str(ROOT / "tools/docs/figures.py"))
RESULTS = _results.load(FIGURES["DATA"])


@pytest.mark.parametrize("page", FIGURES["PAGES"], ids=lambda page: page.name)
def test_the_tables_agree_with_the_data(page):
    text = page.read_text(encoding="utf-8")
    assert FIGURES["filled"](text, RESULTS) == text, "run tools/docs/figures.py"
    slower = copy.deepcopy(RESULTS)
    for case in slower["cases"]:
        if "gemmc_open" in case["outcomes"]:
            case["outcomes"]["gemmc_open"]["us"] *= 1.1
    assert FIGURES["filled"](text, slower) != text


def test_the_chart_was_drawn_from_the_data():
    assert FIGURES["stamp"]() in FIGURES["CHART"].read_text(encoding="utf-8")


def test_no_published_case_was_wrong_or_refused():
    assert not _results.our_failures(RESULTS["cases"])


def test_the_readme_shows_the_kernel_that_is_timed():
    assert inspect.getsource(_readme.linear.__wrapped__) in (ROOT / "README.md").read_text("utf-8")


def test_the_readmes_four_bit_kernel_compiles_to_wgmma():
    mxfp4 = run_page("../README.md", "python")["mxfp4"]
    tensors = g.bf16[16, 512], g.u8[128, 256], g.e8m0[128, 16], g.bf16[16, 128]
    assert "wgmma" in mxfp4.compile(*tensors).ptx
