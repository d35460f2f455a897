"""Seeded random programs with one mutation on one rank. `MUTANTS=280` makes a long run."""

import os
import random
import re
from collections import Counter
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from tests.interpreters import THOROUGH
from tests.jobs import assert_clean, log_of, report_on, run_job
from tests.versions import GLOO_HAS_ALL_OPS, REDUCE_OP_IS_VISIBLE

SIZE = 3
MUTANTS = int(os.environ.get("MUTANTS", 21 if THOROUGH else 7))
MUTATIONS = ("dropped", "added", "moved", "resized", "root", "op", "dtype")
CALLS = {
    "all_reduce": "dist.all_reduce({x}, dist.ReduceOp.{op}, {group})",
    "broadcast": "dist.broadcast({x}, {root}, {group})",
    "reduce": "dist.reduce({x}, {root}, dist.ReduceOp.{op}, {group})",
    "barrier": "dist.barrier({group})",
    "all_gather": "dist.all_gather([{x} for _ in range({n})], {x}, {group})",
    "gather": "dist.gather({x}, [{x} for _ in range({n}) if rank == {root}], {root}, {group})",
    "all_to_all": "dist.all_to_all_single({x}.repeat({n}), {x}.repeat({n}), group={group})",
}
FIELDS = {"resized": "{x}", "dtype": "{x}", "root": "{root}", "op": "{op}"}

pytestmark = pytest.mark.skipif(
    not (GLOO_HAS_ALL_OPS and REDUCE_OP_IS_VISIBLE), reason="this torch lacks some of the calls"
)


class Step(NamedTuple):
    call: str
    count: int
    dtype: str
    root: int
    op: str
    group: str

    def source(self):
        x = f"torch.ones({self.count}, dtype=torch.{self.dtype})"
        return CALLS[self.call].format(
            x=x, n=SIZE if self.group == "world" else 2, **self._asdict()
        )


def random_step(chance):
    """There are few sizes, so that a call often pairs with another."""
    call = chance.choice([*CALLS, "all_reduce", "all_reduce"])
    group = chance.choice(["world", "world", "world", "pair"])
    return Step(call, chance.choice([1, 1, 8]), "float32", chance.randrange(2), "SUM", group)


def mutate(steps, mutation, rank, chance):
    """Returns the program's lines as (condition, code), and the mutated ones' indices."""
    lines = [("", step.source()) for step in steps]
    here, elsewhere = f"rank == {rank}", f"rank != {rank}"
    fitting = [at for at, step in enumerate(steps) if FIELDS.get(mutation, "") in CALLS[step.call]]
    step = steps[at := chance.choice(fitting)]
    if mutation == "dropped":
        lines[at] = elsewhere, step.source()
    elif mutation == "added":
        lines.insert(at, (here, random_step(chance).source()))
    elif mutation == "moved":
        lines[at] = elsewhere, step.source()
        places = [place for place in range(len(lines) + 1) if place not in (at, at + 1)]
        lines.insert(to := chance.choice(places), (here, step.source()))
        return lines, {to, at + (to < at)}
    else:
        changed = {
            "resized": step._replace(count=step.count + 3),
            "dtype": step._replace(dtype=chance.choice(["int32", "float64"])),
            "root": step._replace(root=1 - step.root),
            "op": step._replace(op="MAX"),
        }[mutation]
        lines[at] = "", f"{changed.source()} if {here} else {step.source()}"
    return lines, {at}


def calls_of(lines, side):
    return [code for condition, code in lines if not condition or side in condition]


def run(lines, folder, until=None):
    def guarded(condition, code):
        conditions = [condition, "rank < 2" * ("pair" in code)]
        return f"if {' and '.join(filter(None, conditions)) or True}: {code}\n"

    folder.mkdir()
    (path := folder / "mutant.py").write_text("".join(guarded(*line) for line in lines))

    def program(rank):
        names = {"torch": torch, "dist": dist, "rank": rank, "world": dist.group.WORLD}
        exec(compile(path.read_text(), path, "exec"), names | {"pair": dist.new_group([0, 1])})

    env = {"RANKGUARD_STALL": "1", "RANKGUARD_REPORT": str(folder), "TMPDIR": str(folder)}
    return run_job(program, SIZE, env=env, until=until, linger=0.5, timeout=20)


def test_each_mutation_is_named_by_its_line_and_the_unmutated_get_nothing(tmp_path):
    counts, missed = Counter(), []
    for seed in range(MUTANTS):
        chance, mutation = random.Random(seed), MUTATIONS[seed % len(MUTATIONS)]
        steps = [random_step(chance) for _ in range(11)]
        steps.insert(chance.randrange(12), Step("reduce", 1, "float32", 0, "SUM", "world"))
        ranks = run([("", step.source()) for step in steps], tmp_path / f"plain{seed}")
        assert_clean(ranks)
        assert "ranks wait" not in log_of(ranks)

        lines, mutated = mutate(steps, mutation, chance.randrange(2), chance)
        if mutation == "moved" and calls_of(lines, "==") == calls_of(lines, "!="):
            counts[mutation, "the same calls"] += 1
            continue
        log = log_of(run(lines, folder := tmp_path / str(seed), until="mutant.py:"))
        told = [line for line in log.splitlines() if not line.lstrip().startswith("File")]
        told += [f"{f['site']} {f['detail']}" for f in report_on(folder)[1]["findings"]]
        named = {int(line) - 1 for line in re.findall(r"mutant\.py:(\d+)", "\n".join(told))}
        outcome = "named" if named & mutated else "found" if named else "silent"
        counts[mutation, outcome] += 1
        missed += [(seed, mutation, outcome)] * (outcome != "named")
    print(sorted(counts.items()), missed)
    assert missed == []
