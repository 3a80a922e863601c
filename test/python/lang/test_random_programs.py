"""Seeded random DSL kernels, run on the emulator and compared exactly with NumPy.

They draw what tracing must get right: blocks of equal size, padding on every path, extreme bounds,
stores that overlap, items that collide, and open sizes. campaign.py makes longer runs.
"""

import re
import warnings
from collections import Counter
from unittest import mock

import numpy as np
from dsl_program import Program

import gemmc as g
from gemmc.compiler import _tools

RACE = re.compile(r"which is a race:|^race: byte \d+ of `")


def source_of(seed):
    return Program(seed).draw()


def call(program, source, seed):
    """Runs the kernel, and returns its warnings."""
    names = {"g": g}
    # ptxas would take most of the time, and the emulator runs the PTX.
    with (
        warnings.catch_warnings(record=True) as caught,
        mock.patch.object(_tools, "find_ptxas", lambda: None),
    ):
        warnings.simplefilter("always")
        exec(compile(source, f"<seed {seed}>", "exec"), names)
        # Items that share a CTA have an order there, which would hide their race.
        with g.emulate(sms=64 if program.may_race else 4, seed=seed):
            names["kernel"](*program.arguments)
    return [str(warning.message) for warning in caught]


def check(seed):
    """Returns "right", or why the kernel was fairly refused. Raises for anything else."""
    program = Program(seed)
    source = program.draw()
    races = {output.has_race() for output in program.outputs}
    crosses = program.drawn["crossed blocks"] > 0
    try:
        messages = call(program, source, seed)
    except (g.CompileError, g.EmulationError) as error:
        # The compiler does not ask whether another axis leaves any items to collide.
        is_idle = program.may_race and not any(output.stores for output in program.outputs)
        if RACE.search(str(error)) and (races != {False} or is_idle):
            return f"a race, by {type(error).__name__}"
        if "open sizes need not be equal" in str(error) and crosses:
            return "refused: crossed blocks of open size"
        if refusal := getattr(error, "_refusal", None):
            return f"refused: {refusal.field or refusal.kind}"
        raise
    assert True not in races, "a race went unreported"
    assert not (crosses and program.is_open), "crossed blocks of open size were accepted"
    assert any("meets a dimension" in message for message in messages) == crosses, messages
    for output in program.outputs:
        is_defined = ~np.isnan(output.expected)
        np.testing.assert_array_equal(output.array[is_defined], output.expected[is_defined])
    return "right"


def test_random_programs_agree_with_numpy():
    outcomes = Counter(map(check, range(40)))
    assert outcomes["right"] >= 32, outcomes


def test_an_update_keeps_the_padding_that_a_variable_took_under_when():
    @g.kernel
    def kernel(x: g.f32[16], stop: g.i32, out: g.f32[1]):
        for _ in g.work(1):
            held = g.var(g.full(16, 0.0))
            with g.when(stop > 0):
                held.set(x[g.span(0, 16, stop=stop)])
                held += 1.0
            out[:] = held.sum()

    with g.emulate():
        kernel(np.ones(16, np.float32), 3, out := np.zeros(1, np.float32))
    assert out == 6


def test_every_kind_of_fault_is_drawn():
    drawn = Counter()
    for seed in range(200):
        program = Program(seed)
        program.draw()
        drawn += program.drawn
    assert len(drawn) == 21, drawn
