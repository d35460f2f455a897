"""An exception at any line of the guard, on one rank: a bug of ours, or a signal handler's."""

import contextlib
import gc
import linecache
import os
import random
import signal
import sys

import pytest
import torch
import torch.distributed as dist

import rankguard
from rankguard._exchange import budget
from rankguard._runtime.thread import Audit
from tests.interpreters import THOROUGH
from tests.jobs import ACCELERATOR_PATH, RAISE, repeat, run_job
from tests.versions import STORE_HAS_QUEUES

pytestmark = pytest.mark.skipif(
    not STORE_HAS_QUEUES,
    reason="these restart the guard hundreds of times, which takes minutes here",
)

PACKAGE = os.path.dirname(rankguard.__file__)
# Torch calls these. They only call on, inside a `try`, so their own lines cannot have a bug.
HOOKS = {"entry", "kernel", "wait"}
# Python runs nothing at the first of these lines, and an error at the second is torch's own.
NOT_OURS = "try:", "self.results = (self._start("
ENVIRONMENTS = [
    pytest.param({}, id="log"),
    pytest.param(RAISE, id="raise"),
    pytest.param(ACCELERATOR_PATH, id="accelerator"),
]


class Deadline(Exception):
    pass


class Saboteur:
    """Raises at the first line of the guard that it has not yet raised at.

    Unless THOROUGH is set, a bug takes the even lines and an interrupt the odd ones.
    """

    def __init__(self, error):
        self.error, self.lines, self.is_armed = error, set(), False

    def __call__(self, frame, event, _):
        code = frame.f_code
        if not code.co_filename.startswith(PACKAGE):
            return None
        line = code.co_filename, frame.f_lineno
        if line in self.lines or event != "line" or not self.is_armed:
            return self
        if not THOROUGH and frame.f_lineno % 2 != (self.error is KeyboardInterrupt):
            return self
        is_hook = code.co_name in HOOKS and "_hooks" in code.co_filename
        if not is_hook and not linecache.getline(*line).strip().startswith(NOT_OURS):
            self.lines.add(line)
            self.is_armed = False
            raise self.error(f"at {line}")
        return self

    @contextlib.contextmanager
    def armed(self):
        self.is_armed = True
        sys.settrace(self)
        try:
            yield
        finally:
            sys.settrace(None)


def gather(rank, value, around=contextlib.nullcontext, async_op=False):
    """As a program that survives an interrupt would: it repeats a call that was not launched."""
    count = dist.group.WORLD._get_sequence_number_for_group
    before, mine, output = count(), torch.tensor([value + rank]), torch.tensor([-1, -1])
    interrupted = False
    try:
        with around():
            work = dist.all_gather_into_tensor(output, mine, async_op=async_op)
            if async_op:
                work.wait()
    except (KeyboardInterrupt, Deadline):
        interrupted = True
        if count() == before:
            dist.all_gather_into_tensor(output, mine)
    if interrupted:
        while output.tolist() != [value, value + 1]:
            pass
    assert output.tolist() == [value, value + 1]
    output.zero_()
    dist.barrier()
    return interrupted


def start_afresh(**settings):
    """Returns how many calls had been left without a verdict or a reason."""
    rankguard.flush()
    dist.barrier()
    pending = rankguard.stats().unverified.get("check still pending", 0)
    rankguard.enable(**{"accelerator_path": "RANKGUARD_ACCELERATOR_PATH" in os.environ} | settings)
    return pending


def all_agree(flag):
    dist.broadcast(tensor := torch.tensor([int(flag)]), 1)
    return bool(tensor)


WAYS = {  # The settings, and whether the call is asynchronous.
    "raise": ({"action": "raise"}, False),
    "accelerator": ({"action": "log", "accelerator_path": True}, True),
    "log": ({"action": "log"}, False),
    "awaited": ({"action": "log"}, True),
}


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize(
    "ways",
    [
        pytest.param(WAYS, id="each line in the first way that reaches it"),
        *(pytest.param([way], id=way, marks=repeat) for way in list(WAYS)[1:]),
    ],
)
def test_an_exception_at_any_line_of_a_call_costs_only_verdicts(ways, error):
    def program(rank):
        saboteur, calls, reached = Saboteur(error), 0, 0
        around = saboteur.armed if rank == 1 else contextlib.nullcontext
        for settings, async_op in map(WAYS.get, ways):
            saboteur.is_armed = False
            start_afresh(**settings)
            while not all_agree(saboteur.is_armed):
                reached += gather(rank, calls, around, async_op)
                gather(rank, calls + 1)
                calls += 2
                assert start_afresh(**settings) == 0
        return len(saboteur.lines), reached, calls

    # With all the ways in one job, it reaches more lines than any one of them does.
    timeout = 150 if len(ways) == 1 else 300
    peer, victim = run_job(program, internal_errors=True, timeout=timeout)
    lines, reached, calls = victim.value
    assert lines > 150
    assert reached == (lines if error is KeyboardInterrupt else 0)
    assert peer.findings == victim.findings == []
    assert peer.stats.verified + sum(peer.stats.unverified.values()) == calls
    assert victim.stats.verified + sum(victim.stats.unverified.values()) >= calls
    assert "internal error" not in peer.stderr


