//! Copies and casts of tensors, and single values by run-time dtype.

#![allow(unsafe_code)]

use std::borrow::Cow;
use std::mem::MaybeUninit;
use std::slice;

use super::create::measure;
use super::{Tensor, expect_host};
use crate::borrow::Access;
use crate::engine::{Conversion, Mode, Side};
use crate::error::{Error, Result, bail, error};
use crate::storage::{Fill, advise_huge_pages};
use crate::{DType, Element, Packing, Scalar};

/// Copies work on any strides and alignment. Each fails for device memory, for a conflicting
/// borrow, or if memory runs out. A fresh result is writable, row-major and aligned to 64 bytes.
impl Tensor {
    /// The tensor itself if it is contiguous, and otherwise a [copy](Self::copy).
    ///
    /// ```
    /// let matrix = dlferry::Tensor::from_vec([2, 3], vec![0, 1, 2, 3, 4, 5])?;
    /// assert_eq!(matrix.contiguous()?.data_ptr(), matrix.data_ptr());
    /// assert_eq!(matrix.permute([1, 0])?.contiguous()?.strides(), [2, 1]);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    pub fn contiguous(&self) -> Result<Self> {
        if self.is_contiguous() { Ok(self.clone().without_given_strides()) } else { self.copy() }
    }

    /// A copy in fresh memory. Unknown dtypes can be copied too.
    pub fn copy(&self) -> Result<Self> {
        self.repacked(self.packing)
    }

    /// A copy in fresh memory whose sub-byte elements are stored as `packing` says.
    pub fn repacked(&self, packing: Packing) -> Result<Self> {
        self.converted(self.dtype, packing, Mode::Cast)
    }

    /// A copy in fresh memory with another dtype. A sub-byte result is packed.
    ///
    /// - Floats round once, to nearest, ties to even. A value that is too large becomes
    ///   infinity; failing that NaN; failing that the largest value.
    /// - Integers wrap.
    /// - From float to integer, values are truncated and clamped, and NaN gives 0.
    /// - If the number of lanes changes, the length of the last axis makes up for it.
    ///
    /// ```
    /// use dlferry::{DType, Tensor};
    ///
    /// let values = Tensor::from_vec([4], vec![0.7f32, -2.6, 300.0, 1.0])?;
    /// assert_eq!(values.cast(DType::INT8)?.to_vec::<i8>()?, [0, -2, 127, 1]);
    /// assert_eq!(values.cast("float4_e2m1fn_x2".parse()?)?.shape(), [2]);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// From complex to real, to or from a dtype that is no number, and if the last axis does
    /// not fill whole elements.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        self.converted(dtype, Packing::Packed, Mode::Cast)
    }

    /// Casts as [`cast`](Self::cast) does, but values beyond the range of `dtype` become its nearest finite
    /// value. So do infinities, unless `dtype` has them and is at least as wide.
    pub fn cast_saturating(&self, dtype: DType) -> Result<Self> {
        self.converted(dtype, Packing::Packed, Mode::Saturate)
    }

    /// Casts as [`cast`](Self::cast) does, but fails instead of losing a value. Floats are still rounded, or
    /// truncated to integers.
    ///
    /// ```
    /// use dlferry::{DType, Tensor};
    ///
    /// let ids = Tensor::from_vec([2], vec![7, 50_256])?;
    /// assert_eq!(ids.cast_checked(DType::UINT16)?.to_vec::<u16>()?, [7, 50_256]);
    /// assert!(ids.cast_checked(DType::INT16).is_err());
    /// assert!(ids.cast_checked(DType::BFLOAT16).is_err());
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// Also if an integer would change, a float is beyond the range of `dtype`, or infinity or NaN
    /// would become something else.
    pub fn cast_checked(&self, dtype: DType) -> Result<Self> {
        self.converted(dtype, Packing::Packed, Mode::Checked)
    }

    /// Sets every element from `source`, [casting](Self::cast) if the dtypes differ. If the two
    /// overlap, the result is that of copying through a temporary.
    ///
    /// ```
    /// use dlferry::{DType, Tensor};
    ///
    /// let batch = Tensor::zeros([2, 2], DType::FLOAT32)?;
    /// batch.select(0, 1)?.copy_from(&Tensor::from_vec([2], vec![3u8, 4])?)?;
    /// assert_eq!(batch.to_vec::<f32>()?, [0.0, 0.0, 3.0, 4.0]);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the shapes differ (nothing is broadcast), the cast is impossible, or this tensor is
    /// read-only or overlaps itself. It is then untouched.
    #[inline]
    pub fn copy_from(&self, source: &Self) -> Result<()> {
        self.assign(source, Mode::Cast)
    }

    /// Sets every element from `source`, casting by the rules of [`cast_saturating`](Self::cast_saturating).
    #[inline]
    pub fn copy_from_saturating(&self, source: &Self) -> Result<()> {
        self.assign(source, Mode::Saturate)
    }

    /// Joins tensors of one dtype and shape along a new first axis, in fresh memory. The result
    /// has the packing of the first.
    ///
    /// ```
    /// use dlferry::Tensor;
    ///
    /// let frames = [Tensor::full([3], 1u8)?, Tensor::full([3], 2u8)?];
    /// assert_eq!(Tensor::stack(&frames)?.shape(), [2, 3]);
    /// # Ok::<(), dlferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// If there are none, or their dtypes or shapes differ.
    pub fn stack(tensors: &[Self]) -> Result<Self> {
        let Some(first) = tensors.first() else {
            bail!(Argument, "expected at least one tensor to stack, got none");
        };
        for (index, tensor) in tensors.iter().enumerate() {
            expect_host(&tensor.descriptor())?;
            let differs = format_args!("cannot stack: tensor 0 is {first}, but tensor {index} is");
            if tensor.dtype != first.dtype {
                bail!(DType, "{differs} {tensor}; cast them to one dtype");
            } else if tensor.shape() != first.shape() {
                bail!(Shape, "{differs} {tensor}; their shapes must be equal");
            }
        }
        let conversion = Conversion::new(first.dtype, first.dtype, Mode::Cast)?;
        let shape = [&[tensors.len()], first.shape()].concat();
        // SAFETY: the loop below copies into every element, or else drops the result.
        let stacked = unsafe { first.allocate_destination(&shape, first.dtype, first.packing)? };
        let slot =
            Side { shape: first.shape(), strides: &stacked.strides()[1..], ..stacked.side() };
        for (index, tensor) in tensors.iter().enumerate() {
            let _borrow = tensor.borrow(Access::Read)?;
            let slot = Side { offset: (index * first.len()) as isize, ..slot };
            // SAFETY: the source is borrowed. The slot has its shape, and nothing else reaches it.
            unsafe { conversion.copy(&slot, &tensor.side()) };
        }
        Ok(stacked)
    }

    /// Copies the elements out in row-major order. Misaligned memory is fine here.
    ///
    /// # Errors
    /// If the dtype is not that of `T`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.expect_typed::<T>(None)?;
        let mut values = Self::reserve(self.len())?;
        self.append(&mut values, self.len(), Packing::Padded)?;
        Ok(values)
    }

    /// The elements' bytes in row-major order. Sub-byte elements are packed, and the spare bits
    /// of the last byte are zero.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        expect_host(&self.descriptor())?;
        let mut bytes = Self::reserve(self.packed_nbytes())?;
        self.append_bytes(&mut bytes)?;
        Ok(bytes)
    }

    /// An empty vector with room for `len` values.
    pub(crate) fn reserve<T>(len: usize) -> Result<Vec<T>> {
        let mut values = Vec::<T>::new();
        let bytes = len.saturating_mul(size_of::<T>());
        values
            .try_reserve_exact(len)
            .map_err(|_| error!(OutOfMemory, "cannot allocate {bytes} bytes"))?;
        advise_huge_pages(values.as_mut_ptr().cast(), bytes);
        Ok(values)
    }

    /// Appends the bytes that [`to_bytes`](Self::to_bytes) gives to a vector that has room for them.
    pub(crate) fn append_bytes(&self, bytes: &mut Vec<u8>) -> Result<()> {
        self.append(bytes, self.packed_nbytes(), Packing::Packed)
    }

    /// Appends the elements to a vector that has room for them. Stored as `packing` says, they must
    /// be as large as `len` values of `T`.
    fn append<T: Element>(&self, values: &mut Vec<T>, len: usize, packing: Packing) -> Result<()> {
        let room = &mut values.spare_capacity_mut()[..len];
        // SAFETY: these are the bytes of `room`. `write_as` sets them all or fails, and any bytes
        // are a valid `T`.
        unsafe {
            self.write_as(
                packing,
                slice::from_raw_parts_mut(room.as_mut_ptr().cast(), size_of_val(room)),
            )?;
            values.set_len(values.len() + len);
        }
        Ok(())
    }

    /// Lends the bytes of a contiguous host tensor, and keeps writers out meanwhile.
    pub(crate) fn with_bytes<T>(&self, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        self.expect_contiguous("lend the bytes of")?;
        let _borrow = self.borrow(Access::Read)?;
        if self.is_empty() {
            return Ok(read(&[]));
        }
        // SAFETY: the elements fill these bytes, which are borrowed.
        Ok(read(unsafe { slice::from_raw_parts(self.data_ptr(), self.nbytes()) }))
    }

    /// The length of [`to_bytes`](Self::to_bytes).
    pub(crate) fn packed_nbytes(&self) -> usize {
        self.dtype.nbytes(self.len(), Packing::Packed).unwrap_or(usize::MAX)
    }

    /// Sets all of `bytes` to what [`to_bytes`](Self::to_bytes) gives. The lengths must be equal.
    pub(crate) fn write_bytes(&self, bytes: &mut [MaybeUninit<u8>]) -> Result<()> {
        self.write_as(Packing::Packed, bytes)
    }

    /// Sets all of `bytes` to the elements in row-major order, stored as `packing` says.
    fn write_as(&self, packing: Packing, bytes: &mut [MaybeUninit<u8>]) -> Result<()> {
        let conversion = Conversion::new(self.dtype, self.dtype, Mode::Cast)?;
        // An empty shape can be too long to measure in bits, though it was not in bytes.
        let shape = if self.is_empty() { &[0] } else { self.shape() };
        let (layout, extent) = measure(shape, self.dtype, packing)?;
        if bytes.len() != extent.span {
            bail!(Shape, "{self} takes {} bytes, got room for {}", extent.span, bytes.len());
        }
        let _borrow = self.borrow(Access::Read)?;
        if self.is_empty() {
            return Ok(());
        }
        if Conversion::needs_zeroed_destination(self.dtype, self.dtype) {
            bytes.fill(MaybeUninit::new(0));
        }
        let data = bytes.as_mut_ptr().cast();
        let strides = layout.strides();
        let side = Side { data, strides, packing, ..self.side() };
        // SAFETY: the source is borrowed, and `bytes` is exclusive and fits the layout.
        unsafe { conversion.copy(&side, &self.side()) };
        Ok(())
    }

    /// The value at `index`, whatever the dtype. For a dtype of several lanes, the index ends
    /// with one more number: the lane. To read many values, use a [view](Self::read).
    ///
    /// # Errors
    /// If the index is wrong, or the dtype is no number.
    pub fn scalar(&self, index: &[usize]) -> Result<Scalar> {
        let (side, lane) = self.locate(index)?;
        let _borrow = self.borrow(Access::Read)?;
        let mut raw = [0; 16];
        for (byte, (at, width)) in raw.iter_mut().zip(side.lane_bytes(lane)) {
            // SAFETY: the lane exists and is borrowed.
            *byte = unsafe { at.read(width) };
        }
        let value = Scalar::decode(u128::from_le_bytes(raw), self.dtype);
        value.ok_or_else(|| error!(DType, "expected a dtype of numbers, got {}", self.dtype))
    }

    /// Stores `value`, [cast](Self::cast) to the dtype, at an index as for
    /// [`scalar`](Self::scalar).
    ///
    /// # Errors
    /// If the index is wrong, the cast is impossible, or the tensor cannot be written.
    pub fn set_scalar(&self, index: &[usize], value: impl Into<Scalar>) -> Result<()> {
        let (side, lane) = self.locate(index)?;
        let value = value.into();
        let Some(raw) = value.encode(self.dtype, false) else {
            bail!(DType, "cannot store {value:?} in a tensor of {}", self.dtype);
        };
        let _borrow = self.borrow(Access::Write)?;
        for (byte, (at, width)) in raw.to_le_bytes().into_iter().zip(side.lane_bytes(lane)) {
            // SAFETY: the lane exists and is borrowed for writing. A padded value owns its byte.
            unsafe { at.write(if side.is_packed() { width } else { 8 }, byte) };
        }
        Ok(())
    }

    /// The one element that `index` names, and the lane.
    fn locate(&self, index: &[usize]) -> Result<(Side<'_>, usize)> {
        let lanes = Some(usize::from(self.dtype.lanes())).filter(|&lanes| lanes > 1);
        let wanted = self.ndim() + usize::from(lanes.is_some());
        if index.len() != wanted {
            bail!(Index, "expected an index of {wanted} numbers for {self}, got {index:?}");
        }
        if index.iter().zip(self.shape().iter().chain(&lanes)).any(|(at, len)| at >= len) {
            bail!(Index, "index {index:?} is out of range for {self}");
        }
        let offset = index.iter().zip(self.strides()).map(|(&at, step)| at as isize * step).sum();
        let element = Side { offset, shape: &[], strides: &[], ..self.side() };
        Ok((element, index.get(self.ndim()).copied().unwrap_or(0)))
    }

    #[inline]
    pub(crate) fn side(&self) -> Side<'_> {
        let data = self.data_ptr();
        let (shape, strides) = self.axes();
        Side { data, offset: 0, dtype: self.dtype, packing: self.packing, shape, strides }
    }

    /// Fresh memory for a copy of this tensor.
    ///
    /// # Safety
    /// Every element must be copied into before the tensor is read or handed out.
    #[inline]
    unsafe fn allocate_destination(
        &self,
        shape: &[usize],
        dtype: DType,
        packing: Packing,
    ) -> Result<Self> {
        let zeroed = Conversion::needs_zeroed_destination(self.dtype, dtype);
        let fill = if zeroed { Fill::Zeros } else { Fill::Uninit };
        // SAFETY: bits that belong to no element are zero, and the caller sets the rest.
        unsafe { Self::allocate(shape, dtype, packing, fill) }
    }

    #[inline]
    pub(crate) fn converted(&self, dtype: DType, packing: Packing, mode: Mode) -> Result<Self> {
        self.converted_or(dtype, packing, mode, &|value| loss(value, dtype))
    }

    /// A copy in fresh memory. `refuse` makes the error for a value that a checked cast has lost.
    pub(crate) fn converted_or(
        &self,
        dtype: DType,
        packing: Packing,
        mode: Mode,
        refuse: &dyn Fn(Scalar) -> Error,
    ) -> Result<Self> {
        let conversion = Conversion::new(self.dtype, dtype, mode)?;
        let shape = self.shape_as(dtype)?;
        let _borrow = self.borrow(Access::Read)?;
        // SAFETY: the source is borrowed. Nothing else reaches the result, and the copy fills it.
        unsafe {
            let result = self.allocate_destination(&shape, dtype, packing)?;
            match conversion.copy(&result.side(), &self.side()) {
                None => Ok(result),
                Some(lost) => Err(refuse(lost)),
            }
        }
    }

    /// Sets every element from `source`. A checked cast that fails has still written every element.
    pub(crate) fn assign(&self, source: &Self, mode: Mode) -> Result<()> {
        let conversion = Conversion::new(source.dtype, self.dtype, mode)?;
        let fits = |a: &Self, b: &Self| a.shape_as(b.dtype).is_ok_and(|shape| *shape == *b.shape());
        if !fits(source, self) && !fits(self, source) {
            bail!(Shape, "cannot copy {source} into {self}: their shapes must be equal");
        }
        expect_host(&self.descriptor())?;
        self.writability.permit(Access::Write)?;
        if self.overlaps(source) {
            return self.assign(&source.copy()?, mode);
        }
        let _read = source.borrow(Access::Read)?;
        let _write = self.borrow(Access::Write)?;
        // SAFETY: both are borrowed, which also proves that they are disjoint.
        let lost = unsafe { conversion.copy(&self.side(), &source.side()) };
        lost.map_or(Ok(()), |value| Err(loss(value, self.dtype)))
    }

    /// The shape that holds the same values in elements of `dtype`.
    #[inline]
    pub(crate) fn shape_as(&self, dtype: DType) -> Result<Cow<'_, [usize]>> {
        if dtype.lanes() == self.dtype.lanes() {
            return Ok(Cow::Borrowed(self.shape()));
        }
        let (&last, outer) = self.shape().split_last().unwrap_or((&1, &[]));
        let lanes = usize::from(dtype.lanes());
        match last.checked_mul(self.dtype.lanes().into()) {
            Some(values) if values.is_multiple_of(lanes) => {
                Ok(Cow::Owned([outer, &[values / lanes]].concat()))
            }
            _ => bail!(Shape, "the last axis of {self} does not fill whole elements of {dtype}"),
        }
    }
}

#[cold]
fn loss(value: Scalar, dtype: DType) -> Error {
    let lane = dtype.lane();
    let result = value.encode(lane, false).and_then(|raw| Scalar::decode(raw, lane));
    error!(
        Argument,
        "{value} does not fit in {dtype}, where it would be {}; choose a wider dtype, or saturate \
         the cast (saturate=True in Python) to take the nearest value",
        result.unwrap_or(value)
    )
}
