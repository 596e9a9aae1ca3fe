"""Garbage collector settings for the hundreds of Python processes that the tests start, including Flower's.

Collections during imports and at exit would take about a third of each process's start-up and shutdown time.
"""

import atexit
import gc
import sys

gc.set_threshold(50_000)


@atexit.register
def skip_final_collections() -> None:
    if "triton" not in sys.modules:  # torch's optimizers import it, and it prints any uncollected object as a leak.
        gc.freeze()
