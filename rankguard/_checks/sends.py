"""A receive that does not fit its send, in size or in dtype.

Two ranks' messages of one tag arrive in order, so the nth send meets the nth receive. Where that
may not hold, as after a receive from any source, the message is counted as not compared.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from xxhash import xxh3_64_intdigest

from rankguard._checks.evidence import Comparison, Evidence
from rankguard._exchange.check import Skip
from rankguard._hooks.backward import program_thread
from rankguard._model import reasons
from rankguard._model.call import RECEIVE
from rankguard._model.description import ANY_SOURCE, Description, decode_description, ends_of
from rankguard._model.finding import Problem, Severity
from rankguard._record.group import GroupState
from rankguard._record.templates import Template
from rankguard._report.call_table import call_rows
from rankguard._report.reporter import reporter

_BYTES = ("uint8", "int8")  # A program that uses one of these means to reinterpret the data.


class Misfit(NamedTuple):
    kind: str
    severity: Severity
    what: str
    remedy: str


_ONE_SIZE = "Receive into a tensor of the size that is sent. If that varies, send the size first."
_TOO_SMALL = Misfit("shape_mismatch", "error", "is smaller than its send", _ONE_SIZE)
_TOO_LARGE = Misfit("shape_mismatch", "warning", "is larger than its send", _ONE_SIZE)
_DTYPE = Misfit(
    "dtype_mismatch",
    "warning",
    "has another dtype than its send, so it misreads the bytes",
    "Receive into a tensor of the dtype that is sent. Under autocast, that may not be float32.",
)


@dataclass(slots=True)
class _Sequence:
    """This rank's end of the messages that are numbered together."""

    thread: int | None  # None once a second has made a call, since two threads have no order.
    tags: int = 0  # The sum of a hash of each tag so far.


class Sends:
    """It runs on the program's threads."""

    def __init__(self) -> None:
        self._sequences: WeakKeyDictionary[GroupState, dict[str, _Sequence]] = WeakKeyDictionary()
        self._from_any_source: WeakKeyDictionary[GroupState, set[int]] = WeakKeyDictionary()

    def before_launch(self, state: GroupState, template: Template) -> None:
        """Note what would put the numbers in doubt, before another thread can rely on them."""
        call, thread = template.call, program_thread()
        if call.root == ANY_SOURCE:
            self._from_any_source.setdefault(state, set()).add(call.tag)
            return
        sequences = self._sequences.setdefault(state, {})
        if (sequence := sequences.get(template.channel)) is None:
            sequence = sequences.setdefault(template.channel, _Sequence(thread))
        if sequence.thread != thread:
            sequence.thread = None

    def after_launch(self, state: GroupState, template: Template, number: int, tag: int) -> None:
        """`number` is 0 if the call has none."""
        call = template.call
        sequence = self._sequence_of(state, template) if number else None
        if sequence is None:
            tally = reporter.ledger.tally_of_check(COMPARISON.name)
            tally.seen += 1
            tally.skipped[state.trace.refusal or reasons.UNSURE_PARTNER] += 1
            return
        # Several tags share their numbers, and may overtake each other. The nth send and the nth
        # receive are one message if they have one tag, and the earlier ones had the same tags.
        tag = tag if state.rules.matches_tags else 0
        sequence.tags += xxh3_64_intdigest(b"%d" % tag) if tag else 0
        value = (tag, sequence.tags), template.text, not state.rules.on_stream
        channel = state.channels.get(str(call.tag), ends_of(template.channel))
        evidence = Evidence(
            COMPARISON, lambda: value, _problem, call.op, template.site, expires=True
        )
        evidence.submit(channel, number)
        channel.reached = number

    def _sequence_of(self, state: GroupState, template: Template) -> _Sequence | None:
        """None if this rank cannot tell which of its peer's calls this one meets."""
        call = template.call
        if call.pattern == RECEIVE.name and call.tag in self._from_any_source.get(state, ()):
            return None
        if not (state.rules.checks_slots and state.counts_all_messages) or state.trace.refusal:
            return None
        sender, receiver = ends_of(template.channel)
        sequence = self._sequences[state][template.channel]
        return None if sequence.thread is None or sender == receiver else sequence


def misfit_of(send: Description, receive: Description, may_be_larger: bool) -> Misfit | None:
    """`may_be_larger` if the backend lets a receive have room to spare, as gloo does."""
    if send.nbytes is None or receive.nbytes is None:
        return None
    if send.nbytes and send.dtype != receive.dtype and not {send.dtype, receive.dtype} & {*_BYTES}:
        return _DTYPE._replace(severity="error") if receive.nbytes < send.nbytes else _DTYPE
    if receive.nbytes < send.nbytes:
        return _TOO_SMALL
    return _TOO_LARGE if receive.nbytes > send.nbytes and not may_be_larger else None


def misfit_problem(misfit: Misfit, calls: Mapping[int, Description]) -> Problem:
    rows = call_rows({call: [rank] for rank, call in calls.items()})
    detail = "\n".join([f"a receive {misfit.what}:", *rows])
    return Problem(misfit.kind, misfit.severity, detail, misfit.remedy)


def _compare(values: Mapping[int, Any]) -> dict[int, Any]:
    (tags, _, may_be_larger), (other_tags, _, _) = values.values()
    if tags != other_tags:
        return dict.fromkeys(values, Skip(reasons.UNSURE_PARTNER))
    texts = {rank: text for rank, (_, text, _) in values.items()}
    receive, send = sorted(map(decode_description, texts.values()), key=lambda call: call.pattern)
    misfit = misfit_of(send, receive, may_be_larger)
    return {} if misfit is None else dict.fromkeys(values, (tuple(misfit), texts))


def _problem(result: tuple[tuple[Any, ...], Mapping[int, bytes]]) -> Problem:
    misfit, texts = result
    return misfit_problem(Misfit(*misfit), {r: decode_description(t) for r, t in texts.items()})


COMPARISON = Comparison("sends", _compare)
