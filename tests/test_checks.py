"""The checks' own rules, at the edges that a real job reaches only by luck."""

from array import array
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankguard._base.teams import ranks_by_value
from rankguard._checks.delivery import Delivery
from rankguard._checks.misfits import misfit_of
from rankguard._checks.mismatches import compare_calls, mismatch_problem
from rankguard._checks.pairing import Pairing
from rankguard._checks.summaries import can_summarise, summarise
from rankguard._checks.tags import deal, make_tag
from rankguard._checks.verdict import PASSED, judge
from rankguard._exchange.check import LATER, MODULUS, Skip, Values
from rankguard._model import reasons
from rankguard._model.call import ALL_GATHER, ALL_TO_ALL, REDUCE_SCATTER, SCATTER, Group, Route
from rankguard._model.description import Description
from rankguard._record.group import GroupState
from rankguard._record.meta import TensorMeta
from rankguard._record.record import Record, State
from rankguard._record.samples import Precision
from rankguard._record.templates import make_template
from tests.simulation import packed, plan_of


def call(pattern="all_reduce", **fields):
    usual = {"nbytes": 4, "elements": 1, "dtype": "float32", "label": "", "stack": "a"}
    return Description("key", "0", pattern, pattern, **usual | fields)


def plans(pattern, size=3, **fields):
    groups = (Group("0", rank, tuple(range(size))) for rank in range(size))
    return [replace(plan_of(group, Route(pattern)), **fields) for group in groups]


@pytest.mark.parametrize(
    ("sent", "room", "may_be_larger", "words"),
    [
        (8, 8, False, None),
        (8, 12, True, None),
        (8, 12, False, "is larger than its send"),
        (8, 4, True, "is smaller than its send"),
        (None, 4, False, None),
        (8, None, False, None),
    ],
)
def test_a_receive_fits_by_what_its_backend_allows(sent, room, may_be_larger, words):
    misfit = misfit_of(call("send", nbytes=sent), call("recv", nbytes=room), may_be_larger)
    assert (misfit and misfit.what) == words


@pytest.mark.parametrize(
    ("other", "severity"),
    [
        ({"reduce_op": "SUM"}, "warning"),
        ({"reduce_op": "MAX"}, "error"),
        ({"elements": 2}, "error"),
    ],
)
def test_only_a_sum_of_one_float_can_complete_with_nccls_barrier(other, severity):
    assert compare_calls([call("barrier", runs_as_sum=True), call(**other)]).severity == severity


@pytest.mark.parametrize(("stack", "kind"), [("a", "dtype_mismatch"), ("b", "call_mismatch")])
def test_dtypes_of_other_widths_are_a_matter_of_dtype_only_from_one_line(stack, kind):
    mismatch = compare_calls([call(), call(dtype="float64", nbytes=8, stack=stack)])
    assert (mismatch.kind, mismatch.blocks) == (kind, True)


def test_an_all_to_all_is_blamed_for_the_split_on_which_two_ranks_disagree():
    def calls(expected):
        splits = (0, (4, 8), (4, 12)), (1, (12, 16), (expected, 16))
        return {call("all_to_all", nbytes=None, splits=each): [each[0]] for each in splits}

    assert compare_calls(calls(8), has_stopped=True) is None
    problem = mismatch_problem(compare_calls(calls(20), has_stopped=True), calls(20))
    assert "rank 0 sends 8 bytes to rank 1, which expects 20" in problem.detail


@pytest.mark.parametrize(("others", "culprits"), [("", (0, 1)), ("ImportError", (2,))])
def test_an_exception_is_the_cause_only_if_some_ranks_have_none(others, culprits):
    calls = {call("barrier", handling="KeyError"): [0, 1], call(handling=others): [2]}
    problem = mismatch_problem(compare_calls(calls), calls)
    assert problem.culprits == culprits
    assert ("ranks 0-1 had an exception first: KeyError" in problem.detail) == (not others)


