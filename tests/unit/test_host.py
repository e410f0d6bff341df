import pytest

from csi_driver.errors import InvalidRequest, ProgramFailed, Unavailable, WrongState
from csi_driver.host import options, programs
from csi_driver.host.filesystems import xfs_concurrency_off, xfs_features_off
from csi_driver.host.mounts import options_of
from csi_driver.host.options import HostOptions

runners = pytest.mark.parametrize("run", [programs.run, programs.run_hot])


@runners
def test_arguments_stay_text(run):
    assert run("printf", "%s|", "a b", "$(true)", "*", "") == "a b|$(true)|*||"


@runners
def test_a_failure_gives_the_message_and_not_the_arguments(run):
    with pytest.raises(ProgramFailed, match=r"^sh ended with status 3: no good$"):
        run("sh", "-c", "cat; echo no good >&2; exit 3")
    with pytest.raises(WrongState, match="not installed"):
        run("no-such-program")


@runners
def test_a_program_that_overruns_is_killed(run):
    with options.using(HostOptions(command_timeout=0.2)), pytest.raises(Unavailable, match="did not end"):
        run("sh", "-c", f"sleep 1000; echo {run.__name__}")


def test_mount_flags_split_outside_quotes():
    assert options_of(['ro,context="a,b"', "noatime"]) == ("ro", 'context="a,b"', "noatime")
    for flags in (['context="a'], ["a\nb"], ["remount"], ["X-mount.subdir=a"]):
        with pytest.raises(InvalidRequest):
            options_of(flags)


def test_xfs_features_are_those_of_both_mkfs_and_the_kernel():
    usage = "Usage: [-m bigtime=0|1] [-i nrext64=0|1,exchange=0|1] [-n parent=0|1]"
    assert xfs_features_off("6.18.2", usage) == []
    assert xfs_features_off("5.15.0-91-generic", usage)[1::2] == ["nrext64=0", "exchange=0", "parent=0"]
    assert xfs_features_off("5.4.0", "Usage: [-m bigtime=0|1]") == ["-m", "bigtime=0"]


def test_xfs_concurrency_is_off_where_mkfs_knows_it_and_the_options_leave_it_open():
    usage = "Usage: [-d concurrency=num] [-l concurrency=num]"
    assert xfs_concurrency_off("Usage: [-d agcount=n]", []) == []
    assert xfs_concurrency_off(usage, [("-i", "size=512")]) == ["-d", "concurrency=0", "-l", "concurrency=0"]
    assert xfs_concurrency_off(usage, [("-d", "su=64k,agcount=8")]) == ["-l", "concurrency=0"]
    assert xfs_concurrency_off(usage, [("-l", "concurrency=4")]) == ["-d", "concurrency=0"]
