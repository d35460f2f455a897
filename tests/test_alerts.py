"""A finding's log context, and its ways into a program's logging, alerts and metrics."""

import collections
import enum
import json
import logging
import logging.handlers
import os
import pathlib
import pickle
import queue
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import structlog
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from structlog.contextvars import bind_contextvars, bound_contextvars, clear_contextvars

import rankguard
from rankguard._logging.log_context import copy_log_context, decode_log_context
from tests import routes
from tests.interpreters import FRESH_PYTHON, THOROUGH
from tests.jobs import (
    DEEP,
    RAISE,
    await_condition,
    log_of,
    report_on,
    run_command,
    run_job,
    write_program,
)
from tests.routes import payload

BATCHED = RAISE | {"RANKGUARD_BATCH": "1000"}


def test_a_late_verdict_has_the_context_of_its_call_in_the_log_and_the_report(tmp_path):
    def program(rank):
        for step in range(40, 44):
            bind_contextvars(step=step, seen=(seen := [step]))
            routes.flat(payload(rank) if step == 41 else torch.ones(1))
            seen.append("later")
        clear_contextvars()

    env = {"RANKGUARD_REPORT": str(tmp_path)}
    rank = run_job(program, 3, fault="large", env=env)[0]
    [finding] = rank.findings
    assert finding.context == {"seen": [41], "step": 41}
    assert "\n  context: seen=[41] step=41\n" in rank.stderr
    assert report_on(tmp_path)[1]["findings"][0]["context"] == finding.context
    assert {finding, pickle.loads(pickle.dumps(finding))} == {finding}


def an_async_gather(rank):
    slots = routes.empty_slots(payload(rank))
    work = dist.all_gather(slots, payload(rank), async_op=True)
    bind_contextvars(step=42)
    work.wait()


def another_label(rank):
    with rankguard.label(rank):
        dist.all_reduce(torch.ones(1))


def a_sum_twice(rank):
    dist.all_reduce(total := torch.rand(8) + rank)
    dist.all_reduce(total)


def an_early_read(rank):
    work = dist.all_reduce(total := torch.ones(1), async_op=True)
    bind_contextvars(step=42)
    total.sum()
    work.wait()


@pytest.mark.parametrize(
    ("mistake", "kind", "options"),
    [
        (an_async_gather, "order_mismatch", {"fault": "large"}),
        (another_label, "label_mismatch", {}),
        (lambda rank: dist.new_group([2, 0]), "group_order", {}),
        (a_sum_twice, "reduced_twice", {"env": DEEP}),
        (an_early_read, "read_before_wait", {"env": DEEP}),
    ],
)
def test_each_source_of_findings_has_the_context_of_the_call(mistake, kind, options):
    def program(rank):
        for step in range(300 if THOROUGH else 100):
            bind_contextvars(step=step)
            mistake(rank) if step == 41 else dist.all_reduce(torch.ones(1))

    [finding] = run_job(program, 3, **options)[0].findings
    assert (finding.kind, finding.context) == (kind, {"step": 41})
    assert finding.stack[0].startswith(finding.site)
    assert any(frame.endswith(" in program") for frame in finding.stack)


@pytest.mark.parametrize("wait", [dist.barrier, lambda: dist.recv(torch.ones(1), 1)])
def test_a_stall_has_the_context_of_the_call_that_waits(wait):
    def program(rank):
        for step in (40, 41):
            bind_contextvars(step=step)
            dist.barrier()
        with bound_contextvars(step=42):
            time.sleep(60) if rank else wait()

    ranks = run_job(program, env={"RANKGUARD_STALL": "0.5"}, until="context: ")
    assert "\n  context: step=42\n" in log_of(ranks)


def test_a_call_outside_any_context_has_none_though_an_earlier_one_had():
    def program(rank):
        with bound_contextvars(step=1):
            dist.barrier()
        another_label(rank)

    rank = run_job(program)[0]
    assert ([f.context for f in rank.findings], "context:" in rank.stderr) == ([{}], False)


class Unspeakable:
    def __repr__(self):
        os._exit(3)


def test_context_that_is_huge_or_odd_is_cut_short_and_nothing_of_it_is_kept_or_run(tmp_path):
    def program(rank):
        loop, tensor = [], torch.ones(1)
        loop.append(loop)
        odd = {"loop": loop, "thing": Unspeakable(), "loss": tensor, "nan": float("nan")}
        huge = {"text": "x" * 10**7, "ids": list(range(10**6)), "big": 10**5000}
        bind_contextvars(step=np.int64(41), event="\x1b[2J\ud800", **odd, **huge)
        routes.flat(payload(rank))
        clear_contextvars()
        alive = weakref.ref(tensor)
        del tensor, odd
        return alive() is None

    env = {"RANKGUARD_REPORT": str(tmp_path), "RANKGUARD_LOG_FORMAT": "json"}
    rank = run_job(program, 3, fault="miswired", env=env)[0]
    line = json.loads(rank.stderr.splitlines()[0], parse_constant=pytest.fail)
    context = line["context"]
    assert (rank.value, line["event"], context) == (
        True,
        "order_mismatch",
        rank.findings[0].context,
    )
    assert [context[name] for name in ("step", "thing", "loss", "nan", "big")] == [
        41,
        "<Unspeakable>",
        "<Tensor>",
        "nan",
        "<int>",
    ]
    assert (context["text"], context["ids"]) == ("x" * 200 + "...", [*range(16), "..."])
    assert report_on(tmp_path)[1]["findings"][0]["context"] == context


