"""The real protocol on many ranks in one process, with a simulated clock, store and program."""

import heapq
import itertools
import random
import threading
from array import array
from collections import Counter
from dataclasses import dataclass, field, replace

from rankguard._checks.verdict import judge
from rankguard._exchange import budget
from rankguard._hooks.launch import Launch
from rankguard._model.call import ALL_GATHER, ALL_PATTERNS, SCATTER, Call, Group, Op, Route
from rankguard._model.description import Description, Threads
from rankguard._model.site import UNKNOWN_SITE
from rankguard._model.status import RankStatus
from rankguard._record.group import GroupState
from rankguard._record.meta import TensorMeta
from rankguard._record.plan import Plan
from rankguard._record.record import Record, State
from rankguard._record.samples import POSITIONS, Precision, sampled_receivers
from rankguard._record.templates import make_template
from rankguard._report.last_calls import LastCalls
from rankguard._report.ledger import Tally
from rankguard._runtime.auditor import Auditor
from rankguard._runtime.settlement import Scope, Settlement

META = TensorMeta(16, "float32", "4")
PRECISIONS = [Precision(1e-7, 1e-38, 1e38)] * POSITIONS
ENVELOPE_BYTES = 12


def packed(digests):
    return array("Q", digests).tobytes()


def plan_of(group, route):
    sends = route.sends(group.rank)
    chunks = (group.size if route.pattern.dealt else 1) if sends else 0
    slots = len(route.senders(group.rank, group.size))
    op = Op(route.pattern.name, route.pattern)
    plan = Plan(op, route, group, UNKNOWN_SITE, Tally(), (META,) * chunks, (META,) * slots)
    return replace(plan, reduce_op="SUM", precisions=PRECISIONS) if route.pattern.reduces else plan


@dataclass
class Outcome:
    """What became of one call on one rank."""

    completed: float
    order: tuple | None  # The truth: whose data its slots hold, if that is wrong.
    record: Record | None  # Until it has a verdict.
    held: bytes | None  # Until the program has seen it complete.
    concluded: float | None = None
    problems: list = field(default_factory=list)
    unverified: str | None = None


