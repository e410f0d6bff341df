from hypothesis import given
from hypothesis import strategies as st

from csi_driver.host.free_blocks import MIN_GRAIN_BYTES, FreeMap

BLOCKS_A_GRAIN = 4
BLOCK = MIN_GRAIN_BYTES // BLOCKS_A_GRAIN


def blocks_in(spans):
    return [offset // BLOCK for span in spans for offset in span[::BLOCK]]


@given(st.lists(st.booleans(), min_size=1, max_size=60), st.integers(0, 60), st.integers(0, 9))
def test_only_whole_free_grains_are_left_out(used, start, behind):
    used = [True, *used]
    free = FreeMap(len(used) * BLOCK)
    for block in (number for number, each in enumerate(used) if not each):
        free.add(block * BLOCK, (block + 1) * BLOCK)
    start, end = min(start, len(used)), len(used) + behind

    def is_left_out(block):
        first = block - block % BLOCKS_A_GRAIN
        return used[first : first + BLOCKS_A_GRAIN] == [False] * BLOCKS_A_GRAIN

    assert blocks_in(free.free(start * BLOCK)) == list(filter(is_left_out, range(start, end)))
    rest = [block for block in range(start, end) if not is_left_out(block)]
    assert blocks_in(free.rest(start * BLOCK, end * BLOCK)) == rest