def copied(**variables):
    with bound_contextvars(**variables):
        return copy_log_context()


def test_familiar_values_keep_their_meaning():
    phase = enum.Enum("Phase", "TRAIN").TRAIN
    values = {"phase": phase, "path": pathlib.Path("a/b"), "rate": np.float32(0.5), "on": True}
    values["shape"], values["by_class"] = torch.Size([2, 3]), collections.OrderedDict({1: None})
    assert decode_log_context(copied(**values))[1] == {
        "phase": "TRAIN",
        "path": "a/b",
        "rate": 0.5,
        "on": True,
        "shape": [2, 3],
        "by_class": {"1": None},
    }
    assert [copied(x=x) for x in (1, True, 1.0)] == ['{"x": 1}', '{"x": true}', '{"x": 1.0}']


VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.binary() | st.text().map(lambda text: text * 50),
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(), inner),
)


@given(st.dictionaries(st.sampled_from([f"variable_{n}" for n in range(60)]), VALUES))
def test_any_context_is_short_strict_json_that_keeps_the_step(variables):
    text = copied(**variables, t=41)
    assert len(text) < 2100
    assert json.loads(text, parse_constant=pytest.fail)["t"] == 41


def test_variables_past_the_limit_are_counted():
    _, context = decode_log_context(copied(**{f"name_{n}": "x" * n for n in range(40)}))
    assert (len(context), context["..."]) == (33, "8 more")


def test_a_log_record_has_its_finding_and_the_hosts_processors_see_the_calls_context():
    def program(rank):
        seen = []

        class Handler(logging.Handler):
            def emit(self, record):
                seen.append((record.finding, json.loads(self.format(record))["step"]))

        handler = Handler()
        handler.formatter = structlog.stdlib.ProcessorFormatter(
            processor=structlog.processors.JSONRenderer(),
            foreign_pre_chain=[structlog.contextvars.merge_contextvars],
        )
        logging.root.addHandler(handler)
        for step in (41, 42):
            bind_contextvars(step=step)
            another_label(rank) if step == 41 else dist.barrier()
        rankguard.flush()
        return seen, structlog.contextvars.get_contextvars()

    ranks = run_job(program)
    assert [rank.value[1] for rank in ranks] == [{"step": 42}] * 2
    [(finding, step)] = [pair for rank in ranks for pair in rank.value[0]]
    assert (step, finding in ranks[finding.rank].findings) == (41, True)


def test_a_record_keeps_its_finding_through_a_queue_and_suits_a_formatter_that_dumps_it_whole():
    def program(rank):
        logging.root.addHandler(logging.handlers.QueueHandler(records := queue.Queue()))
        routes.flat(payload(rank))
        rankguard.flush()
        return records.get_nowait()

    rank = run_job(program, 3, fault="large")[1]
    assert rank.value.finding == rank.findings[0]
    assert json.loads(json.dumps(vars(rank.value)))["msg"] == str(rank.findings[0])


def test_a_callback_gets_each_new_finding_on_each_rank_but_no_repeat_and_none_ignored():
    def program(rank, start):
        early, late = [], []
        assert rankguard.on_finding(early.append) == early.append
        start()
        for callback in (early.append, late.append):
            rankguard.on_finding(callback)
        dist.new_group([2, 0])
        for _ in range(3):
            routes.flat(payload(rank))
        rankguard.flush()  # Or the later call's verdict could come first.
        another_label(rank)
        rankguard.flush()
        return early, late, threading.active_count()

    env = {"RANKGUARD_IGNORE": "group_order"}
    for rank in run_job(program, 3, init=False, fault="large", env=env):
        firsts = [rank.findings[0], rank.findings[-1]]
        assert [finding.kind for finding in firsts] == ["order_mismatch", "label_mismatch"]
        assert rank.value == (firsts, firsts, 1)


def test_a_hopeless_wait_reaches_the_callback_while_the_job_hangs():
    def program(rank):
        rankguard.on_finding(lambda finding: print("paged for", finding.kind, file=sys.stderr))
        dist.recv(torch.ones(1), 1 - rank)

    ranks = run_job(program, env={"RANKGUARD_STALL": "0.5"}, until="paged", linger=1.5)
    assert [rank.stderr.count("paged for hang") for rank in ranks] == [1, 1]


