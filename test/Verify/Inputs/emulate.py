"""emulate.py BUNDLE SOURCE: runs a kernel of these tests on zeros, for 0 to 7 trips."""

import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "python"))

import numpy as np

from gemmc import compiler, runtime
from gemmc._errors import EmulationError
from gemmc.runtime._emulate import emulate

folder = Path(sys.argv[1])
plan = (folder / "plan.json").read_text()
kernel = runtime.load(compiler.Bundle((folder / "kernel.ptx").read_text(), plan, "", None))
shapes = re.findall(r"memref<(\d+)x(\d+)x(\w+)>", Path(sys.argv[2]).read_text())
tensors = [np.zeros((int(m), int(n)), runtime.numpy_dtype(dtype)) for m, n, dtype in shapes]
for trips in range(8):
    try:
        with emulate(seed=trips):
            kernel.launch(runtime.bind(*tensors, trips))
    except EmulationError as error:
        sys.exit(f"emulator: {error}")
