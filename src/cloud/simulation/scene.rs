//! Generated rooms, streets and heaps of objects, in metres with z up.

use std::f64::consts::{FRAC_PI_2, PI};

use nalgebra::Isometry3;

use super::Draws;
use super::solid::Shape::{self, Ball, Cube, Cylinder};
use super::solid::Solid;
use crate::cloud::Vector;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Setting {
    Room,
    Street,
    Heap,
}

pub(super) struct Scene {
    pub(super) setting: Setting,
    pub(super) solids: Vec<Solid>,
    /// Along x and y, how far from the origin a sensor may stand.
    pub(super) floor: [f64; 2],
}

/// Where a piece of furniture stands: x runs along its back, and y towards its front.
type Frame = Isometry3<f64>;

fn frame(x: f64, y: f64, z: f64, turn: f64) -> Frame {
    Frame::new(Vector::new(x, y, z), Vector::z() * turn)
}

struct Builder<'a> {
    draws: &'a mut Draws,
    solids: Vec<Solid>,
}

impl Scene {
    pub(super) fn generate(draws: &mut Draws) -> Self {
        let mut builder = Builder { draws, solids: Vec::new() };
        let (setting, floor) = match builder.draws.below(10) {
            0 => (Setting::Street, builder.street()),
            1 => (Setting::Heap, builder.heap()),
            _ => (Setting::Room, builder.room()),
        };
        Self { setting, solids: builder.solids, floor }
    }
}

