//! One allocation of shared memory, which is mapped at most once in a process, and how it reaches
//! other processes.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use memmap2::{MmapMut, MmapRaw};

use super::memory_file::{anonymous_file, has_fixed_size};
use super::{handle, socket};
use crate::error::{Result, bail, error};
use crate::layout::Extent;
use crate::sync::fork_safe_global;
use crate::{DType, Packing, RawParts, Tensor};

/// Sends a handle to a shared tensor. The sender may drop the tensor, or exit, straight away.
///
/// # Safety
/// While any process borrows some of the elements, no other process may write them. While it
/// borrows them for writing, no other process may read them. The handle opens the whole
/// allocation, for reading and writing, so the receiver must be trusted with all of it.
///
/// # Errors
/// If the tensor is not shared, or the socket fails. The socket must be in blocking mode.
pub unsafe fn send(socket: &UnixStream, tensor: &Tensor) -> Result<()> {
    let (segment, view) = handle::describe(tensor)?;
    socket::send(socket, segment.id(), segment.file()?.as_fd(), &view)
}

/// Receives one tensor from [`send`].
///
/// # Safety
/// While this process borrows some of the elements, no other process may write them. While it
/// borrows them for writing, no other process may read them. Nor may this process touch elements
/// against another process's borrows.
///
/// # Errors
/// If the socket fails or closes, or what arrives is no valid handle.
pub unsafe fn receive(socket: &UnixStream) -> Result<Tensor> {
    let (id, fd, view) = socket::receive(socket)?;
    // SAFETY: the caller orders the processes' access to the elements, as `attach` requires.
    let segment = unsafe { Segment::attach(id, fd) }?;
    handle::rebuild(&segment, &view)
}

/// A handle that keeps one allocation mapped.
#[derive(Clone)]
pub struct Segment(Arc<Mapping>);

struct Mapping {
    /// Identifies the memory in every process. macOS gives shared memory no inode number to go by.
    id: u128,
    memory: MmapRaw,
}

/// The mappings of this process. No mapping may be dropped while the index is locked.
struct Index {
    /// Each mapping with its open file. Only passing the memory on needs the file.
    by_address: BTreeMap<usize, (Weak<Mapping>, Option<Arc<File>>)>,
    by_id: BTreeMap<u128, Weak<Mapping>>,
}

fork_safe_global! {
    fn index() -> Index = Index { by_address: BTreeMap::new(), by_id: BTreeMap::new() };
}

impl Segment {
    /// Makes a segment of at least `nbytes` zeros.
    pub(super) fn create(nbytes: usize) -> Result<Self> {
        let len = nbytes.max(1);
        // The kernel grants shared memory of any size, and kills the process that fills too
        // much. Private memory is refused up front, so ask for that first.
        MmapMut::map_anon(len).map_err(|_| error!(OutOfMemory, "cannot allocate {len} bytes"))?;
        let id = fresh_id();
        Self::map(id, anonymous_file(id, len as u64)?)
    }

    /// The segment that another process knows as `id`, and sent as `fd`.
    ///
    /// # Safety
    /// No process may write elements while another process borrows them, nor read them while
    /// another process borrows them for writing.
    pub unsafe fn attach(id: u128, fd: OwnedFd) -> Result<Self> {
        if let Some(known) = Self::find(id) {
            return Ok(known);
        }
        if !has_fixed_size(fd.as_fd()) {
            bail!(Data, "a shared tensor's file descriptor is not memory of a fixed size");
        }
        Self::map(id, fd.into())
    }

    fn map(id: u128, file: File) -> Result<Self> {
        let mapping = Arc::new(Mapping { id, memory: MmapRaw::map_raw(&file)? });
        let mut index = index();
        if let Some(winner) = index.by_id.get(&id).and_then(Weak::upgrade) {
            drop(index);
            return Ok(Self(winner));
        }
        index.by_id.insert(id, Arc::downgrade(&mapping));
        let entry = (Arc::downgrade(&mapping), Some(Arc::new(file)));
        index.by_address.insert(mapping.memory.as_ptr().addr(), entry);
        Ok(Self(mapping))
    }

    /// The segment `id`, if this process has it.
    pub fn find(id: u128) -> Option<Self> {
        index().by_id.get(&id)?.upgrade().map(Self)
    }

    /// The segment in which all of a tensor's elements lie.
    pub(super) fn holding(tensor: &Tensor) -> Option<Self> {
        let below =
            index().by_address.range(..=tensor.data_ptr().addr()).next_back()?.1.0.upgrade();
        below.map(Self).filter(|segment| segment.contains(tensor))
    }

    fn contains(&self, tensor: &Tensor) -> bool {
        let Extent { before, span, .. } = tensor.extent();
        let lowest = tensor.data_ptr().addr().wrapping_sub(before);
        // Even an empty tensor must start inside, or it could be a neighbour's.
        let end = lowest
            .checked_sub(self.start().addr())
            .and_then(|offset| offset.checked_add(span.max(1)));
        tensor.device().is_host() && end.is_some_and(|end| end <= self.0.memory.len())
    }

    /// What every process knows the segment as.
    pub fn id(&self) -> u128 {
        self.0.id
    }

    /// The file through which another process can map the memory.
    ///
    /// # Errors
    /// After [`close_file`](Self::close_file).
    pub fn file(&self) -> Result<Arc<File>> {
        let file = index().by_address.get(&self.start().addr()).and_then(|entry| entry.1.clone());
        file.ok_or_else(|| {
            error!(
                Io,
                "cannot pass on a shared tensor that arrived while too many files were open; \
                 send a copy, or raise the limit with `ulimit -n`"
            )
        })
    }

    /// Frees the file descriptor. The memory stays mapped and shared.
    pub fn close_file(&self) {
        let file = index().by_address.get_mut(&self.start().addr()).map(|entry| entry.1.take());
        drop(file);
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.0.memory.as_mut_ptr()
    }

    /// A writable tensor whose first element is `offset` bytes in, if all of it lies inside.
    pub(super) fn tensor(
        &self,
        offset: usize,
        dtype: DType,
        packing: Packing,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Tensor> {
        let parts = RawParts::new(self.start().cast(), dtype, shape)
            .strides(strides)
            .byte_offset(offset)
            .packing(packing)
            .writable(true);
        // SAFETY: the segment keeps its writable mapping alive, and a tensor that reaches outside
        // it is dropped unread.
        let tensor = unsafe { Tensor::from_raw_parts(parts, self.clone()) }?;
        if !self.contains(&tensor) {
            bail!(Data, "{tensor} with strides {strides:?} reaches outside its memory");
        }
        Ok(tensor)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let mut index = index();
        let entry = index.by_address.remove(&self.memory.as_ptr().addr());
        // The segment may have been mapped anew since its last handle went.
        if index.by_id.get(&self.id).is_some_and(|entry| entry.strong_count() == 0) {
            index.by_id.remove(&self.id);
        }
        // Closing the file is a system call, so it waits until the lock is free.
        drop((index, entry));
    }
}

/// A forked child inherits the hasher's random keys, so the process id and the time are hashed.
fn fresh_id() -> u128 {
    let half = || RandomState::new().hash_one((std::process::id(), SystemTime::now()));
    u128::from(half()) << 64 | u128::from(half())
}
