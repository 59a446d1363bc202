"""An operator's parameters as the frameworks' glue sees them, and the rules that glue shares."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from numbers import Complex, Integral, Real
from typing import Any, ClassVar, NamedTuple, Protocol

# The kinds of Python number, from the narrowest up, each with a value that stands for it.
SAMPLES: dict[type, complex] = {bool: False, Integral: 0, Real: 0.0, Complex: 0j}
LISTS = (list, tuple, range)
MAX_RANK = 64


class Rules(Protocol):
    """One framework's way with the arguments of its own operators. A dtype is given by its name."""

    @property
    def index_dtype(self) -> str: ...

    def dtype_of(self, value: Any) -> str | None:
        """The dtype of one of its arrays, or None for anything else."""

    def sample_of_list(self, widest: complex) -> Any:
        """What a list counts as in `result_type`. `widest` is a number of its widest kind."""

    def result_type(self, *operands: Any) -> str:
        """The dtype that arrays, Python numbers and dtypes are promoted to."""

    def convert(self, value: Any, dtype: str | None, like: Any) -> Any:
        """An array of a value, in `dtype` unless that is None. `like` is another input that is an
        array, or None."""


class Slot(Enum):
    """One group of a derivative function's tensors.

    The first derivative of an operator is a number `g * J(saved) * u`, which is linear in `g` and
    in `u`. The second is the change of that number along `v`, and is linear in all three. Each
    derivative function reads the saved values and all the slots but one, and writes the gradient of
    the number for the slot that is left.
    """

    RESULTS = "g"
    """Shaped as the operator's results."""
    INPUTS = "u"
    """Shaped as the operator's inputs."""
    SAVED = "v"
    """Shaped as the inputs and results that the backward function reads."""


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
    slot: Slot | None
    """None for the very values of an input or a result."""
    holds_indices: bool
    axes: tuple[str | None, ...]
    """The name of each axis of its core, or None for a length that is not just a name."""

    @property
    def is_gradient(self) -> bool:
        return self.slot is not None


class Scalar(NamedTuple):
    name: str
    position: int
    kind: str
    """The name of its Python type: float, int, bool, or str for an enum."""
    default: float | str | None
    origin: int
    is_length: bool
    is_optional: bool
    choices: tuple[str, ...]
    """The strings that an enum takes."""


def tensor_of(fields: Sequence[Any]) -> Tensor:
    tensor = Tensor(*fields)
    return tensor._replace(slot=tensor.slot and Slot(tensor.slot))


class Function:
    """The parameters of the forward function, or of a derivative function."""

    def __init__(self, inputs: list[Any], outputs: list[Any], scalars: list[Any]) -> None:
        self.inputs = [*map(tensor_of, inputs)]
        self.outputs = [*map(tensor_of, outputs)]
        self.scalars = [Scalar(*fields) for fields in scalars]
        self.arguments: list[Tensor | Scalar] = [*self.inputs, *self.scalars]
        self.arguments.sort(key=lambda argument: argument.position)


class Derivative(Function):
    """A function that fills one slot. Each gradient is summed to the shape that is asked for."""

    def __init__(self, number: int, name: str, family: Family, parameters: list[Any]) -> None:
        super().__init__(*parameters)
        self.number = number
        """What Rust knows it by."""
        self.name = name
        self.family = family
        self.writes = self.outputs[0].slot
        self.is_second = any(it.slot is Slot.SAVED for it in self.inputs + self.outputs)


class Family:
    """A backward function, with the functions that Rust has made by differentiating it. They all
    read the same saved values and scalars, and agree on the origins that each slot has."""

    def __init__(self, described: list[Any]) -> None:
        self.functions = [Derivative(number, name, self, rest) for number, name, *rest in described]
        self.backward = self.functions[0]

    def find(self, writes: Slot, is_second: bool) -> Derivative | None:
        matches = (it for it in self.functions if (it.writes, it.is_second) == (writes, is_second))
        return next(matches, None)

    def origins(self, slot: Slot | None) -> set[int]:
        """The inputs and results that have a tensor in a slot. None gives those that are saved."""
        tensors = [it for function in self.functions for it in function.inputs + function.outputs]
        return {it.origin for it in tensors if it.slot is slot}


