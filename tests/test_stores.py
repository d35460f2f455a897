"""The audit works on any store, and a store that fails costs verdicts and nothing else."""

import fcntl
import itertools
import os
import resource
import signal
import socket
import sys
import threading
import time

import pytest
import torch.distributed as dist

import rankguard
from rankguard._hooks.stores import KEYS, borrow
from tests import faults, routes
from tests.interpreters import PYTHON
from tests.jobs import (
    ACCELERATOR_PATH,
    RAISE,
    STORES,
    assert_clean,
    await_condition,
    destroy,
    run_command,
    run_job,
    write_program,
)
from tests.routes import payload, senders
from tests.versions import STORE_HAS_QUEUES

ACTIONS = [pytest.param({}, id="log"), pytest.param(RAISE, id="raise")]
needs_queues = pytest.mark.skipif(not STORE_HAS_QUEUES, reason="torch's own client is in use")


class StoreInPython(dist.Store):
    """It has only what gloo needs."""

    def __init__(self, path, size):
        super().__init__()
        self.inner = dist.FileStore(str(path), size)

    def set(self, key, value):
        self.inner.set(key, value)

    def get(self, key):
        return self.inner.get(key)

    def add(self, key, amount):
        return self.inner.add(key, amount)

    def wait(self, *arguments):
        self.inner.wait(*arguments)

    def check(self, keys):
        return self.inner.check(keys)


class WholeStoreInPython(StoreInPython):
    def compare_set(self, key, expected, desired):
        return self.inner.compare_set(key, expected, desired)

    def delete_key(self, key):
        return self.inner.delete_key(key)


def gathers(rank, count):
    for _ in range(count):
        assert senders(routes.flat(payload(rank))) == tuple(range(dist.get_world_size()))


@pytest.mark.parametrize("action", ["log", "repair"])
@pytest.mark.parametrize("store", [*STORES, "python"])
@pytest.mark.thinned("action", every=2)
def test_a_misorder_is_recovered_on_every_kind_of_store(store, action, tmp_path):
    def program(rank, start):
        own = WholeStoreInPython(tmp_path / "store", 3)
        start(**({"store": own} if store == "python" else {}))
        routes.flat(payload(rank)[:1])
        routes.flat(payload(rank))
        destroy()

    env = {"RANKGUARD_ACTION": action}
    for rank in run_job(program, 3, init=False, store=store, fault="large", env=env):
        assert [f.recovered_ranks for f in rank.findings] == [faults.recovered(3)]
        assert (rank.stats.verified, rank.stats.unverified) == (2, {})


@pytest.mark.parametrize("env", ACTIONS)
def test_a_job_of_one_rank_on_a_hash_store_is_checked(env):
    def program(rank, start):
        start(store=dist.HashStore())
        gathers(rank, 3)

    assert_clean(run_job(program, 1, init=False, env=env), verified=3)


def test_on_a_store_that_lacks_an_operation_the_guard_is_inactive(tmp_path):
    def program(rank, start):
        start(store=(store := StoreInPython(tmp_path / "store", 2)))
        gathers(rank, 2)
        destroy()
        del store

    for rank in run_job(program, init=False):
        assert (rank.kinds, rank.stats.unverified) == (["guard_inactive"], {"guard inactive": 2})
        assert "the job's store cannot be written" in rank.findings[0].detail


def test_an_idle_job_does_not_grow_its_file_store(tmp_path):
    def program(rank, start):
        start(store=dist.FileStore(str(tmp_path / "store"), 2))
        gathers(rank, 2)
        rankguard.flush()
        dist.barrier()
        time.sleep(3)  # For the barrier's own verdict.
        size = (tmp_path / "store").stat().st_size
        time.sleep(2.2)
        growth = (tmp_path / "store").stat().st_size - size
        dist.barrier()
        return growth

    assert [rank.value for rank in run_job(program, init=False)] == [0, 0]


@pytest.mark.parametrize("kind", ["tcp", "tcp without libuv"])
def test_the_audit_leaves_no_key_behind_for_a_call(kind, tmp_path):
    def program(rank, start):
        start(store=(store := STORES[kind](tmp_path / "port", rank, 2)))
        keys = []
        for _ in range(2):
            gathers(rank, 100)
            dist.barrier()
            keys.append(store.num_keys())
            dist.barrier()
        return keys[1] - keys[0]

    for rank in run_job(program, init=False, env=RAISE):
        assert rank.value <= 4  # An inbox's bell comes and goes.


