//! The GAN through the commands and the library, and the images that it reads.

use burn::tensor::{Device, Tensor, TensorData};
use leanburn::models::Dcgan;
use png::{BitDepth, ColorType};
use serde_json::json;

use crate::support::{Sandbox, assert_near, noise, number};

pub const SMALL: &str =
    "--config gan.toml --set model.size=16 --set model.width=4 --set model.latent=5 --set train.steps=2";
/// Each shows 32 x 16 pixels, red on the left and blue on the right. The last is stored on its side.
const PHOTOS: [&[u8]; 3] = [
    include_bytes!("photos/progressive.jpg"),
    include_bytes!("photos/cmyk.jpg"),
    include_bytes!("photos/turned.jpg"),
];

/// With one pixel's bytes all over the left half, and another's over the right.
pub fn halves(
    [width, height]: [usize; 2],
    colours: ColorType,
    depth: BitDepth,
    [left, right]: [&[u8]; 2],
) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, width as u32, height as u32);
    encoder.set_color(colours);
    encoder.set_depth(depth);
    if colours == ColorType::Indexed {
        encoder.set_palette(&[255, 0, 0, 0, 0, 255][..]);
    }
    encoder
        .write_header()
        .unwrap()
        .write_image_data(&[left.repeat(width / 2), right.repeat(width / 2)].concat().repeat(height))
        .unwrap();
    bytes
}

