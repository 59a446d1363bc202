//! Declarations for PyO3's stub generator, in version 1 of its format: each is JSON in an exported
//! static. PyO3's own macros can declare neither a protocol nor a type variable.

// For the names of the statics.
#![allow(unsafe_code)]

use super::{ArrayT, SupportsDLPack};

/// A declaration as the generator reads it.
#[repr(C)]
pub struct Record<const N: usize> {
    len: u32,
    json: [u8; N],
}

/// Writes JSON in constant evaluation. With no room it only counts, which gives the room to make.
pub struct Json<const N: usize> {
    bytes: [u8; N],
    len: usize,
}

impl<const N: usize> Json<N> {
    pub(crate) const fn new() -> Self {
        Self { bytes: [0; N], len: 0 }
    }

    pub(crate) const fn byte(&mut self, byte: u8) {
        if self.len < N {
            self.bytes[self.len] = byte;
        }
        self.len += 1;
    }

    pub(crate) const fn push(&mut self, mut pieces: &[&str]) {
        while let [piece, later @ ..] = pieces {
            let mut bytes = piece.as_bytes();
            while let [byte, rest @ ..] = bytes {
                self.byte(*byte);
                bytes = rest;
            }
            pieces = later;
        }
    }

    /// The bytes that were written, or would have been.
    pub const fn size(&self) -> usize {
        self.len
    }

    /// # Panics
    /// Unless `N` is the size.
    pub const fn record(self) -> Record<N> {
        assert!(self.len == N);
        Record { len: N as u32, json: self.bytes }
    }
}

/// The JSON of a name in the stub itself, or of one that is imported from a module.
macro_rules! name {
    ($name:literal) => {
        concat!(r#"{"type":"name","id":""#, $name, r#""}"#)
    };
    ($module:literal, $name:literal) => {
        concat!(r#"{"type":"attribute","value":"#, name!($module), r#","attr":""#, $name, r#""}"#)
    };
}
#[cfg(feature = "op")]
pub(crate) use name;

const fn joined<const N: usize>(pieces: &[&str]) -> Json<N> {
    let mut json = Json::new();
    json.push(pieces);
    json
}

macro_rules! record {
    ($symbol:ident, $pieces:expr) => {
        // SAFETY: no other symbol has this name, since PyO3's own end in a number.
        #[unsafe(no_mangle)]
        #[used]
        static $symbol: Record<{ joined::<0>($pieces).size() }> = joined($pieces).record();
    };
}

record!(
    PYO3_INTROSPECTION_1_DLFERRY_PROTOCOL,
    &[
        r#"{"type":"class","name":"SupportsDLPack","doc":"An array of any framework.","id":""#,
        SupportsDLPack::_PYO3_INTROSPECTION_ID,
        r#"","bases":["#,
        name!("typing", "Protocol"),
        "]}",
    ]
);

record!(
    PYO3_INTROSPECTION_1_DLFERRY_PROTOCOL_METHOD,
    &[
        r#"{"type":"function","name":"__dlpack__","parent":""#,
        SupportsDLPack::_PYO3_INTROSPECTION_ID,
        r#"","arguments":{"args":[{"name":"self"}]},"returns":"#,
        name!("typing", "Any"),
        "}",
    ]
);

// The format has no calls, so this one is spelled out as a name. The subscript lands in a comment,
// and is there to make the generator import what the call uses.
record!(
    PYO3_INTROSPECTION_1_DLFERRY_VARIABLE,
    &[
        r#"{"type":"attribute","name":"ArrayT","id":""#,
        ArrayT::_PYO3_INTROSPECTION_ID,
        r#"","value":{"type":"subscript","value":"#,
        name!(r#"TypeVar(\"ArrayT\", bound=NDArray[Any] | SupportsDLPack)  # uses"#),
        r#","slice":{"type":"tuple","elts":["#,
        concat!(name!("typing", "Any"), ","),
        concat!(name!("numpy.typing", "NDArray"), ","),
        name!("typing", "TypeVar"),
        "]}}}",
    ]
);
