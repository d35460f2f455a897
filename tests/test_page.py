"""`--html`: as it is written, and as a real browser builds it, where Chromium is on the PATH."""

import json
import os
import shutil
import time
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import pytest
import torch
import torch.distributed as dist
from structlog.contextvars import bind_contextvars

import rankguard
from rankguard._cli import main
from tests import routes
from tests.interpreters import ROOT
from tests.jobs import line_of, run_command, run_job, write_program
from tests.routes import payload
from tests.test_stragglers import slow_data
from tests.training import ddp, sgd, steps_of

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
HOSTILE = "\"'><script>document.title='owned'</script><img src=x onerror=alert(1)>{{7*7}}&amp;"


class Document(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.builder = TreeBuilder()
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.builder.start(tag, dict(attributes))
        if tag in ("meta", "link", "br", "img"):
            self.builder.end(tag)

    def handle_endtag(self, tag):
        self.builder.end(tag)

    def handle_data(self, data):
        self.builder.data(data)


@pytest.fixture(params=["as written", "in a browser"])
def open_page(request, tmp_path):
    if request.param == "in a browser" and BROWSER is None:
        pytest.skip("Chromium is not on the PATH")

    def open_page(reports, *options):
        main(["report", str(reports), "--html", str(page := tmp_path / "page.html"), *options])
        text = page.read_text("utf-8")
        if request.param == "in a browser":
            flags = ["headless", "disable-gpu", "no-first-run", "disable-background-networking"]
            flags += ["disable-component-update", "disable-sync", "disable-quic", "dump-dom"]
            flags += [f"user-data-dir={tmp_path}/profile"] + ["no-sandbox"] * (os.geteuid() == 0)
            text = run_command(BROWSER, *(f"--{flag}" for flag in flags), page.as_uri()).stdout
        return Document(text).builder.close()

    return open_page


def text_of(element):
    return " ".join(" ".join(element.itertext()).split())


def rows_of(page, name):
    table = page.find(f".//table[@class='{name}']")
    return [list(map(text_of, row)) for row in table.iter("tr")]


def test_a_page_has_the_findings_a_drawn_permutation_and_coverage_by_line(open_page):
    page = open_page(ROOT / "tests" / "data" / "report-v1")
    assert text_of(page.find(".//h1")) == "rankguard: not a pass"
    assert list(map(text_of, page.iter("h3"))) == [
        "error: order_mismatch in all_gather at /job/train.py:6",
        "warning: group_order in new_group at /job/train.py:4",
    ]
    [drawing] = page.iter("svg")
    centres = sorted(
        {int(box.get("x")) + int(box.get("width")) // 2 for box in drawing.iter("rect")}
    )
    wires = [
        (centres.index(int(line.get("x1"))), centres.index(int(line.get("x2"))), line.get("class"))
        for line in drawing.iter("line")
    ]
    assert wires == [(0, 0, "right"), (2, 1, "wrong"), (1, 2, "wrong")]
    assert [row[1:] for row in rows_of(page, "coverage")[1:]] == [
        ["all_gather", "9 verified", "", ""],
        ["gather", "1 verified", "", "2: only the root can check"],
    ]


def test_a_stall_is_a_table_of_ranks_against_their_last_calls(open_page, tmp_path):
    def program(rank):
        dist.all_reduce(torch.ones(1))
        if rank == 2:
            time.sleep(60)
        dist.barrier()

    env = {"RANKGUARD_REPORT": str(folder := tmp_path / "reports"), "RANKGUARD_STALL": "0.5"}
    run_job(program, 3, env=env, until="rankguard: stall")
    head, waiting, busy = rows_of(open_page(folder), "stall")
    assert head == ["Ranks", "call 2 group 0", "call 1 group 0"]
    for cell, start, end in [
        (waiting[0], "ranks 0-1 waiting", ""),
        (waiting[2], "all_reduce, 4 B float32", line_of(program, "all_reduce")),
        (waiting[1], "waiting in barrier", line_of(program, "barrier")),
        (busy[0], "rank 2 busy", line_of(program, "sleep")),
        (busy[1], "not made", "not made"),
    ]:
        assert (cell.startswith(start), cell.endswith(end)) == (True, True), cell


def test_users_text_stays_text_and_the_page_fetches_nothing(open_page, tmp_path):
    source = f"gather(payload(rank))  # {HOSTILE}"
    path = write_program(tmp_path, source, "<b onclick=alert(1)>\udce9.py")

    def program(rank):
        bind_contextvars(**{"<i>": "<u>\x00\x1b"})
        with rankguard.label(f"{HOSTILE}{rank}"):
            dist.all_reduce(torch.ones(1))
        gather = lambda mine: routes.flat(mine)  # noqa: E731
        exec(compile(source, path, "exec"), {"gather": gather, "payload": payload, "rank": rank})

    run_job(program, 3, fault="large", env={"RANKGUARD_REPORT": str(folder := tmp_path / "out")})
    (folder / "<marquee>.jsonl").write_text("no report")
    for file in folder.glob("rank*"):  # Every string that the page might show.
        records = list(map(json.loads, file.read_text().splitlines()))
        for record in records[1:-1]:
            record |= dict.fromkeys(("host", "source", "via", "group"), HOSTILE)
            record["detail"] = record.get("detail", "") + HOSTILE
            cell = {"on": HOSTILE, "number": 1, "status": HOSTILE, "call": HOSTILE, "site": HOSTILE}
            record["last_calls"] = [
                dict.fromkeys(("ranks", "state", "site"), HOSTILE) | {"calls": [cell]}
            ]
        file.write_text("\n".join(map(json.dumps, records)))

    page = open_page(folder)
    assert {element.tag for element in page.iter()}.isdisjoint(
        ["script", "img", "i", "u", "marquee", "iframe", "a"]
    )
    attributes = [pair for element in page.iter() for pair in element.items()]
    assert [pair for pair in attributes if pair[0].startswith(("on", "src", "href"))] == [
        ("href", "data:,")
    ]
    assert text_of(page.find(".//title")).startswith("rankguard: 2 errors")
    assert page.find(".//svg").get("aria-label").endswith(HOSTILE)
    for shown in (
        HOSTILE,
        "<b onclick=alert(1)>\\udce9.py",
        '<i>="<u>\\u0000\\u001b"',
        "<marquee>",
    ):
        assert shown in text_of(page)


def test_a_large_permutation_is_drawn_in_part_and_says_so(tmp_path):
    sample = next((ROOT / "tests" / "data" / "report-v1").glob("rank1*")).read_text()
    path = tmp_path / "report.jsonl"
    path.write_text(sample.replace("[0, 2, 1]", str([*range(1, 4096), 0])))
    main(["report", str(path), "--html", str(tmp_path / "page.html")])
    page = Document((tmp_path / "page.html").read_text()).builder.close()
    assert len(list(page.iter("line"))) == 16
    assert "4,080 more wrong slots are not drawn" in text_of(page)


def test_a_page_says_pass_only_when_the_exit_status_does(open_page, tmp_path):
    folder = tmp_path / "reports"
    run_job(lambda rank: routes.flat(payload(rank)), env={"RANKGUARD_REPORT": str(folder)})
    assert text_of(open_page(folder).find(".//h1")) == "rankguard: pass"
    header = text_of(open_page(folder, "--min-verified", "3").find(".//header"))
    assert ("not a pass" in header, "only 2 calls verified" in header) == (True, True)


def bars_of(page, name):
    bars = page.findall(f".//figure[@class='{name}']/svg/g")
    return [(text_of(bar.find("title")), "marked" in bar[-1].get("class")) for bar in bars]


def test_steps_drift_and_lateness_are_drawn_by_rank(open_page, tmp_path):
    def program(rank):
        optimizer = sgd(model := ddp())
        for step in steps_of(model, optimizer, 160, slow_data):
            optimizer.param_groups[0]["lr"] = 0.05 * (1 + (rank == 2 and step >= 20))

    run_job(program, 3, env={"RANKGUARD_REPORT": str(folder := tmp_path / "reports")})
    page = open_page(folder)
    assert bars_of(page, "steps") == [(f"rank {rank}: 160 steps", False) for rank in range(3)]
    drift, lateness = bars_of(page, "drift"), bars_of(page, "lateness")
    assert [(text.endswith(" 0%"), marked) for text, marked in drift] == [
        (rank != 2, rank == 2) for rank in range(3)
    ]
    assert [marked for _, marked in lateness] == [False, True, False]
    assert "straggler: rank 1" in text_of(page.find(".//article[@class='warning notice']"))


def test_a_chart_of_4096_ranks_has_64_bars_and_shows_the_worst_of_each(tmp_path):
    sample = next((ROOT / "tests" / "data" / "report-v1").glob("rank1*")).read_text()
    header, lines = json.loads(sample.partition("\n")[0]) | {"world_size": 4096}, []
    for rank in range(4096):
        progress = {
            "type": "progress",
            "steps": 9 - (rank == 70),
            "seconds": 0,
            "seconds_waited": 0,
        }
        lines += json.dumps(header | {"rank": rank}), json.dumps(progress)
    (path := tmp_path / "report.jsonl").write_text("\n".join(lines))
    main(["report", str(path), "--html", str(tmp_path / "page.html")])
    bars = bars_of(Document((tmp_path / "page.html").read_text()).builder.close(), "steps")
    assert (len(bars), [bar for bar in bars if bar[1]]) == (64, [("rank 64-127: 8 steps", True)])
