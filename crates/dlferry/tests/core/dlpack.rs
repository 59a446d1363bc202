//! Managed tensors, without Python.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use dlferry::sys::*;
use dlferry::{CopyMode, DType, Device, ErrorKind, ManagedTensor, Packing, Result, Tensor};
use proptest::prelude::*;

use crate::rearrange::any_view;
use crate::{counting, refused, seeded, values};

/// Another library's 2 x 3 tensor.
#[repr(C)]
struct Foreign {
    managed: DLManagedTensorVersioned,
    shape: [i64; 2],
    strides: [i64; 2],
    values: [i32; 6],
    alive: Arc<()>,
}

/// Imports a foreign tensor after `change`, and checks that it is released once.
fn imported(change: impl FnOnce(&mut Foreign)) -> Result<Vec<i32>> {
    unsafe extern "C" fn delete(managed: *mut DLManagedTensorVersioned) {
        // SAFETY: the box below.
        drop(unsafe { Box::from_raw(managed.cast::<Foreign>()) });
    }
    let alive = Arc::new(());
    let dl_tensor = DLTensor {
        data: NonNull::dangling().as_ptr(),
        device: Device::CPU.into(),
        ndim: 2,
        dtype: DType::INT32.into(),
        shape: NonNull::dangling().as_ptr(),
        strides: NonNull::dangling().as_ptr(),
        byte_offset: 0,
    };
    let version = DLPackVersion::CURRENT;
    let manager_ctx = null_mut();
    let mut foreign = Box::new(Foreign {
        managed: DLManagedTensorVersioned {
            version,
            manager_ctx,
            deleter: Some(delete),
            flags: 0,
            dl_tensor,
        },
        shape: [2, 3],
        strides: [3, 1],
        values: [0, 1, 2, 3, 4, 5],
        alive: alive.clone(),
    });
    change(&mut foreign);
    let foreign = Box::into_raw(foreign);
    // SAFETY: the box is live, and each pointer that was not made null is pointed into it.
    let managed = unsafe {
        let tensor = &raw mut (*foreign).managed.dl_tensor;
        if !(*tensor).data.is_null() {
            (*tensor).data = (&raw mut (*foreign).values).cast();
        }
        if !(*tensor).shape.is_null() {
            (*tensor).shape = (&raw mut (*foreign).shape).cast();
        }
        if !(*tensor).strides.is_null() {
            (*tensor).strides = (&raw mut (*foreign).strides).cast();
        }
        ManagedTensor::from_raw(NonNull::new_unchecked(foreign.cast()))
    };
    let values = Tensor::from_dlpack(managed).and_then(|tensor| {
        assert_eq!(Arc::strong_count(&alive), 2);
        tensor.to_vec()
    });
    assert_eq!(Arc::strong_count(&alive), 1);
    values
}

#[test]
fn legal_descriptors() {
    let all = [0, 1, 2, 3, 4, 5];
    assert_eq!(imported(|it| it.managed.version.minor = 99).unwrap(), all);
    assert_eq!(imported(|it| it.managed.dl_tensor.strides = null_mut()).unwrap(), all);
    let reversed =
        |it: &mut Foreign| (it.strides, it.managed.dl_tensor.byte_offset) = ([-3, 1], 12);
    assert_eq!(imported(reversed).unwrap(), [3, 4, 5, 0, 1, 2]);
    let empty = |it: &mut Foreign| (it.shape, it.managed.dl_tensor.data) = ([0, 3], null_mut());
    assert!(imported(empty).unwrap().is_empty());
}

