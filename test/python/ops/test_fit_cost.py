"""tools/fit_cost.py, on the log that the tuner would write on a GPU with known coefficients."""

import json
import runpy
from pathlib import Path

import pytest

from gemmc.jit.autotune._search import Trial
from gemmc.ops._dense import _cost, _selection
from gemmc.tune._cli import _record

TOOL = runpy.run_path(str(Path(__file__).resolve().parents[3] / "tools/fit_cost.py"))
OPTIONS = {"sms": 132, "shared_memory": 232448, "constant_weights": False, "batch_invariant": False}


def test_a_changed_coefficient_is_found():
    truth, lines = _cost.FIT._replace(store_ns=3 * _cost.FIT.store_ns), []
    for m, n, k in [(512, 4096, 256), (512, 4096, 4096), (4096, 2048, 512), (2048, 1024, 8192)]:
        problem = _selection._Problem.of(n, k, **OPTIONS)
        for tiles in problem.best_first(m)[:40:2]:
            time = _cost.estimate_ns(tiles, m, n, k, problem.gpu, False, truth) / 1000
            constants = {"BM": tiles.bm, "BN": tiles.bn, "BK": tiles.bk}
            trial = Trial(constants, problem.complete(tiles, m).schedule, time, None)
            lines.append(json.dumps({"shape": (m, n, k)} | _record(trial)))
    times = TOOL["read"](lines, False)
    fit = TOOL["refit"](times, problem.gpu, _cost.FIT)
    assert fit.store_ns == pytest.approx(truth.store_ns, rel=0.15)
    assert max(TOOL["measure_gaps"](times, problem.gpu, fit)) < 0.01
