"""What it takes to put every optimizer behind a framework's own interface.

A `Binding` steps a model's parameters, and a `Group` holds the hyperparameters of some of them.
The adapters are written on these names alone, and `docs/writing-a-host.md` builds one more.
"""

from xpoptim._core.rule import is_made_of_rules
from xpoptim._core.stepper import LossScale, PartOfModelError
from xpoptim._core.windows import WINDOWS
from xpoptim._engine.peers import Peers
from xpoptim._models.contents import with_model
from xpoptim._state.layout import LARGEST as MAX_COUNT
from xpoptim._state.layout import STAMP as SHARED_COUNT
from xpoptim._state.layout import Record, as_count, pack, unpack
from xpoptim._state.meanings import refuse_negative
from xpoptim._state.model import Model
from xpoptim._state.storage import NATIVE, Compensate, Storage
from xpoptim._state.tree import flatten
from xpoptim._targets.job import Mode
from xpoptim.host import arrays
from xpoptim.host._binding import Binding
from xpoptim.host._divided import may_tie_parameters, steps_pieces_alike
from xpoptim.host._group import Group
from xpoptim.host._member import Member
from xpoptim.host._nests import (
    check_patterns,
    check_windows,
    choose_name,
    from_json,
    is_for_model,
    list_windows,
    needs_whole_model,
    rename_state,
    to_json,
    walk,
)
from xpoptim.host._rates import find_reference_rate, rescale_rates
from xpoptim.host._resuming import choose_storage
from xpoptim.host._settings import Setting, map_scalars

__all__ = [
    "MAX_COUNT",
    "NATIVE",
    "SHARED_COUNT",
    "WINDOWS",
    "Binding",
    "Compensate",
    "Group",
    "LossScale",
    "Member",
    "Mode",
    "Model",
    "PartOfModelError",
    "Peers",
    "Record",
    "Setting",
    "Storage",
    "arrays",
    "as_count",
    "check_patterns",
    "check_windows",
    "choose_name",
    "choose_storage",
    "find_reference_rate",
    "flatten",
    "from_json",
    "is_for_model",
    "is_made_of_rules",
    "list_windows",
    "map_scalars",
    "may_tie_parameters",
    "needs_whole_model",
    "pack",
    "refuse_negative",
    "rename_state",
    "rescale_rates",
    "steps_pieces_alike",
    "to_json",
    "unpack",
    "walk",
    "with_model",
]

for _public in (Binding, Group, LossScale, Member, Peers, Record, Setting, Storage, rescale_rates):
    _public.__module__ = __name__  # pickles then name no private path
