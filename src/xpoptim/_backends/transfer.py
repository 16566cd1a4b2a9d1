"""Moving whole arrays to the host and back, as a checkpoint must. A step never does this."""

import importlib
import sys
from typing import Any

import array_api_compat
import numpy as np
import numpy.typing as npt

from xpoptim._backends import NUMPY, Backend, backend_of
from xpoptim._typing import Array, Shape

Host = npt.NDArray[Any]


class Transfer:
    """The defaults use nothing but the standard."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def spec(self, x: Array) -> tuple[str, Shape]:
        """Return the dtype and shape of `fetch(x)`."""
        return self.backend.dtype_name(x), tuple(map(int, x.shape))

    def refusal(self, x: Array) -> str | None:
        """Say what `x` is, if its values cannot be fetched."""
        return self.backend.refusal(x)

    def holds(self, dtype: str, like: Array) -> bool:
        """Tell whether an array beside `like` can have this dtype."""
        if dtype == "float64":
            return self.backend.name_of(self.backend.widest_float(like)) == dtype
        try:
            self.backend.dtype(dtype)
        except AttributeError:
            return False
        return True

    def fetch(self, x: Array) -> Host:
        """Return the values of `x`, without a copy if they are on the host."""
        if not hasattr(x, "__dlpack__"):
            return np.asarray(x)
        home = self.backend.device(self.backend.xp.zeros(()))
        return np.from_dlpack(array_api_compat.to_device(x, home))

    def beside(self, values: Host, like: Array) -> Array:
        """Put `values` where `like` is, and lay them out like it if they have its shape.

        The result may share memory with `values`.
        """
        return self.backend.xp.asarray(values, **self.backend.at(like))

    def parameter(self, values: Host, like: Array) -> Array:
        """Return `values` as an array that can take the place of the parameter `like`."""
        return self.beside(values, like)


class _NumPy(Transfer):
    def holds(self, dtype: str, like: Array) -> bool:
        return True

    def fetch(self, x: Array) -> Host:
        return np.asarray(x)

    def beside(self, values: Host, like: Array) -> Array:
        # A kernel needs one memory order for a parameter, its slots and its gradient.
        if values.shape != like.shape or like.flags.c_contiguous or 0 in like.strides:
            return np.asarray(values, order="C")
        made = np.empty_like(like, dtype=values.dtype, subok=False)
        made[...] = values
        return made


class _Torch(Transfer):
    def refusal(self, x: Array) -> str | None:
        return "a meta tensor, which has no values" if x.is_meta else super().refusal(x)

    def holds(self, dtype: str, like: Array) -> bool:
        return dtype != "float64" or like.device.type != "mps"

    def fetch(self, x: Array) -> Host:
        x = x.detach()
        x = x.full_tensor() if hasattr(x, "device_mesh") else x
        x = x.cpu().resolve_conj().resolve_neg()
        if self.backend.dtype_name(x) != "bfloat16":
            return np.asarray(x.numpy())
        bits = x.view(self.backend.dtype("int16"))
        return np.asarray(bits.numpy()).view(NUMPY.dtype("bfloat16"))

    def beside(self, values: Host, like: Array) -> Array:
        torch, values = sys.modules["torch"], np.asarray(values, order="C")
        if values.dtype.name == "bfloat16":
            made = torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
        else:
            made = torch.from_numpy(values)
        if hasattr(like, "device_mesh"):
            return self._distributed(made, like)
        device = "cpu" if like.is_meta else like.device
        if made.shape != like.shape or like.is_contiguous() or 0 in like.stride():
            return made.to(device)
        return torch.empty_like(like, dtype=made.dtype, device=device).copy_(made)

    def _distributed(self, made: Array, like: Array) -> Array:
        if not made.shape and like.shape:
            return made.to(like.device)  # a plain 0-d tensor mixes with any DTensor
        dtensor = importlib.import_module("torch.distributed.tensor")
        placements = like.placements if made.shape == like.shape else None
        # Every rank has read the whole array, so each cuts out its own part.
        return dtensor.distribute_tensor(made, like.device_mesh, placements, src_data_rank=None)

    def parameter(self, values: Host, like: Array) -> Array:
        made, parameter = self.beside(values, like), sys.modules["torch"].nn.Parameter
        if isinstance(like, parameter):
            return parameter(made, like.requires_grad)
        return made.requires_grad_(like.requires_grad)


class _Jax(Transfer):
    """`like` may also be a `ShapeDtypeStruct`, or an array that has been donated."""

    @property
    def _jax(self) -> Any:
        return sys.modules["jax"]

    def _is_key(self, x: Array) -> bool:
        return bool(self._jax.dtypes.issubdtype(x.dtype, self._jax.dtypes.prng_key))

    def spec(self, x: Array) -> tuple[str, Shape]:
        jax = self._jax
        return super().spec(jax.eval_shape(jax.random.key_data, x) if self._is_key(x) else x)

    def refusal(self, x: Array) -> str | None:
        if isinstance(x, self._jax.core.Tracer):
            return "traced: save outside jax.jit"
        if isinstance(x, self._jax.ShapeDtypeStruct):
            return "a ShapeDtypeStruct, which has no values"
        if not (x.is_fully_addressable or x.is_fully_replicated):
            return "sharded over several processes: gather it first"
        return super().refusal(x)

    def holds(self, dtype: str, like: Array) -> bool:
        return bool(self._jax.dtypes.canonicalize_dtype(NUMPY.dtype(dtype)).name == dtype)

    def fetch(self, x: Array) -> Host:
        x = self._jax.random.key_data(x) if self._is_key(x) else x
        # An array keeps any host copy that is made of it, so the copy is made of a temporary.
        in_place = [device.platform for device in x.devices()] == ["cpu"]
        return np.asarray(x if in_place else x.copy())

    def beside(self, values: Host, like: Array) -> Array:
        jax = self._jax
        sharding = getattr(like, "sharding", None) if getattr(like, "committed", True) else None
        if sharding is not None and values.shape != like.shape and len(sharding.device_set) > 1:
            mesh = getattr(sharding, "mesh", None)
            sharding = None if mesh is None else jax.NamedSharding(mesh, jax.P())
        return jax.device_put(values, sharding)

    def parameter(self, values: Host, like: Array) -> Array:
        made = self.beside(values, like)
        if not self._is_key(like):
            return made
        found = []
        self._jax.eval_shape(lambda key: found.append(self._jax.random.key_impl(key)), like)
        return self._jax.random.wrap_key_data(made, impl=found[0])


class _CuPy(Transfer):
    def holds(self, dtype: str, like: Array) -> bool:
        return True

    def fetch(self, x: Array) -> Host:
        with self.backend.on_device(x):
            return np.asarray(x.get())

    def beside(self, values: Host, like: Array) -> Array:
        made = self.backend.from_host(np.asarray(values, order="C"), like)
        if made.shape != like.shape or like.flags.c_contiguous or 0 in like.strides:
            return made
        with self.backend.on_device(like):
            ordered = self.backend.xp.empty_like(like, dtype=made.dtype)
            ordered[...] = made
        return ordered


_KINDS = {"NumPy": _NumPy, "torch": _Torch, "JAX": _Jax, "CuPy": _CuPy}


def transfer_of(x: Any) -> Transfer | None:
    """Return the transfer for an array or a description of one, or None for anything else."""
    backend = backend_of(x)
    if isinstance(x, getattr(sys.modules.get("jax"), "ShapeDtypeStruct", ())):
        from xpoptim._backends.jax import JAX

        backend = JAX
    return None if backend is None else _KINDS.get(backend.name, Transfer)(backend)
