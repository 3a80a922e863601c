"""Asks the cost model in `gemm-opt`, through the disk cache."""

from __future__ import annotations

import json
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .._errors import CompileError, Refusal
from .._types import Device
from . import _cache, _crash, _target_file, _text, _tools


def ask_model(
    sources: Sequence[str], device: Device, options: Sequence[str], request: Mapping[str, Any]
) -> Any:
    """The answer to `request` about these traces. lib/Driver/Choices.cpp describes both."""
    tool, source = _tools.find_tool("gemm-opt"), "\n// -----\n".join(sources)
    flags = [f"--target={device.target}", f"--max-shared-memory={device.shared_memory}", *options]
    asked = json.dumps(request)
    measured = _text(device.measurements or b"")
    key = _cache.key(source, "--emit=choices", *flags, asked, _tools.identity(tool), measured)
    files = _cache.fetch(key, lambda: _run(tool, flags, source, asked, device.measurements))
    if "error" in files:
        refusal = Refusal(**json.loads(files["refusal.json"]))
        raise CompileError(_text(files["error"]).rstrip(), _refusal=refusal)
    return json.loads(files["choices.json"])


def _run(
    tool: str, flags: list[str], source: str, request: str, measurements: bytes | None
) -> dict[str, bytes]:
    text = source.encode(errors="surrogateescape")
    try:
        with tempfile.TemporaryDirectory(prefix="gemmc-") as folder:
            asked, answer = Path(folder, "request.json"), Path(folder, "answer.json")
            asked.write_text(request)
            command = [tool, "-", "--emit=choices", f"--request={asked}", "-o", str(answer), *flags]
            command += _target_file(folder, measurements)
            result = subprocess.run(command, input=text, capture_output=True)
            if result.returncode == 0:
                return {"choices.json": answer.read_bytes()}
            if result.returncode == 1 and answer.exists():
                return {"error": result.stderr, "refusal.json": answer.read_bytes()}
    except OSError as cause:
        raise CompileError(f"cannot run {tool}: {cause}") from cause
    if result.returncode != 1 or not result.stderr:
        raise _crash(tool, ["--emit=choices", *flags], text, measurements, result)
    raise CompileError(_text(result.stderr).rstrip())
