//! A generated landscape in metres: ground, buildings and plants, in one style that is drawn at random.

use std::f64::consts::{FRAC_PI_2, TAU};

use super::body::{Body, Material, Roof};
use super::terrain::{Hills, Place, Plot, Terrain, heading};
use crate::cloud::simulation::Draws;

/// The size of the lists stays known.
pub(super) const MAX_BODIES: usize = 16_000;
const FLAT: Roof = Roof::Pitched([0.0; 2]);

pub(super) struct Landscape {
    side: f64,
    pub(super) terrain: Terrain,
    pub(super) bodies: Vec<Body>,
}

impl Landscape {
    pub(super) fn generate(side: f64, draws: &mut Draws) -> Self {
        let mut landscape =
            Self { side, terrain: Terrain::generate(side, draws), bodies: Vec::with_capacity(MAX_BODIES) };
        landscape.add_town(draws);
        landscape.add_plants(draws);
        landscape
    }

    fn add(&mut self, body: Body) {
        if self.bodies.len() < MAX_BODIES {
            self.bodies.push(body);
        }
    }

    fn anywhere(&self, draws: &mut Draws) -> Place {
        Place::from_fn(|_, _| draws.between(-0.03, 1.03) * self.side)
    }

    /// How many there are of something that has one in so many square metres.
    fn one_in(&self, area: f64) -> usize {
        (self.side * self.side / area).ceil() as usize
    }

    fn add_town(&mut self, draws: &mut Draws) {
        let (street, disorder) = (draws.between(0.0, TAU), draws.magnitude(0.01, 3.0));
        let plot = |this: &Self, half: [f64; 2], draws: &mut Draws| Plot {
            centre: this.anywhere(draws),
            along: heading(street + disorder * draws.normal() + FRAC_PI_2 * draws.below(4) as f64),
            half,
        };
        if draws.chance(0.2) {
            for _ in 0..self.one_in(25_000.0) {
                let width = draws.between(10.0, 45.0).min(0.3 * self.side);
                let hall = plot(self, [width * draws.between(1.0, 1.6), width], draws);
                self.add_building(hall, draws.between(4.0, 14.0), 0.7, draws);
            }
        }
        let (size, flat_share) = (draws.magnitude(2.5, 7.5), draws.between(-0.2, 0.8));
        let storeys = if draws.chance(0.25) { draws.between(2.0, 8.0) } else { draws.between(0.0, 2.0) };
        for _ in 0..self.one_in(size * size * draws.magnitude(6.0, 50.0)) {
            let width =
                if draws.chance(0.2) { draws.between(1.2, 2.5) } else { size * draws.magnitude(0.7, 1.4) };
            let height = draws.between(2.2, 3.4)
                + if width > 2.5 { 3.0 * storeys * draws.between(0.0, 1.0).powi(2) } else { 0.0 };
            let house = plot(self, [width * draws.magnitude(1.0, 2.6), width], draws);
            self.add_building(house, height, flat_share, draws);
        }
        for _ in 0..self.one_in(draws.magnitude(150.0, 1500.0)) {
            let (length, width, height, material) = match draws.below(3) {
                0 => (2.2, 0.9, draws.between(1.3, 2.0), Material::Other),
                1 => (draws.between(3.0, 12.0), 0.12, draws.between(0.6, 2.0), Material::Other),
                _ => (
                    draws.between(2.0, 10.0),
                    draws.between(0.4, 1.5),
                    draws.between(0.8, 4.0),
                    Material::Foliage(draws.magnitude(2.0, 16.0)),
                ),
            };
            let strip = plot(self, [length, width], draws);
            if self.terrain.is_free(strip) {
                let ground = self.terrain.height(strip.centre);
                self.add(Body::prism(
                    strip,
                    [ground - 3.0, ground + height],
                    FLAT,
                    material,
                    draws.magnitude(0.3, 2.0),
                ));
            }
        }
    }

    /// A main wing with eaves of this `height`, and maybe side wings, unless the plot is taken.
    fn add_building(&mut self, plot: Plot, height: f64, flat_share: f64, draws: &mut Draws) {
        if !self.terrain.is_free(plot) {
            return;
        }
        let corners = [[1.0, 1.0], [1.0, -1.0], [-1.0, 1.0], [-1.0, -1.0]].map(|[along, across]| {
            self.terrain.height(plot.at([along * plot.half[0], across * plot.half[1]]))
        });
        let (middle, highest) =
            (corners.iter().sum::<f64>() / 4.0, corners.into_iter().fold(f64::MIN, f64::max));
        // A house stands on a levelled yard, or else its walls reach down the slope.
        let floor = match draws.chance(0.6) {
            true => {
                self.terrain.level(plot.grown(draws.between(0.3, 4.0)), middle, draws.magnitude(0.3, 5.0));
                middle
            }
            false => middle.max(highest - height + 1.0),
        };
        let pitch =
            if draws.chance(flat_share) { 0.0 } else { draws.between(0.1, 1.1).min(5.0 / plot.half[1]) };
        let roof = match draws.below(7) {
            0 => Roof::Shed(pitch / 3.0),
            1..4 => Roof::Pitched([0.0, pitch]),
            _ => Roof::Pitched([pitch; 2]),
        };
        let reflectance = draws.magnitude(0.35, 2.5);
        self.add_wing(plot, [floor, floor + height], roof, reflectance, draws);
        for _ in 0..draws.below(4) {
            let width = plot.half[1].min(8.0) * draws.between(0.4, 1.0);
            let (length, side) = (width * draws.between(1.0, 2.0), draws.between(-1.0, 1.0).signum());
            let centre = plot.at([
                plot.half[0] * draws.between(-0.9, 0.9),
                side * (plot.half[1] + length * draws.between(-0.3, 0.8)),
            ]);
            let eaves = floor + if draws.chance(0.5) { height } else { draws.between(2.2, height + 2.0) };
            let roof = if draws.chance(0.25) { Roof::Shed(draws.between(0.0, 0.2)) } else { roof };
            if eaves > self.terrain.height(centre) + 2.0 {
                self.add_wing(
                    Plot { centre, along: plot.axes()[1], half: [length, width] },
                    [floor, eaves],
                    roof,
                    reflectance,
                    draws,
                );
            }
        }
    }

