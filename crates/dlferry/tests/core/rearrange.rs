//! Views of a tensor, against a model that keeps every element's value.

use dlferry::{DType, ErrorKind, Tensor};
use proptest::prelude::*;

use crate::{counting, refused, seeded, values};

/// Every index of a shape, in row-major order.
pub fn indices(shape: &[usize]) -> Vec<Vec<usize>> {
    shape.iter().fold(vec![vec![]], |outer, &length| {
        outer
            .iter()
            .flat_map(|index| (0..length).map(move |i| [index, &[i][..]].concat()))
            .collect()
    })
}

/// Checks that each element of `view` is the one of `base` that `source` names.
fn assert_maps(base: &Tensor, view: &Tensor, source: impl Fn(&mut Vec<usize>)) {
    let all = indices(view.shape());
    let base_elements = base.read::<i32>().unwrap();
    let wanted = all.into_iter().map(|mut index| {
        source(&mut index);
        base_elements[&index[..]]
    });
    assert_eq!(view.to_vec::<i32>().unwrap(), wanted.collect::<Vec<_>>());
}

/// One rearrangement picked by `choices`, checked.
fn rearranged(base: &Tensor, [operation, axis, a, b]: [usize; 4]) -> Tensor {
    let shape = base.shape();
    let axis = axis % base.ndim().max(1);
    let length = shape.get(axis).copied().unwrap_or(0);
    let view = match operation % 6 {
        0 if length > 0 => {
            let start = a % length;
            let step = 1 + b % 3;
            let view = base.slice_step(axis, start.., step).unwrap();
            assert_eq!(view.shape()[axis], (start..length).step_by(step).len());
            assert_maps(base, &view, |index| index[axis] = start + index[axis] * step);
            view
        }
        1 if length > 0 => {
            let view = base.select(axis, a % length).unwrap();
            assert_maps(base, &view, |index| index.insert(axis, a % length));
            view
        }
        2 if length > 0 => {
            let view = base.flip(axis).unwrap();
            assert_maps(base, &view, |index| index[axis] = length - 1 - index[axis]);
            view
        }
        3 if length > 0 => {
            let mut axes: Vec<usize> = (0..shape.len()).collect();
            axes.rotate_left(axis);
            let view = base.permute(axes).unwrap();
            assert_maps(base, &view, |index| index.rotate_right(axis));
            view
        }
        4 => {
            let view = base.broadcast([&[1 + a % 2], shape].concat()).unwrap();
            assert_maps(base, &view, |index| _ = index.remove(0));
            view
        }
        _ => {
            let first = (1 + a % 6..=base.len()).find(|n| base.len().is_multiple_of(*n));
            let view = base.reshape([first.unwrap_or(1) as isize, -1]).unwrap();
            assert_eq!(view.to_vec::<i32>().unwrap(), base.to_vec::<i32>().unwrap());
            view
        }
    };
    assert_eq!(view.read::<i32>().unwrap().as_slice().is_some(), view.is_contiguous());
    view
}

/// A tensor after a few rearrangements of any kind.
pub fn any_view() -> impl Strategy<Value = Tensor> {
    let shape = prop::collection::vec(prop_oneof![1 => Just(0), 20 => 1..5_usize], 0..5);
    let steps = prop::collection::vec(prop::array::uniform4(0..60_usize), 0..6);
    (shape, steps).prop_map(|(shape, steps)| {
        steps.into_iter().fold(counting(&shape), |base, step| rearranged(&base, step))
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn unstacking_and_stacking_undo_each_other(view in any_view()) {
        if view.shape().first().is_some_and(|&length| length > 0) {
            prop_assert_eq!(Tensor::stack(&view.unstack(0).unwrap()).unwrap(), view);
        }
    }
}

#[test]
fn reshape_copies_only_if_it_must() {
    let base = counting(&[4, 6]);
    let stepped = base.slice_step(1, .., 2).unwrap();
    assert_eq!(stepped.reshape([2, -1]).unwrap().data_ptr(), base.data_ptr());
    let transposed = base.permute([1, 0]).unwrap();
    assert_eq!(transposed.reshape_view([2, 3, 4]).unwrap().strides(), [3, 1, 6]);
    refused(transposed.reshape_view([-1]), ErrorKind::CopyNeeded, "needs a copy");
}

#[test]
fn as_strided_stays_inside() {
    let base = counting(&[6]);
    assert_eq!(values(base.as_strided([2, 2], [-3, 1], 4)), [4, 5, 1, 2]);
    for (strides, offset) in [([3, 1], 2), ([-3, 1], 2), ([1, 1], usize::MAX)] {
        refused(base.as_strided([2, 2], strides, offset), ErrorKind::Shape, "outside");
    }
}

#[test]
fn bad_arguments() {
    let base = counting(&[2, 3]);
    refused(base.slice(1, ..4), ErrorKind::Index, "0..4 is out of bounds");
    refused(base.slice(1, ..=usize::MAX), ErrorKind::Index, "out of bounds");
    refused(base.slice_step(1, .., 0), ErrorKind::Argument, "step");
    refused(base.select(0, 2), ErrorKind::Index, "index 2");
    refused(base.flip(2), ErrorKind::Argument, "axis 2");
    refused(base.permute([0, 0]), ErrorKind::Argument, "each axis");
    refused(base.broadcast([2, 4]), ErrorKind::Shape, "cannot broadcast");
    refused(base.broadcast([1 << 62, 2, 3]), ErrorKind::Shape, "overflows");
    refused(base.reshape([-1, -1]), ErrorKind::Shape, "at most one -1");
    refused(base.reshape([4, -1]), ErrorKind::Shape, "cannot reshape 6");
    refused(base.reinterpret([5], DType::INT32), ErrorKind::Shape, "20 bytes");
    assert_eq!(values(base.slice_step(1, 1.., usize::MAX)), [1, 4]);
}

#[test]
fn packed_views_start_on_a_byte() {
    let nibbles = Tensor::zeros([4], DType::INT4).unwrap();
    assert_eq!(nibbles.slice(0, 2..).unwrap().data_ptr(), nibbles.data_ptr().wrapping_add(1));
    refused(nibbles.slice(0, 1..), ErrorKind::Layout, "start on a byte");
}
