//! Any geometry, as matrix products over cache-sized tiles of patches. Each product prefetches what the next reads.

use std::ops::Range;

use rayon::prelude::*;

use super::patches::{Group, group_len, groups};
use super::reader::{Reader, Runs};
use super::{Weights, in_weight_order, ranges};
use crate::ops::conv::{Geometry, Side};
use crate::ops::kernel::{
    Band, Isa, PAD, Packed, Prefetch, Scratch, Start, TILE_ROWS, add_scaled, for_each, for_each_then_merge,
    matmul_into, padded, workers,
};

/// The most coarse positions in a tile.
const ROWS: usize = 120;
/// The most coarse channels in one piece of the weight's gradient.
const COLUMNS: usize = 256;
/// The weight's gradient is split into about so many pieces of work, whatever the threads.
const PIECES: usize = 32;
/// Fewer positions are not worth a merge.
const SHORTEST_SEGMENT: usize = 8 * ROWS;
/// About the fine values that one piece of a transposed convolution adds to. They stay in the second cache.
const BAND_VALUES: usize = 1 << 17;

/// A kernel of one tap sees all positions as one line, which it reads in one go.
fn flattened(geometry: &Geometry) -> Geometry {
    let Geometry { fine, coarse, .. } = *geometry;
    if (geometry.taps(), geometry.stride, geometry.before, fine.size) != (1, [1; 3], [0; 3], coarse.size) {
        return *geometry;
    }
    let size = [1, 1, geometry.rows()];
    Geometry { samples: 1, fine: Side { size, ..fine }, coarse: Side { size, ..coarse }, ..*geometry }
}

/// The most coarse positions in any tile.
fn tile_rows(geometry: &Geometry) -> usize {
    geometry.rows().clamp(1, ROWS)
}

fn patch_tile(geometry: &Geometry, rows: usize) -> Scratch {
    Scratch::zeros(rows, group_len(geometry) + PAD)
}

fn patch_tile_bytes(geometry: &Geometry, rows: usize) -> usize {
    Scratch::bytes(rows, group_len(geometry) + PAD)
}

/// For each group, `[terms, coarse channels]`, or that transposed.
pub(super) fn pack(isa: Isa, geometry: &Geometry, weights: Weights, is_transposed: bool) -> Vec<Packed> {
    let (groups, Geometry { fine, coarse, .. }) = (groups(geometry), *geometry);
    let shape = |group: &Group| match is_transposed {
        true => [coarse.channels, group.terms.len()],
        false => [group.terms.len(), coarse.channels],
    };
    let mut packed = Packed::many(isa, groups.iter().map(shape));
    packed.par_iter_mut().zip(&groups).for_each(|(packed, group)| {
        let offsets: Vec<_> = group
            .terms
            .clone()
            .map(|term| weights.offset(term / fine.channels, term % fine.channels))
            .collect();
        let at =
            |term: usize, channel: usize| weights.values[offsets[term] + channel * weights.coarse_stride];
        if is_transposed { packed.fill(|channel, term| at(term, channel)) } else { packed.fill(at) }
    });
    packed
}

/// The coarse positions that a thread's scratch holds, those in a tile, and those in a piece of work. The first never
/// falls as the input grows. No sum depends on any.
fn conv_pieces(geometry: &Geometry, threads: usize) -> [usize; 3] {
    let rows = geometry.rows();
    let tiles = rows.div_ceil(ROWS).next_multiple_of(threads);
    let [room, tile] = [threads, tiles]
        .map(|count| rows.div_ceil(count).next_multiple_of(TILE_ROWS).clamp(ROWS / 5, ROWS).min(rows));
    [room, tile, tile * (tiles / (8 * threads)).clamp(1, 32)]
}

