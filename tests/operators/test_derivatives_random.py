"""Each way of deriving a gradient, on random programs, against the same programs in PyTorch."""

import functools
import random

import dlferry_probe_operators as probe
import pytest
import torch
from support import interpreter
from support.derivatives import two_orders
from support.interpreter import REGISTERS
from torch.testing import assert_close

SEEDS = range(36)
MOST_REDUCTIONS = 8
# These take any operands, and the first few are drawn more often, since they join two values.
ANYWHERE = ["add", "sub", "mul", "branch", "max", "min", "mul_add", "sin_cos"] * 3
ANYWHERE += ["neg", "constant", "abs", "sigmoid", "erf", "erfc", "sin", "cos", "atan", "tanh"]
# These are smooth, and of modest size, if their operands are well inside the range from 0 to 1.
INSIDE = ["div", "recip", "sqrt", "rsqrt", "cbrt", "hypot", "powf", "exp", "exp2", "exp_m1", "ln"]
INSIDE += ["log2", "log10", "ln_1p", "tan", "asin", "acos", "atan2", "sinh", "cosh", "atanh"]


def expression(draw, length):
    """Each step uses the outcome of the one before, so that none is wasted."""
    code = []
    last = draw.randrange(2)
    for _ in range(length):
        name = draw.choice(ANYWHERE + INSIDE)
        operands = [last, draw.randrange(REGISTERS), draw.randrange(REGISTERS)]
        if name in INSIDE:
            for at in dict.fromkeys(operands[:2]):
                code += [("sin", at, at, 0, 0), ("sigmoid", at, at, 0, 0)]
        last = draw.randrange(REGISTERS)
        code.append((name, last, *operands))
    return code


def stage(draw, kind, lengths):
    is_other = kind != "last" and draw.random() < 0.25
    code = expression(draw, draw.randint(1, 3))
    # The first three registers are hidden from a row's elements.
    target = draw.randrange(3, REGISTERS)
    name = ("stage", "scalar" if kind == "last" else kind)
    return [(name, target, len(code), int(is_other), draw.randrange(lengths[is_other])), *code]


def normal(draw, *shape):
    generator = torch.Generator().manual_seed(draw.getrandbits(32))
    return torch.randn(shape, dtype=torch.float64, generator=generator)


def compare(name, code, inputs, reference=None):
    ours = functools.partial(getattr(probe, name), interpreter.encoded(code))
    theirs = reference or functools.partial(getattr(interpreter, name), code)
    assert_close(two_orders(ours, inputs), two_orders(theirs, inputs), rtol=1e-8, atol=1e-9)


def for_each_of_the_first(function, code):
    """The function over the leading axis of its first input, with the others broadcast."""

    def looped(first, *others):
        calls = [function(code, it, *others) for it in first]
        return tuple(map(torch.stack, zip(*calls, strict=True)))

    return looped


@pytest.mark.parametrize("seed", SEEDS)
def test_values(seed):
    draw = random.Random(seed)
    inputs = [normal(draw, 3, 19), normal(draw, 19), normal(draw, 3, 1, 2)]
    compare("program_on_values", expression(draw, 10), inputs)


@pytest.mark.parametrize("seed", SEEDS)
def test_rows(seed):
    draw = random.Random(seed)
    # Each length is less than a vector's, or more than one vector with some left over.
    lengths = [draw.choice([1, 5, 16, 37]) for _ in range(2)]
    kinds = [draw.choice(interpreter.STAGES[1:-1]) for _ in range(seed % (MOST_REDUCTIONS + 1))]
    kinds += ["scalar", "count"][: draw.randrange(3)]
    draw.shuffle(kinds)
    code = [line for kind in [*kinds, "last"] for line in stage(draw, kind, lengths)]
    n, m = lengths
    inputs = [normal(draw, 2, n), normal(draw, n), normal(draw, m), normal(draw)]
    compare(
        "program_on_rows", code, inputs, for_each_of_the_first(interpreter.program_on_rows, code)
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_slices(seed):
    draw = random.Random(seed)
    code = expression(draw, 4)
    looped = for_each_of_the_first(interpreter.program_on_slices, code)
    compare("program_on_slices", code, [normal(draw, 2, 3), normal(draw, 2) + 0.5], looped)
