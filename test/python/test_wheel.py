"""What the wheel asks of a system, and the licences that it passes on."""

import json
import os
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from runtime_support import ROOT, run

import gemmc as g
from gemmc import _native, doctor
from gemmc.compiler import _tools

CC = os.environ.get("CC", "cc")
MACHINE = platform.machine()
GLIBC = tuple(map(int, platform.libc_ver()[1].split(".")[:2]))


def tag_of(folder, *binaries):
    with zipfile.ZipFile(folder / "a.whl", "w") as wheel:
        wheel.writestr("gemmc/__init__.py", "")
        for binary in binaries:
            wheel.write(binary, f"gemmc/{Path(binary).name}")
    result = run(sys.executable, ROOT / "tools/wheel/platform_tag.py", folder / "a.whl")
    return result.stdout.decode().strip()


def program(folder, source, *flags):
    (folder / "main.c").write_text(source)
    run(CC, folder / "main.c", "-o", folder / "main", *flags)
    return folder / "main"


@pytest.mark.skipif(GLIBC > (2, 36), reason="a newer glibc's headers ask for newer symbols")
@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitizers are a shared library")
@pytest.mark.skipif((ROOT / ".toolchain/mlir").exists(), reason="conda's zstd is a shared library")
def test_the_binaries_need_only_glibc_2_34(prefix, tmp_path):
    tools = map(_tools.find_tool, ["gemm-opt", "gemm-lint"])
    tag = tag_of(tmp_path, *tools, _native.__file__, prefix / "lib/libgemmc.so.1")
    assert tag.startswith("manylinux_2_") and int(tag.split("_")[2]) <= 34


@pytest.mark.parametrize(
    ("name", "version", "tag"),
    [
        ("libm.so.6", "GLIBC_2.99", "manylinux_2_99"),
        ("libm.so.6", "GLIBC_ABI_DT_RELR", "linux"),
        ("libgcc_s.so.1", "GCC_14.0.0", "linux"),
        ("libzstd.so.1", "GLIBC_2.2.5", "linux"),
    ],
)
def test_the_tag_follows_what_a_binary_needs(tmp_path, name, version, tag):
    (tmp_path / "f.c").write_text("int f(void) { return 0; }")
    (tmp_path / "f.map").write_text(f"{version} {{ f; }};")
    names = f"-Wl,-soname,{name},--version-script,{tmp_path}/f.map"
    run(CC, "-shared", "-fPIC", tmp_path / "f.c", "-o", tmp_path / "f.so", names)
    binary = program(tmp_path, "int f(void); int main(void) { return f(); }", tmp_path / "f.so")
    assert tag_of(tmp_path, binary) == f"{tag}_{MACHINE}"


@pytest.mark.parametrize("stub", ["", "int getentropy(void *p, size_t n) { return -1; }"])
def test_arc4random_is_random_with_or_without_getrandom(tmp_path, stub):
    source = f"""
        #include "{ROOT}/cmake/Arc4random.c"
        #include <stdio.h>
        {stub}
        int main(void) {{ for (int i = 0; i < 8; ++i) printf("%u ", arc4random()); }}"""
    binary = program(tmp_path, source)
    assert len({number for _ in range(2) for number in run(binary).stdout.split()}) >= 15


def test_a_program_asks_for_the_major_version_that_it_was_built_with(prefix, tmp_path):
    source = """
        #include <gemmc/gemmc.h>
        int main(void) { return gemmc_api_version() != GEMMC_API_VERSION || GEMMC_API_MAJOR != 1; }
    """
    runtime = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lgemmc"]
    binary = program(tmp_path, source, *runtime)
    run(binary)
    assert b" libgemmc.so.1\n" in run("objdump", "--private-headers", binary).stdout


def notice(*arguments):
    command = [sys.executable, ROOT / "tools/wheel/notice.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_debian_notice_quotes_the_licences_that_it_names(tmp_path):
    llvm = Path("/usr/lib/llvm-22")
    if not (llvm / "lib/libLLVMSupport.a").exists() or not shutil.which("dpkg-query"):
        pytest.skip("needs LLVM from apt")
    files = llvm / "lib/libLLVMSupport.a", llvm / "include/llvm/Support/xxhash.h"
    assert notice(tmp_path / "llvm.txt", *files).returncode == 0
    text = (tmp_path / "llvm.txt").read_text()
    assert "LLVM Exceptions" in text and "END OF TERMS AND CONDITIONS" in text
    assert "Yann Collet" in text and "#include" not in text


def test_a_conda_notice_comes_from_the_package_that_owns_the_file(tmp_path):
    (tmp_path / "conda-meta").mkdir()
    for name in "ab":
        (tmp_path / name / "info/licenses").mkdir(parents=True)
        (tmp_path / name / "info/licenses/LICENSE").write_text(f"terms of {name}")
        record = {"files": [f"lib/{name}.a"], "extracted_package_dir": str(tmp_path / name)}
        (tmp_path / f"conda-meta/{name}.json").write_text(json.dumps(record))
    assert notice(tmp_path / "b.txt", tmp_path / "lib/b.a").returncode == 0
    assert (tmp_path / "b.txt").read_text().endswith("\nterms of b")

    result = notice(tmp_path / "c.txt", tmp_path / "lib/c.a")
    assert result.returncode == 1 and "has a licence for" in result.stderr
    assert not (tmp_path / "c.txt").exists()


@pytest.mark.skipif(not Path(g.__path__[0], "bin").exists(), reason="needs the installed wheel")
def test_the_wheel_holds_the_notices():
    names = {path.stem for path in Path(g.__path__[0], "licenses").iterdir()}
    assert names >= {"llvm", "mlir", "nlohmann-json", "zlib", "zstd"}


def test_the_doctor_reports_each_optional_package(capsys):
    assert doctor.main([]) == 0
    subjects = {line.split()[1] for line in capsys.readouterr().out.splitlines()}
    assert {"torch", "numpy", "ml_dtypes", "safetensors", "transformers"} <= subjects
    assert doctor.__all__ == ["main"]