impl Builder<'_> {
    fn between(&mut self, least: f64, most: f64) -> f64 {
        self.draws.between(least, most)
    }

    /// A solid of this whole `size`, the middle of whose underside lies at `foot`.
    fn put(&mut self, at: Frame, shape: Shape, foot: [f64; 3], size: [f64; 3]) {
        let pose = at * frame(foot[0], foot[1], foot[2] + size[2] / 2.0, 0.0);
        self.solids.push(Solid::new(shape, pose, Vector::from(size) / 2.0));
    }

    /// Things of up to this `size` on a level rectangle, whose back edge has its middle at the origin.
    fn clutter(&mut self, at: Frame, [width, depth]: [f64; 2], size: f64, count: usize) {
        for _ in 0..count {
            let (x, y) = (self.between(-0.45, 0.45) * width, self.between(0.1, 0.9) * depth);
            let mut at = at * frame(x, y, 0.0, self.between(0.0, PI));
            if self.draws.chance(0.25) {
                at *= Frame::rotation(self.draws.direction() * 0.6);
            }
            let shape = [Cube, Cube, Cylinder, Ball][self.draws.below(4)];
            let sides = [(); 3].map(|()| size * self.between(0.15, 1.0));
            self.put(at, shape, [0.0; 3], sides);
        }
    }

    fn legs(&mut self, at: Frame, [width, depth, height]: [f64; 3]) {
        let thickness = self.between(0.025, 0.08);
        match self.draws.below(4) {
            0 => {
                self.put(at, Cylinder, [0.0, depth / 2.0, 0.0], [0.07, 0.07, height]);
                self.put(at, Cylinder, [0.0, depth / 2.0, 0.03], [0.55, 0.55, 0.05]);
            }
            1 => {
                for side in [-0.48, 0.48] {
                    self.put(at, Cube, [side * width, depth / 2.0, 0.0], [thickness, depth, height]);
                }
            }
            _ => {
                for [x, y] in [[-0.45, 0.07], [-0.45, 0.93], [0.45, 0.07], [0.45, 0.93]] {
                    self.put(at, Cube, [x * width, y * depth, 0.0], [thickness, thickness, height]);
                }
            }
        }
    }

    fn chair(&mut self, at: Frame) {
        let (side, height, padding) =
            (self.between(0.4, 0.6), self.between(0.36, 0.5), self.between(0.03, 0.12));
        let shape = [Cube, Cylinder, Ball][self.draws.below(3)];
        self.legs(at, [side, side, height]);
        self.put(at, shape, [0.0, side / 2.0, height], [side, side, padding]);
        let back = at
            * frame(0.0, 0.0, height + padding, 0.0)
            * Frame::rotation(Vector::x() * self.between(0.0, 0.3));
        let (gap, tall) = (self.between(0.0, 0.15), self.between(0.25, 0.6));
        self.put(back, shape, [0.0, 0.0, gap], [side, padding, tall]);
        if self.draws.chance(0.4) {
            for x in [-0.55, 0.55] {
                self.put(at, Cube, [x * side, side / 2.0, height + 0.22], [0.06, 0.7 * side, 0.04]);
            }
        }
    }

    fn table(&mut self, at: Frame, width: f64) {
        let (depth, height, thickness) =
            (self.between(0.5, 1.1), self.between(0.45, 0.95), self.between(0.03, 0.12));
        let (shape, things) = (if self.draws.chance(0.2) { Cylinder } else { Cube }, self.draws.below(9));
        self.legs(at, [width, depth, height]);
        self.put(at, shape, [0.0, depth / 2.0, height], [width, depth, thickness]);
        self.clutter(at * frame(0.0, 0.0, height + thickness, 0.0), [width, depth], 0.42, things);
        for _ in 0..self.draws.below(3) {
            let (x, y) = (self.between(-0.4, 0.4) * width, depth + self.between(0.2, 0.7));
            let turn = PI + self.between(-0.7, 0.7);
            self.chair(at * frame(x, y, 0.0, turn));
        }
    }

    fn shelves(&mut self, at: Frame, width: f64) {
        let (depth, step, boards) =
            (self.between(0.25, 0.5), self.between(0.28, 0.5), 2 + self.draws.below(4));
        for side in [-0.5, 0.5] {
            self.put(at, Cube, [side * width, depth / 2.0, 0.0], [0.03, depth, step * boards as f64]);
        }
        for board in 0..=boards {
            let (level, things) = (at * frame(0.0, 0.0, step * board as f64, 0.0), self.draws.below(5));
            self.put(level, Cube, [0.0, depth / 2.0, 0.0], [width, depth, 0.03]);
            self.clutter(level, [width, depth], 0.9 * step, things);
        }
    }

    fn cabinet(&mut self, at: Frame, width: f64) {
        let (depth, is_tall) = (self.between(0.35, 0.7), self.draws.chance(0.25));
        let height = if is_tall { self.between(1.2, 2.1) } else { self.between(0.5, 1.0) };
        let (plinth, things) = (self.between(0.0, 0.12), self.draws.below(8));
        self.put(at, Cube, [0.0, depth / 2.0, plinth], [width, depth, height - plinth]);
        self.put(at, Cube, [0.0, depth / 2.0, height], [width + 0.03, depth + 0.06, 0.03]);
        self.clutter(at * frame(0.0, 0.0, height + 0.03, 0.0), [width, depth], 0.5, things);
        if !is_tall && self.draws.chance(0.4) {
            let (above, tall) = (height + self.between(0.4, 0.7), self.between(0.3, 0.8));
            self.put(at, Cube, [0.0, 0.17, above], [width, 0.34, tall]);
        }
    }

    /// A sofa, or a bed if it is deep.
    fn couch(&mut self, at: Frame, width: f64) {
        let (depth, height, back) =
            (self.between(0.7, 2.0), self.between(0.35, 0.6), self.between(0.08, 0.3));
        let tall = height + self.between(0.3, 0.6);
        self.put(at, Cube, [0.0, depth / 2.0, 0.05], [width, depth, height - 0.05]);
        self.put(at, Ball, [0.0, depth / 2.0, height - 0.1], [1.02 * width, 1.02 * depth, 0.2]);
        self.put(at, Cube, [0.0, back / 2.0, 0.0], [width, back, tall]);
        if depth < 1.2 {
            for side in [-0.5, 0.5] {
                self.put(at, Cube, [side * width, depth / 2.0, 0.0], [back, depth, height + 0.2]);
            }
        }
        for _ in 0..self.draws.below(6) {
            let (x, y) = (self.between(-0.4, 0.4) * width, back + self.between(0.05, 0.3));
            let cushion =
                at * frame(x, y, height - 0.05, 0.0) * Frame::rotation(self.draws.direction() * 0.5);
            let size = [self.between(0.4, 0.8), self.between(0.15, 0.5), self.between(0.15, 0.5)];
            self.put(cushion, Ball, [0.0; 3], size);
        }
    }

    fn lamp(&mut self, at: Frame) {
        let (height, shade, tall) =
            (self.between(0.9, 1.6), self.between(0.25, 0.5), self.between(0.15, 0.4));
        self.put(at, Cylinder, [0.0, 0.25, 0.0], [0.04, 0.04, height]);
        self.put(at, Cylinder, [0.0, 0.25, height], [shade, shade, tall]);
    }

    fn curtain(&mut self, at: Frame, width: f64) {
        let (mut x, hem) = (-width / 2.0, self.between(0.0, 0.9));
        while x < width / 2.0 {
            let (fold, depth) = (self.between(0.1, 0.25), self.between(0.06, 0.2));
            self.put(at, Cylinder, [x, 0.1, hem], [1.2 * fold, depth, 2.4 - hem]);
            x += fold;
        }
    }

    fn furniture(&mut self, at: Frame, width: f64) {
        match self.draws.below(14) {
            0..3 => self.table(at, width),
            3..6 => self.cabinet(at, width),
            6..8 => self.couch(at, width),
            8 => self.shelves(at, width),
            9 => self.chair(at),
            10 => self.lamp(at),
            11 => self.curtain(at, width),
            _ => self.clutter(at, [width, 0.7], 0.7, 3),
        }
    }

    /// With pictures, pillars, sills and frames on it, and with furniture along it.
    fn wall(&mut self, at: Frame, length: f64, height: f64) {
        self.put(at, Cube, [0.0, -0.1, 0.0], [length + 0.4, 0.2, height]);
        for _ in 0..self.draws.below(5) {
            let (x, width, depth) =
                (self.between(-0.5, 0.5) * length, self.between(0.1, 1.3), self.between(0.02, 0.3));
            let (above, tall) = (self.between(0.6, 1.6), self.between(0.05, 1.0));
            match self.draws.below(3) {
                0 => self.put(at, Cube, [x, 0.0, 0.0], [width, 3.0 * depth, height]),
                _ => self.put(at, Cube, [x, 0.0, above], [width, depth, tall]),
            }
        }
        let mut x = -length / 2.0;
        while x < length / 2.0 - 0.5 {
            let (width, gap) = (self.between(0.5, 2.0), self.between(0.0, 0.15));
            let turn = if self.draws.chance(0.2) { self.between(-0.5, 0.5) } else { 0.0 };
            self.furniture(at * frame(x + width / 2.0, gap, 0.0, turn), width);
            x += width + self.between(0.0, 1.0).powi(2);
        }
    }

    fn room(&mut self) -> [f64; 2] {
        let (half, height) = ([self.between(1.8, 3.6), self.between(1.8, 3.6)], self.between(2.4, 3.2));
        for level in [-0.2, height] {
            self.put(Frame::identity(), Cube, [0.0, 0.0, level], [2.0 * half[0], 2.0 * half[1], 0.2]);
        }
        for side in 0..4 {
            let at =
                frame(0.0, 0.0, 0.0, FRAC_PI_2 * side as f64) * frame(0.0, -half[1 - side % 2], 0.0, 0.0);
            self.wall(at, 2.0 * half[side % 2], height);
        }
        for _ in 0..self.draws.below(3) {
            let [x, y] = half.map(|half| self.between(-0.5, 0.5) * half);
            let (turn, width) = (self.between(-PI, PI), self.between(0.6, 1.6));
            self.furniture(frame(x, y, 0.0, turn), width);
        }
        half.map(|half| half - 0.8)
    }

    /// Large things that run into each other, on a floor.
    fn heap(&mut self) -> [f64; 2] {
        self.put(Frame::identity(), Cube, [0.0, 0.0, -0.2], [12.0, 12.0, 0.2]);
        for (level, size, count) in [(-0.1, 1.5, 12), (0.4, 1.0, 14), (0.8, 0.6, 14)] {
            self.clutter(frame(0.0, -1.2, level, 0.0), [2.4, 2.4], size, count);
        }
        [3.0; 2]
    }

    fn street(&mut self) -> [f64; 2] {
        let half = self.between(5.0, 10.0);
        self.put(Frame::identity(), Cube, [0.0, 0.0, -0.2], [70.0, 70.0, 0.2]);
        for turn in [0.0, PI] {
            let (side, mut x) = (frame(0.0, 0.0, 0.0, turn) * frame(0.0, -half, 0.0, 0.0), -25.0);
            self.put(side, Cube, [0.0, 0.0, 0.0], [60.0, 4.0, 0.15]);
            while x < 25.0 {
                let (width, height, front) =
                    (self.between(4.0, 14.0), self.between(3.0, 12.0), self.between(-4.0, 0.0));
                self.put(side, Cube, [x + width / 2.0, front - 4.0, 0.0], [width, 8.0, height]);
                self.clutter(side * frame(x + width / 2.0, front - 0.5, 0.0, 0.0), [width, 1.5], 3.0, 3);
                x += width + self.between(0.0, 2.0).powi(2);
            }
            for _ in 0..14 {
                let at = side
                    * frame(self.between(-22.0, 22.0), self.between(0.5, 3.0), 0.0, self.between(-0.1, 0.1));
                self.roadside_thing(at);
            }
        }
        [6.0, half - 4.0]
    }

    /// A car, a pole or a tree.
    fn roadside_thing(&mut self, at: Frame) {
        let (size, height) = (self.between(0.8, 1.3), self.between(2.0, 6.0));
        match self.draws.below(3) {
            0 => {
                self.put(at, Cube, [0.0, 0.0, 0.3], [4.2 * size, 1.8, 0.7 * size]);
                self.put(at, Ball, [0.2, 0.0, 0.3], [3.2 * size, 1.7, 1.4 * size]);
            }
            1 => self.put(at, Cylinder, [0.0; 3], [0.2 * size, 0.2 * size, height]),
            _ => {
                self.put(at, Cylinder, [0.0; 3], [0.4 * size, 0.4 * size, height]);
                for _ in 0..6 {
                    let place = self.draws.direction() * size + Vector::z() * (height - 1.0);
                    self.put(at, Ball, place.into(), [1.8 * size; 3]);
                }
            }
        }
    }
}
