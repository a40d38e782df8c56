//! The data that is built into the binary.

use std::sync::atomic::{AtomicBool, Ordering};

pub(crate) struct Sample {
    bytes: &'static [u8],
    is_used: AtomicBool,
}

pub(crate) static SWEEP: Sample = Sample::new(include_bytes!("../data/lidar-source.ply"));
pub(crate) static AERIAL: Sample = Sample::new(include_bytes!("../data/aerial.ply"));
pub(crate) static FASHION: Sample = Sample::new(include_bytes!("../data/fashion-idx3-ubyte.gz"));
pub(crate) static DESCRIPTORS: Sample = Sample::new(include_bytes!("../data/ppf-descriptors.safetensors"));
pub(crate) static CLASSIFIER: Sample = Sample::new(include_bytes!("../data/pvcnn-aerial.safetensors"));
/// The place in [`FASHION_CLASSES`] of each image of [`FASHION`].
pub(crate) static FASHION_LABELS: &[u8] = include_bytes!("../data/fashion-labels.bin");
pub(crate) const FASHION_CLASSES: [&str; 10] = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
];

impl Sample {
    const fn new(bytes: &'static [u8]) -> Self {
        Self { bytes, is_used: AtomicBool::new(false) }
    }

    /// From now on it counts towards the process's floor, so ask before planning.
    pub(crate) fn bytes(&self) -> &'static [u8] {
        self.is_used.store(true, Ordering::Relaxed);
        self.bytes
    }
}

pub(crate) fn unused() -> impl Iterator<Item = &'static [u8]> {
    [&SWEEP, &AERIAL, &FASHION, &DESCRIPTORS, &CLASSIFIER]
        .into_iter()
        .filter(|sample| !sample.is_used.load(Ordering::Relaxed))
        .map(|sample| sample.bytes)
}
