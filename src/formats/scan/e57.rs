//! ASTM E57: stations, each with a pose, and with Cartesian or spherical points in its own frame.

use std::fs::File;
use std::path::Path;

use e57::{E57Reader, PointCloud, RecordDataType, RecordName, RecordValue};
use nalgebra::{Isometry3, Point3, Quaternion, UnitQuaternion, Vector3};

use super::columns::picker;
use super::record::{Field, Value, Visitor};
use super::{Facts, Precision, Station, Units, is_usable};
use crate::error::{Error, Result};
use crate::formats::element::Element;
use crate::size::KIB;

pub(super) const SIGNATURE: &[u8] = b"ASTM-E57";
/// The most that a packet of points may hold, by the standard.
const PACKET_BYTES: usize = 64 * KIB;
/// What the parsed XML takes for each of its bytes.
const XML_FACTOR: usize = 12;
const AXES: [&str; 3] = ["x", "y", "z"];

/// `file` has no buffer, since the crate seeks before every page, which would empty one.
pub(super) fn read(path: &Path, file: File, visitor: &mut Visitor) -> Result<Facts> {
    let damaged = |error: e57::Error| Error::file(path, format_args!("{error}; copy or export it again"));
    let mut reader = E57Reader::new(file).map_err(damaged)?;
    let clouds: Vec<_> = reader.pointclouds().into_iter().filter(|cloud| cloud.records > 0).collect();
    let fields = all_fields(&clouds);
    let picker = picker(path, fields.iter().map(|field| field.name.as_str()))?;
    let (mut stations, mut points, mut row) = (Vec::new(), 0, vec![0.0; fields.len()]);
    let (mut precision, mut decoding) = (Precision::default(), 0);

    for (index, cloud) in clouds.iter().enumerate() {
        let layout = Layout::of(cloud, &fields).map_err(|problem| {
            Error::file(path, format_args!("station {} {problem}; export the scan again", index + 1))
        })?;
        Station::add(&mut stations, path, points, layout.pose.translation.vector.into())?;
        let own = layout.precision();
        precision.absolute = precision.absolute.max(own.absolute);
        precision.binary = precision.binary.max(own.binary);
        decoding = decoding.max(layout.decoding_bytes());
        for record in reader.pointcloud_raw(cloud).map_err(damaged)? {
            crate::system::interrupt::check()?;
            layout.fill(&record.map_err(damaged)?, &mut row);
            if let Some(places) = picker.normal() {
                let turned = layout.pose.rotation * Vector3::from(places.map(|place| row[place]));
                places.into_iter().zip(&turned).for_each(|(place, &axis)| row[place] = axis);
            }
            row[fields.len() - 1] = index as f64;
            let point = picker.point(|place| row[place]);
            points += usize::from(is_usable(point.position));
            visitor.visit(point, |values| values.extend(row.iter().copied().map(Value::Real)));
        }
    }
    Ok(Facts {
        stations,
        precision,
        units: Some(Units::METRES),
        has_normals: picker.normal().is_some(),
        reading_bytes: XML_FACTOR * reader.xml().len() + decoding,
        fields,
        ..Facts::default()
    })
}

/// Our name for a field of a record, unless it is part of the position.
fn field_name(name: &RecordName) -> Option<&str> {
    Some(match name {
        RecordName::Intensity => "intensity",
        RecordName::IsIntensityInvalid => "is_intensity_invalid",
        RecordName::ColorRed => "red",
        RecordName::ColorGreen => "green",
        RecordName::ColorBlue => "blue",
        RecordName::IsColorInvalid => "is_color_invalid",
        RecordName::RowIndex => "row",
        RecordName::ColumnIndex => "column",
        RecordName::ReturnCount => "number_of_returns",
        RecordName::ReturnIndex => "return_number",
        RecordName::TimeStamp => "time_stamp",
        RecordName::IsTimeStampInvalid => "is_time_stamp_invalid",
        RecordName::Unknown { name, .. } if !AXES.contains(&name.as_str()) => name.as_str(),
        _ => return None,
    })
}

/// The position, then every field that any station has, then the station's index.
fn all_fields(clouds: &[PointCloud]) -> Vec<Field> {
    let mut fields = Vec::from(AXES.map(|axis| Field::new(axis, Element::F64, 1)));
    for record in clouds.iter().flat_map(|cloud| &cloud.prototype) {
        let Some(name) = field_name(&record.name) else { continue };
        let element = matches!(record.data_type, RecordDataType::Single { .. }).then_some(Element::F32);
        match fields.iter_mut().find(|field| field.name == name) {
            Some(known) => known.element = known.element.and(element),
            None => fields.push(Field { element, ..Field::untyped(name) }),
        }
    }
    fields.push(Field::untyped("station"));
    fields
}

/// The bits that a value of this type takes in a packet.
fn bits(data_type: &RecordDataType) -> usize {
    match *data_type {
        RecordDataType::Single { .. } => 32,
        RecordDataType::Double { .. } => 64,
        RecordDataType::Integer { min, max } | RecordDataType::ScaledInteger { min, max, .. } => {
            (u64::BITS - max.abs_diff(min).leading_zeros()) as usize
        }
    }
}

