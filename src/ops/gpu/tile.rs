//! One tile of a matrix product in a cube's registers, by multiply-adds in f32 or on tensor cores.
//!
//! A step multiplies [`SIDE`] columns of the left operand by as many rows of the right. Each unit fetches its share of
//! a step while the step before is multiplied, and then puts it into shared memory.

use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::*;

use crate::ops::gpu_layout::{UNITS, uses_tensor_cores};

/// Units along each side of a cube, and the depth of one step.
pub(in crate::ops) const SIDE: usize = 16;
/// The columns of a tile on tensor cores. [`SIDE`] rows of them have a fragment for each plane of an NVIDIA card.
pub(in crate::ops) const WIDE: usize = 128;

/// The product that one plane makes with one instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Fragment {
    /// What the operands are rounded to. The sums are f32.
    pub(crate) element: ElemType,
    rows: usize,
    columns: usize,
    depth: usize,
    /// In a cube.
    planes: usize,
}

impl Fragment {
    /// The most precise that the device's tensor cores offer.
    pub(crate) fn of(client: &Client) -> Option<Self> {
        let hardware = &client.properties().hardware;
        let with = |kind: FloatKind| {
            let element = ElemType::Float(kind);
            let offered = client.features().matmul.cmma.iter().filter(|config| {
                (config.a_type, config.b_type, config.cd_type)
                    == (element, element, ElemType::Float(FloatKind::F32))
                    && [config.m, config.n, config.k].iter().all(|&side| SIDE.is_multiple_of(side as usize))
            });
            let config = offered.max_by_key(|config| config.m * config.n * config.k)?;
            let [rows, columns, depth] = [config.m, config.n, config.k].map(|side| side as usize);
            Some(Self { element, rows, columns, depth, planes: UNITS / hardware.plane_size_max as usize })
        };
        [FloatKind::TF32, FloatKind::F16, FloatKind::BF16].into_iter().find_map(with)
    }

    /// That for the precision in force.
    pub(in crate::ops) fn in_use(client: &Client) -> Option<Self> {
        uses_tensor_cores().then(|| Self::of(client)).flatten()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::ops) struct Tiling {
    pub(in crate::ops) rows: usize,
    pub(in crate::ops) columns: usize,
    pub(in crate::ops) fragment: Option<Fragment>,
}

impl Tiling {
    /// Of the operands in shared memory.
    pub(in crate::ops) fn element(self) -> ElemType {
        self.fragment.map_or(ElemType::Float(FloatKind::F32), |fragment| fragment.element)
    }

    /// Of an operand with so many values `across` the depth. The skew spreads a column over the banks, and keeps the
    /// alignment that tensor cores need.
    fn pitch(self, across: usize) -> usize {
        across + if self.fragment.is_some() { 8 } else { 4 }
    }

    /// Fragments leave the registers through shared memory, [`SIDE`] rows at a time.
    fn strip_len(self) -> usize {
        if self.fragment.is_some() { SIDE * self.columns } else { 1 }
    }

    pub(in crate::ops) fn shared_bytes(self) -> usize {
        SIDE * (self.pitch(self.rows) + self.pitch(self.columns)) * self.element().size()
            + self.strip_len() * size_of::<f32>()
    }

    /// The fragments in [`SIDE`] rows.
    fn in_strip(self) -> usize {
        self.fragment.map_or(0, |fragment| SIDE / fragment.rows * (self.columns / fragment.columns))
    }

