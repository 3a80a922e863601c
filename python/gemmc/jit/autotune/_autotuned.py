"""The `autotune` decorator."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from ... import compiler, runtime
from ..._errors import ArgumentError, CompileError
from ...lang._layouts import Layout
from ...lang._schedule import Schedule, count_in
from ...lang._signature import Form
from .. import _target
from .._kernel import Kernel, Prepared, _Request
from .._source import Choice
from ._file import TuningFile
from ._rig import CallRig
from ._search import Builder, Progress, Search, Trial
from ._space import Candidate, Space, labels, spelling

# How many of the cost model's best are timed, over all the points of the grids.
_RANKED = 24
_REFINEMENTS = 3
# A refinement that gains less than this may have measured only noise.
_WORTHWHILE = 0.99

# Two searches at once would disturb each other's times.
_searching = threading.RLock()


class Autotuned(Kernel):
    """A kernel whose first call of each kind finds, or looks up, its fastest variant.

    A constant given in a call overrides the grids, and a `schedule` given in a call is what they
    add to. `compile` and `mlir` do not search: pass them a trial's `constants` and `schedule`.

    The emulator has no clock. There `tune` checks every candidate and keeps nothing, and a call
    takes the first that compiles.
    """

    __module__ = "gemmc.tune"

    def __init__(
        self,
        kernel: Kernel,
        grids: Sequence[Mapping[str, Any]],
        file: str | os.PathLike[str] | None,
        check: Callable[..., object] | None,
        refine: bool,
        progress: bool,
    ) -> None:
        if not isinstance(kernel, Kernel):
            raise ArgumentError(f"`autotune` goes above `gemmc.kernel`, but was given {kernel!r}")
        # The signature was read where its annotations could be.
        self.__dict__.update(kernel.__dict__, _calls={})
        self._space = Space(grids, self._signature.constants)
        self._file = TuningFile(file)
        self._check, self._refine, self._progress = check, refine, progress
        self._winners: dict[str, Candidate] = {}

    def tune(
        self,
        /,
        *arguments: Any,
        schedule: Schedule | None = None,
        num_sms: int | None = None,
        **keywords: Any,
    ) -> list[Trial]:
        """Searches afresh for such a call and keeps the winner, which is the first trial.

        The arguments are left as they were.
        """
        values, given = self._split(arguments, keywords)
        with _searching:
            trials = _Problem(self, values, given, self._checked(schedule), num_sms).search()[1]
            self._calls.clear()
        return trials

    def _prepared(
        self,
        call: runtime.Call,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        schedule: Schedule | None,
        num_sms: int | None,
    ) -> Prepared:
        problem = _Problem(self, arguments, keywords, self._checked(schedule), num_sms)
        with _searching:
            winner = problem.known_winner() or problem.search()[0]
        loaded = problem.load(winner)
        return Prepared(loaded, runtime.written_by(loaded, self._signature.names))


class _Problem:
    """One kind of call of a tuned kernel."""

    def __init__(
        self,
        kernel: Autotuned,
        values: Sequence[Any],
        given: Mapping[str, Any],
        schedule: Schedule,
        num_sms: int | None,
    ) -> None:
        self.kernel, self.values, self.given = kernel, values, given
        self.base, self.num_sms = schedule, num_sms
        self.name = kernel._signature.name
        if given.get("batch_invariant") and "batch_invariant" not in kernel._signature.constants:
            raise ArgumentError(
                f"`{self.name}` is tuned for each size apart, so it cannot be `batch_invariant`"
            )
        self.call = call = runtime.bind(*values)
        self.arguments = call.arguments
        self.candidates = kernel._space.candidates(given, schedule)
        if not self.candidates:
            raise ArgumentError(f"no point of the grids of `{self.name}` is a valid Schedule")
        _, forms = self._first(self._forms)
        card = runtime.device_of(call, kernel._signature.names)
        self.device = _target.restricted(card)
        limits = {
            "schedule": labels(schedule._given()) or None,
            "num_sms": None if num_sms is None else count_in("num_sms", num_sms, 1, sys.maxsize),
            "target": self.device.target if self.device.target != card.target else None,
            "max_shared_memory": self.device.shared_memory
            if self.device.shared_memory < card.shared_memory
            else None,
        }
        described = zip(kernel._signature.names, forms, self.arguments, strict=True)
        self.identity = {
            "gpu": card.name,
            "kernel": self.name,
            "space": kernel._space.digest,
            "arguments": {name: _kind(form, argument) for name, form, argument in described},
            "given": {name: limit for name, limit in limits.items() if limit}
            | ({"constants": labels(given)} if given else {}),
        }

    def _first(self, attempt: Callable[[Candidate], Any]) -> tuple[Candidate, Any]:
        """The first candidate that `attempt` does not refuse, and what it gives for it."""
        refusals = []
        for candidate in self.candidates:
            try:
                return candidate, attempt(candidate)
            except (CompileError, ArgumentError, AssertionError) as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _forms(self, candidate: Candidate) -> list[Form]:
        signature, given = self.kernel._signature, self.kernel._without_options(self.given)
        constants = signature.bind(self.values, {**candidate.constants, **given})[1]
        return signature.specialise(self.arguments, constants)

    def request(self, candidate: Candidate) -> _Request:
        keywords = {**candidate.constants, **self.given, "num_sms": self.num_sms}
        return self.kernel._request(self.call, self.values, keywords, candidate.schedule)

    def load(self, candidate: Candidate) -> runtime.Kernel:
        request = self.request(candidate)
        if request.source.is_chain:
            return runtime.with_scratch(self.kernel._load(request, None), self.values)
        if request.source.is_open and candidate.choice == Choice():
            short_list = self.kernel._selection(request).short_list
            return self.kernel._load(request, short_list.look_up(request.point))
        return self.kernel._load_choice(request.source, candidate.choice, self.device)

    def _entrants(self, candidate: Candidate) -> list[Candidate]:
        """A point of the grids with each of the cost model's best choices for what it leaves open.

        The first is what a call would get with no tuning.
        """
        try:
            request = self.request(candidate)
            if request.source.is_chain:
                return [candidate]
            selection, choices = self.kernel._selection(request), [Choice()]
            if request.source.is_open:
                choices = [selection.choose(request.point)]
            # With a grid, a kernel that states its sizes has only the grid's schedules.
            if request.source.is_open or (self.kernel._space.is_empty and self.kernel._refine):
                choices += selection.rank(request.point, max(_RANKED // len(self.candidates), 2))
        except (CompileError, ArgumentError, AssertionError):
            # Compiling the candidate gives the same error, as its failure.
            return [candidate]
        return [Candidate(candidate.constants, candidate.schedule, choice) for choice in choices]

    def _decode(self, entry: Mapping[str, Any]) -> Candidate | None:
        """The winner in a tuning file, or None if the kernel no longer has such constants."""
        winner, chosen = self.kernel._space.decode(entry), entry.get("chosen")
        if winner is None or chosen is None:
            return winner
        for probe in self.request(winner).source.probes:
            if spelling(labels(dict(probe.constants))) == spelling(chosen["constants"]):
                schedule = Schedule(**chosen["schedule"])
                choice = Choice(probe.constants, tuple(chosen["sizes"]), schedule)
                return Candidate(winner.constants, winner.schedule, choice)
        return None

    def known_winner(self) -> Candidate | None:
        """The winner of an earlier search, unless the kernel has changed and now refuses it."""
        winner = self.kernel._winners.get(spelling(self.identity))
        entry = None if winner else self.kernel._file.find(self.identity)
        with contextlib.suppress(CompileError, ArgumentError, AssertionError):
            if winner := winner or (self._decode(entry) if entry else None):
                self.load(winner)
                return winner
        if self.device.emulated:
            # With no clock, any candidate is as good as another.
            return self._first(self.load)[0]
        return None

    def _submit(
        self, builder: Builder, candidates: Iterable[Candidate]
    ) -> dict[Candidate, Future[compiler.Bundle]]:
        jobs: dict[Candidate, Future[compiler.Bundle]] = {}
        for candidate in candidates:
            try:
                request = self.request(candidate)
                jobs[candidate] = (
                    builder.submit_chain(self.kernel._chain(request), request.point)
                    if request.source.is_chain
                    else builder.submit(request.source, candidate.choice)
                )
            except (CompileError, ArgumentError, AssertionError) as refusal:
                jobs[candidate] = Future()
                jobs[candidate].set_exception(refusal)
        return jobs

    def _axes(self, candidate: Candidate) -> int:
        if self.request(candidate).source.is_chain:
            return 0
        source = self.request(candidate).source.trace(candidate.choice)
        work = re.search(r"^\s*tile\.work \(([^)]*)\)", source, re.MULTILINE)
        return work[1].count("%") if work else 0

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        if self.device.emulated:
            yield
            return
        try:
            import torch
        except ImportError:
            raise ArgumentError(f"`{self.name}` is not tuned, and timing needs PyTorch") from None
        with torch.cuda.device(self.device.ordinal):
            if torch.cuda.is_current_stream_capturing():
                raise ArgumentError(
                    f"`{self.name}` is not tuned for this call, and cannot be during a CUDA "
                    "graph's capture; call it once beforehand"
                )
            try:
                yield
            finally:
                # The losers are about to be unloaded.
                torch.cuda.synchronize()

    def search(self) -> tuple[Candidate, list[Trial]]:
        """The winner, and every trial from the best."""
        kernel = self.kernel
        kernel._file.read()  # A file that cannot take the winner is better refused now.
        progress = Progress(f"tuning {self.name}", kernel._progress)
        rig = CallRig(kernel._signature.names, self.values, self.num_sms, kernel._check)
        search = Search(rig, progress)
        with self._on_device(), Builder(self.device) as builder:
            entrants = [entrant for point in self.candidates for entrant in self._entrants(point)]
            search.heat(self._submit(builder, entrants))
            for _ in range(_REFINEMENTS if kernel._refine and search.times else 0):
                best = search.ranking()[0]
                near = kernel._space.neighbours(best, self.base, self._axes(best))
                search.heat(self._submit(builder, (c for c in near if c not in search)))
                if search.times[search.ranking()[0]] > _WORTHWHILE * search.times[best]:
                    break
            search.final(entrants[:1])
        trials = search.trials()
        if trials[0].failure:
            self._first(self.load)  # Raises the compiler's own words if nothing compiles.
            listed = "\n".join(str(trial).strip() for trial in trials[:10])
            raise CompileError(f"no candidate for `{self.name}` runs and is right:\n{listed}")
        if search.wrong:
            first = search.wrong[0]
            compiler._warn(
                f"{len(search.wrong)} candidates for `{self.name}` are wrong; the first is "
                f"{first}: {search.failures[first].removeprefix('wrong: ')}"
            )
        winner = kernel._winners[spelling(self.identity)] = search.ranking()[0]
        if (time := search.time_of(winner)) is not None:
            progress.show(f"{winner} wins with {time:.2f} µs", lasting=True)
            kernel._file.store(self.identity | winner.as_json() | {"microseconds": round(time, 3)})
        return winner, trials


def _kind(form: Form, argument: runtime.Argument) -> str | None:
    """An argument in a tuning file. Dynamic sizes up to the same power of two share a winner."""
    if not isinstance(form, Layout):
        return None if form is None else form.name
    shape = [
        f"<={1 << (size - 1).bit_length()}" if known is None else str(known)
        for known, size in zip(form.shape, argument.shape, strict=True)
    ]
    strides = ["?" if stride is None else str(stride) for stride in form.strides]
    return (
        f"{form.dtype.name}[{', '.join(shape)}] strides [{', '.join(strides)}] "
        f"aligned {form.alignment}"
    )


def autotune(
    *grids: Mapping[str, Sequence[Any]],
    file: str | os.PathLike[str] | None = None,
    check: Callable[..., object] | None = None,
    refine: bool = True,
    progress: bool = True,
) -> Callable[[Kernel], Autotuned]:
    """Makes a kernel search for its fastest constants and schedule, once for each kind of call.

    A search goes through these steps. Timing needs PyTorch, and cannot happen during a CUDA graph's
    capture.

    - Candidates compile on every core. One that the compiler, or an `assert` in the kernel, refuses
      is dropped. Those that give the same code count once.
    - Each runs on copies of the tensors that it writes. A wrong one is dropped with a warning.
    - Each is timed briefly in a CUDA graph, on copies of the operands that together exceed L2.
    - Up to three times, the best so far is tried with another value in each open field.
    - The best four race at full length.

    A winner belongs to a GPU model, the kernel's name, its grids, the arguments' dtypes, shapes,
    strides and alignment, and any constants, schedule, `num_sms` and target given in the call.
    Dynamic sizes up to the same power of two share a winner. Editing a kernel's body keeps its
    winners, unless they no longer compile.

    Args:
        grids: Each maps constants and fields of Schedule to lists; every combination is tried, 4096
            at most. A constant hides a field of the same name. For open sizes, and with no grid,
            the search starts from the cost model's best choices.
        file: Where winners are kept. By default they are in the cache. Processes may share a file.
            One that cannot be written costs a warning. One that is damaged, or of a later version,
            is refused and left as it is; only the cache's is rebuilt.
        check: Gets the arguments after a candidate ran, and returns false or fails an assertion if
            the result is wrong. By default, a result must agree with the first candidate's in every
            element: integers exactly, and floats to 1/64 of the element (two steps in FP8) plus
            1/32 of the tensor's root mean square. Tensors that are only written start as NaN. A
            kernel whose result depends on the order of its atomics needs a check of its own.
        refine: Also search the fields of Schedule that are left open, around the grids' best.
        progress: Report on standard error.
    """
    for grid in grids:
        if not isinstance(grid, Mapping):
            raise ArgumentError(
                f'write `@autotune()` or `@autotune({{"BM": [64, 128]}})`; {grid!r} is not a grid'
            )
    return lambda kernel: Autotuned(kernel, grids, file, check, refine, progress)
