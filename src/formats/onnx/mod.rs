//! Building and writing an ONNX graph that computes in f32.

mod messages;

use prost::Message;

use super::atomic::AtomicFile;
use super::element::Element;
use super::weights::{NOTE_KEY, Note, Stored};
use crate::error::{Error, Result};
use crate::size::Bytes;

/// The first with `ScatterElements` that adds, and the version of the file format that came with it.
const OPSET: i64 = 16;
const IR_VERSION: i64 = 8;
/// Protocol buffers end at 2 GiB. This leaves room for the nodes.
const LARGEST_WEIGHTS: usize = (1 << 31) - (1 << 24);

/// The name of a value in a graph.
pub(crate) type Name = String;

#[derive(Clone, Copy)]
pub(crate) enum Dim {
    Fixed(usize),
    Named(&'static str),
}

pub(crate) enum Attribute {
    Float(f32),
    Int(i64),
    Ints(Vec<i64>),
    Text(&'static str),
    Type(Element),
}

/// Nodes read the model's tensors by name; [`write`](Self::write) adds those that any node reads.
#[derive(Default)]
pub(crate) struct Graph(messages::Graph);

fn data_type(element: Element) -> i32 {
    match element {
        Element::F32 => 1,
        Element::I64 => 7,
        Element::F16 => 10,
        Element::Bf16 => 16,
        other => unreachable!("no graph holds {other:?}"),
    }
}

fn node(op: &str, inputs: &[&str], output: &str, attributes: Vec<(&str, Attribute)>) -> messages::Node {
    let attribute = |(name, value): (&str, Attribute)| {
        let blank = messages::Attribute { name: name.into(), ..Default::default() };
        match value {
            Attribute::Float(value) => messages::Attribute { kind: 1, float: Some(value), ..blank },
            Attribute::Int(value) => messages::Attribute { kind: 2, int: Some(value), ..blank },
            Attribute::Type(element) => {
                messages::Attribute { kind: 2, int: Some(data_type(element).into()), ..blank }
            }
            Attribute::Text(text) => messages::Attribute { kind: 3, text: Some(text.into()), ..blank },
            Attribute::Ints(ints) => messages::Attribute { kind: 7, ints, ..blank },
        }
    };
    messages::Node {
        inputs: inputs.iter().map(|&input| input.into()).collect(),
        outputs: vec![output.into()],
        name: output.into(),
        op_type: op.into(),
        attributes: attributes.into_iter().map(attribute).collect(),
    }
}

fn value_info(name: &str, dims: &[Dim]) -> messages::ValueInfo {
    let dimension = |dim: &Dim| match *dim {
        Dim::Fixed(size) => messages::Dimension { value: Some(size as i64), param: None },
        Dim::Named(name) => messages::Dimension { value: None, param: Some(name.into()) },
    };
    let shape = Some(messages::Shape { dims: dims.iter().map(dimension).collect() });
    let tensor = Some(messages::TensorType { element: data_type(Element::F32), shape });
    messages::ValueInfo { name: name.into(), kind: Some(messages::Type { tensor }) }
}

impl Graph {
    pub(crate) fn input(&mut self, name: &str, dims: &[Dim]) -> Name {
        self.0.inputs.push(value_info(name, dims));
        name.into()
    }

    pub(crate) fn output(&mut self, name: &str, value: &str, dims: &[Dim]) {
        self.0.nodes.push(node("Identity", &[value], name, Vec::new()));
        self.0.outputs.push(value_info(name, dims));
    }

    pub(crate) fn op(&mut self, op: &str, inputs: &[&str]) -> Name {
        self.op_with(op, inputs, Vec::new())
    }

    pub(crate) fn op_with(&mut self, op: &str, inputs: &[&str], attributes: Vec<(&str, Attribute)>) -> Name {
        let output = format!("{op}_{}", self.0.nodes.len());
        self.0.nodes.push(node(op, inputs, &output, attributes));
        output
    }

    /// An op on a value and constant lists of integers, such as axes or a shape.
    pub(crate) fn op_on_lists(&mut self, op: &str, value: &str, lists: &[&[i64]]) -> Name {
        let lists: Vec<_> = lists.iter().map(|list| self.ints(list)).collect();
        self.op(op, &[value].into_iter().chain(lists.iter().map(String::as_str)).collect::<Vec<_>>())
    }

    /// An op on a value and constant numbers.
    pub(crate) fn op_on_numbers(&mut self, op: &str, value: &str, numbers: &[f32]) -> Name {
        let numbers: Vec<_> = numbers.iter().map(|&number| self.floats(&[], &[number])).collect();
        self.op(op, &[value].into_iter().chain(numbers.iter().map(String::as_str)).collect::<Vec<_>>())
    }

    pub(crate) fn slice(&mut self, value: &str, axis: i64, range: std::ops::Range<usize>) -> Name {
        self.op_on_lists("Slice", value, &[&[range.start as i64], &[range.end as i64], &[axis]])
    }

    pub(crate) fn ints(&mut self, values: &[i64]) -> Name {
        self.constant(
            Element::I64,
            &[values.len()],
            values.iter().flat_map(|value| value.to_le_bytes()).collect(),
        )
    }

    pub(crate) fn floats(&mut self, shape: &[usize], values: &[f32]) -> Name {
        self.constant(Element::F32, shape, values.iter().flat_map(|value| value.to_le_bytes()).collect())
    }

    fn constant(&mut self, element: Element, shape: &[usize], bytes: Vec<u8>) -> Name {
        let name = format!("constant_{}", self.0.initializers.len());
        self.initialize(&name, element, shape, bytes);
        name
    }

    fn initialize(&mut self, name: &str, element: Element, shape: &[usize], raw_data: Vec<u8>) {
        let dims = shape.iter().map(|&axis| axis as i64).collect();
        self.0.initializers.push(messages::Tensor {
            dims,
            data_type: data_type(element),
            name: name.into(),
            raw_data,
        });
    }

    /// Tensors of half precision are widened by the graph, which therefore runs wherever f32 does.
    pub(crate) fn write(
        mut self,
        file: AtomicFile,
        name: &str,
        mut tensors: Vec<Stored>,
        note: &Note,
    ) -> Result<()> {
        tensors.retain(|tensor| self.0.nodes.iter().any(|node| node.inputs.contains(&tensor.name)));
        let bytes: usize = tensors.iter().map(Stored::byte_len).sum();
        if bytes > LARGEST_WEIGHTS {
            let problem = format!("the weights take {}, and an ONNX file ends at 2 GiB", Bytes(bytes));
            return Err(Error::file(
                file.path(),
                format_args!("{problem}; use --dtype f16, or .safetensors"),
            ));
        }
        for tensor in tensors {
            let mut stored = tensor.name.clone();
            if tensor.element != Element::F32 {
                stored = format!("{stored}.{}", tensor.element.name());
                let widen =
                    node("Cast", &[&stored], &tensor.name, vec![("to", Attribute::Type(Element::F32))]);
                self.0.nodes.insert(0, widen);
            }
            self.initialize(&stored, tensor.element, &tensor.shape, tensor.bytes()?);
        }
        let model = messages::Model {
            ir_version: IR_VERSION,
            producer_name: env!("CARGO_PKG_NAME").into(),
            producer_version: env!("CARGO_PKG_VERSION").into(),
            graph: Some(messages::Graph { name: name.into(), ..self.0 }),
            opset_import: vec![messages::OperatorSet { version: OPSET }],
            metadata_props: vec![messages::Property { key: NOTE_KEY.into(), value: note.to_json() }],
        };
        file.finish_with(model.encode_to_vec())
    }
}
