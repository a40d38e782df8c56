//! A tiled matmul whose operands may be unfolded grids behind a deferred norm.
//!
//! Burn's own has neither, and rounds its operands to TF32 on NVIDIA cards whatever the precision.

use burn::tensor::DType;
use cubecl::prelude::*;
use cubecl::std::FastDivmod;

use super::sums::{Destination, Sums};
use super::tile::{Fragment, SIDE, Tile, Tiling, WIDE, slot};
use super::{Buffer, CubeTensor, grid};
use crate::ops::deferred::gpu::{NormAct, deferred};
use crate::ops::gpu_layout::{FILL, SMALL_TILE, UNITS, splits};

/// One axis of an unfolded grid: tap `t` of position `p` lies at `first + p * stride + t * step`, or outside.
#[derive(Clone, Copy)]
pub(in crate::ops) struct Axis {
    pub(in crate::ops) positions: usize,
    pub(in crate::ops) taps: usize,
    pub(in crate::ops) first: isize,
    pub(in crate::ops) stride: usize,
    pub(in crate::ops) step: isize,
    pub(in crate::ops) size: usize,
}

/// A view of a dense tensor.
#[derive(Clone)]
pub(in crate::ops) struct Matrix {
    pub(in crate::ops) tensor: CubeTensor,
    pub(in crate::ops) start: usize,
    /// Before any transposing.
    pub(in crate::ops) shape: [usize; 2],
    /// Of a plain matrix, from one row to the next.
    channels: usize,
    /// None for a plain matrix.
    axes: Vec<Axis>,
    norm_act: NormAct,
    is_transposed: bool,
}

impl Matrix {
    pub(in crate::ops) fn new(tensor: &CubeTensor, start: usize, shape: [usize; 2]) -> Self {
        Self {
            tensor: tensor.clone(),
            start,
            shape,
            channels: shape[1],
            axes: Vec::new(),
            norm_act: None,
            is_transposed: false,
        }
    }

    /// With any values.
    pub(in crate::ops) fn empty(on: &CubeTensor, shape: [usize; 2]) -> Self {
        Self::new(&on.empty(shape, DType::F32), 0, shape)
    }

    /// Of `[samples, ..sizes, channels]`: a row for each position, and a column for each tap and channel.
    pub(in crate::ops) fn unfolded(
        tensor: &CubeTensor,
        samples: usize,
        axes: [Axis; 3],
        channels: usize,
    ) -> Self {
        let shape = axes
            .iter()
            .fold([samples, channels], |[rows, columns], axis| [rows * axis.positions, columns * axis.taps]);
        Self { channels, axes: axes.into(), ..Self::new(tensor, 0, shape) }
    }

    pub(in crate::ops) fn behind(self, norm_act: NormAct) -> Self {
        Self { norm_act, ..self }
    }

    pub(in crate::ops) fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    fn dims(&self) -> [usize; 2] {
        if self.is_transposed { [self.shape[1], self.shape[0]] } else { self.shape }
    }

    fn norm_act_arg(&self) -> BufferArg {
        self.norm_act.as_ref().map_or(&self.tensor, |norm_act| &norm_act.0).arg()
    }

    fn map(&self) -> MapLaunch {
        let mut axes = SequenceArg::new();
        for &Axis { positions, taps, first, stride, step, size } in self.axes.iter().rev() {
            axes.push(AxisMapLaunch::new(
                positions,
                taps.max(1),
                first as i32,
                stride as i32,
                step as i32,
                size as i32,
            ));
        }
        let slope = self.norm_act.as_ref().map(|norm_act| norm_act.1);
        MapLaunch::new(
            self.start,
            self.shape[0] * self.shape[1],
            self.channels,
            self.channels,
            axes,
            slope.is_some().into(),
            slope.unwrap_or(1.0),
        )
    }
}

/// `left · right`.
pub(in crate::ops) struct Product {
    left: Matrix,
    right: Matrix,
    /// The matrices of each operand and of the output, which follow each other.
    pub(in crate::ops) pairs: usize,
    /// Added to each row.
    pub(in crate::ops) bias: Option<CubeTensor>,
}

/// A sum of products with a small output and a great depth. The depth is split among cubes, and summed in order at the end.
pub(in crate::ops) struct ProductSum {
    output: Matrix,
    /// A matrix for each split, from the first term on.
    partial: Option<(Matrix, usize)>,
}

impl ProductSum {
    pub(in crate::ops) fn new(output: Matrix) -> Self {
        Self { output, partial: None }
    }

