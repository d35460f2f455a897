"""Merges the reports of many processes into one."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rankguard._merged.incidents import job_in, keys_of
from rankguard._merged.liveness import is_running
from rankguard._merged.post_mortem import find_mismatches
from rankguard._merged.reader import ProcessReport, read_reports, report_paths
from rankguard._model.finding import Finding
from rankguard._model.settings import is_ignored
from rankguard._model.site import Site
from rankguard._report.report_file import FORMAT_VERSION, Record
from rankguard._report.summary import Count

_MEMBERSHIP = "rank", "world_size", "jobs"
_OF_A_NOTICE = "kind", "headline", "detail", "facts", "time", "withdrawal"


@dataclass(eq=False)
class MergedFinding:
    first: Record
    count: int = 0
    ranks: set[int] = field(default_factory=set)
    hosts: set[str] = field(default_factory=set)

    @property
    def is_error(self) -> bool:
        return bool(self.first["severity"] == "error")

    def as_dict(self) -> Record:
        fields = {name: self.first.get(name) for name in (*Finding.__dataclass_fields__, "source")}
        return fields | {
            "count": self.count,
            "ranks": sorted(self.ranks),
            "hosts": sorted(self.hosts),
        }


@dataclass
class Coverage:
    site: str
    op: str
    source: str
    via: set[str] = field(default_factory=set)
    verified: int = 0
    indistinguishable: int = 0
    unverified: Counter[str] = field(default_factory=Counter)
    chaos: Counter[str] = field(default_factory=Counter)

    def as_dict(self) -> Record:
        return {**vars(self), "via": sorted(self.via)}


@dataclass
class Pairing:
    site: str
    op: str
    source: str
    paired: int = 0
    unpaired: Counter[str] = field(default_factory=Counter)


@dataclass
class MergedReport:
    processes: int = 0
    findings: list[MergedFinding] = field(default_factory=list)
    ignored: list[MergedFinding] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list)
    pairing: list[Pairing] = field(default_factory=list)
    checks: dict[str, Count] = field(default_factory=dict)
    missing_ranks: list[int] = field(default_factory=list)
    unfinished_ranks: list[int] = field(default_factory=list)
    running_ranks: list[int] = field(default_factory=list)
    is_sure_to_run: bool = True  # If not, some of those are on other hosts, and may just have died.
    crashed_ranks: list[int] = field(default_factory=list)
    notices: list[Record] = field(default_factory=list)
    progress: dict[int, Record] = field(default_factory=dict)  # By rank.
    damaged: dict[str, str] = field(default_factory=dict)
    spoilt: list[str] = field(default_factory=list)  # Of those files, the ones that are reports.

    @property
    def verified(self) -> int:
        return sum(place.verified for place in self.coverage)

    @property
    def unverified(self) -> Counter[str]:
        return sum((place.unverified for place in self.coverage), Counter[str]())

    @property
    def paired(self) -> int:
        return sum(place.paired for place in self.pairing)

    @property
    def unpaired(self) -> Counter[str]:
        return sum((place.unpaired for place in self.pairing), Counter[str]())

    @property
    def compared(self) -> dict[str, int]:
        """By check, as in `Stats`."""
        return {name: count.compared for name, count in self.checks.items() if count.compared}

    @property
    def not_compared(self) -> Counter[str]:
        return sum((count.skipped for count in self.checks.values()), Counter[str]())

    @property
    def chaos(self) -> Counter[str]:
        return sum((place.chaos for place in self.coverage), Counter[str]())

    @property
    def stragglers(self) -> list[Record]:
        return [each for notice in self.notices for each in notice["facts"].get("stragglers", ())]

    @property
    def is_empty(self) -> bool:
        """Whether nothing was checked."""
        return not (self.verified or self.paired or self.compared)

    def as_dict(self) -> Record:
        return {
            "version": FORMAT_VERSION,
            "processes": self.processes,
            "verified": self.verified,
            "unverified": self.unverified,
            "paired": self.paired,
            "unpaired": self.unpaired,
            "compared": self.compared,
            "not_compared": self.not_compared,
            "checks": {
                name: {"compared": count.compared, "not_compared": count.skipped}
                for name, count in self.checks.items()
            },
            "findings": [finding.as_dict() for finding in self.findings],
            "ignored": [finding.as_dict() for finding in self.ignored],
            "notices": [{name: notice[name] for name in _OF_A_NOTICE} for notice in self.notices],
            "stragglers": self.stragglers,
            "coverage": [place.as_dict() for place in self.coverage],
            "pairing": [vars(place) for place in self.pairing],
            "missing_ranks": self.missing_ranks,
            "unfinished_ranks": self.unfinished_ranks,
            "running_ranks": self.running_ranks,
            "crashed_ranks": self.crashed_ranks,
            "damaged": self.damaged,
        }


def merge_path(path: str, ignore: Sequence[str] = ()) -> MergedReport:
    return merge(read_reports(report_paths(path), may_be_pipes=not os.path.isdir(path)), ignore)


def merge(reports: Iterable[ProcessReport], ignore: Sequence[str] = ()) -> MergedReport:
    """`ignore` adds to the rules that the job had."""
    merged = MergedReport()
    findings: dict[tuple[object, ...], MergedFinding] = {}
    coverage: dict[tuple[str, str], Coverage] = {}
    headers: list[Record] = []
    crashed = set()
    pairing: dict[tuple[str, str], Pairing] = {}
    unfinished: list[Record] = []
    found_at = set()
    for report in reports:
        if report.damage:
            merged.damaged[report.path] = report.damage
        if report.is_spoilt:
            merged.spoilt.append(report.path)
        merged.processes += report.is_ours
        if report.header:
            headers.append({name: report.header.get(name) for name in _MEMBERSHIP})
            if report.crashed:
                crashed.add(report.header["rank"])
            if not report.ended:
                unfinished.append(report.header)
            if report.progress:
                merged.progress[report.header["rank"]] = report.progress
        for record in report.findings:
            _add_finding(findings, record, job_in(report.header), ignore)
            found_at.add(_call_of(record))
        merged.notices += [
            notice
            for notice in report.notices
            if not is_ignored(notice["kind"], Site(notice["site"]), ignore)
        ]
        for record in report.counters:
            _add_counters(coverage, record)
        for record in report.pairings:
            key = record["site"], record["op"]
            place = pairing.setdefault(key, Pairing(*key, str(record.get("source") or "")))
            place.paired += record["paired"]
            place.unpaired.update(record["unpaired"])
        for record in report.checks:
            compared, skipped = merged.checks.get(record["name"], (0, Counter[str]()))
            count = Count(compared + record["compared"], skipped + Counter(record["not_compared"]))
            if any(count):
                merged.checks[record["name"]] = count
    for header, record in find_mismatches(unfinished):
        if _call_of(record) not in found_at:
            _add_finding(findings, record, job_in(header), ignore)

    for finding in sorted(
        dict.fromkeys(findings.values()), key=lambda f: (not f.is_error, f.first["time"])
    ):
        (merged.ignored if finding.first.get("ignored") else merged.findings).append(finding)
    merged.coverage = sorted(coverage.values(), key=_place_order)
    merged.pairing = sorted(pairing.values(), key=_place_order)
    merged.missing_ranks, merged.crashed_ranks = _missing_ranks(headers), sorted(crashed)
    ranks: dict[bool | None, set[int]] = defaultdict(set)
    for header in unfinished:
        ranks[is_running(header)].add(header["rank"])
    merged.unfinished_ranks = sorted(ranks[False])
    merged.running_ranks = sorted(ranks[True] | ranks[None])
    merged.is_sure_to_run = not ranks[None]
    merged.notices.sort(key=lambda notice: notice["time"])
    return merged


def _missing_ranks(headers: list[Record]) -> list[int]:
    """If each process ran one job, a rank with fewer files than another is missing from some."""
    files: dict[int, Counter[int]] = defaultdict(Counter)
    for header in headers:
        files[header["world_size"]][header["rank"]] += 1
    can_count = all(header["jobs"] == 1 for header in headers)
    missing: set[int] = set()
    for size, by_rank in files.items():
        expected = max(by_rank.values()) if can_count else 1
        missing |= set(range(size)) - {rank for rank, n in by_rank.items() if n >= expected}
    return sorted(missing)


def site_order(site: str) -> tuple[str, int]:
    path, _, line = site.rpartition(":")
    return (path, int(line)) if line.isdecimal() else (site, 0)


def _place_order(place: Coverage | Pairing) -> tuple[tuple[str, int], str]:
    return site_order(place.site), place.op


def _call_of(finding: Record) -> str:
    return repr([finding.get(name) for name in ("kind", "group", "sequence")])


def _add_finding(
    findings: dict[tuple[object, ...], MergedFinding],
    record: Record,
    job: str | None,
    ignore: Sequence[str],
) -> None:
    if ignore and is_ignored(record["kind"], Site(record["site"], record.get("via")), ignore):
        record = record | {"ignored": True}
    keys = keys_of(record, job)
    finding = next((findings[key] for key in keys if key in findings), MergedFinding(record))
    for key in keys:
        findings.setdefault(key, finding)
    if record["kind"] == "rank_failed":  # Its victims repeat it, and may know less of it.
        finding.first = min(finding.first, record, key=lambda f: (f["severity"], f["time"]))
        finding.count, finding.hosts = 1, {finding.first["host"]}
        finding.ranks = {r for r in [finding.first.get("global_rank")] if r is not None}
        return
    if record["time"] < finding.first["time"]:
        finding.first = record
    finding.count += record["count"]
    finding.hosts.add(record["host"])
    if record.get("global_rank") is not None:
        finding.ranks.add(record["global_rank"])


def _add_counters(coverage: dict[tuple[str, str], Coverage], record: Record) -> None:
    key = record["site"], record["op"]
    if key not in coverage:
        coverage[key] = Coverage(*key, source=str(record.get("source") or ""))
    place = coverage[key]
    place.verified += record["verified"]
    place.indistinguishable += record.get("indistinguishable") or 0
    if record["unverified"]:
        place.unverified.update(record["unverified"])
    if record.get("chaos"):
        place.chaos.update(record["chaos"])
    if record.get("via"):
        place.via.add(record["via"])
