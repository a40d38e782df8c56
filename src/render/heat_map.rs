//! An array as a PNG with a colour bar, built while the array streams past.

use std::path::Path;

use plotters::style::colors::colormaps::ViridisRGB;
use plotters::style::{BLACK, RED};

use crate::error::Result;
use crate::formats::atomic::AtomicFile;
use crate::render::picture::{Panels, Raster};
use crate::render::plot::Figure;
use crate::render::scale::Scale;

/// Longer sides are shrunk by a whole factor, keeping the largest value of each cell.
const LONGEST_SIDE: usize = 2048;
/// A single row is drawn as a strip of at least this height.
const STRIP: usize = 32;
/// A smaller array is enlarged by a whole factor, up to this side.
const SIDE: usize = 600;

/// Shows the last two axes. Over any others it takes the largest value.
pub(crate) struct HeatMap {
    file: AtomicFile,
    /// For rows, then columns: the axis's length, and its stride in the order of arrival.
    axes: [(usize, usize); 2],
    shrink: [usize; 2],
    size: [usize; 2],
    cells: Vec<f64>,
    position: usize,
}

impl HeatMap {
    pub(crate) fn create(path: &Path, shape: &[usize], fortran_order: bool) -> Result<Self> {
        let strides = crate::formats::npy::strides(shape, fortran_order);
        let axes = [2, 1].map(|from_end| {
            shape.len().checked_sub(from_end).map_or((1, 1), |axis| (shape[axis], strides[axis]))
        });
        let shrink = axes.map(|(length, _)| length.div_ceil(LONGEST_SIDE));
        let size = [0, 1].map(|axis| axes[axis].0.div_ceil(shrink[axis]));
        Ok(Self {
            file: AtomicFile::create(path)?,
            axes,
            shrink,
            size,
            cells: vec![f64::NEG_INFINITY; size[0] * size[1]],
            position: 0,
        })
    }

    /// The array's next values.
    pub(crate) fn add(&mut self, values: impl Iterator<Item = f64>) {
        for value in values {
            let [row, column] =
                [0, 1].map(|axis| self.position / self.axes[axis].1 % self.axes[axis].0 / self.shrink[axis]);
            let cell = &mut self.cells[row * self.size[1] + column];
            if crate::ops::kernel::beats(value, *cell) {
                *cell = value;
            }
            self.position += 1;
        }
    }

    /// Viridis from the least finite value, dark blue, to the greatest, yellow. Returns that range.
    pub(crate) fn commit(self) -> Result<[f64; 2]> {
        let finite = self.cells.iter().copied().filter(|cell| cell.is_finite());
        let [low, high] =
            finite.map(|cell| [cell; 2]).reduce(|a, b| [a[0].min(b[0]), a[1].max(b[1])]).unwrap_or_default();
        let colour = |&cell: &f64| match cell {
            cell if cell.is_nan() => RED,
            f64::NEG_INFINITY => BLACK,
            cell => ViridisRGB::get_color(
                ((cell / 2.0 - low / 2.0) / (high / 2.0 - low / 2.0).max(f64::MIN_POSITIVE)).clamp(0.0, 1.0),
            ),
        };
        let repeats = if self.size[0] == 1 { STRIP.div_ceil((SIDE / self.size[1]).max(1)) } else { 1 };
        let pixels = self.cells.iter().map(colour).collect::<Vec<_>>().repeat(repeats);
        let marks = [("NaN", RED), ("-inf", BLACK)].into_iter().filter(|(_, mark)| pixels.contains(mark));
        let legend = marks.map(|(name, mark)| (name.into(), mark)).collect();
        drop(self.cells);
        let panels = Panels {
            title: format!("{} rows by {} columns", self.axes[0].0, self.axes[1].0),
            captions: vec![String::new()],
            rasters: vec![Raster { width: self.size[1], pixels }],
            side: SIDE,
            legend,
            scale: Some(Scale::Colours([low, high], String::new())),
        };
        self.file.finish_with(panels.to_png()?)?;
        Ok([low, high])
    }
}
