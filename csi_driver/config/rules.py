"""What shares and disk patterns must meet, beyond their types."""

import re
from fractions import Fraction

from csi_driver.config.settings import StorageClass, Thin
from csi_driver.errors import ConfigError
from csi_driver.units import Percent


def check_shares(classes: dict[str, StorageClass]) -> None:
    """Whether classes of different disk tags meet on a disk shows only on the node."""
    for name, each in classes.items():
        if each.share is None:
            continue
        beside = {other: it for other, it in classes.items() if it.volume_group == each.volume_group}
        shares = {
            o: it.share for o, it in beside.items() if it.share and it.disk_tag in (None, each.disk_tag)
        }
        if (total := sum((share.percent for share in shares.values()), Fraction())) > 100:
            raise ConfigError(
                f"classes.{name}.share: the shares of the same disks of group {each.volume_group} add up to "
                f"{Percent(total)}: {', '.join(f'{other} {share}' for other, share in shares.items())}"
            )
        for other, it in beside.items():
            if other != name and _pool(each) and _pool(it) == _pool(each):
                raise ConfigError(
                    f"classes.{other}.layout.pool: {_pool(it)} is made of the share of class {name}, and "
                    "serves no other class"
                )


def _pool(settings: StorageClass) -> str | None:
    return settings.layout.pool if isinstance(settings.layout, Thin) else None


def pattern_problem(pattern: str) -> str | None:
    """A glob has `*`, `?` and `[...]`. What only looks like one would match nothing, and say nothing."""
    for mistake, problem in (
        (r"^(?!/dev/[^/])", "is not a path below /dev/"),
        (r"[\s\x00-\x1f]", "has a space or a control character; give each disk as an item of its own"),
        (r",/", "has a comma between paths; give each disk as an item of its own"),
        (r"/\.\.?(/|$)|//|/$", "has an empty, `.` or `..` part"),
        (r"\*\*", "has `**`; name each directory, as in /dev/disk/by-id/nvme-*"),
        (r"[{}]", "has braces, which are not expanded; use [bc], or an item for each disk"),
        (r"\[[^]/]*(/|$)|\[!?]", "has a `[` that is empty or not closed"),
        (r"\[\^", "has `[^`; write `[!` for the characters that must not match"),
    ):
        if re.search(mistake, pattern):
            return problem
    return None
