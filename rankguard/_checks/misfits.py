"""The ways in which a receive may not fit its send, and the words for each."""

from __future__ import annotations

from collections.abc import Mapping

from rankguard._checks.mismatches import BYTES, Mismatch
from rankguard._model.description import Description
from rankguard._model.finding import Problem
from rankguard._report.call_table import call_rows

# `dist.send` and `dist.recv` view a complex tensor as real, and a group's own methods do not.
_AS_REAL = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}

_ONE_SIZE = "Receive into a tensor of the size that is sent. If that varies, send the size first."
_TOO_SMALL = Mismatch("shape_mismatch", "error", "is smaller than its send", _ONE_SIZE, blocks=True)
_TOO_LARGE = Mismatch("shape_mismatch", "warning", "is larger than its send", _ONE_SIZE)
_DTYPE = Mismatch(
    "dtype_mismatch",
    "warning",
    "has another dtype than its send, so it misreads the bytes",
    "Receive into a tensor of the dtype that is sent. Under autocast, that may not be float32.",
)


def misfit_of(send: Description, receive: Description, may_be_larger: bool) -> Mismatch | None:
    """`may_be_larger` if the backend lets a receive have room to spare, as gloo does."""
    if send.nbytes is None or receive.nbytes is None:
        return None
    is_too_small = receive.nbytes < send.nbytes
    dtypes = {_AS_REAL.get(call.dtype, call.dtype) for call in (send, receive)}
    if send.nbytes and len(dtypes) > 1 and not dtypes & BYTES:
        return _DTYPE._replace(severity="error", blocks=True) if is_too_small else _DTYPE
    if is_too_small:
        return _TOO_SMALL
    return _TOO_LARGE if receive.nbytes > send.nbytes and not may_be_larger else None


def misfit_problem(misfit: Mismatch, calls: Mapping[int, Description]) -> Problem:
    rows = call_rows({call: [rank] for rank, call in calls.items()})
    detail = "\n".join([f"a receive {misfit.what}:", *rows])
    return Problem(misfit.kind, misfit.severity, detail, misfit.remedy)
