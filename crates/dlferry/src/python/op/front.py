"""Makes the functions that users call, and tells each framework of them when it needs to know.

Each extension runs its own copy of this file, and of the frameworks' glue.
"""

from __future__ import annotations

import functools
import linecache
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple


class Tensor(NamedTuple):
    name: str
    position: int
    """Among the arguments, or else among the results."""
    core_rank: int
    is_optional: bool
    dtype: str | None
    """None if it is the operator's generic one."""
    origin: int
    """Which of the forward function's inputs and then outputs it is, or is the gradient of."""
    is_gradient: bool
    holds_indices: bool


class Scalar(NamedTuple):
    name: str
    position: int
    kind: str
    default: float | None
    origin: int
    is_length: bool


class Function:
    """The parameters of a forward or a backward function."""

    def __init__(self, inputs: list[Any], outputs: list[Any], scalars: list[Any]) -> None:
        self.inputs = [Tensor(*fields) for fields in inputs]
        self.outputs = [Tensor(*fields) for fields in outputs]
        self.scalars = [Scalar(*fields) for fields in scalars]
        self.arguments: list[Tensor | Scalar] = [*self.inputs, *self.scalars]
        self.arguments.sort(key=lambda argument: argument.position)


class Definition:
    def __init__(self, module: str, native: Any) -> None:
        fields = native.describe()
        self.native = native
        self.adapters: dict[str, Any] = native.adapters
        self.name: str = fields["name"]
        # maturin puts the module `name` in a package `name`.
        package, _, last = module.rpartition(".")
        self.home = package if package.rpartition(".")[2] == last else module
        self.dtypes: list[str] = [dtype for dtype, _ in fields["instances"] if dtype]
        self.is_differentiable: bool = fields["is_differentiable"]
        self.has_cuda_body: bool = fields["has_cuda_body"]
        self.forward = Function(*fields["forward"])
        self.backward = Function(*fields["backward"]) if fields["backward"] else None
        reads_a_result = self.backward is not None and any(
            it.origin >= len(self.forward.inputs) and not it.is_gradient and it.dtype is None
            for it in self.backward.inputs
        )
        generic = next((it.origin for it in self.forward.inputs if it.dtype is None), 0)
        self.lossy_dtypes: list[str] = [
            dtype
            for dtype, seen in fields["instances"]
            if reads_a_result and seen[generic] != dtype
        ]
        """The dtypes of `T` that would round a result before the backward function reads it."""
        lines = [line.removeprefix(" ") for line in fields["doc"].splitlines()]
        self.doc = "\n".join([*lines, "", f"Core shapes: {fields['signature']}"]).strip()
        defaults: dict[int, float | None] = {
            it.position: it.default for it in self.forward.scalars if it.default is not None
        }
        defaults |= {it.position: None for it in self.forward.inputs if it.is_optional}
        self.defaults = tuple(defaults[position] for position in sorted(defaults))

    def contract(self) -> str:
        """All that a traced graph depends on: everything but the docs and the functions' code."""
        return repr([self.native.describe() | {"doc": ""}, SOURCES])

    def check_gradients(self, wanted: Sequence[bool], given: Sequence[bool], stop: str) -> None:
        """Raises unless the backward function takes each output's gradient that is given, and
        computes each input's that is wanted. `stop` is the framework's way to do without one."""
        if self.backward is None:
            raise NotImplementedError(
                f"{self.name}() has no backward function, so it cannot be differentiated; give it "
                f"one, declare it not_differentiable, or use {stop} on its result"
            )
        tensors = self.backward.inputs + self.backward.outputs
        listed = {tensor.origin for tensor in tensors if tensor.is_gradient}
        for origin, tensor in enumerate(self.forward.inputs + self.forward.outputs):
            if [*wanted, *given][origin] and origin not in listed:
                raise NotImplementedError(
                    f"{self.name}() cannot be differentiated through '{tensor.name}', since its "
                    f"backward function has no grad_{tensor.name}; use {stop} on '{tensor.name}'"
                )

    def refusal(self, derivative: str) -> NotImplementedError:
        return NotImplementedError(
            f"{self.name}() has no {derivative} derivative: an operator has only a first "
            "derivative, in reverse mode"
        )


class Adapters(dict[str, Any]):
    """What each framework's glue has made of one operator, by the framework's module name."""

    def __missing__(self, framework: str) -> Any:
        register(framework)
        return self.get(framework)


