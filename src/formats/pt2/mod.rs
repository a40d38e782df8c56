//! What `torch.export.save` writes: a zip archive with a graph as JSON, and raw tensors. Its pickles are never read.

mod program;
mod schema;

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

pub(crate) use program::{Argument, ConstantTensor, Declared, OperatorCall, Program, StateTensor};
use schema::{ExportedProgram, GraphModule, InputSpec, PayloadConfig, Versioned};
use serde::de::DeserializeOwned;
use zip::{CompressionMethod, ZipArchive};

use super::element::Element;
use super::strided::StridedView;
use crate::error::{Error, Result};

/// The line of Python that makes such a file.
pub(crate) const EXPORT_LINE: &str =
    r#"torch.export.save(torch.export.export(model.train(), (example,)), "net.pt2")"#;
/// DenseNet-121's graph has 1.5 MB.
const MAX_JSON_BYTES: u64 = 1 << 28;
/// In all tensors outside the state dictionary, which are held with the graph.
const MAX_CONSTANT_VALUES: usize = 1 << 24;
/// How many times larger a deflated member can truly be.
const MAX_INFLATION: u64 = 1032;
const OLD_PYTORCH: &str = "an older PyTorch wrote this, with its weights in a pickle, so upgrade PyTorch";
const FORMAT_MEMBER: &str = "archive_format";
const GRAPH_MEMBER: &str = "models/model.json";

/// Where a tensor lies. It has been checked against the length of its member.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Located {
    member: String,
    element: Element,
    pub(crate) view: StridedView,
    requires_grad: bool,
}

pub(crate) struct Pt2File {
    path: PathBuf,
    archive: ZipArchive<BufReader<File>>,
    /// What the names of all members start with.
    folder: String,
    length: u64,
    is_big_endian: bool,
}

fn damaged(path: &Path, problem: impl Display) -> Error {
    Error::file(
        path,
        format_args!(
            "this .pt2 is damaged ({problem}); copy it again, or export it again with\n  {EXPORT_LINE}"
        ),
    )
}

fn not_exported(path: &Path, what: &str) -> Error {
    Error::file(path, format_args!("{what}; make the right file with\n  {EXPORT_LINE}"))
}

/// The folder of the member with this name that lies least deep.
fn folder_of(archive: &ZipArchive<BufReader<File>>, member: &str) -> Option<String> {
    let folders =
        archive.file_names().flatten().filter_map(|name| name.strip_suffix(member).map(String::from));
    folders.filter(|folder| folder.is_empty() || folder.ends_with('/')).min_by_key(String::len)
}

/// Whether a zip archive says that it is a `.pt2`.
pub(crate) fn is_one(path: &Path) -> bool {
    let archive = File::open(path).ok().and_then(|file| super::open_zip(file).ok());
    archive.is_some_and(|archive| folder_of(&archive, FORMAT_MEMBER).is_some())
}

