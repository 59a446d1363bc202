//! The index of a sharded checkpoint, as Hugging Face's libraries have it.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value, json};

use super::encode::Encoded;
use super::foreign;
use super::header::{MAX_HEADER, declared_len, read_up_to};
use super::json::{self, ByName};
use super::names::{self, Role, folder_of, link_chain, names_in};
use crate::error::{ErrorKind, Quoted, Result, bail};

/// The key of an index's metadata that counts the bytes of all the tensors.
const TOTAL_SIZE: &str = "total_size";

#[derive(Default, Deserialize)]
pub(super) struct Index {
    /// The file name of each tensor's shard.
    pub weight_map: ByName<String>,
    /// A value other than an object is ignored.
    #[serde(default)]
    metadata: Value,
}

impl Index {
    /// The index of `shards`, which will have the file names `files`.
    pub(super) fn of(shards: &[Encoded], files: &[String], metadata: &[(&str, &str)]) -> Self {
        let mut index = Self::default();
        let mut total_size = 0usize;
        for (shard, file) in shards.iter().zip(files) {
            for stored in &shard.tensors {
                total_size = total_size.saturating_add(stored.nbytes());
                index.weight_map.pairs.push((stored.name.clone(), file.clone()));
            }
        }
        if index.weight_map.pairs.is_empty() {
            // An index leads to a shard, and so to the shard's metadata, only through a tensor.
            index.metadata = metadata.iter().copied().collect();
        }
        index.metadata[TOTAL_SIZE] = total_size.into();
        index
    }

    pub(super) fn read(mut file: &File) -> Result<Self> {
        let text = read_up_to(&mut file, MAX_HEADER + 1)?;
        if text.len() > MAX_HEADER {
            bail!(Data, "an index may take {MAX_HEADER} bytes, and this has more");
        } else if !foreign::is_json(&text) {
            foreign::refuse(&text)?;
            bail!(Data, "invalid index of shards: expected a JSON object with a weight_map");
        }
        let index: Self = json::parse(foreign::without_bom(&text), "index of shards")?;
        if let Some((name, shard)) = index.weight_map.pairs.iter().find(|it| !is_inside(&it.1)) {
            bail!(
                Data,
                "the index puts {} in {}, which is outside its folder; move the shard there, and \
                 give its path from the index",
                Quoted(name),
                Quoted(shard)
            );
        }
        Ok(index)
    }

    /// The index at `path`. A missing or invalid index names no shards, so it reads as empty.
    pub(super) fn read_or_empty(path: &Path) -> Result<Self> {
        // Opening a pipe would wait.
        if !path.is_file() {
            return Ok(Self::default());
        }
        match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            // The caller may have named only the folder, or another checkpoint in it.
            Err(cause) => {
                let message = format!(
                    "cannot tell which shards the index {path:?} needs: {cause}; make it \
                     readable, or move it away"
                );
                Err(io::Error::new(cause.kind(), message).into())
            }
            Ok(file) => match Self::read(&file) {
                Err(error) if error.kind() == ErrorKind::Data => Ok(Self::default()),
                index => index,
            },
        }
    }

    /// The path of each shard from the index's folder.
    pub(super) fn shards(&self) -> BTreeSet<PathBuf> {
        let spelled: BTreeSet<_> = self.weight_map.pairs.iter().map(|(_, shard)| shard).collect();
        spelled.into_iter().map(|shard| normalised(shard)).collect()
    }

    /// The metadata as text. The total size is left out, since it would be false in any files that
    /// the caller saves with this metadata.
    pub(super) fn free_text(&self) -> impl Iterator<Item = (&String, String)> {
        let members = self.metadata.as_object().into_iter().flatten();
        members.filter(|(key, _)| *key != TOTAL_SIZE).map(|(key, value)| {
            (key, value.as_str().map_or_else(|| value.to_string(), str::to_owned))
        })
    }

    pub(super) fn encode(&self) -> Result<Encoded> {
        let weight_map = Value::from_iter(self.weight_map.pairs.clone());
        let metadata = self.metadata.as_object().cloned().unwrap_or_default();
        let index = json!({"metadata": metadata, "weight_map": weight_map});
        let text = format!("{index:#}\n");
        if text.len() > MAX_HEADER {
            bail!(Argument, "the index takes {} bytes; the limit is {MAX_HEADER}", text.len());
        }
        Ok(Encoded { nbytes: text.len(), header: text.into_bytes(), tensors: Vec::new() })
    }
}

/// The shards that the indices in a folder name. The `skipped` indices do not count, and nor do
/// links to them.
pub(super) fn shards_in_use(folder: &Path, skipped: &[&Path]) -> Result<BTreeSet<PathBuf>> {
    let mut shards = BTreeSet::new();
    for name in names_in(folder)? {
        let index = folder.join(&name);
        if matches!(names::parse(&name), Some((_, Role::Index)))
            && !skipped.iter().any(|path| leads_through(&index, path))
        {
            shards.extend(Index::read_or_empty(&index)?.shards());
        }
    }
    Ok(shards)
}

/// Whether `path` is `entry` or a link by way of `entry`, and so will lead to its replacement.
fn leads_through(path: &Path, entry: &Path) -> bool {
    let real_folder = |path: &Path| folder_of(path).canonicalize().ok();
    link_chain(path)
        .any(|it| it.file_name() == entry.file_name() && real_folder(&it) == real_folder(entry))
}

/// A shard's path without any `./`, so that two spellings of it are equal.
pub(super) fn normalised(shard: &str) -> PathBuf {
    Path::new(shard).components().filter(|part| *part != Component::CurDir).collect()
}

/// Whether a relative path stays in its folder, as far as its spelling tells.
fn is_inside(path: &str) -> bool {
    Path::new(path).components().all(|it| matches!(it, Component::Normal(_) | Component::CurDir))
}

/// Whether a file that starts with these bytes is meant as an index.
pub(super) fn is_index(path: &Path, start: &[u8]) -> bool {
    (path.extension() == Some("json".as_ref()) || foreign::is_json(start))
        && declared_len(start).is_err()
}
