"""What is measured, and against which target. Each suite yields results."""

import subprocess
import sys
from collections import defaultdict, deque
from functools import partial

import jax
import numpy as np
import optax
import torch

import xpoptim as xo
from benchmarks.contenders import (
    WAYS,
    arrays,
    by_apply_gradients,
    each_way,
    in_optax,
    in_torch,
    ours,
    torch_modes,
    under_a_scheduler,
)
from benchmarks.floor import floor
from benchmarks.growth import experts, nesting, new_shapes, structure
from benchmarks.long_runs import in_backward, watching
from benchmarks.matrices import muon, scratch, soap
from benchmarks.references import adafactor, prodigy, schedule_free
from benchmarks.storage import eight_bits, resuming
from benchmarks.timing import Contender, Result, Timing, extra_memory, once, race, sample, summary
from benchmarks.workloads import LARGE, ROUNDS, WORKLOADS, gpt
from xpoptim._engine import forget
from xpoptim.adapters import torch as optim


class SignMomentum(xo.Rule):
    lr: xo.Scalar = 1e-3
    beta: xo.Scalar = 0.9

    def slots(self, xp, param):
        return {"m": xp.zeros_like(param)}

    def update(self, xp, param, grad, t, m):
        m = self.beta * m + (1 - self.beta) * grad
        return -self.lr * xp.sign(m), {"m": m}


def floor_of(opt, dtype="float32"):
    param = arrays("numpy", [(2,)], dtype)[0]
    state = opt.init(param)
    written = [param, *state["slots"][""].values(), *state.get("residuals", {}).values()]
    sizes = [x.itemsize for x in written if x.ndim]
    return floor(LARGE, param.itemsize, sizes, torch.get_num_threads())


def adamw():
    """AdamW against torch's three modes and optax, on each workload."""
    bounds = [(1.05, 1.05), (0.6, 0.5), (1.0, 0.9)]  # for the core, and for the adapter
    for (workload, shapes), (bound, adapted) in zip(WORKLOADS.items(), bounds, strict=True):
        contenders = each_way(xo.AdamW(), shapes)
        contenders |= torch_modes("AdamW", shapes, "default", "foreach", "fused")
        contenders["optax"] = in_optax(optax.adamw(1e-3), shapes)
        pairs = {}
        if workload == "tiny":
            pairs = {way: by_apply_gradients(xo.AdamW(), way.lower(), shapes) for way in WAYS[:2]}
        contenders |= {f"{way} pairs": contender for way, contender in pairs.items()}
        timings = race(contenders, ROUNDS[workload])
        yield Result(f"{workload}, AdamW", WAYS[:2], "torch fused", bound, timings)
        yield Result(f"{workload}, AdamW", WAYS[2:], "torch fused", adapted, timings)
        if pairs:
            subjects = tuple(f"{way} pairs" for way in pairs)
            yield Result("tiny, AdamW by apply_gradients", subjects, "torch fused", 1.5, timings)


def scheduled():
    """AdamW on small tensors, with a rate that a scheduler changes before every step."""
    cases = {
        "4 tensors": (WORKLOADS["tiny"], 1, 2001, 0.7),
        "20 groups of 4 tensors": (WORKLOADS["tiny"], 20, 301, 0.5),
        "700 tensors": (WORKLOADS["many"][:700], 1, 61, 0.25),
    }
    for label, (shapes, groups, rounds, bound) in cases.items():
        contenders = {
            "adapters.torch": under_a_scheduler(optim.AdamW, shapes, groups),
            "wrap": under_a_scheduler(partial(optim.wrap, xo.AdamW()), shapes, groups),
            "torch fused": under_a_scheduler(torch.optim.AdamW, shapes, groups, fused=True),
        }
        work, timings = f"AdamW under a scheduler, {label}", race(contenders, rounds)
        yield Result(work, ("adapters.torch", "wrap"), "torch fused", bound, timings)


def rules():
    """Every elementwise rule against its floor, and some against torch's best mode."""
    names = "Adam AdamW NAdam Adamax RAdam Adagrad Adadelta RMSprop Rprop ASGD FTRL Lion"
    names += " AdaBelief Adan AdEMAMix ADOPT Yogi Signum ScheduleFreeAdamW ScheduleFreeSGD"
    opts = {"SGD": xo.SGD(), "SGD, momentum": xo.SGD(momentum=0.9)}
    opts |= {name: getattr(xo, name)() for name in names.split()}
    opts |= {"AMSGrad": xo.Adam(amsgrad=True), "a user's rule": SignMomentum()}
    for name, opt in opts.items():
        peers = {}
        if name in ("NAdam", "Adamax", "RMSprop", "Adadelta"):
            peers = torch_modes(name, LARGE, "default", "foreach")
        timings = race(each_way(opt, LARGE) | peers | {"floor": floor_of(opt)}, ROUNDS["large"])
        yield Result(f"large, {name}", WAYS, "floor", 1.15, timings)
        if peers:
            yield Result(f"large, {name}", WAYS, min(peers, key=timings.get), 1 / 3, timings)
    contenders = each_way(xo.AdamW(), LARGE, "bfloat16") | {
        "floor": floor_of(xo.AdamW(), "bfloat16")
    }
    yield Result("large, AdamW in bfloat16", WAYS, "floor", 1.3, race(contenders, ROUNDS["large"]))