    pub(in crate::ops) fn add(&mut self, product: Product) {
        let (adds, [rows, columns], depth) =
            (self.partial.is_some(), self.output.shape, product.left.dims()[1]);
        let (partial, splits) = self.partial.get_or_insert_with(|| match splits(rows, depth, columns) {
            1 => (self.output.clone(), 1),
            splits => (Matrix::empty(&self.output.tensor, [splits * rows, columns]), splits),
        });
        product.launch(partial, *splits, adds);
    }

    pub(in crate::ops) fn finish(self) {
        let Matrix { tensor, start, shape: [rows, columns], .. } = &self.output;
        if let Some((partial, splits @ 2..)) = self.partial {
            Sums::of(&partial.tensor, 0, [1, splits, rows * columns]).write(Destination {
                tensor,
                start: *start,
                stride: 0,
                adds: false,
            });
        }
    }
}

impl Product {
    pub(in crate::ops) fn new(left: Matrix, right: Matrix) -> Self {
        assert_eq!(left.dims()[1], right.dims()[0], "matmul: the depths differ");
        Self { left, right, pairs: 1, bias: None }
    }

    pub(in crate::ops) fn plus(self, bias: Option<CubeTensor>) -> Self {
        Self { bias, ..self }
    }

    pub(in crate::ops) fn write(self, output: &Matrix) {
        self.launch(output, 1, false);
    }

    /// As a [`ProductSum`] of one term.
    pub(in crate::ops) fn sum_into(self, output: &Matrix) {
        let mut sum = ProductSum::new(output.clone());
        sum.add(self);
        sum.finish();
    }

    /// The larger tile does twice the arithmetic for each value that it loads, if there are enough of them.
    fn tiling(&self, splits: usize) -> Tiling {
        let ([rows, columns], client) =
            ([self.left.dims()[0], self.right.dims()[1]], &self.left.tensor.client);
        let fragment = Fragment::in_use(client);
        let large = Tiling { rows: WIDE, columns: WIDE, fragment };
        let is_filled =
            rows.min(columns) > SMALL_TILE && self.pairs * splits * rows * columns / WIDE.pow(2) >= FILL / 4;
        match is_filled && large.shared_bytes() <= client.properties().hardware.max_shared_memory_size {
            true => large,
            false => Tiling {
                rows: SMALL_TILE,
                columns: if fragment.is_some() { WIDE } else { SMALL_TILE },
                fragment,
            },
        }
    }

    fn launch(&self, output: &Matrix, splits: usize, adds: bool) {
        let (Self { left, right, pairs, bias }, tiling) = (self, self.tiling(splits));
        let ([rows, depth], columns) = (left.dims(), right.dims()[1]);
        let tiles = [rows.div_ceil(tiling.rows), columns.div_ceil(tiling.columns)];
        let run = depth.div_ceil(splits).next_multiple_of(SIDE);
        let extent = ExtentLaunch::new(*pairs, rows, columns, depth, tiles[0], tiles[1], splits, run);
        let (count, dim) = grid(&left.tensor, splits * pairs * tiles[0] * tiles[1] * UNITS);
        // SAFETY: the kernel touches only the rows and columns of these views, which lie within their tensors.
        unsafe {
            product::launch_unchecked(
                &left.tensor.client,
                count,
                dim,
                left.tensor.arg(),
                left.norm_act_arg(),
                right.tensor.arg(),
                right.norm_act_arg(),
                bias.as_ref().unwrap_or(&right.tensor).arg(),
                output.tensor.arg(),
                left.map(),
                right.map(),
                output.map(),
                extent,
                OptionsLaunch::new(bias.is_some().into(), adds.into()),
                Variant { tiling, left_runs_deep: !left.is_transposed, right_runs_deep: right.is_transposed },
                tiling.element(),
            );
        }
    }
}

#[derive(CubeLaunch, CubeType)]
struct AxisMap {
    positions: FastDivmod<usize>,
    taps: FastDivmod<usize>,
    first: i32,
    stride: i32,
    step: i32,
    size: i32,
}

/// A [`Matrix`] inside the kernel. Its axes come fastest first.
#[derive(CubeLaunch, CubeType)]
struct Map {
    start: usize,
    /// From one matrix of a batch to the next.
    stride: usize,
    channels: usize,
    by_channels: FastDivmod<usize>,
    axes: Sequence<AxisMap>,
    has_norm_act: u32,
    slope: f32,
}

#[derive(CubeLaunch, CubeType)]
struct Extent {
    pairs: usize,
    rows: usize,
    columns: usize,
    depth: usize,
    row_tiles: usize,
    column_tiles: usize,
    splits: usize,
    /// The depth of one split.
    run: usize,
}

