"""All the roles that this process has in one group's audit."""

from __future__ import annotations

from rankguard._audit import messages
from rankguard._audit.collector import Collector
from rankguard._audit.evidence_collector import EvidenceCollector
from rankguard._audit.evidence_member import EvidenceMember
from rankguard._audit.member import Member
from rankguard._audit.messages import Row
from rankguard._audit.outcomes import Outcomes
from rankguard._audit.pairing_collector import PairingCollector
from rankguard._audit.pairing_member import PairingMember
from rankguard._audit.peers import Peers
from rankguard._journal.group import GroupState

_TO_COLLECTOR = {
    messages.SUMMARY: Collector.on_summaries,
    messages.TAG: Collector.on_tags,
    messages.BLANK: Collector.on_blanks,
    messages.WANT: Collector.on_wants,
}


class GroupAudit:
    def __init__(self, state: GroupState, peers: Peers, outcomes: Outcomes) -> None:
        self.state = state
        self.group_ranks = {rank: at for at, rank in enumerate(state.group.global_ranks)}
        self.member = Member(state, peers, outcomes)
        self.collector = Collector(state.group, state.key, peers)
        self.pairing = PairingMember(state, peers, outcomes)
        self.evidence = EvidenceMember(state, self.pairing.collector, peers, outcomes)
        is_collector = self.pairing.collector == peers.rank
        self.pairer = PairingCollector(state, peers) if is_collector else None
        self.comparer = EvidenceCollector(state, peers) if is_collector else None
        self.sole_collectors = [each for each in (self.pairer, self.comparer) if each is not None]

    def receive(self, sender: int, kind: int, rows: list[Row], now: float) -> None:
        if kind in _TO_COLLECTOR:
            _TO_COLLECTOR[kind](self.collector, self.group_ranks[sender], rows, now)
        elif kind == messages.CALLS and self.pairer is not None:
            self.pairer.on_calls(sender, rows)
        elif kind == messages.POLL:
            self.pairing.on_poll(*rows[-1])
        elif kind == messages.PAIRED:
            self.pairing.on_answers(rows)
        elif kind == messages.EVIDENCE and self.comparer is not None:
            self.comparer.on_evidence(sender, rows)
        elif kind == messages.SHOW:
            self.evidence.on_poll(rows[-1], now)
        elif kind == messages.FOUND:
            self.evidence.on_results(rows)
        elif kind == messages.ASK:
            self.member.on_asks(sender, rows, now)
        else:
            self.member.on_answers(kind, rows, now)

    def on_departure(self, rank: int, now: float) -> None:
        self.collector.on_departure(self.group_ranks[rank], now)
        self.member.on_departure(rank, now)
        self.pairing.on_departure(rank)
        for collector in self.sole_collectors:
            collector.on_departure(rank)

    def tick(self, now: float, lost_before: float) -> None:
        self.member.tick(now, lost_before)
        self.collector.tick(lost_before)
        for collector in self.sole_collectors:
            collector.tick(now)
