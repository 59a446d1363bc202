//! Keeping a caller's stream for as long as cudarc has a handle on it, as each slice does.
//!
//! An owner may run Python code, which may launch, so none is dropped under the lock.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use cudarc::driver::CudaStream;

use super::streams::Gpu;
use crate::Device;
use crate::storage::Storage;
use crate::sync::fork_safe_global;

struct Lent {
    /// The key is the handle's address. The weak reference keeps that address from being reused.
    owners: BTreeMap<usize, (Weak<CudaStream>, Storage)>,
    /// How many owners the last search for unused ones left. The next search comes at twice that
    /// number, so the searches cost each launch a constant time.
    left: usize,
}

fork_safe_global! {
    fn lent() -> Lent = Lent { owners: BTreeMap::new(), left: 0 };
}

/// Drop this after a handle on a stream. If that handle was the last, it releases the stream's owner.
pub(crate) struct Loan(Weak<CudaStream>);

impl Loan {
    /// Holds `owner` while there is a handle on `stream`. cudarc does not say when the last one
    /// goes, so unless a loan is dropped after that, a later call finds out.
    pub(crate) fn new(stream: &Arc<CudaStream>, owner: Storage) -> Self {
        let owner = first_owner(owner);
        let mut unused = BTreeMap::new();
        let mut lent = lent();
        if lent.owners.len() >= 2 * lent.left {
            let owners = std::mem::take(&mut lent.owners).into_iter();
            (lent.owners, unused) = owners.partition(|(_, (stream, _))| stream.strong_count() > 0);
            lent.left = lent.owners.len();
        }
        lent.owners.insert(Arc::as_ptr(stream).addr(), (Arc::downgrade(stream), owner));
        drop(lent);
        drop(unused);
        Self(Arc::downgrade(stream))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if self.0.strong_count() == 0 {
            let mut lent = lent();
            let unused = lent.owners.remove(&self.0.as_ptr().addr());
            lent.left = lent.left.min(lent.owners.len());
            drop(lent);
            drop(unused);
        }
    }
}

/// A handle that can be dropped on any thread. cudarc destroys its own streams with the last one,
/// for which it makes their device current and leaves it so.
struct Handle(Option<Arc<CudaStream>>);

impl Drop for Handle {
    fn drop(&mut self) {
        if let Some(stream) = self.0.take() {
            let _gpu = Gpu::enter(Device::cuda(stream.context().ordinal() as i32));
            let _loan = Loan(Arc::downgrade(&stream));
            drop(stream);
        }
    }
}

/// What keeps a stream alive for the tensors that are ready on it.
pub(super) fn owner_of(stream: Arc<CudaStream>) -> Storage {
    Storage::stream_owner(Handle(Some(stream)))
}

/// The owner to hold for a stream. If `owner` is only a lent handle, this gives the owner behind it.
/// Otherwise each handle would hold the handle before it, and a loop would keep them all.
pub(crate) fn first_owner(owner: Storage) -> Storage {
    let handle = owner.inner_companion::<Handle>().and_then(|handle| handle.0.as_ref());
    let held = handle.and_then(|it| Some(lent().owners.get(&Arc::as_ptr(it).addr())?.1.clone()));
    held.unwrap_or(owner)
}
