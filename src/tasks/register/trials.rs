//! Every way in which `register` may try two scans. All are listed first, so that one plan can cover them.

use crate::cloud::{Geometry, Scale, VOXELS_IN_RADIUS};
use crate::data::Scans;
use crate::error::Result;
use crate::formats::scan::{COMMON_UNITS, ScanFile, Units};
use crate::render::plot::short;
use crate::tasks::describe;
use crate::train::RunConfig;

/// Scans whose sizes differ by less than this factor have descriptors alike enough to show it.
const MATCHING_RATIO: f64 = 1.2;
/// A ratio of sizes within this factor of one between two units is tried as that.
const NEAR_A_UNIT: f64 = 1.3;

pub(in crate::tasks) struct Trial {
    /// The source, then the target.
    pub(super) scans: [Scans; 2],
    pub(super) radius: f64,
    /// What the source is multiplied by. A trial with another factor than 1 only explains a failure.
    pub(super) factor: f64,
    /// Whether the scans' sizes and their spacings both point to that factor.
    pub(super) is_evident: bool,
    /// What sets it apart from the first trial.
    pub(super) change: String,
}

/// The likeliest first.
pub(in crate::tasks) fn list(
    config: &RunConfig,
    geometry: Geometry,
    files: &[ScanFile; 2],
    keypoints: usize,
) -> Result<Vec<Trial>> {
    let stated = [files[0].stated_units()?, files[1].stated_units()?];
    // A scan that states no units is likeliest to have the other's.
    let units = [stated[0].or(stated[1]), stated[1].or(stated[0])].map(Option::unwrap_or_default);
    let trial = |geometry: Geometry, units: [Units; 2], factor: f64, change: String| -> Result<Trial> {
        let files = [files[0].in_units(units[0].times(factor)), files[1].in_units(units[1])];
        let mut scans = describe::survey(config, geometry, files, keypoints)?;
        Ok(Trial {
            scans: [scans.remove(0), scans.remove(0)],
            radius: geometry.radius,
            factor,
            is_evident: false,
            change,
        })
    };
    let mut trials = vec![trial(geometry, units, 1.0, String::new())?];
    let [source, target] =
        [Scale::of(&files[0].in_units(units[0]))?, Scale::of(&files[1].in_units(units[1]))?];

    let rescaled = rescaled(geometry, target);
    if let Some(suited) = rescaled {
        trials.push(trial(
            suited,
            units,
            1.0,
            format!("with data.radius = {}, which suits the target", short(suited.radius)),
        )?);
    }
    let suited = rescaled.unwrap_or(geometry);
    let metres = stated.map(Option::unwrap_or_default);
    if metres != units {
        trials.push(trial(geometry, metres, 1.0, "with the scan that states no units in metres".into())?);
    }
    // A scan that was moved has left its sensor behind.
    for index in (0..trials.len()).filter(|_| geometry.sensor.is_none()) {
        let Trial { scans, radius, factor, change, .. } = &trials[index];
        trials.push(Trial {
            scans: scans.each_ref().map(|scan| scan.unprepared().facing_the_middle()),
            radius: *radius,
            factor: *factor,
            is_evident: false,
            change: format!(
                "{change}{}with each scan's middle as its data.sensor",
                if index > 0 { ", and " } else { "" }
            ),
        });
    }
    let Some((source, target)) = source.zip(target) else { return Ok(trials) };
    for factor in likely_factors(source, target) {
        let change = format!("whether the source fits at {} times its size", short(factor));
        let ratios = [target.size / source.size, target.spacing / source.spacing];
        let is_evident =
            !is_near(factor, 1.0, 2.0) && ratios.into_iter().all(|ratio| is_near(ratio, factor, NEAR_A_UNIT));
        trials.push(Trial { is_evident, ..trial(suited, units, factor, change)? });
    }
    Ok(trials)
}

/// The patches that suit a scan, if those are about three times larger or smaller than the model's. Features are shares of
/// the radius, so a model also serves at another scale.
pub(in crate::tasks) fn rescaled(geometry: Geometry, scale: Option<Scale>) -> Option<Geometry> {
    let radius = VOXELS_IN_RADIUS * scale?.voxel;
    let voxel = geometry.voxel * radius / geometry.radius;
    ((radius / geometry.radius).log2().abs() > 1.5).then_some(Geometry { radius, voxel, ..geometry })
}

/// What the source may have to be multiplied by, going by the scans' sizes and by their spacings.
fn likely_factors(source: Scale, target: Scale) -> Vec<f64> {
    let unit = |ratio| units_apart(ratio, NEAR_A_UNIT).map(|(factor, _)| factor);
    let by_size = target.size / source.size;
    let mut factors = vec![unit(by_size).unwrap_or(by_size)];
    // Scans of one place often differ in density, so spacing counts only if it points to a unit.
    factors.extend(
        unit(target.spacing / source.spacing).filter(|&factor| !is_near(factor, factors[0], MATCHING_RATIO)),
    );
    factors.retain(|&factor| !is_near(factor, 1.0, MATCHING_RATIO));
    factors
}

fn is_near(a: f64, b: f64, factor: f64) -> bool {
    (a / b).ln().abs() < factor.ln()
}

/// The exact factor and the names of the source's and the target's units, if `factor` is `near` that between
/// metres and a common unit.
pub(super) fn units_apart(factor: f64, near: f64) -> Option<(f64, [&'static str; 2])> {
    let ((metres, _), others) = COMMON_UNITS.split_first()?;
    let mut pairs = others
        .iter()
        .flat_map(|&(name, length)| [(length, [name, *metres]), (1.0 / length, [*metres, name])]);
    pairs.find(|(exact, _)| is_near(factor, *exact, near))
}
