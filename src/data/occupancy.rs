//! Pairs of grids cut from scans: a thinned occupancy, and the whole one that it is to be completed to.
//!
//! A voxel's channels are its parts: 8 channels split it in 2 x 2 x 2, 27 in 3 x 3 x 3, and so on.

use serde::Serialize;

use super::Piece;
use super::tiles::{Cutter, random_square};
use crate::cloud::{Tile, TileSurvey};
use crate::error::{Error, Result};
use crate::random::Key;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Occupancy {
    /// Voxels along a side.
    pub(crate) grid: usize,
    /// A voxel's side, in the scan's units.
    pub(crate) voxel: f64,
    /// The share of the occupied parts that the input keeps.
    pub(crate) keep: f64,
    /// Of the input and the target.
    #[serde(skip)]
    pub(crate) channels: [usize; 2],
}

impl Occupancy {
    /// Parts along a voxel's side, in the input and in the target.
    pub(crate) fn parts(&self) -> [usize; 2] {
        self.channels.map(|channels| (channels as f64).cbrt().round() as usize)
    }

    pub(super) fn check_channels(&self) -> Result<()> {
        match (0..2).find(|&array| self.parts()[array].pow(3) != self.channels[array]) {
            Some(array) => Err(Error::Usage(format!(
                "model.{}_channels: a scan fills the parts of a voxel, so expected a cube such as 8, 27 or 64, found {}; \
                 or set data.path to an .npz, or pass --input SHAPE to summary and bench",
                ["in", "out"][array],
                self.channels[array]
            ))),
            None => Ok(()),
        }
    }
}

impl Cutter for Occupancy {
    type Notes = ();

    fn shapes(&self) -> Vec<Vec<usize>> {
        self.channels.map(|channels| vec![self.grid, self.grid, self.grid, channels]).into()
    }

    /// A surface through the grid.
    fn points(&self) -> usize {
        (self.grid * self.parts()[1]).pow(2)
    }

    fn centres(&self, survey: &TileSurvey) -> usize {
        survey.facts.points
    }

    fn announce(&self, _: &[TileSurvey]) -> Result<()> {
        Ok(())
    }

    fn notes(&self, _: &Tile) {}

    fn notes_bytes(&self, _: &TileSurvey) -> [usize; 2] {
        [0, 0]
    }

    fn cut(&self, tile: &Tile, (): &(), key: Key, piece: &Piece, values: &mut [f32]) {
        let (centre, side) =
            (&tile.points[key.with_name("centre").below(tile.points.len())], self.grid as f32);
        let (bottom, thinning) =
            (centre.height - side * (0.25 + key.with_name("z").unit() / 2.0), key.with_name("keep"));
        let (parts, finest) = (self.parts()[piece.array], self.parts()[1]);
        tile.for_each_in(&random_square(centre.place(), side.into(), key), |_, point, [y, x]| {
            let place = [(tile.points[point].height - bottom) / side, y, x];
            let in_parts = |parts: usize| {
                place.map(|place| ((place * side * parts as f32) as usize).min(self.grid * parts - 1))
            };
            let is_kept =
                || f64::from(in_parts(finest).into_iter().fold(thinning, Key::with).unit()) < self.keep;
            let [z, y, x] = in_parts(parts);
            if (0.0..1.0).contains(&place[0])
                && piece.slices.contains(&(z / parts))
                && (piece.array == 1 || is_kept())
            {
                let voxel =
                    ((z / parts - piece.slices.start) * self.grid + y / parts) * self.grid + x / parts;
                values[((voxel * parts + z % parts) * parts + y % parts) * parts + x % parts] = 1.0;
            }
        });
    }
}
