"""Proof that an optimizer is the same everywhere. `xpoptim conformance` runs the whole matrix."""

from collections.abc import Iterable

from xpoptim._core.optimizer import Optimizer
from xpoptim._util.messages import type_name

__all__ = ["check"]


def check(opt: Optimizer, *, backends: Iterable[str] | None = None) -> None:
    """Raise `AssertionError`, with a report, unless `opt` conforms.

    A subclass of a built-in rule must also reproduce the recordings of that rule.

    Args:
        opt: Any optimizer. It is tested with the arguments that it has.
        backends: Names as for `xpoptim conformance --backend`, each of which must be installed.
            The default is every backend that is.

    >>> import xpoptim as xo
    >>> class Idle(xo.Rule):
    ...     def update(self, xp, param, grad, t):
    ...         return 0 * grad, {}
    >>> check(Idle(), backends=["numpy"])  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    AssertionError: Idle does not conform: ...
      step 1, parameter 'weight': did not move in 4 steps...
    """
    __tracebackhide__ = True  # pytest then shows the report and not this function
    # The recorders import this package too, and need none of the suite.
    from xpoptim.conformance import _backends, _runner, _subjects, _text

    if not isinstance(opt, Optimizer):
        is_class = isinstance(opt, type)
        found = f"the class {opt.__name__}: pass an instance" if is_class else type_name(opt)
        raise TypeError(f"check needs an optimizer, found {found}")
    asked = [backends] if isinstance(backends, str) else list(backends or ())
    if backends is not None and not (asked and all(isinstance(name, str) for name in asked)):
        raise ValueError(f"backends must be one name or more, found {backends!r}")
    subject = _subjects.describe(opt)
    installed = () if asked else (*_backends.USUAL, "dask")
    report = _runner.run(_runner.Selection([subject], asked, installed))
    if not report.passed:
        raise AssertionError(f"{subject.name} does not conform: {_text.plain(report)}")