/// How one station's records become rows of the file's fields.
struct Layout<'a> {
    cloud: &'a PointCloud,
    pose: Isometry3<f64>,
    /// The places in a record of x, y and z, or of the range, the azimuth and the elevation.
    coordinates: [usize; 3],
    is_spherical: bool,
    /// The place of the flag that is not 0 where a ray had no return.
    invalid_state: Option<usize>,
    /// Each other value's place in a record, and its place in a row.
    others: Vec<[usize; 2]>,
    record_bits: usize,
}

impl<'a> Layout<'a> {
    /// The error goes on from "station 7".
    fn of(cloud: &'a PointCloud, fields: &[Field]) -> Result<Self, &'static str> {
        use RecordName::*;
        let place = |name: RecordName| cloud.prototype.iter().position(|record| record.name == name);
        let places = |[a, b, c]: [RecordName; 3]| Some([place(a)?, place(b)?, place(c)?]);
        let cartesian = places([CartesianX, CartesianY, CartesianZ]);
        let coordinates = cartesian
            .or(places([SphericalRange, SphericalAzimuth, SphericalElevation]))
            .ok_or("has neither Cartesian nor spherical coordinates")?;
        let record_bits: usize = cloud.prototype.iter().map(|record| bits(&record.data_type)).sum();
        // The crate would unpack records of no bits without end.
        if record_bits == 0 {
            return Err("declares all its points to be the same");
        }

        let e57::Transform { rotation, translation } = cloud.transform.clone().unwrap_or_default();
        let rotation = Quaternion::new(rotation.w, rotation.x, rotation.y, rotation.z);
        let translation = [translation.x, translation.y, translation.z];
        if !(0.99..1.01).contains(&rotation.norm()) || !is_usable(translation) {
            return Err("has a pose that is no unit quaternion with a finite translation");
        }
        let mut others = Vec::new();
        for (from, record) in cloud.prototype.iter().enumerate() {
            let name = field_name(&record.name);
            others.extend(
                fields.iter().position(|field| Some(field.name.as_str()) == name).map(|to| [from, to]),
            );
        }
        Ok(Self {
            cloud,
            pose: Isometry3::from_parts(translation.into(), UnitQuaternion::from_quaternion(rotation)),
            coordinates,
            is_spherical: cartesian.is_none(),
            invalid_state: place(if cartesian.is_some() {
                CartesianInvalidState
            } else {
                SphericalInvalidState
            }),
            others,
            record_bits,
        })
    }

    /// A field that this station lacks is 0.
    fn fill(&self, record: &[RecordValue], row: &mut [f64]) {
        let prototype = &self.cloud.prototype;
        let value = |place: usize| record[place].to_f64(&prototype[place].data_type).unwrap_or(f64::NAN);
        let own = match self.coordinates.map(value) {
            _ if self.invalid_state.is_some_and(|place| value(place) != 0.0) => [f64::NAN; 3],
            [range, azimuth, elevation] if self.is_spherical => {
                let level = range * elevation.cos();
                [level * azimuth.cos(), level * azimuth.sin(), range * elevation.sin()]
            }
            cartesian => cartesian,
        };
        row.fill(0.0);
        row[..3].copy_from_slice((self.pose * Point3::from(own)).coords.as_slice());
        for &[from, to] in &self.others {
            // E57 counts returns from 0, and LAS from 1.
            row[to] = value(from) + f64::from(prototype[from].name == RecordName::ReturnIndex);
        }
    }

    fn precision(&self) -> Precision {
        let doubles = Precision::of([Element::F64; 3], None);
        match self.cloud.prototype[self.coordinates[0]].data_type {
            RecordDataType::ScaledInteger { scale, .. } => Precision { absolute: scale.abs(), ..doubles },
            RecordDataType::Integer { .. } => Precision { absolute: 1.0, ..doubles },
            // A pose moves floats to map coordinates without loss.
            RecordDataType::Single { .. } if self.pose.translation.vector == Vector3::zeros() => {
                Precision::of([Element::F32; 3], None)
            }
            _ => doubles,
        }
    }

    /// A packet's bytes in three buffers, and its values in queues that grow by doubling.
    fn decoding_bytes(&self) -> usize {
        let records = (8 * PACKET_BYTES / self.record_bits + 1).next_power_of_two();
        3 * PACKET_BYTES + records * self.cloud.prototype.len() * size_of::<RecordValue>()
    }
}

#[cfg(test)]
pub(super) mod tests {
    use e57::{E57Writer, Extension, Record, Transform, Translation};

    use super::*;
    use crate::formats::scan::tests::read;

    const DOUBLE: RecordDataType = RecordDataType::Double { min: None, max: None };

    /// Each station is its fields, its records, its rotation as w, x, y, z, and its translation.
    type Written<'a> = (Vec<(RecordName, RecordDataType)>, &'a [Vec<f64>], [f64; 4], [f64; 3]);

