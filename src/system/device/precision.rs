//! The `precision` key.

use serde::Serialize;

use super::{Processor, Runtime};
use crate::config::{Choice, Settings};
use crate::error::Result;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Precision {
    #[default]
    F32,
    /// A GPU's matmuls and convolutions may round their inputs to TF32, or else to 16 bits. They sum in f32.
    TensorCore,
}

impl Choice for Precision {
    const ALL: &[Self] = &[Self::F32, Self::TensorCore];

    fn name(self) -> &'static str {
        ["f32", "tensor-core"][self as usize]
    }
}

impl Precision {
    pub(crate) fn read(settings: &mut Settings, device: Processor) -> Result<Self> {
        let precision = settings.choice("precision")?.unwrap_or_default();
        match device.facts().filter(|_| device.is_gpu() && precision == Self::TensorCore) {
            Some(facts) if facts.tensor_cores.is_none() => {
                let needs_feature =
                    matches!(device, Processor::Gpu(Runtime::Wgpu, _)) && !cfg!(feature = "vulkan");
                let cure = if needs_feature { ", or build with the feature `vulkan`" } else { "" };
                Err(settings.refuse(
                    "precision",
                    format!(
                        "{device} ({}) offers no tensor cores for \"tensor-core\"; use \"f32\"{cure}",
                        facts.name
                    ),
                ))
            }
            _ => Ok(precision),
        }
    }

    pub(crate) fn is_default(&self) -> bool {
        *self == Self::F32
    }

    /// From now on the kernels and the forecast go by this, on this `device`.
    pub(crate) fn adopt(self, device: Processor) {
        crate::ops::gpu_layout::configure(device.is_gpu() && self == Self::TensorCore, device.is_cuda());
    }
}
