"""What the CUDA kernels cost, from their machine code for sm_90 and from a driver that is idle.

It needs no GPU, but NVRTC, cuda-bindings and nvdisasm: `make bench-cuda`. These are counts. Where
there is a GPU, its timings decide.
"""

import re
import subprocess
import tempfile

from cuda.pathfinder import find_nvidia_binary_utility
from torch.overrides import TorchFunctionMode

import xpoptim as xo
from benchmarks.foreach import model
from benchmarks.launch import idle_driver
from benchmarks.workloads import MODES, gpt
from xpoptim._engine import forget, norms
from xpoptim._targets.cuda import driver
from xpoptim.adapters import torch as optim

# Launches and calls do not depend on sizes, so these have only the number and the ranks.
GPT2 = gpt(width=8, layers=12, vocabulary=99, context=16)
LORA = [(2, 8), (8, 2)] * 300


def stepped(opt, shapes, dtype="float32", **storage):
    forget()
    norms._CACHE.clear()  # its kernels are bound to a driver too
    optimizer = optim.wrap(opt, model(shapes, dtype=dtype), **storage)
    for _ in range(3):  # until nothing is left to learn
        optimizer.step()
    return optimizer


def disassemble(text):
    """Return the registers of each function, and its instructions."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(driver.compiled(text, 90))
        file.flush()
        command = [find_nvidia_binary_utility("nvdisasm") or "nvdisasm", file.name]
        listing = subprocess.check_output(command, text=True)
    registers = dict(re.findall(r"EIATTR_REGCOUNT.*?index@\((\w+)\).*?(0x\w+)", listing, re.DOTALL))
    bodies = re.findall(
        r"^\.text\.(\w+):(.*?)(?=^\s*\.section|\Z)", listing, re.DOTALL | re.MULTILINE
    )
    return {
        name: (int(registers[name], 16), re.findall(r"\*/\s+(.*);", body)) for name, body in bodies
    }


def count_wide_loads(code):
    """Return how many loads of 128 bits are issued before any of them is used, and of how many."""
    loads = [at for at, line in enumerate(code) if re.search(r"\bLDG\.E\.128\b", line)]
    pending, issued = set(), 0
    for at in range(loads[0], loads[-1] + 1) if loads else ():
        first, *others = [int(n) for n in re.findall(r"\bR(\d+)", code[at])] or [None]
        if pending.intersection(others):
            break
        if at in loads:
            pending.update(range(first, first + 4))
            issued += 1
    return issued, len(loads)


def show_sweeps():
    print("AdamW's sweep           registers  spills  128-bit loads in flight")
    for name, (dtype, storage) in {"float32": ("float32", {}), **MODES}.items():
        with idle_driver() as seen:
            stepped(xo.AdamW(), [(64, 64)], dtype, **storage)
        (text,) = seen.texts
        registers, code = disassemble(text)["sweep0"]
        spills = sum(bool(re.search(r"\bSTL\b", line)) for line in code)
        issued, loads = count_wide_loads(code)
        print(f"{name:24}{registers:9}{spills:8}" + f"  {issued} of {loads}" * bool(loads))


def show_launches():
    print("\nA step                  kernels  launches  with 4 KB arguments")
    for name, opt, shapes in [
        ("AdamW, GPT-2", xo.AdamW(), GPT2),
        ("AdamW, 600 LoRA tensors", xo.AdamW(), LORA),
        ("Clipped AdamW, GPT-2", xo.Clipped(xo.AdamW(), 1.0), GPT2),
        ("LAMB, GPT-2", xo.LAMB(), GPT2),
        ("Prodigy, GPT-2", xo.Prodigy(), GPT2),
        ("Adafactor, GPT-2", xo.Adafactor(), GPT2),
    ]:
        launches = []
        for argument_bytes in (32764, 4096):
            with idle_driver(argument_bytes) as seen:
                optimizer = stepped(opt, shapes)
                seen.launches.clear()
                optimizer.step()
            launches.append(len(seen.launches))
        print(f"{name:24}{len(seen.texts):7}{launches[0]:10}{launches[1]:21}")


def show_folds():
    with idle_driver() as seen:
        stepped(xo.LAMB(), GPT2)
    threads = {threads for name, _, threads, _ in seen.launches if name.startswith("fold")}
    print(f"\nThreads that add up a tensor's partial sums: {min(threads)}")


class Calls(TorchFunctionMode):
    """Counts torch's functions, but for those that only read a field of a tensor."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ not in ("__get__", "data_ptr")
        return function(*args, **(kwargs or {}))


def show_calls():
    for tensors in (148, 1480):
        with idle_driver():
            optimizer = stepped(xo.Prodigy(), [(4,)] * tensors)
            with Calls() as calls:
                optimizer.step()
        print(f"Prodigy's torch calls on {tensors:,} tensors: {calls.count}")


def main():
    show_sweeps()
    show_launches()
    show_folds()
    show_calls()


if __name__ == "__main__":
    main()
