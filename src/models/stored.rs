//! A model's tensors in files, and how a file's names are matched to the model's.

use std::path::Path;

use super::Part;
use super::state::{Layout, Slot, State, values};
use crate::error::{Error, Result};
use crate::formats::atomic::AtomicFile;
use crate::formats::element::Element;
use crate::formats::weights::{self, Container, Note, Stored, WeightsFile};
use crate::settings::{Choice, Settings};

/// Where a training script's checkpoint keeps the model. Whatever lies beside it is not the model's.
const WRAPPERS: [&str; 4] = ["", "state_dict.", "model_state_dict.", "model."];
/// What `DataParallel`, `torch.compile` and trainers that own the model put in front of every name.
const PREFIXES: [&str; 6] = ["", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module.", "model."];

/// How a file spells a tensor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dialect {
    Pytorch,
    /// As the twin would be in Burn's own layers: linear weights are transposed, and norms have `gamma` and `beta`.
    Burn,
}

impl From<Container> for Dialect {
    fn from(container: Container) -> Self {
        if container == Container::Burnpack { Self::Burn } else { Self::Pytorch }
    }
}

impl Part {
    /// What its tensors' names start with in the whole model.
    fn prefix(self) -> String {
        if self == Self::Whole { String::new() } else { format!("{}.", self.name()) }
    }
}

impl Slot {
    /// `None` if it lies outside `part`.
    fn name_in(&self, part: Part, dialect: Dialect) -> Option<String> {
        let name = self.name.strip_prefix(&part.prefix())?;
        let renamed = |(theirs, ours)| Some(format!("{}{ours}", name.strip_suffix(theirs)?));
        let of_norm = [("weight", "gamma"), ("bias", "beta")].into_iter().find_map(renamed);
        Some(of_norm.filter(|_| dialect == Dialect::Burn && self.is_of_norm).unwrap_or(name.into()))
    }

    fn is_turned(&self, dialect: Dialect) -> bool {
        dialect == Dialect::Burn && self.layout != Layout::Same && self.twin_shape().len() == 2
    }

    fn shape_in(&self, dialect: Dialect) -> Vec<usize> {
        let mut shape = self.twin_shape();
        if self.is_turned(dialect) {
            shape.reverse();
        }
        shape
    }

    /// Where in our order each element of the file's order lies.
    fn order_in(&self, dialect: Dialect) -> impl Iterator<Item = usize> + use<> {
        let is_transposed =
            matches!(self.layout, Layout::Linear | Layout::Pointwise) != self.is_turned(dialect);
        let columns = if is_transposed { self.shape_in(dialect)[0] } else { 1 };
        let rows = self.len() / columns;
        (0..columns).flat_map(move |column| (0..rows).map(move |row| row * columns + column))
    }

    /// Any `values` of this tensor's shape, in our order, ready for a file.
    pub(crate) fn stored<'a>(
        &self,
        name: String,
        dialect: Dialect,
        values: impl Fn() -> Vec<f32> + 'a,
    ) -> Stored<'a> {
        let slot = self.clone();
        let values = Box::new(move || {
            let (ours, mut theirs) = (values(), Vec::with_capacity(slot.len()));
            theirs.extend(slot.order_in(dialect).map(|index| ours[index]));
            theirs
        });
        let element = if self.layout == Layout::Counter { Element::I64 } else { Element::F32 };
        Stored { name, shape: self.shape_in(dialect), element, values }
    }

    /// The inverse of [`stored`](Self::stored).
    pub(crate) fn read(&self, file: &mut WeightsFile, name: &str, ours: &mut [f32]) -> Result<()> {
        let dialect = file.container.into();
        if let Some(problem) = self.misfit(file, name) {
            return Err(Error::file(&file.path, problem));
        }
        self.order_in(dialect).zip(file.read(name)?).for_each(|(index, value)| ours[index] = value);
        Ok(())
    }

    fn misfit(&self, file: &WeightsFile, name: &str) -> Option<String> {
        match (file.shape(name), self.shape_in(file.container.into())) {
            (Some(found), expected) if found == expected => None,
            (Some(found), expected) => {
                Some(format!("{name} is {found:?} in the file and {expected:?} in the model"))
            }
            (None, expected) => Some(format!("{name} {expected:?} is missing")),
        }
    }
}

/// Those of `part`, named as in that part alone.
pub(crate) fn tensors(model: &dyn State, part: Part, dialect: Dialect) -> Vec<Stored<'static>> {
    let stored = model.tensors().into_iter().filter_map(|(slot, tensor)| {
        Some(slot.stored(slot.name_in(part, dialect)?, dialect, move || values(tensor.clone())))
    });
    stored.collect()
}

