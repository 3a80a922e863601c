"""Target files, the planner's use of them, and the parts of gemmc.calibrate that need no timing."""

import json
import re
import runpy
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from dense_kernel import dense
from dsl_support import BF16, Problem, assert_exact, embedded, on_emulator, unwritten
from test_examples import ROOT, run_page

import gemmc as g
from gemmc.calibrate import _cases, _check, _cli, _probes
from gemmc.ops._indexer.indexer import Tiling, paged_logits

SAMPLE = ROOT / "test/data/target-v1.json"
BUILT_IN = ROOT / "lib/Target/measurements.json"


def write(folder, change, name="target.json"):
    description = json.loads(SAMPLE.read_text())
    change(description)
    (folder / name).write_text(json.dumps(description))
    return folder / name


def slow(*transfers):
    def change(description):
        for curve in description["curves"]:
            for times in ("latency_ns", "interval_ns"):
                if curve["transfer"] in transfers:
                    curve[times] = [50 * time for time in curve[times]]

    return change


def explain(k=512, bias=None, **schedule):
    tensors = (g.e4m3[512, k], g.f32[k // 128, 512].T, g.e4m3[512, k], g.f32[4, k // 128], bias)
    source = dense.mlir(*tensors, g.bf16[512, 512], BN=128, schedule=g.Schedule(**schedule))
    device = g.jit._target.restricted(g.runtime.EMULATOR)
    return g.compiler.compile_for(source, device).explain


def chosen(explanation):
    return dict(re.findall(r"`(\w+)` loads by (\w+)", explanation))


@pytest.mark.parametrize(
    ("slowed", "transfer"),
    [((), "multicast"), (("multicast",), "tma"), (("multicast", "tma"), "dsm")],
)
def test_the_measurements_decide(tmp_path, slowed, transfer):
    with g.Target(file=write(tmp_path, slow(*slowed))):
        assert chosen(explain(cluster=(2, 1)))["b"] == transfer


def test_the_contents_of_the_file_are_in_every_key(tmp_path):
    problem, plans = Problem.draw(128, 64, 256), []
    for change in (slow(), slow("multicast")):
        out, options = unwritten((128, 64), BF16), {"BM": 64, "BN": 64}
        with g.Target(file=write(tmp_path, change)):
            on_emulator(dense, *problem, None, out, **options, schedule=g.Schedule(cluster=(2, 1)))
            plans.append(chosen(explain(cluster=(2, 1))))
        assert_exact(out, problem.product())
    assert plans[0] != plans[1]
    assert len({device.measurements for *_, device, _ in dense._variants} - {None}) >= 2


def test_a_file_names_its_target_and_card(tmp_path):
    path = write(tmp_path, lambda d: d.update(target="h20", card="Some H20"))
    target = g.Target(file=path)
    path.unlink()
    with target, g.Target(max_shared_memory=200_000):
        assert "measured on Some H20\n" in explain() and "78 SMs of h20" in explain()
        with g.Target("h800"):
            assert "Some H20" not in explain() and "h800 was not measured" in explain()
    with pytest.raises(g.ArgumentError, match="describes h100, not h20"):
        g.Target("h20", file=SAMPLE)


@pytest.mark.parametrize("depth", [512, 16384])
def test_a_bias_is_fetched_ahead(depth):
    assert chosen(explain(depth, g.f32[512]))["bias"] == "tma"


def test_the_scales_of_small_pages_stay_in_the_ring():
    q, weights, out = g.e4m3[64, 2, 64, 128], g.f32[128, 64], g.f32[128, 3072]
    pages, ranges = (g.e4m3[999, 32, 128], g.f32[999, 32]), (g.i32[64, 2], g.i32[64, 96], 3072)
    schedule = g.Schedule(warpgroups=1, unroll=1, in_flight=1, ctas_per_sm=2)
    arguments = q, *pages, weights, *ranges, out, g.i32[2, 264]
    compiled = paged_logits.compile(*arguments, TILING=Tiling(1, 2, 64), schedule=schedule)
    assert chosen(compiled.explanation)["k_scale"] == "cp_async"


def test_a_faster_transfer_gives_way_to_the_schedule():
    @g.kernel(schedule=g.Schedule(overlap_epilogue=True))
    def twice(a: g.bf16[512, 128], bias: g.f32[512], out: g.bf16[512, 512], copy: g.bf16[512, 512]):
        for m, n in g.work(g.blocks(512, 64), g.blocks(512, 64)):
            acc = g.accumulator(m, n)
            for k in g.steps(128, 64):
                acc += g.dot(a[m, k], a[n, k].T)
            # Through a ring, the bias would leave two tiles to carry into the next item.
            out[m, n], copy[m, n] = acc + bias[n], acc

    tensors = g.bf16[512, 128], g.f32[512], g.bf16[512, 512], g.bf16[512, 512]
    explanation = twice.compile(*tensors).explanation
    assert chosen(explanation)["bias"] == "direct"
    assert "each load keeps its preferred transfer" in explanation


def test_unaligned_rows_go_directly_with_one_warning(device):
    problem, out = Problem.draw(130, 128, 256), unwritten((130, 128), BF16)
    a, *others = problem
    arguments = embedded(a, before=1), *others, None, out
    with pytest.warns(UserWarning, match="`a` is loaded the slow way") as caught:
        assert chosen(dense.compile(*arguments, BN=128).explanation)["a"] == "direct"
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        device(dense, *arguments, BN=128)
    assert_exact(out, problem.product())


def curve(**fields):
    return lambda description: description["curves"][1].update(fields)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(format="gemmc-tuning"), '`format` is not "gemmc-target"'),
        (lambda d: d.update(version=2), "`version` is not 1"),
        (lambda d: d.update(target="a100"), "`target` is none of h100,"),
        (lambda d: d.update(card="two\nlines"), "`card` must be one line"),
        (lambda d: d.update(tma_box_ns=0), "`tma_box_ns` must be above 0"),
        (lambda d: d.pop("curves"), "missing value at target.curves"),
        (lambda d: d["curves"].pop(), "no curve for direct to registers"),
        (lambda d: d["curves"].insert(1, d["curves"][0]), "curves[1] repeats"),
        (curve(transfer="dma"), "staged or direct at target.curves[1].transfer"),
        (curve(consumer="wgmma"), "mma or registers at target.curves[1].consumer"),
        (curve(vector=0), "8 or 16 at target.curves[1].vector"),
        (curve(ctas=9), "1 to 8 at target.curves[1].ctas"),
        (curve(bytes=[4, 4]), "sizes that rise"),
        (curve(bytes=[4, 8]), "one time for each of `bytes`"),
        (curve(bytes=[4, 8], latency_ns=[1, -1]), "above 0 and below a second at"),
        (curve(latency_ns=["1,5"]), "expected number at target.curves[1].latency_ns[0]"),
    ],
)
def test_a_wrong_field_is_named(tmp_path, change, message):
    with pytest.raises(g.ArgumentError, match=f"target.json': .*{re.escape(message)}"):
        g.Target(file=write(tmp_path, change))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "it is not JSON"),
        (SAMPLE.read_bytes()[:900], "it is not JSON"),
        (SAMPLE.read_text().encode("utf-16"), "save it as UTF-8"),
        (b"[" * 500_000, "nested too deeply"),
        (b" " * 2_000_000, "at most 1 MB"),
    ],
    ids=["empty", "cut", "utf-16", "deep", "huge"],
)
def test_a_file_that_is_no_description_is_refused(tmp_path, contents, message):
    (tmp_path / "file").write_bytes(contents)
    with pytest.raises(g.ArgumentError, match=message):
        g.Target(file=tmp_path / "file")


