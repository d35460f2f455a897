"""Where the ranks' lines first parted.

A call that one rank skips often pairs with later ones of its size, so the job stops long after.
"""

from __future__ import annotations

from rankguard._model.description import CallsByRank
from rankguard._report.call_table import call_rows

_MOST_PARTINGS, _MOST_STACKS = 32, 4096


class Partings:
    """Takes one group's calls in order, and keeps the first of each way that their lines differ."""

    def __init__(self) -> None:
        self._first: dict[frozenset[str], tuple[int, CallsByRank]] = {}
        self._users: dict[str, int] = {}  # For a stack in a parting: the lowest rank that had it.
        self._shared: set[str] = set()  # The stacks that more than one side has used.

    def see_agreement(self, stack: str) -> None:
        if len(self._shared) < _MOST_STACKS:
            self._shared.add(stack)

    def see(self, number: int, calls: CallsByRank) -> None:
        # Under `Join` and in callbacks, lines differ by design. Those calls have no label.
        calls = {call: ranks for call, ranks in calls.items() if call.label is not None}
        stacks = frozenset(call.stack for call in calls)
        if len(stacks) == 1:
            self.see_agreement(*stacks)
        elif stacks:
            for call, ranks in calls.items():
                if self._users.setdefault(call.stack, min(ranks)) != min(ranks):
                    self.see_agreement(call.stack)
            if stacks not in self._first:
                self._make_room()
                self._first[stacks] = number, calls

    def describe(self, before: int) -> str:
        """The likeliest cause among the calls `before` a number, in words, or else "".

        A branch for rank 0 has lines that the others never use. A skipped call makes a rank
        early at a line that they do.
        """
        earlier = [(stacks, *first) for stacks, first in self._first.items() if first[0] < before]
        shifts = [parting for parting in earlier if not self._shared.isdisjoint(parting[0])]
        if not earlier:
            return ""
        _, number, calls = shifts[0] if shifts else earlier[-1]
        return "\n".join([f"their lines first parted at call {number}:", *call_rows(calls)])

    def _make_room(self) -> None:
        if len(self._first) == _MOST_PARTINGS:
            branches = (stacks for stacks in self._first if self._shared.isdisjoint(stacks))
            del self._first[next(branches, list(self._first)[-1])]
        while len(self._users) > _MOST_STACKS:
            del self._users[next(iter(self._users))]
