"""Reads the numbers and lists out of what a process printed."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from rankguard._runs.values import Budget, Omitted, encode

_NUMBER = r"(?<![\w.])[-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|nan\b|inf\b)"
_LIST = "\0"  # Marks where one was taken out.
_FIELD = re.compile(f"({_NUMBER}|{_LIST})")
_ONLY_NUMBERS = re.compile(r"(?:[\d\s,.\[\]eE+-]|nan|inf|True|False)*")
_COLOUR = re.compile(r"\x1b\[[\d;]*m|\0")
_CLOCK = re.compile(r"\b\d{2,4}[-/]\d\d[-/]\d{2,4}T?|\b\d+:\d\d(?::\d\d)?(?:[.,]\d+)?")
_STRING_OR_BRACKET = re.compile(r"""(?:(?<=\[)|(?<=, ))(?:'[^'\n]*'|"[^"\n]*")(?=[],])|[][]""")
_BOXED_NUMBER = re.compile(rf"\b(?:tensor|np\.\w+)\(({_NUMBER})(?:, [^()]*)?\)")
_MOST_DIGITS = 30
_MOST_DEPTH = 8


class Line(NamedTuple):
    words: tuple[str, ...]  # Before, between and after its fields.
    fields: tuple[Any, ...]


def read_lines(message: str) -> Iterator[Line]:
    """A list that is printed over several lines counts as one field of one line."""
    text, lists = _take_lists(_BOXED_NUMBER.sub(r"\1", _CLOCK.sub("", _COLOUR.sub("", message))))
    for line in text.split("\n"):
        parts = _FIELD.split(line.strip())
        fields = tuple(next(lists) if part == _LIST else _number(part) for part in parts[1::2])
        if line.strip() and "\r" not in line.rstrip():  # If it has, it is a progress bar.
            yield Line(tuple(" ".join(words.split()) for words in parts[::2]), fields)


def _number(text: str) -> int | float:
    return int(text) if text.lstrip("+-").isdecimal() and len(text) < _MOST_DIGITS else float(text)


def _take_lists(text: str) -> tuple[str, Iterator[Any]]:
    spans, opened = [], []
    for bracket in _STRING_OR_BRACKET.finditer(text):
        if bracket[0] == "[":
            opened.append(bracket.start())
        elif bracket[0] == "]" and opened:
            spans.append((opened.pop(), bracket.end(), len(opened)))
    pieces: list[str] = []
    lists, done = [], 0
    for start, end, depth in sorted(spans):
        is_free = start >= done and depth < _MOST_DEPTH
        if is_free and (value := _list(text[start:end])) is not None:
            pieces += text[done:start], _LIST
            lists.append(value)
            done = end
    return "".join(pieces) + text[done:], iter(lists)


def _list(text: str) -> Any:
    if _ONLY_NUMBERS.fullmatch(text):
        if "..." in text:
            return Omitted("it was printed with `...`")
        text = re.sub(r"(?<=[\w.\]])\s+(?=[\w\[+-])", ",", text)  # NumPy prints no commas.
        text = text.replace("nan", "None").replace("inf", "1e999")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return encode(ast.literal_eval(text), Budget())
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None
