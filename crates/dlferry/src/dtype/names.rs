//! Spelling dtypes, and reading what people type.

use std::fmt;
use std::str::FromStr;

use super::{DType, TABLE};
use crate::error::{Error, Quoted, Result, debug_as_display, error};

/// Other names that frameworks agree on. `float`, `int` and `long` are missing because
/// their width depends on who is speaking.
const ALIASES: &[(&str, DType)] = &[
    ("half", DType::FLOAT16),
    ("single", DType::FLOAT32),
    ("double", DType::FLOAT64),
    ("bool_", DType::BOOL),
    ("boolean", DType::BOOL),
];

/// Short forms of the first word of a name, as in `f32`, `fp16`, `bf16` and `u8`.
const ABBREVIATIONS: &[(&str, &str)] = &[
    ("f", "float"),
    ("fp", "float"),
    ("bf", "bfloat"),
    ("i", "int"),
    ("u", "uint"),
    ("c", "complex"),
];

const MODULES: &[&str] = &[
    "torch",
    "numpy",
    "np",
    "jax.numpy",
    "jnp",
    "ml_dtypes",
    "tensorflow",
    "tf",
    "mlx.core",
    "mx",
    "cupy",
    "cp",
    "dlferry",
];

impl DType {
    /// The canonical name, which is NumPy's or ml_dtypes', of a known dtype of one lane.
    /// `to_string()` spells every dtype.
    pub fn name(self) -> Option<&'static str> {
        self.row().filter(|_| self.lanes() == 1).map(|row| row.name)
    }

    /// The dtype whose [`name`](Self::name) is exactly `name`. Use [`str::parse`] for text that a
    /// person typed, and for dtypes of several lanes.
    pub fn from_name(name: &str) -> Option<Self> {
        TABLE.iter().find(|row| row.name == name).map(|row| row.dtype)
    }
}

/// Reads a lower-case name that ends in `x` and a number of lanes.
fn loose_vector(name: &str) -> Option<DType> {
    let (lane, count) = name.rsplit_once('x')?;
    loose_scalar(lane)?.with_lanes(count.parse().ok()?).ok()
}

/// Reads a lower-case name of one lane, with its underscores anywhere or nowhere.
fn loose_scalar(name: &str) -> Option<DType> {
    if let Some((_, dtype)) = ALIASES.iter().find(|(alias, _)| *alias == name) {
        return Some(*dtype);
    }
    let (word, rest) = name.split_at(name.find(|c: char| c.is_ascii_digit()).unwrap_or(name.len()));
    let word = ABBREVIATIONS.iter().find(|(short, _)| *short == word).map_or(word, |pair| pair.1);
    let wanted = format!("{word}{rest}").replace(['_', '-'], "");
    TABLE.iter().find(|row| row.name.replace('_', "") == wanted).map(|row| row.dtype)
}

/// Ignores case, surrounding space and a framework's prefix, and takes Rust's short names:
/// `f32`, `Float32`, `torch.bfloat16`. Numbers count bits, so `i8` is `int8`.
impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some(dtype) = Self::from_name(text) {
            return Ok(dtype);
        }
        let lower = text.trim().to_ascii_lowercase();
        let name = match lower.rsplit_once('.') {
            Some((module, name)) if MODULES.contains(&module) => name,
            _ => &lower,
        };
        loose_scalar(name).or_else(|| loose_vector(name)).ok_or_else(|| {
            let names: Vec<&str> = TABLE.iter().map(|row| row.name).collect();
            error!(Argument, "unknown dtype {}; valid names are {}", Quoted(text), names.join(", "))
        })
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (code, bits, lanes) = self.parts();
        match self.row() {
            Some(row) if lanes == 1 => f.pad(row.name),
            Some(row) => f.pad(&format!("{}_x{lanes}", row.name)),
            None => f.pad(&format!("unknown(code={code}, bits={bits}, lanes={lanes})")),
        }
    }
}

debug_as_display!(DType);