#[test]
fn malformed_descriptors() {
    type Case = (fn(&mut Foreign), &'static str);
    let cases: [Case; 11] = [
        (|it| it.managed.dl_tensor.ndim = -1, "ndim -1"),
        (|it| it.managed.dl_tensor.ndim = i32::MAX, "ndim 2147483647"),
        (|it| it.managed.dl_tensor.shape = null_mut(), "shape is null"),
        (|it| it.managed.dl_tensor.data = null_mut(), "data pointer is null"),
        (|it| it.managed.dl_tensor.byte_offset = u64::MAX - 7, "byte_offset"),
        (|it| it.managed.dl_tensor.dtype.lanes = 0, "0 lanes"),
        (|it| it.shape[0] = -2, "negative dimension"),
        (|it| it.shape = [1 << 40; 2], "element count"),
        (|it| it.shape = [1 << 31; 2], "size in bytes"),
        (|it| it.strides[1] = 1 << 62, "strides"),
        (|it| it.strides[0] = i64::MIN, "strides"),
    ];
    for (change, cause) in cases {
        refused(imported(change), ErrorKind::Malformed, cause);
    }
    refused(imported(|it| it.managed.version.major = 2), ErrorKind::Unsupported, "version 2");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_round_trip_is_the_same_memory(tensor in any_view()) {
        let versioned = Tensor::from_dlpack(tensor.clone().into_dlpack()).unwrap();
        let legacy = tensor.clone().into_dlpack_legacy(CopyMode::Never).unwrap();
        let legacy = Tensor::from_dlpack_legacy(legacy).unwrap();
        prop_assert!(!versioned.is_read_only() && legacy.is_read_only());
        for back in [versioned, legacy] {
            prop_assert_eq!((back.shape(), back.strides()), (tensor.shape(), tensor.strides()));
            prop_assert!(tensor.is_empty() || back.data_ptr() == tensor.data_ptr());
        }
    }
}

#[test]
fn flags_survive_or_force_a_copy() {
    let read_only = counting(&[2]).into_read_only();
    let padded = Tensor::zeros([2], DType::INT4).unwrap().repacked(Packing::Padded).unwrap();
    for (tensor, cause) in [(read_only, "read-only"), (padded, "padded")] {
        let back = Tensor::from_dlpack(tensor.clone().into_dlpack()).unwrap();
        assert_eq!(
            (back.is_read_only(), back.packing()),
            (tensor.is_read_only(), tensor.packing())
        );
        refused(tensor.clone().into_dlpack_legacy(CopyMode::Never), ErrorKind::CopyNeeded, cause);
        let copy = tensor.clone().into_dlpack_legacy(CopyMode::IfNeeded).unwrap();
        let copy = Tensor::from_dlpack_legacy(copy).unwrap();
        assert!(copy == tensor && copy.data_ptr() != tensor.data_ptr());
    }
}

#[test]
fn a_long_chain_of_imports_drops_on_a_small_stack() {
    let owner = Arc::<[i32]>::from([7]);
    let mut tensor = Tensor::from_owner([1], owner.clone()).unwrap();
    for _ in 0..if cfg!(miri) { 100 } else { 1_000_000 } {
        tensor = Tensor::from_dlpack(tensor.into_dlpack()).unwrap();
    }
    let last = std::thread::Builder::new().stack_size(256 << 10).spawn(|| values(Ok(tensor)));
    assert_eq!((last.unwrap().join().unwrap(), Arc::strong_count(&owner)), (vec![7], 1));
}

/// An owner that holds something more.
struct Holding<T>(Arc<[u8]>, T);

impl<T> AsRef<[u8]> for Holding<T> {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

struct Panics;

impl Drop for Panics {
    fn drop(&mut self) {
        std::panic::resume_unwind(Box::new(()));
    }
}

#[test]
fn a_panic_deep_in_a_chain_of_owners_leaks_nothing_then_or_later() {
    let bytes = Arc::<[u8]>::from([1]);
    let link = |inner| Tensor::from_owner([1], Holding(bytes.clone(), inner)).unwrap();
    let chain = |end: Tensor| (0..40).fold(end, |inner, _| link(inner));
    let panics = Holding(bytes.clone(), (Panics, chain(counting(&[1]))));
    let tensor = chain(Tensor::from_owner([1], panics).unwrap());
    assert!(catch_unwind(AssertUnwindSafe(|| drop(tensor))).is_err());
    assert_eq!(Arc::strong_count(&bytes), 1);
    drop(chain(counting(&[1])));
    assert_eq!(Arc::strong_count(&bytes), 1);
}

#[test]
fn a_deleter_never_unwinds() {
    let bytes = Arc::<[u8]>::from([1]);
    drop(Tensor::from_owner([1], Holding(bytes.clone(), Panics)).unwrap().into_dlpack());
    assert_eq!(Arc::strong_count(&bytes), 1);
}
