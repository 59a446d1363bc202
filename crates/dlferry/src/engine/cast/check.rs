//! Finds the values that a checked cast would lose, while the cast has them in the cache.
//!
//! [`Scalar::survives`] has the rule, but takes one value at a time. So each piece of a cast is
//! first screened in a vector loop, which looks at the raw bits and catches every value that could
//! be lost. Only a piece in which something is caught is read value by value.

use std::sync::OnceLock;

use crate::dtype::{DType, FloatFormat, Specials};
use crate::engine::Level;
use crate::engine::simd::screen::Screen;
use crate::number::{Scalar, float_format, integer_range, ones, real_part};

/// The check of one cast, which all of its threads share.
pub struct Check {
    pub from: DType,
    to: DType,
    /// `None` for the rare pairs of dtypes whose losses are not one range of bits.
    pub screen: Option<Screen>,
    /// A value that has been lost, once there is one.
    pub lost: OnceLock<Scalar>,
}

/// Which values of a source may be lost.
enum Suspects {
    None,
    Within(Screen),
    Any,
}

impl Check {
    /// The check between lane types that `check_cast` accepts. `None` if every value survives.
    pub fn new(from: DType, to: DType) -> Option<Self> {
        let source = real_part(from);
        let suspects = match float_format(source) {
            Some(format) => suspect_floats(format, real_part(to)),
            None => suspect_integers(source, real_part(to)),
        };
        let screen = match suspects {
            Suspects::None => return None,
            Suspects::Within(screen) => Some(screen),
            Suspects::Any => None,
        };
        Some(Self { from, to, screen, lost: OnceLock::new() })
    }

    /// Looks for a loss among contiguous items of the source.
    pub fn inspect(&self, items: &[u8], level: Level) {
        let size = real_part(self.from).itemsize();
        let is_caught = |screen: Screen| {
            level.call_without_avx512(
                #[inline(always)]
                || screen.catches(items, size),
            )
        };
        if self.lost.get().is_some() || !self.screen.is_none_or(is_caught) {
            return;
        }
        // Integers that are too large for a float's precision are often exact all the same, as
        // 24-bit samples in 32 bits are. They get a quicker way than the general one below.
        if let (Some(format), DType::INT32) = (float_format(self.to), self.from)
            && format.max() > f64::from(u32::MAX)
            && level.call_without_avx512(
                #[inline(always)]
                || have_precision(items, format.mantissa + 1),
            )
            && !format.is_scale()
        {
            return;
        }
        let items = items.chunks_exact(self.from.itemsize());
        let mut values = items.filter_map(|item| Scalar::decode_bytes(item, self.from));
        if let Some(value) = values.find(|value| !value.survives(self.to)) {
            self.lost.get_or_init(|| value);
        }
    }
}

/// Whether each `i32` in `items` has at most `precision` significant bits.
#[inline(always)]
fn have_precision(items: &[u8], precision: u32) -> bool {
    let magnitudes = items.as_chunks().0.iter().map(|it| i32::from_le_bytes(*it).unsigned_abs());
    // `x | -x` has every bit set from the lowest bit of `x` upwards.
    let excess = magnitudes.map(|x| x.unbounded_shr(precision) & (x | x.wrapping_neg()));
    excess.fold(0, |all, bits| all | bits) == 0
}

/// The numbers whose bits, less those that are not kept, lie from `first` up to `last`.
fn between(keep: u64, first: u64, last: u64) -> Suspects {
    Suspects::Within(Screen { keep, first, span: last.wrapping_sub(first) })
}

/// The suspects in a source of integers or `bool`.
fn suspect_integers(from: DType, to: DType) -> Suspects {
    let (least, most) = match float_format(to) {
        Some(format) if format.is_scale() => return Suspects::Any,
        // These are integers that the format holds with no gap between them.
        Some(format) => {
            let most = ones((format.mantissa + 1).min(format.max().log2() as u32));
            (-1 - most as i128, most)
        }
        None => integer_range(to),
    };
    let (own_least, own_most) = integer_range(from);
    if own_least >= least && own_most <= most {
        Suspects::None
    } else if (8..=64).contains(&from.bits()) {
        // The bits wrap round from the largest value to the least.
        between(u64::MAX, most.min(own_most) as u64 + 1, (least.max(own_least) - 1) as u64)
    } else {
        Suspects::Any
    }
}

fn suspect_floats(from: FloatFormat, to: DType) -> Suspects {
    let magnitude = from.sign_bit() - 1;
    // The least code whose value is above `limit`, or else the first that is not finite.
    let first_above = |limit: f64| {
        let nearest = from.encode(limit, true);
        nearest + u64::from(from.decode(nearest) <= limit)
    };
    // In these formats, the largest magnitudes are followed by all the codes that are not finite.
    let is_ordered = matches!(from.specials, Specials::Ieee | Specials::NanAllOnes);
    match float_format(to) {
        None if to.is_bool() => Suspects::None,
        Some(to) if to.is_scale() => Suspects::Any,
        Some(to) if to.specials != Specials::Finite => {
            let loses_infinity = from.specials == Specials::Ieee && to.specials != Specials::Ieee;
            let first = first_above(to.max());
            let last = from.max_code() + u64::from(loses_infinity);
            if first <= last { between(magnitude, first, last) } else { Suspects::None }
        }
        _ if !is_ordered || from.is_scale() => Suspects::Any,
        Some(to) => between(magnitude, first_above(to.max()), magnitude),
        None => {
            // For an unsigned target the sign is kept, which makes every negative code suspect.
            let keep = if to.is_signed_integer() { magnitude } else { 2 * magnitude + 1 };
            between(keep, first_above((integer_range(to).1 as f64).next_down()), keep)
        }
    }
}
