//! `leanburn export`: a model's weights, or its graph, for other programs.

use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::config::Choice;
use crate::data::Synthetic;
use crate::error::{Error, Result};
use crate::formats::atomic::AtomicFile;
use crate::formats::element::Element;
use crate::formats::has_extension;
use crate::formats::weights::{self, Container, Note};
use crate::models::stored::{self, Dialect};
use crate::models::{Part, Work, onnx_graph};
use crate::size::FLOAT;
use crate::system::device::Processor;
use crate::system::process;
use crate::train::{RunConfig, Workload};

/// `None` is ONNX.
const ENDINGS: [(&str, Option<Container>); 4] = [
    ("safetensors", Some(Container::Safetensors)),
    ("bpk", Some(Container::Burnpack)),
    ("npz", Some(Container::Npz)),
    ("onnx", None),
];

/// `--dtype`.
#[derive(Clone, Copy)]
pub(crate) struct Precision(Element);

impl Choice for Precision {
    const ALL: &[Self] = &[Self(Element::F32), Self(Element::F16), Self(Element::Bf16)];

    fn name(self) -> &'static str {
        match self.0 {
            Element::F16 => "f16",
            Element::Bf16 => "bf16",
            _ => "f32",
        }
    }
}

#[derive(Serialize)]
pub(crate) struct Exported {
    pub(crate) model: &'static str,
    pub(crate) part: &'static str,
    pub(crate) format: &'static str,
    pub(crate) dtype: &'static str,
    pub(crate) bytes: usize,
    #[serde(serialize_with = "crate::system::paths::lossy")]
    pub(crate) out: PathBuf,
}

pub(crate) fn export(
    config: &RunConfig,
    part: Option<Part>,
    precision: Precision,
    out: &Path,
) -> Result<Exported> {
    let Some((format, container)) = ENDINGS.into_iter().find(|(ending, _)| has_extension(out, ending)) else {
        let hint = "PyTorch reads the first with safetensors.torch.load_file";
        return Err(Error::file(
            out,
            format_args!("end the name in .safetensors, .bpk, .npz or .onnx; {hint}"),
        ));
    };
    if (container, precision.0) == (Some(Container::Npz), Element::Bf16) {
        return Err(Error::Usage("--dtype: NumPy has no bf16; use f16, or another format than .npz".into()));
    }
    let part = match part {
        None if container.is_some() => config.model.held,
        named => config.model.part(named)?,
    };
    check_room(config)?;
    let file = AtomicFile::create(out)?;
    let model = config.model.build(config.seed, part, &Processor::Cpu.device())?;
    let mut note = Note::new(config.carried_by_weights());
    note.part = (part != Part::Whole).then(|| part.name().into());
    let narrowed = |part, dialect| {
        let mut tensors = stored::tensors(&model, part, dialect);
        tensors
            .iter_mut()
            .filter(|tensor| tensor.element.is_float())
            .for_each(|tensor| tensor.element = precision.0);
        tensors
    };
    match container {
        Some(container) => weights::write(file, container, narrowed(part, container.into()), &note)?,
        None => {
            let graph = onnx_graph(&config.model, part, config.data.preparation.layout());
            graph.write(file, config.model.kind, narrowed(Part::Whole, Dialect::Pytorch), &note)?
        }
    }
    let bytes = out.metadata().map_err(Error::reading(out))?.len() as usize;
    Ok(Exported {
        model: config.model.kind,
        part: part.name(),
        format,
        dtype: precision.name(),
        bytes,
        out: out.into(),
    })
}

/// For the model, its tensors as bytes, and the file.
fn check_room(config: &RunConfig) -> Result<()> {
    let work = Work::Infer(Part::Whole);
    let schema = config.model.architecture.schema(work);
    let source = Synthetic::new(&schema, schema.smallest_shapes(), 1, 0);
    let parameters = Workload::new(config, &source, work).parameters("");
    process::check_available(3 * parameters * FLOAT, "Check the [model] settings, or free some memory.")
}
