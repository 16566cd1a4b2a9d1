"""Following parameters whose shapes have changed, as `resize_token_embeddings` leaves them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import StateDict

from xpoptim._util.objects import find_instances, list_subclasses
from xpoptim.adapters.torch._base import ParamGroup, on_itself, params_in
from xpoptim.adapters.torch._entries import RESIDUAL, Entry, as_real, make_entry, slot_of_key
from xpoptim.adapters.torch._groups import Grouped
from xpoptim.host import Binding, Member, Record, Storage

TABLES = ("_shapes", "_tied", "_bases", "_aside")
"""The attributes that hold something for each parameter, as `state` does."""

_GET_HEAD = "get_output_embeddings"


class Resizable(Grouped):
    """Brings the state up to date with its parameters' shapes, before anything reads it."""

    _binding: Binding | None
    _shapes: dict[Tensor, torch.Size]  # those for which the entries were made

    def _note_shapes(self, params: list[Tensor]) -> None:
        """Remember the shapes of the parameters that are new."""
        self._shapes = {x: x.shape for x in params if not is_lazy(x)} | self._shapes

    @on_itself
    def _follow_resizes(self) -> bool:
        """Fit the entries to the parameters whose shapes have changed. Return whether any has."""
        groups, shapes = self.param_groups, self._shapes
        resized = [x for x in params_in(groups) if x in shapes and x.shape != shapes[x]]
        if not resized or self._division.pieces(resized):  # FSDP1 flattens and unflattens
            return False
        self._require_training("follow a parameter that was resized")
        successors = _find_successors(groups, shapes, resized)
        for old, new in successors.items():
            self._replace_param(old, new)
        binding, params = self._bind(groups), params_in(groups)
        changed = {*resized, *successors.values()}
        for i, member in enumerate(binding.members(params)):
            if member.param in changed and member.rule and self.state.get(member.param):
                entry = self.state[member.param]
                self.state[member.param] = _resize_entry(member, entry, binding.storage_of(i))
        self._shapes |= {x: x.shape for x in changed}
        self._binding = None
        return True

    def state_dict(self) -> StateDict:
        self._follow_resizes()
        return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        self._follow_resizes()
        super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._follow_resizes()
        return super().__getstate__()

    def eval(self) -> None:
        """Put the weights to evaluate into the parameters. Every process must call this."""
        if self._has_eval_weights():
            self._follow_resizes()
        super().eval()

    def _replace_param(self, old: Tensor, new: Tensor) -> None:
        for group in self.param_groups:
            group["params"][:] = [new if x is old else x for x in group["params"]]
        for table in (self.state, *(getattr(self, name) for name in TABLES)):
            if old in table:
                table[new] = table.pop(old)


def _find_successors(
    groups: list[ParamGroup], shapes: dict[Tensor, torch.Size], resized: list[Tensor]
) -> dict[Tensor, Tensor]:
    """Return the new output layer's parameter for each of the old one's.

    transformers resizes a table where it is, but makes a new layer for a head that is not tied to
    it. No optimizer is told, and that head would never be trained again.
    """
    known, found = set(params_in(groups)), {}
    kinds = (kind for kind in list_subclasses(torch.nn.Module) if hasattr(kind, _GET_HEAD))
    for model in find_instances(kinds):
        head, own = getattr(model, _GET_HEAD)(), set(model.parameters())
        for table in own.intersection(resized) if head is not None else ():
            for new in set(head.parameters()) - known:
                shape = (shapes[table][0], *new.shape[1:])
                olds = [x for x in known - own if x.shape == shape]
                if len(olds) > 1:
                    raise ValueError(
                        "the model has a new output layer, and the optimizer has several that it "
                        "may replace: put it in the old one's place in optimizer.param_groups"
                    )
                found.update(dict.fromkeys(olds, new))
    return found


def _resize_entry(member: Member, entry: Entry, storage: Storage) -> Entry:
    """Return the entry for the parameter's present shape. What is no slot stays as it is."""
    wanted = member.slots()
    own = {key for key in entry if slot_of_key(key).rpartition("-")[0] in wanted}
    own |= {key for key in entry if slot_of_key(key) in wanted and entry[key] is not None}
    slots = {slot_of_key(key): entry[key] for key in own}
    old = Record(int(entry.get("step", 1)), slots, entry.get(RESIDUAL)).map(as_real)
    new = member.resize(storage, old)
    kept = {key: x for key, x in entry.items() if key not in own and key != RESIDUAL}
    if "step" in kept and not new.updates:
        kept["step"] = torch.zeros(())
    return kept | make_entry(new, member.param)
