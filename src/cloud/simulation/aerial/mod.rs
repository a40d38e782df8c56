//! Tiles that a classifier has never seen: simulated ones, and parts of real ones as if on other ground and from
//! another sensor.

mod body;
mod flight;
mod landscape;
mod terrain;

use flight::Flight;
use landscape::{Landscape, MAX_BODIES};
use terrain::{Hills, Place, Scarps};

use super::Draws;
use crate::cloud::{NO_CLASS, SQUARE, Tile, TilePoint};
use crate::random::Key;
use crate::size::MIB;

/// In any tile that is made here.
pub(crate) const MAX_POINTS: usize = 120_000;
/// Likewise, along a side, in [`SQUARE`]s.
const MAX_SQUARES: f64 = 7.0;
pub(crate) const MAX_CELLS: usize = (MAX_SQUARES as usize * SQUARE as usize + 2).pow(2);
/// What making a tile holds besides it: the bodies, and the terrain and the bins.
pub(crate) const MAKING_BYTES: usize = MAX_BODIES * size_of::<body::Body>() + 2 * MIB;
/// Those of simulated tiles: LAS's ground, its three heights of vegetation, and its buildings.
pub(crate) const CLASSES: [i16; 5] = [flight::GROUND, 3, 4, 5, flight::BUILDING];
/// The points a square metre of simulated tiles.
const DENSITIES: [f64; 2] = [0.25, 40.0];

/// The side in cells of a tile with so many points in a square. Small tiles teach what an edge looks like.
fn draw_side(points_a_square: f64, draws: &mut Draws) -> f64 {
    let most = (0.75 * MAX_POINTS as f64 / points_a_square).sqrt().min(MAX_SQUARES);
    f64::from(SQUARE) * most * draws.between(0.55, 1.0)
}

fn add(points: &mut Vec<TilePoint>, mut point: TilePoint) {
    if points.len() < MAX_POINTS {
        point.index = points.len() as u32;
        points.push(point);
    }
}

/// A tile with LAS's classes. A dense tile's square has a side of `block` metres, and `growth` gives that of a tile
/// with so many points in such a square.
pub(crate) fn simulated(key: Key, block: f64, growth: impl Fn(f64) -> f64) -> Tile {
    let draws = &mut Draws(key);
    let least = if draws.chance(0.6) { 8.0 } else { DENSITIES[0] };
    let density = draws.magnitude(least, DENSITIES[1]);
    let growth = growth(density * block * block);
    let cell = block * growth / f64::from(SQUARE);
    let side = cell * draw_side(density * (block * growth).powi(2), draws);
    let landscape = Landscape::generate(side, draws);
    let (flight, passes) = (Flight::new(&landscape, side, draws), 1 + draws.below(3));
    let mut points = Vec::with_capacity(MAX_POINTS);
    for _ in 0..passes {
        // Most pulses have one echo.
        flight.pass(0.85 * density / passes as f64, draws, |echo| {
            let position = echo.position / cell;
            if position.xy().iter().all(|&at| (0.0..side / cell).contains(&at)) {
                let mut point = TilePoint::at(position.xy().into(), position.z as f32);
                (point.intensity, point.class, point.returns) =
                    (echo.intensity as f32, echo.class, echo.returns);
                add(&mut points, point);
            }
        });
    }
    if draws.chance(0.15) {
        add_false_returns(&mut points, cell, draws);
    }
    Tile::new(vary_sensor(points, draws), MAX_CELLS, growth)
}

/// Moves a few points far down, as reflections do.
fn add_false_returns(points: &mut [TilePoint], cell: f64, draws: &mut Draws) {
    let count = points.len();
    for _ in 0..draws.below(12).min(count) {
        let point = &mut points[draws.below(count)];
        (point.height, point.class) = (point.height - (draws.magnitude(0.5, 20.0) / cell) as f32, NO_CLASS);
    }
}

