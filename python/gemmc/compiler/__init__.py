"""Compiles MLIR text by running `gemm-opt`, through the disk cache. Safe to call from threads."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from .._errors import CompileError, Refusal
from .._types import Device
from . import _cache, _tools


class Bundle(NamedTuple):
    """A compiled kernel. `runtime.load` makes it launchable."""

    ptx: str
    plan: str
    """The launch plan, as JSON text."""
    explain: str
    cubin: bytes | None
    """None for the emulator, or where there is no ptxas and the driver compiles the PTX."""


def compile_for(source: str, device: Device, driver_reports: Sequence[str] = ()) -> Bundle:
    """Compiles `source` for the device that `runtime.device_of` found.

    With no ptxas, `driver_reports` has what the driver's compiler said of each earlier result.
    """
    return compile_source(
        source,
        target=device.target,
        max_shared_memory=device.shared_memory,
        measurements=device.measurements,
        cubin=not device.emulated,
        driver_reports=driver_reports,
    )


def compile_source(
    source: str,
    *,
    target: str = "h100",
    max_shared_memory: int | None = None,
    measurements: bytes | None = None,
    cubin: bool = True,
    driver_reports: Sequence[str] = (),
) -> Bundle:
    """Compiles `source`, or raises CompileError. The compiler's warnings become Python's."""
    tools = [_tools.find_tool("gemm-opt")]
    options = [f"--target={target}"]
    if max_shared_memory is not None:
        options.append(f"--max-shared-memory={max_shared_memory}")
    if ptxas := _tools.find_ptxas() if cubin else None:
        tools.append(ptxas.path)
        options.append(f"--ptxas={ptxas.path}")
    else:
        options.append("--ptxas=driver" if cubin else "--no-cubin")
        options += [f"--driver-report={report}" for report in driver_reports]

    measured = [_text(measurements)] if measurements else []
    key = _cache.key(source, *options, *map(_tools.identity, tools), *measured)
    files = _cache.fetch(
        key, lambda: _run(tools[0], options, source, measurements, cubin=ptxas is not None)
    )
    if "error" in files:
        refusal = Refusal(**json.loads(files["refusal.json"]))
        if not cubin and refusal.kind == "registers":
            # Only ptxas can tell whether a tight kernel fits, and what a GPU runs must emulate too.
            return compile_source(
                source,
                target=target,
                max_shared_memory=max_shared_memory,
                measurements=measurements,
            )._replace(cubin=None)
        raise CompileError(_text(files["error"]).rstrip(), _refusal=refusal)
    _warn(_text(files["warnings"]))
    return Bundle(
        ptx=_text(files["kernel.ptx"]),
        plan=_text(files["plan.json"]),
        explain=_text(files["explain.txt"]),
        cubin=files.get("kernel.cubin"),
    )


def _text(content: bytes) -> str:
    return content.decode(errors="replace")


def check_measurements(measurements: bytes) -> str | None:
    """What is wrong with the contents of a target file, by the compiler's own reader."""
    tool = _tools.find_tool("gemm-opt")
    try:
        with tempfile.TemporaryDirectory(prefix="gemmc-") as folder:
            command = [tool, "-", *_target_file(folder, measurements)]
            result = subprocess.run(command, input=b"", capture_output=True)
    except OSError as cause:
        raise CompileError(f"cannot run {tool}: {cause}") from cause
    return _text(result.stderr).split("target.json': ")[-1].strip() if result.returncode else None


def _target_file(folder: str | Path, measurements: bytes | None) -> list[str]:
    """The option for a copy in `folder`, as the user's file may have changed since it was read."""
    if measurements is None:
        return []
    Path(folder, "target.json").write_bytes(measurements)
    return [f"--target-file={Path(folder, 'target.json')}"]


def _run(
    tool: str, options: list[str], source: str, measurements: bytes | None, *, cubin: bool
) -> dict[str, bytes]:
    """The files worth caching; any other outcome raises."""
    names = ["kernel.ptx", "plan.json", "explain.txt", *["kernel.cubin"] * cubin]
    text = source.encode(errors="surrogateescape")
    try:
        with tempfile.TemporaryDirectory(prefix="gemmc-") as folder:
            command = [tool, "-", "--emit=bundle", "-o", folder, *options]
            command += _target_file(folder, measurements)
            result = subprocess.run(command, input=text, capture_output=True)
            outputs = [Path(folder, name) for name in names]
            if result.returncode == 0 and all(path.exists() for path in outputs):
                return {"warnings": result.stderr} | {p.name: p.read_bytes() for p in outputs}
            # Callers try other tiles after a refusal, and should not pay for the first try in each
            # process. Other failures may come from the machine, so they are not remembered.
            if result.returncode == 1 and (refusal := Path(folder, "refusal.json")).exists():
                return {"error": result.stderr, refusal.name: refusal.read_bytes()}
    except OSError as cause:
        raise CompileError(f"cannot run {tool}: {cause}") from cause

    if result.returncode != 1 or b"error: " not in result.stderr:
        raise _crash(tool, options, text, measurements, result)
    raise CompileError(_text(result.stderr).rstrip())


def _crash(
    tool: str,
    options: list[str],
    source: bytes,
    measurements: bytes | None,
    result: "subprocess.CompletedProcess[bytes]",
) -> CompileError:
    status = result.returncode
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    try:
        folder = Path(tempfile.mkdtemp(prefix="gemmc-crash-"))
        options = [*options, *_target_file(folder, measurements)]
        command = shlex.join(
            [tool, str(folder / "kernel.mlir"), "--emit=bundle", "-o", str(folder), *options]
        )
        (folder / "kernel.mlir").write_bytes(source)
        (folder / "stderr.txt").write_bytes(result.stderr)
        (folder / "reproduce.sh").write_bytes(os.fsencode(f"#!/bin/sh\n{command}\n"))
        advice = f"To reproduce it, run: sh {shlex.quote(str(folder / 'reproduce.sh'))}"
    except OSError as error:
        advice = f"No reproducer could be written: {error}"
    opening = _text(result.stderr).splitlines()[:10]
    return CompileError("\n".join([f"gemm-opt crashed ({how}), which is a bug.", *opening, advice]))


def _warn(diagnostics: str) -> None:
    """Issues each diagnostic, with its notes, at the first caller outside gemmc."""
    package = _tools.PACKAGE + os.sep
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    for diagnostic in re.split(r"^(?=(?:\S.*: )?warning: )", diagnostics, flags=re.MULTILINE):
        if diagnostic.strip():
            warnings.warn(diagnostic.rstrip(), stacklevel=level)
