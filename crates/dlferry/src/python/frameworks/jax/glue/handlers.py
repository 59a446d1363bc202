"""Tells XLA of the native handlers, and calls them in the form that `op/xla/handler.rs` reads."""

from __future__ import annotations

import itertools
import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

if TYPE_CHECKING:
    from definition import Definition

# The bit of the first scalar, in the mask of what is left out.
FIRST_ABSENT_SCALAR = 32
# Where a derivative function's number starts, in the word that has the mask of traced scalars.
NUMBER_SHIFT = 32
# The end of the name of a target that asks XLA for its workspace while it runs.
ALLOCATING = ".allocating"
LOCK = threading.RLock()
# The handlers that XLA has yet to be told of, by the name of their target and then by platform.
WAITING: dict[str, dict[str, Any]] = {}


def new_target(definition: Definition, is_backward: bool) -> str:
    """The name by which a compiled program calls an operator's function, or else any of its
    derivative functions."""
    # Another copy of this extension may have taken the name, and noted that in JAX's module.
    taken = vars(jax.ffi).setdefault("_dlferry_targets", set())
    target = f"{definition.home}.{definition.name}" + ".backward" * is_backward
    while target in taken:
        target += "_"
    taken.add(target)
    handler = definition.native.handler
    with LOCK:
        # On a GPU, an operator that cannot run there has a handler that says why.
        WAITING[target] = {it: handler(it == "CUDA", is_backward, False) for it in ["cpu", "CUDA"]}
        if definition.has_kernels:
            WAITING[target + ALLOCATING] = {"CUDA": handler(True, is_backward, True)}
    return target


def register() -> None:
    """JAX queues a handler until its backend starts, and cannot start if jaxlib then refuses the
    handler. So the backends are started first, and this waits until a program needs them anyway."""
    with LOCK:
        for target, handlers in list(WAITING.items()):
            jax.local_devices()
            for platform, handler in handlers.items():
                jax.ffi.register_ffi_target(target, handler, platform=platform)
            jax.ffi.register_ffi_target_as_batch_partitionable(target)
            del WAITING[target]


def register_before_compiling(event: str, *_: Any, **__: Any) -> None:
    """An exported program names its targets without calling any operator. Other programs must
    compile whatever happens here, so only an operator's own call raises."""
    if WAITING and event == "/jax/core/compile/backend_compile_duration":
        try:
            register()
        except Exception:
            jax.monitoring.unregister_scalar_listener(register_before_compiling)
            logging.getLogger("dlferry").warning(
                "cannot register operators with JAX", exc_info=True
            )


jax.monitoring.register_scalar_listener(register_before_compiling)


def mask(flags: Iterable[bool]) -> int:
    return sum(flag << at for at, flag in enumerate(flags))


def call_handler(
    target: str,
    number: int,
    tensors: Sequence[Any],
    scalars: Sequence[Any],
    bits: Sequence[int | None],
    results: Sequence[Any],
    unwanted: Sequence[bool],
    split_axes: int,
    workspace: Callable[[], int | None],
) -> Sequence[Any]:
    """`number` says which of the target's functions to run. An absent tensor or a constant scalar
    is None, and `results` are types. The last of `scalars` is the blocks' liveness. XLA may share
    the first `split_axes` axes between devices, so every operand and result must have those in
    full. `workspace` gives the bytes that the kernels need on a GPU, or None if that is not yet
    known."""
    left_out = mask([*(it is None for it in tensors), *unwanted])
    left_out |= mask(it is None for it in bits) << FIRST_ABSENT_SCALAR
    traced = mask(it is not None for it in scalars)
    words = (left_out, traced | number << NUMBER_SHIFT, *[it or 0 for it in bits])
    operands = [it for it in [*tensors, *scalars] if it is not None]
    return custom_call.bind(  # type: ignore[no-any-return]
        *operands,
        target=target,
        words=words,
        results=tuple(results),
        split_axes=split_axes,
        workspace=workspace,
    )


def sharding_rule(operands: Sequence[Any], results: Sequence[Any], split_axes: int) -> Any:
    """Tells Shardy that the first axes of all the types go together, and that no others do."""
    from jax.extend.mlir.dialects import sdy

    sizes = list(operands[0].shape[:split_axes])
    mappings = []
    for kind in [*operands, *results]:
        start = len(sizes)
        sizes += kind.shape[split_axes:]
        factors = itertools.chain(range(split_axes), range(start, len(sizes)))
        axes = [sdy.DimMappingAttr.get(factor_indices=[factor]) for factor in factors]
        mappings.append(sdy.TensorMappingAttr.get(dim_mappings=axes))
    return sdy.OpShardingRuleAttr.get(
        factor_sizes=sizes,
        operand_mappings=mappings[: len(operands)],
        result_mappings=mappings[len(operands) :],
        is_custom=True,
    )


def lower_custom_call(
    context: Any,
    *operands: Any,
    target: str,
    words: Any,
    results: Any,
    split_axes: int,
    workspace: Any,
) -> Any:
    register()
    attributes = {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(split_axes)})
    }
    lengths = [length for it in [*context.avals_in, *results] for length in it.shape]
    if split_axes and not any(map(jax.export.is_symbolic_dim, lengths)):
        attributes["sdy.sharding_rule"] = sharding_rule(context.avals_in, results, split_axes)
    rule = jax.ffi.ffi_lowering(target, extra_attributes=attributes)
    return rule(context, *operands, words=np.array(words, np.int64))


def lower_for_gpu(context: Any, *operands: Any, target: str, workspace: Any, **rest: Any) -> Any:
    """The workspace is one more result, so that XLA plans its memory and can capture the call."""
    size = workspace()
    results = context.avals_out
    if size is None:
        target += ALLOCATING
    elif size:
        context = context.replace(
            avals_out=[*results, jax.core.ShapedArray((size,), np.dtype("uint8"))]
        )
    return lower_custom_call(context, *operands, target=target, workspace=None, **rest)[
        : len(results)
    ]


# `jax.ffi.ffi_call` cannot carry a sharding rule. Only lowering binds this, so it is never mapped
# or differentiated.
custom_call = Primitive("dlferry_custom_call")
custom_call.multiple_results = True
custom_call.def_abstract_eval(lambda *_, results, **__: results)
mlir.register_lowering(custom_call, lower_custom_call)
mlir.register_lowering(custom_call, lower_for_gpu, platform="cuda")
