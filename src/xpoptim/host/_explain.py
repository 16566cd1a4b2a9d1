"""The table of the path that each parameter takes."""

from typing import Any, TypeAlias

from xpoptim._compose.layout import Layout
from xpoptim._compose.wrapper import Wrapper

Routes: TypeAlias = dict[str, tuple[Any, tuple[str, str] | None]]
"""Each parameter's rule, and the path that it takes with the reason. Either may be None."""


def table(routes: Routes) -> str:
    rows = []
    for name, (rule, route) in routes.items():
        idle = "frozen" if rule is None else "skipped: its gradient is None"
        path = idle if route is None else ": ".join(route)
        rows.append((name or "(array)", "-" if rule is None else name_rule(rule), path))
    widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
    return "\n".join(f"{name:{widths[0]}}  {rule:{widths[1]}}  {path}" for name, rule, path in rows)


def name_rule(rule: Any) -> str:
    """Name a rule in its wrappers. A `Layout` shows as its axes, after the rule."""
    if isinstance(rule, Layout):
        fields = {key: getattr(rule, key) for key in ("stack", "outputs", "axes", "split")}
        shown = (f"{key}={x}".replace(" ", "") for key, x in fields.items() if x is not None)
        return f"{name_rule(rule.inner)}[{' '.join(shown)}]"
    inner = f"({name_rule(rule.inner)})" if isinstance(rule, Wrapper) else ""
    return type(rule).__name__ + inner
