//! Between Flex's tensors and slices.

use std::ops::Deref;
use std::ptr::NonNull;

use burn::tensor::{Element, Shape, TensorData};
use burn_flex::FlexTensor;
use bytemuck::Pod;

/// A tensor's elements in row-major order. They are copied only if the tensor is a strided view.
pub(crate) struct Dense<E> {
    tensor: FlexTensor,
    /// Asking the tensor each time would cost as much as a short run of values does.
    elements: NonNull<[E]>,
}

// SAFETY: it only reads what its tensor holds, which any thread may.
unsafe impl<E: Sync> Send for Dense<E> {}
// SAFETY: likewise.
unsafe impl<E: Sync> Sync for Dense<E> {}

impl<E: Element + Pod> Dense<E> {
    pub(crate) fn new(tensor: FlexTensor) -> Self {
        let tensor = if tensor.is_contiguous() { tensor } else { tensor.to_contiguous() };
        Self { elements: tensor.as_slice().expect("the op's entry checks the element type").into(), tensor }
    }

    pub(crate) fn shape(&self) -> &Shape {
        self.tensor.layout().shape()
    }
}

impl<E> Deref for Dense<E> {
    type Target = [E];

    #[inline(always)]
    fn deref(&self) -> &[E] {
        // SAFETY: the tensor keeps its storage alive on the heap, and nobody writes to one that is shared.
        unsafe { self.elements.as_ref() }
    }
}

pub(crate) fn to_flex<E: Element>(values: Vec<E>, shape: impl Into<Shape>) -> FlexTensor {
    FlexTensor::from_data(TensorData::new(values, shape))
}

/// `tensor` after `change`, which works on its own values unless they are shared or strided.
pub(crate) fn overwrite(tensor: FlexTensor, change: impl FnOnce(&mut [f32])) -> FlexTensor {
    let dense = Dense::<f32>::new(tensor);
    let mut own =
        if dense.tensor.is_unique() { dense.tensor } else { to_flex(dense.to_vec(), dense.shape().clone()) };
    let (start, end) = own.layout().contiguous_offsets().expect("it is dense");
    change(&mut own.storage_mut()[start..end]);
    own
}
