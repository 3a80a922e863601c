"""Fits the dense cost model to the logs of `python -m gemmc.tune --dense ... --log FILE`.

It prints the fields of `Fit` in ops/_dense/_cost.py, and how far the model's first choice is
from the fastest trial before and after.
"""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from gemmc.ops._dense._cost import FIT, RATES, Fit, Gpu, Tiles, estimate_ns

Vector = NDArray[np.float64]
# M, N, K, and whether the weights are constant.
Case = tuple[int, int, int, bool]
Times = Mapping[Case, Mapping[Tiles, float]]

# A trial this much slower than the best counts for half, unless the model thinks it is the best.
_NEAR = 0.08
# Ranking needs only the differences within a case, so most of its common error is forgiven.
_FORGIVEN = 0.8
# Holds in place a coefficient that the trials say nothing about.
_INERTIA = 0.02


def read(lines: Iterable[str], constant_weights: bool) -> Times:
    times: dict[Case, dict[Tiles, float]] = defaultdict(dict)
    for trial in map(json.loads, lines):
        if trial["microseconds"] is None:
            continue
        (m, n, k), schedule = trial["shape"], trial["schedule"]
        bm, bn, bk = (trial["constants"][name] for name in ("BM", "BN", "BK"))
        cluster = schedule["cluster"][0], schedule["cluster"][1]
        crowd = schedule["split_k"], schedule["ctas_per_sm"]
        tiles = Tiles(bm, bn, bk, schedule["swap"], schedule["warpgroups"], cluster, *crowd)
        times[m, n, k, constant_weights][tiles] = 1000 * trial["microseconds"]
    return times


def _compare(times: Times, gpu: Gpu, fit: Fit) -> list[tuple[Vector, Vector]]:
    """For each case, the estimates and the measurements."""
    return [
        (
            np.array([estimate_ns(tiles, m, n, k, gpu, constant, fit) for tiles in trials]),
            np.array(list(trials.values())),
        )
        for (m, n, k, constant), trials in times.items()
    ]


def measure_gaps(times: Times, gpu: Gpu, fit: Fit) -> list[float]:
    return [real[guess.argmin()] / real.min() - 1 for guess, real in _compare(times, gpu, fit)]


def _least_squares(errors: Callable[[Vector], Vector], size: int) -> Vector:
    """Levenberg and Marquardt's method, from zero."""
    point, damping, unit = np.zeros(size), 0.01, np.eye(size)
    for _ in range(8):
        now = errors(point)
        slopes = np.stack([(errors(point + 1e-4 * axis) - now) / 1e-4 for axis in unit], axis=1)
        for _ in range(8):
            step = np.linalg.solve(slopes.T @ slopes + damping * unit, -slopes.T @ now)
            if np.linalg.norm(errors(point + step)) < np.linalg.norm(now):
                point, damping = point + step, damping / 3
                break
            damping *= 5
    return point


def refit(times: Times, gpu: Gpu, start: Fit) -> Fit:
    def scaled(logarithms: Vector) -> Fit:
        return Fit(*(np.array(start) * np.exp(logarithms)).tolist())

    def errors(logarithms: Vector) -> Vector:
        parts = [_INERTIA * logarithms]
        for (guess, real), weight in zip(
            _compare(times, gpu, scaled(logarithms)), weights, strict=True
        ):
            error = np.log(guess / real)
            parts.append((error - _FORGIVEN * np.average(error, weights=weight)) * weight)
        return np.concatenate(parts)

    weights = [
        1 / np.hypot(1, (np.minimum(guess / guess.min(), real / real.min()) - 1) / _NEAR)
        for guess, real in _compare(times, gpu, start)
    ]
    return scaled(_least_squares(errors, len(start)))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    log = argparse.FileType()
    parser.add_argument("logs", nargs="+", type=log)
    parser.add_argument("--constant-weights", nargs="+", type=log, default=[], metavar="LOG")
    parser.add_argument("--target", choices=RATES, default="h100")
    parser.add_argument("--sms", type=int, default=132)
    options = parser.parse_args(arguments)
    gpu = Gpu(options.sms, *RATES[options.target])
    times: dict[Case, Mapping[Tiles, float]] = {}
    for files, constant in ((options.logs, False), (options.constant_weights, True)):
        times |= read((line for file in files for line in file), constant)
    if not times:
        parser.error("the logs hold no timed trial")
    # The second pass also weighs the trials that the first one wrongly favours.
    fit = refit(times, gpu, refit(times, gpu, FIT))
    for name, value in fit._asdict().items():
        print(f"    {name}: float = {float(f'{value:.3g}'):g}")
    for when, each in (("before", FIT), ("after", fit)):
        gaps = measure_gaps(times, gpu, each)
        print(f"{when}: mean gap {statistics.mean(gaps):.1%}, worst {max(gaps):.1%}")


if __name__ == "__main__":
    main()
