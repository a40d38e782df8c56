//! Square rasters of heights, row by row. An empty pixel is infinitely high.

use std::collections::BTreeSet;

use super::tile::Tile;

/// The first cell of each page of this `side` that holds any of the tile. Pages keep a raster's size from depending on
/// the tile's extent.
pub(super) fn pages(tile: &Tile, side: i32) -> BTreeSet<[i32; 2]> {
    let mut corners = BTreeSet::new();
    for cell in &tile.cells {
        corners.insert(cell.place.map(|place| place.div_euclid(side) * side));
    }
    corners
}

/// Fills `raster` with the lowest of `lowest` within `reach` of each pixel.
pub(super) fn erode(lowest: &[f32], reach: usize, raster: &mut [f32], spare: &mut [f32]) {
    raster.copy_from_slice(lowest);
    spread(raster, spare, reach, f32::min);
}

/// Fills `raster` with the morphological opening of `lowest`: the highest of the lowest. That follows a slope, and
/// passes under whatever is narrower than twice the `reach`.
pub(super) fn open(lowest: &[f32], reach: usize, raster: &mut [f32], spare: &mut [f32]) {
    erode(lowest, reach, raster, spare);
    // An empty pixel beyond the tile's edge would see only the roof that the edge cuts.
    for (value, _) in raster.iter_mut().zip(lowest).filter(|(_, lowest)| lowest.is_infinite()) {
        *value = f32::NEG_INFINITY;
    }
    spread(raster, spare, reach, f32::max);
}

/// `pick`s over a square around each pixel, tripling its side each turn. Within `reach` of the raster's
/// edge the result is meaningless.
fn spread(raster: &mut [f32], spare: &mut [f32], reach: usize, pick: impl Fn(f32, f32) -> f32) {
    let (side, mut covered) = (raster.len().isqrt(), 0);
    while covered < reach {
        let step = (2 * covered + 1).min(reach - covered);
        for shift in [step, step * side] {
            spare.copy_from_slice(raster);
            for ((value, before), after) in raster[shift..].iter_mut().zip(&*spare).zip(&spare[2 * shift..]) {
                *value = pick(*value, pick(*before, *after));
            }
        }
        covered += step;
    }
}
