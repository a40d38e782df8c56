//! A k-d tree that is only an ordering of its points: no memory besides them, and any number of equal
//! coordinates.

use std::io::{self, Read, Write};

use super::Vector;

const LEAF: usize = 12;
/// Points that a normal is fitted to, the point itself among them.
pub(super) const NEAREST: usize = 17;

#[derive(Clone, Copy)]
pub(super) struct Node {
    pub(super) position: Vector,
    /// Its place in the file's order, which breaks all ties.
    pub(super) id: u32,
    /// While thinning, the points merged into it. In the tree, the axis that it splits.
    pub(super) tag: u32,
}

/// The middle node of every range longer than a leaf splits that range.
pub(super) struct Tree(Vec<Node>);

impl Tree {
    pub(super) fn new(mut nodes: Vec<Node>) -> Self {
        split(&mut nodes);
        Self(nodes)
    }

    pub(super) fn write(&self, output: &mut impl Write) -> io::Result<()> {
        for node in &self.0 {
            output.write_all(bytemuck::cast_slice(node.position.as_slice()))?;
            output.write_all(bytemuck::cast_slice(&[node.id, node.tag]))?;
        }
        Ok(())
    }

    /// So many nodes that [`write`](Self::write) wrote.
    pub(super) fn read(input: &mut impl Read, count: usize) -> io::Result<Self> {
        let (mut nodes, mut position, mut numbers) = (Vec::with_capacity(count), [0.0f64; 3], [0u32; 2]);
        for _ in 0..count {
            input.read_exact(bytemuck::cast_slice_mut(&mut position))?;
            input.read_exact(bytemuck::cast_slice_mut(&mut numbers))?;
            nodes.push(Node { position: position.into(), id: numbers[0], tag: numbers[1] });
        }
        Ok(Self(nodes))
    }

    pub(super) fn nodes(&self) -> &[Node] {
        &self.0
    }

    /// Shows `visit` the place of every node within `radius`.
    pub(super) fn within(&self, centre: Vector, radius: f64, mut visit: impl FnMut(usize)) {
        let limit = radius * radius;
        self.search(0, self.0.len(), centre, &mut { limit }, &mut |place, _| {
            visit(place);
            limit
        });
    }

    /// The place of the nearest node, if it is within `radius`.
    pub(super) fn closest(&self, centre: Vector, radius: f64) -> Option<usize> {
        let mut found = None;
        self.search(0, self.0.len(), centre, &mut (radius * radius), &mut |place, squared| {
            found = Some(place);
            squared
        });
        found
    }

    pub(super) fn nearest(&self, centre: Vector) -> Nearest<'_> {
        let mut found = [(u64::MAX, 0); NEAREST];
        self.search(0, self.0.len(), centre, &mut { f64::INFINITY }, &mut |place, squared| {
            let entry = (rank(squared) << 32 | u64::from(self.0[place].id), place);
            let mut slot = NEAREST - 1;
            if entry.0 < found[slot].0 {
                while slot > 0 && entry.0 < found[slot - 1].0 {
                    found[slot] = found[slot - 1];
                    slot -= 1;
                }
                found[slot] = entry;
            }
            match found[NEAREST - 1].0 {
                u64::MAX => f64::INFINITY,
                worst => beyond_rank(worst >> 32),
            }
        });
        Nearest { tree: self, found }
    }

    /// `visit` gets each node whose squared distance is within `limit`, and returns the new limit.
    fn search(
        &self,
        start: usize,
        end: usize,
        centre: Vector,
        limit: &mut f64,
        visit: &mut impl FnMut(usize, f64) -> f64,
    ) {
        let middle = start + (end - start) / 2;
        let is_leaf = end - start <= LEAF;
        let mut offer = |place: usize, limit: &mut f64| {
            let squared = (self.0[place].position - centre).norm_squared();
            if squared <= *limit {
                *limit = visit(place, squared);
            }
        };
        if is_leaf {
            return (start..end).for_each(|place| offer(place, limit));
        }
        offer(middle, limit);
        let axis = self.0[middle].tag as usize;
        let gap = centre[axis] - self.0[middle].position[axis];
        let (below, above) = ((start, middle), (middle + 1, end));
        let (near, far) = if gap < 0.0 { (below, above) } else { (above, below) };
        self.search(near.0, near.1, centre, limit, visit);
        if gap * gap <= *limit {
            self.search(far.0, far.1, centre, limit, visit);
        }
    }
}

/// Bits dropped from an f64 to leave a rank: 12 of its mantissa remain.
const DROPPED: u32 = 40;
/// Keeps round numbers off the edges between ranks.
const RANK_OFFSET: u64 = 0x61_c886_4680;

/// A squared distance, so coarsely that a lattice's equal distances stay equal after rounding.
fn rank(squared: f64) -> u64 {
    (squared.to_bits() + RANK_OFFSET) >> DROPPED
}

fn beyond_rank(rank: u64) -> f64 {
    f64::from_bits(((rank + 1) << DROPPED) - RANK_OFFSET)
}

pub(super) struct Nearest<'a> {
    tree: &'a Tree,
    found: [(u64, usize); NEAREST],
}

impl Nearest<'_> {
    /// Nearest first.
    pub(super) fn positions(&self) -> impl ExactSizeIterator<Item = Vector> + Clone {
        self.found.iter().take(self.tree.0.len()).map(|&(_, place)| self.tree.0[place].position)
    }
}

fn split(nodes: &mut [Node]) {
    if nodes.len() <= LEAF {
        return;
    }
    let widen =
        |(low, high): (Vector, Vector), node: &Node| (low.inf(&node.position), high.sup(&node.position));
    let (low, high) = nodes.iter().fold((nodes[0].position, nodes[0].position), widen);
    let (axis, count) = ((high - low).imax(), nodes.len());
    let (below, middle, above) =
        nodes.select_nth_unstable_by(count / 2, |a, b| a.position[axis].total_cmp(&b.position[axis]));
    middle.tag = axis as u32;
    if count > 4096 {
        rayon::join(|| split(below), || split(above));
    } else {
        split(below);
        split(above);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded_cases(64))]

        // A small lattice is full of equal coordinates and equal distances.
        #[test]
        fn searches_equal_brute_force(points in prop::collection::vec([0..6i32, 0..6i32, 0..3i32], 1..200)) {
            let node = |(point, id): (&[i32; 3], u32)| Node { position: point.map(f64::from).into(), id, tag: 0 };
            let mut nodes: Vec<_> = points.iter().zip(0..).map(node).collect();
            let (tree, centre) = (Tree::new(nodes.clone()), nodes[0].position);
            let squared = |node: &Node| (node.position - centre).norm_squared();

            let mut inside = Vec::new();
            tree.within(centre, 2.0, |place| inside.push(tree.nodes()[place].id));
            inside.sort_unstable();
            prop_assert_eq!(inside, nodes.iter().filter(|node| squared(node) <= 4.0).map(|node| node.id).collect::<Vec<_>>());

            nodes.sort_by(|a, b| squared(a).total_cmp(&squared(b)));
            let expected: Vec<_> = nodes.iter().take(NEAREST).map(|node| node.position).collect();
            prop_assert_eq!(tree.nearest(centre).positions().collect::<Vec<_>>(), expected);
        }
    }
}
