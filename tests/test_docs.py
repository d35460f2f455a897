"""The manual's examples run, and its tables are complete."""

import inspect
import re
import sys

import pytest
import torch
import torch.distributed as dist

import rankguard
from rankguard._cli import main
from rankguard._deep.guard import DeepGuard
from rankguard._hooks.environment import NCCL_VARIABLES
from rankguard._model import reasons as _reasons
from rankguard._model.finding import KINDS
from rankguard._model.settings import GATE_SYNTAX, variable_for
from rankguard._runtime import checks
from tests import routes
from tests.interpreters import FRESH_PYTHON, ROOT
from tests.jobs import DEEP, assert_clean, run_command, run_job, torchrun, write_program
from tests.versions import REDUCE_OP_IS_VISIBLE


def page(name):
    return (ROOT / "docs" / name).read_text()


def run_examples(text, folder, env=None, **options):
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples
    path = write_program(folder, "\n".join(examples))

    def program(rank):
        names = {"torch": torch, "dist": dist, "rankguard": rankguard, "rank": rank}
        exec(compile(path.read_text(), path, "exec"), names | {"gather": routes.as_list})

    return run_job(program, 3, env=env, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_has_an_example_that_causes_it(kind, tmp_path):
    section = page("findings.md").split(f"\n## {kind}\n")[1].split("\n## ")[0]
    assert "**Fix:**" in section
    if "ReduceOp.MAX" in section and not REDUCE_OP_IS_VISIBLE:
        pytest.skip("this torch does not show the reduce op")
    env = DEEP if section.lstrip().startswith("Warning, in [deep mode]") else None
    dying = (1,) if kind == "rank_failed" else ()
    assert set(run_examples(section, tmp_path, env, dying=dying)[0].kinds) == {kind}


@pytest.mark.parametrize(
    "kind", ["label_mismatch", "crossed_calls", "content_mismatch", "replica_mismatch"]
)
def test_each_example_of_deep_mode_needs_it(kind, tmp_path):
    [section] = [part for part in page("deep-mode.md").split("\n## ") if f"\n[`{kind}`]" in part]
    assert "**Fix:**" in section
    assert set(run_examples(section, tmp_path, DEEP)[1].kinds) == {kind}
    assert_clean(run_examples(section, tmp_path))


@pytest.mark.parametrize("name", ["api.md", "compare.md", "backends.md"])
def test_the_examples_hold(name, tmp_path):
    assert_clean(run_examples(page(name), tmp_path), None)


def test_the_check_that_is_shown_to_contributors_works():
    exec(re.search(r"```python\n(.*?)```", page("contributing.md"), re.DOTALL)[1], check := {})

    def program(rank, start):
        checks.COMPARISONS += (check["COMPARISON"],)
        DeepGuard._checks_for = lambda self, watched: [check["check_requires_grad"](watched)]
        start()
        dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(1, requires_grad=rank == 1))

    for rank in run_job(program, 3, env=DEEP, init=False):
        [finding] = rank.findings
        assert (finding.sequence, rank.stats.compared) == (2, {"requires_grad": 2})
        assert "only on ranks [1]" in finding.detail


def test_the_example_of_a_findings_context_holds(tmp_path):
    assert run_examples(page("alerts.md"), tmp_path)[0].kinds == ["label_mismatch"]


def test_the_commands_and_the_file_for_ci_pass_a_sound_job(tmp_path):
    text = page("reports.md")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "pyproject.toml").write_text(re.search(r"```toml\n(.*?)```", text, re.DOTALL)[1])
    commands = re.findall(r"^(?:- run: )?(rankguard run .*) -- torchrun .* (\S+)$", text, re.M)
    assert len(commands) == 2
    for words, program in commands:
        command = sys.executable, "-m", *words.split(), "--", *torchrun(2), program
        result = run_command(*command, cwd=tmp_path)
        assert (result.returncode, "::" in result.stdout) == (0, False), result.stderr
    assert "6 calls verified" in (tmp_path / "rankguard.html").read_text()


def test_the_sample_report_is_real_output(capsys):
    main(["report", str(ROOT / "tests" / "data" / "report-v1")])
    shown = page("reports.md").split("report tests/data/report-v1\n")[1].split("```")[0]
    assert capsys.readouterr().out == shown


def test_every_reason_setting_and_name_is_documented():
    reasons = [value for name, value in vars(_reasons).items() if name.isupper()]
    assert [reason for reason in reasons if f"`{reason}`" not in page("limits.md")] == []
    settings = [
        f"`RANKGUARD_{name.upper()}`" for name in inspect.signature(rankguard.enable).parameters
    ]
    assert [name for name in settings if name not in page("settings.md") + page("testing.md")] == []
    assert [name for name in GATE_SYNTAX if variable_for(name) not in page("reports.md")] == []
    variables = [f"`{name.partition('NCCL_')[2]}`" for name in NCCL_VARIABLES]
    assert [name for name in variables if name not in page("findings.md")] == []
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert [name for name in rankguard.__all__ if name not in manual] == []


def test_every_link_leads_somewhere():
    for path in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
            text = (path.parent / (target or path.name)).read_text()
            headings = [
                re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-")
                for h in re.findall(r"^#+ (.*)", text, re.MULTILINE)
            ]
            assert not anchor or anchor in headings, f"{path.name}: {target}#{anchor}"


def test_getting_started_shows_real_output():
    shown = page("getting-started.md").split("examples/evaluate.py\n")[1].split("```")[0]
    result = run_command(
        *torchrun(2, python=FRESH_PYTHON), ROOT / "examples" / "evaluate.py", env={"RANKGUARD": "1"}
    )
    assert len(lines := shown.splitlines()) == 2
    assert set(lines) <= set((result.stdout + result.stderr).splitlines())


@pytest.mark.parametrize(
    ("env", "accuracy"), [({}, "34%"), ({"RANKGUARD": "1", "RANKGUARD_ACTION": "repair"}, "100%")]
)
def test_the_demo_is_guarded_only_when_it_is_asked_to_be(env, accuracy):
    result = run_command(*torchrun(3), "scripts/demo_job.py", env=env, cwd=ROOT)
    assert f"30,000 examples: {accuracy}" in result.stdout
    assert ("order_mismatch" in result.stderr) == bool(env)


def test_the_readme_shows_real_output():
    def without_measurements(text):
        return re.sub(r"rank \d on \S+\)|\(\S+, pid.*", "", text).splitlines()

    shown = (ROOT / "README.md").read_text().split("examples/three_faults.py\n")[1].split("```")[0]
    env = {"RANKGUARD": "1", "RANKGUARD_ON_HANG": "exit"}
    result = run_command(*torchrun(3), "examples/three_faults.py", env=env, cwd=ROOT)
    assert len(lines := without_measurements(shown)) == 7
    assert set(lines) <= set(without_measurements(result.stderr)), result.stderr
    assert result.returncode == 1
