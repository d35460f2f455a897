"""The thread that runs the protocol, and the bounded ways in which the program waits for it.

`_exchange/budget.py` has the limit of each wait. After a wait for a verdict has run out, the
group's calls do not wait again until a verdict comes.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from rankguard._base.text import printable
from rankguard._base.threads import stay_unlisted
from rankguard._exchange import budget
from rankguard._exchange.messages import Leaving, one_piece
from rankguard._exchange.roster import Roster
from rankguard._hangs.failure import Failure
from rankguard._hangs.own_failure import GRACE_SECONDS, STOP_SECONDS
from rankguard._logging import log
from rankguard._logging.internal_errors import log_internal_error, log_internal_errors
from rankguard._model import reasons
from rankguard._model.finding import Finding
from rankguard._model.site import Site
from rankguard._record.group import GroupState
from rankguard._record.record import Record
from rankguard._report.last_calls import LastCalls
from rankguard._report.local_files import remove_old_files
from rankguard._report.reporter import reporter
from rankguard._runtime.auditor import Auditor
from rankguard._runtime.process import Process
from rankguard._runtime.settlement import Scope, Settlement
from rankguard._runtime.timeline import Timeline

_JOIN_SECONDS = 1.0
# After a wait for verdicts has run out, a peer or the store is probably gone. So for a while the
# waits are only this part of their usual length.
_SHORT_WAIT, _SHORT_WAITS_SECONDS = 0.1, 60.0
_ADVICE = (
    "each call waits for its verdict, which in a job of this size is slow and loads the store."
    " RANKGUARD_ACTION=raise with RANKGUARD_BATCH=64 waits once in 64 calls, and log never does."
)

# From a group, an op and a site. The callable tells whether this rank is the first to warn.
WarnInactive = Callable[[GroupState, str, Site, Callable[[], bool]], None]


class Audit:
    """The methods are for the program's threads. None of them touches the store."""

    def __init__(
        self,
        roster: Roster,
        last_calls: LastCalls,
        timeline: Timeline,
        rank: int,
        warn: WarnInactive,
    ) -> None:
        world_size, self._meter = roster.job.size, timeline.meter
        self._connection, self._last_calls = roster.connection, last_calls
        self.longest_wait = budget.longest_wait(world_size)
        self._grace_seconds = budget.longest_grace(world_size)
        self._short_waits_until = 0.0
        self._states: set[GroupState] = set()
        self._longest_inquiry = 2 * budget.longest_silence(world_size)
        self.has_missed_a_guard = False
        self._advises = rank == 0 and world_size >= budget.LARGE_JOB

        def warn_inactive(op: str, site: Site, state: GroupState) -> None:
            self.has_missed_a_guard = True
            warn(state, op, site, partial(roster.is_first_to, "warn"))

        self._roster, self._acts = roster, dict[str, bool]()
        self.process = process = Process(last_calls, timeline, warn_inactive, self._is_first_to)
        self._auditor = Auditor(roster, rank, world_size, process)
        self._commands: deque[Callable[[float], object]] = deque()  # Each takes the time.
        self._unlogged: deque[Finding] = deque()
        self._unopened: deque[GroupState] = deque()
        self._noticed: set[GroupState] = set()  # So that a stuck thread's commands do not pile up.
        self._waits: set[threading.Event] = set()  # They all end when the thread does.
        self.admitted_bytes = 0  # Of all records so far. The program's threads add to it.
        self._stopped: str | None = None  # Why no more verdicts will come, as a reason.
        self._ended, self._is_stopping = threading.Event(), threading.Event()
        self._turn = threading.RLock()  # To use the auditor once the thread has stopped.
        self._ident = _thread.start_new_thread(self._run, (roster,))

    def open(self, state: GroupState) -> None:
        self._states.add(state)
        if self._stopped is None:
            self._unopened.append(state)
            self._connection.wake()
        if self._stopped is not None:  # It may have stopped meanwhile.
            state.refuse(self._stopped)

    @property
    def has_room(self) -> bool:
        """Whether the records that are not done with are within their memory budget."""
        return self.admitted_bytes - self.process.released_bytes < budget.JOURNAL_BYTES

    def notice(self, state: GroupState) -> None:
        """A call has been launched that this rank, or another, will wait for."""
        if state not in self._noticed:
            self._noticed.add(state)
            self._command(partial(self._notice, state))

    def log_if_first(self, finding: Finding) -> None:
        """Log a finding that other ranks may have made too, unless one of them has logged it."""
        is_programs = threading.get_ident() != self._ident
        if is_programs and (finding.severity == "error" or self._stopped is not None):
            log.finding(finding)  # The program may be about to die of it.
            return
        self._unlogged.append(finding)
        if is_programs and self._stopped is None:
            self._command(lambda now: self._log_unlogged())
        else:
            self._log_unlogged()

    def await_answer(self, record: Record, state: GroupState, seconds: float) -> bool:
        """Wait for the answer on a record that has a waiter. Returns whether it came."""
        waiter = record.waiter
        assert waiter is not None
        if self._advises and reporter.settings.waits_at_each_call:
            self._advises = False
            log.notice("large_job", _ADVICE)
        if record.answer is None and not state.channels.is_unanswered and self._stopped is None:
            # Peers with this rank's settings send their tags unasked.
            unasked = state.channels.all_started and reporter.settings.waits_at_each_call
            if not waiter.wait(budget.usual_lag(state.group.size) if unasked else 0):
                self._command(partial(self._auditor.request, state, record.number))
                waiter.wait(min(seconds, self._patience))
            if record.answer is None and seconds >= self.longest_wait:
                self._stop_waiting_for([state])
        return record.answer is not None

    def settle(self, through: Mapping[GroupState, int], all_checks: bool = False) -> None:
        """Wait for the verdicts on each group's calls, up to a number, whose bytes have arrived.

        With `all_checks`, also for the other checks of what every member has done by now.
        """
        through = _worth_waiting_for(through, all_checks)
        self._stop_waiting_for(self._settle(through, Scope.ARRIVED, self._patience, all_checks))

    def catch_up(self, states: Iterable[GroupState]) -> None:
        """Like `settle` for all calls, but it waits for the thread even if there are none."""
        through = {
            state: state.trace.launched for state in states if not state.channels.is_unanswered
        }
        self._settle(through, Scope.ARRIVED, self._patience, all_checks=True)

    def flush(self, states: Iterable[GroupState], scope: Scope = Scope.COMPLETED) -> None:
        """Also wait, less long, for the calls that may have completed without their peers."""
        through = {state: state.trace.launched for state in states}
        self.settle({s: last for s, last in through.items() if not s.has_failed}, all_checks=True)
        through = _worth_waiting_for(through, all_checks=True)
        if scope is Scope.COLLECTED:
            through = {s: last for s, last in through.items() if s.awaited_in_vain != s.trace.begun}
        for state in self._settle(through, scope, self._longest_grace, all_checks=True):
            if scope is Scope.COLLECTED:
                state.awaited_in_vain = state.trace.begun

    def explain_failure(self) -> None:
        """A call has failed for lack of a peer or of time. Wait briefly for its explanation."""
        self._explain_failure()
        if self._auditor.watch.suspects_a_stop:
            time.sleep(STOP_SECONDS)
            self._explain_failure()

    def tell_of_own_failure(self, is_sure: bool) -> Failure | None:
        """This rank is failing. Wait briefly to learn if it is ahead of the rest, and if so say it.

        If it is not `is_sure` to fail, and no peer waits for it, the failure is returned untold.
        """
        watch, untold = self._auditor.watch, list[Failure]()

        def conclude(failure: Failure | None, is_awaited: bool) -> None:
            if failure is not None and (is_sure or is_awaited):
                watch.speaker.report_failure(
                    failure, has_store=threading.get_ident() == self._ident
                )
                if (ending := self.process.ending) is not None:
                    self.process.note_ending(ending._replace(is_told=True))
            elif failure is not None:
                untold.append(failure)

        def start(done: Callable[[], object], now: float) -> None:
            def conclude_and_wake(failure: Failure | None, is_awaited: bool) -> None:
                conclude(failure, is_awaited)
                done()

            watch.own_failure.begin(conclude_and_wake, now)

        if self._may_wait():
            self._await(start, GRACE_SECONDS + self._longest_inquiry)
            self._command(watch.conclude_own_failure_alone)  # If there has been no verdict.
        else:
            watch.own_failure.begin(conclude, time.monotonic())
        if self._stopped is not None and self._ended.wait(_JOIN_SECONDS):
            self._without_thread(lambda: watch.conclude_own_failure_alone(time.monotonic()))
        return next(iter(untold), None)

    def drop(self, states: list[GroupState]) -> None:
        self.flush(states, Scope.COLLECTED)
        for state in states:
            self._command(partial(self._auditor.drop, state))
        self._states.difference_update(states)
        dropped = {state: 0 for state in states if not state.channels.is_unanswered}
        self._stop_waiting_for(self._settle(dropped, Scope.ARRIVED, self._patience))

    def stop(self, states: list[GroupState], job_goes_on: bool, hosts_store: bool) -> None:
        """Settle what is open, count what cannot be, and end the thread."""
        try:
            self._is_stopping.set()
            self._command(self._auditor.look_for_the_dead)
            self.flush(states, Scope.COLLECTED)
            if hosts_store and not job_goes_on and self._may_wait():
                self._await(self._auditor.close_store, self._longest_grace)
        finally:
            self._command(partial(self._leave, job_goes_on))
            if self._may_wait() and not self._ended.wait(_JOIN_SECONDS):
                self._stopped = self._stopped or reasons.TAGS_LOST
                self._connection.interrupt()
            self._ended.wait(_JOIN_SECONDS)
            if self._ended.is_set() and not job_goes_on and self._stopped != reasons.INTERNAL_ERROR:
                self._without_thread(lambda: self._auditor.watch.end(False, time.monotonic()))
            self._abandon()
            reporter.set_stall(None)
            reporter.ledger.close_pending(self._stopped or reasons.TAGS_LOST)

    def _explain_failure(self) -> None:
        watch = self._auditor.watch
        if self._may_wait():
            self._await(partial(watch.on_failure, True), self._longest_inquiry)
        # The store may have gone with that peer.
        if self._stopped is not None and self._ended.wait(_JOIN_SECONDS):
            self._without_thread(lambda: watch.on_failure(False, tuple, time.monotonic()))

    @property
    def _patience(self) -> float:
        return self._shortened(self.longest_wait)

    @property
    def _longest_grace(self) -> float:
        return self._shortened(self._grace_seconds)

    def _shortened(self, seconds: float) -> float:
        return seconds * _SHORT_WAIT if time.monotonic() < self._short_waits_until else seconds

    def _stop_waiting_for(self, states: Iterable[GroupState]) -> None:
        for state in states:
            state.channels.is_unanswered = True
            self._short_waits_until = time.monotonic() + _SHORT_WAITS_SECONDS

    def _settle(
        self, through: dict[GroupState, int], scope: Scope, seconds: float, all_checks: bool = False
    ) -> list[GroupState]:
        """Returns the groups that were not settled in time.

        What holds up one group, such as a dead peer, often holds up the rest. So a wait that is
        not over soon takes in all of the process's groups, and need not be repeated for each.
        """
        others: dict[GroupState, int] = {}

        def start(groups: dict[GroupState, int], done: Callable[[], object], now: float) -> None:
            self._auditor.settle(Settlement(groups, scope, done, all_checks), now)

        def take_in_the_others() -> None:
            waited_for = set(through)
            rest = (
                s for s in list(self._states) if not (s.channels.is_unanswered or s in waited_for)
            )
            others.update({state: state.trace.launched for state in rest})
            self._command(partial(start, others, lambda: None))

        is_due = bool(through) and self._may_wait()
        if is_due and not self._await(partial(start, through), seconds, take_in_the_others):
            return [*list(through), *list(others)]
        if self._ended.is_set():
            self._abandon()
        return []

    def _await(
        self,
        start: Callable[[Callable[[], object], float], None],
        seconds: float,
        if_slow: Callable[[], None] | None = None,
    ) -> bool:
        """Have the thread call `start(done, now)`. Returns whether it was done in time."""
        done = threading.Event()
        self._waits.add(done)
        try:
            self._command(partial(start, done.set))
            if self._ended.is_set() or done.wait(seconds * _SHORT_WAIT):
                return True
            if if_slow is not None:
                if_slow()
            return done.wait(seconds * (1 - _SHORT_WAIT))
        finally:
            self._waits.discard(done)

    def _log_unlogged(self) -> None:
        while self._unlogged:
            finding = self._unlogged.popleft()
            # Hosts may keep the program in different folders.
            act = f"log {finding.kind} {finding.severity} {os.path.basename(finding.site)}"
            with log_internal_errors:
                if self._is_first_to(printable(act)):
                    log.finding(finding)

    def _is_first_to(self, act: str) -> bool:
        """Only this thread may use the store, and only until it stops."""
        if act not in self._acts and threading.get_ident() == self._ident:
            with contextlib.suppress(OSError):
                self._acts[act] = self._stopped is not None or self._roster.is_first_to(act)
        return self._acts.get(act, True)

    def _may_wait(self) -> bool:
        # A logging handler runs on the audit's thread, and may call `stats()`.
        return self._stopped is None and threading.get_ident() != self._ident

    def _command(self, command: Callable[[float], object]) -> None:
        if self._stopped is None:
            self._commands.append(command)
            self._connection.wake()

    def _notice(self, state: GroupState, now: float) -> None:
        self._noticed.discard(state)
        self._auditor.hurry(state, now)

    def _leave(self, job_goes_on: bool, now: float) -> None:
        self._stopped = self._stopped or reasons.TAGS_LOST
        self._auditor.leave(job_goes_on, now)

    def _run(self, roster: Roster) -> None:
        try:
            self._serve(roster)
        except OSError:
            self._stopped = self._stopped or reasons.STORE_GONE
        except Exception as error:
            self._stopped = self._stopped or reasons.INTERNAL_ERROR
            log_internal_error(error)
            with contextlib.suppress(Exception):
                roster.leave(one_piece(Leaving(False, None, {})))
        finally:
            with log_internal_errors:
                self._abandon()
                self._log_unlogged()
            with log_internal_errors:
                self._connection.close()
            stay_unlisted()
            self._ended.set()
            for done in list(self._waits):
                done.set()
        if self._stopped == reasons.STORE_GONE:
            with log_internal_errors:
                self._watch_without_store()

    def _watch_without_store(self) -> None:
        """The store's host may be the very rank that a device now waits for, without a sign."""
        watch = self._auditor.watch
        while any(state.aborts_at_timeout for state in list(self._states)):
            self._without_thread(lambda: watch.tick_without_store(time.monotonic()))
            if self._is_stopping.wait(budget.TICK_SECONDS):
                return

    def _serve(self, roster: Roster) -> None:
        seconds = refresh_at = 0.0
        if self._last_calls.path is not None:
            remove_old_files(os.path.dirname(self._last_calls.path))
        while self._stopped is None:
            stay_unlisted()
            mail = roster.receive(seconds)
            now = time.monotonic()
            commands = [self._commands.popleft() for _ in range(len(self._commands))]
            while self._unopened:  # After that, so that the commands' groups are among them.
                self._auditor.open(self._unopened[0], now)
                self._unopened.popleft()
            for command in commands:
                command(now)
            if self._stopped is None:
                seconds = self._auditor.step(mail, now)
                thread = self._meter.stopwatch.thread
                seconds = min(seconds, self._meter.profile.sample(thread, time.monotonic()))
                if now >= refresh_at:
                    refresh_at = now + budget.TICK_SECONDS
                    reporter.refresh()

    def _abandon(self) -> None:
        def abandon() -> None:
            for state in list(self._unopened):
                self._auditor.follow(state, time.monotonic())
            self._auditor.abandon(self._stopped or reasons.TAGS_LOST)

        self._without_thread(abandon)

    def _without_thread(self, action: Callable[[], object]) -> None:
        if self._turn.acquire(timeout=_JOIN_SECONDS):  # A logging handler may be holding it.
            try:
                action()
            finally:
                self._turn.release()


def _worth_waiting_for(
    through: Mapping[GroupState, int], all_checks: bool
) -> dict[GroupState, int]:
    return {
        state: last
        for state, last in through.items()
        if not state.channels.is_unanswered
        and (last or (all_checks and any(channel.reached for channel in state.channels.all())))
    }
