"""Tells of a long wait for the job's store. Until that is there, no rank can ask another."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable

from rankguard._base.text import short_site
from rankguard._base.threads import Alarm
from rankguard._hangs.stall_clock import DEFAULT_STALL_SECONDS
from rankguard._hooks.store_visits import visit
from rankguard._hooks.stores import is_under_an_agent
from rankguard._logging import log
from rankguard._logging.internal_errors import log_internal_errors
from rankguard._model.address import JOBS_KEY
from rankguard._model.notice import STALL, Notice
from rankguard._model.site import Site
from rankguard._report.call_table import rank_list, ranks_with_hosts
from rankguard._report.reporter import reporter


def watch_store_wait(store: str, rank: int, size: int, site: Site) -> Callable[[bool], None]:
    """Returns what to call once the wait is over, with whether there is a store."""
    limit = reporter.settings.stall
    seconds = DEFAULT_STALL_SECONDS if limit is None else limit
    # The ranks cannot elect one to speak, so about one on each host does.
    local_rank = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID"))
    speaks = rank < 2 or local_rank == "0"
    if not (seconds and speaks and size > 1) or reporter.settings.ignores("hang", site):
        return lambda has_store: None

    told: list[Notice] = []

    def tell() -> None:
        with log_internal_errors:
            if detail := _explain(store, rank, size):
                who = ranks_with_hosts({rank: (socket.gethostname(), os.getpid())})
                place = f"{who} waits in init_process_group, at {short_site(site.where)}"
                headline = f"stall of {seconds:g} s; so far it is no error"
                told.append(Notice(STALL, headline, f"{place}.\n{detail}"))
                log.told(told[0])

    alarm = Alarm(seconds, tell)

    def end(has_store: bool) -> None:
        alarm.cancel()
        if told and has_store:
            log.warning("stall_withdrawn", "the ranks moved on: the store has answered")

    return end


def _explain(store: str, rank: int, size: int) -> str:
    """Nothing, if the ranks that have connected will say who has not."""
    if rank or is_under_an_agent():
        owner = "the launcher on the first node" if is_under_an_agent() else "rank 0"
        return (
            f"No store answers at {store}, where {owner} should serve one. It has not come, or"
            " MASTER_ADDR or MASTER_PORT is wrong, or a firewall is in the way."
        )
    with contextlib.suppress(OSError), contextlib.closing(visit(store)) as visited:
        if visited.read_all([JOBS_KEY])[0]:
            return ""
    return (
        f"No other guarded rank has connected to its store at {store}. Look at whether"
        f" {rank_list(range(1, size))} started, and with that MASTER_ADDR and MASTER_PORT."
    )
