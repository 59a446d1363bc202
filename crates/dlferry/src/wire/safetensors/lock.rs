//! Lock files. The system releases a lock when its process ends, even a killed one.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use super::interrupt::Interrupt;
use super::mapping::identity;

/// A locked file, which is removed when this is dropped.
pub(super) struct LockFile {
    pub file: File,
    pub path: PathBuf,
    /// False on a file system that has no locks.
    pub is_locked: bool,
    /// Set this to leave the file in place.
    pub stays: bool,
}

impl LockFile {
    /// Locks `file`, which was opened at `path`. Returns `None` if someone else has the lock.
    pub(super) fn try_take(file: File, path: PathBuf) -> Option<Self> {
        let is_locked = match file.try_lock() {
            Err(TryLockError::WouldBlock) => return None,
            outcome => outcome.is_ok(),
        };
        // The last holder may have removed the file between our opening it and our locking it.
        let is_current = identity(&fs::metadata(&path).ok()?) == identity(&file.metadata().ok()?);
        is_current.then(|| Self { file, path, is_locked, stays: false })
    }

    /// Opens a lock file that may be another user's.
    pub(super) fn open(path: &Path) -> io::Result<File> {
        if !fs::symlink_metadata(path)?.is_file() {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        // NFS locks a file only if it is open for writing.
        File::options().read(true).write(true).open(path).or_else(|_| File::open(path))
    }

    /// Waits until no other save is renaming or removing files in `folder`, and keeps others from
    /// doing so. Returns `None` if the lock file cannot be opened, and the save goes on without it.
    pub(super) fn for_folder(folder: &Path, interrupt: &Interrupt) -> io::Result<Option<Self>> {
        let path = folder.join(".dlferry-lock");
        loop {
            let file = match File::create_new(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Self::open(&path),
                created => Ok(created?),
            };
            match file.map(|file| Self::try_take(file, path.clone())) {
                Ok(Some(lock)) => return Ok(Some(lock)),
                Ok(None) => std::thread::sleep(Interrupt::INTERVAL / 50),
                // The holder of the lock file has just removed it.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(_) => return Ok(None),
            }
            interrupt.check_if_due()?;
        }
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        if !self.stays {
            let _ = fs::remove_file(&self.path);
        }
        // Closing would not release the lock if a forked child has the descriptor too.
        let _ = self.file.unlock();
    }
}
