"""The benchmark's parts that need no GPU: selection, planning, checking, reports."""

import itertools
import json
import os
import subprocess
import sys
import types

import pytest

from gemmc.bench import _cli, _machine, _published, _report, _results, _warm_up
from gemmc.bench._work import BenchError, Contender, Workload
from gemmc.jit.autotune import _timing


def selected(*argv):
    return _cli.select_cases(_cli.parse(argv))


def case(m, suites=("baseline",), **times):
    outcomes = {
        name: {"failure": us, "reason": "relative error nan"}
        if isinstance(us, str)
        else {"us": us, "variant": "default", "error": 1.7e-3}
        for name, us in times.items()
    }
    shape = {"kind": "dense", "shape": [m, 512, 256], "rows": m}
    return shape | {"suites": list(suites), "calls": 24, "outcomes": outcomes}


def results(*cases, **fields):
    return {
        "format": "gemmc.bench",
        "version": 1,
        "command": "python -m gemmc.bench",
        "date": "2026-01-01",
        "card": "Some GPU",
        "versions": {"PyTorch": "2.11"},
        "complete": True,
        "cases": list(cases),
        "host": [],
        "seconds": {},
    } | fields


def table_rows(text):
    lines = (line for line in text.splitlines() if line.startswith("|"))
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "run.json"
    cases = [
        case(1, gemmc=5, gemmc_constant=2.5, deepgemm=20, triton=10, unscaled=1),
        case(16, gemmc=20, gemmc_constant=5, deepgemm=20, cublaslt=10),
        case(4096, ("baseline", "large"), gemmc=100, deepgemm=108, cublaslt="refused"),
    ]
    _results.save(results(*cases), path)
    return path


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_default_run_times_each_shape_once():
    cases = selected()
    assert len({c.shape for c in cases}) == len(cases) == 80
    assert [c.shape[0] for c in cases if c.suites == ("baseline", "large")] == [4096] * 5


def test_held_out_suite_has_odd_m_and_other_weights():
    held_out = selected("--suite", "held-out")
    assert len(held_out) == 24
    assert all(c.shape[0] % 2 for c in held_out)
    assert not {c.shape[1:] for c in held_out} & {c.shape[1:] for c in selected()}
    assert len(selected("--suite", "all")) == 104


def test_shapes_and_m_filter():
    assert {c.shape[0] for c in selected("--m", "1,100-512")} == {1, 128, 256, 512}
    assert [c.shape for c in selected("--shape", "3,8,16", "--shape", "3,8,16")] == [(3, 8, 16)]
    assert selected("--host") == []


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--shape 1,2", "--shape needs M,N,K"),
        ("--shape 0,128,128", "not a list of sizes"),
        ("--suite huge", "'huge' is none of baseline"),
        ("--m 7", "--m leaves none"),
        ("--m 9-3", "not a size or a range"),
        ("--peers cutlass", "'cutlass' is none of deepgemm"),
        ("--json missing/folder/run.json", "cannot write"),
        ("--chart chart.doc", "must end in one of"),
        ("--from-json missing.json", "cannot read missing.json"),
        ("--published abc", "needs --json"),
        ("--published abc --json run.json --m 1", "has its own cases"),
        ("--from-json run.json --m 1", "takes no --m"),
    ],
)
def test_bad_arguments_are_named(argv, message, capsys):
    with pytest.raises(SystemExit) as stop:
        sys.exit(_cli.main(argv.split()))
    assert stop.value.code == 2
    assert message in capsys.readouterr().err


def test_a_published_run_resumes_only_with_the_same_card_and_versions(tmp_path):
    path, jobs = tmp_path / "run.json", _published.jobs(["gemmc", "cublaslt"])
    assert _cli.resume(results(), path, jobs) == jobs
    assert {name for _, names in jobs for name in names} == {"gemmc", "cublaslt"}
    first = case(1, gemmc=5) | {"shape": list(jobs[0][0].shape)}
    _results.save(results(first), path)
    resumed = results()
    assert _cli.resume(resumed, path, jobs) == jobs[1:] and resumed["cases"] == [first]
    with pytest.raises(BenchError, match="another card, commit or version"):
        _cli.resume(results(versions={"commit": "other"}), path, jobs)


