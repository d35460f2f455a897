"""Switching on and off, and the settings."""

import json
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import rankguard
from tests import routes
from tests.jobs import assert_clean, await_condition, run_command, run_job, thread_ids
from tests.routes import payload


def python(source, **env):
    return run_command(sys.executable, "-c", source, env=env)


def test_import_is_silent_and_does_not_import_torch_even_with_bad_settings():
    result = python(
        "import sys, rankguard; rankguard.observe('x', 1); rankguard.flush();"
        "print(rankguard.is_enabled(), rankguard.stats().verified, 'torch' in sys.modules)",
        RANKGUARD="maybe",
        RANKGUARD_ACTION="explode",
        RANKGUARD_ACTON="log",
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "True 0 False\n", "")


def test_rankguard_0_wins_over_import_enable_chaos_and_deep_mode():
    source = "import rankguard; rankguard.enable(); print(rankguard.is_enabled())"
    assert python(source, RANKGUARD=" Off ", RANKGUARD_CHAOS="fuzz").stdout == "False\n"
    assert python(source, RANKGUARD="0", RANKGUARD_DEEP="1").stdout == "False\n"


def test_rankguard_0_in_a_forked_worker_switches_it_off():
    ranks = run_job(
        lambda r: (routes.flat(payload(r)), rankguard.is_enabled())[1], env={"RANKGUARD": "0"}
    )
    assert_clean(ranks, verified=0)
    assert (ranks[0].value, "rankguard" in ranks[0].stderr) == (False, False)


def test_disable_restores_torch_exactly_and_both_switches_are_idempotent():
    def state():
        c10d, functional = (
            torch._C._distributed_c10d,
            sys.modules["torch.distributed.nn.functional"],
        )
        fsdp = sys.modules["torch.distributed.fsdp._fully_shard._fsdp_param_group"]
        owners = [dist, dist.distributed_c10d, dist.device_mesh.DeviceMesh, fsdp.FSDPParamGroup]
        owners += [functional._AllGather, dist.Work, dist.ProcessGroup, c10d.ProcessGroupGloo]
        owners += [torch.autograd, torch.autograd.graph, torch.cuda.CUDAGraph]
        kernels = ["c10d::allgather_", "c10d::allreduce_", "_c10d_functional::wait_tensor"]
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        attributes = [{name: id(value) for name, value in vars(o).items()} for o in owners]
        ours = [
            n for o in owners for n, value in vars(o).items() if "Wrapper" in type(value).__name__
        ]
        return attributes, ours, [has_kernel(name, "BackendSelect") for name in kernels]

    def program(rank, start):
        off = state()
        assert off[2] == [False] * 3
        assert type(vars(dist.Work)["wait"]).__name__ == "instancemethod"
        rankguard.enable()
        on = state()
        rankguard.enable()
        assert (rankguard.is_enabled(), state(), on[2]) == (True, on, [True] * 3)
        rankguard.disable()
        rankguard.disable()
        assert (rankguard.is_enabled(), state()) == (False, off)
        start()
        routes.flat(payload(rank))

    assert_clean(run_job(program, init=False, unguarded=(0, 1)), verified=0)


def test_disable_leaves_another_tools_wrapper_in_place():
    def program(rank, start):
        inner, calls = dist.destroy_process_group, []
        dist.destroy_process_group = lambda: (calls.append("theirs"), inner())
        rankguard.disable()
        start()
        dist.destroy_process_group()
        return calls

    assert run_job(program, init=False)[0].value == ["theirs"]


def test_a_destroy_that_was_imported_before_the_guard_is_seen():
    def program(rank, start):
        destroy = dist.destroy_process_group
        rankguard.enable(batch=8)
        start()
        before = thread_ids()
        routes.as_list(payload(rank), group := dist.new_group())
        assert thread_ids() - before
        destroy(group)
        del group
        routes.flat(payload(rank))
        await_condition(lambda: thread_ids() <= before)
        destroy()

    assert_clean(run_job(program, init=False, unguarded=(0, 1)), verified=2)


