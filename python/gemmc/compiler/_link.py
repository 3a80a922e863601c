"""Joins the compiled stages of a kernel into one plan and one module.

Each stage is compiled, and cached, as a kernel that takes its scratch tensors as arguments. Linking
makes each stage a launch, and replaces those arguments with the plan's workspaces. It changes no
instruction, so ptxas's verdict on each stage still holds. docs/launch-plan.md has the format.
"""

from __future__ import annotations

import json
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._errors import CompileError
from .._types import ScratchTensor
from . import Bundle, _cache, _text, _tools

Json = Any

_ROW_ALIGNMENT = 16
# The runtime's limits, from Runtime/Plan.h.
_MAX_WORKSPACES, _MAX_PARAMETER_BYTES = 64, 16384
_PARAMETER_BYTES = {"i32": 4, "f32": 4, "i64": 8, "pointer": 8, "tensor_map": 128}


@dataclass
class _Workspace:
    bytes: Json
    last_stage: int
    names: list[str]


def _substituted(node: Json, values: Mapping[tuple[Any, ...], Json]) -> Json:
    """`node`, in which a leaf such as ["size", "a", 0] has the value that `values` gives it."""
    if isinstance(node, dict):
        return {key: _substituted(value, values) for key, value in node.items()}
    if not isinstance(node, list):
        return node
    if node and node[0] in ("size", "stride", "address"):
        return values.get(tuple(node), node)
    return [_substituted(part, values) for part in node]


def _times(x: Json, y: Json) -> Json:
    return x * y if isinstance(x, int) and isinstance(y, int) else ["*", x, y]


