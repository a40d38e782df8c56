//! The points of neighbouring tiles around a tile, so that a roof on its edge is seen with the ground beside it.
//!
//! Each tile is read once, and the points that any neighbour needs go into one temporary file.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::sync::Arc;

use super::{SQUARE, TileSurvey};
use crate::error::{Error, Result};
use crate::formats::scan::{Attributes, Point};
use crate::system::temporary;

/// The margin's width in cells: as far as the widest guess at the ground looks.
const WIDTH: i32 = 2 * SQUARE;

/// A point in the temporary file: x, y, z, then the bits of its intensity and its two return numbers.
type Record = [u64; 4];

/// The rectangle around a tile's points, in the units that it is read in.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    low: [f64; 2],
    high: [f64; 2],
}

impl Extent {
    pub(super) const EMPTY: Self = Self { low: [f64::INFINITY; 2], high: [f64::NEG_INFINITY; 2] };

    pub(super) fn include(&mut self, position: [f64; 3]) {
        self.low = [0, 1].map(|axis| self.low[axis].min(position[axis]));
        self.high = [0, 1].map(|axis| self.high[axis].max(position[axis]));
    }

    fn contains(self, position: [f64; 3]) -> bool {
        (0..2).all(|axis| (self.low[axis]..=self.high[axis]).contains(&position[axis]))
    }

    fn grown(self, length: f64) -> Self {
        Self { low: self.low.map(|low| low - length), high: self.high.map(|high| high + length) }
    }

    fn area(self) -> f64 {
        self.shared_area(self)
    }

    fn shared_area(self, other: Self) -> f64 {
        let side = |axis: usize| self.high[axis].min(other.high[axis]) - self.low[axis].max(other.low[axis]);
        side(0).max(0.0) * side(1).max(0.0)
    }
}

/// The strip around a tile.
#[derive(Clone, Copy)]
struct Strip {
    inner: Extent,
    outer: Extent,
}

impl Strip {
    fn around(survey: &TileSurvey) -> Self {
        Self { inner: survey.extent, outer: survey.extent.grown(f64::from(WIDTH) * survey.cell) }
    }

    fn contains(self, position: [f64; 3]) -> bool {
        self.outer.contains(position) && !self.inner.contains(position)
    }

    /// Tiles that mostly lie on each other are no neighbours: they are copies, or each has an origin of its own.
    fn adjoins(self, other: Extent) -> bool {
        self.outer.shared_area(other) > 0.0
            && self.inner.shared_area(other) < self.inner.area().min(other.area()) / 2.0
    }
}

#[derive(Clone)]
pub(super) struct Margin {
    strip: Strip,
    file: Arc<File>,
    /// The records of each neighbour.
    parts: Vec<Range<usize>>,
    pub(super) points: usize,
}

impl Margin {
    pub(super) fn read(&self, mut visit: impl FnMut(Point)) -> Result<()> {
        let mut read_part = |part: &Range<usize>| -> io::Result<()> {
            let (mut input, mut record) = (BufReader::new(&*self.file), Record::default());
            input.seek(SeekFrom::Start((part.start * size_of::<Record>()) as u64))?;
            for _ in part.clone() {
                input.read_exact(bytemuck::bytes_of_mut(&mut record))?;
                Some(decode(record))
                    .filter(|point| self.strip.contains(point.position))
                    .into_iter()
                    .for_each(&mut visit);
            }
            Ok(())
        };
        self.parts.iter().try_for_each(&mut read_part).map_err(Error::reading(temporary::folder()))
    }
}

fn encode(Point { position: [x, y, z], attributes, .. }: Point) -> Record {
    let rest =
        u64::from(attributes.intensity.to_bits()) << 16 | u64::from(u16::from_le_bytes(attributes.returns));
    [x.to_bits(), y.to_bits(), z.to_bits(), rest]
}

