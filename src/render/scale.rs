//! What the colours or the lengths of a picture mean: a colour bar, or a map's scale bar.

use plotters::prelude::*;

use super::plot::{Canvas, Drawn, FONT, short};

/// The longest bar, in pixels.
const BAR: i32 = 200;

pub(crate) enum Scale {
    /// Viridis over this range of the quantity that is named.
    Colours([f64; 2], String),
    /// The length of a raster's pixel, and whether that is known to be in metres.
    Length(f64, bool),
}

/// The longest of 1, 2 or 5 times a power of ten that is at most `most`.
fn round_length(most: f64) -> f64 {
    let power = 10f64.powf(most.log10().floor());
    [5.0, 2.0].into_iter().map(|digit| digit * power).find(|&length| length <= most).unwrap_or(power)
}

impl Scale {
    pub(super) const HEIGHT: u32 = 48;

    /// From its top left `corner`, below rasters that are enlarged by `zoom`.
    pub(super) fn draw<B: DrawingBackend>(
        &self,
        canvas: &Canvas<B>,
        (left, top): (i32, i32),
        zoom: u32,
    ) -> Drawn<B> {
        let write =
            |text: &str, x: i32, y: i32| canvas.draw_text(text, &(FONT, 16).into(), (left + x, top + y));
        match self {
            Self::Colours([low, high], name) => {
                for x in 0..BAR {
                    let colour = ViridisRGB::get_color(f64::from(x) / f64::from(BAR - 1));
                    canvas.draw(&Rectangle::new(
                        [(left + x, top + 4), (left + x + 1, top + 20)],
                        colour.filled(),
                    ))?;
                }
                write(&short(*low), 0, 24)?;
                write(&short(*high), BAR - 7 * short(*high).len() as i32, 24)?;
                write(name, BAR + 10, 4)
            }
            Self::Length(pixel, is_metres) => {
                let each = pixel / f64::from(zoom);
                let length = round_length(f64::from(BAR) * each);
                let end = (length / each).clamp(0.0, BAR.into()) as i32;
                canvas.draw(&Rectangle::new([(left, top + 10), (left + end, top + 15)], BLACK.filled()))?;
                write(
                    &format!(
                        "{} {}",
                        short(length),
                        if *is_metres { "m" } else { "m, or the scan's unstated units" }
                    ),
                    end + 10,
                    4,
                )
            }
        }
    }
}
