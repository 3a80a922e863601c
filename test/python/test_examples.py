"""The examples, which check themselves against NumPy, and the code in the manual."""

import importlib
import re
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from dsl_support import on_emulator, on_gpu, operand
from support import _GpuArray, compare

import gemmc

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = sorted({path.stem for path in ROOT.glob("examples/*.py")} - {"support", "split_keys"})
TUTORIALS = ["attention", "bias_gelu", "four_bit", "mlp_block"]
# These use exp or erf, whose last bits the emulator does not model.
APPROXIMATE = {"bias_gelu", "swiglu"}
# These then round to 8 or 16 bits for a second dot, which makes a last bit a whole step.
CHAINED = {"attention", "attention_fp8", "mla_decode", "mla_sparse"}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(device, name):
    assert importlib.import_module(name).main(run=device).astype(np.float32).any()


@pytest.mark.gpu
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_emulator_agrees_with_the_gpu(name):
    main = importlib.import_module(name).main
    real, emulated = (main(run=run).astype(np.float32) for run in (on_gpu, on_emulator))
    tolerances = {"rtol": 2**-7, "atol": 1e-4} if name in APPROXIMATE else {"rtol": 0}
    if name in CHAINED:
        tolerances = {"atol": np.abs(real).max() / 32}
    np.testing.assert_allclose(emulated, real, **tolerances)


@pytest.mark.parametrize("where", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_an_example_runs_as_a_program(where, monkeypatch, capsys):
    monkeypatch.setattr(gemmc, "has_gpu", lambda: where == "gpu")
    runpy.run_path(str(ROOT / "examples/bf16_gemm.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "agree with NumPy" in output
    assert ("no Hopper GPU" in output) == (where == "emulator")


def test_the_examples_describe_bytes_and_scales_to_dlpack():
    def through_dlpack(kernel, *arrays):
        described = [_GpuArray(array.ctypes.data, array) for array in arrays]
        for array in described:
            array.device[0] = 1  # The host
        with gemmc.emulate():
            kernel(*described)

    assert importlib.import_module("four_bit").main(run=through_dlpack).any()


@pytest.mark.parametrize("name", TUTORIALS)
def test_what_a_tutorial_times_agrees_with_pytorch(name):
    pytest.importorskip("torch").manual_seed(0)
    with gemmc.emulate():
        compare(importlib.import_module(name).contenders("cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", TUTORIALS)
def test_a_tutorial_checks_and_times_its_kernel(name, capsys):
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "agree with NumPy" in output and "us  this kernel" in output


@pytest.mark.parametrize("name", ["attention", "bias_gelu", "four_bit"])
def test_an_explanation_has_the_words_that_its_tutorial_points_to(name):
    module = importlib.import_module(name)
    for words in re.findall(r"^# - `([^`]*)`:", Path(module.__file__).read_text(), re.MULTILINE):
        assert words in module.explain()


def run_page(page, language):
    """Runs a page's code blocks in order, each at its own lines of the page."""
    path = ROOT / "docs" / page
    text, names = path.read_text(), {}
    blocks = list(re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    assert blocks
    for block in blocks:
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, str(path), "exec"), names)
    return names


@pytest.mark.parametrize(
    "page", ["dsl.md", "from-triton.md", "operands.md", "ops.md", "weights.md"]
)
def test_the_manual(page):
    run_page(page, "python")


def test_the_readme(device):
    linear = run_page("../README.md", "python")["linear"]
    rng = np.random.default_rng(0)
    a, a_scale, x = operand(rng, (133, 256), (1, 128))
    b, b_scale, w = operand(rng, (256, 256), (128, 128))
    bias, out = np.ones(256, np.float32), np.zeros((133, 256), ml_dtypes.bfloat16)
    device(linear, a, a_scale, b, b_scale, bias, out)
    np.testing.assert_allclose(out.astype(np.float64), x @ w.T + 1, rtol=2**-7, atol=1e-3)


@pytest.mark.gpu
def test_the_manual_on_a_gpu():
    run_page("ops.md", 'python title="On a GPU"')
