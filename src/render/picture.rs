//! Pictures made of pixels: rasters side by side with a legend, and points seen from above.

use plotters::prelude::*;

use crate::formats::scan::class_name;
use crate::render::plot::{Canvas, Drawn, FONT, Figure, PALETTE};
use crate::render::scale::Scale;
use crate::size::KIB;

const GAP: u32 = 12;
const CAPTION: u32 = 24;
const TITLE: u32 = 44;
const LEGEND_ENTRY: (u32, u32) = (190, 26);
const NARROWEST: u32 = 620;
/// Of points without a class that the model knows.
const OTHER: RGBColor = RGBColor(215, 215, 215);

/// Rows of colours, from the top.
pub(crate) struct Raster {
    pub(crate) width: usize,
    pub(crate) pixels: Vec<RGBColor>,
}

/// Rasters of one size in a grid, each enlarged by a whole factor.
pub(crate) struct Panels {
    pub(crate) title: String,
    /// One for each column.
    pub(crate) captions: Vec<String>,
    /// Row by row.
    pub(crate) rasters: Vec<Raster>,
    /// About the longer side of a panel.
    pub(crate) side: usize,
    pub(crate) legend: Vec<(String, RGBColor)>,
    pub(crate) scale: Option<Scale>,
}

/// Where the parts of [`Panels`] go.
#[derive(Clone, Copy)]
pub(crate) struct Frame {
    /// The rows and columns of panels.
    pub(crate) panels: [usize; 2],
    /// Those of one raster.
    pub(crate) raster: [usize; 2],
    pub(crate) side: usize,
    pub(crate) legend_entries: usize,
}

impl Frame {
    /// For each pixel of a raster: itself, and its share of a growing file.
    pub(crate) const PIXEL_BYTES: usize = 9;

    /// The peak of drawing a PNG: the rasters, the picture, and the encoder with its output.
    pub(crate) fn bytes(self) -> usize {
        let ((width, height), pixels) =
            (self.size(), self.panels.iter().chain(&self.raster).product::<usize>());
        3 * (width * (height + Scale::HEIGHT)) as usize + Self::PIXEL_BYTES * pixels + 512 * KIB
    }

    /// The factor, and a panel's size with its gap.
    fn panel(self) -> (u32, (u32, u32)) {
        let zoom = (self.side / self.raster[0].max(self.raster[1])).max(1);
        let [down, across] = self.raster.map(|len| (zoom * len) as u32 + GAP);
        (zoom as u32, (across, down))
    }

    fn width(self) -> u32 {
        (self.panels[1] as u32 * self.panel().1.0 + GAP).max(NARROWEST)
    }

    fn legend_top(self) -> u32 {
        CAPTION + self.panels[0] as u32 * self.panel().1.1
    }

    fn size(self) -> (u32, u32) {
        let lines = (self.legend_entries as u32).div_ceil(self.width() / LEGEND_ENTRY.0);
        (self.width(), TITLE + self.legend_top() + lines * LEGEND_ENTRY.1)
    }
}

impl Panels {
    fn frame(&self) -> Frame {
        let (Raster { width, pixels }, columns) = (&self.rasters[0], self.captions.len());
        let (panels, raster) =
            ([self.rasters.len().div_ceil(columns), columns], [pixels.len() / width, *width]);
        Frame { panels, raster, side: self.side, legend_entries: self.legend.len() }
    }
}

impl Figure for Panels {
    fn size(&self) -> (u32, u32) {
        let (width, height) = self.frame().size();
        (width, height + self.scale.as_ref().map_or(0, |_| Scale::HEIGHT))
    }

    fn title(&self) -> String {
        self.title.clone()
    }

