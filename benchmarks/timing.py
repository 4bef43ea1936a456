"""Measure the time spent inside chosen functions of a longer call."""

import functools
import time


class CallTimer:
    """Accumulates in `total_seconds` the duration of every call to the functions that it wraps."""

    def __init__(self):
        self.total_seconds = 0.0

    def wrap_function(self, function):
        @functools.wraps(function)
        def call_with_timer(*args, **kwargs):
            start_time = time.perf_counter()
            result = function(*args, **kwargs)
            self.total_seconds += time.perf_counter() - start_time
            return result

        return call_with_timer
