//! A graph with a batch, and what a step or an evaluation makes of it.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{Device, Tensor, TensorData};

use super::graphs::Network;
use crate::chunk::Split;
use crate::error::Result;
use crate::graph::{Graph, Kernels, Role, TensorSpec, whole, widened};
use crate::random::{Key, Purpose};
use crate::schedule::program::Program;
use crate::schedule::spill::SpillFile;
use crate::schedule::{Evaluation, Executor, Progress, Schedule, Scheduler, Setting, StepState, Target};
use crate::testing::{assert_close, uniform, values};

pub(super) struct Case {
    pub(super) graph: Arc<Graph>,
    samples: usize,
    shapes: Vec<Vec<usize>>,
    classes: Option<usize>,
}

/// The loss, the gradients and the running statistics.
pub(super) type Found = [Vec<f32>; 3];

pub(super) fn assert_like_plain(found: &Found, plain: &Found) {
    for (part, (what, tolerance)) in
        [("loss", 1e-5), ("gradients", 1e-4), ("statistics", 1e-5)].into_iter().enumerate()
    {
        assert_close(&found[part], &plain[part], tolerance, what);
    }
}

impl Case {
    pub(super) fn new(Network { graph, shapes, classes }: Network, samples: usize) -> Self {
        Self { graph: graph.into(), samples, shapes, classes }
    }

    /// Later slices lie further out, so statistics taken per chunk are wrong. Some positions have no label.
    fn load(&self, array: usize, samples: Range<usize>, slices: Range<usize>) -> Result<Tensor<1>> {
        let (shape, mut all) = (&self.shapes[array], Vec::new());
        let len = shape[1..].iter().product::<usize>();
        all.reserve_exact(samples.len() * slices.len() * len);
        for unit in samples.flat_map(|sample| slices.clone().map(move |slice| sample * shape[0] + slice)) {
            let value = |draw: f32| match self.classes.filter(|_| array == 1) {
                Some(classes) if len > 1 => (draw.abs() * 1000.0).floor() % (classes + 1) as f32 - 1.0,
                Some(classes) => (unit % classes) as f32,
                None => draw + unit as f32 / 16.0,
            };
            all.extend(uniform((2 * unit + array) as u64, len).into_iter().map(value));
        }
        let len = all.len();
        Ok(Tensor::from_data(TensorData::new(all, [len]), &Device::flex()))
    }

    pub(super) fn state(&self) -> StepState {
        let tensor = |spec: &TensorSpec| {
            let values = TensorData::new(spec.initial_values(Key::new(0, Purpose::Weights)), [spec.len()]);
            Tensor::from_data(values, &Device::flex())
        };
        let state = StepState::new(self.graph.tensors.iter().map(tensor).collect());
        StepState { dropout: Some(Key::new(0, Purpose::Dropout)), ..state }
    }

    fn found(&self, loss: f64, StepState { tensors, gradients, .. }: StepState) -> Found {
        let buffers =
            tensors.into_iter().zip(&self.graph.tensors).filter(|(_, spec)| spec.role == Role::Buffer);
        [
            vec![loss as f32],
            gradients.into_iter().flatten().flat_map(values).collect(),
            buffers.flat_map(|(tensor, _)| values(tensor)).collect(),
        ]
    }

    pub(super) fn plain(&self) -> Found {
        let mut state = self.state();
        let leaf = |(tensor, spec): (&Tensor<1>, &TensorSpec)| {
            tensor.clone().autodiff().set_require_grad(spec.is_trained())
        };
        let leaves: Vec<_> = state.tensors.iter().zip(&self.graph.tensors).map(leaf).collect();
        let load = |array: usize| {
            let shape = &self.shapes[array];
            Ok(self.load(array, 0..self.samples, 0..shape[0])?.reshape(widened(self.samples, shape)))
        };
        let (batch, dropout) = ((self.samples, &self.shapes[..]), state.dropout.unwrap());
        let (loss, statistics) =
            whole::loss(&self.graph, self.graph.loss(""), &leaves, batch, dropout, load).unwrap();
        let gradients = loss.backward();
        state.gradients = leaves
            .iter()
            .map(|leaf| leaf.is_require_grad().then(|| leaf.grad(&gradients)).flatten())
            .collect();
        for (norm, statistics) in statistics {
            state.observe(&self.graph, norm, statistics).unwrap();
        }
        self.found(loss.into_scalar(), state)
    }

