//! A scan seen from above: its points sorted into square cells, so that any part can be cut out.
//!
//! A position is a whole cell and an f32 within it, which is as precise at map coordinates as at the origin.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use rayon::prelude::*;

use super::margin::{Extent, Margin};
use super::survey::DistinctCount;
use super::thin::ANCHOR_OFFSET;
use crate::error::{Error, Result};
use crate::formats::BUFFER_BYTES;
use crate::formats::scan::{Attributes, Facts, MAX_CLASS, Point, ScanFile};
use crate::random::mix;
use crate::size::{grouped, resident};

/// Indices are 32 bits.
const MAX_POINTS: usize = 4_000_000_000;
/// From the first point, in cells.
const FARTHEST: f64 = 1e9;
/// The side of the squares whose count tells how sparse a tile is, in cells.
pub(crate) const SQUARE: i32 = 32;
/// With fewer points in an average square, a cell is not in the scan's units.
const FEWEST_POINTS: usize = 8;
pub(crate) const NO_CLASS: i16 = -1;

#[derive(Clone, Copy)]
pub(crate) struct TilePoint {
    /// Along y, then x.
    cell: [i32; 2],
    within: [f32; 2],
    /// In cells, above the first point.
    pub(crate) height: f32,
    /// Among the file's usable points. Those of its margin follow them.
    pub(crate) index: u32,
    pub(crate) intensity: f32,
    pub(crate) class: i16,
    pub(crate) returns: [u8; 2],
}

impl TilePoint {
    /// In cells of side `cell`, counted from the position `anchor`.
    fn new(point: &Point, anchor: [f64; 3], cell: f64, index: u32, class: i16) -> Self {
        let [y, x, height] = [1, 0, 2].map(|axis| (point.position[axis] - anchor[axis]) / cell);
        let Attributes { intensity, returns, .. } = point.attributes;
        Self {
            index,
            intensity: if intensity.is_finite() { intensity } else { 0.0 },
            class,
            returns,
            ..Self::at([y, x].map(|place| place + ANCHOR_OFFSET), height as f32)
        }
    }

    /// One without attributes, at a `place` in cells along y and x.
    pub(super) fn at(place: [f64; 2], height: f32) -> Self {
        Self {
            cell: place.map(|place| place.floor() as i32),
            within: place.map(|place| (place - place.floor()) as f32),
            height,
            index: 0,
            intensity: 0.0,
            class: NO_CLASS,
            returns: [0; 2],
        }
    }

    /// In cells, along y and x.
    pub(crate) fn place(&self) -> [f64; 2] {
        [0, 1].map(|axis| f64::from(self.cell[axis]) + f64::from(self.within[axis]))
    }
}

/// One that holds points.
#[derive(Clone, Copy)]
pub(crate) struct Cell {
    pub(crate) place: [i32; 2],
    first_point: u32,
}

/// Shows `visit` each point of a file in cells that are anchored at its first point, and with its position.
fn read(file: &ScanFile, cell: f64, mut visit: impl FnMut(TilePoint, [f64; 3])) -> Result<Facts> {
    let (mut anchor, mut index, mut problem) = (None, 0, None);
    let facts = file.read(|point| {
        let anchor = *anchor.get_or_insert(point.position);
        if (0..3).any(|axis| (point.position[axis] - anchor[axis]).abs() > FARTHEST * cell) {
            problem = Some(format!(
                "it has points both at {anchor:?} and at {:?}; remove the strays",
                point.position
            ));
        }
        // The largest 16-bit number is many a dataset's "no label".
        let class = point
            .attributes
            .class
            .filter(|&class| class >= 0.0 && class != f64::from(u16::MAX))
            .unwrap_or(NO_CLASS.into());
        if class.fract() != 0.0 || class > MAX_CLASS.into() {
            problem = Some(format!("it has the class {class}; expected whole numbers up to {MAX_CLASS}"));
        }
        visit(TilePoint::new(&point, anchor, cell, index, class as i16), point.position);
        index = index.wrapping_add(1);
    })?;
    if facts.points > MAX_POINTS {
        problem = Some(format!("it has over {} points; split it", grouped(MAX_POINTS)));
    }
    problem.map_or(Ok(facts), |problem| Err(Error::file(&file.path, problem)))
}

