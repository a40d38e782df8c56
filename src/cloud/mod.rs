//! From a scan to point-pair features: thinning, normals, keypoints and patches.
//!
//! Geometry stays in f64 until a feature is written, and no result depends on how rounding breaks a
//! tie, so a scan gives the same patches wherever on Earth it lies.

pub(crate) mod align;
pub(crate) mod consensus;
mod ground;
pub(crate) mod icp;
mod margin;
mod normals;
mod patch;
pub(crate) mod pose_graph;
mod raster;
mod shape;
pub(crate) mod sight;
mod simulation;
mod spacing;
mod steps;
mod survey;
#[cfg(test)]
mod tests;
mod thin;
mod tile;
mod tree;
mod view;

use std::io::{self, Read, Write};

pub(crate) use ground::{GROUNDS, RASTER_BYTES, ground_bytes, grounds};
pub(crate) use margin::add_margins;
use nalgebra::Vector3;
pub(crate) use patch::{FEATURES, PatchMaker};
use rayon::prelude::*;
pub(crate) use shape::{Position, SHAPE_VALUES, Shapes};
pub(crate) use simulation::{ScanPair, aerial};
pub(crate) use spacing::{Scale, VOXELS_IN_RADIUS};
pub(crate) use steps::{STEPS_RASTER_BYTES, steps};
pub(crate) use survey::Survey;
use thin::Thinned;
pub(crate) use tile::{NO_CLASS, SQUARE, Square, Tile, TilePoint, TileSurvey};
use tree::{Node, Tree};

use crate::error::{Error, Result};
use crate::formats::BUFFER_BYTES;
use crate::formats::scan::ScanFile;
use crate::random::Key;
use crate::size::resident;

pub(crate) type Vector = Vector3<f64>;

/// A point with fewer neighbours within the radius is no patch's centre.
pub(crate) const FEWEST_NEIGHBOURS: usize = 4;

/// How scans become patches. Lengths are in metres if a scan states its units, and else in its own.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub(crate) struct Geometry {
    pub(crate) points: usize,
    pub(crate) radius: f64,
    /// 0 only merges equal points.
    pub(crate) voxel: f64,
    /// In the scan's stored coordinates.
    pub(crate) sensor: Option<[f64; 3]>,
    /// The centre's normal is the mean of those within this share of the radius.
    pub(crate) smoothing: f64,
    /// Above 1, a keypoint has two more patches: one so many times smaller, and one so many times larger.
    #[serde(skip_serializing_if = "is_one")]
    pub(crate) radius_ratio: f64,
}

fn is_one(ratio: &f64) -> bool {
    *ratio == 1.0
}

impl Geometry {
    /// The patches of a keypoint.
    pub(crate) fn radii(&self) -> usize {
        if is_one(&self.radius_ratio) { 1 } else { 3 }
    }

    /// That of patch `index` of a sequence in which the [`radii`](Self::radii) take turns.
    pub(crate) fn of_patch(&self, index: usize) -> Self {
        let factor = [1.0, self.radius_ratio.recip(), self.radius_ratio][index % self.radii()];
        Self { radius: self.radius * factor, radius_ratio: 1.0, ..*self }
    }

    /// The radius, with room for a lattice point that lies exactly on it.
    fn reach(&self) -> f64 {
        self.radius * (1.0 + 1e-6)
    }
}

/// A thinned scan with normals, ready to cut patches from.
pub(crate) struct Cloud {
    tree: Tree,
    /// In the tree's order.
    normals: Vec<[f32; 3]>,
    /// Places in the tree of the points that can be a patch's centre, in the file's order.
    centres: Vec<u32>,
    /// That of its first station.
    sensor: Vector,
}

impl Cloud {
    pub(crate) fn prepare(file: &ScanFile, survey: &Survey, geometry: &Geometry) -> Result<Self> {
        let thinned = thin::thin(file, survey, geometry.voxel)?;
        let (cloud, mut gaps) = Self::new(thinned, geometry, |station| survey.sensor(geometry, station).0);
        if cloud.centres.is_empty() {
            return Err(Error::file(&file.path, no_patches(geometry, survey, &mut gaps)));
        }
        Ok(cloud)
    }

    /// With each point's distance to its [`FEWEST_NEIGHBOURS`]th neighbour. `sensor` gives that of a station.
    fn new(
        thinned: Thinned,
        geometry: &Geometry,
        sensor: impl Fn(usize) -> Vector + Sync,
    ) -> (Self, Vec<f32>) {
        let Thinned { nodes, normals: given_normals, station_ends } = thinned;
        let tree = Tree::new(nodes);
        let look_around = |node: &Node| {
            let nearest = tree.nearest(node.position);
            let sensor = sensor(station_ends.partition_point(|&end| end <= node.id));
            let given = given_normals.get(node.id as usize).and_then(|normal| normals::given(*normal));
            let normal =
                given.unwrap_or_else(|| normals::estimate(node.position, nearest.positions(), sensor));
            // The nearest point is the node itself.
            let gaps =
                nearest.positions().take(FEWEST_NEIGHBOURS + 1).map(|other| (other - node.position).norm());
            let gap = if gaps.len() > FEWEST_NEIGHBOURS { gaps.fold(0.0, f64::max) } else { f64::INFINITY };
            (<[f32; 3]>::from(normal.cast::<f32>()), gap as f32)
        };
        let (normals, gaps): (Vec<_>, Vec<_>) = tree.nodes().par_iter().map(look_around).unzip();

        let mut centres = Vec::with_capacity(gaps.len());
        centres.extend(
            (0..gaps.len() as u32).filter(|&place| f64::from(gaps[place as usize]) <= geometry.reach()),
        );
        centres.sort_unstable_by_key(|&place| tree.nodes()[place as usize].id);
        (Self { tree, normals, centres, sensor: sensor(0) }, gaps)
    }

