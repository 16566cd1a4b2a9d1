"""A bounded cache of whatever is worked out from a description of arrays."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from xpoptim._backends import backend_of
from xpoptim._backends.watch import Watch, watch
from xpoptim._typing import Array

T = TypeVar("T")
_WATCHED = 4  # models with the same names that can take turns without being described again


def cached(key: Hashable, arrays: Sequence[Array], make: Callable[[], T]) -> T:
    """Return what `make` gave for this key and arrays like these. No array is kept."""
    latest = _cell(key)
    for fits, value in latest:
        if fits(arrays):
            return value  # type: ignore[no-any-return]
    exact = _cell((key, _describe(arrays)))
    if not exact:
        value = make()
        exact[:] = [(watch(arrays), value)]
    latest[:] = [exact[0], *(other for other in latest if other is not exact[0])][:_WATCHED]
    return exact[0][1]  # type: ignore[no-any-return]


def clear() -> None:
    _cell.cache_clear()


@lru_cache(maxsize=256)
def _cell(key: Hashable) -> list[tuple[Watch, Any]]:
    """Return a key's place in the cache, to be filled from more than the key."""
    return []


def _describe(arrays: Sequence[Array]) -> Hashable:
    owners = tuple(map(backend_of, arrays))
    return owners, *(
        backend.describe([x for x, owner in zip(arrays, owners, strict=True) if owner is backend])
        for backend in dict.fromkeys(owners)
        if backend is not None
    )
