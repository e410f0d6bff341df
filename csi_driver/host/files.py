"""Reading a small file, and replacing one in one step, even where a tenant may have put anything."""

import contextlib
import os
from pathlib import Path


def replace(directory: Path, name: str, contents: bytes) -> None:
    """Put a file there in one step, through `NAME.new`. A link of either name is not followed."""
    draft = f"{name}.new"
    home = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=home)
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=home)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file)
            os.rename(draft, name, src_dir_fd=home, dst_dir_fd=home)
        except OSError:
            os.unlink(draft, dir_fd=home)
            raise
    finally:
        os.close(home)


def replace_durably(path: Path, contents: bytes) -> None:
    """`replace`, making the directories that are missing. Once it returns, the file survives a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    home = path.parent.resolve()
    replace(home, path.name, contents)
    for directory in (home, *home.parents):
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        if directory.is_mount():
            break


def attribute(path: str) -> str:
    """A value in sysfs, with a third of the system calls that `Path.read_text` makes."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 4096).decode(errors="replace").strip()
    finally:
        os.close(descriptor)
