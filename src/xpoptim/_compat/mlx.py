"""All that is used of MLX's private names."""

from typing import Any


def find_schedule(optimizer: Any) -> Any:
    """Return the function that gives one of MLX's optimizers its rate, if it has one."""
    return optimizer._schedulers.get("learning_rate")
