"""On a CUDA GPU: run conformance on CuPy, torch and JAX, capture a step, and time some rules.

It uses whichever of the three libraries can reach a GPU, and says which cannot.
"""

import argparse
import math
import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

from benchmarks.timing import Contender, race
from benchmarks.workloads import MODES, gpt

PROBES = {
    "cupy": "import cupy; cupy.zeros(1)",
    "torch:cuda": "import torch; torch.zeros(1, device='cuda')",
    "jax": "import jax; assert jax.default_backend() == 'gpu', 'JAX sees no GPU'",
}


def obstacle(backend):
    """Say why a backend has no GPU. Asked in this process, JAX would keep most of its memory."""
    result = subprocess.run([sys.executable, "-c", PROBES[backend]], capture_output=True, text=True)
    return None if result.returncode == 0 else (result.stderr.splitlines() or ["it crashed"])[-1]


def conforms(backend):
    command = ("xpoptim", "conformance", "--backend", backend, "--path", "fused", "jit")
    return all([succeeds(*command), succeeds("benchmarks.gpu_storage", backend)])


def succeeds(*command):
    return subprocess.run([sys.executable, "-m", *command]).returncode == 0


def finished(contender, device):
    import torch

    wait = torch.get_device_module(device).synchronize  # for the whole device, CuPy's work too
    return Contender(lambda data: (contender.run(data), wait()), wait)


def against_foreach(shapes, device, rounds=15):
    """Time rules for which torch has no fused kernel against their batched form."""
    import torch

    from benchmarks.foreach import model, show, stepping
    from xpoptim.adapters import torch as optim

    def batched(optimizer):
        return Contender(
            mock.patch.dict(os.environ, XPOPTIM_FUSE="foreach")(stepping(optimizer).run)
        )

    params = model(shapes, device)
    for name in ("NAdam", "Lion", "LAMB"):
        kind, own = getattr(optim, name), getattr(torch.optim, name, None)
        peer = batched(kind(params)) if own is None else stepping(own(params, foreach=True))
        both = {f"{name} by foreach": peer, f"adapters.torch.{name}": stepping(kind(params))}
        show(race({label: finished(x, device) for label, x in both.items()}, rounds))


def benchmark(shapes, device, cupy=None, rounds=15):
    """Time one AdamW step. The contenders share the parameters and the gradients."""
    import torch

    from benchmarks.foreach import core, model, show, stepping

    params = model(shapes, device)
    grads = [param.grad for param in params]
    contenders = {
        "torch AdamW(fused=True)": stepping(torch.optim.AdamW(params, fused=True)),
        "xo.AdamW on torch": core(params, grads),
    }
    if cupy is not None:
        arrays = ([cupy.from_dlpack(x) for x in tensors] for tensors in (params, grads))
        contenders["xo.AdamW on CuPy"] = core(*arrays)
    print(f"{sum(map(math.prod, shapes)):,} float32 parameters in {len(shapes)} tensors")
    show(race({name: finished(x, device) for name, x in contenders.items()}, rounds))


def narrow(shapes, device, rounds=15):
    """Time AdamW with each narrow storage."""
    import torch

    from benchmarks.foreach import model, show, stepping
    from xpoptim.adapters import torch as optim

    params = {dtype: model(shapes, device, dtype) for dtype in ("float32", "bfloat16")}
    optimizers = {"torch AdamW(fused=True)": torch.optim.AdamW(params["float32"], fused=True)}
    optimizers |= {name: optim.AdamW(params[x], **options) for name, (x, options) in MODES.items()}
    if find_spec("bitsandbytes"):
        peer = import_module("bitsandbytes.optim").AdamW8bit
        optimizers |= {f"AdamW8bit, {dtype}": peer(x) for dtype, x in params.items()}
    show(race({name: finished(stepping(x), device) for name, x in optimizers.items()}, rounds))


def main(argv=None):
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "--layers", type=int, default=18, help="18 make 1B parameters, which take about 34 GB"
    )
    layers = parser.parse_args(argv).layers

    obstacles = {backend: obstacle(backend) for backend in PROBES}
    verdicts = {backend: f"not run ({why})" for backend, why in obstacles.items()}
    usable = [backend for backend, why in obstacles.items() if why is None]
    verdicts |= {backend: "passed" if conforms(backend) else "FAILED" for backend in usable}
    for backend, verdict in verdicts.items():
        print(f"conformance on {backend}: {verdict}")
    if not usable:
        print(f"No library in {sys.executable} can reach a CUDA GPU, so nothing was run.")
        return 2

    if "torch:cuda" in usable:
        import torch

        verdicts["capture"] = "passed" if succeeds("benchmarks.capture") else "FAILED"
        print(f"a CUDA graph and GradScaler: {verdicts['capture']}")
        cupy = __import__("cupy") if "cupy" in usable else None
        print(f"\n{torch.cuda.get_device_name()}; the goals are 1.05× fused and 0.5× foreach")
        for shapes in (gpt2 := gpt(width=768, layers=12), gpt(width=2048, layers=layers)):
            benchmark(shapes, "cuda", cupy)
            narrow(shapes, "cuda")
        against_foreach(gpt2, "cuda")
    else:
        print("benchmark: not run (its peer is torch's fused CUDA AdamW)")
    return int("FAILED" in verdicts.values())


if __name__ == "__main__":
    sys.exit(main())
