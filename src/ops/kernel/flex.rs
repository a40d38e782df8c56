//! Between Flex's tensors and slices.

use std::marker::PhantomData;
use std::ops::Deref;

use burn::tensor::{Element, Shape, TensorData};
use burn_flex::FlexTensor;
use bytemuck::Pod;

/// A tensor's elements in row-major order. They are copied only if the tensor is a strided view.
pub(crate) struct Dense<E> {
    tensor: FlexTensor,
    element: PhantomData<E>,
}

impl<E> Dense<E> {
    pub(crate) fn new(tensor: FlexTensor) -> Self {
        let tensor = if tensor.is_contiguous() { tensor } else { tensor.to_contiguous() };
        Self { tensor, element: PhantomData }
    }

    pub(crate) fn shape(&self) -> &Shape {
        self.tensor.layout().shape()
    }
}

impl<E: Element + Pod> Deref for Dense<E> {
    type Target = [E];

    fn deref(&self) -> &[E] {
        self.tensor.as_slice().expect("the op's entry checks the element type")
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
