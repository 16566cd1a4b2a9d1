"""The checks of an optimizer against itself. Each takes a trial whose cell is active."""

import copy
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import xpoptim as xo
from xpoptim._backends import backend_of, require_array
from xpoptim._core.fingerprint import is_ours
from xpoptim._core.rule import PerArray, is_made_of_rules, is_per_array
from xpoptim._state.layout import unpack
from xpoptim._state.tree import flatten
from xpoptim._util.typing import Array, Tree
from xpoptim.conformance._backends import Cell, Values
from xpoptim.conformance._compare import Trajectory
from xpoptim.conformance._narrow import has_narrow_storage, precision, storage
from xpoptim.conformance._results import Finding
from xpoptim.conformance._trials import (
    Problem,
    Run,
    TrainingTrial,
    Trial,
    arrays,
    blaming,
    failure,
    not_run,
)
from xpoptim.conformance.recorders._training import SCALES

_FEW = 4  # steps, for a check that is about the mechanics of a step and not its maths
_LARGEST = float(np.finfo("float32").max)


def agreement(trial: Trial) -> Finding:
    """The steps equal those of eager NumPy in float64."""
    return trial.agrees(trial.trajectory, trial.problem)


def training(trial: Trial) -> Finding:
    """The steps equal those of eager NumPy in float64 on the gradients of a real network too."""
    return agreement(trial)


@np.errstate(all="ignore")  # a slot may overflow, as long as no parameter does
def finite(trial: Trial) -> Finding:
    """On real gradients times 1e-20 to 1e20, parameters stay finite wherever they do in float64."""
    is_built_in = all(is_ours(type(member)) for member in trial.opt._walk())
    for scale in sorted(SCALES):
        grads = [
            {name: g * np.float32(scale) for name, g in step.items() if g is not None}
            for step in trial.problem.grads
        ]
        found = trial.start().through(grads)
        if all(np.isfinite(x).all() for params in found.values() for x in params.values()):
            continue
        for step, expected in trial.reference_for(Problem(trial.problem.start, grads)).items():
            if any((np.isfinite(x) & (abs(x) > _LARGEST)).any() for x in expected.values()):
                break  # float32 cannot hold the right answer
            for name, x in expected.items():
                if (np.isfinite(x) & ~np.isfinite(found[step][name])).any():
                    message = f"is finite in float64 but not in float32, with gradients × {scale:g}"
                    if is_built_in or scale * scale < _LARGEST:
                        raise failure(message, step, name)
                    # A textbook rule squares its gradient, and torch's own optimizers do so too.
                    return Finding("passed", f"{message}, whose squares overflow", step, name)
    return Finding()


def fusion(trial: Trial) -> Finding:
    """The fused or jitted steps equal the same backend's eager ones."""
    eager = trial.within(replace(trial.cell, path="eager"))
    return trial.compare(trial.trajectory, eager.trajectory, "the eager path")


def progress(trial: Trial) -> Finding:
    """A step moves every parameter, is counted, and uses the state that the last one left."""
    run, start = trial.start(), trial.problem.start
    end = run.through(trial.problem.grads[:_FEW])[_FEW]
    resting = [name for name in start if np.array_equal(end[name], start[name])]
    if not is_made_of_rules(run.opt):
        if len(resting) == len(start):
            raise failure(f"no parameter moved in {_FEW} steps", 1)
        return Finding()
    rules = run.opt._assign(list(start), list(run.params.values()))
    for name, rule in zip(start, rules, strict=True):
        if rule is not None and name in resting:
            raise failure(f"did not move in {_FEW} steps", 1, name)
        if rule is not None:
            _expect_count(run, name, _FEW)
    if (counted := int(run.cell.get({"": run.state["step"]})[""])) != _FEW:
        raise failure(f"state['step'] is {counted} after {_FEW} steps", _FEW)
    if _pure_is_cheap(run.cell):
        _expect_memory(trial, run)
    return Finding()


def _expect_count(run: Run, name: str, updates: int) -> None:
    if (count := unpack(run.state, wait=True)[1][name].updates) != updates:
        raise failure(f"its count is {count} after {updates} updates", run.steps, name)


