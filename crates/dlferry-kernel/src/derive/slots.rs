//! Slopes against a few values that are known in advance, each in a slot of its own.

use super::{Kind, Slopes, Tracked};
use crate::Number;
use crate::unrolled::{MOST, unrolled};

/// `KIND` is a [`Kind`], which cannot be a constant parameter itself.
#[derive(Clone, Copy)]
pub struct Slots<N, const COUNT: usize, const KIND: u8>([N; COUNT]);

/// A number with its tangent.
pub type Dual<N> = Tracked<N, Slots<N, 1, { Kind::Tangent as u8 }>>;

impl<N: Number, const COUNT: usize, const KIND: u8> Slopes<N> for Slots<N, COUNT, KIND> {
    const KIND: Kind = [Kind::Tangent, Kind::Reductions, Kind::Elements][KIND as usize];
    const NONE: Self = Self([N::ABSENT; COUNT]);
    const COUNT: usize = {
        assert!(COUNT <= MOST);
        COUNT
    };
    type Lanes = [N::Lanes; COUNT];

    #[inline(always)]
    fn scaled(mut self, factor: N) -> Self {
        unrolled!(at in 0..Self::COUNT => self.0[at] = N::scaled(self.0[at], factor));
        self
    }

    #[inline(always)]
    fn plus(mut self, other: Self) -> Self {
        unrolled!(at in 0..Self::COUNT => self.0[at] += other.0[at]);
        self
    }

    #[inline(always)]
    fn slot(&self, slot: usize) -> N {
        self.0[slot]
    }

    #[inline(always)]
    fn only(slot: usize, slope: N) -> Self {
        let mut slopes = Self::NONE;
        unrolled!(at in 0..Self::COUNT => if at == slot { slopes.0[at] = slope });
        slopes
    }

    #[inline(always)]
    fn splat(self) -> Self::Lanes {
        let mut lanes = [N::splat(N::ABSENT); COUNT];
        unrolled!(at in 0..Self::COUNT => lanes[at] = N::splat(self.0[at]));
        lanes
    }

    #[inline(always)]
    fn lane(lanes: &Self::Lanes, lane: usize) -> Self {
        let mut slopes = Self::NONE;
        unrolled!(at in 0..Self::COUNT => slopes.0[at] = N::lane(&lanes[at], lane));
        slopes
    }

    #[inline(always)]
    fn set_lane(lanes: &mut Self::Lanes, lane: usize, slopes: Self) {
        unrolled!(at in 0..Self::COUNT => N::set_lane(&mut lanes[at], lane, slopes.0[at]));
    }
}