/// A first pass in constant memory, so that a tile's cost is known before it is loaded.
#[derive(Clone)]
pub(crate) struct TileSurvey {
    pub(crate) file: ScanFile,
    pub(crate) facts: Facts,
    /// The side of a cell, in the units that the scan is read in.
    pub(super) cell: f64,
    /// See [`Tile::growth`].
    pub(crate) growth: f64,
    /// The position of the first point.
    anchor: [f64; 3],
    pub(super) extent: Extent,
    pub(super) margin: Option<Margin>,
    /// No fewer than there are, and a few percent more at most.
    pub(crate) cells: usize,
    /// Likewise, of [`SQUARE`]s.
    pub(crate) squares: usize,
    /// The points of each class.
    pub(crate) classes: BTreeMap<i16, usize>,
    /// The first and the last cell along y, then along x. The first point is in cell 0.
    pub(crate) bounds: [[i32; 2]; 2],
    pub(crate) has_intensity: bool,
    pub(crate) has_returns: bool,
}

impl TileSurvey {
    pub(crate) fn of(file: ScanFile, cell: f64) -> Result<Self> {
        let (mut cells, mut squares, mut classes) =
            (DistinctCount::new(), DistinctCount::new(), BTreeMap::new());
        let (mut has_intensity, mut has_returns, mut bounds) = (false, false, [[0; 2]; 2]);
        let name = |[y, x]: [i32; 2]| mix(u64::from(y as u32) << 32 | u64::from(x as u32));
        let (mut anchor, mut extent) = (None, Extent::EMPTY);
        let facts = read(&file, cell, |point, position| {
            anchor.get_or_insert(position);
            extent.include(position);
            cells.add(name(point.cell));
            squares.add(name(point.cell.map(|place| place.div_euclid(SQUARE))));
            *classes.entry(point.class).or_insert(0) += 1;
            for ([first, last], place) in bounds.iter_mut().zip(point.cell) {
                (*first, *last) = (place.min(*first), place.max(*last));
            }
            has_intensity |= point.intensity != 0.0;
            has_returns |= point.returns[1] != 0;
        })?;
        classes.remove(&NO_CLASS);
        let [cells, squares] = [cells, squares].map(|count| count.upper_bound().min(facts.points));
        let anchor = anchor.expect("a scan has a point");
        Ok(Self {
            file,
            facts,
            cell,
            growth: 1.0,
            anchor,
            extent,
            margin: None,
            cells,
            squares,
            classes,
            bounds,
            has_intensity,
            has_returns,
        })
    }

    /// The same tile in cells that are so many times as wide.
    pub(crate) fn grown(self, growth: f64) -> Result<Self> {
        Ok(Self { growth, ..Self::of(self.file, self.cell * growth)? })
    }

    /// The tile's own points in an average [`SQUARE`] that has any.
    pub(crate) fn points_a_square(&self) -> f64 {
        self.facts.points as f64 / self.squares as f64
    }

    /// Refuses a tile that is plainly in other units than the setting `key`, which decides its cells.
    pub(crate) fn in_units_of(self, key: &str, length: f64) -> Result<Self> {
        let problem = match self.facts.points {
            ..1000 => return Ok(self),
            points if points < FEWEST_POINTS * self.squares => "a sample would hold hardly any of its points",
            _ if self.bounds.as_flattened().iter().all(|place| place.abs() < 2) => {
                "all of it lies in a speck of one sample"
            }
            _ => return Ok(self),
        };
        let advice = "that length is in metres if the file states its units, and else in the file's own, which must be the same on all axes, with z up";
        Err(Error::file(&self.file.path, format_args!("with {key} = {length}, {problem}; {advice}")))
    }

    pub(crate) fn warn(&self) {
        self.facts.warn(&self.file.path, self.cell / 4.0, "a quarter of a cell");
    }

    /// Of the survey itself.
    pub(crate) fn own_bytes(&self) -> usize {
        512 + 24 * self.classes.len()
    }

    /// Those of the loaded tile: its own, and those of its margin.
    pub(crate) fn points(&self) -> usize {
        self.facts.points + self.margin.as_ref().map_or(0, |margin| margin.points)
    }

    /// Of the loaded tile.
    pub(crate) fn bytes(&self) -> usize {
        Tile::bytes(self.points(), self.cells)
    }

    /// What loading holds besides.
    pub(crate) fn reading_bytes(&self) -> usize {
        BUFFER_BYTES + self.facts.reading_bytes
    }

    pub(crate) fn load(&self) -> Result<Tile> {
        if self.points() > MAX_POINTS {
            let problem = format!("with its margin it has over {} points; split it", grouped(MAX_POINTS));
            return Err(Error::file(&self.file.path, problem));
        }
        let mut points = Vec::with_capacity(self.points());
        read(&self.file, self.cell, |point, _| points.push(point))?;
        if let Some(margin) = &self.margin {
            margin.read(|point| {
                points.push(TilePoint::new(&point, self.anchor, self.cell, points.len() as u32, NO_CLASS))
            })?;
        }
        Ok(Tile { own_points: self.facts.points, ..Tile::new(points, self.cells, self.growth) })
    }
}

