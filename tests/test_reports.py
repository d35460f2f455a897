"""Report files, `rankguard report` and `rankguard run`."""

import codecs
import gzip
import json
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import rankguard
from rankguard._cli import main
from tests import routes
from tests.interpreters import PYTHON, ROOT
from tests.jobs import run_command, run_job, start_command, torchrun, write_program
from tests.routes import payload

pytestmark = pytest.mark.xdist_group("reports")  # Its tests share a job.

RANKGUARD = sys.executable, "-m", "rankguard"
VERSION_1 = ROOT / "tests" / "data" / "report-v1"
RELEASE_2 = ROOT / "tests" / "data" / "report-0.2.0"


def misordered_job(rank):
    for _ in range(3):
        routes.flat(payload(rank))
    routes.to_root(torch.ones(1))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    run_job(misordered_job, 4, fault="large", env={"RANKGUARD_REPORT": str(folder)})
    return folder


@pytest.fixture
def folder(written, tmp_path):
    return Path(shutil.copytree(written, tmp_path / "résumé of runs"))


@pytest.fixture
def report(capsys):
    def run(path, *options):
        status = main(["report", str(path), *options])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in options and out else out + err

    return run


def file_of(folder, rank):
    return next(folder.glob(f"rank{rank}-*.jsonl"))


def test_a_report_merges_findings_and_coverage(folder, report):
    status, text = report(folder)
    assert status == 1
    for expected in (
        "error: order_mismatch in all_gather_into_tensor at ",
        "    dist.all_gather_into_tensor(output := empty_flat(mine), mine)\n",
        "  12 times on ranks 0-3 (",
        "    slot        0 1 2 3\n    holds rank  0 3 1 2\n                  ^ ^ ^\n",
        "RANKGUARD_ACTION=repair",
        "gather: 1 verified (1 with equal payloads), 3 not verified (only the root can check)",
        "rankguard: 1 error, 0 warnings; 13 calls verified, 3 not verified, in 4 processes\n",
    ):
        assert expected in text
    assert not any(word in text for word in ("\x1b", "Missing", "Unfinished", "Skipped"))

    merged = report(folder, "--json")[1]
    assert (merged["verified"], merged["unverified"]) == (13, {"only the root can check": 3})
    [finding] = merged["findings"]
    assert (finding["kind"], finding["severity"]) == ("order_mismatch", "error")
    assert (finding["ranks"], finding["count"]) == ([0, 1, 2, 3], 12)


def test_files_of_format_1_open_whole(report):
    status, merged = report(VERSION_1, "--json")
    assert (status, merged["verified"], merged["damaged"]) == (1, 10, {})
    found = [(f["kind"], f["ranks"], f["count"]) for f in merged["findings"]]
    assert found == [("order_mismatch", [0, 1, 2], 9), ("group_order", [0, 2], 2)]


def test_files_of_release_0_2_0_open_whole(report, tmp_path):
    """A misorder with a log context, and then a job that was killed in a stall."""
    status, merged = report(RELEASE_2, "--json", "--html", f"{tmp_path}/page.html")
    assert (status, merged["verified"], merged["paired"], merged["damaged"]) == (1, 6, 6, {})
    found = {each["kind"]: each for each in merged["findings"]}
    assert {kind: each["ranks"] for kind, each in found.items()} == {
        "order_mismatch": [0, 1, 2],
        "hang": [0, 1],
    }
    assert found["order_mismatch"]["context"] == {"step": 0}
    assert [row["state"] for row in found["hang"]["last_calls"]] == ["waiting", "busy"]
    assert [(each["step"], each["culprits"]) for each in found.values()] == [(None, [])] * 2
    assert "time.sleep(60)" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: codecs.BOM_UTF8 + data,
        lambda data: data.decode().encode("utf-16"),
        lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
        lambda data: data.rstrip(),
        lambda data: data.replace(b'{"type"', b'{"new": [1], "type"') + b'{"type": "new"}\n',
    ],
    ids=["crlf", "bom", "utf-16", "blank lines", "no last newline", "unknown fields"],
)
def test_harmless_changes_to_the_files_change_nothing(change, folder, report):
    before = report(folder, "--json")
    for number, path in enumerate(list(folder.iterdir())):
        (folder / f"node {number}").mkdir()
        (folder / f"node {number}" / path.name).write_bytes(change(path.read_bytes()))
        path.unlink()
    (folder / "notes.txt").write_text("not a report")
    (folder / "latest").symlink_to(folder / "node 0")
    assert report(folder, "--json") == before


