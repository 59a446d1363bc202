"""Nested state as tensors with dotted names, and back.

A flat dict of arrays needs nothing else. For any other state the metadata holds its structure, as
the JSON `{"version": 2, "state": node}`. Version 1 was the bare node. A list and a plain value
stand for themselves, and every other node is an object with one member:

| Node | Stands for |
|---|---|
| `{"torch": name}`, and so on | an array of that framework; the tag is `"tensor"` for any other |
| `{"stored": [name, how, ...]}` | a value that is stored as a tensor, such as bytes |
| `{"dict": [[key, value], ...]}` | a dict, or a mapping or record of a class that is not stored |
| `{"OrderedDict": [pairs, attributes]}`, and so on | the containers in `_Building.build` |
| `{"attributed": [sequence, attributes]}` | a subclass of a sequence that has attributes |
| `{"range": [start, stop, step]}`, and so on | the values in `_values.DECODERS` |
"""

import json
import reprlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from dlferry import _values
from dlferry._containers import SEQUENCES
from dlferry._members import attributes_of, holds_array, is_named_tuple, members_of

KEY = "dlferry.structure"
VERSION = 2
MAX_DEPTH = 100
# The factories of a `defaultdict` that are stored. Any other factory is the program's own code.
_FACTORIES = {
    kind.__name__: kind
    for kind in (bool, int, float, str, tuple, list, set, dict, deque, Counter, OrderedDict)
}
REMEDY = "store an array, a number or text in its place, or leave it out"
_ARRAY_TAGS = {"tensor", *_values.FRAMEWORKS}

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 120
quoted = _brief.repr


class ListWithAttributes(list[Any]):
    """Stands in for a subclass of `list`, which a file cannot name."""


class TupleWithAttributes(tuple[Any, ...]):
    """Stands in for a subclass of `tuple`, which a file cannot name."""


class DequeWithAttributes(deque[Any]):
    """Stands in for a subclass of `deque`, which a file cannot name."""


STAND_INS: dict[type, type] = {
    list: ListWithAttributes,
    tuple: TupleWithAttributes,
    deque: DequeWithAttributes,
}


