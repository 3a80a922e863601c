"""The plugins and the drop-in, inside the layers of the engines that `./dev test --torch` unpacks.

Each engine patches much as it is imported, so it runs in processes of its own.
"""

import importlib.metadata
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
from runtime_support import ROOT

import gemmc as g
from gemmc.integrations import engines

SCRIPTS, UNPACKED = Path(__file__).with_name("engines"), ROOT / ".toolchain/engines"


def install_entry_points(folder):
    """As pip would, from the project's own description."""
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    (info := folder / "gemmc-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: gemmc\nVersion: 0\n")
    groups = project["entry-points"].items()
    lines = [f"[{group}]\ngemmc = {points['gemmc']}\n" for group, points in groups]
    (info / "entry_points.txt").write_text("".join(lines))


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_two_ranks_of_an_engines_layers_give_the_result_of_one(engine, tmp_path):
    pytest.importorskip("torch")
    if not (UNPACKED / engine).exists():
        pytest.skip("`./dev test --torch` unpacks the engines")
    install_entry_points(tmp_path)
    package = Path(g.__file__).parent
    path = tmp_path, package.parent, package / "deep_gemm/_path", UNPACKED
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "GEMMC_PLUGIN": "1",
        "CUDA_VISIBLE_DEVICES": "",
        # Nothing may leave this machine, or stay on it.
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_HOST_IP": "127.0.0.1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_CACHE_ROOT": str(tmp_path),
        "SGLANG_CACHE_DIR": str(tmp_path),
    }
    script, store = SCRIPTS / f"in_{engine}.py", (tmp_path / "store").as_uri()
    subprocess.run([sys.executable, script, store], env=environment, check=True)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_plugin_does_nothing_unless_asked_and_for_an_unknown_version(engine, monkeypatch, caplog):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.350.0")
    monkeypatch.delenv("GEMMC_PLUGIN", raising=False)
    with caplog.at_level(logging.INFO):
        getattr(engines, engine)()
        assert not caplog.messages
        monkeypatch.setenv("GEMMC_PLUGIN", "1")
        getattr(engines, engine)()
    (line,) = caplog.messages
    assert f"keeps {engine}'s kernel" in line and "0.350.0" in line
    assert f"{engines.__name__}._{engine}" not in sys.modules
    monkeypatch.setenv("GEMMC_PLUGIN", "yes")
    with pytest.raises(g.ArgumentError, match="GEMMC_PLUGIN must be 0 or 1, not 'yes'"):
        getattr(engines, engine)()


@pytest.mark.gpu
def test_loaded_experts_are_captured_in_a_graph_with_no_compiling(monkeypatch):
    import torch

    from gemmc.integrations.engines._serving import Experts

    torch.manual_seed(0)
    w13, w2 = torch.randn(4, 256, 256, device="cuda"), torch.randn(4, 256, 128, device="cuda")
    weights = *g.ops.quantize(w13, block=(128, 128)), *g.ops.quantize(w2, block=(128, 128))
    experts = Experts(batch_invariant=False)
    experts.precompile(40, 2, torch.bfloat16, *weights)
    monkeypatch.setattr(g.compiler, "compile_for", lambda *_: pytest.fail("it compiled"))
    for count in (1, 37):
        x = torch.randn(count, 256, device="cuda").bfloat16()
        factors, ids = torch.rand(count, 4, device="cuda").topk(2)
        eager, replayed, graph = torch.empty_like(x), torch.empty_like(x), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            experts(x, ids, factors, *weights, out=replayed)
        x.neg_()
        graph.replay()
        experts(x, ids, factors, *weights, out=eager)
        assert eager.any() and torch.equal(replayed, eager)