/// A part of `tile` around its point `centre`. The tile has so many `points_a_square`. If it `is_varied`, the part may
/// be thinned, its ground bent, and its sensor changed.
pub(crate) fn part(
    tile: &Tile,
    centre: usize,
    points_a_square: f64,
    is_varied: bool,
    key: Key,
    growth: impl Fn(f64) -> f64,
) -> Tile {
    let draws = &mut Draws(key);
    let is_thinned = is_varied && tile.growth == 1.0 && draws.chance(0.3);
    let share = if is_thinned { draws.magnitude(0.1, 1.0) } else { 1.0 };
    // Blocks hold no more than a few thousand points, so a very dense tile loses nothing by this.
    let share = share.min(MAX_POINTS as f64 / 12.0 / points_a_square);
    let scale = if is_thinned { growth(points_a_square * share) } else { 1.0 };
    let side = scale * draw_side(points_a_square * share * scale * scale, draws);
    let corner = tile.points[centre].place().map(|at| (at - side * draws.between(0.2, 0.8)).floor());
    let slope = if is_varied && draws.chance(0.5) { draws.between(0.0, 0.4) } else { 0.0 };
    let hills =
        Hills::new(&[400.0, 200.0, 120.0], slope * draws.between(0.0, 0.8), draws).tilted(slope, draws);
    let scarps = if is_varied && draws.chance(0.25) { 1 + draws.below(2) } else { 0 };
    let scarps = Scarps::new(scarps, side, 20.0 / tile.growth, draws);
    let noise = if is_varied && draws.chance(0.15) { draws.between(0.0, 0.07) / tile.growth } else { 0.0 };

    let cells = || tile.cells_in(corner.map(|first| first as i32..=(first + side) as i32 - 1));
    let count: usize = cells().map(|cell| tile.points_of(cell).len()).sum();
    let (share, mut points) =
        (share.min(0.98 * MAX_POINTS as f64 / count as f64), Vec::with_capacity(MAX_POINTS));
    for index in cells().flat_map(|cell| tile.points_of(cell)) {
        if index == centre || draws.chance(share) {
            let old = &tile.points[index];
            let place = Place::from(old.place()) - Place::from(corner);
            let height =
                f64::from(old.height) + hills.at(place) + scarps.at(place) + noise * draws.between(-1.7, 1.7);
            let mut point = TilePoint::at((place / scale).into(), (height / scale) as f32);
            (point.intensity, point.class, point.returns) = (old.intensity, old.class, old.returns);
            add(&mut points, point);
        }
    }
    Tile::new(if is_varied { vary_sensor(points, draws) } else { points }, MAX_CELLS, tile.growth * scale)
}

/// Changes the contrast of the intensities and how bright roofs and plants are. Sometimes it drops the intensities, the
/// return numbers, or later returns, as under a closed canopy.
fn vary_sensor(mut points: Vec<TilePoint>, draws: &mut Draws) -> Vec<TilePoint> {
    let (has_intensity, has_returns) = (draws.chance(0.7), draws.chance(0.8));
    if draws.chance(0.25) && points.iter().any(|point| point.returns[0] <= 1) {
        let stopped = draws.between(0.3, 1.2);
        points.retain_mut(|point| {
            let (is_first, is_stopped) = (point.returns[0] <= 1, draws.chance(stopped));
            if is_first && is_stopped {
                point.returns[1] = point.returns[0];
            }
            is_first || !is_stopped
        });
    }
    let contrast = draws.magnitude(0.5, 1.6) as f32;
    let [roofs, plants] = [0.6, 0.4].map(|spread| (spread * draws.between(-1.0, 1.0)).exp() as f32);
    for (point, index) in points.iter_mut().zip(0..) {
        point.index = index;
        let brightness = match point.class {
            flight::BUILDING => roofs,
            4 | 5 => plants,
            _ => 1.0,
        };
        point.intensity =
            if has_intensity { brightness * point.intensity.max(0.0).powf(contrast) } else { 0.0 };
        point.returns = if has_returns { point.returns } else { [0; 2] };
    }
    points
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::cloud::grounds;
    use crate::random::Purpose;

    fn growth(points_a_square: f64) -> f64 {
        (2048.0 / points_a_square).sqrt().clamp(1.0, 6.0)
    }

    #[test]
    fn simulated_tiles_and_their_parts_fit_their_bounds_and_have_classes_that_suit_their_heights() {
        let (mut classes, mut heights) = (BTreeSet::new(), [[0.0; 2]; 2]);
        for seed in 0..12 {
            let key = Key::new(seed, Purpose::Scenes);
            let whole = simulated(key, 16.0, growth);
            let varied = part(&whole, whole.points.len() / 2, 4000.0, true, key.with(0), growth);
            for tile in [whole, varied] {
                assert!((1000..=MAX_POINTS).contains(&tile.points.len()) && tile.cells.len() <= MAX_CELLS);
                for (cell, grounds) in grounds(&tile).into_iter().enumerate() {
                    for point in &tile.points[tile.points_of(cell)] {
                        assert!(point.height.is_finite() && point.intensity.is_finite());
                        classes.insert(point.class);
                        if let Some(index) =
                            [flight::GROUND, flight::BUILDING].iter().position(|&class| class == point.class)
                        {
                            // Only a narrow opening follows a mountainside, and only a wide one sees under a roof.
                            let metres = f64::from(point.height - grounds[[3, 5][index]]) * tile.growth / 2.0;
                            heights[index] =
                                [heights[index][0] + f64::from(metres > 2.0), heights[index][1] + 1.0];
                        }
                    }
                }
            }
        }
        assert_eq!(Vec::from_iter(classes), [NO_CLASS, 2, 3, 4, 5, 6]);
        let [ground, building] = heights.map(|[raised, all]| raised / all);
        assert!(
            ground < 0.1 && building > 0.7,
            "{ground} of the ground and {building} of the buildings are raised"
        );
    }
}
