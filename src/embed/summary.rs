//! The memory of a call by layer, from shapes alone.

use std::collections::HashMap;

use serde::Serialize;

use super::error::Result;
use super::module::Module;
use crate::data::Layout;
use crate::render::table::{narrow_table, paragraphs, shape};
use crate::size::{Bytes, FLOAT, counted, grouped};

const HEADER: [&str; 6] = ["layer", "shape", "parameters", "output", "PyTorch saves", "leanburn holds"];

/// Its fields are those of `leanburn summary --json`, as far as a call has them.
#[derive(Serialize)]
pub struct Summary {
    parameters: usize,
    /// What a call adds to the process, besides its outputs and its inputs' gradients.
    peak_bytes: usize,
    budget_bytes: Option<usize>,
    pytorch_saved_bytes: usize,
    chunk: usize,
    threads: usize,
    arithmetic: f64,
    spilled_bytes: usize,
    layers: Vec<Layer>,
}

#[derive(Default, Serialize)]
struct Layer {
    name: String,
    shape: Vec<usize>,
    parameters: usize,
    weight_bytes: usize,
    gradient_bytes: usize,
    buffer_bytes: usize,
    output_bytes: usize,
    pytorch_saved_bytes: usize,
    saved_bytes: usize,
    scratch_bytes: usize,
    falls_back: bool,
}

impl Module {
    /// Of the call that [`prepare`](Self::prepare) plans.
    ///
    /// # Errors
    /// If no plan fits the budget.
    pub fn summary(&self, samples: usize, tracked: &[bool]) -> Result<Summary> {
        let planned = self.plan(samples, tracked)?;
        let (graph, arrays) = (&planned.graph, self.imported.input_shapes());
        let (mut saved, mut name) = (HashMap::<&str, usize>::new(), "");
        // A node without a name belongs to the next that has one.
        for (node, bytes) in graph.nodes.iter().zip(graph.saved_by_pytorch(planned.end, &arrays, "")).rev() {
            name = if node.name.is_empty() { name } else { &node.name };
            *saved.entry(name).or_default() += bytes * samples;
        }
        // Frozen parameters count as parameters here, as they do in PyTorch.
        let mut thawed = self.imported.graph.clone();
        thawed.tensors.iter_mut().for_each(|spec| spec.is_frozen = false);
        let end = thawed.add_handover(&graph.nodes[planned.end].inputs, Vec::new());
        let mut layers = Vec::new();
        for (whole, own) in thawed
            .layers(end, &graph.shapes(planned.end, &arrays), samples)
            .into_iter()
            .zip(&planned.forecast.layers)
        {
            layers.push(Layer {
                shape: Layout::ChannelsFirst.outer_batch(&graph.shown_shape(&whole)),
                parameters: whole.parameters,
                weight_bytes: whole.parameters * FLOAT,
                gradient_bytes: own.parameters * FLOAT,
                buffer_bytes: whole.buffer_bytes,
                output_bytes: whole.shape.iter().product::<usize>() * FLOAT,
                pytorch_saved_bytes: saved.get(&*whole.name).copied().unwrap_or(0),
                saved_bytes: own.saved_bytes,
                scratch_bytes: own.scratch_bytes,
                falls_back: own.falls_back,
                name: whole.name,
            });
        }
        Ok(Summary {
            parameters: layers.iter().map(|layer| layer.parameters).sum(),
            peak_bytes: planned.peak_bytes,
            budget_bytes: self.resources.memory.budget,
            pytorch_saved_bytes: saved.values().sum(),
            chunk: planned.plan.chunk,
            threads: planned.plan.threads,
            arithmetic: planned.arithmetic,
            spilled_bytes: planned.estimate.traffic[0],
            layers,
        })
    }
}

impl Summary {
    /// All its figures.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("plain data")
    }

    /// Its answer, a sentence to a line.
    pub fn sentences(&self) -> Vec<String> {
        let budget =
            self.budget_bytes.map_or(String::new(), |budget| format!(", of a budget of {}", Bytes(budget)));
        let mut sentences = vec![
            format!("PyTorch saves {} for the backward pass.", Bytes(self.pytorch_saved_bytes)),
            format!("A wrapped step adds at most {} to the process{budget}.", Bytes(self.peak_bytes)),
            format!(
                "It takes chunks of {} on {}, with {:.2} times the arithmetic of one pass.",
                self.chunk,
                counted(self.threads, "thread"),
                self.arithmetic
            ),
        ];
        sentences
            .extend((self.spilled_bytes > 0).then(|| format!("It spills {}.", Bytes(self.spilled_bytes))));
        let has_fallback = self.layers.iter().any(|layer| layer.falls_back);
        sentences.extend(has_fallback.then(|| "A layer marked * has no fused kernel.".into()));
        sentences
    }

    /// The header, a row for each layer, and their sums.
    pub fn cells(&self) -> Vec<Vec<String>> {
        let sum = |field: fn(&Layer) -> usize| self.layers.iter().map(field).sum();
        let all = Layer {
            name: "all".into(),
            parameters: self.parameters,
            output_bytes: sum(|layer| layer.output_bytes),
            pytorch_saved_bytes: self.pytorch_saved_bytes,
            saved_bytes: sum(|layer| layer.saved_bytes),
            ..Layer::default()
        };
        let mut rows = vec![HEADER.map(String::from).to_vec()];
        for layer in self.layers.iter().chain([&all]) {
            let mut row = vec![
                format!("{}{}", layer.name, if layer.falls_back { " *" } else { "" }),
                shape(&layer.shape),
            ];
            row.push(if layer.parameters == 0 { "-".into() } else { grouped(layer.parameters) });
            for bytes in [layer.output_bytes, layer.pytorch_saved_bytes, layer.saved_bytes] {
                row.push(if bytes == 0 { "-".into() } else { Bytes(bytes).to_string() });
            }
            rows.push(row);
        }
        rows
    }

    /// For a terminal.
    pub fn text(&self) -> String {
        let header = HEADER.map(|title| title.replace(' ', "\n"));
        let layers = narrow_table(&header.each_ref().map(String::as_str), 2, self.cells().split_off(1));
        format!("{}\n\n{layers}", paragraphs(&self.sentences().join("\n")))
    }
}