    /// Those of them that one plane holds.
    fn in_plane(self) -> usize {
        self.fragment.map_or(0, |fragment| self.in_strip().div_ceil(fragment.planes))
    }
}

/// Which row or column of a tile with so many `across`, and which depth, a unit fetches on its `turn`. An operand
/// "runs deep" if neighbours in memory are neighbours along the depth. Neighbouring units fetch neighbours.
#[cube]
pub(in crate::ops) fn slot(
    turn: usize,
    #[comptime] across: usize,
    #[comptime] runs_deep: bool,
) -> (usize, usize) {
    let index = turn * UNITS + UNIT_POS as usize;
    if runs_deep { (index / SIDE, index % SIDE) } else { (index % across, index / across) }
}

#[derive(CubeType)]
pub(in crate::ops) struct Tile<E: Float> {
    /// `[SIDE, rows]` and `[SIDE, columns]`, each with its pitch.
    lefts: Shared<[E]>,
    rights: Shared<[E]>,
    strip: Shared<[f32]>,
    /// This unit's share of the next step, by [`slot`].
    pub(in crate::ops) next_left: Array<f32>,
    pub(in crate::ops) next_right: Array<f32>,
    /// This unit's part of the result, row by row, after [`finish`](Self::finish).
    pub(in crate::ops) sums: Array<f32>,
    /// This plane's, strip by strip.
    fragments: Sequence<cmma::Matrix<f32>>,
    #[cube(comptime)]
    tiling: Tiling,
}

#[cube]
impl<E: Float> Tile<E> {
    /// Call [`clear`](Self::clear) before each product.
    pub(in crate::ops) fn new(#[comptime] tiling: Tiling) -> Self {
        let mut fragments = Sequence::<cmma::Matrix<f32>>::new();
        #[unroll]
        for _ in 0..comptime![tiling.rows / SIDE * tiling.in_plane()] {
            let shape = comptime![tiling.fragment.unwrap()];
            fragments.push(cmma::Matrix::<f32>::from_value(
                cmma::MatrixIdent::Accumulator,
                shape.rows,
                shape.columns,
                shape.depth,
                cmma::MatrixLayout::Undefined,
                0.0,
            ));
        }
        Tile::<E> {
            lefts: Shared::<[E]>::new_aligned_slice(comptime![SIDE * tiling.pitch(tiling.rows)], 32usize),
            rights: Shared::<[E]>::new_aligned_slice(comptime![SIDE * tiling.pitch(tiling.columns)], 32usize),
            strip: Shared::<[f32]>::new_aligned_slice(comptime![tiling.strip_len()], 32usize),
            next_left: Array::<f32>::new(comptime![tiling.rows / SIDE]),
            next_right: Array::<f32>::new(comptime![tiling.columns / SIDE]),
            sums: Array::<f32>::new(comptime![tiling.rows / SIDE * (tiling.columns / SIDE)]),
            fragments,
            tiling,
        }
    }

    /// The tile's row that is this unit's `own`. Without tensor cores a unit's rows are neighbours, for wide loads.
    pub(in crate::ops) fn row(&self, own: usize) -> usize {
        let (tiling, down) = (comptime![self.tiling], UNIT_POS as usize / SIDE);
        if comptime![tiling.fragment.is_some()] {
            own * SIDE + down
        } else {
            down * comptime![tiling.rows / SIDE] + own
        }
    }

    /// Likewise. A unit's columns lie apart, so that writing the result is coalesced.
    pub(in crate::ops) fn column(&self, own: usize) -> usize {
        own * SIDE + UNIT_POS as usize % SIDE
    }

    pub(in crate::ops) fn clear(&mut self) {
        let tiling = comptime![self.tiling];
        #[unroll]
        for index in 0..comptime![tiling.rows / SIDE * (tiling.columns / SIDE)] {
            self.sums[index] = 0.0;
        }
        #[unroll]
        for index in 0..comptime![tiling.rows / SIDE * tiling.in_plane()] {
            cmma::fill(self.fragments.index_mut(index), 0.0);
        }
    }

    /// Multiplies the step in shared memory, if there `is_one`, and puts the next in its place. All units call it.
    pub(in crate::ops) fn step(
        &mut self,
        is_one: bool,
        #[comptime] left_runs_deep: bool,
        #[comptime] right_runs_deep: bool,
    ) {
        let tiling = comptime![self.tiling];
        if is_one {
            if comptime![tiling.fragment.is_some()] {
                self.multiply_fragments();
            } else {
                self.multiply_floats();
            }
        }
        sync_cube();
        #[unroll]
        for turn in 0..comptime![tiling.rows / SIDE] {
            let (across, deep) = slot(turn, tiling.rows, left_runs_deep);
            self.lefts[deep * comptime![tiling.pitch(tiling.rows)] + across] =
                E::cast_from(self.next_left[turn]);
        }
        #[unroll]
        for turn in 0..comptime![tiling.columns / SIDE] {
            let (across, deep) = slot(turn, tiling.columns, right_runs_deep);
            self.rights[deep * comptime![tiling.pitch(tiling.columns)] + across] =
                E::cast_from(self.next_right[turn]);
        }
        sync_cube();
    }

