"""Compares each send with its receive.

Two ranks' messages of one tag arrive in order, so the nth send meets the nth receive. Where that
may not hold, as after a receive from any source, the message is counted as not compared.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from xxhash import xxh3_64_intdigest

from rankguard._checks.evidence import Comparison, Evidence, count_skip
from rankguard._checks.misfits import misfit_of, misfit_problem
from rankguard._checks.mismatches import Mismatch
from rankguard._exchange.check import Skip
from rankguard._model import reasons
from rankguard._model.call import TAGS_TOLD_APART, Call
from rankguard._model.description import ANY_SOURCE, decode_description, ends_of
from rankguard._model.finding import Problem
from rankguard._record.group import GroupState
from rankguard._record.templates import Template


@dataclass(slots=True)
class MessageSequence:
    """This rank's end of the messages that are numbered together."""

    thread: int
    is_unsure: bool = False  # This rank cannot tell which of its peer's calls one of its own meets.
    has_other_tags: bool = False  # Some tag was too large to have numbers of its own.
    tags: int = 0  # The sum of a hash of each tag so far.


class Sends:
    """It runs on the program's threads."""

    def __init__(self) -> None:
        # By pattern, the other end, and the tag as it is numbered.
        self._sequences: WeakKeyDictionary[GroupState, dict[Any, MessageSequence]] = (
            WeakKeyDictionary()
        )

    def before_launch(self, state: GroupState, call: Call) -> MessageSequence:
        """Note what puts the numbers in doubt, before another thread can rely on them."""
        pattern, peer = call.route
        tag, sequences = call.tag % TAGS_TOLD_APART, self._sequences.setdefault(state, {})
        sequence = sequences.setdefault((pattern, peer, tag), MessageSequence(call.thread))
        sequence.is_unsure |= (
            sequence.thread != call.thread  # Two threads' calls have no order.
            or (pattern, ANY_SOURCE, tag) in sequences
            or peer == state.group.rank
            or not (state.rules.checks_slots and state.counts_all_messages)
        )
        sequence.has_other_tags |= tag != call.tag
        call.is_unsure = sequence.is_unsure or sequence.has_other_tags
        return sequence


def submit_message(
    state: GroupState, sequence: MessageSequence, template: Template, number: int, tag: int
) -> None:
    """After the launch. `number` is 0 if the call has none."""
    if sequence.is_unsure or state.trace.refusal or not number:
        count_skip(COMPARISON.name, state.trace.refusal or reasons.UNSURE_PARTNER)
        return
    # Several tags share their numbers, and may overtake each other. The nth send and the nth
    # receive are one message if they have one tag, and the earlier ones had the same tags.
    sequence.tags += xxh3_64_intdigest(b"%d" % tag)
    value = (tag, sequence.tags), template.entry.text, not state.rules.on_stream
    channel = state.channels.get(str(template.call.tag), ends_of(template.channel))
    op, site = template.call.op, template.site
    Evidence(COMPARISON, lambda: value, _problem, op, site, expires=True).submit(channel, number)
    channel.reached = number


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
    return misfit_problem(Mismatch(*misfit), {r: decode_description(t) for r, t in texts.items()})


COMPARISON = Comparison("sends", _compare)
