"""An optimizer that has only a share of the model: under ZeRO or FSDP, or in a pipeline's stage."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

import xpoptim as xo
from xpoptim import host
from xpoptim._compat import torch_distributed as private
from xpoptim._util.messages import parameter, type_name
from xpoptim.adapters.torch._base import (
    _SWAPPED,
    _TRAINING,
    Base,
    ParamGroup,
    names_in,
    on_itself,
    params_in,
)
from xpoptim.adapters.torch._entries import RESIDUAL, admit_entry
from xpoptim.host import Binding, Member, Peers, Storage

_USE_FSDP2 = "Shard the model with fully_shard (FSDP2), whose parameters keep their shapes"
_LEFT_BEHIND = "left behind"  # stands for a process group, which cannot be pickled


class Division:
    """How the model is divided among processes. Every optimizer has one.

    Attributes:
        zero: Returns the `ZeroRedundancyOptimizer` that holds the optimizer, if one does.
        stages: The process group that the user has given `share_with`.
        replicas: The one given to `split_work`.
    """

    def __init__(self, zero: Any = None, stages: Any = None) -> None:
        self.zero: Callable[[], Any] = weakref.ref(zero) if zero else lambda: None
        self.stages = stages
        self.replicas: Any = None
        self._pieces: dict[Tensor, private.Piece | None] = {}
        self._peers: dict[tuple[Any, ...], Peers] = {}

    def pieces(self, params: Sequence[Tensor]) -> dict[Tensor, private.Piece]:
        """Return those that are flat pieces of FSDP1's, which may come after the optimizer."""
        flattened = list(filter(private.is_flattened, params))
        if not self._pieces.keys() >= set(flattened):
            self._pieces |= private.find_pieces(flattened)
        return {x: piece for x in flattened if (piece := self._pieces[x])}

    def outline(self, param: Tensor) -> Tensor:
        """Return a tensor by which to choose a rule: one with the shape of the whole parameter."""
        piece = self._pieces.get(param)
        if piece is None or piece.shape is None:
            return param
        whole = torch.empty((), dtype=param.dtype, device=param.device).expand(piece.shape)
        return whole.requires_grad_(param.requires_grad)

    def outlines(self, params: Sequence[Tensor]) -> list[Tensor]:
        self.pieces(params)
        return list(map(self.outline, params))

    def peers(self, opt: xo.Optimizer, params: Sequence[Tensor]) -> Peers | None:
        """Return the processes that have the rest of the model, unless a step needs none."""
        groups = [] if self.stages is None else [self.stages]
        if self.stages is _LEFT_BEHIND:
            raise RuntimeError(
                "this optimizer was copied or unpickled without its process_group: "
                "call optimizer.share_with(process_group) again"
            )
        cuts = {cut.process_group for x, cut in self.pieces(params).items() if x.requires_grad}
        if zero := self.zero():
            cuts.add(zero.process_group)
        if cuts and host.may_tie_parameters(opt):
            groups += cuts
        if not groups:
            return None
        # One object for the whole run: a process may bind anew where the others do not.
        return self._peers.setdefault(tuple(groups), Peers(partial(_gather, groups), self.outline))


def _check_group(process_group: Any) -> None:
    if not isinstance(process_group, dist.ProcessGroup):
        found = type_name(process_group)
        raise TypeError(f"process_group must be a ProcessGroup of this process, found {found}")


def _gather(groups: Sequence[Any], message: Any) -> list[Any]:
    """Return the message of each process of a grid, given this one's group along each axis."""
    messages = [message]
    for group in groups:
        replies: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(replies, messages, group)
        messages = [x for reply in replies for x in reply]
    return messages


