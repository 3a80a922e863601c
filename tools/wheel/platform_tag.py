"""Prints the platform tag that a wheel's binaries earn, from what they ask of the system."""

import argparse
import platform
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

# Every manylinux system from this glibc on has these libraries, and this version of libgcc.
_OLDEST_GLIBC = (2, 28)
_NEWEST_LIBGCC = (7, 0, 0)
_SYSTEM_LIBRARY = re.compile(r"(libc|libm|libdl|librt|libpthread|libgcc_s|ld-linux[\w-]*)\.so\.\d")


class NotPortable(Exception):
    """A binary needs something that a manylinux system may lack."""


def glibc_needed(binary: Path) -> tuple[int, ...]:
    headers = subprocess.run(
        ["objdump", "--private-headers", binary], capture_output=True, text=True, check=True
    ).stdout
    for library in re.findall(r"^ +NEEDED +(\S+)", headers, re.MULTILINE):
        if not _SYSTEM_LIBRARY.fullmatch(library):
            raise NotPortable(f"{binary.name} needs {library}")
    needed: tuple[int, ...] = _OLDEST_GLIBC
    for name in re.findall(r"^ +0x\w+ 0x\w+ \d+ (\S+)$", headers, re.MULTILINE):
        family, _, number = name.partition("_")
        version = tuple(int(part) for part in number.split(".") if part.isdigit())
        if family == "GLIBC" and version:
            needed = max(needed, version[:2])
        elif not (family == "GCC" and version <= _NEWEST_LIBGCC):
            raise NotPortable(f"{binary.name} needs {name}")
    return needed


def _binaries(wheel: Path, scratch: str) -> Iterable[Path]:
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.namelist():
            if archive.read(member).startswith(b"\x7fELF"):
                yield Path(archive.extract(member, scratch))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    wheel = parser.parse_args().wheel
    try:
        with tempfile.TemporaryDirectory() as scratch:
            major, minor = max(map(glibc_needed, _binaries(wheel, scratch)))
        print(f"manylinux_{major}_{minor}_{platform.machine()}")
    except NotPortable as cause:
        print(f"warning: the wheel is only for this machine, as {cause}", file=sys.stderr)
        print(f"linux_{platform.machine()}")


if __name__ == "__main__":
    main()
