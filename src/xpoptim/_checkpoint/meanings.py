"""Whether another optimizer can go on from a file's state. A file says which rule made that."""

from collections.abc import Mapping
from typing import Any

from xpoptim._checkpoint import values
from xpoptim._core.optimizer import Optimizer
from xpoptim._core.rule import Rule, innermost_rules, rules_of, slots_of
from xpoptim._rules.meanings import meaning_of
from xpoptim._util.messages import parameter
from xpoptim._util.typing import Array


class _Custom(Rule):
    """Stands for a rule that is code. The `Layout` around it is in the file."""


def find_saved_rules(data: Any, params: Mapping[str, Array]) -> dict[str, Rule]:
    """Return each parameter's rule under the saved optimizer, or none if only code could say."""

    def build(call: values.Recipe) -> Any:
        kind = call.built_in()
        if kind is not None and issubclass(kind, Optimizer):
            return kind(**call.fields)
        return _Custom() if call.kind == "code" and call.fields else _unknown

    try:
        opt = values.decode(data, lambda key: _unknown, build)
        rules = rules_of(opt, params) if isinstance(opt, Optimizer) else None
    except (TypeError, ValueError):  # it holds a selector, or a newer field
        return {}
    return rules or {}


def _unknown(*args: Any) -> Any:
    """Stand for a schedule, an array or code. No meaning depends on the value of a scalar."""
    raise TypeError("the file does not hold this")


def explain_misreading(
    saved: Mapping[str, Rule], rules: Mapping[str, Rule], params: Mapping[str, Array]
) -> str:
    """Say which slot of the `saved` rules one of `rules` would take for something else, if any."""
    for name in (name for name in rules if name in saved):
        old = innermost_rules(saved[name])[0]
        for new in innermost_rules(rules[name]):
            for slot in slots_of(new, name, params[name]).slots:
                was, would_be = meaning_of(old, slot), meaning_of(new, slot)
                if None not in (was, would_be) and was != would_be:
                    return (
                        f"slot {slot!r} of {parameter(name)} is {was} under the saved "
                        f"{type(old).__name__}, and would be read as {would_be}. Load the weights "
                        "with the saved optimizer, and start a new state with opt.init(params)"
                    )
    return ""
