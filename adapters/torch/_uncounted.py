"""The classes whose entries have no "step" in torch, although random rounding needs a count."""

from collections import OrderedDict

from torch.optim.optimizer import StateDict

from xpoptim.adapters.torch._base import on_itself, params_in
from xpoptim.adapters.torch._named import Named

_KEY = "rounding_counts"


class Uncounted(Named):
    """Keeps the counts of 16-bit parameters beside `state`.

    They are saved in the `_metadata` of the `state_dict`, as a module's versions are: one more key
    would keep `torch.distributed.checkpoint` from loading a run of torch's own class. Where they
    get lost, the rounding goes on with other bits, and is as right on average.
    """

    _needs_no_count = True
    _pickled = (*Named._pickled, "_aside")

    def state_dict(self) -> StateDict:
        saved, counts = super().state_dict(), self._aside
        if not counts:
            return saved
        params = enumerate(params_in(self.param_groups))
        saved = OrderedDict(saved)
        vars(saved)["_metadata"] = {_KEY: {i: int(counts[x]) for i, x in params if x in counts}}
        return saved

    @on_itself
    def load_state_dict(self, state_dict: StateDict) -> None:
        super().load_state_dict(state_dict)
        saved = getattr(state_dict, "_metadata", {}).get(_KEY, {})
        params = enumerate(params_in(self.param_groups))
        self._aside = {x: saved[i] for i, x in params if i in saved}
        self._view = None
