"""`RANKGUARD=1` from each kind of install, outside the checkout and without NumPy."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.interpreters import ROOT, THOROUGH
from tests.jobs import repeat, run_command, write_program

NOT_BORROWED = ("numpy", "rankguard", "__editable__")
JOB = """
    import sys, torch, torch.distributed as dist

    def main(rank, store):
        dist.init_process_group("gloo", store, rank=rank, world_size=2)
        dist.all_gather([torch.zeros(1), torch.zeros(1)], torch.ones(1) * rank)
        assert "numpy" not in sys.modules
        dist.destroy_process_group()

    if __name__ == "__main__":
        torch.multiprocessing.spawn(main, (f"file://{sys.argv[1]}/store",), 2)
"""


def check(*command, cwd=None):
    result = run_command(*command, cwd=cwd, env={"PYTHONPATH": ""})
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    shutil.copytree(
        ROOT / "rankguard", copy / "rankguard", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in (
        "setup.py",
        "setup.cfg",
        "pyproject.toml",
        "MANIFEST.in",
        "rankguard.pth",
        "rankguard.start",
        "rankguard_start.py",
        "README.md",
    ):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture
def python(tmp_path):
    """An empty environment that borrows this one's dependencies, since torch is slow to install."""
    borrowed = tmp_path / "borrowed" / "site-packages"
    borrowed.mkdir(parents=True)
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(NOT_BORROWED):
            (borrowed / entry.name).symlink_to(entry)
    venv.create(tmp_path / "env", symlinks=True)
    # It sorts after ours, so our start-up file must work before wrapt can be imported.
    next((tmp_path / "env").glob("lib/*/site-packages")).joinpath("z.pth").write_text(str(borrowed))
    return tmp_path / "env" / "bin" / "python"


def requirement(kind, source):
    if kind == "editable":
        return "--editable", source
    if kind == "git":
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            subprocess.run(
                [*git, *arguments], cwd=source, check=True, capture_output=True, timeout=30
            )
        return (f"git+{source.as_uri()}",)
    check(sys.executable, "-m", "build", "--no-isolation", f"--{kind}", source)
    return tuple((source / "dist").iterdir())


@pytest.mark.parametrize(
    "kind", ["wheel", "editable", *(pytest.param(kind, marks=repeat) for kind in ("sdist", "git"))]
)
def test_the_variable_switches_it_on_and_uninstalling_leaves_nothing(
    kind, source, python, tmp_path
):
    def loaded(**env):
        code = "import sys; print(*sorted({'rankguard', 'torch', 'wrapt'} & set(sys.modules)))"
        result = run_command(python, "-c", code, env={"PYTHONPATH": "", **env}, cwd=tmp_path)
        assert result.stderr == ""
        return result.stdout.strip()

    pip = python, "-m", "pip", "--disable-pip-version-check"
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--no-cache-dir"
    check(*pip, "install", *offline, *requirement(kind, source))
    assert loaded() == loaded(RANKGUARD=" off", RANKGUARD_CHAOS="1") == ""
    assert loaded(RANKGUARD="0", RANKGUARD_DEEP="1") == loaded(RANKGUARD_DEEP="No") == ""
    assert loaded(RANKGUARD_DEEP="1", RANKGUARD_CHAOS="off") == "rankguard"
    assert loaded(RANKGUARD="1") == loaded(RANKGUARD_CHAOS="fuzz") == "rankguard"
    assert (python.parent / "rankguard").exists()

    # What Python does from 3.15, and from 3.18 does alone.
    [entry] = python.parent.parent.glob("lib/*/site-packages/rankguard.start")
    code = f"""if True:
        import os, pkgutil, sys
        os.environ["RANKGUARD"] = "1"
        pkgutil.resolve_name({entry.read_text().strip()!r})()
        sys.exit("rankguard" not in sys.modules)"""
    check(python, "-c", code, cwd=tmp_path)

    if kind == "wheel" or THOROUGH:
        job = write_program(tmp_path, JOB)
        result = run_command(
            python, job, tmp_path, env={"PYTHONPATH": "", "RANKGUARD": "1"}, cwd=tmp_path
        )
        assert result.returncode == 0, result.stderr
        assert result.stderr.count("The ranks agreed on 1 collective\n") == 1

    check(*pip, "uninstall", "--yes", "rankguard", cwd=tmp_path)
    assert list(python.parent.parent.rglob("*rankguard*")) == []
    assert loaded(RANKGUARD="1") == ""
