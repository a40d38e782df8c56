//! The fine values under a tile of coarse positions, a group of terms at a time.
//!
//! A patch's terms are ordered by tap, then channel, so a row of the kernel is one run of memory, unless it is
//! dilated. Then each tap counts as a row.

use std::ops::Range;

use super::reader::{Reader, Runs};
use crate::ops::conv::Geometry;
use crate::ops::kernel::{Isa, PAD, Prefetch, Scratch, dispatch};

/// The most terms in a group.
const MAX_TERMS: usize = 256;

/// A group's part of one row of the kernel.
struct KernelRow {
    depth: isize,
    height: isize,
    left: isize,
    /// Within that row.
    terms: Range<isize>,
    first_channel: usize,
    /// Within the group.
    column: usize,
}

pub(super) struct Group {
    pub(super) terms: Range<usize>,
    rows: Vec<KernelRow>,
}

/// The terms of each group but the last.
pub(super) fn group_len(geometry: &Geometry) -> usize {
    let terms = geometry.terms();
    terms.div_ceil(terms.div_ceil(MAX_TERMS)).next_multiple_of(PAD).min(terms)
}

pub(super) fn groups(geometry: &Geometry) -> Vec<Group> {
    let Geometry { kernel, dilation, .. } = *geometry;
    let row_taps = if dilation[2] == 1 { kernel[2] } else { 1 };
    let (len, row_len) = (group_len(geometry), row_taps * geometry.fine.channels);
    let group = |first: usize| {
        let terms = first..geometry.terms().min(first + len);
        let row = |row: usize| {
            let (start, end) = (terms.start.max(row * row_len), terms.end.min((row + 1) * row_len));
            let tap = row * row_taps;
            KernelRow {
                depth: (tap / kernel[2] / kernel[1] * dilation[0]) as isize,
                height: (tap / kernel[2] % kernel[1] * dilation[1]) as isize,
                left: (tap % kernel[2] * dilation[2]) as isize,
                terms: (start - row * row_len) as isize..(end - row * row_len) as isize,
                first_channel: start % geometry.fine.channels,
                column: start - first,
            }
        };
        Group { rows: (first / row_len..terms.end.div_ceil(row_len)).map(row).collect(), terms }
    };
    (0..geometry.terms()).step_by(len).map(group).collect()
}

/// A rectangle of a tile.
struct Part {
    rows: Range<usize>,
    columns: Range<usize>,
    /// Where the fine tensor has it. `None` for padding.
    source: Option<Runs>,
}

impl Group {
    /// Fills a row of `tile` for each of the coarse positions `rows`. A row needs [`PAD`] columns to spare.
    pub(super) fn gather(&self, geometry: &Geometry, fine: &Reader, rows: Range<usize>, tile: &mut Scratch) {
        tile.set_columns(self.terms.len());
        let pitch = tile.pitch();
        self.for_each_part(geometry, rows, false, &mut |Part { rows, columns, source }| match source {
            Some(runs) => {
                fine.read(runs, &mut tile.values_mut()[rows.start * pitch + columns.start..], pitch)
            }
            None => rows.for_each(|row| tile.row_mut(row)[columns.clone()].fill(0.0)),
        });
    }

    /// Adds what [`gather`](Self::gather) reads.
    pub(super) fn prefetch(
        &self,
        geometry: &Geometry,
        fine: &Reader,
        rows: Range<usize>,
        ahead: &mut Prefetch,
    ) {
        self.for_each_part(geometry, rows, false, &mut |part| {
            part.source.into_iter().for_each(|runs| fine.prefetch(runs, ahead));
        });
    }

    /// Adds each row of `tile` to its patch. If the last group goes first, a fine value gets its terms in the order of
    /// their coarse positions, however those are tiled.
    pub(super) fn scatter(
        &self,
        isa: Isa,
        geometry: &Geometry,
        tile: &Scratch,
        rows: Range<usize>,
        fine: &mut [f32],
    ) {
        self.for_each_part(geometry, rows, true, &mut |Part { rows, columns, source }| {
            let Some(Runs { offset, stride, .. }) = source else { return };
            dispatch!(isa, |_| for (run, row) in rows.enumerate() {
                let terms = &tile.row(row)[columns.clone()];
                fine[offset + run * stride..].iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
            });
        });
    }

    /// Within each row of the tile, the parts come from left to right, or with the kernel's rows `reversed`.
    fn for_each_part(
        &self,
        geometry: &Geometry,
        rows: Range<usize>,
        reversed: bool,
        visit: &mut dyn FnMut(Part),
    ) {
        let Geometry { fine, coarse, .. } = *geometry;
        let ([depth, height, width], channels) = (fine.size.map(|len| len as isize), fine.channels as isize);
        let stride = geometry.stride[2] * fine.channels;
        if rows.is_empty() {
            return;
        }
        for line in rows.start / coarse.size[2]..rows.end.div_ceil(coarse.size[2]) {
            let (plane, line_start) = (line / coarse.size[1], line * coarse.size[2]);
            let own = rows.start.max(line_start)..rows.end.min(line_start + coarse.size[2]);
            let [front, top] =
                [geometry.corner(0, plane % coarse.size[0]), geometry.corner(1, line % coarse.size[1])];
            for index in 0..self.rows.len() {
                let row = &self.rows[if reversed { self.rows.len() - 1 - index } else { index }];
                let (z, y) = (front + row.depth, top + row.height);
                let is_inside = (0..depth).contains(&z) && (0..height).contains(&y);
                let fine_line =
                    (((plane / coarse.size[0]) as isize * depth + z) * height + y) * width * channels;
                let column = |term: isize| row.column + (term - row.terms.start) as usize;
                let mut position = own.start;
                while position < own.end {
                    // Where the kernel's row starts in the fine line, and those of its terms that lie in that line.
                    let left = (geometry.corner(2, position - line_start) + row.left) * channels;
                    let [start, end] = [-left, if is_inside { width * channels - left } else { -left }]
                        .map(|term| term.clamp(row.terms.start, row.terms.end));
                    let count = match (start..end) == row.terms {
                        true => {
                            ((width * channels - left - end) as usize / stride + 1).min(own.end - position)
                        }
                        false if is_inside => 1,
                        false => own.end - position,
                    };
                    let runs = Runs {
                        offset: (fine_line + left + start) as usize,
                        count,
                        stride,
                        len: (end - start) as usize,
                        channel: if start == row.terms.start { row.first_channel } else { 0 },
                    };
                    let parts = [
                        (row.terms.start, start, None),
                        (start, end, Some(runs)),
                        (end, row.terms.end, None),
                    ];
                    for (start, end, source) in parts.into_iter().filter(|(start, end, _)| start < end) {
                        let first = position - rows.start;
                        visit(Part {
                            rows: first..first + count,
                            columns: column(start)..column(end),
                            source,
                        });
                    }
                    position += count;
                }
            }
        }
    }
}
