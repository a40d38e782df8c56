//! A laser scanner that flies over a landscape. A pulse may return from several layers of foliage.

use std::f64::consts::TAU;

use super::body::{Body, Material};
use super::landscape::Landscape;
use super::terrain::{Hills, Place, heading};
use crate::cloud::simulation::Draws;
use crate::cloud::{NO_CLASS, Vector};

// LAS's classes.
pub(super) const GROUND: i16 = 2;
pub(super) const BUILDING: i16 = 6;
/// Bins along a side of the landscape, each with the bodies that a pulse which lands in it may pass.
const BINS: usize = 48;

pub(super) struct Echo {
    /// In metres.
    pub(super) position: Vector,
    pub(super) intensity: f64,
    pub(super) class: i16,
    pub(super) returns: [u8; 2],
}

/// The class of a plant's point at this height above the ground. Agencies differ on where the ground ends.
fn vegetation(height: f64) -> i16 {
    match height {
        ..0.2 => NO_CLASS,
        ..0.5 => 3,
        ..1.5 => 4,
        _ => 5,
    }
}

pub(super) struct Flight<'a> {
    landscape: &'a Landscape,
    side: f64,
    /// The chance that a pulse goes on after an echo from foliage.
    penetration: f64,
    /// The least height between two echoes of a pulse.
    blind_range: f64,
    noise: f64,
    ground_reflectance: Hills,
}

impl<'a> Flight<'a> {
    pub(super) fn new(landscape: &'a Landscape, side: f64, draws: &mut Draws) -> Self {
        Self {
            landscape,
            side,
            penetration: draws.between(0.1, 0.75),
            blind_range: draws.magnitude(0.5, 3.0),
            noise: draws.magnitude(0.008, 0.05),
            ground_reflectance: Hills::new(&[8.0, 15.0, 30.0], 0.12, draws),
        }
    }

    fn bin(&self, at: f64) -> usize {
        ((at / self.side * BINS as f64) as usize).min(BINS - 1)
    }

    fn bins(&self, lean: Place) -> Vec<Vec<u32>> {
        let mut bins = vec![Vec::new(); BINS * BINS];
        for (body, index) in self.landscape.bodies.iter().zip(0..) {
            let (centre, radius, top) = body.bounds();
            // The ground may fall away behind it.
            let shadow = centre - lean * (1.3 * (top - self.landscape.terrain.height(centre)) + 0.5 * radius);
            let span = |axis: usize| {
                self.bin(centre[axis].min(shadow[axis]) - radius)
                    ..=self.bin(centre[axis].max(shadow[axis]) + radius)
            };
            span(0).for_each(|row| span(1).for_each(|column| bins[row * BINS + column].push(index)));
        }
        bins
    }

    /// One pass over all of the landscape, with so many pulses a square metre.
    pub(super) fn pass(&self, density: f64, draws: &mut Draws, mut visit: impl FnMut(Echo)) {
        let (lean, offset) = (
            heading(draws.between(0.0, TAU)) * draws.between(0.0, 0.4),
            draws.between(-1.0, 1.0) * self.noise,
        );
        let (bins, stretch, scatter) =
            (self.bins(lean), draws.magnitude(0.55, 1.8), draws.magnitude(0.1, 1.0));
        let spacing = Place::new(stretch, stretch.recip()) / density.sqrt();
        let [rows, columns] = [0, 1].map(|axis| (self.side / spacing[axis]) as usize);
        let mut hits = Vec::new();
        for (row, column) in (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column))) {
            let place = Place::new(row as f64, column as f64)
                .map(|at| at + draws.between(0.0, scatter))
                .component_mul(&spacing);
            let foot = place.push(self.landscape.terrain.height(place));
            let near = bins[self.bin(place.x) * BINS + self.bin(place.y)].iter();
            self.trace(
                foot,
                lean,
                near.map(|&index| &self.landscape.bodies[index as usize]),
                draws,
                &mut hits,
            );
            for (&(height, body), number) in hits.iter().zip(1..) {
                let mut position = foot + lean.push(1.0) * height;
                let class = match body.map(|body| body.material) {
                    None => GROUND,
                    Some(Material::Building) => BUILDING,
                    Some(Material::Foliage(_)) => {
                        vegetation(position.z - self.landscape.terrain.height(position.xy()))
                    }
                    Some(Material::Other) => NO_CLASS,
                };
                position.z += offset + self.noise * draws.normal();
                let reflectance =
                    body.map_or_else(|| self.ground_reflectance.at(place).exp(), |body| body.reflectance);
                let share = if hits.len() > 1 { draws.between(0.15, 0.9) } else { draws.between(0.85, 1.15) };
                visit(Echo {
                    position,
                    intensity: reflectance * share,
                    class,
                    returns: [number, hits.len() as u8],
                });
            }
        }
    }

    /// Fills `hits` with a pulse's echoes, the first first: the height above its `foot`, and the body unless it is the ground.
    fn trace(
        &self,
        foot: Vector,
        lean: Place,
        bodies: impl Iterator<Item = &'a Body>,
        draws: &mut Draws,
        hits: &mut Vec<(f64, Option<&'a Body>)>,
    ) {
        const MAX_RETURNS: usize = 5;
        let mut solid = (0.0, None);
        hits.clear();
        for (body, [low, mut height]) in bodies.filter_map(|body| Some((body, body.span(foot, lean)?))) {
            if let Material::Foliage(thickness) = body.material {
                for _ in 0..3 {
                    height += draws.between(1e-6, 1.0).ln() / thickness;
                    hits.extend((height > low).then_some((height, Some(body))));
                    height -= self.blind_range;
                }
            } else if height > solid.0 {
                solid = (height, Some(body));
            }
        }
        hits.retain(|hit| hit.0 > solid.0);
        hits.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
        hits.push(solid);
        let mut ceiling = f64::INFINITY;
        hits.retain(|&(height, _)| {
            let is_heard = height < ceiling;
            if is_heard {
                ceiling = if draws.chance(self.penetration) {
                    height - self.blind_range
                } else {
                    f64::NEG_INFINITY
                };
            }
            is_heard
        });
        hits.truncate(MAX_RETURNS);
    }
}
