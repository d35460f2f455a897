"""The pytest plugin, on a suite of its own."""

import shlex
from xml.etree import ElementTree

import pytest

from tests.interpreters import PYTHON, ROOT
from tests.jobs import write_program

XDIST = "--dist=load", f"--tx=popen//python={shlex.join(PYTHON)}"  # As `-n 1`.
WORKER = """
    import sys, torch, torch.distributed as dist

    def gather(rank, aliased=True):
        slots = [torch.zeros(1)] * 2 if aliased else [torch.zeros(1), torch.zeros(1)]
        dist.all_gather(slots, torch.ones(1) * rank)

    def spawned(rank, store):
        dist.init_process_group("gloo", store, rank=rank, world_size=2)
        gather(rank)
        dist.destroy_process_group()

    if __name__ == "__main__":
        dist.init_process_group("gloo")
        gather(dist.get_rank())
        dist.destroy_process_group()
"""
SUITE = """
    import subprocess, pytest, torch, torch.distributed as dist, worker
    from tests.forking import launch
    from tests.jobs import torchrun

    def test_forked():
        assert launch(worker.gather, 2)

    def test_clean():
        assert launch(lambda rank: worker.gather(rank, aliased=False), 2)

    def test_warning_only():
        assert launch(lambda rank: dist.new_group([1, 0]), 2)

    def test_spawned(tmp_path):
        torch.multiprocessing.spawn(worker.spawned, (f"file://{tmp_path}/store",), 2)

    def test_torchrun():
        subprocess.run([*map(str, torchrun(2)), worker.__file__], check=True, timeout=90)

    @pytest.mark.rankguard_expect("aliased_output")
    def test_expected():
        assert launch(worker.gather, 2)

    @pytest.mark.rankguard_expect("order_mismatch")
    def test_expected_but_absent():
        pass

    @pytest.fixture
    def bad_teardown():
        yield
        launch(worker.gather, 2)

    def test_teardown(bad_teardown):
        pass
"""


def run_pytest(pytester, *options):
    """With the plugin."""
    plugins = "-p", "rankguard.pytest_plugin", "-p", "no:hypothesispytest"
    temporary = f"--basetemp={pytester.path / 'temporary'}"
    return pytester.run(*PYTHON, "-m", "pytest", temporary, *plugins, *options, timeout=120)