class Rank:
    """One process: its auditor, and its `Mailbox`, `Outcomes` and `Program`."""

    def __init__(self, world, rank):
        self.world, self.rank = world, rank
        self.states, self.plans, self.outcomes = {}, {}, {}
        self.inbox, self.contacts = [], set()
        self.running, self.last_message = rank not in world.unguarded, None
        self.calling = True
        self.wake_at = self.delivered_at = 0.0
        self.open_bytes = self.peak_bytes = 0
        self.warned = False
        self.ring, self.tally, self.templates = LastCalls(), Tally(), {}
        self.waiting = None  # Since when its program has been in a wait.
        self.findings, self.log, self.stall, self.gave_up = [], [], None, False
        self.status = RankStatus(rank, f"node-{rank // 8}", 1000 + rank % 8)
        self.ending, self.is_excused, self.notices = None, False, {}
        self.meeting = self.device = None
        self.auditor = Auditor(self, rank, world.size, self)

    def find(self, rank):
        if rank not in self.contacts:
            self.world.server_seconds += budget.SECONDS_PER_MESSAGE / 2
            if rank in self.world.unguarded:
                return False
            self.contacts.add(rank)
            if (last_message := self.world.ranks[rank].last_message) is not None:
                self.world.carry(rank, self.rank, last_message)
        return True

    def send(self, messages):
        for rank, message in messages:
            if self.find(rank):
                self.world.carry(self.rank, rank, message)

    def leave(self, last_message):
        self.last_message = last_message
        self.send((rank, last_message) for rank in self.contacts - {self.rank})

    def is_first_to(self, act):
        self.world.server_seconds += budget.SECONDS_PER_MESSAGE / 2
        return self.world.firsts.setdefault(act, self) is self

    def is_first_on_host(self, act):
        return True

    def publish(self, status):
        self.world.server_seconds += budget.SECONDS_PER_MESSAGE / 2
        self.status = status

    def status_of(self, rank):
        self.world.server_seconds += budget.SECONDS_PER_MESSAGE / 2
        return self.world.ranks[rank].status

    def identify(self, position):
        position.host, position.pid = self.status.host, self.status.pid
        position.ending, position.is_excused = self.ending, self.is_excused

    def add_findings_and_pace(self, status):
        pass

    def give_notice(self, notice):
        self.log += [str(notice)] * (notice.kind not in self.notices)
        self.notices[notice.kind] = notice

    def excuse_the_dead(self):
        pass

    def note_excuse(self, is_excused):
        self.is_excused = is_excused

    def report_failure(self, failure, speaks):
        if failure.finding.kind not in [each.kind for each in self.findings]:
            self.findings.append(failure.finding)
            self.log += [str(failure.finding)] * speaks()
        return True

    def note_all_started(self):
        self.world.server_seconds += budget.SECONDS_PER_MESSAGE / 2

    def conclude(self, record, state):
        verdict = judge(record.plan, record.sent, record.held, record.answer)
        outcome = self.outcomes[state.key, record.number]
        assert outcome.concluded is None
        outcome.concluded, outcome.problems = self.world.now, list(verdict.problems)
        outcome.unverified, outcome.record, record.state = verdict.unverified, None, State.CLOSED

    def warn_inactive(self, op, site, state):
        self.warned = True

    def release(self, record):
        self.open_bytes -= record.plan.record_bytes

    def report(self, problem, op, site, state, sequence, context, logs):
        self.findings.append(problem)
        self.log += [f"{problem.kind}: {problem.detail}"] * logs
        return True

    def open_stall(self, problem, launched, state, threads, notice):
        self.stall = problem
        self.log += [f"{notice}: {problem.detail}"] * bool(notice)
        return True

    def give_hang(self, logs, calls_back):
        self.log += [f"hang: {self.stall.detail}"] * logs

    def close_stall(self, notice):
        self.stall = None
        self.log += [notice] * bool(notice)

    def give_up(self):
        self.gave_up = True

    def stall_seconds(self, state):
        return 60

    def last_calls(self):
        return self.ring.read()

    def threads(self, calls):
        if self.waiting is None:
            return Threads(("data.py:7",))
        return Threads(calls[-1].call.lines, waiting=(threading.get_ident(),), may_go_on=False)

    def waiting_since(self):
        return {} if self.waiting is None else {threading.get_ident(): self.waiting}

    def device_wait(self):
        return self.device

    def dead_neighbours(self):
        return []

    def neighbours(self):
        return {}

    def launch(self, key, pattern="all_reduce", line=1, waits=False, record=None, **fields):
        """Make a blocking call. With `waits`, the program stays in it."""
        trace, place = self.states[key].trace, (f"train.py:{line}",)
        fields = {"stack": str(line), "blocking": True, "label": "", "nbytes": 4} | fields
        call = Description(trace.key, key, pattern, pattern, place, **fields)
        if call not in self.templates:
            self.templates[call] = make_template(call, self.rank, tally=self.tally)
        route = Route(ALL_PATTERNS[pattern])
        made = Call(None, route, None, None, "cpu", True, thread=threading.get_ident())
        if call.is_message:
            trace.launch_message(made, Launch.nothing(), self.templates[call])
        else:
            trace.launch(made, Launch.nothing(), (self.templates[call],), record)
        self.waiting = self.world.now if waits else None

    def wake(self, at):
        if at < self.wake_at or self.wake_at <= self.world.now:
            self.wake_at = at
            self.world.at(at, self.step, at)

    def step(self, planned):
        if self.running and planned == self.wake_at:
            mail, self.inbox = self.inbox, []
            self.contacts.update(sender for sender, _ in mail)
            self.wake_at = self.world.now
            self.wake(self.world.now + self.auditor.step(mail, self.world.now) + 1e-6)

    def settle(self, scope, done=lambda: None):
        through = {state: state.trace.launched for state in self.states.values()}
        self.auditor.settle(
            Settlement(through, scope, done, covers_all_checks=True), self.world.now
        )
        self.wake(self.world.now)

    def die(self):
        self.running = False

    def depart(self, job_goes_on=False):
        """As at `destroy_process_group`, or with `job_goes_on` at `disable()`."""

        def leave():
            if self.running:
                self.auditor.leave(job_goes_on, self.world.now)
                self.auditor.abandon("tags did not arrive")
                self.running = False

        if self.running and self.calling:
            self.calling = False
            limit = budget.longest_wait(self.world.size) + budget.longest_grace(self.world.size)
            self.world.at(self.world.now + limit, leave)
            self.settle(Scope.COLLECTED, lambda: self.world.at(self.world.now, leave))


