//! What a depth camera or a laser scanner makes of a scene: its view, its shadows, its noise and its holes.

use std::f64::consts::TAU;

use super::scene::{Scene, Setting};
use super::solid::Solid;
use super::{Draws, Waves};
use crate::cloud::Vector;

pub(super) const RAYS: usize = 40_000;

/// Angles are in radians, and lengths in metres.
pub(super) struct Sensor {
    pub(super) position: Vector,
    /// How far it moves while it scans.
    path: Vector,
    /// The middle of its view and half of that view's size: the azimuth, then the elevation.
    view: [[f64; 2]; 2],
    /// The rows of a laser scanner. A moving camera's rays fall anywhere.
    rings: Option<usize>,
    range: f64,
    /// The standard deviation of a range of 3 m.
    noise: f64,
    /// The least cosine between a ray and a surface's normal that gives a return.
    least_cosine: f64,
}

impl Sensor {
    /// Standing somewhere in the `scene`. A camera looks roughly at `target`.
    pub(super) fn place(scene: &Scene, target: Vector, is_laser: bool, draws: &mut Draws) -> Self {
        let mut stand = || {
            let [x, y] = scene.floor.map(|half| draws.between(-half, half));
            Vector::new(x, y, draws.between(1.1, 1.8))
        };
        // A camera is held a few steps from what it looks at.
        let misfit = |place: &Vector| ((place - target).norm() - 2.2).abs();
        let places = [(); 3].map(|()| stand());
        let position =
            places.into_iter().min_by(|a, b| misfit(a).total_cmp(&misfit(b))).expect("three places");
        if is_laser {
            let is_outside = scene.setting == Setting::Street;
            return Self {
                position: places[0],
                path: Vector::zeros(),
                view: [[0.0, TAU / 2.0], if is_outside { [-0.1, 0.35] } else { [0.0, 0.8] }],
                rings: Some(if is_outside { 32 } else { 64 } << draws.below(2)),
                range: 30.0,
                noise: draws.between(0.002, 0.012),
                least_cosine: 0.03,
            };
        }
        let sight = (target - position).normalize();
        let azimuth = sight.y.atan2(sight.x) + draws.between(-0.45, 0.45);
        let elevation = sight.z.asin().clamp(-0.7, 0.1) + draws.between(-0.2, 0.2);
        Self {
            position,
            path: draws.direction() * draws.between(0.0, 0.4),
            view: [[azimuth, draws.between(0.5, 0.85)], [elevation, draws.between(0.38, 0.55)]],
            rings: None,
            range: draws.between(3.0, 5.0),
            noise: draws.between(0.001, 0.009),
            least_cosine: draws.between(0.05, 0.3),
        }
    }

    fn ray(&self, index: usize, draws: &mut Draws) -> (Vector, Vector) {
        let shares = match self.rings {
            Some(rings) => [index as f64 / RAYS as f64, (index % rings) as f64 / rings as f64]
                .map(|share| 2.0 * share - 1.0),
            None => [(); 2].map(|()| draws.between(-1.0, 1.0)),
        };
        let [azimuth, elevation] =
            [0, 1].map(|axis| (self.view[axis][0] + self.view[axis][1] * shares[axis]).sin_cos());
        let direction = Vector::new(elevation.1 * azimuth.1, elevation.1 * azimuth.0, elevation.0);
        (self.position + self.path * draws.between(0.0, 1.0), direction)
    }

    /// Shows `visit` each return, in the scene's frame.
    pub(super) fn scan(&self, scene: &Scene, draws: &mut Draws, mut visit: impl FnMut(Vector)) {
        let is_in_range = |solid: &&Solid| (solid.centre - self.position).norm() < self.range + solid.reach;
        // A small dark or shiny thing may give no return.
        let solids: Vec<_> = scene
            .solids
            .iter()
            .filter(is_in_range)
            .map(|solid| (solid, solid.reach > 0.6 || draws.chance(0.95)))
            .collect();
        let is_camera = self.rings.is_none();
        // Fusing a camera's frames turns most of their noise into ripples, and leaves some drift.
        let [ripples, drift] = [[0.25, 0.008], [3.0, 0.02]].map(|[length, most]| {
            let height = if is_camera { draws.between(0.1, 1.0) * most } else { 0.0 };
            Waves::new(length, height, draws)
        });
        let (holes, hole_level) = (Waves::new(0.7, 1.0, draws), draws.between(0.8, 2.0));
        for index in 0..RAYS {
            let (origin, direction) = self.ray(index, draws);
            let hits =
                solids.iter().filter_map(|(solid, is_seen)| Some((solid.hit(origin, direction)?, *is_seen)));
            let Some(((range, normal), true)) = hits.min_by(|a, b| a.0.0.total_cmp(&b.0.0)) else { continue };
            let point = origin + direction * range;
            let is_lost =
                -normal.dot(&direction) < self.least_cosine || is_camera && holes.at(point).x > hole_level;
            if is_lost || !(0.4..self.range).contains(&range) {
                continue;
            }
            let growth = if is_camera { 0.3 + 0.7 * (range / 3.0).powi(2) } else { 1.0 };
            visit(
                point
                    + (direction * self.noise * draws.normal() + ripples.at(point)) * growth
                    + drift.at(point),
            );
        }
    }
}
