use nalgebra::Rotation3;

use super::*;
use crate::random::{Key, Purpose};
use crate::testing::uniform;

const GEOMETRY: Geometry = Geometry {
    points: 64,
    radius: 0.3,
    voxel: 0.03,
    sensor: Some([0.0, 0.0, 2.0]),
    smoothing: 0.0,
    radius_ratio: 1.0,
};
const MAP_ORIGIN: Vector = Vector::new(701_362.56, 4_485_513.72, 312.0);

fn prepare(points: &[Vector], normal: Option<[f64; 3]>, geometry: &Geometry) -> Result<Cloud> {
    let names = ["x", "y", "z", "nx", "ny", "nz"].map(|name| format!("property double {name}\n"));
    let properties = names[..if normal.is_some() { 6 } else { 3 }].concat();
    let header = format!(
        "ply\nformat binary_little_endian 1.0\nelement vertex {}\n{properties}end_header\n",
        points.len()
    );
    let values = points.iter().flat_map(|point| point.iter().chain(normal.iter().flatten()));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        header.bytes().chain(values.flat_map(|value| value.to_le_bytes())).collect::<Vec<_>>(),
    )
    .unwrap();
    let scan = ScanFile::at(file.path());
    Cloud::prepare(&scan, &Survey::of(&scan, geometry.voxel)?, geometry)
}

fn patches(cloud: &Cloud, geometry: &Geometry) -> Vec<[f32; FEATURES]> {
    let mut features = vec![[0.0; FEATURES]; 200 * geometry.points];
    let (mut maker, key) = (PatchMaker::new(cloud, geometry), Key::new(0, Purpose::Keypoints));
    for (index, patch) in features.chunks_mut(geometry.points).enumerate() {
        maker.fill(key, key.with(1), index, patch.as_flattened_mut());
    }
    features
}

fn features(points: &[Vector], geometry: &Geometry) -> Vec<[f32; FEATURES]> {
    patches(&prepare(points, None, geometry).unwrap(), geometry)
}

fn hills() -> Vec<Vector> {
    let height = |x: f64, y: f64| Vector::new(x, y, 0.2 * (4.0 * x).sin() * (3.0 * y).cos());
    uniform(1, 20_000).chunks(2).map(|place| height(place[0].into(), place[1].into())).collect()
}

fn lattice(side: usize, rows: usize, step: f64) -> Vec<Vector> {
    (0..side * rows)
        .map(|index| Vector::new((index % side) as f64, (index / side) as f64, 0.0) * step)
        .collect()
}

#[track_caller]
fn assert_same(found: &[[f32; FEATURES]], expected: &[[f32; FEATURES]]) {
    let pairs = found.as_flattened().iter().zip(expected.as_flattened());
    assert_eq!(pairs.filter(|(a, b)| (*a - *b).abs() < 1e-5).count(), expected.len() * FEATURES);
}

#[test]
fn a_plane_has_right_angles_and_parallel_normals() {
    for pair in features(&lattice(30, 30, 0.05), &GEOMETRY) {
        assert_same(&[pair], &[[0.5, 0.5, 0.0, pair[3]]]);
        assert!((0.16..=1.0).contains(&pair[3]), "the centre is left out, and so is all beyond the radius");
    }
}

#[test]
fn a_sphere_seen_from_inside_has_its_textbook_features() {
    let spiral = |index: usize| {
        let (z, turn) = (1.0 - (index as f64 + 0.5) / 10_000.0, index as f64 * 2.399_963_229_728_653);
        Vector::new(turn.cos(), turn.sin(), 0.0) * (1.0 - z * z).sqrt() + Vector::z() * z
    };
    let geometry = Geometry { voxel: 0.0, sensor: None, ..GEOMETRY };
    for [centre, other, between, distance] in
        features(&(0..20_000).map(spiral).collect::<Vec<_>>(), &geometry)
    {
        let arc = 2.0 * (distance * 0.3 / 2.0).asin() / std::f32::consts::PI;
        let errors = [centre - (0.5 - arc / 2.0), other - (0.5 + arc / 2.0), between - arc];
        assert!(errors.iter().all(|error| error.abs() < 0.01), "{errors:?}");
    }
}

#[test]
fn map_coordinates_give_the_features_of_the_origin() {
    let bent_lattice =
        lattice(60, 60, 0.015).iter().map(|point| point + Vector::z() * (point.x - 0.45).abs()).collect();
    for points in [hills(), bent_lattice, lattice(30, 30, 0.05), lattice(200, 1, 0.03)] {
        let far: Vec<_> = points.iter().map(|point| point + MAP_ORIGIN).collect();
        let moved = Geometry { sensor: Some((MAP_ORIGIN + Vector::z() * 2.0).into()), ..GEOMETRY };
        assert_same(&features(&far, &moved), &features(&points, &GEOMETRY));
    }
}