    fn multiply_floats(&mut self) {
        let tiling = comptime![self.tiling];
        let columns = comptime![tiling.columns / SIDE];
        let mut factors = Array::<f32>::new(columns);
        for deep in 0..SIDE {
            #[unroll]
            for column in 0..columns {
                factors[column] = f32::cast_from(
                    self.rights[deep * comptime![tiling.pitch(tiling.columns)] + self.column(column)],
                );
            }
            #[unroll]
            for row in 0..comptime![tiling.rows / SIDE] {
                let factor =
                    f32::cast_from(self.lefts[deep * comptime![tiling.pitch(tiling.rows)] + self.row(row)]);
                #[unroll]
                for column in 0..columns {
                    self.sums[row * columns + column] =
                        fma(factor, factors[column], self.sums[row * columns + column]);
                }
            }
        }
    }

    /// Whether this plane has a fragment on its `turn`, and that fragment's first row in a strip and first column.
    fn corner(&self, turn: usize) -> (bool, usize, usize) {
        let tiling = comptime![self.tiling];
        let shape = comptime![tiling.fragment.unwrap()];
        let (plane, across) = ((UNIT_POS / PLANE_DIM) as usize, comptime![tiling.columns / shape.columns]);
        let index = turn * shape.planes + plane;
        (
            plane < shape.planes && index < comptime![tiling.in_strip()],
            index / across * shape.rows,
            index % across * shape.columns,
        )
    }

    fn multiply_fragments(&mut self) {
        let tiling = comptime![self.tiling];
        let shape = comptime![tiling.fragment.unwrap()];
        let (left_pitch, right_pitch) =
            (comptime![tiling.pitch(tiling.rows)], comptime![tiling.pitch(tiling.columns)]);
        #[unroll]
        for turn in 0..comptime![tiling.in_plane()] {
            let (has_one, row, column) = self.corner(turn);
            if has_one {
                #[unroll]
                for part in 0..comptime![SIDE / shape.depth] {
                    let right = cmma::Matrix::<E>::from_slice(
                        cmma::MatrixIdent::B,
                        shape.rows,
                        shape.columns,
                        shape.depth,
                        cmma::MatrixLayout::RowMajor,
                        &self.rights[part * shape.depth * right_pitch + column..SIDE * right_pitch],
                        right_pitch as u32,
                    );
                    #[unroll]
                    for strip in 0..comptime![tiling.rows / SIDE] {
                        let left = cmma::Matrix::<E>::from_slice(
                            cmma::MatrixIdent::A,
                            shape.rows,
                            shape.columns,
                            shape.depth,
                            cmma::MatrixLayout::ColMajor,
                            &self.lefts
                                [part * shape.depth * left_pitch + strip * SIDE + row..SIDE * left_pitch],
                            left_pitch as u32,
                        );
                        let sum = self.fragments.index(comptime![strip * tiling.in_plane() + turn]);
                        cmma::execute(&left, &right, sum, sum);
                    }
                }
            }
        }
    }

    /// Completes `sums`. All units call it.
    pub(in crate::ops) fn finish(&mut self) {
        let tiling = comptime![self.tiling];
        let columns = comptime![tiling.columns / SIDE];
        if comptime![tiling.fragment.is_some()] {
            #[unroll]
            for strip in 0..comptime![tiling.rows / SIDE] {
                #[unroll]
                for turn in 0..comptime![tiling.in_plane()] {
                    let (has_one, row, column) = self.corner(turn);
                    if has_one {
                        cmma::store(
                            &mut self.strip[row * tiling.columns + column..SIDE * tiling.columns],
                            self.fragments.index(comptime![strip * tiling.in_plane() + turn]),
                            tiling.columns as u32,
                            cmma::MatrixLayout::RowMajor,
                        );
                    }
                }
                sync_cube();
                #[unroll]
                for column in 0..columns {
                    self.sums[strip * columns + column] =
                        self.strip[UNIT_POS as usize / SIDE * tiling.columns + self.column(column)];
                }
                sync_cube();
            }
        }
    }
}