/// Both lists are sorted by row of cells, then by column.
pub(crate) struct Tile {
    pub(crate) points: Vec<TilePoint>,
    pub(crate) cells: Vec<Cell>,
    /// Those of the tile's own file.
    pub(crate) own_points: usize,
    /// How many times as wide its cells are as those of a dense tile.
    pub(crate) growth: f64,
}

/// A square of a tile, in cells.
#[derive(Clone, Copy)]
pub(crate) struct Square {
    pub(crate) centre: [f64; 2],
    pub(crate) side: f64,
    /// The square's own two axes, as unit vectors in the tile.
    pub(crate) axes: [[f64; 2]; 2],
}

impl Tile {
    /// Of `points` in any order, which lie in up to so many `cells`.
    pub(super) fn new(mut points: Vec<TilePoint>, cells: usize, growth: f64) -> Self {
        points.par_sort_unstable_by_key(|point| (point.cell, point.index));
        let mut cells = Vec::<Cell>::with_capacity(cells);
        for (point, first_point) in points.iter().zip(0..) {
            if cells.last().is_none_or(|last| last.place != point.cell) {
                cells.push(Cell { place: point.cell, first_point });
            }
        }
        Self { own_points: points.len(), points, cells, growth }
    }

    pub(crate) fn bytes(points: usize, cells: usize) -> usize {
        resident(points * size_of::<TilePoint>()) + resident(cells * size_of::<Cell>())
    }

    /// How many [`SQUARE`]s hold points.
    pub(crate) fn squares(&self) -> usize {
        super::raster::pages(self, SQUARE).len()
    }

    /// The median intensity of the tile's own single returns, which are the least changed by what covers the land.
    /// `None` if that is not above 0.
    pub(crate) fn typical_intensity(&self) -> Option<f32> {
        const SAMPLE: usize = 4096;
        let own = self.points.iter().filter(|point| self.owns(point));
        let has_single = own.clone().any(|point| point.returns[1] <= 1);
        let single = own.filter(|point| point.returns[1] <= 1 || !has_single);
        let step = single.clone().count().div_ceil(SAMPLE).max(1);
        let mut sample: Vec<_> = single.step_by(step).map(|point| point.intensity).collect();
        sample.sort_unstable_by(f32::total_cmp);
        sample.get(sample.len() / 2).copied().filter(|&median| median > 0.0)
    }

    /// Whether `point` is of the tile's own file, and not of its margin.
    pub(crate) fn owns(&self, point: &TilePoint) -> bool {
        (point.index as usize) < self.own_points
    }

    /// The indices of a cell's points. The tile's own come first.
    pub(crate) fn points_of(&self, cell: usize) -> Range<usize> {
        self.points_of_cells(cell..cell + 1)
    }

    /// The indices of the points of consecutive cells.
    pub(crate) fn points_of_cells(&self, cells: Range<usize>) -> Range<usize> {
        let first_point =
            |cell| self.cells.get(cell).map_or(self.points.len(), |cell: &Cell| cell.first_point as usize);
        first_point(cells.start)..first_point(cells.end)
    }

    /// The indices of the cells of a row that lie in these columns.
    pub(crate) fn cells_of_row(&self, row: i32, columns: &RangeInclusive<i32>) -> Range<usize> {
        let first = self.cells.partition_point(|cell| cell.place < [row, *columns.start()]);
        first..first + self.cells[first..].partition_point(|cell| cell.place <= [row, *columns.end()])
    }

    /// The indices of the cells in a rectangle.
    pub(crate) fn cells_in(&self, [rows, columns]: [RangeInclusive<i32>; 2]) -> impl Iterator<Item = usize> {
        rows.flat_map(move |row| self.cells_of_row(row, &columns))
    }

    /// Shows `visit` each point of `square`: its cell, its index, and its place from 0 to 1 on the square's axes.
    pub(crate) fn for_each_in(&self, square: &Square, mut visit: impl FnMut(usize, usize, [f32; 2])) {
        let Square { centre, side, axes } = *square;
        let around = |axis: usize| {
            let reach = side / 2.0 * (axes[0][axis].abs() + axes[1][axis].abs());
            (centre[axis] - reach).floor() as i32..=(centre[axis] + reach).floor() as i32
        };
        for cell in self.cells_in([0, 1].map(around)) {
            for index in self.points_of(cell) {
                let [y, x] = self.points[index].place();
                let place =
                    axes.map(|axis| (axis[0] * (y - centre[0]) + axis[1] * (x - centre[1])) / side + 0.5);
                if place.iter().all(|place| (0.0..1.0).contains(place)) {
                    visit(cell, index, place.map(|place| place as f32));
                }
            }
        }
    }
}