@pytest.mark.parametrize("env", [*ACTIONS, pytest.param(ACCELERATOR_PATH, id="accelerator")])
@pytest.mark.parametrize(
    ("fate", "reason"),
    [
        pytest.param(signal.SIGSTOP, "tags did not arrive", id="frozen"),
        pytest.param(signal.SIGKILL, "the store has gone", id="dead", marks=needs_queues),
    ],
)
@pytest.mark.thinned("env", every=2)
def test_a_store_that_fails_costs_only_verdicts(store_server, fate, reason, env):
    def program(rank, start):
        start(store=dist.TCPStore("127.0.0.1", store_server.port))
        gathers(rank, 5)
        rankguard.flush()
        dist.barrier()
        if rank == 0:
            os.kill(store_server.pid, fate)
            time.sleep(0.1)
        dist.barrier()
        gathers(rank, 200)

    ranks = run_job(program, init=False, env=env, timeout=40)
    assert_clean(ranks, 5, {reason: 200})
    for rank in ranks:
        assert all("no finding on rank" in line for line in rank.stderr.splitlines())


def test_verdicts_come_again_when_a_frozen_store_thaws(store_server):
    def program(rank, start):
        start(store=dist.TCPStore("127.0.0.1", store_server.port))
        for fate in (signal.SIGSTOP, signal.SIGCONT):
            dist.barrier()
            os.kill(store_server.pid, fate)
            gathers(rank, 20)
        await_condition(lambda: rankguard.stats().verified == 40)

    assert_clean(run_job(program, init=False, env=RAISE), verified=40)


def test_with_the_store_frozen_a_wrong_own_slot_is_still_logged(store_server):
    def program(rank, start):
        start(store=dist.TCPStore("127.0.0.1", store_server.port))
        dist.barrier()
        os.kill(store_server.pid, signal.SIGSTOP)
        routes.flat(payload(rank))
        os._exit(0)

    first, *misplaced = run_job(program, 3, init=False, fault="miswired")
    assert first.stderr == ""
    assert all("order_mismatch" in rank.stderr for rank in misplaced)


@pytest.mark.parametrize("ending", ["dist.destroy_process_group()", "pass"])
def test_with_the_store_frozen_a_program_exits_0(store_server, ending, tmp_path):
    source = f"""
        import os, signal, sys, torch, torch.distributed as dist, rankguard

        if os.fork():  # A child always has Python's whole shutdown.
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        store = dist.TCPStore("127.0.0.1", {store_server.port})
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        os.kill({store_server.pid}, signal.SIGSTOP)
        dist.all_gather([torch.zeros(1)], torch.ones(1))
        {ending}
        """
    result = run_command(*PYTHON, write_program(tmp_path, source))
    assert result.returncode == 0, result.stderr
    assert len(result.stderr.splitlines()) == 1


@needs_queues
@pytest.mark.parametrize("env", ACTIONS)
@pytest.mark.parametrize("ending", [destroy, lambda: None], ids=["destroy", "exit"])
def test_a_rank_0_that_hosts_the_store_and_leaves_first_leaves_the_verdicts(ending, env, tmp_path):
    def program(rank):
        others = dist.new_group([1, 2])
        gathers(rank, 20)
        host_lives = os.open(tmp_path / "lock", os.O_CREAT | os.O_RDWR)
        if rank == 0:
            fcntl.flock(host_lives, fcntl.LOCK_EX)
            dist.barrier()
            ending()
            sys.exit()
        dist.barrier()
        fcntl.flock(host_lives, fcntl.LOCK_SH)
        return senders(routes.as_list(payload(rank - 1), others))

    host, *others = run_job(program, 3, env=env)
    assert_clean(others, 20, {"the store has gone": 1})
    assert [rank.value for rank in others] == [(0, 1)] * 2
    assert "agreed on 21 collectives" in host.stderr
    assert all("frame #" not in rank.stderr and "[W" not in rank.stderr for rank in (host, *others))


