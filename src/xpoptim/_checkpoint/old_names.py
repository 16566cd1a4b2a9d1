"""The private paths that files of released versions name, and what each of them is today.

Importing such a path gives a module that has just these names. Nothing but loading may use one.
"""

import sys
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

_FORMS = "_checkpoint.old_forms"


def _public(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


OLD_NAMES = {
    "_fields": {"Signed": "stored.Signed"},
    "_gradients": _public("Clipped all_finite clip_by_global_norm"),
    "_groups": _public("Groups")
    | {"_Changed": "stored.ChangedSelector", "_UNSET": "_compose.groups.UNSET"},
    "_language": _public("cond model_sum"),
    "_minimize": _public("minimize") | {"Minimum": "stored.Minimum"},
    "_rule": _public("bias_correction"),
    "_rules.adafactor": _public("Adafactor"),
    "_rules.adagrad": _public("Adadelta Adagrad"),
    "_rules.adam": _public("Adam AdamW Adamax NAdam RAdam"),
    "_rules.ftrl": _public("FTRL"),
    "_rules.layerwise": _public("LAMB LARS"),
    "_rules.muon": _public("Muon"),
    "_rules.rmsprop": _public("RMSprop"),
    "_rules.sgd": _public("ASGD SGD"),
    "_rules.sign": _public("Lion Rprop"),
    "_rules.wrappers": _public("Accumulate Cautious Clipped EMA Lookahead"),
    "_sparse": _public("RowSparse"),
    "_state": {"Storage": "host.Storage"},
    "_storage": {"Storage": "host.Storage"},
    "_wrappers": {"_Slowed": "stored.Slowed"},
    "like._masks": {name: f"stored.{name}" for name in ("AxesFunction", "MaskFunction")},
    "like._mindspore": {
        "_Filtered": "stored.FilteredSelector",
        "_Then": "stored.MappedSelector",
        "_Trusted": "stored.TrustedRule",
    },
    "like.keras": {"_Rate": "stored.KerasRate", "_Search": "stored.KerasSearch"},
    "like.mxnet": {"_ByUpdate": "stored.MXNetSchedule"},
    "like.optax": {"_Next": "stored.OptaxNextStep"},
    "adapters._keras_wrap": {"Wrapped": "stored.KerasWrapped"},
    "adapters._optax_transform": {
        "Named": "stored.OptaxNamed",
        "Wrapped": "stored.OptaxWrapped",
        "WrappedState": "stored.OptaxState",
    },
    "adapters._settings": {"Precision": f"{_FORMS}.LongStorage", "_Polled": "stored.PolledRate"},
    "adapters._shared.settings": {"_Polled": "stored.PolledRate"},
    "adapters._shared.store": {"Store": "stored.VariableStore"},
    "adapters._shared.tf_store": {"GraphStore": "stored.TensorFlowStore"},
    "adapters._store": {"Store": "stored.VariableStore"},
    "adapters._torch_state": {"Storage": f"{_FORMS}.LongStorage"},
    "adapters._torch_wrap": {"Whole": f"{_FORMS}.TorchWhole", "Wrapped": "stored.TorchWrapped"},
    "adapters._variables": dict.fromkeys(
        ("Access", "_Flax", "_JaxRef", "_Keras", "_MindSpore", "_TensorFlow"), f"{_FORMS}.Unused"
    ),
    "adapters._whole": {"WholeStore": f"{_FORMS}.WholeStore", "_Member": f"{_FORMS}.Member"},
    "adapters.keras._wrap": {"Wrapped": "stored.KerasWrapped"},
    "adapters.mxnet": {"_Opaque": "stored.MXNetState", "_Wrapped": "stored.MXNetWrapped"},
    "adapters.optax._evaluation": {"eval_params": "adapters.optax.eval_params"},
    "adapters.optax._transform": {
        "Named": "stored.OptaxNamed",
        "Wrapped": "stored.OptaxWrapped",
        "WrappedState": "stored.OptaxState",
    },
    "adapters.torch._classes": {"_Made": "stored.TorchClass", "_fields": f"{_FORMS}.torch_fields"},
    "adapters.torch._wrap": {
        "WholeModel": "stored.TorchWholeModel",
        "Wrapped": "stored.TorchWrapped",
    },
    "adapters.tvm": {
        "_BySlot": "stored.TVMSlots",
        "_Function": "stored.TVMFunction",
        "_Leaves": "stored.TVMLeaves",
    },
}
"""By module and name, all within `xpoptim`. A module that is still there answers for itself."""


def _look_up(module: str, name: str) -> Any:
    if name not in OLD_NAMES[module]:
        raise AttributeError(f"module 'xpoptim.{module}' has no attribute {name!r}")
    home, _, today = f"xpoptim.{OLD_NAMES[module][name]}".rpartition(".")
    return resolve_name(f"{home}:{today}")


class _OldModules:
    """The last finder of `sys.meta_path`, so it is asked only for what no longer exists."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        is_old = package == "xpoptim" and module in OLD_NAMES
        return ModuleSpec(name, self) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_look_up, module.__name__.partition(".")[2])


def install() -> None:
    """Make the old paths importable, and give their names to the packages that took their place."""
    finder = _OldModules()
    sys.meta_path.append(finder)
    for package in ("xpoptim._minimize", "xpoptim._state"):
        finder.exec_module(sys.modules[package])
