"""All that a checkpoint takes from a model: its parameters, its buffers, and their forms."""

import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from xpoptim._backends import backend_of_template
from xpoptim._compat.module_names import (
    list_stored_buffers,
    name_variables,
    unwrap_names,
    unwrap_path,
)
from xpoptim._models.forms import Form, Path, Use, read_forms, spell_loosely, split_name
from xpoptim._models.walk import find_framework, list_weights
from xpoptim._state.tree import Flat, flatten
from xpoptim._util.objects import is_a
from xpoptim._util.typing import Array, Tree

_MARK = "xpoptim_model"


class Contents(NamedTuple):
    """A model's arrays, in the tree that its framework loads.

    Attributes:
        forms: None for a plain tree, which shows nothing but names.
    """

    tree: Flat
    forms: dict[str, Form] | None


def read_contents(model: Any) -> Contents:
    """Read a model, a dict from `with_model`, or any other tree."""
    readers = {"keras": _read_keras, "torch": _read_torch, "flax": _read_nnx, "mlx": _read_mlx}
    if (framework := find_framework(model)) is not None:
        return readers[framework](model, read_forms(list_weights(model).weights))
    if is_a(model, "equinox.Module"):
        return Contents(flatten(model), read_forms(list_weights(model).weights))
    if not (isinstance(model, OrderedDict) and hasattr(model, _MARK)):
        return Contents(flatten(model), None)
    buffers, fields = getattr(model, _MARK)
    tree = flatten({**model, **{name: x for name, x in buffers.items() if name not in model}})
    forms = {}
    for name, x in tree.by_name().items():
        shape, form = tuple(getattr(x, "shape", ())), fields.get(name)
        is_unchanged = form is not None and form[0] == shape
        forms[name] = Form(*form) if is_unchanged else Form.plain(shape, split_name(name))
    return Contents(tree, forms)


def with_model(params: Mapping[str, Array], model: Any) -> dict[str, Array]:
    """Return `params` as a dict from which `save` also takes the buffers and layouts of `model`.

    The note is an attribute with plain data, like the metadata of torch's `state_dict`. So the dict
    is a tree of just these parameters for every library, and keeps no reference to the model.
    """
    tree, forms = read_contents(model)
    buffers = {name: x for name, x in tree.by_name().items() if name not in params}
    fields = {
        name: tuple(
            form._replace(use="frozen") if name in buffers and form.use == "trained" else form
        )
        for name, form in (forms or {}).items()
    }
    marked = OrderedDict(params)
    setattr(marked, _MARK, (buffers, fields))
    return marked


def guess_forms(tree: Tree) -> dict[str, Form]:
    """Read a plain tree by its names."""
    forms = read_forms(list_weights(tree).weights)
    return {name: x._replace(paths=spell_loosely(x.paths[0])) for name, x in forms.items()}


def _read_torch(model: Any, read: dict[str, Form]) -> Contents:
    params = dict(model.named_parameters(remove_duplicate=False))
    bare = dict(zip(params, unwrap_names(list(params)), strict=True))
    arrays, forms, firsts = params | list_stored_buffers(model), dict[str, Form](), dict[int, str]()
    for name, x in arrays.items():
        path = tuple(label for label, _ in unwrap_path(name))
        if (first := firsts.setdefault(id(x), name)) != name:
            forms[name] = forms[first]._replace(paths=(path,), tied_to=first)
        elif name in params:
            forms[name] = read[bare[name]]
        else:
            forms[name] = Form.plain(tuple(x.shape), path, _find_use_of_buffer(model, name))
    return Contents(flatten(arrays), forms)


def _find_use_of_buffer(model: Any, name: str) -> Use:
    """BatchNorm reads its count only when it has no momentum."""
    path, _, key = name.rpartition(".")
    is_count = key == "num_batches_tracked"
    return "count" if is_count and getattr(model.get_submodule(path), "momentum", None) else "fixed"


def _read_mlx(model: Any, read: dict[str, Form]) -> Contents:
    return Contents(flatten(model.parameters()), read)


def _read_nnx(model: Any, read: dict[str, Form]) -> Contents:
    nnx = sys.modules["flax.nnx"]
    tree, random = flatten(nnx.state(model)), set(flatten(nnx.state(model, nnx.RngState)).names)
    forms = {}
    for name, x in tree.by_name().items():
        if backend_of_template(x) is not None:
            use: Use = "random" if name in random else "fixed"
            forms[name] = read.get(name) or Form.plain(tuple(x.shape), split_name(name), use)
    return Contents(tree, forms)


def _read_keras(model: Any, read: dict[str, Form]) -> Contents:
    variables = model.trainable_variables + model.non_trainable_variables
    names = dict(zip(map(id, variables), name_variables(variables), strict=True))
    places: dict[int, tuple[Path, Path]] = {}
    for variable, by_name, by_position in _list_keras_places(model, (), ()):
        places.setdefault(id(variable), ((*by_name, variable.name), (*by_position, variable.name)))
    arrays, forms = {}, {}
    for variable in model.weights:
        name, own = names[id(variable)], spell_loosely(split_name(variable.path))
        arrays[name] = variable.value
        forms[name] = read[name]._replace(paths=(*places[id(variable)], *own))
    return Contents(flatten(arrays), forms)


def _list_keras_places(
    layer: Any, by_name: Path, by_position: Path
) -> Iterator[tuple[Any, Path, Path]]:
    """Yield the weights, the innermost first. A layer with no attribute has a name and a place."""
    from xpoptim._compat.keras import find_sublayers

    for position, (labels, child) in enumerate(find_sublayers(layer)):
        named, placed = labels or (child.name,), labels or (str(position),)
        yield from _list_keras_places(child, by_name + named, by_position + placed)
    yield from ((variable, by_name, by_position) for variable in layer.weights)
