"""What makes a report pass, where that is configured, and the report as GitHub's annotations."""

import codecs
import json
import os
import re
import shutil
import signal
import sys
import urllib.parse
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist

import rankguard
from rankguard._cli import main
from tests import routes
from tests.interpreters import PYTHON, ROOT
from tests.jobs import report_on, run_command, run_job, torchrun, write_program
from tests.routes import payload

pytestmark = pytest.mark.xdist_group("gate")  # Its tests share a job.

SAMPLE = ROOT / "tests" / "data" / "report-v1"  # An error and a warning, and 10 calls verified.
JOB = """
    import sys, torch, torch.distributed as dist
    from tests.forking import launch

    def main(rank):
        dist.all_gather([torch.zeros(1)] * 2, torch.ones(1) * rank)
        print("no newline", end="", flush=True)

    sys.exit(not launch(main, 2))
"""


def clean_job(rank):
    for _ in range(3):
        routes.flat(payload(rank))
    dist.barrier()


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    run_job(clean_job, env={"RANKGUARD_REPORT": str(folder)})
    return folder


@pytest.fixture
def folder(written, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(written, tmp_path / "reports")


@pytest.fixture
def cli(capsys):
    return lambda *words: (main(list(map(str, words))), "".join(capsys.readouterr()))


def file_of(folder, rank):
    return next(folder.glob(f"rank{rank}-*.jsonl"))


def rewrite(path, change):
    path.write_text(change(path.read_text()))


@pytest.mark.parametrize(
    ("harm", "reason"),
    [
        (lambda path: path.unlink(), "there is no report from rank 1"),
        (
            lambda path: rewrite(path, lambda text: text[: text.rindex("{")]),
            "rank 1 did not finish",
        ),
        (lambda path: rewrite(path, lambda text: text.replace(": 3,", ": ,")), "be read whole"),
        (lambda path: path.with_name("rank1-node-7-0123abcd.jsonl").touch(), "be read whole"),
    ],
    ids=["missing", "unfinished", "damaged line", "an empty file of a second job"],
)
def test_an_incomplete_report_passes_only_if_nothing_more_is_required(harm, reason, folder, cli):
    harm(file_of(folder, 1))
    assert cli("report", folder, "--strict")[0] == 0
    status, text = cli("report", folder, "--require-complete")
    assert (status, bool(re.search(f"Not a pass: .*{reason}", text))) == (2, True), text


def test_a_copy_or_a_file_of_the_users_leaves_a_report_complete(folder, cli):
    shutil.copytree(folder, folder / "copied from node 2")
    (folder / "predictions.jsonl").write_text('{"label": 1}\n')
    status, text = cli("report", folder, "--require-complete")
    assert (status, text.count("Skipped"), "Not a pass" in text) == (0, 3, False)


def test_a_killed_job_is_incomplete(tmp_path):
    def program(rank):
        clean_job(rank)
        rankguard.flush()
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    run_job(program, env={"RANKGUARD_REPORT": str(tmp_path)}, dying=(0, 1))
    assert report_on(tmp_path, "--strict")[0] == 0
    status, merged = report_on(tmp_path, "--require-complete")
    assert (status, merged["status"]) == (2, 2)
    assert merged["shortfalls"] == ["ranks 0-1 did not finish (require-complete)"]


def test_verified_and_paired_calls_count_toward_the_minimum_and_a_finding_comes_first(folder, cli):
    assert [cli("report", folder, "--min-verified", n)[0] for n in (0, 8, 9)] == [0, 0, 2]
    assert (
        "only 8 calls verified or paired (min-verified is 9)"
        in cli("report", folder, "--min-verified=9")[1]
    )
    assert cli("report", SAMPLE, "--min-verified", 11)[0] == 1


@pytest.mark.parametrize(
    "words",
    [
        ("--min-verified", "-1"),
        ("--min-verified", "1e3"),
        ("--min-verified", ""),
        ("--format", "xml"),
    ],
)
def test_a_bad_option_is_named_before_the_command_runs(words, folder, cli):
    status, text = cli("run", *words, "--", "touch", "ran")
    assert (status, words[0] in text, os.path.exists("ran")) == (2, True, False)


def configure(folder, *lines):
    (folder / "pyproject.toml").write_text("\n".join(["[tool.rankguard]", *lines]))


def test_an_option_beats_a_variable_which_beats_the_file(folder, cli, monkeypatch):
    configure(folder.parent, "min-verified = 9")
    assert cli("report", folder)[0] == 2
    assert "RANKGUARD_MIN_VERIFIED" not in os.environ
    monkeypatch.setenv("RANKGUARD_MIN_VERIFIED", "6")
    assert cli("report", folder)[0] == 0
    assert cli("report", folder, "--min-verified", 9)[0] == 2


def test_a_switch_in_the_file_can_be_switched_off_and_a_rule_there_holds_for_report(folder, cli):
    configure(folder.parent, "strict = true", 'ignore = ["order_mismatch:train.py"]')
    assert [cli("report", SAMPLE, *words)[0] for words in ([], ["--no-strict"])] == [1, 0]
    assert cli("report", SAMPLE, "--no-strict", "--ignore", "order_mismatch:other.py")[0] == 1


def test_the_files_settings_reach_the_command_with_paths_beside_it(folder, cli, monkeypatch):
    root = folder.parent
    lines = 'action = "raise"', "deep = true", "stall = 1.5", 'report = "out"', 'html = "page.html"'
    configure(root, *lines, 'ops = ["gather", "scatter"]', "batch = 2")
    (folder / "pyproject.toml").write_text("[project\nname = 'broken, and not ours'")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("RANKGUARD_STALL", "3")
    cli("run", "--batch", 4, "--", "sh", "-c", "env > env")
    seen = dict(re.findall(r"^RANKGUARD_(\w+)=(.*)", (folder / "env").read_text(), re.MULTILINE))
    expected = {"ACTION": "raise", "STALL": "3", "BATCH": "4", "OPS": "gather,scatter"}
    assert seen.items() >= (expected | {"DEEP": "True", "REPORT": str(root / "out")}).items()
    assert "Nothing was checked" in (root / "page.html").read_text()


def test_the_search_for_the_file_ends_at_the_checkouts_root(folder, cli, monkeypatch):
    configure(folder.parent, "min-verified = 9")
    (folder / ".git").mkdir()
    monkeypatch.chdir(folder)
    assert cli("report", ".")[0] == 0


def test_the_file_gives_compare_its_ranks(folder, cli):
    command = "compare", "--", "sh", "-c", "echo {ranks} >> seen; false"
    assert "give --ranks" in cli(*command)[1]
    configure(folder.parent, "ranks = 3", "timeout = 30")
    cli(*command)
    assert (folder.parent / "seen").read_text() == "3\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("min_verified = 1", "has no key 'min_verified'. Did you mean min-verified?"),
        ('min-verified = "100"', "min-verified is '100', but takes an integer"),
        ("min-verified = true", "min-verified is True, but takes an integer"),
        ("min-verified = -1", "min-verified is '-1', but takes an integer of 0 or more"),
        ('strict = "yes"', "strict is 'yes', but takes true or false"),
        ("ignore = [1]", "ignore is [1], but takes a list of strings"),
        ('ignore = ["typo"]', "ignore is 'typo', but takes KIND"),
        ('action = "stop"', "action is 'stop', but takes one of: log, raise, repair"),
        ("html = true", "html is True, but takes a string"),
        ("ranks = 1", "ranks is 1, but takes an integer of 2 or more"),
        ("timeout = nan", "timeout is nan, but takes a positive number"),
        ("strict = True", "is not valid TOML"),
        ("[[tool.rankguard.strict]]", "strict is [{}], but takes true or false"),
    ],
)
def test_a_mistake_in_the_file_is_named(line, message, folder, cli):
    configure(folder.parent, line)
    status, text = cli("report", folder)
    assert (status, message in text, "pyproject.toml" in text) == (2, True, True), text


