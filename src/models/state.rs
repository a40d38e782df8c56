//! A model's tensors under PyTorch's names and layouts: the one mapping between the two.

use std::path::Path;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{Tensor, TensorData};

use crate::error::{Error, Result};
use crate::formats::weights::{self, Stored, WeightsFile};
use crate::settings::Settings;

/// How PyTorch stores a tensor, given how Burn does.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Layout {
    Same,
    /// Burn's `[inputs, outputs]` as `[outputs, inputs]`.
    Linear,
    /// Burn's `[inputs, outputs]` as a `Conv1d`'s `[outputs, inputs, 1]`.
    Pointwise,
    /// One axis as this shape, in the same order.
    Flat(Vec<usize>),
    /// One float as an integer with no axes.
    Counter,
}

/// A module that has a twin in PyTorch.
pub(crate) trait Twin: Module {
    /// The twin's name and layout for the tensor at this path of fields.
    fn twin(&self, path: &[String]) -> (String, Layout);
}

/// As [`Twin::twin`], given also the kind of layer that holds the tensor, such as `Struct:Linear`.
type Namer<'a> = &'a dyn Fn(&[String], &str) -> (String, Layout);

/// One parameter or buffer.
pub(crate) struct Slot {
    /// PyTorch's.
    pub(crate) name: String,
    pub(crate) id: ParamId,
    pub(crate) is_trained: bool,
    layout: Layout,
    /// Burn's.
    shape: Vec<usize>,
}

impl Slot {
    fn new<const D: usize>((name, layout): (String, Layout), param: &Param<Tensor<D>>) -> Self {
        Self { name, id: param.id, is_trained: param.is_require_grad(), layout, shape: param.dims().into() }
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    fn twin_shape(&self) -> Vec<usize> {
        match &self.layout {
            Layout::Flat(shape) => shape.clone(),
            Layout::Same => self.shape.clone(),
            Layout::Linear => vec![self.shape[1], self.shape[0]],
            Layout::Pointwise => vec![self.shape[1], self.shape[0], 1],
            Layout::Counter => Vec::new(),
        }
    }

    /// Where in Burn's order each element of PyTorch's order lies.
    fn twin_order(&self) -> impl Iterator<Item = usize> + use<> {
        let is_transposed = matches!(self.layout, Layout::Linear | Layout::Pointwise);
        let (rows, columns) = if is_transposed { (self.shape[0], self.shape[1]) } else { (self.len(), 1) };
        (0..columns).flat_map(move |column| (0..rows).map(move |row| row * columns + column))
    }
}

/// A model's tensors, flattened in Burn's layout.
pub(crate) trait State {
    fn tensors(&self) -> Vec<(Slot, Tensor<1>)>;

    /// Lets `change` rewrite every tensor, in the order of [`tensors`](Self::tensors).
    fn edit(&mut self, change: &mut dyn FnMut(&Slot, &mut [f32]));
}

impl<M: Twin> State for M {
    fn tensors(&self) -> Vec<(Slot, Tensor<1>)> {
        tensors(self, &|path, _| self.twin(path))
    }

    fn edit(&mut self, change: &mut dyn FnMut(&Slot, &mut [f32])) {
        *self = edited(self, &|path, _| self.twin(path), change);
    }
}

pub(super) fn tensors(module: &impl Module, namer: Namer) -> Vec<(Slot, Tensor<1>)> {
    let mut found = Vec::new();
    module.visit(&mut Walk { namer, path: Vec::new(), layer: String::new(), action: &mut found });
    found
}

pub(super) fn edited<M: Module>(module: &M, namer: Namer, change: &mut dyn FnMut(&Slot, &mut [f32])) -> M {
    module.clone().map(&mut Walk { namer, path: Vec::new(), layer: String::new(), action: change })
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

    fn slot<const D: usize>(&self, param: &Param<Tensor<D>>) -> Slot {
        Slot::new((self.namer)(&self.path, &self.layer), param)
    }
}

impl ModuleVisitor for Walk<'_, &mut Vec<(Slot, Tensor<1>)>> {
    fn enter_module(&mut self, field: &str, layer: &str) {
        self.enter(field, layer);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.action.push((self.slot(param), param.val().without_autodiff().flatten(0, D - 1)));
    }
}

