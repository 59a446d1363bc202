//! Mistakes give an error that names the cause, and nothing is written.

use dlferry::prelude::*;
use dlferry::{ErrorKind, Result, Zip, narrow_slice};

use crate::{counting, refused};

#[test]
fn shapes_that_do_not_broadcast() -> Result<()> {
    let matrix = counting([2, 3]);
    let pair = [1.0_f32; 2];
    let mut elements = matrix.write::<f32>()?;
    let phrase = "shapes [2, 3] and [2] do not broadcast";
    refused(Zip::new((&mut elements, &[0_u8], &pair)), ErrorKind::Shape, phrase);
    refused(Zip::new((&pair, &[0_u8; 0])), ErrorKind::Shape, "[2] and [0]");
    drop(elements);
    assert_eq!(matrix, counting([2, 3]));
    Ok(())
}

#[test]
fn a_destination_is_never_broadcast() -> Result<()> {
    let mut row = [7.0_f32; 3];
    for shape in [[2, 3], [1, 3], [0, 3]] {
        let source = counting(shape).read::<f32>()?;
        let phrase = format!("cannot write to shape [3] in a loop over shape {shape:?}");
        refused(Zip::new((&source, &mut row)), ErrorKind::Shape, &phrase);
    }
    assert_eq!(row, [7.0; 3]);
    Ok(())
}

#[test]
fn a_broadcast_shape_that_is_too_large() -> Result<()> {
    let one = View::from_slice([], &[0_u8])?;
    let tall = one.broadcast([1 << 40, 1])?;
    let wide = one.broadcast([1 << 40])?;
    refused(Zip::new((&tall, &wide)), ErrorKind::Shape, "overflows");
    let huge = Zip::new((&tall, &one.broadcast([1 << 20])?))?.map(|a, b| a + b);
    refused(huge, ErrorKind::OutOfMemory, "cannot allocate");
    Ok(())
}

#[test]
fn dispatch_names_the_argument() {
    let x = counting([2]);
    let ints = Tensor::full([2], 1_i32).unwrap();
    let frozen = counting([2]).into_read_only();
    let none =
        "argument 'ints': expected one of the dtypes float32, float64, float16, bfloat16, got";
    refused(dispatch!(ints.dtype(), T in Float => size_of::<T>()), ErrorKind::DType, none);
    refused(dispatch!([ints, x], T in Float => ints.len() + x.len()), ErrorKind::DType, none);
    let other = dispatch!([x, ints], T in [f32] => x.len() + ints.len());
    refused(other, ErrorKind::DType, "argument 'ints': expected a float32 tensor");
    let read_only = dispatch!([mut frozen, x,], T in [f32] => frozen.fill(x[0]));
    refused(read_only, ErrorKind::ReadOnly, "argument 'frozen': expected a writable");
    let alias = x.clone();
    let aliased = dispatch!([x, mut alias], T in [f32] => alias.fill(x[1]));
    refused(aliased, ErrorKind::Borrowed, "argument 'alias': ");
    assert_eq!(x, counting([2]));
}

#[test]
fn expect_shape_names_the_argument_and_both_shapes() -> Result<()> {
    let x = counting([2, 3]).read::<f32>()?;
    x.expect_shape("x", [2, 3])?;
    refused(x.expect_shape("x", [3, 2]), ErrorKind::Shape, "argument 'x'");
    refused(x.expect_shape("x", [2]), ErrorKind::Shape, "[2] and [2, 3]");
    Ok(())
}

#[test]
fn slices_of_the_wrong_length() {
    let mut out = [f16::ONE; 2];
    refused(narrow_slice(&[0.0; 3], &mut out), ErrorKind::Shape, "got 3 and 2");
    refused(ViewMut::from_slice([3], &mut out), ErrorKind::Shape, "holds 3 elements, got 2");
    refused(View::from_slice([usize::MAX, 2], &out), ErrorKind::Shape, "overflows");
    assert_eq!(out, [f16::ONE; 2]);
}

/// The expression still learns its type from where the result goes.
#[test]
fn dispatch_coerces_its_value() {
    fn zero(x: &Tensor) -> Result<Box<dyn std::fmt::Display>> {
        dispatch!(x.dtype(), T in [f32, u8] => Box::new(T::default()))
    }
    assert_eq!(zero(&counting([1])).unwrap().to_string(), "0");
}
