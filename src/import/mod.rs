//! A program that PyTorch exported, as a graph.
//!
//! Each call becomes a few nodes, by the operator's definition, and the shapes that they give are checked against
//! those in the file. The batch's axis is followed through every call, and none but a BatchNorm may compute along it.

mod arguments;
mod arithmetic;
mod builder;
mod creation;
mod norms;
mod products;
mod program;
mod reductions;
mod resampling;
mod reshaping;
mod slicing;
#[cfg(test)]
mod tests;
mod values;

use std::collections::{HashMap, HashSet};

use arguments::Arguments;
pub(crate) use builder::array_order;
use builder::{Axis, Builder, Lowered, View};
use program::{VIEWS, check, is_in_place, last_sigmoid, needed_calls, whole_numbers};
use values::{Content, Values};

use crate::data::Layout;
use crate::formats::pt2::{Argument, Declared, OperatorCall, Program};
use crate::graph::{Function, Graph, Init, NodeId, Role, TensorSpec};

/// The problems that a refusal lists.
const MAX_LISTED: usize = 200;

/// They give their input as it is.
const IDENTITIES: [&str; 9] = [
    "alias",
    "contiguous",
    "to",
    "type_as",
    "clone",
    "_to_copy",
    "lift_fresh_copy",
    "lift_fresh",
    "positive",
];

/// A model with one input and one output. Images and grids have their channels last in both.
pub(crate) struct Network {
    /// Its one input is array 0.
    pub(crate) graph: Graph,
    /// What the model computes before a last sigmoid, or else its output.
    pub(crate) logits: NodeId,
    /// The name of that sigmoid.
    pub(crate) sigmoid: Option<String>,
    /// Of one sample of the example.
    pub(crate) input_shape: Vec<usize>,
    pub(crate) output_shape: Vec<usize>,
}

impl Network {
    /// Adds it to a graph, with its names after `prefix`. Returns the node of its logits, and that of its output.
    pub(crate) fn add_to(&self, graph: &mut Graph, prefix: &str, input: NodeId) -> [NodeId; 2] {
        let logits = graph.append(&self.graph, self.logits, prefix, input);
        let output = self
            .sigmoid
            .as_ref()
            .map(|name| graph.function(&format!("{prefix}{name}"), Function::Sigmoid, logits));
        [logits, output.unwrap_or(logits)]
    }
}

/// A model with any number of inputs and outputs. Its inputs are the graph's arrays, in order.
pub(crate) struct Imported {
    pub(crate) graph: Graph,
    pub(crate) inputs: Vec<Port>,
    pub(crate) outputs: Vec<Port>,
    /// The name of a last sigmoid that has been left out.
    sigmoid: Option<String>,
}

/// An input or an output.
pub(crate) struct Port {
    pub(crate) node: NodeId,
    /// Of one sample of the example, as the graph has it.
    pub(crate) sample: Vec<usize>,
    /// PyTorch's, with the axis of the samples.
    rank: usize,
}

impl Port {
    /// PyTorch's, for so many `samples`.
    pub(crate) fn shape(&self, samples: usize) -> Vec<usize> {
        [&[samples], &Layout::ChannelsFirst.outer(&self.sample)[..self.rank - 1]].concat()
    }
}

impl Imported {
    pub(crate) fn input_shapes(&self) -> Vec<Vec<usize>> {
        self.inputs.iter().map(|input| input.sample.clone()).collect()
    }
}

/// Of the first output. The error lists every call that stands in the way.
pub(crate) fn network(program: &Program) -> Result<Network, String> {
    if let count @ 2.. = program.inputs().count() {
        return Err(format!("the model takes {count} tensors; wrap it in a module whose forward takes one"));
    }
    if let shape @ ([] | [_]) = &program.input.shape[..] {
        return Err(format!(
            "the example has the shape {shape:?}; it must be a batch of floats with 2 to 5 axes"
        ));
    }
    check(program)?;
    let Imported { graph, mut inputs, mut outputs, sigmoid } =
        import(program, &program.outputs[..1], last_sigmoid(program))?;
    let (input, output) = (inputs.remove(0), outputs.remove(0));
    Ok(Network {
        graph,
        logits: output.node,
        sigmoid,
        input_shape: input.sample,
        output_shape: output.sample,
    })
}

/// As [`network`], with nothing left out.
pub(crate) fn with_all_outputs(program: &Program) -> Result<Imported, String> {
    check(program)?;
    import(program, &program.outputs, None)
}

