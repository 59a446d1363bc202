"""The operators of the probe's `programs.rs`, written with PyTorch's own, for one call each."""

import torch


def powi(a, b, _):
    # PyTorch differentiates a negative base twice only if the exponent is a Python number.
    return sum(torch.where(b.trunc() == n, a, 1) ** n * (b.trunc() == n) for n in range(-3, 4))


# In the order of their numbers. Each takes as many of the three operands as it needs.
OPERATIONS = {
    "add": lambda a, b, _: a + b,
    "sub": lambda a, b, _: a - b,
    "mul": lambda a, b, _: a * b,
    "div": lambda a, b, _: a / b,
    "rem": lambda a, b, _: a.fmod(b),
    "neg": lambda a, *_: -a,
    "constant": lambda a, *_: a.detach(),
    "branch": lambda a, b, c: torch.where(a < b, a * c, b - c),
    "abs": lambda a, *_: a.abs(),
    "signum": lambda a, *_: a.sign(),
    "copysign": lambda a, b, _: a.copysign(b),
    "max": lambda a, b, _: a.maximum(b),
    "min": lambda a, b, _: a.minimum(b),
    "clamp": lambda a, b, c: a.clamp(b, c),
    "floor": lambda a, *_: a.floor(),
    "ceil": lambda a, *_: a.ceil(),
    "trunc": lambda a, *_: a.trunc(),
    "fract": lambda a, *_: a.frac(),
    "round": lambda a, *_: (a + a.sign() / 2).trunc(),
    "round_ties_even": lambda a, *_: a.round(),
    "mul_add": lambda a, b, c: a * b + c,
    "recip": lambda a, *_: a.reciprocal(),
    "sqrt": lambda a, *_: a.sqrt(),
    "rsqrt": lambda a, *_: a.rsqrt(),
    "cbrt": lambda a, *_: a.sign() * a.abs() ** (1 / 3),
    "hypot": lambda a, b, _: a.hypot(b),
    "powi": powi,
    "powf": lambda a, b, _: a**b,
    "exp": lambda a, *_: a.exp(),
    "exp2": lambda a, *_: a.exp2(),
    "exp_m1": lambda a, *_: a.expm1(),
    "ln": lambda a, *_: a.log(),
    "log2": lambda a, *_: a.log2(),
    "log10": lambda a, *_: a.log10(),
    "ln_1p": lambda a, *_: a.log1p(),
    "sigmoid": lambda a, *_: a.sigmoid(),
    "erf": lambda a, *_: a.erf(),
    "erfc": lambda a, *_: a.erfc(),
    "sin": lambda a, *_: a.sin(),
    "cos": lambda a, *_: a.cos(),
    "sin_cos": lambda a, b, _: a.sin() * b + a.cos(),
    "tan": lambda a, *_: a.tan(),
    "asin": lambda a, *_: a.asin(),
    "acos": lambda a, *_: a.acos(),
    "atan": lambda a, *_: a.atan(),
    "atan2": lambda a, b, _: a.atan2(b),
    "sinh": lambda a, *_: a.sinh(),
    "cosh": lambda a, *_: a.cosh(),
    "tanh": lambda a, *_: a.tanh(),
    "asinh": lambda a, *_: a.asinh(),
    "acosh": lambda a, *_: a.acosh(),
    "atanh": lambda a, *_: a.atanh(),
}
STAGES = ["scalar", "sum", "mean", "max", "min", "at", "mean_if", "count"]
REGISTERS = 8


def encoded(code):
    """A program's tensor. The first item of each line is the name of an operation, or the pair of
    "stage" and a kind."""

    def number(name):
        return STAGES.index(name[1]) if isinstance(name, tuple) else [*OPERATIONS].index(name)

    return torch.tensor([[number(name), *rest] for name, *rest in code])


def run(code, registers):
    last = registers[0]
    for name, target, *operands in code:
        last = registers[target] = OPERATIONS[name](*[registers[at] for at in operands])
    return last


def filled(*values):
    return [values[at % len(values)] for at in range(REGISTERS)]


def program_on_values(code, a, b, pair):
    a, b, first, second = torch.broadcast_tensors(a, b, *pair.unbind(-1))
    registers = filled(a, b, first, second)
    return run(code, registers), torch.stack(registers[:2], -1)


def program_on_rows(code, x, w, other, start):
    registers = filled(start, start.new_tensor(0.5))
    while True:
        (_, kind), target, count, is_other, index = code[0]
        stage, code = code[1 : 1 + count], code[1 + count :]
        first, second = (other, other) if is_other else (x, w)
        places = torch.arange(len(first), dtype=x.dtype) / 32
        row = run(stage, [first, second, places, *registers[3:]]).expand(len(first))
        if not code:
            return row, sum(registers)
        match kind:
            case "scalar":
                outcome = run(stage, registers)
            case "sum" | "mean":
                outcome = getattr(row, kind)()
            case "max" | "min":
                outcome = getattr(row, f"a{kind}")()
            case "at":
                outcome = row[index]
            case "mean_if":
                outcome = row.mean() if registers[3] < registers[4] else registers[5]
            case "count":
                outcome = (row > registers[3]).sum().to(x.dtype) / 32 * registers[4]
        registers[target] = outcome


def program_on_slices(code, x, w):
    carried = x.new_tensor(0.5)
    y = [x.new_zeros(())] * len(x)
    for i, element in enumerate(x):
        for weight in w:
            last = run(code, filled(element, weight, carried, y[i // 2]))
            y[i] = y[i] + last
            carried = last.sin()
            if carried > weight:
                break
    return torch.stack(y), carried
