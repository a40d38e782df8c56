//! The loss curve, in memory that does not grow with the run.

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::render::plot::{self, Canvas, Drawn, FONT, Figure, PALETTE};

const MAX_POINTS: usize = 1000;

pub(super) struct Curve {
    steps_per_point: usize,
    /// For each run of steps: its last step, its summed losses and its length.
    points: Vec<(usize, [f64; 2], usize)>,
    /// Whether the losses are a discriminator's and a generator's. Otherwise only the first counts.
    is_of_gan: bool,
}

pub(super) fn drawing_bytes() -> usize {
    plot::svg_bytes(MAX_POINTS)
}

impl Curve {
    pub(super) fn new(steps: usize) -> Self {
        Self {
            steps_per_point: steps.div_ceil(MAX_POINTS),
            points: Vec::with_capacity(steps.min(MAX_POINTS)),
            is_of_gan: false,
        }
    }

    pub(super) fn add(&mut self, step: usize, loss: f64, generator_loss: Option<f64>) {
        self.is_of_gan = generator_loss.is_some();
        let second = generator_loss.unwrap_or(loss);
        match self.points.last_mut().filter(|point| point.2 < self.steps_per_point) {
            Some(point) => *point = (step, [point.1[0] + loss, point.1[1] + second], point.2 + 1),
            None => self.points.push((step, [loss, second], 1)),
        }
    }

    /// Each point's step, and the logarithm of its mean of one of the losses.
    fn line(&self, loss: usize) -> impl Iterator<Item = (f64, f64)> {
        self.points
            .iter()
            .map(move |&(step, sums, count)| (step as f64, (sums[loss] / count as f64).max(1e-12).log10()))
    }
}

/// Round values between two powers of ten, given as their exponents: the finest series that gives at most ten.
fn log_ticks(low: f64, high: f64) -> Vec<f64> {
    let series: [&[f64]; 4] = [
        &[1.0, 1.2, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0],
        &[1.0, 1.5, 2.0, 3.0, 5.0, 7.0],
        &[1.0, 2.0, 5.0],
        &[1.0],
    ];
    let ticks = |digits: &[f64]| -> Vec<f64> {
        let all = (low.floor() as i32..=high.ceil() as i32)
            .flat_map(|power| digits.iter().map(move |digit| digit * 10f64.powi(power)));
        all.filter(|tick| (low..=high).contains(&tick.log10())).collect()
    };
    series.into_iter().map(ticks).find(|ticks| ticks.len() <= 10).unwrap_or_else(|| ticks(&[1.0]))
}

impl Figure for Curve {
    fn size(&self) -> (u32, u32) {
        (900, 480)
    }

    fn title(&self) -> String {
        match self.steps_per_point {
            1 => "Training loss".into(),
            steps => format!("Training loss, mean of {steps} steps"),
        }
    }

    /// Both axes are plain floats to plotters: it never finishes an integer axis without light lines,
    /// and leaves a logarithmic one blank within a decade.
    fn draw<B: DrawingBackend>(&self, canvas: &Canvas<B>) -> Drawn<B> {
        let losses = self.line(0).chain(self.line(1)).map(|(_, loss)| loss);
        let (low, high) = losses
            .map(|loss| (loss - 0.1, loss + 0.1))
            .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
            .unwrap_or((0.0, 1.0));
        let steps = self.points.last().map_or(0, |point| point.0).max(10) as f64;
        let mut chart = plot::chart(canvas).build_cartesian_2d(0.0..steps * 1.01, low..high)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.08))
            .label_style((FONT, 15))
            .x_desc("step")
            .x_label_formatter(&|step| format!("{step:.0}"))
            .y_desc("loss, on a log scale")
            .y_labels(0)
            .draw()?;
        let (origin, style) =
            (canvas.get_base_pixel(), TextStyle::from((FONT, 15)).pos(Pos::new(HPos::Right, VPos::Center)));
        for tick in log_ticks(low, high) {
            chart.draw_series(LineSeries::new(
                [(0.0, tick.log10()), (steps * 1.01, tick.log10())],
                BLACK.mix(0.08),
            ))?;
            let (x, y) = chart.backend_coord(&(0.0, tick.log10()));
            canvas.draw_text(&plot::short(tick), &style, (x - origin.0 - 8, y - origin.1))?;
        }
        let dots = if self.points.len() < 50 { 3 } else { 0 };
        for (loss, name) in
            ["discriminator", "generator"].into_iter().enumerate().take(1 + usize::from(self.is_of_gan))
        {
            chart
                .draw_series(LineSeries::new(self.line(loss), PALETTE[loss].filled()).point_size(dots))?
                .label(name)
                .legend(move |(x, y)| Circle::new((x + 10, y), 4, PALETTE[loss].filled()));
        }
        if !self.is_of_gan {
            return Ok(());
        }
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::LowerLeft)
            .label_font((FONT, 16))
            .background_style(WHITE.mix(0.8))
            .draw()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_and_a_gan_has_both_lines() {
        let labels = |low: f64, high: f64| {
            log_ticks(low.log10(), high.log10()).into_iter().map(plot::short).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(labels(0.013, 0.61), "0.015 0.02 0.03 0.05 0.07 0.1 0.15 0.2 0.3 0.5");
        assert_eq!(labels(0.9, 1.6), "1 1.2 1.5");
        let mut curve = Curve::new(2);
        (1..=2).for_each(|step| curve.add(step, 1.3, Some(7.0)));
        let svg = curve.to_svg().unwrap();
        assert!(svg.contains("generator") && svg.contains("discriminator") && svg.contains("\n7\n"));
    }
}