def _expect_memory(trial: Trial, run: Run) -> None:
    """Raise if the slots are never written, or if `step` ignores slots that the rule reads."""
    cell, first = run.cell, trial.start().state["slots"]
    for name, slots in run.state["slots"].items():
        shaped = any(x.shape == run.params[name].shape for x in slots.values())
        if shaped and not _changed(cell.get(first[name]), cell.get(slots)):
            raise failure(f"its slots are as init left them after {run.steps} steps", 1, name)
    grads = cell.put(trial.problem.grads[run.steps])

    def remembered(step: Callable[..., Any]) -> list[str]:
        states = (run.state, run.state | {"slots": first})
        return _changed(*(cell.get(step(run.params, grads, state)[0]) for state in states))

    with blaming(run.steps + 1):
        assert isinstance(run.opt, PerArray)
        used = remembered(run.opt.step)
        ignored = [n for n in remembered(partial(PerArray.step, run.opt)) if n not in used]
    if ignored:
        raise failure("the step is the same with its slots reset", run.steps + 1, ignored[0])


def purity(trial: Trial) -> Finding:
    """A pure step leaves its inputs alone, and equals one in place, which spares the gradients."""
    cell, pure, inplace = trial.cell, trial.start(), trial.start()
    for values in trial.problem.grads[:_FEW]:
        grads = cell.put(values)
        inputs = {"gradient": grads, "value": dict(pure.params), "state": pure.state}
        _expect_spared(pure, inputs, False)
    for values in trial.problem.grads[:2]:
        mutable = {name: param for name, param in inplace.params.items() if _is_mutable(param)}
        _expect_spared(inplace, {"gradient": cell.put(values)}, True)
        for name, param in mutable.items():
            if inplace.params[name] is not param:
                raise failure("an in-place step returned a new array", inplace.steps, name)
    return trial.compare(pure.trajectory, _first(trial.trajectory), "the in-place run")


def _expect_spared(run: Run, inputs: Mapping[str, Tree], inplace: bool) -> None:
    kind = "an in-place" if inplace else "a pure"
    before = {what: run.cell.get(arrays(tree)) for what, tree in inputs.items()}
    run.step(inputs["gradient"], inplace)
    for what, tree in inputs.items():
        with blaming(run.steps, f"{kind} step made the {what} it was given unreadable: "):
            changed = _changed(before[what], run.cell.get(arrays(tree)))
        if changed and what == "state":
            raise failure(f"{kind} step overwrote {changed[0]!r} in its state", run.steps)
        if changed:
            raise failure(f"{kind} step overwrote its {what}", run.steps, changed[0])


def dtypes(trial: Trial) -> Finding:
    """Parameters and state keep their library, dtype, shape and device."""
    run = trial.start()
    before = {"parameter": _kinds(run.params), "state": _kinds(run.state)}
    modes = (not _pure_is_cheap(trial.cell), True)
    for values, inplace in zip(trial.problem.grads, modes, strict=False):
        run.step(trial.cell.put(values), inplace)
        after = {"parameter": _kinds(run.params), "state": _kinds(run.state)}
        for what, old in before.items():
            for name in old | after[what]:
                was, now = old.get(name, "absent"), after[what].get(name, "absent")
                if now != was and what == "state":
                    raise failure(f"{name!r} in the state was {was} and is {now}", run.steps)
                if now != was:
                    raise failure(f"was {was} and is {now}", run.steps, name)
    return Finding()


def _kinds(tree: Tree) -> dict[str, str]:
    def kind(x: Any) -> str:
        if (backend := backend_of(x)) is None:
            return type(x).__name__
        place = getattr(x, "device", "cpu")
        return f"{backend.name} {backend.dtype_name(x)} {tuple(x.shape)} on {place}"

    flat = flatten(tree)
    return dict(zip(flat.names, map(kind, flat.leaves), strict=True))


