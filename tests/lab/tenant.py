"""A tenant that makes one synced write after another, and knows which were acknowledged."""

import contextlib
import mmap
import os
import threading

from tests.lab.driver import eventually
from tests.lab.setting import KERNEL

PAGE = 4096
# The lab has one processor, which the tenant would otherwise take from the driver.
_BREATH_SECONDS = 0.3 if KERNEL == "qemu" else 0.02
# This only keeps a broken test from hanging.
_STUCK_SECONDS = 120


class Tenant:
    """Write number N goes to page N modulo the number of pages. Each page is read before it is overwritten,
    so every acknowledged write is looked for. One that was refused may or may not be there."""

    def __init__(self, path, size, owner):
        self.path, self.size, self._pages, self._owner = path, size, size // PAGE, owner
        # By number, whether each write was acknowledged. The first round is made here, in one piece.
        self._kept = [True] * self._pages
        self._errors, self._wrong = [], []
        self._turn, self._ending, self._thread, self._is_cut_off = threading.Lock(), None, None, False
        with self._opened(os.O_CREAT) as descriptor, mmap.mmap(-1, size) as buffer:
            buffer.write(b"".join(map(self._page, range(self._pages))))
            assert os.pwrite(descriptor, buffer, 0) == size

    @property
    def moment(self):
        """How many writes have begun. All but the last have ended."""
        return len(self._kept)

    @property
    def acknowledged(self):
        return sum(self._kept) - self._pages

    def start(self):
        if not self._thread:
            self._ending, self._is_cut_off = threading.Event(), False
            self._thread = threading.Thread(target=self._work, daemon=True)
            self._thread.start()
        return self

    def cut_off(self):
        """The power is gone, so a write that ends from now on was never acknowledged."""
        if self._thread:
            self._is_cut_off = True
            self._ending.set()

    def stop(self):
        if thread := self._thread:
            self._ending.set()
            thread.join(_STUCK_SECONDS)
            assert not thread.is_alive(), "the tenant's write hangs"
            self._thread = None

    @contextlib.contextmanager
    def held(self):
        """Between two writes."""
        assert self._turn.acquire(timeout=_STUCK_SECONDS), "the tenant's write hangs"
        try:
            yield
        finally:
            self._turn.release()

    def forgive(self):
        """The errors so far had a cause."""
        with self.held():
            self._errors.clear()

    def check(self, excused=False):
        """Nothing is lost. Unless it is `excused`, it has had no error either, and its writes go on."""
        with self.held(), self._opened() as descriptor, mmap.mmap(-1, self.size) as buffer:
            assert os.preadv(descriptor, [buffer], 0) == self.size
            wrong = self._wrong + self._wrong_in(buffer, self.moment)
        assert not wrong, f"the tenant of {self.path} has lost {len(wrong)} acknowledged writes: {wrong[:3]}"
        if excused:
            self.forgive()
        elif self._thread:
            since = self.moment
            eventually(lambda: self._errors or any(self._kept[since:]))
        assert not self._errors, f"the tenant of {self.path} had errors with no cause: {self._errors[:3]}"

    def check_copy(self, contents, earliest, latest):
        """A copy holds what the volume held at one moment between these two."""
        numbers = (self._number_in(contents[at : at + PAGE]) for at in range(0, self.size, PAGE))
        moment = max(earliest - 1, *(number + 1 for number in numbers if number is not None), 0)
        assert moment <= latest, f"a copy from before write {latest} holds write {moment - 1}"
        wrong = self._wrong_in(contents, moment)
        assert not wrong, f"a copy at write {moment} lacks {len(wrong)} acknowledged writes: {wrong[:3]}"

    def _work(self):
        with self._opened() as descriptor, mmap.mmap(-1, PAGE) as buffer:
            while not self._ending.is_set():
                with self._turn:
                    self._write_next(descriptor, buffer)
                self._ending.wait(_BREATH_SECONDS)

    def _write_next(self, descriptor, buffer):
        number = self.moment
        page = number % self._pages
        with self._noting_errors():
            os.preadv(descriptor, [buffer], page * PAGE)
            if not self._is_cut_off and (wrong := self._fault_of(page, buffer[:], number)):
                self._wrong.append(wrong)
        buffer[:] = self._page(number)
        self._kept.append(False)
        with self._noting_errors():
            self._kept[number] = os.pwrite(descriptor, buffer, page * PAGE) == PAGE and not self._is_cut_off

    @contextlib.contextmanager
    def _noting_errors(self):
        try:
            yield
        except OSError as error:
            if not self._is_cut_off:
                self._errors.append(f"at write {self.moment}: {error}")

    @contextlib.contextmanager
    def _opened(self, flags=0):
        descriptor = os.open(self.path, os.O_RDWR | os.O_DIRECT | os.O_DSYNC | flags)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _page(self, number):
        """It bears the mark that tests/lab/contents.py looks for in other volumes."""
        return b"<<%06d:00000>>%015d\n" % (self._owner, number) * (PAGE // 32)

    def _number_in(self, data):
        digits = data[16:31]
        return int(digits) if digits.isdigit() and data == self._page(int(digits)) else None

    def _wrong_in(self, contents, moment):
        pages = range(self._pages)
        faults = (self._fault_of(page, contents[page * PAGE : (page + 1) * PAGE], moment) for page in pages)
        return list(filter(None, faults))

    def _fault_of(self, page, data, moment):
        found = self._number_in(data)
        for number in reversed(range(page, moment, self._pages)):
            if number == found:
                return None
            if self._kept[number]:
                break
        return f"page {page} should hold write {number}, and holds {data[:16] if found is None else found}"
