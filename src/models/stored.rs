//! A model's tensors in files.

use std::collections::HashMap;
use std::path::Path;

use super::Part;
use super::config::starts_with_any;
use super::matching::{Catalogue, Placement, Wanted};
use super::state::{Layout, State, StateEntry, values};
use crate::config::{Choice, Settings};
use crate::error::{Error, Result};
use crate::formats::atomic::AtomicFile;
use crate::formats::element::Element;
use crate::formats::weights::{self, Container, Note, Stored, WeightsFile};

/// How a file spells a tensor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dialect {
    Pytorch,
    /// As the model would be in Burn's own layers: linear weights are transposed, and norms have `gamma` and `beta`.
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

impl StateEntry {
    /// A state dictionary lists a tied tensor under each of its names.
    fn under_each_name(&self) -> impl Iterator<Item = Self> {
        [&self.name].into_iter().chain(&self.aliases).map(|name| Self { name: name.clone(), ..self.clone() })
    }

    /// `None` if it lies outside `part`.
    fn name_in(&self, part: Part, dialect: Dialect) -> Option<String> {
        let name = self.name.strip_prefix(&part.prefix())?;
        let renamed = |(theirs, ours)| Some(format!("{}{ours}", name.strip_suffix(theirs)?));
        let of_norm = [("weight", "gamma"), ("bias", "beta")].into_iter().find_map(renamed);
        Some(of_norm.filter(|_| dialect == Dialect::Burn && self.is_of_norm).unwrap_or(name.into()))
    }

    fn is_turned(&self, dialect: Dialect) -> bool {
        dialect == Dialect::Burn && self.layout != Layout::Same && self.pytorch_shape().len() == 2
    }

    fn shape_in(&self, dialect: Dialect) -> Vec<usize> {
        let mut shape = self.pytorch_shape();
        if self.is_turned(dialect) {
            shape.reverse();
        }
        shape
    }

    /// Where in our order each element of the file's order lies.
    fn order_in(&self, dialect: Dialect) -> impl Iterator<Item = usize> + use<> {
        let is_transposed = (self.layout == Layout::Linear) != self.is_turned(dialect);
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
        let own = self.clone();
        let values = Box::new(move || {
            let (ours, mut theirs) = (values(), Vec::with_capacity(own.len()));
            theirs.extend(own.order_in(dialect).map(|index| ours[index]));
            theirs
        });
        let element = if self.layout == Layout::Counter { Element::I64 } else { Element::F32 };
        Stored { name, shape: self.shape_in(dialect), element, values }
    }

    /// The inverse of [`stored`](Self::stored).
    pub(crate) fn read(&self, file: &mut WeightsFile, name: &str, ours: &mut [f32]) -> Result<()> {
        let dialect = file.container.into();
        if let Some(problem) = self.wanted(name.into(), dialect).misfit(file.entry(name)) {
            return Err(Error::file(&file.path, problem));
        }
        self.order_in(dialect).zip(file.read(name)?).for_each(|(index, value)| ours[index] = value);
        Ok(())
    }

    fn wanted(&self, name: String, dialect: Dialect) -> Wanted {
        Wanted { name, shape: self.shape_in(dialect), is_counter: self.layout == Layout::Counter }
    }
}

/// Those of `part`, named as in that part alone.
pub(crate) fn tensors(model: &dyn State, part: Part, dialect: Dialect) -> Vec<Stored<'static>> {
    let mut stored = Vec::new();
    for (entry, tensor) in model.tensors() {
        for name in entry.under_each_name().filter_map(|named| named.name_in(part, dialect)) {
            let tensor = tensor.clone();
            stored.push(entry.stored(name, dialect, move || values(tensor.clone())));
        }
    }
    stored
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

/// The file must hold exactly the tensors of the model, or of the part that is `needed`; a norm's counter that it
/// lacks stays as it is. After an error the model is not to be used.
pub(crate) fn load(model: &mut dyn State, path: &Path, needed: Part) -> Result<()> {
    load_except(model, path, needed, &[])
}

/// The same, but the tensors whose names start with one of `skipped` stay as they are, whatever the file has.
pub(super) fn load_except(
    model: &mut dyn State,
    path: &Path,
    needed: Part,
    skipped: &[String],
) -> Result<()> {
    let (file, mut tensors, mut spare) = (WeightsFile::open(path)?, Vec::new(), skipped.to_vec());
    let is_in_file = |named: &StateEntry| {
        named.aliases.is_empty() || file.entries.iter().any(|entry| entry.name.ends_with(&named.name))
    };
    for (own, _) in model.tensors().into_iter().filter(|(own, _)| !starts_with_any(&own.name, skipped)) {
        // Some programs save a tied tensor under only one of its names.
        let named = own.under_each_name().find(is_in_file);
        spare.extend(own.aliases.iter().cloned());
        tensors.push(named.unwrap_or(own));
    }
    let names = names_in_file(&file, &tensors, needed, &spare)?;
    fill(model, file, |own| own.under_each_name().find_map(|named| names.get(&named.name).cloned()))
}

