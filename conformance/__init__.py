"""Proof that an optimizer is the same everywhere. `xpoptim conformance` runs the whole matrix."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from xpoptim._core.optimizer import Optimizer
from xpoptim._util.messages import type_name

# The recorders import this package too, and need none of the suite. So functions import it.
if TYPE_CHECKING:
    from xpoptim.conformance._foreign.identify import Identity
    from xpoptim.conformance._results import Report

__all__ = ["check", "identify"]


def check(
    opt: Any, *, backends: Iterable[str] | None = None, like: str | None = None, **arguments: Any
) -> None:
    """Raise `AssertionError`, with a report, unless `opt` conforms.

    A subclass of a built-in rule must also reproduce the recordings of that rule. What was left
    out, or is worth knowing though it passed, is printed.

    Args:
        opt: An xpoptim optimizer, which is tested with the arguments that it has. With `like`,
            anything that `identify` takes.
        backends: Names as for `xpoptim conformance --backend`, each of which must be installed.
            The default is every backend that is.
        like: A framework's optimizer, such as "torch.Adam". Its recordings are then replayed
            through `opt`, in that one's own library, and at least one must apply.
        **arguments: With `like`, these go to `opt` in place of its defaults.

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
    from xpoptim.conformance import _text

    if like is None:
        name, report = _run_suite(opt, backends, arguments)
    else:
        name, report = _run_like(opt, backends, like, arguments)
    lines = _text.omissions(report) if like else _text.notes(report)
    notes = "".join(f"\n{line}" for line in lines)
    if not report.passed:
        raise AssertionError(f"{name} does not conform: {_text.plain(report)}{notes}")
    if notes:
        print(f"{name}: {report.summary}{notes}")


def _run_suite(
    opt: Any, backends: Iterable[str] | None, arguments: dict[str, Any]
) -> tuple[str, "Report"]:
    from xpoptim.conformance import _backends, _runner, _subjects

    if not isinstance(opt, Optimizer):
        is_class = isinstance(opt, type)
        found = f"the class {opt.__name__}: pass an instance" if is_class else type_name(opt)
        hint = 'For another library\'s, say which it should equal, as in like="torch.Adam"'
        raise TypeError(f"check needs an optimizer, found {found}. {hint}")
    if arguments:
        raise TypeError(f"check takes {', '.join(arguments)} only together with like")
    asked = [backends] if isinstance(backends, str) else list(backends or ())
    if backends is not None and not (asked and all(isinstance(name, str) for name in asked)):
        raise ValueError(f"backends must be one name or more, found {backends!r}")
    subject = _subjects.describe(opt)
    installed = () if asked else (*_backends.USUAL, "dask")
    return subject.name, _runner.run(_runner.Selection([subject], asked, installed))


def _run_like(
    opt: Any, backends: Iterable[str] | None, like: str, arguments: dict[str, Any]
) -> tuple[str, "Report"]:
    from xpoptim.conformance._foreign import like as replays
    from xpoptim.conformance._foreign.subject import Foreign

    if not isinstance(like, str):
        raise TypeError(f'like must be a name such as "torch.Adam", found {type_name(like)}')
    subject = Foreign.of(opt, arguments)
    subject.require_backends([backends] if isinstance(backends, str) else backends or ())
    return subject.name, replays.run([subject], like)


def identify(subject: Any, /, **arguments: Any) -> "Identity":
    """Find the rule, switches and values that give another optimizer's numbers.

    Args:
        subject: A torch, Keras, MLX or Paddle optimizer class, an optax factory, a class with
            `apply_gradients`, or an xpoptim optimizer.
        **arguments: These go to the subject.

    Returns:
        An object whose `opt` reproduces the subject, or is None if no rule does. `nearest` is then
        the nearest, `error` its error, and `step` the first that differs. `str` gives the report.

    Raises:
        TypeError, ValueError: If the subject is no optimizer, or takes no step.

    >>> class Descent:
    ...     def __init__(self, lr):
    ...         self.lr = lr
    ...
    ...     def apply_gradients(self, pairs):
    ...         for grad, weight in pairs:
    ...             weight -= self.lr * grad
    >>> identify(Descent, lr=0.5).opt
    SGD(lr=0.5)
    """
    from xpoptim.conformance._foreign import identify as search
    from xpoptim.conformance._foreign.subject import Foreign

    return search.identify(Foreign.of(subject, arguments))
