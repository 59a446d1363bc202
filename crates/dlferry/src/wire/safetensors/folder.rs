//! Chooses the checkpoint that a folder stands for. After a save, a load reads what was saved.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use super::index::shards_in_use;
use super::names::{self, Files, MODEL_NAMES, Role, is_present, names_in};
use crate::error::{Error, Quoted, Result, bail, error};

/// The names that libraries load from a folder, besides [`MODEL_NAMES`].
const LIBRARY_NAMES: [&str; 6] = [
    "adapter_model",
    "pytorch_model",
    "consolidated",
    "weights",
    "open_clip_model",
    "pytorch_lora_weights",
];
/// The extensions of files with weights. Another extension may follow, as in an unfinished
/// download.
const WEIGHT_EXTENSIONS: [&str; 9] =
    ["bin", "pt", "pth", "ckpt", "gguf", "h5", "msgpack", "npz", "safetensors"];

/// The checkpoint to load from a folder.
pub(super) fn to_load(folder: &Path, variant: Option<&str>) -> Result<Files> {
    if let Some(files) = usual_model(folder, variant)? {
        return Ok(files);
    }
    let listing = Listing::of(folder)?;
    let shown = folder.display();
    if listing.checkpoints.is_empty() {
        let message = format!("{shown} is a folder with no index and no whole *.safetensors file");
        return Err(io::Error::new(io::ErrorKind::IsADirectory, message).into());
    }
    let stem = listing.stem(variant);
    // The name of the checkpoint that is meant, unless that is in doubt.
    let name = match (stem, variant) {
        (Some(stem), Some(variant)) => Some(format!("{stem}.{variant}")),
        // A folder's only checkpoint is taken even if it is a variant.
        (Some(_), None) if listing.checkpoints.len() == 1 => {
            listing.checkpoints.keys().next().cloned()
        }
        (stem, _) => stem.map(str::to_owned),
    };
    for (other, is_complete) in &listing.checkpoints {
        let is_meant = name.as_ref() == Some(other);
        if is_meant && *is_complete {
            return Ok(Files::named(folder, other));
        } else if !is_complete && (is_meant || name.is_none()) {
            bail!(
                Data,
                "{shown} has shards of {} but no index of them, so they may be only part of a \
                 model; copy or download the index too, or give the path of one file",
                Quoted(other)
            );
        }
    }
    let all: Vec<_> = listing.checkpoints.keys().chain(&listing.other_formats).collect();
    if let Some(variant) = variant.filter(|_| stem.is_some()) {
        let message = format!("{shown} has no variant {variant:?}; its checkpoints are {all:?}");
        return Err(io::Error::new(io::ErrorKind::NotFound, message).into());
    }
    bail!(Argument, "{shown} has the checkpoints {all:?}; give the path of one, or its variant")
}

/// The checkpoint to replace in a folder, or to make there.
pub(super) fn to_save(folder: &Path, variant: Option<&str>) -> Result<Files> {
    if let Some(files) = usual_model(folder, variant)? {
        return Ok(files);
    }
    let listing = if folder.is_dir() { Listing::of(folder)? } else { Listing::default() };
    // A lone file of any other name may hold something else, such as an average of the weights.
    let stem = listing.stem(variant).filter(|stem| is_library_name(stem));
    Ok(Files::of_variant(folder, stem.unwrap_or(MODEL_NAMES[0]), variant))
}

/// The error for a variant that is asked of a path which is no folder.
pub(super) fn variant_of_file(path: &Path) -> Error {
    error!(Argument, "a variant needs a folder, and {} is a file's path", path.display())
}

/// The checkpoint that `from_pretrained` would look for, if the folder has it.
fn usual_model(folder: &Path, variant: Option<&str>) -> Result<Option<Files>> {
    if let Some(variant) = variant.filter(|it| it.is_empty() || it.contains(['/', '\\'])) {
        bail!(Argument, "expected a variant such as \"fp16\", got {}", Quoted(variant));
    }
    Ok(MODEL_NAMES.iter().map(|stem| Files::of_variant(folder, stem, variant)).find(Files::exist))
}

#[derive(Default)]
struct Listing {
    /// Each checkpoint's name, and whether it has a whole file or an index, and not only shards.
    checkpoints: BTreeMap<String, bool>,
    /// The file names of models that are not safetensors.
    other_formats: BTreeSet<String>,
}

impl Listing {
    fn of(folder: &Path) -> Result<Self> {
        let shards = shards_in_use(folder, &[])?;
        let mut listing = Self::default();
        for file in names_in(folder)? {
            // macOS leaves hidden files that are named after other files.
            if file.starts_with('.') || shards.contains(Path::new(&file)) {
                continue;
            }
            match names::parse(&file) {
                Some((name, role)) if is_present(&folder.join(&file)) => {
                    *listing.checkpoints.entry(name).or_default() |= role != Role::Shard;
                }
                None if is_other_model(&file) => {
                    listing.other_formats.insert(file);
                }
                _ => {}
            }
        }
        Ok(listing)
    }

    /// The name of the folder's model without any variant, unless that is in doubt.
    fn stem(&self, variant: Option<&str>) -> Option<&str> {
        let stems: BTreeSet<_> =
            self.checkpoints.keys().map(|name| self.without_variant(name, variant)).collect();
        if let Some(usual) = MODEL_NAMES.into_iter().find(|name| stems.contains(name)) {
            return Some(usual);
        }
        // Beside a model of another name, the file is usually an extra, such as a value head.
        let is_twin = |file: &String, stem| {
            file.strip_prefix(stem).is_some_and(|rest: &str| rest.starts_with(['.', '-']))
        };
        let only = stems.first().copied().filter(|_| stems.len() == 1);
        only.filter(|stem| self.other_formats.iter().all(|file| is_twin(file, *stem)))
    }

    /// A checkpoint's name without its variant. A dot alone marks no variant, as `llama-3.1` shows.
    fn without_variant<'a>(&self, name: &'a str, variant: Option<&str>) -> &'a str {
        let mut splits = name.match_indices('.').map(|(dot, _)| (&name[..dot], &name[dot + 1..]));
        let split = splits.find(|(stem, rest)| {
            MODEL_NAMES.contains(stem)
                || self.checkpoints.contains_key(*stem)
                || variant == Some(rest)
        });
        split.map_or(name, |(stem, _)| stem)
    }
}

fn is_library_name(name: &str) -> bool {
    MODEL_NAMES.contains(&name) || LIBRARY_NAMES.contains(&name)
}

/// Whether a file that is no safetensors checkpoint has the name of a model, or of a part of a
/// model.
fn is_other_model(file: &str) -> bool {
    let start = file.split(['.', '-']).next().unwrap_or(file);
    (is_library_name(start) || ["flax_model", "tf_model"].contains(&start))
        && file.split('.').skip(1).any(|extension| WEIGHT_EXTENSIONS.contains(&extension))
}
