"""What reaches stderr."""

import json
import logging
import logging.config
import os
import re
import signal
import sys

import pytest
import structlog
import torch

import rankguard
from rankguard._cli import main
from tests import routes
from tests.jobs import RAISE, destroy, log_of, run_job, write_program
from tests.routes import payload


def ours(text):
    return [line for line in text.splitlines() if "rankguard" in line.lower()]


def test_a_healthy_job_prints_one_line_from_rank_0():
    def program(rank):
        logging.basicConfig(stream=sys.stdout, level=logging.DEBUG)
        routes.flat(payload(rank))
        routes.objects_to_root(payload(rank))

    first, second = run_job(program)
    assert (
        first.stderr == "rankguard: no finding on rank 0 of 2. The ranks agreed on 3 collectives\n"
    )
    assert (second.stderr, ours(first.stdout + second.stdout)) == ("", [])


def test_a_finding_is_logged_once_for_each_site_with_repeats_counted_and_no_payload():
    def program(rank):
        for _ in range(3):
            routes.flat(torch.full((1024,), 31337.0 + rank))
        routes.as_list(torch.full((1024,), 31337.0 + rank))

    rank = run_job(program, 3, fault="large")[2]
    head, detail, remedy, *_, summary = rank.stderr.splitlines()
    assert re.fullmatch(
        r"rankguard: order_mismatch in all_gather_into_tensor at \S*routes.py:\d+"
        r" \(group 0, call 1, rank 2 on \S+\)",
        head,
    )
    assert detail == "  slot 1 holds rank 2's data; slot 2 holds rank 1's data"
    assert remedy.startswith(
        "  The backend delivered 3 x 4.0 KiB out of order. Run `rankguard doctor`"
    )
    assert rank.stderr.count("rankguard: order_mismatch") == 2
    assert summary.startswith(
        "rankguard: found order_mismatch x 4 on rank 2 of 3. The ranks compared"
    )
    assert "3133" not in rank.stderr


def test_json_lines_carry_the_fields():
    env = {"RANKGUARD_LOG_FORMAT": "JSON"}
    rank = run_job(lambda r: routes.flat(payload(r)), 3, fault="miswired", env=env)[0]
    finding, summary = map(json.loads, rank.stderr.splitlines())
    assert (finding["kind"], finding["level"]) == ("order_mismatch", "error")
    assert finding["recovered_global_ranks"] == [0, 2, 1]
    assert (summary["event"], summary["verified"]) == ("summary", 1)


def drop_everything(*_):
    raise structlog.DropEvent


@pytest.mark.parametrize(
    "configure",
    [
        lambda: logging.config.dictConfig({"version": 1, "root": {"level": "CRITICAL"}}),
        lambda: logging.basicConfig(force=True),
        lambda: logging.basicConfig(filename="/dev/null", force=True),
        lambda: logging.disable(logging.CRITICAL),
        lambda: structlog.configure(processors=[drop_everything]),
    ],
    ids=["dictConfig", "stderr handler", "file handler", "disable", "structlog"],
)
def test_findings_appear_once_whatever_the_host_does_to_logging(configure):
    def program(rank):
        routes.flat(payload(rank))
        configure()
        routes.as_list(payload(rank))

    rank = run_job(program, 3, fault="miswired")[0]
    assert (rank.stderr.count("rankguard: order_mismatch"), ours(rank.stdout)) == (2, [])


def test_a_finding_is_not_lost_if_the_host_configures_logging_while_it_is_logged():
    def program(rank):
        logger = logging.getLogger("rankguard")
        is_enabled = logger.isEnabledFor

        def as_if_on_another_thread(level):
            logging.config.dictConfig({"version": 1})
            return is_enabled(level)

        logger.isEnabledFor = as_if_on_another_thread
        routes.flat(payload(rank))

    assert run_job(program, 3, fault="miswired")[0].stderr.count("rankguard: order_mismatch") == 1


def test_the_hosts_handlers_get_findings_too(tmp_path):
    def program(rank):
        logging.basicConfig(filename=tmp_path / str(rank), force=True)
        routes.flat(payload(rank))

    run_job(program, 3, fault="miswired")
    assert (tmp_path / "1").read_text().startswith("ERROR:rankguard:rankguard: order_mismatch")


def test_a_label_stays_text():
    def program(rank):
        with rankguard.label(f"\x1b[2J%s{{}}\n{rank}"):
            routes.flat(payload(rank))

    log = log_of(run_job(program))  # Either rank may be the one that speaks.
    assert "\x1b" not in log
    assert any(rf"rank {rank} has label '\x1b[2J%s{{}}\n{rank}'" in log for rank in range(2)), log


