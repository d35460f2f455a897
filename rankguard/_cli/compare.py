"""`rankguard compare`: find results that a correct gather left in the wrong order."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rankguard._base.text import plural
from rankguard._cli.common import (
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
from rankguard._merged.gate import CLEAN, FOUND
from rankguard._merged.render import GREEN, RED, YELLOW, Line, finding_lines, write_lines
from rankguard._model.finding import RESULT_KINDS
from rankguard._model.settings import load_settings
from rankguard._runs.runner import NoVerdict

if TYPE_CHECKING:
    from rankguard._compare.comparison import Comparison
    from rankguard._compare.verdicts import Verdict

_PLACEHOLDER = "{ranks}"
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

examples:
  rankguard compare --ranks 3 -- torchrun --nproc-per-node {ranks} evaluate.py
  rankguard compare --ranks 4 --ignore misordered:export.py:88 -- python export.py --gpus={ranks}

exit status:
  0  results were compared, and none was misordered or padded. One that only differs is no finding
  1  a result was misordered or padded
  2  nothing could be compared, CMD failed, or it has no {ranks}
"""


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="find results that are in another order on several ranks than on one",
        description="Run CMD with {ranks} as N and as 1, and compare what it puts out.",
        usage="rankguard compare --ranks N [options] -- CMD",
        epilog=_EPILOG,
    )
    parser.add_argument(
        "--ranks",
        type=_several,
        metavar="N",
        help="how many ranks to compare with one; best a number that does not divide the dataset",
    )
    parser.add_argument("--json", metavar="FILE", help="also write every verdict to FILE")
    parser.add_argument(
        "--ignore",
        metavar="LIST",
        help="findings to excuse, each misordered or padded, alone or with :SITE_GLOB",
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
    if not any(_PLACEHOLDER in word for word in command):
        raise UsageError(
            f"the command has no {_PLACEHOLDER}: put it where the number of processes goes, as in"
            f" `torchrun --nproc-per-node {_PLACEHOLDER} evaluate.py`"
        )
    settings = load_settings({} if arguments.ignore is None else {"ignore": arguments.ignore})
    unwind_on_signals()

    with open_if_named(arguments.json) as file:
        from rankguard._compare.comparison import Comparison  # It imports torch.

        comparison = Comparison(
            lambda ranks: [word.replace(_PLACEHOLDER, str(ranks)) for word in command],
            arguments.ranks,
            arguments.timeout,
            arguments.tolerance,
            settings.ignore,
            show_progress,
        )
        verdicts, problem = _compare(comparison)
        if file:
            summary = {
                "ranks": arguments.ranks,
                "results": list(map(dataclasses.asdict, verdicts)),
                "errors": [error.as_dict() for error in comparison.errors],
                "no_verdict": problem,
            }
            json.dump(summary, file, indent=2)
    write_lines(_lines(verdicts, comparison), sys.stdout)
    if problem:
        raise UsageError(f"no verdict: {problem}")
    write_lines(iter([_conclusion(verdicts, arguments.ranks)]), sys.stdout)
    return FOUND if any(each.verdict in RESULT_KINDS for each in verdicts) else CLEAN


def _several(text: str) -> int:
    if not (text.strip().isdecimal() and int(text) > 1):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of ranks, from 2 up")
    return int(text)


def _compare(comparison: Comparison) -> tuple[list[Verdict], str | None]:
    try:
        verdicts = comparison.run()
    except NoVerdict as error:
        show_failure(error.output)
        return [], str(error)
    except OSError:
        raise
    except Exception:  # Python's own status would be 1, which is a finding's.
        show_failure(traceback.format_exc())
        return [], "internal error, shown above"
    is_any_compared = any(each.verdict != "not_compared" for each in verdicts)
    return verdicts, None if is_any_compared else _NOTHING_SHARED


def _lines(verdicts: list[Verdict], comparison: Comparison) -> Iterator[Line]:
    for error in comparison.errors:
        yield from finding_lines(error)
        yield ""
    for kind in _LISTED:
        listed, words = [each for each in verdicts if each.verdict == kind], kind.replace("_", " ")
        for each in listed[:_MOST_LISTED]:
            yield RED if kind in RESULT_KINDS else "", f"{words}: {each.summary}"
            yield from (f"  {text}" for text in (each.detail, each.remedy) if text)
        if len(listed) > _MOST_LISTED:
            yield f"{words}: {len(listed) - _MOST_LISTED:,} more, which --json lists"
    if comparison.untried:
        yield YELLOW, f"{plural(comparison.untried, 'less likely layout')} went untried."


def _conclusion(verdicts: list[Verdict], ranks: int) -> Line:
    counts = Counter(each.verdict for each in verdicts)
    compared = plural(len(verdicts) - counts["not_compared"], "result")
    parts = [
        f"{counts[kind]:,} {kind.replace('_', ' ')}"
        for kind in (*RESULT_KINDS, "same", *_LISTED[len(RESULT_KINDS) :])
        if counts[kind] or kind in RESULT_KINDS
    ]
    colour = RED if any(counts[kind] for kind in RESULT_KINDS) else GREEN
    return colour, f"rankguard: {compared} compared on {ranks} ranks and on one: {', '.join(parts)}"
