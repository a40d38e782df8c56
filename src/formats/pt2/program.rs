//! An exported model's graph without its weights, as trained weights carry it.

use std::io::{BufReader, BufWriter, Read};

use data_encoding::BASE64;
use flate2::Compression;
use flate2::read::ZlibDecoder;
use flate2::write::ZlibEncoder;
use serde::{Deserialize, Serialize};

/// What the text of a graph starts with: its format's version.
const FORMAT_PREFIX: &str = "1:";

/// Shapes are those of the example that the model was exported with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Program {
    pub(crate) input: Declared,
    /// Only the Python package runs a model that has any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) other_inputs: Vec<Declared>,
    pub(crate) state: Vec<StateTensor>,
    pub(crate) constants: Vec<ConstantTensor>,
    /// In the order in which they ran.
    pub(crate) calls: Vec<OperatorCall>,
    /// The names of values.
    pub(crate) outputs: Vec<String>,
}

/// A tensor that calls refer to by its name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Declared {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) is_float: bool,
}

/// An entry of the state dictionary.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StateTensor {
    pub(crate) value: Declared,
    pub(crate) key: String,
    pub(crate) is_parameter: bool,
    pub(crate) requires_grad: bool,
    /// The place of an earlier entry that is the same tensor.
    pub(crate) tied_to: Option<usize>,
}

/// A tensor that the state dictionary leaves out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ConstantTensor {
    pub(crate) value: Declared,
    /// Of each f32, since JSON has no infinity.
    pub(crate) bits: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct OperatorCall {
    /// Without its namespace if that is ATen's, as in `conv2d.default`.
    pub(crate) operator: String,
    /// The path of the innermost module that made the call. It is empty for the model itself.
    pub(crate) module: String,
    /// Whether that module is one of PyTorch's own layers.
    pub(crate) is_in_layer: bool,
    /// By the names in the operator's signature. Those at their defaults may be absent.
    pub(crate) arguments: Vec<(String, Argument)>,
    pub(crate) results: Vec<Declared>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Argument {
    Tensor(String),
    Tensors(Vec<String>),
    Int(i64),
    Ints(Vec<i64>),
    /// Whole numbers of which some follow from the sizes of a dynamic axis.
    Sizes(Vec<i64>),
    Float(f64),
    Floats(Vec<f64>),
    Bool(bool),
    /// Also a float that JSON cannot hold, such as `Infinity`.
    Text(String),
    /// Of a kind that no supported operator takes.
    Other,
}

impl OperatorCall {
    /// The operator's name without its overload.
    pub(crate) fn base_name(&self) -> &str {
        self.operator.rsplit_once('.').map_or(&self.operator, |(name, _)| name)
    }

    /// The names of the tensors that it reads.
    pub(crate) fn operands(&self) -> impl Iterator<Item = &String> {
        self.arguments.iter().flat_map(|(_, argument)| match argument {
            Argument::Tensor(name) => std::slice::from_ref(name),
            Argument::Tensors(names) => names,
            _ => &[],
        })
    }
}

impl Program {
    pub(crate) fn inputs(&self) -> impl Iterator<Item = &Declared> {
        [&self.input].into_iter().chain(&self.other_inputs)
    }

    /// One line: the format's version, and then JSON, deflated, in Base64.
    pub(crate) fn to_text(&self) -> String {
        let mut writer = BufWriter::new(ZlibEncoder::new(Vec::new(), Compression::default()));
        serde_json::to_writer(&mut writer, self).expect("plain data");
        let bytes = writer.into_inner().map_err(Into::into).and_then(ZlibEncoder::finish);
        format!("{FORMAT_PREFIX}{}", BASE64.encode(&bytes.expect("it writes to memory")))
    }

    pub(crate) fn from_text(text: &str) -> Result<Self, String> {
        let encoded = text
            .strip_prefix(FORMAT_PREFIX)
            .ok_or("this graph is in a format that this leanburn does not read; upgrade leanburn")?;
        let damaged = |error: &dyn std::fmt::Display| format!("this graph is damaged ({error})");
        let bytes = BASE64.decode(encoded.as_bytes()).map_err(|error| damaged(&error))?;
        let json = ZlibDecoder::new(&bytes[..]).take(super::MAX_JSON_BYTES);
        serde_json::from_reader(BufReader::new(json)).map_err(|error| damaged(&error))
    }

    /// One linear layer from one feature to two, for where any model will do.
    pub(crate) fn smallest() -> Self {
        let declared =
            |name: &str, shape: &[usize]| Declared { name: name.into(), shape: shape.into(), is_float: true };
        let value = declared("weight", &[2, 1]);
        let weight = StateTensor {
            value,
            key: "weight".into(),
            is_parameter: true,
            requires_grad: true,
            tied_to: None,
        };
        let call = OperatorCall {
            operator: "linear.default".into(),
            module: String::new(),
            is_in_layer: true,
            arguments: ["input", "weight"].map(|name| (name.into(), Argument::Tensor(name.into()))).into(),
            results: vec![declared("output", &[2, 2])],
        };
        Self {
            input: declared("input", &[2, 1]),
            other_inputs: Vec::new(),
            state: vec![weight],
            constants: Vec::new(),
            calls: vec![call],
            outputs: vec!["output".into()],
        }
    }
}
