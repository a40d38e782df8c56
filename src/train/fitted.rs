//! Settings that follow from the data where the user gives none.

use std::path::Path;

use super::RunConfig;
use super::fitted_classes::FITTED_KEYS;
use crate::cloud::{Scale, VOXELS_IN_RADIUS};
use crate::config::Settings;
use crate::data::Preparation;
use crate::error::Result;
use crate::models::stored::carried_settings;

const VOCABULARY: [&str; 3] = ["model.classes", "model.features", "model.any_sensor"];
const LENGTHS: [&str; 2] = ["data.radius", "data.voxel"];

impl RunConfig {
    /// As [`read`](Self::read). Classes, features and the size of a patch that are not set are those of
    /// `model.weights`, or else those that suit the data.
    pub(crate) fn read_for_data(settings: Settings) -> Result<Self> {
        let config = Self::read(settings.clone())?;
        if let Preparation::Supervised(_) = config.data.preparation {
            return config.fit_classes(settings);
        }
        config.fitted(settings, |config| {
            Ok(config.model.weights.as_deref().map(carried_settings).transpose()?.flatten())
        })
    }

    /// The config that was read from `settings`, with what they leave open taken from `earlier` training, or
    /// without that from the data.
    pub(super) fn fitted(
        self,
        settings: Settings,
        earlier: impl FnOnce(&Self) -> Result<Option<Settings>>,
    ) -> Result<Self> {
        let keys: &[&str] = match &self.data.preparation {
            Preparation::Supervised(_) => &FITTED_KEYS,
            Preparation::Blocks(_) if !VOCABULARY[..2].iter().all(|key| settings.has(key)) => &VOCABULARY,
            // A voxel gives the radius too.
            Preparation::Patches(geometry)
                if !settings.has(LENGTHS[0]) && (!settings.has(LENGTHS[1]) || geometry.voxel == 0.0) =>
            {
                &LENGTHS
            }
            _ => return Ok(self),
        };
        let found = earlier(&self)?
            .map_or_else(|| self.of_data(&settings), |carried| Ok(Some(carried.only(keys))))?;
        let Some(mut found) = found else { return Ok(self) };
        found.overlay(settings);
        Self::read(found)
    }

    fn of_data(&self, settings: &Settings) -> Result<Option<Settings>> {
        let text = match self.data.preparation {
            Preparation::Patches(_) => self.data.scale()?.map(|Scale { spacing, voxel, .. }| {
                let radius = crate::render::plot::short(VOXELS_IN_RADIUS * voxel);
                let thinning = if settings.has(LENGTHS[1]) {
                    String::new()
                } else {
                    format!(" and data.voxel = {voxel}")
                };
                log::info!("data: points lie about {spacing} apart, so data.radius = {radius}{thinning}");
                format!("data.radius = {radius}")
            }),
            _ => {
                let vocabulary = self.data.vocabulary(!settings.has(VOCABULARY[0]))?;
                vocabulary.map(|vocabulary| {
                    format!("[model]\n{}", toml::to_string(&vocabulary).expect("plain data"))
                })
            }
        };
        text.map(|text| Settings::from_text(Path::new("what suits the data"), &text)).transpose()
    }
}
