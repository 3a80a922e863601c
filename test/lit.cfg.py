"""Run with `.venv/bin/lit -sv test [--param bin=DIR]`; DIR defaults to build/bin."""

import os
import shutil
import sys
from pathlib import Path

import lit.formats

tests = Path(__file__).resolve().parent
root = tests.parent
build = root / os.environ.get("GEMMC_BUILD_DIR", "build")
tools = Path(lit_config.params.get("bin", build / "bin")).resolve()

config.name = "gemmc"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test", ".ptx"]
config.excludes = ["Inputs", "data", "python"]
config.test_source_root = str(tests)
config.test_exec_root = str(tools.parent / "test")

# FileCheck, not and split-file come with LLVM; ./dev links NVIDIA's tools into the environment.
environment = Path(sys.executable).parent
conda = root / ".toolchain/mlir"
llvm = [conda / "libexec/llvm", conda / "bin", "/usr/lib/llvm-22/bin"]
path = os.pathsep.join(map(str, [tools, environment, *llvm, os.environ["PATH"]]))
config.environment["PATH"] = path
config.environment["GEMMC_VERIFY_EACH"] = "1"
for variable in ("ASAN_OPTIONS", "UBSAN_OPTIONS", "CC", "CFLAGS", "HOME"):
    if variable in os.environ:
        config.environment[variable] = os.environ[variable]

for tool in ("ptxas", "nvdisasm", "nvcc"):
    if shutil.which(tool, path=path):
        config.available_features.add(tool)
if Path("/usr/local/cuda/bin/nvdisasm").exists():
    config.available_features.add("toolkit-nvdisasm")

python = lit_config.params.get("python", sys.executable)
config.substitutions += [("%root", str(root)), ("%bin", str(tools)), ("%python", python)]