/// Flags that are the same for all units cost nothing, and spare a compilation each.
#[derive(CubeLaunch, CubeType)]
struct Options {
    has_bias: u32,
    /// Whether what the output holds is added.
    adds: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Variant {
    tiling: Tiling,
    left_runs_deep: bool,
    right_runs_deep: bool,
}

/// Whether the element lies inside its grid, its place in the tensor, and its channel.
#[cube]
fn locate(map: &Map, row: usize, column: usize) -> (bool, usize, usize) {
    let (mut sample, mut channel, mut place, mut span) = (row, column, column, map.channels);
    let mut is_inside = true.runtime();
    let axes = map.axes.len().comptime();
    if axes > 0 {
        let (all_taps, own) = map.by_channels.div_mod(column);
        let mut taps = all_taps;
        channel = own;
        place = own;
        #[unroll]
        for index in 0..axes {
            let axis = map.axes.index(index);
            let (later_rows, position) = axis.positions.div_mod(sample);
            let (later_taps, tap) = axis.taps.div_mod(taps);
            let at = axis.first + position as i32 * axis.stride + tap as i32 * axis.step;
            is_inside = is_inside && at >= 0 && at < axis.size;
            place += at as usize * span;
            span *= axis.size as usize;
            sample = later_rows;
            taps = later_taps;
        }
    }
    (is_inside, map.start + sample * span + place, channel)
}

/// The part of an operand that a tile reads in one step: its rows or columns `from..to`, at the depths `first..end`.
#[derive(CubeType)]
struct Window {
    pair: usize,
    from: usize,
    to: usize,
    first: usize,
    end: usize,
}

/// This unit's share of a `window`.
#[cube]
fn fetch(
    values: &[f32],
    norm_act: &[f32],
    map: &Map,
    window: Window,
    next: &mut Array<f32>,
    #[comptime] across: usize,
    #[comptime] runs_deep: bool,
) {
    #[unroll]
    for turn in 0..across / SIDE {
        let (own, deep) = slot(turn, across, runs_deep);
        let (own, deep) = (window.from + own, window.first + deep);
        let (is_inside, place, channel) =
            if runs_deep { locate(map, own, deep) } else { locate(map, deep, own) };
        let mut value = 0.0f32;
        if own < window.to && deep < window.end && is_inside {
            value = values[window.pair * map.stride + place];
            if map.has_norm_act == 1 {
                value = deferred(value, norm_act, channel, map.channels, map.slope);
            }
        }
        next[turn] = value;
    }
}

/// A cube makes one tile.
#[cube(launch_unchecked)]
fn product<E: Float>(
    left: &[f32],
    left_norm_act: &[f32],
    right: &[f32],
    right_norm_act: &[f32],
    bias: &[f32],
    output: &mut [f32],
    left_map: Map,
    right_map: Map,
    output_map: Map,
    extent: Extent,
    options: Options,
    #[comptime] variant: Variant,
    #[define(E)] _element: ElemType,
) {
    let tiling = comptime![variant.tiling];
    let row_tile = CUBE_POS / extent.column_tiles;
    let run = row_tile / extent.row_tiles;
    let (pair, split) = (run % extent.pairs, run / extent.pairs);
    if split >= extent.splits {
        terminate!();
    }
    let (first_row, first_column) =
        (row_tile % extent.row_tiles * tiling.rows, CUBE_POS % extent.column_tiles * tiling.columns);
    let end = extent.depth.min((split + 1) * extent.run);

    let mut tile = Tile::<E>::new(tiling);
    tile.clear();
    // The last turn fetches nothing, and multiplies the last step.
    for step in 0..extent.run / SIDE + 1 {
        let first = split * extent.run + step * SIDE;
        let window = Window { pair, from: first_row, to: extent.rows, first, end };
        fetch(
            left,
            left_norm_act,
            &left_map,
            window,
            &mut tile.next_left,
            tiling.rows,
            variant.left_runs_deep,
        );
        let window = Window { pair, from: first_column, to: extent.columns, first, end };
        fetch(
            right,
            right_norm_act,
            &right_map,
            window,
            &mut tile.next_right,
            tiling.columns,
            variant.right_runs_deep,
        );
        tile.step(step > 0, variant.left_runs_deep, variant.right_runs_deep);
    }
    tile.finish();

    let columns = comptime![tiling.columns / SIDE];
    #[unroll]
    for own_row in 0..comptime![tiling.rows / SIDE] {
        let row = first_row + tile.row(own_row);
        let (_, start, _) = locate(&output_map, run * extent.rows + row, 0);
        #[unroll]
        for own_column in 0..columns {
            let column = first_column + tile.column(own_column);
            if row < extent.rows && column < extent.columns {
                let mut value = tile.sums[own_row * columns + own_column];
                if options.has_bias == 1 {
                    value += bias[column];
                }
                if options.adds == 1 {
                    value += output[start + column];
                }
                output[start + column] = value;
            }
        }
    }
}
