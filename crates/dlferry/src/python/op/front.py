"""Makes the functions that users call, and tells each framework of them when it needs to know.

Each extension runs its own copy of this file, and of the frameworks' glue.
"""

from __future__ import annotations

import functools
import linecache
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from definition import Definition


class Adapters(dict[str, Any]):
    """What each framework's glue has made of one operator, by the framework's module name."""

    def __missing__(self, framework: str) -> Any:
        register(framework)
        return self.get(framework)


DEFINITIONS: list[Definition] = []
# The source of `definition.py`, and of each framework's glue by the name of its module.
SOURCES: dict[str, str] = {}
LOADED: dict[str, ModuleType] = {}
LOCK = threading.RLock()
# The frameworks that can load a saved program, and so must know the operators before any call.
EARLY = {"torch": "PyTorch", "jax": "JAX"}
private_parts_of_torch: Callable[[], dict[str, Any]]
# NumPy's array type, once that is known. Dynamo leaves a call on such arrays out of its graph in
# any case, so the call need not ask whether Dynamo is tracing.
__ndarray: type | None = None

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
        if {first}.__class__ is not __ndarray and __is_compiling():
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
    if not EARLY.keys() <= sys.modules.keys():
        sys.meta_path.insert(0, ImportWatcher())


def note_numpy() -> None:
    globals()["__ndarray"] = getattr(sys.modules.get("numpy"), "ndarray", None)


def show_in_tracebacks(file: str, source: str) -> None:
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)


def add(module: str, native: Any) -> Callable[..., Any]:
    definition = load("definition").Definition(module, native, SOURCES)
    names = ", ".join(argument.name for argument in definition.forward.arguments)
    with LOCK:
        source = TEMPLATE.format(
            name=definition.name,
            names=names,
            number=len(DEFINITIONS),
            first=definition.forward.inputs[0].name,
        )
        DEFINITIONS.append(definition)
        note_numpy()
    scope: dict[str, Any] = {}
    exec(compile(source, f"<operator {definition.name}>", "exec"), globals(), scope)
    declared, function = scope["make"](native.call)
    definition.function = function
    declared.__defaults__ = definition.defaults
    function.__defaults__ = (*definition.defaults, None, None)
    declared.__doc__ = definition.doc
    declared.__module__ = module
    declared.__qualname__ = definition.name
    functools.update_wrapper(function, declared)
    for framework in EARLY:
        if sys.modules.get(framework) is not None:
            introduce_to(framework)
    return function  # type: ignore[no-any-return]


def load(name: str) -> ModuleType:
    """Runs one of the sources once, after those of its package."""
    with LOCK:
        if name not in LOADED:
            module = sys.modules[f"{__name__}_{name}"] = ModuleType(f"{__name__}_{name}")
            module.__package__ = f"{__name__}_{name.partition('.')[0]}"
            for part in SOURCES:
                if part.startswith(f"{name}."):
                    load(part)
            file = f"{__name__}/{name.replace('.', '/')}.py"
            show_in_tracebacks(file, SOURCES[name])
            exec(compile(SOURCES[name], file, "exec"), vars(module))
            if name == "torch":
                module.PRIVATE.update(private_parts_of_torch())
            LOADED[name] = module
        return LOADED[name]


def register(framework: str) -> None:
    """Tells a framework, which has been imported, of each operator that it does not know."""
    with LOCK:
        note_numpy()
        for definition in DEFINITIONS:
            if framework not in definition.adapters:
                definition.adapters[framework] = load(framework).Adapter(definition)


def introduce_to(framework: str) -> None:
    """Registers ahead of any call, so that a saved graph can be loaded. This must not break an
    import: the first call that needs it tries again, and raises."""
    try:
        register(framework)
        if framework == "torch":
            globals()["__is_compiling"] = sys.modules["torch"].compiler.is_dynamo_compiling
    except Exception:
        # The framework has imported this already, and an extension need not pay for it otherwise.
        import logging

        logging.getLogger("dlferry").warning(
            "cannot register operators with %s", EARLY[framework], exc_info=True
        )


class ImportWatcher:
    """Finds nothing itself, but introduces the operators once a framework has been imported."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in EARLY or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (it.find_spec(name, path, target) for it in later if hasattr(it, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                introduce_to(name)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


# What follows is for PyTorch, and is needed before its glue can be loaded.


def __is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_dynamo_compiling())


def register_while_tracing() -> None:
    register("torch")


def __in_graph(number: int, arguments: tuple[Any, ...], out: Any) -> Any:
    register_while_tracing()
    return DEFINITIONS[number].adapters["torch"].trace(arguments, out)
