"""Saying what is wrong with a file."""

import contextlib
from collections.abc import Iterator
from typing import Any


class BadFile(Exception):
    """Why a file cannot be loaded. `load` adds the file's name."""


@contextlib.contextmanager
def parsing(part: str) -> Iterator[None]:
    """Blame the file for what goes wrong in a block that only interprets its JSON."""
    try:
        yield
    except LookupError as error:
        raise BadFile(f"its {part} is inconsistent: missing or unknown {error}") from None
    except (ArithmeticError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise BadFile(f"its {part} is inconsistent: {error}") from None


def require(condition: object, problem: str) -> None:
    """A check for use inside `parsing`."""
    if not condition:
        raise ValueError(problem)


def naturals(values: Any, what: str) -> tuple[int, ...]:
    if type(values) is not list or not all(type(n) is int and n >= 0 for n in values):
        raise ValueError(f"expected non-negative integers for {what}, got {values!r:.80}")
    return tuple(values)
