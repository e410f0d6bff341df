"""One node's capacity: what its driver last reported, and what the API has promised since."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from csi_driver.capacity.figures import round_up
from csi_driver.kubernetes.ledger import cached
from csi_driver.kubernetes.report import STALE_SECONDS, ClassReport


@dataclass(frozen=True, slots=True)
class Charge:
    """A volume or snapshot that the API says is on the node, or is about to be."""

    class_name: str
    size_bytes: int
    csi_name: str
    lv_name: str = ""
    # When the API learnt of it, or for a claim, when it was last written to. None if that is not known.
    created: float | None = None
    storage_class: cached.StorageClass | None = None
    claim: cached.Key | None = None
    # The volume that it is a clone or snapshot of.
    source_lv_name: str = ""
    # The part of its size that it has yet to grow by, as far as the API tells.
    growth_bytes: int = 0


@dataclass(slots=True)
class Account:
    """One class on one node."""

    report: ClassReport
    # What the API has beyond the report: volumes, and their bytes together with all growth.
    promised_volumes: int = 0
    promised_bytes: int = 0
    # The most that one of the copies to come must borrow. They wait for each other's loans.
    loan_bytes: int = 0
    # Whether a volume is on its way into the report, and whether one of those has a required hint.
    busy: bool = False
    busy_with_hints: bool = False

    @property
    def free_bytes(self) -> int:
        """The total, less all that is in the report or the API, each counted once at its larger size."""
        return self.report.available - self.promised_bytes - self.loan_bytes

    @property
    def volumes(self) -> int:
        return self.report.count + self.promised_volumes

    @property
    def room_bytes(self) -> int:
        """The most that any one claim could get, once the deleted volumes are wiped."""
        report = self.report
        listed = sum(each.size_bytes for each in report.volumes)
        unlisted = report.granted - listed if report.is_cut else 0
        kept = sum(each.size_bytes for each in report.volumes if each.name)
        return max(report.available, report.total - kept - max(0, unlisted))

    def could_give(self, size_bytes: int) -> bool:
        return size_bytes <= self.report.available or size_bytes <= self.room_bytes

    def granted(self, size_bytes: int) -> int:
        return round_up(size_bytes, self.report.step or 1)


@dataclass(slots=True)
class NodeCapacity:
    lease: cached.Lease
    accounts: dict[str, Account]
    # What a `near` hint can name: the volumes here, and the groups that they have joined.
    names: set[str]
    # New claims that the driver will refuse. They are not counted, or any user could close a node.
    excesses: set[cached.Key] = field(default_factory=set)
    # The volumes and snapshots that the API has here, and that the report lacks though its list is not cut.
    absent: set[str] = field(default_factory=set)

    @property
    def is_fresh(self) -> bool:
        return time.time() - self.lease.renewed <= STALE_SECONDS

    def would_list(self, of: ClassReport, created: float | None) -> bool:
        """Whether a volume that the API learnt of then is sure to be in this report, if the node has it.
        The two times come from different clocks."""
        return of.complete and self.is_later_than(created)

    def is_later_than(self, created: float | None) -> bool:
        return created is not None and created < self.lease.renewed - STALE_SECONDS

    def loan_for(self, source_lv_name: str, class_name: str) -> tuple[str, int] | None:
        """The class that lends to a copy of that volume into this class, and how much."""
        for name, account in self.accounts.items() if source_lv_name else ():
            for each in account.report.volumes:
                if each.lv_name == source_lv_name:
                    loan = account.report.loan_bytes(each.size_bytes, self.accounts[class_name].report)
                    return (name, account.granted(loan)) if loan else None
        return None

    def class_name(self, given: str) -> str:
        return given or self.lease.report.default_class


def capacity_of(
    lease: cached.Lease, charges: Iterable[Charge], is_elsewhere: Callable[[str], bool]
) -> NodeCapacity:
    """`is_elsewhere` tells whether another node reports a logical volume, and so counts it."""
    accounts = {name: Account(each) for name, each in lease.report.classes.items()}
    listed = [(account, each) for account in accounts.values() for each in account.report.volumes]
    by_lv_name = {each.lv_name: (account, each) for account, each in listed}
    by_csi_name = {each.name: (account, each) for account, each in listed}
    classless = set(lease.report.classless)
    capacity = NodeCapacity(lease, accounts, {*by_lv_name, *classless})
    for charge in charges:
        if charge.storage_class:
            capacity.names.update(charge.storage_class.groups)
        name = capacity.class_name(charge.class_name)
        if found := by_lv_name.get(charge.lv_name) if charge.lv_name else by_csi_name.get(charge.csi_name):
            holder, each = found
            growth = max(0, holder.granted(charge.size_bytes) - each.size_bytes)
            if holder.could_give(growth):
                holder.promised_bytes += growth
        elif charge.lv_name not in classless:
            account = accounts.get(name)
            if charge.lv_name and not (account and account.report.is_cut):
                capacity.absent.add(charge.lv_name)
            if (
                account
                and charge.lv_name
                and account.report.is_cut
                and capacity.is_later_than(charge.created)
            ):
                growth = account.granted(charge.growth_bytes)
                account.promised_bytes += growth if account.could_give(growth) else 0
            elif account and not _has_left(capacity, account, charge, is_elsewhere):
                _promise(capacity, name, charge)
    return capacity


def _has_left(
    capacity: NodeCapacity, account: Account, charge: Charge, is_elsewhere: Callable[[str], bool]
) -> bool:
    return charge.lv_name in capacity.absent and (
        capacity.would_list(account.report, charge.created) or is_elsewhere(charge.lv_name)
    )


def _promise(capacity: NodeCapacity, name: str, charge: Charge) -> None:
    """For what the report does not list."""
    account = capacity.accounts[name]
    if charge.claim and not charge.lv_name and not account.could_give(charge.size_bytes):
        capacity.excesses.add(charge.claim)
        return
    account.promised_volumes += 1
    account.promised_bytes += account.granted(charge.size_bytes)
    # One that a far later report still lacks is lost or refused, and nothing should wait for it.
    if not capacity.is_later_than(charge.created):
        if loan := capacity.loan_for(charge.source_lv_name, name):
            lender = capacity.accounts[loan[0]]
            lender.loan_bytes = max(lender.loan_bytes, loan[1] if lender.could_give(loan[1]) else 0)
        account.busy = True
        account.busy_with_hints |= bool(charge.storage_class and charge.storage_class.required_hints)