    fn draw<B: DrawingBackend>(&self, canvas: &Canvas<B>) -> Drawn<B> {
        let frame = self.frame();
        let ((zoom, (across, down)), columns) = (frame.panel(), self.captions.len() as u32);
        let (left, font) = ((frame.width() + GAP - columns * across) / 2, TextStyle::from((FONT, 17)));
        for (column, caption) in (0..).zip(&self.captions) {
            canvas.draw_text(caption, &font, ((left + column * across) as i32, 4))?;
        }
        for (index, raster) in (0..).zip(&self.rasters) {
            let corner = (left + index % columns * across, CAPTION + index / columns * down);
            for (x, y) in (0..down - GAP).flat_map(|y| (0..across - GAP).map(move |x| (x, y))) {
                let colour = &raster.pixels[(y / zoom) as usize * raster.width + (x / zoom) as usize];
                canvas.draw_pixel(((corner.0 + x) as i32, (corner.1 + y) as i32), colour)?;
            }
        }
        let in_line = frame.width() / LEGEND_ENTRY.0;
        for (index, (name, colour)) in (0..).zip(&self.legend) {
            let (x, y) = (
                (GAP + index % in_line * LEGEND_ENTRY.0) as i32,
                (frame.legend_top() + index / in_line * LEGEND_ENTRY.1) as i32,
            );
            canvas.draw(&Rectangle::new([(x, y), (x + 15, y + 15)], colour.filled()))?;
            canvas.draw_text(name, &font, (x + 22, y))?;
        }
        let corner = (left.min(frame.width() / 8) as i32, (frame.size().1 - TITLE) as i32);
        self.scale.as_ref().map_or(Ok(()), |scale| scale.draw(canvas, corner, zoom))
    }
}

/// A name and a colour for each class. Those of LAS look like what they are.
pub(crate) fn class_legend(classes: &[i16], is_las: bool) -> Vec<(String, RGBColor)> {
    let entry = |(index, &class): (usize, &i16)| {
        let colour = match class {
            2 if is_las => RGBColor(205, 180, 140),
            3 if is_las => RGBColor(200, 230, 90),
            4 if is_las => RGBColor(70, 185, 100),
            5 if is_las => RGBColor(0, 100, 70),
            6 if is_las => PALETTE[1],
            9 if is_las => PALETTE[5],
            _ if !is_las && index < PALETTE.len() => PALETTE[index],
            _ => {
                let (red, green, blue) = HSLColor((0.55 + 0.382 * index as f64).fract(), 0.6, 0.45).rgb();
                RGBColor(red, green, blue)
            }
        };
        (class_name(class, is_las), colour)
    };
    classes.iter().enumerate().map(entry).collect()
}

/// The label of the highest point in each pixel.
pub(crate) struct TopView {
    size: [usize; 2],
    highest: Vec<(f32, Option<u16>)>,
}

impl TopView {
    pub(crate) const PIXEL_BYTES: usize = size_of::<(f32, Option<u16>)>();

    /// Of so many rows and columns.
    pub(crate) fn new(size: [usize; 2]) -> Self {
        Self { size, highest: vec![(f32::NEG_INFINITY, None); size[0] * size[1]] }
    }

    /// `place` is north, then east, each from 0 to 1.
    pub(crate) fn add(&mut self, place: [f64; 2], height: f32, label: Option<usize>) {
        let [row, column] =
            [0, 1].map(|axis| ((place[axis] * self.size[axis] as f64) as usize).min(self.size[axis] - 1));
        let pixel = &mut self.highest[(self.size[0] - 1 - row) * self.size[1] + column];
        if height > pixel.0 {
            *pixel = (height, label.map(|label| label as u16));
        }
    }

    pub(crate) fn paint(self, legend: &[(String, RGBColor)]) -> Raster {
        let colour = |&(height, label): &(f32, Option<u16>)| match label {
            Some(label) => legend[usize::from(label)].1,
            None if height.is_finite() => OTHER,
            None => WHITE,
        };
        Raster { width: self.size[1], pixels: self.highest.iter().map(colour).collect() }
    }
}
