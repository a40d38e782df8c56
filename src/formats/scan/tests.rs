//! Every reader against files written from its format's description, whole, cut off and damaged.

use proptest::prelude::*;

use super::*;
use crate::formats::element::Element;
use crate::formats::npy;
use crate::random::{Key, Purpose};

pub(super) fn read(name: &str, bytes: impl AsRef<[u8]>) -> Result<(Vec<Point>, Facts)> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), bytes).unwrap();
    let mut points = Vec::new();
    let facts = ScanFile::at(&folder.path().join(name)).inspect(|point| points.push(point))?;
    Ok((points, facts))
}

#[track_caller]
fn positions(name: &str, bytes: impl AsRef<[u8]>) -> Vec<[f64; 3]> {
    read(name, bytes).unwrap().0.iter().map(|point| point.position).collect()
}

fn floats(values: impl IntoIterator<Item = f64>) -> Vec<u8> {
    values.into_iter().flat_map(|value| (value as f32).to_le_bytes()).collect()
}

/// The same points in every format. With each file, whether it says how many it holds.
fn files(points: &[[f64; 3]]) -> Vec<(&'static str, Vec<u8>, bool)> {
    let count = points.len();
    let lines =
        |line: fn([f64; 3]) -> String| points.iter().map(|point| line(*point) + "\n").collect::<String>();
    let rows = |before: &[f64], after: &[f64]| {
        floats(points.iter().flat_map(|point| [before, point, after].concat()))
    };
    let by_column = floats((0..3).flat_map(|axis| points.iter().map(move |point| point[axis])));
    let pcd = |data: &str| {
        format!("# .PCD v0.7\r\nFIELDS _ x y z\nSIZE 1 4 4 4\nTYPE U F F F\nCOUNT 4 1 1 1\nWIDTH {count}\nDATA {data}\r\n").into_bytes()
    };
    let packed: Vec<_> =
        by_column.chunks(32).flat_map(|run| [&[run.len() as u8 - 1], run].concat()).collect();
    let sizes = [packed.len(), by_column.len()].map(|size| (size as u32).to_le_bytes()).concat();
    let records = format!(
        "{{'descr': [('id', '<f4'), ('x', '<f4'), ('y', '<f4'), ('z', '<f4')], 'fortran_order': False, 'shape': ({count},)}}\n"
    );
    let ply = |format: &str| {
        format!(
            "ply\r\nformat {format} 1.0\r\nelement vertex {count}\r\nproperty float x\r\nproperty float y\r\nproperty float z\r\nend_header\r\n"
        )
    };
    let plain = lines(|[x, y, z]| format!("{x} {y} {z}"));
    let utf16 = format!(
        "\u{feff}Site 7\n\nName;Z [m];X [m];Y [m]\n{}",
        lines(|[x, y, z]| format!("\"a;b\";{z};{x};{y}").replace('.', ","))
    );
    vec![
        ("a.xyz", plain.clone().into(), false),
        (
            "a.csv",
            format!(",x,y,z,note\n{}", lines(|[x, y, z]| format!("7,{x}, {y},\"{z}\","))).into(),
            false,
        ),
        ("a.txt", utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(), false),
        ("a.pts", format!("{count}\r{}", plain.replace('\n', " -5 1 2 3\r")).into(), true),
        ("a.pcd", [pcd("ascii"), plain.clone().into()].concat(), true),
        ("b.pcd", [pcd("binary"), rows(&[0.0], &[])].concat(), true),
        ("c.pcd", [pcd("binary_compressed"), sizes, packed].concat(), true),
        ("a.npy", [npy::header(Element::F32, &[count, 4], false), rows(&[], &[1.0])].concat(), true),
        ("b.npy", [npy::header(Element::F32, &[count, 3], true), by_column].concat(), true),
        (
            "c.npy",
            [b"\x93NUMPY\x01\x00", &[records.len() as u8, 0][..], records.as_bytes(), &rows(&[1.0], &[])]
                .concat(),
            true,
        ),
        ("a.bin", rows(&[], &[0.5]), false),
        ("a.off", format!("OFF{count} 1 0\n# comment\n{plain}3 0 0 0\n").into(), true),
        (
            "a.obj",
            format!("o mesh\n{}f 1 1 {count}\n", lines(|[x, y, z]| format!("v {x} \\\n {y} {z} 1\nvt 0 0")))
                .into(),
            false,
        ),
        ("a.e57", e57::tests::plain_file(points), true),
        (
            "a.ptx",
            format!(
                "{count}\n1\n0 0 -16\n1 0 0\n0 1 0\n0 0 1\n1 0 0 0\n0 1 0 0\n0 0 1 0\n0 0 -16 1\n{}",
                lines(|[x, y, z]| format!("{x} {y} {} 0.5", z + 16.0))
            )
            .into(),
            true,
        ),
        ("a.ply", (ply("ascii") + &plain).into(), true),
        ("b.ply", [ply("binary_little_endian").into(), rows(&[], &[])].concat(), true),
    ]
}

