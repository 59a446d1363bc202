//! Replaces a checkpoint, so that its folder holds a whole one at every moment.
//!
//! All the new files are first written under hidden names. One step then switches from the old
//! checkpoint to the new:
//!
//! | Old | New | The step |
//! |---|---|---|
//! | either | a whole file | renaming the whole file |
//! | shards | shards | renaming the index |
//! | a whole file | shards | removing the whole file |
//!
//! For a moment a whole file and an index can both exist. The [`Journal`] then tells readers that
//! the whole file counts. New shards usually have the names of the old. So the old shards first get
//! second names, and the old index is pointed at the second names.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use super::access::{Inheritance, expect_writable};
use super::encode::Encoded;
use super::index::{Index, normalised, shards_in_use};
use super::interrupt::Interrupt;
use super::journal::{Entry, Journal, fingerprint, lies_in};
use super::lock::LockFile;
use super::names::{FILE_SUFFIX, Files, OLD_MARK, folder_of, is_present, name_of};
use super::staging::{Staging, sync_folder};
use crate::error::Result;

/// How many digits Hugging Face gives the number of a shard.
const WIDTH: usize = 5;

/// Makes `encoded` the checkpoint's whole file, and removes its index and shards.
pub(super) fn with_whole(files: &Files, encoded: &Encoded, interrupt: &Interrupt) -> Result<()> {
    let folder = files.folder();
    let mut staging = Staging::begin(folder, interrupt)?;
    staging.inheritance = Old::survey(files)?.inheritance;
    let hidden = staging.stage(encoded, interrupt)?;

    let lock = LockFile::for_folder(folder, interrupt)?;
    if files.present_indices().next().is_none() {
        rename(hidden, &files.whole)?;
        drop((lock, staging));
        sync_folder(folder);
        return Ok(());
    }
    let had_whole = is_present(&files.whole);
    let old = Old::survey(files)?;
    let journal = Journal {
        whole: Some(entry(&files.whole, &hidden)),
        indices: old.indices.keys().map(|path| entry(path, path)).collect(),
        shards: old.shards.into_iter().collect(),
    };
    staging.record(&journal)?;
    rename(hidden, &files.whole)?;
    sync_folder(folder);
    // Other programs would go on reading an index that stayed. So the save fails if an index cannot
    // be removed, and takes its whole file back if that restores the old checkpoint.
    let removed = old.indices.keys().try_for_each(fs::remove_file);
    if removed.is_err() && !had_whole && old.indices.keys().all(|path| is_present(path)) {
        let _ = fs::remove_file(&files.whole);
    }
    staging.settle(&journal);
    Ok(removed?)
}

/// Makes `shards` the checkpoint, with its index at `index_path`.
pub(super) fn with_shards(
    files: &Files,
    index_path: &Path,
    shards: &[Encoded],
    metadata: &[(&str, &str)],
    interrupt: &Interrupt,
) -> Result<()> {
    let folder = files.folder();
    let mut staging = Staging::begin(folder, interrupt)?;
    staging.inheritance = Old::survey(files)?.inheritance;
    let staged = shards.iter().map(|shard| staging.stage(shard, interrupt));
    let staged = staged.collect::<Result<Vec<_>>>()?;

    let _lock = LockFile::for_folder(folder, interrupt)?;
    // Nothing interrupts the save from here on. A signal handler that saved too would wait for
    // this lock for ever.
    let interrupt = &Interrupt::never();
    // Another save may have finished since the first survey.
    let old = Old::survey(files)?;
    let names = old.free_names(files, staged.len());
    let new_index = staging.stage(&Index::of(shards, &names, metadata).encode()?, interrupt)?;
    let second_names: BTreeMap<_, _> = (names.iter())
        .filter(|name| folder.join(name).exists())
        .map(|name| (PathBuf::from(name), second_name(name, &staging.token())))
        .collect();

    // MLX writes an index even for one file, and that index names the whole file.
    let is_whole = old.indices.values().flat_map(Index::shards).all(|it| files.is_whole(&it));
    let mut journal = Journal {
        whole: is_whole.then(|| entry(&files.whole, &files.whole)),
        indices: vec![entry(index_path, &new_index)],
        shards: old.shards.into_iter().collect(),
    };
    journal.shards.extend(names.iter().zip(&staged).map(|(name, it)| entry(name.as_ref(), it)));
    journal.shards.extend(second_names.values().map(|name| (name.into(), None)));
    staging.record(&journal)?;

    let switch = || -> Result<()> {
        for (name, second) in &second_names {
            link_or_copy(&folder.join(name), &folder.join(second))?;
        }
        let mut outdated = vec![files.whole.as_path()];
        for (path, index) in old.indices {
            if let Some(diverted) = diverted(index, &second_names) {
                rename_in_order(staging.stage(&diverted.encode()?, interrupt)?, path)?;
            }
            outdated.extend((path != index_path).then_some(path));
        }
        for (hidden, name) in staged.into_iter().zip(&names) {
            rename(hidden, &folder.join(name))?;
        }
        rename_in_order(new_index, index_path)?;
        outdated.into_iter().filter(|path| is_present(path)).try_for_each(fs::remove_file)?;
        sync_folder(folder);
        Ok(())
    };
    let outcome = switch();
    staging.settle(&journal);
    outcome
}

