//! What users type.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::{Parser, Subcommand};

use super::array_arguments::{MaxArguments, WindowCountArguments};
use super::completions::Program;
use super::shared_arguments::{Keypoints, ModelArguments, Overrides, SubjectArguments, choice, count};
use crate::models::Part;
use crate::pretrained::{DEFAULT_CLASSIFIER, DEFAULT_DESCRIPTORS};
use crate::schedule::plan::Strategy;
use crate::tasks::bench::WORKER_COMMAND;
use crate::tasks::export::Precision;

/// Train models that do not fit in memory: with the whole batch's answer, within a budget, and fast.
#[derive(Parser)]
#[command(name = "leanburn", version, propagate_version = true)]
pub(super) struct Arguments {
    #[command(subcommand)]
    pub(super) command: Command,
    /// Print one JSON object on stdout, and nothing else there
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Train a model and fill its run folder
    #[command(
        after_help = "Example: train --config pointcloud.toml --set data.path=scans/ --set memory.budget=128MiB\n         train --resume runs/pointcloud --set train.steps=1000"
    )]
    Train {
        /// A TOML file, or a preset's name such as pointcloud.toml
        #[arg(long, value_name = "FILE", required_unless_present = "resume")]
        config: Option<PathBuf>,
        #[command(flatten)]
        overrides: Overrides,
        /// Go on from the run's latest checkpoint [default: train.out, else this config's newest run]
        #[arg(long, value_name = "RUN", num_args = 0..=1, conflicts_with = "overwrite")]
        resume: Option<Option<PathBuf>>,
        /// Replace the run that train.out holds
        #[arg(long)]
        overwrite: bool,
        /// Save and exit after this step
        #[arg(long, value_name = "N", value_parser = count, allow_hyphen_values = true)]
        stop_after: Option<usize>,
    },
    /// Write a preset, with its comments, into the working directory
    #[command(after_help = "Example: leanburn init pointcloud")]
    Init {
        /// pointcloud, pointcloud-full, voxel, lidar, lidar-hd, pvcnn-aerial, gan, descriptors, ppf-descriptors, pytorch, resnet or unet
        name: PathBuf,
        /// Replace a file of that name
        #[arg(long)]
        overwrite: bool,
    },
    /// Show memory by layer and the process's peak, without running the model
    #[command(after_help = "Example: leanburn summary --config pointcloud-full.toml --input 2048,1024,4")]
    Summary {
        #[command(flatten)]
        subject: SubjectArguments,
        /// Run a step too, and show the measured peak beside the predicted one
        #[arg(long)]
        measure: bool,
        /// Draw memory over the step, by layer and phase
        #[arg(long, value_name = "FILE")]
        plot: Option<PathBuf>,
        #[command(flatten)]
        view: super::summary::View,
    },
    /// Compare the time, peak and error of strategies and chunks, each in a process of its own
    #[command(
        after_help = "Example: leanburn bench --config pointcloud.toml --chunks 1,8,32 --plot bench.svg"
    )]
    Bench {
        #[command(flatten)]
        subject: SubjectArguments,
        /// Which strategies to run
        #[arg(long, value_delimiter = ',', default_value = "plain,chunked,fused", value_parser = choice::<Strategy>)]
        strategies: Vec<Strategy>,
        /// Which chunks to try; none is larger than the batch [default: 1,4,16,64 and the planner's choice]
        #[arg(long, value_delimiter = ',', value_parser = count, allow_hyphen_values = true)]
        chunks: Vec<usize>,
        /// Time the planner's choice for each of these budgets instead, as in 128MiB,256MiB,1GiB
        #[arg(long, value_delimiter = ',', value_parser = budget, conflicts_with = "chunks", allow_hyphen_values = true)]
        budgets: Vec<usize>,
        /// Timed steps of each variant, after one to warm up; fewer once they pass 30 seconds
        #[arg(long, default_value = "5", value_parser = count, allow_hyphen_values = true)]
        runs: usize,
        /// Draw time against memory
        #[arg(long, value_name = "FILE")]
        plot: Option<PathBuf>,
    },
    #[command(name = WORKER_COMMAND, hide = true)]
    BenchWorker {
        #[command(flatten)]
        subject: SubjectArguments,
        #[arg(long)]
        runs: usize,
        #[arg(long)]
        result: PathBuf,
    },
    /// Run a model in eval mode on an array
    #[command(after_help = "Example: leanburn infer runs/pointcloud --input patches.npy --out codewords.npy")]
    Infer {
        #[command(flatten)]
        model: ModelArguments,
        /// The samples
        #[arg(long, value_name = "X.npy")]
        input: PathBuf,
        /// Where to write the outputs
        #[arg(long, value_name = "Y.npy")]
        out: PathBuf,
        /// Of a ppf-foldnet, encoder (the default) or whole; of a dcgan, generator (the default), discriminator or whole
        #[arg(long, value_parser = choice::<Part>)]
        part: Option<Part>,
    },
    /// Write a model's weights, or its graph, for PyTorch, Burn, NumPy or an ONNX runtime
    #[command(
        after_help = "Example: leanburn export runs/pointcloud --out encoder.onnx\n         leanburn export runs/gan --part generator --dtype f16 --out generator.safetensors"
    )]
    Export {
        #[command(flatten)]
        model: ModelArguments,
        /// Ends in .safetensors, .bpk, .npz or .onnx
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
        /// encoder, generator, discriminator or whole [default: whole; for ONNX, what infer runs]
        #[arg(long, value_parser = choice::<Part>)]
        part: Option<Part>,
        /// f32, f16 or bf16
        #[arg(long, default_value = "f32", value_parser = choice::<Precision>)]
        dtype: Precision,
    },
    /// Write a scan back with a class for every point, or a label for every voxel of a volume; without a model, by pvcnn-aerial
    #[command(
        after_help = "Example: leanburn segment tile.laz --out classified.laz --png classified.png\n         leanburn segment runs/lidar tiles/ --out classified/ --keep 9,17,64-67\n         leanburn segment runs/unet brain.nii.gz --out labels.nii.gz",
        override_usage = "leanburn segment [OPTIONS] [MODEL] <SCAN> --out <PATH>"
    )]
    Segment {
        #[command(flatten)]
        model: ModelArguments,
        /// A scan in any format, a folder of tiles, or a NIfTI volume
        // Without it, the path before it is the scan.
        scan: Option<PathBuf>,
        /// Where to write the copy: .las or .laz for either, .ply for any other scan; .nii or .nii.gz for a volume; a folder for a folder
        #[arg(long, value_name = "PATH")]
        out: PathBuf,
        /// Draw the classes from above, or on three planes of a volume; for a folder of tiles, into this folder
        #[arg(long, value_name = "FILE.png")]
        png: Option<PathBuf>,
        /// Leave the points of these classes as they are, as in 9,17,64-67
        #[arg(long, value_name = "CODES", value_delimiter = ',', value_parser = codes)]
        keep: Vec<RangeInclusive<i16>>,
        /// Also relabel the points whose class is above 6, such as water and bridges, which pvcnn-aerial leaves alone
        #[arg(long)]
        relabel_all: bool,
    },
    /// Draw a grid of generated images
    #[command(after_help = "Example: leanburn sample runs/gan --out grid.png --count 100 --seed 1")]
    Sample {
        #[command(flatten)]
        model: ModelArguments,
        /// Where to write the grid
        #[arg(long, value_name = "GRID.png")]
        out: PathBuf,
        /// Images in the grid
        #[arg(long, default_value = "64", value_parser = count, allow_hyphen_values = true)]
        count: usize,
        /// Of the noise; the default, 0, gives the run's own grid
        #[arg(long)]
        seed: Option<u64>,
    },
    /// Score a model: accuracy on classes, Dice on volumes, IoU by class on labelled tiles, match recall on a 3DMatch scene, else its loss in eval mode
    #[command(after_help = "Example: leanburn evaluate runs/lidar --data tiles/test")]
    Evaluate {
        #[command(flatten)]
        model: ModelArguments,
        /// Files or folders
        #[arg(long, value_name = "PATH", required = true, num_args = 1..)]
        data: Vec<PathBuf>,
        /// The folder with a 3DMatch scene's gt.log and gt.info [default: the scene's own]
        #[arg(long, value_name = "FOLDER")]
        pairs: Option<PathBuf>,
        #[command(flatten)]
        keypoints: Keypoints,
    },
    /// Write keypoints of scans, each with a descriptor, as an .npz for each scan
    #[command(after_help = "Example: leanburn describe runs/descriptors scans/*.ply --out descriptors")]
    Describe {
        #[command(flatten)]
        model: ModelArguments,
        /// Scans, or folders of them
        #[arg(required = true)]
        scans: Vec<PathBuf>,
        /// The folder to write into
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        #[command(flatten)]
        keypoints: Keypoints,
    },
    /// Find the rigid motion that puts one scan on another; without a model, by ppf-descriptors
    #[command(
        after_help = "Example: leanburn register a.ply b.ply --out aligned.ply --png aligned.png\n         leanburn register runs/descriptors a.ply b.ply",
        override_usage = "leanburn register [OPTIONS] [MODEL] <SOURCE> <TARGET>"
    )]
    Register {
        #[command(flatten)]
        model: ModelArguments,
        /// The scan that moves
        source: PathBuf,
        /// The scan that stays
        // Without it, the two paths before it are the scans.
        target: Option<PathBuf>,
        /// Where to write the moved source, as .ply, .pcd, .las, .laz, .xyz, .txt, .csv or .tsv
        #[arg(long, value_name = "ALIGNED")]
        out: Option<PathBuf>,
        /// Draw both scans before and after
        #[arg(long, value_name = "FILE.png")]
        png: Option<PathBuf>,
        #[command(flatten)]
        keypoints: Keypoints,
    },
    /// Align many scans, and write them as one, with their poses and a picture
    #[command(
        after_help = "Example: leanburn merge scans/ --out merged.laz",
        mut_arg("model", |model| model.long("model").required(false).default_value(DEFAULT_DESCRIPTORS))
    )]
    Merge {
        /// Scans, or folders of them. The first that finds a place stays where it is
        #[arg(required = true, value_name = "SCAN")]
        scans: Vec<PathBuf>,
        #[command(flatten)]
        model: ModelArguments,
        /// Where to write the merged scan, as .ply, .pcd, .las, .laz, .xyz, .txt, .csv or .tsv
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
        /// Where to write the poses [default: as --out, ending in .poses.json]
        #[arg(long, value_name = "FILE.json")]
        poses: Option<PathBuf>,
        /// Where to draw the scans [default: as --out, ending in .png]
        #[arg(long, value_name = "FILE.png")]
        png: Option<PathBuf>,
        #[command(flatten)]
        keypoints: Keypoints,
    },
    /// Show what a scan, an array or a weights file holds
    #[command(after_help = "Example: leanburn info room.pcd")]
    Info {
        /// A scan, an .npy or .npz, a weights file or a run folder
        file: PathBuf,
    },
    /// Write the point-pair features of a scan, as [patches, points, 4]
    #[command(after_help = "Example: leanburn patches room.ply --out patches.npy --count 2048")]
    Patches {
        /// A scan, or a folder of them, which adds a first axis
        scan: PathBuf,
        /// Where to write the features
        #[arg(long, value_name = "X.npy")]
        out: PathBuf,
        /// Patches from each scan [default: train.batch]
        #[arg(long, value_parser = count, allow_hyphen_values = true)]
        count: Option<usize>,
        /// A TOML file or a preset's name, for its [data] settings and seed
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        #[command(flatten)]
        overrides: Overrides,
    },
    /// Take the element-wise max of many .npy files, or of one along its first axis
    #[command(after_help = "Example: leanburn max maps/*.npy --out max.npy --argmax which.npy")]
    Max(MaxArguments),
    /// Count, in every window of a 0/1 array, the channels that hold a one
    #[command(
        after_help = "Example: leanburn window-count mask.npy --window 40x40 --out counts.npy --png counts.png"
    )]
    WindowCount(WindowCountArguments),
    /// List the trained models that are built in
    #[command(after_help = "Example: leanburn models")]
    Models,
    /// List the devices that this build can use here
    #[command(after_help = "Example: leanburn devices")]
    Devices,
    /// Print the JSON schema of a config, for editors
    #[command(after_help = "Example: leanburn schema > leanburn.schema.json")]
    Schema {
        /// Print the reference of all keys instead
        #[arg(long)]
        markdown: bool,
    },
    /// Print a script that completes commands and flags in a shell
    #[command(
        after_help = "Example: leanburn completions bash > ~/.local/share/bash-completion/completions/leanburn\n         leanburn completions fish train > ~/.config/fish/completions/train.fish"
    )]
    Completions {
        shell: clap_complete::Shell,
        #[arg(default_value = "leanburn")]
        program: Program,
    },
}

impl Command {
    /// Moves the paths of a `register` or a `segment` that names no model into their places. Clap fills them from the left.
    pub(super) fn with_default_model(mut self) -> Self {
        if let Self::Register { model, source, target: target @ None, .. } = &mut self {
            let first = std::mem::replace(&mut model.model, DEFAULT_DESCRIPTORS.into());
            *target = Some(std::mem::replace(source, first));
        }
        if let Self::Segment { model, scan: scan @ None, .. } = &mut self {
            *scan = Some(std::mem::replace(&mut model.model, DEFAULT_CLASSIFIER.into()));
        }
        self
    }
}

fn budget(text: &str) -> Result<usize, String> {
    crate::size::parse(text).ok_or_else(|| "expected a size, such as 256MiB".into())
}

/// `9` or `64-67`.
fn codes(text: &str) -> Result<RangeInclusive<i16>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match [first, last].map(|code| code.trim().parse::<i16>()) {
        [Ok(first), Ok(last)] if first <= last => Ok(first..=last),
        _ => Err(format!("expected a class from 0 to {}, or a range such as 64-67", i16::MAX)),
    }
}
