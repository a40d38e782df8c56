//! The U-Net through the commands, on NIfTI volumes and on arrays.

use std::io::{Read, Write};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde_json::json;

use crate::support::{Sandbox, assert_near, noise, number};

const SMALL: &str =
    "--config unet.toml --set model.width=4 --set model.levels=2 --set optimizer.warmup_steps=0";
/// Of a NIfTI-1 header, with the four bytes that follow it.
const HEADER: usize = 352;
const SIZES: [[usize; 3]; 3] = [[9, 6, 7], [6, 10, 5], [7, 7, 8]];

/// NIfTI-1 of float32, with uneven spacing and turned axes. `values` have x fastest and the channels slowest.
fn nifti(shape: &[usize], values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; HEADER];
    let mut put = |place: usize, field: Vec<u8>| bytes[place..place + field.len()].copy_from_slice(&field);
    let shorts = |values: &[usize]| values.iter().flat_map(|&value| (value as i16).to_le_bytes()).collect();
    let floats = |values: &[f32]| values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
    put(0, 348i32.to_le_bytes().into());
    put(40, shorts(&[&[shape.len()], shape].concat()));
    put(70, shorts(&[16, 32]));
    put(76, floats(&[-1.0, 0.5, 2.0, 3.0]));
    put(108, floats(&[HEADER as f32]));
    put(252, shorts(&[1, 2]));
    put(256, floats(&[0.5, 0.5, -0.5, 4.0, 5.0, 6.0]));
    put(280, floats(&[0.0, -2.0, 0.0, 4.0, 0.0, 0.0, 3.0, 5.0, 0.5, 0.0, 0.0, 6.0]));
    put(344, b"n+1\0".into());
    [bytes, floats(values)].concat()
}

