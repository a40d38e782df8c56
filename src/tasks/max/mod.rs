//! `leanburn max`: the element-wise max of `.npy` files, or of one file along its first axis.

mod inputs;
mod mask;
mod on_gpu;
mod reduce;

use std::path::{Path, PathBuf};
use std::time::Instant;

use inputs::Inputs;
use mask::Mask;

use super::ArrayReport;
use crate::error::Result;
use crate::formats::atomic::AtomicFile;
use crate::formats::element::{Element, Number, with_element};
use crate::formats::npy;
use crate::render::heat_map::HeatMap;
use crate::size::counted;
use crate::system::device::Processor;

pub(crate) struct Request<'a> {
    pub(crate) inputs: &'a [PathBuf],
    pub(crate) mask: Option<&'a Path>,
    pub(crate) out: &'a Path,
    pub(crate) argmax: Option<&'a Path>,
    pub(crate) png: Option<&'a Path>,
    pub(crate) device: Processor,
}

pub(crate) fn max(request: &Request) -> Result<ArrayReport> {
    let (start, mut inputs) = (Instant::now(), Inputs::open(request.inputs)?);
    if request.device.is_gpu() {
        on_gpu::check(&inputs)?;
        inputs.fortran_order = false;
    }
    let mask = request.mask.map(|path| Mask::read(path, &inputs)).transpose()?;
    let create = |path, element| npy::create(path, element, &inputs.shape, inputs.fortran_order);
    let mut outputs = Outputs {
        max: create(request.out, inputs.element)?,
        argmax: request.argmax.map(|path| create(path, Element::I64)).transpose()?,
        picture: request
            .png
            .map(|path| HeatMap::create(path, &inputs.shape, inputs.fortran_order))
            .transpose()?,
        unselected: 0,
    };
    with_element!(inputs.element, T => match request.device {
        Processor::Cpu => reduce::reduce::<T>(&inputs, mask.as_ref(), &mut outputs),
        gpu => crate::system::device::run(gpu, || on_gpu::reduce::<T>(&inputs, mask.as_ref(), gpu, &mut outputs)),
    })?;
    if outputs.unselected > 0 {
        let lowest = with_element!(inputs.element, T => T::LOWEST.to_string());
        log::warn!(
            "the mask selects nothing for {}; there the max is {lowest} and the argmax -1",
            counted(outputs.unselected, "output")
        );
    }
    [Some(outputs.max), outputs.argmax].into_iter().flatten().try_for_each(AtomicFile::commit)?;
    ArrayReport::new(inputs.shape, start, request.out).with_picture(outputs.picture, request.png)
}

struct Outputs {
    max: AtomicFile,
    argmax: Option<AtomicFile>,
    picture: Option<HeatMap>,
    unselected: usize,
}

impl Outputs {
    /// The next elements. Winners count from 1, and 0 is none.
    fn append<T: Number>(&mut self, max: &[T], winners: &[u32]) -> Result<()> {
        self.unselected += winners.iter().filter(|&&winner| winner == 0).count();
        self.picture.iter_mut().for_each(|picture| picture.add(max.iter().map(|value| value.widen())));
        if let Some(argmax) = &mut self.argmax {
            winners.iter().try_for_each(|&winner| argmax.append(&(i64::from(winner) - 1).to_ne_bytes()))?;
        }
        self.max.append(bytemuck::cast_slice(max))
    }
}
