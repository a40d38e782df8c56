//! A scene's true poses in `gt.log`, and the matrices in `gt.info` that weigh an error of each.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use nalgebra::{Matrix3, Matrix4, Matrix6, Rotation3, Vector6};

use crate::cloud::Vector;
use crate::cloud::align::Pose;
use crate::error::{Error, Result};
use crate::size::{Bytes, MIB};

pub(in crate::tasks) const POSES_FILE: &str = "gt.log";
const INFORMATION_FILE: &str = "gt.info";
const LARGEST_FILE: usize = 16 * MIB;
/// The benchmark's own threshold, in metres.
pub(super) const LARGEST_RMSE: f64 = 0.20;

pub(super) struct TruePair {
    /// The source, then the target.
    pub(super) fragments: [usize; 2],
    pub(super) pose: Pose,
    /// Only of a pair that the benchmark counts: with a `gt.info`, one whose fragments are not consecutive.
    pub(super) information: Option<Matrix6<f64>>,
}

impl TruePair {
    /// Whether the RMSE of the overlap under `found` is within the threshold, as Choi, Zhou and Koltun (2015) estimate it.
    pub(super) fn is_recalled(&self, found: &Pose) -> bool {
        let left = (self.pose.inverse() * found).isometry;
        let turn = left.rotation.imag() * left.rotation.w.signum();
        let error = Vector6::from_iterator(left.translation.vector.iter().chain(&turn).copied());
        self.information
            .is_some_and(|matrix| error.dot(&(matrix * error)) / matrix[(0, 0)] <= LARGEST_RMSE.powi(2))
    }
}

/// From the `gt.log` in `folder`, and from its `gt.info` if it has one.
pub(super) fn read(folder: &Path) -> Result<Vec<TruePair>> {
    let poses = read_entries(&folder.join(POSES_FILE), 4, "a rigid 4x4", rigid_pose)?;
    let mut pairs: Vec<_> =
        poses.into_iter().map(|(fragments, pose)| TruePair { fragments, pose, information: None }).collect();
    let path = folder.join(INFORMATION_FILE);
    if path.exists() {
        let matrix = |values: &[f64]| (values[0] > 0.0).then(|| Matrix6::from_row_slice(values));
        let matrices: HashMap<_, _> = read_entries(&path, 6, "a positive 6x6", matrix)?.into_iter().collect();
        for pair in pairs.iter_mut().filter(|pair| pair.fragments[0].abs_diff(pair.fragments[1]) > 1) {
            let [source, target] = pair.fragments;
            let missing = || {
                Error::file(
                    &path,
                    format_args!(
                        "it lacks the pair {target} {source} of {POSES_FILE}; copy both files again"
                    ),
                )
            };
            pair.information = Some(*matrices.get(&pair.fragments).ok_or_else(missing)?);
        }
    }
    Ok(pairs)
}

fn rigid_pose(values: &[f64]) -> Option<Pose> {
    let matrix = Matrix4::from_row_slice(values);
    let turn: Matrix3<f64> = matrix.fixed_view::<3, 3>(0, 0).into();
    let is_rigid = turn.is_special_orthogonal(1e-2) && matrix.row(3).transpose().xyz() == Vector::zeros();
    is_rigid.then(|| {
        let rotation = Rotation3::from_matrix_eps(&turn, 1e-9, 20, Rotation3::from_matrix_unchecked(turn));
        Pose::from_parts(matrix.column(3).xyz().into(), rotation.into(), 1.0)
    })
}

/// Each entry is the target's number, the source's, their count, and a square matrix of this `side`, which is `what`.
/// Returns the source and the target of each, with what `convert` makes of its matrix.
fn read_entries<T>(
    path: &Path,
    side: usize,
    what: &str,
    convert: impl Fn(&[f64]) -> Option<T>,
) -> Result<Vec<([usize; 2], T)>> {
    let mut text = String::new();
    let read = File::open(path).and_then(|file| file.take(LARGEST_FILE as u64).read_to_string(&mut text));
    if read.map_err(Error::reading(path))? == LARGEST_FILE {
        return Err(Error::file(
            path,
            format_args!("it may be {} at most; split the scene", Bytes(LARGEST_FILE)),
        ));
    }
    let (words, len): (Vec<_>, _) =
        (text.trim_start_matches('\u{feff}').split_whitespace().collect(), 3 + side * side);
    let entry = |words: &[&str]| {
        let values =
            words.get(3..len)?.iter().map(|word| word.parse().ok().filter(|value: &f64| value.is_finite()));
        Some((
            [words[1].parse().ok()?, words[0].parse().ok()?],
            convert(&values.collect::<Option<Vec<_>>>()?)?,
        ))
    };
    let refuse = |index: usize| {
        let problem = format!("entry {} is not `i j n` and {what} matrix, row by row", index + 1);
        Error::file(path, format_args!("{problem}; copy the file again"))
    };
    if words.is_empty() {
        return Err(refuse(0));
    }
    words.chunks(len).enumerate().map(|(index, words)| entry(words).ok_or_else(|| refuse(index))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pose_is_recalled_up_to_the_rmse_that_the_information_gives() {
        // A turn about z by a small angle a has the quaternion a / 2, so this one counts as a shift of 2 a.
        let information = Matrix6::from_diagonal(&Vector6::new(1.0, 1.0, 1.0, 1.0, 1.0, 16.0)) * 5000.0;
        let pose = Pose::new(Vector::new(1.0, 2.0, 3.0), Vector::new(3.0, 0.5, 0.0), 1.0);
        let pair = TruePair { fragments: [2, 0], pose, information: Some(information) };
        let is_recalled = |shift: f64, angle: f64| {
            pair.is_recalled(&(pose * Pose::new(Vector::x() * shift, Vector::z() * angle, 1.0)))
        };
        assert!(is_recalled(0.19, 0.0) && is_recalled(0.0, -0.09));
        assert!(
            !is_recalled(0.21, 0.0)
                && !is_recalled(0.0, 0.11)
                && !is_recalled(0.15, 0.075)
                && !is_recalled(f64::NAN, 0.0)
        );
    }
}
