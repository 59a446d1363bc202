//! Making tensors, owning memory and comparing.

use std::ptr::without_provenance_mut;
use std::sync::Arc;

use dlferry::{DType, Device, ErrorKind, Packing, RawParts, Tensor};

use crate::{counting, refused};

#[test]
fn adopting_makes_no_copy() {
    let vector = vec![1_u8, 2];
    let shared = Arc::<[u8]>::from([1, 2]);
    let addresses = [vector.as_ptr(), shared.as_ptr()];
    let tensors =
        [Tensor::from_vec([2], vector), Tensor::from_owner([2], shared)].map(Result::unwrap);
    assert_eq!(tensors.each_ref().map(|tensor| tensor.data_ptr().cast_const()), addresses);
    assert_eq!(tensors.each_ref().map(Tensor::is_read_only), [false, true]);
    refused(tensors[1].write::<u8>(), ErrorKind::ReadOnly, "read-only");
}

#[test]
fn an_owner_that_holds_its_elements_inline_may_move() {
    let tensor = Box::new(Tensor::from_owner_mut([3], [1, 2, 3]).unwrap());
    tensor.write::<i32>().unwrap()[1] = 7;
    assert_eq!(tensor.to_vec::<i32>().unwrap(), [1, 7, 3]);
}

#[test]
fn the_owner_goes_with_the_last_user() {
    let owner = Arc::<[i32]>::from([1, 2, 3]);
    let tensor = Tensor::from_owner([3], owner.clone()).unwrap();
    let part = tensor.flip(0).unwrap();
    let guard = tensor.read::<i32>().unwrap();
    drop(tensor);
    std::thread::spawn(move || drop(part)).join().unwrap();
    assert_eq!((guard[2], Arc::strong_count(&owner)), (3, 2));
    drop(guard);
    assert_eq!(Arc::strong_count(&owner), 1);
    refused(Tensor::from_owner([4], owner.clone()), ErrorKind::Shape, "4 elements, got 3");
    assert_eq!(Arc::strong_count(&owner), 1);
}

#[test]
fn threads_may_race_to_make_the_first_clone() {
    let owner = Arc::<[u8]>::from([1]);
    for _ in 0..if cfg!(miri) { 2 } else { 200 } {
        let tensor = Tensor::from_owner([1], owner.clone()).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| drop(tensor.clone()));
            scope.spawn(|| drop(tensor.clone()));
        });
        assert_eq!(Arc::strong_count(&owner), 2);
    }
}

#[test]
fn allocations_are_aligned_and_filled() {
    for len in [1, 3, 100] {
        let made = [
            Tensor::zeros([len], DType::UINT8),
            Tensor::full([len], 0_u8),
            Tensor::from_slice([len], &vec![0_u8; len]),
            Tensor::from_fn([len], |_| 0_u8),
        ];
        for tensor in made.map(Result::unwrap) {
            assert_eq!(tensor.data_ptr().addr() % 64, 0);
            assert_eq!(tensor.to_vec::<u8>().unwrap(), vec![0; len]);
        }
    }
}

#[test]
fn from_fn_visits_each_index_in_order() {
    for shape in [&[][..], &[0], &[2, 0, 3], &[5], &[2, 1, 3], &[2; 7]] {
        let position = |index: &[usize]| index.iter().zip(shape).fold(0, |sum, (i, n)| sum * n + i);
        assert_eq!(
            Tensor::from_fn(shape, |index| position(index) as i32).unwrap(),
            counting(shape)
        );
    }
}

#[test]
#[should_panic(expected = "the function's own")]
fn from_fn_lets_a_panic_through() {
    let _ = Tensor::from_fn([4], |[i]| if i < 2 { 0_u8 } else { panic!("the function's own") });
}

#[test]
fn impossible_shapes() {
    let zeros = |shape: &[usize]| Tensor::zeros(shape, DType::FLOAT32);
    refused(zeros(&[1 << 40, 1 << 40]), ErrorKind::Shape, "element count");
    refused(zeros(&[0, usize::MAX]), ErrorKind::Shape, "element count");
    refused(zeros(&[1 << 62]), ErrorKind::Shape, "size in bytes");
    refused(zeros(&[1; 65]), ErrorKind::Shape, "64");
    refused(Tensor::from_slice([3], &[1, 2]), ErrorKind::Shape, "3 elements, got 2");
    assert_eq!(zeros(&[1; 64]).unwrap().len(), 1);
}

