"""Each layer of the Python package imports only itself and those before it."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

import gemmc as g

PACKAGE = Path(g.__file__).parent
# Each group may use the groups above it, but not its neighbours in the same row.
LAYERS = [
    ["_errors _types _native"],
    ["lang", "compiler"],
    ["runtime"],
    ["jit"],
    ["ops"],
    ["integrations nn"],
    ["checkpoint", "deep_gemm", "doctor", "export", "tune"],
    ["bench"],
    ["calibrate"],
]
PLACES = {
    name: (row, group)
    for row, layer in enumerate(LAYERS)
    for group in layer
    for name in group.split()
}
# `python -m gemmc.tune --dense` runs on the benchmark's shapes and operands.
EXCEPTIONS = {("tune", "bench")}


def parts_imported_by(path):
    """The children of `gemmc` that a file imports anywhere, even inside a function."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for top, *rest in (name.split(".") for name in names):
            if top == "gemmc" and rest and rest[0] in PLACES:
                yield rest[0]


def sources():
    found = {}
    for path in PACKAGE.rglob("*.py"):
        found.setdefault(path.relative_to(PACKAGE).parts[0].removesuffix(".py"), []).append(path)
    del found["__init__"]
    return found


@pytest.mark.parametrize("part", sorted(sources()))
def test_a_layer_imports_only_those_before_it(part):
    row, group = PLACES[part]
    upward = [
        f"{path.relative_to(PACKAGE)} imports {other}"
        for path in sources()[part]
        for other in parts_imported_by(path)
        if PLACES[other][0] >= row and PLACES[other][1] != group and (part, other) not in EXCEPTIONS
    ]
    assert not upward


def test_importing_gemmc_loads_no_benchmark_and_no_framework():
    program = "import sys, gemmc, gemmc.deep_gemm, gemmc.export; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "gemmc.ops" in loaded
    assert not {"gemmc.bench", "gemmc.calibrate", "numpy", "torch"} & set(loaded)
