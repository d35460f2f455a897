"""`rankguard chaos`: find the gathers whose order a command's results depend on."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterator
from typing import Any

from rankguard._base.text import plural, short_site
from rankguard._chaos.search import GUILTY, Search, SiteVerdict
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
from rankguard._merged.merge import MergedFinding
from rankguard._merged.render import GREEN, RED, YELLOW, Line, finding_lines, write_lines
from rankguard._model.chaos_selection import random_seed
from rankguard._model.settings import load_settings
from rankguard._runs.runner import NoVerdict

_MOST_LEFT_OUT = 8
_ADVICE = {
    "order_dependent": (
        "This is legitimate on a sound backend, where order is a contract. If it is intended, say"
        " so with `with rankguard.order_matters():`. To be safe on any backend, use"
        " `rankguard.gather_with_rank`."
    ),
    "crashed": "The program noticed the misorder, or tripped over it. The replay shows which.",
    "hung": "The order of this gather decides what the ranks do next.",
    "independent": (
        "Either your check is blind to order here, or the result is a plain sum, mean or max, for"
        " which `all_reduce` is cheaper."
    ),
}
_EPILOG = """\
CMD runs several times, with deliberately wrong results: do not point it at anything precious.
The search compares exit status and the values given to rankguard.observe, or stdout if none are.
What differs between two plain runs, such as timings, is left out.

examples:
  rankguard chaos -- torchrun --nproc-per-node 2 evaluate.py
  rankguard chaos --json verdicts.json --seed 7 --sites 'metrics.py' -- python train.py --steps 3
"""


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "chaos",
        help="find the gathers whose order a command's results depend on",
        description="Permute CMD's gathers on purpose, and narrow down to the ones that matter.",
        usage="rankguard chaos [options] -- CMD",
        epilog=_EPILOG,
    )
    parser.add_argument("--json", metavar="FILE", help="also write the verdicts to FILE")
    parser.add_argument("--seed", metavar="N", help="the seed of the permutation (default: random)")
    parser.add_argument("--sites", metavar="GLOBS", help="the sites to try; !GLOB excludes")
    parser.add_argument(
        "--timeout",
        type=positive_seconds,
        metavar="SECONDS",
        help="when a run counts as hung (default: 4 times the baseline, and at least 20)",
    )
    add_tolerance_option(parser)
    add_command_argument(parser)
    parser.set_defaults(handler=handle)


def handle(arguments: argparse.Namespace) -> int:
    command = command_of(arguments)
    given = {"chaos_seed": arguments.seed, "chaos_sites": arguments.sites}
    settings = load_settings({name: value for name, value in given.items() if value is not None})
    seed = random_seed() if settings.chaos_seed is None else settings.chaos_seed
    search = Search(
        command, seed, settings.chaos_sites, arguments.timeout, arguments.tolerance, show_progress
    )
    unwind_on_signals()

    with open_if_named(arguments.json) as file:
        verdicts, problem = _search(search)
        if file:
            sites = list(map(dataclasses.asdict, verdicts))
            errors = [error.as_dict() for error in search.errors]
            result = {"seed": seed, "sites": sites, "errors": errors, "no_verdict": problem}
            json.dump(result | {"left_out": search.left_out}, file, indent=2)
    write_lines(_left_out_lines(search.left_out), sys.stdout)
    write_lines(_lines(verdicts, conclude=not problem), sys.stdout)
    write_lines(_error_lines(search.errors), sys.stdout)
    if problem and not search.errors:
        raise UsageError(f"no verdict: {problem}")
    if problem:
        show_progress(f"rankguard: the search has no verdict: {problem}")
    return FOUND if search.errors or any(site.verdict in GUILTY for site in verdicts) else CLEAN


def _search(search: Search) -> tuple[list[SiteVerdict], str | None]:
    try:
        verdicts = search.run()
    except NoVerdict as error:
        show_failure(error.output)
        return [], str(error)
    if any(site.verdict in (*GUILTY, "independent") for site in verdicts):
        return verdicts, None
    why = "every gather was left alone" if verdicts else "no gather ran under the guard"
    return verdicts, f"nothing was permuted, because {why}"


def _left_out_lines(left_out: list[str]) -> Iterator[Line]:
    if left_out:
        yield YELLOW, "Not compared, because it differs between plain runs:"
        yield from (f"  | {line}" for line in left_out[:_MOST_LEFT_OUT])
        if len(left_out) > _MOST_LEFT_OUT:
            yield f"  and {len(left_out) - _MOST_LEFT_OUT:,} more, which --json lists"
        yield ""


def _error_lines(errors: list[MergedFinding]) -> Iterator[Line]:
    if errors:
        yield (
            RED,
            f"rankguard: with nothing permuted, the guard found {plural(len(errors), 'error')}",
        )
    for error in errors:
        yield from finding_lines(error)


def _lines(verdicts: list[SiteVerdict], conclude: bool) -> Iterator[Line]:
    for site in sorted(verdicts, key=lambda site: site.verdict not in GUILTY):
        yield RED if site.verdict in GUILTY else "", f"{site.verdict}: {short_site(site.site)}"
        if site.source:
            yield f"    {site.source}"
        yield from (f"  via {short_site(via)}" for via in site.via[:3])
        reason = site.reason[:1].upper() + site.reason[1:]
        yield f"  {reason}. {_ADVICE.get(site.verdict, '')}".rstrip()
        yield from (f"    {line}" for line in site.changes)
        yield f"  replay: {site.replay}"
        yield ""
    if conclude:
        guilty = sum(site.verdict in GUILTY for site in verdicts)
        text = f"rankguard: order matters at {guilty} of {plural(len(verdicts), 'site')}"
        yield RED if guilty else GREEN, text
