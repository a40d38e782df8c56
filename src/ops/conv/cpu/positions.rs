//! Shares out the products of a Winograd block: one for each position of a transformed tile.

use std::ops::Range;

use crate::ops::kernel::{Band, Scratch, for_each_with, parts};

/// Some `rows` of one position, among all rows of a transformed block, which has as many for each of its `POSITIONS`.
pub(super) fn at<const POSITIONS: usize>(
    transformed: &Scratch,
    position: usize,
    rows: Range<usize>,
) -> Range<usize> {
    let first = position * (transformed.values().len() / transformed.pitch() / POSITIONS);
    first + rows.start..first + rows.end
}

/// One position's output, or some rows of it.
pub(super) type Product<'a> = (usize, Band<'a>);

/// The first so many `rows` of each position's output, cut so that all `threads` have some.
pub(super) fn products<'a>(
    outputs: impl ExactSizeIterator<Item = Band<'a>>,
    rows: usize,
    threads: usize,
) -> Vec<Product<'a>> {
    let (count, mut products) = (parts(threads, outputs.len()), Vec::new());
    for (position, output) in outputs.enumerate() {
        products.extend(output.split(rows, count).map(|band| (position, band)));
    }
    products
}

/// Hands `multiply` each product, and any that the same thread does next, whose operands it may prefetch.
pub(super) fn for_each_product<Room: Send>(
    rooms: &mut [Room],
    mut products: &mut [Product],
    multiply: impl Fn(&mut Room, &mut Product, Option<&Product>) + Sync,
) {
    // A thread takes ever fewer at a time, so that all finish together.
    let threads = rooms.len();
    let shares = std::iter::from_fn(|| products.split_off_mut(..(products.len() / (2 * threads)).max(1)));
    for_each_with(rooms, shares, |room, mut share| {
        while let Some(product) = share.split_off_first_mut() {
            multiply(room, product, share.first());
        }
    });
}
