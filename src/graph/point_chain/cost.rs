//! The time and the scratch of a chain's passes.

use super::{Level, PointChain};
use crate::graph::{Cost, Kernels};
use crate::memory::gpu;
use crate::ops::point_mlp::{self, LayerShape, REDONE_AT_ONCE, Reduce, Topology};
use crate::size::{FLOAT, resident};

impl Level {
    /// Those that each point has for itself.
    fn own_inputs(&self) -> usize {
        self.own.iter().map(|(_, columns)| columns.len()).sum()
    }
}

/// The kernel's calls in one pass.
struct Calls {
    is_backward: bool,
    kernels: Kernels,
    /// On a GPU, of the calls so far.
    largest_buffer: usize,
}

impl Calls {
    fn scratch_bytes(&mut self, topology: &Topology, samples: usize, points: usize) -> usize {
        if self.kernels.is_on_gpu {
            let [forward, backward, largest] = gpu::point_mlp(topology, samples, points);
            self.largest_buffer = self.largest_buffer.max(largest).max(topology.weight_count() * FLOAT);
            return if self.is_backward { backward + topology.weight_count() * FLOAT } else { forward };
        }
        let bytes = if self.is_backward {
            point_mlp::backward_scratch_bytes
        } else {
            point_mlp::forward_scratch_bytes
        };
        bytes(topology, samples, self.kernels.threads)
    }

    /// Of [`small_linear`](point_mlp::small_linear) on so many `rows`.
    fn linear_scratch_bytes(&mut self, rows: usize, [features, width]: [usize; 2]) -> usize {
        let layers = vec![LayerShape { width, reads: 1, relu: false }];
        self.scratch_bytes(&Topology { features, layers, reduce: Reduce::None }, 1, rows)
    }
}

impl PointChain {
    fn last(&self) -> &Level {
        &self.levels[self.levels.len() - 1]
    }

    fn topology(&self) -> Topology {
        let shape =
            |level: &Level| LayerShape { width: level.width, reads: level.own.len(), relu: level.has_relu };
        let features = self.levels[0].own[0].1.len();
        Topology { features, layers: self.levels.iter().map(shape).collect(), reduce: self.reduce }
    }

    /// The inputs and outputs of each product with a shared vector.
    fn shared_products(&self) -> impl Iterator<Item = [usize; 2]> {
        self.levels
            .iter()
            .flat_map(|level| level.shared.iter().map(|(_, columns)| [columns.len(), level.width]))
    }

    fn shared_weights(&self) -> usize {
        self.shared_products().map(|[inputs, outputs]| inputs * outputs).sum()
    }

    /// For each point.
    fn multiply_adds(&self, is_backward: bool) -> f64 {
        let (all, last) = (self.topology().weight_count() as f64, self.last());
        let before_last = all - (last.own_inputs() * last.width) as f64;
        let scatter = last.own_inputs().pow(2) as f64;
        match (self.reduce, is_backward) {
            (Reduce::Moments, false) => before_last + scatter,
            (Reduce::Moments, true) => 4.0 * before_last + 2.0 * scatter,
            (_, false) => all,
            (Reduce::None, true) => 3.0 * all,
            // About so many of the points win a channel.
            (Reduce::Max, true) => {
                3.0 * before_last * (last.width as f64 / 2.0 / self.points as f64).min(1.0)
            }
        }
    }

    fn scratch_bytes(&self, calls: &mut Calls, samples: usize) -> usize {
        let (whole, last, is_backward) = (self.topology(), self.last(), calls.is_backward);
        let (own, shared) = (whole.weight_count() * FLOAT, self.shared_weights() * FLOAT);
        // One call of the kernel holds its flattened weights, and any gradient of them. Only a max frees its layers first.
        let copies = if is_backward || self.reduce != Reduce::Max { 2 } else { 1 };
        let operands = |topology: &Topology| {
            (copies * topology.weight_count() + samples * topology.bias_count()) * FLOAT
        };
        let mut call = |topology: &Topology| {
            calls.scratch_bytes(topology, samples, self.points)
                + operands(topology)
                + 2 * samples * topology.bias_count() * FLOAT
        };
        let mut bytes = if self.reduce == Reduce::Moments {
            // The kernel measures the last layer's input, and may then measure its output, a few channels at a time.
            let inputs = last.own_inputs();
            let [measured, redone] = [inputs, last.width.min(REDONE_AT_ONCE)].map(|width| {
                let mut topology = whole.clone();
                topology.layers[self.levels.len() - 1].width = width;
                topology
            });
            let saved = if is_backward { last.width.div_ceil(REDONE_AT_ONCE) * operands(&redone) } else { 0 };
            let algebra = (if is_backward { 8 } else { 4 } * last.width + 4 * inputs) * inputs * FLOAT;
            let kernel = call(&measured).max(call(&redone));
            saved + kernel.max(calls.linear_scratch_bytes(inputs, [inputs, last.width])) + algebra
        } else {
            call(&whole)
        };
        for product @ [inputs, outputs] in self.shared_products() {
            bytes = bytes.max(calls.linear_scratch_bytes(samples, product) + own + inputs * outputs * FLOAT);
        }
        // Before the kernel, and after the last chunk, the weights are transposed and then put in another order.
        let arranging = 2 * (own + shared);
        if !is_backward {
            return bytes.max(arranging);
        }
        // Autodiff saves the weights that are folded or that multiply a shared vector. The schedule counts the result.
        let folded = self.levels.iter().filter(|level| level.norm.is_some());
        let saved = shared + folded.map(|level| level.own_inputs() * level.width * FLOAT).sum::<usize>();
        (bytes + saved).saturating_sub(own + shared).max(arranging)
    }

    /// Of a pass over so many `samples`. A backward pass knows which inputs are `tracked`.
    pub(crate) fn cost(&self, tracked: Option<&[bool]>, samples: usize, kernels: Kernels) -> Cost {
        let (whole, is_backward) = (self.topology(), tracked.is_some());
        let (work, mut calls) =
            (self.multiply_adds(is_backward), Calls { is_backward, kernels, largest_buffer: 0 });
        let mut scratch_bytes = self.scratch_bytes(&mut calls, samples);
        if tracked.is_some_and(|tracked| tracked[0]) {
            scratch_bytes += 2 * resident(samples * self.points * whole.features * FLOAT);
        }
        // A thread takes whole samples.
        let rows = (samples.next_multiple_of(kernels.threads) * self.points) as f64;
        let each = if kernels.is_on_gpu { 3.0 } else { 1.3 } * work + 2.0 * whole.bias_count() as f64;
        let folding = kernels.serial_sweep_time(whole.weight_count() + self.shared_weights());
        Cost {
            arithmetic: (samples * self.points) as f64 * work,
            time: rows * each + if is_backward { 25.0 } else { 10.0 } * folding,
            scratch_bytes,
            largest_buffer: Some(calls.largest_buffer),
            ..Cost::default()
        }
    }
}
