"""Keeps compiled code on disk, one file for each key.

A key covers all that its code depends on, so a file is never updated, and any number of processes,
versions and machines can share a folder. Whatever goes wrong here costs only a compilation.
"""

import hashlib
import os
import time
import uuid
from contextlib import suppress
from pathlib import Path

import numba

_SUFFIX = ".kernel"
_MAX_BYTES = 256 << 20
_DAY = 24 * 3600
_MAX_IDLE_SECONDS = 30 * _DAY


def read_entry(key: str) -> bytes | None:
    """What was stored under `key`, if it is still intact."""
    for folder in _folders():
        path = folder / f"{key}{_SUFFIX}"
        try:
            checksum, _, content = path.read_bytes().partition(b"\n")
        except OSError:
            continue
        if checksum == _checksum(key, content):
            with suppress(OSError):
                if path.stat().st_mtime < time.time() - _DAY:
                    os.utime(path)  # The date tells `_prune` that it is in use.
            return content
    return None


def write_entry(key: str, content: bytes) -> None:
    """Store `content` in the first folder that will take it, if any."""
    for folder in _folders():
        draft = folder / f"{uuid.uuid4().hex}{_SUFFIX}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _prune(folder)
            draft.write_bytes(_checksum(key, content) + b"\n" + content)
            draft.replace(folder / f"{key}{_SUFFIX}")
            return
        except OSError:
            with suppress(OSError):
                draft.unlink()


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).hexdigest().encode()


def _folders() -> list[Path]:
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, "sparsebn")]
    personal = os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME")
    home = Path(personal or os.path.expanduser("~/.cache"), "sparsebn")
    # A user without a home keeps the "~", which must not become a folder.
    return [Path(__file__).with_name("__pycache__"), *([home] if home.is_absolute() else [])]


def _prune(folder: Path) -> None:
    """Delete the entries that have long been idle, and the oldest of those past the size limit."""
    entries = []
    for path in folder.glob(f"*{_SUFFIX}"):
        with suppress(OSError):  # Another process may be pruning too.
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    total = 0
    for used, size, path in sorted(entries, reverse=True):
        total += size
        if total > _MAX_BYTES or used < time.time() - _MAX_IDLE_SECONDS:
            with suppress(OSError):
                path.unlink()
