"""The base of the asv benchmarks that time one call in its steady state."""

import itertools
import time
import timeit


class SteadyCall:
    """Reports the seconds per call of whatever `build(*params)` returns, once it has compiled.

    asv times a benchmark that has a `setup` one call at a time, which for a microsecond operator
    measures the clock. So a sample is a batch of calls, and the clock is divided by their number.
    """

    number = 1
    warmup_time = 0
    batch_seconds = 0.02

    _params = None
    calls = 1

    def build(self, *params):
        raise NotImplementedError

    def setup(self, *params):
        if params == self._params:  # asv sets up again before every sample
            return
        self._params, self.call = params, self.build(*params)
        self.call()
        once = min(timeit.repeat(self.call, number=1, repeat=3))
        self.calls = max(1, int(self.batch_seconds / max(once, 1e-7)))

    def timer(self):
        return time.perf_counter() / self.calls

    def run_batch(self):
        call = self.call
        for _ in itertools.repeat(None, self.calls):
            call()
