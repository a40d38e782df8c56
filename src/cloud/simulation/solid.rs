//! The shapes that simulated scenes are built of, and where a ray meets one.

use nalgebra::{Isometry3, Matrix3};

use crate::cloud::Vector;

/// Each reaches from -1 to 1 along its own axes.
#[derive(Clone, Copy)]
pub(super) enum Shape {
    Cube,
    Ball,
    /// About its z axis.
    Cylinder,
}

/// A stretched, turned and shifted [`Shape`].
#[derive(Clone, Copy)]
pub(super) struct Solid {
    shape: Shape,
    pub(super) centre: Vector,
    /// No part of it lies farther from its centre.
    pub(super) reach: f64,
    /// From an offset in the scene to the shape's own frame.
    to_shape: Matrix3<f64>,
}

/// The part of a ray within a convex region, and the region's outward normal where the ray enters.
#[derive(Clone, Copy)]
struct Span {
    entry: f64,
    exit: f64,
    normal: Vector,
}

impl Span {
    /// Between the planes at -1 and 1 of an `axis`.
    fn of_slab(origin: Vector, direction: Vector, axis: usize) -> Self {
        let side = direction[axis].signum();
        let [entry, exit] = [-side, side].map(|plane| (plane - origin[axis]) / direction[axis]);
        Self { entry, exit, normal: Vector::ith(axis, -side) }
    }

    /// Within 1 of the origin.
    fn of_ball(origin: Vector, direction: Vector) -> Option<Self> {
        let squared = direction.norm_squared().max(f64::MIN_POSITIVE);
        let nearest = -origin.dot(&direction) / squared;
        let room = Some(1.0 - (origin + direction * nearest).norm_squared()).filter(|&room| room > 0.0)?;
        let half = (room / squared).sqrt();
        Some(Self {
            entry: nearest - half,
            exit: nearest + half,
            normal: origin + direction * (nearest - half),
        })
    }

    fn within(self, other: Self) -> Self {
        Self { exit: self.exit.min(other.exit), ..if self.entry > other.entry { self } else { other } }
    }
}

impl Solid {
    /// `half` is its half size along each of its axes.
    pub(super) fn new(shape: Shape, pose: Isometry3<f64>, half: Vector) -> Self {
        let back = pose.rotation.inverse().to_rotation_matrix();
        let to_shape = Matrix3::from_diagonal(&half.map(f64::recip)) * back;
        Self { shape, centre: pose.translation.vector, reach: half.norm(), to_shape }
    }

    /// How far along a unit `direction` a ray from outside meets it, and its unit normal there.
    pub(super) fn hit(&self, origin: Vector, direction: Vector) -> Option<(f64, Vector)> {
        let offset = origin - self.centre;
        if offset.norm_squared() - offset.dot(&direction).powi(2) > self.reach * self.reach {
            return None;
        }
        let (origin, direction) = (self.to_shape * offset, self.to_shape * direction);
        let slab = |axis| Span::of_slab(origin, direction, axis);
        let span = match self.shape {
            Shape::Cube => slab(0).within(slab(1)).within(slab(2)),
            Shape::Ball => Span::of_ball(origin, direction)?,
            Shape::Cylinder => {
                Span::of_ball(origin.xy().push(0.0), direction.xy().push(0.0))?.within(slab(2))
            }
        };
        (0.0 < span.entry && span.entry < span.exit)
            .then(|| (span.entry, self.to_shape.tr_mul(&span.normal).normalize()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ray_meets_each_shape_on_its_surface() {
        // At x = 10, with its own z along the scene's y, and half sizes of 2 along x, 3 along y and 1 along z.
        let pose = Isometry3::new(Vector::x() * 10.0, Vector::x() * std::f64::consts::FRAC_PI_2);
        let solid = |shape| Solid::new(shape, pose, Vector::new(2.0, 1.0, 3.0));
        let round = (8.4, Vector::new(-0.4, 0.0, 0.6).normalize());
        for (shape, expected) in
            [(Shape::Cube, (8.0, -Vector::x())), (Shape::Ball, round), (Shape::Cylinder, round)]
        {
            let (distance, normal) = solid(shape).hit(Vector::z() * 0.6, Vector::x()).unwrap();
            assert!((distance - expected.0).abs() < 1e-9 && (normal - expected.1).norm() < 1e-9);
            assert!(solid(shape).hit(Vector::z() * 1.1, Vector::x()).is_none());
            assert!(solid(shape).hit(Vector::zeros(), -Vector::x()).is_none());
        }
        let (distance, normal) =
            solid(Shape::Cylinder).hit(Vector::new(11.0, 7.0, 0.0), -Vector::y()).unwrap();
        assert!((distance - 4.0).abs() < 1e-9 && (normal - Vector::y()).norm() < 1e-9);
    }
}
