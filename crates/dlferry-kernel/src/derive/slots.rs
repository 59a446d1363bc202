//! Slopes against a few values that are known in advance, each in a slot of its own.

use super::{Kind, Slopes, Tracked};
use crate::Number;
use crate::memory::Vectors;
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

    #[inline(always)]
    fn lanes_of(tangents: N::Lanes) -> Self::Lanes {
        [tangents; COUNT]
    }

    #[inline(always)]
    fn added_lanes(mut a: Self::Lanes, b: Self::Lanes) -> Self::Lanes {
        unrolled!(AT in 0..COUNT => a[AT] = N::joined_pairs::<Sum>(a[AT], b[AT]));
        a
    }

    #[inline(always)]
    fn total(lanes: Self::Lanes, vectors: Vectors) -> Self {
        let mut slopes = Self::NONE;
        unrolled!(AT in 0..COUNT => slopes.0[AT] = N::joined_lanes::<Sum>(lanes[AT], vectors));
        slopes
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
