"""The names by which pickles and `.keras` files refer to the parts of an optimizer.

A name here loads in every later release. They are for files: a program has no use for them.
"""

import importlib
from typing import Any

from xpoptim._util.stored import CLASSES

# The module to import for each name. Those that `import xpoptim` defines need no entry.
_HOMES = {
    "_checkpoint.old_forms": "Slowed",
    "like._masks": "AxesFunction MaskFunction",
    "like._mindspore": "FilteredSelector MappedSelector TrustedRule undecayed",
    "like.keras": "KerasRate KerasSearch",
    "like.mxnet": "MXNetSchedule",
    "like.optax": "OptaxNextStep",
    "adapters.keras": "KerasWrapped",
    "adapters.mxnet": "MXNetState MXNetWrapped",
    "adapters.optax": "OptaxNamed OptaxState OptaxWrapped",
    "adapters.tensorlayer": "PolledRate VariableStore",
    "adapters._shared.tf_store": "TensorFlowStore",
    "adapters.torch": "TorchClass TorchWholeModel TorchWrapped construct_torch_class",
    "adapters.tvm": "TVMFunction TVMLeaves TVMSlots",
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            importlib.import_module(f"xpoptim.{home}")
    if name not in CLASSES:
        raise AttributeError(
            f"xpoptim has no stored name {name!r}: is the file of a later release?"
        )
    return CLASSES[name]
