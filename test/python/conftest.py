"""Runs one set of tests on the emulator and on a GPU, and lets many workers share a machine."""

import fcntl
import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
os.environ["GEMMC_VERIFY_EACH"] = "1"

if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    # Otherwise NumPy, PyTorch and Inductor each start a thread for every core, in every worker.
    for variable in ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        os.environ.setdefault(variable, str(max(len(os.sched_getaffinity(0)) // int(workers), 1)))


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a Hopper GPU and PyTorch")
    config.addinivalue_line("markers", "alone: runs last, while no other worker uses the GPU")


def needs_gpu(item):
    return bool(item.get_closest_marker("gpu") or item.path.stem.endswith("_gpu"))


def pytest_collection_modifyitems(config, items):
    """Makes `-k gpu` mean the tests that run on one, and not those that only mention one."""
    if config.option.keyword == "gpu":
        others = {item for item in items if not needs_gpu(item)}
        config.hook.pytest_deselected(items=list(others))
        items[:] = [item for item in items if item not in others]
    items.sort(key=lambda item: item.get_closest_marker("alone") is not None)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Workers share the GPU through a lock. Waiting for it is outside a test's time limit."""
    if "PYTEST_XDIST_WORKER" not in os.environ or not needs_gpu(item):
        return (yield)
    # Each worker's temporary folder lies in that of the whole run.
    with open(Path(item.config.option.basetemp).parent / "gpu.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH)
        try:
            return (yield)
        finally:
            # A process that the test forked may keep the file open.
            fcntl.flock(lock, fcntl.LOCK_UN)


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
