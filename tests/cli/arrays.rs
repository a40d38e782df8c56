//! `max` and `window-count` against their definitions, in every spelling of an `.npy` file.

use serde_json::json;

use crate::support::{Sandbox, noise};

/// From -3 to 3, so that there are ties and every type holds them.
fn small_numbers(seed: u64, count: usize) -> Vec<f32> {
    noise(seed, count).iter().map(|draw| (draw * 3.0).round()).collect()
}

fn flags(seed: u64, count: usize, density: f32) -> Vec<f32> {
    noise(seed, count).iter().map(|draw| f32::from(draw.abs() < density)).collect()
}

/// The max and its first index over the rows of `stack`, where `selects(row, column)`.
fn max_by_definition(
    stack: &[f32],
    columns: usize,
    selects: impl Fn(usize, usize) -> bool,
) -> (Vec<f32>, Vec<i64>) {
    let of_column = |column| {
        let chosen = (0..stack.len() / columns)
            .filter(|&row| selects(row, column))
            .map(|row| (stack[row * columns + column], row as i64));
        chosen.reduce(|best, new| if new.0 > best.0 { new } else { best }).unwrap_or((f32::NEG_INFINITY, -1))
    };
    (0..columns).map(of_column).unzip()
}

#[test]
fn max_equals_its_definition_for_files_and_stacks_in_any_order_with_any_mask() {
    let sandbox = Sandbox::new();
    for shape in [[2, 3], [181, 199]] {
        let (len, full) = (shape[0] * shape[1], [4, shape[0], shape[1]]);
        let (stack, each, rows) = (small_numbers(0, 4 * len), flags(1, 4 * len, 0.4), [0.0, 1.0, 0.0, 1.0]);
        sandbox.save("c.npy", "<f4", &full, &stack);
        sandbox.save("f.npy", ">f4F", &full, &stack);
        for (map, index) in stack.chunks(len).zip(0..) {
            sandbox.save(&format!("c{index}.npy"), ["<f4", ">i2", "<f2", "|i1"][index], &shape, map);
            sandbox.save(&format!("f{index}.npy"), "<f4F", &shape, map);
        }
        sandbox.save("rows.npy", "|b1", &[4], &rows);
        sandbox.save("column.npy", ">f8", &[4, 1, 1], &rows);
        sandbox.save("each.npy", "<i4F", &full, &each);
        let masks: [(_, &dyn Fn(usize, usize) -> bool); 4] = [
            ("", &|_, _| true),
            ("--mask rows.npy", &|row, _| rows[row] > 0.0),
            ("--mask column.npy", &|row, _| rows[row] > 0.0),
            ("--mask each.npy", &|row, column| each[row * len + column] > 0.0),
        ];
        for (mask, selects) in masks {
            let (max, argmax) = max_by_definition(&stack, len, selects);
            for inputs in [
                "c.npy",
                "f.npy",
                "c0.npy c1.npy c2.npy c3.npy",
                "f0.npy f1.npy f2.npy f3.npy",
                "c0.npy f1.npy c2.npy f3.npy",
            ] {
                assert_eq!(
                    sandbox.run(&format!("max {inputs} {mask} --out max.npy --argmax arg.npy"))["shape"],
                    json!(shape)
                );
                assert!(sandbox.load::<f32>("max.npy") == (shape.into(), max.clone()), "{inputs} {mask}");
                assert!(sandbox.load::<i64>("arg.npy") == (shape.into(), argmax.clone()), "{inputs} {mask}");
            }
        }
    }
}

#[test]
fn max_keeps_types_negatives_and_nan() {
    let sandbox = Sandbox::new();
    sandbox.save("row.npy", "<i2", &[4], &[-3.0, -1.0, 0.0, 0.0]);
    sandbox.save("two.npy", "|b1", &[4], &[1.0, 1.0, 0.0, 0.0]);
    sandbox.run("max row.npy --mask two.npy --out max.npy");
    assert_eq!(sandbox.load::<i16>("max.npy"), (vec![], vec![-1]));
    sandbox.run("max two.npy two.npy --out max.npy");
    assert_eq!(sandbox.load::<bool>("max.npy").1, [true, true, false, false]);

    sandbox.save("none.npy", "<f4", &[4], &[-0.0; 4]);
    assert!(
        sandbox
            .expect(0, "max row.npy --mask none.npy --out max.npy")
            .1
            .contains("selects nothing for 1 output")
    );
    assert_eq!(sandbox.load::<i16>("max.npy").1, [i16::MIN]);

    sandbox.save("nan.npy", "<f8", &[3], &[1.0, f32::NAN, 2.0]);
    sandbox.run("max nan.npy --out max.npy --argmax arg.npy");
    assert!(sandbox.load::<f64>("max.npy").1[0].is_nan() && sandbox.load::<i64>("arg.npy").1 == [1]);

    // Neighbours that f64 cannot tell apart.
    sandbox.save("big.npy", ">i8", &[2], &[]);
    sandbox.write(
        "big.npy",
        [sandbox.read("big.npy"), (i64::MAX - 2).to_be_bytes().into(), (i64::MAX - 1).to_be_bytes().into()]
            .concat(),
    );
    sandbox.run("max big.npy --out max.npy");
    assert_eq!(sandbox.load::<i64>("max.npy").1, [i64::MAX - 1]);
}