#[test]
fn features_do_not_turn_with_the_scan() {
    let turn = Rotation3::from_euler_angles(0.4, 1.1, -2.0);
    let still = Geometry { voxel: 0.0, ..GEOMETRY };
    let turned = Geometry { sensor: Some((turn * Vector::z() * 2.0).into()), ..still };
    let points: Vec<_> = hills().iter().map(|point| turn * point).collect();
    assert_same(&features(&points, &turned), &features(&hills(), &still));
}

#[test]
fn degenerate_scans_give_finite_features() {
    let geometry = Geometry { voxel: 0.0, sensor: None, ..GEOMETRY };
    let doubled = [lattice(9, 9, 0.05), lattice(9, 9, 0.05)].concat();
    let line_through_the_sensor = lattice(50, 1, 0.01);
    for (points, normal) in [
        (doubled.clone(), None),
        (doubled.clone(), Some([0.0; 3])),
        (doubled, Some([f64::NAN, 0.0, 1.0])),
        (line_through_the_sensor, None),
        (lattice(5, 1, 1e-30), None),
    ] {
        let cloud = prepare(&points, normal, &geometry).unwrap();
        assert!(cloud.normals.iter().all(|normal| (Vector3::from(*normal).norm() - 1.0).abs() < 1e-6));
        assert!(patches(&cloud, &geometry).as_flattened().iter().all(|value| (0.0..=1.0).contains(value)));
    }
}

#[test]
fn normals_in_the_file_are_used() {
    let cloud = prepare(&lattice(9, 9, 0.05), Some([0.0, -3.0, 0.0]), &GEOMETRY).unwrap();
    assert_eq!(cloud.normals, [[0.0, -1.0, 0.0]; 81]);
}

#[test]
fn strays_are_counted_and_a_radius_that_finds_nothing_is_named() {
    let mut points = [lattice(9, 9, 0.05), lattice(9, 9, 0.05)].concat();
    points.extend([Vector::repeat(40.0), Vector::repeat(-1e9)]);
    let cloud = prepare(&points, None, &GEOMETRY).unwrap();
    assert_eq!((cloud.points(), cloud.strays()), (83, 2));
    let message = prepare(&points, None, &Geometry { radius: 0.04, ..GEOMETRY }).err().unwrap().to_string();
    assert!(message.contains("data.radius = 0.04") && message.contains("0.050"), "{message}");
}

#[test]
fn a_stray_at_the_origin_does_not_bring_the_sensor_there() {
    let mut points: Vec<_> = hills().iter().map(|point| point + MAP_ORIGIN).collect();
    points.insert(0, Vector::zeros());
    let cloud = prepare(&points, None, &Geometry { sensor: None, ..GEOMETRY }).unwrap();
    assert!(cloud.centres.iter().all(|&centre| cloud.normals[centre as usize][2] > 0.0));
}

#[test]
fn normals_turn_towards_the_station_that_saw_their_points() {
    // Two level planes, 10 apart along x. One is seen from 3 above, and the other from 3 below.
    let station = |x: f64, z: f64| {
        let line = |point: &Vector| format!("{} {} {} 0.5\n", point.x, point.y, -z);
        let points: String = lattice(10, 10, 0.1).iter().map(line).collect();
        format!("10\n10\n{x} 0 {z}\n1 0 0\n0 1 0\n0 0 1\n1 0 0 0\n0 1 0 0\n0 0 1 0\n{x} 0 {z} 1\n{points}")
    };
    let file = tempfile::NamedTempFile::with_suffix(".ptx").unwrap();
    std::fs::write(&file, station(0.0, 3.0) + &station(10.0, -3.0)).unwrap();
    let (scan, geometry) = (ScanFile::at(file.path()), Geometry { sensor: None, ..GEOMETRY });
    let cloud = Cloud::prepare(&scan, &Survey::of(&scan, geometry.voxel).unwrap(), &geometry).unwrap();
    assert_eq!(cloud.points(), 200);
    for place in 0..200 {
        assert_eq!(cloud.normal(place).z.round(), if cloud.position(place).x < 5.0 { 1.0 } else { -1.0 });
    }
}

#[test]
fn a_scan_blocks_anothers_view_only_where_it_lies_in_front_of_it() {
    // A floor that its sensor sees from 2 above, and the same floor with a quarter of it raised or sunk.
    let floor: Vec<_> =
        lattice(80, 80, 0.01).iter().map(|point| point - Vector::new(0.4, 0.4, 0.0)).collect();
    let geometry = Geometry { voxel: 0.0, ..GEOMETRY };
    let target = prepare(&floor, None, &geometry).unwrap();
    let blocking = |height: f64| {
        let step = |point: &Vector| point + Vector::z() * height * f64::from(point.x > 0.0 && point.y > 0.0);
        let source = prepare(&floor.iter().map(step).collect::<Vec<_>>(), None, &geometry).unwrap();
        sight::blocking([&source, &target], &align::Pose::identity(), 0.1)
    };
    assert_eq!(blocking(0.05), 0.0);
    assert!([0.2, -0.2].map(blocking).iter().all(|share| (0.12..0.3).contains(share)));
}
