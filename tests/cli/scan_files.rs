//! One labelled scene, written in every format of scans by that format's description.

use std::io::Cursor;

use crate::support::noise;

pub const SURVEY_FOOT: f64 = 1200.0 / 3937.0;
/// One name for each reader, and for each of its encodings.
pub const NAMES: [&str; 19] = [
    "text.ply",
    "binary.ply",
    "text.pcd",
    "binary.pcd",
    "compressed.pcd",
    "1.las",
    "3.laz",
    "5.laz",
    "6.laz",
    "10.laz",
    "a.csv",
    "a.xyz",
    "a.pts",
    "a.npy",
    "a.bin",
    "a.off",
    "a.obj",
    "a.e57",
    "a.ptx",
];

#[derive(Clone, Copy)]
pub struct Point {
    pub position: [f64; 3],
    pub class: u8,
    pub is_withheld: bool,
}

/// A fresh sample of one bumpy square around the origin, 2 below it. Hollows are of class 2, and the rest of 6.
pub fn relief(seed: u64, points: usize, side: f64) -> Vec<Point> {
    let bumps = noise(77, 4 * 45);
    let point = |place: &[f32]| {
        let bump = |bump: &[f32]| {
            let squared = (place[0] - bump[0]).powi(2) + (place[1] - bump[1]).powi(2);
            0.08 * bump[2] * (-0.5 * squared / (0.11 + 0.05 * bump[3]).powi(2)).exp()
        };
        let height: f32 = bumps.chunks(4).map(bump).sum();
        let [x, y, z] = [place[0] / 2.0, place[1] / 2.0, height].map(|axis| f64::from(axis) * side);
        Point { position: [x, y, z - 2.0], class: if height < 0.0 { 2 } else { 6 }, is_withheld: false }
    };
    noise(seed, 2 * points).chunks(2).map(point).collect()
}

pub fn scaled(points: &[Point], factors: [f64; 3]) -> Vec<Point> {
    let scale = |point: &Point| Point {
        position: [0, 1, 2].map(|axis| point.position[axis] * factors[axis]),
        ..*point
    };
    points.iter().map(scale).collect()
}

/// Whether the file of that name holds the points' classes.
pub fn has_classes(name: &str) -> bool {
    ["ply", "pcd", "las", "laz", "csv"].iter().any(|ending| name.ends_with(ending))
}

/// `name` is one of [`NAMES`].
pub fn encode(name: &str, points: &[Point]) -> Vec<u8> {
    let count = points.len();
    let lines = |line: fn([f64; 3], u8) -> String| -> Vec<u8> {
        points.iter().flat_map(|point| (line(point.position, point.class) + "\n").into_bytes()).collect()
    };
    let (plain, labelled) = (
        |[x, y, z]: [f64; 3], _| format!("{x} {y} {z}"),
        |[x, y, z]: [f64; 3], class| format!("{x} {y} {z} {class}"),
    );
    let value = |point: &Point, column: usize| {
        (*point.position.get(column).unwrap_or(&point.class.into()) as f32).to_le_bytes()
    };
    let rows = || points.iter().flat_map(|point| (0..4).flat_map(|column| value(point, column))).collect();
    let properties = ["x", "y", "z", "label"].map(|name| format!("property float {name}\n")).concat();
    let ply = |format| format!("ply\nformat {format} 1.0\nelement vertex {count}\n{properties}end_header\n");
    let pcd = |data| {
        format!("VERSION 0.7\nFIELDS x y z label\nSIZE 4 4 4 4\nTYPE F F F F\nPOINTS {count}\nDATA {data}\n")
    };
    let (header, body): (String, Vec<u8>) = match name {
        "text.ply" => (ply("ascii"), lines(labelled)),
        "binary.ply" => (ply("binary_little_endian"), rows()),
        "text.pcd" => (pcd("ascii"), lines(labelled)),
        "binary.pcd" => (pcd("binary"), rows()),
        "compressed.pcd" => {
            let columns: Vec<_> =
                (0..4).flat_map(|column| points.iter().flat_map(move |point| value(point, column))).collect();
            let runs: Vec<_> =
                columns.chunks(32).flat_map(|run| [&[run.len() as u8 - 1], run].concat()).collect();
            let sizes = [runs.len(), columns.len()].map(|size| (size as u32).to_le_bytes());
            (pcd("binary_compressed"), [sizes.concat(), runs].concat())
        }
        "a.csv" => ("x,y,z,class\n".into(), lines(|[x, y, z], class| format!("{x},{y},{z},{class}"))),
        "a.xyz" => (String::new(), lines(plain)),
        "a.pts" => (format!("{count}\n"), lines(labelled)),
        "a.npy" => {
            let text = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({count}, 4)}}\n");
            return [b"\x93NUMPY\x01\x00", &[text.len() as u8, 0][..], text.as_bytes(), &rows()].concat();
        }
        "a.bin" => (String::new(), rows()),
        "a.off" => (format!("OFF\n{count} 0 0\n"), lines(plain)),
        "a.obj" => (String::new(), lines(|[x, y, z], _| format!("v {x} {y} {z}"))),
        "a.e57" => return e57(points),
        "a.ptx" => {
            let axes = "0 0 0\n1 0 0\n0 1 0\n0 0 1\n1 0 0 0\n0 1 0 0\n0 0 1 0\n0 0 0 1\n";
            (format!("{count}\n1\n{axes}"), lines(labelled))
        }
        _ => return las(name, points, &[]),
    };
    [header.into_bytes(), body].concat()
}

