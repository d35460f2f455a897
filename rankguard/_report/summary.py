"""The line that a job prints at exit."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from rankguard._base.text import plural
from rankguard._logging import log
from rankguard._model.finding import LOGGED_ONCE
from rankguard._report.ledger import BATCHES, LATENESS, WEIGHT_SAMPLES, WEIGHTS, Ledger, Stats


def with_reasons(counts: Mapping[str, int], wording: str) -> str:
    """As in `3 not verified (graph capture: 2; no wait was seen: 1)`."""
    counted = [f"{reason}: {n:,}" for reason, n in Counter(counts).most_common()]
    reasons = "; ".join(counted if len(counts) > 1 else counts)
    return f"{sum(counts.values()):,} {wording}" + (f" ({reasons})" if reasons else "")


def pairing_summary(paired: int, unpaired: Mapping[str, int]) -> str:
    return f"{paired:,} paired, {with_reasons(unpaired, 'not paired')}"


class Count(NamedTuple):
    """One check's values, over one rank or over all."""

    compared: int
    skipped: Counter[str]


_NONE = Count(0, Counter())
# What a user would call the values of each check. The weights and the batches have sentences.
_NOUNS = {"sends": "message", "datasets": "dataset"}
_NAMED = *_NOUNS, LATENESS, WEIGHTS, WEIGHT_SAMPLES, BATCHES


def check_lines(checks: Mapping[str, Count]) -> list[str]:
    """A line for each of the checks that are not of slots or of pairing."""
    lines = []
    for name, (compared, skipped) in sorted(checks.items()):
        rest = f", {with_reasons(skipped, 'not compared')}" if skipped else ""
        lines.append(f"{name}: {compared:,} compared{rest}")
    return lines


def never_compared(checks: Mapping[str, Count]) -> list[str]:
    """As in `Weights were not compared: a fully sharded model has no replicas`."""
    sentences = []
    for name in (WEIGHTS, BATCHES):
        compared, skipped = checks.get(name, _NONE)
        if skipped and not compared:
            is_sampled = name == WEIGHTS and checks.get(WEIGHT_SAMPLES, _NONE).compared
            how = "only sampled" if is_sampled else "not compared"
            sentences.append(f"{name.capitalize()} were {how}: {skipped.most_common(1)[0][0]}")
    return sentences


def chaos_summary(permuted: int, left_alone: Mapping[str, int]) -> str:
    text = f"{permuted:,} permuted, {with_reasons(left_alone, 'left alone')}"
    return (
        text if permuted else f"{text}; warning: nothing was permuted, so this run tested nothing"
    )


def print_summary(ledger: Ledger, rank: int, world_size: int, chaos: str) -> None:
    """Rank 0 always speaks. Another rank does so only to count repeats that it did not log."""
    stats = ledger.stats()
    entries = [entry for entry in list(ledger.entries.values()) if not entry.ignored]
    if rank != 0 and all(e.count == 1 or e.first.kind in LOGGED_ONCE for e in entries):
        return
    found: Counter[str] = Counter()
    for entry in entries:
        found[entry.first.kind] += entry.count
    checks = {name: Count(*tally.counts()) for name, tally in list(ledger.checks.items())}
    kinds = ", ".join(f"{kind} x {n:,}" for kind, n in found.items())
    verdict = f"{f'found {kinds}' if found else 'no finding'} on rank {rank} of {world_size:,}"
    if stats.ignored:
        verdict += f", with {stats.ignored:,} ignored"
    sentences = [
        verdict,
        _compared(stats, has_agreed=not (found or stats.ignored)),
        *never_compared(checks),
        *_left_out(stats, checks),
    ]
    if chaos != "off":
        sentences.append(f"Chaos: {chaos_summary(stats.permuted, stats.left_alone)}")
    fields = dataclasses.asdict(stats)
    log.notice("summary", ". ".join(sentences), rank=rank, findings=found, **fields)


def _compared(stats: Stats, has_agreed: bool) -> str:
    collectives = stats.verified + stats.paired
    things = [plural(collectives, "collective")] if collectives else []
    things += [plural(stats.compared[c], noun) for c, noun in _NOUNS.items() if c in stats.compared]
    if in_deep_mode := sum(n for name, n in stats.compared.items() if name not in _NAMED):
        things.append(f"{plural(in_deep_mode, 'value')} of deep mode")
    if sweeps := stats.compared.get(WEIGHTS):
        things.append(f"their weights {plural(sweeps, 'time')} in {plural(stats.steps, 'step')}")
    batches = stats.compared.get(BATCHES)
    if batches and not has_agreed:
        things.append(f"their batches {plural(batches, 'time')}")
    if not things:
        return "Nothing was compared"
    listed = ", ".join([*things[:-2], " and ".join(things[-2:])])
    if not has_agreed:
        return f"The ranks compared {listed}"
    sentence = f"The ranks agreed on {listed}"
    return f"{sentence}; their batches differed, as they should" if batches else sentence


def _left_out(stats: Stats, checks: Mapping[str, Count]) -> list[str]:
    collectives = Counter(stats.unverified) + Counter(stats.unpaired)
    left = {"collective": collectives}
    for name, (compared, skipped) in checks.items():
        if name in (WEIGHTS, BATCHES) and compared:
            left[f"comparison of {name}"] = skipped
        elif name not in (LATENESS, WEIGHTS, WEIGHT_SAMPLES, BATCHES):
            noun = _NOUNS.get(name, "other value")
            left[noun] = left.get(noun, Counter()) + skipped
    parts = [with_reasons(why, _noun_for(why.total(), noun)) for noun, why in left.items() if why]
    return [f"Not checked: {', '.join(parts)}"] if parts else []


def _noun_for(count: int, noun: str) -> str:
    head, of, rest = noun.partition(" of ")
    return noun if count == 1 else f"{head}s{of}{rest}"
