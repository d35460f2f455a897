"""When the job fails, or the guard does, the program sees what it would have seen unguarded."""

import ctypes
import os
import signal
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import rankguard
from tests import routes
from tests.jobs import ACCELERATOR_PATH, RAISE, SETTINGS, assert_clean, destroy, run_job
from tests.routes import payload, senders


def error_of(call):
    with pytest.raises(RuntimeError) as raised:
        call()
    return type(raised.value)


@pytest.mark.parametrize("env", [RAISE, *SETTINGS])
def test_survivors_of_a_killed_rank_get_torchs_error(env):
    def program(rank):
        routes.flat(payload(rank))
        dist.monitored_barrier()
        if rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        return error_of(lambda: routes.flat(payload(rank)))

    survivor = run_job(program, env=env, dying=(1,), timeout=20)[0]
    assert survivor.value is run_job(program, unguarded=(0, 1), dying=(1,))[0].value
    assert survivor.kinds == ["rank_failed"]
    assert survivor.stats.unverified["torch raised an error"] == 1


def test_a_rank_whose_sockets_close_before_it_is_seen_to_be_dead_is_still_named():
    def program(rank):
        dist.barrier()
        if rank == 1:
            time.sleep(2.2)  # By now its peer looks for the dead at every tick.
            libc = ctypes.PyDLL(None)  # It holds the GIL, so no thread of this rank can answer.
            for descriptor in set(os.listdir("/proc/self/fd")) - pytests:
                libc.shutdown(int(descriptor), socket.SHUT_RDWR)
            libc.usleep(100_000)
            libc.kill(os.getpid(), signal.SIGKILL)
        return error_of(lambda: routes.flat(payload(rank)))

    pytests = {each.name for each in Path("/proc/self/fd").iterdir() if each.is_socket()}
    survivor = run_job(program, dying=(1,), timeout=20)[0]
    assert survivor.kinds == ["rank_failed"]
    assert "killed" in survivor.findings[0].detail


@pytest.mark.parametrize("env", [RAISE, {"RANKGUARD_BATCH": "8"}])
def test_a_timeout_is_torchs_and_the_rank_can_exit_while_its_peer_is_stuck(env, tmp_path):
    def program(rank):
        group = dist.new_group(timeout=timedelta(seconds=1))
        if rank == 1:
            while not (tmp_path / "left").exists():
                time.sleep(0.01)
            return
        with pytest.raises(RuntimeError, match="Timed out"):
            routes.as_list(payload(rank), group)
        destroy()
        (tmp_path / "left").touch()

    rank = run_job(program, env=env, timeout=20)[0]
    assert (rank.kinds, rank.stats.unverified) == (["hang"], {"torch raised an error": 1})


def test_pairing_a_gather_with_an_all_to_all_fails_as_it_does_unguarded():
    def program(rank):
        group = dist.new_group(timeout=timedelta(seconds=1))
        if rank == 0:
            return error_of(lambda: routes.as_list(torch.zeros(2), group))
        return error_of(lambda: dist.all_to_all_single(torch.zeros(2), torch.zeros(2), group=group))

    assert [rank.value for rank in run_job(program, timeout=20)] == [RuntimeError] * 2


@pytest.mark.parametrize(
    ("module", "name", "env", "peer_verified"),
    [
        ("_record.readings", "host_digests", {}, 1),
        ("_record.readings", "device_digests", ACCELERATOR_PATH, 1),
        ("_record.plan", "metas_of", {}, 1),
        ("_record.plan", "metas_of", ACCELERATOR_PATH, 1),
        ("_hooks.kernels", "find_site", {}, 1),
        ("_record.templates", "make_plan", {}, 1),
        ("_runtime.respond", "judge", {}, 4),
    ],
)
def test_a_bug_of_ours_on_one_rank_is_logged_once_and_costs_only_those_calls(
    module, name, env, peer_verified
):
    def program(rank):
        with pytest.MonkeyPatch.context() as patch:
            if rank == 1:
                patch.setattr(sys.modules[f"rankguard.{module}"], name, lambda *_: 1 / 0)
            results = [senders(routes.flat(payload(rank))) for _ in range(3)]
        return [*results, senders(routes.flat(payload(rank)))]

    peer, buggy = run_job(program, env=RAISE | env, internal_errors=True)
    assert_clean([peer, buggy])
    assert peer.value == buggy.value == [(0, 1)] * 4
    assert (buggy.stats.verified, sum(buggy.stats.unverified.values())) == (1, 3)
    assert peer.stats.verified == peer_verified
    assert buggy.stderr.count("internal error (ZeroDivisionError)") == 1


def test_the_guard_says_so_and_stays_off_when_torch_lacks_a_hook():
    def program(rank, start):
        wait = dist.Work.wait
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(dist.distributed_c10d, "_new_group_with_tag")
            rankguard.enable()
        start()
        routes.flat(payload(rank))
        return rankguard.is_enabled(), type(wait) is type(dist.Work.wait)

    for rank in run_job(program, init=False, unguarded=(0, 1)):
        assert rank.value == (False, True)
        assert (rank.stats.verified, rank.stats.unverified) == (0, {})
        assert "the guard stays off" in rank.stderr
        assert "_new_group_with_tag" in rank.stderr
