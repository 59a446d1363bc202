//! Imports managed tensors whose fields hold anything, and takes any views of them.
//!
//! Exact arithmetic decides what must be refused and what must be taken. A tensor that lies in
//! real memory is read as well, and no view of it may reach an element that it does not.

#![no_main]

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ptr::{NonNull, null_mut};

use dlferry::sys::*;
use dlferry::{DType, LegacyManagedTensor, ManagedTensor, Packing, Tensor};
use dlferry_fuzz::{for_each_index, noise, offset, same_bits};
use libfuzzer_sys::arbitrary::{Result, Unstructured};

const MEMORY: usize = 1024;
const MOST_READ: usize = 512;

thread_local!(static DELETIONS: Cell<u32> = const { Cell::new(0) });

extern "C" fn count_deletion<M>(_: *mut M) {
    DELETIONS.set(DELETIONS.get() + 1);
}

/// Mostly small, and otherwise near a power of two or anything at all.
fn number(input: &mut Unstructured<'_>) -> Result<i64> {
    Ok(match input.int_in_range(0..=15)? {
        0..10 => input.int_in_range(0..=6)?,
        10..13 => input.int_in_range(-64..=64)?,
        13 => (1i64 << input.int_in_range(0..=63)?).wrapping_add(input.int_in_range(-1..=1)?),
        14 => (-1i64 << input.int_in_range(0..=63)?).wrapping_add(input.int_in_range(-1..=1)?),
        _ => input.arbitrary()?,
    })
}

fn numbers(input: &mut Unstructured<'_>, count: usize) -> Result<Vec<i64>> {
    (0..count).map(|_| number(input)).collect()
}

fn dtype(input: &mut Unstructured<'_>) -> Result<DLDataType> {
    if input.ratio(3, 4)? {
        return Ok((*input.choose(DType::ALL)?).into());
    }
    let (code, bits) = input.arbitrary()?;
    Ok(DLDataType { code: DLDataTypeCode(code), bits, lanes: number(input)? as u16 })
}

/// The number of elements, and the bytes that they reach from the first. `None` if a length is
/// negative or a number is absurd.
fn reach(shape: &[i64], strides: Option<&[i64]>, bits: i128) -> Option<(i128, [i128; 2])> {
    let mut count = 1i128;
    let mut low = 0i128;
    let mut high = 1i128;
    if shape.iter().any(|length| *length < 0) {
        return None;
    } else if shape.contains(&0) {
        return Some((0, [0, 0]));
    }
    for (axis, &length) in shape.iter().enumerate().rev() {
        let stride = strides.map_or(count, |strides| strides[axis].into());
        let side = if stride < 0 { &mut low } else { &mut high };
        *side = side.checked_add(stride.checked_mul(i128::from(length) - 1)?)?;
        count = count.checked_mul(length.into())?;
    }
    let low = low.checked_mul(bits)?;
    let high = high.checked_mul(bits)?.checked_add(7)?;
    Some((count, [low.div_euclid(8), high / 8]))
}

fn item_bits(dtype: DLDataType, padded: bool) -> usize {
    (usize::from(dtype.bits) * usize::from(dtype.lanes)).next_multiple_of(if padded {
        8
    } else {
        1
    })
}

/// The first bit of each element in `memory`.
fn elements(tensor: &Tensor, memory: &[u8]) -> Vec<usize> {
    let bits = item_bits(tensor.dtype().into(), tensor.packing() == Packing::Padded) as isize;
    let first = tensor.data_ptr().addr().wrapping_sub(memory.as_ptr().addr()).wrapping_mul(8);
    let mut starts = Vec::new();
    if !tensor.is_empty() {
        for_each_index(tensor.shape(), |index| {
            starts.push(first.wrapping_add_signed(offset(index, tensor.strides()) * bits));
        });
    }
    starts
}

fn check_values(tensor: &Tensor, memory: &[u8]) {
    let bytes = tensor.to_bytes().unwrap();
    let width = item_bits(tensor.dtype().into(), false);
    for (position, start) in elements(tensor, memory).into_iter().enumerate() {
        assert!(same_bits((&bytes, position * width), (memory, start), width), "{tensor:?}");
    }
}