    fn add_wing(
        &mut self,
        plot: Plot,
        [floor, eaves]: [f64; 2],
        roof: Roof,
        reflectance: f64,
        draws: &mut Draws,
    ) {
        self.terrain.build_on(plot.grown(-0.5));
        let part = |plot, heights, roof| Body::prism(plot, heights, roof, Material::Building, reflectance);
        let (cover, overhang) = (part(plot, [eaves - 0.2, eaves], roof), draws.between(-0.3, 0.9).max(0.0));
        // Chimneys, dormers and machines.
        for _ in 0..draws.below(1 + (plot.half[0] * plot.half[1] / 12.0).min(12.0) as usize) {
            let centre = plot.at(plot.half.map(|half| half * draws.between(-0.7, 0.7)));
            if let Some([_, top]) = cover.span(centre.push(floor), Place::zeros()) {
                let half = [(); 2].map(|()| draws.magnitude(0.3, 1.8).min(0.3 * plot.half[1]));
                self.add(part(
                    Plot { centre, half, ..plot },
                    [eaves, floor + top + draws.between(0.3, 1.8)],
                    FLAT,
                ));
            }
        }
        if matches!(roof, Roof::Pitched([_, 0.0])) && draws.chance(0.5) {
            let parapet = [eaves, eaves + draws.between(0.2, 1.1)];
            for (axis, side) in [(0, -1.0), (0, 1.0), (1, -1.0), (1, 1.0)] {
                let (mut offsets, mut half) = ([0.0; 2], plot.half);
                (offsets[axis], half[axis]) = (side * plot.half[axis], 0.15);
                self.add(part(Plot { centre: plot.at(offsets), half, ..plot }, parapet, FLAT));
            }
        }
        self.add(cover);
        self.add(part(plot.grown(-overhang), [floor - 30.0, eaves - 0.1], FLAT));
    }

    /// Trees, scrub and tall grass. Each grows in patches, which may be a closed canopy.
    fn add_plants(&mut self, draws: &mut Draws) {
        let (thickness, conifer_share) = (draws.magnitude(0.4, 8.0), draws.between(-0.6, 0.6));
        for (least, most, share) in [(5.0, 24.0, 0.85), (1.2, 5.0, 0.85), (0.3, 0.9, 0.5)] {
            let (typical, patches) =
                (draws.magnitude(least, most), Hills::new(&[25.0, 40.0, 60.0, 90.0], 0.15, draws));
            let (edge, crown) = (draws.between(-0.8, 1.2), 1.0 + 0.25 * typical);
            let count = self.one_in(crown * crown * draws.magnitude(1.5, 25.0)).min(MAX_BODIES / 3);
            for _ in 0..if draws.chance(share) { count } else { 0 } {
                let (place, radius) = (self.anywhere(draws), crown * draws.magnitude(0.6, 1.5));
                let trunk = Plot { centre: place, along: Place::x(), half: [0.3 * radius; 2] };
                if (patches.at(place) > edge || draws.chance(0.08)) && self.terrain.is_free(trunk) {
                    let foliage =
                        Material::Foliage(thickness * draws.magnitude(0.6, 1.6) * (1.0 + 2.0 / typical));
                    self.add_plant(
                        place,
                        [radius, typical * draws.magnitude(0.65, 1.4)],
                        foliage,
                        conifer_share,
                        draws,
                    );
                }
            }
        }
    }

    fn add_plant(
        &mut self,
        place: Place,
        [radius, height]: [f64; 2],
        foliage: Material,
        conifer_share: f64,
        draws: &mut Draws,
    ) {
        let (ground, reflectance) = (self.terrain.height(place), draws.magnitude(0.5, 1.3));
        let mut lobe = |place, middle, radii| {
            self.add(Body::ellipsoid(place, ground + middle, radii, foliage, reflectance))
        };
        if height < 3.0 {
            lobe(place, 0.3 * height, [radius, 0.7 * height]);
        } else if draws.chance(conifer_share) {
            for tier in [0.25, 0.5, 0.75, 1.0] {
                lobe(place, height * (1.0 - 0.7 * tier), [0.8 * radius * tier, 0.18 * height]);
            }
        } else {
            // From a palm's flat crown to one that reaches the ground.
            let depth = height * draws.between(0.12, 0.5);
            lobe(place, height - depth, [0.8 * radius, depth]);
            for _ in 0..(radius * 1.5) as usize {
                let (offset, size) = (draws.direction() * 0.7, radius * draws.between(0.25, 0.5));
                lobe(
                    place + offset.xy() * radius,
                    height - depth + offset.z.abs() * depth,
                    [size, size.min(depth)],
                );
            }
        }
    }
}
