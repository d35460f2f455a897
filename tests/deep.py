"""Runs many small programs in one job in deep mode, and tells their findings apart."""

import torch
import torch.distributed as dist

import rankguard
from rankguard._hooks.work import raw_is_completed
from tests import routes
from tests.jobs import DEEP, await_condition, run_job


class Cases(dict):
    """A decorator that collects programs by name. Each takes its rank."""

    def __call__(self, program):
        self[program.__name__] = program
        return program


def arrived(work):
    """Wins the race: the call is complete, but neither the program nor the guard has been told."""
    await_condition(lambda: raw_is_completed(work))
    return work


def findings_by_case(cases, size=2, env=(), run=run_job, **options):
    """For each case, each rank's findings. Each has a new guard, so none affects another."""

    def program(rank):
        found = {}
        for name, case in cases.items():
            rankguard.disable()
            rankguard.enable()
            for step in range(3):  # After a late start, these show that the ranks count alike.
                routes.flat(torch.full((2,), size * step + rank))
            before = len(rankguard.findings())
            case(rank)
            dist.barrier()
            rankguard.flush()
            found[name] = rankguard.findings()[before:]
            dist.barrier()  # No rank disables its guard while a peer still waits for it.
        return found

    ranks = run(program, size, env=DEEP | dict(env), **options)
    return {name: [rank.value[name] for rank in ranks] for name in cases}


def assert_each_finds(kind, found, on=None):
    """Every case has that kind and no other, on the ranks `on` or else on all."""
    for name, ranks in found.items():
        kinds = [{finding.kind for finding in findings} for findings in ranks]
        expected = [{kind} if on is None or rank in on else set() for rank in range(len(ranks))]
        assert kinds == expected, (name, ranks)


def assert_none_finds(found):
    alarms = [f"{name}: {f}" for name, ranks in found.items() for rank in ranks for f in rank]
    assert not alarms, "\n".join(alarms)
    assert len(found) > 0