def layerwise():
    """LAMB and LARS against optax."""
    for name in ("LAMB", "LARS"):
        peer = in_optax(getattr(optax, name.lower())(1e-3), LARGE)
        timings = race(each_way(getattr(xo, name)(), LARGE) | {"optax": peer}, ROUNDS["large"])
        yield Result(f"large, {name}", WAYS, "optax", 1 / 3, timings)


def pure():
    """The pure step, which must also allocate its results."""
    contenders = {way: ours(xo.AdamW(), way.lower(), LARGE, inplace=False) for way in WAYS[:2]}
    timings = race(contenders | torch_modes("AdamW", LARGE, "default"), ROUNDS["large"])
    yield Result("large, AdamW, pure", WAYS[:2], "torch default", None, timings)


def on_jax():
    """AdamW on JAX against optax: the step, and the first call, which compiles."""
    for workload, shapes in WORKLOADS.items():
        makers = {
            "JAX": partial(ours, xo.AdamW(), "jax", shapes),
            "JAX under jit": partial(ours, xo.AdamW(), "jax", shapes, jit=True),
            "optax": partial(in_optax, optax.adamw(1e-3), shapes),
        }
        # Where a program lands in the heap moves its time by up to a third, and the first to be
        # built does best. So each takes its turn at being first, and the races are pooled.
        names, first, later = deque(makers), defaultdict(list), defaultdict(list)
        for _ in range(len(makers) * (3 if workload == "tiny" else 1)):
            contenders = {}
            for name in names:
                jax.clear_caches()
                forget()
                contenders[name] = makers[name]()
                first[name].append(once(contenders[name]))
            for contender in map(contenders.get, names):  # the caches were cleared under them
                once(contender)
            for name, times in sample(contenders, ROUNDS[workload]).items():
                later[name] += times
            names.rotate()
        subjects = ("JAX", "JAX under jit")
        yield Result(f"{workload}, AdamW, compiling", subjects, "optax", 1.1, summary(first))
        yield Result(f"{workload}, AdamW", subjects, "optax", 1.1, summary(later))


def eight_bits_on_jax():
    """The first step of 8-bit AdamW on 24 layers, which compiles, and the later ones."""
    shapes, work = gpt(128, 24, 1024, 128), "24 layers, 8-bit AdamW"
    make = partial(ours, xo.AdamW(), "jax", shapes, state_dtype="int8")
    contenders = {"JAX": make(), "JAX under jit": make(jit=True)}
    contenders["optax"] = in_optax(optax.adamw(1e-3), shapes)
    first = {}
    for name, contender in contenders.items():
        jax.clear_caches()
        forget()
        first[name] = Timing.exactly(once(contender))
    subjects = ("JAX", "JAX under jit")
    yield Result(f"{work}, compiling", subjects, "optax", 3.0, first)
    yield Result(work, subjects, "optax", None, race(contenders, 15))


def _clip(params):
    torch.nn.utils.clip_grad_norm_(params, max_norm=1.0)


def clipping():
    """Global clipping against torch's, which works in place."""
    for workload, shapes in WORKLOADS.items():
        holders = arrays("torch", shapes)

        def with_gradients(holders=holders, shapes=shapes):
            for holder, grad in zip(holders, arrays("torch", shapes), strict=True):
                holder.grad = grad
            return holders

        peer = Contender(_clip, with_gradients)
        clip = partial(xo.clip_by_global_norm, max_norm=1.0)
        contenders = {
            way: Contender(clip, partial(arrays, way.lower(), shapes)) for way in WAYS[:2]
        }
        timings = race(contenders | {"clip_grad_norm_": peer}, ROUNDS[workload])
        yield Result(f"{workload}, clipping", tuple(contenders), "clip_grad_norm_", 1.0, timings)

    def clipped_natively(params):
        opt = torch.optim.AdamW(params, fused=True)
        opt.register_step_pre_hook(lambda *_: _clip(params))
        return opt

    contenders = each_way(xo.Clipped(xo.AdamW(), 1.0), LARGE)
    contenders["clip_grad_norm_ and torch fused"] = in_torch(clipped_natively, LARGE)
    timings = race(contenders, ROUNDS["large"])
    yield Result("large, Clipped AdamW", WAYS, "clip_grad_norm_ and torch fused", None, timings)


