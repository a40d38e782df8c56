use std::path::PathBuf;
use std::process::{Child, Command, Output};

use serde_json::Value;

/// One of Cargo's paths. The GPU kit runs the tests on another machine, and sets it there.
macro_rules! cargo_path {
    ($name:literal) => {
        PathBuf::from(std::env::var_os($name).unwrap_or(env!($name).into()))
    };
}

pub const MIB: u64 = 1 << 20;
/// A model and patches that train in milliseconds.
pub const TINY: &str = "--config pointcloud.toml --set model.hidden=16 --set model.grid=3 --set data.points=16 \
                        --set data.radius=0.5 --set data.voxel=0.2 --set train.batch=4 --set train.steps=2";

/// One for each model, on its built-in sample.
pub const MODELS: [&str; 6] = [
    TINY,
    "--config voxel.toml --set data.grid=4 --set train.batch=2",
    "--config lidar.toml --set model.widths=8 --set model.resolutions=4 --set model.hidden=16 --set data.points=64 \
     --set optimizer.warmup_steps=0",
    "--config gan.toml --set model.size=16 --set model.width=4 --set model.latent=5 --set train.batch=4",
    "--config resnet.toml --set model.width=2 --set data.size=40 --set train.batch=4",
    "--config unet.toml --set model.width=3 --set model.levels=2 --set data.size=6",
];

/// Those with boundaries at these sizes.
pub const GRAPHS: [&str; 3] = [MODELS[1], MODELS[2], MODELS[3]];

pub fn in_source(folder: &str) -> PathBuf {
    cargo_path!("CARGO_MANIFEST_DIR").join(folder)
}

