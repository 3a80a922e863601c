"""Running gemm-opt, and the disk cache. A script stands in for the tool and counts its runs."""

import contextlib
import json
import os
import re
import resource
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from runtime_support import STUB_DRIVER, run_python

from gemmc import compiler, runtime
from gemmc._errors import CompileError, Error, Refusal
from gemmc.compiler import _cache, _tools

# The source is a shell command, so each test says how the compiler behaves.
FAKE_COMPILER = """#!/bin/sh
echo run >> "$0.runs"
source=$(cat "$1") folder=$4
eval "$source"
shift 4
echo "$source" > "$folder/kernel.ptx"
echo "{}" > "$folder/plan.json"
echo "$@" > "$folder/explain.txt"
case "$*" in *--no-cubin*) ;; *) printf '\\377\\n\\000' > "$folder/kernel.cubin" ;; esac
"""


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


def write_ptxas(path, release):
    return write_program(path, f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V'\n")


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("GEMMC_OPT", write_program(tmp_path / "a b;c/gemm-opt", FAKE_COMPILER))
    monkeypatch.setenv("GEMMC_PTXAS", write_ptxas(tmp_path / "ptxas", "13.0"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    log = Path(os.environ["GEMMC_OPT"] + ".runs")
    log.touch()
    return lambda: len(log.read_text().split())


def entries():
    return [path for path in Path(_cache.directory()).iterdir() if path.is_file()]


def test_a_hit_runs_nothing(runs):
    bundle = compiler.compile_source("true", target="h20", max_shared_memory=1024)
    options = f"--target=h20 --max-shared-memory=1024 --ptxas={os.environ['GEMMC_PTXAS']}\n"
    assert bundle == ("true\n", "{}\n", options, b"\xff\n\0")
    assert compiler.compile_source("true", target="h20", max_shared_memory=1024) == bundle
    assert runs() == 1


def test_text_options_and_tools_are_all_in_the_key(runs):
    compiler.compile_source("true")
    compiler.compile_source("true ")
    compiler.compile_source("true", target="h200")
    compiler.compile_source("true", max_shared_memory=1)
    compiler.compile_source("true", cubin=False)
    for tool in ("GEMMC_OPT", "GEMMC_PTXAS"):
        os.utime(os.environ[tool], (1, 1))
        compiler.compile_source("true")
    assert runs() == 7


def test_no_cubin_for_the_emulator_or_without_ptxas(monkeypatch):
    assert compiler.compile_for("true", runtime.EMULATOR).cubin is None
    monkeypatch.setenv("GEMMC_PTXAS", "driver")
    assert compiler.compile_source("true").cubin is None


def test_warnings_repeat_on_a_hit_and_point_at_the_caller(runs):
    first, second = "k.py:1:2: warning: slow\n  x = y\nk.py:3:1: note: here", "warning: odd"
    source = f"echo '{first}\n{second}' >&2"
    for _ in range(2):
        with pytest.warns(UserWarning) as caught:
            compiler.compile_source(source)
        assert [str(warning.message) for warning in caught] == [first, second]
        assert caught[0].filename == __file__
    assert runs() == 1


@pytest.mark.parametrize("refusal", [Refusal("registers", 240, 232, ""), None])
def test_only_refusals_are_remembered(runs, refusal):
    source = "echo 'k.py:1:2: error: it spills' >&2; exit 1"
    if refusal:
        source = f"echo '{json.dumps(refusal._asdict())}' > $folder/refusal.json; {source}"
    for _ in range(2):
        with pytest.raises(CompileError, match=r"^k\.py:1:2: error: it spills$") as caught:
            compiler.compile_source(source)
        assert caught.value._refusal == refusal
    assert runs() == (1 if refusal else 2)


@pytest.mark.parametrize(
    ("source", "status"),
    [("kill -KILL $$", 137), ("echo 'LLVM ERROR: x' >&2; exit 1", 1), ("exit 0", 0)],
)
def test_a_crash_leaves_a_reproducer(source, status, runs):
    with pytest.raises(CompileError, match="gemm-opt crashed") as caught:
        compiler.compile_source(source)
    command = re.search(r"run: (.*)", str(caught.value))[1]
    assert subprocess.run(command, shell=True, capture_output=True).returncode == status
    assert runs() == 2


def test_a_damaged_entry_is_rebuilt(runs):
    bundle = compiler.compile_source("true")
    (entry,) = entries()
    whole = entry.read_bytes()
    compiler.compile_source("true; true")
    (other,) = set(entries()) - {entry}
    damages = [b"", whole[:20], whole[:-1], whole[:-1] + b"x", whole + b"x", other.read_bytes()]
    for damaged in damages:
        entry.write_bytes(damaged)
        assert compiler.compile_source("true") == bundle
        assert entry.read_bytes() == whole
    assert runs() == 2 + len(damages)


def test_processes_and_threads_share_a_cold_cache(runs):
    code = """
        from gemmc import compiler
        print([compiler.compile_source(f": {i}").ptx for i in range(4)])
    """
    processes = [run_python(code, PYTHONWARNINGS="error") for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda i: compiler.compile_source(f": {i % 4}").ptx, range(32)))
    expected = [f": {i}\n" for i in range(4)]
    assert texts == expected * 8
    assert [process.communicate() for process in processes] == [(f"{expected}\n", "")] * 8
    assert (len(entries()), runs(), partial_files()) == (4, 4, [])


@contextlib.contextmanager
def another_process_compiling(tmp_path):
    """Yields a source, and a process that is stuck in compiling it. Later runs do not stick."""
    source = f"mkdir {tmp_path}/first 2>/dev/null && cat {tmp_path}/gate"
    os.mkfifo(tmp_path / "gate")
    process = run_python(f"from gemmc import compiler; compiler.compile_source({source!r})")
    with process, open(tmp_path / "gate", "w"):
        yield source, process


def test_a_worker_that_is_killed_while_it_compiles_holds_nobody_up(tmp_path, monkeypatch):
    monkeypatch.setattr(_cache, "_PATIENCE_SECONDS", 1e9)
    with another_process_compiling(tmp_path) as (source, process), ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(compiler.compile_source, source)
        process.kill()
        assert waiting.result().ptx == f"{source}\n"


def test_a_worker_that_is_stuck_is_not_waited_for_forever(tmp_path, monkeypatch, runs):
    monkeypatch.setattr(_cache, "_PATIENCE_SECONDS", 0.05)
    with another_process_compiling(tmp_path) as (source, _):
        assert (compiler.compile_source(source).ptx, runs()) == (f"{source}\n", 2)


def test_an_unwritable_folder_costs_one_warning(tmp_path, monkeypatch):
    # Permissions do not stop root, but a file in the folder's place does.
    (tmp_path / "file").touch()
    monkeypatch.setenv("GEMMC_CACHE_DIR", str(tmp_path / "file/cache"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [compiler.compile_source("true").ptx for _ in range(2)] == ["true\n"] * 2
    assert ["cannot write to its cache" in str(warning.message) for warning in caught] == [True]


def write_past_the_file_size_limit(disposition):
    code = f"""
        import resource, signal
        from gemmc.compiler import _cache
        signal.signal(signal.SIGXFSZ, signal.{disposition})
        resource.setrlimit({resource.RLIMIT_CORE}, (0, 0))
        resource.setrlimit({resource.RLIMIT_FSIZE}, (1000, 1000))
        _cache.write("key", {{"file": bytes(2000)}})
    """
    process = run_python(code)
    return process.communicate()[1], process.returncode


def partial_files():
    return list(Path(_cache.directory(), "partial").iterdir())


def test_a_full_folder_is_left_clean():
    stderr, status = write_past_the_file_size_limit("SIG_IGN")
    assert "cannot write to its cache" in stderr
    assert (status, entries(), partial_files()) == (0, [], [])


def test_a_kill_in_mid_write_leaves_no_entry_and_is_swept_up():
    assert write_past_the_file_size_limit("SIG_DFL")[1] == -signal.SIGXFSZ
    assert _cache.read("key") is None
    (abandoned,) = partial_files()
    _cache.write("key", {"file": b"whole"})
    assert (_cache.read("key"), partial_files()) == ({"file": b"whole"}, [abandoned])
    os.utime(abandoned, (1, 1))
    _cache.write("key", {"file": b"whole"})
    assert partial_files() == []


def test_the_cache_follows_xdg(monkeypatch):
    monkeypatch.delenv("GEMMC_CACHE_DIR")
    monkeypatch.setenv("HOME", "/home/user")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert _cache.directory() == "/xdg/gemmc/v1"
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert _cache.directory() == "/home/user/.cache/gemmc/v1"


def test_an_old_ptxas_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.delenv("GEMMC_PTXAS")
    write_ptxas(tmp_path / "old/bin/ptxas", "12.4")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "old"))
    monkeypatch.setenv("CUDA_PATH", str(tmp_path / "new"))
    assert _tools.find_ptxas() != (str(tmp_path / "old/bin/ptxas"), (12, 4))
    new = write_ptxas(tmp_path / "new/bin/ptxas", "12.10")
    assert _tools.find_ptxas() == (new, (12, 10))


@pytest.mark.skipif(not (STUB_DRIVER / "libcuda.so.1").exists(), reason="needs the stub driver")
@pytest.mark.parametrize(
    ("driver", "releases", "status", "finding"),
    [
        (13000, ["13.2", "12.9"], "ok", "(CUDA 13.2)"),
        (12040, ["13.0", "12.9"], "ok", "(CUDA 12.9)"),
        (12080, ["13.0"], "note", "too new for the driver (CUDA 12.8), so the driver compiles"),
        (12040, ["13.0"], "error", "update the driver, or pip install nvidia-cuda-nvcc-cu12"),
        (12040, [], "error", "none, and the driver is too old"),
    ],
)
def test_ptxas_is_chosen_for_the_driver(tmp_path, driver, releases, status, finding):
    candidates = [write_ptxas(tmp_path / release / "ptxas", release) for release in releases]
    code = f"""
        from gemmc import doctor
        doctor._tools._ptxas_candidates = lambda: {candidates}
        doctor.main([])
    """
    settings = {"GEMMC_PTXAS": "", "LD_LIBRARY_PATH": str(STUB_DRIVER), "STUB_VERSION": str(driver)}
    report = run_python(code, **settings).communicate()[0]
    (line,) = re.findall(r"^\w+ +ptxas .*", report, re.MULTILINE)
    assert line.startswith(status) and finding in line


@pytest.mark.parametrize("variable", ["GEMMC_OPT", "GEMMC_PTXAS"])
def test_a_wrong_tool_is_named(variable, monkeypatch):
    monkeypatch.setenv(variable, "/nowhere")
    with pytest.raises(Error, match=f"{variable} is '/nowhere'"):
        compiler.compile_source("true")
    doctor = subprocess.run([sys.executable, "-m", "gemmc.doctor"], capture_output=True, text=True)
    assert doctor.returncode == 1
    assert f"{variable} is '/nowhere'" in doctor.stdout
