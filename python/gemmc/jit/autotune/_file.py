"""The tuning file: the winner of each problem on each GPU model."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from ... import compiler
from ..._errors import ArgumentError
from ...compiler import _cache
from ...lang._schedule import Schedule, count_in
from ._space import spelling

FORMAT, VERSION = "gemmc-tuning", 1
# What an entry was tuned for.
_PROBLEM = {"gpu": str, "kernel": str, "space": str, "arguments": dict, "given": dict}
_WINNER = {"constants": dict, "schedule": dict}

Entry = dict[str, Any]


def _problem(entry: Mapping[str, Any]) -> str:
    return spelling([entry[field] for field in _PROBLEM])


def _entries(content: bytes) -> list[Entry]:
    """Raises ValueError with the cause."""
    if not content.strip():
        return []
    document = json.loads(content)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it lacks "format": "{FORMAT}"')
    if (version := document.get("version")) != VERSION:
        raise ValueError(f"it has version {version!r}, and this gemmc reads version {VERSION}")
    entries = document.get("entries")
    if not isinstance(entries, list):
        raise ValueError("`entries` must be a list")
    for number, entry in enumerate(entries, 1):
        for field, kind in (_PROBLEM | _WINNER).items():
            if not isinstance(entry, dict) or not isinstance(entry.get(field), kind):
                needed = "a string" if kind is str else "an object"
                raise ValueError(f"entry {number} needs {needed} as `{field}`")
        try:
            Schedule(**entry["schedule"])
        except (TypeError, ArgumentError) as cause:
            raise ValueError(f"entry {number} has a bad schedule: {cause}") from None
        if "chosen" in entry:
            try:
                chosen = entry["chosen"]
                Schedule(**chosen["schedule"])
                spelling(dict(chosen["constants"]))
                for size in chosen["sizes"]:
                    count_in("size", size, 1, 2**30)
            except (TypeError, KeyError, ValueError) as cause:
                raise ValueError(f"entry {number} has a bad `chosen`: {cause}") from None
    return entries


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    """Keeps processes from losing each other's entries. The lock dies with its process."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


class TuningFile:
    """With no path it is in the cache, where damage costs a new search and not an error."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        if path is not None and not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"`file` must be a path, not {path!r}")
        self._chosen = None if path is None else os.path.abspath(path)

    @property
    def path(self) -> str:
        return self._chosen or os.path.join(_cache.directory(), "tuning.json")

    def read(self) -> list[Entry]:
        try:
            with open(self.path, "rb") as file:
                return _entries(file.read())
        except FileNotFoundError:
            return []
        except (OSError, ValueError, RecursionError) as cause:
            if self._chosen is None:
                return []
            raise ArgumentError(f"cannot read the tuning file {self.path}: {cause}") from None

    def find(self, problem: Mapping[str, Any]) -> Entry | None:
        wanted = _problem(problem)
        return next((entry for entry in reversed(self.read()) if _problem(entry) == wanted), None)

    def store(self, entry: Entry) -> None:
        """Adds or replaces an entry. A file that cannot take it costs a warning, never the call."""
        path = os.path.realpath(self.path)
        partial = f"{path}.{os.urandom(8).hex()}.partial"
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with _locked(os.path.dirname(path)):
                entries = {_problem(kept): kept for kept in [*self.read(), entry]}
                ordered = [entries[problem] for problem in sorted(entries)]
                document = {"format": FORMAT, "version": VERSION, "entries": ordered}
                with open(partial, "x", encoding="ascii") as file:
                    file.write(json.dumps(document, indent=1) + "\n")
                with contextlib.suppress(FileNotFoundError):
                    os.chmod(partial, os.stat(path).st_mode)
                    if not os.access(path, os.W_OK):
                        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
                os.replace(partial, path)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(partial)
            compiler._warn(
                f"gemmc cannot write the tuning file {path} ({error.strerror}), so each process "
                "will tune again"
            )
