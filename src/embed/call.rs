//! One call of a module: the schedule's forward stages, and later its backward ones.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use burn::tensor::{Device, Tensor};

use super::array::{Array, Collector, Values, check_room};
use super::error::{Error, Result};
use super::module::Module;
use super::planning::{Planned, one_value};
use crate::graph::{Op, Statistics};
use crate::import::Port;
use crate::ops::gather::on_host;
use crate::random::{Key, Purpose};
use crate::schedule::spill::SpillFile;
use crate::schedule::{Executor, Paused, Shared, StepState};
use crate::size::FLOAT;
use crate::system::device;
use crate::system::lock;

/// What a forward pass leaves for its backward pass.
pub(super) struct Held {
    paused: Paused,
    shared: Shared,
    file: Option<SpillFile>,
    /// Of the boundaries that are kept in memory.
    pub(super) bytes: usize,
}

/// A call whose forward pass is done.
pub struct Call {
    module: Arc<Module>,
    planned: Arc<Planned>,
    samples: usize,
    dropout: Key,
    /// `None` once a backward pass has used it, or a later call has needed its memory.
    held: Arc<Mutex<Option<Held>>>,
}

/// What a forward pass gives.
pub struct Forward {
    /// The model's.
    pub outputs: Vec<Values>,
    /// The new running statistics, each with its place in the state.
    pub buffers: Vec<(usize, Values)>,
    /// For the backward pass.
    pub call: Call,
}

/// The gradient of each input, and then of each entry of the state, if it has one.
pub type Backward = Vec<Option<Values>>;

impl Port {
    fn batch_bytes(&self, samples: usize) -> usize {
        samples.saturating_mul(self.sample.iter().product::<usize>() * FLOAT)
    }
}

impl Call {
    /// Runs a forward pass. `arrays` are the inputs and then the state, and `tracked` says which of them get a
    /// gradient. `seed` keys any dropout.
    ///
    /// # Errors
    /// If an array does not fit the model, no plan fits the budget, or a GPU fails.
    pub fn forward(module: Arc<Module>, arrays: &[Array], tracked: &[bool], seed: u64) -> Result<Forward> {
        device::run(module.resources.device, || Ok(Self::start(module, arrays, tracked, seed)))?
    }

    /// From the same `arrays` as the forward pass had, and the `gradients` of those outputs that have one.
    ///
    /// # Errors
    /// If an array does not fit the model, or a GPU fails.
    pub fn backward(&self, arrays: &[Array], gradients: &[Option<Array>]) -> Result<Backward> {
        device::run(self.module.resources.device, || Ok(self.finish(arrays, gradients)))?
    }

    fn start(module: Arc<Module>, arrays: &[Array], tracked: &[bool], seed: u64) -> Result<Forward> {
        let samples = arrays.first().map_or(0, |first| first.shape()[0]);
        let (planned, dropout) = (module.plan(samples, tracked)?, Key::new(seed, Purpose::Dropout));
        let call = Self { module, planned, samples, dropout, held: Arc::default() };
        let (mut state, imported) = (call.state(arrays)?, &call.module.imported);
        check_room(imported.outputs.iter().map(|port| port.batch_bytes(samples)).sum())?;
        call.module.resources.make_room(call.planned.peak_bytes);

        let mut outputs: Vec<_> =
            imported.outputs.iter().map(|port| Collector::new(samples, &port.sample)).collect();
        let held = call.run_forward(&mut state, arrays, &mut |slot, samples, slices, chunk| {
            outputs[slot].put(samples, slices, &on_host(chunk));
        })?;
        if tracked.contains(&true) {
            *lock(&call.held) = Some(held);
            call.module.resources.wait(&call.held);
        }
        let outputs =
            outputs.into_iter().zip(&imported.outputs).map(|(all, port)| all.finish(port.shape(samples)));
        Ok(Forward { outputs: outputs.collect(), buffers: call.running_statistics(state), call })
    }

    fn finish(&self, arrays: &[Array], gradients: &[Option<Array>]) -> Result<Backward> {
        let (imported, samples, device) = (&self.module.imported, self.samples, self.device());
        let (inputs, outputs) = (&imported.inputs, &imported.outputs);
        if gradients.len() != outputs.len() {
            return Err(Error::value("model: it has another number of outputs"));
        }
        for (gradient, port) in gradients.iter().zip(outputs) {
            gradient.iter().try_for_each(|gradient| gradient.check(&port.shape(samples)))?;
        }
        let held = lock(&self.held).take();
        self.module.resources.make_room(self.planned.peak_bytes);
        let Held { paused, shared, file, .. } = match held {
            Some(held) => held,
            None => self.run_forward(&mut self.state(arrays)?, arrays, &mut |_, _, _, _| ())?,
        };

        let mut state = StepState { shared, ..self.state(arrays)? };
        let mut of_inputs: Vec<Option<Collector>> = inputs.iter().map(|_| None).collect();
        let load = &mut |array: usize, samples: Range<usize>, slices: Range<usize>| {
            let Some(output) = array.checked_sub(inputs.len()) else {
                return Ok(arrays[array].load(samples, slices, &device));
            };
            let len = samples.len() * slices.len() * outputs[output].sample[1..].iter().product::<usize>();
            let zeros = || Tensor::full([len], 0.0, &device);
            Ok(gradients[output].as_ref().map_or_else(zeros, |found| found.load(samples, slices, &device)))
        };
        let executor = Executor::new(
            &self.planned.schedule,
            &mut state,
            self.planned.split(samples),
            load,
            file.as_ref(),
        );
        executor.backward(paused, &mut |input, own, slices, chunk| {
            let all = of_inputs[input].get_or_insert_with(|| Collector::new(samples, &inputs[input].sample));
            all.put(own, slices, &on_host(chunk));
        })?;

        let of_inputs =
            of_inputs.into_iter().zip(inputs).map(|(all, port)| Some(all?.finish(port.shape(samples))));
        let of_state = state.gradients.into_iter().zip(&imported.graph.tensors);
        let found =
            of_inputs.chain(of_state.map(|(gradient, spec)| Some(Values::of(gradient?, spec.shape.clone()))));
        Ok(found
            .zip(self.reached(gradients))
            .map(|(found, is_reached)| found.filter(|_| is_reached))
            .collect())
    }

