"""A dialect's function as a host's class or factory, with no second copy of its arguments."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from inspect import Parameter
from typing import Any, ClassVar

from xpoptim._util.messages import refuse_unknown
from xpoptim.host import NATIVE, Compensate, Storage


def refuse_residual(compensate: Compensate, reason: str) -> None:
    """Raise unless `compensate` adds nothing to a state that a framework lays out."""
    if compensate not in (None, False):
        raise ValueError(f"compensate must be None or False, found {compensate!r}: {reason}")


class Binder:
    """Checks and names the arguments of a call to `function`."""

    def __init__(self, function: Callable[..., Any], error: type[Exception] = TypeError) -> None:
        self.function, self._error = function, error
        self.signature = inspect.signature(function)

    def arguments(
        self, caller: str, args: Sequence[Any], keywords: Mapping[str, Any], defaults: bool = True
    ) -> dict[str, Any]:
        """Return the arguments by name, with or without the defaults."""
        refuse_unknown(caller, keywords, self.signature.parameters, self._error)
        try:
            call = self.signature.bind(*args, **keywords)
        except TypeError as error:
            raise TypeError(f"{caller}: {error}") from None
        if defaults:
            call.apply_defaults()
        return dict(call.arguments)


class FromDialect:
    """With `dialect=function`, a subclass takes that function's arguments in place of `*args`.

    After them come the options of storage, by keyword and with the defaults of `NATIVE`.
    """

    _dialect: ClassVar[Binder]
    _storage_options: ClassVar[dict[str, Any]] = {"state_dtype": Any, "compensate": Compensate}

    def __init_subclass__(cls, dialect: Callable[..., Any] | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if dialect is None:  # a user's subclass
            return
        cls._dialect, cls.__doc__ = Binder(dialect), cls.__doc__ or dialect.__doc__
        inherited = inspect.unwrap(cls.__init__)

        # Each class needs a function of its own to carry its signature, which hosts inspect.
        @wraps(inherited)
        def __init__(*args: Any, **keywords: Any) -> None:
            inherited(*args, **keywords)

        own = inspect.signature(inherited).parameters.values()
        listed = [p for p in own if p.kind is p.POSITIONAL_OR_KEYWORD]
        listed += cls._dialect.signature.parameters.values()
        for key, kind in cls._storage_options.items():
            default = getattr(NATIVE, key)
            listed.append(Parameter(key, Parameter.KEYWORD_ONLY, default=default, annotation=kind))
        listed += [p for p in own if p.kind is p.KEYWORD_ONLY]
        vars(__init__)["__signature__"] = inspect.Signature(listed)
        cls.__init__ = __init__  # type: ignore[method-assign]

    def _take_storage(self, keywords: dict[str, Any]) -> Storage:
        """Take the options of storage out of a call's keywords, which leaves the dialect's."""
        given = keywords.keys() & self._storage_options
        return NATIVE._replace(**{key: keywords.pop(key) for key in given})

    def _given_arguments(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        return self._dialect.arguments(type(self).__name__, args, keywords)
