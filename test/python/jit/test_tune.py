"""The autotuner. On the emulator, a stand-in for the clock makes the search deterministic."""

import json
import multiprocessing
import shutil
from pathlib import Path

import numpy as np
import pytest
from dense_kernel import dense
from dsl_support import M, N, Problem, assert_exact, embedded, on_emulator, unwritten
from test_examples import run_page

import gemmc as g
from gemmc import f32
from gemmc.jit._selection import Selection
from gemmc.jit._source import Choice
from gemmc.jit.autotune import _file, _rig, _search
from gemmc.tune import _cli, autotune

SAMPLE = Path(__file__).resolve().parents[2] / "data/tuning-v1.json"
GRID = {"BM": [8, 16]}


@g.kernel
def add(x: f32[M, N], total: f32[M, N], *, BM=8, FAULT=None):
    assert BM < 100, "too tall"
    for m, n in g.work(g.blocks(M, BM), g.blocks(N, 64)):
        total[m, n] = total[m, n] + x[m, n] + (1 if FAULT else 0)


@g.kernel
def double(x: f32[M, N], out: f32[M, N], *, SKIP=0):
    for m, n in g.work(g.blocks(M, 8, start=SKIP), g.blocks(N, 64)):
        out[m, n] = x[m, n] * 2


def operands(rows=20):
    x = np.arange(rows * 64, dtype=np.float32).reshape(rows, 64) % 7
    return x, np.ones_like(x)


@pytest.fixture
def clock(monkeypatch):
    """Taller tiles are faster, and so is a band of 4. Returns the candidates timed."""
    timed = []

    def race(self, kernels, best=None):
        timed.extend(kernels)
        rows = {c: c.constants.get("BM", (*c.choice.sizes, 1)[0]) for c in kernels}
        return {c: 100 / rows[c] - (c.schedule.band == 4) for c in kernels}

    monkeypatch.setattr(_rig.Rig, "race", race)
    return timed


def test_a_search_prunes_checks_and_leaves_the_arguments_alone(device, tmp_path):
    grids = {"BM": [8, 16, 128]}, {"FAULT": [True]}, {"cluster": [(2,)]}
    tuned = autotune(*grids, file=tmp_path / "t.json", refine=False)(add)
    x, total = operands()
    total = embedded(total, before=1, after=3)
    with pytest.warns(UserWarning, match="FAULT=True: `total` differs .* in 1280 of 1280"):
        trials = device(tuned.tune, x, total)
    assert (total == 1).all()
    assert sorted(trial.constants["BM"] for trial in trials[:2]) == [8, 16]
    assert [trial.failure for trial in trials[:3]] == [None, None, "refused: too tall"]
    assert trials[3].failure.startswith("wrong") and "`cluster` needs" in trials[4].failure
    device(tuned, x, total)
    assert_exact(total, x + 1)


def test_a_candidate_that_skips_elements_is_wrong_though_they_were_right(device, tmp_path):
    x, _ = operands()
    tuned = autotune({"SKIP": [0, 8]}, file=tmp_path / "t.json", refine=False)(double)
    with pytest.warns(UserWarning, match="in 512 of 1280"):
        assert device(tuned.tune, x, x * 2)[0].constants == {"SKIP": 0}


def test_torch_tensors_are_copied_with_their_layout():
    torch = pytest.importorskip("torch")
    view = torch.arange(400.0).to(torch.float8_e4m3fn).view(20, 20)[3:9, 5:17:2].T
    (described,) = g.runtime.bind(view).arguments
    copy = _rig.Copy(view, described)
    assert copy.value.stride() == view.stride()
    assert (copy.value.data_ptr() - view.data_ptr()) % 256 == 0
    expected = _rig.Expected(view, "e4m3")
    assert expected.difference(copy.value) is None
    copy.poison()
    assert expected.difference(copy.value) == "36 of 36 elements"
    assert expected.difference(view) is None


def test_check_overrules_the_first_candidate(tmp_path):
    def check(x, total):
        np.testing.assert_array_equal(total, x + 1)

    tuned = autotune({"FAULT": [True, None]}, file=tmp_path / "t.json", check=check)(add)
    with pytest.warns(UserWarning, match="`check` failed"):
        assert on_emulator(tuned.tune, *operands())[0].constants == {"FAULT": None}
    tuned = autotune({"FAULT": [True]}, check=lambda x, total: False)(add)
    with pytest.raises(g.CompileError, match=r"no candidate(.|\n)*returned false"):
        on_emulator(tuned.tune, *operands())


@pytest.mark.parametrize(
    ("actual", "dtype", "wrong"),
    [
        ([100.5, 0.5, np.nan, np.inf], "bf16", None),
        ([110, 0, np.nan, np.inf], "e4m3", None),
        ([110, 0, np.nan, np.inf], "bf16", 1),
        ([100, np.nan, 0, -np.inf], "f32", 3),
    ],
)
def test_results_are_compared_element_by_element(actual, dtype, wrong):
    expected = _rig.Expected(np.array([100, 0, np.nan, np.inf]), dtype)
    assert expected.difference(np.array(actual)) == (wrong and f"{wrong} of 4 elements")