fn view(tensor: &Tensor, input: &mut Unstructured<'_>) -> Result<Option<Tensor>> {
    let sizes = |given: Vec<i64>| given.into_iter().map(|n| n as usize).collect::<Vec<_>>();
    let axis = number(input)? as usize;
    let rank = input.int_in_range(0..=8)?;
    Ok(match input.int_in_range(0..=6)? {
        0 => {
            let given = sizes(numbers(input, 3)?);
            tensor.slice_step(axis, given[0]..given[1], given[2])
        }
        1 => tensor.select(axis, number(input)? as usize),
        2 => tensor.flip(axis),
        3 => tensor.permute(sizes(numbers(input, tensor.ndim())?)),
        4 => tensor.broadcast(sizes(numbers(input, rank)?)),
        5 => tensor.reshape_view(numbers(input, rank)?),
        _ => {
            let strides: Vec<_> = numbers(input, rank)?.into_iter().map(|n| n as isize).collect();
            tensor.as_strided(sizes(numbers(input, rank)?), strides, axis)
        }
    }
    .ok())
}

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let mut memory = noise(MEMORY, 1);
    let ndim = if input.ratio(7, 8)? { input.int_in_range(0..=8)? } else { number(input)? as i32 };
    let rank = usize::try_from(ndim).ok().filter(|rank| *rank <= 64);
    let mut shape = numbers(input, rank.unwrap_or(0))?;
    let mut strides = input.ratio(3, 4)?.then_some(numbers(input, shape.len())?);
    let has_shape = input.ratio(31, 32)?;
    let mut tensor = DLTensor {
        data: match input.ratio(7, 8)? {
            true => memory.as_mut_ptr().wrapping_add(input.int_in_range(0..=MEMORY)?).cast(),
            false => std::ptr::without_provenance_mut(number(input)? as usize),
        },
        device: DLDevice { device_type: kDLCPU, device_id: 0 },
        ndim,
        dtype: dtype(input)?,
        shape: if has_shape { shape.as_mut_ptr() } else { null_mut() },
        strides: strides.as_mut().map_or(null_mut(), Vec::as_mut_ptr),
        byte_offset: number(input)? as u64,
    };
    let on_cpu = input.ratio(3, 4)?;
    if !on_cpu {
        let device_type = DLDeviceType(number(input)? as i32);
        let device_id = number(input)? as i32;
        tensor.device = DLDevice { device_type, device_id };
    }
    let is_legacy = input.ratio(1, 4)?;
    let flags = if is_legacy { 0 } else { number(input)? as u64 };
    let major = if is_legacy || input.ratio(31, 32)? { 1 } else { input.arbitrary()? };

    let mut legacy = DLManagedTensor {
        dl_tensor: tensor,
        manager_ctx: null_mut(),
        deleter: Some(count_deletion),
    };
    let mut versioned = DLManagedTensorVersioned {
        version: DLPackVersion { major, minor: input.arbitrary()? },
        manager_ctx: null_mut(),
        deleter: Some(count_deletion),
        flags,
        dl_tensor: tensor,
    };
    DELETIONS.set(0);
    // SAFETY: the structs outlive the result, which is read only if it lies within `memory`.
    let imported = unsafe {
        match is_legacy {
            true => Tensor::from_dlpack_legacy(LegacyManagedTensor::from_raw(NonNull::from(
                &mut legacy,
            ))),
            false => Tensor::from_dlpack(ManagedTensor::from_raw(NonNull::from(&mut versioned))),
        }
    };

    let bits = item_bits(tensor.dtype, flags & DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED != 0);
    let well_formed = major == 1
        && rank.is_some_and(|rank| rank == 0 || has_shape)
        && DType::try_from(tensor.dtype).is_ok();
    let reach = reach(&shape, strides.as_deref(), bits as i128).filter(|_| well_formed);
    let first = tensor.data.addr() as i128 + i128::from(tensor.byte_offset);
    let start = memory.as_ptr().addr() as i128;
    let is_real = reach.is_some_and(|(count, [low, high])| {
        on_cpu
            && tensor.data.addr() >= start as usize
            && (1..=MOST_READ as i128).contains(&count)
            && first + low >= start
            && first + high <= start + MEMORY as i128
    });
    match imported {
        Err(error) => assert!(!is_real, "refused a valid tensor: {error}"),
        Ok(mut current) => {
            let (count, [low, high]) = reach.expect("took an impossible tensor");
            assert_eq!(current.len() as i128, count);
            assert!(count.max(high - low) <= isize::MAX as i128);
            assert!(!on_cpu || count == 0 || (first + low > 0 && first + high <= u64::MAX.into()));
            assert!(current.shape().iter().map(|&length| length as i64).eq(shape.iter().copied()));
            let read_only = is_legacy || flags & DLPACK_FLAG_BITMASK_READ_ONLY != 0;

            let own: Option<BTreeSet<_>> = is_real.then(|| {
                assert_eq!(current.data_ptr().addr() as i128, first);
                let used = |(axis, given): (usize, &i64)| {
                    shape[axis] == 1 || current.strides()[axis] as i64 == *given
                };
                assert!(strides.iter().flatten().enumerate().all(used));
                elements(&current, &memory).into_iter().collect()
            });
            for _ in 0..4 {
                current =
                    Tensor::from_dlpack(current.into_dlpack()).expect("refused our own export");
                assert_eq!(current.is_read_only(), read_only);
                if let Some(own) = own.as_ref().filter(|_| current.len() <= MOST_READ) {
                    assert!(elements(&current, &memory).iter().all(|start| own.contains(start)));
                    check_values(&current, &memory);
                }
                current = view(&current, input)?.unwrap_or(current);
            }
            assert_eq!(DELETIONS.get(), 0);
        }
    }
    assert_eq!(DELETIONS.get(), 1);
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = run(&mut Unstructured::new(bytes));
});
