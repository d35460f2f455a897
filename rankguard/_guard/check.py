"""One call's check: what is noted before the launch, and what is measured after it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rankguard import _reasons as reasons
from rankguard._call import Call, Group
from rankguard._chaos.selection import UNSEEN
from rankguard._checks.aliasing import find_aliased_slots
from rankguard._checks.evidence import Evidence
from rankguard._context import current_label, current_module
from rankguard._finding import Finding
from rankguard._reporting.ledger import Tally
from rankguard._site import Site
from rankguard._tags.channel import Channel, Transfer
from rankguard._tags.layout import STRIDED, Letter, forms_of
from rankguard._tags.readings import Reading
from rankguard._tags.samples import precisions_of, take_samples, to_be_reduced


@dataclass(slots=True, eq=False)
class Check:
    site: Site
    tally: Tally
    evidence: Evidence
    letter: Letter
    doubt: str | None = None  # Why this rank cannot judge the call, whatever the tags say.
    held: Reading[Any] | None = None  # The outputs' digests or samples.
    transfer: Transfer | None = None  # Set once the tags have arrived.
    index: int = 0  # Its place in the batch.
    drill: tuple[int, ...] | None = None
    early: Finding | None = None  # What the rank's own slot showed, before the tags came.
    closed: bool = False

    @property
    def awaits_tags(self) -> bool:
        """Whether the payload has come, so that the tags are sure to."""
        return self.held is not None and not self.closed

    def give_up(self, reason: str) -> None:
        if not self.closed:
            self.closed = True
            self.tally.skipped[reason] += 1
            if self.drill:
                self.tally.chaos[UNSEEN] += 1


def open_check(call: Call, group: Group, tally: Tally) -> Check:
    """Cannot fail, so that there is always a tag to send, if only one that says "unreadable"."""
    label, module = current_label.get(), current_module.get()
    senders = call.route.senders(group.rank, group.size)
    evidence = Evidence(call.op, call.route, group, senders, label, module, call.reduce_op)
    letter = Letter(group.rank, call.site.signature, label, module)
    return Check(call.site, tally, evidence, letter, None if senders else reasons.NOT_ROOT)


def note_arguments(check: Check, call: Call, channel: Channel) -> None:
    """Runs before the launch, because the output may overwrite the input."""
    evidence, letter, pattern = check.evidence, check.letter, call.route.pattern
    flags = [0]
    if pattern.reduces:
        # Every rank gives the same shapes, so one chunk's form can stand for them all.
        forms, flags = forms_of(call.inputs)[:1], [STRIDED * bool(_strided(call.inputs))]
        evidence.forms, evidence.strided = forms * evidence.group.size, _strided(call.outputs)
        evidence.precisions = precisions_of(call.outputs)
        letter.samples = channel.stage(to_be_reduced(take_samples(call.inputs), call.reduce_op))
    else:
        forms = []
        if call.outputs:
            evidence.forms = forms_of(call.outputs)
            evidence.aliased = find_aliased_slots(call.outputs)
        if call.inputs:
            forms, letter.digests = forms_of(call.inputs), channel.digest(call.inputs)
        if pattern.dealt:
            evidence.strided = _strided(call.outputs)
            strided = set(_strided(call.inputs))
            flags = [STRIDED * (receiver in strided) for receiver in range(len(forms))]
    if len(forms) == (evidence.group.size if pattern.dealt else 1):
        letter.forms, letter.flags = forms, flags
    else:
        letter.digests = None


def measure_outputs(check: Check, call: Call, channel: Channel) -> None:
    if call.route.pattern.reduces:
        check.held = channel.read(take_samples(call.outputs))
    else:
        check.held = channel.digest(call.outputs)


def _strided(parts: Any) -> list[int]:
    return [i for chunks in parts for i, t in enumerate(chunks.tensors) if not t.is_contiguous()]