proptest! {
    #![proptest_config(crate::testing::seeded_cases(24))]

    #[test]
    fn every_format_gives_its_points_and_a_count_shows_a_cut(whole in prop::collection::vec([-99_999..99_999, -999..999, -9..9], 4..40), cut in 0.0..0.6f64) {
        let points: Vec<_> = whole.iter().map(|point| point.map(|axis| f64::from(axis) / 8.0)).collect();
        for (name, bytes, has_count) in files(&points) {
            prop_assert_eq!(&positions(name, &bytes), &points, "{}", name);
            let refusal = read(name, &bytes[..(cut * bytes.len() as f64) as usize]).err();
            prop_assert!(!has_count || refusal.is_some_and(|error| error.to_string().contains(name)), "{}", name);
        }
    }
}

/// Reads `seeds` after random edits, until `is_done`. No result may be a panic, an empty success or a failure
/// that is not the file's.
fn fuzz(seeds: &[(&str, Vec<u8>)], mut is_done: impl FnMut(usize) -> bool) -> usize {
    const TOKENS: [&[u8]; 12] = [
        b"0",
        b"-1",
        b"4294967295",
        b"18446744073709551615",
        b"1e999",
        b"nan",
        b"\n",
        b" ",
        b",",
        b"\"",
        b"\xff\xff\xff\x7f",
        "é".as_bytes(),
    ];
    let folder = tempfile::tempdir().unwrap();
    let run = |round: usize| {
        let (key, (name, seed)) = (Key::new(0, Purpose::Synthetic).with(round), &seeds[round % seeds.len()]);
        let mut bytes = seed.clone();
        for key in (0..=key.below(4)).map(|edit| key.with(edit)) {
            let [at, from] = [0, 1].map(|draw| key.with(draw).below(bytes.len() + 1));
            let end = bytes.len().min(at + key.with(2).below(9));
            let new = match key.below(4) {
                0 => key.bits().to_le_bytes()[..end - at].into(),
                1 => TOKENS[key.with(3).below(TOKENS.len())].into(),
                2 => bytes[from..bytes.len().min(from + key.with(3).below(30))].to_vec(),
                _ => Vec::new(),
            };
            bytes.splice(at..end, new);
        }
        std::fs::write(folder.path().join(name), &bytes).unwrap();
        let found = std::panic::catch_unwind(|| {
            ScanFile::at(&folder.path().join(name))
                .read(|_| ())
                .map(|facts| facts.points)
                .map_err(|error| error.exit_status())
        });
        assert!(matches!(found, Ok(Ok(1..) | Err(2))), "round {round}, {name}: {}", bytes.escape_ascii());
    };
    (0..).take_while(|&round| !is_done(round)).map(run).count()
}

fn seeds() -> Vec<(&'static str, Vec<u8>)> {
    let files = files(&[[1.5, -2.0, 3.25], [0.0, 0.0, 7.0], [1e3, 0.125, -9.0], [4.0, 4.0, 4.0]]).into_iter();
    files.map(|(name, bytes, _)| (name, bytes)).chain(las::tests::seeds()).collect()
}

#[test]
fn damage_is_never_a_panic_or_an_empty_success() {
    assert_eq!(fuzz(&seeds(), |round| round == 10_000), 10_000);
}

