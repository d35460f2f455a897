"""Random programs, guarded and unguarded. `RANDOM_PROGRAMS=500` makes a long run."""

import os
import random
from typing import NamedTuple

import torch
import torch.distributed as dist
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rankguard
from tests import faults
from tests.interpreters import THOROUGH
from tests.jobs import DEEP, assert_clean, run_job

SIZE = 4
SUBGROUPS = ([0, 1, 2, 3], [0, 2, 3], [1, 3], [2])
GATHERS = ("list", "strided", "flat", "in_place", "coalesced", "gather")
OTHERS = ("scatter", "all_to_all", "reduce_scatter", "all_reduce", "barrier")
DTYPES = (torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8)
EXAMPLES = int(os.environ.get("RANDOM_PROGRAMS", 12 if THOROUGH else 5))
several_jobs = settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))


class Step(NamedTuple):
    op: str
    dtype: torch.dtype
    shape: tuple[int, int]
    group: int
    root: int
    seed: int


def programs(ops, least_rows, groups, roots):
    step = st.builds(
        Step,
        st.sampled_from(ops),
        st.sampled_from(DTYPES),
        st.tuples(st.integers(least_rows, 5), st.integers(1, 300)),
        st.integers(0, groups - 1),
        st.integers(0, roots - 1),
        st.integers(0, 1 << 30),
    )
    return st.lists(step, min_size=5, max_size=25)


environments = st.fixed_dictionaries(
    {
        "RANKGUARD_BATCH": st.sampled_from(["1", "1", "2", "5", "64"]),
        "RANKGUARD_ACCELERATOR_PATH": st.sampled_from(["0", "1"]),
    }
)


def launch(step, group, asynchronous):
    """Returns the tensors to compare afterwards, and the Work if there is one."""
    rank, size = dist.get_rank(group), group.size()
    generator = torch.Generator().manual_seed(step.seed + rank)
    rows = (torch.rand(size, *step.shape, generator=generator) * 40).to(step.dtype)
    rows[..., 0] = 41 + rank + torch.arange(size)[:, None] * size  # No two payloads are equal.
    mine, output = rows[0], torch.zeros_like(rows)
    root, is_root = dist.get_global_rank(group, step.root % size), step.root % size == rank
    options = {"group": group, "async_op": asynchronous}
    match step.op:
        case "list":
            work = dist.all_gather(list(output), mine, **options)
        case "strided":
            output = torch.zeros_like(rows.permute(2, 1, 0).contiguous()).permute(2, 1, 0)
            work = dist.all_gather(list(output), mine.t().contiguous().t(), **options)
        case "flat" | "in_place":
            source = output[rank].copy_(mine) if step.op == "in_place" else mine
            work = dist.all_gather_into_tensor(output.flatten(), source.flatten(), **options)
        case "coalesced":
            work = group.allgather_coalesced(
                [list(slot.chunk(2)) for slot in output], list(mine.chunk(2))
            )
        case "gather":
            work = dist.gather(mine, list(output) if is_root else None, root, **options)
        case "scatter":
            work = dist.scatter(output[0], list(rows) if is_root else None, root, **options)
        case "all_to_all":
            work = dist.all_to_all_single(output, rows, **options)
        case "reduce_scatter":
            work = dist.reduce_scatter_tensor(output[0].flatten(), rows.flatten(), **options)
        case "all_reduce":
            work = dist.all_reduce(output.copy_(rows), **options)
        case "barrier":
            work = dist.barrier(**options)
    return output, work


def runner(steps):
    def program(rank):
        groups = [dist.group.WORLD, *map(dist.new_group, SUBGROUPS[1:])]
        chance = random.Random(steps[0].seed + rank)  # Each rank waits in an order of its own.
        outputs, works = [], []
        for step in steps:
            if rank in SUBGROUPS[step.group]:
                output, work = launch(step, groups[step.group], chance.random() < 0.6)
                outputs.append(output)
                works += [work] * (work is not None)
            while works and chance.random() < 0.4:
                works.pop(chance.randrange(len(works))).wait()
        for work in chance.sample(works, len(works)):
            work.wait()
        rankguard.flush()
        for members, group in zip(SUBGROUPS, groups, strict=True):
            if rank in members:
                dist.barrier(group)
        return [output.tolist() for output in outputs]

    return program


@several_jobs
@given(programs(GATHERS + OTHERS, 0, len(SUBGROUPS), SIZE), environments)
def test_guarded_equals_unguarded_and_every_call_is_counted(steps, env):
    plain = run_job(runner(steps), SIZE, unguarded=range(SIZE), timeout=30)
    for mode in ({}, DEEP):
        assert_as_unguarded(run_job(runner(steps), SIZE, env=env | mode, timeout=30), plain, steps)


def assert_as_unguarded(guarded, plain, steps):
    assert [rank.value for rank in guarded] == [rank.value for rank in plain]
    assert_clean(guarded)
    allowed = {"only the root can check", "samples cannot tell the chunks apart"}
    for number, rank in enumerate(guarded):
        made = [s for s in steps if number in SUBGROUPS[s.group] and s.op not in OTHERS[-2:]]
        assert rank.stats.verified + sum(rank.stats.unverified.values()) == len(made)
        assert rank.stats.unverified.keys() <= allowed


@several_jobs
@given(programs(GATHERS, 1, 1, 1), environments, st.permutations(range(1, SIZE)))
def test_a_random_miswiring_is_recovered_exactly(steps, env, rest):
    def wiring(size):
        return [0, *rest] if size == SIZE else list(range(size))

    ranks = run_job(runner(steps), SIZE, env=env, fault="miswired", wiring=wiring, timeout=30)
    for number, rank in enumerate(ranks):
        received = [n for n, step in enumerate(steps, 1) if number == 0 or step.op != "gather"]
        expected = [(n, faults.recovered(SIZE, wiring)) for n in received] * (rest != [1, 2, 3])
        assert sorted((f.sequence, f.recovered_ranks) for f in rank.findings) == expected
