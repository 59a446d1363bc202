"""The members of a container under the names that a checkpoint gives them."""

import copy
import dataclasses
import sys
from collections import UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from dlferry._containers import SEQUENCES, _attributes, fields_of, take_apart
from dlferry._values import PLAIN, has_dlpack, is_numpy_scalar, loaded_class


class Members(NamedTuple):
    """A container's members by name, and how to make another like it with other members."""

    values: dict[Any, Any]
    rebuild: Callable[[dict[Any, Any]], Any]
    # The fields that JAX keeps out of a class's tree. They often hold functions.
    static: Collection[str] = ()


def members_of(x: Any) -> Members | None:
    """Takes a container apart. Returns None for an object that is no container."""
    if type(x) in PLAIN or has_dlpack(x) or isinstance(x, type):
        return None
    if type(x) is dict:
        return Members(x, dict)
    is_builtin = isinstance(x, (dict, list, tuple, deque, SimpleNamespace))
    children = None if is_builtin else _jax_children(x)
    if dataclasses.is_dataclass(x) and not isinstance(x, Mapping) and not _offers_array(x):
        values = fields_of(x)
        if children is None:
            return Members(values | getattr(x, "__dict__", {}), partial(_with_fields, x))
        if set(children) <= values.keys():
            return Members(values, partial(_with_fields, x), values.keys() - set(children))
    if (parts := take_apart(x, _offers_array)) is None:
        return None
    if children is not None:
        names = children
    elif parts.keys is not None:
        names = parts.keys
    else:
        names = list(x._fields if is_named_tuple(x) else range(len(parts.values)))
    if isinstance(x, Mapping) and set(names) != x.keys():
        # A mapping can be registered as a tree whose children only have numbers.
        unnamed = dict(x.items())
        names = [_pop_key_of(child, unnamed) for child in parts.values]
    values = dict(zip(names, parts.values, strict=True))
    return Members(values, lambda new: parts.rebuild([new[name] for name in names]))


def attributes_of(x: object) -> dict[str, Any]:
    """What a subclass of a container keeps beside its members."""
    if type(x) in (dict, list, tuple) or not isinstance(x, (dict, UserDict, *SEQUENCES)):
        return {}
    own = _attributes(x)
    if isinstance(x, (UserDict, UserList)):
        own.pop("data", None)
    if isinstance(x, Mapping):
        # Many mappings offer their members as attributes too.
        return {name: it for name, it in own.items() if name not in x or x[name] is not it}
    return own


def arrays_in(x: object) -> Iterator[Any]:
    """Each array, or outline of one, that `x` is or holds in its containers."""
    outline = loaded_class("jax", "ShapeDtypeStruct")
    # This keeps each object alive, so that no other object gets its address.
    seen: dict[int, object] = {}
    waiting = [x]
    while waiting:
        item = waiting.pop()
        if type(item) in PLAIN or id(item) in seen or is_numpy_scalar(item):
            continue
        seen[id(item)] = item
        if members := members_of(item):
            waiting += [*members.values.values(), *attributes_of(item).values()]
        elif has_dlpack(item) or _offers_array(item) or isinstance(item, outline):
            yield item


def holds_array(x: object) -> bool:
    return next(arrays_in(x), None) is not None


def is_named_tuple(x: object) -> bool:
    return isinstance(x, tuple) and hasattr(x, "_fields")


def _offers_array(x: object) -> bool:
    return any(hasattr(type(x), name) for name in ("__array__", "__array_interface__"))


def _pop_key_of(value: object, mapping: dict[Any, object]) -> object:
    key = next((key for key, member in mapping.items() if member is value), object())
    mapping.pop(key, None)
    return key


def _jax_children(x: object) -> list[Any] | None:
    """The names of the children, if the object's class is registered with JAX."""
    if (trees := sys.modules.get("jax.tree_util")) is None:
        return None
    children, _ = trees.tree_flatten_with_path(x, is_leaf=lambda node: node is not x)
    if children and not children[0][0]:
        return None
    return [_name_in(key) for (key,), _ in children]


def _name_in(key: object) -> object:
    """The name in a key of JAX's tree. Each class of key has it under another attribute."""
    return next((getattr(key, it) for it in ("name", "key", "idx") if hasattr(key, it)), str(key))


def _with_fields(x: object, fields: dict[str, Any]) -> object:
    """Sets the fields of a copy, since the constructor need not take them all."""
    result = copy.copy(x)
    for name, value in fields.items():
        object.__setattr__(result, name, value)
    return result