def test_damage_is_skipped_and_named(folder, report):
    torn, mistyped = file_of(folder, 1), file_of(folder, 2)
    torn.write_bytes(torn.read_bytes()[:-8])
    mistyped.write_text(mistyped.read_text().replace('"count": 3', '"count": "three"'))
    file_of(folder, 3).write_bytes(b"")
    (folder / "metrics.jsonl").write_bytes(b'{"loss": 1}\n\xff\x00\n[]\n')
    status, text = report(folder)
    assert status == 1
    assert f"{torn.name} has 1 damaged line (5)" in text
    assert f"{mistyped.name} has 1 damaged line (2)" in text
    assert "metrics.jsonl is not a rankguard report" in text
    assert "is empty" in text
    assert "no report from rank 3" in text
    assert "rank 1 ended without a summary" in text
    assert "6 times on ranks 0-1" in text


def with_a_long_line(path, own):
    path.write_text(own)
    os.truncate(path, 1 << 30)


def with_predictions(path, own):
    with path.open("w") as file:
        file.write(own)
        file.writelines(['{"text": "the quick brown fox", "label": 1}\n' * 25_000] * 100)


@pytest.mark.parametrize(
    ("write", "is_appended", "damage"),
    [
        (with_a_long_line, False, "is not a rankguard report"),
        (with_a_long_line, True, "has a line of over 16.0 MiB (6), and was read no further"),
        (with_predictions, False, "is not a rankguard report"),
        (with_predictions, True, "has over 10,000 damaged lines, and was read no further"),
        (lambda path, own: os.mkfifo(path), False, "is not a regular file"),
        (lambda path, own: path.symlink_to("/dev/zero"), False, "is not a regular file"),
        (
            lambda path, own: path.write_text(own + '{"type": "new"}\n' * 300_000),
            True,
            "has over 200,000 records from one process, and was read no further",
        ),
        (
            lambda path, own: path.write_text(own.replace('size": 4', 'size": 1000000000')),
            True,
            "has 1 damaged line (1)",
        ),
    ],
)
def test_what_is_past_a_limit_is_skipped_in_little_memory(write, is_appended, damage, folder):
    path = file_of(folder, 3) if is_appended else folder / "train.jsonl"
    write(path, path.read_text() if is_appended else "")
    limited = "bash", "-c", 'ulimit -v 500000; exec "$@"', "-"
    result = run_command(*limited, *RANKGUARD, "report", folder, "--json")
    path.unlink()
    merged = json.loads(result.stdout)
    assert (result.returncode, merged["damaged"]) == (1, {str(path): damage})
    assert (merged["verified"], merged["findings"][0]["count"]) == (13, 12)


def test_a_pipe_that_is_named_on_purpose_is_read(folder):
    result = run_command("bash", "-c", 'cat "$0"/* | "$@" report /dev/stdin', folder, *RANKGUARD)
    assert "12 times on ranks 0-3" in result.stdout


