"""Drawing the steps of a bad day. They depend on nothing but the seed."""

import random

# How often each comes. A day draws a factor for each as well, so that some days are mostly of a few kinds.
WEIGHTS = {
    "create": 3,
    "copy": 3,
    "grow": 2,
    "delete": 2,
    "lose_a_disk": 3,
    "return_a_disk": 1,
    "disk_work": 3,
    "upkeep": 3,
    "upset_the_node": 2,
    "visit": 3,
}
_SECONDS = (0.05, 0.15, 0.3, 0.5, 0.8, 1.2, 2.0)
_NODE_FAULTS = [("kill",), ("fill_pool",), ("reboot", False), ("reboot", False), ("reboot", True)]


class Dice(random.Random):
    """Each method that `WEIGHTS` names gives a few steps."""

    def steps(self):
        weights = [weight * self.choice([1, 1, 3]) for weight in WEIGHTS.values()]
        while True:
            yield from getattr(self, self.choices(list(WEIGHTS), weights)[0])()
            # Users go on writing, which is what makes legs and copies differ.
            yield "write", self.which(), self.randrange(96)

    def which(self):
        return self.randrange(12)

    def toss(self):
        return self.random() < 0.5

    def cut(self, commits):
        return "cut", self.randint(1, commits), self.choice(["kill", "reboot"])

    def fault(self):
        """Half of the calls meet one."""
        seconds = self.choice(_SECONDS)
        faults = [("kill", seconds), ("reboot", seconds), ("fail_disk", seconds, self.which())]
        return self.choice([*faults, self.cut(3), self.cut(6)]) if self.toss() else None

    def create(self):
        yield "create", self.choice(["block", "ext4"]), self.toss(), self.fault()

    def copy(self):
        # LVM makes nothing in a group that lacks a disk.
        if self.toss():
            yield ("repair",)
        yield self.choice(["clone", "snapshot"]), self.which(), self.fault()

    def grow(self):
        yield "grow", self.which(), self.fault()

    def delete(self):
        yield "delete", self.which(), self.fault()
        if self.toss():
            yield "toggle_staging", self.which()

    def lose_a_disk(self):
        yield ("blip", self.which(), self.toss()) if self.toss() else ("fail_disk", self.which())
        if self.toss():
            yield "boot_without", self.which()

    def return_a_disk(self):
        yield "return_disk", self.toss()

    def disk_work(self):
        """Faults strike at a commit, or once the new disk has been given so many MiB. Or a call comes."""
        meanwhile = [
            ("flicker", 1),
            ("flicker", self.randint(1, 3)),
            (self.choice(["fail_disk", "kill", "reboot"]), self.randint(1, 3)),
            self.cut(12),
            (self.choice(["grow", "clone", "snapshot", "delete"]), self.which()),
        ]
        yield (
            "replace_disk",
            self.which(),
            self.choice(["replace", "drain", "forget"]),
            self.choice(meanwhile),
        )

    def upkeep(self):
        yield ("repair",)
        yield from self.sample([("scrub",), ("grow_pool", self.fault())], self.randint(1, 2))

    def upset_the_node(self):
        yield self.choice(_NODE_FAULTS)

    def visit(self):
        """What it leaves is then given to a volume."""
        yield ("repair",)
        yield "visit", self.choice([30, 60, 100]), self.toss()
        yield from self.choice([self.create, self.grow, self.copy])()
