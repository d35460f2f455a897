"""The line that a job prints at exit."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping

from rankguard._base.text import plural
from rankguard._logging import log
from rankguard._report.ledger import Ledger


def with_reasons(counts: Mapping[str, int], wording: str) -> str:
    """As in `3 not verified (2 graph capture; 1 tags did not arrive)`."""
    reasons = "; ".join(f"{n:,} {reason}" for reason, n in Counter(counts).most_common())
    return f"{sum(counts.values()):,} {wording}" + (f" ({reasons})" if reasons else "")


def pairing_summary(paired: int, unpaired: Mapping[str, int]) -> str:
    return f"{paired:,} paired, {with_reasons(unpaired, 'not paired')}"


def comparison_summary(compared: Mapping[str, int], not_compared: Mapping[str, int]) -> str:
    """As in `compared sends x 8, sums x 2; 1 not compared (1 tags did not arrive)`."""
    counts = ", ".join(f"{check} x {count:,}" for check, count in sorted(compared.items()))
    parts = [f"compared {counts}"] if compared else []
    if not_compared:
        parts.append(with_reasons(not_compared, "not compared"))
    return "; ".join(parts)


def chaos_summary(permuted: int, left_alone: Mapping[str, int]) -> str:
    text = f"{permuted:,} permuted, {with_reasons(left_alone, 'left alone')}"
    return (
        text if permuted else f"{text}; warning: nothing was permuted, so this run tested nothing"
    )


def print_summary(ledger: Ledger, rank: int, chaos: str) -> None:
    """Rank 0 always speaks. Another rank does so only to count repeats that it did not log."""
    stats = ledger.stats()
    entries = [entry for entry in list(ledger.entries.values()) if not entry.ignored]
    if rank != 0 and all(entry.count == 1 for entry in entries):
        return
    found: Counter[str] = Counter()
    for entry in entries:
        found[entry.first.kind] += entry.count
    parts = [
        f"{plural(stats.verified, 'call')} verified,"
        f" {with_reasons(stats.unverified, 'not verified')} on rank {rank}"
    ]
    if stats.paired or stats.unpaired:
        parts.append(pairing_summary(stats.paired, stats.unpaired))
    if stats.compared or stats.not_compared:
        parts.append(comparison_summary(stats.compared, stats.not_compared))
    if found:
        parts.append("found " + ", ".join(f"{kind} x {n:,}" for kind, n in found.items()))
    if stats.ignored:
        parts.append(f"{plural(stats.ignored, 'finding')} ignored")
    if chaos != "off":
        parts.append(f"chaos: {chaos_summary(stats.permuted, stats.left_alone)}")
    log.notice("summary", "; ".join(parts), rank=rank, findings=found, **dataclasses.asdict(stats))
