//! Keeping a caller's stream for as long as cudarc has a handle on it, as each slice does.
//!
//! An owner may run Python code, which may launch, so none is dropped under the lock.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use cudarc::driver::CudaStream;

use super::streams::Gpu;
use crate::storage::Storage;
use crate::{Device, Stream};

struct Lent {
    /// By the handle's address, which the weak one keeps from being reused.
    owners: BTreeMap<usize, (Weak<CudaStream>, Storage)>,
    /// How many the last search left. The next is at twice that, so each costs a constant share.
    left: usize,
}

static LENT: Mutex<Lent> = Mutex::new(Lent { owners: BTreeMap::new(), left: 0 });

/// Holds `owner` while there is a handle on `stream`. cudarc does not say when the last one goes,
/// so unless that is given to [`owner_of`], a later call finds out.
#[cfg(feature = "pyo3")]
#[cold]
pub(crate) fn keep_while_shared(stream: &Arc<CudaStream>, owner: Storage) {
    let mut lent = LENT.lock().unwrap_or_else(PoisonError::into_inner);
    let mut unused = BTreeMap::new();
    if lent.owners.len() >= 2 * lent.left {
        let owners = std::mem::take(&mut lent.owners).into_iter();
        (lent.owners, unused) = owners.partition(|(_, (stream, _))| stream.strong_count() > 0);
        lent.left = lent.owners.len();
    }
    // An earlier launch's handle only stands for its owner. If each held the one before, a loop
    // would keep them all.
    let earlier = owner.inner_companion::<Home>().and_then(|home| home.0.as_ref());
    let inherited = earlier.and_then(|earlier| lent.owners.get(&Arc::as_ptr(earlier).addr()));
    let kept = inherited.map_or(&owner, |(_, owner)| owner).clone();
    lent.owners.insert(Arc::as_ptr(stream).addr(), (Arc::downgrade(stream), kept));
    drop(lent);
    drop(unused);
}

/// A handle that can be dropped on any thread. cudarc destroys its own streams with the last one,
/// for which it makes their device current and leaves it so.
struct Home(Option<Arc<CudaStream>>);

impl Drop for Home {
    fn drop(&mut self) {
        if let Some(stream) = self.0.take() {
            let _gpu = Gpu::enter(Device::cuda(stream.context().ordinal() as i32));
            release(stream);
        }
    }
}

/// What keeps a stream alive for the tensors that are ready on it.
pub(super) fn owner_of(stream: Arc<CudaStream>) -> Storage {
    // Only this kind of storage can be asked what it holds. Its own stream is never read.
    Storage::on_stream((Stream::DEFAULT, None), None, Home(Some(stream)))
}

/// Drops a handle, and with the last one, what was held for it.
fn release(stream: Arc<CudaStream>) {
    let weak = Arc::downgrade(&stream);
    drop(stream);
    if weak.strong_count() == 0 {
        let mut lent = LENT.lock().unwrap_or_else(PoisonError::into_inner);
        let unused = lent.owners.remove(&weak.as_ptr().addr());
        lent.left = lent.left.min(lent.owners.len());
        drop(lent);
        drop(unused);
    }
}