def sparse():
    """Adagrad on 1,000 rows of a table with 64 columns."""
    rng = np.random.default_rng(0)

    def rows(count):
        return rng.integers(count, size=1000), rng.standard_normal((1000, 64), "float32")

    def table(convert, count):
        weight, opt = convert(np.ones((count, 64), "float32")), xo.Adagrad()
        step = partial(opt.step, weight, state=opt.init(weight), inplace=True)
        return Contender(step, lambda: xo.RowSparse(*map(convert, rows(count))))

    weight = torch.ones(1_000_000, 64)
    native = torch.optim.Adagrad([weight])

    def feed():
        indices, values = map(torch.from_numpy, rows(len(weight)))
        weight.grad = torch.sparse_coo_tensor(
            indices[None], values, weight.shape, check_invariants=False
        )

    contenders = {"torch sparse Adagrad": Contender(lambda _: native.step(), feed)}
    for way, convert in zip(WAYS, (np.asarray, torch.from_numpy), strict=False):
        contenders |= {way: table(convert, 1_000_000), f"{way}, 100K rows": table(convert, 100_000)}
    timings = race(contenders, 301)
    yield Result("sparse Adagrad, 1M rows", WAYS[:2], "torch sparse Adagrad", 1.0, timings)
    for way in WAYS[:2]:
        yield Result("sparse Adagrad, 1M rows", (way,), f"{way}, 100K rows", 2.0, timings)


def scaling():
    """Ten times the parameters, and ten times the tensors."""
    pairs = {
        "parameters": ([(1_000_000,)] * 12, [(10_000_000,)] * 12),
        "tensors": (WORKLOADS["many"], WORKLOADS["many"] * 10),
    }
    for what, (small, big) in pairs.items():
        tenths = {f"{way}, a tenth": x for way, x in each_way(xo.AdamW(), small).items()}
        timings = race(each_way(xo.AdamW(), big) | tenths, 15)
        for way in WAYS:
            yield Result(f"ten times the {what}", (way,), f"{way}, a tenth", 12.0, timings)


def training():
    """A whole torch training step of a small Transformer."""

    def trainer(make):
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
        model = torch.nn.TransformerEncoder(layer, 4)
        opt = make(model.parameters())

        def run(batch):
            opt.zero_grad()
            (model(batch) - batch).square().mean().backward()
            opt.step()

        return Contender(run, lambda: torch.randn(2, 32, 256))

    makers = {"adapters.torch": optim.AdamW, "torch fused": partial(torch.optim.AdamW, fused=True)}
    timings = race({name: trainer(make) for name, make in makers.items()}, 201)
    yield Result("a whole training step", ("adapters.torch",), "torch fused", 1.0, timings)


_FIRST_STEP = """
from benchmarks.suites import *
contender = each_way(xo.AdamW(), LARGE)[sys.argv[1]]
times = [once(contender) for _ in range(4)]
print(times[0] - min(times[1:]))
"""


def first_step():
    """What the first step of a new process costs over a later one, in seconds."""
    timings = {"one second": Timing.exactly(1.0)}
    for way in WAYS:
        command = [sys.executable, "-c", _FIRST_STEP, way]
        timings[way] = Timing.of([float(subprocess.check_output(command)) for _ in range(3)])
    yield Result("large, first step's extra time", WAYS, "one second", 0.3, timings)


def importing():
    """A new process that imports xpoptim, against one that imports only NumPy."""

    def importer(module):
        command = [sys.executable, "-c", f"import {module}"]
        return Contender(lambda _: subprocess.run(command, check=True))

    timings = race({name: importer(name) for name in ("xpoptim", "numpy")}, 9)
    yield Result("import", ("xpoptim",), "numpy", None, timings)


def memory():
    """How far resident memory peaks during a step, over the parameters' bytes. Linux only."""
    for opt in (xo.AdamW(), xo.LAMB()):
        yield from extra_memory(f"large, {type(opt).__name__}", each_way(opt, LARGE), LARGE)


SUITES = {
    suite.__name__: suite
    for suite in (
        adamw,
        scheduled,
        rules,
        layerwise,
        adafactor,
        schedule_free,
        prodigy,
        muon,
        soap,
        scratch,
        pure,
        on_jax,
        eight_bits_on_jax,
        clipping,
        sparse,
        scaling,
        experts,
        nesting,
        structure,
        training,
        importing,
        first_step,
        new_shapes,
        memory,
        eight_bits,
        watching,
        in_backward,
        resuming,
    )
}