class Flattening:
    """Walks a state, collects its arrays by their dotted names, and makes its structure."""

    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}
        # The names of the arrays that stand for other values, which no cast may change.
        self.exact: set[str] = set()
        # The tag of each class of arrays that has been met, since finding a tag is slow.
        self._tags: dict[type, str] = {}
        # The containers around the value that is being visited, from the outermost.
        self._around: list[object] = []
        # False inside a key or the like, where a value has to do without tensors.
        self._takes_arrays = True

    def structure_of(self, state: object) -> str | None:
        """Walks the whole state. Returns its structure, or None if it is a flat dict of arrays."""
        node = self._container(state, None)
        if type(state) is dict and state.keys() == self.arrays.keys() and not self.exact:
            return None
        return json.dumps({"version": VERSION, "state": node}, separators=(",", ":"))

    def _visit(self, value: Any, name: str) -> object:
        if tag := self._tags.get(type(value)):
            return {tag: self._add(value, name)}
        if _values.is_json(value):
            return value
        if type(value) is dict:
            return self._container(value, name)
        if _values.is_tensor(value):
            self._tags[type(value)] = _values.framework_of(value) or "tensor"
            return self._visit(value, name)
        if self._takes_arrays and (stored := _values.as_array(value)):
            self.exact.add(name)
            return {"stored": [self._add(stored[0], name), *stored[1]]}
        if encoded := _values.encode(value):
            return {encoded[0]: [self._key(item, name) for item in encoded[1]]}
        if isinstance(value, str):
            return str.__str__(value)
        # These would otherwise be read as buffers, and come back as arrays of bytes.
        if isinstance(value, (bytes, bytearray)) or _values.is_numpy_scalar(value):
            raise _refusal(value, name)
        return self._container(value, name)

    def _add(self, array: object, name: str) -> str:
        if not self._takes_arrays:
            raise _refusal(array, name)
        if name in self.arrays:
            raise ValueError(f"two tensors get the dotted name {quoted(name)}; rename one")
        self.arrays[name] = array
        return name

    def _container(self, value: Any, name: str | None) -> object:
        """The node for a value that is no setting. The whole state has no name."""
        if len(self._around) >= MAX_DEPTH:
            raise RecursionError(f"containers are nested over {MAX_DEPTH} deep")
        self._around.append(value)
        try:
            if isinstance(value, Mapping) and not _values.has_dlpack(value):
                return self._mapping(value, name)
            if isinstance(value, SEQUENCES):
                return self._sequence(value, name)
            return self._record(value, name)
        finally:
            self._around.pop()

    def _mapping(self, mapping: Mapping[Any, object], name: str | None) -> object:
        pairs = self._pairs(_values.checked_keys(mapping).items(), name)
        # A module's `state_dict()` keeps the versions of its layers in an attribute.
        attributes = self._attributes(mapping, name)
        if attributes or isinstance(mapping, OrderedDict):
            return {"OrderedDict": [pairs, attributes]}
        if isinstance(mapping, Counter):
            return {"Counter": [pairs]}
        if isinstance(mapping, defaultdict):
            factory = mapping.default_factory
            if factory is None or factory in _FACTORIES.values():
                return {"defaultdict": [pairs, factory and factory.__name__]}
        return {"dict": pairs}

    def _sequence(self, sequence: Any, name: str | None) -> object:
        keys = sequence._fields if is_named_tuple(sequence) else range(len(sequence))
        pairs = self._pairs(zip(keys, sequence, strict=True), name)
        attributes = self._attributes(sequence, name)
        if is_named_tuple(sequence):
            return {"OrderedDict": [pairs, attributes]} if attributes else {"dict": pairs}
        items = [item for _, item in pairs]
        node: object = {"tuple": items} if isinstance(sequence, tuple) else items
        if isinstance(sequence, deque):
            node = {"deque": [items, sequence.maxlen]}
        return {"attributed": [node, attributes]} if attributes else node

    def _record(self, value: object, name: str | None) -> object:
        """The node for a dataclass, a namespace, a registered class or an unknown object."""
        members = members_of(value)
        if members is None:
            if name is None:
                kind = type(value).__name__
                raise TypeError(f"expected a mapping or another container of arrays, got {kind}")
            # The object may be any source of `from_dlpack`, which will refuse it otherwise.
            return {_values.framework_of(value) or "tensor": self._add(value, name)}
        if name is not None and len(members.values) == 1 and hasattr(value, "__dlpack__"):
            # Flax's variables wrap one array, and pass for it.
            [inner] = members.values.values()
            return self._visit(inner, name)
        pairs = self._pairs(
            (it for it in members.values.items() if it[0] not in members.static), name
        )
        for key, member in members.values.items():
            if key in members.static:
                pairs += self._extra(key, member, name)
        return {"SimpleNamespace": [pairs]} if type(value) is SimpleNamespace else {"dict": pairs}

    def _pairs(self, members: Iterable[tuple[Any, object]], name: str | None) -> list[list[object]]:
        pairs = []
        for key, member in members:
            inner = joined(name, key)
            pairs.append([self._key(key, inner), self._visit(member, inner)])
        return pairs

    def _attributes(self, container: object, name: str | None) -> list[list[object]]:
        """The pairs for the attributes of a container."""
        pairs = []
        for key, value in attributes_of(container).items():
            if any(value is outer for outer in self._around):
                continue  # The attribute leads back to a container that is being stored.
            if _is_attribute_name(key):
                pairs += self._extra(key, value, name)
            elif holds_array(value):
                raise _refusal(value, joined(name, key))
        return pairs

    def _extra(self, key: str, value: object, name: str | None) -> list[list[object]]:
        """The pair for a static field or an attribute, if it can be stored or has to be."""
        if holds_array(value):
            return self._pairs([(key, value)], name)
        try:
            return [[key, self._constant(value, key)]]
        except TypeError:
            return []  # The value is code, or like code, and `like=` brings it back.

    def _constant(self, value: object, name: str) -> object:
        """The node for a value that has to do without tensors."""
        took_arrays = self._takes_arrays
        self._takes_arrays = False
        try:
            return self._visit(value, name)
        finally:
            self._takes_arrays = took_arrays

    def _key(self, value: object, name: str) -> object:
        """The node for a key, a member of a set or the like, which must come back hashable."""
        if _values.is_json(value):
            return value
        node = self._constant(value, name)
        try:
            hash(_CONSTANTS.build(Structure(json.dumps(node)).node))
        except TypeError:
            raise _refusal(value, name) from None
        return node


def joined(name: str | None, key: object) -> str:
    """The dotted name of a container's member."""
    if isinstance(key, str):
        # A key of a subclass of `str`, such as an enum's, is equal to its text.
        part = str.__str__(key)
    else:
        part = key.hex() if isinstance(key, bytes) else str(key)
    return part if name is None else f"{name}.{part}"


def _is_attribute_name(name: object) -> bool:
    """Whether a name neither hides a method nor makes its container pass for another class."""
    is_special = not isinstance(name, str) or name.startswith("__") or name == "_fields"
    return not (is_special or hasattr(OrderedDict, str(name)))


def _refusal(value: object, name: str) -> TypeError:
    return TypeError(f"cannot store the {type(value).__name__} at {quoted(name)}; {REMEDY}")


