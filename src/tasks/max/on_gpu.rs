//! The max on a GPU: a block of the output at a time, with all inputs' values for it.

use burn::tensor::{Bool, Tensor, TensorData};

use super::Outputs;
use super::inputs::Inputs;
use super::mask::Mask;
use crate::error::{Error, Result};
use crate::formats::element::{Element, Number};
use crate::models::state::values;
use crate::ops::masked_max::with_winners;
use crate::size::FLOAT;
use crate::system::device::{self, Processor};

/// Values on the device at a time.
const BLOCK: usize = 1 << 22;

/// The kernels compare f32, which must hold the inputs exactly.
pub(super) fn check(inputs: &Inputs) -> Result<()> {
    match Element::common([inputs.element, Element::F32].into_iter()) {
        Element::F32 => Ok(()),
        _ => Err(Error::Usage(format!(
            "--device: on a GPU the max is taken in f32, which would round these inputs of {}; use --device cpu",
            inputs.element.name()
        ))),
    }
}

/// In row-major order.
pub(super) fn reduce<T: Number>(
    inputs: &Inputs,
    mask: Option<&Mask>,
    processor: Processor,
    outputs: &mut Outputs,
) -> Result<()> {
    let (block, device) = ((BLOCK / inputs.count).clamp(1, inputs.len().max(1)), processor.device());
    device::reserve(processor, block * inputs.count * FLOAT);
    for start in (0..inputs.len()).step_by(block) {
        let shape = [inputs.count, block.min(inputs.len() - start)];
        let mut stack = vec![0.0; shape[0] * shape[1]];
        for (index, row) in stack.chunks_mut(shape[1]).enumerate() {
            let (file, first) = if inputs.is_stacked { (0, index * inputs.len()) } else { (index, 0) };
            inputs.files[file].reader()?.read_row_major(first + start, row)?;
        }
        let selects = |place: usize| {
            mask.is_none_or(|mask| mask.selects_element(place / shape[1], start + place % shape[1], inputs))
        };
        let chosen = Tensor::<2, Bool>::from_data(
            TensorData::new((0..stack.len()).map(selects).collect(), shape),
            &device,
        );
        let (max, winners) =
            with_winners(Tensor::<2>::from_data(TensorData::new(stack, shape), &device), chosen, 0)
                .map_err(|error| Error::Usage(error.to_string()))?;
        let max: Vec<_> = values(max).into_iter().map(|value| T::narrow(value.into())).collect();
        outputs.append(&max, &winners.places.into_data().iter().collect::<Vec<u32>>())?;
    }
    Ok(())
}