#[test]
fn summary_has_each_networks_subtotal_and_each_phases_peak() {
    let summary = Sandbox::new().run("summary --config gan.toml");
    let subtotals: Vec<_> = summary["networks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|all| json!([all["name"], all["parameters"]]))
        .collect();
    assert_eq!(subtotals, [json!(["generator", 1_066_880]), json!(["discriminator", 661_248])]);
    assert_eq!(summary["layers"].as_array().unwrap().len(), 11 + 9 + 1);
    let phases = summary["phases"].as_array().unwrap();
    assert!(phases.iter().any(|phase| phase["name"] == "discriminator on fake: backward"));
    assert_eq!(
        phases.iter().map(|phase| number(&phase["peak_bytes"])).fold(0.0, f64::max),
        number(&summary["peak_bytes"])
    );
}

#[test]
fn every_kind_of_image_file_gives_the_pixels_of_the_same_array() {
    let sandbox = Sandbox::new();
    let pixel = |index: usize| if index / 256 == 2 * (index % 16 / 8) { 1.0 } else { -1.0 };
    sandbox.save("one.npy", "<f4", &[1, 3, 16, 16], &(0..768).map(pixel).collect::<Vec<_>>());
    // The first loss does not tell images apart until the discriminator has learnt this one.
    let train = format!("train {SMALL} --set model.channels=3 --set train.batch=1");
    sandbox.run(&format!(
        "{train} --set data.path=one.npy --set train.steps=60 --set optimizer.lr=0.01 --set train.out=run"
    ));
    let loss = |bytes: &[u8]| {
        sandbox.write("image", bytes);
        number(&sandbox.run("evaluate run --data image")["loss"])
    };
    let expected = number(&sandbox.run("evaluate run --data one.npy")["loss"]);
    let (red, blue): (&[u8], &[u8]) = (&[255, 0, 0], &[0, 0, 255]);
    let idx = [
        &[0, 0, 8, 4][..],
        [1u32, 16, 16, 3].map(u32::to_be_bytes).as_flattened(),
        &[red.repeat(8), blue.repeat(8)].concat().repeat(16),
    ]
    .concat();
    for exact in [
        halves([16, 16], ColorType::Rgb, BitDepth::Eight, [red, blue]),
        halves([40, 16], ColorType::Indexed, BitDepth::Eight, [&[0], &[1]]),
        halves(
            [16, 99],
            ColorType::Rgba,
            BitDepth::Sixteen,
            [&[255, 255, 0, 0, 0, 0, 255, 255], &[0, 0, 0, 0, 255, 255, 255, 255]],
        ),
        idx,
    ] {
        assert_eq!(loss(&exact), expected);
    }
    let mirrored = (loss(&halves([16, 16], ColorType::Rgb, BitDepth::Eight, [blue, red])) - expected).abs();
    for photo in PHOTOS {
        assert!(
            (loss(photo) - expected).abs() < 0.02 * mirrored,
            "{} against {expected}; {mirrored}",
            loss(photo)
        );
    }
}

#[test]
fn unreadable_images_are_named_and_counted_and_a_folder_of_them_is_refused() {
    let (sandbox, grey) =
        (Sandbox::new(), halves([50, 30], ColorType::Grayscale, BitDepth::Eight, [&[0], &[200]]));
    sandbox.write("all/good/a.PNG", &grey);
    sandbox.write("all/good/b.png", PHOTOS[0]);
    sandbox.write("all/bad/cut.png", &grey[..grey.len() - 30]);
    sandbox.write("all/bad/cut.jpg", &PHOTOS[2][..PHOTOS[2].len() - 12]);
    sandbox.write("all/bad/text.jpg", "not found");
    sandbox.write("all/bad/cut-idx3-ubyte.gz", &crate::support::sample("fashion-idx3-ubyte.gz")[..9999]);
    sandbox.write("all/runs/old/samples.png", &grey);
    sandbox.write("all/runs/old/metrics.jsonl", "");
    sandbox.write("none/notes.txt", "no images here");
    sandbox.refused(
        &format!("train {SMALL} --set data.path=all/bad"),
        &["none of its 4 image files", "text.jpg"],
    );
    sandbox.refused(&format!("train {SMALL} --set data.path=none"), &["none", "no .png"]);
    sandbox.refused(&format!("train {SMALL} --set model.size=28"), &["28 is not a power of two", "16 or 32"]);
    sandbox.save("bytes.npy", "|u1", &[1, 1, 16, 16], &[255.0; 256]);
    sandbox.refused(&format!("train {SMALL} --set data.path=bytes.npy"), &["bytes.npy", "from -1 to 1"]);
    assert!(!sandbox.path("runs").exists());

    let (report, notes) = sandbox.expect(
        0,
        &format!("train {SMALL} --set data.path=all --set train.epochs=3").replace("--set train.steps=2", ""),
    );
    let expected = ["cut.png", "cut.jpg", "text.jpg", "cut-idx3", "skipped 4 unreadable files of 6"];
    assert!(expected.iter().all(|note| notes.contains(note)), "{notes}");
    assert_eq!((&report["steps"], sandbox.metric("runs/gan", "samples")), (&json!(3), vec![2.0; 3]));
}

#[test]
fn sample_repeats_the_runs_grid_and_infer_gives_the_modules_output() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("train {SMALL} --set train.save_every=1 --set train.steps=3 --set train.out=run"));
    sandbox.run(&format!("train {SMALL} --set train.save_every=1 --set train.out=run --overwrite"));
    assert_eq!(
        (
            sandbox.metric("run", "generator_loss").len(),
            sandbox.path("run/samples").read_dir().unwrap().count()
        ),
        (2, 2)
    );
    sandbox.run("sample run --out same.png");
    sandbox.run("sample run --out more.png --count 10 --seed 1");
    assert!(
        sandbox.read("same.png") == sandbox.read("run/samples.png")
            && sandbox.read("same.png") == sandbox.read("run/samples/step-000002.png")
    );
    assert_eq!(sandbox.picture("more.png").0, [4 * 18 + 2, 3 * 18 + 2]);

    sandbox.save("noise.npy", "<f4", &[3, 5, 1, 1], &noise(0, 15));
    let (device, gan) =
        (Device::flex(), Dcgan::load(sandbox.path("run/model.safetensors"), &Device::flex()).unwrap());
    let images = gan.generate(Tensor::from_data(TensorData::new(noise(0, 15), [3, 5, 1, 1]), &device));
    let logits = gan.discriminate(images.clone());
    for (arguments, out, expected) in [
        ("--input noise.npy", "images.npy", images),
        ("--input images.npy --part discriminator", "logits.npy", logits.clone()),
        ("--input noise.npy --part whole", "logits.npy", logits),
    ] {
        sandbox.run(&format!("infer run {arguments} --out {out}"));
        let (shape, found) = sandbox.load::<f32>(out);
        assert_eq!(shape, expected.dims());
        assert_near(&found, &expected.into_data().try_into_vec().unwrap(), 1e-5);
    }
}
