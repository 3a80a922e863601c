"""The cost model against measured sweeps, which needs no GPU."""

import functools
import json
import random
import statistics
from pathlib import Path

import pytest

import gemmc as g
from gemmc._types import Rates
from gemmc.calibrate import _cli, _sweeps
from gemmc.calibrate._families import FAMILIES
from gemmc.jit._target import OFFLINE

ROOT = Path(__file__).parents[3]
SWEEPS = sorted((ROOT / "test/data/sweeps").glob("*.tsv"))
BUILT_IN = ROOT / "lib/Target/measurements.json"


@functools.cache
def measured():
    return list(_sweeps.read(SWEEPS))


@functools.cache
def contests():
    return _sweeps.judge(measured(), OFFLINE)[0]


def regret(judged):
    return statistics.geometric_mean(contest.regret for contest in judged)


def target_file(folder, model):
    path = folder / "target.json"
    path.write_text(json.dumps({**json.loads(BUILT_IN.read_text()), "model": model}))
    return path


def test_the_picks_are_near_the_fastest():
    regrets = sorted(contest.regret for contest in contests())
    assert len(regrets) > 400
    assert regret(contests()) < 1.02
    assert regrets[len(regrets) * 9 // 10] < 1.07
    assert regrets[-1] < 1.35


@pytest.mark.parametrize("family", sorted({line.case[0] for line in measured()}))
def test_no_family_is_left_behind(family):
    own = [contest for contest in contests() if contest.case[0] == family]
    assert regret(own) < 1.06
    pairs = [pair for contest in own for pair in zip(contest.estimates, contest.times, strict=True)]
    assert statistics.median(abs(guess / time - 1) for guess, time in pairs if guess) < 0.2


def test_a_fit_recovers_from_wrong_coefficients_and_serves_unseen_shapes(tmp_path):
    right = json.loads(BUILT_IN.read_text())["model"]
    wrong = {name: v * 6 ** random.Random(name).uniform(-1, 1) for name, v in right.items()}
    dense = [line for line in measured() if line.case[0] in ("fp8", "bf16", "channel_fast")]
    unseen = sorted({line.case[1] for line in dense})[1::3]
    trial = [line for line in dense if line.case[1] in unseen]
    with g.Target(file=target_file(tmp_path, wrong)):
        before = regret(_sweeps.judge(trial, OFFLINE)[0])
        fitted = _sweeps.judge([x for x in dense if x.case[1] not in unseen], OFFLINE, fit=True)[1]
    with g.Target(file=target_file(tmp_path, fitted)):
        after = regret(_sweeps.judge(trial, OFFLINE)[0])
    assert after < min(1.025, before - 0.01)


def first_choice(device=OFFLINE):
    case = "fp8", (4096, 7168)
    request = _sweeps.request_for(case, 16, device)
    return FAMILIES["fp8"].make(16, *case[1]).kernel._selection(request).rank(request.point, 1)[0]


def test_a_version_1_target_file_gets_the_built_in_coefficients():
    usual = first_choice()
    with g.Target(file=ROOT / "test/data/target-v1.json"):
        assert (first_choice(), first_choice().microseconds) == (usual, usual.microseconds)


def test_a_part_of_a_card_gets_its_own_rates():
    whole, half = (OFFLINE._replace(rates=Rates(1980, 3352 // n, (50 << 20) // n)) for n in (1, 2))
    assert first_choice(whole).microseconds == first_choice().microseconds
    assert first_choice(half).microseconds > 1.7 * first_choice(whole).microseconds
    with g.Target("h200"):
        assert first_choice(half).microseconds == first_choice(whole).microseconds


def test_times_of_two_runs_are_not_compared(tmp_path):
    fast, slow = (line._replace(times={16: t}) for line, t in zip(measured(), (1, 9), strict=False))
    path = tmp_path / "sweep.tsv"
    path.write_text(f"# one card\n{fast.line()}# another\n{slow.line()}")
    assert [c.times for c in _sweeps.judge(_sweeps.read([path]), OFFLINE)[0]] == [[1], [9]]


def test_each_run_is_judged_as_its_own_card(tmp_path):
    line = next(x for x in measured() if x.case == ("fp8", (7168, 16384)) and 16 in x.times)
    line = line._replace(times={16: 40}).line()
    (tmp_path / "sweep.tsv").write_text(f"# one\n{line}# another target=h200\n{line}")
    first, second = _sweeps.judge(_sweeps.read([tmp_path / "sweep.tsv"]), OFFLINE)[0]
    assert second.estimates[0] < 0.9 * first.estimates[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# only a comment\n", "hold no times"),
        ("fp8\t4096x7168\n", "sweep.tsv:1 is no line of a sweep"),
        ("fp9\t64x64\t0\t64x64x128\tswap=false\t1:2\n", "there is no family `fp9`"),
    ],
)
def test_a_bad_sweep_is_named(tmp_path, capsys, text, message):
    (tmp_path / "sweep.tsv").write_text(text)
    assert _cli.main(["--regret", str(tmp_path / "sweep.tsv")]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", FAMILIES)
def test_a_sweep_has_a_value_for_each_argument(name):
    family = FAMILIES[name]
    call = family.make(family.ms[0], *family.shapes[0])
    assert len(call.arguments) == len(call.kernel._signature.names)
