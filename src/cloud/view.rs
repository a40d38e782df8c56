//! A patch as another scan might see it: from a nearby centre, partly hidden, and with noise of its own.
//!
//! Both views of a place are also scaled and stretched alike, which makes new shapes of a few scans.

use nalgebra::Matrix3;

use super::Vector;
use crate::random::Key;

// Lengths are shares of the radius.
const WANDER: f64 = 0.12;
const POSITION_NOISE: f64 = 0.015;
const NORMAL_NOISE: f64 = 0.15;
/// The natural logarithms of the largest factors.
const SCALE: f64 = 0.35;
const STRETCH: f64 = 0.3;
/// Planes that hide what lies beyond them. Each lies from `NEAREST_CUT` to `FARTHEST_CUT` from the centre.
const CUTS: usize = 2;
const NEAREST_CUT: f64 = 0.15;
const FARTHEST_CUT: f64 = 1.6;

pub(super) struct View {
    /// In the scan's units.
    pub(super) radius: f64,
    /// How far its centre may lie from the place.
    pub(super) wander: f64,
    /// From an offset in the scan to one in the unit ball, and from a normal to a normal.
    maps: [Matrix3<f64>; 2],
    stretch: f64,
    cuts: [(Vector, f64); CUTS],
    roughness: f64,
}

/// From -1 to 1 on each axis.
fn noise(key: Key) -> Vector {
    Vector::from_fn(|axis, _| f64::from((key.bits() >> (16 * axis)) as u16) / 32_767.5 - 1.0)
}

fn direction(key: Key) -> Vector {
    Vector::from_fn(|axis, _| key.with(axis).normal().into()).try_normalize(0.0).unwrap_or(Vector::x())
}

impl View {
    /// Both views of a place have the `shared` key.
    pub(super) fn new(shared: Key, own: Key, radius: f64) -> Self {
        let (factors, along) = (noise(shared), direction(shared));
        let (radius, stretch) = (radius * (SCALE * factors.x).exp(), (STRETCH * factors.y).exp());
        let stretched = |factor: f64| Matrix3::identity() + along * along.transpose() * (factor - 1.0);
        let cut = |index| {
            let key = own.with_name("cut").with(index);
            (direction(key), NEAREST_CUT + (FARTHEST_CUT - NEAREST_CUT) * f64::from(key.unit()))
        };
        let (maps, roughness) =
            ([stretched(stretch) / radius, stretched(stretch.recip())], own.with_name("rough").unit().into());
        Self { radius, wander: WANDER * radius, maps, stretch, cuts: std::array::from_fn(cut), roughness }
    }

    /// The same with nothing hidden.
    pub(super) fn uncut(self) -> Self {
        Self { cuts: [(Vector::zeros(), f64::INFINITY); CUTS], ..self }
    }

    /// It sees nothing farther.
    pub(super) fn reach(&self) -> f64 {
        self.radius / self.stretch.min(1.0)
    }

    pub(super) fn sees(&self, offset: Vector) -> bool {
        let offset = self.maps[0] * offset;
        offset.norm_squared() <= 1.0
            && self.cuts.iter().all(|(normal, distance)| normal.dot(&offset) < *distance)
    }

    /// The centre's normal.
    pub(super) fn axis(&self, normal: Vector, key: Key) -> Vector {
        self.point(Vector::zeros(), normal, key.with_name("axis")).1
    }

    /// The offset as a share of the radius, and the normal at about unit length.
    pub(super) fn point(&self, offset: Vector, normal: Vector, key: Key) -> (Vector, Vector) {
        let (offset, normal) = (self.maps[0] * offset, self.maps[1] * normal);
        (
            offset + noise(key) * self.roughness * POSITION_NOISE,
            normal + noise(key.with(0)) * self.roughness * NORMAL_NOISE * normal.norm(),
        )
    }
}