fn zipped(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Random labels from 0 to 2, and an image whose voxels show them on a scale of its own.
fn case(seed: u64, size: [usize; 3]) -> [Vec<f32>; 2] {
    let labels: Vec<_> =
        noise(seed, size.iter().product()).iter().map(|draw| (1.5 * (draw + 1.0)).floor()).collect();
    [labels.iter().map(|label| 500.0 + (10 + 90 * seed) as f32 * label).collect(), labels]
}

/// A case of each size in `folder`, named by its number.
pub fn write_cases(sandbox: &Sandbox, folder: &str, sizes: &[[usize; 3]]) {
    for (index, &size) in sizes.iter().enumerate() {
        let [image, labels] = case(index as u64, size).map(|values| nifti(&size, &values));
        sandbox.write(&format!("{folder}/images/{index}.nii.gz"), zipped(&image));
        sandbox.write(&format!("{folder}/labels/{index}.nii"), labels);
    }
}

fn with_cases() -> Sandbox {
    let sandbox = Sandbox::new();
    write_cases(&sandbox, "set", &SIZES);
    sandbox
}

/// From x fastest, as in a file, to z fastest, as in NumPy.
fn row_major(values: &[f32], [x, y, z]: [usize; 3]) -> Vec<f32> {
    (0..values.len()).map(|place| values[(place % z * y + place / z % y) * x + place / z / y]).collect()
}

#[test]
fn the_preset_learns_the_built_in_volumes() {
    let sandbox = Sandbox::new();
    let report = sandbox.run("train --config unet.toml --set model.width=8 --set train.steps=60");
    assert!(number(&report["eval_dice"]) > 0.7, "{report}");
    assert!(sandbox.picture("runs/unet/predictions.png").1.iter().any(|&value| value < 255));
}

#[test]
fn segment_labels_each_voxel_in_its_place_under_the_volumes_header() {
    let sandbox = with_cases();
    sandbox.run(&format!("train {SMALL} --set data.path=set --set train.steps=150 --set train.out=run"));
    // The labels are random, so only a third would be right if they were shifted or turned.
    let [image, labels] = case(0, SIZES[0]);
    let volume = nifti(&SIZES[0], &image);
    sandbox.write("new.nii", &volume);
    let report = sandbox.run("segment run new.nii --out out.nii --png out.png");
    let written = sandbox.read("out.nii");
    // The shape, the spacing, and the qform with the sform.
    for field in [40..48, 76..108, 252..328] {
        assert_eq!(written[field.clone()], volume[field]);
    }
    let found = &written[HEADER..];
    let right = found.iter().zip(&labels).filter(|(found, label)| f32::from(**found) == **label).count();
    assert!(found.len() == labels.len() && right > found.len() * 95 / 100, "{right} are right");
    assert_eq!(report["classes"]["2"], found.iter().filter(|&&label| label == 2).count());
    assert!(sandbox.picture("out.png").1.iter().any(|&value| value < 255));

    sandbox.run("segment run new.nii --out slabs.nii.gz --set memory.chunk=2");
    let mut unzipped = Vec::new();
    GzDecoder::new(&sandbox.read("slabs.nii.gz")[..]).read_to_end(&mut unzipped).unwrap();
    assert!(unzipped == written);

    sandbox.write("larger.nii", nifti(&[13, 5, 11], &noise(0, 715)));
    assert_eq!(sandbox.run("segment run larger.nii --out larger-out.nii")["voxels"], 715);

    sandbox.write("two.nii", nifti(&[2, 2, 2, 2], &noise(0, 16)));
    assert_eq!(
        sandbox.run("info two.nii")["arrays"],
        json!([{ "name": "two", "shape": [2, 2, 2, 2], "type": "f32", "bytes": 64 }])
    );
    sandbox.refused("segment run two.nii --out x.nii", &["two.nii", "2 channels"]);
    sandbox.refused("segment run new.nii --out x.ply", &["x.ply", ".nii.gz"]);
    sandbox.refused("segment run new.nii --out new.nii", &["also an input"]);
    assert!(!sandbox.path("x.nii").exists());
}

#[test]
fn evaluate_gives_the_mean_dice_of_what_segment_writes() {
    let sandbox = with_cases();
    sandbox.run(&format!("train {SMALL} --set data.path=set --set train.steps=20 --set train.out=run"));
    let mut dice = [0.0; 3];
    for (index, size) in SIZES.into_iter().enumerate() {
        sandbox.run(&format!("segment run set/images/{index}.nii.gz --out {index}.nii"));
        let (written, [_, labels]) = (sandbox.read(&format!("{index}.nii")), case(index as u64, size));
        for (class, dice) in (0..).zip(&mut dice) {
            let (mut both, mut either) = (0.0, 0.0);
            for (&found, &label) in written[HEADER..].iter().zip(&labels) {
                both += f32::from(found == class && label as u8 == class);
                either += f32::from(found == class) + f32::from(label as u8 == class);
            }
            *dice += 2.0 * both / either / SIZES.len() as f32;
        }
    }
    assert!(dice.iter().all(|dice| (0.01..0.99).contains(dice)), "{dice:?}");
    let report = sandbox.run("evaluate run --data set");
    assert_near(&["0", "1", "2"].map(|class| number(&report["dice"][class]) as f32), &dice, 1e-5);
    assert_near(&[number(&report["mean_dice"]) as f32], &[(dice[1] + dice[2]) / 2.0], 1e-5);
}

#[test]
fn channels_in_one_file_in_several_and_in_arrays_give_the_same_run() {
    let (sandbox, size) = (Sandbox::new(), [6, 4, 8]);
    let (channels, [_, labels]) = ([noise(1, 192), noise(2, 192)], case(0, size));
    sandbox.write("one/images/a.nii", nifti(&[6, 4, 8, 2], &channels.concat()));
    for (index, channel) in channels.iter().enumerate() {
        sandbox.write(&format!("several/imagesTr/a_000{index}.nii"), nifti(&size, channel));
    }
    for name in ["one/labels/a.nii", "several/labelsTr/a.nii"] {
        sandbox.write(name, nifti(&size, &labels));
    }
    sandbox.save("input.npy", "<f4", &[1, 2, 6, 4, 8], &channels.map(|own| row_major(&own, size)).concat());
    sandbox.save("target.npy", "<u1", &[1, 6, 4, 8], &row_major(&labels, size));
    sandbox.zip("set.npz", &["input.npy", "target.npy"], false);
    let [one, several, arrays] = ["one", "several", "set.npz"].map(|data| {
        sandbox.run(&format!(
            "train {SMALL} --set data.path={data} --set data.standardize=false --set train.steps=3 \
             --set train.out=run-{data}"
        ));
        sandbox.losses(&format!("run-{data}"))
    });
    assert!(one == several && one == arrays, "{one:?}, {several:?}, {arrays:?}");
    sandbox.run("segment run-one one/images/a.nii --out one.nii");
    sandbox.run("segment run-one several/imagesTr/a_0000.nii --out several.nii");
    assert!(sandbox.read("one.nii")[HEADER..] == sandbox.read("several.nii")[HEADER..]);
}

#[test]
fn crops_are_the_same_after_a_resume_and_in_slabs() {
    let sandbox = with_cases();
    let train = format!("train {SMALL} --set data.path=set --set data.size=[8,6,6] --set train.steps=5");
    sandbox.run(&format!("{train} --set train.out=whole"));
    sandbox.run(&format!("{train} --set train.out=parts --stop-after 3"));
    sandbox.run("train --resume parts");
    assert!(sandbox.read("whole/model.safetensors") == sandbox.read("parts/model.safetensors"));
    sandbox.run(&format!("{train} --set train.out=slabs --set memory.chunk=2 --stop-after 1"));
    assert_near(&sandbox.losses("slabs"), &sandbox.losses("whole")[..1], 1e-5);
}

#[test]
fn an_array_without_a_target_is_its_own() {
    let (sandbox, input) = (Sandbox::new(), noise(0, 3 * 2 * 96));
    sandbox.save("x.npy", "<f4", &[3, 2, 4, 6, 4], &input);
    sandbox.run(&format!(
        "train {SMALL} --set model.loss=l1 --set data.path=x.npy --set train.steps=3 --set train.out=run"
    ));
    sandbox.run("infer run --input x.npy --out y.npy");
    let (shape, output) = sandbox.load::<f32>("y.npy");
    assert_eq!(shape, [3, 2, 4, 6, 4]);
    let error: f32 = output.iter().zip(&input).map(|(output, input)| (output - input).abs()).sum();
    let loss = number(&sandbox.run("evaluate run --data x.npy")["loss"]);
    assert_near(&[loss as f32], &[error / input.len() as f32], 1e-5);
    sandbox.write("a.nii", nifti(&[4, 4, 4, 2], &noise(0, 128)));
    sandbox.refused("segment run a.nii --out b.nii", &["no class for each voxel", "infer"]);
}

#[test]
fn a_faulty_set_is_refused_before_the_run() {
    let ([image, labels], size) = (case(1, SIZES[1]), SIZES[1]);
    let with = |values: &[f32], value: f32| nifti(&size, &[&values[..7], &[value], &values[8..]].concat());
    let whole = zipped(&nifti(&size, &image));
    for (file, bytes, causes) in [
        ("images/9.nii", nifti(&size, &image), &["images/9.nii", "no volume of this name"][..]),
        ("labels/1.nii", nifti(&[10, 6, 5], &labels), &["labels/1.nii", "[10, 6, 5]", "[6, 10, 5]"]),
        ("labels/1.nii", with(&labels, 0.5), &["labels/1.nii", "0.5 at [1, 1, 0]", "whole number"]),
        ("images/1.nii.gz", with(&image, f32::NAN), &["1.nii.gz", "NaN at [1, 1, 0]", "finite"]),
        ("images/1.nii.gz", nifti(&[6, 10, 5, 2], &image.repeat(2)), &["1.nii.gz", "2 channels"]),
        ("images/1.nii.gz", whole[..whole.len() - 20].into(), &["1.nii.gz", "cut off"]),
    ] {
        let sandbox = with_cases();
        sandbox.write(&format!("set/{file}"), bytes);
        sandbox.refused(&format!("train {SMALL} --set data.path=set --set train.out=run"), causes);
        assert!(!sandbox.path("run").exists());
    }
    let sandbox = with_cases();
    for (settings, causes) in [
        ("data.path=set/images", &["set/images", "images/ and labels/"][..]),
        ("data.path=.", &["sets of volumes", "./set"]),
        ("data.path=absent", &["absent", "no such file"]),
        ("data.path=set --set data.size=7", &["data.size", "[7, 7, 7]", "[8, 8, 8]"]),
        ("data.path=set --set model.classes=2", &["labels/", "from 0 to 1"]),
        ("data.path=set --config resnet.toml", &["data.path", "volumes need a model"]),
        ("model.width=9000", &["model.width", "18,000", "model.levels"]),
    ] {
        let config = if settings.contains("--config") { "" } else { SMALL };
        sandbox.refused(&format!("train {config} --set {settings}"), causes);
    }
}
