//! Pipes and terminals, whose other end may never come, opened so that Ctrl-C ends the wait.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::thread::sleep;

use dlferry::__wire::Interrupt;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags, open};
use rustix::io::Errno;

const FLAGS: OFlags = OFlags::NONBLOCK.union(OFlags::CLOEXEC);

pub(super) struct Pipe {
    file: File,
    interrupt: Interrupt,
}

impl Pipe {
    pub(super) fn is_at(path: &Path) -> bool {
        let file_type = fs::metadata(path).map(|status| status.file_type());
        file_type.is_ok_and(|file_type| file_type.is_fifo() || file_type.is_char_device())
    }

    pub(super) fn to_read(path: &Path, interrupt: Interrupt) -> io::Result<Self> {
        Ok(Self { file: open(path, OFlags::RDONLY | FLAGS, Mode::empty())?.into(), interrupt })
    }

    pub(super) fn to_write(path: &Path, interrupt: Interrupt) -> io::Result<Self> {
        let is_fifo = fs::metadata(path)?.file_type().is_fifo();
        loop {
            match open(path, OFlags::WRONLY | FLAGS, Mode::empty()) {
                // The pipe has no reader yet, and the system can wait for one only by blocking.
                Err(Errno::NXIO) if is_fifo => sleep(Interrupt::INTERVAL / 10),
                fd => return Ok(Self { file: fd?.into(), interrupt }),
            }
            interrupt.check_if_due()?;
        }
    }

    /// Makes one read or write, once the pipe is ready for it or its other end has closed. The wait
    /// comes first, because a read would report the end of the data until a writer has come.
    fn transfer(
        &self,
        ready: PollFlags,
        mut attempt: impl FnMut(&File) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let timeout = Timespec::try_from(Interrupt::INTERVAL).map_err(io::Error::other)?;
        loop {
            self.interrupt.check_if_due()?;
            match poll(&mut [PollFd::new(&self.file, ready)], Some(&timeout)) {
                Ok(0) | Err(Errno::INTR) => continue,
                result => result?,
            };
            match attempt(&self.file) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result,
            }
        }
    }
}

impl Read for Pipe {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.transfer(PollFlags::IN, |mut file| file.read(bytes))
    }
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.transfer(PollFlags::OUT, |mut file| file.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