class World:
    def __init__(self, size, seed, delay=0.002, unguarded=()):
        self.size, self.delay, self.unguarded = size, delay, set(unguarded)
        self.random = random.Random(seed)
        self.now = self.server_seconds = 0.0
        self.traffic, self.firsts, self.numbers = Counter(), {}, Counter()
        self.groups, self._events, self._order = {}, [], itertools.count()
        self.ranks = [Rank(self, rank) for rank in range(size)]
        for rank in self.ranks:
            rank.wake(self.random.random() * 1e-3)

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def run_until(self, time):
        while self._events and self._events[0][0] <= time:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now = time

    def carry(self, sender, receiver, message):
        """Each inbox is read in the order in which it was written, after a random delay."""
        nbytes = len(message) + ENVELOPE_BYTES
        self.server_seconds += budget.SECONDS_PER_MESSAGE + nbytes * budget.SECONDS_PER_BYTE
        self.traffic.update(messages=1, bytes=nbytes)
        rank = self.ranks[receiver]
        rank.delivered_at = max(rank.delivered_at, self.now + self.random.random() * self.delay)
        self.at(
            rank.delivered_at, lambda: (rank.inbox.append((sender, message)), rank.wake(self.now))
        )

    def new_group(self, members, on_device=False):
        key, members = f"group {len(self.groups)}", tuple(members)
        self.groups[key] = members
        for index, member in enumerate(members):
            rank = self.ranks[member]
            state = rank.states[key] = GroupState(Group(key, index, members), "gloo", key)
            state.channels.all_started, state.on_device = True, on_device
            state.watch(rank.ring)
            if rank.running:
                rank.auditor.open(state, self.now)
        return key

    def call(self, key, pattern=ALL_GATHER, root=0, misordered=(), lag=0.0, unread=()):
        """All members make one call. On each rank in `misordered`, the output is misordered.

        A rank sees the call complete up to `lag` later. The ranks in `unread` never wait for it.
        """
        members, route = self.groups[key], Route(pattern, root)
        size = len(members)
        number = self.numbers[key] = self.numbers[key] + 1
        kind = _Reduction if pattern.reduces else _Exchange
        data = kind(self.random, route, size, sampled_receivers(number, size, self.size))
        for index, member in enumerate(members):
            rank = self.ranks[member]
            state = rank.states[key]
            if not (rank.running and rank.calling):
                continue
            fields = {"root": members[root] if pattern.rooted else None}
            if not data.sent or state.refusal:
                rank.launch(key, pattern.name, **fields)
                continue
            if (key, route) not in rank.plans:
                rank.plans[key, route] = plan_of(state.group, route)
            record = Record(rank.plans[key, route], number)
            record.sent = data.sent[index] if route.sends(index) else None
            rank.open_bytes += record.plan.record_bytes
            rank.peak_bytes = max(rank.peak_bytes, rank.open_bytes)
            if not data.is_judged(index) or member in unread:
                record.state = State.CLOSED
            else:
                held, order = (
                    data.misordered(index) if member in misordered else (data.held(index), None)
                )
                completed = self.now + self.random.random() * lag
                rank.outcomes[key, number] = outcome = Outcome(completed, order, record, held)
                self.at(completed, self.complete, outcome) if lag else self.complete(outcome)
            rank.launch(key, pattern.name, record=record, **fields)
            if state.channels.calls.is_awaited:
                rank.auditor.hurry(state, self.now)
                rank.wake(self.now)

    def complete(self, outcome):
        outcome.record.held, outcome.held = outcome.held, None
        outcome.record.state = State.MEASURED

    def log(self):
        return [line for rank in self.ranks for line in rank.log]

    def outcomes(self):
        return [outcome for rank in self.ranks for outcome in rank.outcomes.values()]


class _Exchange:
    """The digests of one call that moves chunks whole."""

    def __init__(self, generator, route, size, sampled):
        self.random, self.route, self.size = generator, route, size
        self.sent = [
            generator.randbytes(8 * (size if route.pattern.dealt else 1)) for _ in range(size)
        ]
        self.gathered = None if route.pattern.dealt else b"".join(self.sent)

    def is_judged(self, rank):
        return bool(self.route.senders(rank, self.size))

    def held(self, rank):
        senders = self.route.senders(rank, self.size)
        return self.gathered or b"".join([self.sent[s][8 * rank : 8 * rank + 8] for s in senders])

    def misordered(self, rank):
        if self.route.pattern is SCATTER:  # It gets its neighbour's chunk.
            other = rank ^ 1 if rank ^ 1 < self.size else rank - 1
            return self.held(other), (other,)
        order, slots = list(range(self.size)), array("Q", self.held(rank))
        left, right = self.random.sample(order, 2)
        order[left], order[right] = right, left
        slots[left], slots[right] = slots[right], slots[left]
        return slots.tobytes(), tuple(order)


class _Reduction:
    """The samples of one reduce-scatter. There are none if no receiver is sampled."""

    def __init__(self, generator, route, size, sampled):
        self.sampled, count = sampled, POSITIONS * len(sampled)
        rows = [[generator.gauss(0, 1) for _ in range(count)] for _ in range(size)] if count else []
        self.sent = [array("d", row).tobytes() for row in rows]
        self.sums = array("d", map(sum, zip(*rows, strict=True)))

    def is_judged(self, rank):
        return rank in self.sampled

    def held(self, rank):
        start = POSITIONS * self.sampled.index(rank)
        return self.sums[start : start + POSITIONS].tobytes()

    def misordered(self, rank):
        other = self.sampled[self.sampled.index(rank) - 1]
        return self.held(other), (other,)
