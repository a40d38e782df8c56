//! Thinning to the centroid of each voxel, while the file streams past.

use std::collections::HashMap;

use super::tree::Node;
use super::{Survey, Vector};
use crate::error::Result;
use crate::formats::scan::ScanFile;
use crate::random::mix;

/// Where in its voxel the first point lies: no simple fraction, so that no lattice falls on the walls.
pub(super) const ANCHOR_OFFSET: f64 = 0.381_966_011_250_105;

/// Voxels anchored at the scan's first point, so that they move with the scan.
pub(super) struct Grid {
    voxel: f64,
    anchor: Option<Vector>,
}

impl Grid {
    pub(super) fn new(voxel: f64) -> Self {
        Self { voxel, anchor: None }
    }

    /// A 64-bit name for the voxel; without voxels, for the position itself.
    pub(super) fn cell(&mut self, position: Vector) -> u64 {
        let offset = position - *self.anchor.get_or_insert(position);
        let place = if self.voxel > 0.0 {
            offset.map(|axis| (axis / self.voxel + ANCHOR_OFFSET).floor())
        } else {
            offset
        };
        // Adding zero turns -0 into 0.
        place.iter().fold(0, |hash, axis| mix(hash ^ (axis + 0.0).to_bits()))
    }
}

/// What the map from voxel to point allocates: a power of two of buckets, at most 7 in 8 of them full.
pub(super) fn index_bytes(points: usize) -> usize {
    (points * 8 / 7).next_power_of_two() * (size_of::<(u64, u32)>() + 1)
}

pub(super) struct Thinned {
    /// The centroids, in order of first appearance.
    pub(super) nodes: Vec<Node>,
    /// The first normal in each voxel, if the scan has normals.
    pub(super) normals: Vec<[f32; 3]>,
    /// For each station but the last, the voxels that it and the earlier ones have seen.
    pub(super) station_ends: Vec<u32>,
}

pub(super) struct Thinner {
    grid: Grid,
    index: HashMap<u64, u32>,
    has_normals: bool,
    thinned: Thinned,
}

impl Thinner {
    /// With room for `most` voxels.
    pub(super) fn new(voxel: f64, most: usize, has_normals: bool) -> Self {
        let (index, nodes) = (HashMap::with_capacity(most), Vec::with_capacity(most));
        let normals = Vec::with_capacity(if has_normals { most } else { 0 });
        Self {
            grid: Grid::new(voxel),
            index,
            has_normals,
            thinned: Thinned { nodes, normals, station_ends: Vec::new() },
        }
    }

    pub(super) fn add(&mut self, position: Vector, normal: [f64; 3]) {
        let Thinned { nodes, normals, .. } = &mut self.thinned;
        let id = *self.index.entry(self.grid.cell(position)).or_insert_with(|| {
            let id = nodes.len() as u32;
            nodes.push(Node { position, id, tag: 0 });
            normals.extend(self.has_normals.then(|| normal.map(|axis| axis as f32)));
            id
        });
        let node = &mut nodes[id as usize];
        node.tag = node.tag.saturating_add(1);
        node.position += (position - node.position) / f64::from(node.tag);
    }

    pub(super) fn finish(self) -> Thinned {
        self.thinned
    }
}

pub(super) fn thin(file: &ScanFile, survey: &Survey, voxel: f64) -> Result<Thinned> {
    let mut thinner = Thinner::new(voxel, survey.thinned_bound, survey.facts.has_normals);
    let (mut later_stations, mut points) = (survey.facts.stations.iter().skip(1).peekable(), 0);
    file.read(|point| {
        while later_stations.next_if(|station| station.first_point == points).is_some() {
            thinner.thinned.station_ends.push(thinner.thinned.nodes.len() as u32);
        }
        points += 1;
        thinner.add(point.position.into(), point.normal);
    })?;
    Ok(thinner.finish())
}