def test_the_warm_up_takes_the_kinds_in_turn():
    jobs = _published.jobs(["gemmc"])
    ordered, kinds = _warm_up.in_turns(jobs), list(dict.fromkeys(case.kind for case, _ in jobs))
    assert sorted(map(repr, ordered)) == sorted(map(repr, jobs))
    assert [case.kind for case, _ in ordered[: len(kinds)]] == kinds


def test_no_gpu_is_a_clear_error():
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "gemmc.bench"]
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert run.returncode == 2
    assert "needs a Hopper GPU" in run.stderr
    assert "Traceback" not in run.stderr


def test_missing_peer_is_an_error_only_if_asked_for(monkeypatch, capsys):
    monkeypatch.setattr(_machine, "import_failure", {"deepgemm": "no deep_gemm"}.get)
    names = _cli.select_contenders(_cli.parse(["--peers-only"]))
    assert names == [name for name in _cli._RIVALS if name != "deepgemm"]
    assert "humming" in names
    assert "no deep_gemm" in capsys.readouterr().err
    with pytest.raises(BenchError, match="no deep_gemm"):
        _cli.select_contenders(_cli.parse(["--peers", "deepgemm"]))


def test_every_suite_rotates_through_more_than_the_cache():
    for m, n, k in (c.shape for c in selected("--suite", "all")):
        size = (m + n) * k + 2 * m * n
        plan = _timing.plan_rotation(size, rows=m, products=m * n * k)
        assert plan.sets >= 2 and plan.sets * size >= 200e6 and not plan.evict
        assert (24 if m < 4096 else 6) <= plan.calls <= _timing.MAX_CALLS
        assert plan.calls % plan.sets == 0


def test_tiny_problem_is_capped_and_evicts_instead():
    plan = _timing.plan_rotation(20_000, rows=1, products=16_384)
    assert plan.sets == plan.calls == _timing.MAX_CALLS
    assert plan.evict


def test_means_count_the_fastest_peer_and_keep_constant_weights_apart(saved, capsys):
    assert _cli.main(["--from-json", str(saved)]) == 0
    plain, constant = capsys.readouterr().out.split("### Geometric means: gemmc, constant weights")
    rows = table_rows(plain)
    assert ["1×512×256", "5.0", "2.5", "20.0", "-", "10.0", "1.0", "2.000", "4.000"] in rows
    assert ["dense baseline", "1-16", "2", "1.000", "2.000", "0.500 at 16×512×256"] in rows
    assert ["dense large", "4096", "1", "1.080", "1.080", "1.080 at 4096×512×256"] in rows
    assert table_rows(constant)[2][:5] == ["dense baseline", "1-16", "2", "2.828", "5.657"]


def test_bands_split_after_16_and_1024():
    bands = _results.by_band(case(m) for m in (4096, 1, 16, 17, 1024, 1025))
    assert list(bands) == ["1-16", "17-1024", "1025-4096"]


def test_our_wrong_result_is_shown_and_fails_the_run(tmp_path, capsys):
    path = tmp_path / "run.json"
    cases = case(1, gemmc="wrong", deepgemm=9), case(2, gemmc=3, deepgemm=9)
    _results.save(results(*cases), path)
    assert _cli.main(["--from-json", str(path)]) == 1
    text = capsys.readouterr().out
    assert "1 of 2" in text
    assert "- gemmc at 1×512×256: wrong: relative error nan" in text


def test_report_has_host_times_and_says_when_it_is_partial():
    host = {"contender": "deepgemm", "shape": [1, 2, 3], "import_s": 0.1}
    host |= {"first_call_s": 2.5, "warm_call_us": 27}
    text = _report.markdown(results(host=[host], complete=False))
    assert ["DeepGEMM", "1×2×3", "27.0", "2.50", "0.10"] in table_rows(text)
    assert "stopped early" in text


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ([], "was not written by"),
        (results(version=2), "has version 2"),
        (results({"kind": "dense"}), "is damaged"),
    ],
)
def test_foreign_json_is_refused(stored, message, tmp_path):
    path = tmp_path / "run.json"
    path.write_text(json.dumps(stored))
    with pytest.raises(BenchError, match=message):
        _results.load(path)


