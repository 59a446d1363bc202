//! Random layouts against a plain loop. In unit tests the tiles are tiny, so that small tensors take
//! every route, and each plan is checked to stay inside its tensors.

// The record that PyO3's stub generator reads has a name of its own, which counts as unsafe.
#![cfg_attr(feature = "experimental-inspect", expect(unsafe_code))]

use proptest::collection::vec;
use proptest::prelude::*;

use super::Operator;
use super::call::{Call, Destination};
use super::definition::Gradient;
use crate::engine::threads::{OwnPool, Threads};
use crate::{DType, Float, Tensor, View2, ViewMut2, backward, op};

#[op("(), () -> ()", backward = product_backward)]
fn product<T: Float>(x: T, y: T, z: &mut T) {
    *z += x * y;
}

#[backward]
fn product_backward<T: Float>(x: T, y: T, grad_z: T, grad_x: &mut T, grad_y: &mut T) {
    (*grad_x, *grad_y) = (grad_z * y, grad_z * x);
}

#[op("(n, m), (m) -> (n)", backward = apply_backward)]
fn apply<T: Float>(matrix: View2<'_, T>, v: &[T], z: &mut [T]) {
    for (i, z) in z.iter_mut().enumerate() {
        v.iter().enumerate().for_each(|(j, &v)| *z += matrix[[i, j]] * v);
    }
}

#[backward]
fn apply_backward<T: Float>(
    matrix: View2<'_, T>,
    v: &[T],
    grad_z: &[T],
    mut grad_matrix: ViewMut2<'_, T>,
    grad_v: &mut [T],
) {
    for (i, &grad) in grad_z.iter().enumerate() {
        for (j, &v) in v.iter().enumerate() {
            grad_matrix[[i, j]] += grad * v;
            grad_v[j] += grad * matrix[[i, j]];
        }
    }
}

/// What decides one tensor's layout: for each axis, its rank in memory and its step.
type Arrangement = Vec<(u8, isize)>;

/// Small whole numbers, whose products and sums are exact in `f32`.
fn arranged(shape: &[usize], arrangement: &Arrangement, dtype: DType, seed: usize) -> Tensor {
    let mut order: Vec<_> = (0..shape.len()).collect();
    order.sort_by_key(|&axis| arrangement[axis].0);
    let room = |&axis: &usize| shape[axis] * arrangement[axis].1.unsigned_abs();
    let mut tensor = Tensor::zeros(order.iter().map(room).collect::<Vec<_>>(), dtype).unwrap();
    let place = |axis| order.iter().position(|&it| it == axis).unwrap();
    tensor = tensor.permute((0..shape.len()).map(place).collect::<Vec<_>>()).unwrap();
    for (axis, &(_, step)) in arrangement.iter().enumerate().take(shape.len()) {
        tensor = tensor.slice_step(axis, .., step.unsigned_abs()).unwrap();
        if step < 0 {
            tensor = tensor.flip(axis).unwrap();
        }
    }
    let values = (0..tensor.len()).map(|at| ((at * at + seed * at + seed) % 7) as f32 - 3.0);
    tensor.copy_from(&Tensor::from_vec(shape, values.collect()).unwrap()).unwrap();
    tensor
}

fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.cast(DType::FLOAT64).unwrap().to_vec().unwrap()
}

/// The row-major index in `shape` of each index of `common`, to which it broadcasts.
fn sources(shape: &[usize], common: &[usize]) -> Vec<usize> {
    let counted = (0..shape.iter().product::<usize>() as u64).collect();
    let spread = Tensor::from_vec(shape, counted).unwrap().broadcast(common).unwrap();
    spread.to_vec::<u64>().unwrap().into_iter().map(|at| at as usize).collect()
}

#[derive(Clone, Debug)]
struct Case {
    /// Each leading axis's length, and a bit for each input that has it.
    leading: Vec<(usize, u8)>,
    /// For a product of a matrix and a vector; otherwise it is elementwise.
    core: Option<(usize, usize)>,
    arrangements: Vec<Arrangement>,
    dtype: DType,
    wanted: [bool; 2],
    threads: usize,
}

