//! Strided copies.

/// Copies a strided tensor into zeroed, row-major memory. `bits` are the widths of an
/// element in `dst` and in `src`.
///
/// # Safety
/// Both sides must be valid for the layout, and must not overlap.
pub(crate) unsafe fn gather(
    dst: *mut u8,
    src: *const u8,
    shape: &[usize],
    strides: &[isize],
    (dst_bits, src_bits): (usize, usize),
) {
    for index in 0..shape.iter().product() {
        let (mut rest, mut offset) = (index, 0);
        for (&length, &stride) in shape.iter().zip(strides).rev() {
            offset += (rest % length) as isize * stride;
            rest /= length;
        }
        let (from, to) = (offset * src_bits as isize, index * dst_bits);
        // SAFETY: the caller's promise.
        unsafe {
            if dst_bits % 8 == 0 && src_bits % 8 == 0 {
                dst.add(to / 8).copy_from_nonoverlapping(src.offset(from / 8), src_bits / 8);
                continue;
            }
            for bit in 0..dst_bits.min(src_bits) {
                let (from, to) = (from + bit as isize, to + bit);
                *dst.add(to / 8) |= (*src.offset(from >> 3) >> (from & 7) & 1) << (to % 8);
            }
        }
    }
}
