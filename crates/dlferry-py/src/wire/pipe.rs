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
        let file = open(path, OFlags::RDONLY | FLAGS, Mode::empty())?.into();
        let pipe = Self { file, interrupt };
        // Until a writer has come, a read would report the end of the data.
        pipe.wait_until(PollFlags::IN)?;
        Ok(pipe)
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

    /// Waits until the pipe is ready or its other end has closed. The next read or write tells which.
    fn wait_until(&self, ready: PollFlags) -> io::Result<()> {
        let timeout = Timespec::try_from(Interrupt::INTERVAL).map_err(io::Error::other)?;
        loop {
            match poll(&mut [PollFd::new(&self.file, ready)], Some(&timeout)) {
                Ok(0) | Err(Errno::INTR) => self.interrupt.check()?,
                result => return Ok(result.map(drop)?),
            }
        }
    }

    fn transfer(
        &self,
        ready: PollFlags,
        mut attempt: impl FnMut(&File) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            self.interrupt.check_if_due()?;
            match attempt(&self.file) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.wait_until(ready)?
                }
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
