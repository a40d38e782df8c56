//! Whether one scan lies in space that another's sensor saw through. Two walls and a floor fit many corners of a
//! room, but at a wrong corner the furniture stands in the open.

use super::align::{Pose, moved};
use super::{Cloud, Vector};
use crate::size::FLOAT;

/// Directions from a sensor fall on the faces of a cube, each of so many cells a side: under a degree each.
const SIDE: usize = 128;
const CELLS: usize = 6 * SIDE * SIDE;
const PROBES: usize = 2_000;
/// The peak of [`blocking`].
pub(crate) const BYTES: usize = CELLS * FLOAT;

fn cell(direction: Vector) -> usize {
    let axis = direction.iamax();
    let face = 2 * axis + usize::from(direction[axis] < 0.0);
    let [row, column] = [1, 2].map(|step| {
        let share = (direction[(axis + step) % 3] / direction[axis].abs() + 1.0) / 2.0;
        ((share * SIDE as f64) as usize).min(SIDE - 1)
    });
    (face * SIDE + row) * SIDE + column
}

/// Of the points of one scan that the other's sensor should have seen, the share that lies in front of what it did
/// see, by more than `tolerance`. It is the larger of the two ways round.
pub(crate) fn blocking([source, target]: [&Cloud; 2], pose: &Pose, tolerance: f64) -> f64 {
    one_way(source, target, pose, tolerance).max(one_way(
        target,
        source,
        &pose.inverse(),
        tolerance / pose.scaling(),
    ))
}

fn one_way(source: &Cloud, target: &Cloud, pose: &Pose, tolerance: f64) -> f64 {
    let mut ranges = vec![f32::INFINITY; CELLS];
    for node in target.tree.nodes() {
        let ray = node.position - target.sensor;
        let nearest = &mut ranges[cell(ray)];
        *nearest = nearest.min(ray.norm() as f32);
    }
    let (mut in_front, mut on_surface) = (0u32, 0u32);
    for point in source.spread(PROBES).map(|point| moved(pose, point)) {
        let ray = point - target.sensor;
        let lead = f64::from(ranges[cell(ray)]) - ray.norm();
        if lead.abs() < tolerance {
            on_surface += 1;
        } else if lead.is_finite() && lead > 0.0 && target.tree.closest(point, tolerance).is_none() {
            in_front += 1;
        }
    }
    f64::from(in_front) / f64::from((in_front + on_surface).max(1))
}