@pytest.mark.parametrize(
    "error", [pytest.param(ZeroDivisionError, marks=repeat), KeyboardInterrupt]
)
def test_an_exception_at_any_line_of_an_all_reduce_never_slips_its_number_into_a_finding(error):
    def program(rank):
        saboteur, count = Saboteur(error), dist.group.WORLD._get_sequence_number_for_group
        reached = 0
        while not all_agree(saboteur.is_armed):
            before, total = count(), torch.ones(1)
            try:
                with saboteur.armed() if rank == 1 else contextlib.nullcontext():
                    dist.all_reduce(total)
            except KeyboardInterrupt:
                reached += 1
                if count() == before:
                    dist.all_reduce(total)
            dist.barrier()
            assert total.item() == 2
            dist.broadcast(torch.ones(3), 0)
            start_afresh()
        return len(saboteur.lines), reached

    peer, victim = run_job(program, internal_errors=True, timeout=150)
    lines, reached = victim.value
    assert lines > (100 if THOROUGH else 50)
    assert reached == (lines if error is KeyboardInterrupt else 0)
    assert peer.findings == victim.findings == []
    assert peer.stats.paired > lines


@pytest.mark.parametrize("env", [pytest.param({}, marks=repeat), RAISE], ids=["log", "raise"])
def test_an_exception_at_any_line_of_the_audit_costs_only_verdicts(env):
    def program(rank):
        saboteur, serve, calls = Saboteur(ZeroDivisionError), Audit._serve, 0

        def sabotaged(*arguments):
            with saboteur.armed():
                serve(*arguments)

        budget.longest_wait = budget.longest_grace = lambda world_size: 1
        if rank == 1:
            Audit._serve = sabotaged
        lines = -1
        while all_agree(len(saboteur.lines) > lines):
            lines = len(saboteur.lines)
            start_afresh()
            gather(rank, calls)
            for root in range(2):  # A root collects, so rank 1 takes both parts.
                dist.scatter(torch.empty(1), [torch.zeros(1), torch.ones(1)] * (rank == root), root)
            calls += 3
            rankguard.flush()
        return lines, calls

    ranks = run_job(program, env=env, internal_errors=True, timeout=150)
    lines, calls = ranks[1].value
    assert lines > 200
    for rank in ranks:
        assert rank.findings == []
        assert "check still pending" not in rank.stats.unverified
        assert rank.stats.verified + sum(rank.stats.unverified.values()) == calls


@pytest.mark.parametrize("env", ENVIRONMENTS)
@pytest.mark.thinned("env")
def test_every_exception_of_a_real_signal_handler_reaches_the_program(env):
    def program(rank):
        raised, armed, delays = [], [], random.Random(0)

        def handler(number, frame):
            if armed:
                raised.append(armed.pop())
                raise Deadline

        @contextlib.contextmanager
        def deadline():
            try:
                armed.append(None)
                signal.setitimer(signal.ITIMER_REAL, 1e-5 + delays.random() * 1e-3)
                yield
            finally:
                armed.clear()

        gc.disable()  # Python drops what is raised in a finalizer, as of earlier tests' garbage.
        signal.signal(signal.SIGALRM, handler)
        caught = 0
        for step in range(200 if THOROUGH else 80):
            caught += gather(rank, step, deadline if rank == 1 else contextlib.nullcontext)
            gather(rank, step)
            start_afresh()
        return len(raised), caught

    peer, victim = run_job(program, env=env, timeout=150)
    raised, caught = victim.value
    assert raised == caught > 20, victim.stderr
    assert peer.findings == victim.findings == []
