"""Saying what is wrong with a file."""

import contextlib
from collections.abc import Iterator
from typing import Any


class BadFile(Exception):
    """Why a file cannot be loaded. `load` adds the file's name."""


@contextlib.contextmanager
def parsing(part: str) -> Iterator[None]:
    """Blame the file for what goes wrong in a block that only interprets its contents."""
    try:
        yield
    except IndexError:
        raise BadFile(f"its {part} is inconsistent: a value is missing") from None
    except KeyError as error:
        raise BadFile(f"its {part} is inconsistent: missing or unknown {error}") from None
    except (ArithmeticError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise BadFile(f"its {part} is inconsistent: {error}") from None


def require(condition: object, problem: str) -> None:
    """A check for use inside `parsing`."""
    if not condition:
        raise ValueError(problem)


def naturals(values: Any, what: str) -> tuple[int, ...]:
    for n in values if type(values) is list else [None]:
        if type(n) is not int or not 0 <= n < 2**64:
            found = n if type(n) is int and abs(n) < 2**256 else "something else"
            raise ValueError(f"expected non-negative integers for {what}, got {found}")
    return tuple(values)
