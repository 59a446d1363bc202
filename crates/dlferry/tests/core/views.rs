//! Typed views.

use dlferry::{Bool, DType, ErrorKind, Tensor, View, View2, ViewMut, ViewMut2};
use proptest::prelude::*;

use crate::rearrange::{any_view, indices};
use crate::{counting, refused, seeded, values};

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_way_of_reading_agrees_with_indexing(tensor in any_view(), taken in 0..8_usize) {
        let view = tensor.read::<i32>().unwrap();
        let wanted: Vec<i32> = indices(tensor.shape()).iter().map(|at| view[&at[..]]).collect();

        // Some by `next`, and the rest by `fold`.
        let mut elements = view.iter();
        let mut seen: Vec<i32> = elements.by_ref().take(taken).copied().collect();
        prop_assert_eq!(elements.len(), wanted.len() - seen.len());
        elements.for_each(|value| seen.push(*value));
        prop_assert_eq!(&seen, &wanted);

        if tensor.ndim() > 0 {
            let rows: Vec<i32> = view.outer_iter().flatten().copied().collect();
            prop_assert_eq!(&rows, &wanted);
        }
        let positions = counting(tensor.shape()).read::<i32>().unwrap();
        prop_assert!(view.zip(&positions).unwrap().all(|(value, at)| *value == wanted[*at as usize]));
        let differences = view.zip_map(&positions, |value, at| value - wanted[at as usize]);
        prop_assert_eq!(values(differences), vec![0; wanted.len()]);
        prop_assert_eq!(values(view.map(|value| value)), wanted);
    }

    #[test]
    fn writing_reaches_each_element_once_or_is_refused(tensor in any_view()) {
        let before = tensor.to_vec::<i32>().unwrap();
        let repeats = tensor.strides().contains(&0);
        let other = tensor.copy().unwrap().read::<i32>().unwrap();
        match tensor.write::<i32>() {
            Ok(mut view) => {
                prop_assert!(!repeats);
                view.zip_mut_with(&other, |ours, theirs| *ours += theirs).unwrap();
                view.for_each_mut(|value| *value += 1);
                let wanted: Vec<i32> = before.iter().map(|value| 2 * value + 1).collect();
                prop_assert_eq!(view.to_vec().unwrap(), wanted);
            }
            Err(error) => prop_assert!(error.kind() == ErrorKind::Layout && repeats),
        }
    }
}

#[test]
fn fixed_ranks() {
    let tensor = counting(&[2, 3]);
    let view = tensor.read_fixed::<i32, 2>().unwrap();
    assert_eq!((view.shape(), view.strides(), view[[1, 0]]), ([2, 3], [3, 1], 3));
    assert_eq!((view.get([2, 0]), view.get([0, 3])), (None, None));
    assert_eq!(view.outer_iter().map(|row| row[2]).collect::<Vec<_>>(), [2, 5]);
    assert_eq!(tensor.read::<i32>().unwrap().get([0]), None);
}

#[test]
#[should_panic(expected = "index [0, 3] is out of bounds for shape [2, 3]")]
fn indexing_out_of_bounds_panics_as_for_a_slice() {
    std::hint::black_box(counting(&[2, 3]).read::<i32>().unwrap()[[0, 3]]);
}

#[test]
fn rows_can_go_to_different_threads() {
    let tensor = counting(&[3, 2]);
    let mut columns = tensor.permute([1, 0]).unwrap().write_fixed::<i32, 2>().unwrap();
    std::thread::scope(|scope| {
        for (mut column, value) in columns.outer_iter_mut().zip(7..) {
            scope.spawn(move || column.fill(value));
        }
    });
    drop(columns);
    assert_eq!(values(Ok(tensor)), [7, 8, 7, 8, 7, 8]);
}

#[test]
fn a_view_checks_dtype_rank_and_shapes() {
    let tensor = counting(&[2, 3]);
    refused(tensor.read::<u32>(), ErrorKind::DType, "a uint32 tensor on cpu, got int32[2, 3]");
    refused(tensor.read_fixed::<i32, 1>(), ErrorKind::Rank, "a 1-D int32 tensor");
    let other = counting(&[3, 2]).read::<i32>().unwrap();
    let zipped = tensor.write::<i32>().unwrap().zip_mut_with(&other, |_, _| unreachable!());
    refused(zipped, ErrorKind::Shape, "[2, 3] and [3, 2]");
}

