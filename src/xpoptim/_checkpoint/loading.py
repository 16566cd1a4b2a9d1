"""From a file to a run."""

import os
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from xpoptim._checkpoint import meanings, values
from xpoptim._checkpoint.arguments import Permute, Rename, find_new_names, find_skipped
from xpoptim._checkpoint.container import Reader
from xpoptim._checkpoint.deriving import Side
from xpoptim._checkpoint.errors import MisfitError
from xpoptim._checkpoint.following import Course, find_course
from xpoptim._checkpoint.images import Flattened
from xpoptim._checkpoint.manifest import Manifest
from xpoptim._checkpoint.matching import Move, match
from xpoptim._checkpoint.moving import Held, read_as_is, read_moved
from xpoptim._checkpoint.placing import Placer, check_dtype, find_spec
from xpoptim._checkpoint.rebuilding import Rebuilder
from xpoptim._checkpoint.regrouping import freeze, reassign
from xpoptim._checkpoint.saving import arrays_of, list_untrained, misfit
from xpoptim._core.optimizer import Optimizer
from xpoptim._core.rule import Rule, is_made_of_rules, rules_of, slots_of
from xpoptim._models.contents import guess_forms, read_contents
from xpoptim._models.forms import Form
from xpoptim._state.layout import pack
from xpoptim._util.dtypes import make_blank
from xpoptim._util.messages import type_name
from xpoptim._util.typing import Array, State, Tree


def load(
    path: str | os.PathLike[str],
    *,
    like: Any = None,
    opt: Optimizer | None = None,
    rename: Rename | None = None,
    permute: Permute | None = None,
    flattened: Flattened | None = None,
    skip: str | Sequence[str] = (),
) -> tuple[Optimizer, Tree, State]:
    """Read what `save` wrote and return `(opt, params, state)`. No code from the file is run.

    Args:
        like: A torch, Keras, Flax NNX or MLX model, or a tree of parameters. It gives the names,
            the layouts, the backend, the devices and the sharding, and is not changed. For a model,
            `params` has its buffers too, in the tree that its framework loads. Without it, `params`
            is a dict of NumPy arrays by name.
        opt: The optimizer to go on with, in place of the saved one. It is needed if that one held
            code: a custom rule, or a function as a schedule or a selector.
        rename: New names for saved arrays or whole layers, or a function that returns an array's
            new name, or None to keep it.
        permute: Orders of axes, as for `permute_dims`, by new name. Slots follow their parameter.
        flattened: By layer, the (channels, height, width) of the flattened image that it reads, or
            None. It is asked for where one model has its channels first and the other last.
        skip: Patterns for buffers that only one model has. The file's stay behind, and those of
            `like` stay as they are.

    Raises:
        ValueError: If the file is damaged, foreign or too new, if it does not fit `like` or `opt`,
            or if a dtype would have to be narrowed.

    >>> import tempfile, numpy as np, xpoptim as xo
    >>> opt, params = xo.Adam(0.1), {"weight": np.ones((3, 2))}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = f"{folder}/run.safetensors"
    ...     xo.save(path, opt, params, opt.init(params))
    ...     opt, params, state = xo.load(path, rename={"weight": "w"}, permute={"w": (1, 0)})
    >>> opt, state["slots"]["w"]["exp_avg"].shape
    (Adam(lr=0.1), (2, 3))
    """
    if not isinstance(opt, Optimizer | None):
        raise TypeError(f"opt must be an optimizer, found {type_name(opt)}")
    tree, forms = read_contents(like)
    templates = None if like is None else arrays_of(tree, "like")
    with Path(path).open("rb") as file:
        reader = Reader(file)
        try:
            loader = _Loader(reader, templates, forms)
            rebuild = Rebuilder(reader, loader.manifest.optimizer) if opt is None else None
            loader.plan_moves(rename, permute, flattened, skip)
            opt = loader.plan_rules(opt, rebuild)
            params, state = loader.read_run()
            reader.verify_rest()
            opt = loader.finish(opt, params, state, is_given=rebuild is None)
        except MisfitError as error:
            raise reader.error(str(error)) from None
    return opt, params if like is None else tree.updated(params), state