def test_the_test_that_had_an_error_finding_fails(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    write_program(pytester.path, WORKER, "worker.py")
    write_program(pytester.path, SUITE, "test_suite.py")
    result = run_pytest(pytester, "-v", "--strict-markers")
    result.assert_outcomes(passed=4, failed=4, errors=1)
    result.stdout.fnmatch_lines(
        [
            "*test_forked FAILED*",
            "*test_clean PASSED*",
            "*test_warning_only PASSED*",
            "*test_spawned FAILED*",
            "*test_torchrun FAILED*",
            "*test_expected PASSED*",
            "*test_expected_but_absent FAILED*",
            "*test_teardown ERROR*",
            "rankguard error: aliased_output in all_gather at *worker.py:5",
            "*names 'order_mismatch', but there was no such finding",
            "rankguard: 12 calls verified, 0 not verified; 4 unexpected errors, 1 warning",
            "rankguard: * calls paired, 0 not paired",
        ]
    )


def test_a_misused_marker_fails_its_test_and_an_unwritable_folder_only_warns(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("RANKGUARD_REPORT", str(pytester.makefile(".txt", "") / "reports"))
    write_program(pytester.path, WORKER, "worker.py")
    pytester.makepyfile(
        """
        import unittest, pytest, worker
        from tests.forking import launch

        @pytest.mark.rankguard_expect
        def test_bare(): pass

        @pytest.mark.rankguard_expect(["aliased_output"])
        def test_list(): pass

        class Subtests(unittest.TestCase):
            @pytest.mark.rankguard_expect("aliased_output")
            def test_expected_in_the_second(self):
                for aliased in (False, True):
                    with self.subTest(aliased):
                        assert launch(lambda rank: worker.gather(rank, aliased), 2)
        """
    )
    result = run_pytest(pytester)
    result.stdout.fnmatch_lines(["*names '', not one of: order_mismatch*", "*2 failed, 1 passed*"])
    assert result.stderr.str().count("cannot keep the reports") == 1


def test_the_plugin_is_not_loaded_unasked_and_says_when_it_checked_nothing(pytester):
    pytester.makepyfile("import sys\ndef test_off(): assert 'rankguard' not in sys.modules")
    quick = "-p", "no:hypothesispytest"
    pytester.runpytest_subprocess(*quick, timeout=60).assert_outcomes(passed=1)
    result = pytester.runpytest_subprocess(*quick, "-p", "rankguard.pytest_plugin", timeout=60)
    result.stdout.fnmatch_lines(["rankguard: 0 calls verified*nothing was checked"])


def test_a_job_in_pytests_own_process_fails_the_test_that_made_the_call(pytester):
    pytester.makepyfile(
        """
        import multiprocessing, pytest, torch, torch.distributed as dist, rankguard

        def gather(rank):
            with rankguard.label(rank):
                dist.all_gather([torch.empty(1), torch.empty(1)], torch.ones(1))

        def peer(store):
            rankguard.enable(ignore="label_mismatch")
            dist.init_process_group("gloo", store, rank=1, world_size=2)
            gather(1)
            dist.barrier()

        @pytest.fixture(scope="session")
        def job(tmp_path_factory):
            store = f"file://{tmp_path_factory.mktemp('job')}/store"
            (other := multiprocessing.get_context("fork").Process(None, peer, args=[store])).start()
            dist.init_process_group("gloo", store, rank=0, world_size=2)
            yield
            dist.barrier()
            dist.destroy_process_group()
            other.join()

        def test_guilty(job): gather(0)

        def test_innocent(job): rankguard.flush()
        """
    )
    result = run_pytest(pytester, "-v")
    result.stdout.fnmatch_lines(["*test_guilty FAILED*", "*test_innocent PASSED*"])


SMALL_SUITE = """
    import os, pytest, torch.distributed as dist, worker
    from tests.forking import launch

    def test_clean():
        assert launch(lambda rank: worker.gather(rank, aliased=False), 2)

    def test_warning():
        assert launch(lambda rank: dist.new_group([1, 0]), 2)

    @pytest.mark.rankguard_expect("group_order")
    def test_expected_warning():
        assert launch(lambda rank: dist.new_group([1, 0]), 2)

    def test_error():
        assert not launch(worker.gather, 2), "it fails by itself too"

    def test_killed():
        launch(lambda rank: (dist.barrier(), os._exit(0)), 2)
"""


@pytest.fixture
def small_suite(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    write_program(pytester.path, WORKER, "worker.py")
    write_program(pytester.path, SMALL_SUITE, "test_suite.py")
    return lambda *options: run_pytest(pytester, *options)


@pytest.mark.parametrize("options", [(), XDIST], ids=["alone", "xdist"])
@pytest.mark.thinned("options")
def test_warnings_are_shown_and_all_findings_are_in_junit(options, small_suite, pytester):
    result = small_suite("--junitxml=junit.xml", "-o", "junit_family=xunit1", *options)
    result.assert_outcomes(passed=4, failed=1)
    result.stdout.fnmatch_lines(
        [
            "*= rankguard warnings =*",
            "test_suite.py::test_warning",
            "rankguard warning: group_order in new_group at test_suite.py:8",
        ],
        consecutive=True,
    )
    found = {
        case.get("name"): [p.get("value").split(" in ")[0] for p in case.iter("property")]
        for case in ElementTree.parse(pytester.path / "junit.xml").iter("testcase")
    }
    assert found == {
        "test_clean": [],
        "test_warning": ["rankguard warning: group_order"],
        "test_expected_warning": ["rankguard warning: group_order"],
        "test_error": ["rankguard error: aliased_output"],
        "test_killed": [],
    }


@pytest.mark.parametrize("options", [(), XDIST], ids=["alone", "xdist"])
def test_junits_default_family_gets_the_findings_on_the_suite(options, small_suite, pytester):
    small_suite("--junitxml=junit.xml", *options)
    [suite] = ElementTree.parse(pytester.path / "junit.xml").iter("testsuite")
    assert suite.findall("testcase/properties") == []
    assert [p.get("value").split(" in ")[0] for p in suite.findall("properties/property")] == [
        "test_suite.py::test_warning: rankguard warning: group_order",
        "test_suite.py::test_expected_warning: rankguard warning: group_order",
        "test_suite.py::test_error: rankguard error: aliased_output",
    ]


def test_strict_fails_a_test_for_a_warning_unless_an_option_says_not(small_suite, pytester):
    small_suite("-k", "warning", "--rankguard-strict").assert_outcomes(passed=1, failed=1)
    pytester.makepyprojecttoml("[tool.rankguard]\nstrict = true")
    small_suite("-k", "warning").assert_outcomes(passed=1, failed=1)
    small_suite("-k", "warning", "--rankguard-no-strict").assert_outcomes(passed=2)


def test_a_session_that_checked_too_little_fails(small_suite, pytester):
    pytester.makepyprojecttoml("[tool.rankguard]\nmin-verified = 30\nrequire-complete = true")
    assert small_suite("-k", "clean", "--rankguard-min-verified=2", *XDIST).ret == 0
    result = small_suite("-k", "clean or killed", *XDIST)
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["*not a pass: ranks 0-1 did not finish*", "*only * calls*"])
    assert result.ret == pytest.ExitCode.TESTS_FAILED


def test_a_mistake_in_the_project_file_stops_the_session(small_suite, pytester):
    pytester.makepyprojecttoml("[tool.rankguard]\nstrikt = true")
    result = small_suite()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "'strikt'. Did you mean strict?" in result.stderr.str()


def test_a_gate_cannot_pass_with_no_job_or_no_guard(small_suite, pytester, monkeypatch):
    pytester.makepyfile(test_nothing="def test_nothing(): pass")
    assert small_suite("test_nothing.py", "--rankguard-require-complete").ret == 1
    monkeypatch.setenv("RANKGUARD", "0")
    assert small_suite("test_nothing.py", "--rankguard-min-verified=1").ret == 4
