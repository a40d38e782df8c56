//! The classes, channels and size of a model with one input and one target, where the user gives none.

use std::path::Path;

use super::RunConfig;
use crate::config::Settings;
use crate::data::{Contents, Preparation, Values};
use crate::error::Result;
use crate::formats::weights::WeightsFile;
use crate::models::Work;
use crate::models::stored::carried_settings;

/// What a resumed run takes from its own settings.
pub(super) const FITTED_KEYS: [&str; 7] = [
    "model.classes",
    "model.channels",
    "data.classes",
    "data.size",
    "data.mean",
    "data.std",
    "data.standardize",
];
/// Those that a run takes from `model.weights`, which expect their input scaled as it was.
const SCALE_KEYS: &[&str] = FITTED_KEYS.split_at(4).1;

/// For each kind and key of `[model]`: the tensor that shows it in any program's weights, and the axis.
const SHOWN_BY: [(&str, &str, &str, usize); 3] = [
    ("resnet", "classes", "fc.weight", 0),
    ("unet", "classes", "head.weight", 0),
    ("unet", "channels", "down.0.0.weight", 1),
];

/// `[model]` with the counts that are known, as settings.
fn counts(origin: &Path, counts: [(&str, Option<usize>); 2]) -> Result<Settings> {
    let mut settings = Settings::default();
    for (key, count) in counts {
        if let Some(count) = count {
            settings.overlay(Settings::from_text(origin, &format!("model.{key} = {count}"))?);
        }
    }
    Ok(settings)
}

impl RunConfig {
    /// Whether the model has this key of `[model]`, and `settings` leave it open.
    fn leaves_open(&self, settings: &Settings, key: &str) -> bool {
        SHOWN_BY.iter().any(|shown| (shown.0, shown.1) == (self.model.kind, key))
            && !settings.has(&format!("model.{key}"))
    }

    /// The value of a key of `[model]` that fits these weights, under whatever prefix they lie.
    fn shown_by(&self, weights: &WeightsFile, key: &str) -> Option<usize> {
        let &(.., tensor, axis) =
            SHOWN_BY.iter().find(|shown| (shown.0, shown.1) == (self.model.kind, key))?;
        let is_it = |name: &str| {
            name.strip_suffix(tensor).is_some_and(|prefix| prefix.is_empty() || prefix.ends_with('.'))
        };
        weights.entries.iter().find(|entry| is_it(&entry.name))?.shape.get(axis).copied()
    }

    /// As [`read`](Self::read). Classes and channels that are not set are those that fit `weights`.
    pub(crate) fn read_for_weights(settings: Settings, weights: &WeightsFile) -> Result<Self> {
        let config = Self::read(settings.clone())?;
        let open = |key| (key, config.shown_by(weights, key).filter(|_| config.leaves_open(&settings, key)));
        let shown = ["classes", "channels"].map(open);
        if shown.iter().all(|(_, count)| count.is_none()) {
            return Ok(config);
        }
        let mut found = counts(&weights.path, shown)?;
        found.overlay(settings);
        Self::read(found)
    }

    /// As [`read`](Self::read). Channels that are not set are those of an input of this `shape`.
    pub(crate) fn read_for_input(settings: Settings, shape: &[usize]) -> Result<Self> {
        let config = Self::read(settings.clone())?;
        let sample = &shape[config.model.architecture.schema(Work::Train).leading_axes(shape)..];
        if sample.len() != 4 || !config.leaves_open(&settings, "channels") {
            return Ok(config);
        }
        let channels = config.data.preparation.layout().inner(sample).pop();
        let mut found = counts(Path::new("--input"), [("classes", None), ("channels", channels)])?;
        found.overlay(settings);
        Self::read(found)
    }

    /// The config that was read from `settings`, with what they leave open taken from the data or `model.weights`.
    pub(super) fn fit_classes(self, settings: Settings) -> Result<Self> {
        let contents = self.data.contents()?;
        let carried =
            self.model.weights.as_deref().map(carried_settings).transpose()?.flatten().unwrap_or_default();
        let (names, classes) = self.classes_for(&contents, &settings, carried.clone())?;
        let channels = match self.leaves_open(&settings, "channels") {
            true => contents
                .channels(&self.model.architecture.schema(Work::Train), self.data.preparation.layout())?,
            false => None,
        };
        let mut found =
            counts(Path::new("what suits the data"), [("classes", classes), ("channels", channels)])?;
        found.overlay(carried.only(SCALE_KEYS));
        // Reading a model again may mean reading its file again.
        let is_unchanged = !FITTED_KEYS.iter().any(|key| found.has(key));
        found.overlay(settings);
        let mut config = if is_unchanged { self } else { Self::read(found)? };
        if let Preparation::Supervised(data) = &mut config.data.preparation {
            data.classes = names;
            if data.size.is_none() {
                data.size = data.fitted_size(&contents, &config.model.architecture.schema(Work::Train))?;
            }
        }
        Ok(config)
    }

    /// `data.classes`, and `model.classes` if that is open. They are those of `model.weights` if these cover the
    /// data's and nothing is reset, and else the data's.
    fn classes_for(
        &self,
        contents: &Contents,
        settings: &Settings,
        mut carried: Settings,
    ) -> Result<(Option<Vec<String>>, Option<usize>)> {
        let (schema, given) =
            (self.model.architecture.schema(Work::Train), settings.clone().distinct_names("data.classes")?);
        let is_classifier =
            self.model.architecture.as_supervised().is_some_and(|model| model.is_classifier());
        let has_labels =
            schema.arrays.get(1).is_some_and(|target| matches!(target.values, Values::Classes(_)));
        let weights = self.model.weights.as_deref().filter(|_| !settings.has("model.reset"));

        let own = if is_classifier && given.is_none() { contents.class_names()? } else { None };
        let covers = |names: &Vec<String>| own.iter().flatten().all(|name| names.contains(name));
        let kept = carried.distinct_names("data.classes")?.filter(|names| weights.is_some() && covers(names));
        let names = given.or(kept).or(own);
        if !has_labels || !self.leaves_open(settings, "classes") {
            return Ok((names, None));
        }
        if let Some(names) = names {
            return Ok((Some(names.clone()), Some(names.len().max(2))));
        }
        let shown =
            weights.map(WeightsFile::open).transpose()?.and_then(|file| self.shown_by(&file, "classes"));
        Ok((None, Some(contents.class_count(&schema)?.max(shown.unwrap_or(0)))))
    }
}
