"""Messages on stderr. The host's logging setup may add to them, but does not hide them."""

from __future__ import annotations

import dataclasses
import logging
import sys
import threading
from functools import cache
from typing import Any

from rankguard._base.signals import is_interruption
from rankguard._base.text import indented, printable
from rankguard._base.threads import passed_over_by_joins
from rankguard._logging.log_context import in_log_context, load_structlog
from rankguard._model.finding import Finding, origin_lines
from rankguard._model.notice import Notice

_logger = logging.getLogger("rankguard")
_json = False
_this_thread = threading.local()


def use_format(log_format: str) -> None:
    global _json
    _json = log_format == "json"


def finding(found: Finding) -> None:
    in_log_context(found.context, _emit, found.severity, found.kind, str(found), {"finding": found})


def stall(headline: str, found: Finding) -> None:
    lines = [f"rankguard: {headline}", *indented(found.detail, found.remedy)]
    message = "\n".join(map(printable, lines + origin_lines(found.context, found.stack)))
    in_log_context(found.context, _emit, "warning", found.kind, message, {"finding": found})


def told(notice: Notice) -> None:
    _emit("warning", notice.kind, str(notice), notice.facts)


def warning(event: str, message: str, **fields: Any) -> None:
    _emit("warning", event, f"rankguard: {printable(message)}", fields)


def notice(event: str, message: str, **fields: Any) -> None:
    """For a healthy job's lines. They skip the host's handlers, which may write to stdout."""
    entry = {"event": event, "message": f"rankguard: {printable(message)}", **fields}
    _write(_render("info", entry))


@passed_over_by_joins()
def _emit(level: str, event: str, message: str, fields: dict[str, Any]) -> None:
    _logger.disabled = False  # `dictConfig` disables every logger that exists by then.
    if _FALLBACK not in _logger.handlers:
        _logger.addHandler(_FALLBACK)
    if _logger.level == logging.NOTSET:
        _logger.setLevel(logging.WARNING)
    _this_thread.has_logged = False
    text = _render(level, {"event": event, "message": message, **fields})
    if _logger.isEnabledFor(number := logging.ERROR if level == "error" else logging.WARNING):
        # The host's factory may give a class of its own, with fields that its format needs.
        plain = _logger.makeRecord(_logger.name, number, __file__, 0, text, (), None)
        _logger.handle(_record(type(plain), vars(plain), fields.get("finding")))
    # Jobs often call `logging.disable` on all ranks but one, and another thread may just now have
    # run `dictConfig`.
    is_disabled = _logger.disabled or _logger.manager.disable >= logging.WARNING
    if is_disabled and not _this_thread.has_logged:
        _write(text)


def _record(kind: type, fields: dict[str, Any], found: Finding | None) -> Any:
    record: Any = object.__new__(_with_a_finding(kind))
    vars(record).update(fields)
    record.finding = found
    return record


@cache
def _with_a_finding(kind: type) -> type:
    """`finding` is a slot, because formatters such as Ray's give all of `__dict__` to `json`."""

    def reduce(record: Any) -> tuple[Any, ...]:
        return _record, (kind, vars(record), record.finding)

    return type(kind.__name__, (kind,), {"__slots__": ("finding",), "__reduce__": reduce})


def _render(level: str, entry: dict[str, Any]) -> str:
    if not _json:
        return "\n".join(filter(None, (entry["message"], entry.get("traceback"))))
    fields = {"logger": "rankguard", "level": level, **entry}
    if found := fields.pop("finding", None):
        fields |= dataclasses.asdict(found)
    return str(load_structlog().processors.JSONRenderer()(_logger, level, fields))


def _write(line: str) -> None:
    try:
        sys.stderr.write(line + "\n")  # One write, so that ranks do not interleave.
        sys.stderr.flush()
    except (AttributeError, OSError, ValueError) as error:  # stderr is closed or gone.
        if is_interruption(error):
            raise


class _StderrFallback(logging.Handler):
    """Writes to stderr, unless one of the host's handlers is about to."""

    def emit(self, record: logging.LogRecord) -> None:
        _this_thread.has_logged = True
        handlers = _logger.handlers + (logging.root.handlers if _logger.propagate else [])
        if _json or not any(
            getattr(handler, "stream", None) is sys.stderr
            and record.levelno >= handler.level
            and handler.filter(record)
            for handler in handlers
        ):
            _write(record.getMessage())


_FALLBACK = _StderrFallback()
