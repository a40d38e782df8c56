//! The kernels on a GPU. A unit takes one output value, or one piece of its taps if they are many.
//!
//! Gradients are gathered through the transposed maps, so nothing is added atomically.

use burn::backend::TensorMetadata;
use burn::backend::ops::IntTensorOps;
use burn::tensor::{DType, TensorData};
use cubecl::prelude::*;

use super::{AxisMap, MaxPoolKernels, Reduction, ResampleKernels, Resampling};
use crate::ops::deferred::Activation;
use crate::ops::deferred::gpu::{NormAct, deferred, norm_act};
use crate::ops::gpu::order::{NEGATIVE_INFINITY, rank};
use crate::ops::gpu::sums::Sums;
use crate::ops::gpu::{Buffer, Cube, CubeTensor, launch, unwrap, wrap};
use crate::ops::gpu_layout::tap_pieces;

/// The winner of a max without taps.
const NOWHERE: u32 = u32::MAX;

/// For each value that a max gives, the position that it came from, on the three mapped axes together.
type Winners = CubeTensor;

impl Resampling {
    fn output_len(&self) -> usize {
        self.output_dims().iter().product()
    }

    /// The maps on the device of the tensor `on`, and where each is. A map is its taps, as an index and a weight's bits, and then
    /// where each output's taps start among those words.
    fn table(&self, on: &CubeTensor, pieces: usize) -> (CubeTensor, GridLaunch) {
        let mut words = Vec::new();
        let [depth, height, width] = self.maps.each_ref().map(|map| {
            let first = words.len();
            words.extend(map.taps.iter().flat_map(|tap| [tap.index as u32, tap.weight.to_bits()]));
            let starts = words.len();
            words.extend(map.starts.iter().map(|start| (first + 2 * start) as u32));
            MapLaunch::new(starts, map.inputs, map.outputs())
        });
        let len = words.len();
        let table = Cube::int_from_data(TensorData::new(words, [len]), &on.device);
        (table, GridLaunch::new(depth, height, width, self.inner, pieces, self.output_len() * pieces))
    }

    /// Flat. With `winners`, one for each input value, that value counts only for the output position that it names.
    fn sums(&self, input: &CubeTensor, winners: Option<&Winners>) -> CubeTensor {
        let pieces = tap_pieces(self.widest(), self.output_len());
        let ((table, grid), partial) =
            (self.table(input, pieces), input.empty([self.output_len() * pieces], DType::F32));
        launch!(sum_taps[input, partial.len()](input.arg(), winners.unwrap_or(&table).arg(), table.arg(), partial.arg(), grid, winners.is_some()));
        match pieces {
            1 => partial,
            _ => Sums::of(&partial, 0, [self.output_len() / self.inner, pieces, self.inner]).total(),
        }
    }

