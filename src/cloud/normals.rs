//! Unit normals, also where a neighbourhood defines none.

use nalgebra::Matrix3;

use super::Vector;

/// Decides where the geometry does not. It lies along no axis or diagonal.
const TIE_BREAKER: Vector = Vector::new(0.267, 0.535, 0.802);
/// Below this ratio, a spread or an angle is rounding noise.
const NOISE: f64 = 1e-5;

/// A normal from the file, unless it is zero or not finite.
pub(super) fn given(normal: [f32; 3]) -> Option<Vector> {
    let normal = Vector::from(normal.map(f64::from));
    normal.try_normalize(1e-12).filter(|_| normal.norm().is_finite())
}

/// The direction in which `neighbours` spread least, turned towards `sensor`.
pub(super) fn estimate(
    position: Vector,
    neighbours: impl ExactSizeIterator<Item = Vector> + Clone,
    sensor: Vector,
) -> Vector {
    let offsets = neighbours.map(|neighbour| neighbour - position);
    let mean = offsets.clone().sum::<Vector>() / offsets.len() as f64;
    let scatter: Matrix3<f64> = offsets.map(|offset| (offset - mean) * (offset - mean).transpose()).sum();
    let view = (sensor - position).try_normalize(0.0).unwrap_or(TIE_BREAKER.normalize());

    let eigen = scatter.symmetric_eigen();
    let (least, most) = (eigen.eigenvalues.imin(), eigen.eigenvalues.imax());
    let (widest, others) = (eigen.eigenvalues[most], eigen.eigenvalues.sum() - eigen.eigenvalues[most]);
    if others > NOISE * NOISE * widest {
        let normal: Vector = eigen.eigenvectors.column(least).into();
        let facing =
            if normal.dot(&view).abs() > NOISE { normal.dot(&view) } else { normal.dot(&TIE_BREAKER) };
        return normal * facing.signum();
    }
    // A line or a single point: of all its normals, take the one that faces the sensor most.
    let line: Vector = if widest > 0.0 { eigen.eigenvectors.column(most).into() } else { Vector::zeros() };
    let across = |direction: Vector| (direction - line * line.dot(&direction)).try_normalize(NOISE);
    [view, TIE_BREAKER, Vector::x()].into_iter().find_map(across).unwrap_or(view)
}
