"""How `xo.for_model` reads real architectures: `python -m benchmarks.models`."""