def _measure(tensor: ScratchTensor, plan: Json, values: dict[tuple[Any, ...], Json]) -> Json:
    """Adds the tensor's sizes and strides to `values`, and returns its bytes."""
    name, unit = tensor.name, _ROW_ALIGNMENT // tensor.itemsize
    step: Json = 1
    for dim in tensor.order:
        size: Json = tensor.shape[dim]
        if size is None:
            # Tracing wrote the definition as a requirement.
            start = ["==", ["size", name, dim]]
            size = next(g["check"][2] for g in plan["guards"] if _starts_with(g["check"], start))
        values["size", name, dim], values["stride", name, dim] = size, step
        if dim == tensor.order[0]:
            size = _times(-(-size // unit) if isinstance(size, int) else ["cdiv", size, unit], unit)
        step = _times(step, size)
    return _times(step, tensor.itemsize)


def _starts_with(check: Json, start: list[Json]) -> bool:
    return isinstance(check, list) and check[: len(start)] == start


def _place_scratch(
    plans: Sequence[Json], scratch: Sequence[ScratchTensor], values: dict[tuple[Any, ...], Json]
) -> list[_Workspace]:
    """A tensor takes over the workspace of one that no later stage uses.

    That is safe under dependent launch, since a stage stores nothing until the earlier ones end.
    """
    names = [{argument["name"] for argument in plan["arguments"]} for plan in plans]
    users = {t: [stage for stage, own in enumerate(names) if t.name in own] for t in scratch}
    workspaces: list[_Workspace] = []
    for tensor in sorted((tensor for tensor in scratch if users[tensor]), key=users.__getitem__):
        first, last = users[tensor][0], users[tensor][-1]
        size = _measure(tensor, plans[first], values)
        free = [workspace for workspace in workspaces if workspace.last_stage < first]
        if free:
            taken = next((workspace for workspace in free if workspace.bytes == size), free[0])
            taken.bytes = size if taken.bytes == size else ["max", taken.bytes, size]
            taken.last_stage = last
            taken.names.append(tensor.name)
        else:
            workspaces.append(taken := _Workspace(size, last, [tensor.name]))
        values["address", tensor.name] = ["workspace", workspaces.index(taken)]
    return workspaces


def _join_arguments(plans: Sequence[Json], scratch: set[str]) -> list[Json]:
    # Only later stages take for constant what the author did not declare so.
    joined = {each["name"]: dict(each) for each in plans[0]["arguments"]}
    accesses: dict[str, dict[int, str]] = {}
    for stage, plan in enumerate(plans):
        for argument in plan["arguments"]:
            joined.setdefault(argument["name"], dict(argument))
            if argument.get("access", "none") != "none":
                accesses.setdefault(argument["name"], {})[stage] = argument["access"]
    for name, by_stage in accesses.items():
        kinds = set(by_stage.values())
        joined[name]["access"] = kinds.pop() if len(kinds) == 1 else "readwrite"
        joined[name]["launches"] = [min(by_stage), max(by_stage)]
    return [argument for name, argument in joined.items() if name not in scratch]


def _join_guards(
    plans: Sequence[Json], scratch: set[str], values: Mapping[tuple[Any, ...], Json]
) -> list[Json]:
    guards: dict[str, Json] = {}
    for guard in (guard for plan in plans for guard in plan["guards"]):
        if (name := guard.get("argument")) in scratch:
            # The layout is the linker's own, so only the sizes can be wrong.
            if re.search(r'\["(address|stride)", ', json.dumps(guard["check"])):
                continue
            guard = {"check": guard["check"], "message": f"`{name}` {guard['message']}"}
        check = _substituted(guard["check"], values)
        if not (_starts_with(check, ["=="]) and check[1] == check[2]):
            guards[json.dumps(check)] = guards.get(json.dumps(check), {**guard, "check": check})
    return list(guards.values())


def _with_own_log(plan: Json) -> Json:
    """Each stage of a recorded kernel gets a log of its own, as a further argument."""
    if "timeline" not in plan:
        return plan
    old = plan["arguments"][-1]["name"]
    new = f"{old} of {plan['name']}"
    plan = json.loads(json.dumps(plan).replace(json.dumps(old), json.dumps(new)))
    plan["launches"][0] |= {"name": plan["name"], "timeline": plan.pop("timeline")}
    return plan


def _check_limits(name: str, launches: Sequence[Json], workspaces: int) -> None:
    if workspaces > _MAX_WORKSPACES:
        raise CompileError(
            f"`{name}` has {workspaces} scratch tensors in use at once, but the most is "
            f"{_MAX_WORKSPACES}; stack those of one shape into one"
        )
    total = 0
    for size in (_PARAMETER_BYTES[p["kind"]] for launch in launches for p in launch["parameters"]):
        total += -total % size + size
    if total > _MAX_PARAMETER_BYTES:
        raise CompileError(
            f"the `work` loops of `{name}` take {total} bytes of parameters between them, but the "
            f"most is {_MAX_PARAMETER_BYTES}; split it into two kernels"
        )


def _join_modules(modules: Sequence[str], entries: Sequence[tuple[str, str]]) -> str:
    """PTX with each module's entry, under its new name. Modules number their files apart."""
    declarations: dict[str, None] = {}
    files: dict[str, int] = {}
    bodies = []
    for module, (old, new) in zip(modules, entries, strict=True):
        start, end = module.index(".visible .entry "), module.rindex("\n}\n") + 3
        declarations |= dict.fromkeys(re.findall(r"^\..*\n", module[:start], re.MULTILINE))
        numbers = {
            number: files.setdefault(path, len(files) + 1)
            for number, path in re.findall(r"^\t\.file\t(\d+) (.*)", module[end:], re.MULTILINE)
        }
        parts = re.split(r"(?<=\n\t\.loc\t)(\d+)", module[start:end])
        parts[1::2] = [str(numbers[number]) for number in parts[1::2]]
        bodies.append("".join(parts).replace(old, new))
    listed = "".join(f"\t.file\t{number} {path}\n" for path, number in files.items())
    return "\n".join(["".join(declarations), *bodies, listed])


def _assemble(ptx: str) -> bytes:
    ptxas = _tools.find_ptxas()
    assert ptxas, "the stages have cubins"

    def run() -> dict[str, bytes]:
        try:
            with tempfile.TemporaryDirectory(prefix="gemmc-") as folder:
                source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
                source.write_bytes(ptx.encode())
                command = [ptxas.path, "-arch=sm_90a", str(source), "-o", str(cubin)]
                subprocess.run(command, capture_output=True, check=True)
                return {cubin.name: cubin.read_bytes()}
        except OSError as cause:
            raise CompileError(f"cannot run {ptxas.path}: {cause}") from cause
        except subprocess.CalledProcessError as failure:
            raise CompileError(f"ptxas failed:\n{_text(failure.stderr).rstrip()}") from None

    return _cache.fetch(_cache.key(ptx, "link", _tools.identity(ptxas.path)), run)["kernel.cubin"]


def link(name: str, stages: Sequence[Bundle], scratch: Sequence[ScratchTensor]) -> Bundle:
    plans = [_with_own_log(json.loads(stage.plan)) for stage in stages]
    values: dict[tuple[Any, ...], Json] = {}
    workspaces = _place_scratch(plans, scratch, values)
    launches = [_substituted(plan["launches"][0], values) for plan in plans]
    _check_limits(name, launches, len(workspaces))
    entries = []
    for number, launch in enumerate(launches, 1):
        # A long name is cut short, and then lacks the stage's number.
        entries.append((launch["entry"], f"{launch['entry'].removesuffix(f'_{number}')}_{number}"))
        launch["entry"] = entries[-1][1]
    for launch, later in zip(launches, plans[1:], strict=False):
        # A stage that loads early counts on the one before it, which must run even with no items.
        if _constants(later) - _constants(plans[0]):
            launch["grid"] = ["max", launch["grid"], launch["cluster"]]

    names = {tensor.name for tensor in scratch}
    plan = plans[0] | {
        "name": name,
        "arguments": _join_arguments(plans, names),
        "guards": _join_guards(plans, names, values),
        "workspaces": [{"bytes": workspace.bytes, "zeroed": False} for workspace in workspaces],
        "launches": launches,
    }
    notes = [
        f"stage {number} of {len(stages)}{_early_note(own, plans[0])}:\n{stage.explain}"
        for number, (stage, own) in enumerate(zip(stages, plans, strict=True), 1)
    ]
    notes += [
        f"workspace {number} holds {', then '.join(f'`{name}`' for name in workspace.names)}\n"
        for number, workspace in enumerate(workspaces)
    ]
    ptx = _join_modules([stage.ptx for stage in stages], entries)
    cubin = _assemble(ptx) if stages[0].cubin else None
    return Bundle(ptx, json.dumps(plan), "".join(notes), cubin)


def _constants(plan: Json) -> set[str]:
    return {argument["name"] for argument in plan["arguments"] if argument.get("constant")}


def _early_note(plan: Json, first: Json) -> str:
    names = ", ".join(f"`{name}`" for name in sorted(_constants(plan) - _constants(first)))
    return names and f", which may load {names} before the previous one ends"