    /// As this process holds it, for [`read`](Self::read). It is no stored format.
    pub(crate) fn write(&self, output: &mut impl Write) -> io::Result<()> {
        output.write_all(bytemuck::cast_slice(&[self.points(), self.centres()]))?;
        output.write_all(bytemuck::cast_slice(self.sensor.as_slice()))?;
        self.tree.write(output)?;
        output.write_all(bytemuck::cast_slice(&self.normals))?;
        output.write_all(bytemuck::cast_slice(&self.centres))
    }

    pub(crate) fn read(input: &mut impl Read) -> io::Result<Self> {
        let (mut counts, mut sensor) = ([0usize; 2], [0.0f64; 3]);
        input.read_exact(bytemuck::cast_slice_mut(&mut counts))?;
        input.read_exact(bytemuck::cast_slice_mut(&mut sensor))?;
        let tree = Tree::read(input, counts[0])?;
        let (mut normals, mut centres) = (vec![[0.0f32; 3]; counts[0]], vec![0u32; counts[1]]);
        input.read_exact(bytemuck::cast_slice_mut(&mut normals))?;
        input.read_exact(bytemuck::cast_slice_mut(&mut centres))?;
        Ok(Self { tree, normals, centres, sensor: sensor.into() })
    }

    /// What a prepared cloud holds.
    pub(crate) fn bytes(survey: &Survey) -> usize {
        Self::bytes_of(survey.thinned_bound)
    }

    fn bytes_of(points: usize) -> usize {
        [size_of::<Node>(), size_of::<[f32; 3]>(), size_of::<u32>()]
            .iter()
            .map(|each| resident(points * each))
            .sum()
    }

    /// The peak of [`prepare`](Self::prepare).
    pub(crate) fn preparation_bytes(survey: &Survey) -> usize {
        let given_normals = if survey.facts.has_normals { size_of::<[f32; 3]>() } else { 0 };
        let thinning = thin::index_bytes(survey.thinned_bound) + survey.thinned_bound * size_of::<Node>();
        let searching = Self::bytes(survey) + survey.thinned_bound * size_of::<f32>();
        thinning.max(searching) + survey.thinned_bound * given_normals + BUFFER_BYTES
    }

    pub(crate) fn points(&self) -> usize {
        self.normals.len()
    }

    /// Points that can be a patch's centre.
    pub(crate) fn centres(&self) -> usize {
        self.centres.len()
    }

    /// Whether the point at a `place` in the tree can be a patch's centre.
    fn has_patch(&self, place: usize) -> bool {
        let id = |place: usize| self.tree.nodes()[place].id;
        self.centres.binary_search_by_key(&id(place), |&centre| id(centre as usize)).is_ok()
    }

    /// The place in the tree of centre `index` of a shuffle. Centres repeat only once all are used.
    fn centre(&self, shuffle: Key, index: usize) -> usize {
        self.centres[shuffle.shuffled(index % self.centres.len(), self.centres.len())] as usize
    }

    pub(crate) fn keypoint(&self, shuffle: Key, index: usize) -> Vector {
        self.position(self.centre(shuffle, index))
    }

    fn position(&self, place: usize) -> Vector {
        self.tree.nodes()[place].position
    }

    fn normal(&self, place: usize) -> Vector {
        self.normals[place].map(f64::from).into()
    }

    /// Up to so many points, evenly spread.
    pub(crate) fn spread(&self, most: usize) -> impl Iterator<Item = Vector> + Clone {
        self.tree.nodes().iter().step_by(self.points().div_ceil(most)).map(|node| node.position)
    }

    /// Points with too few neighbours to be a patch's centre.
    pub(crate) fn strays(&self) -> usize {
        self.points() - self.centres.len()
    }
}

/// `gaps` holds each point's distance to its [`FEWEST_NEIGHBOURS`]th neighbour.
fn no_patches(geometry: &Geometry, survey: &Survey, gaps: &mut [f32]) -> String {
    let (Geometry { radius, voxel, .. }, thinned) = (geometry, gaps.len());
    let typical = *gaps.select_nth_unstable_by(thinned / 2, f32::total_cmp).1;
    let cause = format!("no point has {FEWEST_NEIGHBOURS} neighbours within data.radius = {radius}");
    if typical.is_finite() {
        format!(
            "{cause}; at data.voxel = {voxel} that typically takes {typical:.3}, so set a radius several times that"
        )
    } else {
        let points = survey.facts.points;
        format!(
            "{cause}: data.voxel = {voxel} leaves {thinned} of its {points} points; use a smaller voxel or a larger scan"
        )
    }
}
