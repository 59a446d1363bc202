//! A tensor in device memory, and what a kernel can do with it as it lies.

use dlferry_kernel::launch::ValueType;
use dlferry_kernel::memory::Format;

use crate::DType;
use crate::error::{Result, bail};
use crate::op::host::Operand;

/// One axis of an [`Array`]. Its stride is in bytes.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub len: usize,
    pub stride: isize,
}

#[derive(Clone)]
pub(super) struct Array {
    pub address: usize,
    pub dtype: DType,
    pub axes: Vec<Axis>,
    /// How many of the last axes are the core's.
    pub core_rank: usize,
}

impl Array {
    pub fn of(operand: &Operand<'_>, core_rank: usize) -> Self {
        let mut array = Self::row_major(
            operand.data.addr(),
            operand.dtype,
            operand.shape.iter().copied(),
            core_rank,
        );
        let size = operand.dtype.itemsize() as isize;
        for (axis, &stride) in array.axes.iter_mut().zip(operand.strides.unwrap_or_default()) {
            axis.stride = stride.wrapping_mul(size);
        }
        array
    }

    pub fn row_major(
        address: usize,
        dtype: DType,
        shape: impl Iterator<Item = usize>,
        core_rank: usize,
    ) -> Self {
        let mut axes: Vec<_> = shape.map(|len| Axis { len, stride: 0 }).collect();
        let mut stride = dtype.itemsize() as isize;
        for axis in axes.iter_mut().rev() {
            axis.stride = stride;
            stride = stride.wrapping_mul(axis.len.max(1) as isize);
        }
        Self { address, dtype, axes, core_rank }
    }

    pub fn leading(&self) -> &[Axis] {
        &self.axes[..self.axes.len() - self.core_rank]
    }

    pub fn core(&self) -> &[Axis] {
        &self.axes[self.axes.len() - self.core_rank..]
    }

    pub fn len(&self) -> usize {
        self.axes.iter().fold(1, |len, axis| len.saturating_mul(axis.len))
    }

    /// The leading axis that stands `back` places before the last, as broadcasting aligns them.
    pub fn leading_axis(&self, back: usize) -> Axis {
        let own = self.leading().iter().nth_back(back).filter(|axis| axis.len != 1);
        own.copied().unwrap_or(Axis { len: 1, stride: 0 })
    }

    /// The one step, counted in units of `unit` bytes, that leads through a whole core in row-major order.
    pub fn core_step(&self, unit: usize) -> Option<isize> {
        let mut axes = self.core().iter().rev().filter(|axis| axis.len != 1);
        let Some(first) = axes.next().filter(|_| self.len() > 0) else { return Some(1) };
        let mut next = first.stride.wrapping_mul(first.len as isize);
        for axis in axes {
            (axis.stride == next).then_some(())?;
            next = next.wrapping_mul(axis.len as isize);
        }
        let size = self.dtype.itemsize();
        let step = first.stride / size as isize;
        // A value of several units has those side by side.
        (size <= unit || step == 1).then_some(step)
    }

    /// How a kernel that moves units of that many bytes must read the values.
    pub fn format(&self, unit: usize) -> Format {
        match self.dtype {
            DType::FLOAT16 if unit == size_of::<f32>() => Format::Half,
            DType::BFLOAT16 if unit == size_of::<f32>() => Format::Bfloat,
            _ => Format::Native,
        }
    }
}

/// The kernels' name for a dtype, if they can compute with it.
pub(super) fn value_type(dtype: DType) -> Result<ValueType> {
    Ok(match dtype {
        DType::BOOL | DType::UINT8 => ValueType::U8,
        DType::UINT16 => ValueType::U16,
        DType::UINT32 => ValueType::U32,
        DType::UINT64 => ValueType::U64,
        DType::INT8 => ValueType::I8,
        DType::INT16 => ValueType::I16,
        DType::INT32 => ValueType::I32,
        DType::INT64 => ValueType::I64,
        DType::FLOAT16 => ValueType::Half,
        DType::BFLOAT16 => ValueType::Bfloat,
        DType::FLOAT32 => ValueType::F32,
        DType::FLOAT64 => ValueType::F64,
        _ => bail!(DType, "a kernel cannot compute with {dtype}; cast it first"),
    })
}

pub(super) fn is_float(dtype: DType) -> bool {
    matches!(dtype, DType::FLOAT16 | DType::BFLOAT16 | DType::FLOAT32 | DType::FLOAT64)
}