/// One station of floats, without a pose.
fn e57(points: &[Point]) -> Vec<u8> {
    use e57::{E57Writer, Record, RecordValue};

    let mut bytes = Cursor::new(Vec::new());
    let mut writer = E57Writer::new(&mut bytes, "file").unwrap();
    let prototype = vec![Record::CARTESIAN_X_F32, Record::CARTESIAN_Y_F32, Record::CARTESIAN_Z_F32];
    let mut station = writer.add_pointcloud("station", prototype).unwrap();
    for point in points {
        station.add_point(point.position.map(|axis| RecordValue::Single(axis as f32)).into()).unwrap();
    }
    station.finalize().unwrap();
    writer.finalize().unwrap();
    drop(writer);
    bytes.into_inner()
}

/// LAS 1.4 in the point format that `name` starts with, in steps of 0.0001, with these GeoTIFF `keys`. All
/// fields but the position, the class and the withheld flag are random, which is the most for LAZ to model.
pub fn las(name: &str, points: &[Point], keys: &[[u16; 2]]) -> Vec<u8> {
    let (format, is_compressed) = (name[..name.len() - 4].parse::<u8>().unwrap(), name.ends_with("laz"));
    let len = [20, 28, 26, 34, 57, 63, 30, 36, 38, 59, 67][usize::from(format)];
    let record = |user: &str, id: u16, content: &[u8]| {
        let lengths = [id, content.len() as u16].map(u16::to_le_bytes).concat();
        [format!("\0\0{user:\0<16}").as_bytes(), &lengths, &[0; 32], content].concat()
    };
    let mut directory = vec![1, 1, 0, keys.len() as u16];
    directory.extend(keys.iter().flat_map(|&[key, value]| [key, 0, 1, value]));
    let directory: Vec<_> = directory.into_iter().flat_map(u16::to_le_bytes).collect();
    let mut records =
        Vec::from_iter((!keys.is_empty()).then(|| record("LASF_Projection", 34735, &directory)));
    let compression = laz::LazVlr::from_laz_items(
        laz::LazItemRecordBuilder::default_for_point_format_id(format, 0).unwrap(),
    );
    if is_compressed {
        let mut content = Vec::new();
        compression.write_to(&mut content).unwrap();
        records.push(record("laszip encoded", 22204, &content));
    }

    let mut bytes = [vec![0; 375], records.concat()].concat();
    let start = bytes.len() as u32;
    let mut put = |at: usize, value: &[u8]| bytes[at..at + value.len()].copy_from_slice(value);
    put(0, b"LASF");
    put(24, &[1, 4]);
    put(94, &375u16.to_le_bytes());
    put(96, [start, records.len() as u32].map(u32::to_le_bytes).as_flattened());
    put(104, &[format | u8::from(is_compressed) << 7, len as u8]);
    put(131, [1e-4f64; 3].map(f64::to_le_bytes).as_flattened());
    put(179, &[1e6f64, -1e6].map(f64::to_le_bytes).concat().repeat(3));
    put(247, &(points.len() as u64).to_le_bytes());

    let mut body: Vec<_> =
        noise(5, len * points.len()).iter().map(|draw| (128.0 * (draw + 1.0)) as u8).collect();
    for (point, record) in points.iter().zip(body.chunks_mut(len)) {
        record[..12].copy_from_slice(
            point.position.map(|axis| ((axis * 1e4).round() as i32).to_le_bytes()).as_flattened(),
        );
        match format {
            ..6 => record[15] = point.class | u8::from(point.is_withheld) << 7,
            _ => (record[15], record[16]) = (record[15] & !4 | u8::from(point.is_withheld) << 2, point.class),
        }
    }
    if !is_compressed {
        return [bytes, body].concat();
    }
    let mut output = Cursor::new(bytes);
    output.set_position(start.into());
    laz::compress_buffer(&mut output, &body, compression).unwrap();
    output.into_inner()
}
