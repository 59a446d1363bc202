//! Shapes and layouts from a fuzzer's input.

use dlferry::{DType, Packing, RawParts, Tensor};
use libfuzzer_sys::arbitrary::{Result, Unstructured};

use crate::offset;

#[derive(Debug)]
pub struct Layout {
    dtype: DType,
    packing: Packing,
    shape: Vec<usize>,
    strides: Vec<isize>,
    /// The byte at which element `[0, 0, ...]` starts.
    first: usize,
    pub nbytes: usize,
}

impl Layout {
    /// Axes in any order, reversed or with gaps. In a source they may also overlap.
    pub fn new(
        input: &mut Unstructured<'_>,
        shape: &[usize],
        dtype: DType,
        is_source: bool,
    ) -> Result<Self> {
        let mut unplaced: Vec<usize> = (0..shape.len()).rev().collect();
        let mut strides = vec![0; shape.len()];
        let mut below = 0;
        let mut span = 1;
        while !unplaced.is_empty() {
            let axis = unplaced.remove(input.choose_index(unplaced.len())?);
            let stride = match input.int_in_range(0..=11)? {
                8 if span < 1 << 14 => span * input.int_in_range(2..=4)?,
                9 => span + input.int_in_range(1..=17)?,
                10 if is_source => 0,
                11 if is_source => input.int_in_range(1..=span)?,
                _ => span,
            };
            let reversed = input.int_in_range(0..=5)? == 5;
            strides[axis] = if reversed { -(stride as isize) } else { stride as isize };
            below += if reversed { stride * (shape[axis] - 1) } else { 0 };
            span += stride * (shape[axis] - 1);
        }
        let packing = *input.choose(&[Packing::Packed, Packing::Padded])?;
        let bytes = |count| dtype.nbytes(count, packing).unwrap();
        let first = input.int_in_range(0..=63)? + bytes(below);
        let nbytes = first + bytes(span - below);
        Ok(Self { dtype, packing, shape: shape.to_vec(), strides, first, nbytes })
    }

    /// Moves the elements down to a multiple of their size.
    pub fn aligned(self) -> Self {
        let excess = self.first % self.dtype.itemsize();
        Self { first: self.first - excess, nbytes: self.nbytes - excess, ..self }
    }

    pub fn item_bits(&self) -> usize {
        self.dtype.nbytes(8, self.packing).unwrap()
    }

    pub fn bit(&self, index: &[usize]) -> usize {
        let bits = offset(index, &self.strides) * self.item_bits() as isize;
        (8 * self.first).wrapping_add_signed(bits)
    }

    pub fn tensor(&self, bytes: &Tensor) -> Tensor {
        assert!(bytes.is_contiguous() && bytes.nbytes() == self.nbytes && !bytes.is_read_only());
        let parts = RawParts::new(bytes.data_ptr().cast(), self.dtype, &self.shape)
            .strides(&self.strides)
            .byte_offset(self.first)
            .packing(self.packing)
            .writable(true);
        // SAFETY: `bytes` is `nbytes` long and writable, and is the owner.
        unsafe { Tensor::from_raw_parts(parts, bytes.clone()) }.unwrap()
    }
}

/// A shape of at most `room` elements, and at least one.
pub fn shape(input: &mut Unstructured<'_>, mut room: usize) -> Result<Vec<usize>> {
    let mut length = |input: &mut Unstructured<'_>| {
        let length: usize = match input.int_in_range(0..=3)? {
            0 | 1 => input.int_in_range(1..=18)?,
            2 => 1 << input.int_in_range(4..=10)?,
            _ => input.int_in_range(1..=1100)?,
        };
        let length = length.min(room);
        room /= length;
        Ok(length)
    };
    (0..input.int_in_range(0..=8)?).map(|_| length(input)).collect()
}
