//! The shape of the surface around each point of a block: thin and smooth for a roof or the ground, thick for a tree.

use nalgebra::{Matrix3, Vector3};

use super::SQUARE;

/// The radii of the balls around a point, in cells.
const RADII: [f32; 2] = [1.0, 2.0];
/// For each ball: the thickness of the plane through its points, how level that is, the point's height above it, and
/// the ball's share of the points in its column.
pub(crate) const SHAPE_VALUES: usize = 4 * RADII.len();
const SIDE: usize = SQUARE as usize;
const REACH: usize = RADII[RADII.len() - 1] as usize;
/// Of a row of neighbouring cells, so that a block whose points lie on top of each other takes no longer.
const MAX_NEIGHBOURS: usize = 48;
/// In cells of a dense tile. Lengths are given as the logarithm of their multiple of this.
const FINEST: f32 = 0.02;

/// A point of a block, in cells: along the block's two level axes from 0 to [`SQUARE`], then up.
pub(crate) type Position = [f32; 3];

/// The points of a block, sorted by cell.
pub(crate) struct Shapes {
    positions: Vec<Position>,
    /// Where each cell's points start, row by row, and where the last one's end.
    starts: Vec<u32>,
}

/// Sums over the offsets of the points in a ball.
#[derive(Clone, Copy, Default)]
struct Moments {
    count: f32,
    sum: Vector3<f32>,
    products: Matrix3<f32>,
    /// The points at any height within the radius.
    column: f32,
}

fn cell_of(position: &Position) -> [usize; 2] {
    [0, 1].map(|axis| (position[axis] as usize).min(SIDE - 1))
}

impl Shapes {
    pub(crate) fn bytes(points: usize) -> usize {
        points * size_of::<Position>() + 2 * (SIDE * SIDE + 1) * size_of::<u32>()
    }

    pub(crate) fn new(points: impl Iterator<Item = Position> + Clone) -> Self {
        let index = |position: &Position| cell_of(position)[0] * SIDE + cell_of(position)[1];
        let mut starts = vec![0; SIDE * SIDE + 1];
        points.clone().for_each(|position| starts[index(&position) + 1] += 1);
        (0..SIDE * SIDE).for_each(|cell| starts[cell + 1] += starts[cell]);
        let (mut positions, mut next) = (vec![[0.0; 3]; starts[SIDE * SIDE] as usize], starts.clone());
        for position in points {
            positions[next[index(&position)] as usize] = position;
            next[index(&position)] += 1;
        }
        Self { positions, starts }
    }

    /// Writes the [`SHAPE_VALUES`] of a point, in a tile of this `growth`.
    pub(crate) fn describe(&self, position: Position, growth: f32, values: &mut [f32]) {
        let around = |at: usize| at.saturating_sub(REACH)..(at + REACH + 1).min(SIDE);
        let ([rows, columns], mut balls) =
            (cell_of(&position).map(around), [Moments::default(); RADII.len()]);
        for row in rows {
            let [first, end] =
                [columns.start, columns.end].map(|column| self.starts[row * SIDE + column] as usize);
            for &other in self.positions[first..end].iter().step_by((end - first) / MAX_NEIGHBOURS + 1) {
                let offset = Vector3::from(other) - Vector3::from(position);
                let (level, products) = (offset.xy().norm_squared(), offset * offset.transpose());
                // Without a branch, since none could be predicted.
                for (ball, radius) in balls.iter_mut().zip(RADII) {
                    let weight = f32::from(level + offset.z * offset.z < radius * radius);
                    ball.column += f32::from(level < radius * radius);
                    ball.count += weight;
                    ball.sum += offset * weight;
                    ball.products += products * weight;
                }
            }
        }
        for (ball, values) in balls.iter().zip(values.chunks_exact_mut(4)) {
            values.copy_from_slice(&ball.values(growth));
        }
    }
}

impl Moments {
    fn values(&self, growth: f32) -> [f32; 4] {
        let mean = self.sum / self.count.max(1.0);
        let covariance = self.products / self.count.max(1.0) - mean * mean.transpose();
        let normal = normal_projector(covariance + Matrix3::identity() * 1e-5);
        let length = |cells: f32| (cells.abs() * growth / FINEST).ln_1p().copysign(cells) / 2.0;
        let above = -(normal * mean).z / normal.m33.max(0.05).sqrt();
        let thickness = normal.dot(&covariance).max(0.0).sqrt();
        [length(thickness), normal.m33, length(above), self.count / self.column.max(1.0)]
    }
}

/// Nearly `n nᵀ`, where `n` is the direction of least variance. That is the leading eigenvector of the adjugate, so a
/// power of the adjugate gives it, and varies smoothly where no direction is least.
fn normal_projector(covariance: Matrix3<f32>) -> Matrix3<f32> {
    let unit = |matrix: Matrix3<f32>| matrix / matrix.trace().max(f32::MIN_POSITIVE);
    let scaled = unit(covariance);
    let adjugate = unit(Matrix3::from_columns(
        &[(1, 2), (2, 0), (0, 1)].map(|(a, b)| scaled.column(a).cross(&scaled.column(b))),
    ));
    let squared = unit(adjugate * adjugate);
    unit(squared * squared)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::uniform;

    fn values_in_the_middle(height: impl Fn(&[f32]) -> f32) -> [f32; SHAPE_VALUES] {
        let (draws, mut values) = (uniform(0, 3 * 4096), [0.0; SHAPE_VALUES]);
        let points =
            draws.chunks(3).map(|draws| [16.0 + 15.0 * draws[0], 16.0 + 15.0 * draws[1], height(draws)]);
        Shapes::new(points).describe([16.0, 16.0, 0.0], 1.0, &mut values);
        values
    }

    #[test]
    fn a_slope_is_thin_with_its_own_tilt_and_a_crown_is_thick() {
        let [.., thickness, level, above, _] = values_in_the_middle(|draws| 0.75 * 15.0 * draws[0]);
        assert!(thickness < 0.1 && (level - 0.64).abs() < 0.01 && above.abs() < 0.01);
        let [.., above, share] = values_in_the_middle(|_| -0.1);
        assert!((above - 6f32.ln() / 2.0).abs() < 0.01 && share > 0.95);
        let [.., thickness, _, _, share] = values_in_the_middle(|draws| 4.0 * draws[2]);
        assert!(thickness > 1.5 && share < 0.5);
    }

    #[test]
    fn a_lone_point_and_a_line_have_finite_values() {
        for count in [0, 1, 2, 5000] {
            let mut values = [f32::NAN; SHAPE_VALUES];
            Shapes::new((0..count).map(|index| [32.0, 0.0, index as f32 * 0.5])).describe(
                [32.0, 0.0, 0.0],
                6.0,
                &mut values,
            );
            assert!(values.iter().all(|value| value.is_finite()), "{values:?} for {count}");
        }
    }
}
