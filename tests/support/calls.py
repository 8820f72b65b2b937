"""Work counted in function calls, which unlike time is the same on every run."""

import gc
import sys


def count_calls(function):
    calls = []
    # A garbage collection would add the calls of finalizers, and of Hypothesis's callback.
    gc.disable()
    sys.setprofile(lambda frame, event, _: calls.append(event.endswith("call")))
    try:
        function()
    finally:
        sys.setprofile(None)
        gc.enable()
    return sum(calls)
