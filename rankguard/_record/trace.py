"""Numbers every call that this rank launches on one backend.

The rules for numbers:

1. A collective's number is its place among those that the backend runs, from 1. All checks, the
   ring of last calls and `Finding.sequence` use this one number.
2. A call that torch rejects takes no number. A call that its backend runs as several takes one
   for each, because a peer may make them one by one.
3. A call in a graph takes no number when it is captured, and one each time that it is replayed.
4. Sends and receives are numbered apart, by their two ends and their tag.
5. If it is unknown whether the peers count a call, the group is not checked again. A number that
   had slipped would compare one call with another.
"""

from __future__ import annotations

from collections import Counter, deque
from typing import NamedTuple

from rankguard._exchange.channel import Channel
from rankguard._exchange.check import Skip
from rankguard._hooks.backward import program_thread
from rankguard._hooks.launch import Launch
from rankguard._hooks.rules import Rules
from rankguard._logging.internal_errors import reason_for
from rankguard._model import reasons
from rankguard._model.call import RECEIVE, Call, Group
from rankguard._model.description import Description
from rankguard._record.contexts import Contexts
from rankguard._record.record import Record
from rankguard._record.templates import Template, Templates
from rankguard._report.last_calls import MOST_CALLS, LastCalls

PAIRING = "pairing"  # That check's name. The check of a call's slots has its pattern's name.
_RECEIVES_WATCHED = 8

# With these the calls cannot be paired, but their numbers still hold.
_ONLY_UNPAIRED = (
    reasons.AFTER_MISMATCH,
    reasons.STORE_GONE,
    reasons.TAGS_LOST,
    reasons.UNSURE_NUMBERS,
)


class Place(NamedTuple):
    """A call on a stream, by the numbers that it took."""

    trace: Trace
    channel: str
    numbers: range
    call: Description
    serial: int  # Among all of the process's calls.

    def post(self) -> None:
        """The program has its handle, and has yet to wait for it."""
        self.trace.posted.add(self)

    def end(self, is_joined: bool) -> None:
        """`is_joined` if the stream from which it was launched now waits for it."""
        trace = self.trace
        trace.posted.discard(self)
        is_latest = trace.last_calls is not None and trace.last_calls.written == self.serial
        if is_joined and is_latest and self.channel == trace.key:
            trace.joined.extend(self.numbers)