fn counts_by_definition(mask: &[f32], [images, channels, height, width]: [usize; 4], ones: bool) -> Vec<i64> {
    let mut counts = Vec::new();
    for image in 0..images {
        for (top, left) in
            (0..=height - 3).step_by(2).flat_map(|top| (0..=width - 4).map(move |left| (top, left)))
        {
            let in_channel = |channel| {
                let rows =
                    (top..top + 3).map(|row| ((image * channels + channel) * height + row) * width + left);
                let found =
                    rows.flat_map(|start| &mask[start..start + 4]).filter(|&&value| value != 0.0).count()
                        as i64;
                if ones { found } else { found.min(1) }
            };
            counts.push((0..channels).map(in_channel).sum());
        }
    }
    counts
}

#[test]
fn window_count_equals_its_definition_for_every_type_order_and_rank() {
    let sandbox = Sandbox::new();
    for (full, rank) in [([1, 1, 9, 11], 2), ([1, 67, 100, 90], 3), ([3, 130, 7, 6], 4), ([2, 2100, 5, 6], 4)]
    {
        let signs = noise(1, full.iter().product());
        let mask: Vec<_> =
            flags(0, signs.len(), 0.05).iter().zip(signs).map(|(flag, sign)| flag.copysign(sign)).collect();
        let shape = [full[0], (full[2] - 3) / 2 + 1, full[3] - 3][usize::from(rank < 4)..].to_vec();
        let expected = [false, true].map(|ones| counts_by_definition(&mask, full, ones));
        for descr in ["|b1", "|i1F", ">f2", "<f4", ">f4F", ">i4", "<f8F"] {
            sandbox.save("mask.npy", descr, &full[4 - rank..], &mask);
            for (count, expected) in ["channels", "ones"].iter().zip(&expected) {
                sandbox.run(&format!(
                    "window-count mask.npy --window 3x4 --stride 2x1 --count {count} --out counts.npy"
                ));
                assert!(
                    sandbox.load::<i64>("counts.npy") == (shape.clone(), expected.clone()),
                    "{full:?} {descr} {count}"
                );
            }
        }
    }
}

#[test]
fn heat_maps_are_brightest_at_the_peak_and_have_a_colour_bar() {
    let (sandbox, mut values) = (Sandbox::new(), vec![0.0; 2 * 5 * 7]);
    values[5 * 7 + 7 + 4] = 1.0;
    for descr in ["<f4", "<f4F"] {
        sandbox.save("x.npy", descr, &[2, 5, 7], &values);
        for line in ["max x.npy --out y.npy --png", "window-count x.npy --window 1 --out z.npy --png y.png"] {
            assert_eq!(sandbox.run(line)["png_range"], json!([0.0, 1.0]));
            let ([width, height], pixels) = sandbox.picture("y.png");
            let place = |colour: [u8; 3]| {
                pixels
                    .chunks(3)
                    .position(|pixel| pixel == colour)
                    .map(|index| [index % width as usize, index / width as usize])
            };
            // Viridis's two ends. A value takes 85 pixels a side.
            let ([left, top], peak) = (place([68, 1, 84]).unwrap(), place([254, 232, 37]).unwrap());
            assert_eq!(peak, [left + 4 * 85, top + 85], "{line}");
            let bar: std::collections::BTreeSet<_> =
                pixels.chunks(3).skip((width * (height - 42)) as usize).take(width as usize).collect();
            assert!(bar.len() > 100, "{line}");
        }
    }
}

#[test]
fn errors_give_the_shapes_or_the_file() {
    let sandbox = Sandbox::new();
    sandbox.save("a.npy", "<f4", &[2, 3], &[0.0; 6]);
    sandbox.save("b.npy", "<f4", &[3, 2], &[0.0; 6]);
    sandbox.save("line.npy", "<f4", &[6], &[0.0; 6]);
    sandbox.save("empty.npy", "<f4", &[0, 3], &[]);
    sandbox.save("cut.npy", "<f4", &[2, 3], &[0.0; 5]);
    for (line, causes) in [
        ("max", &["INPUT"][..]),
        ("max a.npy b.npy", &["b.npy", "[3, 2]", "a.npy is [2, 3]"]),
        ("max a.npy cut.npy", &["cut.npy", "cut off"]),
        ("max empty.npy", &["empty.npy", "[0, 3]"]),
        ("max a.npy --mask line.npy", &["line.npy", "[6]", "[2]"]),
        ("max a.npy --argmax out.npy", &["another output"]),
        ("max a.npy --png b.npy", &[".png"]),
        ("max a.npy --device cuda", &["cuda", "cpu"]),
        ("window-count a.npy --window 3x3", &["a.npy", "[3, 3]", "[2, 3]"]),
        ("window-count a.npy --window 0x1", &["--window"]),
        ("window-count cut.npy --window 1", &["cut.npy", "cut off"]),
        ("window-count line.npy --window 1", &["line.npy", "[6]", "[H, W]"]),
    ] {
        sandbox.refused(&format!("{line} --out out.npy"), causes);
    }
    assert!(!sandbox.path("out.npy").exists());
}

#[cfg(target_os = "linux")]
#[test]
fn ten_times_the_channels_take_no_more_memory() {
    let sandbox = Sandbox::new();
    let [few, many] = [160, 1600].map(|channels| {
        sandbox.save("mask.npy", "|b1", &[1, channels, 512, 512], &[1.0]);
        std::fs::File::options()
            .write(true)
            .open(sandbox.path("mask.npy"))
            .unwrap()
            .set_len(500 << 20)
            .unwrap();
        crate::support::number(
            &sandbox.run("window-count mask.npy --window 40 --out counts.npy --threads 2")["peak_rss_bytes"],
        )
    });
    assert!(many < 1.1 * few && many < 64e6, "{few} and {many}");
}
