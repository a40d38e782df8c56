//! The convex bodies that a landscape is made of, and where a ray passes through one.

use super::terrain::{Place, Plot};
use crate::cloud::Vector;

/// What a body is, for the class of its points.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Material {
    Building,
    /// Of which this share is hit in each metre.
    Foliage(f64),
    /// Cars and fences, which have no class.
    Other,
}

/// The slopes of a roof from the middle of its plot: along the plot, then across it. A slope of 0 is a gable.
#[derive(Clone, Copy)]
pub(super) enum Roof {
    Pitched([f64; 2]),
    /// One plane that rises across the plot.
    Shed(f64),
}

enum Form {
    /// With the heights of its bottom and of its eaves.
    Prism(Plot, [f64; 2], Roof),
    /// With its centre, and its level and upright radii.
    Ellipsoid(Vector, [f64; 2]),
}

pub(super) struct Body {
    form: Form,
    pub(super) material: Material,
    pub(super) reflectance: f64,
}

impl Body {
    pub(super) fn prism(
        plot: Plot,
        heights: [f64; 2],
        roof: Roof,
        material: Material,
        reflectance: f64,
    ) -> Self {
        Self { form: Form::Prism(plot, heights, roof), material, reflectance }
    }

    pub(super) fn ellipsoid(
        place: Place,
        height: f64,
        radii: [f64; 2],
        material: Material,
        reflectance: f64,
    ) -> Self {
        Self { form: Form::Ellipsoid(place.push(height), radii), material, reflectance }
    }

    /// The centre and the radius of an upright cylinder around it, and the height of its top at most.
    pub(super) fn bounds(&self) -> (Place, f64, f64) {
        match self.form {
            Form::Prism(plot, [_, eaves], Roof::Pitched([_, slope]) | Roof::Shed(slope)) => {
                (plot.centre, plot.radius(), eaves + 2.0 * slope * plot.half[1])
            }
            Form::Ellipsoid(centre, [level, upright]) => (centre.xy(), level, centre.z + upright),
        }
    }

    /// The heights above `foot` between which a ray is inside it. The ray moves sideways by `lean` as it rises by 1.
    pub(super) fn span(&self, foot: Vector, lean: Place) -> Option<[f64; 2]> {
        let [low, high] = match self.form {
            Form::Ellipsoid(centre, [level, upright]) => {
                let radii = Vector::new(level, level, upright);
                let (start, way) =
                    ((foot - centre).component_div(&radii), lean.push(1.0).component_div(&radii));
                let middle = -start.dot(&way) / way.norm_squared();
                let half =
                    ((1.0 - (start + way * middle).norm_squared()).max(0.0) / way.norm_squared()).sqrt();
                [middle - half, middle + half]
            }
            Form::Prism(plot, [bottom, eaves], roof) => {
                let mut span = [bottom - foot.z, f64::INFINITY];
                // Keeps the heights `t` with `start + rate * t <= 0`.
                let mut clip = |start: f64, rate: f64| match rate >= 0.0 {
                    true => span[1] = span[1].min(-start / rate.max(1e-12)),
                    false => span[0] = span[0].max(-start / rate),
                };
                for (axis, direction) in plot.axes().into_iter().enumerate() {
                    for side in [direction, -direction] {
                        let (beyond, rate) =
                            (side.dot(&(foot.xy() - plot.centre)) - plot.half[axis], side.dot(&lean));
                        clip(beyond, rate);
                        let slope = match roof {
                            Roof::Pitched(slopes) if axis == 1 || slopes[0] > 0.0 => slopes[axis],
                            Roof::Shed(slope) if axis == 1 && side == direction => slope,
                            _ => continue,
                        };
                        clip(foot.z - eaves + slope * beyond, 1.0 + slope * rate);
                    }
                }
                span
            }
        };
        (low < high && high > 0.0).then_some([low, high])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ray_meets_a_hipped_roof_a_wall_and_a_crown_where_they_are() {
        let plot = Plot { centre: Place::new(10.0, 20.0), along: Place::y(), half: [6.0, 4.0] };
        let house = Body::prism(plot, [0.0, 3.0], Roof::Pitched([1.0, 0.5]), Material::Building, 1.0);
        let top = |body: &Body, x, y, lean| {
            body.span(Vector::new(x, y, 0.0), Place::new(lean, 0.0)).map(|span| span[1])
        };
        assert_eq!([10.0, 12.0, 15.0].map(|x| top(&house, x, 20.0, 0.0)), [Some(5.0), Some(4.0), None]);
        assert_eq!((top(&house, 10.0, 25.5, 0.0), top(&house, 13.5, 20.0, 0.25)), (Some(3.5), Some(2.0)));
        let crown = Body::ellipsoid(Place::zeros(), 8.0, [2.0, 4.0], Material::Foliage(1.0), 1.0);
        assert_eq!(
            (crown.span(Vector::zeros(), Place::zeros()), top(&crown, 2.5, 0.0, 0.0)),
            (Some([4.0, 12.0]), None)
        );
    }
}
