"""Opening and reading files, and replacing one in one step, even where a tenant may have put anything."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def opened(path: Path | str, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def text_of(path: Path) -> str:
    """For a file in sysfs or of udev's, which a device may lack or lose."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def sysfs_entry(number: int) -> Path:
    return Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}")


def replace(directory: Path, name: str, contents: bytes) -> None:
    """Put a file there in one step, through `NAME.new`. A link of either name is not followed."""
    draft = f"{name}.new"
    with opened_directory(directory) as home:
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


def replace_durably(path: Path, contents: bytes) -> None:
    """`replace`, making the directories that are missing. Once it returns, the file survives a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    home = path.parent.resolve()
    replace(home, path.name, contents)
    for directory in (home, *home.parents):
        with opened(directory, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
            os.fsync(descriptor)
        if directory.is_mount():
            break


def attribute(path: str) -> str:
    """A value in sysfs, with a third of the system calls that `Path.read_text` makes."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 4096).decode(errors="replace").strip()
    finally:
        os.close(descriptor)


def number_in(text: str) -> int:
    """The device that the kernel spells `MAJOR:MINOR`."""
    return os.makedev(*map(int, text.split(":")))


def opened_directory(path: Path | str) -> contextlib.AbstractContextManager[int]:
    """A link is not followed."""
    return opened(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
