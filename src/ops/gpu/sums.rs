//! Sums down the columns of `[groups, rows, columns]`, in a fixed order.
//!
//! Units side by side take neighbouring elements, whatever the columns, and each goes down its own piece of the rows.

use burn::tensor::DType;
use cubecl::features::Plane;
use cubecl::prelude::*;

use super::{Buffer, CubeTensor, launch};
use crate::ops::deferred::gpu::normalised;
use crate::ops::gpu_layout::{UNITS, pieces};

/// More pieces than this are added by a cube for each column.
const FEW_PIECES: usize = 64;

/// What is summed. The last two give two sums, one row of columns after the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::ops) enum Term {
    Values,
    /// The distances from the norm's mean, and their squares.
    Centred,
    /// The gradient that gets back through the ReLU, and that times the distance from the mean.
    Passed,
}

impl Term {
    fn count(self) -> usize {
        if matches!(self, Self::Centred | Self::Passed) { 2 } else { 1 }
    }
}

#[derive(Clone, Copy)]
pub(in crate::ops) struct Sums<'a> {
    pub(in crate::ops) values: &'a CubeTensor,
    pub(in crate::ops) start: usize,
    pub(in crate::ops) shape: [usize; 3],
    pub(in crate::ops) term: Term,
    /// Coefficients and slope.
    pub(in crate::ops) norm_act: Option<(&'a CubeTensor, f32)>,
    pub(in crate::ops) gradient: Option<&'a CubeTensor>,
}

/// Where the groups' sums go.
pub(in crate::ops) struct Destination<'a> {
    pub(in crate::ops) tensor: &'a CubeTensor,
    pub(in crate::ops) start: usize,
    pub(in crate::ops) stride: usize,
    /// Whether what it holds is added.
    pub(in crate::ops) adds: bool,
}

impl Destination<'_> {
    fn arg(&self) -> PlaceLaunch {
        PlaceLaunch::new(self.start, self.stride, self.adds.into())
    }
}

impl<'a> Sums<'a> {
    pub(in crate::ops) fn of(values: &'a CubeTensor, start: usize, shape: [usize; 3]) -> Self {
        Self { values, start, shape, term: Term::Values, norm_act: None, gradient: None }
    }

    /// Flat.
    pub(in crate::ops) fn total(self) -> CubeTensor {
        let stride = self.term.count() * self.shape[2];
        let tensor = self.values.empty([self.shape[0] * stride], DType::F32);
        self.write(Destination { tensor: &tensor, start: 0, stride, adds: false });
        tensor
    }

    pub(in crate::ops) fn write(self, output: Destination) {
        let [groups, rows, columns] = self.shape;
        let (pieces, width) = (pieces(rows, groups * columns), self.term.count() * columns);
        if pieces == 1 {
            return self.launch(1, &output);
        }
        let partial = self.values.empty([groups * pieces * width], DType::F32);
        self.launch(pieces, &Destination { tensor: &partial, start: 0, stride: width, adds: false });
        if pieces <= FEW_PIECES {
            return Sums::of(&partial, 0, [groups, pieces, width]).launch(1, &output);
        }
        launch!(join_pieces[partial, groups * width * UNITS](partial.arg(), output.tensor.arg(), output.arg(), groups, pieces, width, has_planes(&partial)));
    }

    fn launch(&self, pieces: usize, output: &Destination) {
        let (Self { values, shape: [groups, rows, columns], .. }, (norm_act, slope)) =
            (*self, self.norm_act.unwrap_or((self.values, 1.0)));
        launch!(sum_pieces[values, groups * pieces * columns](
            values.arg(),
            norm_act.arg(),
            self.gradient.unwrap_or(values).arg(),
            output.tensor.arg(),
            output.arg(),
            PiecesLaunch::new(self.start, groups, pieces, rows, columns),
            slope,
            self.term,
        ));
    }
}

/// `[2, columns]`: the mean of each column of dense `values`, and its sum of squares about that mean. They are read once.
pub(in crate::ops) fn moments(values: &CubeTensor, [rows, columns]: [usize; 2]) -> CubeTensor {
    let count = pieces(rows, columns);
    let ([partial, both], all) =
        ([count, 1].map(|count| values.empty([2 * count, columns], DType::F32)), || {
            PiecesLaunch::new(0, 1, count, rows, columns)
        });
    launch!(measure_pieces[values, count * columns](values.arg(), partial.arg(), all()));
    launch!(join_moments[values, columns * UNITS](partial.arg(), both.arg(), all(), has_planes(values)));
    both
}

fn has_planes(on: &CubeTensor) -> bool {
    on.client.features().plane.contains(Plane::Ops)
}

#[derive(CubeLaunch, CubeType)]
struct Place {
    start: usize,
    stride: usize,
    adds: u32,
}

#[derive(CubeLaunch, CubeType)]
struct Pieces {
    start: usize,
    groups: usize,
    count: usize,
    rows: usize,
    columns: usize,
}

#[cube]
fn put(output: &mut [f32], place: &Place, row: usize, column: usize, sum: f32) {
    let index = place.start + row * place.stride + column;
    output[index] = select(place.adds == 1, output[index] + sum, sum);
}