    /// Into slabs, whether or not they save anything.
    pub(super) fn split(&self, chunk: usize) -> Split {
        Split::new(self.samples, self.shapes[0][0], chunk, false)
    }

    pub(super) fn setting(&self, split: Split, is_fused: bool, threads: usize) -> Setting<'_> {
        Setting { shapes: &self.shapes, split, kernels: Kernels { is_fused, is_on_gpu: false, threads } }
    }

    pub(super) fn target(&self) -> Target {
        Target { loss: self.graph.loss(""), trained: "", follows_another: false, shares_outputs: false }
    }

    pub(super) fn program(&self, split: Split, is_fused: bool, threads: usize) -> Arc<Program> {
        let setting = self.setting(split, is_fused, threads);
        Program::new(self.graph.clone(), self.target().loss, Some(self.target()), setting).into()
    }

    pub(super) fn run(
        &self,
        schedule: &Schedule,
        state: &mut StepState,
        split: Split,
        file: Option<&SpillFile>,
    ) -> Result<f64> {
        let load = &mut |array, samples, slices| self.load(array, samples, slices);
        Ok(Executor::new(schedule, state, split, load, file).loss()?.0)
    }

    pub(super) fn step(&self, schedule: &Schedule, split: Split, file: Option<&SpillFile>) -> Result<Found> {
        let mut state = self.state();
        Ok(self.found(self.run(schedule, &mut state, split, file)?, state))
    }

    /// The same step with the mean of the output's squares as its loss, which the caller takes between the two passes.
    pub(super) fn step_by_handover(&self, schedule: &Schedule, split: Split) -> Found {
        let (mut state, mut output) = (self.state(), Vec::new());
        let load = &mut |array, samples, slices| self.load(array, samples, slices);
        let executor = Executor::new(schedule, &mut state, split, load, None);
        let paused = executor.forward(&mut |_, _, _, chunk| output.extend(values(chunk))).unwrap();
        let (count, depth) = (output.len(), schedule.program.shapes[self.graph.output("")][0]);
        let load = &mut |array, samples: Range<usize>, slices: Range<usize>| {
            if array == 0 {
                return self.load(array, samples, slices);
            }
            let rows = samples.start * depth + slices.start..(samples.end - 1) * depth + slices.end;
            let row = count / self.samples / depth;
            Ok(Tensor::<1>::from_floats(&output[rows.start * row..rows.end * row], &Device::flex()) * 2.0
                / count as f64)
        };
        Executor::new(schedule, &mut state, split, load, None)
            .backward(paused, &mut |_, _, _, _| ())
            .unwrap();
        self.found(output.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() / count as f64, state)
    }

    /// Hands `take` each chunk's output.
    pub(super) fn infer(
        &self,
        evaluation: &Evaluation,
        tensors: &[Tensor<1>],
        split: Split,
        mut take: impl FnMut(Tensor<5>),
    ) {
        let (progress, load) =
            (&mut Progress::default(), &mut |array, samples, slices| self.load(array, samples, slices));
        for units in split.chunks() {
            evaluation.output(tensors, progress, units, load).unwrap().into_iter().for_each(&mut take);
        }
    }

    /// In eval mode: the loss, and the output.
    pub(super) fn evaluate(&self, split: Split, is_fused: bool) -> [Vec<f32>; 2] {
        let (scheduler, tensors, mut outputs) =
            (Scheduler::new(self.graph.clone()), self.state().tensors, Vec::new());
        let [to_loss, to_output] = [self.graph.loss(""), self.graph.output("")]
            .map(|end| scheduler.evaluation(end, self.setting(split, is_fused, 2)));
        self.infer(&to_output, &tensors, split, |output| outputs.extend(values(output)));
        let (loss, _) =
            to_loss.loss(&tensors, &mut |array, samples, slices| self.load(array, samples, slices)).unwrap();
        [vec![loss as f32], outputs]
    }
}
