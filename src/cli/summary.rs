//! `leanburn summary` as people read it: the answer first, and then the tables behind it.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::text::size;
use crate::config::Choice;
use crate::memory::ledger::Kind;
use crate::render::table::{narrow_table, paragraphs, shape, table};
use crate::schedule::plan::Boundaries;
use crate::size::{Bytes, MIB, counted, grouped};
use crate::tasks::summary::{Layer, Phase, Summary, Variant};
use crate::train::{Effort, WithSpill};

/// Without `--depth`, a model is folded until its table has at most so many rows.
const MOST_ROWS: usize = 40;
const NAMED_LAYERS: usize = 3;

#[derive(clap::Args)]
pub(super) struct View {
    /// Show every column, and what becomes of each boundary
    #[arg(long)]
    wide: bool,
    /// Fold the layers into modules whose names have so many parts [default: as many as give 40 rows]
    #[arg(long, value_name = "N", value_parser = super::shared_arguments::count, allow_hyphen_values = true)]
    depth: Option<usize>,
}

impl View {
    pub(super) fn text(&self, summary: &Summary) -> String {
        let parts = [
            paragraphs(&answer(summary)),
            paragraphs(&advice(summary)),
            self.layers(summary),
            if self.wide { boundaries(summary) } else { String::new() },
            at_peak(summary),
            phases(summary),
        ];
        parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
    }

    fn layers(&self, summary: &Summary) -> String {
        let deepest = summary.layers.iter().map(|layer| layer.name.split('.').count()).max().unwrap_or(1);
        let fitting =
            || (1..=deepest).rfind(|&depth| folded(&summary.layers, depth).len() <= MOST_ROWS).unwrap_or(1);
        let depth = self.depth.unwrap_or_else(fitting);
        let (modules, row) = (folded(&summary.layers, depth), if self.wide { wide_row } else { narrow_row });
        let network_of =
            |layer: &Layer| summary.networks.iter().position(|network| layer.name.starts_with(&network.name));
        let mut rows = Vec::new();
        for layers in modules.chunk_by(|a, b| network_of(a) == network_of(b)) {
            rows.extend(layers.iter().map(row));
            if let Some(network) = network_of(&layers[0]).filter(|_| layers.len() > 1) {
                rows.extend([row(&summary.networks[network]), vec![String::new()]]);
            }
        }
        rows.push(row(&Layer::total("all", summary.layers.iter())));

        let (strategy, mut notes) = (summary.chosen.plan.strategy.name(), Vec::new());
        let text = if self.wide {
            let (saved, scratch) = (format!("saved\n{strategy}"), format!("scratch\n{strategy}"));
            let state =
                ["layer", "type", "shape", "parameters", "weights", "gradients", "optimizer", "buffers"];
            let passing = ["output\nwhole batch", &saved, &scratch, "saved\nplain", "scratch\nplain"];
            table(&[&state[..], &passing].concat(), 3, rows)
        } else {
            notes.push(
                "The output is the whole batch's, whether or not it is ever stored. The memory is what this plan holds for \
                 a layer: its state, what it saves and its scratch. Layers hold those at different times, so their sum can pass the peak. --wide shows more."
                    .to_string(),
            );
            narrow_table(&["layer", "type", "shape", "parameters", "output", "memory"], 3, rows)
        };
        notes.extend((depth < deepest).then(|| format!("--depth {deepest} shows every layer.")));
        notes.extend(
            modules
                .iter()
                .any(|layer| layer.falls_back)
                .then(|| "* No fused kernel: it runs on Burn's own ops.".into()),
        );
        format!("{text}\n\n{}", paragraphs(&notes.join("\n"))).trim_end().into()
    }
}

fn answer(summary: &Summary) -> String {
    let Summary { model, chosen, .. } = summary;
    let what = if summary.inference { "Inference with" } else { "A training step of" };
    let memory = if summary.device.is_gpu() { "device memory" } else { "RSS" };
    let verdict = match (summary.fits, summary.budget_bytes) {
        (true, Some(budget)) => format!("That fits the budget of {}.", Bytes(budget)),
        (true, None) => "That fits this machine.".into(),
        (false, _) => "That does not fit.".into(),
    };
    let mut lines = vec![
        format!(
            "{what} {model} on {}, with {}",
            shape(&summary.input),
            counted(summary.parameters, "parameter")
        ),
        String::new(),
        format!("Predicted peak {memory}: {}. {verdict}", Bytes(chosen.peak_bytes)),
    ];
    if let Some(measured) = summary.measured_peak_bytes {
        let excess = 100.0 * (chosen.peak_bytes as f64 / measured as f64 - 1.0);
        lines.push(format!(
            "Measured peak {memory}: {}. The prediction is off by {excess:+.1}%.",
            Bytes(measured)
        ));
    }
    let Effort { arithmetic, spilled_bytes, read_back_bytes } = chosen.effort;
    lines.push(format!("Plan: {}; {arithmetic:.2} times the arithmetic of one pass.", chosen.plan));
    if spilled_bytes > 0 {
        let rates = summary.disk_bytes_per_second.map_or(String::new(), |[writing, reading]| {
            format!(", at {} and {} MB/s", writing / 1_000_000, reading / 1_000_000)
        });
        lines.push(format!(
            "A step spills {} and reads {} back{rates}.",
            Bytes(spilled_bytes),
            Bytes(read_back_bytes)
        ));
    }
    lines.push(format!(
        "Without chunks or fused kernels, the peak would be {}.",
        Bytes(summary.plain.peak_bytes)
    ));
    lines.extend(
        summary
            .pytorch_saved_bytes
            .map(|bytes| format!("PyTorch would save {} for the backward pass alone.", Bytes(bytes))),
    );

    let mut layers: Vec<_> =
        summary.layers.iter().filter(|layer| layer.held_bytes() > 0 && !layer.name.is_empty()).collect();
    layers.sort_by_key(|layer| Reverse(layer.held_bytes()));
    let named: Vec<_> = layers
        .iter()
        .take(NAMED_LAYERS)
        .map(|layer| format!("{} ({})", layer.name, Bytes(layer.held_bytes())))
        .collect();
    lines.push(format!("The layers that cost most: {}.", named.join(", ")));
    lines.join("\n")
}