pub(super) fn conv(geometry: &Geometry, fine: &Reader, packed: &[Packed], bias: &[f32], output: &mut [f32]) {
    let (geometry, channels) = (&flattened(geometry), geometry.coarse.channels);
    let (groups, [room, tile, piece]) =
        (groups(geometry), conv_pieces(geometry, rayon::current_num_threads()));
    let is_dense = channels.is_multiple_of(PAD);
    let scratch = || {
        let sums = Scratch::zeros(if is_dense { 0 } else { room }, channels);
        (patch_tile(geometry, room), sums, Prefetch::default())
    };
    let pieces = ranges(0..geometry.rows(), piece).zip(output.chunks_mut(piece * channels));
    for_each(pieces, scratch, |(patches, sums, ahead), (own, mut rest)| {
        for rows in ranges(own.clone(), tile) {
            let output = rest.split_off_mut(..rows.len() * channels).expect("a piece has its rows");
            let mut band = if is_dense { Band::dense(output, channels) } else { sums.band() };
            let next_rows = rows.end..own.end.min(rows.end + tile);
            let mut next_output =
                rest[..next_rows.len() * channels].chunks(tile * channels / groups.len() + 1);
            for (index, (group, packed)) in groups.iter().zip(packed).enumerate() {
                group.gather(geometry, fine, rows.clone(), patches);
                ahead.clear();
                match groups.get(index + 1) {
                    Some(next) => next.prefetch(geometry, fine, rows.clone(), ahead),
                    None => groups[0].prefetch(geometry, fine, next_rows.clone(), ahead),
                }
                ahead.add(next_output.next().unwrap_or_default());
                ahead.spread_over(rows.len() * group.terms.len() * padded(channels));
                let start = if index == 0 { Start::Bias(bias) } else { Start::Output };
                matmul_into(fine.isa, &mut band, start, patches.top(rows.len()), packed, ahead);
            }
            for (row, output) in output.chunks_exact_mut(channels).enumerate().filter(|_| !is_dense) {
                output.copy_from_slice(sums.row(row));
            }
        }
    });
}

/// The bytes that may outlast a call, and the others. So it is with each `scratch_bytes` of these kernels.
pub(super) fn conv_scratch_bytes(geometry: &Geometry, threads: usize) -> [usize; 2] {
    let (len, channels, [room, _, piece]) =
        (group_len(geometry), geometry.coarse.channels, conv_pieces(geometry, threads));
    let sums = Scratch::bytes(if channels.is_multiple_of(PAD) { 0 } else { room }, channels);
    [
        Packed::many_bytes(geometry.terms().div_ceil(len), len, channels),
        workers(threads, geometry.rows().div_ceil(piece)) * (patch_tile_bytes(geometry, room) + sums),
    ]
}

/// Patches overlap, so a piece of a transposed convolution owns part of the fine tensor: whole samples, or some
/// slices of one. It computes every coarse position that reaches those.
#[derive(Clone, Copy)]
struct Bands {
    samples: usize,
    /// The outermost that is longer than 1.
    axis: usize,
    slices: usize,
}

impl Bands {
    fn new(geometry: &Geometry) -> Self {
        let Geometry { fine, coarse, stride, .. } = *geometry;
        let axis = (0..2).find(|&axis| fine.size[axis].max(coarse.size[axis]) > 1).unwrap_or(2);
        let (len, halo) = (fine.size[axis], geometry.span(axis).saturating_sub(stride[axis]));
        let slices =
            (len / (fine.len(1) / BAND_VALUES).max(1)).max(16 * halo).max(1).next_multiple_of(stride[axis]);
        let samples = if slices < len { 1 } else { (ROWS / coarse.volume().max(2)).max(1) };
        Self { samples, axis, slices: slices.min(len) }
    }

    fn count(self, geometry: &Geometry) -> usize {
        geometry.samples.div_ceil(self.samples) * geometry.fine.size[self.axis].div_ceil(self.slices)
    }

