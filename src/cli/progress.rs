//! Progress on stderr: a bar on a terminal, and occasional plain lines elsewhere.

use std::io::IsTerminal;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

use super::console::{bar, say};
use crate::system::lock;
use crate::system::progress::{self, Stage};
use crate::train::Progress;

/// Between two lines without a terminal, and between two redraws of a step's stage with one.
const QUIET_PERIOD: Duration = Duration::from_secs(10);
const REDRAW_PERIOD: Duration = Duration::from_millis(500);

/// The work that is being followed.
struct Work {
    noun: &'static str,
    count: usize,
    skipped: usize,
    done: usize,
    start: Instant,
    /// When a piece last ended, and when anything was last shown.
    advanced: Instant,
    shown: Option<Instant>,
}

fn work() -> MutexGuard<'static, Option<Work>> {
    static WORK: Mutex<Option<Work>> = Mutex::new(None);
    lock(&WORK)
}

impl Work {
    fn new(count: usize, noun: &'static str, start: Instant) -> Self {
        Self { noun, count, skipped: 0, done: 0, start, advanced: start, shown: None }
    }

    /// What to say of a `stage`, once the step has run and nothing has been shown for a `period`.
    fn within(&mut self, stage: Stage, now: Instant, period: Duration) -> Option<String> {
        let last = self.shown.map_or(self.advanced, |shown| shown.max(self.advanced));
        if self.noun != "step" || self.done == self.count || now - last < period {
            return None;
        }
        self.shown = Some(now);
        Some(format!("stage {} of {}, {:.0}%", stage.index + 1, stage.count, 100.0 * stage.done))
    }
}

fn show_stage(stage: Stage) {
    let (mut work, terminal) = (work(), bar().clone());
    let period = if terminal.is_some() { REDRAW_PERIOD } else { QUIET_PERIOD };
    let Some(work) = work.as_mut() else { return };
    match (work.within(stage, Instant::now(), period), terminal) {
        (Some(place), Some(bar)) => bar.set_prefix(format!("({place}) ")),
        (Some(place), None) => say(&format!("step {}/{}: {place}", work.done + 1, work.count)),
        (None, _) => {}
    }
}

/// Shows progress while it lives.
pub(super) struct Bar;

impl Progress for Bar {
    fn start(&mut self, count: usize, noun: &'static str) {
        *work() = Some(Work::new(count, noun, Instant::now()));
        progress::observe(show_stage);
        let new = ProgressBar::new(count as u64);
        if std::io::stderr().is_terminal() && !new.is_hidden() {
            let style = ProgressStyle::with_template("{spinner} {wide_bar} {pos}/{len} {prefix}{msg}");
            new.set_style(style.expect("a valid template"));
            new.enable_steady_tick(Duration::from_millis(200));
            *bar() = Some(new);
        }
    }

    fn skip(&mut self, done: usize) {
        work().iter_mut().for_each(|work| (work.skipped, work.done) = (done, done));
        bar().iter().for_each(|bar| bar.set_position(done as u64));
    }

    fn advance(&mut self, done: usize, status: &str) {
        let (mut work, now) = (work(), Instant::now());
        let Some(work) = work.as_mut() else { return };
        (work.done, work.advanced) = (done, now);
        let seconds_each = (now - work.start).as_secs_f64() / (done - work.skipped) as f64;
        let left = HumanDuration(Duration::from_secs_f64(seconds_each * (work.count - done) as f64));
        let status = format!("{status}{}{left:#} left", if status.is_empty() { "" } else { ", " });
        if let Some(bar) = &*bar() {
            bar.set_position(done as u64);
            bar.set_prefix("");
            return bar.set_message(status);
        }
        if done == work.count
            || work.shown.is_none_or(|shown| now - shown >= QUIET_PERIOD)
            || seconds_each > QUIET_PERIOD.as_secs_f64()
        {
            work.shown = Some(now);
            say(&format!("{} {done}/{}: {status}", work.noun, work.count));
        }
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        *work() = None;
        bar().take().iter().for_each(ProgressBar::finish_and_clear);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_step_says_its_stage_once_in_each_quiet_period() {
        let (start, stage) = (Instant::now(), Stage { index: 2, count: 9, done: 0.4 });
        let mut work = Work::new(5, "step", start);
        let said = [9, 11, 15, 22]
            .map(|seconds| work.within(stage, start + Duration::from_secs(seconds), QUIET_PERIOD));
        let line = Some("stage 3 of 9, 40%".to_string());
        assert_eq!(said, [None, line.clone(), None, line]);
    }
}
