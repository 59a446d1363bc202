//! Fetches the next tile's source while the current tile is worked on.
//!
//! A tile's runs are too short for the hardware prefetcher to see the pattern.

/// The size of a cache line.
pub const LINE: usize = 64;
/// The lines that are fetched together.
pub const GROUP: usize = 4;

/// Lines to fetch, at a pace set by the work done meanwhile.
pub struct Ahead<'a> {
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
                Some(&group) => group
                    .iter()
                    .for_each(|&line| super::prefetch_line(self.base.wrapping_offset(line))),
                None => self.interval = usize::MAX,
            }
        }
    }
}