def test_refinement_finds_a_field_that_no_grid_names(clock, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        "gemmc.jit.autotune._space._ALTERNATIVES", {"band": (4, 8), "warpgroups": (2,)}
    )
    schedule = g.Schedule(warpgroups=1, cluster=(1, 1))
    tuned = autotune(GRID, file=tmp_path / "t.json")(add)
    x = np.ones((20, 128), np.float32)
    trials = on_emulator(tuned.tune, x, x.copy(), schedule=schedule)
    assert (trials[0].constants, trials[0].schedule.band) == ({"BM": 16}, 4)
    assert {trial.schedule.warpgroups for trial in trials} == {1}
    # A band of 8 is the compiler's own choice, so its code was already timed.
    assert [trial.microseconds for trial in trials if trial.schedule.band == 8] == [6.25]
    assert not any(candidate.schedule.band == 8 for candidate in clock)
    assert "band=4 wins with 5.25 µs" in capsys.readouterr().err


def chosen(tuned, *arguments, **keywords):
    """The BM that a call runs with."""
    loads, load = [], tuned._load_choice
    tuned._load_choice = lambda source, *rest: loads.append(source.constants) or load(source, *rest)
    on_emulator(tuned, *arguments, **keywords)
    del tuned._load_choice
    return loads[-1]["BM"]


def test_the_winner_is_kept_for_its_kind_of_call_and_gpu(clock, tmp_path):
    path = tmp_path / "new/t.json"
    on_emulator(autotune(GRID, file=path, refine=False)(add).tune, *operands())
    assert json.loads(path.read_text()) == json.loads(SAMPLE.read_text())
    assert chosen(autotune(GRID, file=path)(add), *operands(32)) == 16
    # With no winner, the emulator takes the first candidate.
    assert chosen(autotune(GRID, file=path)(add), *operands(33)) == 8
    assert chosen(autotune(GRID, file=path)(add), *operands(), num_sms=4) == 8
    assert chosen(autotune({"BM": [8, 16, 32]}, file=path)(add), *operands()) == 8
    path.write_text(path.read_text().replace("emulator", "NVIDIA H200"))
    assert chosen(autotune(GRID, file=path)(add), *operands()) == 8


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_file_is_read(tmp_path, encoding):
    (tmp_path / "t.json").write_text(SAMPLE.read_text(), encoding=encoding, newline="\r\n")
    tuned = autotune(GRID, file=tmp_path / "t.json")(add)
    assert chosen(tuned, *operands()) == 16
    assert chosen(tuned, *operands(), BM=8) == 8


def test_a_winner_that_no_longer_compiles_is_passed_over(tmp_path):
    document = json.loads(SAMPLE.read_text())
    document["entries"][0]["schedule"] = {"cluster": [2]}
    (tmp_path / "t.json").write_text(json.dumps(document))
    assert chosen(autotune(GRID, file=tmp_path / "t.json")(add), *operands()) == 8


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "has version 2"),
        ("gemmc-tuning", "gemmc-plan", 'lacks "format"'),
        ('"gpu"', '"card"', "entry 1 needs a string as `gpu`"),
        ('"schedule": {}', '"schedule": {"stages": 0}', "entry 1 has a bad schedule"),
        ("]\n}", "", "Expecting"),
    ],
)
def test_a_damaged_file_is_refused_and_kept(clock, tmp_path, monkeypatch, old, new, message):
    path, text = tmp_path / "t.json", SAMPLE.read_text().replace(old, new)
    path.write_text(text)
    with pytest.raises(g.ArgumentError, match=message):
        on_emulator(autotune(GRID, file=path)(add).tune, *operands())
    assert path.read_text() == text and not clock

    monkeypatch.setenv("GEMMC_CACHE_DIR", str(tmp_path))
    cached = _file.TuningFile(None)
    Path(cached.path).parent.mkdir()
    shutil.copy(path, cached.path)
    cached.store(entry := json.loads(SAMPLE.read_text())["entries"][0])
    assert cached.read() == [entry]


def store_entries(path, writer):
    entry = json.loads(SAMPLE.read_text())["entries"][0]
    for number in range(10):
        _file.TuningFile(path).store(entry | {"kernel": f"{writer} {number}"})


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_lose_none_of_each_others_entries(tmp_path):
    with multiprocessing.get_context("fork").Pool(4) as pool:
        pool.starmap(store_entries, [(tmp_path / "t.json", writer) for writer in range(4)])
    assert len(_file.TuningFile(tmp_path / "t.json").read()) == 40
    assert [path.name for path in tmp_path.iterdir()] == ["t.json"]


