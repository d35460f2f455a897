"""Verdicts that are awaited once in N calls give the same findings, later."""

import gc
import os
import time
import weakref

import pytest
import torch
import torch.distributed as dist

import rankguard
from tests import faults, routes
from tests.jobs import (
    ACCELERATOR_PATH,
    BATCH,
    PATHS,
    RAISE,
    assert_clean,
    destroy,
    each_with,
    run_job,
)
from tests.routes import payload


def small(rank):
    return routes.flat(torch.ones(2) * rank)


@pytest.mark.parametrize("env", each_with(BATCH, PATHS))
def test_a_batch_gives_the_findings_of_single_calls(env):
    def program(rank):
        for _ in range(3):
            small(rank)
            routes.as_list(payload(rank))
            dist.all_to_all_single(
                torch.empty(4, 512), torch.arange(2048.0).view(4, 512) + rank / 8
            )
            routes.to_root(payload(rank))
        routes.awaited(payload(rank))
        rankguard.flush()

    def essence(rank):
        findings = sorted(rank.findings, key=lambda finding: finding.sequence)
        return rank.stats, [
            (f.kind, f.site, f.sequence, f.recovered_ranks, f.detail) for f in findings
        ]

    batched, single = (run_job(program, 4, fault="large", env=e) for e in (env, {}))
    assert list(map(essence, batched)) == list(map(essence, single))
    assert len(single[0].findings) == 10


@pytest.mark.parametrize("env", each_with(BATCH, PATHS))
def test_the_own_slot_is_checked_at_once_and_the_rest_with_the_nth_call(env):
    def program(rank):
        raised_at = []
        for step in range(1, 9):
            try:
                routes.flat(payload(rank)) if step == 2 else small(rank)
            except rankguard.RankOrderError as error:
                raised_at.append((step, error.finding.sequence))
        return raised_at

    ranks = run_job(program, 3, fault="large", env=RAISE | env)
    assert [rank.value for rank in ranks] == [[(4, 2)], [(2, 2)], [(2, 2)]]
    assert [f.recovered_ranks for f in ranks[1].findings] == [faults.recovered(3)]


@pytest.mark.parametrize("env", each_with(BATCH, PATHS))
def test_a_waiting_batch_is_pending_and_keeps_no_payload(env):
    def program(rank):
        mine = payload(rank)
        references = [weakref.ref(t.untyped_storage()) for t in (mine, routes.flat(mine)[0])]
        del mine
        pending = rankguard.stats().unverified  # Before the audit's next round.
        time.sleep(0.1)  # Gloo's worker lets go of the call on its own thread.
        gc.collect()
        dist.barrier()
        return [reference() for reference in references], pending

    ranks = run_job(program, env=env)
    assert_clean(ranks, verified=1)
    assert ranks[0].value == ([None, None], {"check still pending": 1})


def test_the_last_batch_is_settled_at_destroy():
    def program(rank):
        if rank:
            return routes.flat(payload(rank)) and None
        routes.flat(payload(rank))
        return rankguard.findings()

    first = run_job(program, 3, fault="miswired", env=BATCH)[0]
    assert (first.value, first.kinds, first.stats.verified) == ([], ["order_mismatch"], 1)


def test_on_the_accelerator_path_too_the_last_batch_is_settled():
    assert_clean(run_job(lambda rank: small(rank) and None, env=BATCH | ACCELERATOR_PATH), 1)


@pytest.mark.parametrize("dies", [True, False])
def test_a_rank_that_stays_or_dies_does_not_keep_the_others(dies, tmp_path):
    def program(rank):
        small(rank)
        if rank == 0:
            destroy()
            (tmp_path / "left").touch()
        while not dies and not (tmp_path / "left").exists():
            time.sleep(0.01)
        if rank == 1:
            os._exit(0)

    assert_clean([first := run_job(program, env=BATCH, timeout=20)[0]])
    lost = [(0, {"tags did not arrive": 1})] * dies  # Its tags may have gone out just in time.
    assert (first.stats.verified, first.stats.unverified) in [(1, {}), *lost]
