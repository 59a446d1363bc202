//! Files that live in memory, have no name, and cannot change their size.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;

#[cfg(target_os = "linux")]
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};

/// Makes a sealed file, so that no process can truncate it under another process's mapping.
#[cfg(target_os = "linux")]
pub(super) fn anonymous_file(_id: u128, len: u64) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(memfd_create("dlferry", flags)?);
    file.set_len(len)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

#[cfg(target_os = "linux")]
pub(super) fn has_fixed_size(fd: BorrowedFd<'_>) -> bool {
    fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
}

/// Makes a file whose name is removed again before the file gets a size.
#[cfg(not(target_os = "linux"))]
pub(super) fn anonymous_file(id: u128, len: u64) -> io::Result<File> {
    use rustix::shm::{self, Mode, OFlags};

    // macOS allows 31 characters.
    let name = format!("/dlferry-{:016x}", id as u64);
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL;
    let file = File::from(shm::open(&name, flags, Mode::RUSR | Mode::WUSR)?);
    shm::unlink(&name)?;
    file.set_len(len)?;
    Ok(file)
}

/// There are no seals to ask for. macOS lets shared memory be sized only once.
#[cfg(not(target_os = "linux"))]
pub(super) fn has_fixed_size(_fd: BorrowedFd<'_>) -> bool {
    true
}
