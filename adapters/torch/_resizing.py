"""Following parameters whose shapes have changed, as `resize_token_embeddings` leaves them."""

import torch
from torch import Tensor

from xpoptim._util.objects import find_instances
from xpoptim.adapters.torch._base import ParamGroup, params_in
from xpoptim.adapters.torch._entries import RESIDUAL, Entry, as_real, make_entry, slot_of_key
from xpoptim.host import Member, Record, Storage

_GET_HEAD = "get_output_embeddings"


def find_successors(
    groups: list[ParamGroup], shapes: dict[Tensor, torch.Size], resized: list[Tensor]
) -> dict[Tensor, Tensor]:
    """Return the new output layer's parameter for each of the old one's.

    transformers resizes a table where it is, but makes a new layer for a head that is not tied to
    it. No optimizer is told, and that head would never be trained again.
    """
    known, found = set(params_in(groups)), {}
    models = [x for x in find_instances(torch.nn.Module) if hasattr(type(x), _GET_HEAD)]
    for model in models:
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


def resize_entry(member: Member, entry: Entry, storage: Storage) -> Entry:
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
