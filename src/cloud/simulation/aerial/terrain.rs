//! The height of generated ground.

use std::f64::consts::TAU;

use nalgebra::Vector2;

use crate::cloud::simulation::Draws;

pub(super) type Place = Vector2<f64>;

pub(super) fn heading(angle: f64) -> Place {
    Place::new(angle.cos(), angle.sin())
}

/// A smooth random function of the place: a tilt, and each wave's wave vector, phase and amplitude.
pub(super) struct Hills {
    tilt: Place,
    waves: Vec<(Place, f64, f64)>,
}

impl Hills {
    /// With waves of about these `lengths`, and an RMS `slope` of about this.
    pub(super) fn new(lengths: &[f64], slope: f64, draws: &mut Draws) -> Self {
        let mut wave = |&length: &f64| {
            let number = TAU / (length * draws.between(0.7, 1.4));
            let amplitude = slope * draws.between(0.0, 2.0) / (number * (lengths.len() as f64).sqrt());
            (heading(draws.between(0.0, TAU)) * number, draws.between(0.0, TAU), amplitude)
        };
        Self { waves: lengths.iter().map(&mut wave).collect(), tilt: Place::zeros() }
    }

    pub(super) fn tilted(self, slope: f64, draws: &mut Draws) -> Self {
        Self { tilt: heading(draws.between(0.0, TAU)) * slope, ..self }
    }

    pub(super) fn at(&self, place: Place) -> f64 {
        let wave = |(wave, phase, amplitude): &(Place, f64, f64)| {
            amplitude * f64::from(((wave.dot(&place) + phase) as f32).sin())
        };
        self.tilt.dot(&place) + self.waves.iter().map(wave).sum::<f64>()
    }
}

/// Cliffs, banks, dykes and ditches: steps along the contours of a winding field, whose slope is about 1.
pub(super) struct Scarps {
    field: Hills,
    /// Each one's contour, height and width.
    steps: Vec<[f64; 3]>,
}

impl Scarps {
    /// `count` of them across a square of this `side`, each from a twentieth of `highest` up to that.
    pub(super) fn new(count: usize, side: f64, highest: f64, draws: &mut Draws) -> Self {
        let length = side * draws.magnitude(0.6, 5.0);
        let field = Hills::new(&[1.0, 0.8, 0.6, 0.3, 0.1].map(|share| share * length), 1.0, draws);
        let mut steps = Vec::new();
        for _ in 0..count {
            let contour = field.at(Place::from_fn(|_, _| draws.between(0.0, side)));
            let height = highest * draws.magnitude(0.05, 1.0) * draws.between(-1.0, 1.0).signum();
            let width = height.abs() * draws.magnitude(0.15, 2.5);
            steps.push([contour, height, width]);
            if draws.chance(0.35) {
                steps.push([contour + width + highest * draws.magnitude(0.1, 1.0), -height, width]);
            }
        }
        Self { field, steps }
    }

    pub(super) fn at(&self, place: Place) -> f64 {
        let field = self.field.at(place);
        let rise =
            |[contour, height, width]: &[f64; 3]| height * ((field - contour) / width).clamp(-0.5, 0.5);
        self.steps.iter().map(rise).sum()
    }
}

/// A rectangle on the ground.
#[derive(Clone, Copy)]
pub(super) struct Plot {
    pub(super) centre: Place,
    /// A unit vector along its first axis.
    pub(super) along: Place,
    /// Half its sides.
    pub(super) half: [f64; 2],
}

impl Plot {
    pub(super) fn axes(&self) -> [Place; 2] {
        [self.along, Place::new(-self.along.y, self.along.x)]
    }

    pub(super) fn grown(self, length: f64) -> Self {
        Self { half: self.half.map(|half| half + length), ..self }
    }

    /// The place at these distances from the centre along its axes.
    pub(super) fn at(&self, offsets: [f64; 2]) -> Place {
        self.centre + self.axes()[0] * offsets[0] + self.axes()[1] * offsets[1]
    }

    pub(super) fn radius(&self) -> f64 {
        self.half[0].hypot(self.half[1])
    }

    /// How far `place` lies outside it; below 0 inside.
    fn distance(&self, place: Place) -> f64 {
        let beyond = |axis: usize| self.axes()[axis].dot(&(place - self.centre)).abs() - self.half[axis];
        beyond(0).max(beyond(1))
    }
}