    /// Flat. The `winners` are those of an input that is itself the maxima of pieces.
    fn maxima(
        &self,
        input: &CubeTensor,
        norm_act: NormAct,
        winners: Option<&Winners>,
        wanted: Wanted,
    ) -> (CubeTensor, Winners) {
        let pieces = tap_pieces(self.widest(), self.output_len());
        let ((table, grid), len) = (self.table(input, pieces), self.output_len() * pieces);
        let writes = [wanted == Wanted::Values || pieces > 1, wanted == Wanted::Winners];
        let [values, found] = [(writes[0], DType::F32), (writes[1], DType::U32)]
            .map(|(is_written, dtype)| input.empty([if is_written { len } else { 1 }], dtype));
        let form = MaxForm {
            has_norm: norm_act.is_some(),
            reads_winners: winners.is_some(),
            writes_values: writes[0],
            writes_winners: writes[1],
        };
        let (coefficients, slope) = norm_act.unwrap_or_else(|| (input.clone(), 1.0));
        launch!(max_of_taps[input, len](input.arg(), coefficients.arg(), winners.unwrap_or(&table).arg(), table.arg(), values.arg(), found.arg(), grid, slope, form));
        if pieces == 1 {
            return (values, found);
        }
        let joining =
            Self::new(self.output_len() / self.inner, vec![AxisMap::sum(pieces)], self.inner, self.reduction);
        joining.maxima(&values, None, writes[1].then_some(&found), wanted)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wanted {
    Values,
    Winners,
}

impl MaxPoolKernels for Cube {
    fn max_pool(
        raw: CubeTensor,
        coefficients: CubeTensor,
        activation: Option<Activation>,
        resampling: Resampling,
        dims: [usize; 5],
    ) -> CubeTensor {
        let norm_act = norm_act(&coefficients, activation);
        resampling.maxima(&raw.dense(), norm_act, None, Wanted::Values).0.shaped(dims)
    }

    fn max_pool_gradient(
        gradient: CubeTensor,
        raw: CubeTensor,
        coefficients: CubeTensor,
        activation: Option<Activation>,
        resampling: Resampling,
    ) -> CubeTensor {
        let (shape, norm_act) = (raw.shape(), norm_act(&coefficients, activation));
        let (_, winners) = resampling.maxima(&raw.dense(), norm_act, None, Wanted::Winners);
        resampling.transposed().sums(&gradient.dense(), Some(&winners)).shaped(shape)
    }
}

impl ResampleKernels for Cube {
    fn resample(input: CubeTensor, resampling: Resampling, dims: [usize; 5]) -> CubeTensor {
        let output = match resampling.reduction {
            Reduction::Sum => resampling.sums(&input.dense(), None),
            Reduction::Max | Reduction::SharedMax => {
                resampling.maxima(&input.dense(), None, None, Wanted::Values).0
            }
        };
        output.shaped(dims)
    }

    /// Only a shared max comes here. It reduces whole axes, so its output broadcasts back.
    fn max_gradient(gradient: CubeTensor, input: CubeTensor, resampling: Resampling) -> CubeTensor {
        let (shape, input) = (input.shape(), input.dense().shaped(resampling.input_dims()));
        let as_output = |values: CubeTensor| wrap::<5>(values.shaped(resampling.output_dims()));
        let max = as_output(resampling.maxima(&input, None, None, Wanted::Values).0);
        let wins = unwrap(wrap::<5>(input).equal(max.expand(resampling.input_dims())).float());
        let shares = as_output(gradient.dense()) / as_output(resampling.sums(&wins, None));
        unwrap(wrap::<5>(wins) * shares).shaped(shape)
    }
}

/// One axis in the table.
#[derive(CubeLaunch, CubeType)]
struct Map {
    starts: usize,
    inputs: usize,
    outputs: usize,
}

/// Units are `[outer, three mapped axes, pieces, inner]`.
#[derive(CubeLaunch, CubeType)]
struct Grid {
    depth: Map,
    height: Map,
    width: Map,
    inner: usize,
    pieces: usize,
    units: usize,
}

/// The taps of one output along one axis.
#[derive(CubeType)]
struct Row {
    first: usize,
    count: usize,
}

#[cube]
fn row(table: &[u32], map: &Map, output: usize) -> Row {
    let first = table[map.starts + output] as usize;
    Row { first, count: (table[map.starts + output + 1] as usize - first) / 2 }
}

/// What this unit reads.
#[derive(CubeType)]
struct Taps {
    depth: Row,
    height: Row,
    width: Row,
    /// Of all three together. The unit has every `pieces`th from its `piece` on.
    count: usize,
    piece: usize,
    /// The output's, on the mapped axes.
    position: usize,
    /// In the input, of this outer and inner place at position 0.
    origin: usize,
}

#[cube]
fn own_taps(table: &[u32], grid: &Grid) -> Taps {
    let (piece, volume) =
        (ABSOLUTE_POS / grid.inner, grid.depth.outputs * grid.height.outputs * grid.width.outputs);
    let (outer, position) = (piece / grid.pieces / volume, piece / grid.pieces % volume);
    let line = position / grid.width.outputs;
    let depth = row(table, &grid.depth, line / grid.height.outputs);
    let height = row(table, &grid.height, line % grid.height.outputs);
    let width = row(table, &grid.width, position % grid.width.outputs);
    let count = depth.count * height.count * width.count;
    let origin = outer * grid.depth.inputs * grid.height.inputs * grid.width.inputs * grid.inner
        + ABSOLUTE_POS % grid.inner;
    Taps { depth, height, width, count, piece: piece % grid.pieces, position, origin }
}

/// A tap's position on the input's mapped axes, and its weight.
#[cube]
fn tap(table: &[u32], grid: &Grid, taps: &Taps, index: usize) -> (usize, f32) {
    let line = index / taps.width.count;
    let z = taps.depth.first + 2 * (line / taps.height.count);
    let y = taps.height.first + 2 * (line % taps.height.count);
    let x = taps.width.first + 2 * (index % taps.width.count);
    let position =
        (table[z] as usize * grid.height.inputs + table[y] as usize) * grid.width.inputs + table[x] as usize;
    (
        position,
        f32::reinterpret(table[z + 1]) * f32::reinterpret(table[y + 1]) * f32::reinterpret(table[x + 1]),
    )
}

#[cube(launch)]
fn sum_taps(
    input: &[f32],
    winners: &[u32],
    table: &[u32],
    output: &mut [f32],
    grid: Grid,
    #[comptime] reads_winners: bool,
) {
    if ABSOLUTE_POS >= grid.units {
        terminate!();
    }
    let (taps, mut sum) = (own_taps(table, &grid), 0.0f32.runtime());
    for index in range_stepped(taps.piece, taps.count, grid.pieces) {
        let (position, weight) = tap(table, &grid, &taps, index);
        let offset = taps.origin + position * grid.inner;
        if reads_winners {
            sum += select(winners[offset] as usize == taps.position, input[offset], 0.0f32);
        } else {
            sum += weight * input[offset];
        }
    }
    output[ABSOLUTE_POS] = sum;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct MaxForm {
    has_norm: bool,
    reads_winners: bool,
    writes_values: bool,
    writes_winners: bool,
}

/// Of equal values, that from the lowest position wins.
#[cube(launch)]
fn max_of_taps(
    input: &[f32],
    norm_act: &[f32],
    input_winners: &[u32],
    table: &[u32],
    values: &mut [f32],
    winners: &mut [u32],
    grid: Grid,
    slope: f32,
    #[comptime] form: MaxForm,
) {
    if ABSOLUTE_POS >= grid.units {
        terminate!();
    }
    let (taps, mut best, mut winner) =
        (own_taps(table, &grid), NEGATIVE_INFINITY.runtime(), NOWHERE.runtime());
    for index in range_stepped(taps.piece, taps.count, grid.pieces) {
        let (position, _) = tap(table, &grid, &taps, index);
        let offset = taps.origin + position * grid.inner;
        let (mut value, mut from) = (input[offset], position as u32);
        if comptime![form.has_norm] {
            value = deferred(value, norm_act, ABSOLUTE_POS % grid.inner, grid.inner, slope);
        }
        if comptime![form.reads_winners] {
            from = input_winners[offset];
        }
        let bits = u32::reinterpret(value);
        if rank(bits) > rank(best) || (rank(bits) == rank(best) && from < winner) {
            best = bits;
            winner = from;
        }
    }
    if comptime![form.writes_values] {
        values[ABSOLUTE_POS] = f32::reinterpret(best);
    }
    if comptime![form.writes_winners] {
        winners[ABSOLUTE_POS] = winner;
    }
}