class Definition:
    function: Any
    """The Python function that users call."""

    def __init__(self, module: str, native: Any, glue: dict[str, str]) -> None:
        fields = native.describe()
        self.glue = glue
        self.native = native
        self.adapters: dict[str, Any] = native.adapters
        self.name: str = fields["name"]
        # maturin puts the module `name` in a package `name`.
        package, _, last = module.rpartition(".")
        self.home = package if package.rpartition(".")[2] == last else module
        self.instances: dict[str | None, list[str]] = dict(fields["instances"])
        """For each dtype of `T`, the dtype that the function sees in each tensor."""
        self.dtypes = [dtype for dtype in self.instances if dtype]
        self.is_differentiable: bool = fields["is_differentiable"]
        self.has_cuda_body: bool = fields["has_cuda_body"]
        self.has_kernels: bool = fields["has_kernels"]
        self.gpu_refusal: str | None = fields["gpu_refusal"]
        """Why the operator cannot run on a GPU, or None if it can."""
        self.forward = Function(*fields["forward"])
        self.families = [*map(Family, fields["families"])]
        """The derivative is the sum of theirs. A second family is derived, and serves the results
        whose gradients a hand-written backward function does not take."""
        self.backward = self.families[0].backward if self.families else None
        self.is_derived: bool = fields["is_derived"]
        self.remedy: str = fields["remedy"]
        """What would give the operator the derivative functions that a family lacks."""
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
        defaults: dict[int, float | str | None] = {
            it.position: it.default for it in self.forward.scalars if it.default is not None
        }
        defaults |= {it.position: None for it in self.forward.arguments if it.is_optional}
        self.defaults = tuple(defaults[position] for position in sorted(defaults))

    def contract(self) -> str:
        """All that a traced graph depends on: everything but the docs and the functions' code."""
        return repr([self.native.describe() | {"doc": ""}, self.glue])

    def promoted(self, arguments: Sequence[Any], rules: Rules) -> tuple[Any, ...]:
        """The arguments, with arrays for numbers and lists, and with mixed dtypes promoted as the
        framework would. What cannot be promoted is left for the call to refuse."""
        values = list(arguments)
        inputs = {it: values[it.position] for it in self.forward.inputs}
        inputs = {it: value for it, value in inputs.items() if value is not None}
        arrays = {it: value for it, value in inputs.items() if rules.dtype_of(value)}
        numbers = {it: self.widest_number(it, inputs[it]) for it in inputs if it not in arrays}
        generic = [it for it in inputs if it.dtype is None]
        operands = [
            rules.sample_of_list(numbers[it])
            if isinstance(inputs[it], LISTS)
            else arrays.get(it, numbers.get(it))
            for it in generic
        ]
        common = rules.result_type(*operands) if generic else None
        if generic and not any(it in arrays for it in generic):
            # Numbers alone have no dtype of their own, so they take the first that can hold them.
            choices = [
                it for it in [common, rules.result_type(0.0), *self.dtypes] if it in self.dtypes
            ]
            samples = [numbers[it] for it in generic]
            common = next((it for it in choices if rules.result_type(it, *samples) == it), common)
        seen = self.instances.get(common)
        like = next(iter(arrays.values()), None)
        for parameter, value in inputs.items():
            own = rules.dtype_of(value)
            wanted = None
            if seen and parameter.dtype is None:
                wanted = common
            elif seen and (own is None or "float" in own):
                fixed = rules.index_dtype if parameter.holds_indices else seen[parameter.origin]
                if rules.result_type(fixed, own or numbers[parameter]) == fixed:
                    wanted = fixed
            if own is None or wanted not in (None, own):
                values[parameter.position] = rules.convert(value, wanted, like)
        return tuple(values)

    def widest_number(self, parameter: Tensor, value: Any) -> complex:
        """A number of the widest kind that there is in a number, or in nested lists of numbers."""
        types = {type(value)}
        # The search goes down first, so it soon finds the depth of a list that contains itself.
        lists = [(value, 1)] if isinstance(value, LISTS) else []
        while lists:
            items, depth = lists.pop()
            if depth > MAX_RANK:
                about = f"{self.name}(): argument '{parameter.name}'"
                raise ValueError(f"{about}: a tensor has at most {MAX_RANK} axes")
            types |= set(map(type, items))
            lists += [(it, depth + 1) for it in items if isinstance(it, LISTS)]
        leaves = [it for it in types if not issubclass(it, LISTS)]
        for kind, sample in SAMPLES.items():
            if all(issubclass(it, kind) for it in leaves):
                return sample
        # An array in a list would lose its gradient, its mask or its units on becoming numbers.
        got = min(it.__name__ for it in leaves if not issubclass(it, Complex))
        raise TypeError(
            f"{self.name}(): argument '{parameter.name}': expected a tensor or numbers, got {got}; "
            "make one array of it first, as with stack()"
        )

    def check_gradients(self, wanted: Sequence[bool], given: Sequence[bool], stop: str) -> None:
        """Raises unless the backward function takes each output's gradient that is given, and
        computes each input's that is wanted. `stop` is the framework's way to do without one."""
        if self.backward is None:
            raise NotImplementedError(
                f"{self.name}() has no backward function, so it cannot be differentiated; give it "
                f"one, declare it not_differentiable, or use {stop} on its result"
            )
        listed = self.families[0].origins(Slot.INPUTS)
        listed.update(*[family.origins(Slot.RESULTS) for family in self.families])
        for origin, tensor in enumerate(self.forward.inputs + self.forward.outputs):
            if [*wanted, *given][origin] and origin not in listed:
                cause = f"its backward function has no grad_{tensor.name}"
                raise NotImplementedError(
                    f"{self.name}() cannot be differentiated through '{tensor.name}', since "
                    f"{'its elements are not T' if self.is_derived else cause}; use {stop} on "
                    f"'{tensor.name}'"
                )

    def refusal(self, derivative: str) -> NotImplementedError:
        """The error for a "forward-mode" or a "second" derivative that a family lacks."""
        return NotImplementedError(f"{self.name}() has no {derivative} derivative; {self.remedy}")

    slots: ClassVar = Slot
    """For the glue, which can import this file's names only as types."""
