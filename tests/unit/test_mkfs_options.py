import pytest
from hypothesis import given
from hypothesis import strategies as st

from csi_driver.errors import InvalidRequest
from csi_driver.host import mkfs_options

ELSEWHERE = {
    "ext4": "-d etc|-l bad|-z undo|-J device=sdb|-J size=4,device=LABEL=x|-O journal_dev|-O a,JOURNAL_DEV|"
    "-E offset=4096|-E stride=1,offset=1|-n|-S|-O FEATURE_I3|-t xfs|-e panic|sdb|-N 5 sdb|-- sdb|-L",
    "xfs": "-p proto|-c options=x|-l logdev=sdb|-l size=1,name=sdb|-r rtdev=sdb|-d name=sdb|-d file=1|-N",
    "btrfs": "-r etc|--rootdir=etc|--root etc|-b 1g|-O list-all|-d raid1|--device-uuid x|sdb",
}


@pytest.mark.parametrize("filesystem", ELSEWHERE)
def test_nothing_leads_mkfs_to_another_file(filesystem):
    for text in ELSEWHERE[filesystem].split("|"):
        with pytest.raises(InvalidRequest, match="mkfsOptions"):
            mkfs_options.parse(text, filesystem)


def test_they_are_split_and_never_expanded():
    options = mkfs_options.parse("-qN500\r\n\t-L '$(x) `y`; z'", "ext4")
    assert mkfs_options.arguments(options) == ["-q", "-N", "500", "-L", "$(x) `y`; z"]


@pytest.mark.parametrize(
    ("text", "words"), [("-L 'x", "split"), ("-q " * 100, "256"), ("-L '\n'", "allowed")]
)
def test_the_cause_is_named(text, words):
    with pytest.raises(InvalidRequest, match=words):
        mkfs_options.check_for_any(text)


def test_a_refusal_speaks_of_the_volume_s_own_filesystem():
    with pytest.raises(InvalidRequest, match="xfs takes") as caught:
        mkfs_options.check_for_any("-z", {"xfs"})
    assert "ext4" not in str(caught.value)


words = st.sampled_from(
    ["-d", "-E", "-J", "-l", "-O", "-r", "size=1", "device=/x", "/x", ",", "=", "--", " "]
)


@given(st.lists(words | st.text(max_size=2), max_size=8), st.sampled_from(list(ELSEWHERE)))
def test_only_a_label_can_hold_a_slash(parts, filesystem):
    try:
        options = mkfs_options.parse("".join(parts), filesystem)
    except InvalidRequest:
        return
    assert not [value for flag, value in options if "/" in value and flag not in ("-L", "--label")]