#[test]
#[ignore = "ten minutes for the endings in FUZZ, as in FUZZ=xyz,csv"]
fn fuzz_for_ten_minutes() {
    let start = std::time::Instant::now();
    let seeds: Vec<_> =
        seeds().into_iter().filter(|(name, _)| crate::testing::is_fuzzed(&name[2..])).collect();
    println!("{} files", fuzz(&seeds, |_| seeds.is_empty() || start.elapsed().as_secs() >= 600));
}

#[test]
fn tables_are_read_as_they_were_meant() {
    for text in [
        "1234,5 -2 3\n4 5 6,25",
        "//X,Y,Z,R\n1234.5,-2,3,0\nX,Y,Z,R\n,,,\n4,5,6.25,1\n",
        "# columns: x y z\n1.2345D3\t\u{2212}2\t\t3\nNA 0 0\n4 5 6.25\n\x1a",
        "sep=;\nNorthing;Easting;Elevation\nm;m;m\n-2;1.234,5;3\n5;4;6,25\n",
        "\"x\" \"y\" \"z\"\n\"1\" 1234.5 -2 3\n\"2\" 4 5 6.25\n",
        "# columns: x y z\n1234.5 -2 3 7\n4 5 6.25 8\n",
        "# these are x y z\n1234.5\t-2\t3\tlow veg\t\n9\t\t9\ta\tb\n4\t5\t6.25\t\t1\n",
        "%time,field.x,field.y,field.z\n2\n9,1234.5,-2,3\n9,4,5,6.25\n",
        "0\t1\t2\n1234.5\t-2\t3\n4\t5\t6.25\n",
        ",0,1,2\n0,\"1,234.5\",-2,3\n1,4,5,6.25\n",
    ] {
        assert_eq!(positions("a.csv", text), [[1234.5, -2.0, 3.0], [4.0, 5.0, 6.25]], "{text}");
    }
    assert_eq!(positions("a.xyz", "0 1 2\n3 4 5\n"), [[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]]);
}

#[test]
fn a_spreadsheets_error_is_a_counted_gap_and_no_comment() {
    let facts = read("a.csv", "x,y,z,i\nm,m,m,-\n#DIV/0!,2,3,4\n# 1,2,3,4\n1,2,3,4\n").unwrap().1;
    assert_eq!((facts.points, facts.skipped), (1, 1));
}

#[test]
fn what_is_ambiguous_or_promises_too_much_is_refused() {
    let pcd = |rest: &str| format!("FIELDS x y z\nPOINTS 999999999999\nDATA {rest}");
    for (name, text, cause) in [
        ("a.csv", "1;2;3,5\n1.234;2;3\n", "line 2 mixes"),
        ("a.csv", "P1,1,2,3\n", "names every column"),
        ("a.csv", "id,a,b,c\n7,1,2,3\n", "no x, y and z"),
        ("a.csv", "x,y,z\n1,5,2,5,3,5\n", "6 values under 3 names"),
        ("a.xyz", "1 9 9 9\n2 9 9 9\n3 9 9 9\n4 9 9 9\n8 9.5 9 9\n", "counts the points"),
        ("a.txt", "# Point ID X Y Z\n7 1 2 3\n", "4 values under 5 names"),
        ("a.asc", "//X,Y,Z\n400\n1,2,3\n", "after 1 of its 400"),
        ("a.xyz", "1 2 3\n4 5", "may be cut off"),
        ("a.xyz", "1 2 x\n4 5 6\n", "line 1"),
        ("a.pcd", &pcd("binary\n123456789012"), "cut off"),
        ("a.pcd", &pcd("binary_compressed\n\x01\0\0\0\x0c\0\0\0\0"), "cut off"),
        ("a.obj", "v 1 2 3\nf 1 2 3\n", "vertex 3 of 1"),
        ("a.bin", "this is not a scan but some text", "no coordinates"),
        ("a.e57", "ASTM-E57", "header"),
        ("a.stl", "solid", "not a PLY, PCD"),
    ] {
        let message = read(name, text).map(|(points, _)| points).unwrap_err().to_string();
        assert!(message.contains(cause) && message.contains(name), "{text}: {message}");
    }
}

#[test]
fn bare_floats_of_another_layout_are_refused() {
    let rows = (0..400).flat_map(|row| [12.0 + f64::from(row % 7), 23.0, 2.0, 100.0, 150.0, 200.0]);
    assert!(read("a.bin", floats(rows)).unwrap_err().to_string().contains("6 floats a point"));
}