fn decode([x, y, z, rest]: Record) -> Point {
    let attributes = Attributes {
        class: None,
        intensity: f32::from_bits((rest >> 16) as u32),
        returns: (rest as u16).to_le_bytes(),
    };
    Point { position: [x, y, z].map(f64::from_bits), normal: [0.0; 3], attributes }
}

/// Gives each of the `surveys` that has neighbours among the others a margin, which is loaded with it.
pub(crate) fn add_margins(surveys: &mut [TileSurvey]) -> Result<()> {
    let strips: Vec<_> = surveys.iter().map(Strip::around).collect();
    let neighbours = |tile: usize| -> Vec<usize> {
        (0..strips.len())
            .filter(|&other| other != tile && strips[other].adjoins(strips[tile].inner))
            .collect()
    };
    if (0..strips.len()).all(|tile| neighbours(tile).is_empty()) {
        return Ok(());
    }
    let unwritable = Error::writing(temporary::folder());
    let file = Arc::new(temporary::file(0).map_err(&unwritable)?);
    let blank = |&strip: &Strip| Margin { strip, file: file.clone(), parts: Vec::new(), points: 0 };
    let mut margins: Vec<_> = strips.iter().map(blank).collect();
    let (mut output, mut records) = (BufWriter::new(&*file), 0);
    for (tile, survey) in surveys.iter().enumerate() {
        let (neighbours, first, mut written) = (neighbours(tile), records, Ok(()));
        if neighbours.is_empty() {
            continue;
        }
        survey.file.read(|point| {
            let mut is_needed = false;
            for &other in neighbours.iter().filter(|&&other| strips[other].contains(point.position)) {
                (is_needed, margins[other].points) = (true, margins[other].points + 1);
            }
            if is_needed && written.is_ok() {
                written = output.write_all(bytemuck::bytes_of(&encode(point)));
                records += 1;
            }
        })?;
        // Where temporary files are memory, they count towards the budget.
        written.and_then(|()| output.flush()).and_then(|()| temporary::check_room(0)).map_err(&unwritable)?;
        neighbours.iter().for_each(|&other| margins[other].parts.push(first..records));
    }
    for (survey, margin) in surveys.iter_mut().zip(margins).filter(|(_, margin)| margin.points > 0) {
        // The cells on the tile's own edge belong to the strip too.
        let cells = margin.strip.outer.grown(survey.cell).area() - margin.strip.inner.area();
        survey.cells += margin.points.min((1.1 * cells / survey.cell.powi(2)) as usize);
        survey.margin = Some(margin);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::scan::ScanFile;

    #[test]
    fn a_tile_gets_the_points_near_it_from_neighbours_and_none_from_a_tile_on_top_of_it() {
        // Lattices of 100 by 10 points, with cells of side 1: two side by side, one far off, and one on the first.
        let folder = tempfile::tempdir().unwrap();
        let survey = |first: i32| {
            let path = folder.path().join(format!("{first}.csv"));
            let line = |index: i32| format!("{},{},7,{},2,3\n", first + index % 100, index / 100, first + 1);
            let header = "x,y,z,intensity,return_number,number_of_returns\n";
            std::fs::write(&path, header.to_string() + &(0..1000).map(line).collect::<String>()).unwrap();
            TileSurvey::of(ScanFile::at(&path), 1.0).unwrap()
        };
        let mut surveys = [0, 100, 1000, -30].map(survey);
        add_margins(&mut surveys).unwrap();
        // The strip is 64 wide. The last tile ends 31 before the second, and reaches 34 columns into its strip.
        assert_eq!(surveys.each_ref().map(TileSurvey::points), [1640, 1000 + 640 + 340, 1000, 1340]);

        let tile = surveys[0].load().unwrap();
        let margin: Vec<_> = tile.points.iter().filter(|point| !tile.owns(point)).collect();
        assert!(margin.len() == 640 && tile.cells.len() <= surveys[0].cells);
        for point in margin {
            assert!((100.0..164.0).contains(&point.place()[1]));
            assert_eq!((point.height, point.intensity, point.returns), (0.0, 101.0, [2, 3]));
        }
    }
}
