"""Whether a group sends tags. If one rank sent a tag and another did not, both could hang."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, cast

from rankguard._tags.roster import Roster

Decision = Literal["on", "off", "skip"]


class Agreement:
    """Each opportunity has one key in the store, and all members follow its first proposal.

    No timer is involved, since none can tell an unguarded rank from a slow one. `off` is proposed
    only with proof that every member has arrived, and so has announced if it ever will.
    """

    def __init__(self, roster: Roster, name: str, members: Sequence[int]) -> None:
        self._roster, self._name, self._members = roster, name, members
        self._all_arrived = False

    def note_all_arrived(self) -> None:
        """Every member has been seen to reach some call on this group."""
        if not self._all_arrived:
            self._all_arrived = True
            if len(self._members) == self._roster.size:
                self._roster.everyone_has_started()

    def at_creation(self, was_barrier: bool) -> Decision:
        if was_barrier:
            self.note_all_arrived()
        return self._follow("creation", self._judge_roster())

    def at_call(
        self, sequence: int, opening_blocks: bool, await_members: Callable[[], bool]
    ) -> Decision:
        """`await_members` waits for the payload, if the program is about to, and says if it did."""
        if sequence > 64 and sequence % 64:
            return "skip"  # Spare the store when a group stays undecided.
        proposal = self._judge_roster()
        if proposal == "skip" or (proposal == "on" and opening_blocks):
            proposal = "skip"
            if await_members():
                self.note_all_arrived()
                proposal = self._judge_roster()
        return self._follow(str(sequence), proposal)

    def _judge_roster(self) -> Decision:
        if self._roster.has(self._members):
            return "on"
        return "off" if self._all_arrived else "skip"

    def _follow(self, opportunity: str, proposal: Decision) -> Decision:
        return cast(Decision, self._roster.decide(f"{self._name}/{opportunity}", proposal))
