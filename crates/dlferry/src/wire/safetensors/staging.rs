//! The hidden files of a save that is under way, and the removal of those that a crash has left.
//!
//! A save first makes a file called `.dlferry-{boot}-{random}`, and keeps it locked to its end.
//! That file holds the save's [`Journal`], if it needs one. The new contents are written to files
//! of the same name with `.1`, `.2` and so on at the end. So hidden files whose lock is free belong
//! to a writer that has gone.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tempfile::TempPath;

use super::access::Inheritance;
use super::encode::Encoded;
use super::interrupt::Interrupt;
use super::journal::Journal;
use super::lock::LockFile;
use super::names::{name_of, names_in};
use crate::error::Result;

const PREFIX: &str = ".dlferry-";
const BOOT_CHARS: usize = 8;
const RANDOM_CHARS: usize = 8;
/// Some network file systems keep their locks to one machine. So the files of another machine
/// count as abandoned only if nothing has been written to them for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3600);

/// One save's claim on hidden names in a folder.
pub(super) struct Staging<'a> {
    folder: &'a Path,
    owner: LockFile,
    /// How many files have been staged.
    count: usize,
    /// What each staged file takes over from the old checkpoint.
    pub inheritance: Option<Inheritance>,
}

impl<'a> Staging<'a> {
    /// Claims a name. It first clears up after earlier saves, since this save may need the room.
    pub(super) fn begin(folder: &'a Path, interrupt: &Interrupt) -> Result<Self> {
        remove_abandoned(folder, interrupt)?;
        // Another save can take the new file for abandoned before we have locked it. The builder
        // tries another name after this error.
        let create = |path: &Path| {
            let owner = LockFile::try_take(File::create_new(path)?, path.to_owned());
            owner.ok_or(io::ErrorKind::AlreadyExists.into())
        };
        let made = tempfile::Builder::new()
            .prefix(&own_prefix())
            .rand_bytes(RANDOM_CHARS)
            .disable_cleanup(true)
            .make_in(folder, create)?;
        Ok(Self { folder, owner: made.into_parts().0, count: 0, inheritance: None })
    }

    /// Text that no other save has, for use in a file's name.
    pub(super) fn token(&self) -> String {
        let name = name_of(&self.owner.path);
        name[name.len() - RANDOM_CHARS..].to_owned()
    }

    /// Writes and syncs a hidden file, which is removed unless it is renamed.
    pub(super) fn stage(&mut self, encoded: &Encoded, interrupt: &Interrupt) -> Result<TempPath> {
        self.count += 1;
        let path = self.owner.path.with_extension(self.count.to_string());
        // tempfile would make the file private, and this way its permissions follow the umask.
        let file = File::create_new(&path)?;
        let hidden = TempPath::try_from_path(path)?;
        self.inheritance.iter().try_for_each(|it| it.apply(&file))?;
        encoded.write_durably(file, interrupt)?;
        Ok(hidden)
    }

    /// Puts the journal on the disk, where it outlasts a crash.
    pub(super) fn record(&self, journal: &Journal) -> io::Result<()> {
        (&self.owner.file).write_all(&serde_json::to_vec(journal)?)?;
        self.owner.file.sync_all()?;
        sync_folder(self.folder);
        Ok(())
    }

    /// Removes what the journal no longer needs. If that fails, the next save tries again.
    pub(super) fn settle(&mut self, journal: &Journal) {
        self.owner.stays = journal.settle(self.folder).is_err();
    }
}

/// Makes the renames in a folder outlast a crash. A failure is ignored, since not every system can
/// sync a folder, and the files are in place already.
pub(super) fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}

/// The journals of the saves in a folder that have not finished, whether they live or not.
pub(super) fn journals_in(folder: &Path) -> impl Iterator<Item = Journal> {
    let names = names_in(folder).unwrap_or_default().into_iter();
    let owners = names.filter(|name| owner_of(name) == Some(name));
    owners.filter_map(move |name| LockFile::open(&folder.join(name)).ok()).map(Journal::read)
}

/// How this machine's hidden names start. Linux has an id for each boot, which its containers
/// share, as they share its locks.
fn own_prefix() -> String {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{PREFIX}{}-", id.get(..BOOT_CHARS).unwrap_or("00000000"))
}

/// The name of the lock file that a hidden file belongs to, if dlferry made the file.
fn owner_of(name: &str) -> Option<&str> {
    let (owner, rest) = name.split_at_checked(PREFIX.len() + BOOT_CHARS + 1 + RANDOM_CHARS)?;
    let (boot, _) = owner.strip_prefix(PREFIX)?.split_once('-')?;
    let is_ours = u32::from_str_radix(boot, 16).is_ok()
        && boot.len() == BOOT_CHARS
        && (rest.is_empty() || rest.strip_prefix('.')?.parse::<usize>().is_ok());
    is_ours.then_some(owner)
}

/// Removes the files of saves that have gone. Only an interruption is an error, since a file that
/// cannot be removed only takes room.
fn remove_abandoned(folder: &Path, interrupt: &Interrupt) -> io::Result<()> {
    let names = names_to_sweep(folder);
    let mut saves = BTreeMap::<_, Vec<_>>::new();
    for name in &names {
        if let Some(owner) = owner_of(name) {
            saves.entry(owner).or_default().push(folder.join(name));
        }
    }
    for (owner, files) in saves {
        let path = folder.join(owner);
        let mut lock = match LockFile::open(&path).map(|it| LockFile::try_take(it, path.clone())) {
            Ok(Some(lock)) => Some(lock),
            // A writer removes its lock file last.
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            _ => continue,
        };
        if let Some(lock) = &mut lock {
            lock.stays = true;
            // A free lock proves that the writer has gone only if it ran on this machine.
            let is_proof = lock.is_locked && owner.starts_with(&own_prefix());
            if !is_proof && !files.iter().all(|file| is_idle(file)) {
                continue;
            }
            let _folder_lock = LockFile::for_folder(folder, interrupt)?;
            lock.stays = Journal::read(&lock.file).settle(folder).is_err();
        }
        for file in files.iter().filter(|file| **file != path) {
            let _ = fs::remove_file(file);
        }
    }
    Ok(())
}

fn is_idle(file: &Path) -> bool {
    let written = fs::metadata(file).and_then(|status| status.modified());
    written.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > IDLE_TIMEOUT))
}

/// The names in a folder, or no names if the folder is crowded and this thread has just listed it.
/// Listing a folder at every save would make filling it with small files take quadratic time.
fn names_to_sweep(folder: &Path) -> Vec<String> {
    const CROWDED: usize = 256;
    const PAUSE_PER_NAME: Duration = Duration::from_micros(100);
    thread_local! {
    static PAUSED: RefCell<Option<(PathBuf, Instant)>> = const { RefCell::new(None) };
    }
    let names = PAUSED.try_with(|paused| {
        if paused.borrow().as_ref().is_some_and(|(it, end)| it == folder && Instant::now() < *end) {
            return Vec::new();
        }
        let names = names_in(folder).unwrap_or_default();
        if names.len() > CROWDED {
            let end = Instant::now() + PAUSE_PER_NAME * names.len() as u32;
            paused.replace(Some((folder.to_owned(), end)));
        }
        names
    });
    // The variable is gone if a thread saves while it exits.
    names.unwrap_or_default()
}