class _Loader:
    """The stages of `load`, in their order. All that can be is refused before an array is read."""

    def __init__(
        self, reader: Reader, templates: dict[str, Array] | None, forms: dict[str, Form] | None
    ) -> None:
        self._reader, self._templates, self._forms = reader, templates, forms
        self.manifest = Manifest.read(reader)
        entries = self.manifest.parameters
        self._stored = {
            n: reader.tensors[x.value] for n, x in entries.items() if x.value is not None
        }
        with reader.parsing():  # the arrays that the rules are chosen by
            self._blanks = {n: make_blank(x.shape, x.dtype) for n, x in self._stored.items()}
        self._stateful = {name for name, entry in entries.items() if entry.slots is not None}
        self._buffers = list_untrained(self.manifest.forms, self._stateful)
        saved = self.manifest.forms or {}
        self._frozen = {name for name in self._buffers if saved[name].use == "frozen"}
        self._is_derived = templates is not None and bool(forms or self.manifest.forms)

    def plan_moves(
        self,
        rename: Rename | None,
        permute: Permute | None,
        flattened: Flattened | None,
        skip: str | Sequence[str],
    ) -> None:
        self._names = find_new_names(
            list({**self.manifest.parameters, **(self.manifest.forms or {})}), rename
        )
        saved = self._make_side(self._blanks, self.manifest.forms, self.manifest.guesses)
        like = None if self._templates is None else self._make_side(self._templates, self._forms)
        # Whatever has no state counts as a buffer of the file. A plain tree may have them anywhere.
        buffers = [name for name in self._stored if name not in self._stateful]
        if like is not None:
            buffers += [n for n, x in like.forms.items() if x.use != "trained" or not like.is_known]
        skipped = find_skipped(buffers, skip)
        saved = saved.without({name for name in skipped if name not in self._stateful})
        like = like and like.without(skipped)
        self._moves = match(saved, like, self._names, permute, flattened)
        links = [link for move in self._moves for link in move]
        self._sources = {link.new: link.old for link in reversed(links)}
        for link in links if self._templates is not None else ():
            check_dtype(link.new, self._stored[link.old].dtype, (self._templates or {})[link.new])
        is_unmoved = all(link.old == link.new and link.turn.is_idle for link in links)
        others = (self._reader.tensors[key] for key in values.contents(self.manifest.other)[0])
        if not is_unmoved and any(x.shape for x in others):  # a kept norm has no axes to follow
            raise MisfitError("has arrays in its state that rename and permute cannot follow")

    def _make_side(
        self,
        arrays: Mapping[str, Array],
        forms: dict[str, Form] | None,
        guesses: dict[str, Form] | None = None,
    ) -> Side:
        is_guessed = self._is_derived and not forms and arrays
        guessed = (guesses or guess_forms(arrays)) if is_guessed else {}
        found = {}
        for name, x in arrays.items():
            form, shape = (forms or guessed).get(name), find_spec(x)[1]
            if form is None or form.shape != shape:  # a random key is stored as its data
                plain = Form.plain(shape, (name,))
                form = plain if form is None else form._replace(shape=shape, axes=plain.axes)
            found[name] = form
        found |= {name: form for name, form in (forms or {}).items() if form.tied_to in found}
        return Side(found, bool(forms))

    def plan_rules(self, opt: Optimizer | None, rebuild: Rebuilder | None) -> Optimizer:
        """Return the optimizer that takes the saved one's steps on the moved parameters."""
        saved = None if rebuild is None else rebuild({})
        opt = opt if rebuild is None else rebuild(self._sources)
        assert opt is not None
        trained = self._blanks.keys() - self._buffers
        self._trained = [new for new, old in self._sources.items() if old in trained]
        if self._frozen:
            # They may train again, and must then have their rules. But those need not exist.
            with suppress(ValueError, MisfitError):
                return self._follow_rules(opt, saved, trained | self._frozen)
        return self._follow_rules(opt, saved, trained)

    def _follow_rules(self, opt: Optimizer, saved: Optimizer | None, names: Set[str]) -> Optimizer:
        old = {name: x for name, x in self._blanks.items() if name in names}
        new = {}
        for link in (link for move in self._moves for link in move if link.old in old):
            blank = make_blank(link.turn.new, self._stored[link.old].dtype)
            new[link.new] = (self._templates or {}).get(link.new, blank)
        chosen = rules_of(opt, new) or {}
        if saved is None:
            self._saved, given = meanings.find_saved_rules(self.manifest.optimizer, old), chosen
        else:
            self._saved, given = rules_of(saved, old) or {}, None
        self._courses: dict[int, Course] = {
            place: find_course(move, self._saved, given, self._is_derived)
            for place, move in enumerate(self._moves)
            if move[0].new in new
        }
        rules = {name: rule for x in self._courses.values() for name, rule in x.rules.items()}
        is_same = all(chosen.get(name) == rule for name, rule in rules.items())
        return opt if is_same else reassign(opt, rules)

    def read_run(self) -> tuple[dict[str, Array], State]:
        manifest, take, placer = self.manifest, self._reader.take, Placer(self._templates or {})
        for place, move in enumerate(self._moves):
            for name, held in self._read_move(move, self._courses.get(place, Course({}))).items():
                placer.add(name, held)
        for name, entry in manifest.parameters.items():
            if entry.value is None:
                placer.add(self._names[name], read_as_is(entry, take))
        for name, form in (self._forms or {}).items():
            if name not in placer.params and form.use == "count":
                count = np.full(form.shape, manifest.step or 0, np.int64)
                placer.add(name, Held(count, None, None, {}, {}))

        params = placer.params
        state = values.decode(manifest.other, lambda key: placer.place(key, take(key)), str)
        if manifest.step is not None:
            state = pack(manifest.step, placer.records, list(params.values())) | state
            state |= {"residuals": placer.residuals} if placer.residuals else {}
        for name, form in (self._forms or {}).items():
            if form.tied_to in params:
                params[name] = params[form.tied_to]
        return params, state

    def _read_move(self, move: Move, course: Course) -> dict[str, Held]:
        def list_slots(name: str) -> list[str]:
            rule, shape = course.rules.get(name), find_spec((self._templates or {})[name])[1]
            return [] if rule is None else list(slots_of(rule, name, make_blank(shape)).slots)

        entries, take = self.manifest.parameters, self._reader.take
        return read_moved(move, entries, take, course.unplaced, list_slots)

    def finish(
        self, opt: Optimizer, params: Mapping[str, Array], state: State, is_given: bool
    ) -> Optimizer:
        """Check that a step would take the state, and keep it from the buffers."""
        rules: dict[str, Rule] = rules_of(opt, {n: params[n] for n in self._trained}) or {}
        problem = misfit(rules, params, state, "")
        if not problem and is_given:
            saved = {
                new: self._saved[old] for new, old in self._sources.items() if old in self._saved
            }
            problem = meanings.explain_misreading(saved, rules, params)
        if problem:
            raise MisfitError(f"does not fit {type(opt).__name__}: {problem.strip()}")
        kept = {*self._trained, *(n for n, old in self._sources.items() if old in self._frozen)}
        buffers = [name for name in self._templates or params if name not in kept]
        return freeze(opt, buffers) if is_made_of_rules(opt) else opt
