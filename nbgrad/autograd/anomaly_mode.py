"""Find the forward line behind a NaN gradient, or behind any error in a backward pass."""

from nbgrad.graph.anomaly import Settings
from nbgrad.graph.plans import clear_plans


def _configure(enabled: bool, check_nan: bool) -> tuple[bool, bool]:
    before = Settings.enabled, Settings.checks_nan
    Settings.enabled, Settings.checks_nan = bool(enabled), bool(check_nan)
    if Settings.enabled != before[0]:
        clear_plans()
    return before


class set_detect_anomaly:
    """Turn anomaly detection on or off: at once if simply called, or for a block."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._before = _configure(mode, check_nan)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _configure(*self._before)


class detect_anomaly:
    """A block in which a backward pass raises at the first NaN, naming the forward line.

    It is slow.
    """

    def __init__(self, check_nan: bool = True) -> None:
        self.check_nan = check_nan

    def __enter__(self) -> None:
        self._before = _configure(True, self.check_nan)

    def __exit__(self, *exception: object) -> None:
        _configure(*self._before)


def is_anomaly_enabled() -> bool:
    return Settings.enabled
