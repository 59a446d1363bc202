//! The parts of rlmesh's protobuf messages that concern tensors.

use std::ops::Range;

use bytes::Bytes;
use prost::encoding::{DecodeContext, WireType, decode_key, skip_field};
use prost::{DecodeError, Message, Oneof};

use crate::error::{Error, Result, error};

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

/// What is known of field 1 before a message is decoded. It is the repeated field of both messages,
/// and decoding all of it could take 16 times the memory of the input.
#[derive(Default)]
pub(super) struct Survey {
    /// The bytes that the field takes, with its keys.
    pub nbytes: usize,
    /// How many strings of bytes the field has.
    pub count: usize,
    /// Where the first few of those strings lie in the message.
    pub strings: Vec<Range<usize>>,
}

/// Surveys field 1 of a message, and keeps the places of at most `most` strings.
pub(super) fn survey(message: &[u8], most: usize) -> Result<Survey, DecodeError> {
    let mut survey = Survey::default();
    let mut rest = message;
    while let before @ 1.. = rest.len() {
        let (tag, wire_type) = decode_key(&mut rest)?;
        let value = rest;
        skip_field(wire_type, tag, &mut rest, DecodeContext::default())?;
        if tag == 1 {
            survey.nbytes += before - rest.len();
            if wire_type == WireType::LengthDelimited {
                let end = message.len() - rest.len();
                let string = end - prost::decode_length_delimiter(value)?..end;
                survey.strings.extend((survey.count < most).then_some(string));
                survey.count += 1;
            }
        }
    }
    Ok(survey)
}

pub(super) fn corrupt(name: &str) -> impl Fn(DecodeError) -> Error {
    move |cause| error!(Data, "truncated or corrupt {name}: {cause}")
}

/// What precedes a leaf of `len` bytes in a `SpaceValue`. Encoding the message whole would copy
/// each leaf twice.
pub(super) fn leaf_prefix(len: usize) -> Vec<u8> {
    const FIELD_1_WITH_LENGTH: u8 = 1 << 3 | 2;
    let mut prefix = vec![FIELD_1_WITH_LENGTH];
    prost::encode_length_delimiter(len, &mut prefix).expect("a vector grows as needed");
    prefix
}
