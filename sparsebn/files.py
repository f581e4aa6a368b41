"""Writing a file whole or not at all."""

import errno
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

PathLike = str | os.PathLike[str]


def as_path(path: PathLike, role: str = "path") -> Path:
    """`path` as a Path, or a TypeError about the argument called `role`."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{role} must be a str or a Path, not {type(path).__name__}")
    return Path(path)


def check_writable(path: PathLike, overwrite: bool) -> None:
    """Refuse a target that `replacing` would refuse, before any work is spent on its content."""
    target, name = as_path(path), os.fspath(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "There is no folder for the file", name)
    if not target.exists():
        return
    if not target.is_file():
        raise FileExistsError(errno.EEXIST, "A folder or a device has the file's name", name)
    if not overwrite:
        raise FileExistsError(errno.EEXIST, "The file exists, and overwrite=True is not set", name)
    if not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only", name)
    if os.name == "nt" and _is_held(target.resolve()):
        cause = "The file is open in a program, or may not be replaced"
        raise PermissionError(errno.EACCES, cause, name)


def _is_held(file: Path) -> bool:
    """Windows replaces no file that is open, and will not even give it the name that it has."""
    try:
        file.rename(file)
    except PermissionError:
        return True
    return False


@contextmanager
def replacing(path: PathLike, *, overwrite: bool) -> Iterator[IO[bytes]]:
    """A new, seekable file that takes the name `path` once it is complete. Leave it open.

    A file that it replaces passes on its permissions. A symbolic link is written through.
    """
    check_writable(path, overwrite)
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".sparsebn-{secrets.token_hex(6)}.tmp")
    try:
        with _removed_afterwards(draft):
            with draft.open("x+b") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            check_writable(path, overwrite)  # Another program may have made it meanwhile.
            draft.replace(target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(draft)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


@contextmanager
def _removed_afterwards(draft: Path) -> Iterator[None]:
    """Also after SIGTERM, which by default ends Python without running any `finally`."""
    terminated = False

    def unwind(*_: object) -> None:
        nonlocal terminated
        terminated = True
        raise SystemExit(128 + signal.SIGTERM)

    may_handle = threading.current_thread() is threading.main_thread()
    handles = may_handle and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    try:
        if handles:
            signal.signal(signal.SIGTERM, unwind)
        yield
    finally:
        if handles:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        draft.unlink(missing_ok=True)
        if terminated:
            signal.raise_signal(signal.SIGTERM)
