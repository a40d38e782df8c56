//! What follows from a program's list of calls alone.

use std::collections::{HashMap, HashSet};

use crate::formats::pt2::{Declared, OperatorCall, Program};

const MAX_CALLS: usize = 100_000;
const MAX_RANK: usize = 8;
/// In one tensor of the example.
const MAX_VALUES: usize = 1 << 36;

/// Their results may share the storage of their input.
pub(super) const VIEWS: [&str; 33] = [
    "alias",
    "broadcast_to",
    "chunk",
    "contiguous",
    "detach",
    "expand",
    "expand_as",
    "flatten",
    "mT",
    "moveaxis",
    "movedim",
    "narrow",
    "numpy_T",
    "permute",
    "ravel",
    "reshape",
    "reshape_as",
    "select",
    "slice",
    "split",
    "split_with_sizes",
    "squeeze",
    "swapaxes",
    "swapdims",
    "t",
    "tensor_split",
    "to",
    "transpose",
    "unbind",
    "unflatten",
    "unsqueeze",
    "view",
    "view_as",
];

/// Refuses a program that is too large, or in which a value is read before it is made.
pub(super) fn check(program: &Program) -> Result<(), String> {
    let Declared { shape, is_float, .. } = &program.input;
    if !(1..=5).contains(&shape.len()) || shape.contains(&0) || !is_float {
        return Err(format!(
            "the example has the shape {shape:?}; it must be a batch of floats with at most 5 axes"
        ));
    }
    let has_samples = |other: &&Declared| {
        other.is_float
            && other.shape.len() <= 5
            && other.shape.first() == shape.first()
            && !other.shape.contains(&0)
    };
    if let Some(Declared { name, shape: found, .. }) =
        program.other_inputs.iter().find(|other| !has_samples(other))
    {
        return Err(format!(
            "its input {name} has the shape {found:?}; it must be a batch of {} with at most 5 axes, of floats",
            shape[0]
        ));
    }
    if program.calls.len() > MAX_CALLS {
        return Err(format!(
            "the model has {} calls, and leanburn takes up to {MAX_CALLS}",
            program.calls.len()
        ));
    }
    if program.outputs.is_empty() || program.state.is_empty() {
        return Err("the model has no parameters, or returns no tensor".into());
    }
    let mut made = HashSet::new();
    let mut declare = |value: &Declared, operands: &mut dyn Iterator<Item = &String>| {
        if let Some(name) = operands.filter(|name| !made.contains(*name)).last() {
            return Err(format!("the graph is damaged or has a cycle: {name} is read before it is made"));
        }
        let values = value.shape.iter().fold(1usize, |values, &len| values.saturating_mul(len.max(1)));
        if value.shape.len() > MAX_RANK || values > MAX_VALUES {
            return Err(format!(
                "{} has over {MAX_RANK} axes or 2^36 values; export with a smaller example",
                value.name
            ));
        }
        made.insert(value.name.clone());
        Ok(())
    };
    let held = program
        .state
        .iter()
        .map(|tensor| &tensor.value)
        .chain(program.constants.iter().map(|tensor| &tensor.value));
    held.chain(program.inputs()).try_for_each(|value| declare(value, &mut std::iter::empty()))?;
    for call in &program.calls {
        let (first, others) =
            call.results.split_first().ok_or("the graph is damaged: a call has no result")?;
        declare(first, &mut call.operands())?;
        others.iter().try_for_each(|value| declare(value, &mut std::iter::empty()))?;
    }
    declare(&program.input, &mut program.outputs.iter())
}

pub(super) fn is_in_place(call: &OperatorCall) -> bool {
    call.base_name().ends_with('_') && !call.base_name().ends_with("__")
}

/// For each call, whether one of these `outputs` may depend on it. One that writes in place may change any view.
pub(super) fn needed_calls<'a>(program: &'a Program, outputs: &'a [String]) -> Vec<bool> {
    let mut bases = HashMap::new();
    for call in &program.calls {
        if let Some(operand) =
            call.operands().next().filter(|_| is_in_place(call) || VIEWS.contains(&call.base_name()))
        {
            let base = *bases.get(operand).unwrap_or(&operand);
            bases.extend(call.results.iter().map(|result| (&result.name, base)));
        }
    }
    let base = |name| *bases.get(name).unwrap_or(&name);
    let state: HashSet<_> = program.state.iter().map(|tensor| &tensor.value.name).collect();
    let (mut read, mut read_bases): (HashSet<_>, HashSet<_>) =
        outputs.iter().map(|output| (output, base(output))).unzip();
    let mut is_needed = vec![false; program.calls.len()];
    for (index, call) in program.calls.iter().enumerate().rev() {
        let written = base(&call.results[0].name);
        is_needed[index] = call.results.iter().any(|result| read.contains(&result.name))
            || is_in_place(call) && (read_bases.contains(written) || state.contains(written));
        for operand in call.operands().filter(|_| is_needed[index]) {
            read.insert(operand);
            read_bases.insert(base(operand));
        }
    }
    is_needed
}

/// The place of a sigmoid that the output is but for reshaping, and that nothing else reads. Losses want its input.
pub(super) fn last_sigmoid(program: &Program) -> Option<usize> {
    let mut name = &program.outputs[0];
    for (index, call) in program.calls.iter().enumerate().rev() {
        if call.operands().any(|operand| operand == name) {
            return None;
        }
        if call.results.iter().any(|result| result.name == *name) {
            match call.base_name() {
                "sigmoid" => return Some(index),
                operator if VIEWS.contains(&operator) => name = call.operands().next()?,
                _ => return None,
            }
            if program.calls[index + 1..]
                .iter()
                .flat_map(OperatorCall::operands)
                .any(|operand| operand == name)
            {
                return None;
            }
        }
    }
    None
}

/// The names of the values that hold whole numbers or truth values.
pub(super) fn whole_numbers(program: &Program) -> HashSet<&str> {
    let held = program
        .state
        .iter()
        .map(|tensor| &tensor.value)
        .chain(program.constants.iter().map(|tensor| &tensor.value));
    let values = held.chain(program.calls.iter().flat_map(|call| &call.results));
    values.filter(|value| !value.is_float).map(|value| &*value.name).collect()
}
