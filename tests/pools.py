"""Worked pools and class settings, shared by the tests of the model and those of real LVM."""

MIB = 1 << 20
GIB = 1 << 30
EXTENT = 4 * MIB

LINEAR = {"type": "linear"}
MIRROR = {"type": "raid1", "copies": 2}
THIN = {"type": "thin", "pool": "pool"}


def striped(kind, stripes):
    return {"type": kind, "stripes": stripes}


THICK_LAYOUTS = [
    LINEAR,
    MIRROR,
    {"type": "raid1", "copies": 3},
    striped("striped", 2),
    striped("striped", 3),
    striped("raid5", 2),
    striped("raid10", 2),
    striped("raid6", 3),
]

# Layout, disks, maxVolumes, the most that LVM can hold, and the total after the hold-back. In extents.
WORKED = [
    (LINEAR, [30, 12, 7], 4, 49, 49),
    (striped("striped", 2), [13, 50], 4, 26, 26),
    (striped("striped", 2), [20, 20, 20], 3, 40, 40),
    (striped("striped", 3), [20, 12, 9, 25], 3, 60, 60),
    (MIRROR, [30, 30], 4, 26, 26),
    (MIRROR, [12, 60], 2, 10, 10),
    (MIRROR, [20, 20, 20], 3, 17, 17),
    (MIRROR, [18, 12, 15, 15], 3, 27, 26),
    (MIRROR, [15, 15, 10, 10, 10], 2, 28, 26),
    ({"type": "raid1", "copies": 3}, [20, 11, 10, 24], 2, 18, 18),
    (striped("raid5", 2), [20, 20, 20], 4, 32, 32),
    (striped("raid5", 2), [20, 11, 10, 24], 2, 36, 36),
    (striped("raid10", 2), [16, 16, 9, 8, 20], 2, 28, 28),
    (striped("raid6", 3), [12, 12, 12, 12, 7, 6], 2, 30, 30),
]

# Disks, the settings of each class, and their totals. In extents.
WORKED_SHARES = [
    ([100, 100], [{"layout": MIRROR, "share": "50%"}, {"layout": LINEAR, "share": "25%"}], [46, 50]),
    ([100, 100], [{"layout": MIRROR, "share": "60%"}, {"layout": LINEAR}], [56, 80]),
    (
        [90, 45],
        [{"layout": striped("striped", 2), "share": "50%"}, {"layout": LINEAR, "share": "50%"}],
        [44, 67],
    ),
]


def layout_id(layout):
    return f"{layout['type']}-{layout.get('stripes') or layout.get('copies') or ''}".rstrip("-")
