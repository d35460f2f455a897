"""The checks that compare ranks, by the names that they travel under."""

from __future__ import annotations

from rankguard._deep import broadcasts, crossed_reductions, datasets, loop_order, reduced_twice

COMPARISONS = {
    check.COMPARISON.name: check.COMPARISON
    for check in (broadcasts, crossed_reductions, datasets, loop_order, reduced_twice)
}
