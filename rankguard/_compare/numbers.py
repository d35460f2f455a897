"""What the digits of a number say about where it came from."""

from __future__ import annotations

import math
from collections.abc import Iterable
from decimal import Decimal


def significant_digits(number: float) -> int:
    return len(Decimal(repr(number)).normalize().as_tuple().digits)


def could_be_share_of(number: float, totals: Iterable[int]) -> bool:
    """Whether it is a count over one of `totals`, or such a percentage, to its last digit."""
    last_place = 10.0 ** min(int(Decimal(repr(number)).as_tuple().exponent), 0)
    error = max(last_place / 2, abs(number) * 2.0**-22)
    return any(
        abs(number - round(number * total / unit) * unit / total) <= error
        for total in totals
        for unit in (1, 100)
    )


def follows_from_ranks(on_one: float, on_many: float, ranks: int) -> bool:
    """Whether it counts the ranks, or one rank's share."""
    if not (on_one.is_integer() and on_many.is_integer()):
        return False
    shares = math.floor(on_one / ranks), math.ceil(on_one / ranks)
    return on_many == on_one * ranks or (on_one >= ranks and on_many in shares)
