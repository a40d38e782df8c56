//! The pictures that a run draws of a model that is a graph, and what drawing them takes.

pub(super) mod blocks;
pub(super) mod classes;
pub(super) mod grids;
pub(super) mod reconstructions;
pub(super) mod samples;
pub(super) mod similarities;
pub(super) mod slices;