/// The tensors whose names start with `prefix`, from the `.pt2` that gave their graph.
pub(super) fn load_exported(model: &mut dyn State, path: &Path, prefix: &str) -> Result<()> {
    fill(model, WeightsFile::open(path)?, |own| own.name.strip_prefix(prefix).map(String::from))
}

/// Reads each tensor that has a name in the file.
fn fill(
    model: &mut dyn State,
    mut file: WeightsFile,
    name_of: impl Fn(&StateEntry) -> Option<String>,
) -> Result<()> {
    let mut outcome = Ok(());
    model.edit(&mut |own, ours| {
        if let Some(name) = name_of(own).filter(|_| outcome.is_ok()) {
            outcome = own.read(&mut file, &name, ours).and_then(|()| check_values(&file.path, &name, ours));
        }
    });
    outcome
}

/// The file's name for each tensor that it holds, by the model's name. It may also hold any that start with one of `spare`.
fn names_in_file(
    file: &WeightsFile,
    tensors: &[StateEntry],
    needed: Part,
    spare: &[String],
) -> Result<HashMap<String, String>> {
    let dialect = file.container.into();
    let catalogue = Catalogue::new(&file.entries, tensors.iter().map(|own| &*own.name));
    let tensors_of = |part| tensors.iter().filter_map(move |own| Some((own, own.name_in(part, dialect)?)));
    let place = |part| {
        catalogue.place(&tensors_of(part).map(|(own, name)| own.wanted(name, dialect)).collect::<Vec<_>>())
    };

    let mut parts = vec![part_of(file)];
    if parts == [Part::Whole] && file.note.is_none() {
        // Another program may keep a model's networks apart, or save one of them alone.
        let networks = Part::ALL
            .iter()
            .copied()
            .filter(|&part| part != Part::Whole && tensors_of(part).next().is_some());
        let fitting: Vec<_> = networks.filter(|&part| place(part).misfits.is_empty()).collect();
        let is_elsewhere =
            |own: &StateEntry| fitting.iter().all(|&part| own.name_in(part, dialect).is_none());
        let whole = place(Part::Whole);
        let has_the_rest =
            tensors.iter().zip(&whole.entries).any(|(own, entry)| entry.is_some() && is_elsewhere(own));
        if !whole.misfits.is_empty() && !fitting.is_empty() && !has_the_rest {
            parts = fitting;
        } else if whole.entries.iter().all(Option::is_none) {
            parts = vec![needed];
        }
    }
    let is_held = |own: &StateEntry| parts.iter().any(|&part| own.name_in(part, dialect).is_some());
    if !tensors_of(needed).all(|(own, _)| is_held(own)) {
        let held = parts[0].name();
        let advice = match file.note {
            Some(_) => "export the model without --part".into(),
            None => format!("save the whole model, or run that part with --part {held}"),
        };
        return Err(Error::file(
            &file.path,
            format_args!("it holds only the {held}, and this needs more; {advice}"),
        ));
    }

    let placements: Vec<_> = parts.iter().map(|&part| place(part)).collect();
    check_fit(file, &catalogue, &placements, spare)?;
    let mut names = HashMap::new();
    for (&part, placement) in parts.iter().zip(placements) {
        for ((own, _), entry) in tensors_of(part).zip(placement.entries) {
            names.extend(entry.map(|index| (own.name.clone(), file.entries[index].name.clone())));
        }
    }
    Ok(names)
}

fn check_fit(
    file: &WeightsFile,
    catalogue: &Catalogue,
    placements: &[Placement],
    spare: &[String],
) -> Result<()> {
    let mut problems = Vec::new();
    for Placement { prefix, misfits, rival, .. } in placements {
        if let Some(rival) = rival {
            let problem = format!("it holds these weights twice, under `{prefix}` and under `{rival}`");
            return Err(Error::file(
                &file.path,
                format_args!("{problem}; save the one that you want by itself"),
            ));
        }
        problems.extend_from_slice(misfits);
    }
    problems.extend(catalogue.extras(placements, spare));
    if problems.is_empty() {
        return Ok(());
    }
    let list = problems.join("\n  ");
    Err(Error::file(
        &file.path,
        format_args!(
            "these weights do not fit the model; check the [model] settings, or list in model.reset what they are not to fill:\n  {list}"
        ),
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
