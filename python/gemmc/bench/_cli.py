"""The command line: picks cases and contenders, runs them and writes the reports."""

from __future__ import annotations

import argparse
import datetime
import itertools
import math
import os
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from . import _chart, _host, _machine, _published, _report, _results
from ._results import Results, shape_text
from ._warm_up import Job, warm_up
from ._work import KINDS, OURS, PEERS, REFERENCES, BenchError, Case, Shape, load_kind

_PROGRAM = "python -m gemmc.bench"
_RIVALS = (*PEERS, *REFERENCES)
_DEFAULT_SUITES = ("baseline", "large")
# With the last case and the reports, a part then ends within eight minutes.
_PART_SECONDS = 420


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 1 if gemmc failed a case, or 2 if the benchmark could not run to its end."""
    argv = sys.argv[1:] if argv is None else argv
    options = parse(argv)
    try:
        _check_outputs(options)
        if options.from_json:
            results = _results.load(options.from_json)
            _publish(results, options)
        else:
            results = _run(options, f"{_PROGRAM} {shlex.join(argv)}".strip())
    except BenchError as error:
        _say(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        return 130
    return 1 if _results.our_failures(results["cases"]) else 0


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=_PROGRAM,
        description="Checks against FP64, then times, gemmc and each peer that can be imported.",
        epilog="Exits with 1 if gemmc refuses a case or gets it wrong, and 2 on other errors.",
    )
    add = parser.add_argument_group("what to run").add_argument
    add("--kind", choices=KINDS, default="dense", help="the kind of work (default: dense)")
    add(
        "--suite",
        action="extend",
        type=lambda text: text.split(","),
        metavar="NAMES",
        help="any of baseline, large and held-out, or all (default: baseline,large)",
    )
    add("--shape", action="append", type=_shape, metavar="M,N,K", help="a case; may be repeated")
    add("--m", type=_ranges, metavar="RANGES", help="keep only these M, such as 1,16 or 64-1024")
    add(
        "--peers",
        type=_peers,
        metavar="NAMES",
        help=f"any of {', '.join(_RIVALS)}, or none (default: all that can be imported)",
    )
    add("--peers-only", action="store_true", help="leave gemmc out")
    add(
        "--host",
        action="store_true",
        help="time the host's side of a warm call and of a first call with an empty cache; "
        "kernels are then timed only if --suite or --shape is given",
    )
    add(
        "--published",
        metavar="COMMIT",
        help="time every case that the manual reports, and record this commit with them; "
        "what --json's file already has is kept, so a run can be resumed",
    )
    add("--seconds", type=float, help="start no case after this long (with --published: 420)")
    add("--from-json", type=Path, metavar="FILE", help="report saved results; needs no GPU")
    add = parser.add_argument_group("what to write").add_argument
    add("--json", type=Path, metavar="FILE", help="all results, updated after each case")
    add("--markdown", type=Path, metavar="FILE", help="the tables that are printed")
    add("--chart", type=Path, metavar="FILE", help="a chart, as .png, .svg or .pdf")
    options = parser.parse_args(argv)
    if options.from_json:
        for flag in ("suite", "shape", "m", "peers", "peers_only", "host", "json", "published"):
            if getattr(options, flag) not in (None, False):
                parser.error(f"--from-json runs nothing, so it takes no --{flag.replace('_', '-')}")
    if options.published:
        if not options.json:
            parser.error("--published needs --json")
        if options.suite or options.shape or options.m or options.peers_only:
            parser.error("--published has its own cases, and times gemmc in each")
        options.host, options.seconds = True, options.seconds or _PART_SECONDS
    return options


def _shape(text: str) -> Shape:
    sizes = text.split(",")
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of sizes such as 16,4096,7168")
    return tuple(map(int, sizes))


def _ranges(text: str) -> list[range]:
    ranges = []
    for part in text.split(","):
        ends = part.split("-")
        if len(ends) > 2 or not all(map(str.isdecimal, ends)) or int(ends[0]) > int(ends[-1]):
            raise argparse.ArgumentTypeError(f"{part!r} is not a size or a range such as 64-1024")
        ranges.append(range(int(ends[0]), int(ends[-1]) + 1))
    return ranges


def _peers(text: str) -> list[str]:
    names = [] if text == "none" else text.split(",")
    for name in names:
        if name not in _RIVALS:
            raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(_RIVALS)}")
    return [name for name in _RIVALS if name in names]


def select_cases(options: argparse.Namespace) -> list[Case]:
    """Each chosen shape once, with all the chosen suites that hold it."""
    kind = load_kind(options.kind)
    shapes, wanted = options.shape or [], options.suite or []
    for shape in shapes:
        if len(shape) != len(kind.DIMENSIONS):
            raise BenchError(f"--shape needs {','.join(kind.DIMENSIONS)}; got {len(shape)} sizes")
    for suite in wanted:
        if suite != "all" and suite not in kind.SUITES:
            raise BenchError(f"--suite {suite!r} is none of {', '.join(kind.SUITES)}, all")
    if not shapes and not wanted:
        if options.host:
            return []
        wanted = _DEFAULT_SUITES
    suites = {name: kind.SUITES[name] for name in kind.SUITES if {name, "all"} & set(wanted)}
    suites["custom"] = shapes
    cases = [
        Case(options.kind, shape, tuple(name for name in suites if shape in suites[name]))
        for shape in dict.fromkeys(shape for members in suites.values() for shape in members)
        if options.m is None or any(kind.rows(shape) in span for span in options.m)
    ]
    if not cases:
        raise BenchError("--m leaves none of the chosen cases")
    return cases


def select_contenders(options: argparse.Namespace) -> list[str]:
    """Those asked for by name must be there; the other peers take part if they are."""
    names = []
    for name in [
        *([] if options.peers_only else OURS),
        *(_RIVALS if options.peers is None else options.peers),
    ]:
        failure = _machine.import_failure(name)
        if failure is None:
            names.append(name)
        elif name in OURS or options.peers is not None:
            raise BenchError(failure)
        else:
            _say(f"note: {failure}; leaving it out")
    if not names:
        raise BenchError("--peers-only leaves nothing to time")
    return names


def _check_outputs(options: argparse.Namespace) -> None:
    """Finds a file that cannot be written before the run, not after it."""
    for path in filter(None, (options.json, options.markdown, options.chart)):
        target = path if path.exists() else path.parent
        if path.is_dir() or not path.parent.is_dir() or not os.access(target, os.W_OK):
            raise BenchError(f"cannot write {path}: it must name a file in a writable folder")
    if options.chart:
        _chart.check_can_draw(options.chart)


def _run(options: argparse.Namespace, command: str) -> Results:
    start = time.perf_counter()
    cases = [] if options.published else select_cases(options)
    card = _machine.require_gpu()
    names = select_contenders(options)
    results: Results = {
        "format": _results.FORMAT,
        "version": _results.VERSION,
        "command": command,
        "date": datetime.date.today().isoformat(),
        "card": card,
        "versions": _machine.versions(names),
        "complete": False,
        "cases": [],
        "host": [],
        "seconds": {"start": time.perf_counter() - start},
    }
    jobs: list[Job] = [(case, names) for case in cases]
    if options.published:
        results["versions"]["commit"] = options.published
        jobs = resume(results, options.json, _published.jobs(names))
    deadline = start + (options.seconds or math.inf)
    try:
        if jobs:
            _say(f"compiling for {len(jobs)} cases")
            warm_up(jobs, deadline)
            results["seconds"]["precompile"] = time.perf_counter() - start
        for _, group in itertools.groupby(jobs, lambda job: job[0].kind):
            if not _time_cases(list(group), results, options.json, deadline):
                _say("the time is up; with --published, the same command goes on from here")
                return results
        if options.host and not results["host"]:
            _time_host(names, results)
        results["complete"] = True
    finally:
        if results["cases"] or results["host"]:
            results["seconds"]["total"] = time.perf_counter() - start
            steps = (f"{step} {seconds:.1f}" for step, seconds in results["seconds"].items())
            _say(f"seconds: {', '.join(steps)}")
            _publish(results, options)
    return results


def resume(results: Results, path: Path, jobs: Sequence[Job]) -> list[Job]:
    """Takes over what an earlier part wrote to `path`, and returns the jobs that are left."""
    if not path.exists():
        return list(jobs)
    earlier = _results.load(path)
    if (earlier["card"], earlier["versions"]) != (results["card"], results["versions"]):
        raise BenchError(
            f"{path} is from another card, commit or version of a peer; delete it to start afresh"
        )
    results["cases"], results["host"] = earlier["cases"], earlier["host"]
    done = {(case["kind"], tuple(case["shape"])) for case in earlier["cases"]}
    return [job for job in jobs if (job[0].kind, job[0].shape) not in done]


def _time_cases(jobs: Sequence[Job], results: Results, path: Path | None, deadline: float) -> bool:
    """Returns whether it came to the end."""
    from ._data import Pool
    from ._measure import Stopwatch, time_case

    if time.perf_counter() > deadline:
        return False
    pool, watch = Pool(), Stopwatch(results["seconds"])
    _say(f"{len(jobs)} cases of {jobs[0][0].kind} on {results['card']}")
    for number, (case, names) in enumerate(jobs, 1):
        results["cases"].append(result := time_case(case, names, pool, watch))
        times = (f"{name} {_report.outcome_text(own)}" for name, own in result["outcomes"].items())
        _say(f"[{number}/{len(jobs)}] {shape_text(case.shape)}: {', '.join(times)}")
        if path:
            _results.save(results, path)
        if time.perf_counter() > deadline and number < len(jobs):
            return False
    return True


def _time_host(names: Sequence[str], results: Results) -> None:
    timed = [name for name in names if name in _host.CACHE_VARIABLES]
    if not timed:
        raise BenchError("--host times gemmc and DeepGEMM, and neither takes part")
    start = time.perf_counter()
    for name in timed:
        _say(f"timing the host's side of {name} in a fresh process")
        results["host"].append(_host.measure_host(name, _host.DEFAULT_SHAPE))
    results["seconds"]["host"] = time.perf_counter() - start


def _publish(results: Results, options: argparse.Namespace) -> None:
    if options.json:
        _results.save(results, options.json)
    text = _report.markdown(results)
    print(text, end="", flush=True)
    if options.markdown:
        options.markdown.write_text(text, encoding="utf-8")
    if options.chart:
        _chart.draw(results, options.chart)


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