impl<Change: FnMut(&Slot, &mut [f32])> ModuleMapper for Walk<'_, Change> {
    fn enter_module(&mut self, field: &str, layer: &str) {
        self.enter(field, layer);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let slot = self.slot(&param);
        param.map(|tensor| {
            let (device, mut values) = (tensor.device(), values(tensor));
            (self.action)(&slot, &mut values);
            Tensor::from_data(TensorData::new(values, slot.shape), &device).set_require_grad(slot.is_trained)
        })
    }
}

pub(crate) fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data().convert::<f32>().try_into_vec().expect("it was just converted")
}

/// `settings` is TOML that is stored beside the tensors.
pub(crate) fn save(model: &dyn State, path: &Path, settings: String) -> Result<()> {
    let tensors = model.tensors();
    let stored = tensors.iter().map(|(slot, tensor)| {
        let values = Box::new(move || {
            let (ours, mut theirs) = (values(tensor.clone()), Vec::with_capacity(slot.len()));
            theirs.extend(slot.twin_order().map(|index| ours[index]));
            theirs
        });
        Stored {
            name: &slot.name,
            shape: slot.twin_shape(),
            is_counter: slot.layout == Layout::Counter,
            values,
        }
    });
    weights::save(path, stored.collect(), settings)
}

/// What [`save`] stored beside the tensors; `None` in a file from another program.
pub(crate) fn carried_settings(path: &Path) -> Result<Option<Settings>> {
    WeightsFile::open(path)?.settings()?.map(|text| Settings::from_text(path, &text)).transpose()
}

/// The file must hold exactly the model's tensors. After an error the model is not to be used.
pub(crate) fn load(model: &mut dyn State, path: &Path) -> Result<()> {
    let mut file = WeightsFile::open(path)?;
    file.settings()?;
    let slots: Vec<_> = model.tensors().into_iter().map(|(slot, _)| slot).collect();
    check_names_and_shapes(&slots, &file)?;
    let mut outcome = Ok(());
    model.edit(&mut |slot, ours| match file.read(&slot.name) {
        Ok(theirs) if slot.name.ends_with("running_var") && theirs.iter().any(|&variance| variance < 0.0) => {
            outcome = Err(Error::file(
                path,
                format_args!("{} holds a negative variance; use other weights", slot.name),
            ));
        }
        Ok(theirs) => slot.twin_order().zip(theirs).for_each(|(index, value)| ours[index] = value),
        Err(error) => outcome = Err(error),
    });
    outcome
}

fn check_names_and_shapes(slots: &[Slot], file: &WeightsFile) -> Result<()> {
    let misfit = |slot: &Slot| match (file.shape(&slot.name), slot.twin_shape()) {
        (Some(found), expected) if found == expected => None,
        (Some(found), expected) => {
            Some(format!("{} is {found:?} in the file and {expected:?} in the model", slot.name))
        }
        (None, expected) => Some(format!("{} {expected:?} is missing", slot.name)),
    };
    let extra = file.names().into_iter().filter(|name| slots.iter().all(|slot| slot.name != *name));
    let extra =
        extra.map(|name| format!("{name} {:?} is not in the model", file.shape(&name).unwrap_or_default()));
    let problems: Vec<_> = slots.iter().filter_map(misfit).chain(extra).collect();
    if problems.is_empty() {
        return Ok(());
    }
    let list = problems.join("\n  ");
    Err(Error::file(
        &file.path,
        format_args!("these weights do not fit the model; check the [model] settings:\n  {list}"),
    ))
}