#[test]
fn misaligned_memory_has_no_view_but_can_be_copied() {
    let bytes = Tensor::from_slice([5], &[9_u8, 1, 1, 1, 1]).unwrap().slice(0, 1..).unwrap();
    let skewed = bytes.reinterpret([1], DType::INT32).unwrap();
    refused(skewed.read::<i32>(), ErrorKind::Layout, "misaligned");
    assert_eq!(values(Ok(skewed)), [0x0101_0101]);
}

#[test]
fn any_byte_but_zero_is_true() {
    let flags = Tensor::from_slice([3], &[2_u8, 0, 255]).unwrap().reinterpret([3], DType::BOOL);
    let flags = flags.unwrap().to_vec::<Bool>().unwrap();
    assert_eq!(flags, [Bool::TRUE, Bool::FALSE, Bool::TRUE]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn iterating_from_both_ends_meets_each_element_once(
        tensor in any_view(),
        from_the_back in prop::collection::vec(any::<bool>(), 0..40),
    ) {
        let view = tensor.read::<i32>().unwrap();
        let all: Vec<i32> = indices(tensor.shape()).iter().map(|at| view[&at[..]]).collect();
        let mut got = view.iter();
        let mut wanted = all.iter();
        for back in from_the_back {
            match back {
                true => prop_assert_eq!(got.next_back(), wanted.next_back()),
                false => prop_assert_eq!(got.next(), wanted.next()),
            }
            prop_assert_eq!(got.len(), wanted.len());
        }
        let mut rest = Vec::new();
        got.for_each(|value| rest.push(*value));
        prop_assert_eq!(rest, wanted.as_slice());
    }
}

#[test]
fn writing_backwards() {
    let tensor = counting(&[2, 2]);
    let mut columns = tensor.permute([1, 0]).unwrap().write::<i32>().unwrap();
    columns.iter_mut().rev().zip(10..).for_each(|(element, value)| *element = value);
    drop(columns);
    assert_eq!(values(Ok(tensor)), [13, 11, 12, 10]);
}

/// Uses the methods that need no dtype, knowing no more of `T` than an operator over `Number` does.
fn transposed<T: Copy>(values: [T; 6]) -> [T; 6] {
    let matrix: View2<'_, T> = View::from_slice([2, 3], &values).unwrap();
    assert_eq!((matrix.shape(), matrix.strides(), matrix.len()), ([2, 3], [3, 1], 6));
    assert!(matrix.get([2, 0]).is_none() && matrix.as_slice().is_some());
    assert_eq!(matrix.slice(1, 1..).unwrap().iter().count(), 4);

    let mut result = values;
    let mut columns: ViewMut2<'_, T> = ViewMut::from_slice([3, 2], &mut result).unwrap();
    let turned = matrix.permute([1, 0]).unwrap();
    for (mut to, from) in columns.rows_mut().zip(turned.outer_iter()) {
        to.iter_mut().zip(from).for_each(|(to, from)| *to = *from);
    }
    let corner = columns.view()[[2, 0]];
    columns.view_mut()[[2, 0]] = columns[[2, 1]];
    columns.slice_mut(0, 2..).unwrap()[[0, 1]] = corner;
    result
}

#[test]
fn views_hold_any_copy_type() {
    let text = String::from("abcdef");
    let borrowed = std::array::from_fn(|at| &text[at..=at]);
    assert_eq!(transposed(borrowed).concat(), "adbefc");
    assert_eq!(transposed([(); 6]).len(), 6);
}

#[test]
fn a_view_of_zero_sized_values_counts_them_in_an_isize() {
    let units = [(); usize::MAX];
    let error = View::from_slice([usize::MAX], &units).map(|view| view.len()).unwrap_err();
    assert!(error.to_string().contains("overflows"), "{error}");

    let half = isize::MAX as usize / 2;
    let matrix = View::from_slice([half, 2], &units[..2 * half]).unwrap();
    assert_eq!(matrix.permute([1, 0]).unwrap().rows().next_back().unwrap().len(), half);
    assert!(matrix.get([half - 1, 1]).is_some() && matrix.get([half, 0]).is_none());
}
