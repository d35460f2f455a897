"""Asks one job's ranks through its store, and fills the gaps from this host's files."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass

from rankguard._base.text import first_line
from rankguard._exchange import budget
from rankguard._exchange.messages import (
    ADDRESS_BYTES,
    ENVELOPE,
    OUTSIDER,
    WIRE_VERSION,
    Question,
    one_piece,
)
from rankguard._hangs.status import status_at
from rankguard._hooks.store_visits import Visit, deliver, visit
from rankguard._model.address import JobAddress
from rankguard._model.status import EXITED, NO_ANSWER, RankStatus, decode_status
from rankguard._report import local_files
from rankguard._report.last_calls import read_position

_NOT_STARTED = "has not started, or runs no guard"


@dataclass
class JobStatus:
    job: JobAddress
    ranks: list[RankStatus]
    trouble: str = ""  # Why its store could not be asked.

    @property
    def is_alive(self) -> bool:
        return any(rank.state not in (EXITED, NO_ANSWER) for rank in self.ranks)

    @property
    def has_ended(self) -> bool:
        return all(rank.state == EXITED for rank in self.ranks)


class Asker:
    """It keeps its connection, since a new one costs the store's server a lookup of our name."""

    def __init__(self, job: JobAddress) -> None:
        self._job = job
        self._store: Visit | None = None
        self._asked: dict[int, int] = {}  # By rank: a question that it has yet to answer.

    def ask(self) -> JobStatus:
        job = self._job
        found = JobStatus(job, [RankStatus(rank) for rank in range(job.size)])
        try:
            if job.wire_version != WIRE_VERSION:
                raise OSError("it runs another version of rankguard")
            self._store = self._store or visit(job.store)
            self._ask(self._store, found.ranks)
        except OSError as error:
            self.close()
            found.trouble = error.strerror or first_line(error)
        for rank, path in local_files.files_beside(local_files.path_for(job.name, 0)).items():
            if rank < job.size and found.ranks[rank].state == NO_ANSWER:
                _add_from_file(found.ranks, rank, path)
        return found

    def close(self) -> None:
        store, self._store = self._store, None
        if store is not None:
            store.close()

    def _ask(self, store: Visit, ranks: list[RankStatus]) -> None:
        job = self._job
        entries = store.read_all([job.entry_key(rank) for rank in range(job.size)])
        if not any(entries):
            raise OSError("the store at that address is no longer this job's")
        number = store.add(job.key("questions"), 1)
        message = ENVELOPE.pack(OUTSIDER, bytes(ADDRESS_BYTES)) + one_piece(Question(number))
        unheard = {}  # The question that each must have answered. A rank that has left needs none.
        for rank, entry in enumerate(entries):
            if entry is None:
                ranks[rank].detail = _NOT_STARTED
            elif len(entry) != ADDRESS_BYTES:
                unheard[rank] = 0
            else:
                if rank not in self._asked:  # A frozen rank's inbox must not fill up.
                    deliver(store, job.inbox_kind, job.inbox(entry), message)
                unheard[rank] = self._asked.setdefault(rank, number)
        deadline, pause = time.monotonic() + budget.longest_status_wait(job.size), 0.01
        while unheard and time.monotonic() < deadline:
            time.sleep(max(pause, budget.pause_after_reads(len(unheard))))
            pause = min(2 * pause, 0.1)
            self._collect(store, ranks, unheard)

    def _collect(self, store: Visit, ranks: list[RankStatus], unheard: dict[int, int]) -> None:
        asked: Sequence[int] = list(unheard)
        answers = store.read_all([self._job.status_key(rank) for rank in asked])
        for rank, answer in zip(asked, answers, strict=True):
            if answer is None:
                continue
            ranks[rank] = status = decode_status(answer)
            if status.question >= unheard[rank] or status.state == EXITED:
                del unheard[rank]
                self._asked.pop(rank, None)
            else:  # Of an older answer, only what cannot have changed still holds.
                ranks[rank] = RankStatus(rank, status.host, status.pid, findings=status.findings)


def _add_from_file(ranks: list[RankStatus], rank: int, path: str) -> None:
    if (position := read_position(path)) is not None:
        ranks[rank] = dataclasses.replace(status_at(position, rank), findings=ranks[rank].findings)
