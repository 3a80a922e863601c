"""Compiles what is to be exported, and writes its files."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from .._errors import ArgumentError, CompileError
from ..compiler import Bundle
from ._header import VERSION, checked_name, header, name_for
from ._kernel import Compiled


def write(
    folder: str | os.PathLike[str],
    name: str | None,
    bundles: Sequence[Bundle],
    ranges: Sequence[tuple[int, int]] = ((0, 0),),
) -> Path:
    """Returns the header's path. `ranges` is as `header` takes it."""
    name = name_for(json.loads(bundles[0].plan)["name"]) if name is None else checked_name(name)
    files: dict[str, bytes] = {}
    kernels = []
    for index, bundle in enumerate(bundles):
        if bundle.cubin is None:
            raise CompileError(
                "an export needs ptxas; `python -m gemmc.doctor` says where it looks"
            )
        parts = {"plan": bundle.plan.encode(), "ptx": bundle.ptx.encode(), "cubin": bundle.cubin}
        names = {kind: f"{name}.{index}.{kind}" + ".json" * (kind == "plan") for kind in parts}
        files |= {names[kind]: content for kind, content in parts.items()}
        kernels.append(names)
    choices: list[dict[str, int | None]] = [{"max_rows": m, "kernel": i} for m, i in ranges]
    choices[-1]["max_rows"] = None
    index_file = {"format": "gemmc-export", "version": VERSION, "kernels": kernels}
    files[f"{name}.json"] = json.dumps(index_file | {"choices": choices}, indent=1).encode() + b"\n"
    files[f"{name}.h"] = header(name, bundles, ranges).encode()

    # A full disk must not leave half of an older export replaced.
    partial = {Path(folder, f".{os.urandom(8).hex()}.partial"): file for file in files}
    try:
        os.makedirs(folder, exist_ok=True)
        for path, file in partial.items():
            path.write_bytes(files[file])
        for path, file in partial.items():
            path.replace(path.with_name(file))
    except OSError as error:
        for path in partial:
            with contextlib.suppress(OSError):
                path.unlink()
        raise ArgumentError(f"cannot export to {os.fspath(folder)}: {error.strerror}") from error
    return Path(folder, f"{name}.h")


def kernel(compiled: Compiled, folder: str | os.PathLike[str], *, name: str | None = None) -> Path:
    """Writes what `Kernel.compile` returned, and returns the path of its C header.

    `name` begins the files' names and the header's identifiers. By default it is the kernel's.
    """
    if not isinstance(compiled, Compiled):
        raise ArgumentError(f"`compiled` must come from a kernel's `compile`, but is {compiled!r}")
    return write(
        folder, name, [Bundle(compiled.ptx, json.dumps(compiled.plan), "", compiled.cubin)]
    )