def test_the_file_may_be_saved_by_windows(folder, cli):
    text, path = "[tool.rankguard]\r\nmin-verified = 9\r\n", folder.parent / "pyproject.toml"
    path.write_bytes(codecs.BOM_UTF8 + text.encode())
    assert "min-verified is 9" in cli("report", folder)[1]
    path.write_text(text, "utf-16")
    assert "pyproject.toml is not UTF-8" in cli("report", folder)[1]


def commands_in(output):
    """As GitHub's runner reads them."""
    commands = []
    for line in re.split("[\r\n]", output):
        if match := re.match(r"\s*::(\S+) ?(.*?)::(.*)", line):
            pairs = (pair.split("=", 1) for pair in match[2].split(","))
            properties = {name: urllib.parse.unquote(value) for name, value in pairs}
            commands.append((match[1], properties, urllib.parse.unquote(match[3])))
    return commands


def test_an_annotation_is_at_the_line_in_the_checkout_and_users_text_stays_text(
    tmp_path, cli, monkeypatch
):
    name, label = "a,b::c%0A\n::warning x=y::z.py", "100%0A\r\n::error file=x::forged"
    source = "with rankguard.label(label + str(rank)):\n    dist.all_reduce(torch.ones(1))"
    path = write_program(tmp_path, source, f"src/{name}")

    def program(rank):
        names = {"rankguard": rankguard, "dist": dist, "torch": torch}
        exec(compile(source, path, "exec"), names | {"label": label, "rank": rank})

    run_job(program, env={"RANKGUARD_REPORT": str(folder := tmp_path / "reports")})
    (folder / "\n::error title=forged::.jsonl").write_text("no report")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    status, output = cli("report", folder, "--format", "github", "--min-verified", 3)
    shortfall, finding, notice = commands_in(output)
    title = "rankguard: label_mismatch in all_reduce"
    assert (status, *finding[:2]) == (
        1,
        "error",
        {"file": f"src/{name}", "line": "2", "title": title},
    )
    assert repr(f"{label}1") in finding[2]
    assert (notice[0], "is not a rankguard report" in notice[2]) == ("notice", True)
    assert shortfall[::2] == ("error", "only 2 calls verified or paired (min-verified is 3)")


