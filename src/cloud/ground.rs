//! Guesses at the ground's height under each cell of a tile, from the lowest points around it. No label is used.

use super::raster::{erode, open, pages};
use super::tile::{SQUARE, Tile};
use crate::size::{FLOAT, resident};

/// Each guess's reach in cells, and whether it is an opening. That keeps a stray low point to its own cell, where the
/// plain lowest sees under a canopy.
const GUESSES: [(usize, bool); 6] = [(0, false), (1, false), (3, false), (4, true), (12, true), (32, true)];
pub(crate) const GROUNDS: usize = GUESSES.len();

const PAGE: i32 = 4 * SQUARE;
const MARGIN: i32 = 2 * GUESSES[GROUNDS - 1].0 as i32;
const SIDE: usize = (PAGE + 2 * MARGIN) as usize;
/// What [`grounds`] holds besides its result and a list of pages.
pub(crate) const RASTER_BYTES: usize = 3 * SIDE * SIDE * FLOAT;

/// Of the guesses for so many cells.
pub(crate) fn ground_bytes(cells: usize) -> usize {
    resident(cells * GROUNDS * FLOAT)
}

/// For each cell, from the nearest guess to the widest.
pub(crate) fn grounds(tile: &Tile) -> Vec<[f32; GROUNDS]> {
    let mut grounds = vec![[0.0; GROUNDS]; tile.cells.len()];
    let [mut lowest, mut raster, mut spare] = [(); 3].map(|()| vec![0.0; SIDE * SIDE]);
    for corner in pages(tile, PAGE) {
        let within =
            |margin: i32| tile.cells_in(corner.map(|first| first - margin..=first + PAGE + margin - 1));
        let pixel = |cell: usize| {
            (0..2).fold(0, |pixel, axis| {
                pixel * SIDE + (tile.cells[cell].place[axis] - corner[axis] + MARGIN) as usize
            })
        };
        lowest.fill(f32::INFINITY);
        for cell in within(MARGIN) {
            lowest[pixel(cell)] = tile.points[tile.points_of(cell)]
                .iter()
                .map(|point| point.height)
                .fold(f32::INFINITY, f32::min);
        }
        fill_pits(&mut lowest);
        for (guess, (reach, is_opening)) in GUESSES.into_iter().enumerate() {
            let filter = if is_opening { open } else { erode };
            filter(&lowest, reach, &mut raster, &mut spare);
            within(0).for_each(|cell| grounds[cell][guess] = raster[pixel(cell)]);
        }
    }
    grounds
}

/// Raises a cell that lies far below nearly all around it, as a false return does, to the lowest of those.
fn fill_pits(lowest: &mut [f32]) {
    const REACH: usize = SQUARE as usize / 2;
    const DEPTH: f32 = SQUARE as f32 / 8.0;
    const MAX_COMPANY: usize = 3;
    for (y, x) in (REACH..SIDE - REACH).flat_map(|y| (REACH..SIDE - REACH).map(move |x| (y, x))) {
        // The cell's own row comes first, where company is likeliest.
        let rows = (y..=y + REACH).chain(y - REACH..y);
        let (around, limit) = (
            rows.flat_map(|row| &lowest[row * SIDE + x - REACH..][..=2 * REACH]),
            lowest[y * SIDE + x] + DEPTH,
        );
        if limit.is_finite() && around.clone().filter(|&&other| other < limit).nth(MAX_COMPANY).is_none() {
            let others = around.copied().filter(|other| (limit..f32::INFINITY).contains(other));
            if others.clone().nth(4 * MAX_COMPANY).is_some() {
                lowest[y * SIDE + x] = others.fold(f32::INFINITY, f32::min);
            }
        }
    }
}
