use std::path::{Path, PathBuf};

use super::Settings;

fn from(text: &str, assignments: &[&str]) -> Settings {
    let mut settings = Settings::from_text(Path::new("run.toml"), text).unwrap();
    assignments.iter().for_each(|assignment| settings.set(assignment).unwrap());
    settings
}

#[test]
fn the_command_line_beats_the_file_and_needs_no_quotes() {
    let assignments =
        ["train.steps=1e3", "train.out=007", "data.path=[a.ply, b c.ply]", "data.sensor=1,2,.5", "lr=.5"];
    let mut settings = from("[train]\nsteps = 5\nbatch = 2", &assignments);
    assert_eq!(settings.count("train.steps", 1..=9999).unwrap(), Some(1000));
    assert_eq!(settings.count("train.batch", 1..=9999).unwrap(), Some(2));
    assert_eq!(settings.path("train.out").unwrap(), Some("007".into()));
    assert_eq!(settings.paths("data.path").unwrap(), Some(["a.ply", "b c.ply"].map(PathBuf::from).to_vec()));
    assert_eq!(settings.number("lr", "a rate", |_| true).unwrap(), Some(0.5));
    settings.set("data.sensor=1,2,0.5").unwrap();
    assert_eq!(settings.numbers("data.sensor", "a place", |_| true).unwrap(), Some([1.0, 2.0, 0.5]));
    settings.finish().unwrap();
}

#[test]
fn an_unknown_key_shows_its_line_and_a_near_key_or_else_all() {
    for (text, line, nearest) in [
        ("[train]\n\nstpes = 5", "line 3: stpes = 5", "train.steps"),
        ("[trian]\nbatch = 5", "line 2: batch = 5", "train.batch"),
        ("steps = 5", "line 1: steps = 5", "train.steps"),
        ("[train]\nseed = 5", "line 2: seed = 5", "is seed"),
        ("[train]\nlength = 5", "line 2: length = 5", "[train] of this model has the keys batch, steps"),
        ("[fit]\nlength = 5", "line 2: length = 5", "the top level has seed, train"),
    ] {
        let mut settings = from(text, &[]);
        for key in ["seed", "train.steps", "train.batch"] {
            assert_eq!(settings.count(key, 0..=9).unwrap(), None);
        }
        let message = settings.finish().unwrap_err().to_string();
        assert!(message.contains(line) && message.contains(nearest), "{message}");
    }
}

#[test]
fn a_wrong_value_says_what_was_expected_and_found() {
    for (value, found) in
        [("\"ten\"", "string \"ten\""), ("-1", "integer -1"), ("1.5", "float 1.5"), ("nan", "float nan")]
    {
        let message = from(&format!("steps = {value}"), &[]).count("steps", 1..=9).unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("steps: expected a whole number from 1 to 9, found the {found}")),
            "{message}"
        );
    }
}

#[test]
fn files_from_other_systems_read_the_same() {
    let text = "\u{feff}# größe\r\n[train]\r\nsteps\u{a0}= 7\r\n";
    let wide = |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    for bytes in [text.into(), text.replace('\n', "").into(), wide(u16::to_le_bytes), wide(u16::to_be_bytes)]
    {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        assert_eq!(Settings::from_file(file.path()).unwrap().count("train.steps", 1..=9).unwrap(), Some(7));
    }
}