    /// Each piece as a convolution of its own, with its first coarse position in the whole.
    fn pieces(self, geometry: &Geometry) -> impl Iterator<Item = (Geometry, usize)> {
        let (axis, stride, count) = (self.axis, geometry.stride[self.axis], geometry.coarse.size[self.axis]);
        let reaching = move |fine: isize| {
            (usize::try_from(fine + geometry.before[axis]).unwrap_or(0).div_ceil(stride)).min(count)
        };
        ranges(0..geometry.samples, self.samples).flat_map(move |samples| {
            ranges(0..geometry.fine.size[axis], self.slices).map(move |slices| {
                let own = match samples.len() {
                    1 => {
                        reaching(slices.start as isize + 1 - geometry.span(axis) as isize)
                            ..reaching(slices.end as isize)
                    }
                    _ => 0..count,
                };
                let mut piece = Geometry { samples: samples.len(), ..*geometry };
                (piece.fine.size[axis], piece.coarse.size[axis]) = (slices.len(), own.len());
                piece.before[axis] = slices.start as isize - geometry.corner(axis, own.start);
                (piece, (samples.start * count + own.start) * (geometry.coarse.volume() / count))
            })
        })
    }
}

pub(super) fn transposed_conv(
    geometry: &Geometry,
    coarse: &Reader,
    packed: &[Packed],
    bias: &[f32],
    mut output: &mut [f32],
) {
    let (groups, bands, channels) = (groups(geometry), Bands::new(geometry), geometry.coarse.channels);
    let mut pieces = bands.pieces(geometry);
    let pieces = (0..bands.count(geometry)).map(|_| {
        let (piece, first) = pieces.next().expect("they were counted");
        (
            piece,
            first,
            output.split_off_mut(..piece.fine.len(piece.samples)).expect("the pieces tile the output"),
        )
    });
    let tile = tile_rows(geometry);
    let scratch = || (Scratch::zeros(tile, channels), patch_tile(geometry, tile), Prefetch::default());
    for_each(pieces, scratch, |(inputs, patches, ahead), (piece, first, output)| {
        let fine_channels = piece.fine.channels;
        match bias.iter().any(|&bias| bias != 0.0) {
            true => output
                .chunks_exact_mut(fine_channels)
                .for_each(|row| row.copy_from_slice(&bias[..fine_channels])),
            false => output.fill(0.0),
        }
        let runs = |rows: Range<usize>| {
            Runs::of_positions(first + rows.start..first + rows.end, 0..channels, channels)
        };
        for rows in even_ranges(0..piece.rows()) {
            let pitch = inputs.pitch();
            coarse.read(runs(rows.clone()), inputs.values_mut(), pitch);
            ahead.clear();
            coarse.prefetch(runs(rows.end..piece.rows().min(rows.end + ROWS)), ahead);
            ahead.spread_over(rows.len() * geometry.weights());
            for (group, packed) in groups.iter().zip(packed).rev() {
                patches.set_columns(group.terms.len());
                matmul_into(
                    coarse.isa,
                    &mut patches.band(),
                    Start::Zero,
                    inputs.top(rows.len()),
                    packed,
                    ahead,
                );
                group.scatter(coarse.isa, &piece, patches, rows.clone(), output);
            }
        }
    });
}

/// Tiles of about equal length.
fn even_ranges(rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let len = rows.len().div_ceil(rows.len().div_ceil(ROWS).max(1));
    ranges(rows, len.max(1).next_multiple_of(TILE_ROWS))
}

pub(super) fn transposed_scratch_bytes(geometry: &Geometry, threads: usize) -> [usize; 2] {
    let (len, channels) = (group_len(geometry), geometry.coarse.channels);
    let each =
        patch_tile_bytes(geometry, tile_rows(geometry)) + Scratch::bytes(tile_rows(geometry), channels);
    let workers = workers(threads, Bands::new(geometry).count(geometry));
    [Packed::many_bytes(geometry.terms().div_ceil(len), channels, len), workers * each]
}

/// The weight's gradient is held in blocks, by group and then by coarse channels.
struct Blocks {
    /// The terms and the coarse channels of one.
    shape: [usize; 2],
    /// For each group.
    across: usize,
    count: usize,
    /// The coarse positions that one piece of work sums over.
    segment: usize,
}

