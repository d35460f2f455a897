"""From a rank's position to what `rankguard status` says of it."""

from __future__ import annotations

from rankguard._model.description import KILLED, LEFT, RUNNING, Launched, Position
from rankguard._model.status import BUSY, EXITED, WAITING, RankStatus
from rankguard._report.call_table import numbered_call, source_of


def status_at(position: Position, rank: int) -> RankStatus:
    status = RankStatus(rank, position.host, position.pid, step=position.step)
    lines, ending = position.threads.lines, position.ending
    if position.state in (LEFT, KILLED):
        how = "has left the job" if position.state == LEFT else "was killed, or crashed"
        status.state, status.detail = EXITED, ending.how if ending else how
    elif position.state == RUNNING and (awaited := _awaited_call(position)) is not None:
        status.state, status.detail = WAITING, f"in {numbered_call(*awaited[:2])}"
        lines = awaited.call.lines if awaited.call.stack else lines
    elif position.state == RUNNING:
        inside = position.threads.inside
        status.state, status.detail = BUSY, inside and f"in {inside}"
    if ending is not None and ending.where:
        lines = (ending.where,)
    elif not lines and position.calls:
        lines = position.calls[-1].call.lines
        status.detail = ", ".join(filter(None, (status.detail, "after its last call")))
    if lines:
        status.site, status.source = lines[0], source_of(lines[0])
    return status


def _awaited_call(position: Position) -> Launched | None:
    """A thread that only listens for messages does not make a rank that works look idle."""
    last = {launched.thread: launched for launched in position.calls}
    awaited = [last[thread] for thread in position.threads.waiting if thread in last]
    shown = position.threads.lines[:1]
    on_device = (
        position.device.launched if position.device and not position.device.is_before else None
    )
    return on_device or next((c for c in awaited if not shown or c.call.lines[:1] == shown), None)