DEFINITIONS: list[Definition] = []
# The source of each framework's glue, by the name of the framework's module.
SOURCES: dict[str, str] = {}
GLUE: dict[str, ModuleType] = {}
LOCK = threading.RLock()
private_parts_of_torch: Callable[[], dict[str, Any]]

# Dynamo cannot trace a native function, so a Python one stands in front. CPython 3.12 calls one
# that has keyword-only parameters 100 ns slower, so that form only shows the signature, and refuses
# a surplus argument. No parameter of an operator starts with two underscores.
TEMPLATE = """
def make(__call):
    def {name}({names}, *, out=None):
        if __is_compiling():
            return __in_graph({number}, ({names},), out)
        return __call(({names},), out)

    __declared = {name}

    def {name}({names}, __surplus, out):
        if __surplus is not None:
            __declared({names}, __surplus)
        if __is_compiling():
            return __in_graph({number}, ({names},), out)
        return __call(({names},), out)

    return __declared, {name}
"""


def start(own_source: str, sources: dict[str, str], private: Any, constant_mark: str) -> None:
    """`private` and `constant_mark` come from the table of PyTorch's private names."""
    global private_parts_of_torch
    private_parts_of_torch = private
    show_in_tracebacks(start.__code__.co_filename, own_source)
    SOURCES.update(sources)
    # Dynamo runs a function that has this mark, and does not trace it.
    setattr(register_while_tracing, constant_mark, True)
    if "torch" not in sys.modules:
        sys.meta_path.insert(0, ImportWatcher())


def show_in_tracebacks(file: str, source: str) -> None:
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)


def add(module: str, native: Any) -> Callable[..., Any]:
    definition = Definition(module, native)
    names = ", ".join(argument.name for argument in definition.forward.arguments)
    with LOCK:
        source = TEMPLATE.format(name=definition.name, names=names, number=len(DEFINITIONS))
        DEFINITIONS.append(definition)
    scope: dict[str, Any] = {}
    exec(compile(source, f"<operator {definition.name}>", "exec"), globals(), scope)
    declared, function = scope["make"](native.call)
    declared.__defaults__ = definition.defaults
    function.__defaults__ = (*definition.defaults, None, None)
    declared.__doc__ = definition.doc
    declared.__module__ = module
    declared.__qualname__ = definition.name
    functools.update_wrapper(function, declared)
    if sys.modules.get("torch") is not None:
        introduce_to_torch()
    return function  # type: ignore[no-any-return]


def register(framework: str) -> None:
    """Tells a framework, which has been imported, of each operator that it does not know."""
    with LOCK:
        if framework not in GLUE:
            glue = sys.modules[f"{__name__}_{framework}"] = ModuleType(f"{__name__}_{framework}")
            file = f"{__name__}/{framework}_glue.py"
            show_in_tracebacks(file, SOURCES[framework])
            exec(compile(SOURCES[framework], file, "exec"), vars(glue))
            if framework == "torch":
                glue.PRIVATE.update(private_parts_of_torch())
            GLUE[framework] = glue
        for definition in DEFINITIONS:
            if framework not in definition.adapters:
                definition.adapters[framework] = GLUE[framework].Adapter(definition)


# What follows is for PyTorch, and is needed before its glue can be loaded.


def introduce_to_torch() -> None:
    """Registers ahead of any call, so that a saved graph can be loaded. This must not break an
    import: the first call that needs it tries again, and raises."""
    try:
        register("torch")
        globals()["__is_compiling"] = sys.modules["torch"].compiler.is_dynamo_compiling
    except Exception:
        # PyTorch has imported this module already, and an extension need not pay for it otherwise.
        import logging

        logging.getLogger("dlferry").warning(
            "cannot register operators with PyTorch", exc_info=True
        )


class ImportWatcher:
    """Finds nothing itself, but introduces the operators once PyTorch has been imported."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch" or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (it.find_spec(name, path, target) for it in later if hasattr(it, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                introduce_to_torch()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def __is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_dynamo_compiling())


def register_while_tracing() -> None:
    register("torch")


def __in_graph(number: int, arguments: tuple[Any, ...], out: Any) -> Any:
    register_while_tracing()
    return DEFINITIONS[number].adapters["torch"].trace(arguments, out)
