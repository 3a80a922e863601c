"""The compile cache on disk: one checksummed file for each entry.

An entry appears by rename, so readers see all of it or none. Of the processes that miss together,
one compiles and the others wait. Their lock only saves work: it dies with its holder, and whoever
cannot get it, or tires of waiting, compiles the same bytes.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping

VERSION = 1
_MAGIC = b"gemmc-cache %d\n" % VERSION
_DIGEST_BYTES = hashlib.sha256().digest_size
_ABANDONED_AFTER_SECONDS = 3600
# Longer than nearly any compilation. It bounds the wait for a holder that has been stopped.
_PATIENCE_SECONDS = 30.0
_POLL_SECONDS = 0.005

_unwritable: set[str] = set()


def directory() -> str:
    root = os.environ.get("GEMMC_CACHE_DIR")
    if not root:
        base = os.environ.get("XDG_CACHE_HOME", "")
        root = os.path.join(
            base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "gemmc"
        )
    return os.path.join(root, f"v{VERSION}")


def key(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _digest(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def read(key: str) -> dict[str, bytes] | None:
    """The files stored under `key`, or None if the entry is missing or damaged."""
    try:
        with open(os.path.join(directory(), key), "rb") as entry:
            magic, digest, body = entry.read(len(_MAGIC)), entry.read(_DIGEST_BYTES), entry.read()
    except OSError:
        return None
    if magic != _MAGIC or digest != _digest(key, body):
        return None
    index, _, contents = body.partition(b"\n")
    files, start = {}, 0
    for name, size in json.loads(index).items():
        files[name] = contents[start : start + size]
        start += size
    return files


def write(key: str, files: Mapping[str, bytes]) -> None:
    """Stores `files`. A folder that cannot take them costs a warning, never the call."""
    index = json.dumps({name: len(content) for name, content in files.items()})
    body = b"".join([index.encode(), b"\n", *files.values()])
    folder = directory()
    staging = os.path.join(folder, "partial")
    partial = os.path.join(staging, os.urandom(16).hex())
    try:
        os.makedirs(staging, exist_ok=True)
        with open(partial, "xb") as entry:
            entry.write(_MAGIC + _digest(key, body) + body)
        os.replace(partial, os.path.join(folder, key))
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        if folder not in _unwritable:
            _unwritable.add(folder)
            warnings.warn(
                f"gemmc cannot write to its cache in {folder} ({error.strerror}), so each process "
                "will compile again; set GEMMC_CACHE_DIR to a writable folder",
                stacklevel=2,
            )
    else:
        _remove_abandoned(staging)


def fetch(key: str, make: Callable[[], dict[str, bytes]]) -> dict[str, bytes]:
    """The files stored under `key`, which `make` gives if no other process or thread has."""
    if (files := read(key)) is None:
        with _turn(key):
            if (files := read(key)) is None:
                write(key, files := make())
    return files


@contextlib.contextmanager
def _turn(key: str) -> Iterator[None]:
    """Enters at once if nobody is making this entry, and otherwise when they have finished."""
    path = os.path.join(directory(), "partial", f"{key}.lock")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            stack.callback(os.close, lock)
            if _try_lock(lock, fcntl.LOCK_EX):
                stack.callback(_release, lock, path)
            else:
                # A shared lock, so that if the holder fails the others do not then queue to fail.
                deadline = time.monotonic() + _PATIENCE_SECONDS
                while not _try_lock(lock, fcntl.LOCK_SH) and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
        yield


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _release(descriptor: int, path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
    # Closing is not enough if another thread has forked meanwhile.
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def _remove_abandoned(staging: str) -> None:
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(staging)):
            if time.time() - entry.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                os.unlink(entry.path)
