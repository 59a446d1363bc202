//! The record of the files that one save may have to remove.
//!
//! A file's name proves nothing about whose it is. So before a save renames anything, it lists the
//! old checkpoint's files and its own new ones. Wherever the save then stops, the same rule tidies
//! up: a listed file is removed if it is still the same file, and no checkpoint uses it.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::header::MAX_HEADER;
use super::index::shards_in_use;
use super::mapping::identity;
use super::names::{OLD_MARK, folder_of};
use super::staging::sync_folder;
use crate::error::Result;

/// A path from the folder, and the [`fingerprint`] of the file that is meant. The second name of a
/// shard needs none, since no other save could have made that name.
pub(super) type Entry = (PathBuf, Option<String>);

#[derive(Default, Deserialize, Serialize)]
pub(super) struct Journal {
    /// A whole file. While that file is in place, it is the checkpoint and the indices are not.
    pub whole: Option<Entry>,
    pub indices: Vec<Entry>,
    pub shards: Vec<Entry>,
}

impl Journal {
    /// A journal that was not written to its end is empty, since its save had changed nothing.
    pub(super) fn read(file: impl Read) -> Self {
        serde_json::from_reader(io::BufReader::new(file.take(MAX_HEADER as u64)))
            .unwrap_or_default()
    }

    /// The name of the whole file that overrules the indices, if that file is in place.
    pub(super) fn ruling_whole(&self, folder: &Path) -> Option<&Path> {
        let whole = self.whole.as_ref()?;
        find(folder, whole).map(|_| whole.0.as_path())
    }

    /// Removes the listed files that are no part of a checkpoint. The folder must be locked.
    pub(super) fn settle(&self, folder: &Path) -> Result<()> {
        if self.ruling_whole(folder).is_some() {
            self.indices.iter().filter_map(|it| find(folder, it)).try_for_each(fs::remove_file)?;
            sync_folder(folder);
        }
        if !self.shards.is_empty() {
            let used = shards_in_use(folder, &[])?;
            let unused = self.shards.iter().filter(|(name, _)| !used.contains(name));
            unused.filter_map(|it| find(folder, it)).try_for_each(fs::remove_file)?;
        }
        Ok(())
    }
}

/// Tells the file at `path` from any other file that has the name later. A rename keeps it.
pub(super) fn fingerprint(path: &Path) -> Option<String> {
    let status = fs::symlink_metadata(path).ok()?;
    // A device can have another number after a restart.
    let inode = identity(&status).map_or(0, |(_, inode)| inode);
    let written = status.modified().ok()?.duration_since(std::time::UNIX_EPOCH).unwrap_or_default();
    Some(format!("{inode} {} {}", status.len(), written.as_nanos()))
}

/// The path of an entry's file, if the file is still there.
fn find(folder: &Path, (name, expected): &Entry) -> Option<PathBuf> {
    let path = folder.join(name);
    let found = fingerprint(&path)?;
    let is_same = match expected {
        Some(expected) => *expected == found,
        None => name.to_string_lossy().contains(OLD_MARK),
    };
    (is_same && lies_in(folder, name)).then_some(path)
}

/// False if the relative path `name` leaves `folder`, as it does through a link to a cache's
/// folder.
pub(super) fn lies_in(folder: &Path, name: &Path) -> bool {
    let real = || folder.canonicalize().ok().zip(folder_of(&folder.join(name)).canonicalize().ok());
    name.file_name() == Some(name.as_os_str())
        || real().is_some_and(|(outer, inner)| inner.starts_with(outer))
}
