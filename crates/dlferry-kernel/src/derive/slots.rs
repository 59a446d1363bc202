//! Slopes against a few values that are known in advance, each in a slot of its own.

use super::{Kind, Slopes, Tracked};
use crate::Number;
use crate::memory::{Chunk, Planes, Vectors};
use crate::row::Sum;
use crate::unrolled::unrolled;

/// `KIND` is a [`Kind`], which cannot be a constant parameter itself.
#[derive(Clone, Copy)]
pub struct Slots<N, const COUNT: usize, const KIND: u8>([N; COUNT]);

/// A number with its tangent.
pub type Dual<N> = Tracked<N, Slots<N, 1, { Kind::Tangent as u8 }>>;

// SAFETY: the slopes are numbers, which any bits make, and a slope of zero counts as absent.
#[allow(unsafe_code)]
unsafe impl<N: Number, const COUNT: usize, const KIND: u8> Slopes<N> for Slots<N, COUNT, KIND> {
    const KIND: Kind = [Kind::Tangent, Kind::Reductions, Kind::Elements][KIND as usize];
    const NONE: Self = Self([N::ABSENT; COUNT]);
    const COUNT: usize = COUNT;
    type Lanes = [N::Lanes; COUNT];
    /// The values, and then the tangents. Without tangents, the second half is not used.
    type Loaded = [N::Loaded; 2];

    #[inline(always)]
    unsafe fn load_lanes(planes: Planes, chunk: Chunk) -> Self::Loaded {
        // SAFETY: the planes hold the chunk's values, and after them its tangents.
        unsafe {
            let values = N::load_lanes(planes, chunk);
            if const { KIND != Kind::Tangent as u8 } {
                return [values; 2];
            }
            [values, N::load_lanes(Tracked::<N, Self>::tangent_planes(planes), chunk)]
        }
    }

    #[inline(always)]
    fn loaded_lane([values, tangents]: &Self::Loaded, lane: usize) -> Tracked<N, Self> {
        let mut number = Tracked::fixed(N::loaded_lane(values, lane));
        if const { KIND == Kind::Tangent as u8 } {
            number.slopes = Self::only(0, N::loaded_lane(tangents, lane));
        }
        number
    }

    #[inline(always)]
    fn scaled(mut self, factor: N) -> Self {
        unrolled!(AT in 0..COUNT => self.0[AT] = N::scaled(self.0[AT], factor));
        self
    }

    #[inline(always)]
    fn plus(mut self, other: Self) -> Self {
        unrolled!(AT in 0..COUNT => self.0[AT] += other.0[AT]);
        self
    }

    #[inline(always)]
    fn slot(&self, slot: usize) -> N {
        self.0[slot]
    }

    #[inline(always)]
    fn only(slot: usize, slope: N) -> Self {
        let mut slopes = Self::NONE;
        unrolled!(AT in 0..COUNT => if AT == slot { slopes.0[AT] = slope });
        slopes
    }

    #[cfg(not(dlferry_gpu))]
    #[inline(always)]
    unsafe fn added_chunk(
        mut totals: Self::Lanes,
        slopes: Self::Lanes,
        chunk: Chunk,
    ) -> Self::Lanes {
        // SAFETY: the processor has the chunk's vectors.
        unsafe {
            unrolled!(AT in 0..COUNT => totals[AT] = N::joined_chunk::<Sum>(totals[AT], slopes[AT], chunk))
        };
        totals
    }

    #[cfg(not(dlferry_gpu))]
    #[inline(always)]
    unsafe fn added_groups(mut lanes: Self::Lanes, vectors: Vectors) -> Self::Lanes {
        // SAFETY: the processor has the vectors.
        unsafe {
            unrolled!(AT in 0..COUNT => lanes[AT] = N::joined_groups::<Sum>(lanes[AT], vectors))
        };
        lanes
    }

    #[cfg(not(dlferry_gpu))]
    #[inline(always)]
    unsafe fn total(lanes: Self::Lanes, vectors: Vectors) -> Self {
        let mut slopes = Self::NONE;
        // SAFETY: the processor has the vectors.
        unsafe {
            unrolled!(AT in 0..COUNT => slopes.0[AT] = N::joined_lanes::<Sum>(lanes[AT], vectors))
        };
        slopes
    }

    /// The compiler cannot drop an exchange between threads, even of an absent slope. So the slots of the
    /// reductions that are yet to come are passed over here.
    #[cfg(dlferry_gpu)]
    #[inline(always)]
    fn added_across(mut self, group: Vectors) -> Self {
        let unused = group.reductions..super::MOST_REDUCTIONS;
        unrolled!(AT in 0..COUNT => if KIND != Kind::Reductions as u8 || !unused.contains(&AT) {
            self.0[AT] = N::joined_across::<Sum>(self.0[AT], group);
        });
        self
    }

    #[inline(always)]
    fn splat(self) -> Self::Lanes {
        let mut lanes = [N::splat(N::ABSENT); COUNT];
        unrolled!(AT in 0..COUNT => lanes[AT] = N::splat(self.0[AT]));
        lanes
    }

    #[inline(always)]
    fn lane(lanes: &Self::Lanes, lane: usize) -> Self {
        let mut slopes = Self::NONE;
        unrolled!(AT in 0..COUNT => slopes.0[AT] = N::lane(&lanes[AT], lane));
        slopes
    }

    #[inline(always)]
    fn set_lane(lanes: &mut Self::Lanes, lane: usize, slopes: Self) {
        unrolled!(AT in 0..COUNT => N::set_lane(&mut lanes[AT], lane, slopes.0[AT]));
    }
}
