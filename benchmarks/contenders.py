"""Our optimizers and their peers, each behind its public call, fed new gradient arrays."""

from functools import cache, partial

import jax
import ml_dtypes
import numpy as np
import optax
import torch

from benchmarks.timing import Contender
from xpoptim.adapters import tensorlayer
from xpoptim.adapters import torch as optim

WAYS = ("NumPy", "torch", "adapters.torch")


@cache
def _noise(shapes, dtype):
    rng = np.random.default_rng(0)
    kind = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    return [rng.standard_normal(shape, "float32").astype(kind) for shape in shapes]


def _to_torch(x):
    same_bits = torch.from_numpy(x.view(f"i{x.itemsize}"))
    return same_bits.view(getattr(torch, x.dtype.name)).clone()


def arrays(backend, shapes, dtype="float32"):
    """Return random values in newly allocated arrays."""
    copy = {"numpy": np.array, "torch": _to_torch, "jax": jax.numpy.array}[backend]
    made = [copy(x) for x in _noise(tuple(shapes), dtype)]
    return jax.block_until_ready(made) if backend == "jax" else made


def ours(opt, backend, shapes, dtype="float32", inplace=True, jit=False, **storage):
    params = arrays(backend, shapes, dtype)
    run = [params, opt.init(params, **storage)]
    step = jax.jit(opt.step, donate_argnums=(0, 2)) if jit else None

    def take(grads):
        old = run[:]
        run[:] = (
            step(old[0], grads, old[1]) if jit else opt.step(old[0], grads, old[1], inplace=inplace)
        )
        if backend == "jax":
            jax.block_until_ready(run[0])
        return old

    return Contender(take, lambda: arrays(backend, shapes, dtype))


def by_apply_gradients(opt, backend, shapes):
    params, wrapped = arrays(backend, shapes), tensorlayer.wrap(opt)
    return Contender(
        wrapped.apply_gradients, lambda: zip(arrays(backend, shapes), params, strict=True)
    )


def in_torch(make, shapes, dtype="float32"):
    """Time `make(params).step()`, for torch's own optimizers and for `adapters.torch` alike."""
    params = [torch.nn.Parameter(x) for x in arrays("torch", shapes, dtype)]
    opt = make(params)

    def feed():
        for param, grad in zip(params, arrays("torch", shapes, dtype), strict=True):
            param.grad = grad

    return Contender(lambda _: opt.step(), feed)


def under_a_scheduler(kind, shapes, groups, **options):
    """Time a step after each change of the rates. Every group has its own copy of `shapes`."""
    params = [[torch.nn.Parameter(x) for x in arrays("torch", shapes)] for _ in range(groups)]
    opt = kind([{"params": x, "lr": 1e-3 * 0.9**i} for i, x in enumerate(params)], **options)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 10**5)

    def feed():
        if opt.state:
            scheduler.step()
        for group in params:
            for param, grad in zip(group, arrays("torch", shapes), strict=True):
                param.grad = grad

    return Contender(lambda _: opt.step(), feed)


def in_optax(transformation, shapes):
    params = arrays("jax", shapes)
    run = [params, transformation.init(params)]

    def update(params, grads, state):
        changes, state = transformation.update(grads, state, params)
        return optax.apply_updates(params, changes), state

    step = jax.jit(update, donate_argnums=(0, 2))

    def take(grads):
        old = run[:]
        run[:] = step(old[0], grads, old[1])
        jax.block_until_ready(run[0])
        return old

    return Contender(take, lambda: arrays("jax", shapes))


def each_way(opt, shapes, dtype="float32"):
    contenders = [ours(opt, backend, shapes, dtype) for backend in ("numpy", "torch")]
    contenders.append(in_torch(partial(optim.wrap, opt), shapes, dtype))
    return dict(zip(WAYS, contenders, strict=True))


def torch_modes(name, shapes, *modes):
    options = {"default": {}, "foreach": {"foreach": True}, "fused": {"fused": True}}
    native = getattr(torch.optim, name)
    return {f"torch {mode}": in_torch(partial(native, **options[mode]), shapes) for mode in modes}
