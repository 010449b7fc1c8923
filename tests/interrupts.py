"""Pressing Ctrl-C at chosen points of a call."""

import inspect
import signal
import sys

from nbgrad.graph import batching, capture
from nbgrad.graph.modes import mode


def pressing(function, at):
    """Call a function, with a real SIGINT at the ``at``-th place where Python would handle one.

    Returns the place, or the number of places if the call ended first.
    """
    count, place = 0, None

    def profile(frame, event, argument):
        nonlocal count, place
        if event == "call" or (event == "c_return" and argument.__name__ != "__enter__"):
            count += 1
            if count == at and frame.f_code is not pressing.__code__ and not _is_deaf(frame):
                place = f"{event} in {frame.f_code.co_filename}:{frame.f_lineno}"
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(profile)
        function()
    except KeyboardInterrupt:
        return place
    finally:
        sys.setprofile(None)
    assert place is None, f"Ctrl-C was lost at the {place}"
    return count


def _is_deaf(frame):
    """Python drops what a finaliser raises, and it closes a generator as one."""
    code = frame.f_code
    is_generator = code.co_flags & inspect.CO_GENERATOR
    return is_generator or code.co_name in ("remove", "_remove", "__del__")


def settings():
    """All that a call changes for a while, and must put back."""
    return (
        (mode.grad_enabled, mode.forward_enabled, mode.inference, mode.intercepting),
        (mode.recorder, mode.on_elements),
        list(batching.running.levels),
        bytes(capture._is_recording),
        sys.gettrace(),
        signal.getsignal(signal.SIGINT),
    )


def sweep(prepare, points):
    """``prepare()`` gives a call and a check of what it leaves. Interrupt it at so many points."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job may ignore it
    try:
        before = settings()
        for _ in range(3):  # the first times also fill caches
            call, check = prepare()
            total = pressing(call, 0)
            check()
        step, pressed = -(-total // points), 0
        for at in range(1, total, step):
            call, check = prepare()
            place = pressing(call, at + at * 7919 % step)
            pressed += type(place) is str
            try:
                assert settings() == before
                check()
            except Exception as error:
                error.add_note(f"after Ctrl-C at the {place}")
                raise
        assert pressed > min(points, total) / 4
    finally:
        signal.signal(signal.SIGINT, handler)