/// An empty working directory. Commands are split at spaces.
pub struct Sandbox(tempfile::TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// With an empty folder `spill`. It lies beside the build, because the temporary folder may be a tmpfs.
    pub fn with_spill_folder() -> Self {
        let sandbox = Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        std::fs::create_dir(sandbox.path("spill")).unwrap();
        sandbox
    }

    /// Returns once `child` has logged so many steps in the folder `run`.
    pub fn wait_for_steps(&self, child: &mut Child, steps: usize) {
        let logged = || std::fs::read_to_string(self.path("run/metrics.jsonl")).unwrap_or_default();
        while logged().lines().count() < steps {
            assert!(child.try_wait().unwrap().is_none(), "it ended before step {steps}");
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    pub fn command(&self, line: &str) -> Command {
        let (program, arguments) = match line.strip_prefix("train ") {
            Some(arguments) => (cargo_path!("CARGO_BIN_EXE_train"), arguments),
            None => (cargo_path!("CARGO_BIN_EXE_leanburn"), line),
        };
        let mut command = Command::new(program);
        command.current_dir(&self.0).args(arguments.split_whitespace());
        command
    }

    /// The one JSON object on stdout, and stderr.
    #[track_caller]
    pub fn expect(&self, status: i32, line: &str) -> (Value, String) {
        reply(status, self.command(line).arg("--json").output().unwrap())
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> Value {
        self.expect(0, line).0
    }

    /// Exit status 2, with all of `causes` in the message.
    #[track_caller]
    pub fn refused(&self, line: &str, causes: &[&str]) -> Value {
        let (reply, notes) = self.expect(2, line);
        let message = reply["error"].as_str().unwrap();
        assert!(
            causes.iter().all(|cause| message.contains(cause)) && notes.contains(message),
            "{line}: {message}"
        );
        reply
    }

    /// One key of each line of a run's metrics.
    pub fn metric(&self, run: &str, key: &str) -> Vec<f64> {
        let metrics = self.text(&format!("{run}/metrics.jsonl"));
        metrics
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap()[key].as_f64().unwrap())
            .collect()
    }

    pub fn losses(&self, run: &str) -> Vec<f32> {
        self.metric(run, "loss").iter().map(|&loss| loss as f32).collect()
    }

    /// Writes row-major `values` as NumPy would: `descr` is as in `<f4`, with an `F` after it for Fortran order.
    pub fn save(&self, name: &str, descr: &str, shape: &[usize], values: &[f32]) {
        let (fortran, descr) = (descr.ends_with('F'), descr.trim_end_matches('F'));
        let axes: String = shape.iter().map(|axis| format!("{axis},")).collect();
        let header = format!(
            "{{'descr': '{descr}', 'fortran_order': {}, 'shape': ({axes})}}\n",
            if fortran { "True" } else { "False" }
        );
        let mut bytes =
            [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes()].concat();
        for position in 0..values.len() {
            let value = values[if fortran { row_major(position, shape) } else { position }];
            let mut element = match &descr[1..] {
                "f2" => half::f16::from_f32(value).to_le_bytes().to_vec(),
                "f4" => value.to_le_bytes().to_vec(),
                "f8" => f64::from(value).to_le_bytes().to_vec(),
                whole => (value as i64).to_le_bytes()[..whole[1..].parse().unwrap()].to_vec(),
            };
            if descr.starts_with('>') {
                element.reverse();
            }
            bytes.extend(element);
        }
        self.write(name, bytes);
    }

    /// Puts files that [`save`](Self::save) wrote into an archive, as `numpy.savez` or `savez_compressed` would.
    pub fn zip(&self, name: &str, members: &[&str], is_compressed: bool) {
        let method =
            if is_compressed { zip::CompressionMethod::Deflated } else { zip::CompressionMethod::Stored };
        let mut archive = zip::ZipWriter::new(std::fs::File::create(self.path(name)).unwrap());
        for member in members {
            archive
                .start_file(*member, zip::write::SimpleFileOptions::default().compression_method(method))
                .unwrap();
            std::io::Write::write_all(&mut archive, &self.read(member)).unwrap();
        }
        archive.finish().unwrap();
    }

    /// Read by another implementation than the product's, in row-major order.
    pub fn load<T: npyz::Deserialize + Copy>(&self, name: &str) -> (Vec<usize>, Vec<T>) {
        let bytes = self.read(name);
        let file = npyz::NpyFile::new(&bytes[..]).unwrap();
        let (shape, order) =
            (file.shape().iter().map(|&axis| axis as usize).collect::<Vec<_>>(), file.order());
        let mut values: Vec<T> = file.into_vec().unwrap();
        if order == npyz::Order::Fortran {
            values
                .clone()
                .into_iter()
                .enumerate()
                .for_each(|(position, value)| values[row_major(position, &shape)] = value);
        }
        (shape, values)
    }

    /// The width and height of a PNG, and its RGB pixels.
    pub fn picture(&self, name: &str) -> ([u32; 2], Vec<u8>) {
        let mut reader = png::Decoder::new(std::io::Cursor::new(self.read(name))).read_info().unwrap();
        let mut pixels = vec![0; reader.output_buffer_size().unwrap()];
        let frame = reader.next_frame(&mut pixels).unwrap();
        ([frame.width, frame.height], pixels)
    }
}

#[track_caller]
pub fn reply(status: i32, output: Output) -> (Value, String) {
    let notes = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(status), "{notes}");
    (serde_json::from_slice(&output.stdout).unwrap(), notes)
}

/// The row-major position of what Fortran order stores at `position`.
fn row_major(position: usize, shape: &[usize]) -> usize {
    shape.iter().fold((position, 0), |(rest, found), axis| (rest / axis, found * axis + rest % axis)).1
}

/// Uniform in -1..1, as `noise` in reference/golden.py.
pub fn noise(seed: u64, count: usize) -> Vec<f32> {
    let draw = |index: u64| {
        let bits = (index + (seed << 32)).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((bits ^ (bits >> 31)) >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..count as u64).map(draw).collect()
}

pub fn sample(name: &str) -> Vec<u8> {
    std::fs::read(in_source("data").join(name)).unwrap()
}

/// A binary PLY of a gently curved square, `side` metres wide, whose corner lies at `origin`.
pub fn scan(seed: u64, points: usize, side: f32, origin: [f32; 2]) -> Vec<u8> {
    let properties = "property float x\nproperty float y\nproperty float z\n";
    let mut bytes =
        format!("ply\nformat binary_little_endian 1.0\nelement vertex {points}\n{properties}end_header\n")
            .into_bytes();
    for place in noise(seed, 2 * points).chunks(2) {
        let [x, y] = [place[0], place[1]].map(|axis| (axis + 1.0) * side / 2.0);
        bytes.extend(
            [origin[0] + x, origin[1] + y, (x + y).sin() / 4.0 - 1.0]
                .iter()
                .flat_map(|axis| axis.to_le_bytes()),
        );
    }
    bytes
}

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

/// By the relative L2 distance. A NaN fails.
#[track_caller]
pub fn assert_near(found: &[f32], expected: &[f32], tolerance: f32) {
    let error: f32 = found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2)).sum();
    let error = (error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt();
    assert!(found.len() == expected.len() && error <= tolerance, "off by {error}");
}
