"""Each mistake in an operator stops the build, and the first error says what to do."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
MANIFEST = f"""
[package]
name = "misuse"
edition = "2024"

[dependencies]
dlferry = {{ path = '{ROOT / "crates/dlferry"}', features = ["op"] }}

[workspace]
"""


def op(options, parameters, rest="{}", generics="<T: Float>"):
    return f"#[dlferry::op({options})] fn f{generics}({parameters}) {rest}"


def with_backward(parameters, forward="x: &[T], eps: f64, y: &mut [T]", signature="(n) -> (n)"):
    backward = f"#[dlferry::backward] fn g<T: Float>({parameters}) {{}}"
    return op(f'"{signature}", backward = g', forward) + backward


def over_numbers(parameters, body, options='"(n) -> (n)", backward = auto'):
    return op(options, parameters, f"{{ {body} }}", "<T: dlferry::Number>")


ROW = "x: &[T], y: &mut [T]"
ROWS = "x: dlferry::Row<T>, y: dlferry::RowMut<T>"
MISTAKES = {
    "needs a function that is generic over `T: Number`": op('"(n) -> (n)", backward = auto', ROW),
    "`to_f64` would silently drop the derivative": over_numbers(ROW, "x[0].to_f64();"),
    "a row cannot be used inside a row's closure": over_numbers(
        ROWS, "y.assign(x.map(|it| it / x.sum()))"
    ),
    "has 1 `Scratch` parameters, and each needs a shape": over_numbers(
        f"{ROW}, spare: dlferry::Scratch<T>", ""
    ),
    "has no result of `T` to differentiate": over_numbers("x: &[T], y: &mut [i32]", ""),
    "expected a signature first": op("", ROW),
    "a signature reads like": op('"n -> n"', ROW),
    "has 2 cores before `->`, but the tensors that the function reads are [`x`]": op(
        '"(), () -> ()"', "a: f32, x: T, y: &mut T"
    ),
    "nothing gives `m`": op('"(n) -> (m)"', ROW),
    "nothing gives `k`": op('"(n), (k) -> (k)"', "x: &[T], w: Option<&[T]>, y: &mut [T]"),
    "`k` is a length, so it must be an integer": op('"(n) -> (k)"', f"{ROW}, k: f64"),
    "`n % 2` is no length": op('"(n) -> (n % 2)"', ROW),
    "`n != 2` is no condition": op('"(n) -> (n) where n != 2"', ROW),
    "expected `backward = ...`": op('"(n) -> (n)", vjp = g', ROW),
    "list at least one function": op('"(n) -> (n)", cuda = []', ROW),
    "with_the_features_cuda_and_pyo3": op('"(n) -> (n)", cuda = g', ROW) + "fn g() {}",
    "the only options here are": "#[dlferry::backward(of = f)] fn g(x: &f32) {}",
    "and not both": op('"(n) -> (n)", backward = g, not_differentiable', ROW),
    "expected a tensor (`T`, a reference": op('"(n) -> (n)"', f"{ROW}, name: String"),
    "an `Option` is `None` by default": op('"(n) -> (n)"', f"{ROW}, #[default(1)] k: Option<i32>"),
    "must be an integer, and not `Option`": op('"(n) -> (k)"', f"{ROW}, k: Option<usize>"),
    "it can have no fields": "#[derive(dlferry::Choice)] enum E { A(u8) }",
    'is "l1" in Python too': "#[derive(dlferry::Choice)] enum E { L1, l1 }",
    "has no scalar of the name and type of `eps`": with_backward(
        "grad_y: &[T], grad_x: &mut [T], eps: Option<f64>"
    ),
    "only a scalar has a default": op('"(n) -> (n)"', f"#[default(1)] {ROW}"),
    "Python needs this before": op('"(n) -> (n)"', f"#[default(1)] k: i32, {ROW}"),
    "cannot have this name in Python": op('"(n) -> (n)"', f"{ROW}, lambda: f64"),
    "a result cannot be an `Option`": op('"() -> ()"', "x: T, y: Option<&mut T>"),
    "or nothing chooses it": op('"() -> ()"', "x: &u8, y: &mut T"),
    "one type parameter": op('"(n) -> (n)"', ROW, generics="<T: Float, const N: usize>"),
    "the type of `x` does not suit its core": op('"() -> (2)"', ROW),
    "the type of `boxes` does not suit": op('"(n, 4) -> (n)"', "boxes: &[[T; 3]], y: &mut [T]"),
    "cannot return `T`": op('"(n) -> (n)"', ROW, "-> T { x[0] }"),
    "`bool` cannot be the element type": op('"() -> ()"', "x: T, y: &mut bool"),
    "expected type, found function `g`": op('"(n) -> (n)", backward = g', ROW) + "fn g() {}",
    "`dy` is no tensor of `f`": with_backward("dy: &[T], grad_x: &mut [T]"),
    "`grad_x` is written, so take `&mut`": with_backward("grad_y: &[T], grad_x: &[T]"),
    "`x` is read, so take `&`": with_backward("grad_y: &[T], x: &mut [T]"),
    "must take a result's gradient, as `grad_y`": with_backward("x: &[T], grad_x: &mut [T]"),
    "no scalar of the name and type of `eps`": with_backward(
        "grad_y: &[T], grad_x: &mut [T], eps: i32"
    ),
    "`grad_x` must have the element type": with_backward("grad_y: &[T], grad_x: &mut [f32]"),
    "in `g`, the type of `grad_x` does not suit": with_backward("grad_y: &[T], grad_x: &mut T"),
    "must write an input's gradient": with_backward("grad_y: &[T]"),
    "`grad_w` must be an `Option`": with_backward(
        "grad_y: T, grad_w: &mut T", "x: T, w: Option<T>, y: &mut T", "(), () -> ()"
    ),
    "is a complex gradient": with_backward(
        "grad_y: T, grad_z: &mut Complex<f32>", "x: T, z: &Complex<f32>, y: &mut T", "(), () -> ()"
    ),
}


@pytest.fixture(scope="module")
def errors():
    """The messages for each mistake, which is a program of its own."""
    folder = ROOT / ".build/misuse"
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "src/bin").mkdir(parents=True)
    (folder / "Cargo.toml").write_text(MANIFEST)
    shutil.copy(ROOT / "Cargo.lock", folder)
    control = with_backward("grad_y: &[T], grad_x: &mut [T]")
    found = {}
    for number, code in enumerate([*MISTAKES.values(), control]):
        source = f"#![allow(unused)] use dlferry::{{Complex, Float}}; {code} fn main() {{}}"
        (folder / f"src/bin/m{number}.rs").write_text(source)
        found[f"m{number}"] = []
    command = ["cargo", "check", "-q", "--keep-going", "--message-format=json"]
    for line in subprocess.run(command, cwd=folder, stdout=subprocess.PIPE).stdout.splitlines():
        record = json.loads(line)
        if record["reason"] == "compiler-message" and record["message"]["level"] == "error":
            found[record["target"]["name"]].append(record["message"]["message"])
    return dict(zip([*MISTAKES, "control"], found.values(), strict=True))


@pytest.mark.parametrize("message", MISTAKES)
def test_the_first_error_says_what_is_wrong(errors, message):
    assert errors["control"] == []
    assert message in errors[message][0]
