//! A model's tensors under PyTorch's names and layouts: the one mapping between the two.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{Tensor, TensorData};

/// How PyTorch stores a tensor, given how Burn does.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Layout {
    Same,
    /// Burn's `[inputs, outputs]` as `[outputs, inputs]`.
    Linear,
    /// One axis as this shape, in the same order.
    Flat(Vec<usize>),
    /// One float as an integer with no axes.
    Counter,
}

/// PyTorch's name and layout for the tensor at a path of fields, given the kind of layer that holds it, such as
/// `Struct:Linear`.
type Namer<'a> = &'a dyn Fn(&[String], &str) -> (String, Layout);

/// One parameter or buffer.
#[derive(Clone)]
pub(crate) struct StateEntry {
    /// PyTorch's.
    pub(crate) name: String,
    /// The other names of a tied tensor.
    pub(super) aliases: Vec<String>,
    pub(crate) id: ParamId,
    pub(crate) is_trained: bool,
    pub(super) is_of_norm: bool,
    pub(super) layout: Layout,
    /// Burn's.
    pub(super) shape: Vec<usize>,
}

impl StateEntry {
    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub(super) fn pytorch_shape(&self) -> Vec<usize> {
        match &self.layout {
            Layout::Flat(shape) => shape.clone(),
            Layout::Same => self.shape.clone(),
            Layout::Linear => vec![self.shape[1], self.shape[0]],
            Layout::Counter => Vec::new(),
        }
    }
}

/// A model's tensors, flattened in Burn's layout.
pub(crate) trait State {
    fn tensors(&self) -> Vec<(StateEntry, Tensor<1>)>;

    /// Puts what `change` makes of each tensor in its place, in the order of [`tensors`](Self::tensors).
    fn replace(&mut self, change: Change);

    /// As [`replace`](Self::replace), with the values on the host.
    fn edit(&mut self, change: &mut dyn FnMut(&StateEntry, &mut [f32])) {
        self.replace(&mut |entry, tensor| edited_on_host(tensor, |values| change(entry, values)));
    }
}

pub(crate) type Change<'a> = &'a mut dyn FnMut(&StateEntry, Tensor<1>) -> Tensor<1>;

pub(crate) fn edited_on_host(tensor: Tensor<1>, change: impl FnOnce(&mut [f32])) -> Tensor<1> {
    let (device, shape, mut values) = (tensor.device(), tensor.dims(), values(tensor));
    change(&mut values);
    Tensor::from_data(TensorData::new(values, shape), &device)
}

pub(super) fn tensors(module: &impl Module, namer: Namer) -> Vec<(StateEntry, Tensor<1>)> {
    let mut found = Vec::new();
    module.visit(&mut Walk { namer, path: Vec::new(), layer: String::new(), action: &mut found });
    found
}

pub(super) fn edited<M: Module>(module: &M, namer: Namer, change: Change) -> M {
    module.clone().map(&mut Walk { namer, path: Vec::new(), layer: String::new(), action: change })
}

/// The `module` with the next of these flat `tensors` in the place of each of its own.
pub(super) fn filled<M: Module>(module: &M, tensors: &mut impl Iterator<Item = Tensor<1>>) -> M {
    let unnamed = |_: &[String], _: &str| (String::new(), Layout::Same);
    edited(module, &unnamed, &mut |_, _| tensors.next().expect("there is one for each"))
}

struct Walk<'a, Action> {
    namer: Namer<'a>,
    path: Vec<String>,
    /// The kind of the module that was entered last.
    layer: String,
    action: Action,
}

impl<Action> Walk<'_, Action> {
    fn enter(&mut self, field: &str, layer: &str) {
        self.path.push(field.into());
        layer.clone_into(&mut self.layer);
    }

    fn entry<const D: usize>(&self, param: &Param<Tensor<D>>) -> StateEntry {
        let (name, layout) = (self.namer)(&self.path, &self.layer);
        let (is_trained, is_of_norm) = (param.is_require_grad(), self.layer.ends_with("Norm"));
        StateEntry {
            name,
            aliases: Vec::new(),
            id: param.id,
            is_trained,
            is_of_norm,
            layout,
            shape: param.dims().into(),
        }
    }
}

impl ModuleVisitor for Walk<'_, &mut Vec<(StateEntry, Tensor<1>)>> {
    fn enter_module(&mut self, field: &str, layer: &str) {
        self.enter(field, layer);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.action.push((self.entry(param), param.val().without_autodiff().flatten(0, D - 1)));
    }
}

impl ModuleMapper for Walk<'_, Change<'_>> {
    fn enter_module(&mut self, field: &str, layer: &str) {
        self.enter(field, layer);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let entry = self.entry(&param);
        param.map(|tensor| {
            let (has_autodiff, shape) = (tensor.device().is_autodiff(), tensor.dims());
            let new = (self.action)(&entry, tensor.without_autodiff().flatten(0, D - 1)).reshape(shape);
            if has_autodiff { new.autodiff().set_require_grad(entry.is_trained) } else { new }
        })
    }
}

pub(crate) fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data().convert::<f32>().try_into_vec().expect("it was just converted")
}