@pytest.mark.parametrize(
    ("variable", "value", "choices"),
    [
        ("RANKGUARD", "maybe", "1, true, yes, on, 0"),
        ("RANKGUARD_ACTION", "crash", "log, raise, repair"),
        ("RANKGUARD_LOG_FORMAT", "xml", "text, json"),
        ("RANKGUARD_OPS", "gather,broadcast", "gather, scatter, all_to_all, reduce_scatter"),
        ("RANKGUARD_IGNORE", "order_mismach:*", "order_mismatch, content_mismatch"),
        ("RANKGUARD_IGNORE", "hang:x.py group_order", "commas"),
        ("RANKGUARD_IGNORE", "hang:*/old/* group_order:*/new/*", "commas"),
        ("RANKGUARD_IGNORE", "hang:x.py:3;y.py", "commas"),
        ("RANKGUARD_CHAOS_SITES", "x.py y.py", "commas"),
        ("RANKGUARD_REPORT", "1", "a path, and is no switch: write ./1"),
        ("RANKGUARD_STORE", "True", "a path"),
        ("RANKGUARD_STALL", "30 parsecs", "30s, 5m"),
        ("RANKGUARD_STALL", "1m30", "30s, 5m"),
        ("RANKGUARD_STALL", "-1s", "30s, 5m"),
        ("RANKGUARD_BATCH", "0", "an integer from 1"),
        ("RANKGUARD_DEEP", "very", "1, true, yes, on, 0"),
        ("RANKGUARD_CHAOS", "lots", "off, fuzz, drill"),
        ("RANKGUARD_CHAOS_SEED", "1.5", "an integer"),
    ],
)
def test_a_bad_value_stops_the_job_before_it_starts(variable, value, choices):
    def program(rank, start):
        with pytest.raises(ValueError, match=f"{variable} is '") as raised:
            start()
        return str(raised.value), dist.is_initialized()

    [rank] = run_job(program, 1, init=False, env={variable: value})
    assert value in rank.value[0]
    assert choices in rank.value[0]
    assert not rank.value[1]


@pytest.mark.parametrize(
    ("name", "value", "meaning"),
    [
        ("stall", "30s", 30),
        ("stall", " 1.5 Min ", 90),
        ("stall", "1h30m", 5400),
        ("stall", "500ms", 0.5),
        ("stall", "1e2", 100),
        ("stall", timedelta(minutes=2), 120),
        ("ignore", "hang:my runs/x.py, hang: hang/*", ["hang:my runs/x.py", "hang:hang/*"]),
        ("ignore", "hang:a hang/x.py", ["hang:a hang/x.py"]),
    ],
)
def test_a_value_is_read_as_people_write_it(name, value, meaning, tmp_path):
    run_job(lambda rank: rankguard.enable(report=tmp_path, **{name: value}), 1)
    [file] = tmp_path.iterdir()
    assert json.loads(file.read_text().splitlines()[0])["settings"][name] == meaning


def test_a_bad_keyword_changes_nothing():
    def program(rank):
        rankguard.enable(action="repair")
        with pytest.raises(ValueError, match="RANKGUARD_BATCH=2 excludes RANKGUARD_ACTION=repair"):
            rankguard.enable(batch=2)
        with pytest.raises(ValueError, match="log, raise, repair"):
            rankguard.enable(action="panic")
        rankguard.enable()
        return routes.senders(routes.flat(payload(rank)))

    ranks = run_job(program, 3, fault="miswired", env={"RANKGUARD_ACTION": "raise"})
    assert ranks[0].value == (0, 1, 2)


def test_case_spaces_and_empty_values_are_forgiven_and_a_misspelt_name_is_not():
    env = {"RANKGUARD_ACTION": " Repair ", "RANKGUARD_BATCH": " ", "RANKGUARD_LOGFORMAT": "json"}
    rank = run_job(lambda r: routes.senders(routes.flat(payload(r))), 3, fault="miswired", env=env)[
        0
    ]
    assert rank.value == (0, 1, 2)
    assert rank.stderr.count("Did you mean RANKGUARD_LOG_FORMAT?") == 1