    fn device(&self) -> Device {
        self.module.resources.device.device()
    }

    /// Checks all `arrays`, and takes the state from them.
    fn state(&self, arrays: &[Array]) -> Result<StepState> {
        let (imported, device) = (&self.module.imported, self.device());
        let inputs = imported.inputs.iter().map(|port| port.shape(self.samples));
        let shapes: Vec<_> =
            inputs.chain(imported.graph.tensors.iter().map(|spec| spec.shape.clone())).collect();
        if shapes.len() != arrays.len() {
            return Err(Error::value(
                "model: its inputs or its state are not those that it was exported with",
            ));
        }
        arrays.iter().zip(&shapes).try_for_each(|(array, shape)| array.check(shape))?;
        if self.samples == 1
            && self.planned.graph.normalised_values(self.planned.end, &imported.input_shapes()) == 1
        {
            return Err(one_value());
        }
        if let Some((gpu, largest_buffer)) = self.planned.plan.gpu {
            device::reserve(gpu, largest_buffer);
        }
        let tensors = arrays[imported.inputs.len()..].iter().map(|array| match self.planned.plan.gpu {
            Some(_) => Tensor::from_data(array.flat().into_data(), &device),
            None => array.flat(),
        });
        Ok(StepState { dropout: Some(self.dropout), ..StepState::new(tensors.collect()) })
    }

    fn run_forward(
        &self,
        state: &mut StepState,
        arrays: &[Array],
        emit: crate::schedule::Emit,
    ) -> Result<Held> {
        let (Planned { schedule, estimate, plan, .. }, device) = (&*self.planned, self.device());
        let folder = self.module.resources.memory.spill.as_ref().filter(|_| plan.storage.uses_folder());
        let file = folder.map(|folder| SpillFile::create(folder, estimate.file_bytes)).transpose()?;
        let (split, load) = (self.planned.split(self.samples), &mut |array: usize, samples, slices| {
            Ok(arrays[array].load(samples, slices, &device))
        });
        let paused = Executor::new(schedule, state, split, load, file.as_ref()).forward(emit)?;
        Ok(Held {
            paused,
            shared: std::mem::take(&mut state.shared),
            file,
            bytes: schedule.paused_bytes(split),
        })
    }

    /// Those of the norms that have taken the batch into them.
    fn running_statistics(&self, state: StepState) -> Vec<(usize, Values)> {
        let (graph, mut places) = (&self.planned.graph, Vec::new());
        for (node, readers) in graph.nodes.iter().zip(graph.readers(self.planned.end)) {
            if let (Op::Norm(norm), 1..) = (&node.op, readers)
                && matches!(norm.statistics, Statistics::Tracked { .. })
            {
                places.extend_from_slice(norm.parts(&node.tensors).2);
            }
        }
        // A norm may be called more than once.
        places.sort_unstable();
        places.dedup();
        let mut tensors: Vec<_> = state.tensors.into_iter().map(Some).collect();
        let new = |place: usize| {
            Some((place, Values::of(tensors[place].take()?, graph.tensors[place].shape.clone())))
        };
        places.into_iter().filter_map(new).collect()
    }

    /// For each input and each entry of the state, whether an output that has one of these `gradients` depends on it.
    fn reached(&self, gradients: &[Option<Array>]) -> Vec<bool> {
        let (imported, inputs) = (&self.module.imported, self.module.imported.inputs.len());
        let mut is_reached = vec![false; inputs + imported.graph.tensors.len()];
        for (port, _) in imported.outputs.iter().zip(gradients).filter(|(_, gradient)| gradient.is_some()) {
            for (node, _) in
                imported.graph.nodes.iter().zip(imported.graph.readers(port.node)).filter(|found| found.1 > 0)
            {
                node.tensors.iter().for_each(|&tensor| is_reached[inputs + tensor] = true);
                if let Op::Input(input) = node.op {
                    is_reached[input] = true;
                }
            }
        }
        is_reached
    }
}