@given(
    st.sampled_from([ALL_GATHER, ALL_TO_ALL]),
    st.lists(st.permutations(range(3)), min_size=3, max_size=3),
)
def test_summaries_pass_exactly_when_every_slot_is_right(pattern, orders):
    def chunk(sender, receiver):
        return 10 * sender + (receiver if pattern.dealt else 0) + 1

    for orders_tried in (orders, [orders[0]] * 3, [[0, 1, 2]] * 3):
        summaries = [
            summarise(
                plan,
                0,
                packed([chunk(rank, to) for to in range(len(plan.input_metas))]),
                packed([chunk(sender, rank) for sender in orders_tried[rank]]),
            )
            for rank, plan in enumerate(plans(pattern))
        ]
        passes = None not in summaries and (
            len(set(summaries)) == 1 or not sum(summaries) % MODULUS
        )
        assert passes == all(list(order) == [0, 1, 2] for order in orders_tried)


@pytest.mark.parametrize(
    ("read", "may_reshape", "is_summarised"),
    [
        (TensorMeta(24, "float32", "2x3"), False, True),
        (TensorMeta(24, "float32", "3x2"), True, True),
        (TensorMeta(24, "float32", "3x2"), False, False),
        (TensorMeta(24, "int32", "2x3"), True, False),
    ],
)
def test_a_rank_that_misreads_its_own_chunk_leaves_it_to_the_tags(read, may_reshape, is_summarised):
    plan = plans(
        ALL_GATHER, input_metas=(TensorMeta(24, "float32", "2x3"),), slot_metas=(read,) * 3
    )[0]
    assert (
        can_summarise(replace(plan, op=plan.op._replace(may_reshape=may_reshape))) == is_summarised
    )


@pytest.mark.parametrize(
    ("held", "kinds", "reason"),
    [
        ([1, 2, 3], [], None),
        ([1, 3, 2], ["order_mismatch"], None),
        ([1, 2, 9], [], reasons.UNSURE_NUMBERS),
    ],
)
def test_tags_that_may_be_another_calls_count_only_if_they_account_for_all_data(
    held, kinds, reason
):
    tags = [make_tag(plan, 5, packed([rank + 1])) for rank, plan in enumerate(plans(ALL_GATHER))]
    [(_, told)] = deal(ALL_GATHER, 7, tags, [0], 3)
    verdict = judge(plans(ALL_GATHER)[0], packed([1]), packed(held), told, origin=None)
    assert ([problem.kind for problem in verdict.problems], verdict.unverified) == (kinds, reason)


def test_a_slot_is_taken_for_this_ranks_chunk_before_an_equal_one_of_another_rank():
    sent = [[1, 2, 3], [4, 5, 6], [4, 4, 9]]
    tags = [
        make_tag(plan, 0, packed(row)) for plan, row in zip(plans(ALL_TO_ALL), sent, strict=True)
    ]
    [(_, told)] = deal(ALL_TO_ALL, 7, tags, [1], 3)
    [problem] = judge(plans(ALL_TO_ALL)[1], packed(sent[1]), packed([4, 5, 2]), told).problems
    assert (problem.recovered_ranks, problem.repairable) == ((2, 1, 0), True)


@pytest.mark.parametrize(("third", "owner"), [(3.0, 1), (2.0, None)])
def test_a_reduced_chunk_is_traced_only_if_one_ranks_fits(third, owner):
    ranks = plans(REDUCE_SCATTER, precisions=[Precision(1e-7, 1e-38, 1e38)])
    samples = array("d", [1.0, 2.0, third]).tobytes()
    [(_, told)] = deal(REDUCE_SCATTER, 7, [make_tag(plan, 0, samples) for plan in ranks], [0], 3)
    [problem] = judge(ranks[0], samples, array("d", [6.0]).tobytes(), told).problems
    assert (problem.kind, problem.recovered_ranks) == ("order_mismatch", (owner,))


class Host:
    """It counts each record that is handed to it, as the process does."""

    def __init__(self):
        self.released = []

    def conclude(self, record, state):
        record.state = State.CLOSED

    def release(self, record):
        self.released.append(record)


def delivery_for(plan, host=None):
    return Delivery(plan.route.pattern, GroupState(plan.group), host, plan.group.size)


def test_a_sound_call_is_summarised_once_it_is_measured_and_not_before():
    plan = plans(ALL_GATHER)[0]
    record = Record(plan, 1, sent=packed([1]), held=packed([1, 2, 3]))
    assert delivery_for(plan).read(record, in_full=False) is LATER
    record.state = State.MEASURED
    assert delivery_for(plan).read(record, in_full=False).data is None
    assert delivery_for(plan).read(record, in_full=True).data is not None


