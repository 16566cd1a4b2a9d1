"""The recipe in docs/devices.md."""

import dask
import dask.array
import numpy as np

import xpoptim as xo


def tasks_after(steps, persist):
    opt, w = xo.Adam(0.1), dask.array.ones(4, chunks=2)
    state = opt.init(w)
    for _ in range(steps):
        w, state = opt.step(w, dask.array.ones(4, chunks=2), state)
        if persist:
            w, state = dask.persist(w, state, scheduler="synchronous")
    # With a constant gradient, Adam moves by lr on every step, less its eps.
    np.testing.assert_allclose(1 - w.compute(scheduler="synchronous"), 0.1 * steps, rtol=1e-7)
    return sum(len(x.dask) for x in (w, state["step"], *state["slots"][""].values()))


def test_persisting_keeps_the_graph_from_growing():
    assert tasks_after(1, persist=True) == tasks_after(3, persist=True)
    assert tasks_after(1, persist=False) < tasks_after(3, persist=False)
