"""From where each rank stands to who waits for whom, in cases that are hard to stage for real."""

import pytest

from rankguard._checks.parting import Partings
from rankguard._hangs import stall
from rankguard._hangs.waits import WaitGraph
from rankguard._model.description import (
    ANY_SOURCE,
    KILLED,
    LEFT,
    RUNNING,
    SILENT,
    UNASKED,
    Description,
    Launched,
    Position,
    Threads,
)

MAIN, OTHER = 1, 2


def call(pattern, root=None, blocking=True, line=1, **fields):
    fields = {"nbytes": 4, "label": "", "stack": f"stack {line}"} | fields
    lines = (f"train.py:{line}",)
    return Description("g", "0", pattern, pattern, lines, blocking=blocking, root=root, **fields)


def explain(positions):
    return stall.explain(positions, len(positions))


def job(*ranks):
    """Each rank is its calls, and what else its position has. It waits in its last, by default."""
    positions = {}
    for rank, (calls, fields) in enumerate(ranks):
        counts, launched = {"g": 0}, []
        for each in calls:
            each, thread = each if type(each) is tuple else (each, MAIN)
            counts[channel] = counts.get(channel := each.channel(rank), 0) + 1
            launched.append(Launched(counts[channel], each, thread))
        defaults = {"state": RUNNING, "threads": WAITING, "stalled": ["g"], "calls": launched}
        defaults |= {"counts": counts, "members": {"g": range(len(ranks))}}
        positions[rank] = Position(**defaults | fields)
    return positions


WAITING = Threads(waiting=(MAIN,), may_go_on=False)
BUSY = {"threads": Threads(("train.py:9",))}
GONE = {"state": LEFT, "threads": Threads(), "is_whole": True}
BARRIER, FROM_ANYONE = call("barrier"), call("recv", ANY_SOURCE)


@pytest.mark.parametrize(
    ("ranks", "missing", "hopeless"),
    [
        pytest.param([([BARRIER], {}), ([], GONE)], {0: [1]}, {0}, id="for one that has left"),
        pytest.param([([BARRIER], {}), ([], BUSY)], {0: [1]}, set(), id="for one that is busy"),
        pytest.param(
            [([BARRIER], {}), ([], GONE), ([], BUSY)], {0: [1, 2]}, {0}, id="it needs both"
        ),
        pytest.param(
            [([FROM_ANYONE], {}), ([], GONE), ([], BUSY)], {0: [1, 2]}, set(), id="it needs either"
        ),
        pytest.param(
            [([FROM_ANYONE], {}), ([], GONE), ([], GONE)], {0: [1, 2]}, {0}, id="neither is left"
        ),
        pytest.param(
            [([FROM_ANYONE], {}), ([call("send", 0)], GONE), ([], GONE)], {}, set(), id="one sent"
        ),
        pytest.param(
            [([FROM_ANYONE], {}), ([], GONE), ([], {"state": UNASKED})],
            {},
            set(),
            id="one that was not asked may have sent",
        ),
        pytest.param(
            [([call("send", 1)], {}), ([FROM_ANYONE], GONE)], {}, set(), id="anyone has taken it"
        ),
        pytest.param(
            [([BARRIER], {}), ([], {"state": SILENT, "counts": {}})],
            {0: [1]},
            set(),
            id="for one that does not answer",
        ),
        pytest.param(
            [([BARRIER], {}), ([], {"state": UNASKED})], {}, set(), id="nothing is known of it"
        ),
        pytest.param(
            [([BARRIER], {}), ([], {"state": KILLED})], {0: [1]}, {0}, id="killed before the call"
        ),
        pytest.param(
            [([BARRIER], {}), ([BARRIER], {"state": KILLED})],
            {0: [1]},
            set(),
            id="killed inside the call",
        ),
        pytest.param(
            [([call("recv", 2)], {}), ([], {"state": KILLED}), ([call("send", 0)], BUSY)],
            {},
            set(),
            id="the dead rank is not its sender",
        ),
        pytest.param(
            [([call("recv", 1)], {}), ([call("recv", 0)], {})],
            {0: [1], 1: [0]},
            {0, 1},
            id="a cycle",
        ),
        pytest.param(
            [([call("recv", 1)], {}), ([call("recv", 0)], {"threads": Threads(waiting=(MAIN,))})],
            {0: [1], 1: [0]},
            set(),
            id="a cycle that another thread may break",
        ),
        pytest.param(
            [([call("recv", 1)], {}), ([call("recv", 2)], {}), ([], BUSY)],
            {0: [1], 1: [2]},
            set(),
            id="a chain that ends at a busy rank",
        ),
        pytest.param(
            [([call("broadcast", 0), call("recv", 1)], {}), ([], BUSY)],
            {0: [1]},
            set(),
            id="a blocking call that has returned",
        ),
        pytest.param(
            [([call("recv", 1, blocking=False)], BUSY), ([], GONE)],
            {},
            set(),
            id="a receive that is only posted",
        ),
        pytest.param(
            [([call("broadcast", 0, blocking=False)], BUSY), ([], BUSY)],
            {0: [1]},
            set(),
            id="a root needs its receivers",
        ),
        pytest.param(
            [([call("broadcast", 0, blocking=False, nbytes=0)], BUSY), ([], BUSY)],
            {},
            set(),
            id="but not for no bytes",
        ),
        pytest.param(
            [([call("send", 1)], BUSY | {"on_device": ["g"]}), ([], GONE)],
            {},
            set(),
            id="a device may buffer a send",
        ),
        pytest.param(
            [
                (
                    [(call("recv", 1), OTHER), call("recv", 2)],
                    {"threads": Threads(waiting=(MAIN, OTHER), may_go_on=False)},
                ),
                ([], GONE),
                ([call("send", 0)], BUSY),
            ],
            {0: [1]},
            set(),
            id="another thread's wait is about to end",
        ),
    ],
)
def test_who_is_missing_and_whose_wait_is_hopeless(ranks, missing, hopeless):
    graph = WaitGraph(job(*ranks))
    assert {rank: list(waits[0].missing) for rank, waits in graph.waits.items()} == missing
    assert graph.hopeless == hopeless


