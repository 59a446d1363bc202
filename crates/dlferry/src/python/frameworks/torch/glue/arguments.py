"""Takes an operator's arguments as PyTorch's own operators would. Dynamo traces all of this."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from .tensors import Arguments, replaced, symbolic

if TYPE_CHECKING:
    from definition import Definition, Scalar

AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
SYMBOLS = (torch.SymFloat, torch.SymInt, torch.SymBool)
NUMBERS = (float, int, *SYMBOLS)
KINDS = {"float": float, "int": int, "bool": bool}
# What each kind of scalar takes as it is. The dispatcher converts more than an eager call does.
TAKEN = {"float": NUMBERS, "int": (int, torch.SymInt, torch.SymBool), "bool": (bool, torch.SymBool)}
# The dtype that holds every value of each kind of scalar.
WIDEST = {"float": torch.float64, "int": torch.int64, "bool": torch.bool}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def kind_of(dtype: torch.dtype) -> int:
    """0 for bool, 1 for an integer, 2 for a float and 3 for a complex dtype."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def default_dtype(number: Any) -> torch.dtype:
    """The dtype that `torch.tensor` gives a Python number."""
    if isinstance(number, int):
        return torch.bool if isinstance(number, bool) else torch.int64
    real = torch.get_default_dtype()
    return torch.promote_types(real, torch.complex64) if isinstance(number, complex) else real


def is_symbolic(number: Any) -> bool:
    """Whether a graph that is being traced can be given another value for a number."""
    # Dynamo shows a symbol as a plain float or int.
    if torch.compiler.is_dynamo_compiling() and isinstance(number, (float, int)):
        return not symbolic().has_static_value(number)
    return isinstance(number, SYMBOLS)


def tensor_of(value: Any, dtype: torch.dtype | None, device: Any) -> Any:
    """A tensor of a number, or of lists of numbers."""
    if is_symbolic(value):
        # The compiler keeps a float variable only in arithmetic. Anything else fixes its value.
        return (torch.ones((), dtype=dtype, device=device) * value).to(dtype)
    if isinstance(value, (float, int)) and device.type != "cpu":
        # Unlike a copy from the host, this does not wait for the device.
        return torch.full((), value, dtype=dtype, device=device)
    return torch.tensor(value, dtype=dtype, device=device)


def scalar_tensor(scalar: Scalar, value: Any) -> Any:
    """A scalar argument as a tensor. It is on the host, so that reading it waits for no GPU."""
    if value is None or isinstance(value, torch.Tensor):
        return value
    return tensor_of(value, WIDEST[scalar.kind], torch.device("cpu"))


def lost_gradient(definition: Definition, scalar: Scalar) -> TypeError:
    return TypeError(
        f"{definition.name}(): argument '{scalar.name}': expected a number, got a tensor whose "
        "gradient would be lost; pass its detach()"
    )


class Rules:
    """PyTorch's way with arguments, for `Definition.promoted`."""

    index_dtype = "int64"

    @staticmethod
    def dtype_of(value: Any) -> str | None:
        return name_of(value.dtype) if isinstance(value, torch.Tensor) else None

    @staticmethod
    def sample_of_list(widest: complex) -> Any:
        return name_of(default_dtype(widest))

    @staticmethod
    def result_type(*operands: Any) -> str:
        """`torch.result_type` takes only two operands, and Dynamo cannot always trace it."""
        # The dtypes of tensors with axes, of tensors without axes, and of numbers.
        groups: list[list[torch.dtype]] = [[], [], []]
        for operand in operands:
            if isinstance(operand, str):
                groups[0].append(getattr(torch, operand))
            elif isinstance(operand, torch.Tensor):
                groups[0 if operand.dim() else 1].append(operand.dtype)
            else:
                groups[2].append(default_dtype(operand))
        result = None
        for group in groups:
            # A later group counts only if it has a wider kind than the earlier ones.
            least = 0 if result is None else kind_of(result) + 1
            is_real = result is not None and result.is_floating_point
            for dtype in group:
                if kind_of(dtype) >= least:
                    own = torch.complex64 if is_real else dtype
                    result = own if result is None else torch.promote_types(result, own)
        assert result is not None
        return name_of(result)

    @staticmethod
    def convert(value: Any, dtype: str | None, like: Any) -> Any:
        wanted = getattr(torch, dtype) if dtype else None
        if isinstance(value, torch.Tensor):
            return value.to(wanted)
        return tensor_of(value, wanted, like.device)


def is_accepted(definition: Definition, arguments: Arguments) -> bool:
    """Whether the inputs are sure to be tensors of dtypes that the function takes."""
    generic = None
    for parameter in definition.forward.inputs:
        value = arguments[parameter.position]
        if value is not None:
            own = Rules.dtype_of(value)
            if parameter.dtype is None and generic is None and own in definition.dtypes:
                generic = own
            if own is None or own != (parameter.dtype or generic):
                return False
    return True


def promoted(definition: Definition, arguments: Arguments) -> Arguments:
    """The arguments, with tensors of one dtype for numbers, lists and mixed floats."""
    inputs = {it.position: arguments[it.position] for it in definition.forward.inputs}
    devices = [it.device for it in inputs.values() if isinstance(it, torch.Tensor)]
    # A symbol is not one of Python's numbers, but a tensor without axes is promoted much as one is.
    symbols = {
        at: tensor_of(
            it, torch.float64 if isinstance(it, torch.SymFloat) else torch.int64, devices[0]
        )
        for at, it in inputs.items()
        if devices and type(it) in SYMBOLS
    }
    return definition.promoted(widened_if_autocast(definition, replaced(arguments, symbols)), Rules)


def widened_if_autocast(definition: Definition, arguments: Arguments) -> Arguments:
    """Autocast mixes widths, so 16-bit floats are widened to what the operator takes."""
    if not any([torch.is_autocast_enabled(device) for device in AUTOCAST_KEYS]):
        return arguments
    inputs = [(it, Rules.dtype_of(arguments[it.position])) for it in definition.forward.inputs]
    generic = [own for it, own in inputs if own and not it.dtype]
    is_served = all([own == generic[0] and own in definition.dtypes for own in generic])
    widened = {
        it.position: arguments[it.position].float()
        for it, own in inputs
        if own in ("float16", "bfloat16") and (it.dtype == "float32" if it.dtype else not is_served)
    }
    return replaced(arguments, widened)


def with_checked_scalars(definition: Definition, arguments: Arguments) -> Arguments:
    """The arguments, with each scalar as a number of its kind, or else as a tensor."""
    values = list(arguments)
    for index, scalar in enumerate(definition.forward.scalars):
        value = values[scalar.position]
        if value is None and scalar.is_optional:
            continue
        if scalar.kind == "str":
            if not (isinstance(value, str) and value in scalar.choices):
                # This raises the error that an eager call would.
                definition.native.scalar_bits(index, value)
            continue
        if isinstance(value, torch.Tensor):
            if not scalar.is_length:
                continue
            value = value if value.dim() else value.item()
        elif torch.compiler.is_dynamo_compiling() and not isinstance(value, NUMBERS):
            # Dynamo would make a tensor of a NumPy scalar.
            value = value.item() if hasattr(value, "item") else value
        if not isinstance(value, TAKEN[scalar.kind]):
            # Only a check. PyTorch would take the real part of a complex NumPy scalar.
            definition.native.scalar_bits(index, value)
            value = KINDS[scalar.kind](value)
        values[scalar.position] = value
    return tuple(values)
