//! Keyed randomness: a draw depends on what it is for, never on what was drawn before.
//!
//! A replayed chunk, another thread or another process therefore sees the same numbers. Changing
//! anything here changes every seeded run.

#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Weights = 1,
    EpochOrder = 2,
    Keypoints = 3,
    Neighbours = 4,
    Synthetic = 5,
    Squares = 6,
    Dropout = 7,
    Noise = 8,
    Triples = 9,
    Crops = 10,
    Scenes = 11,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Key(u64);

pub(crate) const MIX_INCREMENT: u64 = 0x9e37_79b9_7f4a_7c15;
pub(crate) const MIX_FACTORS: [u64; 2] = [0xbf58_476d_1ce4_e5b9, 0x94d0_49bb_1331_11eb];

/// SplitMix64's output function.
pub(crate) fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(MIX_INCREMENT);
    let value = (value ^ (value >> 30)).wrapping_mul(MIX_FACTORS[0]);
    let value = (value ^ (value >> 27)).wrapping_mul(MIX_FACTORS[1]);
    value ^ (value >> 31)
}

impl Key {
    pub(crate) fn new(seed: u64, purpose: Purpose) -> Self {
        Self(mix(seed)).with(purpose as usize)
    }

    pub(crate) fn with(self, index: usize) -> Self {
        Self(mix(self.0 ^ index as u64))
    }

    pub(crate) fn with_name(self, name: &str) -> Self {
        name.bytes().fold(self, |key, byte| key.with(byte.into()))
    }

    pub(crate) fn bits(self) -> u64 {
        self.0
    }

    /// Uniform in `0..1`.
    pub(crate) fn unit(self) -> f32 {
        (self.0 >> 40) as f32 / (1 << 24) as f32
    }

    /// Standard normal, by Box and Muller's method.
    pub(crate) fn normal(self) -> f32 {
        (-2.0 * (1.0 - self.unit()).ln()).sqrt() * (std::f32::consts::TAU * self.with(0).unit()).cos()
    }

    /// Uniform in `0..count`.
    pub(crate) fn below(self, count: usize) -> usize {
        ((u128::from(self.0) * count as u128) >> 64) as usize
    }

    /// Entry `index` of a shuffle of `0..len`, without storing the shuffle: a Feistel network over the
    /// next power of four, applied until it lands in range.
    pub(crate) fn shuffled(self, index: usize, len: usize) -> usize {
        assert!(index < len, "index {index} of a shuffle of {len}");
        let half = len.next_power_of_two().ilog2().div_ceil(2).max(2);
        let mask = (1 << half) - 1;
        let mut value = index;
        loop {
            let (mut left, mut right) = (value >> half, value & mask);
            for round in 0..6 {
                (left, right) = (right, left ^ (self.with(round).with(right).0 as usize & mask));
            }
            value = left << half | right;
            if value < len {
                return value;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_shuffle_holds_every_index_once(seed: u64, len in 1..300usize) {
            let key = Key::new(seed, Purpose::EpochOrder);
            let mut seen: Vec<_> = (0..len).map(|index| key.shuffled(index, len)).collect();
            seen.sort_unstable();
            prop_assert_eq!(seen, (0..len).collect::<Vec<_>>());
        }
    }

    #[test]
    fn every_index_comes_first_about_as_often() {
        let mut firsts = [0; 5];
        (0..5000).for_each(|seed| firsts[Key::new(seed, Purpose::EpochOrder).shuffled(0, 5)] += 1);
        assert!(firsts.iter().all(|count| (880..1120).contains(count)), "{firsts:?}");
    }

    #[test]
    fn mix_is_splitmix64() {
        assert_eq!(mix(0), 0xe220_a839_7b1d_cdaf);
    }
}