class Divisible(Base):
    """Gives one process's result however the model is divided, or else refuses to step."""

    _source: xo.Optimizer
    _storage: Storage
    _division: Division
    _lineup: Sequence[Any]

    def __init__(self, params: ParamsT, defaults: ParamGroup) -> None:
        zero = private.find_zero()
        self._division = Division(zero)
        # A factory of the user's may have regrouped the parameters. Those groups then stay.
        is_local = zero is not None and params is private.own_groups(zero)
        # Rules are chosen, and groups split, for the whole model, so that all processes agree.
        super().__init__([dict(x) for x in zero.param_groups] if is_local else params, defaults)
        self._check_division()
        if is_local:
            self._divide_groups(zero)
            vars(zero).update(eval=self.eval, train=self.train, add_param_group=self._add_to_zero)
            zero.register_load_state_dict_post_hook(self._follow_zero)

    @property
    def _counted(self) -> bool:
        raise NotImplementedError

    def _members(self, groups: list[ParamGroup]) -> list[Member]:
        raise NotImplementedError

    @on_itself
    def share_with(self, process_group: Any) -> None:
        """Have `Clipped`, Prodigy and any `model_sum` span the optimizers of these processes.

        Args:
            process_group: Has one process of each stage of a pipeline. All must step together.
        """
        _check_group(process_group)
        self._refuse_whole_model("the stages of a pipeline")
        self._division.stages, self._lineup = process_group, ()

    @on_itself
    def split_work(self, process_group: Any) -> None:
        """Have each matrix of Muon, SOAP and the like computed by one process, for all.

        Args:
            process_group: That of `DistributedDataParallel`: its processes have the same
                parameters and gradients. All must step together.
        """
        _check_group(process_group)
        if self._division.zero() or self._division.pieces(params_in(self.param_groups)):
            raise ValueError(
                "split_work is for processes that each step the whole model. ZeRO and FSDP have "
                "divided the work already"
            )
        self._division.replicas, self._lineup = process_group, ()

    def __getstate__(self) -> dict[str, Any]:
        has_stages = self._division.stages is not None
        return super().__getstate__() | ({"_had_stages": True} if has_stages else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        stages = _LEFT_BEHIND if state.pop("_had_stages", False) else None
        vars(self).setdefault("_division", Division(stages=stages))
        super().__setstate__(state)  # loading a state_dict comes through here too

    # What cannot be made right

    def _refuse_whole_model(self, divider: str) -> None:
        if host.needs_whole_model(self._source):
            raise ValueError(
                f"{type(self._source).__name__} needs the whole model in one process, and cannot "
                f"be divided among {divider}: use DistributedDataParallel alone"
            )

    def _check_stages(self, binding: Binding, params: list[Tensor]) -> None:
        """Refuse to take a stage for the model. To wait unasked for the others might hang."""
        shared = self._division.stages
        if not (dist.is_available() and dist.is_initialized()) or (shared and shared.size() == 1):
            return
        if not (tie := binding.find_tie(params)) or not (stages := private.list_stages(params)):
            return
        self._refuse_whole_model("the stages of a pipeline")
        if shared is None or any(stage.isdisjoint(params) for stage in stages):
            raise ValueError(
                f"{tie} needs the gradients of the whole model, and this optimizer has part of a "
                "pipeline. In each process, make one optimizer for all its stages, and call "
                "optimizer.share_with(stage.group or torch.distributed.group.WORLD)"
            )

    def _check_division(self) -> None:
        params = params_in(self.param_groups)
        pieces = self._division.pieces(params)
        if pieces or self._division.zero():
            self._refuse_whole_model("the processes of ZeRO or FSDP")
        if not pieces:
            return
        if host.Group(self._source).is_guarded:
            raise ValueError(f"FSDP1 cannot save the history that Guarded keeps. {_USE_FSDP2}")
        trained = [x for x in self._members(self.param_groups) if x.rule and x.param.requires_grad]
        has_shapes = all(piece.shape is not None for piece in pieces.values())
        if not has_shapes and any(getattr(x, "by_ndim", None) for x in host.walk(self._source)):
            raise ValueError(
                "by_ndim cannot tell apart the parameters in a FlatParameter: give "
                "FullyShardedDataParallel use_orig_params=True"
            )
        homes = {pieces[x.param].process_group if x.param in pieces else None for x in trained}
        for name, param, rule in trained:
            if len(homes) > 1 and param not in pieces and host.may_tie_parameters(self._source):
                raise ValueError(
                    f"FullyShardedDataParallel has not sharded {parameter(name)}, so a norm or a "
                    f"sum over the model would count it in every process. {_USE_FSDP2}"
                )
            whole = Member(name, self._division.outline(param), rule)
            if param in pieces and not host.steps_pieces_alike(whole):
                raise ValueError(
                    f"{rule!r} needs all of {parameter(name)}, but FullyShardedDataParallel "
                    f"leaves each process a flat piece. {_USE_FSDP2}, or use an elementwise rule"
                )
        if len(homes - {None}) > 1 and host.may_tie_parameters(self._source):
            raise ValueError(
                "FullyShardedDataParallel has sharded the parameters over several process groups, "
                f"which no norm or sum over the model can span. {_USE_FSDP2}"
            )

    # ZeRO has the groups of the whole model. This optimizer has the same, with fewer parameters.

    def _whole_groups(self) -> list[ParamGroup]:
        zero = self._division.zero()
        is_divided = zero is not None and "add_param_group" in vars(zero)
        return zero.param_groups if is_divided else self.param_groups

    def _whole_params(self, entries: ParamGroup) -> list[Tensor]:
        """Return the parameters that one of the groups has in all processes together."""
        pairs = zip(self.param_groups, self._whole_groups(), strict=False)
        return next((whole["params"] for own, whole in pairs if own is entries), [])

    def _divide_groups(self, zero: Any) -> None:
        whole = self.param_groups
        names = dict(zip(params_in(whole), names_in(whole), strict=True))
        private.regroup(zero, whole)
        # Random rounding goes by name, so a parameter keeps the one that it has in one process.
        self.param_groups = [
            group | {"param_names": [names[x] for x in group["params"]]}
            for group in private.own_groups(zero)
        ]

    def _add_to_zero(self, param_group: ParamGroup) -> None:
        zero, own = self._division.zero(), self.param_groups
        self.param_groups = zero.param_groups
        try:
            self.add_param_group(param_group)
        except BaseException:
            self.param_groups = own
            raise
        self._divide_groups(zero)

    def _follow_zero(self, zero: Any) -> None:
        """ZeRO loads by writing into `state`. If one share is in eval mode, all are."""
        self.__setstate__({})
        if self._has_eval_weights():
            self._evaluating = any(_gather([zero.process_group], self._evaluating))

    # Every copy of the weights must follow a swap.

    def eval(self) -> None:
        """Put the weights to evaluate into the parameters. Every process must call this."""
        self._swap_weights(super().eval, not self._evaluating and self._has_eval_weights())

    def train(self) -> None:
        """Undo `eval`. Every process must call this."""
        self._swap_weights(super().train, self._evaluating)

    def _swap_weights(self, swap: Callable[[], None], changes_mode: bool) -> None:
        if changes_mode:
            params = params_in(self.param_groups)
            private.free_flat_copies(list(self._division.pieces(params).values()))
            private.free_fsdp2_copies(params)
        swap()
        if changes_mode and (zero := self._division.zero()):
            private.broadcast_params(zero)

    # FSDP1 gathers a state only if its tensors are like their parameters, and of one dtype.

    def state_dict(self) -> StateDict:
        saved, groups = super().state_dict(), self.param_groups
        if not self._division.pieces(params_in(groups)):
            return saved
        # One process's groups are saved for all, and another may have fewer pieces to swap.
        swapped = [group for group in saved["param_groups"] if group.get(_SWAPPED)]
        for position, group in enumerate(swapped):
            group[_SWAPPED] = int(position == 0)
        members = self._members(groups)
        if len(dtypes := self._stored_dtypes(members)) < 2 and torch.int8 not in dtypes:
            return saved
        wide = torch.float64 if torch.float64 in dtypes else torch.float32
        for i, member in zip(params_in(saved["param_groups"]), members, strict=True):
            if entry := saved["state"].get(i):
                storage = Storage(wide, compensate=RESIDUAL in entry)
                entry = admit_entry(member, entry, storage, self._counted)
                saved["state"][i] = entry
                if _TRAINING in entry:
                    entry[_TRAINING] = entry[_TRAINING].to(wide)
        return saved

    def _stored_dtypes(self, members: list[Member]) -> set[torch.dtype]:
        """Return those that a large piece would get, so that every process has the same answer."""
        homes = [group for group in self.param_groups for _ in group["params"]]
        pairs = zip(members, homes, strict=True)
        kinds = {(id(group), x.param.dtype): (x.rule, group) for x, group in pairs if x.rule}
        arrays = []
        for (_, dtype), (rule, group) in kinds.items():
            own = {key: group[key] for key in ("state_dtype", "compensate") if key in group}
            piece = torch.zeros(1 << 14, dtype=dtype)
            record = Member("", piece, rule).complete(self._storage._replace(**own))
            arrays += [*record.slots.values(), record.residual, piece if self._evaluating else None]
        return {x.dtype for x in arrays if x is not None and x.ndim}
