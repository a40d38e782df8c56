//! The command line: arguments and display only.

mod arguments;
mod array_arguments;
mod completions;
mod console;
mod scans;
mod scores;
mod shared_arguments;
mod text;

use std::ffi::OsString;
use std::io::Write;
use std::panic::AssertUnwindSafe;
use std::process::ExitCode;
use std::time::Duration;

use arguments::{Arguments, Command};
use clap::Parser;
use serde::Serialize;
use serde_json::json;

use crate::error::{Error, Result};
use crate::ops::kernel::Isa;
use crate::tasks::{
    bench, describe, evaluate, export, infer, info, init, patches, register, sample, segment, summary,
};
use crate::train::{Launch, RunConfig, schema};
use crate::{device, ranks};

/// Most errors are those of every rank. The others wait so long for the first to report one and end the job.
const FIRST_RANKS_TURN: Duration = Duration::from_secs(2);

/// Runs `leanburn` with these arguments, the program's name first.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let arguments: Vec<_> = arguments.into_iter().collect();
    let as_json = arguments.iter().any(|argument| argument == "--json");
    let outcome = match Arguments::try_parse_from(arguments) {
        Ok(arguments) => {
            console::install();
            let bug = |_| {
                Err(Error::Failed(
                    "an internal error stopped the command; please report the message above".into(),
                ))
            };
            std::panic::catch_unwind(AssertUnwindSafe(|| execute(arguments.command))).unwrap_or_else(bug)
        }
        Err(usage) if as_json && usage.use_stderr() => {
            Err(Error::Usage(usage.to_string().trim_start_matches("error: ").trim_end().into()))
        }
        Err(usage) => usage.exit(),
    };
    let rank = ranks::world().share.rank;
    let status = match outcome {
        Ok(reply) => {
            reply.iter().for_each(|reply| print(if as_json { &reply.json } else { &reply.text }));
            0
        }
        Err(error) if error.is_of_all_ranks() => {
            if rank == 0 {
                report(&error, as_json)
            } else {
                error.exit_status()
            }
        }
        Err(error) => {
            if rank > 0 {
                std::thread::sleep(FIRST_RANKS_TURN);
            }
            // The other ranks may be waiting for this one.
            let status = report(&error, as_json);
            ranks::abort(status);
            status
        }
    };
    ranks::leave();
    ExitCode::from(status)
}

/// A closed pipe is the reader's choice, and no failure of the command.
fn print(text: &dyn std::fmt::Display) {
    drop(writeln!(std::io::stdout(), "{text}"));
}

/// Returns the exit status.
fn report(error: &Error, as_json: bool) -> u8 {
    let message = match ranks::world().share.rank {
        0 => error.to_string(),
        rank => format!("rank {rank}: {error}"),
    };
    console::say(&format!("error: {message}"));
    match error {
        _ if !as_json => {}
        Error::Budget { needed, .. } => print(&json!({ "error": message, "needed_bytes": needed })),
        _ => print(&json!({ "error": message })),
    }
    error.exit_status()
}

struct Reply {
    json: serde_json::Value,
    text: String,
}

impl Reply {
    fn new<R: Serialize>(report: R, text: impl FnOnce(&R) -> String) -> Result<Self> {
        let mut json = serde_json::to_value(&report)
            .map_err(|error| Error::Failed(format!("cannot write the report: {error}")))?;
        if let Some(bytes) = device::peak_bytes().filter(|_| json.get("peak_rss_bytes").is_some()) {
            json["peak_device_bytes"] = bytes.into();
        }
        Ok(Self { json, text: text(&report) })
    }
}

/// Of the ranks of a run, only the first has a reply.
fn execute(command: Command) -> Result<Option<Reply>> {
    Isa::requested().map_err(Error::Usage)?;
    let reply = match command {
        Command::Train { config, overrides, resume, overwrite, stop_after } => {
            let launch = Launch { config, overrides: overrides.read()?, resume, overwrite, stop_after };
            let Some(report) = launch.train(&mut console::Progress::default())? else { return Ok(None) };
            Reply::new(report, text::training)
        }
        Command::Export { model, out, part, dtype } => {
            Reply::new(export::export(&model.read()?, part, dtype, &out)?, text::exported)
        }
        Command::Devices => {
            let found = device::list();
            Reply::new(json!({ "devices": found }), |_| text::devices(&found))
        }
        Command::Schema => Reply::new(schema::schema(), |schema| format!("{schema:#}")),
        Command::Completions { shell, program } => {
            let script = completions::script(shell, program);
            Reply::new(json!({ "script": script }), |_| script.trim_end().into())
        }
        Command::Init { name, overwrite } => {
            let file = init::init(&name, overwrite)?;
            Reply::new(json!({ "out": file }), |_| {
                format!("wrote {file}; run it with: train --config {file}")
            })
        }
        Command::Summary { subject, measure, plot } => {
            Reply::new(summary::summary(&subject.read()?, measure, plot.as_deref())?, text::summary)
        }
        Command::Bench { subject, strategies, chunks, runs, plot } => Reply::new(
            bench::bench(&subject.read()?, &bench::Sweep { strategies, chunks, runs }, plot.as_deref())?,
            text::bench,
        ),
        Command::BenchWorker { subject, runs, result } => {
            Reply::new(bench::work(&subject.read()?, runs, &result)?, |_| String::new())
        }
        Command::Infer { model, input, out, part } => {
            Reply::new(infer::infer(&model.read()?, part, &input, &out)?, text::array)
        }
        Command::Segment { model, scan, out, png } => {
            let progress = &mut console::Progress::default();
            Reply::new(
                segment::segment(&model.read()?, &scan, &out, png.as_deref(), progress)?,
                scores::segmented,
            )
        }
        Command::Sample { model, out, count, seed } => {
            let config = model.read()?;
            Reply::new(
                sample::sample(RunConfig { seed: seed.unwrap_or(config.seed), ..config }, count, &out)?,
                text::array,
            )
        }
        Command::Evaluate { model, data, keypoints } => Reply::new(
            evaluate::evaluate(
                model.read_for(&data)?,
                data,
                keypoints.count,
                &mut console::Progress::default(),
            )?,
            scores::evaluation,
        ),
        Command::Describe { model, scans, out, keypoints } => {
            let progress = &mut console::Progress::default();
            Reply::new(
                describe::describe(&model.read_for(&scans)?, scans, &out, keypoints.count, progress)?,
                scans::described,
            )
        }
        Command::Register { model, source, target, out, png, keypoints } => {
            let task = register::Registration {
                scans: [source, target],
                keypoints: keypoints.count,
                out: out.as_deref(),
                png: png.as_deref(),
            };
            Reply::new(
                task.run(&model.read_for(&task.scans)?, &mut console::Progress::default())?,
                scans::registered,
            )
        }
        Command::Info { file } => Reply::new(info::info(&file)?, scans::info),
        Command::Max(arguments) => Reply::new(arguments.run()?, text::array),
        Command::WindowCount(arguments) => Reply::new(arguments.run()?, text::array),
        Command::Patches { scan, out, count, config, overrides } => {
            let mut settings = overrides.over(config.as_deref())?;
            settings.set_paths("data.path", std::slice::from_ref(&scan));
            let config = RunConfig::read_for_data(settings)?;
            Reply::new(
                patches::patches(&config, &scan, count.unwrap_or(config.train.batch), &out)?,
                text::array,
            )
        }
    };
    reply.map(Some)
}
