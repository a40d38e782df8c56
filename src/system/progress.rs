//! How far a step has come, for whoever shows progress. A step can take minutes.

use std::sync::OnceLock;

/// A place within a step.
#[derive(Clone, Copy)]
pub(crate) struct Stage {
    /// From 0.
    pub(crate) index: usize,
    pub(crate) count: usize,
    /// The share of this stage that is done.
    pub(crate) done: f64,
}

static OBSERVER: OnceLock<fn(Stage)> = OnceLock::new();

/// The `observer` is called for every layer of every chunk, so it must be quick.
pub(crate) fn observe(observer: fn(Stage)) {
    OBSERVER.get_or_init(|| observer);
}

pub(crate) fn report(stage: Stage) {
    OBSERVER.get().inspect(|observer| observer(stage));
}
