"""Running one sweep on several threads."""

import concurrent.futures
import os
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

from xpoptim._backends import Threads
from xpoptim._util.process import is_fork

# The fewest elements that pay for one more thread. Waking a Python thread takes tens of
# microseconds; an OpenMP worker is usually spinning already.
_PER_PYTHON_THREAD = 1 << 18
_PER_OPENMP_THREAD = 1 << 15
SERIAL_BELOW = 2 * _PER_OPENMP_THREAD


@lru_cache(maxsize=1)
def _pool(pid: int) -> concurrent.futures.Executor:
    """Return this process's pool: a fork cannot use its parent's."""
    return concurrent.futures.ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="xpoptim")


def available() -> int:
    """Count the threads that the CPU affinity and OMP_NUM_THREADS allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores or 1, int(asked)) if asked.isdecimal() and int(asked) else cores or 1


def spread(sweep: Callable[[], None], address: int, job: int, size: int, library: Threads) -> None:
    """Run a sweep over `size` elements on OpenMP's team, or on as many threads as pay off.

    Args:
        sweep: Calls the kernel, and owns all the memory that it touches.
        address: The same kernel as a C function, for OpenMP to call with `job`.
    """
    limit = library.limit or available()
    if library.openmp is not None and not is_fork():  # a parent's OpenMP pool would never answer
        # Always the whole team: libgomp ends the workers that a smaller one leaves out, and the
        # library's next operation has to start them again.
        library.openmp(address, job, limit, 0)
        return
    helpers: list[concurrent.futures.Future[None]] = []
    try:
        with suppress(RuntimeError):  # no thread can start, as at exit: do it all here
            for _ in range(min(limit, size // _PER_PYTHON_THREAD) - 1):
                helpers.append(_pool(os.getpid()).submit(sweep))
        sweep()
    finally:
        concurrent.futures.wait([helper for helper in helpers if not helper.cancel()])
