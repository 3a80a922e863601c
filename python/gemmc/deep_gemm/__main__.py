"""Prints a value for PYTHONPATH under which `import deep_gemm` gives `gemmc.deep_gemm`."""

import argparse
import os
from pathlib import Path

if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m gemmc.deep_gemm", description=__doc__).parse_args()
    folder = str(Path(__file__).resolve().parent / "_path")
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    print(os.pathsep.join([folder, *(path for path in others if path not in ("", folder))]))
