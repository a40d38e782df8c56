//! What all pictures share. They are SVG, which needs no fonts in the binary.

use std::path::Path;

use plotters::coord::Shift;
use plotters::prelude::*;

use crate::error::{Error, Result};
use crate::formats::atomic::AtomicFile;
use crate::formats::has_extension;
use crate::size::KIB;

pub(crate) const FONT: &str = "sans-serif";
/// Okabe and Ito's colours, which stay apart for colour-blind readers.
pub(crate) const PALETTE: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(230, 159, 0),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(153, 153, 153),
];

pub(crate) type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;
pub(crate) type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

pub(crate) fn svg(size: (u32, u32), title: &str, draw: impl FnOnce(&Canvas) -> Drawn) -> Result<String> {
    let mut text = String::new();
    let root = SVGBackend::with_string(&mut text, size).into_drawing_area();
    let drawn = root
        .fill(&WHITE)
        .and_then(|()| draw(&root.margin(8, 0, 0, 0).titled(title, (FONT, 20))?))
        .and_then(|()| root.present());
    drop(root);
    drawn.map(|()| text).map_err(|error| Error::Failed(format!("cannot draw a picture: {error}")))
}

/// The peak of drawing so many dots: the text, and its copy when it last doubles.
pub(crate) fn bytes(dots: usize) -> usize {
    3 * (128 * KIB + 100 * dots)
}

/// The destination of `--plot`, checked before any work.
pub(crate) fn create(path: &Path) -> Result<AtomicFile> {
    if !has_extension(path, "svg") {
        return Err(Error::file(path, "plots are written as SVG; end the name in .svg"));
    }
    AtomicFile::create(path)
}

/// A chart that fills the canvas, with room for both axes.
pub(crate) fn chart<'a, 'b, 'c>(canvas: &'a Canvas<'c>) -> ChartBuilder<'a, 'b, SVGBackend<'c>> {
    let mut chart = ChartBuilder::on(canvas);
    chart.margin(16).x_label_area_size(44).y_label_area_size(76);
    chart
}

/// A tick's label: three digits at most.
pub(crate) fn short(value: f64) -> String {
    let rounded: f64 = format!("{value:.2e}").parse().unwrap_or(value);
    if rounded == 0.0 || (1e-4..1e6).contains(&rounded.abs()) {
        rounded.to_string()
    } else {
        format!("{rounded:e}")
    }
}
