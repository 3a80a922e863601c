"""Traces of what each role does."""

import collections
import json

import numpy as np
import pytest
from dense_kernel import dense
from dsl_support import M, N, Problem, assert_exact, on_emulator, unwritten

import gemmc as g
from gemmc import timeline
from gemmc.jit import _timeline

SCHEDULE = g.Schedule(in_flight=1, overlap_epilogue=False)


def threads(path):
    """The spans of each thread, by launch and name."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    spans = collections.defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            spans[event["pid"], names[event["pid"], event["tid"]]].append(event)
    return spans


def run_dense(device, problem):
    out = unwritten((len(problem.a), len(problem.b)))
    device(dense, *problem, None, out, BM=128, BN=64, schedule=SCHEDULE)
    assert_exact(out, problem.product())


def test_each_role_records_each_trip(device, tmp_path):
    problem, path = Problem.draw(128, 192, 640), tmp_path / "trace.json"
    with timeline(path, ctas=2):
        run_dense(device, problem)
    spans = threads(path)
    assert {name.split()[1] for _, name in spans} == {"0", "1"}
    for role in ("consumer 0", "consumer 1"):
        whole, *inside = spans[1, f"CTA 1 {role}"]
        counts = collections.Counter(span["name"] for span in inside)
        assert (counts["wait for a full slot"], counts["start MMAs"], counts["store"]) == (5, 5, 1)
        assert all("dense_kernel.py:" in span["args"]["location"] for span in inside)
        times = [whole["ts"], *(t for s in inside for t in (s["ts"], s["ts"] + s["dur"]))]
        assert (np.diff([*times, whole["ts"] + whole["dur"]]) > -1e-6).all() and whole["dur"] > 0
    producer = collections.Counter(span["name"] for span in spans[1, "CTA 0 producer 0"])
    assert producer["wait for an empty slot"] == 5


def test_ops_record_only_inside(device, tmp_path):
    problem, path = Problem.draw(5, 64, 256), tmp_path / "trace.json"
    device(g.ops.scaled_mm, *problem)
    with timeline(path):
        results = [device(g.ops.scaled_mm, *problem) for _ in range(2)]
    results.append(device(g.ops.scaled_mm, *problem))
    for result in results:
        assert_exact(result, problem.product())
    assert {launch for launch, _ in threads(path)} == {1, 2}


def test_a_kernel_with_scalars_and_no_dot_is_recorded(tmp_path):
    @g.kernel
    def scale(x: g.f32[M, N], unused: g.f32[N] | None, factor: g.f32, out: g.f32[M, N]):
        for m in g.work(g.blocks(M, 8)):
            out[m, :] = x[m, :] * factor

    x, out = np.ones((3, 64), np.float32), unwritten((3, 64))
    with timeline(tmp_path / "trace.json"):
        on_emulator(scale, x, None, 2.5, out)
        assert "clock64" not in scale.compile(x, None, 2.5, out).ptx
    assert (out == 2.5).all()
    spans = threads(tmp_path / "trace.json")
    assert [span["name"] for span in spans[1, "CTA 0 consumer 0"]] == ["consumer 0", "store"]


def test_a_full_log_warns_and_drops_the_event_cut_short(tmp_path):
    with pytest.warns(UserWarning, match="raise `records`"), timeline(tmp_path / "t", records=5):
        run_dense(on_emulator, Problem.draw(128, 192, 640))
    assert len(threads(tmp_path / "t")[1, "CTA 0 consumer 0"]) == 1 + 2


def test_clocks_become_microseconds_though_their_top_bits_are_dropped():
    plan = {"name": "k", "timeline": {"lanes": ["a"], "events": [{"name": "e", "location": "f:1"}]}}
    start = (5 << 48) - 100
    records = [((start + 50) << 16 | 2) % 2**64, ((start + 450) << 16 | 3) % 2**64, 0]
    lane = [9000, start, *records, 10000, start + 2000]
    *_, whole, event = _timeline._events(plan, [[lane], [[0] * 7]], 1, 7000)
    assert (whole["ts"], whole["dur"]) == pytest.approx((2, 1))
    assert (event["ts"], event["dur"]) == pytest.approx((2.025, 0.2))
    assert event["args"] == {"cycles": 400, "location": "f:1"}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("no/t.json", {}, "cannot write a timeline"),
        (".", {}, "cannot write a timeline"),
        ("t.json", {"ctas": 0}, "`ctas` must be"),
        ("t.json", {"ctas": 2**16, "records": 2**20}, "must be at most"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(tmp_path, name, options, message):
    with pytest.raises(g.ArgumentError, match=message):
        timeline(tmp_path / name, **options).__enter__()