class Structure:
    """The parsed metadata."""

    def __init__(self, text: str) -> None:
        # The tag of the node that stands for each tensor, by the tensor's name.
        self.tags: dict[str, str] = {}
        try:
            self.node = json.loads(text, object_hook=self._note)
        except (ValueError, RecursionError):
            raise _mismatch("it is corrupt") from None
        match self.node:
            case {"version": int(version)} if version > VERSION:
                raise ValueError(
                    f"the state's structure is stored in format {version}, and this release of "
                    f"dlferry reads up to {VERSION}; upgrade dlferry, or load with nested=False"
                )
            case {"version": 2, "state": node}:
                self.node = node

    def _note(self, members: dict[str, Any]) -> object:
        """Turns a node's JSON object into the tuple `(tag, argument)`, and notes its tensor."""
        if len(members) != 1 or "version" in members:
            return members
        [node] = members.items()
        match node:
            case tag, str(name) if tag in _ARRAY_TAGS:
                self.tags[name] = tag
            case "stored", [str(name), *_]:
                self.tags[name] = "stored"
        return node

    def missing(self, arrays: Mapping[str, object]) -> str | None:
        """The first name that the structure needs and `arrays` lacks."""
        return next((name for name in self.tags if name not in arrays), None)

    def build(self, unused: dict[str, Any]) -> object:
        """Makes the state, and takes the arrays that it uses out of `unused`."""
        if (name := self.missing(unused)) is not None:
            raise _mismatch(
                f"there is no tensor {quoted(name)}, so this may be one shard of several"
            )
        try:
            state = _Building(unused).build(self.node)
        except ImportError as error:
            error.add_note("the checkpoint holds its values; install it, or load with nested=False")
            raise
        except MemoryError:
            raise
        except Exception as error:
            # Each constructor has its own errors for arguments that no save would have written.
            raise _mismatch("it is corrupt") from error
        # Another program may have added tensors and kept the metadata.
        if isinstance(state, dict) and unused.keys().isdisjoint(state):
            for name, array in unused.items():
                state[name] = array
        elif unused:
            raise _mismatch(f"it has no place for {quoted(next(iter(unused)))}")
        return state


def _mismatch(fault: str) -> ValueError:
    return ValueError(
        f"the metadata {KEY!r} does not fit the tensors, as {fault}; nested=False loads them alone"
    )


class _Building:
    """Makes the values of nodes, in time and memory that are in proportion to the file."""

    def __init__(self, unused: dict[str, Any]) -> None:
        self._unused = unused
        # Any number of names can be tied to one tensor, so each tensor is decoded only once.
        self._stored: dict[tuple[object, ...], object] = {}

    def build(self, node: Any) -> Any:
        if type(node) in _values.PLAIN:
            return node
        match node:
            case list():
                # A comprehension would take another frame of the stack at each level.
                return list(map(self.build, node))
            case tag, str(name) if tag in _ARRAY_TAGS:
                return self._unused.pop(name)
            case "dict", pairs:
                return self._dict(pairs)
            case "stored", list([str(name), *how]):
                tensor = self._unused.pop(name)
                if (key := (id(tensor), *how)) not in self._stored:
                    self._stored[key] = _values.from_tensor(tensor, how)
                return self._stored[key]
            case "tuple", list(items):
                return tuple(map(self.build, items))
            case "deque", [list(items), bound]:
                return deque(map(self.build, items), bound)
            case "OrderedDict", [pairs, attributes]:
                return self._with_attributes(OrderedDict(self._dict(pairs)), attributes)
            case "Counter", [pairs]:
                return Counter(self._dict(pairs))
            case "defaultdict", [pairs, factory]:
                return defaultdict(factory and _FACTORIES[factory], self._dict(pairs))
            case "SimpleNamespace", [pairs]:
                return SimpleNamespace(**self._dict(pairs))
            case "attributed", [sequence, attributes]:
                plain = self.build(sequence)
                bounds = [plain.maxlen] if isinstance(plain, deque) else []
                return self._with_attributes(STAND_INS[type(plain)](plain, *bounds), attributes)
            case tag, list(arguments):
                return _values.DECODERS[tag](*_CONSTANTS.build(arguments))
        raise ValueError("an unknown kind of node")

    def _dict(self, pairs: Any) -> dict[Any, object]:
        keys = []
        values = []
        for pair in pairs:
            if type(pair) is not list:
                raise ValueError("no list of pairs")
            key, value = pair
            keys.append(key if type(key) is str else _CONSTANTS.build(key))
            values.append(self.build(value))
        return dict(zip(_values.checked_keys(keys), values, strict=True))

    def _with_attributes(self, container: object, pairs: object) -> object:
        attributes = self._dict(pairs)
        if not all(map(_is_attribute_name, attributes)):
            raise ValueError("a reserved name")
        vars(container).update(attributes)
        return container


# Builds the values that have to do without tensors. It has none, so its state never changes.
_CONSTANTS = _Building({})


def split(arrays: Mapping[str, object]) -> dict[str, Any]:
    """Nests the arrays in dicts, by splitting their names at every dot."""
    state: dict[str, Any] = {}
    for name, array in arrays.items():
        *outer, last = name.split(".", MAX_DEPTH)
        if len(outer) == MAX_DEPTH:
            raise ValueError(
                f"{quoted(name)} is nested over {MAX_DEPTH} deep; load without nested=True"
            )
        level = state
        for count, part in enumerate(outer, 1):
            if type(level := level.setdefault(part, {})) is not dict:
                raise _collision(".".join(outer[:count]), name)
        if last in level:
            raise _collision(name, next(it for it in arrays if it.startswith(f"{name}.")))
        level[last] = array
    return state


def _collision(short: str, long: str) -> ValueError:
    return ValueError(
        f"the dotted names {quoted(short)} and {quoted(long)} collide, since the first would be "
        "both a tensor and a dict; load without nested=True"
    )
