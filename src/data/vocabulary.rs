//! What goes into a classifier of points, and what comes out.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::cloud::{GROUNDS, SHAPE_VALUES, TileSurvey};
use crate::config::Choice;

/// In LAS, "unassigned".
pub(super) const UNASSIGNED: i16 = 1;

/// What a point may carry besides its position and its heights above the ground, in the order of its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Feature {
    Intensity,
    Returns,
    /// How far abrupt steps raise its cell.
    Steps,
    /// That of the surface around it.
    Shape,
}

impl Choice for Feature {
    const ALL: &[Self] = &[Self::Intensity, Self::Returns, Self::Steps, Self::Shape];

    fn name(self) -> &'static str {
        ["intensity", "returns", "steps", "shape"][self as usize]
    }
}

impl Feature {
    /// Those that files hold. The others are computed, and are used only on request.
    pub(crate) const MEASURED: [Self; 2] = [Self::Intensity, Self::Returns];

    pub(super) fn is_in(self, survey: &TileSurvey) -> bool {
        [survey.has_intensity, survey.has_returns, true, true][self as usize]
    }

    fn width(self) -> usize {
        [1, 3, 1, SHAPE_VALUES][self as usize]
    }
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Vocabulary {
    /// The codes that files use.
    pub(crate) classes: Vec<i16>,
    /// Sorted.
    pub(crate) features: Vec<Feature>,
    /// Whether intensities are relative to the tile's, a tile may lack features, and a sparse tile gets larger blocks.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) any_sensor: bool,
    /// What each class's votes count for when a tile is classified. Without any, all count alike.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) vote_weights: Vec<f64>,
}

impl Vocabulary {
    /// All that these tiles have. LAS's "unassigned" is a class only where there is just one other.
    pub(super) fn of(surveys: &[TileSurvey]) -> Self {
        let mut classes: Vec<_> = class_counts(surveys).into_keys().collect();
        if classes.len() > 2 && surveys.iter().any(|survey| survey.facts.is_las()) {
            classes.retain(|&class| class != UNASSIGNED);
        }
        let features = Feature::MEASURED
            .into_iter()
            .filter(|feature| surveys.iter().all(|survey| feature.is_in(survey)));
        Self { classes, features: features.collect(), any_sensor: false, vote_weights: Vec::new() }
    }

    /// The values of a point.
    pub(crate) fn width(&self) -> usize {
        3 + GROUNDS
            + usize::from(self.any_sensor)
            + self.features.iter().map(|feature| feature.width()).sum::<usize>()
    }

    pub(super) fn has(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
    }

    pub(crate) fn label(&self, class: i16) -> Option<usize> {
        self.classes.iter().position(|&known| known == class)
    }
}

pub(super) fn class_counts(surveys: &[TileSurvey]) -> BTreeMap<i16, usize> {
    let mut counts = BTreeMap::new();
    for (&class, count) in surveys.iter().flat_map(|survey| &survey.classes) {
        *counts.entry(class).or_insert(0) += count;
    }
    counts
}