def test_the_verdict_and_every_finding_are_within_the_annotations_that_github_shows(tmp_path, cli):
    def program(rank):
        for line in range(12):
            source = "\n" * line + "dist.all_gather([torch.zeros(1)] * 2, torch.ones(1) * rank)"
            exec(compile(source, "many.py", "exec"), {"dist": dist, "torch": torch, "rank": rank})

    run_job(program, env={"RANKGUARD_REPORT": str(tmp_path)})
    commands = commands_in(cli("report", tmp_path, "--format", "github", "--min-verified", 99)[1])
    titles = [properties["title"] for _, properties, _ in commands]
    assert (len(titles), titles[0]) == (10, "rankguard: not a pass")
    assert titles[-1] == "rankguard: 4 more errors"
    assert sum(message.count("aliased_output") for _, _, message in commands) == 12


def test_reports_and_their_page_are_for_their_owner_alone(tmp_path, cli):
    def program(rank):
        os.umask(0)
        dist.new_group([1, 0])

    run_job(program, env={"RANKGUARD_REPORT": str(folder := tmp_path / "private")})
    cli("report", folder, "--html", folder / "page.html")
    assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [0o600] * 3


def test_a_clean_report_has_no_annotation_and_a_warning_is_a_warning(folder, cli):
    status, output = cli("report", folder, "--format", "github")
    assert (status, commands_in(output), "6 calls verified" in output) == (0, [], True)
    output = cli("report", SAMPLE, "--format", "github")[1]
    assert [command[0] for command in commands_in(output)] == ["error", "warning"]


def test_run_prints_annotations_on_lines_of_their_own_and_writes_the_page(tmp_path):
    write_program(tmp_path, JOB, "job.py")
    options = "--format", "github", "--html", "page.html", "--require-complete"
    command = sys.executable, "-m", "rankguard", "run", *options, "--", *PYTHON, "job.py"
    result = run_command(*command, cwd=tmp_path, env={"GITHUB_WORKSPACE": ""})
    [(level, properties, _)] = commands_in(result.stdout)
    assert (result.returncode, level) == (1, "error")
    assert (properties["file"], properties["line"]) == ("job.py", "5")
    assert "aliased_output" in (tmp_path / "page.html").read_text()


def test_run_gives_json_on_stdout_and_passes_on_a_failure(capsys):
    assert main(["run", "--json", "--", "sh", "-c", "exit 3"]) == 3
    merged = json.loads(capsys.readouterr().out)
    assert merged["shortfalls"] == ["the command ended with exit status 3"]


