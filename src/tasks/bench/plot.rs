//! Time against memory.

use plotters::prelude::*;

use super::{Bench, Row};
use crate::memory::plan::Strategy;
use crate::plot::{self, Canvas, Drawn, FONT, Figure, PALETTE};
use crate::settings::Choice;
use crate::size::{Bytes, MIB, counted};

impl Figure for Bench {
    fn size(&self) -> (u32, u32) {
        (820, 460)
    }

    fn title(&self) -> String {
        let what = if self.inference { "Inference" } else { "A training step" };
        format!("{what} of {} on {:?}, {}", self.model, self.input, counted(self.threads, "thread"))
    }

    /// The rows of the batch that was asked for. Skipped ones are named in the legend.
    fn draw<B: DrawingBackend>(&self, canvas: &Canvas<B>) -> Drawn<B> {
        let rows: Vec<_> = self.rows.iter().filter(|row| row.batch == self.input[0]).collect();
        let place = |row: &Row| {
            let measured = row.measured.as_ref()?;
            Some((
                measured.peak_bytes().unwrap_or(row.predicted_peak_bytes) as f64 / MIB as f64,
                measured.seconds,
            ))
        };
        let places = rows.iter().filter_map(|row| place(row));
        let (least, most, slowest) = places
            .fold((f64::MAX, 1.0f64, 1e-6f64), |(least, most, slowest), (memory, time)| {
                (least.min(memory), most.max(memory), slowest.max(time))
            });
        let memory = (least.min(most) / 1.5..most * 1.5).log_scale().base(2.0);
        let mut chart = plot::chart(canvas).build_cartesian_2d(memory, 0.0..slowest * 1.15)?;
        let short = |value: &f64| if *value >= 100.0 { format!("{value:.0}") } else { plot::short(*value) };
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.08))
            .label_style((FONT, 15))
            .x_desc("peak RSS in MiB (each point is labelled with its chunk)")
            .y_desc("seconds")
            .x_label_formatter(&short)
            .y_label_formatter(&short)
            .draw()?;
        for (&strategy, colour) in Strategy::ALL.iter().zip(PALETTE) {
            let own: Vec<_> = rows.iter().filter(|row| row.strategy == strategy).collect();
            let points: Vec<_> = own.iter().filter_map(|row| Some((place(row)?, row.chunk))).collect();
            let label = match own.iter().find(|row| row.measured.is_none()) {
                _ if own.is_empty() => continue,
                Some(row) => format!(
                    "{} (skipped at {}: {})",
                    strategy.name(),
                    row.chunk,
                    Bytes(row.predicted_peak_bytes)
                ),
                None => strategy.name().into(),
            };
            let line = LineSeries::new(points.iter().map(|point| point.0), colour.stroke_width(2));
            chart
                .draw_series(line)?
                .label(label)
                .legend(move |(x, y)| Circle::new((x + 10, y), 4, colour.filled()));
            chart.draw_series(points.iter().enumerate().map(|(index, &(place, chunk))| {
                let beside = if index % 2 == 0 { (6, -16) } else { (-12, 8) };
                EmptyElement::at(place)
                    + Circle::new((0, 0), 4, colour.filled())
                    + Text::new(chunk.to_string(), beside, (FONT, 14))
            }))?;
        }
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::LowerRight)
            .label_font((FONT, 16))
            .background_style(WHITE)
            .border_style(BLACK.mix(0.3))
            .draw()
    }
}