@pytest.mark.parametrize("value", ["0", " False", "off"])
def test_a_report_that_is_switched_off_makes_no_folder(value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_job(misordered_job, env={"RANKGUARD_REPORT": value})[0].stats.verified == 4
    assert list(tmp_path.iterdir()) == []


def test_findings_at_one_line_stay_apart_by_op_library_repair_and_ignore(tmp_path, report):
    source = """
        import torch, torch.distributed as dist
        def listed(mine):
            dist.all_gather(list(torch.empty(3, len(mine))), mine)
        def flat(mine):
            dist.all_gather_into_tensor(torch.empty(3 * len(mine)), mine)
    """
    for name in ("ours.py", "theirs.py"):
        write_program(tmp_path / "site-packages", source, name)

    def program(rank):
        sys.path.append(str(tmp_path / "site-packages"))
        import ours
        import theirs

        calls = theirs.listed, ours.listed, ours.flat, ours.flat
        for action, call in zip(("repair", "repair", "repair", "log"), calls, strict=True):
            rankguard.enable(action=action)
            call(torch.ones(4) * rank)

    env = {"RANKGUARD_REPORT": str(tmp_path), "RANKGUARD_IGNORE": "order_mismatch:theirs.py"}
    log = run_job(program, 3, fault="miswired", env=env)[0].stderr
    status, merged = report(tmp_path, "--json")
    found = [(Path(f["via"]).name, f["op"], f["repaired"], f["count"]) for f in merged["findings"]]
    assert found == [
        ("ours.py:3", "all_gather", True, 3),
        ("ours.py:5", "all_gather_into_tensor", True, 3),
        ("ours.py:5", "all_gather_into_tensor", False, 3),
    ]
    assert (status, len(merged["ignored"]), log.count("rankguard: order_mismatch")) == (1, 1, 3)


def test_joined_files_and_other_install_paths_merge_as_before(folder, tmp_path, report):
    before = report(folder, "--json")[1]
    texts = [file_of(folder, rank).read_text() for rank in range(4)]
    (tmp_path / "all.txt").write_text("".join(texts))
    assert report(tmp_path / "all.txt", "--json")[1] == before
    file_of(folder, 1).write_text(texts[1].replace(str(ROOT), "/elsewhere"))
    assert [f["ranks"] for f in report(folder, "--json")[1]["findings"]] == [[0, 1, 2, 3]]


def test_copies_and_compressed_files_are_skipped_and_named(folder, report):
    before = report(folder, "--json")[1]
    shutil.copytree(folder, folder / "node 2", ignore=shutil.ignore_patterns("node 2"))
    (folder / "rank9.jsonl.gz").write_bytes(gzip.compress(file_of(folder, 0).read_bytes()))
    after = report(folder, "--json")[1]
    assert sorted(text[:9] for text in after["damaged"].values()) == ["is a copy"] * 4 + [
        "is not a "
    ]
    assert after | {"damaged": {}} == before


def test_a_report_says_that_chaos_was_on(tmp_path, report):
    run_job(misordered_job, env={"RANKGUARD_REPORT": str(tmp_path), "RANKGUARD_CHAOS": "fuzz"})
    assert "Chaos mode was on: 6 permuted, 1 left alone" in report(tmp_path)[1]


def test_a_single_file_will_do(folder, report):
    merged = report(file_of(folder, 2), "--json")[1]
    assert (merged["findings"][0]["ranks"], merged["missing_ranks"]) == ([2], [0, 1, 3])


def test_what_cannot_be_read_is_one_line_and_no_verdict(folder, tmp_path, report):
    newer = file_of(folder, 0)
    newer.write_text(newer.read_text().replace('"version": 1', '"version": 2'))
    (tmp_path / "empty").mkdir()
    for path, expected in (
        (folder, f"{newer.name} has format version 2"),
        (tmp_path / "empty", "no reports in"),
        (tmp_path / "absent\x1b", r"absent\x1b does not exist"),
    ):
        status, text = report(path)
        assert (status, text.count("\n")) == (2, 1)
        assert expected in text


def test_control_characters_stay_text_and_colour_needs_a_terminal(folder):
    path = file_of(folder, 0)
    path.write_text(path.read_text().replace("routes.py", r"\u001b[2J\n\udc80é.py"))

    def on_terminal(**env):
        reader, terminal = pty.openpty()
        environment = {
            **os.environ,
            "TERM": "xterm",
            "NO_COLOR": "",
            "PYTHONPATH": str(ROOT),
            **env,
        }
        subprocess.run([*RANKGUARD, "report", path], stdout=terminal, env=environment, timeout=60)
        os.close(terminal)
        with open(reader, "rb", buffering=0) as output:
            return output.read(1 << 16)

    assert b"\x1b[31merror" in on_terminal()
    plain = on_terminal(NO_COLOR="1", PYTHONIOENCODING="ascii")
    assert b"\x1b" not in plain
    assert rb"\x1b[2J\n\udc80\xe9.py" in plain


def test_the_report_does_not_import_torch(folder):
    result = run_command(sys.executable, "-X", "importtime", "-m", "rankguard", "report", folder)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "rankguard._merged.merge" in imported
    assert "torch" not in imported


def test_warnings_fail_only_under_strict_and_ignored_findings_never(tmp_path, report):
    def program(rank):
        dist.new_group([1, 0])
        dist.all_gather([torch.zeros(1)] * 2, torch.ones(1) * rank)

    run_job(program, env={"RANKGUARD_REPORT": str(tmp_path), "RANKGUARD_IGNORE": "aliased_output"})
    assert (report(tmp_path)[0], report(tmp_path, "--strict")[0]) == (0, 1)
    assert "Ignored: aliased_output" in report(tmp_path)[1]


def test_a_finding_survives_sigkill(tmp_path, report):
    def program(rank):
        for _ in range(4):
            routes.flat(torch.ones(1))
        rankguard.flush()  # A killed process loses the counts since its file was refreshed.
        routes.flat(payload(rank))
        if rank == 0:  # Its own slot is right, so it has to be told.
            rankguard.findings()
        dist.monitored_barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    run_job(program, 3, fault="large", env={"RANKGUARD_REPORT": str(tmp_path)}, dying=range(3))
    merged = report(tmp_path, "--json")[1]
    assert merged["findings"][0]["ranks"] == merged["unfinished_ranks"] == [0, 1, 2]
    assert 12 <= merged["verified"] <= 15  # The last call counts where the file was refreshed.


def test_a_finding_at_every_step_keeps_the_file_and_the_memory_small(tmp_path, report):
    def program(rank):
        for step in range(1100):
            with rankguard.label(f"{rank} {step}"):
                routes.flat(torch.ones(1))

    rank = run_job(program, env={"RANKGUARD_REPORT": str(tmp_path)})[0]
    assert [len(path.read_text().splitlines()) for path in tmp_path.iterdir()] == [6, 6]
    assert report(tmp_path, "--json")[1]["findings"][0]["count"] == 2200
    assert [f.sequence for f in rank.findings] == [*range(1, 501), *range(601, 1101)]


def test_restarts_share_a_folder_and_a_process_without_a_job_writes_nothing(tmp_path):
    env = {"RANKGUARD_REPORT": str(tmp_path / "new")}
    run_job(lambda rank, start: None, init=False, env=env)
    assert not (tmp_path / "new").exists()
    for _ in range(2):
        run_job(lambda rank: None, env=env)
    assert len(list((tmp_path / "new").iterdir())) == 4


@pytest.mark.parametrize("trouble", ["unwritable", "full"])
def test_a_report_that_cannot_be_written_gives_one_warning(trouble, tmp_path):
    (tmp_path / "file").touch()

    def program(rank):
        if trouble == "full":  # Room for stderr, but not for the findings.
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1500, -1))
        misordered_job(rank)
        rankguard.flush()
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))

    folder = tmp_path / "file" / "reports" if trouble == "unwritable" else tmp_path
    rank = run_job(program, 3, fault="large", env={"RANKGUARD_REPORT": str(folder)})[0]
    assert rank.stderr.count("cannot write the report") == 1
    assert (len(rank.findings), rank.stats.verified) == (3, 4)


