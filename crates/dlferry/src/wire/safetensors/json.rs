//! Parses the JSON of a header, an index or a list of ties.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use serde::de::{Deserialize, DeserializeOwned, Deserializer, Error, MapAccess, Visitor};

use super::expect_memory;
use super::header::METADATA;
use crate::error::{self, Quoted, error};

/// How many bytes of memory must be free for each byte of JSON. That covers the parsed values, and
/// the tensors and Python objects that are made from them.
const MEMORY_PER_BYTE: usize = 32;

/// Parses `text`. An error calls the text `what`.
pub(super) fn parse<T: DeserializeOwned>(text: &[u8], what: &str) -> error::Result<T> {
    expect_memory(text.len() * MEMORY_PER_BYTE)?;
    serde_json::from_slice(text).map_err(|cause| error!(Data, "invalid {what}: {cause}"))
}

/// A JSON object whose keys are the names of tensors. A map would lose the order of the names, and
/// would drop a repeated name unseen.
pub(super) struct ByName<T> {
    pub pairs: Vec<(String, T)>,
    /// The value of the one key that the format reserves.
    pub metadata: Option<BTreeMap<String, String>>,
}

impl<T> ByName<T> {
    pub(super) fn repeated_name(&self) -> Option<Quoted<'_>> {
        let mut seen = HashSet::with_capacity(self.pairs.len());
        self.pairs.iter().find(|(name, _)| !seen.insert(name)).map(|(name, _)| Quoted(name))
    }
}

impl<T> Default for ByName<T> {
    fn default() -> Self {
        Self { pairs: Vec::new(), metadata: None }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for ByName<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for ByName<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors by name")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA {
                self.metadata = map.next_value().map_err(|error| within("key", &name, error))?;
            } else {
                let value = map.next_value().map_err(|error| within("tensor", &name, error))?;
                self.pairs.push((name, value));
            }
        }
        Ok(self)
    }
}

fn within<E: Error>(what: &str, name: &str, error: E) -> E {
    E::custom(format_args!("{what} {}: {error}", Quoted(name)))
}