/// As far as these `outputs`, and without the call at the place `sigmoid`.
fn import(program: &Program, outputs: &[String], sigmoid: Option<usize>) -> Result<Imported, String> {
    let mut importer = Importer::new(program)?;
    let (is_needed, mut problems, mut sigmoid_name) = (needed_calls(program, outputs), Vec::new(), None);
    for (index, call) in program.calls.iter().enumerate().filter(|(index, _)| is_needed[*index]) {
        importer.builder.name = importer.name_of(call);
        let outcome = if Some(index) == sigmoid {
            sigmoid_name = Some(importer.builder.name.clone());
            importer.import(call, "alias")
        } else {
            importer.import(call, call.base_name())
        };
        if let Err(problem) = outcome {
            problems.push(format!("{} ({}): {problem}", importer.builder.name, call.operator));
            // Later calls are still checked, on results that have only a shape.
            for result in &call.results {
                let shape: Vec<_> = result.shape.iter().map(|&len| len.max(1)).collect();
                importer.values.define(&result.name, Content::View(importer.builder.input(0, &shape)));
            }
        }
    }
    if !problems.is_empty() {
        let rest = problems.len().saturating_sub(MAX_LISTED);
        problems.truncate(MAX_LISTED);
        problems.extend((rest > 0).then(|| format!("and {rest} more")));
        return Err(format!(
            "leanburn cannot run these layers; replace them, and export again:\n  {}",
            problems.join("\n  ")
        ));
    }
    let Importer { mut builder, values, .. } = importer;
    builder.name.clear();
    let mut finish = |output: &String| -> Lowered<Port> {
        let view = values.read(output, "", &mut builder)?;
        let view = builder.batched(&view).ok().filter(|view| view.axes[0].len == 1 && view.rank() <= 5);
        let view = view.ok_or("it needs the samples along its first axis, and at most five axes")?;
        let node = builder.dense(&view, &array_order(view.rank()))?;
        Ok(Port { node, sample: builder.shapes[node].clone(), rank: view.rank() })
    };
    let outputs = outputs.iter().map(&mut finish).collect::<Lowered<_>>();
    let outputs = outputs.map_err(|problem| format!("the model's output: {problem}"))?;
    // The inputs are the first nodes.
    let input = |(node, input): (NodeId, &Declared)| Port {
        node,
        sample: builder.shapes[node].clone(),
        rank: input.shape.len(),
    };
    let inputs = program.inputs().enumerate().map(input).collect();
    Ok(Imported { graph: builder.graph, inputs, outputs, sigmoid: sigmoid_name })
}

struct Importer<'a> {
    builder: Builder,
    values: Values<'a>,
    whole_numbers: HashSet<&'a str>,
    /// How many calls outside PyTorch's layers have had each name.
    name_counts: HashMap<String, usize>,
}

impl<'a> Importer<'a> {
    fn new(program: &'a Program) -> Lowered<Self> {
        let (mut graph, mut values, mut places) = (Graph::default(), Values::default(), Vec::new());
        for tensor in &program.state {
            let place = match tensor.tied_to {
                Some(first) => {
                    *places.get(first).ok_or("the graph is damaged: a tensor is tied to a later one")?
                }
                None => graph.tensors.len(),
            };
            if let Some(spec) = graph.tensors.get_mut(place) {
                spec.aliases.push(tensor.key.clone());
            } else {
                let is_counter = tensor.key.ends_with(norms::COUNTER) && tensor.value.shape.is_empty();
                let role = match () {
                    () if tensor.is_parameter => Role::Parameter,
                    () if is_counter => Role::Counter,
                    () => Role::Buffer,
                };
                let spec = TensorSpec::new(
                    tensor.key.clone(),
                    tensor.value.shape.clone(),
                    role,
                    Init::Constant(0.0),
                );
                graph.tensors.push(TensorSpec { is_frozen: !tensor.requires_grad, ..spec });
            }
            places.push(place);
            values.define(&tensor.value.name, Content::State(place));
        }
        let mut builder = Builder::new(graph, program.input.shape[0]);
        for (array, input) in program.inputs().enumerate() {
            values.define(&input.name, Content::View(builder.input(array, &input.shape)));
        }
        for tensor in &program.constants {
            let value = |index| tensor.bits.get(index).map_or(f32::NAN, |&bits| f32::from_bits(bits));
            let view = builder.constant(&tensor.value.shape, value);
            values.define(&tensor.value.name, view.map_or(Content::Missing, Content::View));
        }
        Ok(Self { builder, values, whole_numbers: whole_numbers(program), name_counts: HashMap::new() })
    }

