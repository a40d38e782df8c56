//! A first pass over a scan in constant memory, so that its cost is known before anything is loaded.

use super::thin::Grid;
use super::{Geometry, Vector};
use crate::error::{Error, Result};
use crate::formats::scan::{Facts, ScanFile};

/// The tree's indices are 32 bits.
const MAX_THINNED_POINTS: usize = 1_000_000_000;

#[derive(Clone, Debug)]
pub(crate) struct Survey {
    pub(crate) facts: Facts,
    /// No fewer than the points that thinning leaves, and a few percent more at most.
    pub(crate) thinned_bound: usize,
    /// The middle and the diagonal of a box around the bulk of the points, which strays do not move.
    pub(crate) centre: Vector,
    size: f64,
}

impl Survey {
    pub(crate) fn of(file: &ScanFile, voxel: f64) -> Result<Self> {
        let (mut grid, mut cells) = (Grid::new(voxel), DistinctCount::new());
        let mut sample = EvenSample::new();
        let facts = file.read(|point| {
            let position = Vector::from(point.position);
            cells.add(grid.cell(position));
            sample.add(position);
        })?;
        let thinned_bound = cells.upper_bound().min(facts.points);
        if thinned_bound > MAX_THINNED_POINTS {
            return Err(Error::file(
                &file.path,
                "over a billion points remain after thinning; raise data.voxel",
            ));
        }
        let (low, high) = sample.bulk();
        Ok(Self { facts, thinned_bound, centre: (low + high) / 2.0, size: (high - low).norm() })
    }

    /// What the normals of a station's points turn towards, and that in words. Most formats have no stations.
    pub(crate) fn sensor(&self, geometry: &Geometry, station: usize) -> (Vector, &'static str) {
        // A writer that knows no pose puts the station at the origin.
        let station = self.facts.stations.get(station).filter(|station| station.position != [0.0; 3]);
        match (geometry.sensor, station, self.facts.viewpoint) {
            (Some(sensor), ..) => (self.facts.read_in.metres(sensor).into(), "data.sensor"),
            (_, Some(station), _) => (station.position.into(), "each point's station"),
            (.., Some(viewpoint)) => (viewpoint.into(), "the file's viewpoint"),
            _ if self.centre.norm() <= 10.0 * self.size => (Vector::zeros(), "the origin"),
            // So far from its origin, a scan is in map coordinates.
            _ => (self.centre + Vector::z() * 100.0 * self.size, "the sky (+z)"),
        }
    }
}

/// Every so many points of a stream of any length.
pub(super) struct EvenSample {
    pub(super) points: Vec<Vector>,
    seen: usize,
    every: usize,
}

impl EvenSample {
    const MOST: usize = 1024;

    pub(super) fn new() -> Self {
        Self { points: Vec::with_capacity(Self::MOST), seen: 0, every: 1 }
    }

    pub(super) fn add(&mut self, point: Vector) {
        if self.seen.is_multiple_of(self.every) {
            self.points.push(point);
        }
        self.seen += 1;
        if self.points.len() == Self::MOST {
            let mut keep = false;
            self.points.retain(|_| {
                keep = !keep;
                keep
            });
            self.every *= 2;
        }
    }

    /// The 5th and the 95th percentile of each axis.
    pub(super) fn bulk(mut self) -> (Vector, Vector) {
        let (mut low, mut high, margin) = (Vector::zeros(), Vector::zeros(), self.points.len() / 20);
        for axis in 0..3 {
            self.points.sort_unstable_by(|a, b| a[axis].total_cmp(&b[axis]));
            (low[axis], high[axis]) =
                (self.points[margin][axis], self.points[self.points.len() - 1 - margin][axis]);
        }
        (low, high)
    }
}

/// HyperLogLog (Flajolet et al. 2007), with a standard error of 0.8%.
pub(super) struct DistinctCount(Vec<u8>);

impl DistinctCount {
    const BITS: u32 = 14;

    pub(super) fn new() -> Self {
        Self(vec![0; 1 << Self::BITS])
    }

    pub(super) fn add(&mut self, hash: u64) {
        let register = &mut self.0[(hash >> (64 - Self::BITS)) as usize];
        *register = (*register).max((hash << Self::BITS).leading_zeros() as u8 + 1);
    }

    /// Five standard errors above the estimate.
    pub(super) fn upper_bound(&self) -> usize {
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