impl Pt2File {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let (file, length) = super::open(path)?;
        let mut start = Vec::new();
        (&file).take(9).read_to_end(&mut start).map_err(Error::reading(path))?;
        let state_dict = "this file holds weights but no graph";
        match start[..] {
            [b'P', b'K', ..] => {}
            [_, _, _, _, 0, 0, 0, 0, b'{'] | [0x80, ..] => return Err(not_exported(path, state_dict)),
            // Protobuf's tag of the first field, ONNX's `ir_version`.
            [0x08, ..] => {
                return Err(not_exported(
                    path,
                    "this is ONNX, which has lost the layers' names and training mode",
                ));
            }
            _ => return Err(not_exported(path, "this is not a .pt2 file")),
        }
        let archive = super::open_zip(file).map_err(|error| damaged(path, error))?;
        let has = |member| folder_of(&archive, member).is_some();
        let Some(folder) = folder_of(&archive, FORMAT_MEMBER).filter(|_| has(GRAPH_MEMBER)) else {
            return Err(not_exported(
                path,
                match () {
                    () if has("constants.pkl") => "this is TorchScript",
                    () if has("data.pkl") => state_dict,
                    () if has("serialized_exported_program.json") => OLD_PYTORCH,
                    () => "this archive holds no exported model",
                },
            ));
        };
        let mut file = Self { path: path.into(), archive, folder, length, is_big_endian: false };
        let version = file.word("archive_version")?;
        if version != "0" {
            return Err(file.unknown_version(format_args!("archive version {version}"), 0));
        }
        file.is_big_endian = file.word("byteorder").is_ok_and(|order| order == "big");
        Ok(file)
    }

    fn unknown_version(&self, found: impl Display, known: u64) -> Error {
        let advice = "upgrade leanburn, or export it with PyTorch 2.13";
        Error::file(
            &self.path,
            format_args!("it has {found}, and this leanburn reads version {known}; {advice}"),
        )
    }

    /// Runs `read` on a member, and then checks all of the member against its checksum.
    fn member<T>(&mut self, name: &str, read: impl FnOnce(&mut dyn Read) -> io::Result<T>) -> Result<T> {
        let whole = || -> io::Result<T> {
            let mut member = self.archive.by_name(&format!("{}{name}", self.folder))?;
            let found = read(&mut member)?;
            io::copy(&mut member, &mut io::sink()).map(|_| found)
        };
        whole().map_err(|error| damaged(&self.path, format_args!("{name}: {error}")))
    }

    fn word(&mut self, member: &str) -> Result<String> {
        self.member(member, |member| io::read_to_string(member.take(16))).map(|text| text.trim().into())
    }

    fn json<T: DeserializeOwned>(&mut self, member: &str) -> Result<T> {
        self.member(member, |member| {
            Ok(serde_json::from_reader(BufReader::new(member.take(MAX_JSON_BYTES)))?)
        })
    }

    /// The bytes that a member holds, if the file is long enough for that.
    fn member_bytes(&mut self, name: &str) -> Option<u64> {
        let member = self.archive.by_name(&format!("{}{name}", self.folder)).ok()?;
        let inflation = if member.compression() == CompressionMethod::Stored { 1 } else { MAX_INFLATION };
        let most = member.compressed_size().min(self.length).saturating_mul(inflation);
        Some(member.size()).filter(|&size| size <= most)
    }

    /// The state dictionary.
    pub(crate) fn weights(&mut self) -> Result<HashMap<String, Located>> {
        self.index("weights")
    }

    fn index(&mut self, kind: &str) -> Result<HashMap<String, Located>> {
        let member = format!("data/{kind}/model_{kind}_config.json");
        if self.member_bytes(&member).is_none()
            && self.member_bytes(&format!("data/{kind}/model.pt")).is_some()
        {
            return Err(not_exported(&self.path, OLD_PYTORCH));
        }
        let mut located = HashMap::new();
        for (name, payload) in self.json::<PayloadConfig>(&member)?.config {
            let meta = payload.tensor_meta.filter(|_| !payload.use_pickle);
            let Some((element, meta)) = meta.and_then(|meta| Some((meta.element()?, meta))) else {
                let problem = format!(
                    "{name} is not a plain tensor of real numbers; export the model in f32, unquantised"
                );
                return Err(Error::file(&self.path, problem));
            };
            let Some((shape, (offset, strides))) = meta.shape().zip(meta.layout()) else {
                return Err(damaged(&self.path, format_args!("{name} has no shape")));
            };
            let (member, view) =
                (format!("data/{kind}/{}", payload.path_name), StridedView { offset, shape, strides });
            let held = self.member_bytes(&member).unwrap_or(0);
            let claimed = view.bytes(element).end.max(view.len().saturating_mul(element.size()) as u64);
            if claimed > held {
                return Err(damaged(
                    &self.path,
                    format_args!("{name} claims {claimed} bytes, and the file holds {held} for it"),
                ));
            }
            located.insert(name, Located { member, element, view, requires_grad: meta.requires_grad });
        }
        Ok(located)
    }

    /// Fills `values` in row-major order.
    pub(crate) fn read(&mut self, tensor: &Located, values: &mut [f32]) -> Result<()> {
        let range = tensor.view.bytes(tensor.element);
        let bytes = self.member(&tensor.member, |member| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            io::copy(&mut member.take(range.start), &mut io::sink())?;
            member.read_exact(&mut bytes).map(|()| bytes)
        })?;
        tensor.view.decode(&bytes, tensor.element, self.is_big_endian, values);
        Ok(())
    }

    pub(crate) fn program(&mut self) -> Result<Program> {
        // The version comes first, since another schema may not parse.
        let major = self.json::<Versioned>(GRAPH_MEMBER)?.schema_version.major;
        if major != schema::MAJOR_VERSION {
            return Err(self.unknown_version(format_args!("schema version {major}"), schema::MAJOR_VERSION));
        }
        let GraphModule { mut graph, signature } = self.json::<ExportedProgram>(GRAPH_MEMBER)?.graph_module;
        let (weights, constants, path) = (self.weights()?, self.index("constants")?, self.path.clone());
        let broken = |problem: String| damaged(&path, problem);
        let mut calls = Vec::new();
        for node in std::mem::take(&mut graph.nodes) {
            calls.push(graph.call(node).map_err(broken)?);
        }
        // Those without a result compute or assert sizes.
        calls.retain(|call| !call.results.is_empty());

        let (mut inputs, mut state, mut held) = (Vec::new(), Vec::new(), Vec::new());
        let (mut first_users, mut held_values) = (HashMap::new(), 0);
        for spec in signature.input_specs {
            let (name, key, is_parameter, is_in_state) = match spec {
                InputSpec::UserInput { arg } => {
                    inputs.extend(
                        schema::tensor_name(&arg)
                            .map(|name| graph.declared(name))
                            .transpose()
                            .map_err(broken)?,
                    );
                    continue;
                }
                InputSpec::Parameter { arg, parameter_name } => (arg.name, parameter_name, true, true),
                InputSpec::Buffer { arg, buffer_name, persistent } => {
                    (arg.name, buffer_name, false, persistent)
                }
                InputSpec::TensorConstant { arg, tensor_constant_name } => {
                    (arg.name, tensor_constant_name, false, false)
                }
                InputSpec::ConstantInput(_) | InputSpec::CustomObj(_) | InputSpec::Token(_) => continue,
            };
            let (value, index) =
                (graph.declared(&name).map_err(broken)?, if is_in_state { &weights } else { &constants });
            let tensor = index.get(&key).filter(|tensor| tensor.view.shape == value.shape);
            let tensor = tensor
                .ok_or_else(|| broken(format!("it has no tensor {key} of the shape {:?}", value.shape)))?;
            if is_in_state {
                let first = *first_users.entry(tensor).or_insert(state.len());
                let tied_to = (first < state.len()).then_some(first);
                state.push(StateTensor {
                    value,
                    key,
                    is_parameter,
                    requires_grad: tensor.requires_grad,
                    tied_to,
                });
                continue;
            }
            held_values += tensor.view.len();
            if held_values > MAX_CONSTANT_VALUES {
                let advice = "register the large ones as persistent buffers";
                return Err(Error::file(
                    &path,
                    format_args!("its constants, such as {key}, have over 2^24 values; {advice}"),
                ));
            }
            let mut values = vec![0.0; tensor.view.len()];
            self.read(tensor, &mut values)?;
            held.push(ConstantTensor { value, bits: values.into_iter().map(f32::to_bits).collect() });
        }

        let mut outputs = Vec::new();
        for spec in &signature.output_specs {
            let output = spec
                .get("user_output")
                .ok_or_else(|| not_exported(&path, "this graph has been decomposed"))?;
            outputs.extend(schema::tensor_name(&output["arg"]).map(String::from));
        }
        if inputs.is_empty() {
            return Err(Error::file(
                &path,
                "the model takes no tensor; export it with a batch as its example",
            ));
        }
        Ok(Program { input: inputs.remove(0), other_inputs: inputs, state, constants: held, calls, outputs })
    }
}
