"""Compiles for a GPU that is present, where the CUDA driver may have to stand in for ptxas."""

from __future__ import annotations

from .. import compiler, runtime
from .._errors import CompileError
from .._types import Device


def compile_checked(source: str, device: Device) -> compiler.Bundle:
    """As `compiler.compile_for`, but a spill leads to the same fallbacks with no ptxas as with one.

    The driver compiles the PTX only as it loads it. So this loads it at once, and hands each
    objection back to the compiler, which then makes its next attempt.
    """
    bundle = compiler.compile_for(source, device)
    reports: list[str] = []
    while device.rates is not None and bundle.cubin is None:
        try:
            runtime.load(bundle).load(device.ordinal)
            break
        except CompileError as error:
            # The rest of the log has timings, which would defeat the compile cache.
            lines = str(error).splitlines()
            reports.append("\n".join(x for x in lines if "bytes spill" in x or "(C7" in x))
            previous, bundle = bundle, compiler.compile_for(source, device, reports)
            if bundle == previous:
                raise
    return bundle
