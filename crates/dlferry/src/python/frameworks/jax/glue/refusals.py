"""A derivative that cannot be had, which raises only once something needs it.

JAX asks a rule for the tangent of every result, before it knows which of them are used. So a rule
that lacks a term of a tangent does not raise. It passes the tangent through the primitive here,
which stands for that term and raises when it is computed or transposed. If nothing uses the
tangent, JAX drops the primitive.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def is_moving(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0


def incomplete(result: Any, tangent: Any, causes: Sequence[Any], reason: str) -> Any:
    """The tangent of `result`, where `tangent` lacks the term of the tangents `causes`."""
    # The result has the type of its tangent, and costs less than an array of zeros would.
    known = result if isinstance(tangent, ad.Zero) else tangent
    return refusal.bind(known, *causes, reason=reason)


def refuse(*_: Any, reason: str) -> NoReturn:
    error = NotImplementedError(reason)
    error.add_note(
        "Outside jax.jit, forward mode computes even a tangent that nothing uses. If this is such "
        "a tangent, put the whole derivative under jax.jit."
    )
    raise error


def batch(arrays: Sequence[Any], axes: Sequence[int | None], reason: str) -> tuple[Any, int | None]:
    return refusal.bind(*arrays, reason=reason), axes[0]


def differentiate(primals: Sequence[Any], tangents: Sequence[Any], reason: str) -> tuple[Any, Any]:
    result = refusal.bind(*primals, reason=reason)
    return result, refusal.bind(result, *filter(is_moving, tangents), reason=reason)


def transpose(cotangent: Any, known: Any, *causes: Any, reason: str) -> list[Any]:
    """A cause whose cotangent JAX does not want is a tangent that it has filled with zeros."""
    is_flowing = not isinstance(cotangent, ad.Zero)
    if is_flowing and any(map(ad.is_undefined_primal, causes)):
        raise NotImplementedError(reason)
    passed = cotangent if is_flowing and ad.is_undefined_primal(known) else None
    return [passed, *[None] * len(causes)]


refusal = Primitive("dlferry_refusal")
refusal.def_abstract_eval(lambda known, *_, **__: known)
refusal.def_impl(refuse)
mlir.register_lowering(refusal, refuse)
batching.primitive_batchers[refusal] = batch
ad.primitive_jvps[refusal] = differentiate
ad.primitive_transposes[refusal] = transpose
