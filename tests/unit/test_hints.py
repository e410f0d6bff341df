import pytest
from hypothesis import given
from hypothesis import strategies as st

from csi_driver.capacity.hints import MAX_BYTES, MAX_WORDS, Hint, Hints, is_within
from csi_driver.errors import InvalidRequest


def test_words_keep_their_order_and_may_repeat_a_key():
    hints = Hints.parse(" group=kafka\t+apart=@kafka apart=@zk\r\n+group=b apart=@zk diskTag=a=b")
    assert str(hints) == "group=kafka +apart=@kafka apart=@zk +group=b diskTag=a=b"
    assert list(hints.required) == [Hint("apart", "@kafka", True)]
    assert hints.names == {"@kafka", "@b"}


@pytest.mark.parametrize("word", ["colour=red", "near", "near=", "near=@", "group=@a", "location=a..b", "é"])
def test_what_is_not_understood_is_ignored_unless_required(word):
    assert not Hints.parse(word)
    with pytest.raises(InvalidRequest, match="not understood"):
        Hints.parse(f"+{word}")


@pytest.mark.parametrize("text", ["a" * (MAX_BYTES + 1), "a " * (MAX_WORDS + 1)])
def test_limits(text):
    with pytest.raises(InvalidRequest, match="more than"):
        Hints.parse(text)


@given(st.lists(st.from_regex(r"\+?(group|near|apart|diskTag|location)=[a-z][a-z0-9]{0,8}", fullmatch=True)))
def test_the_text_reads_back(words):
    hints = Hints.parse(" ".join(words[:MAX_WORDS]))
    assert Hints.parse(str(hints)) == hints


def test_locations_nest_by_whole_labels():
    assert is_within("rack7.dc1.example", "DC1.example")
    assert is_within("dc1.example", "dc1.example")
    assert not is_within("adc1.example", "dc1.example")
    assert not is_within("dc1.example", "rack7.dc1.example")
    assert not is_within("", "example")
