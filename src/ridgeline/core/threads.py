"""One thread for small problems, so that processes side by side do not slow each other.

OpenMP's workers spin while they wait for each other. When another process holds one of their
cores, each of a fit's thousands of small operations waits for a time slice.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, wraps

import torch
from threadpoolctl import ThreadpoolController

MAX_SMALL_RUN_COUNT = 2000  # above this most of a fit's operations outlast a time slice


@lru_cache(1)
def _find_blas_libraries(module_count: int) -> ThreadpoolController:
    """Scan the loaded libraries, again whenever an import may have added one."""
    return ThreadpoolController().select(user_api="blas")


class _SharedLimit:
    """The BLAS limit is process-wide, so the last of several Python threads restores it."""

    def __init__(self) -> None:
        self._lock, self._user_count, self._limits = threading.Lock(), 0, ExitStack()
        self._libraries: ThreadpoolController | None = None

    def __enter__(self) -> None:
        with self._lock:
            self._user_count += 1
            if (libraries := _find_blas_libraries(len(sys.modules))) is not self._libraries:
                self._libraries = libraries
                self._limits.enter_context(libraries.limit(limits=1))

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                self._libraries = None
                self._limits.close()


_BLAS_LIMIT = _SharedLimit()


@contextmanager
def limit_threads(run_count: int) -> Iterator[None]:
    """Use one thread if `run_count` is small, and then restore the caller's settings."""
    if run_count > MAX_SMALL_RUN_COUNT or (thread_count := torch.get_num_threads()) == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        with _BLAS_LIMIT:
            yield
    finally:
        torch.set_num_threads(thread_count)


def limit_threads_by_model[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Run an analysis under `limit_threads` for the run count of its first argument, `model`."""

    @wraps(function)
    def run(*arguments: P.args, **options: P.kwargs) -> R:
        model = arguments[0] if arguments else options.get("model")
        with limit_threads(len(getattr(model, "training_inputs", ()))):
            return function(*arguments, **options)

    return run