/// Pixels along a side of the terrain.
const SIDE: usize = 192;

/// A square of ground in metres, with its corner at the origin.
pub(super) struct Terrain {
    pixel: f64,
    heights: Vec<f32>,
    is_built_on: Vec<bool>,
}

impl Terrain {
    /// Plains, hills or mountainsides, some of them rocky, terraced or broken by cliffs.
    pub(super) fn generate(side: f64, draws: &mut Draws) -> Self {
        let slope = if draws.chance(0.65) { draws.between(0.05, 0.5) } else { draws.between(0.0, 0.05) };
        let hills = Hills::new(&[300.0, 150.0, 80.0, 50.0, 30.0], slope * draws.between(0.3, 1.2), draws)
            .tilted(slope * draws.between(0.3, 1.4), draws);
        let roughness = draws.magnitude(0.01, 0.1) * (1.0 + 6.0 * slope);
        let (bumps, regions) = (
            Hills::new(&[14.0, 9.0, 6.0, 4.0, 3.0, 2.0], roughness, draws),
            Hills::new(&[60.0; 4], 0.1, draws),
        );
        let terrace = if draws.chance(0.3) { draws.between(0.7, 3.0) } else { 0.0 };
        let scarps = Scarps::new(if draws.chance(0.5) { 1 + draws.below(3) } else { 0 }, side, 14.0, draws);
        let pixel = side / (SIDE - 1) as f64;
        let height = |index: usize| {
            let place = Place::new((index / SIDE) as f64, (index % SIDE) as f64) * pixel;
            let (smooth, region, bump) = (hills.at(place), regions.at(place), bumps.at(place));
            let stepped = if terrace > 0.0 { (smooth / terrace).round() * terrace } else { smooth };
            // Moving the place makes a cliff's face as rough as the ground.
            (smooth
                + scarps.at(place + Place::repeat(4.0 * bump))
                + (stepped - smooth) * region.clamp(0.0, 0.9)
                + bump * (0.6 - region).clamp(0.2, 1.5)) as f32
        };
        Self { pixel, heights: (0..SIDE * SIDE).map(height).collect(), is_built_on: vec![false; SIDE * SIDE] }
    }

    pub(super) fn height(&self, place: Place) -> f64 {
        let at = (place / self.pixel).map(|at| at.clamp(0.0, SIDE as f64 - 1.001));
        let (first, part) = (at.x as usize * SIDE + at.y as usize, at.map(f64::fract));
        let along = |index: usize| {
            f64::from(self.heights[index]) * (1.0 - part.y) + f64::from(self.heights[index + 1]) * part.y
        };
        along(first) * (1.0 - part.x) + along(first + SIDE) * part.x
    }

    /// The pixels within `reach` of a plot, each with its distance.
    fn near(&self, plot: Plot, reach: f64) -> impl Iterator<Item = (usize, f64)> + use<> {
        let (pixel, radius) = (self.pixel, plot.grown(reach).radius());
        let span = move |at: f64| {
            ((at - radius) / pixel) as usize..(((at + radius) / pixel + 1.0) as usize).min(SIDE)
        };
        let pixels =
            span(plot.centre.x).flat_map(move |row| span(plot.centre.y).map(move |column| (row, column)));
        pixels
            .map(move |(row, column)| {
                (row * SIDE + column, plot.distance(Place::new(row as f64, column as f64) * pixel))
            })
            .filter(move |&(_, distance)| distance < reach)
    }

    pub(super) fn is_free(&self, plot: Plot) -> bool {
        self.near(plot, 0.7 * self.pixel).all(|(index, _)| !self.is_built_on[index])
    }

    pub(super) fn build_on(&mut self, plot: Plot) {
        self.near(plot, 0.0).for_each(|(index, _)| self.is_built_on[index] = true);
    }

    /// Cuts and fills a plot to this `level`, with banks of this width around it.
    pub(super) fn level(&mut self, plot: Plot, level: f64, bank: f64) {
        for (index, distance) in self.near(plot, bank) {
            if !self.is_built_on[index] {
                let share = (1.0 - distance / bank).min(1.0) as f32;
                self.heights[index] += (level as f32 - self.heights[index]) * share;
            }
        }
    }
}
