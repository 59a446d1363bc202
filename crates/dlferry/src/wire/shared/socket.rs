//! The message that carries a handle and its file descriptor over a Unix socket.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::cmsg_space;
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use crate::error::{Result, bail};

/// The start of a message. Its last byte is the version of what follows: the segment's id, and the
/// length and the bytes of the view's description.
const MAGIC: [u8; 8] = *b"dlferry\x01";

/// Linux can report a closed socket without SIGPIPE, and mark a descriptor close-on-exec as it
/// arrives.
#[cfg(target_os = "linux")]
const FLAGS: (SendFlags, RecvFlags) = (SendFlags::NOSIGNAL, RecvFlags::CMSG_CLOEXEC);
#[cfg(not(target_os = "linux"))]
const FLAGS: (SendFlags, RecvFlags) = (SendFlags::empty(), RecvFlags::empty());

/// Sends a segment's id and file descriptor, and the description of a view of the segment.
pub(super) fn send(mut socket: &UnixStream, id: u128, fd: BorrowedFd, view: &[u8]) -> Result<()> {
    let bytes = [&MAGIC[..], &id.to_le_bytes(), &(view.len() as u16).to_le_bytes(), view].concat();
    let fds = [fd];
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&fds)), "there is space for one");
    let sent = retry_on_intr(|| sendmsg(socket, &[IoSlice::new(&bytes)], &mut control, FLAGS.0));
    Ok(socket.write_all(&bytes[sent.map_err(io::Error::from)?..])?)
}

/// Receives what [`send`] sent. Any further file descriptors that come with it are closed.
pub(super) fn receive(mut socket: &UnixStream) -> Result<(u128, OwnedFd, Vec<u8>)> {
    let mut magic = [0; MAGIC.len()];
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = retry_on_intr(|| {
        recvmsg(socket, &mut [IoSliceMut::new(&mut magic)], &mut control, FLAGS.1)
    })
    .map_err(io::Error::from)?;
    let fd = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    socket.read_exact(&mut magic[received.bytes..])?;
    if magic != MAGIC {
        let expected = MAGIC.escape_ascii();
        let got = magic.escape_ascii();
        bail!(
            Data,
            "expected a shared tensor's handle, which starts \"{expected}\", got \"{got}\""
        );
    }
    let mut id = [0; 16];
    let mut len = [0; 2];
    socket.read_exact(&mut id)?;
    socket.read_exact(&mut len)?;
    let mut view = vec![0; u16::from_le_bytes(len).into()];
    socket.read_exact(&mut view)?;
    let Some(fd) = fd else {
        bail!(Data, "a handle came without its file descriptor; are too many files open?");
    };
    #[cfg(not(target_os = "linux"))]
    rustix::io::fcntl_setfd(&fd, rustix::io::FdFlags::CLOEXEC).map_err(io::Error::from)?;
    Ok((u128::from_le_bytes(id), fd, view))
}
