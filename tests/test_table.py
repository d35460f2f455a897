"""The collector's compact table, against a plain dict of every member's values."""

from array import array

from hypothesis import given
from hypothesis import strategies as st

from rankguard._exchange.check import ABSENT, PENDING
from rankguard._exchange.messages import Run
from rankguard._exchange.table import Table

SIZE, NUMBERS = 3, 8
FINGERPRINTS = st.sampled_from([ABSENT, PENDING, 7, 7, 7, 8])


class Unhurried:
    def is_urgent(self, data, other):
        return False


def run_of(values, after, through):
    """As a member posts it: without the numbers at either end that have no value."""
    numbers = [number for number in range(after + 1, through + 1) if values[number - 1] != ABSENT]
    if not numbers:
        return None
    part = values[numbers[0] - 1 : numbers[-1]]
    data = {fingerprint: bytes([fingerprint]) for fingerprint in part if fingerprint > PENDING}
    return Run(numbers[0], array("Q", part).tobytes(), {}, data)


@given(
    st.lists(st.lists(FINGERPRINTS, min_size=NUMBERS, max_size=NUMBERS), min_size=3, max_size=3),
    st.lists(st.tuples(st.integers(0, SIZE - 1), st.integers(1, NUMBERS))),
    st.integers(0, 3),
)
def test_in_any_order_of_posts_a_number_has_a_row_unless_all_values_agree(values, posts, dropped):
    table, reached = Table(Unhurried(), SIZE, 0, 0), [0] * SIZE
    list(table.take_agreed(dropped))
    for member, through in [*posts, *((member, NUMBERS) for member in range(SIZE))]:
        if through > (after := reached[member]):
            table.add(member, after, through, run_of(values[member], after, through))
            reached[member] = through
    agreed = dict(table.take_agreed(NUMBERS))
    rows, usual = {}, {}
    for number, column in list(enumerate(zip(*values, strict=True), 1))[dropped:]:
        if len(set(column)) > 1 or column[0] == PENDING:
            rows[number] = list(column)
        elif column[0] != ABSENT:
            usual[number] = bytes(column[:1])
    assert {number: list(row.fingerprints) for number, row in table.rows.items()} == rows
    assert (agreed, table.changed) == (usual, rows.keys())
    for number, row in table.rows.items():
        assert row.data == {value: bytes([value]) for value in rows[number] if value > PENDING}
        assert row.has_a_value == bool(row.data)
