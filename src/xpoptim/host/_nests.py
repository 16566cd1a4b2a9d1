"""Questions about a whole optimizer, with all those inside it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

from xpoptim._checkpoint.values import Recipe, decode, encode
from xpoptim._compose.groups import Groups, find_as_given
from xpoptim._compose.patterns import first_matches
from xpoptim._compose.wrappers import Accumulate
from xpoptim._core.optimizer import Optimizer, require_optimizer
from xpoptim._core.rule import is_made_of_rules, is_per_array
from xpoptim._state.layout import pack, unpack
from xpoptim._util.messages import some
from xpoptim._util.typing import State


def walk(opt: Optimizer, kind: Any = Optimizer) -> Iterator[Any]:
    """Yield `opt` and every optimizer inside it, but for those that a function will choose.

    Args:
        kind: Yield only the instances of this class.
    """
    return (member for member in require_optimizer(opt)._walk() if isinstance(member, kind))


def needs_whole_model(opt: Optimizer) -> bool:
    """Tell whether `opt` has a step of its own, as `LBFGS` has, and so a state of any layout."""
    return not is_per_array(require_optimizer(opt))


def is_for_model(opt: Optimizer) -> bool:
    """Tell whether `opt` has in it what `for_model` returns."""
    return find_as_given(require_optimizer(opt)) is not None


def list_windows(opt: Optimizer) -> list[int]:
    """Return the `every` of each `Accumulate` in `opt`, to save beside bare counters."""
    return sorted({member.every for member in walk(opt, Accumulate)})


def check_windows(opt: Optimizer, saved: Iterable[int]) -> None:
    """Raise if counters that were saved under these windows would mean another time to `opt`."""
    old, new = list(map(int, saved)), list_windows(opt)
    if old != new:
        raise ValueError(
            f"the state was saved under Accumulate with every={old}, and would be read with "
            f"every={new}. Load it with the old one, and make the change on the core's state"
        )


def check_patterns(opt: Optimizer, names: Sequence[str], hint: str = "") -> None:
    """Raise for a pattern that matches no name: what it was to freeze would train."""
    for groups in walk(opt, Groups) if names else ():
        for problem in groups._unmatched(names):
            cure = (
                "If it need not match, as for parameters that come later, set require_match=False."
            )
            raise ValueError(
                f"{problem} The names are {some(names)}. {hint} {cure}".replace("  ", " ")
            )


def choose_name(opt: Optimizer, names: Sequence[str]) -> str:
    """Of the names of one tied weight, return the one that the earliest pattern matches."""
    tables = (x.members for x in walk(opt, Groups))
    patterns = tuple(pattern for table in tables if isinstance(table, Mapping) for pattern in table)
    return min(zip(first_matches(patterns, tuple(names)), names, strict=True), key=itemgetter(0))[1]


def rename_state(opt: Optimizer, state: State, names: Mapping[str, str]) -> State:
    """Return the share of a state that belongs to some parameters, under their new names."""
    if is_made_of_rules(opt):
        step, records = unpack(state, wait=True)
        return pack(step, {new: records[old] for old, new in names.items() if old in records})

    def rename(node: Any) -> Any:  # any dict whose keys are all names is taken to be by parameter
        if not isinstance(node, dict):
            return node
        if node.keys() <= names.keys():
            return {names[key]: child for key, child in node.items()}
        return {key: rename(child) for key, child in node.items()}

    return dict(rename(state))


def to_json(opt: Optimizer, name_code: Callable[[Any], str | None] = lambda code: None) -> Any:
    """Return `opt` as JSON data, in which whatever is not built in has only a name.

    Args:
        name_code: May give such an object another name than its own, to know it again by.
    """
    return encode(opt, lambda x: repr(float(x)), name_code)


def from_json(data: Any, find_code: Callable[[str], Any]) -> Optimizer:
    """Invert `to_json`. `find_code` returns the object for a name, or raises."""

    def build(recipe: Recipe) -> Any:
        kind = recipe.built_in()
        return find_code(recipe.name) if kind is None else kind(**recipe.fields)

    return require_optimizer(decode(data, float, build))
