//! A first pass over a scan in constant memory, so that its cost is known before anything is loaded.

use super::thin::Grid;
use super::{Geometry, Vector};
use crate::error::{Error, Result};
use crate::formats::scan::{Facts, ScanFile};

/// The tree's indices are 32 bits.
const MOST_THINNED_POINTS: usize = 1_000_000_000;

#[derive(Clone, Debug)]
pub(crate) struct Survey {
    pub(crate) facts: Facts,
    /// No fewer than the points that thinning leaves, and a few percent more at most.
    pub(super) thinned_bound: usize,
    pub(super) has_normals: bool,
    low: Vector,
    high: Vector,
}

impl Survey {
    pub(crate) fn of(file: &ScanFile, voxel: f64) -> Result<Self> {
        let (mut grid, mut cells, mut has_normals) = (Grid::new(voxel), DistinctCount::new(), false);
        let (mut low, mut high) = (Vector::repeat(f64::INFINITY), Vector::repeat(f64::NEG_INFINITY));
        let facts = file.read(|point| {
            let position = Vector::from(point.position);
            (low, high) = (low.inf(&position), high.sup(&position));
            has_normals |= point.normal != [0.0; 3];
            cells.add(grid.cell(position));
        })?;
        let thinned_bound = cells.upper_bound().min(facts.points);
        if thinned_bound > MOST_THINNED_POINTS {
            return Err(Error::file(
                &file.path,
                "over a billion points remain after thinning; raise data.voxel",
            ));
        }
        Ok(Self { facts, thinned_bound, has_normals, low, high })
    }

    /// The step between the coordinates that the file can store, where the scan lies.
    pub(crate) fn precision(&self) -> f64 {
        self.facts.precision.at(self.low.amax().max(self.high.amax()))
    }

    /// What normals turn towards, and that in words.
    pub(crate) fn sensor(&self, geometry: &Geometry) -> (Vector, &'static str) {
        let (centre, size) = ((self.low + self.high) / 2.0, (self.high - self.low).norm());
        match (geometry.sensor, self.facts.viewpoint) {
            (Some(sensor), _) => (sensor.into(), "data.sensor"),
            (None, Some(viewpoint)) => (viewpoint.into(), "the file's viewpoint"),
            (None, None) if centre.norm() <= 10.0 * size => (Vector::zeros(), "the origin"),
            // So far from its origin, a scan is in map coordinates.
            (None, None) => (centre + Vector::z() * 100.0 * size, "the sky (+z)"),
        }
    }
}

/// HyperLogLog (Flajolet et al. 2007), with a standard error of 0.8%.
struct DistinctCount(Vec<u8>);

impl DistinctCount {
    const BITS: u32 = 14;

    fn new() -> Self {
        Self(vec![0; 1 << Self::BITS])
    }

    fn add(&mut self, hash: u64) {
        let register = &mut self.0[(hash >> (64 - Self::BITS)) as usize];
        *register = (*register).max((hash << Self::BITS).leading_zeros() as u8 + 1);
    }

    /// Five standard errors above the estimate.
    fn upper_bound(&self) -> usize {
        let registers = self.0.len() as f64;
        let raw =
            0.7213 * registers.powi(2) / self.0.iter().map(|&rank| (-f64::from(rank)).exp2()).sum::<f64>();
        let empty = self.0.iter().filter(|&&rank| rank == 0).count() as f64;
        let estimate =
            if raw < 2.5 * registers && empty > 0.0 { registers * (registers / empty).ln() } else { raw };
        (estimate * 1.04) as usize + 16
    }
}

#[cfg(test)]
mod tests {
    use super::DistinctCount;
    use crate::random::mix;

    #[test]
    fn the_bound_is_a_few_percent_above_the_count() {
        for count in [1, 100, 5_000, 41_000, 60_000, 1_000_000] {
            let mut distinct = DistinctCount::new();
            (0..2 * count).for_each(|index| distinct.add(mix((index % count) as u64)));
            let bound = distinct.upper_bound();
            assert!((count..count * 11 / 10 + 20).contains(&bound), "{bound} for {count}");
        }
    }
}
