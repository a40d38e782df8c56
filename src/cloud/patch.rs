//! Point-pair features (Deng, Birdal and Ilic 2018) of the points around a centre.

use super::view::View;
use super::{Cloud, Geometry, Vector};
use crate::random::Key;

/// ∠(n₀, d), ∠(nᵢ, d) and ∠(n₀, nᵢ) over π, and ‖d‖ over the radius, where d leads from the centre to point i.
pub(crate) const FEATURES: usize = 4;

/// One thread's scratch.
pub(crate) struct PatchMaker<'a> {
    cloud: &'a Cloud,
    keypoints: &'a Geometry,
    /// That of the patch in hand.
    geometry: Geometry,
    /// Each neighbour's lot, and its place in the tree. The lowest lots make the patch.
    drawn: Vec<(u64, usize)>,
}

impl<'a> PatchMaker<'a> {
    pub(crate) fn new(cloud: &'a Cloud, geometry: &'a Geometry) -> Self {
        Self {
            cloud,
            keypoints: geometry,
            geometry: *geometry,
            drawn: Vec::with_capacity(2 * geometry.points),
        }
    }

    pub(crate) fn bytes(geometry: &Geometry) -> usize {
        2 * geometry.points * size_of::<(u64, usize)>()
    }

    /// Fills `features`, `[points, 4]`, with patch `index` of the shuffle `centres`, in which a keypoint's patches follow
    /// each other. `neighbours` picks among too many; too few are repeated in turn.
    pub(crate) fn fill(&mut self, centres: Key, neighbours: Key, index: usize, features: &mut [f32]) {
        self.geometry = self.keypoints.of_patch(index);
        self.fill_plain(
            self.cloud.centre(centres, index / self.keypoints.radii()),
            neighbours.with(index),
            features,
        );
    }

    fn fill_plain(&mut self, centre: usize, lots: Key, features: &mut [f32]) {
        self.draw(centre, lots, None);
        self.describe(centre, lots, None, features);
    }

    /// As [`fill`](Self::fill), where patches `2i` and `2i + 1` are disturbed views of one place.
    pub(crate) fn fill_view(&mut self, centres: Key, neighbours: Key, index: usize, features: &mut [f32]) {
        let (place, lots) = (self.cloud.centre(centres, index / 2), neighbours.with(index));
        self.geometry = self.keypoints.of_patch(index / 2);
        let view = View::new(centres.with_name("view").with(index / 2), lots, self.geometry.radius);
        if !self.try_view(place, lots, &view, features) {
            self.fill_plain(place, lots.with(index / 2), features);
        }
    }

    /// A view of the point at `place` in the tree, in one of two scans that have shadows of their own. The other
    /// scan's view has the same `shared` key.
    pub(crate) fn fill_seen(&mut self, place: usize, shared: Key, lots: Key, features: &mut [f32]) {
        if !self.try_view(place, lots, &View::new(shared, lots, self.geometry.radius).uncut(), features) {
            self.fill_plain(place, lots, features);
        }
    }

    /// Whether the `view` sees enough to be a patch.
    fn try_view(&mut self, place: usize, lots: Key, view: &View, features: &mut [f32]) -> bool {
        let mut moved = (u64::MAX, place);
        self.cloud.tree.within(self.cloud.position(place), view.wander, |other| {
            moved = moved.min((
                lots.with_name("centre").with(self.cloud.tree.nodes()[other].id as usize).bits(),
                other,
            ));
        });
        self.draw(moved.1, lots, Some(view));
        let is_enough = self.drawn.len() >= super::FEWEST_NEIGHBOURS;
        if is_enough {
            self.describe(moved.1, lots, Some(view), features);
        }
        is_enough
    }

    fn draw(&mut self, centre: usize, lots: Key, view: Option<&View>) {
        let (tree, points, origin, drawn) =
            (&self.cloud.tree, self.geometry.points, self.cloud.position(centre), &mut self.drawn);
        drawn.clear();
        // No lot above this can still be among the lowest.
        let mut highest = u64::MAX;
        // Centres were chosen by their distances in f32.
        tree.within(origin, view.map_or(self.geometry.reach() * (1.0 + 1e-7), View::reach), |place| {
            if drawn.len() == 2 * points {
                highest = drawn.select_nth_unstable(points).1.0;
                drawn.truncate(points);
            }
            let node = &tree.nodes()[place];
            let lot = lots.with(node.id as usize).bits();
            if lot <= highest && place != centre && view.is_none_or(|view| view.sees(node.position - origin))
            {
                drawn.push((lot, place));
            }
        });
        drawn.sort_unstable();
        drawn.truncate(points);
    }

    fn describe(&self, centre: usize, lots: Key, view: Option<&View>, features: &mut [f32]) {
        let (Self { cloud, geometry, drawn, .. }, origin) = (self, self.cloud.position(centre));
        let mut own = cloud.normal(centre);
        if geometry.smoothing > 0.0 {
            let reach = geometry.smoothing * view.map_or(geometry.reach(), |view| view.radius);
            cloud.tree.within(origin, reach, |place| {
                let offset = cloud.position(place) - origin;
                if view.is_none_or(|view| view.sees(offset)) {
                    own += cloud.normal(place) * (1.0 - offset.norm_squared() / (reach * reach));
                }
            });
        }
        let own = view.map_or(own, |view| view.axis(own, lots));
        for (features, &(_, place)) in features.chunks_exact_mut(FEATURES).zip(drawn) {
            let (offset, other) = (cloud.position(place) - origin, cloud.normal(place));
            let (offset, other) = view.map_or((offset / geometry.radius, other), |view| {
                view.point(offset, other, lots.with(!(cloud.tree.nodes()[place].id as usize)))
            });
            features.copy_from_slice(&[
                angle(own, offset),
                angle(other, offset),
                angle(own, other),
                offset.norm().min(1.0) as f32,
            ]);
        }
        // A keypoint's smallest patch may be empty, and is then all zeros.
        let distinct = drawn.len().max(1) * FEATURES;
        for start in (distinct..features.len()).step_by(distinct) {
            features.copy_within(..distinct.min(features.len() - start), start);
        }
    }
}

/// Over π. Unlike an arc cosine, this is accurate near 0 and 1, and is 0 for a zero vector.
fn angle(a: Vector, b: Vector) -> f32 {
    (a.cross(&b).norm() as f32).atan2(a.dot(&b) as f32) / std::f32::consts::PI
}
