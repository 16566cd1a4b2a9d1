"""An oracle for `for_model`: what a forward pass really does with each parameter."""

from collections import defaultdict

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import xpoptim as xo

PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}
COPIES = {"_to_copy", "clone"}
KEEP_COLUMNS = COPIES | {"add", "mul", "clamp"}


def home(x):
    return x.untyped_storage().data_ptr()


class Watch(TorchDispatchMode):
    """Notes each parameter's uses.

    Attributes:
        summed: The axes along which a product has summed it.
        parts: The sets of its outputs that later operations have read on their own.
    """

    def __init__(self, model):
        super().__init__()
        self.owners = {home(x): (name, x) for name, x in model.named_parameters() if x.ndim > 1}
        self.looked_up, self.convolved = set(), set()
        self.summed, self.parts = defaultdict(set), defaultdict(set)
        self.products = {}  # which keeps each alive, so that no other takes its address

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, kind = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        if op.is_view or kind in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"):
            return result
        tensors = [x for x in tree_leaves(args) if torch.is_tensor(x) and not x.is_sparse]
        for x in (x for x in tensors if home(x) in self.products):
            name, whole = self.products[home(x)]
            self._note_part(name, whole, x)
            is_whole = kind in KEEP_COLUMNS and x.numel() == whole.numel() == result.numel()
            if is_whole and x.is_contiguous() and result.is_contiguous():
                self.products[home(result)] = name, result.view(whole.shape)
        if kind in PRODUCTS:
            for position, axis in zip(PRODUCTS[kind], (-1, -2), strict=True):
                self._note_product(args[position], axis, result)
        elif kind in ("embedding", "_embedding_bag") and home(args[0]) in self.owners:
            self.looked_up.add(self.owners[home(args[0])][0])
        elif kind == "convolution" and home(args[1]) in self.owners:
            self.convolved.add(self.owners[home(args[1])][0])
        return result

    def _note_product(self, x, axis, result):
        if home(x) in self.owners:
            name, param = self.owners[home(x)]
            axes = [i for i in range(param.ndim) if param.stride(i) == x.stride(axis)]
            self.summed[name].update(i for i in axes if param.shape[i] == x.shape[axis])
            if axis == -2:
                self.products[home(result)] = name, result

    def _note_part(self, name, whole, x):
        places = torch.arange(whole.numel()).as_strided(x.shape, x.stride(), x.storage_offset())
        self.parts[name].add(frozenset((places % whole.shape[-1]).unique().tolist()))


def find_faults(model, opt, run, classes, experts=()):
    """List where `opt`, which `for_model` has made with Muon, disagrees with a forward pass.

    Args:
        classes: The numbers of outputs that only a head has.
        experts: Those that only a router has.
    """
    with torch.no_grad(), Watch(model) as seen:
        run()
    faults = []
    for name, param in model.named_parameters():
        member, summed = opt.members[name], seen.summed.get(name, set())
        layout = member if isinstance(getattr(member, "inner", None), xo.Muon) else None
        sizes = [n for axis, n in enumerate(param.shape[-2:], param.ndim - 2) if axis not in summed]
        is_end = name in seen.looked_up or (summed and {*classes, *experts}.intersection(sizes))
        if name in seen.convolved:  # unless it reads an image, or each channel on its own
            is_hidden = param.shape[1] > 4 and len(param) not in (1, *classes)
            if is_hidden and getattr(layout, "outputs", None) != 0:
                faults.append(f"{name} is a hidden convolution, but has {member}")
        elif layout is None:
            if summed and not is_end and min(param.shape[-2:]) > 4:  # or it is a small gate
                faults.append(f"{name} multiplies, but is not hidden")
        elif is_end:
            faults.append(f"{name} is an embedding, a head or a router, but is hidden")
        elif summed and (summed & {layout.outputs, layout.stack} or len(sizes) != 1):
            faults.append(f"{name} is summed along {summed}, but has {layout}")
        elif layout.split and not _follows_parts(layout.split, seen.parts.get(name, ())):
            faults.append(f"{name} is not used in the pieces {layout.split}")
    return faults


def _follows_parts(split, parts):
    """Tell whether whatever was read on its own is made of whole pieces, or lies within one."""
    pieces = [set(x.tolist()) for x in torch.arange(sum(split)).split(split)]
    for part in parts:
        touched = [piece for piece in pieces if piece & part]
        if len(touched) > 1 and not all(piece <= part for piece in touched):
            return False
    return True
