//! Reports as people read them.

use crate::config::Choice;
use crate::memory::ledger::Kind;
use crate::render::plot::short;
use crate::render::table::table;
use crate::schedule::plan::Boundaries;
use crate::size::{Bytes, counted, grouped};
use crate::system::device::{Facts, Runtime, install_command};
use crate::tasks::ArrayReport;
use crate::tasks::bench::{Bench, Row};
use crate::tasks::export::Exported;
use crate::tasks::summary::{Layer, Phase, Summary, Variant};
use crate::train::{Effort, Report, WithSpill};

pub(super) fn peak(bytes: Option<usize>) -> String {
    bytes.map_or("unknown".into(), |bytes| Bytes(bytes).to_string())
}

fn size(bytes: usize) -> String {
    if bytes == 0 { "-".into() } else { Bytes(bytes).to_string() }
}

pub(super) fn training(report: &Report) -> String {
    let (steps, first, last) = (counted(report.steps, "step"), short(report.first_loss), short(report.loss));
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
    format!(
        "{steps} of {} s; loss {first} to {last}{}\npeak {memory} {} (predicted {}); the run is in {}{rest}",
        short(report.seconds_per_step),
        report.figures.iter().map(figure).collect::<String>(),
        peak(on_gpu.or(report.peak_rss_bytes)),
        Bytes(report.predicted_peak_bytes),
        report.out.display()
    )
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

pub(super) fn summary(summary: &Summary) -> String {
    let what = if summary.inference { "inference" } else { "a training step" };
    let heading = format!(
        "{}, {} parameters: {what} on {:?}",
        summary.model,
        grouped(summary.parameters),
        summary.input
    );
    let memory = if summary.device.is_gpu() { "device memory" } else { "RSS" };
    let mut verdict =
        format!("Predicted peak {memory}: {} ({})", Bytes(summary.chosen.peak_bytes), summary.chosen.plan);
    match (summary.fits, summary.budget_bytes) {
        (true, Some(budget)) => verdict += &format!(", within the budget of {}", Bytes(budget)),
        (true, None) => {}
        (false, _) => verdict += ", which does not fit",
    }
    if let Some(measured) = summary.measured_peak_bytes {
        let excess = 100.0 * (summary.chosen.peak_bytes as f64 / measured as f64 - 1.0);
        verdict +=
            &format!("\nMeasured peak {memory}:  {} (the prediction is {excess:+.1}%)", Bytes(measured));
    }
    let parts = [
        heading,
        layers(summary),
        boundaries(summary),
        phases(summary),
        peaks(summary),
        effort(summary),
        verdict,
    ];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}

/// A single pass keeps them all, which needs no table.
fn boundaries(summary: &Summary) -> String {
    let all = &summary.boundaries;
    if all.is_empty() || summary.chosen.plan.storage.rule == Boundaries::Keep {
        return String::new();
    }
    let mut rows = Vec::new();
    for of_loss in all.chunk_by(|a, b| a.loss == b.loss) {
        rows.extend((!of_loss[0].loss.is_empty()).then(|| vec![format!("{}:", of_loss[0].loss)]));
        rows.extend(of_loss.iter().map(|boundary| {
            let name = format!("{}{}", boundary.layer, if boundary.is_gradient { ", gradient" } else { "" });
            vec![name, boundary.fate.into(), size(boundary.bytes), boundary.computed.to_string()]
        }));
    }
    table(&["boundary", "is", "whole batch", "times computed"], 2, rows)
}

fn effort(summary: &Summary) -> String {
    let Effort { arithmetic, spilled_bytes, read_back_bytes } = summary.chosen.effort;
    let mut text = format!("Arithmetic: {arithmetic:.2} times that of a single pass");
    if spilled_bytes > 0 {
        text += &format!(
            "\nSpilled: a step writes {} and reads {}",
            Bytes(spilled_bytes),
            Bytes(read_back_bytes)
        );
    }
    if let Some([writing, reading]) = summary.disk_bytes_per_second {
        text += &format!(", at {} and {} MB/s", writing / 1_000_000, reading / 1_000_000);
    }
    if let Some(WithSpill { effort, time, assumed_bytes_per_second }) = summary.with_spill {
        text += &format!(
            "\nWith memory.spill on a disk of {} MB/s: arithmetic {:.2}, {} written a step, about {:.0}% less time",
            assumed_bytes_per_second / 1_000_000,
            effort.arithmetic,
            Bytes(effort.spilled_bytes),
            100.0 * (1.0 - time)
        );
    }
    if let Some(bytes) = summary.pytorch_saved_bytes {
        text += &format!(
            "\nPyTorch's autograd would save {} for this batch, besides its weights and workspace",
            Bytes(bytes)
        );
    }
    text
}

fn layers(summary: &Summary) -> String {
    let strategy = summary.chosen.plan.strategy.name();
    let (saved, scratch) = (format!("saved\n{strategy}"), format!("scratch\n{strategy}"));
    let header = [
        "layer",
        "shape",
        "parameters",
        "weights",
        "gradients",
        "optimizer",
        "buffers",
        "output\nwhole batch",
        &saved,
        &scratch,
        "saved\nplain",
        "scratch\nplain",
    ];
    let row = |layer: &Layer| {
        let sizes = [
            layer.weight_bytes,
            layer.gradient_bytes,
            layer.optimizer_bytes,
            layer.buffer_bytes,
            layer.output_bytes,
            layer.saved_bytes,
            layer.scratch_bytes,
            layer.plain_saved_bytes,
            layer.plain_scratch_bytes,
        ];
        let parameters = if layer.parameters == 0 { "-".into() } else { grouped(layer.parameters) };
        let shape = if layer.shape.is_empty() { String::new() } else { format!("{:?}", layer.shape) };
        let name = format!("{}{}", layer.name, if layer.falls_back { " *" } else { "" });
        [name, shape, parameters].into_iter().chain(sizes.map(size)).collect::<Vec<_>>()
    };
    let network_of =
        |layer: &Layer| summary.networks.iter().position(|network| layer.name.starts_with(&network.name));
    let mut rows = Vec::new();
    for layers in summary.layers.chunk_by(|a, b| network_of(a) == network_of(b)) {
        rows.extend(layers.iter().map(row));
        rows.extend(
            network_of(&layers[0])
                .into_iter()
                .flat_map(|index| [row(&summary.networks[index]), vec![String::new()]]),
        );
    }
    rows.push(row(&Layer::total("all", summary.layers.iter())));
    let has_fallback = summary.layers.iter().any(|layer| layer.falls_back);
    table(&header, 2, rows)
        + if has_fallback { "\n* No fused kernel: it runs on Burn's own ops." } else { "" }
}

/// `plain` has no phase that the chosen plan lacks.
fn phases(summary: &Summary) -> String {
    let row = |phase: &Phase| {
        let plain = summary.plain.phases.iter().find(|plain| plain.name == phase.name);
        vec![phase.name.clone(), size(phase.peak_bytes), size(plain.map_or(0, |plain| plain.peak_bytes))]
    };
    table(
        &["peak of each phase", summary.chosen.plan.strategy.name(), "plain"],
        1,
        summary.chosen.phases.iter().map(row),
    )
}

fn peaks(summary: &Summary) -> String {
    let row = |name: &str, cell: &dyn Fn(&Variant) -> String| {
        vec![name.into(), cell(&summary.chosen), cell(&summary.plain)]
    };
    let of_kind = |kind: &Kind| {
        let name = match kind {
            Kind::Floor if summary.device.is_gpu() => "the pool's reserve",
            Kind::Floor => "the process's floor",
            Kind::Weights if !summary.inference => "weights and last good copy",
            _ => kind.name(),
        };
        row(name, &|variant| size(variant.at_peak[kind.name()].as_u64().unwrap_or(0) as usize))
    };
    let mut rows: Vec<_> = Kind::ALL.iter().map(of_kind).collect();
    rows.push(row("peak", &|variant| size(variant.peak_bytes)));
    rows.push(row("falls in", &|variant| {
        format!("  {} {}", variant.peak_phase, variant.peak_layer).trim_end().into()
    }));
    table(&["at the peak", summary.chosen.plan.strategy.name(), "plain"], 1, rows)
}

pub(super) fn bench(bench: &Bench) -> String {
    let gpu = bench.device.as_ref().filter(|facts| facts.device.is_gpu());
    let spills = bench.rows.iter().any(|row| row.effort.spilled_bytes > 0);
    let row = |row: &Row| {
        let figures = match &row.measured {
            Some(measured) => [
                short(measured.seconds),
                format!("{} to {}", short(measured.seconds_min), short(measured.seconds_max)),
                peak(measured.peak_bytes()),
                match (measured.error, measured.difference_from_first) {
                    (Some(error), _) => format!("{error:.1e}"),
                    (None, difference) => {
                        let first = if bench.unlimited.is_some() { "no budget" } else { "the first row" };
                        format!("({:.1e} from {first})", difference.unwrap_or(f64::NAN))
                    }
                },
            ],
            None => ["skipped", "", "", ""].map(String::from),
        };
        let [seconds, spread, measured, error] = figures;
        let (batch, chunk, predicted) =
            (row.batch.to_string(), row.chunk.to_string(), size(row.predicted_peak_bytes));
        let launches =
            row.measured.as_ref().and_then(|measured| measured.on_gpu).map(|gpu| grouped(gpu.launches));
        let launches = gpu.map(|_| launches.unwrap_or_default());
        let budget = bench.unlimited.as_ref().map(|_| row.budget_bytes.map_or("none".into(), size));
        let (arithmetic, spilled) =
            (format!("{:.2}", row.effort.arithmetic), spills.then(|| size(row.effort.spilled_bytes)));
        let first = budget.into_iter().chain([
            row.strategy.name().into(),
            batch,
            chunk,
            seconds,
            spread,
            measured,
            predicted,
            arithmetic,
        ]);
        first.chain(spilled).chain([error]).chain(launches).collect()
    };
    let (what, error) =
        if bench.inference { ("inference", "output error") } else { ("a training step", "gradient error") };
    let memory = if gpu.is_some() { "device peak" } else { "peak RSS" };
    let mut header: Vec<_> = bench.unlimited.iter().map(|_| "budget").collect();
    header.extend(["strategy", "batch", "chunk", "median s", "spread", memory, "predicted", "arithmetic"]);
    header.extend(spills.then_some("spilled").into_iter().chain([error]).chain(gpu.map(|_| "launches")));
    let machine = gpu.map_or_else(
        || format!("{}, {}", counted(bench.threads, "thread"), bench.instruction_set),
        described,
    );
    let heading = format!("{}: {what} on {:?}, {machine}", bench.model, bench.input);
    format!("{heading}\n\n{}", table(&header, 1, bench.rows.iter().chain(&bench.unlimited).map(row)))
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
