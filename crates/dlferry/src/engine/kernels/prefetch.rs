//! Fetches the next tile's source while the current tile is worked on.
//!
//! A tile's runs are too short for the hardware prefetcher to see the pattern.

/// The size of a cache line.
pub(in crate::engine) const LINE: usize = 64;
/// The lines that are fetched together.
pub(in crate::engine) const GROUP: usize = 4;

/// Lines to fetch, at a pace set by the work done meanwhile.
pub(in crate::engine) struct Ahead<'a> {
    base: *const u8,
    groups: std::slice::Iter<'a, [isize; GROUP]>,
    /// The bytes of work from one group to the next, and those done since the last.
    interval: usize,
    done: usize,
}

impl<'a> Ahead<'a> {
    /// Spreads the lines at `groups` after `base` over `work` bytes.
    pub fn new(base: *const u8, groups: &'a [[isize; GROUP]], work: usize) -> Self {
        let interval = work.checked_div(groups.len()).unwrap_or(usize::MAX);
        Self { base, groups: groups.iter(), interval, done: 0 }
    }

    /// Fetches the share of `work` bytes.
    #[inline(always)]
    pub fn fetch(&mut self, work: usize) {
        self.done += work;
        while self.done >= self.interval {
            self.done -= self.interval;
            match self.groups.next() {
                Some(&group) => {
                    group.iter().for_each(|&line| prefetch(self.base.wrapping_offset(line)))
                }
                None => self.interval = usize::MAX,
            }
        }
    }
}

/// Asks for the cache line at any address, valid or not.
#[inline(always)]
pub(in crate::engine) fn prefetch(_address: *const u8) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    super::x86::blocks::prefetch(_address);
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    super::neon::prefetch(_address);
}
