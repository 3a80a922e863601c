"""An op that refuses a tensor says so in the words of its own documentation."""

import inspect
import re

import library_calls
import numpy as np
import pytest
from dsl_support import on_emulator

import gemmc as g

CALLS = {
    name: call
    for name, call in library_calls.calls().items()
    if call.function.__module__.startswith("gemmc.ops.") and inspect.isfunction(call.function)
}
MISTAKES = [lambda x: x[None], lambda x: x[0], lambda x: x[1:], lambda x: x[..., 1:]]


class AcceptedError(Exception):
    pass


def accept(*_):
    raise AcceptedError


def with_each_mistake(call):
    values = []
    call.map(values.append)
    for victim in values:
        for mistake in MISTAKES:
            if isinstance(victim, np.ndarray):
                yield call.map(lambda x, v=victim, m=mistake: m(x) if x is v else x)


@pytest.mark.parametrize("name", CALLS)
def test_a_wrong_shape_is_described_by_documented_names(monkeypatch, name):
    call, messages = CALLS[name], []
    monkeypatch.setattr(g.compiler, "compile_for", accept)
    for wrong in with_each_mistake(call):
        try:
            on_emulator(wrong)
        except g.ArgumentError as error:
            messages.append(str(error))
        except AcceptedError:
            pass
    known = {
        *re.findall(r"\w+", call.function.__doc__),
        *inspect.signature(call.function).parameters,
    }
    used = re.findall(r"\b[A-Z][A-Z0-9]*\b|(?<=`)\w+", " ".join(messages))
    assert messages and set(used) <= known
