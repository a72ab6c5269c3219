//! Seeded choices. The sequence is our own (SplitMix64), so no upgrade changes what a seed means.

use std::cell::Cell;
use std::ops::RangeInclusive;

pub struct Dice(Cell<u64>);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(seed.into())
    }

    /// Dice whose throws don't depend on how often these are thrown from now on.
    pub fn fork(&self) -> Self {
        Self::new(self.next())
    }

    fn next(&self) -> u64 {
        self.0.set(self.0.get().wrapping_add(0x9e37_79b9_7f4a_7c15));
        let mix = |it: u64, shift: u32, factor: u64| (it ^ (it >> shift)).wrapping_mul(factor);
        mix(mix(mix(self.0.get(), 30, 0xbf58_476d_1ce4_e5b9), 27, 0x94d0_49bb_1331_11eb), 31, 1)
    }

    pub fn below(&self, end: usize) -> usize {
        (self.next() % end as u64) as usize
    }

    pub fn within(&self, range: RangeInclusive<i64>) -> i64 {
        range.start() + self.below((range.end() - range.start() + 1) as usize) as i64
    }

    pub fn chance(&self, percent: usize) -> bool {
        self.below(100) < percent
    }

    pub fn pick<T: Clone>(&self, among: &[T]) -> T {
        among[self.below(among.len())].clone()
    }

    /// So many of `among`, in any order.
    pub fn some<T: Clone>(&self, count: RangeInclusive<i64>, among: &[T]) -> Vec<T> {
        let mut left = among.to_vec();
        let count = left.len().min(self.within(count) as usize);
        (0..count).map(|_| left.swap_remove(self.below(left.len()))).collect()
    }

    /// `text`, or else nothing.
    pub fn maybe(&self, percent: usize, text: impl Into<String>) -> String {
        if self.chance(percent) { text.into() } else { String::new() }
    }
}