STILL = {"still": ["g"]}
IN_ITS_CALL = {"threads": WAITING._replace(in_last_call=(MAIN,))}


@pytest.mark.parametrize("is_forgotten", [False, True], ids=["a recent call", "an old call"])
@pytest.mark.parametrize(
    ("sender", "is_hopeless"),
    [
        pytest.param(BUSY, False, id="it has just been sent"),
        pytest.param(IN_ITS_CALL | STILL, False, id="it is still being sent"),
        pytest.param({"state": UNASKED}, False, id="its sender runs no guard"),
        pytest.param(BUSY | STILL, True, id="it was sent long ago"),
        pytest.param(GONE, True, id="its sender has left"),
    ],
)
def test_a_rank_on_a_cycle_may_be_waiting_for_its_other_message(sender, is_hopeless, is_forgotten):
    receives = [call("recv", source, blocking=False) for source in (2, 1)]
    positions = job((receives, STILL), ([call("recv", 0)], STILL), ([call("send", 0)], sender))
    del positions[0].calls[:is_forgotten]
    assert WaitGraph(positions).hopeless == ({0, 1} if is_hopeless else set())


@pytest.mark.parametrize(("peer", "hopeless"), [(BUSY, set()), (BUSY | STILL, {0, 1})])
def test_a_rank_on_a_cycle_may_be_waiting_for_a_collective_that_is_under_way(peer, hopeless):
    total, receive = call("all_reduce", blocking=False), call("recv", 1, blocking=False)
    ranks = ([total, receive], STILL), ([total, call("recv", 0)], STILL), ([total], peer)
    assert WaitGraph(job(*ranks)).hopeless == hopeless


@pytest.mark.parametrize(
    ("fields", "is_known"),
    [
        ({"state": LEFT}, True),
        ({"state": KILLED, "is_whole": True}, True),
        ({"state": KILLED}, False),  # Its send may be older than the calls in its file.
        ({"state": LEFT, "counts": {}}, False),  # Its guard was not counting on that group.
    ],
)
def test_a_rank_has_not_sent_only_if_all_its_sends_are_known(fields, is_known):
    graph = WaitGraph(job(([call("recv", 1)], {}), ([], fields)))
    assert (list(graph.waits[0][0].missing), graph.hopeless) == ([1], {0} if is_known else set())


def test_a_cycle_is_called_breakable_unless_it_is_proved():
    def detail(threads):
        ranks = ([call("recv", 1)], {}), ([call("recv", 0)], {"threads": threads})
        return explain(job(*ranks)).problem.detail

    details = detail(WAITING), detail(Threads(waiting=(MAIN,)))
    assert ["may yet break it" in text for text in details] == [False, True]


