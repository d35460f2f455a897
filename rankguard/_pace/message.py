"""The words of a `straggler` notice."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from rankguard._base.text import duration, short_frame, short_site
from rankguard._model.notice import STRAGGLER, Notice
from rankguard._pace.lateness import Lateness
from rankguard._pace.window import Line, Window
from rankguard._report.call_table import ranks_with_hosts

# A host that sits in one of these is waiting for its device.
_SYNC = re.compile(r"\.(item|cpu|tolist|numpy)\(|synchronize\(")
_MOST_LINES = 2


def cause_of(late: Window, punctual: Window | None, share: float) -> tuple[str, str | None, str]:
    """In words, as a line, and as "host" or "device". `share` of the late rank's time is lost."""
    if not (late.profile and punctual and punctual.profile):
        return "", None, ""
    usual = {os.path.basename(where): share for where, _, _, share in punctual.profile}
    lines = [Line(*line) for line in late.profile]
    lines = [n._replace(share=n.share - usual.get(os.path.basename(n.where), 0)) for n in lines]
    if late.on_device:
        lines = [line for line in lines if not _SYNC.search(line.source)]
    lines.sort(key=lambda line: -line.share)
    if late.on_device and sum(max(line.share, 0) for line in lines) < share / 2:
        return (
            "Its device is slow: its host spends its time as the other hosts do. Look at that"
            " GPU's clocks and temperature, and at whether it is given more work.",
            None,
            "device",
        )
    lead = "Its host is slow, and its device waits for it. " if late.on_device else ""
    if not (shown := [line for line in lines[:_MOST_LINES] if line.share >= share / 3]):
        text = "No one line takes that time, so look at the load on its host."
        return lead + text, None, "host"
    places = [f"{short_site(line.where)}  {line.source}".rstrip() + _via(line) for line in shown]
    return f"{lead}It spent that time at " + "\nand at ".join(places), shown[0].where, "host"


def notice_of(late: Mapping[int, Lateness], windows: Mapping[int, Window], cause: Any) -> Notice:
    """`cause` is what `cause_of` has said about the first of the `late` ranks."""
    words, site, slow_part = cause
    first, lateness = next(iter(late.items()))
    who = ranks_with_hosts({rank: (windows[rank].host, windows[rank].pid) for rank in late})
    unit = "runs of calls" if windows[first].calls_per_step else "steps"
    headline = (
        f"{STRAGGLER}: {who} {'was' if len(late) == 1 else 'were'} last in {lateness.times:,} of"
        f" {lateness.steps:,} {unit}, by {duration(lateness.seconds_lost / lateness.times)},"
        f" which is {lateness.seconds_lost / lateness.seconds:.0%} of the job's time"
    )
    stragglers = [
        {
            "rank": rank,
            "host": windows[rank].host,
            "pid": windows[rank].pid,
            "seconds_lost": round(each.seconds_lost, 3),
            "share": round(each.seconds_lost / each.seconds, 3),
            "times": each.times,
            "steps": each.steps,
            "site": site if rank == first else None,
            "slow_part": (slow_part or None) if rank == first else None,
        }
        for rank, each in late.items()
    ]
    if words and len(late) > 1:
        words = f"Of these, rank {first} was looked at. {words}"
    return Notice(STRAGGLER, headline, words, {"stragglers": stragglers}, site or "")


def _via(line: Line) -> str:
    return f"\n  in {short_frame(line.via)}" if line.via else ""
