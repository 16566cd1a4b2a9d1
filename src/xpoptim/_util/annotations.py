"""Reading the annotations of a user's code, in whichever way they are spelt."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Final,
    ForwardRef,
    NamedTuple,
    TypeVar,
    Union,
    get_args,
    get_origin,
)

# Python 3.14 evaluates annotations on demand, which fails for names that only type checkers have.
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _annotations_of = partial(inspect.get_annotations, format=Format.FORWARDREF)
    signature_of = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    _annotations_of = inspect.get_annotations
    signature_of = inspect.signature


def annotates(kind: type, name: str) -> bool:
    """Tell whether the body of this very class has an annotation for `name`."""
    return name in _annotations_of(kind)


class Alternative(NamedTuple):
    """One member of a union, with the notes of every `Annotated` around it, the innermost first."""

    hint: Any
    notes: tuple[Any, ...] = ()


def list_alternatives(
    hint: Any, resolve: Callable[[str], Any], variables: Mapping[Any, list[Alternative]] = {}
) -> Iterator[Alternative]:
    """Look through unions, `Annotated`, `Final`, `type` aliases and quotes.

    Args:
        resolve: Evaluates an annotation that is text.
        variables: What the type variables of the alias around `hint` stand for.
    """
    origin, args = get_origin(hint) or hint, get_args(hint)
    if isinstance(hint, str | ForwardRef):
        text = hint if isinstance(hint, str) else hint.__forward_arg__
        yield from list_alternatives(resolve(text), resolve, variables)
    elif isinstance(hint, TypeVar) and hint in variables:
        yield from variables[hint]
    elif origin is Annotated:
        for inner in list_alternatives(args[0], resolve, variables):
            yield inner._replace(notes=inner.notes + args[1:])
    elif args and origin in (Union, UnionType, Final):
        for member in args:
            yield from list_alternatives(member, resolve, variables)
    elif type(origin).__name__ == "TypeAliasType":  # that of typing, or of typing_extensions
        given = [list(list_alternatives(x, resolve, variables)) for x in args]
        bound = dict(zip(origin.__type_params__, given, strict=False))
        yield from list_alternatives(_expand(origin), resolve, bound)
    else:
        yield Alternative(NoneType if hint is None else hint)


def _expand(alias: Any) -> Any:
    try:
        return alias.__value__
    except NameError:  # it has a name that only type checkers know
        return object
