"""A released name, and each of its parameters, stays. Run this file to record new ones."""

import importlib
import inspect
import json
from pathlib import Path

import pytest

RECORD = Path(__file__).resolve().parents[1] / "data/public-names.json"
# Each module, and the packages that it needs.
MODULES = {
    "gemmc": [],
    "gemmc.ops": [],
    "gemmc.tune": [],
    "gemmc.export": [],
    "gemmc.doctor": [],
    "gemmc.deep_gemm": [],
    "gemmc.deep_gemm.utils": [],
    "gemmc.nn": ["torch"],
    "gemmc.checkpoint": ["torch", "safetensors"],
}


def parameters(value):
    """Those that may be given by position, in order, and then the rest."""
    try:
        found = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return "|"
    named = [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    by_place = [p.name for p in named if p.kind is not p.KEYWORD_ONLY]
    return " ".join([*by_place, "|", *(p.name for p in named if p.kind is p.KEYWORD_ONLY)])


def describe(module):
    module = importlib.import_module(module)
    return {name: parameters(getattr(module, name)) for name in sorted(module.__all__)}


@pytest.mark.parametrize("module", MODULES)
def test_every_recorded_call_still_binds(module):
    for package in MODULES[module]:
        pytest.importorskip(package)
    recorded, current = json.loads(RECORD.read_text())[module], describe(module)
    assert set(current) == set(recorded)
    for name, old in recorded.items():
        by_place, by_name = (part.split() for part in old.split("|"))
        assert current[name].split()[: len(by_place)] == by_place, name
        assert set(by_name) <= set(current[name].split()), name


if __name__ == "__main__":
    RECORD.write_text(json.dumps({module: describe(module) for module in MODULES}, indent=1) + "\n")