def test_a_file_saved_on_windows_is_read(tmp_path):
    (tmp_path / "file").write_bytes(b"\xef\xbb\xbf" + SAMPLE.read_bytes().replace(b"\n", b"\r\n"))
    with g.Target(file=tmp_path / "file"):
        saved = explain()
    with g.Target(file=str(SAMPLE)):
        assert saved == explain()


@pytest.mark.parametrize("file", ["missing.json", ".", 3])
def test_a_bad_path_is_refused(file):
    with pytest.raises(g.ArgumentError, match=r"cannot read the target file|must be a path"):
        g.Target(file=file)


def test_the_manual_shows_the_built_in_measurements(tmp_path):
    assert _cli.main(["--target-file", str(BUILT_IN), "--charts", str(tmp_path)]) == 0
    drawn = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert drawn == {path.name: path.read_bytes() for path in ROOT.glob("docs/transfers-*.svg")}
    assert _cli._spell(json.loads(BUILT_IN.read_text())) == BUILT_IN.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give -o, --check or --charts"),
        (["--charts", "x"], "--charts needs -o or --target-file"),
        (["-o", "missing/target.json"], "name a file in a folder that exists"),
        (["--target-file", "missing.json", "--check"], "cannot read the target file"),
        (["--target-file", str(SAMPLE), "--charts", "x"], "lacks measurements to chart"),
        (["-o", "target.json"], "needs a Hopper GPU"),
        (["--check"], "needs a Hopper GPU"),
    ],
)
def test_a_bad_command_line_is_named(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(sys, "argv", ["calibrate", *arguments])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_module("gemmc.calibrate", run_name="__main__")
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_a_probe_loads_each_tile_once(device):
    x = np.arange(16 * 64, dtype=np.float32).reshape(16, 64)
    out = unwritten((3, 2, 4, 32))
    schedule = g.Schedule(cluster=(1, 2), transfers={"x": "multicast"})
    device(_probes.for_registers, x, None, 5, 8, out, schedule=schedule)
    assert_exact(out, np.broadcast_to(x.reshape(4, 4, 2, 32).sum((0, 2)), out.shape))


def test_the_verdict_needs_near_choices_and_three_winners():
    def outcomes(winners, planned):
        times = {"tma": 2, "multicast": 2, "direct": 2, _check.PLANNED: planned}
        return [_check.Outcome(_cases.CASES[0], "tma", times | {name: 1}) for name in winners]

    near = outcomes(["tma", "multicast", "direct"] * 3, 1.029)
    assert _check.verdict(near + outcomes(["tma"], 1.031))[0]
    assert not _check.verdict(near + outcomes(["tma"] * 2, 1.031))[0]
    assert not _check.verdict(outcomes(["tma", "direct"] * 5, 1))[0]
    assert len({(case.title, case.operand) for case in _cases.CASES}) >= 30


def test_the_manual():
    run_page("transfers.md", "python")


def test_a_number_that_only_the_compiler_would_read_is_refused(tmp_path):
    path = tmp_path / "file"
    path.write_text(SAMPLE.read_text().replace('"version": 1', '"version": 01'))
    with pytest.raises(g.ArgumentError, match="file is not JSON"):
        g.Target(file=path)
