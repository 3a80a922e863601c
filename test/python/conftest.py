"""The `device` fixture, through which one set of tests runs on the emulator and on a GPU."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
os.environ["GEMMC_VERIFY_EACH"] = "1"


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a Hopper GPU and PyTorch")


def pytest_collection_modifyitems(config, items):
    """Makes `-k gpu` mean the tests that run on one, and not those that only mention one."""
    if config.option.keyword == "gpu":
        others = {
            item
            for item in items
            if not (item.get_closest_marker("gpu") or item.path.stem.endswith("_gpu"))
        }
        config.hook.pytest_deselected(items=list(others))
        items[:] = [item for item in items if item not in others]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import gemmc

        if not gemmc.has_gpu():
            pytest.skip("needs a Hopper GPU")
        if importlib.util.find_spec("torch") is None:
            pytest.skip("needs PyTorch")


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """`device(function, *arguments, **keywords)` calls with NumPy arrays, or copies of them."""
    import dsl_support

    return dsl_support.on_gpu if request.param == "gpu" else dsl_support.on_emulator


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """Where the runtime is installed: in a wheel's package, or else from the build."""
    from runtime_support import ROOT, run

    import gemmc as g

    if Path(g.__path__[0], "lib/cmake").exists():
        return Path(g.__path__[0])
    build = ROOT / os.environ.get("GEMMC_BUILD_DIR", "build") / "lib/Runtime"
    if not build.exists() or not shutil.which("cmake"):
        pytest.skip("needs the built runtime and CMake")
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", build, "--prefix", folder)
    return folder
