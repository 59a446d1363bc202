//! Owners and permissions. A rename ignores the owner and the permissions of the file that it
//! replaces, so a save checks them and passes them on itself.

use std::fs::{self, File, Metadata};
use std::io;
#[cfg(unix)]
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

/// Fails if `path` is a file that this process may not write to, as opening it would. A link
/// passes, since only the link is replaced.
pub(super) fn expect_writable(path: &Path) -> io::Result<()> {
    if fs::symlink_metadata(path).is_ok_and(|status| status.is_file()) && is_protected(path) {
        let message = format!(
            "{} is write-protected; make it writable, or save under another name",
            path.display()
        );
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
    }
    Ok(())
}

/// Whether writing is forbidden. Opening the file to find out would make an overlay file system
/// copy all of it.
#[cfg(unix)]
fn is_protected(path: &Path) -> bool {
    use rustix::fs::{Access, AtFlags, CWD, accessat};
    accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS) == Err(rustix::io::Errno::ACCESS)
}

#[cfg(not(unix))]
fn is_protected(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|status| status.permissions().readonly())
}

/// What the files of a new checkpoint take over from the files of the old checkpoint.
pub(super) struct Inheritance {
    status: Metadata,
    is_behind_link: bool,
}

impl Inheritance {
    /// Chooses the file that allows the least, so that a private checkpoint stays private.
    pub(super) fn of(paths: &[PathBuf]) -> Option<Self> {
        let file = |path: &PathBuf| {
            let status = fs::metadata(path).ok().filter(Metadata::is_file)?;
            Some(Self { status, is_behind_link: path.is_symlink() })
        };
        paths.iter().filter_map(file).min_by_key(Self::openness)
    }

    #[cfg(unix)]
    fn openness(&self) -> u32 {
        self.status.mode().count_ones()
    }

    #[cfg(unix)]
    pub(super) fn apply(&self, file: &File) -> io::Result<()> {
        let Self { status, is_behind_link } = self;
        if *is_behind_link {
            // The file in a cache may be another user's, or read-only. The new file is the
            // caller's.
            return file.set_permissions(fs::Permissions::from_mode(status.mode() & 0o666 | 0o600));
        }
        // Only root may give a file away, but any member may keep its group.
        let _ = fchown(file, Some(status.uid()), Some(status.gid()))
            .or_else(|_| fchown(file, None, Some(status.gid())));
        file.set_permissions(status.permissions())
    }

    /// Other systems tell only whether a file is read-only.
    #[cfg(not(unix))]
    fn openness(&self) -> bool {
        !self.status.permissions().readonly()
    }

    #[cfg(not(unix))]
    pub(super) fn apply(&self, file: &File) -> io::Result<()> {
        if self.is_behind_link { Ok(()) } else { file.set_permissions(self.status.permissions()) }
    }
}
