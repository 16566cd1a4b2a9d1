"""Listing the weights of any framework's model, or of a plain tree. Nothing is imported."""

import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from xpoptim._compat.module_names import name_variables, unwrap_names, unwrap_path
from xpoptim._models.weight import Weight
from xpoptim._state.tree import flatten
from xpoptim._util.messages import parameter, type_name
from xpoptim._util.objects import is_a

_MODULES = ("keras.Layer", "torch.nn.Module", "flax.nnx.Module", "mlx.nn.Module")


class Listing(NamedTuple):
    """A model's weights.

    Attributes:
        is_ordered: Whether they come as they were defined. Otherwise they are sorted by name.
        declared_heads: The modules that the model itself calls its output layer.
    """

    weights: list[Weight]
    is_ordered: bool
    declared_heads: tuple[Any, ...] = ()


def is_module(model: Any) -> bool:
    return is_a(model, *_MODULES)


def find_framework(model: Any) -> str | None:
    """Name the package of a module. A Keras layer may be torch's too, and counts as Keras's."""
    return next((kind.partition(".")[0] for kind in _MODULES if is_a(model, kind)), None)


def list_weights(model: Any) -> Listing:
    walks = {"keras": _walk_keras, "torch": _walk_torch, "flax": _walk_nnx, "mlx": _walk_mlx}
    listing = walks.get(find_framework(model) or "", _walk_tree)(model)
    if not listing.weights:
        raise TypeError(
            "expected a torch, Keras, Flax NNX or MLX model that has been built, or a tree of "
            f"arrays, found {type_name(model)}{' with no parameters' * is_module(model)}"
        )
    if not listing.is_ordered:
        listing.weights.sort(key=lambda x: re.sub(r"\d+", lambda n: n[0].zfill(9), x.name))
    return listing


def _make_weight(name: str, array: Any, modules: dict[str, Any]) -> Weight:
    """Describe a parameter, given all modules by their dotted paths."""
    steps = unwrap_path(name)
    holders = [modules.get(prefix) for _, prefix in steps[-2:]]
    return Weight([name], array, tuple(x for x, _ in steps), holders[-1:], holders[0])


def _walk_torch(model: Any) -> Listing:
    modules = dict(model.named_modules(remove_duplicate=False))
    found = [
        (f"{path}.{key}" if path else key, param)
        for path, module in modules.items()
        for key, param in module.named_parameters(recurse=False, remove_duplicate=False)
    ]
    weights: dict[int, Weight] = {}
    for (name, param), bare in zip(found, unwrap_names([name for name, _ in found]), strict=True):
        if is_a(param, "torch.nn.UninitializedParameter"):
            raise ValueError(f"{parameter(bare)} has no shape yet: call the model once first")
        new = _make_weight(name, param, modules)
        new.names, new.is_frozen = [bare], not param.requires_grad
        if (first := weights.setdefault(id(param), new)) is not new:
            first.names += new.names
            first.owners += new.owners
    asked = (x.get_output_embeddings() for x in modules.values() if _declares_head(x))
    return Listing(list(weights.values()), True, tuple(x for x in asked if x is not None))


def _declares_head(module: Any) -> bool:
    return callable(getattr(type(module), "get_output_embeddings", None))


def _walk_mlx(model: Any) -> Listing:
    modules, trained = dict(model.named_modules()), flatten(model.trainable_parameters()).by_name()
    weights = []
    for name, array in flatten(model.parameters()).by_name().items():
        weights.append(_make_weight(name, array, modules))
        weights[-1].is_frozen = name not in trained
    return Listing(weights, True)


def _walk_nnx(model: Any) -> Listing:
    nnx = sys.modules["flax.nnx"]
    nodes = {".".join(map(str, path)): node for path, node in nnx.iter_graph(model)}
    params = flatten(nnx.state(model, nnx.Param), _has_shape_and_no_value).by_name()
    return Listing([_make_weight(name, x, nodes) for name, x in params.items()], False)


def _has_shape_and_no_value(x: Any) -> bool:
    """Tell an array, or what only describes one, from a box that passes on its shape."""
    return hasattr(x, "shape") and hasattr(x, "dtype") and not is_a(x, "flax.nnx.Variable")


def _walk_tree(tree: Any) -> Listing:
    leaves = flatten(tree, _has_shape_and_no_value).by_name()
    weights = []
    for name, leaf in leaves.items():
        if _has_shape_and_no_value(leaf):
            # Haiku has slashes in its keys, and Flax puts an annotated array in a box.
            path = re.split(r"[./]", re.sub(r"(?<=kernel|..bias|.scale|edding)\.value$", "", name))
            weights.append(Weight([name], leaf, tuple(path), _find_equinox_layer(tree, path)))
    places = {name: i for i, name in enumerate(_list_names(tree))}
    # JAX sorts a dict whenever it rebuilds one. Any other order is that of the definitions.
    is_ordered = places.keys() == leaves.keys() and not _is_sorted(tree)
    if is_ordered:
        weights.sort(key=lambda x: places[x.name])
    return Listing(weights, is_ordered)


def _list_names(tree: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    if not isinstance(tree, Mapping):
        yield from (".".join(filter(None, (*path, x))) for x in flatten(tree).by_name())
    for key, branch in tree.items() if isinstance(tree, Mapping) else ():
        yield from _list_names(branch, (*path, str(key)))


def _is_sorted(tree: Any) -> bool:
    if not isinstance(tree, Mapping):
        return True
    inner = [str(key) for key, x in tree.items() if isinstance(x, Mapping) or "." in str(key)]
    return inner == sorted(inner) and all(map(_is_sorted, tree.values()))


def _find_equinox_layer(tree: Any, path: list[str]) -> list[Any]:
    """Return the layer that holds a leaf, if it is one of Equinox's own."""
    for label in path[:-1]:
        if isinstance(tree, Mapping):
            tree = tree.get(label)
        elif isinstance(tree, list | tuple) and label.isdigit():
            tree = tree[int(label)]
        else:
            tree = getattr(tree, label, None)
    return [tree] if type(tree).__module__.startswith("equinox.nn") else []


def _walk_keras(model: Any) -> Listing:
    weights: dict[int, Weight] = {}
    variables = model.trainable_variables + model.non_trainable_variables
    names = dict(zip(map(id, variables), name_variables(variables), strict=True))

    def visit(layer: Any, parent: Any, path: tuple[str, ...]) -> set[int]:
        inside = set[int]()
        for labels, child in _label_layers(layer):
            inside |= visit(child, layer, (*path, *labels))
        for variable in (x for x in layer.weights if id(x) not in inside):
            new = Weight([names[id(variable)]], variable, (*path, variable.name), [], parent)
            new.is_frozen = not variable.trainable
            weights.setdefault(id(variable), new).owners.append(layer)
        return set(map(id, layer.weights))

    from xpoptim._compat.keras import find_output_layers

    visit(model, None, ())
    return Listing(list(weights.values()), True, tuple(find_output_layers(model)))


def _label_layers(layer: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the layers in one. An attribute tells more than a name such as "dense_7" does."""
    from xpoptim._compat.keras import find_sublayers

    for position, (labels, child) in enumerate(find_sublayers(layer)):
        if labels:
            yield labels, child
        elif find_sublayers(child):  # a block of a Sequential or Functional model
            yield (child.name, str(position)), child
        else:
            yield (child.name,), child
