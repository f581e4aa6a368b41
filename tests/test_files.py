import os
import signal
import subprocess
import sys
from contextlib import ExitStack, nullcontext

import pytest

from sparsebn.files import replacing
from tests.support import ROOT, WINDOWS

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and signals")


def test_a_file_is_replaced_only_when_asked(tmp_path):
    (path := tmp_path / "tile").write_bytes(b"old")
    with pytest.raises(FileExistsError, match="overwrite=True"), replacing(path, overwrite=False):
        pytest.fail("the content was made for nothing")
    with replacing(path, overwrite=True) as file:
        file.write(b"new")
        assert path.read_bytes() == b"old"
    assert (os.listdir(tmp_path), path.read_bytes()) == (["tile"], b"new")


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    with pytest.raises(FileExistsError), replacing(path := tmp_path / "tile", overwrite=False):
        path.write_bytes(b"theirs")
    assert (os.listdir(tmp_path), path.read_bytes()) == (["tile"], b"theirs")


@pytest.mark.parametrize("opened", ["before", "meanwhile"])
def test_an_open_file_is_replaced_or_named_as_the_cause(tmp_path, opened):
    (path := tmp_path / "tile").write_bytes(b"old")
    refused = pytest.raises(PermissionError, match=r"is open.*tile") if WINDOWS else nullcontext()
    with ExitStack() as readers, refused:
        if opened == "before":
            readers.enter_context(path.open("rb"))
        with replacing(path, overwrite=True) as file:
            assert not WINDOWS or opened == "meanwhile", "the content was made for nothing"
            readers.enter_context(path.open("rb"))
            file.write(b"new")
    assert (os.listdir(tmp_path), path.read_bytes()) == (["tile"], b"old" if WINDOWS else b"new")


@posix_only
def test_links_and_permissions_are_kept(tmp_path):
    (path := tmp_path / "tile").touch()
    path.chmod(0o640)
    (link := tmp_path / "latest").symlink_to(path)
    with replacing(link, overwrite=True) as file:
        file.write(b"new")
    assert (link.is_symlink(), path.read_bytes()) == (True, b"new")
    assert path.stat().st_mode & 0o777 == 0o640
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@posix_only
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with pytest.raises(FileExistsError, match="device"), replacing(path, overwrite=True):
        pass
    assert path.is_fifo()


@posix_only
def test_sigterm_still_ends_the_process_and_leaves_no_draft(tmp_path):
    script = """if True:
        import signal, sys
        from sparsebn.files import replacing
        with replacing(sys.argv[1], overwrite=False):
            signal.raise_signal(signal.SIGTERM)
    """
    job = subprocess.run([sys.executable, "-c", script, tmp_path / "tile"], cwd=ROOT)
    assert (job.returncode, os.listdir(tmp_path)) == (-signal.SIGTERM, [])
