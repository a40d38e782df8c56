//! The points that won a channel of a max, each listed once.
//!
//! A patch's record is their count, then each channel's place in the list or -1, then the list, then a mark for each point.

use burn::tensor::DType;
use cubecl::prelude::*;

use crate::ops::gpu::{Buffer, CubeTensor, launch};
use crate::ops::gpu_layout::UNITS;

/// Where the places start in a record.
pub(super) const PLACES: usize = 1;

/// The sizes of a record. Without a max its `len` is 0.
#[derive(CubeLaunch, CubeType)]
pub(super) struct Record {
    pub(super) len: usize,
    /// The channels.
    pub(super) width: usize,
    /// The rows that a patch has in the backward pass.
    pub(super) rows: usize,
}

pub(super) fn record_len(width: usize, rows: usize, points: usize) -> usize {
    PLACES + width + rows + points
}

/// The records of so many `patches` from the `first` on, from the `winners` of all.
pub(super) fn list(
    winners: &CubeTensor,
    first: usize,
    patches: usize,
    [width, rows, points]: [usize; 3],
) -> CubeTensor {
    let len = record_len(width, rows, points);
    let records = winners.empty([patches * len], DType::I32);
    launch!(list_winners[winners, patches * UNITS](winners.arg(), records.arg(), first, patches, RecordLaunch::new(len, width, rows)));
    records
}

/// A cube takes a patch, and each unit counts a span of its points.
#[cube(launch)]
fn list_winners(winners: &[i32], records: &mut [i32], first: usize, patches: usize, record: Record) {
    if CUBE_POS >= patches {
        terminate!();
    }
    let (start, own, unit) = (CUBE_POS * record.len, (first + CUBE_POS) * record.width, UNIT_POS as usize);
    let list = start + PLACES + record.width;
    let marks = list + record.rows;
    let points = start + record.len - marks;
    for point in range_stepped(unit, points, UNITS) {
        records[marks + point] = 0;
    }
    sync_storage();
    for channel in range_stepped(unit, record.width, UNITS) {
        if winners[own + channel] >= 0 {
            records[marks + winners[own + channel] as usize] = 1;
        }
    }
    sync_storage();
    let span = points.div_ceil(UNITS);
    let (from, to) = ((unit * span).min(points), ((unit + 1) * span).min(points));
    let (mut counts, mut count) = (Shared::<[i32]>::new_slice(UNITS), 0i32.runtime());
    for point in from..to {
        count += records[marks + point];
    }
    counts[unit] = count;
    sync_cube();
    let mut place = 0i32.runtime();
    for earlier in 0..unit {
        place += counts[earlier];
    }
    for point in from..to {
        if records[marks + point] == 1 {
            records[marks + point] = place;
            records[list + place as usize] = point as i32;
            place += 1;
        }
    }
    if unit == UNITS - 1 {
        records[start] = place;
    }
    sync_storage();
    for channel in range_stepped(unit, record.width, UNITS) {
        let winner = winners[own + channel];
        records[start + PLACES + channel] =
            select(winner >= 0, records[marks + winner.max(0) as usize], -1i32);
    }
}
