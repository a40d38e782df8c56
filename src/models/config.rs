//! `[model]`: a kind with its own settings, and where its weights come from.

use std::path::PathBuf;
use std::sync::Arc;

use burn::tensor::Device;
use serde::Serialize;

use super::pytorch::{FILE_KEYS, GRAPH_KEY};
use super::{Architecture, Definition, Kind, Model, Objective, Part, stored};
use crate::config::{Choice, Settings};
use crate::error::{Error, Result};
use crate::system::paths;

#[derive(Clone)]
pub(crate) struct ModelConfig {
    pub(crate) kind: &'static str,
    pub(crate) weights: Option<PathBuf>,
    /// What `weights` holds.
    pub(crate) held: Part,
    /// What the names start with of the parameters that are not trained, and of the tensors that `weights` does not fill.
    freeze: Vec<String>,
    reset: Vec<String>,
    pub(crate) architecture: Arc<dyn Architecture>,
    pub(crate) definition: Arc<Definition>,
}

pub(super) fn starts_with_any(name: &str, prefixes: &[String]) -> bool {
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

impl ModelConfig {
    pub(crate) fn read(settings: &mut Settings) -> Result<Self> {
        let kind = settings.choice("model.kind")?.unwrap_or(Kind::ALL[0]);
        let (weights, architecture) = (settings.path("model.weights")?, (kind.read)(settings)?);
        let (freeze, reset) = (settings.prefixes("model.freeze")?, settings.prefixes("model.reset")?);
        let definition = architecture.definition().freezing(&freeze).into();
        let config = Self {
            kind: kind.name,
            weights,
            held: Part::Whole,
            freeze,
            reset,
            architecture: architecture.into(),
            definition,
        };
        config.check_prefixes()?;
        Ok(config)
    }

    /// Refuses a prefix that none of the model's tensors has.
    fn check_prefixes(&self) -> Result<()> {
        let names: Vec<_> = self.definition.graph().tensors.iter().map(|spec| &*spec.name).collect();
        for (key, prefixes) in [("model.freeze", &self.freeze), ("model.reset", &self.reset)] {
            if let Some(prefix) =
                prefixes.iter().find(|prefix| !names.iter().any(|name| name.starts_with(*prefix)))
            {
                let mut modules: Vec<_> =
                    names.iter().map(|name| name.split('.').next().unwrap_or(name)).collect();
                modules.dedup();
                return Err(Error::Usage(format!(
                    "{key}: no tensor's name starts with `{prefix}`; they start with {}",
                    modules.join(", ")
                )));
            }
        }
        Ok(())
    }

    /// Refuses a model in which an objective has nothing to train.
    pub(crate) fn check_trainable(&self) -> Result<()> {
        let graph = self.definition.graph();
        for Objective { parameters, .. } in self.architecture.objectives() {
            let mut tensors =
                graph.nodes.iter().flat_map(|node| &node.tensors).map(|&tensor| &graph.tensors[tensor]);
            if !tensors.any(|spec| spec.is_trained() && spec.name.starts_with(parameters)) {
                let (network, advice) = (
                    if parameters.is_empty() { "model" } else { parameters },
                    "check it, and requires_grad in PyTorch",
                );
                return Err(Error::Usage(format!(
                    "model.freeze: the {network} has no parameter left to train; {advice}"
                )));
            }
        }
        Ok(())
    }

    /// Takes every tensor from a file that this same model wrote.
    pub(crate) fn take_weights(&mut self, file: PathBuf) {
        (self.weights, self.reset) = (Some(file), Vec::new());
    }

    /// The text of the graph of a model from PyTorch.
    pub(crate) fn graph(&self) -> Option<toml::Value> {
        self.architecture.settings().remove(GRAPH_KEY)
    }

    /// Each `.pt2` that it names, with what the names of its tensors start with.
    pub(crate) fn exported_files(&self) -> Vec<(PathBuf, &'static str)> {
        let settings = self.architecture.settings();
        FILE_KEYS
            .iter()
            .filter_map(|&(key, prefix)| Some((paths::from_text(settings.get(key)?.as_str()?), prefix)))
            .collect()
    }

    /// Whether it starts with values that `weights` does not give.
    fn has_initial_values(&self) -> bool {
        self.weights.is_none() || !self.reset.is_empty()
    }

    /// The files that [`build`](Self::build) reads.
    pub(crate) fn loaded_files(&self) -> Vec<PathBuf> {
        let exported = self.exported_files().into_iter().filter(|_| self.has_initial_values());
        exported.map(|(file, _)| file).chain(self.weights.clone()).collect()
    }

    /// What `--part` names, or else the only part that the weights hold, or else the model's default.
    pub(crate) fn part(&self, named: Option<Part>) -> Result<Part> {
        let parts = self.architecture.parts();
        match named {
            Some(part) if !parts.contains(&part) => {
                let names = parts.iter().map(|part| part.name()).collect::<Vec<_>>().join(", ");
                Err(Error::Usage(format!(
                    "--part: a {} has no {}; its parts are: {names}",
                    self.kind,
                    part.name()
                )))
            }
            _ => Ok(named.unwrap_or(if self.held == Part::Whole { parts[0] } else { self.held })),
        }
    }

    /// With the weights of `model.weights`, or else those of its `.pt2` or of `seed`. Only the part that is `needed`
    /// may be used.
    pub(crate) fn build(&self, seed: u64, needed: Part, device: &Device) -> Result<Model> {
        let mut model = self.definition.build(self.architecture.objectives(), seed, device);
        if self.has_initial_values() && self.graph().is_some() {
            let files = self.exported_files();
            if files.is_empty() {
                return Err(Error::Usage(
                    "model.file: the initial weights come from the model's .pt2; name it".into(),
                ));
            }
            files.iter().try_for_each(|(file, prefix)| stored::load_exported(&mut model, file, prefix))?;
        }
        if let Some(path) = &self.weights {
            stored::load_except(&mut model, path, needed, &self.reset)?;
        }
        Ok(model)
    }

    /// What it takes to use trained weights again: any graph, and no path.
    pub(crate) fn carried_by_weights(&self) -> toml::Table {
        let own = self
            .architecture
            .settings()
            .into_iter()
            .filter(|(key, _)| FILE_KEYS.iter().all(|(file, _)| file != key));
        [("kind".into(), self.kind.into())].into_iter().chain(own).collect()
    }
}

/// Without any graph, which the files give.
impl Serialize for ModelConfig {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Keys<'a> {
            kind: &'a str,
            weights: &'a Option<PathBuf>,
            #[serde(skip_serializing_if = "<[_]>::is_empty")]
            freeze: &'a [String],
            #[serde(skip_serializing_if = "<[_]>::is_empty")]
            reset: &'a [String],
            #[serde(flatten)]
            own: toml::Table,
        }
        let mut own = self.architecture.settings();
        own.remove(GRAPH_KEY);
        Keys { kind: self.kind, weights: &self.weights, freeze: &self.freeze, reset: &self.reset, own }
            .serialize(serializer)
    }
}