def test_run_guards_an_unchanged_program_under_torchrun(tmp_path, written):
    program = write_program(
        tmp_path,
        """
        import sys, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_gather([torch.zeros(1)] * 2, torch.ones(1) * dist.get_rank())
        sys.stdout.write(f"{sys.argv[1:]}\\n")
        dist.destroy_process_group()
        """,
    )
    kept = shutil.copytree(written, tmp_path / "kept")
    result = run_command(
        *RANKGUARD, "run", "--report", kept, "--", *torchrun(2), program, "$HOME; *"
    )
    assert (result.returncode, result.stdout.count("['$HOME; *']\n")) == (1, 2)
    assert "error: aliased_output in all_gather at" in result.stderr
    assert result.stderr.endswith(
        "1 error, 0 warnings; 2 calls verified, 0 not verified, in 2 processes\n"
    )
    assert len(list(kept.iterdir())) == 6


def test_run_passes_a_clean_job_and_its_options_on(tmp_path):
    program = write_program(
        tmp_path,
        """
        import torch, torch.distributed as dist
        from tests.forking import launch
        gather = lambda rank: dist.all_gather([torch.zeros(1)] * 3, torch.ones(1) * rank)
        raise SystemExit(not launch(gather))
        """,
    )
    options = "--action", "raise", "--ignore", "aliased_output"
    assert run_command(*RANKGUARD, "run", *options, "--", *PYTHON, program).returncode == 0


@pytest.mark.parametrize(("options", "value"), [(["--deep"], "1"), (["--deep", "off"], "off")])
def test_a_switch_of_run_needs_no_value(options, value):
    source = "import os; print(os.environ['RANKGUARD_DEEP'])"
    result = run_command(*RANKGUARD, "run", *options, "--", sys.executable, "-c", source)
    assert result.stdout == f"{value}\n"


@pytest.mark.parametrize(("source", "status"), [("pass", 2), ("exit(7)", 7)])
def test_run_never_passes_when_nothing_was_checked(source, status):
    result = run_command(*RANKGUARD, "run", "--", sys.executable, "-c", source)
    assert result.returncode == status
    assert "Nothing was checked" in result.stderr


def test_run_passes_open_files_on():
    result = run_command("bash", "-c", '"$@" run -- cat <(echo hello)', "bash", *RANKGUARD)
    assert result.stdout == "hello\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_run_passes_signals_on(number):
    source = (
        f"import signal, time; signal.signal({int(number)}, lambda *_: exit(9));"
        "print('ready', flush=True); time.sleep(30)"
    )
    with start_command(*RANKGUARD, "run", "--", sys.executable, "-c", source) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        assert process.wait(20) == 9


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "required: COMMAND"),
        ("run", "give the command"),
        ("run --action crash -- true", "log, raise, repair"),
        ("run -- ./no-such-program", "./no-such-program: No such file"),
        ("chaos --timeout soon -- true", "not a positive number"),
        ("doctor --max-bytes plenty", "not a size"),
    ],
)
def test_bad_usage_is_one_line(arguments, expected, capsys):
    assert main(arguments.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert expected in line


@pytest.mark.parametrize("command", ["", "run", "report", "chaos", "doctor"])
def test_help_has_examples(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert f"  rankguard {command}" in capsys.readouterr().out.partition("examples:")[2]
