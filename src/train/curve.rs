//! The loss curve, in memory that does not grow with the run.

use plotters::prelude::*;

use crate::error::Result;
use crate::plot::{self, PALETTE};

const MOST_POINTS: usize = 1000;

pub(super) struct Curve {
    steps_per_point: usize,
    /// For each run of steps: its last step, its summed loss and its length.
    points: Vec<(usize, f64, usize)>,
}

pub(super) fn drawing_bytes() -> usize {
    plot::bytes(MOST_POINTS)
}

impl Curve {
    pub(super) fn new(steps: usize) -> Self {
        Self {
            steps_per_point: steps.div_ceil(MOST_POINTS),
            points: Vec::with_capacity(steps.min(MOST_POINTS)),
        }
    }

    pub(super) fn add(&mut self, step: usize, loss: f64) {
        match self.points.last_mut().filter(|point| point.2 < self.steps_per_point) {
            Some(point) => *point = (step, point.1 + loss, point.2 + 1),
            None => self.points.push((step, loss, 1)),
        }
    }

    /// On a log scale, where a loss of zero lies on the floor.
    pub(super) fn draw(&self) -> Result<String> {
        let points =
            self.points.iter().map(|&(step, sum, count)| (step as f64, (sum / count as f64).max(1e-12)));
        let (low, high) =
            points.clone().fold((f64::MAX, 0.0f64), |(low, high), (_, loss)| (low.min(loss), high.max(loss)));
        // Floats, because plotters never finishes an integer axis that has no light lines.
        let steps = self.points.last().map_or(0, |point| point.0).max(10) as f64;
        let title = match self.steps_per_point {
            1 => "Training loss".into(),
            steps => format!("Training loss, mean of {steps} steps"),
        };
        plot::svg((900, 480), &title, |canvas| {
            let mut chart = plot::chart(canvas)
                .build_cartesian_2d(0.0..steps * 1.01, (low / 1.5..high * 1.5).log_scale())?;
            chart
                .configure_mesh()
                .max_light_lines(0)
                .x_desc("step")
                .x_label_formatter(&|step| format!("{step:.0}"))
                .y_desc("loss")
                .y_label_formatter(&|loss| plot::short(*loss))
                .draw()?;
            let dots = if self.points.len() < 50 { 3 } else { 0 };
            chart.draw_series(LineSeries::new(points, PALETTE[0].filled()).point_size(dots))?;
            Ok(())
        })
    }
}
