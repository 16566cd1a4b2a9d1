"""Read each architecture with `xo.for_model`, and check that against its forward pass."""

import argparse
import sys
import warnings
from collections import defaultdict
from functools import partial
from importlib import import_module

import xpoptim as xo
from benchmarks.models.watch import find_faults


def judge(build, run, classes, experts):
    """Return a verdict, and what there is to say about it."""
    try:
        model = build()
    except Exception as error:
        return "not built", repr(error)[:100]
    try:
        opt = xo.for_model(model, xo.Muon())
    except ValueError as error:
        return "refused by name", str(error).partition(". Add ")[0]
    if next(model.parameters()).is_meta:
        return "read at full size, with no forward pass", ""
    try:
        faults = find_faults(model, opt, partial(run, model), classes, experts)
    except Exception as error:
        return "read, but its forward pass fails at this size", repr(error)[:100]
    return ("misread", "; ".join(faults[:3])) if faults else ("read correctly", "")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    parser.add_argument("zoo", choices=["causal", "vision"])
    parser.add_argument("names", nargs="*", help="the default is all")
    arguments, verdicts = parser.parse_args(), defaultdict(list)
    warnings.simplefilter("ignore")
    for name, *case in import_module(f"benchmarks.models.{arguments.zoo}").list_models():
        if name in (arguments.names or [name]):
            verdict, detail = judge(*case)
            verdicts[verdict].append(name)
            if detail:
                print(f"{name}: {verdict}: {detail}", flush=True)
    for verdict, names in sorted(verdicts.items()):
        print(f"{verdict}: {len(names)}")
    return "misread" in verdicts


if __name__ == "__main__":
    sys.exit(main())