def resume(trial: Trial) -> Finding:
    """A run that is saved, loaded and continued equals the unbroken run bit for bit."""
    run, grads = trial.start(), trial.problem.grads
    run.through(grads[: _FEW // 2])
    with blaming(run.steps, "saving and loading raised "):
        params, state = _saved_and_loaded(run)
    # Whatever the optimizer keeps outside its state is now a step ahead.
    run.through(grads[-1:])
    run.opt, run.params, run.state, run.steps = copy.copy(run.opt), params, state, _FEW // 2
    found = run.through(grads[run.steps : _FEW])
    return trial.compare(found, _first(trial.trajectory), "the unbroken run", tolerance=0)


def _saved_and_loaded(run: Run) -> tuple[Any, Any]:
    if is_made_of_rules(run.opt):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "run.safetensors")
            xo.save(path, run.opt, run.params, run.state)
            return xo.load(path, like=run.params, opt=run.opt)[1:]
    flat = flatten((run.params, run.state))
    copies = [x if (b := backend_of(x)) is None else b.copy(x) for x in flat.leaves]
    params, state = flat.rebuild(copies)
    return params, state


def none(trial: Trial) -> Finding:
    """`None` as a gradient skips a parameter: no decay, no change of its slots, no count."""
    like, shape = next(iter(trial.shapes.items()))
    shapes = trial.shapes if len(trial.shapes) > 1 else trial.accepted({like: shape, "late": shape})
    start, grads = Problem.random(shapes, trial.cell.dtype, _FEW)
    problem = Problem(
        start, [{**grads[0], like: None}, grads[1], {**grads[2], like: None}, grads[3]]
    )
    run, per_array = trial.start(problem), is_made_of_rules(trial.opt)

    # `EMA` and its like go on without a gradient.
    keeps_time = any(member._hands() for member in trial.opt._walk())

    def held() -> dict[str, Values]:
        slots = run.state["slots"].get(like, {}) if per_array else {}
        named = {f"slot {key!r}": slot for key, slot in slots.items()}
        return trial.cell.get({"value": run.params[like], **named})

    for values in problem.grads:
        before = held()
        run.through([values])
        if values[like] is None and not keeps_time and (changed := _changed(before, held())):
            raise failure(f"its gradient was None, but its {changed[0]} changed", run.steps, like)
    if per_array and not keeps_time and like in run.state["slots"]:
        _expect_count(run, like, _FEW // 2)
    return trial.agrees(run.trajectory, problem)


def clock(trial: Trial) -> Finding:
    """Around it, `EMA` and `Accumulate` keep the run's time when gradients are `None`."""
    if not is_per_array(trial.opt):
        raise not_run("no wrapper takes an optimizer with a step of its own")
    like = next(iter(trial.shapes))
    start, drawn = Problem.random(trial.shapes, trial.cell.dtype, _FEW - 1)
    grads: list[dict[str, Any]] = [dict(step) for step in drawn]
    # Halving and doubling are exact, so each window's mean is the plain run's very gradient.
    windows: list[list[dict[str, Any]]] = [
        [grads[0], grads[0]],
        [grads[1] | {like: 2 * grads[1][like]}, grads[1] | {like: None}],
        [grads[2] | {like: None}] * 2,
    ]
    means = [grads[0], grads[1], windows[2][0]]
    plain = trial.start(Problem(start, means))
    wrapped = xo.Accumulate(xo.EMA(trial.opt, 0.5), 2)
    try:
        wrapped.init(start)
    except ValueError as error:  # as for a slot that has the name of a wrapper's
        raise not_run(f"the wrappers refuse it: {error}") from None
    run = Run(wrapped, trial.cell, trial.cell.put(start))
    found, total = {}, dict.fromkeys(start, np.zeros(()))
    for step, (window, mean) in enumerate(zip(windows, means, strict=True), 1):
        found[step] = run.through(window)[2 * step]
        plain.through([mean])
        weights = trial.cell.get(plain.opt.eval_params(plain.params, plain.state))
        total = {name: 0.5 * total[name] + 0.5 * weights[name] for name in start}
    expected = dict(plain.trajectory)
    found[_FEW] = trial.cell.get(run.opt.eval_params(run.params, run.state))
    expected[_FEW] = {name: x / (1 - 0.5 ** len(means)) for name, x in total.items()}
    return trial.compare(found, expected, "a run on the means, and then its average")


def shapes(trial: Trial) -> Finding:
    """0-d and empty parameters work, first and last among the others."""
    odd = {"empty": (0, 3), "scalar": (), **trial.shapes, "void": (0,)}
    accepted = trial.accepted(odd)
    if accepted.keys() == trial.shapes.keys():
        raise not_run("init refuses 0-d and empty parameters")
    problem = Problem.random(accepted, trial.cell.dtype, _FEW)
    return trial.agrees(trial.start(problem).through(problem.grads), problem)


def strides(trial: Trial) -> Finding:
    """A step writes through transposed and strided views, and nowhere between their elements."""
    cell, (start, grads) = trial.cell, trial.problem
    if not all(map(_is_mutable, cell.put(start).values())):
        raise not_run("its arrays have no views")

    def spread(values: Mapping[str, Any]) -> dict[str, Array]:
        return cell.put(
            {name: x.T.copy() if x.ndim == 2 else np.repeat(x, 2) for name, x in values.items()}
        )

    def views(bases: Mapping[str, Array]) -> dict[str, Array]:
        return {name: x.T if x.ndim == 2 else x[::2] for name, x in bases.items()}

    bases = spread(start)
    run = Run(trial.opt, cell, views(bases))
    for values in grads[:_FEW]:
        run.step(views(spread(values)))
        run.trajectory[run.steps] = cell.get(views(bases))
        for name, base in cell.get(bases).items():
            if base.ndim == 1 and not np.array_equal(base[1::2], start[name]):
                raise failure("the step wrote outside the view", run.steps, name)
    return trial.compare(run.trajectory, _first(trial.trajectory), "the contiguous run")


def host_read(trial: Trial) -> Finding:
    """A step reads no value on the host, not even of a hyperparameter that is on the device."""

    def two_steps(params: Tree, grads: Tree, scalars: Mapping[str, Array]) -> None:
        opt = trial.opt
        with suppress(
            Exception
        ):  # a check of the arguments may read them, and is no part of a step
            opt = opt.replace(**scalars)
        with blaming(None, hint):
            state = opt.init(params)
        for step, inplace in enumerate((False, True), 1):
            with blaming(step, hint):
                params, state = opt.step(params, grads, state, inplace=inplace)

    hint = "with values that the host cannot read, "
    scalars = {
        key: value
        for key, value in trial.opt._values().items()
        if (field := trial.opt._fields[key]).interval is not None
        and type(value) in (int, float)
        and not field.is_off(value)
    }
    inputs = (trial.problem.start, trial.problem.grads[0], scalars)
    typed = ({name: np.array(x, trial.cell.dtype) for name, x in tree.items()} for tree in inputs)
    trial.cell.library.blindly(two_steps, *typed)
    return Finding()


def _first(trajectory: Trajectory) -> Trajectory:
    return {step: params for step, params in trajectory.items() if step <= _FEW}


def _is_mutable(x: Array) -> bool:
    return require_array(x, "a parameter").is_mutable(x)


def _changed(before: Mapping[str, Values], after: Mapping[str, Values]) -> list[str]:
    """Return the names of the arrays whose bits differ, or that only one side has."""
    return [
        name
        for name in {**before, **after}
        if name not in before
        or name not in after
        or before[name].tobytes() != after[name].tobytes()
    ]


class Check(NamedTuple):
    """A check and the cells that it applies to. Its function's docstring describes it."""

    name: str
    function: Callable[[Trial], Finding]
    applies: Callable[[Cell], bool] = lambda cell: True
    trial: type[Trial] = Trial


def _float32(cell: Cell) -> bool:
    """Select one dtype for what does not depend on it: on JAX, each costs compilations."""
    return cell.dtype == "float32"


def takes_real_gradients(cell: Cell) -> bool:
    """Leave out the slow eager paths. Their arithmetic is NumPy's, or that of their own `jit`."""
    return _float32(cell) and not (cell.path == "eager" and cell.library.slow_when_eager)


def _is_quick_reference(cell: Cell) -> bool:
    """Select the eager paths in float64 that compile nothing: a nest has kernels of its own."""
    return cell.dtype == "float64" and cell.path == "eager" and not cell.library.slow_when_eager


def _pure_is_cheap(cell: Cell) -> bool:
    """JAX compiles a pure step apart from one in place, so it does that in only one dtype."""
    return cell.path != "jit" or _float32(cell)


CHECKS = (
    # Only float64 can tell a small step from none.
    Check("progress", progress, lambda cell: cell.dtype == "float64"),
    Check("agreement", agreement),
    Check("training", training, takes_real_gradients, TrainingTrial),
    Check("finite", finite, takes_real_gradients, TrainingTrial),
    Check("fusion", fusion, lambda cell: cell.path != "eager" and "eager" in cell.library.paths),
    Check("purity", purity, _pure_is_cheap),
    Check("dtypes", dtypes),
    Check("resume", resume),
    Check("none", none, _float32),
    Check("clock", clock, _is_quick_reference),
    Check("shapes", shapes, _float32),
    Check("strides", strides, lambda cell: _float32(cell) and cell.library.has_views),
    Check(
        "precision", precision, lambda cell: cell.dtype == "bfloat16" and has_narrow_storage(cell)
    ),
    Check("storage", storage, lambda cell: _float32(cell) and has_narrow_storage(cell)),
    Check("host-read", host_read, lambda cell: _float32(cell) and cell.library.hides_values),
)
