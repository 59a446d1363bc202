//! An operator's declaration for PyO3's stub generator, written in constant evaluation.

use crate::op::definition::{Definition, Function, ScalarKind};
use crate::python::typing::records::{Json, name};

/// In quotes, or the generator would take it for a built-in name that the module hides.
const VARIABLE: &str = r#"{"type":"constant","kind":"str","value":"ArrayT"}"#;
/// `NDArray[Any] | SupportsDLPack`, as in `hints`.
const ARRAY: &str = concat!(
    r#"{"type":"binop","op":"bitor","left":{"type":"subscript","value":"#,
    name!("numpy.typing", "NDArray"),
    r#","slice":"#,
    name!("typing", "Any"),
    r#"},"right":{"type":"id","id":"dlferry.SupportsDLPack"}}"#,
);
/// What goes before and after a type, to make it optional.
const OR_NONE: [&str; 2] =
    [concat!(r#"{"type":"subscript","value":"#, name!("typing", "Optional"), r#","slice":"#), "}"];
const NONE: &str = r#","default":{"type":"constant","kind":"none"}"#;
/// A float cannot be formatted in a constant, and stubs may leave a default's value out.
const UNSTATED: &str = r#","default":{"type":"constant","kind":"ellipsis"}"#;

/// `def name(x: ArrayT, ..., *, out: ArrayT | None = None) -> ArrayT`, with its docstring.
pub const fn stub<const N: usize>(definition: &Definition, id: &str) -> Json<N> {
    let function = &definition.forward;
    let mut json = Json::new();
    json.push(&[
        r#"{"type":"function","id":""#,
        id,
        r#"","name":""#,
        function.name,
        r#"","doc":""#,
    ]);
    docstring(&mut json, definition.doc);
    json.push(&[if definition.doc.is_empty() { "" } else { r"\n" }, "Core shapes: "]);
    docstring(&mut json, definition.signature);
    json.push(&[r#"","arguments":{"args":["#]);
    let mut position = 0;
    while position < function.reads + function.scalars.len() {
        json.push(&[if position == 0 { "" } else { "," }]);
        argument(&mut json, function, position);
        position += 1;
    }
    json.push(&[r#"],"kwonlyargs":[{"name":"out""#, NONE, r#","annotation":"#, OR_NONE[0]]);
    results(&mut json, function, ARRAY);
    json.push(&[OR_NONE[1], r#"}]},"returns":"#]);
    results(&mut json, function, name!("typing", "Any"));
    json.push(&["}"]);
    json
}

/// Doc comments as part of a JSON string, without the space that starts each of their lines.
const fn docstring<const N: usize>(json: &mut Json<N>, text: &str) {
    let mut bytes = text.as_bytes();
    let mut starts_line = true;
    while let [byte, rest @ ..] = bytes {
        match *byte {
            b' ' if starts_line => {}
            b'\n' => json.push(&[r"\n"]),
            b'"' => json.push(&[r#"\""#]),
            b'\\' => json.push(&[r"\\"]),
            ..b' ' => json.byte(b' '),
            byte => json.byte(byte),
        }
        bytes = rest;
        starts_line = *byte == b'\n';
    }
}

const fn argument<const N: usize>(json: &mut Json<N>, function: &Function, position: usize) {
    let mut at = 0;
    while at < function.reads {
        if function.tensors[at].position == position {
            let hint = hint(function, at, ARRAY);
            json.push(&[r#"{"name":""#, function.tensors[at].name, r#"","annotation":"#]);
            return match function.instances[0].forms[at].is_optional {
                true => json.push(&[OR_NONE[0], hint, OR_NONE[1], NONE, "}"]),
                false => json.push(&[hint, "}"]),
            };
        }
        at += 1;
    }
    let mut scalars = function.scalars;
    while let [scalar, rest @ ..] = scalars {
        if scalar.position == position {
            let hint = match scalar.kind {
                ScalarKind::Float => name!("typing", "SupportsFloat"),
                ScalarKind::Integer { .. } => name!("typing", "SupportsIndex"),
                ScalarKind::Bool => name!("bool"),
                ScalarKind::Choice(_) => name!("str"),
            };
            let default = if scalar.default.is_some() { UNSTATED } else { "" };
            json.push(&[r#"{"name":""#, scalar.name, r#"","annotation":"#]);
            match scalar.is_optional {
                true => json.push(&[OR_NONE[0], hint, OR_NONE[1], NONE, "}"]),
                false => json.push(&[hint, default, "}"]),
            }
        }
        scalars = rest;
    }
}

/// The one result, or a tuple of them.
const fn results<const N: usize>(json: &mut Json<N>, function: &Function, other: &str) {
    let mut at = function.reads;
    if at + 1 == function.tensors.len() {
        return json.push(&[hint(function, at, other)]);
    }
    json.push(&[r#"{"type":"subscript","value":"#, name!("tuple")]);
    json.push(&[r#","slice":{"type":"tuple","elts":["#]);
    while at < function.tensors.len() {
        json.push(&[if at == function.reads { "" } else { "," }, hint(function, at, other)]);
        at += 1;
    }
    json.push(&["]}}"]);
}

/// `ArrayT` for a tensor with the dtype of the main input, or else `other`. The type of a NumPy array
/// includes its dtype, so indices must not be said to have the type of the floats that were given.
const fn hint<'a>(function: &Function, tensor: usize, other: &'a str) -> &'a str {
    let main = main_input(function);
    let forms = function.instances[0].forms;
    let a = forms[main].dtype.parts();
    let b = forms[tensor].dtype.parts();
    let is_alike = function.tensors[main].is_generic == function.tensors[tensor].is_generic
        && forms[main].holds_indices == forms[tensor].holds_indices
        && (a.0 == b.0 && a.1 == b.1);
    if is_alike { VARIABLE } else { other }
}

/// The first input of `T`, or else the first.
const fn main_input(function: &Function) -> usize {
    let mut at = 0;
    while at < function.reads {
        if function.tensors[at].is_generic {
            return at;
        }
        at += 1;
    }
    0
}