    fn file(stations: Vec<Written>) -> Vec<u8> {
        let mut bytes = std::io::Cursor::new(Vec::new());
        let mut writer = E57Writer::new(&mut bytes, "file").unwrap();
        writer
            .register_extension(Extension::new("nor", "http://www.libe57.org/E57_NOR_surface_normals.txt"))
            .unwrap();
        for (fields, records, [w, x, y, z], shift) in stations {
            let prototype = fields.iter().cloned().map(|(name, data_type)| Record { name, data_type });
            let mut cloud = writer.add_pointcloud("station", prototype.collect()).unwrap();
            let translation = Translation { x: shift[0], y: shift[1], z: shift[2] };
            cloud.set_transform(Some(Transform { rotation: e57::Quaternion { w, x, y, z }, translation }));
            for record in records {
                let value = |(&value, (_, data_type)): (&f64, &(RecordName, RecordDataType))| match data_type
                {
                    RecordDataType::Single { .. } => RecordValue::Single(value as f32),
                    RecordDataType::Double { .. } => RecordValue::Double(value),
                    RecordDataType::Integer { .. } => RecordValue::Integer(value as i64),
                    RecordDataType::ScaledInteger { .. } => RecordValue::ScaledInteger(value as i64),
                };
                cloud.add_point(record.iter().zip(&fields).map(value).collect()).unwrap();
            }
            cloud.finalize().unwrap();
        }
        writer.finalize().unwrap();
        drop(writer);
        bytes.into_inner()
    }

    fn cartesian(data_type: &RecordDataType) -> Vec<(RecordName, RecordDataType)> {
        [RecordName::CartesianX, RecordName::CartesianY, RecordName::CartesianZ]
            .map(|name| (name, data_type.clone()))
            .into()
    }

    pub(in crate::formats::scan) fn plain_file(points: &[[f64; 3]]) -> Vec<u8> {
        let records: Vec<_> = points.iter().map(|point| point.to_vec()).collect();
        file(vec![(cartesian(&DOUBLE), &records, [1.0, 0.0, 0.0, 0.0], [0.0; 3])])
    }

    #[test]
    fn stations_of_any_coordinates_and_fields_are_moved_by_their_poses() {
        use RecordName::*;
        let mut scaled =
            cartesian(&RecordDataType::ScaledInteger { min: -9000, max: 9000, scale: 0.001, offset: 0.0 });
        scaled.push((CartesianInvalidState, RecordDataType::Integer { min: 0, max: 2 }));
        for axis in ["X", "Y", "Z"] {
            scaled.push((
                Unknown { namespace: "nor".into(), name: format!("normal{axis}") },
                RecordDataType::F32,
            ));
        }
        let spherical =
            [SphericalRange, SphericalAzimuth, SphericalElevation, Intensity].map(|name| (name, DOUBLE));
        let (half, quarter) = (0.5f64.sqrt(), std::f64::consts::FRAC_PI_2);
        let first =
            [vec![1000.0, 2000.0, 3000.0, 0.0, 1.0, 0.0, 0.0], vec![5.0, 5.0, 5.0, 1.0, 0.0, 0.0, 0.0]];
        let second = [vec![2.0, quarter, 0.0, 0.25], vec![3.0, 0.0, quarter, 0.5]];
        let stations = vec![
            (scaled, &first[..], [half, 0.0, 0.0, half], [7e5, 45e5, 10.0]),
            (spherical.into(), &second[..], [1.0, 0.0, 0.0, 0.0], [1.0, 1.0, 1.0]),
        ];
        let (points, facts) = read("a.e57", file(stations)).unwrap();

        let found = points.iter().map(|point| point.position).chain([points[0].normal]);
        let expected = [[7e5 - 2.0, 45e5 + 1.0, 13.0], [1.0, 3.0, 1.0], [1.0, 1.0, 4.0], [0.0, 1.0, 0.0]];
        assert_eq!((points.len(), facts.skipped, points[2].attributes.intensity), (3, 1, 0.5));
        for (found, expected) in found.zip(expected) {
            assert!((Vector3::from(found) - Vector3::from(expected)).norm() < 1e-8, "{found:?}");
        }
        let stations: Vec<_> =
            facts.stations.iter().map(|found| (found.first_point, found.position)).collect();
        assert_eq!(stations, [(0, [7e5, 45e5, 10.0]), (1, [1.0; 3])]);
        assert_eq!((facts.has_normals, facts.precision.absolute), (true, 0.001));
    }

    #[test]
    fn a_pose_that_is_none_and_a_flipped_bit_are_refused() {
        let records = [vec![1.0, 2.0, 3.0]];
        let mut flipped = plain_file(&[[1.0, 2.0, 3.0]]);
        flipped[100] ^= 1;
        for (bytes, cause) in [
            (file(vec![(cartesian(&DOUBLE), &records, [0.0; 4], [0.0; 3])]), "station 1 has a pose"),
            (flipped, "checksum"),
        ] {
            let message = read("a.e57", bytes).unwrap_err().to_string();
            assert!(message.contains(cause) && message.contains("a.e57"), "{message}");
        }
    }
}
