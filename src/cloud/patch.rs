//! Point-pair features (Deng, Birdal and Ilic 2018) of the points around a centre.

use super::{Cloud, Geometry, Vector};
use crate::random::Key;

/// ∠(n₀, d), ∠(nᵢ, d) and ∠(n₀, nᵢ) over π, and ‖d‖ over the radius, where d leads from the centre to point i.
pub(crate) const FEATURES: usize = 4;

/// One thread's scratch.
pub(crate) struct PatchMaker<'a> {
    cloud: &'a Cloud,
    geometry: &'a Geometry,
    /// Each neighbour's lot, and its place in the tree. The lowest lots make the patch.
    drawn: Vec<(u64, usize)>,
}

impl<'a> PatchMaker<'a> {
    pub(crate) fn new(cloud: &'a Cloud, geometry: &'a Geometry) -> Self {
        Self { cloud, geometry, drawn: Vec::with_capacity(2 * geometry.points) }
    }

    pub(crate) fn bytes(geometry: &Geometry) -> usize {
        2 * geometry.points * size_of::<(u64, usize)>()
    }

    /// Fills `features`, `[points, 4]`, with patch `index` of the shuffle `centres`. Centres repeat only
    /// once all are used. `neighbours` picks among too many; too few are repeated in turn.
    pub(crate) fn fill(&mut self, centres: Key, neighbours: Key, index: usize, features: &mut [f32]) {
        let (Cloud { tree, normals, centres: places }, points) = (self.cloud, self.geometry.points);
        let centre = places[centres.shuffled(index % places.len(), places.len())] as usize;
        let (origin, lots) = (tree.nodes()[centre].position, neighbours.with(index));

        let drawn = &mut self.drawn;
        drawn.clear();
        // Centres were chosen by their distances in f32.
        tree.within(origin, self.geometry.reach() * (1.0 + 1e-7), |place| {
            if drawn.len() == 2 * points {
                drawn.select_nth_unstable(points);
                drawn.truncate(points);
            }
            if place != centre {
                drawn.push((lots.with(tree.nodes()[place].id as usize).bits(), place));
            }
        });
        drawn.sort_unstable();
        drawn.truncate(points);

        let normal = |place: usize| Vector::from(normals[place].map(f64::from));
        for (features, &(_, place)) in features.chunks_exact_mut(FEATURES).zip(&*drawn) {
            let (offset, own, other) = (
                (tree.nodes()[place].position - origin) / self.geometry.radius,
                normal(centre),
                normal(place),
            );
            features.copy_from_slice(&[
                angle(own, offset),
                angle(other, offset),
                angle(own, other),
                offset.norm().min(1.0) as f32,
            ]);
        }
        let distinct = drawn.len() * FEATURES;
        for start in (distinct..features.len()).step_by(distinct) {
            features.copy_within(..distinct.min(features.len() - start), start);
        }
    }
}

/// Over π. Unlike an arc cosine, this is accurate near 0 and 1, and is 0 for a zero vector.
fn angle(a: Vector, b: Vector) -> f32 {
    (a.cross(&b).norm() as f32).atan2(a.dot(&b) as f32) / std::f32::consts::PI
}
