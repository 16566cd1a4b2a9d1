"""The stages, most valuable first. Only a worker imports their modules."""

from benchmarks.gpu.rows import Stage

STAGES = (
    Stage(
        "kernel",
        f"{__name__}.kernel:rows",
        weight=4,
        caption="steps against torch.optim's, with errors relative to the displacement",
        must_finish=True,
    ),
    Stage(
        "times",
        f"{__name__}.times:timed_rows",
        weight=5,
        caption="one step with a scheduler, as xpoptim / torch. A slow one is still ok",
    ),
    # The profiler slows every later launch in its process, so it has one of its own.
    Stage("times", f"{__name__}.times:profiled_rows", weight=3),
    Stage(
        "training",
        f"{__name__}.training:rows",
        weight=2,
        caption="the transformer's held-out loss, as xpoptim / torch",
    ),
    Stage(
        "graphs",
        f"{__name__}.graphs:rows",
        weight=1.5,
        caption="replays and loss scaling against torch.optim's plain steps",
    ),
    Stage(
        "conformance",
        f"{__name__}.conformance:rows",
        weight=3,
        caption="the number of rules, and of their cases",
        needs_torch=False,
        is_parallel=True,
    ),
)
