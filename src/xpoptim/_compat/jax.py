"""All that is used of JAX's private names, and of those that differ between its releases."""

import inspect
from typing import Any

import jax
import jax.experimental
from jax._src.core import trace_state_clean
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters.partial_eval import dce_jaxpr

from xpoptim._compat import versions

versions.require("jax")

enable_x64: Any = (vars(jax.experimental) | vars(jax))["enable_x64"]

CAN_KEEP_CALLS = "x" in inspect.signature(set_xla_metadata).parameters


def keep_call(result: Any) -> Any:
    """Return a result of a jitted function, whose call XLA then does not inline."""
    return set_xla_metadata(result, inlineable="false")  # type: ignore[no-untyped-call]


def is_tracing() -> bool:
    return not trace_state_clean()


def used_inputs(jaxpr: Any) -> list[bool]:
    """Tell for each input of a jaxpr whether any output depends on it."""
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
