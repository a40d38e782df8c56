//! Classes and scores as people read them.

use std::path::Path;

use super::text::peak;
use crate::formats::scan::class_name;
use crate::render::plot::short;
use crate::render::table::{paragraphs, table};
use crate::size::{counted, grouped};
use crate::tasks::accuracy::{Accuracy, ByClass};
use crate::tasks::evaluate::{Evaluation, Overlaps, Score};
use crate::tasks::segment::Segmented;
use crate::tasks::segment_volume::SegmentedVolume;

pub(super) fn segmented(report: &Segmented) -> String {
    let row = |(&class, &count): (&i16, &usize)| {
        let share = format!("{:.1}%", 100.0 * count as f64 / report.points as f64);
        vec![class_name(class, report.is_las), grouped(count), share]
    };
    let written = written(&report.out, report.png.as_deref(), report.seconds, report.peak_rss_bytes);
    let kept = match report.kept_points {
        0 => String::new(),
        points => format!("kept the class of {}\n", counted(points, "point")),
    };
    format!("{}\n\n{kept}{written}", table(&["class", "points", "share"], 1, report.classes.iter().map(row)))
}

pub(super) fn segmented_volume(report: &SegmentedVolume) -> String {
    let row = |(class, &count): (&usize, &usize)| {
        vec![
            class.to_string(),
            grouped(count),
            format!("{:.1}%", 100.0 * count as f64 / report.voxels as f64),
        ]
    };
    let written = written(&report.out, report.png.as_deref(), report.seconds, report.peak_rss_bytes);
    format!("{}\n\n{written}", table(&["class", "voxels", "share"], 1, report.classes.iter().map(row)))
}

fn written(out: &Path, png: Option<&Path>, seconds: f64, peak_rss_bytes: Option<usize>) -> String {
    let picture = png.map_or(String::new(), |png| format!(" and {}", png.display()));
    format!("wrote {}{picture} in {} s; peak RSS {}", out.display(), short(seconds), peak(peak_rss_bytes))
}

pub(super) fn evaluation(report: &Evaluation) -> String {
    let score = match &report.score {
        Score::Loss { loss, samples } => format!("loss {} on {}", short(*loss), counted(*samples, "sample")),
        Score::Scene(found) => format!(
            "on {}: match recall {:.3}, inlier ratio {:.3}, RANSAC recall {:.3}{}",
            counted(found.pairs, "pair"),
            found.recall,
            found.inlier_ratio,
            found.registration_recall,
            found.benchmark.as_ref().map_or(String::new(), |found| format!(
                "\non {} of the benchmark: register recalls {:.3}, and gives {}",
                counted(found.benchmark_pairs, "pair"),
                found.benchmark_recall,
                counted(found.wrong_poses, "wrong pose")
            ))
        ),
        Score::Classes(found) => overlaps(found),
        Score::Accuracy(found) => accuracy(found),
    };
    format!("{score}\ntook {} s; peak RSS {}", short(report.seconds), peak(report.peak_rss_bytes))
}

/// A row for each class that occurs, then the totals.
fn accuracy(found: &Accuracy) -> String {
    let (column, scores, mean) = match &found.by_class {
        ByClass::OfSamples { class_accuracy } => ("accuracy", class_accuracy, None),
        ByClass::OfPositions { mean_dice, dice } => ("Dice", dice, *mean_dice),
    };
    let rows = scores.iter().filter_map(|(name, score)| {
        Some(vec![name.escape_debug().to_string(), format!("{:.3}", score.as_f64()?)])
    });
    let totals = format!(
        "{}accuracy {:.3}{} on {}",
        mean.map_or(String::new(), |mean| format!("mean Dice {mean:.3} over the foreground; ")),
        found.accuracy,
        found.loss.map_or(String::new(), |loss| format!(" and loss {}", short(loss))),
        counted(found.samples, "sample")
    );
    format!("{}\n\n{}", table(&["class", column], 1, rows), paragraphs(&totals))
}

/// The confusion matrix, with each true class's IoU beside its row.
fn overlaps(found: &Overlaps) -> String {
    /// So many predicted classes fit beside each other.
    const COLUMNS: usize = 5;
    let predicted: Vec<_> = found.iou.keys().map(|class| format!("called {class}")).collect();
    let part = |(index, predicted): (usize, &[String])| {
        let header: Vec<_> =
            ["true class", "IoU"].into_iter().chain(predicted.iter().map(String::as_str)).collect();
        let rows = found.confusion.iter().map(|(class, counts)| {
            let iou = match found.iou.get(class) {
                Some(Some(iou)) => format!("{iou:.3}"),
                Some(None) => "absent".into(),
                None => "unseen".into(),
            };
            let counts = counts.values().skip(index * COLUMNS).take(COLUMNS).copied().map(grouped);
            [class_name(*class, found.is_las), iou].into_iter().chain(counts).collect()
        });
        table(&header, 1, rows) + "\n"
    };
    let mut lines = vec![
        predicted.chunks(COLUMNS).enumerate().map(part).collect::<Vec<_>>().join("\n"),
        format!(
            "mean IoU {:.3} and accuracy {:.3} on {}",
            found.mean_iou,
            found.accuracy,
            counted(found.points, "point")
        ),
    ];
    lines.extend(found.unseen_classes.iter().map(|(&class, &count)| {
        format!(
            "not scored: {} of class {}, which training never saw",
            counted(count, "point"),
            class_name(class, found.is_las)
        )
    }));
    if found.unlabelled_points > 0 {
        lines.push(format!("not scored: {} without a label", counted(found.unlabelled_points, "point")));
    }
    lines.join("\n")
}
