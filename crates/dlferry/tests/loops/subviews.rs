//! Parts of views agree with the same parts of tensors.

use std::borrow::Cow;

use dlferry::prelude::*;
use dlferry::{ErrorKind, Rank, Result, Subview};

use crate::{counting, refused};

#[track_caller]
fn assert_same(part: &Subview<'_, f32, impl Rank>, tensor: Tensor) {
    let wanted = tensor.read::<f32>().unwrap();
    assert_eq!(
        (part.shape().as_ref(), part.strides().as_ref()),
        (wanted.shape(), wanted.strides())
    );
    assert!(part.iter().map(std::ptr::from_ref).eq(wanted.iter().map(std::ptr::from_ref)));
}

#[test]
fn rearranging_shares_memory() -> Result<()> {
    let tensor = counting([2, 3, 4]).flip(1)?;
    let x = tensor.read_fixed::<f32, 3>()?;
    let chained = x.permute([2, 0, 1])?.slice(0, 1..3)?;
    assert_eq!(chained.shape(), [2, 2, 3]);
    assert_same(&chained, tensor.permute([2, 0, 1])?.slice(0, 1..3)?);
    assert_same(&x.slice(1, 3..)?, tensor.slice(1, 3..)?);
    assert_same(&x.reshape([2, 3, -1, 2])?, tensor.reshape_view([2, 3, 2, 2])?);
    let shape = [1, 2, 1, 1, 2, 2, 3, 4];
    assert_same(&x.slice(0, 1..)?.broadcast(shape)?, tensor.slice(0, 1..)?.broadcast(shape)?);
    Ok(())
}

#[test]
fn writing_through_a_part() -> Result<()> {
    let mut values = [0_u8; 12];
    let mut matrix = ViewMut::from_slice([2, 6], &mut values)?;
    let mut part = matrix.reshape_mut([3, 4])?.permute_mut([1, 0])?.slice_mut(0, 1..3)?;
    part.iter_mut().zip(1..).for_each(|(value, number)| *value = number);
    matrix.slice_mut(1, ..1)?.fill(9);
    assert_eq!(values, [9, 1, 4, 0, 0, 2, 9, 0, 0, 3, 6, 0]);
    Ok(())
}

#[test]
fn parts_that_do_not_exist() -> Result<()> {
    let x = counting([2, 3]).read::<f32>()?;
    refused(x.slice(2, ..), ErrorKind::Argument, "axis 2 does not exist");
    refused(x.slice(1, ..4), ErrorKind::Index, "out of bounds");
    refused(x.permute([0, 0]), ErrorKind::Argument, "each axis");
    refused(x.reshape([4, -1]), ErrorKind::Shape, "cannot reshape");
    refused(x.broadcast([3, 3]), ErrorKind::Shape, "cannot broadcast");
    refused(x.broadcast([usize::MAX, 2, 3]), ErrorKind::Shape, "overflows");

    let columns = x.permute([1, 0])?;
    refused(columns.reshape([6]), ErrorKind::CopyNeeded, "contiguous_slice");
    assert_eq!(View::from_slice([6], &columns.contiguous_slice()?)?[1], 3.0);
    Ok(())
}

#[test]
fn slices_copy_only_if_they_must() -> Result<()> {
    let tensor = counting([2, 3]);
    let x = tensor.read::<f32>()?;
    assert!(matches!(x.contiguous_slice()?, Cow::Borrowed(flat) if flat.as_ptr() == x.as_ptr()));
    assert_eq!(*x.slice(1, 1..)?.contiguous_slice()?, [1.0, 2.0, 4.0, 5.0]);
    drop(x);

    let mut turned = tensor.flip(0)?.permute([1, 0])?.write::<f32>()?;
    turned.as_mut_slice_memory_order().unwrap()[0] = 9.0;
    assert_eq!(turned[[0, 1]], 9.0);
    assert!(turned.slice_mut(0, 1..)?.as_mut_slice_memory_order().is_none());
    Ok(())
}

#[test]
fn rows_go_to_other_threads() -> Result<()> {
    let tensor = counting([2, 2, 3]);
    let mut x = tensor.permute([2, 0, 1])?.write::<f32>()?;
    let rows = x.rows_mut().skip(4);
    std::thread::scope(|scope| {
        scope.spawn(move || rows.for_each(|mut row| row.fill(-1.0)));
    });
    drop(x);
    assert_eq!(tensor.select(2, 2)?.to_vec::<f32>()?, [-1.0; 4]);
    assert_eq!(tensor.select(2, 1)?.to_vec::<f32>()?, [1.0, 4.0, 7.0, 10.0]);
    Ok(())
}