def test_a_scatter_is_answered_for_the_ranks_that_still_want_it_once_its_root_is_heard():
    ranks, collector = plans(SCATTER), delivery_for(plans(SCATTER)[0])
    records = [Record(plan, 1, sent=packed([1, 2, 3])) for plan in ranks]
    records[2].state = State.CLOSED
    values = [(delivery_for(r.plan).read(r, True).data, [at]) for at, r in enumerate(records)]
    assert collector.compare(Values(1, values)).keys() == {0, 1}
    assert collector.compare(Values(1, values[:1], [1, 2], is_complete=False)).keys() == {0}
    assert collector.compare(Values(1, values[1:], [0], is_complete=False)) == {}
    unreadable = dict.fromkeys((1, 2), Skip(reasons.PEER_UNREADABLE))
    assert collector.compare(Values(1, values[1:], [0])) == unreadable


def test_a_call_whose_device_never_delivers_is_counted_and_released_at_the_end():
    class Stuck:
        def peek(self):
            return None

    plan = plans(ALL_GATHER)[0]
    delivery, record = delivery_for(plan, host := Host()), Record(plan, 1, held=Stuck())
    record.state = State.MEASURED
    delivery.on_pass(1, record)
    assert (record.answer, host.released) == (PASSED, [])
    delivery.abandon(reasons.TAGS_LOST)
    assert (host.released, plan.tally.skipped) == ([record], {reasons.TAGS_LOST: 1})


def test_after_ranks_disagree_on_a_calls_form_no_later_slot_is_checked():
    plan = plans(SCATTER)[0]
    state = GroupState(plan.group)
    skip = Skip(reasons.OUT_OF_STEP, is_final=True)
    Delivery(SCATTER, state, Host(), 3).on_skip(4, Record(plan, 4), skip)
    assert (state.refusal, state.origin_for(3), state.origin_for(4)) == (skip.reason, 0, None)


def test_a_rooted_calls_tags_are_never_fetched_and_a_gathers_cost_grows_with_its_group():
    gather, scatter = (delivery_for(plans(pattern)[0]) for pattern in (ALL_GATHER, SCATTER))
    assert scatter.bytes_to_fetch(64) == 0 < 16 * 64 * 64 <= gather.bytes_to_fetch(64)


def paired(*calls, missing=()):
    """What the collector answers rank 0, if each rank has made one of these calls."""
    state = GroupState(Group("0", 0, (0, 1, 2)))
    teams = ranks_by_value(dict(enumerate(calls)))
    distinct = [(make_template(each).value.data, ranks) for each, ranks in teams.items()]
    return Pairing(state, None).compare(Values(1, distinct, missing)).get(0)


def test_calls_that_were_not_all_seen_or_may_not_be_one_call_are_skipped_and_not_passed():
    assert paired(call(), call(), missing=[2]).reason == reasons.PEER_HAS_NO_VALUE
    assert paired(call(), call(), call("")).reason == reasons.PEER_UNKNOWN
    assert paired(call(), call(label="x", is_unsure=True), call()).reason == reasons.UNSURE_NUMBERS


def test_a_flood_of_mismatches_is_explained_only_in_part_and_the_rest_is_counted():
    pairing = Pairing(GroupState(Group("0", 0, tuple(range(4096)))), None)
    distinct = [
        (make_template(call(label=label)).value.data, [at]) for at, label in enumerate("ab")
    ]
    answers = [pairing.compare(Values(number, distinct))[0] for number in range(1, 21)]
    assert [isinstance(answer, Skip) for answer in answers] == [False] * 16 + [True] * 4


@pytest.mark.parametrize(
    ("other", "doubted"),
    [(call(label="x"), []), (call(dtype="int32", stack="b"), [5]), (call("barrier"), [6])],
)
def test_slots_are_doubted_only_where_other_calls_met_or_after_the_ranks_parted(other, doubted):
    state = GroupState(Group("0", 0, (0, 1)))
    pairing, calls = (
        Pairing(state, SimpleNamespace(report=lambda *_: True)),
        {call(): [0], other: [1]},
    )
    mismatch = compare_calls(calls)
    pairing.on_mismatch(5, call(), mismatch, mismatch_problem(mismatch, calls), logs=False)
    assert [number for number in (4, 5, 6) if state.origin_for(number) is None] == doubted
    assert (pairing.end is not None) == (doubted == [6])
