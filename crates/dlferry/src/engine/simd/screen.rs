//! Screens: tests of whether any of a run of numbers has its bits in a range.
//!
//! A checked cast screens its source. The cast mostly waits for memory, so a screen costs little if
//! it shares the cast's own loop, and about half as much again if it has a loop of its own.

use super::elementwise::{select_type, select_word};

/// The numbers for which `(bits & keep) - first` is at most `span`, wrapping at their own width.
#[derive(Clone, Copy)]
pub struct Screen {
    pub keep: u64,
    pub first: u64,
    pub span: u64,
}

impl Screen {
    /// Whether it catches any of the numbers in `bytes`, each of which takes `size` bytes. The loop
    /// only folds, since a branch would keep it from using vectors.
    #[inline(always)]
    pub fn catches(self, bytes: &[u8], size: usize) -> bool {
        select_word!(size, Word, {
            let numbers = bytes.as_chunks().0.iter().map(|it| Word::from_le_bytes(*it));
            let offsets = numbers.map(|x| (x & self.keep as Word).wrapping_sub(self.first as Word));
            offsets.fold(Word::MAX, Ord::min) <= self.span as Word
        })
    }
}
