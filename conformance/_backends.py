"""The array libraries that the suite runs on, and how NumPy data gets to them and back."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias
from unittest import mock

import numpy as np
import numpy.typing as npt

from xpoptim._backends import NUMPY, require_array
from xpoptim._state.tree import flatten
from xpoptim._util.messages import suggest
from xpoptim._util.typing import Array, Tree
from xpoptim.conformance._opaque import OpaqueArray

Values: TypeAlias = npt.NDArray[Any]

DTYPES: tuple[str, ...] = ("float64", "float32", "bfloat16", "float16")
PATHS = ("eager", "fused", "jit")
USUAL = ("numpy", "torch", "torch:cuda", "jax", "cupy", "array_api_strict")
"""Those that are run if they are installed. The others take long to import or to run."""
KNOWN = (*USUAL, "dask", "tensorflow", "mlx", "paddle", "ndonnx")
_ALIASES = {"jax.numpy": "jax", "dask.array": "dask", "torch:cpu": "torch", "mlx.core": "mlx"}
_BFLOAT16 = NUMPY.dtype("bfloat16")


class UnavailableError(Exception):
    """A library cannot be used here. The message says why."""


class Library:
    """Any module that follows the standard. Subclasses know more about one library."""

    paths: tuple[str, ...] = ("eager",)
    dtypes: tuple[str, ...] = DTYPES[:2]
    device: Any = None
    _maker = "asarray"
    has_views = True
    slow_when_eager = False
    hides_values = False
    """Whether `blindly` works."""
    compiles = False
    """Whether its "jit" path is `compiled`, and not something that the engine does."""

    def __init__(self, name: str, module: str | None = None) -> None:
        self.name = self.label = name
        self.module: Any = importlib.import_module(module or name)
        package = sys.modules[self.module.__name__.partition(".")[0]]
        self.version = str(getattr(package, "__version__", ""))
        if not hasattr(self.module, self._maker):
            raise UnavailableError("it is not an Array API module: it has no asarray")
        self.sample = getattr(self.module, self._maker)([0.0])
        self.backend = require_array(self.sample, f"an array of {name}")
        self.xp = self.backend.xp

    def put(self, values: Values) -> Array:
        """Copy a NumPy array to this library."""
        dtype = getattr(self.xp, values.dtype.name)
        placed = {} if self.device is None else {"device": self.device}
        flat = self.xp.asarray(values.ravel().tolist(), dtype=dtype, **placed)
        return self.xp.reshape(flat, values.shape)

    def get(self, x: Array) -> Values:
        """Copy an array of this library to NumPy."""
        with suppress(AttributeError, BufferError, RuntimeError, TypeError):
            return np.from_dlpack(x).copy()
        flat = self.xp.reshape(x, (-1,))
        return np.array([float(flat[i]) for i in range(flat.shape[0])]).reshape(x.shape)

    def using(self, dtype: str) -> AbstractContextManager[Any]:
        """Return the context in which this library computes in `dtype`."""
        return nullcontext()

    def settle(self, tree: Tree) -> Tree:
        """Finish whatever work a lazy library has put off."""
        return tree

    def compiled(self, function: Callable[..., Tree], inputs: Tree) -> Callable[..., Tree]:
        """Compile a function of trees that are like `inputs`."""
        raise NotImplementedError

    def blindly(self, function: Callable[..., Any], *inputs: Mapping[str, Values]) -> None:
        """Call `function` on arrays like `inputs`, whose values cannot be read."""
        raise NotImplementedError


class _Standard(Library):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        if hasattr(self.xp, "__array_namespace_info__"):
            offered = self.xp.__array_namespace_info__().dtypes(device=None, kind=None)
            self.dtypes = tuple(dtype for dtype in self.dtypes if dtype in offered)


class _NumPy(Library):
    paths = ("eager", "fused")
    dtypes = DTYPES
    hides_values = True

    def put(self, values: Values) -> Array:
        return np.array(values)

    def get(self, x: Array) -> Values:
        return np.array(x)

    def blindly(self, function: Callable[..., Any], *inputs: Mapping[str, Values]) -> None:
        function(*({name: OpaqueArray(x) for name, x in tree.items()} for tree in inputs))


class _Torch(Library):
    paths = ("eager", "fused")
    dtypes = DTYPES
    hides_values = True

    def __init__(self, name: str) -> None:
        super().__init__(name, "torch")
        torch = self.module
        self.device = torch.device(name.partition(":")[2] or "cpu")
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise UnavailableError("torch sees no CUDA device")
        if self.device.type == "mps":
            self.dtypes = DTYPES[1:]
        self.get(self.put(np.zeros(1, "float32")))

    def put(self, values: Values) -> Array:
        torch = self.module
        if values.dtype == _BFLOAT16:
            return self.put(values.astype("float32")).to(torch.bfloat16)
        return torch.from_numpy(np.array(values, order="C")).to(self.device)

    def get(self, x: Array) -> Values:
        if x.dtype == self.module.bfloat16:
            return self.get(x.float()).astype(_BFLOAT16)
        return np.array(x.detach().cpu().numpy())

    def blindly(self, function: Callable[..., Any], *inputs: Mapping[str, Values]) -> None:
        function(*({name: self.put(x).to("meta") for name, x in tree.items()} for tree in inputs))


class _Jax(Library):
    paths = ("eager", "jit")
    dtypes = DTYPES
    has_views = False
    slow_when_eager = True
    hides_values = True

    def __init__(self, name: str) -> None:
        super().__init__(name, "jax.numpy")
        self._jax = sys.modules["jax"]

    def put(self, values: Values) -> Array:
        return self._jax.device_put(np.array(values), may_alias=False)

    def get(self, x: Array) -> Values:
        return np.array(x)

    def using(self, dtype: str) -> AbstractContextManager[Any]:
        from xpoptim._compat.jax import enable_x64

        context: AbstractContextManager[Any] = enable_x64(dtype == "float64")
        return context

    def blindly(self, function: Callable[..., Any], *inputs: Mapping[str, Values]) -> None:
        self._jax.eval_shape(function, *inputs)


class _CuPy(Library):
    paths = ("eager", "fused")
    dtypes = DTYPES

    def put(self, values: Values) -> Array:
        return self.module.array(values)

    def get(self, x: Array) -> Values:
        return np.array(self.module.asnumpy(x))


class _Strict(Library):
    slow_when_eager = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.label = "strict"
        # Not the default device, so that an array made without `device=` is an error.
        self.device = self.module.Device("device1")


class _Dask(Library):
    has_views = False
    slow_when_eager = True

    def __init__(self, name: str) -> None:
        super().__init__(name, "dask.array")
        self._dask = sys.modules["dask"]

    def put(self, values: Values) -> Array:
        return self.module.from_array(np.array(values), chunks=32)

    def get(self, x: Array) -> Values:
        return np.array(x)

    def using(self, dtype: str) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = self._dask.config.set(scheduler="synchronous")
        return context

    def settle(self, tree: Tree) -> Tree:
        return self._dask.persist(tree, optimize_graph=False)[0]


class _Moved(Library):
    """A library whose backend knows the way to NumPy and back."""

    dtypes = DTYPES
    has_views = False

    def put(self, values: Values) -> Array:
        return self.backend.from_numpy(np.array(values), self.sample)

    def get(self, x: Array) -> Values:
        return np.array(self.backend.fetch(x))


class _TensorFlow(_Moved):
    paths = ("eager", "jit")
    hides_values = compiles = slow_when_eager = True
    _maker = "constant"

    def compiled(self, function: Callable[..., Tree], inputs: Tree) -> Callable[..., Tree]:
        return self.module.function(function, autograph=False, jit_compile=True)  # type: ignore[no-any-return]

    def blindly(self, function: Callable[..., Any], *inputs: Mapping[str, Values]) -> None:
        tf = self.module
        specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), inputs)
        tf.function(function, autograph=False).get_concrete_function(*specs)


class _Mlx(_Moved):
    paths = ("eager", "jit")

    def __init__(self, name: str) -> None:
        super().__init__(name, "mlx.core")
        self.version = self.module.__version__
        self.dtypes = DTYPES if self.backend.has_float64(self.sample) else DTYPES[1:]


class _Paddle(_Moved):
    slow_when_eager = True


class _Ndonnx(_Moved):
    """It starts onnxruntime for each eager operation, so steps are exported and run as models."""

    paths = ("jit",)
    dtypes = ("float64", "float32", "float16")
    hides_values = compiles = True

    def _inputs(self, tree: Tree) -> dict[str, Array]:
        leaves = enumerate(flatten(tree).leaves)
        return {
            f"in{i}": self.module.argument(shape=x.shape, dtype=getattr(self.xp, str(x.dtype)))
            for i, x in leaves
        }

    def compiled(self, function: Callable[..., Tree], inputs: Tree) -> Callable[..., Tree]:
        given = self._inputs(inputs)
        made = flatten(function(*flatten(inputs).rebuild(list(given.values()))))
        model = self.module.build(given, {f"out{i}": x for i, x in enumerate(made.leaves)})
        runtime = importlib.import_module("onnxruntime")
        options = runtime.SessionOptions()  # its rewrites round float64 constants to float32
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = runtime.InferenceSession(model.SerializeToString(), options)

        def run(*trees: Tree) -> Tree:
            values = dict(zip(given, map(self.get, flatten(trees).leaves), strict=True))
            return made.rebuild(list(map(self.put, session.run(None, values))))

        return run

    def blindly(self, function: Callable[..., Any], *inputs: Mapping[str, Values]) -> None:
        function(*flatten(inputs).rebuild(list(self._inputs(inputs).values())))


_KINDS: dict[str, type[Library]] = {
    "numpy": _NumPy,
    "jax": _Jax,
    "cupy": _CuPy,
    "array_api_strict": _Strict,
    "dask": _Dask,
    "tensorflow": _TensorFlow,
    "mlx": _Mlx,
    "paddle": _Paddle,
    "ndonnx": _Ndonnx,
}


def canonical(name: str) -> str:
    """Return the name under which a backend is reported."""
    spelled = name.lower().replace("-", "_")
    return _ALIASES.get(spelled, spelled if spelled in KNOWN else name)


@cache
def load(name: str) -> Library:
    """Import the library with the canonical `name`, or raise `UnavailableError`."""
    kind = _Torch if name.partition(":")[0] == "torch" else _KINDS.get(name, _Standard)
    try:
        return kind(name)
    except UnavailableError:
        raise
    except Exception as error:  # a driver or a broken install may raise anything
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and name.startswith(missing):
            hint = "" if name in KNOWN else suggest(name, KNOWN)
            raise UnavailableError(f"not installed{'.' * bool(hint)}{hint}") from error
        first_line = str(error).strip().partition("\n")[0]
        raise UnavailableError(f"{type(error).__name__}: {first_line}") from error


@dataclass(frozen=True)
class Cell:
    """One place where steps are taken."""

    library: Library
    path: str
    dtype: str

    @contextmanager
    def active(self) -> Iterator[None]:
        """Select this cell's path and dtype for the steps taken inside the block."""
        with ExitStack() as stack:
            if self.path == "eager" or os.environ.get("XPOPTIM_FUSE") == "0":
                fuse = "0" if self.path == "eager" else "1"
                stack.enter_context(mock.patch.dict(os.environ, XPOPTIM_FUSE=fuse))
            stack.enter_context(self.library.using(self.dtype))
            yield

    def put(self, arrays: Mapping[str, Values | None]) -> dict[str, Array]:
        dtype = NUMPY.dtype(self.dtype)
        return {
            name: None if x is None else self.library.put(np.asarray(x).astype(dtype))
            for name, x in arrays.items()
        }

    def get(self, arrays: Mapping[str, Array]) -> dict[str, Values]:
        # Counters stay on the host beside some libraries' arrays.
        return {
            name: np.array(x) if isinstance(x, np.ndarray) else self.library.get(x)
            for name, x in arrays.items()
        }


REFERENCE = Cell(load("numpy"), "eager", "float64")
"""Where a rule runs as it is written, on plain NumPy arrays."""
