"""Running one sweep on several threads."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

from xpoptim._backends import Threads

# The fewest elements that pay for one more thread. Waking a Python thread takes tens of
# microseconds; an OpenMP worker is usually spinning already.
_PER_PYTHON_THREAD = 1 << 18
_PER_OPENMP_THREAD = 1 << 15
SERIAL_BELOW = 2 * _PER_OPENMP_THREAD


def _new_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="xpoptim")  # starts no thread yet


_pool = _new_pool()
_forked = False


def _after_fork() -> None:
    """Forget the parent's threads: ours are gone, and its OpenMP pool would never answer."""
    global _pool, _forked
    _pool, _forked = _new_pool(), True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def available() -> int:
    """Count the threads that the CPU affinity and OMP_NUM_THREADS allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores or 1, int(asked)) if asked.isdecimal() and int(asked) else cores or 1


def spread(sweep: Callable[[], None], address: int, job: int, size: int, library: Threads) -> None:
    """Run a sweep over `size` elements on as many threads as pay off.

    Args:
        sweep: Calls the kernel, and owns all the memory that it touches.
        address: The same kernel as a C function, for OpenMP to call with `job`.
    """
    limit = library.limit or available()
    if library.openmp is not None and not _forked:
        library.openmp(address, job, max(1, min(limit, size // _PER_OPENMP_THREAD)), 0)
        return
    helpers: list[Future[None]] = []
    try:
        with suppress(RuntimeError):  # no thread can start, as at exit: do it all here
            for _ in range(min(limit, size // _PER_PYTHON_THREAD) - 1):
                helpers.append(_pool.submit(sweep))
        sweep()
    finally:
        wait([helper for helper in helpers if not helper.cancel()])
