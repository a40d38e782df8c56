//! What was found in scans, as people read it.

use super::text::peak;
use crate::pretrained::{self, Pretrained};
use crate::render::plot::short;
use crate::render::table::{narrow_table, shape, table};
use crate::size::{Bytes, counted, grouped};
use crate::tasks::describe::Described;
use crate::tasks::info::{Array, Info, Scan};
use crate::tasks::merge::{Merged, Outputs};
use crate::tasks::register::Registered;

pub(super) fn models() -> String {
    let row =
        |model: &Pretrained| [model.name, model.kind, model.purpose, model.recipe].map(String::from).to_vec();
    table(&["name", "kind", "for", "recipe"], 4, pretrained::ALL.iter().map(row))
}

pub(super) fn described(report: &Described) -> String {
    let (files, keypoints) = (counted(report.files.len(), "file"), counted(report.keypoints, "keypoint"));
    let folder = report.files[0].parent().unwrap_or(&report.files[0]).display();
    format!(
        "wrote {keypoints} to {files} in {folder} in {} s; peak RSS {}",
        short(report.seconds),
        peak(report.peak_rss_bytes)
    )
}

pub(super) fn registered(report: &Registered) -> String {
    // In map coordinates, a rotation's tenth digit is a millimetre.
    let rows = report.transform.map(|row| row.map(|value| format!("{value:22.12}")).concat());
    let written: String =
        report.out.iter().chain(&report.png).map(|path| format!("wrote {}\n", path.display())).collect();
    format!(
        "{}\n\n{} of {} matches agree; {:.0}% of the source lies on the target, {} from its surface (RMSE)\n{written}took {} s; peak RSS {}",
        rows.join("\n"),
        report.inliers,
        report.matches,
        100.0 * report.agreement.overlap,
        short(report.agreement.rmse),
        short(report.seconds),
        peak(report.peak_rss_bytes)
    )
}

pub(super) fn merged(report: &Merged) -> String {
    let Outputs { out, poses, png } = &report.outputs;
    format!(
        "{} of {} found a place; {} of the {} that align agree with it\nwrote {} to {}, their poses to {} and a picture to {}\ntook {} s; peak RSS {}",
        report.placed.transforms.iter().flatten().count(),
        counted(report.placed.scans.len(), "scan"),
        report.agreeing_pairs,
        counted(report.aligned_pairs, "pair"),
        counted(report.points, "point"),
        out.display(),
        poses.display(),
        png.display(),
        short(report.seconds),
        peak(report.peak_rss_bytes)
    )
}

pub(super) fn info(info: &Info) -> String {
    if let Some(found) = &info.scan {
        return scan(found);
    }
    let row = |array: &Array| {
        let axes = if array.shape.is_empty() { "scalar".into() } else { shape(&array.shape) };
        vec![array.name.clone(), axes, array.element.clone(), peak(array.bytes)]
    };
    let mut parts =
        vec![narrow_table(&["name", "shape", "type", "size"], 3, info.arrays.iter().map(row).collect())];
    if !info.modules.is_empty() {
        let rows =
            info.modules.iter().map(|module| vec![module.name.clone(), Bytes(module.bytes).to_string()]);
        parts.push(narrow_table(&["module", "size"], 1, rows.collect()));
    }
    let total = info.bytes.unwrap_or(0);
    parts.push(format!(
        "In all: {} in {} ({})",
        Bytes(total),
        counted(info.arrays.len(), "array"),
        counted(total, "byte")
    ));
    parts.join("\n\n")
}

fn scan(scan: &Scan) -> String {
    let place = |place: [f64; 3]| {
        place.map(|axis| format!("{axis:.9e}").parse().unwrap_or(axis).to_string()).join("  ")
    };
    let unit = if scan.units.is_some() { " m" } else { "" };
    let lines = [
        (
            "points",
            Some(format!(
                "{} ({} more without finite coordinates)",
                grouped(scan.points),
                grouped(scan.skipped)
            )),
        ),
        ("withheld", (scan.withheld > 0).then(|| grouped(scan.withheld))),
        ("units", scan.units.map(|units| units.to_string())),
        ("centroid", Some(place(scan.centroid))),
        ("min", Some(place(scan.min))),
        ("max", Some(place(scan.max))),
        ("fields", Some(scan.fields.join(", "))),
        ("normals", Some(if scan.has_normals { "the file's" } else { "to be estimated" }.into())),
        ("stations", (!scan.stations.is_empty()).then(|| grouped(scan.stations.len()))),
        ("viewpoint", scan.viewpoint.map(place)),
        (
            "spacing",
            scan.spacing
                .zip(scan.radius)
                .map(|(spacing, radius)| format!("{spacing}{unit}, which suits data.radius = {radius}")),
        ),
    ];
    table(
        &["format", &format!("{:?}", scan.format).to_lowercase()],
        2,
        lines.into_iter().filter_map(|(name, value)| Some(vec![name.into(), value?])),
    )
}
