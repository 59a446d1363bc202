//! The parts of rlmesh's protobuf messages that concern tensors.

use bytes::{Buf, Bytes};
use prost::encoding::{DecodeContext, decode_key, skip_field};
use prost::{DecodeError, Message, Oneof};

use crate::error::{Error, Result, error};

#[derive(Message)]
pub(super) struct SpaceValue {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub leaves: Vec<Bytes>,
}

#[derive(Message)]
pub(super) struct SpaceSpec {
    #[prost(int64, repeated, tag = "1")]
    pub shape: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub dtype: i32,
    #[prost(oneof = "Space", tags = "10, 11, 12, 13, 14, 20, 21")]
    pub space: Option<Space>,
}

/// Only a box is a tensor. The others are told apart in order to name them.
#[derive(Oneof)]
pub(super) enum Space {
    #[prost(message, tag = "10")]
    Box(BoxSpec),
    #[prost(message, tag = "11")]
    Discrete(()),
    #[prost(message, tag = "12")]
    MultiBinary(()),
    #[prost(message, tag = "13")]
    MultiDiscrete(()),
    #[prost(message, tag = "14")]
    Text(()),
    #[prost(message, tag = "20")]
    Dict(()),
    #[prost(message, tag = "21")]
    Tuple(()),
}

impl Space {
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Box(_) => "Box",
            Self::Discrete(()) => "Discrete",
            Self::MultiBinary(()) => "MultiBinary",
            Self::MultiDiscrete(()) => "MultiDiscrete",
            Self::Text(()) => "Text",
            Self::Dict(()) => "Dict",
            Self::Tuple(()) => "Tuple",
        }
    }
}

#[derive(Message)]
pub(super) struct BoxSpec {
    #[prost(oneof = "Bounds", tags = "1, 2, 3")]
    pub bounds: Option<Bounds>,
}

#[derive(Oneof)]
pub(super) enum Bounds {
    #[prost(bool, tag = "1")]
    Unbounded(bool),
    #[prost(message, tag = "2")]
    Uniform(Interval),
    #[prost(message, tag = "3")]
    Elementwise(Interval),
}

#[derive(Message)]
pub(super) struct Interval {
    #[prost(bytes = "bytes", tag = "1")]
    pub low: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub high: Bytes,
}

pub(super) fn decode<M: Message + Default>(name: &str, bytes: impl Buf) -> Result<M> {
    M::decode(bytes).map_err(|cause| corrupt(name, cause))
}

/// How often field 1 occurs, and the bytes that it takes. Field 1 is the repeated field of both
/// messages. Once decoded it can take 16 times the memory of the input, so it is checked first.
pub(super) fn survey(name: &str, mut bytes: &[u8]) -> Result<(usize, usize)> {
    let mut count = 0;
    let mut nbytes = 0;
    while let before @ 1.. = bytes.len() {
        let (tag, wire_type) = decode_key(&mut bytes).map_err(|cause| corrupt(name, cause))?;
        skip_field(wire_type, tag, &mut bytes, DecodeContext::default())
            .map_err(|cause| corrupt(name, cause))?;
        if tag == 1 {
            count += 1;
            nbytes += before - bytes.len();
        }
    }
    Ok((count, nbytes))
}

fn corrupt(name: &str, cause: DecodeError) -> Error {
    error!(Data, "truncated or corrupt {name}: {cause}")
}

/// What precedes `len` bytes of [`SpaceValue::leaves`]. Encoding the message whole would copy
/// each leaf twice.
pub(super) fn leaf_prefix(len: usize) -> Vec<u8> {
    const FIELD_1_WITH_LENGTH: u8 = 1 << 3 | 2;
    let mut prefix = vec![FIELD_1_WITH_LENGTH];
    prost::encode_length_delimiter(len, &mut prefix).expect("a vector grows as needed");
    prefix
}