def test_a_poll_whose_time_is_up_before_it_has_begun_to_wait_still_returns():
    """It takes a pause of a microsecond at just the wrong moment, hence the many polls."""

    def program(rank, start):
        return any(borrow(dist.HashStore(), KEYS, "inbox", 1).pop(1e-9) for _ in range(30_000))

    assert run_job(program, 1, init=False, timeout=30)[0].value is False


@needs_queues
@pytest.mark.parametrize("error", [ConnectionResetError, ConnectionRefusedError])
@pytest.mark.parametrize("failures", [1, 3, 1000])
def test_connections_that_the_server_turns_away_cost_no_check(error, failures):
    def program(rank, start):
        real, attempts = socket.create_connection, itertools.count(1)

        def connect(*arguments):
            if rank == 1 and next(attempts) <= failures:
                raise error
            return real(*arguments)

        socket.create_connection = connect
        start()
        gathers(rank, 3)

    assert_clean(run_job(program, init=False), verified=3)


@needs_queues
def test_a_connection_that_is_cut_in_the_midst_of_a_job_is_made_again():
    def program(rank, start):
        real, made = socket.create_connection, []
        socket.create_connection = lambda *arguments: made.append(real(*arguments)) or made[-1]
        start()
        gathers(rank, 3)
        rankguard.flush()
        dist.barrier()
        count = len(made)
        made[-1].shutdown(socket.SHUT_RDWR)
        await_condition(lambda: len(made) > count)
        gathers(rank, 3)

    assert_clean(run_job(program, init=False), verified=6)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(("limit", "ours"), [(1024, 1), (256, 0)])
def test_a_rank_takes_one_of_the_servers_descriptors_if_it_has_them_to_spare(
    limit, ours, store_server
):
    def program(rank, start):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
        start(store=dist.PrefixStore(job, dist.TCPStore("127.0.0.1", store_server.port)))
        gathers(rank, 3)
        rankguard.flush()
        dist.barrier()
        count = len(os.listdir(f"/proc/{store_server.pid}/fd"))
        dist.barrier()
        return count

    job = "plain"
    plain = run_job(program, 3, init=False, unguarded=range(3))
    job = "guarded"
    guarded = run_job(program, 3, init=False)
    assert_clean(guarded, verified=3)
    assert guarded[0].value - plain[0].value == 3 * ours


@pytest.mark.parametrize(
    "call", [routes.as_list, lambda mine, group: dist.all_reduce(mine, group=group)]
)
@pytest.mark.parametrize("gone", [0, 1])
@pytest.mark.thinned("gone", every=2)
def test_one_wait_for_a_peer_that_is_gone_serves_all_groups(call, gone, store_server, tmp_path):
    """With a wait for each group, the job would not end within its timeout."""

    def program(rank, start):
        start(store=dist.TCPStore("127.0.0.1", store_server.port))
        groups, survivors = [dist.new_group() for _ in range(40)], dist.new_group([1 - gone, 2])
        for group in groups:
            call(payload(rank), group)
        dist.barrier()
        if rank == gone:
            os._exit(0)
        for group in groups:
            dist.destroy_process_group(group)
        before = rankguard.stats().verified
        routes.as_list(payload(rank), survivors)
        await_condition(lambda: rankguard.stats().verified > before)  # A flush is brief by now.
        return rankguard.stats().verified - before

    def on_its_own_host(rank):
        (tmp_path / str(rank)).mkdir()
        return {"TMPDIR": str(tmp_path / str(rank))}

    ranks = run_job(program, 3, init=False, env=on_its_own_host, timeout=30)
    assert [ranks[rank].value for rank in (1 - gone, 2)] == [1, 1]


def test_a_thread_may_wait_in_the_store_whose_client_the_guard_has_to_share(store_server):
    def program(rank, start):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
        start(store=(store := dist.TCPStore("127.0.0.1", store_server.port)))
        listener = threading.Thread(target=store.wait, args=(["stop"],))
        if rank == 1:
            listener.start()
        for _ in range(15):
            gathers(rank, 1), time.sleep(0.1)
        listener.join() if rank else store.set("stop", "now")

    assert_clean(run_job(program, init=False, timeout=30), verified=15)