#[test]
#[cfg_attr(miri, ignore = "Miri stops at a failed allocation")]
fn running_out_of_memory_is_an_error() {
    refused(Tensor::zeros([1 << 60], DType::UINT8), ErrorKind::OutOfMemory, "allocate");
    let huge = counting(&[1]).broadcast([1 << 58]).unwrap();
    refused(huge.to_vec::<i32>(), ErrorKind::OutOfMemory, "allocate");
    refused(huge.unstack(0), ErrorKind::OutOfMemory, "allocate");
}

#[test]
fn device_memory_is_rearranged_and_never_read() {
    for (device, moved) in
        [(Device::cuda(0), (0x1_0010, 0)), ("metal".parse().unwrap(), (0x1_0000, 16))]
    {
        let parts = RawParts::new(without_provenance_mut(0x1_0000), DType::INT32, &[2, 4]);
        // SAFETY: nothing can reach a device's memory from here.
        let tensor = unsafe { Tensor::from_raw_parts(parts.device(device), ()) }.unwrap();
        let row = tensor.select(0, 1).unwrap();
        assert_eq!((row.data_ptr().addr(), row.byte_offset()), moved);
        refused(row.read::<i32>(), ErrorKind::Device, device);
    }
}

#[test]
fn raw_parts_are_validated() {
    let mut memory = [0_i32; 4];
    let parts = RawParts::new(memory.as_mut_ptr().cast(), DType::INT32, &[2, 2]);
    // SAFETY: each description is either true or recognisably impossible.
    let make = |parts| unsafe { Tensor::from_raw_parts(parts, ()) };
    assert!(make(parts).unwrap().is_read_only());
    refused(make(parts.strides(&[1])), ErrorKind::Shape, "one stride for each axis");
    refused(make(parts.strides(&[isize::MAX, 1])), ErrorKind::Malformed, "overflow");
}

#[test]
fn an_empty_tensor_has_no_bytes_however_long_its_other_axes() {
    let padded = Tensor::zeros([0, 1], DType::INT4).unwrap().repacked(Packing::Padded).unwrap();
    assert!(padded.broadcast([0, 1 << 62]).unwrap().to_bytes().unwrap().is_empty());
}

#[test]
fn equality_is_of_dtype_shape_and_values() {
    let matrix = counting(&[2, 2]);
    assert_eq!(
        matrix.permute([1, 0]).unwrap(),
        Tensor::from_vec([2, 2], vec![0, 2, 1, 3]).unwrap()
    );
    assert_ne!(matrix.permute([1, 0]).unwrap(), matrix);
    assert_ne!(counting(&[4]), matrix);
    assert_ne!(matrix.reinterpret([2, 2], DType::UINT32).unwrap(), matrix);
    assert_eq!(matrix.to_string(), "int32[2, 2] on cpu");
}

#[test]
fn a_vector_is_a_shape() {
    let table = Tensor::from_fn(vec![2, 2], |index| (10 * index[0] + index[1]) as i32);
    assert_eq!(crate::values(table), [0, 1, 10, 11]);
}

#[test]
fn small_floats_widen_exactly() {
    assert_eq!(dlferry::F8E4M3Fn::from_bits(0xfe).to_f32(), -448.0);
    assert_eq!(dlferry::F8E8M0Fnu::from_bits(130).to_f32(), 8.0);
}

#[test]
fn a_chain_of_errors_gives_its_io_error_once() {
    use std::error::Error as _;
    use std::io;

    let causes = [io::Error::from_raw_os_error(2), io::ErrorKind::TimedOut.into()];
    for cause in causes.into_iter().chain([io::Error::other("the disk is on fire")]) {
        let text = cause.to_string();
        let errno = cause.raw_os_error();
        let error = dlferry::Error::from(cause);
        let source: &io::Error = error.source().unwrap().downcast_ref().unwrap();
        assert_eq!((error.kind(), source.raw_os_error()), (ErrorKind::Io, errno));
        assert_eq!(format!("{error}: {source}").matches(&text).count(), 1);
        assert_eq!(format!("{error:?}"), format!("Io: {text}"));
    }
}

#[test]
fn from_fn_sets_every_element_of_a_shape_that_changes() {
    struct Fickle(std::cell::Cell<&'static [usize]>);
    impl AsRef<[usize]> for Fickle {
        fn as_ref(&self) -> &[usize] {
            self.0.replace(&[7])
        }
    }
    let tensor =
        Tensor::from_fn(&Fickle(std::cell::Cell::new(&[1000])), |index| index[0] as u32).unwrap();
    assert!(tensor.to_vec::<u32>().unwrap().into_iter().eq(0..1000));
}
