"""Registers a forward or a derivative function with PyTorch's dispatcher, and calls it there."""

from __future__ import annotations

import functools
import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from . import sharding
from .arguments import WIDEST, is_symbolic, lost_gradient, scalar_tensor
from .recording import PRIVATE, Compute, is_followed, is_in_forward_mode, is_wrapped
from .tensors import Arguments, as_returned, as_tuple, replaced

if TYPE_CHECKING:
    from definition import Definition, Function


class CacheTag:
    """Makes this extension's operators part of the key of the compiler's caches on disk.

    The key holds only an operator's name, but a cached graph also holds its results' shapes and
    dtypes and its backward pass. A rebuild can change all of those.
    """

    digest = hashlib.sha256()
    text = ""

    def include(self, contract: str) -> None:
        config = torch.compiler.config
        config.cache_key_tag = config.cache_key_tag.replace(self.text, "")
        self.digest.update(contract.encode())
        self.text = f"-{self.digest.hexdigest()[:16]}"
        self.apply()

    def apply(self) -> None:
        """Adds the tag to PyTorch's setting. Each trace calls this too, since a program can replace
        the setting, and newer releases keep a setting for each thread."""
        if self.text not in torch.compiler.config.cache_key_tag:
            torch.compiler.config.cache_key_tag += self.text


CACHE_TAG = CacheTag()


def schema_of(function: Function) -> list[str]:
    kinds = {it.position: "Tensor" for it in function.inputs}
    kinds |= {it.position: "SymInt" if it.kind == "int" else it.kind for it in function.scalars}
    return [f"{kinds[it.position]}{'?' * it.is_optional} {it.name}" for it in function.arguments]