fn cases() -> impl Strategy<Value = Case> {
    let length = prop_oneof![1 => 0..2_usize, 8 => 2..7_usize, 1 => 7..40_usize];
    let step = prop_oneof![6 => Just(1), 1 => Just(-1), 1 => Just(2)];
    let arrangement = prop_oneof![Just(vec![(0, 1); 5]), vec((0..4_u8, step), 5)];
    let dtype = prop::sample::select(&[DType::FLOAT16, DType::FLOAT32, DType::FLOAT64]);
    let core = prop::option::of((0..4_usize, 0..5_usize));
    (vec((length, 1..4_u8), 0..4), core, vec(arrangement, 6), dtype, any::<[bool; 2]>(), 1..4_usize)
        .prop_map(|(leading, core, arrangements, dtype, wanted, threads)| Case {
            leading,
            core,
            arrangements,
            dtype,
            wanted,
            threads,
        })
}

fn check(Case { leading, core, arrangements, dtype, wanted, threads }: Case) {
    let definition = if core.is_some() { apply::DEFINITION } else { product::DEFINITION };
    let Gradient::Backward(backward) = &definition.gradient else { panic!() };
    let (n, m) = core.unwrap_or((1, 1));
    let cores = if core.is_some() { [vec![n, m], vec![m], vec![n]] } else { Default::default() };
    let leads: [Vec<_>; 3] = [1, 2, 3].map(|bits| {
        let lengths = leading.iter().map(|&(len, has)| if has & bits == 0 { 1 } else { len });
        lengths.skip_while(|&len| bits == 2 && len == 1).collect()
    });
    let make = |at: usize| {
        let shape = [&leads[at % 3][..], &cores[at % 3]].concat();
        arranged(&shape, &arrangements[at], dtype, at)
    };
    let [x, y, grad_z, grad_x, grad_y, out] = [0, 1, 2, 3, 4, 5].map(make);

    let [xs, ys, grads] = [&x, &y, &grad_z].map(values);
    let mut expected = [xs.len(), ys.len(), grads.len()].map(|len| vec![0.0; len]);
    let pairs = sources(&leads[0], &leads[2]).into_iter().zip(sources(&leads[1], &leads[2]));
    for (call, (x, y)) in pairs.enumerate() {
        for (i, j) in (0..n).flat_map(|i| (0..m).map(move |j| (i, j))) {
            let x = (x * n + i) * m + j;
            let y = y * m + j;
            let z = call * n + i;
            expected[0][x] += grads[z] * ys[y];
            expected[1][y] += grads[z] * xs[x];
            expected[2][z] += xs[x] * ys[y];
        }
    }
    let rounded = |exact: Vec<f64>| {
        values(&Tensor::from_vec([exact.len()], exact).unwrap().cast(dtype).unwrap())
    };
    let expected = expected.map(rounded);

    let inputs = &[Some(&x), Some(&y)];
    let function = &definition.forward;
    let call = Call {
        definition,
        function,
        inputs,
        scalars: &[],
        launcher: &|work| work(Threads { pool: &OwnPool, most: threads }, &|| Ok(())),
    };
    let made = call.make(
        call.instance().unwrap(),
        |_| DType::INT64,
        |z| {
            assert_eq!((z.shape(), values(&z)), (out.shape(), expected[2].clone()));
            crate::Result::<()>::Ok(())
        },
    );
    made.and_then(|()| call.write(&[&out])).unwrap();
    assert_eq!(values(&out), expected[2]);

    let gradients = [&grad_x, &grad_y];
    let places = [0, 1].map(|at| match wanted[at] {
        true => Destination::Tensor(gradients[at]),
        false => Destination::Unwanted(gradients[at].shape()),
    });
    let inputs = &[Some(&x), Some(&y), Some(&grad_z)];
    Call { function: backward, inputs, ..call }.write_gradients(&places).unwrap();
    for at in (0..2).filter(|&at| wanted[at]) {
        assert_eq!(values(gradients[at]), expected[at], "gradient {at}");
    }

    if x.shape() == out.shape() {
        call.write(&[&x]).unwrap();
        assert_eq!(values(&x), expected[2]);
    }
}

proptest! {
    #[test]
    fn any_layouts_give_what_a_plain_loop_does(case in cases()) {
        check(case);
    }
}
