"""`rankguard compare`: find results and gradients that depend on the number of ranks."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from rankguard._base.text import plural
from rankguard._cli.common import (
    Answer,
    UsageError,
    add_command_argument,
    add_tolerance_option,
    command_of,
    open_if_named,
    positive_seconds,
    show_failure,
    show_progress,
    unwind_on_signals,
)
from rankguard._cli.gradients import compare_gradients
from rankguard._merged.gate import CLEAN, FOUND
from rankguard._merged.render import GREEN, RED, YELLOW, Line, finding_lines, write_lines
from rankguard._model.finding import MISORDERED, PADDED, RESULT_KINDS
from rankguard._model.settings import load_settings
from rankguard._runs.numbered import PLACEHOLDER, Runs
from rankguard._runs.runner import NoVerdict

if TYPE_CHECKING:
    from rankguard._compare.verdicts import Verdict

_LISTED = *RESULT_KINDS, "excused", "differs", "not_compared"
_MOST_LISTED = 8  # Of each verdict.
_NOTHING_SHARED = (
    "the two runs had no result in common. Save or print one, or pass it to rankguard.observe, in"
    " a Python that has rankguard installed"
)
_EPILOG = """\
It compares what CMD gives to rankguard.observe, torch.save, numpy.save, json.dump and pickle.dump,
and the numbers that it prints. CMD runs at least twice, and some runs may have deliberately wrong
results: do not point it at anything precious.

With --gradients it gives every rank the batch that one rank got, and compares the gradients at the
optimizers' first step. Each run is stopped there, before CMD can write a checkpoint.

examples:
  rankguard compare --ranks 3 -- torchrun --nproc-per-node {ranks} evaluate.py
  rankguard compare --ranks 4 --ignore misordered:export.py:88 -- python export.py --gpus={ranks}
  rankguard compare --gradients --ranks 2 -- torchrun --nproc-per-node {ranks} train.py

exit status:
  0  something was compared, and there is no finding. A result that only differs is none
  1  a result is misordered, padded, repeated or scaled, or a gradient is wrong
  2  there is no verdict: nothing could be compared, CMD failed, or it has no {ranks}
"""


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="find results or gradients that are wrong on several ranks, and right on one",
        description="Run CMD with {ranks} as N and as 1, and compare what it puts out.",
        usage="rankguard compare [--gradients] --ranks N [options] -- CMD",
        epilog=_EPILOG,
    )
    parser.add_argument(
        "--ranks",
        type=_several,
        metavar="N",
        help="how many ranks to compare with one; best a number that does not divide the dataset",
    )
    parser.add_argument(
        "--gradients",
        action="store_true",
        help="compare a training program's first gradient, and stop it there",
    )
    parser.add_argument("--json", metavar="FILE", help="also write every verdict to FILE")
    parser.add_argument(
        "--ignore",
        metavar="LIST",
        help="findings to excuse, each a kind such as misordered, alone or with :SITE_GLOB",
    )
    parser.add_argument(
        "--timeout",
        type=positive_seconds,
        metavar="SECONDS",
        help="when a run counts as hung (default: never for the first, and then by its time)",
    )
    add_tolerance_option(parser)
    add_command_argument(parser)
    parser.set_defaults(handler=handle)


def handle(arguments: argparse.Namespace) -> int:
    command = command_of(arguments)
    if arguments.ranks is None:
        raise UsageError("give --ranks N, the number of ranks to compare with one")
    if not any(PLACEHOLDER in word for word in command):
        raise UsageError(
            f"the command has no {PLACEHOLDER}: put it where the number of processes goes, as in"
            f" `torchrun --nproc-per-node {PLACEHOLDER} evaluate.py`"
        )
    settings = load_settings({} if arguments.ignore is None else {"ignore": arguments.ignore})
    runs = Runs(command, arguments.ranks, arguments.timeout, show_progress)
    compare = compare_gradients if arguments.gradients else _compare_results
    unwind_on_signals()

    with open_if_named(arguments.json) as file:
        answer = _answer_of(partial(compare, runs, arguments.tolerance, settings.ignore))
        if file:
            errors = [error.as_dict() for error in runs.errors]
            summary = {"ranks": runs.ranks, "results": [], **answer.fields, "errors": errors}
            json.dump(summary | {"no_verdict": answer.no_verdict}, file, indent=2)
    for error in runs.errors:
        write_lines(iter([*finding_lines(error), ""]), sys.stdout)
    write_lines(iter(answer.lines), sys.stdout)
    if answer.no_verdict:
        raise UsageError(f"no verdict: {answer.no_verdict}")
    return FOUND if answer.has_finding else CLEAN


def _several(text: str) -> int:
    if not (text.strip().isdecimal() and int(text) > 1):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of ranks, from 2 up")
    return int(text)


def _answer_of(compare: Callable[[], Answer]) -> Answer:
    try:
        return compare()
    except NoVerdict as error:
        show_failure(error.output)
        return Answer({}, [], no_verdict=str(error))
    except OSError:
        raise
    except Exception:  # Python's own status would be 1, which is a finding's.
        show_failure(traceback.format_exc())
        return Answer({}, [], no_verdict="internal error, shown above")


def _compare_results(runs: Runs, tolerance: float | None, ignore: Sequence[str]) -> Answer:
    from rankguard._compare.comparison import Comparison  # It imports torch.

    verdicts = (comparison := Comparison(runs, tolerance, ignore)).run()
    fields = {"results": list(map(dataclasses.asdict, verdicts))}
    lines = list(_lines(verdicts, comparison.untried))
    if all(each.verdict == "not_compared" for each in verdicts):
        return Answer(fields, lines, no_verdict=_NOTHING_SHARED)
    has_finding = any(each.verdict in RESULT_KINDS for each in verdicts)
    return Answer(fields, [*lines, _conclusion(verdicts, runs.ranks)], has_finding)


def _lines(verdicts: list[Verdict], untried: int) -> Iterator[Line]:
    for kind in _LISTED:
        listed, words = [each for each in verdicts if each.verdict == kind], kind.replace("_", " ")
        for each in listed[:_MOST_LISTED]:
            yield RED if kind in RESULT_KINDS else "", f"{words}: {each.summary}"
            yield from (f"  {text}" for text in (each.detail, each.remedy) if text)
        if len(listed) > _MOST_LISTED:
            yield f"{words}: {len(listed) - _MOST_LISTED:,} more, which --json lists"
    if untried:
        yield YELLOW, f"{plural(untried, 'less likely layout')} went untried."


def _conclusion(verdicts: list[Verdict], ranks: int) -> Line:
    counts = Counter(each.verdict for each in verdicts)
    compared = plural(len(verdicts) - counts["not_compared"], "result")
    parts = [
        f"{counts[kind]:,} {kind.replace('_', ' ')}"
        for kind in (*RESULT_KINDS, "same", *_LISTED[len(RESULT_KINDS) :])
        if counts[kind] or kind in (MISORDERED, PADDED)
    ]
    colour = RED if any(counts[kind] for kind in RESULT_KINDS) else GREEN
    return colour, f"rankguard: {compared} compared on {ranks} ranks and on one: {', '.join(parts)}"
