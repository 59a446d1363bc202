//! `Zip` over three operands of any layouts, two of them broadcast, against a naive loop.
//!
//! As in the target for copies, each buffer ends with its last element, and small tensors take
//! every route of the planner.

#![no_main]
#![forbid(unsafe_code)]

use dlferry::{DType, Real, Tensor, Zip, dispatch};
use dlferry_fuzz::{Layout, broadcast_position, clear_bits, for_each_index, noise, shape};
use libfuzzer_sys::arbitrary::{Result, Unstructured};

struct Operand {
    layout: Layout,
    memory: Tensor,
    tensor: Tensor,
}

impl Operand {
    /// Holds whole numbers below 8, so that every sum and product is exact in any order.
    fn new(
        input: &mut Unstructured<'_>,
        shape: &[usize],
        dtype: DType,
        is_source: bool,
    ) -> Result<Self> {
        let layout = Layout::new(input, shape, dtype, is_source)?.aligned();
        let count = layout.nbytes / dtype.itemsize();
        let numbers = noise(count, input.arbitrary::<u8>()?.into()).into_iter().map(|it| it % 8);
        let numbers = Tensor::from_vec([count], numbers.collect()).unwrap();
        let bytes = numbers.cast(dtype).unwrap().to_bytes().unwrap();
        let memory = Tensor::from_vec([bytes.len()], bytes).unwrap();
        Ok(Self { tensor: layout.tensor(&memory), layout, memory })
    }

    /// The memory around the elements.
    fn neighbours(&self) -> Vec<u8> {
        let mut bytes = self.memory.to_vec::<u8>().unwrap();
        for_each_index(self.tensor.shape(), |index| {
            clear_bits(&mut bytes, self.layout.bit(index), self.layout.item_bits());
        });
        bytes
    }
}

/// `shape` without some of its first axes, and with 1 in place of some lengths.
fn part_of(input: &mut Unstructured<'_>, shape: &[usize]) -> Result<Vec<usize>> {
    let skipped = if input.ratio(1, 4)? { input.int_in_range(0..=shape.len())? } else { 0 };
    let length = |&length| Ok(if input.int_in_range(0..=4)? == 4 { 1 } else { length });
    shape[skipped..].iter().map(length).collect()
}

/// Reads one element at a time, which involves no planner.
fn values(tensor: &Tensor) -> Vec<f64> {
    let mut values = Vec::new();
    dispatch!([tensor], T in Float => for_each_index(tensor.shape(), |index| {
        values.push(tensor.get(index).unwrap().to_f64());
    }))
    .unwrap();
    values
}

/// Each way to compute `z + x * y`, with a `Zip` or its parallel form.
macro_rules! compute {
    ($way:expr, $z:ident, $x:ident, $y:ident $(, $parallel:ident)?) => {
        dispatch!([mut $z, $x, $y], T in Float => {
            let read = Zip::new((&$z, &$x, &$y)).unwrap()$(.$parallel())?;
            match $way {
                Way::Map => read.map(|z, x, y| z + x * y).ok(),
                Way::MapRowMajor => read.row_major_result().map(|z, x, y| z + x * y).ok(),
                Way::MapWidened => read.widened().map_narrowed::<T>(|z, x, y| z + x * y).ok(),
                Way::Sum => {
                    let sum = read.widened().reduce(0.0, |z, x, y| (z + x * y).to_f64(), |a, b| a + b);
                    Tensor::full([], sum).ok()
                }
                Way::InPlace => {
                    Zip::new((&mut $z, &$x, &$y)).unwrap()$(.$parallel())?.for_each(|z, x, y| *z += x * y);
                    None
                }
                Way::InPlaceWidened => {
                    let zip = Zip::new((&$x, &$y, &mut $z)).unwrap()$(.$parallel())?;
                    zip.widened().for_each(|x, y, z| *z += x * y);
                    None
                }
            }
        })
        .unwrap()
    };
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    InPlace,
    InPlaceWidened,
    Map,
    MapRowMajor,
    MapWidened,
    Sum,
}

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    use Way::*;
    let way = *input.choose(&[InPlace, InPlaceWidened, Map, MapRowMajor, MapWidened, Sum])?;
    let dtype =
        *input.choose(&[DType::FLOAT32, DType::FLOAT16, DType::BFLOAT16, DType::FLOAT64])?;
    let threads = input.int_in_range(0..=3)?;
    let most = if input.int_in_range(0..=15)? == 15 { 20_000 } else { 1_000 };
    let shape = shape(input, most)?;
    let x_shape = part_of(input, &shape)?;
    let y_shape = part_of(input, &shape)?;
    let written = Operand::new(input, &shape, dtype, false)?;
    let first = Operand::new(input, &x_shape, dtype, true)?;
    let second = Operand::new(input, &y_shape, dtype, true)?;
    let z = &written.tensor;
    let x = &first.tensor;
    let y = &second.tensor;

    let [zs, xs, ys] = [z, x, y].map(values);
    let neighbours = written.neighbours();
    let mut expected = Vec::new();
    for_each_index(&shape, |index| {
        let [z, x, y] = [&shape, &x_shape, &y_shape].map(|own| broadcast_position(index, own));
        expected.push(zs[z] + xs[x] * ys[y]);
    });
    if way == Sum {
        expected = vec![expected.iter().sum()];
    }

    dlferry::set_num_threads(threads.max(1));
    let made = if threads == 0 { compute!(way, z, x, y) } else { compute!(way, z, x, y, parallel) };
    let result = if matches!(way, InPlace | InPlaceWidened) { z } else { &made.unwrap() };
    let case = (way, threads, [&written, &first, &second].map(|operand| &operand.layout));
    assert!(values(result) == expected, "a wrong value: {case:?}");
    assert!(way == Sum || result.shape() == shape, "a wrong shape: {case:?}");
    assert!(way != MapRowMajor || result.is_contiguous(), "not row-major: {case:?}");
    assert!(written.neighbours() == neighbours, "a neighbour changed: {case:?}");
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = run(&mut Unstructured::new(bytes));
});