    /// A layer's own name. A function that another module calls is named after both, as in `block.relu_1`.
    fn name_of(&mut self, call: &OperatorCall) -> String {
        let is_own = |name: &String| {
            self.values
                .state(name)
                .is_some_and(|tensor| self.builder.graph.tensors[tensor].layer() == call.module)
        };
        let has_weight = matches!(call.arguments.get(1), Some((name, Argument::Tensor(value))) if name == "weight" && is_own(value));
        if !call.module.is_empty() && (call.is_in_layer || has_weight) {
            return call.module.clone();
        }
        let operator = call.base_name().trim_matches('_');
        let name =
            if call.module.is_empty() { operator.into() } else { format!("{}.{operator}", call.module) };
        let count = self.name_counts.entry(name.clone()).or_default();
        *count += 1;
        if *count == 1 { name } else { format!("{name}_{}", *count - 1) }
    }

    /// Adds the call as if it were of `operator`, and names its results.
    fn import(&mut self, call: &'a OperatorCall, operator: &str) -> Lowered<()> {
        let (operator, first) = (
            if is_in_place(call) { &operator[..operator.len() - 1] } else { operator },
            call.operands().next(),
        );
        let written = first.and_then(|name| self.values.state(name)).filter(|_| is_in_place(call));
        // The norm's own node counts its batches.
        if let Some(counter) =
            written.filter(|&tensor| self.builder.graph.tensors[tensor].role == Role::Counter)
        {
            self.values.define(&call.results[0].name, Content::State(counter));
            return Ok(());
        }
        let mut views = HashMap::new();
        for name in call.operands() {
            views.insert(name.as_str(), self.values.read(name, &call.module, &mut self.builder)?);
        }
        let mut results = self.lower(operator, &Arguments { call, views })?.into_iter();
        for declared in &call.results {
            let Some(view) = results.next() else {
                self.values.define(&declared.name, Content::Missing);
                continue;
            };
            let shape = self.builder.shape(&view);
            if shape != declared.shape {
                return Err(format!("it gives {shape:?} here, and {:?} in PyTorch", declared.shape));
            }
            self.builder.note_axes(&view);
            match first {
                Some(base) if VIEWS.contains(&operator) => {
                    self.values.define_view(&declared.name, view, base)
                }
                Some(base) if is_in_place(call) => self.values.overwrite(&declared.name, view, base)?,
                _ => self.values.define(&declared.name, Content::View(view)),
            }
        }
        Ok(())
    }

    fn lower(&mut self, operator: &str, arguments: &Arguments) -> Lowered<Vec<View>> {
        let (builder, result) = (&mut self.builder, &arguments.call.results[0]);
        if result.shape.contains(&0) {
            return Err("its output is empty, or has a size that depends on the data".into());
        }
        // Whole numbers are held as floats, so only those that are made or moved are right.
        let is_exact = VIEWS.contains(&operator) && operator != "to"
            || ["arange", "meshgrid", "stack", "cat", "lift_fresh_copy"].contains(&operator);
        let unsupported = || Err("this operator is not supported".into());
        if !result.is_float && !is_exact {
            return Err("it gives whole numbers or truth values, which are not supported".into());
        }
        if matches!(arguments.get("attn_mask"), Some(Argument::Tensor(mask)) if self.whole_numbers.contains(&**mask))
        {
            return Err(
                "its mask holds truth values; pass one of floats, which is added to the scores".into()
            );
        }
        if let Some(views) = builder.creation(operator, arguments)? {
            return Ok(views);
        }
        let Ok(view) = arguments.first() else { return unsupported() };
        match operator {
            _ if IDENTITIES.contains(&operator) => return Ok(vec![view.clone()]),
            "detach" => return Ok(vec![builder.detach(view)?]),
            "copy" => return Ok(vec![builder.expand(arguments.tensor("src")?, &result.shape)?]),
            _ => {}
        }
        for lower in
            [Builder::element_wise, Builder::product, Builder::norm, Builder::resampling, Builder::reshaping]
        {
            if let Some(view) = lower(builder, operator, arguments)? {
                return Ok(vec![view]);
            }
        }
        for lower in [Builder::reduction, Builder::slicing] {
            if let Some(views) = lower(builder, operator, arguments)? {
                return Ok(views);
            }
        }
        unsupported()
    }
}

impl Builder {
    /// Records how `summary` is to show a node that the latest call has made, if it stores its axes in another order.
    fn note_axes(&mut self, view: &View) {
        if view.axes.first() == Some(&Axis::BATCH)
            && view.rank() > 1
            && self.graph.nodes[view.node].name == self.name
        {
            let places = array_order(view.rank()).into_iter().map(|axis| view.axes[axis].place).collect();
            self.graph.shown_axes.insert(self.name.clone(), places);
        }
    }
}
