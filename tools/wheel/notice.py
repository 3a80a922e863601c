"""Writes the licence of a library, as the Debian or conda package that installed it gives it."""

import argparse
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

_COMMON = Path("/usr/share/common-licenses")


def _from_debian(file: Path) -> list[Path]:
    if not shutil.which("dpkg-query"):
        return []
    owners = subprocess.run(["dpkg-query", "--search", file], capture_output=True, text=True).stdout
    notice = Path("/usr/share/doc", re.split("[:,]", owners)[0], "copyright")
    if not owners or not notice.is_file():
        return []
    # Debian refers to the commonest licences instead of quoting them.
    text = notice.read_text(encoding="utf-8")
    names = set(re.findall(rf"{_COMMON}/([\w.-]*\w)", text))
    if "Regents of the University of California" in text:
        names.add("BSD")
    return [notice, *sorted({(_COMMON / name).resolve() for name in names})]


def _from_conda(file: Path) -> list[Path]:
    for prefix in file.parents:
        for record in prefix.glob("conda-meta/*.json"):
            package = json.loads(record.read_bytes())
            if str(file.relative_to(prefix)) in package["files"]:
                folder = Path(package["extracted_package_dir"], "info/licenses")
                return sorted(path for path in folder.rglob("*") if path.is_file())
    return []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("file", type=Path, help="any file of the library")
    parser.add_argument("headers", type=Path, nargs="*", help="that open with further notices")
    options = parser.parse_args()

    file = options.file.resolve()
    licences = _from_conda(file) or _from_debian(file)
    if not licences:
        sys.exit(f"no Debian or conda package has a licence for {file}")
    parts = [(path.name, path.read_bytes()) for path in licences]
    parts += [(path.name, path.read_bytes().split(b"\n#")[0]) for path in options.headers]
    options.output.write_bytes(
        b"\n".join(f"======== {name} ========\n\n".encode() + text for name, text in parts)
    )


if __name__ == "__main__":
    main()