#[test]
fn normals_and_viewpoints_are_used_and_colours_are_not_taken_for_them() {
    let normal = |name, text: &str| {
        let (points, facts) = read(name, text).unwrap();
        facts.has_normals.then(|| points[0].normal)
    };
    let pcd = "FIELDS x y z normal_x normal_y normal_z\nPOINTS 1\nVIEWPOINT 1 2 3 1 0 0 0\nDATA ascii\n1 2 3 0 -1 0\n";
    for (name, text) in [
        ("a.xyz", "1 2 3 0 -1 0\n"),
        ("a.off", "NOFF\n1 0 0\n1 2 3 0 -1 0\n"),
        ("a.obj", "v 1 2 3\nvn 0 -1 0\nf 1//1\n"),
        ("a.pcd", pcd),
    ] {
        assert_eq!(normal(name, text), Some([0.0, -1.0, 0.0]), "{name}");
    }
    assert_eq!(read("a.pcd", pcd).unwrap().1.viewpoint, Some([1.0, 2.0, 3.0]));
    assert_eq!(normal("a.txt", "1 2 3 0 -1 0 12\n"), Some([0.0, -1.0, 0.0]));
    assert_eq!(normal("a.xyzrgb", "1 2 3 1 0 0\n"), None);
    assert_eq!(normal("a.xyz", "1 2 3 0 -1 0\n1 2 3 0.2 0.3 0.1\n"), None);
    assert_eq!(normal("a.obj", "v 1 2 3\nv 1 2 4\nvn 0 1 0\nvn 1 0 0\nf 1//2 2//1\n"), None);
}

#[test]
fn a_viewpoint_at_the_origin_is_none() {
    let vector =
        |prefix: &str| ["x", "y", "z"].map(|axis| format!("property float {prefix}{axis}\n")).concat();
    let (vertex, camera) = (vector(""), vector("view_p"));
    let ply = format!(
        "ply\nformat ascii 1.0\nelement vertex 1\n{vertex}element camera 1\n{camera}end_header\n1 2 3\n0 0 0\n"
    );
    let pcd = "FIELDS x y z\nPOINTS 1\nVIEWPOINT 0 0 0 1 0 0 0\nDATA ascii\n1 2 3\n";
    assert_eq!([read("a.ply", ply), read("a.pcd", pcd)].map(|read| read.unwrap().1.viewpoint), [None; 2]);
}

#[test]
fn an_arrays_points_lie_along_its_long_axis() {
    for (shape, points) in
        [([3, 10], 10), ([10, 3], 10), ([6, 8], 8), ([4, 900], 900), ([3, 6], 3), ([9, 12], 9)]
    {
        let values = floats((0..shape[0] * shape[1]).map(|index| index as f64));
        let found = positions("a.npy", [npy::header(Element::F32, &shape, false), values].concat());
        let step = if points == shape[0] { 1.0 } else { points as f64 };
        assert_eq!((found.len(), found[0]), (points, [0.0, step, 2.0 * step]), "{shape:?}");
    }
}

#[test]
fn records_of_old_arrays_have_their_names_in_latin_1() {
    let text = b"{'descr': [(u'x', '<f4'), ('y', '<f4'), ('z', '<f4'), ('h\xf6he 2L', '<f4')], 'fortran_order': False, 'shape': (1L,)}\n";
    let bytes =
        [b"\x93NUMPY\x01\x00", &[text.len() as u8, 0][..], text, &floats([1.0, 2.0, 3.0, 4.0])].concat();
    let (points, facts) = read("a.npy", bytes).unwrap();
    assert_eq!((points[0].position, facts.fields[3].name.as_str()), ([1.0, 2.0, 3.0], "höhe 2L"));
}

#[test]
fn lzf_copies_overlap_and_reach_across_its_buffer() {
    let packed = [&[2, b'a', b'b', b'c'][..], &[0xe0, 255, 2].repeat(600), &[0x3f, 0xfd]].concat();
    let (mut found, len) = (Vec::new(), 3 + 264 * 600 + 3);
    lzf::unpack(&packed[..], len as u64, &mut found).unwrap();
    assert!(found == b"abc".repeat(len / 3));
    assert!(lzf::unpack(&packed[4..], 9, &mut found).is_err());
}