class CustomOperator(ABC):
    """A function, as the dispatcher knows it.

    A `float` in a schema is a constant of the graph. So a function with scalars that decide no
    shape is registered a second time, with a tensor in the place of each of those scalars.
    """

    apply: Any
    """Records a call for autograd. It is None if the results are constants."""

    def __init__(
        self, definition: Definition, function: Function, library: Any, name: str, schema: list[str]
    ) -> None:
        self.definition = definition
        self.function = function
        self.library = library
        self.name = name
        self.variables = [it for it in function.scalars if it.kind in WIDEST and not it.is_length]
        self.schemas: list[Sequence[str]] = [schema]
        self.ops = [self.define(name, schema, [])]
        if self.variables:
            plain = tuple(parameter.partition("=")[0] for parameter in schema)
            tensors = {
                it.position: f"Tensor{'?' * it.is_optional} {it.name}" for it in self.variables
            }
            self.schemas.append(replaced(plain, tensors))
            # A CUDA graph would replay the values that the host read while it was captured.
            tags = [torch.Tag.cudagraph_unsafe]
            self.ops.append(self.define(f"{name}_variable", self.schemas[1], tags))
        sharding.PENDING.append(self)

    @abstractmethod
    def kernel(self, *arguments: Any) -> Any:
        """Computes the results from tensors that have memory."""

    @abstractmethod
    def fake(self, *arguments: Any) -> Any:
        """Makes results that have the right shapes, dtypes and strides."""

    @abstractmethod
    def mapped(self, dims: Arguments, arguments: Arguments) -> tuple[Any, Any]:
        """The rule for `vmap` over tensor inputs: the results, and where the mapped axis is."""

    @abstractmethod
    def leading_axes_of_results(self, arguments: Arguments, leading: list[int]) -> list[Any]:
        """Each result's leading axes, given those of the call, or None if it is not computed."""

    def completed(self, arguments: Arguments) -> Arguments:
        """Adds the last arguments, which the dispatcher leaves out if they have their defaults."""
        missing = len(self.function.arguments) - len(arguments)
        return arguments + self.definition.defaults[-missing:] if missing > 0 else arguments

    def declare(self, name: str, schema: Sequence[str], tags: list[Any]) -> Any:
        library = self.library
        namespace = getattr(torch.ops, library.ns)
        # Another copy of this extension may have taken the name.
        others = (f"{name}_{count}" for count in itertools.count(2))
        chosen = next(it for it in itertools.chain([name], others) if not hasattr(namespace, it))
        returns = ", ".join(["Tensor"] * len(self.function.outputs))
        library.define(f"{chosen}({', '.join(schema)}) -> ({returns})", tags=tags)
        return getattr(namespace, chosen).default

    def define(self, name: str, schema: Sequence[str], tags: list[Any]) -> Any:
        library = self.library
        op = self.declare(name, schema, [torch.Tag.pt2_compliant_tag, *tags])
        library.impl(op, self.kernel, "CompositeExplicitAutograd")
        # `torch.library.register_autograd` would fail under `torch.func.grad`, and drop tangents.
        library.impl(op, functools.partial(self.autograd_kernel, op), "Autograd", with_keyset=True)
        torch.library.register_fake(op, self.fake_kernel, lib=library)
        torch.library.register_vmap(op, self.batched, lib=library)
        return op

    def call(self, arguments: Arguments) -> Any:
        op = self.ops[0]
        for scalar in self.variables:
            value = arguments[scalar.position]
            if isinstance(value, torch.Tensor) or (scalar.kind == "float" and is_symbolic(value)):
                op = self.ops[1]
        if op is not self.ops[0]:
            tensors = {
                it.position: scalar_tensor(it, arguments[it.position]) for it in self.variables
            }
            arguments = replaced(arguments, tensors)
        if torch.compiler.is_dynamo_compiling():
            return op(*arguments)
        sharding.register_if_in_use()
        if PRIVATE or not any(is_wrapped(it) for it in arguments if isinstance(it, torch.Tensor)):
            return op(*arguments)
        # `torch.func` can follow a public autograd function only from outside the dispatcher.
        # There, a transform's tangents cannot be seen, so in forward mode every call is recorded.
        return self.differentiated(lambda it: op(*it), arguments, always=is_in_forward_mode())

    def scalar_tensors(self, arguments: Arguments) -> dict[Any, torch.Tensor]:
        values = {it: arguments[it.position] for it in self.variables}
        return {it: value for it, value in values.items() if isinstance(value, torch.Tensor)}

    def fake_kernel(self, *arguments: Any) -> Any:
        CACHE_TAG.apply()
        # In inference mode there is no autograd kernel, but DTensor calls this before any rule.
        sharding.register_if_in_use()
        return self.fake(*self.completed(arguments))

    def autograd_kernel(self, op: Any, keys: Any, *given: Any) -> Any:
        sharding.register_if_in_use()
        arguments = self.completed(given)
        if not PRIVATE:
            below = keys.remove(keys.highestPriorityTypeId())
            return self.differentiated(lambda it: op.redispatch(below, *it), arguments)
        is_reverse = torch.is_grad_enabled()
        is_forward = PRIVATE["is_forward_mode"]()

        def compute(arguments: Arguments) -> Any:
            # `apply` turns both modes off, and an outer transform would then miss the call.
            with (
                torch.set_grad_enabled(is_reverse),
                PRIVATE["forward_mode"](is_forward),
                PRIVATE["below_autograd"](),
            ):
                return op(*arguments)

        with PRIVATE["allow_function"]():
            return self.differentiated(compute, arguments)

    def differentiated(self, compute: Compute, arguments: Arguments, always: bool = False) -> Any:
        """Computes the results. Records the call if autograd follows any of its tensors, or
        `always`."""
        scalars = self.scalar_tensors(arguments)
        for scalar, tensor in scalars.items():
            if is_followed(tensor):
                raise lost_gradient(self.definition, scalar)
        tensors = (it for it in arguments if isinstance(it, torch.Tensor))
        if self.apply and (always or any(map(is_followed, tensors))):
            # A scalar is saved by value, since a schedule may change it before the backward pass.
            copies = {scalar.position: tensor.clone() for scalar, tensor in scalars.items()}
            return self.apply(compute, *replaced(arguments, copies))
        return compute(arguments)

    def batched(self, info: Any, given_dims: Arguments, *given: Any) -> tuple[Any, Any]:
        arguments = self.completed(given)
        dims = (*given_dims, *[None] * (len(arguments) - len(given_dims)))
        if all(dims[it.position] is None for it in self.variables):
            return self.mapped(dims, arguments)
        # A scalar has one value in a call, so each of its values needs a call of its own.
        moved = {at: dim for at, dim in enumerate(dims) if isinstance(dim, int)}
        calls = []
        for index in range(info.batch_size):
            items = {at: arguments[at].select(dim, index) for at, dim in moved.items()}
            calls.append(as_tuple(self.call(replaced(arguments, items))))
        results = [torch.stack(it) for it in zip(*calls, strict=True)]
        return as_returned(results), as_returned([0] * len(results))