#[cube(launch)]
fn sum_pieces(
    values: &[f32],
    norm_act: &[f32],
    gradient: &[f32],
    output: &mut [f32],
    place: Place,
    pieces: Pieces,
    slope: f32,
    #[comptime] term: Term,
) {
    let (piece, column) = (ABSOLUTE_POS / pieces.columns, ABSOLUTE_POS % pieces.columns);
    let group = piece / pieces.count;
    if group >= pieces.groups {
        terminate!();
    }
    let (mut row, mut first, mut second) = (piece % pieces.count, 0.0f32.runtime(), 0.0f32.runtime());
    while row < pieces.rows {
        let index = pieces.start + (group * pieces.rows + row) * pieces.columns + column;
        let value = values[index];
        match term {
            Term::Values => first += value,
            Term::Centred => {
                let centred = value - norm_act[column];
                first += centred;
                second += centred * centred;
            }
            Term::Passed => {
                let (centred, u) = normalised(value, norm_act, column, pieces.columns);
                let passed = select(u > 0.0, gradient[index], gradient[index] * slope);
                first += passed;
                second += passed * centred;
            }
        }
        row += pieces.count;
    }
    put(output, &place, piece, column, first);
    if comptime![term.count() == 2] {
        put(output, &place, piece, pieces.columns + column, second);
    }
}

#[cube(launch)]
fn join_pieces(
    partial: &[f32],
    output: &mut [f32],
    place: Place,
    groups: usize,
    pieces: usize,
    columns: usize,
    #[comptime] has_planes: bool,
) {
    let (group, column, unit) = (CUBE_POS / columns, CUBE_POS % columns, UNIT_POS as usize);
    if group >= groups {
        terminate!();
    }
    let (mut piece, mut sum) = (unit, 0.0f32.runtime());
    while piece < pieces {
        sum += partial[(group * pieces + piece) * columns + column];
        piece += UNITS;
    }
    let total = cube_sum(sum, has_planes);
    if unit == 0 {
        put(output, &place, group, column, total);
    }
}

/// The sum of all units' `own`, for each of them.
#[cube]
fn cube_sum(own: f32, #[comptime] has_planes: bool) -> f32 {
    let (unit, mut sum) = (UNIT_POS as usize, own);
    // One unit of each plane speaks for it, wherever the device has put that plane's units.
    if has_planes {
        let of_plane = plane_sum(sum);
        sum = select(UNIT_POS_PLANE == 0, of_plane, 0.0f32);
    }
    let mut sums = Shared::<[f32]>::new_slice(UNITS);
    sums[unit] = sum;
    sync_cube();
    if unit < 16 {
        for other in 1..UNITS / 16 {
            sum += sums[unit + 16 * other];
        }
        sums[unit] = sum;
    }
    sync_cube();
    let mut total = 0.0f32;
    for other in 0..16usize {
        total += sums[other];
    }
    sync_cube();
    total
}

/// Each piece's mean and sum of squares, by Welford's update. Values are taken about the piece's first, which keeps their digits.
#[cube(launch)]
fn measure_pieces(values: &[f32], partial: &mut [f32], pieces: Pieces) {
    let (piece, column) = (ABSOLUTE_POS / pieces.columns, ABSOLUTE_POS % pieces.columns);
    if piece >= pieces.count {
        terminate!();
    }
    let (origin, mut count) = (values[ABSOLUTE_POS], 0.0f32.runtime());
    let (mut mean, mut squares) = (0.0f32.runtime(), 0.0f32.runtime());
    for row in range_stepped(piece, pieces.rows, pieces.count) {
        let value = values[row * pieces.columns + column] - origin;
        let gap = value - mean;
        count += 1.0;
        mean += gap / count;
        squares += gap * (value - mean);
    }
    partial[2 * piece * pieces.columns + column] = origin + mean;
    partial[(2 * piece + 1) * pieces.columns + column] = squares;
}

/// A cube takes a column.
#[cube(launch)]
fn join_moments(partial: &[f32], both: &mut [f32], pieces: Pieces, #[comptime] has_planes: bool) {
    let (column, unit) = (CUBE_POS, UNIT_POS as usize);
    if column >= pieces.columns {
        terminate!();
    }
    let (origin, mut gaps, mut squares) = (partial[column], 0.0f32.runtime(), 0.0f32.runtime());
    for piece in range_stepped(unit, pieces.count, UNITS) {
        gaps += rows_of(&pieces, piece) * (partial[2 * piece * pieces.columns + column] - origin);
    }
    let mean = origin + cube_sum(gaps, has_planes) / f32::cast_from(pieces.rows);
    for piece in range_stepped(unit, pieces.count, UNITS) {
        let gap = partial[2 * piece * pieces.columns + column] - mean;
        squares += partial[(2 * piece + 1) * pieces.columns + column] + rows_of(&pieces, piece) * gap * gap;
    }
    let total = cube_sum(squares, has_planes);
    if unit == 0 {
        both[column] = mean;
        both[pieces.columns + column] = total;
    }
}

#[cube]
fn rows_of(pieces: &Pieces, piece: usize) -> f32 {
    f32::cast_from((pieces.rows - piece).div_ceil(pieces.count))
}