def test_a_file_that_cannot_be_written_costs_a_warning(clock, tmp_path):
    (tmp_path / "gone").symlink_to("/proc/nowhere")
    tuned = autotune(GRID, file=tmp_path / "gone/t.json", refine=False)(add)
    with pytest.warns(UserWarning, match="cannot write the tuning file"):
        on_emulator(tuned.tune, *operands())
    assert chosen(tuned, *operands()) == 16


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"BN": [1]}, r"`BN` is neither .* \(BM, FAULT\)"),
        ({"BM": 64}, "needs a list"),
        ({"cluster": (2, 1)}, "needs a list"),
        ({"stages": [0]}, "`stages` must be"),
        ({"BM": [[1]]}, "hashable"),
        ({"FAULT": [lambda: 0, lambda: 1]}, "could not tell them apart"),
        ({"BM": range(100), "band": range(1, 100)}, "9900 points"),
        ({"BM": range(10**12)}, "the most is 4096"),
        (add, r"write `@autotune\(\)`"),
    ],
)
def test_a_bad_grid_is_refused_at_once(grid, message):
    with pytest.raises(g.ArgumentError, match=message):
        autotune(grid)(add)


def test_bad_arguments_and_kernels_get_their_own_errors():
    x, total = operands()
    with pytest.raises(g.ArgumentError, match="`total` must have shape"):
        on_emulator(autotune(GRID)(add), x, total[1:])
    with pytest.raises(g.CompileError, match=r"test_tune.py:\d+.*`cluster` needs"):
        on_emulator(autotune({"cluster": [(2,)]})(add).tune, x, total)


def test_the_command_line_tunes_a_kernel(clock, tmp_path, capsys):
    path, log = str(tmp_path / "t.json"), tmp_path / "log"
    command = [f"{__file__}:add", "f32[20,64]", "f32[20,64]", "--grid", "BM=8,16", "--no-refine"]
    assert _cli.main([*command, "--emulate", "--file", path, "--log", str(log)]) == 0
    assert capsys.readouterr().out.split() == ["6.25", "µs", "BM=16", "12.50", "µs", "BM=8"]
    assert json.loads(log.read_text().splitlines()[0])["constants"] == {"BM": 16}
    assert _cli.main(["--show", path]) == 0
    assert "winner: BM=16" in capsys.readouterr().out
    assert _cli.main([f"{__file__}:sub", "--emulate"]) == 1
    assert "has no kernel `sub`; it has dense, add, double" in capsys.readouterr().err


def test_the_command_line_explains_a_kernel_with_no_gpu(capsys):
    assert _cli.main([f"{__file__}:double", "f32[20,64]", "--explain"]) == 1
    assert "missing a required argument" in capsys.readouterr().err
    assert _cli.main([f"{__file__}:add", "f32[20,64]", "f32[20,64]", "--explain"]) == 0
    assert capsys.readouterr().out == add.compile(f32[20, 64], f32[20, 64]).explanation
    command = [f"{__file__}:add", "f32[20,64]", "f32[20,64]", "--explain", "--grid"]
    assert _cli.main([*command, "BM=16", "band=3"]) == 0
    given = add.compile(f32[20, 64], f32[20, 64], BM=16, schedule=g.Schedule(band=3))
    assert capsys.readouterr().out == given.explanation
    assert _cli.main([*command, "BM=8,16"]) == 1
    assert "each name one value" in capsys.readouterr().err


def test_the_command_line_gives_the_gap_of_scaled_mm(clock, monkeypatch, capsys):
    pytest.importorskip("torch")
    few = g.Schedule(swap=True, warpgroups=1)
    choices = [Choice((), (bm, 64, 128), few) for bm in (16, 32, 12)]
    monkeypatch.setattr(Selection, "choose", lambda *_: choices[0])
    monkeypatch.setattr(Selection, "rank", lambda *_: choices)
    assert _cli.main(["--dense", "5,64,256", "--emulate"]) == 0
    output = capsys.readouterr()
    assert "3 candidates, 1 refused, 0 wrong" in output.err
    assert "mean gap 100.0%" in output.out and "-> sizes=[32, 64, 128]" in output.out


@pytest.mark.gpu
def test_the_first_call_tunes_and_the_next_process_does_not(tmp_path, monkeypatch):
    import torch
    from dsl_support import on_gpu

    problem, path = Problem.draw(512, 512, 1024), tmp_path / "t.json"
    out = unwritten((512, 512))
    grid = {"BM": [64, 128], "BN": [128]}
    on_gpu(autotune(grid, file=path)(dense), *problem, None, out)
    assert_exact(out, problem.product())
    (entry,) = json.loads(path.read_text())["entries"]
    assert entry["gpu"] == torch.cuda.get_device_name() and entry["microseconds"] > 0

    monkeypatch.setattr(_search.Search, "heat", None)
    out = unwritten((512, 512))
    on_gpu(autotune(grid, file=path)(dense), *problem, None, out)
    assert_exact(out, problem.product())


@pytest.mark.gpu
def test_tuning_under_capture_is_refused(tmp_path):
    import torch

    x, total = torch.ones(2, 20, 64, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        with pytest.raises(g.ArgumentError, match="call it once beforehand"):
            autotune(GRID, file=tmp_path / "t.json")(add)(x, total)


@pytest.mark.gpu
def test_scaled_mm_is_tuned_on_a_gpu(capsys):
    assert _cli.main(["--dense", "16,512,1024"]) == 0
    assert "mean gap" in capsys.readouterr().out


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("tuning.md", "python")
