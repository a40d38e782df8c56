//! `leanburn evaluate`: accuracy or Dice on classes, IoU on labelled tiles, match recall on a 3DMatch scene, else the
//! loss in eval mode.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Instant;

use serde::Serialize;

use super::accuracy::{self, Accuracy};
use super::classifier::Classifier;
use super::infer::Evaluator;
use super::scene::{self, POSES_FILE, Recalls};
use crate::cloud::{NO_CLASS, Tile, TileSurvey};
use crate::data::{Blocks, Preparation, check_labelled, listing_bytes};
use crate::error::{Error, Result};
use crate::formats::scan::{NOISE_CLASSES, ScanFile};
use crate::models::Work;
use crate::system::process;
use crate::train::{Progress, RunConfig, Workload};

/// A cell of the confusion matrix, in its map and in both forms of the report.
const CELL_BYTES: usize = 512;

#[derive(Serialize)]
pub(crate) struct Evaluation {
    #[serde(flatten)]
    pub(crate) score: Score,
    pub(crate) seconds: f64,
    pub(crate) peak_rss_bytes: Option<usize>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum Score {
    Loss { loss: f64, samples: usize },
    Classes(Overlaps),
    Scene(Recalls),
    Accuracy(Accuracy),
}

/// IoU and accuracy count the points whose true class the model knows.
#[derive(Serialize)]
pub(crate) struct Overlaps {
    pub(crate) mean_iou: f64,
    /// `None` for a class that is neither in the data nor predicted.
    pub(crate) iou: BTreeMap<i16, Option<f64>>,
    pub(crate) accuracy: f64,
    pub(crate) points: usize,
    /// The points of each class that training never saw.
    pub(crate) unseen_classes: BTreeMap<i16, usize>,
    pub(crate) unlabelled_points: usize,
    /// Points by true class, the unseen ones too but for noise, then by predicted class.
    pub(crate) confusion: BTreeMap<i16, BTreeMap<i16, usize>>,
    #[serde(skip)]
    pub(crate) is_las: bool,
}

/// `pairs` is the folder of a scene's true poses, if that is not the scene's own.
pub(crate) fn evaluate(
    mut config: RunConfig,
    data: Vec<PathBuf>,
    pairs: Option<&Path>,
    keypoints: usize,
    progress: &mut dyn Progress,
) -> Result<Evaluation> {
    let (start, first) = (Instant::now(), data[0].clone());
    let scene = data.iter().find(|path| pairs.is_some() || path.join(POSES_FILE).exists()).cloned();
    if let Some(scene) = scene.as_ref().filter(|_| data.len() > 1) {
        return Err(Error::file(scene, "a scene is scored by itself; name no other --data beside it"));
    }
    if pairs.is_some() {
        super::describe::geometry(&config)?;
    }
    config.data.path = Some(data);
    if let Preparation::Supervised(data) = &mut config.data.preparation {
        data.augment = false;
    }
    let score = if let Some(supervised) = config.supervised() {
        accuracy::score(&config, supervised, &first, progress)?
    } else {
        match (&config.data.preparation, config.data.scan_files()?) {
            _ if scene.is_some() => {
                Score::Scene(scene::recalls(&config, [&first, pairs.unwrap_or(&first)], keypoints, progress)?)
            }
            (Preparation::Blocks(blocks), Some(files)) => {
                Score::Classes(overlaps(&config, blocks, files, progress)?)
            }
            _ => mean_loss_of(&config, &first, progress)
                .map(|(loss, samples)| Score::Loss { loss, samples })?,
        }
    };
    Ok(Evaluation { score, seconds: start.elapsed().as_secs_f64(), peak_rss_bytes: process::peak_rss() })
}

/// Over one epoch of the config's data, with its samples. A loss that is not finite is blamed on `path`.
pub(super) fn mean_loss_of(
    config: &RunConfig,
    path: &Path,
    progress: &mut dyn Progress,
) -> Result<(f64, usize)> {
    let source = config.source(None, Work::Score)?;
    let plan = config.request().plan(&Workload::new(config, &*source, Work::Score))?;
    match plan.run(|| Evaluator::open(config, source, plan, Work::Score.part())?.score(progress))? {
        (loss, samples) if loss.is_finite() => Ok((loss, samples)),
        _ => Err(super::overflow(path)),
    }
}

fn overlaps(
    config: &RunConfig,
    blocks: &Blocks,
    files: impl Iterator<Item = ScanFile>,
    progress: &mut dyn Progress,
) -> Result<Overlaps> {
    let codes = &blocks.vocabulary.classes;
    let surveys = files.map(|file| blocks.survey_labelled(file)).collect::<Result<Vec<_>>>()?;
    surveys.iter().try_for_each(check_labelled)?;
    if !surveys.iter().any(|survey| codes.iter().any(|code| survey.classes.contains_key(code))) {
        let found: Vec<_> = surveys[0].classes.keys().collect();
        let problem = format!(
            "its classes are {found:?} and the model's are {codes:?}; use tiles that are labelled alike"
        );
        return Err(Error::file(&surveys[0].file.path, problem));
    }
    let is_las = surveys.iter().all(|survey| survey.facts.is_las());
    let classes: BTreeSet<_> = surveys.iter().flat_map(|survey| survey.classes.keys()).chain(codes).collect();
    let listing: usize = surveys
        .iter()
        .map(|survey| listing_bytes::<TileSurvey>(&survey.file.path) + survey.own_bytes())
        .sum();
    let classifier =
        Classifier::plan(config, blocks, &surveys, listing + classes.len() * (codes.len() + 4) * CELL_BYTES)?;
    let mut noise = BTreeMap::new();
    for (class, count) in surveys.iter().flat_map(|survey| NOISE_CLASSES.into_iter().zip(survey.facts.noise))
    {
        if count > 0 {
            *noise.entry(class).or_insert(0) += count;
        }
    }
    let blank = || codes.iter().map(|&code| (code, 0)).collect::<BTreeMap<_, _>>();
    let mut confusion: BTreeMap<_, _> = codes.iter().map(|&code| (code, blank())).collect();
    let mut count = |tile: &Tile, labels: Vec<u16>| {
        for (point, label) in tile.points.iter().zip(labels) {
            *confusion
                .entry(point.class)
                .or_insert_with(blank)
                .entry(codes[usize::from(label)])
                .or_insert(0) += 1;
        }
    };
    classifier
        .plan
        .run(|| surveys.into_iter().try_for_each(|survey| classifier.run(survey, progress, &mut count)))?;
    let mut overlaps = Overlaps::new(confusion, codes, is_las);
    noise.into_iter().for_each(|(class, count)| *overlaps.unseen_classes.entry(class).or_insert(0) += count);
    Ok(overlaps)
}

impl Overlaps {
    fn new(mut confusion: BTreeMap<i16, BTreeMap<i16, usize>>, codes: &[i16], is_las: bool) -> Self {
        let unlabelled_points = confusion.remove(&NO_CLASS).map_or(0, |row| row.values().sum());
        let (truly, right) =
            (|class: &i16| confusion[class].values().sum::<usize>(), |class: &i16| confusion[class][class]);
        let iou_of = |class: &i16| {
            let either = truly(class) + codes.iter().map(|truth| confusion[truth][class]).sum::<usize>()
                - right(class);
            (*class, (either > 0).then(|| right(class) as f64 / either as f64))
        };
        let (iou, points): (BTreeMap<_, _>, usize) =
            (codes.iter().map(iou_of).collect(), codes.iter().map(truly).sum());
        Self {
            mean_iou: iou.values().flatten().sum::<f64>() / iou.values().flatten().count() as f64,
            accuracy: codes.iter().map(right).sum::<usize>() as f64 / points as f64,
            unseen_classes: confusion
                .keys()
                .filter(|class| !codes.contains(class))
                .map(|class| (*class, truly(class)))
                .collect(),
            iou,
            points,
            unlabelled_points,
            confusion,
            is_las,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unseen_classes_are_reported_and_absent_ones_are_not_averaged() {
        let rows = [(NO_CLASS, [7, 0, 0]), (2, [6, 2, 0]), (5, [1, 3, 0]), (6, [0, 0, 0]), (9, [50, 0, 0])];
        let found = Overlaps::new(
            rows.map(|(class, row)| (class, [2, 5, 6].into_iter().zip(row).collect())).into(),
            &[2, 5, 6],
            true,
        );
        assert_eq!(found.iou, [(2, Some(6.0 / 9.0)), (5, Some(0.5)), (6, None)].into());
        assert_eq!((found.mean_iou, found.accuracy, found.points), ((6.0 / 9.0 + 0.5) / 2.0, 0.75, 12));
        assert_eq!(
            (found.unseen_classes, found.unlabelled_points, found.confusion[&9][&2]),
            ([(9, 50)].into(), 7, 50)
        );
    }
}