def test_markdown_file_is_what_is_printed(saved, tmp_path, capsys):
    _cli.main(["--from-json", str(saved), "--markdown", str(tmp_path / "run.md")])
    text = (tmp_path / "run.md").read_text(encoding="utf-8")
    assert text == capsys.readouterr().out
    assert "Some GPU" in text


def test_chart_names_the_card_and_both_series(saved, tmp_path):
    pytest.importorskip("matplotlib")
    assert _cli.main(["--from-json", str(saved), "--chart", str(tmp_path / "run.svg")]) == 0
    chart = (tmp_path / "run.svg").read_text(encoding="utf-8")
    assert "Some GPU" in chart and "gemmc, constant weights" in chart


def test_operand_sets_are_disjoint_aligned_and_quantised(torch):
    from gemmc.bench._data import Pool, dense_operands

    sets = dense_operands(Pool("cpu"), 5, 200, 384, 3)
    spans = sorted((t.data_ptr(), t.nbytes) for operands in sets for t in operands)
    assert all(start + size <= after for (start, size), (after, _) in itertools.pairwise(spans))
    assert all(start % 16 == 0 for start, _ in spans)
    a, a_scale, _, b_scale, _ = sets[1]
    assert (a_scale.shape, a_scale.stride()) == ((5, 3), (1, 8))
    assert (b_scale.shape, b_scale.stride()) == ((2, 3), (3, 1))
    assert (a.float().view(-1, 128).abs().amax(1) == 448).all()


def test_reference_applies_each_blocks_scales(torch):
    from gemmc.bench._data import Pool, dense_operands, dense_reference

    (x,) = dense_operands(Pool("cpu"), 3, 130, 144, 1)
    expected = sum(
        (float(x.a[2, k]) * float(x.a_scale[2, k // 128]))
        * (float(x.b[129, k]) * float(x.b_scale[1, k // 128]))
        for k in range(144)
    )
    assert float(dense_reference(x)[2, 129]) == pytest.approx(expected, rel=1e-12)


def test_only_right_variants_are_timed(torch, monkeypatch):
    from gemmc.bench import _measure

    expected, output = torch.ones(64, dtype=torch.float64), torch.empty(64)

    def right(index):
        output.fill_(1)

    def refuses(index):
        raise ValueError("no such shape")

    variants = {
        "good": {"slow": right, "fast": right, "fastest": lambda index: output.fill_(1.01)},
        # Without poison it would pass, on what the contender before it wrote.
        "many": {"slow": right, "fast": right, "slower": right},
        "partial": {"fast": lambda index: output[1:].fill_(1)},
        "overlapping": {"fast": lambda index: output.fill_(1 + index)},
        "picky": {"fast": refuses},
    }
    times = {"fastest": 1, "fast": 2, "slow": 3, "slower": 4}

    def capture(call, calls):
        return types.SimpleNamespace(replay=lambda: [call(index) for index in range(calls)])

    def race_graphs(graphs, *args, **options):
        return {key: times[key[1]] for key in graphs}

    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(_measure, "capture", capture)
    monkeypatch.setattr(_measure, "race_graphs", race_graphs)
    contenders = {name: Contender(calls, lambda: expected) for name, calls in variants.items()}
    work = Workload(contenders, output, _timing.Rotation(2, 2, 0, evict=False))
    outcomes = _measure.measure(work, _measure.Stopwatch({}))

    assert outcomes["good"] == outcomes["many"] == {"us": 2, "variant": "fast", "error": 0}
    assert "nan in a lone call" in outcomes["partial"]["reason"]
    assert "in a graph" in outcomes["overlapping"]["reason"]
    assert outcomes["picky"] == {"failure": "refused", "reason": "ValueError: no such shape"}