@pytest.mark.parametrize(
    ("rule", "ignored"),
    [
        ("order_mismatch", True),
        ("group_order, Order_Mismatch:tests/routes.py", True),
        ("order_mismatch:*rou?es.py:*", True),
        ("order_mismatch:outes.py", False),
        ("content_mismatch", False),
    ],
)
def test_an_ignored_finding_is_counted_but_not_logged_or_raised(rule, ignored):
    def program(rank):
        try:
            routes.flat(payload(rank))
        except rankguard.RankOrderError:
            return "raised"

    rank = run_job(program, 3, fault="miswired", env=RAISE | {"RANKGUARD_IGNORE": rule})[0]
    seen = rank.value, rank.stats.ignored, len(rank.findings), "order_mismatch in" in rank.stderr
    assert seen == ((None, 1, 0, False) if ignored else ("raised", 0, 1, True))


def test_a_librarys_call_names_the_users_line_and_the_librarys(tmp_path):
    source = """
        import torch.distributed as dist
        def collect(slots, mine):
            dist.all_gather(slots, mine)
    """
    library = write_program(tmp_path / "site-packages", source, "helpers.py")

    def program(rank):
        sys.path.append(str(library.parent))
        import helpers

        helpers.collect(routes.empty_slots(payload(rank)), payload(rank))

    rank = run_job(program, 3, fault="miswired")[0]
    assert rank.findings[0].site.startswith(__file__)
    assert rank.findings[0].via == f"{library}:3"
    assert f"  via {library}:3" in rank.stderr


LIBRARY = """
    import functools
    import torch.distributed as dist

    def traced(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            result = function(*args, **kwargs)
            return result
        return wrapper

    class Traced:
        def __init__(self, function):
            self.function = function
        def __call__(self, *args, **kwargs):
            return self.function(*args, **kwargs)

    def gathering_first(function):
        def wrapper(*args, **kwargs):
            dist.all_gather(args[0], args[1])  # itself
            return function(*args, **kwargs)
        return wrapper

    def through_functions(slots, mine):
        traced(traced(dist.all_gather))(slots, mine)  # functions

    def through_an_object(slots, mine):
        Traced(dist.all_gather)(slots, mine)  # object

    def thin(*args, **kwargs):
        dist.all_gather(*args, **kwargs)  # thin

    itself = gathering_first(lambda slots, mine: None)

    def nested(depth, slots, mine):
        return nested(depth - 1, slots, mine) if depth else through_functions(slots, mine)
"""
TRAINER = """
    import helpers
    def evaluate(slots, mine):
        helpers.nested(20, slots, mine)
    def train(slots, mine):
        helpers.traced(evaluate)(slots, mine)
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(folder := tmp_path / "site-packages")
    write_program(folder, TRAINER, "trainer.py")
    return write_program(folder, LIBRARY, "helpers.py")


def test_via_skips_a_decorator_unless_the_call_is_the_decorators_own(library):
    def program(rank):
        import helpers

        for name in ("through_functions", "through_an_object", "thin", "itself"):
            getattr(helpers, name)(routes.empty_slots(payload(rank)), payload(rank))

    lines = library.read_text().splitlines()
    findings = run_job(program, 3, fault="miswired")[0].findings
    marks = [lines[int(f.via.rpartition(":")[2]) - 1].partition("# ")[2] for f in findings]
    assert marks == ["functions", "object", "thin", "itself"]


@pytest.mark.usefixtures("library")
def test_a_finding_has_a_short_stack_with_each_library_and_the_program(tmp_path, capsys):
    def program(rank):
        import trainer

        trainer.train(routes.empty_slots(payload(rank)), payload(rank))

    env = {"RANKGUARD_REPORT": str(tmp_path / "reports")}
    rank = run_job(program, 3, fault="miswired", env=env)[0]
    [finding] = rank.findings
    names = [frame.rpartition(" in ")[2] for frame in finding.stack]
    assert len(names) == 8
    assert [n for n in names if n != "nested"][:4] == [
        "through_functions",
        "evaluate",
        "train",
        "program",
    ]
    assert f"{finding.site} in program" in finding.stack
    main(["report", env["RANKGUARD_REPORT"]])
    for text in (rank.stderr, capsys.readouterr().out):
        assert "\n    trainer.py:3 in evaluate\n" in text


def test_a_worker_that_is_killed_after_destroy_has_printed_its_summary():
    def program(rank):
        routes.flat(payload(rank))
        destroy()
        os.kill(os.getpid(), signal.SIGKILL)

    stderr = run_job(program, dying=(0, 1))[0].stderr
    assert stderr == "rankguard: no finding on rank 0 of 2. The ranks agreed on 1 collective\n"