def test_a_rank_that_is_only_slow_pages_nobody():
    def program(rank):
        rankguard.on_finding((seen := []).append)
        time.sleep(3 * rank)
        dist.barrier()
        rankguard.flush()
        return seen

    ranks = run_job(program, env={"RANKGUARD_STALL": "0.5"})
    assert ("rankguard: stall" in log_of(ranks), [r.value for r in ranks]) == (True, [[], []])


def test_a_callback_that_changes_its_finding_and_logs_disturbs_no_report_and_no_join(tmp_path):
    def program(rank):
        running, release = threading.Event(), threading.Event()

        @rankguard.on_finding
        def page(finding):
            finding.context["at"] = object()
            logging.warning("paging")
            running.set()
            release.wait()

        routes.flat(payload(rank))
        running.wait()
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join()
        release.set()

    run_job(program, 3, fault="large", env={"RANKGUARD_REPORT": str(tmp_path)})
    merged = report_on(tmp_path)[1]
    assert (merged["verified"], merged["findings"][0]["context"]) == (3, {})


def test_a_finding_imports_nothing_that_would_delay_its_alert_or_hang_a_fork(tmp_path):
    source = """
        import sys, torch, torch.distributed as dist, rankguard
        from tests.forking import launch

        def main(rank):
            rankguard.on_finding((seen := []).append)
            for label in ("same", rank):
                modules = set(sys.modules)
                with rankguard.label(label):
                    dist.all_gather([torch.empty(1), torch.empty(1)], torch.ones(1))
                rankguard.flush()
            while not seen:
                rankguard.flush()
            assert set(sys.modules) == modules, set(sys.modules) - modules

        assert launch(main, 2)
    """
    env = {"RANKGUARD_REPORT": str(tmp_path / "reports")}
    result = run_command(*FRESH_PYTHON, write_program(tmp_path, source), env=env)
    assert (result.returncode, "label_mismatch" in result.stderr) == (0, True), result.stderr


def test_a_record_is_of_the_class_that_the_hosts_factory_makes():
    class Record(logging.LogRecord):
        team = property(lambda self: "vision")

    def program(rank):
        logging.setLogRecordFactory(Record)
        logging.getLogger("rankguard").addFilter(lambda record: record.team == "vision")
        routes.flat(payload(rank))

    assert "rankguard: order_mismatch" in run_job(program, 3, fault="large")[1].stderr


def fail(finding):
    raise SystemExit("no pager")


def test_callbacks_that_fail_or_never_return_stop_neither_the_job_nor_the_audit_nor_each_other():
    def program(rank):
        seen, release = [], threading.Event()
        for callback in (fail, lambda finding: release.wait(), seen.append):
            rankguard.on_finding(callback)
        routes.flat(payload(rank))
        routes.as_list(payload(rank))
        for _ in range(50):
            routes.flat(torch.ones(1) * rank)
        counts = rankguard.stats().verified, len(seen)
        release.set()
        return counts

    for rank in run_job(program, 3, fault="large"):
        assert rank.value == (52, 2)
        assert rank.stderr.count("callback raised SystemExit") == 1
        assert "no pager" in rank.stderr


def test_a_callback_that_never_returns_does_not_keep_the_process():
    def program(rank):
        rankguard.on_finding(lambda finding: threading.Event().wait())
        routes.flat(payload(rank))

    ranks = run_job(program, 3, fault="large")
    assert [(rank.status, rank.kinds) for rank in ranks] == [(0, ["order_mismatch"])] * 3


def test_a_slow_alert_gets_out_before_the_process_ends(tmp_path):
    def program(rank):
        rankguard.on_finding(lambda f: (time.sleep(1.5), (tmp_path / str(rank)).write_text(f.kind)))
        another_label(rank)
        raise SystemExit

    run_job(program)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["label_mismatch"] * 2


def test_a_callback_may_ask_the_guard_and_does_not_take_the_programs_error():
    def program(rank):
        asked = []
        rankguard.on_finding(lambda f: asked.append((rankguard.flush(), rankguard.stats().errors)))
        another_label(rank)
        await_condition(lambda: asked)
        with pytest.raises(rankguard.RankGuardError):
            rankguard.flush()
        return asked

    assert [rank.value for rank in run_job(program, env=BATCHED)] == [[(None, 1)]] * 2


async def coroutine(finding):
    pass


@pytest.mark.parametrize("callback", ["page me", coroutine])
def test_what_cannot_be_a_callback_is_refused(callback):
    with pytest.raises(TypeError, match="on_finding takes a plain function"):
        rankguard.on_finding(callback)


def test_metrics_are_flat_numbers_under_names_that_never_vary():
    def program(rank):
        before = rankguard.stats().as_metrics()
        for _ in range(2):
            routes.flat(payload(rank))
        routes.to_root(torch.ones(1))
        dist.barrier()
        return before, rankguard.stats().as_metrics()

    before, after = run_job(program, 3, fault="large")[1].value
    assert before == dict.fromkeys(after, 0)
    assert {name: number for name, number in after.items() if number} == {
        "rankguard/verified": 2,
        "rankguard/unverified": 1,
        "rankguard/paired": 1,
        "rankguard/errors": 2,
    }