class Trace:
    """The program's threads write it, and the audit reads it."""

    def __init__(
        self, group: Group, key: str, rules: Rules, channel: Channel, last_calls: LastCalls | None
    ) -> None:
        self.key, self.channel = key, channel
        self.templates = Templates(group, key, rules)
        self.contexts = Contexts()
        self.launched = 0
        self.begun = 0  # It runs ahead of `launched` during a launch, which may block.
        self.messages: Counter[str] = Counter()  # By channel.
        self.messages_begun = 0
        self.refusal: str | None = None  # Why its calls are no longer paired, as a reason.
        self.paired_until: tuple[int, Skip] | None = None  # The audit sets it, if pairing ends.
        self.last_calls = last_calls  # None once its numbers mean nothing.
        self.posted: set[Place] = set()
        # The asynchronous calls that were waited for before any other was launched. On a stream
        # they hold up the later ones just as blocking calls do.
        self.joined: deque[int] = deque(maxlen=MOST_CALLS)
        self._on_stream = rules.on_stream
        self._launching = False

    @property
    def paired(self) -> int:
        """The last number that every member is known to have reached."""
        return self.channel.decided

    def lose_count(self) -> None:
        """See rule 5."""
        self.channel.stop(reasons.OUT_OF_STEP)
        self.refuse(reasons.OUT_OF_STEP)

    def refuse(self, reason: str) -> None:
        """Pair no more calls."""
        self.refusal = self.refusal or reason
        if reason not in _ONLY_UNPAIRED:
            self.last_calls = None

    def posted_receives(self) -> list[Place]:
        """The oldest few. Any thread may ask."""
        receives = [place for place in list(self.posted) if place.call.pattern == RECEIVE.name]
        return sorted(receives, key=lambda place: place.serial)[:_RECEIVES_WATCHED]

    def launch(
        self,
        call: Call,
        launch: Launch,
        templates: tuple[Template, ...],
        record: Record | None = None,
        doubt: str | None = None,
    ) -> None:
        """Launch a collective, number it and queue its checks. The caller holds the group's lock.

        With a `doubt`, this rank cannot judge the call's slots, and the record serves its peers.
        """
        number = self.launched
        first, last_calls, tally = number + 1, self.last_calls, templates[0].tally
        if self._launching or (record is not None and record.number != first):
            self.lose_count()  # A signal handler has cut into a launch.
        # NCCL's barrier blocks in its launch, and the peers must learn of it meanwhile.
        is_queued_early = self._on_stream and templates[0].call.runs_as_sum
        places: list[int] = []  # In the ring of last calls.
        if tally is not None:
            tally.seen += 1
        try:
            self._launching = True
            if call.context or self.contexts.changes:
                self.contexts.note(self.key, first, call.context, self.channel.decided)
            for template in templates:
                number += 1
                if last_calls is not None:
                    places.append(
                        last_calls.write(template.entry, number, call.thread, call.stream)
                    )
            if self._on_stream and last_calls is not None:
                numbers, described = range(first, number + 1), templates[0].call
                launch.place = Place(self, self.key, numbers, described, last_calls.written)
            self.begun = number
            if is_queued_early:
                self._queue(templates, first)
            launch()
            if record is not None:
                if doubt is not None:
                    record.give_up(doubt)
                self.channel.queue.append((call.route.pattern.name, first, record))
            if not is_queued_early:
                self._queue(templates, first)
            self.launched, self._launching = number, False
        except BaseException as error:
            self._launching, self.begun = False, self.launched
            was_queued = self.channel.reached >= first
            if was_queued or not launch.was_rejected:
                self.lose_count()
            if tally is not None and not (launch.results or was_queued):
                tally.skipped[reasons.FAILED if launch.was_rejected else reason_for(error)] += 1
            if last_calls is not None:
                last_calls.erase(*places)
            raise

    def launch_message(self, call: Call, launch: Launch, template: Template) -> int:
        """Launch a send or a receive, with no lock. Returns its number, or 0 if it has none."""
        if (last_calls := self.last_calls) is None:
            launch()
            return 0
        channel = template.channel
        self.messages[channel] += 1
        self.messages_begun += 1
        number = self.messages[channel]
        self.contexts.note(channel, number, call.context, settled=number)
        at = last_calls.write(template.entry, number, call.thread, call.stream)
        if self._on_stream:
            numbers = range(number, number + 1)
            launch.place = Place(self, channel, numbers, template.call, last_calls.written)
        try:
            launch()
        except Exception:
            if launch.was_rejected:
                self.messages[channel] -= 1
                last_calls.erase(at)
            raise
        return number

    def add_replayed(self, count: int, last: Template, stream: int) -> None:
        """A graph is about to run so many calls of one channel. The caller holds the group's lock.

        They are not compared, which would cost far more than the replay does.
        """
        if last.call.is_message:
            self.messages[last.channel] += count
            self.messages_begun += count
            number = self.messages[last.channel]
        else:
            number = self.begun = self.launched = self.channel.reached = self.launched + count
        if self.last_calls is not None:
            self.last_calls.write(last.entry, number, program_thread(), stream)

    def _queue(self, templates: tuple[Template, ...], first: int) -> None:
        channel = self.channel
        if self.refusal is None and channel.has_room:
            for number, template in enumerate(templates, first):
                channel.queue.append((PAIRING, number, template))
        elif (tally := templates[0].tally) is not None:
            tally.skipped[self.refusal or reasons.OVER_BUDGET] += 1
        channel.reached = first + len(templates) - 1
