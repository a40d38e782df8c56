//! Scans drawn on top of each other, each in its own colour.

use nalgebra::{Matrix3, Vector2};
use plotters::style::{RGBColor, WHITE};

use crate::cloud::align::{self, Pose};
use crate::cloud::{Cloud, Vector};
use crate::render::picture::{Frame, Panels, Raster};
use crate::render::plot::PALETTE;
use crate::render::scale::Scale;

const SIDE: usize = 480;
const DRAWN_POINTS: usize = 30_000;

pub(super) fn drawing_bytes() -> usize {
    Frame { panels: [1, 2], raster: [SIDE; 2], side: SIDE, legend_entries: 2 }.bytes()
}

/// Looks at the middle of some points, along the direction in which they spread least.
pub(in crate::tasks) struct View {
    centre: Vector,
    axes: Matrix3<f64>,
}

impl View {
    pub(in crate::tasks) fn of(points: impl Iterator<Item = Vector> + Clone) -> Self {
        let centre = points.clone().sum::<Vector>() / points.clone().count() as f64;
        let scatter: Matrix3<f64> = points.map(|point| (point - centre) * (point - centre).transpose()).sum();
        Self { centre, axes: scatter.svd(true, false).u.unwrap_or_else(Matrix3::identity) }
    }

    fn project(&self, point: Vector) -> Vector2<f64> {
        (self.axes.transpose() * (point - self.centre)).xy()
    }

    /// Half the side of a square that holds most of these points. A few far ones would shrink the rest. It holds a length
    /// for each point meanwhile.
    pub(in crate::tasks) fn reach(&self, points: impl Iterator<Item = Vector>) -> f64 {
        let mut reaches: Vec<_> = points.map(|point| self.project(point).amax()).collect();
        let bulk = reaches.len() * 49 / 50;
        1.1 * *reaches.select_nth_unstable_by(bulk, f64::total_cmp).1
    }

    /// A square of `side` pixels.
    pub(in crate::tasks) fn draw(
        &self,
        points: impl Iterator<Item = (Vector, RGBColor)>,
        reach: f64,
        side: usize,
    ) -> Raster {
        let mut pixels = vec![WHITE; side * side];
        for (index, (point, colour)) in points.enumerate() {
            let place = self.project(point) / reach;
            let [x, y] = [place.x, -place.y].map(|place| ((place + 1.0) / 2.0 * side as f64) as usize);
            // Where two scans lie, both colours show.
            if place.amax() < 1.0 && (pixels[y * side + x] == WHITE || index % 2 == 0) {
                pixels[y * side + x] = colour;
            }
        }
        Raster { width: side, pixels }
    }
}

pub(super) fn before_and_after(source: &Cloud, target: &Cloud, pose: Pose) -> Panels {
    let view = View::of(target.spread(DRAWN_POINTS));
    let both = |pose: Pose| {
        let fixed = target.spread(DRAWN_POINTS).map(|point| (point, PALETTE[0]));
        let moving = source.spread(DRAWN_POINTS).map(move |point| (align::moved(&pose, point), PALETTE[3]));
        fixed.chain(moving)
    };
    // Scans that start far apart do not shrink the aligned ones.
    let reach = view.reach(both(pose).map(|(point, _)| point));
    let is_near = view.reach(both(Pose::identity()).map(|(point, _)| point)) < 3.0 * reach;
    let legend = vec![("source".into(), PALETTE[3]), ("target".into(), PALETTE[0])];
    Panels {
        title: "Registration".into(),
        captions: vec![
            if is_near { "before" } else { "before (the source lies far outside)" }.into(),
            "after".into(),
        ],
        rasters: [Pose::identity(), pose].map(|pose| view.draw(both(pose), reach, SIDE)).into(),
        side: SIDE,
        legend,
        scale: Some(Scale::Length(2.0 * reach / SIDE as f64, false)),
    }
}
