//! Reports as people read them.

use crate::config::Choice;
use crate::render::plot::short;
use crate::render::table::{paragraphs, shape, table};
use crate::size::{Bytes, counted, grouped};
use crate::system::device::{Facts, Runtime, install_command};
use crate::tasks::ArrayReport;
use crate::tasks::bench::{Bench, Measured, Row};
use crate::tasks::export::Exported;
use crate::train::Report;

pub(super) fn peak(bytes: Option<usize>) -> String {
    bytes.map_or("unknown".into(), |bytes| Bytes(bytes).to_string())
}

pub(super) fn size(bytes: usize) -> String {
    if bytes == 0 { "-".into() } else { Bytes(bytes).to_string() }
}

pub(super) fn training(report: &Report) -> String {
    let (steps, change) =
        (counted(report.steps, "step"), |first, last| format!("loss {} to {}", short(first), short(last)));
    let mut losses = change(report.first_loss, report.loss);
    if let Some((first, last)) = report.first_generator_loss.zip(report.generator_loss) {
        losses = format!("discriminator {losses}; generator {}", change(first, last));
    }
    let figure = |(name, value): (&String, &serde_json::Value)| {
        format!(
            "; {name} {}",
            value
                .as_u64()
                .map_or_else(|| short(value.as_f64().unwrap_or(f64::NAN)), |whole| whole.to_string())
        )
    };
    let on_gpu = crate::system::device::peak_bytes();
    let memory = if on_gpu.is_some() { "device memory" } else { "RSS" };
    let rest = match report.total_steps - report.steps {
        0 => String::new(),
        rest => {
            format!("\n`train --resume {}` takes the last {}", report.out.display(), counted(rest, "step"))
        }
    };
    paragraphs(&format!(
        "{steps} of {} s\n{losses}{}\npeak {memory} {} (predicted {}); the run is in {}{rest}",
        short(report.seconds_per_step),
        report.figures.iter().map(figure).collect::<String>(),
        peak(on_gpu.or(report.peak_rss_bytes)),
        Bytes(report.predicted_peak_bytes),
        report.out.display()
    ))
}

pub(super) fn exported(report: &Exported) -> String {
    let Exported { model, part, dtype, bytes, out, .. } = report;
    format!("wrote {}: {model}, {part}, {dtype}, {}", out.display(), Bytes(*bytes))
}

pub(super) fn array(report: &ArrayReport) -> String {
    let (seconds, peak) = (short(report.seconds), peak(report.peak_rss_bytes));
    let picture = report.picture.as_ref().map_or(String::new(), |picture| {
        let shortest = |value: f64| {
            if f64::from(value as f32) == value {
                format!("{:?}", value as f32)
            } else {
                format!("{value:?}")
            }
        };
        let [low, high] = picture.png_range.map(shortest);
        format!("\nwrote {}, from {low} in dark blue to {high} in yellow", picture.png.display())
    });
    format!("wrote {:?} to {} in {seconds} s; peak RSS {peak}{picture}", report.shape, report.out.display())
}

pub(super) fn bench(bench: &Bench) -> String {
    let (gpu, has_budgets) =
        (bench.device.as_ref().filter(|facts| facts.device.is_gpu()), bench.unlimited.is_some());
    let rows: Vec<_> = bench.rows.iter().chain(&bench.unlimited).collect();
    let measured = |cell: fn(&Measured) -> String| {
        rows.iter().map(|row| row.measured.as_ref().map_or(String::new(), cell)).collect::<Vec<_>>()
    };
    let planned = |cell: fn(&Row) -> String| rows.iter().map(|row| cell(row)).collect::<Vec<_>>();
    let error = |measured: &Measured| match measured.error {
        Some(error) => format!("{error:.1e}"),
        None => format!("({:.1e})", measured.difference_from_first.unwrap_or(f64::NAN)),
    };
    let spread = |measured: &Measured| {
        format!("±{:.0}%", 50.0 * (measured.seconds_max - measured.seconds_min) / measured.seconds)
    };
    // Each column with whether it says anything.
    let columns = [
        ("budget", has_budgets, planned(|row| row.budget_bytes.map_or("none".into(), size))),
        ("strategy", true, planned(|row| row.strategy.name().into())),
        ("batch", rows.iter().any(|row| row.batch != bench.input[0]), planned(|row| row.batch.to_string())),
        ("chunk", true, planned(|row| row.chunk.to_string())),
        (
            "seconds",
            true,
            planned(|row| row.measured.as_ref().map_or("skipped".into(), |measured| short(measured.seconds))),
        ),
        ("spread", true, measured(spread)),
        ("peak", true, measured(|measured| peak(measured.peak_bytes()))),
        ("predicted", !has_budgets, planned(|row| size(row.predicted_peak_bytes))),
        ("work", true, planned(|row| format!("{:.2}", row.effort.arithmetic))),
        (
            "spilled",
            rows.iter().any(|row| row.effort.spilled_bytes > 0),
            planned(|row| size(row.effort.spilled_bytes)),
        ),
        ("error", true, measured(error)),
        (
            "launches",
            gpu.is_some(),
            measured(|measured| measured.on_gpu.map_or(String::new(), |gpu| grouped(gpu.launches))),
        ),
    ];
    let (header, cells): (Vec<_>, Vec<_>) =
        columns.into_iter().filter(|column| column.1).map(|(title, _, cells)| (title, cells)).unzip();
    let body = table(
        &header,
        1,
        (0..rows.len()).map(|row| cells.iter().map(|column| column[row].clone()).collect()),
    );

    let (what, result) =
        if bench.inference { ("Inference with", "output") } else { ("A training step of", "gradient") };
    let machine = gpu.map_or_else(
        || format!("{}, {}", counted(bench.threads, "thread"), bench.instruction_set),
        described,
    );
    let memory = if gpu.is_some() { "device's memory" } else { "RSS" };
    let mut notes = format!(
        "The seconds are the median, and the peak is of the {memory}. The work is the arithmetic over that of one pass. \
         The error is the {result}'s relative distance from that of `plain`."
    );
    if rows.iter().any(|row| row.measured.as_ref().is_some_and(|measured| measured.error.is_none())) {
        notes += &format!(
            " In brackets, it is from that of {}.",
            if has_budgets { "the row without a budget" } else { "the first row" }
        );
    }
    format!(
        "{}\n\n{body}\n\n{}",
        paragraphs(&format!("{what} {} on {}; {machine}", bench.model, shape(&bench.input))),
        paragraphs(&notes)
    )
}

fn described(facts: &Facts) -> String {
    format!("{}{}", facts.name, if facts.is_software { ", in software: its times are no GPU's" } else { "" })
}

pub(super) fn devices(found: &[Facts]) -> String {
    let row = |facts: &Facts| {
        let largest = facts.largest_buffer_bytes.map_or("-".into(), size);
        vec![
            facts.device.to_string(),
            described(facts),
            peak(facts.free_bytes),
            largest,
            facts.tensor_cores.clone().unwrap_or("-".into()),
        ]
    };
    let absent = Runtime::ALL.into_iter().filter(|runtime| !runtime.is_built_in()).map(Runtime::name);
    let absent = absent.map(|name| format!("\n{name} is not in this build: {}", install_command(name)));
    let unusable = Runtime::ALL
        .into_iter()
        .filter_map(|runtime| Some(format!("\n{} cannot be used: {}", runtime.name(), runtime.problem()?)));
    table(&["device", "name", "free", "largest buffer", "tensor cores"], 2, found.iter().map(row))
        + &absent.chain(unusable).collect::<String>()
}