/// The checkpoint that is to be replaced.
struct Old<'a> {
    indices: BTreeMap<&'a Path, Index>,
    /// The shards that only this checkpoint uses, by their paths from the folder, with their
    /// fingerprints. A save may replace or remove them.
    shards: BTreeMap<PathBuf, Option<String>>,
    inheritance: Option<Inheritance>,
}

impl<'a> Old<'a> {
    /// Finds the checkpoint's files, and fails if any of them is write-protected.
    fn survey(files: &'a Files) -> Result<Self> {
        let folder = files.folder();
        let index_paths: Vec<_> = files.present_indices().collect();
        let mut paths = vec![files.whole.clone()];
        let mut indices = BTreeMap::new();
        let mut shards = BTreeMap::new();
        for &index_path in &index_paths {
            let index = Index::read_or_empty(index_path)?;
            let shared = shards_in_use(folder, &index_paths)?;
            for shard in index.shards().difference(&shared) {
                let path = folder.join(shard);
                if shard.to_string_lossy().ends_with(FILE_SUFFIX)
                    && !files.is_whole(shard)
                    && is_present(&path)
                    && lies_in(folder, shard)
                {
                    shards.insert(shard.clone(), fingerprint(&path));
                    paths.push(path);
                }
            }
            indices.insert(index_path, index);
            paths.push(index_path.to_owned());
        }
        paths.iter().try_for_each(|path| expect_writable(path))?;
        Ok(Self { indices, shards, inheritance: Inheritance::of(&paths) })
    }

    /// Names for the new shards. If a usual name is taken by a file that is not the old
    /// checkpoint's, the numbers get more zeros. Readers go by the index, so any names will do.
    fn free_names(&self, files: &Files, count: usize) -> Vec<String> {
        let is_free = |name: &String| {
            self.shards.contains_key(Path::new(name))
                || files.folder().join(name).symlink_metadata().is_err()
        };
        let mut choices = (WIDTH..).map(|width| files.shards(count, width));
        choices.find(|names| names.iter().all(is_free)).unwrap_or_default()
    }
}

/// The entry for the file that is now at `source`, and has or will get the name of `path`.
fn entry(path: &Path, source: &Path) -> Entry {
    (name_of(path).into(), fingerprint(source))
}

fn rename(hidden: TempPath, path: &Path) -> io::Result<()> {
    hidden.persist(path).map_err(|failure| failure.error)
}

/// Renames a file so that, even after a crash, the rename follows all earlier changes to its folder
/// and precedes all later ones.
fn rename_in_order(hidden: TempPath, path: &Path) -> io::Result<()> {
    sync_folder(folder_of(path));
    rename(hidden, path)?;
    sync_folder(folder_of(path));
    Ok(())
}

/// The second name of an old shard. It is not hidden, since a crash can leave a checkpoint that
/// needs it.
fn second_name(shard: &str, token: &str) -> String {
    format!("{}{OLD_MARK}{token}{FILE_SUFFIX}", shard.trim_end_matches(FILE_SUFFIX))
}

/// The index with its shards under their second names, or `None` if none of them has one.
fn diverted(mut index: Index, second_names: &BTreeMap<PathBuf, String>) -> Option<Index> {
    let mut is_changed = false;
    for (_, shard) in &mut index.weight_map.pairs {
        if let Some(second) = second_names.get(&normalised(shard)) {
            shard.clone_from(second);
            is_changed = true;
        }
    }
    is_changed.then_some(index)
}

fn link_or_copy(old: &Path, new: &Path) -> io::Result<()> {
    // FAT and most mounted object stores have no links.
    fs::hard_link(old, new).or_else(|_| {
        fs::copy(old, new)?;
        File::open(new)?.sync_all()
    })
}