/// The whole model as safetensors.
pub(crate) fn save(model: &dyn State, path: &Path, note: &Note) -> Result<()> {
    let tensors = tensors(model, Part::Whole, Dialect::Pytorch);
    weights::write(AtomicFile::create(path)?, Container::Safetensors, tensors, note)
}

/// Those that we stored beside the tensors; `None` in a file from another program.
pub(crate) fn carried_settings(path: &Path) -> Result<Option<Settings>> {
    WeightsFile::open(path)?.note.map(|note| Settings::from_text(path, &note.settings)).transpose()
}

/// What the file says that it holds.
pub(crate) fn part_of(file: &WeightsFile) -> Part {
    file.note.as_ref().and_then(|note| Part::named(note.part.as_ref()?)).unwrap_or(Part::Whole)
}

/// The file must hold exactly the tensors of the model, or of the part that is `needed`. After an error the
/// model is not to be used.
pub(crate) fn load(model: &mut dyn State, path: &Path, needed: Part) -> Result<()> {
    let mut file = WeightsFile::open(path)?;
    let (part, dialect) = (part_of(&file), file.container.into());
    if part != Part::Whole && part != needed {
        let problem = format!("it holds only the {}, and this needs more", part.name());
        return Err(Error::file(path, format_args!("{problem}; export the model without --part")));
    }
    let slots: Vec<_> = model.tensors().into_iter().map(|(slot, _)| slot).collect();
    let names: Vec<_> = slots.iter().filter_map(|slot| slot.name_in(part, dialect)).collect();
    let (wrapper, prefix) = placement(&file, &names);
    // Burn's own norms count no batches.
    let name_of = |slot: &Slot, file: &WeightsFile| {
        let name = format!("{wrapper}{prefix}{}", slot.name_in(part, dialect)?);
        (dialect == Dialect::Pytorch || slot.layout != Layout::Counter || file.shape(&name).is_some())
            .then_some(name)
    };
    check_fit(&file, wrapper, slots.iter().filter_map(|slot| Some((slot, name_of(slot, &file)?))).collect())?;
    let mut outcome = Ok(());
    model.edit(&mut |slot, ours| {
        if let Some(name) = name_of(slot, &file).filter(|_| outcome.is_ok()) {
            outcome = slot.read(&mut file, &name, ours).and_then(|()| check_values(path, &name, ours));
        }
    });
    outcome
}

/// The wrapper and the prefix under which the file has most of `names`.
fn placement(file: &WeightsFile, names: &[String]) -> (&'static str, &'static str) {
    let is_checkpoint = file.note.as_ref().is_some_and(|note| note.more.contains_key("checkpoint"));
    let wrappers =
        if is_checkpoint || file.container == Container::Pytorch { &WRAPPERS[..] } else { &WRAPPERS[..1] };
    let places = wrappers.iter().flat_map(|&wrapper| PREFIXES.map(|prefix| (wrapper, prefix)));
    let missing = |(wrapper, prefix): &(&str, &str)| {
        let count =
            names.iter().filter(|name| file.shape(&format!("{wrapper}{prefix}{name}")).is_none()).count();
        (count, prefix.len())
    };
    places.min_by_key(missing).expect("there is always a place")
}

fn check_fit(file: &WeightsFile, wrapper: &str, wanted: Vec<(&Slot, String)>) -> Result<()> {
    let extra = file.entries.iter().filter(|entry| entry.name.starts_with(wrapper));
    let extra = extra.filter(|entry| wanted.iter().all(|(_, name)| *name != entry.name));
    let extra = extra.map(|entry| format!("{} {:?} is not in the model", entry.name, entry.shape));
    let problems: Vec<_> =
        wanted.iter().filter_map(|(slot, name)| slot.misfit(file, name)).chain(extra).collect();
    if problems.is_empty() {
        return Ok(());
    }
    let list = problems.join("\n  ");
    Err(Error::file(
        &file.path,
        format_args!("these weights do not fit the model; check the [model] settings:\n  {list}"),
    ))
}

fn check_values(path: &Path, name: &str, values: &[f32]) -> Result<()> {
    let found = match values.iter().find(|value| !value.is_finite()) {
        Some(value) => value.to_string(),
        None if name.ends_with("running_var") && values.iter().any(|&value| value < 0.0) => {
            "a negative variance".into()
        }
        None => return Ok(()),
    };
    Err(Error::file(path, format_args!("{name} holds {found}; use other weights")))
}
