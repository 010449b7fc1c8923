"""Show a long compilation on the terminal."""

import sys
import time
from collections.abc import Iterator, Sequence

QUIET_SECONDS = 1.0


def counted[T](kernels: Sequence[T]) -> Iterator[T]:
    due, is_shown = time.monotonic() + QUIET_SECONDS, False
    try:
        for done, kernel in enumerate(kernels):
            if time.monotonic() >= due and sys.stderr is not None and sys.stderr.isatty():
                due, is_shown = time.monotonic() + 0.1, True
                sys.stderr.write(f"\rnbgrad: compiling kernel {done + 1} of {len(kernels)}")
                sys.stderr.flush()
            yield kernel
    finally:
        if is_shown:
            sys.stderr.write("\r\x1b[K")
