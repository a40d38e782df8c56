//! How far each cell of a tile is raised by abrupt steps. That tells a wide flat roof, which only a wall leads up to,
//! from a hilltop, which a slope leads up to. From within one block both are level ground.
//!
//! A cell's figure is the least sum of steps on any way to it from the ground. The ground is where the lowest points
//! touch an opening that is wider than nearly any roof. No label is used.

use super::ground::GROUNDS;
use super::raster::{open, pages};
use super::tile::{SQUARE, Tile};
use crate::size::FLOAT;

/// A pixel's side in cells. With fewer, many pixels would be empty, and many under trees would have no ground.
const PIXEL: i32 = 2;
// In pixels.
const REACH: usize = 2 * SQUARE as usize;
const PAGE: usize = 4 * SQUARE as usize;
const MARGIN: usize = 2 * REACH;
const SIDE: usize = PAGE + 2 * MARGIN;
/// In cells: neighbouring pixels of a dense tile that differ by more have a step between them.
const LEAST_STEP: f32 = 1.5;
/// Each round follows a way through two more of its bends.
const MAX_ROUNDS: usize = 4;
/// What [`steps`] holds besides its result and a list of pages.
pub(crate) const STEPS_RASTER_BYTES: usize = 3 * SIDE * SIDE * FLOAT;

/// For each cell, in cells. The first of its `grounds` is its lowest point, unless that is a false return.
pub(crate) fn steps(tile: &Tile, grounds: &[[f32; GROUNDS]]) -> Vec<f32> {
    let (page, margin) = (PIXEL * PAGE as i32, PIXEL * MARGIN as i32);
    // Walls are no higher in a sparse tile, but slopes rise more from one of its pixels to the next.
    let least_step = LEAST_STEP / tile.growth.sqrt() as f32;
    let mut steps = vec![0.0; tile.cells.len()];
    let [mut lowest, mut raised, mut spare] = [(); 3].map(|()| vec![0.0; SIDE * SIDE]);
    for corner in pages(tile, page) {
        let within =
            |margin: i32| tile.cells_in(corner.map(|first| first - margin..=first + page + margin - 1));
        let pixel = |cell: usize| {
            let [row, column] =
                [0, 1].map(|axis| (tile.cells[cell].place[axis] - corner[axis] + margin) / PIXEL);
            row as usize * SIDE + column as usize
        };
        lowest.fill(f32::INFINITY);
        for cell in within(margin) {
            lowest[pixel(cell)] = grounds[cell][0].min(lowest[pixel(cell)]);
        }
        open(&lowest, REACH, &mut raised, &mut spare);
        for (index, (raised, lowest)) in raised.iter_mut().zip(&lowest).enumerate() {
            // The opening is exact on the page alone, but it is never too high where its window fits.
            let has_window = [index / SIDE, index % SIDE].iter().all(|at| (REACH..SIDE - REACH).contains(at));
            *raised =
                if has_window && lowest.is_finite() { (lowest - *raised).max(0.0) } else { f32::INFINITY };
        }
        relax(&lowest, least_step, &mut raised);
        within(0).for_each(|cell| steps[cell] = raised[pixel(cell)]);
    }
    steps
}

/// Lowers each pixel of `raised` to what it costs to come from a neighbour, sweeping down the raster and up again.
fn relax(lowest: &[f32], least_step: f32, raised: &mut [f32]) {
    const NEIGHBOURS: [usize; 4] = [1, SIDE - 1, SIDE, SIDE + 1];
    let mut improve = |pixel: usize, neighbours: [usize; 4]| {
        let before = raised[pixel];
        if before == 0.0 || lowest[pixel].is_infinite() {
            return false;
        }
        for other in neighbours {
            let step = (lowest[pixel] - lowest[other]).abs();
            raised[pixel] = raised[pixel].min(raised[other] + if step > least_step { step } else { 0.0 });
        }
        raised[pixel] < before
    };
    let inner = || (1..SIDE - 1).flat_map(|row| row * SIDE + 1..(row + 1) * SIDE - 1);
    for _ in 0..MAX_ROUNDS {
        let mut has_changed = false;
        inner().for_each(|pixel| has_changed |= improve(pixel, NEIGHBOURS.map(|back| pixel - back)));
        inner().rev().for_each(|pixel| has_changed |= improve(pixel, NEIGHBOURS.map(|ahead| pixel + ahead)));
        if !has_changed {
            break;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cloud::{TilePoint, grounds};

    #[test]
    fn a_roof_of_five_blocks_is_raised_by_its_wall_and_a_higher_hill_is_not_raised() {
        let is_roof = |y: i32, x: i32| (20..180).contains(&y) && (-180..-20).contains(&x);
        let height = |y: i32, x: i32| match is_roof(y, x) {
            true => 12.0,
            false => (40.0 - 0.5 * ((y - 100) as f32).hypot((x - 100) as f32)).max(0.0),
        };
        let places = (0..200).flat_map(|y| (-200..200).map(move |x| (y, x)));
        let points = places.map(|(y, x)| TilePoint::at([y.into(), x.into()], height(y, x))).collect();
        let tile = Tile::new(points, 0, 1.0);
        for (cell, raised) in tile.cells.iter().zip(steps(&tile, &grounds(&tile))) {
            let [y, x] = cell.place;
            assert_eq!(raised, if is_roof(y, x) { 12.0 } else { 0.0 }, "at {y}, {x}");
        }
    }
}