impl Blocks {
    fn new(geometry: &Geometry) -> Self {
        let (len, channels) = (group_len(geometry), geometry.coarse.channels);
        let across = channels.div_ceil(COLUMNS);
        let count = geometry.terms().div_ceil(len) * across;
        let segment = geometry.rows().div_ceil(PIECES.div_ceil(count)).max(SHORTEST_SEGMENT);
        Self { shape: [len, channels.min(COLUMNS)], across, count, segment }
    }
}

pub(super) fn weight_sums(geometry: &Geometry) -> Vec<Scratch> {
    let Blocks { shape: [terms, columns], count, .. } = Blocks::new(geometry);
    Scratch::many(count, terms, columns)
}

pub(super) fn add_weight_sums(geometry: &Geometry, fine: &Reader, coarse: &Reader, totals: &mut [Scratch]) {
    let (geometry, isa, channels) = (&flattened(geometry), fine.isa, geometry.coarse.channels);
    let (groups, Blocks { shape: [terms, columns], across, count, segment }) =
        (groups(geometry), Blocks::new(geometry));
    let scratch = || {
        let [factors, sums] = [tile_rows(geometry), terms].map(|rows| Scratch::zeros(rows, columns));
        (patch_tile(geometry, tile_rows(geometry)), factors, sums, Prefetch::default())
    };
    let mut merged = 0;
    for_each_then_merge(
        0..count * geometry.rows().div_ceil(segment),
        scratch,
        |(patches, factors, sums, ahead), piece| {
            let (group, first_channel) = (&groups[piece % count / across], piece % across * COLUMNS);
            let own = piece / count * segment..geometry.rows().min((piece / count + 1) * segment);
            let own_channels = first_channel..channels.min(first_channel + COLUMNS);
            let (pitch, runs) =
                (factors.pitch(), |rows| Runs::of_positions(rows, own_channels.clone(), channels));
            factors.set_columns(own_channels.len());
            sums.set_columns(own_channels.len());
            for rows in even_ranges(own.clone()) {
                group.gather(geometry, fine, rows.clone(), patches);
                coarse.read(runs(rows.clone()), factors.values_mut(), pitch);
                let next = rows.end..own.end.min(rows.end + rows.len());
                ahead.clear();
                group.prefetch(geometry, fine, next.clone(), ahead);
                coarse.prefetch(runs(next), ahead);
                ahead.spread_over(rows.len() * group.terms.len() * padded(own_channels.len()));
                let start = if rows.start == own.start { Start::Zero } else { Start::Output };
                matmul_into(
                    isa,
                    &mut sums.band(),
                    start,
                    patches.top(rows.len()).transposed(),
                    &*factors,
                    ahead,
                );
            }
        },
        |(_, _, sums, _)| {
            add_scaled(isa, totals[merged % count].values_mut(), 1.0, sums.values());
            merged += 1;
        },
    );
}

pub(super) fn weight_gradient(geometry: &Geometry, totals: &[Scratch]) -> Vec<f32> {
    let Blocks { shape: [len, _], across, .. } = Blocks::new(geometry);
    in_weight_order(geometry, |channel, first, taps| {
        for (tap, values) in taps.iter_mut().enumerate() {
            let term = tap * geometry.fine.channels + channel;
            let row = totals[term / len * across + first / COLUMNS].padded_row(term % len);
            values.copy_from_slice(&row[first % COLUMNS..][..PAD]);
        }
    })
}

pub(super) fn weight_scratch_bytes(geometry: &Geometry, threads: usize) -> [usize; 2] {
    let Blocks { shape: [terms, columns], count, segment, .. } = Blocks::new(geometry);
    let rows = tile_rows(geometry);
    let each =
        patch_tile_bytes(geometry, rows) + Scratch::bytes(rows, columns) + Scratch::bytes(terms, columns);
    [
        Scratch::many_bytes(count, terms, columns),
        workers(threads, count * geometry.rows().div_ceil(segment)) * each,
    ]
}
