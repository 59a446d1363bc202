//! dlferry and dlpark in one process.

use std::sync::Arc;

use dlferry::Tensor;
use dlferry_example_dlpark::{from_dlpark, to_dlpark};
use dlpark::allocation::dynamic::Initialized;
use dlpark::{DlpackFlags, TryFromDlpack};
use ndarray::{ArrayViewD, ArrayViewMutD, array};

type Result = std::result::Result<(), Box<dyn std::error::Error>>;

#[test]
fn dlpark_gives_a_tensor_and_sees_our_write() -> Result {
    let array = array![[1i32, 2, 3], [4, 5, 6]].reversed_axes();
    let address = array.as_ptr();
    let theirs: Initialized<_> = Box::new(array).try_into()?;
    // SAFETY: dlpark's own description of an array that it owns.
    let ours = unsafe { from_dlpark(theirs.finish()) }?;
    assert_eq!((ours.data_ptr().cast_const().cast(), ours.strides()), (address, &[1, 3][..]));
    ours.write::<i32>()?[[2, 0]] = 30;

    let mut theirs = to_dlpark(ours);
    // SAFETY: nothing else holds the memory.
    let view = unsafe { ArrayViewMutD::<i32>::try_from_dlpack(&mut theirs, ()) }?;
    assert_eq!(view.as_ptr(), address);
    assert_eq!(view, array![[1, 4], [2, 5], [30, 6]].into_dyn());
    Ok(())
}

#[test]
fn dlpark_takes_a_read_only_tensor_and_releases_it_once() -> Result {
    let owner = Arc::<[f32]>::from([1.0, 2.0, 3.0, 4.0]);
    let mut theirs = to_dlpark(Tensor::from_owner([2, 2], owner.clone())?.select(1, 1)?);
    assert_eq!(theirs.flags(), DlpackFlags::READ_ONLY);
    // SAFETY: nothing writes to the memory, since dlpark refuses the mutable view.
    unsafe {
        assert!(ArrayViewMutD::<f32>::try_from_dlpack(&mut theirs, ()).is_err());
        let view = ArrayViewD::<f32>::try_from_dlpack(&theirs, ())?;
        assert_eq!(view.as_ptr(), &raw const owner[1]);
        assert_eq!(view, array![2.0, 4.0].into_dyn());
    }

    // SAFETY: the description is ours.
    let ours = unsafe { from_dlpark(theirs) }?;
    assert_eq!((ours.is_read_only(), Arc::strong_count(&owner)), (true, 2));
    drop(to_dlpark(ours));
    assert_eq!(Arc::strong_count(&owner), 1);
    Ok(())
}