def test_a_page_that_cannot_be_written_costs_no_run(folder, cli):
    status, text = cli("run", "--html", folder, "--", "touch", "ran")
    assert (status, str(folder) in text, os.path.exists("ran")) == (2, True, False)


def test_no_reports_leave_no_earlier_pass_standing(folder, cli):
    options = "--html", "new/page.html", "--format", "github"
    assert cli("report", folder, *options)[0] == 0
    shutil.rmtree(folder)
    folder.mkdir()
    status, output = cli("report", folder, *options)
    assert (status, commands_in(output)[0][::2]) == (2, ("error", "nothing was checked"))
    assert "not a pass" in (folder.parent / "new" / "page.html").read_text()


def test_one_jobs_files_do_not_make_up_for_anothers(folder):
    run_job(clean_job, env={"RANKGUARD_REPORT": str(folder)})
    assert report_on(folder, "--require-complete")[0] == 0
    file_of(folder, 1).unlink()
    status, merged = report_on(folder, "--require-complete")
    assert (status, merged["missing_ranks"]) == (2, [1])


ENDINGS = """
    import os, sys, torch, torch.distributed as dist
    from tests.forking import launch

    def main(rank):
        try:
            dist.barrier()
            {ending}
        finally:
            dist.destroy_process_group()

    if sys.argv[1] == "worker":
        launch(main, 1)
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        main(0)
"""


@pytest.mark.parametrize("process", ["main", "worker"])
@pytest.mark.parametrize(("ending", "crashed"), [("1 / 0", [0]), ("sys.exit(0)", [])])
def test_a_rank_that_dies_of_an_exception_is_incomplete(process, ending, crashed, tmp_path):
    program = write_program(tmp_path, ENDINGS.format(ending=ending))
    env = {"RANKGUARD": "1", "RANKGUARD_REPORT": str(tmp_path)}
    run_command(*PYTHON, program, process, env=env)
    assert report_on(tmp_path)[0] == 0
    status, merged = report_on(tmp_path, "--require-complete")
    assert (status, merged["crashed_ranks"]) == (2 * bool(crashed), crashed)


def junit_cases(text):
    suite = ElementTree.fromstring(text).find("testsuite")
    failures = {case.get("name").split()[0]: case.find("failure") for case in suite}
    assert int(suite.get("failures")) == sum(each is not None for each in failures.values())
    return {name: each if each is None else each.get("message") for name, each in failures.items()}


@pytest.mark.parametrize("strict", [[], ["--strict"]])
def test_junit_has_a_test_for_each_finding_and_fails_those_that_fail_the_gate(strict, capsys):
    assert main(["report", str(ROOT / "tests/data/report-v1"), "--format", "junit", *strict]) == 1
    cases = junit_cases(capsys.readouterr().out)
    assert {name: bool(message) for name, message in cases.items()} == {
        "order_mismatch": True,
        "group_order": bool(strict),
        "gate": False,
    }


def test_junit_shows_a_failed_gate_and_keeps_users_text_as_text(tmp_path, capsys):
    def program(rank):
        with rankguard.label(f"]]><a>\x00\udce9é{rank}"):
            dist.all_reduce(torch.ones(1))

    assert main(["report", str(tmp_path), "--format", "junit"]) == 2
    assert junit_cases(capsys.readouterr().out) == {"gate": "nothing was checked"}
    run_job(program, env={"RANKGUARD_REPORT": str(tmp_path)})
    main(["report", str(tmp_path), "--format", "junit", "--min-verified", "9"])
    cases = junit_cases(text := capsys.readouterr().out)
    assert "min-verified is 9" in cases["gate"]
    assert "]]><a>" in "".join(ElementTree.fromstring(text).itertext())


def test_run_ends_a_hopeless_job_unasked_and_its_junit_is_all_of_its_stdout(tmp_path):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        print("starting", flush=True)
        dist.barrier() if dist.get_rank() else dist.all_reduce(torch.ones(1))
    """
    command = sys.executable, "-m", "rankguard", "run", "--format", "junit", "--", *torchrun(2)
    result = run_command(*command, write_program(tmp_path, source), env={"TMPDIR": str(tmp_path)})
    cases = junit_cases(result.stdout)
    assert (result.returncode, list(cases)) == (1, ["call_mismatch", "gate"])
    assert ("exit status 1" in cases["gate"], "starting" in result.stderr) == (True, True)
