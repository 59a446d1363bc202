"""Taking a container apart, and making another like it with other members.

The native module does this for plain dicts, lists and tuples. Any other class may be built, copied
and filled in any way that it likes, so each outcome is checked.
"""

import copy
import dataclasses
import sys
from collections import UserDict, UserList, deque
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

SEQUENCES = (list, tuple, deque, UserList)


class Parts(NamedTuple):
    """A container's keys, or None for a sequence; its values; and how to replace those."""

    keys: list[Any] | None
    values: list[Any]
    rebuild: Callable[[list[Any]], object]


def take_apart(x: Any, offers_array: Callable[[object], bool]) -> Parts | None:
    """Returns None for an object that is no container."""
    if isinstance(x, (dict, UserDict)):
        return _keyed(x, dict(x.items()), _filled_copy)
    if isinstance(x, SEQUENCES):
        values = list(x)
        return Parts(None, values, partial(_sequence_like, x, values))
    if parts := _of_registered_node(x):
        return parts
    if isinstance(x, Mapping):
        return _keyed(x, dict(x.items()), _mapping_like)
    if isinstance(x, SimpleNamespace):
        return _keyed(x, dict(vars(x)), _record_like)
    if dataclasses.is_dataclass(type(x)) and not offers_array(x):
        return _keyed(x, fields_of(x), _record_like)
    return None


def fields_of(x: Any) -> dict[str, Any]:
    """The fields of a dataclass that have a value."""
    return {it.name: getattr(x, it.name) for it in dataclasses.fields(x) if hasattr(x, it.name)}


_Members = dict[Any, Any]


def _keyed(x: Any, old: _Members, like: Callable[[Any, _Members, _Members], object]) -> Parts:
    keys = list(old)
    return Parts(
        keys, list(old.values()), lambda new: like(x, old, dict(zip(keys, new, strict=True)))
    )


def _of_registered_node(x: object) -> Parts | None:
    """The parts of an object whose class is registered as a tree with JAX or PyTorch."""
    # PyTorch has no public name for the module in which its users register classes.
    for module in ("jax.tree_util", "torch.utils._pytree"):
        if x is not None and (trees := sys.modules.get(module)):
            children, structure = trees.tree_flatten(x, is_leaf=lambda node: node is not x)
            if len(children) != 1 or children[0] is not x:
                return Parts(list(range(len(children))), children, structure.unflatten)
    return None


def _sequence_like(x: Any, old: list[Any], new: list[Any]) -> object:
    before = dict(enumerate(old))
    after = dict(enumerate(new))
    # Its own constructor also sets any state that it derives from the members. A named tuple's
    # constructor takes them one by one, and a deque's would lose its bound.
    make = getattr(type(x), "_make", type(x))
    result = None if isinstance(x, deque) else _constructed(lambda: make(new), after)
    if result is not None:
        return result
    if not isinstance(x, tuple):
        return _filled_copy(x, before, after)
    try:
        result = tuple.__new__(type(x), new)
    except TypeError:
        raise _refusal(x) from None
    if hasattr(x, "__dict__"):
        vars(result).update(vars(x))
    _redirect_attributes(x, result, before, after)
    return _checked(x, result, before, after)


def _mapping_like(x: Any, old: _Members, new: _Members) -> object:
    """A shallow copy may share the store of the original, so nothing is assigned to one."""
    stores = [
        name
        for name, value in _attributes(x).items()
        if isinstance(value, dict) and len(value) == len(old) and _holds(value, old)
    ]

    def with_other_stores() -> object:
        if not stores or (result := copy.copy(x)) is x:
            raise _refusal(x)
        for name in stores:
            object.__setattr__(result, name, _filled_copy(_attributes(x)[name], old, new))
        _redirect_attributes(x, result, old, new)
        return result

    for make in (with_other_stores, lambda: type(x)(new), lambda: type(x)(**new)):
        if (result := _constructed(make, new)) is not None:
            return result
    # It may be no batch at all, but a mapping of settings beside one.
    if _holds(new, old):
        return x
    raise _refusal(x)


def _record_like(x: Any, old: _Members, new: _Members) -> object:
    """Sets the fields of a copy, since the constructor need not take them all."""
    if (result := copy.copy(x)) is x:
        raise _refusal(x)
    _redirect_attributes(x, result, old, new)
    for name, value in new.items():
        if value is not old[name]:
            object.__setattr__(result, name, value)
    return result


def _filled_copy(x: Any, old: _Members, new: _Members) -> object:
    """A shallow copy keeps a subclass's own state, such as a default factory."""
    result = copy.copy(x)
    changed = {key: value for key, value in new.items() if value is not old[key]}
    if result is x and changed:
        raise _refusal(x)
    for key, value in changed.items():
        result[key] = value
    _redirect_attributes(x, result, old, new)
    return _checked(x, result, old, new)


def _constructed(make: Callable[[], Any], members: _Members) -> Any:
    """What `make` gives, if that has just these members."""
    try:
        result = make()
        return result if len(result) == len(members) and _holds(result, members) else None
    except Exception:
        return None


def _holds(container: Any, members: _Members) -> bool:
    if isinstance(container, dict):
        return all(container.get(key, members) is value for key, value in members.items())
    return all(container[key] is value for key, value in members.items())


def _attributes(x: object) -> dict[str, Any]:
    # The state is None, the attributes, or those and the slots.
    state = object.__getstate__(x)
    parts = state if isinstance(state, tuple) else (state,)
    return {k: v for part in parts if isinstance(part, dict) for k, v in part.items()}


def _redirect_attributes(x: object, result: object, old: _Members, new: _Members) -> None:
    """Many containers offer their members as attributes too. Those must not keep the old ones."""
    # Its own `__getattr__` and `__setattr__` may treat any name as a key.
    if _own_dict(x) is x:
        object.__setattr__(result, "__dict__", result)
        return
    replaced = {id(value): new[key] for key, value in old.items() if value is not new[key]}
    for name, value in _attributes(x).items():
        if isinstance(name, str) and id(value) in replaced:
            # With `copy=True`, members that were one object have become several.
            is_member = old.get(name) is value
            object.__setattr__(result, name, new[name] if is_member else replaced[id(value)])


def _own_dict(x: object) -> object:
    try:
        return object.__getattribute__(x, "__dict__")
    except AttributeError:
        return None


def _checked(x: object, result: Any, old: _Members, new: _Members) -> object:
    is_stale = any(new[key] is not value and result[key] is value for key, value in old.items())
    if is_stale or len(result) != len(old):
        raise _refusal(x)
    return result


def _refusal(x: object) -> TypeError:
    plain = "list(x)" if isinstance(x, SEQUENCES) else "a dict of its fields"
    if isinstance(x, Mapping):
        plain = "dict(x)"
    return TypeError(f"cannot make another {type(x)} with other members; pass {plain}")
