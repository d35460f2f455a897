"""One group, as the search for a hang sees it."""

from __future__ import annotations

from rankguard._checks.pairing import Pairing
from rankguard._exchange.member import Member
from rankguard._model.description import Launched
from rankguard._record.group import GroupState


class WatchedGroup:
    def __init__(self, state: GroupState, pairing: Pairing, member: Member | None) -> None:
        """A meeting has no `member`, since its call is not paired."""
        self.state, self.trace, self.pairing, self._member = state, state.trace, pairing, member

    @property
    def first_open(self) -> Launched | None:
        """The first call that not every member is known to have made."""
        calls = self._member.events(self.pairing.name).items() if self._member else ()
        return next((Launched(number, template.call) for number, template in calls), None)

    def hurry(self) -> None:
        """Have the calls so far paired now."""
        if self._member is not None:
            self._member.request(self.trace.channel.reached)