def test_a_wait_is_no_stall_until_its_group_has_stood_still_or_the_call_has_failed():
    def explained(**fields):
        return explain(job(([BARRIER], {"stalled": []} | fields), ([], BUSY))) is not None

    assert [explained(), explained(stalled=["g"]), explained(has_failed=True)] == [
        False,
        True,
        True,
    ]


MOVING = {"moving": ["g"], "stalled": []}


@pytest.mark.parametrize(
    ("fields", "its_peer", "is_followed"),
    [
        pytest.param(MOVING, ([], BUSY), False, id="its calls keep coming"),
        pytest.param({"stalled": []}, ([], BUSY), True, id="they have stopped"),
        pytest.param({"moving": ["g"]}, ([], BUSY), True, id="it is a stall itself"),
        pytest.param(MOVING | {"has_failed": True}, ([], BUSY), True, id="it has failed"),
        pytest.param(MOVING, ([], {"state": SILENT}), True, id="its peer does not answer"),
        pytest.param(MOVING, ([call("recv", 1)], MOVING), True, id="it has just deadlocked"),
    ],
)
def test_a_wait_for_a_rank_in_a_passing_call_is_not_followed(fields, its_peer, is_followed):
    explanation = explain(job(([call("recv", 1)], {}), ([call("recv", 2)], fields), its_peer))
    assert (0 in explanation.calls, 1 in explanation.calls) == (True, is_followed)


@pytest.mark.parametrize(
    ("own", "other", "advice"),
    [
        (BARRIER, ([], GONE), ["Look for an"]),
        (BARRIER, ([], BUSY), ["Look at rank"]),
        (call("recv", 1), ([call("recv", 0)], {}), ["Make these calls"]),
        (call("all_reduce", by_ddp=True), ([], GONE), ["Look for an"]),
        (call("all_reduce", by_ddp=True), ([], {"state": KILLED}), ["Look in the"]),
    ],
)
def test_the_advice_fits_what_became_of_the_missing_ranks(own, other, advice):
    remedy = explain(job(([own], {}), other)).problem.remedy
    assert [" ".join(line.split()[:3]) for line in remedy.splitlines()] == advice


def test_the_grid_keeps_a_wait_that_later_calls_have_pushed_out_and_names_a_messages_ends():
    later = [call("isend", blocking=False)._replace(pattern="send", root=1)] * 5
    first = call("all_reduce", blocking=False)
    [waiting, _] = explain(job(([first, *later], BUSY), ([], BUSY))).problem.last_calls
    assert [(cell["on"], cell["number"], cell["status"]) for cell in waiting["calls"]] == [
        ("group 0", 1, "waiting"),
        *[("group 0, rank 0 to 1", number, "made") for number in (3, 4, 5)],
    ]
    rows = explain(job(([FROM_ANYONE], {}), ([FROM_ANYONE], {}), ([], BUSY))).problem.last_calls
    assert [row["calls"][0]["on"] for row in rows[:2]] == [
        "group 0, rank any to 0",
        "group 0, rank any to 1",
    ]


def test_the_grid_stays_small_and_accounts_for_every_rank():
    ranks = [([call("recv", (rank + 1) % 50)], {}) for rank in range(50)]
    rows = explain(job(*ranks)).problem.last_calls
    assert [row["ranks"] for row in rows] == [*(f"rank {n}" for n in range(4)), "ranks 4-49"]


def parted_at(lines, before=1000, **fields):
    """`lines` are two ranks' lines at each call."""
    partings = Partings()
    for number, pair in enumerate(lines, 1):
        calls = {}
        for rank, line in enumerate(pair):
            calls.setdefault(call("barrier", line=line, **fields), []).append(rank)
        partings.see(number, calls)
    text = partings.describe(before)
    return int(text.partition(":")[0].split()[-1]) if text else None


def test_a_skipped_call_is_a_likelier_parting_than_a_branch_and_its_first_time_is_named():
    branch, skip, together = (10, 11), (1, 2), (1, 1)
    assert parted_at([together, branch, skip, skip, (12, 13)]) == 3
    assert parted_at([branch, (12, 13)]) == 2
    assert parted_at([together, skip], before=2) is None
    assert parted_at([together, skip], label=None) is None
    branches = [(100 + n, 200 + n) for n in range(100)]
    assert parted_at([together, skip, *branches]) == 2