/// What to change, for less memory or for less time in the same memory.
fn advice(summary: &Summary) -> String {
    let (peak, least, mut items) = (summary.chosen.peak_bytes, summary.least_peak_bytes, Vec::new());
    if least < peak / 10 * 9 {
        items.push(format!(
            "- Lower memory.budget, to as little as {}MiB. The result stays the same, and a step may take longer.",
            least.div_ceil(MIB)
        ));
    }
    if let Some(WithSpill { effort, time, assumed_bytes_per_second }) =
        summary.with_spill.filter(|plan| plan.time < 0.95)
    {
        items.push(format!(
            "- Set memory.spill to a folder. On a disk of {} MB/s, a step would write {} and take about {:.0}% less time in this budget.",
            assumed_bytes_per_second / 1_000_000,
            Bytes(effort.spilled_bytes),
            100.0 * (1.0 - time)
        ));
    }
    let optimizer: usize = summary.layers.iter().map(|layer| layer.optimizer_bytes).sum();
    if optimizer > peak / 10 {
        items.push(format!(
            "- Freeze layers with model.freeze, or use SGD without momentum: the optimiser's state takes {}. Both change the result.",
            Bytes(optimizer)
        ));
    }
    match items.is_empty() {
        true => "No plan needs much less. Smaller samples or a narrower model would.".into(),
        false => format!("To need less:\n{}", items.join("\n")),
    }
}

/// A row for each module whose name has `depth` parts, in the order of their first layers.
fn folded(layers: &[Layer], depth: usize) -> Vec<Layer> {
    let (mut modules, mut places) = (Vec::<(&str, Vec<&Layer>)>::new(), HashMap::new());
    for layer in layers.iter().filter(|layer| !layer.name.is_empty()) {
        let name =
            layer.name.match_indices('.').nth(depth - 1).map_or(&*layer.name, |(end, _)| &layer.name[..end]);
        let place = *places.entry(name).or_insert(modules.len());
        if place == modules.len() {
            modules.push((name, Vec::new()));
        }
        modules[place].1.push(layer);
    }
    let row = |(name, members): (&str, Vec<&Layer>)| {
        let last = members[members.len() - 1];
        Layer {
            kind: if members.len() == 1 { last.kind.clone() } else { counted(members.len(), "layer") },
            shape: last.shape.clone(),
            falls_back: members.iter().any(|layer| layer.falls_back),
            ..Layer::total(name, members.into_iter())
        }
    };
    modules.into_iter().map(row).collect()
}

fn row(layer: &Layer, sizes: &[usize]) -> Vec<String> {
    let name = format!("{}{}", layer.name, if layer.falls_back { " *" } else { "" });
    let parameters = if layer.parameters == 0 { "-".into() } else { grouped(layer.parameters) };
    [name, layer.kind.clone(), shape(&layer.shape), parameters]
        .into_iter()
        .chain(sizes.iter().copied().map(size))
        .collect()
}

fn narrow_row(layer: &Layer) -> Vec<String> {
    row(layer, &[layer.output_bytes, layer.held_bytes()])
}

fn wide_row(layer: &Layer) -> Vec<String> {
    let state = [layer.weight_bytes, layer.gradient_bytes, layer.optimizer_bytes, layer.buffer_bytes];
    let passing = [
        layer.output_bytes,
        layer.saved_bytes,
        layer.scratch_bytes,
        layer.plain_saved_bytes,
        layer.plain_scratch_bytes,
    ];
    row(layer, &[&state[..], &passing].concat())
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

fn at_peak(summary: &Summary) -> String {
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
    let Variant { peak_phase, peak_layer, .. } = &summary.chosen;
    let layer = if peak_layer.is_empty() { String::new() } else { format!(", at the layer {peak_layer}") };
    let place = paragraphs(&format!("The peak falls in the phase \"{peak_phase}\"{layer}."));
    format!("{place}\n\n{}", table(&["at the peak", summary.chosen.plan.strategy.name(), "plain"], 1, rows))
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
