"Atomic writes: permissions, error messages and the removal of stale staging directories."

import errno
import os
import resource
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from wvit.errors import WriteError
from wvit.files import (
    create_directory_atomically,
    create_staging_directory,
    write_atomically,
    write_text_atomically,
)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@contextmanager
def limit_file_size(byte_count):
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444], ids=oct)
def test_overwrite_preserves_mode(mode):
    path = Path("out.csv")
    path.touch()
    path.chmod(mode)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        assert get_mode(temporary_path) == 0o600
    assert path.read_text() == "new"
    assert get_mode(path) == mode


def test_new_file_mode_follows_umask():
    Path("expected").touch()
    write_text_atomically(Path("actual"), "new")
    assert get_mode(Path("actual")) == get_mode(Path("expected"))


def test_failed_write_names_destination_and_keeps_old_content():
    write_text_atomically(path := Path("out.csv"), "old")
    with pytest.raises(WriteError, match=r"^Cannot write out\.csv: ") as error, limit_file_size(10):
        write_text_atomically(path, 100 * "x")
    assert error.value.errno == errno.EFBIG
    assert list(Path().iterdir()) == [path]
    assert path.read_text() == "old"


def test_failed_nested_write_names_output_directory():
    with (
        pytest.raises(WriteError, match=r"^Cannot write model: "),
        limit_file_size(10),
        create_directory_atomically(Path("model"), "model.json") as staging_directory,
    ):
        write_text_atomically(staging_directory / "model.json", 100 * "x")
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("path", ["file/out.csv", "file/parent/out.csv", "directory"])
def test_invalid_destination_is_named(path):
    Path("file").touch()
    Path("directory").mkdir()
    with pytest.raises(WriteError, match=f"^Cannot write {path}: "):
        write_text_atomically(Path(path), "text")


def test_read_error_is_not_reported_as_write_error():
    with pytest.raises(FileNotFoundError, match=r"input\.txt"), write_atomically(Path("out.csv")):
        Path("input.txt").read_text()


def test_only_stale_staging_directories_are_removed():
    code = """
import os, pathlib, wvit.files
with wvit.files.write_atomically(pathlib.Path("out.csv")):
    os._exit(9)
"""
    subprocess.run([sys.executable, "-c", code], check=False)
    (killed_directory,) = Path().glob(".*")
    (user_file := Path(".user.partial")).touch()
    (remote_directory := Path(f".{'1' * 32}-00000000-1.partial")).mkdir()
    with create_staging_directory(Path()) as active_directory:
        write_text_atomically(Path("out.csv"), "text")
        assert not killed_directory.exists()
        assert set(Path().glob(".*")) == {active_directory, remote_directory, user_file}
    os.utime(remote_directory, (0, 0))
    write_text_atomically(Path("out.csv"), "text")
    assert list(Path().glob(".*")) == [user_file]
