//! The command line: arguments and display only.

mod arguments;
mod array_arguments;
mod completions;
mod console;
mod files;
mod progress;
mod scans;
mod scores;
mod shared_arguments;
mod summary;
mod text;

use std::ffi::OsString;
use std::io::{self, Write};
use std::panic::AssertUnwindSafe;
use std::process::ExitCode;
use std::time::Duration;

use arguments::{Arguments, Command};
use clap::Parser;
use files::Files;
use progress::Bar;
use serde::Serialize;
use serde_json::json;

use crate::data::CasePaths;
use crate::error::{Error, Result};
use crate::ops::kernel::Isa;
use crate::pretrained;
use crate::system::device;
use crate::system::ranks;
use crate::system::{budget, limits, signals};
use crate::tasks::{
    bench, describe, evaluate, export, infer, info, init, merge, patches, register, sample, segment,
    segment_volume,
};
use crate::train::{Launch, RunConfig, schema};

/// Most errors are those of every rank. The others wait so long for the first to report one and end the job.
const FIRST_RANKS_TURN: Duration = Duration::from_secs(2);

/// Runs `leanburn` with these arguments, the program's name first.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    status(arguments.into_iter().collect()).into()
}

/// The same, with the exit status as a number.
pub(crate) fn status(arguments: Vec<OsString>) -> u8 {
    let as_json = arguments.iter().any(|argument| argument == "--json");
    let outcome = match Arguments::try_parse_from(arguments) {
        Ok(arguments) => {
            limits::spare_address_space();
            console::install();
            signals::install();
            let bug = |_| {
                Err(Error::Failed(
                    "an internal error stopped the command; please report the message above".into(),
                ))
            };
            std::panic::catch_unwind(AssertUnwindSafe(|| execute(arguments.command.with_default_model())))
                .unwrap_or_else(bug)
        }
        Err(usage) if as_json && usage.use_stderr() => {
            Err(Error::Usage(usage.to_string().trim_start_matches("error: ").trim_end().into()))
        }
        Err(usage) if usage.use_stderr() => usage.exit(),
        Err(help) => delivered(help.print()).map(|()| None),
    };
    // A refusal has said all that there is to say of a budget.
    if !outcome.as_ref().is_err_and(|error| error.exit_status() == 2) {
        budget::check();
    }
    let rank = ranks::world().share.rank;
    let status = match outcome {
        Ok(None) => 0,
        Ok(Some(reply)) => print(if as_json { &reply.json } else { &reply.text })
            .map_or_else(|error| report(&error, false), |()| 0),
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
    status
}

fn print(text: &dyn std::fmt::Display) -> Result<()> {
    delivered(writeln!(io::stdout(), "{text}"))
}

/// Whether what was `written` to stdout has arrived. A closed pipe is the reader's choice, and no failure.
fn delivered(written: io::Result<()>) -> Result<()> {
    match written.and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::Write { path: "the result to stdout".into(), source: error })
        }
        _ => Ok(()),
    }
}

/// Returns the exit status.
fn report(error: &Error, as_json: bool) -> u8 {
    let message = console::of_this_rank(error);
    console::say(&format!("error: {message}"));
    if as_json {
        let mut reply = json!({ "error": message });
        if let Error::Budget { needed, .. } = error {
            reply["needed_bytes"] = (*needed).into();
        }
        // The message is on stderr too, and the status is a failure already.
        drop(print(&reply));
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
        if budget::check() {
            json["over_budget"] = true.into();
        }
        Ok(Self { json, text: text(&report) })
    }
}

/// Of the ranks of a run, only the first has a reply.
fn execute(command: Command) -> Result<Option<Reply>> {
    Isa::requested().map_err(Error::Usage)?;
    let files = Files::of(&command);
    let reply = match command {
        Command::Train { config, overrides, resume, overwrite, stop_after } => {
            let launch = Launch { config, overrides: overrides.read()?, resume, overwrite, stop_after };
            let Some(report) = launch.train(&mut Bar)? else { return Ok(None) };
            Reply::new(report, text::training)
        }
        Command::Export { model, out, part, dtype } => {
            Reply::new(export::export(&files.admit(model.read()?)?, part, dtype, &out)?, text::exported)
        }
        Command::Models => Reply::new(json!({ "models": &pretrained::ALL }), |_| scans::models()),
        Command::Devices => {
            let found = device::list();
            Reply::new(json!({ "devices": found }), |_| text::devices(&found))
        }
        Command::Schema { markdown: false } => Reply::new(schema::schema(), |schema| format!("{schema:#}")),
        Command::Schema { markdown: true } => {
            Reply::new(json!({ "markdown": schema::page() }), |_| schema::page().trim_end().into())
        }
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
        Command::Summary { subject, measure, plot, view } => {
            let subject = subject.read()?;
            files.check(Some(&subject.config))?;
            if measure {
                subject.config.watch_budget();
            }
            Reply::new(crate::tasks::summary::summary(&subject, measure, plot.as_deref())?, |summary| {
                view.text(summary)
            })
        }
        Command::Bench { subject, strategies, chunks, budgets, runs, plot } => {
            let (subject, sweep) = (subject.read()?, bench::Sweep { strategies, chunks, budgets, runs });
            files.check(Some(&subject.config))?;
            Reply::new(bench::bench(&subject, &sweep, plot.as_deref())?, text::bench)
        }
        Command::BenchWorker { subject, runs, result } => {
            Reply::new(bench::work(&subject.read()?, runs, &result)?, |_| String::new())
        }
        Command::Infer { model, input, out, part } => {
            Reply::new(infer::infer(&files.admit(model.read()?)?, part, &input, &out)?, text::array)
        }
        Command::Segment { model, scan, out, png, keep, relabel_all } => {
            let (config, progress) = (model.read()?, &mut Bar);
            let scan = scan.expect("the paths are in their places");
            if config.supervised().is_none() {
                let keep = keep.into_iter().chain(segment::spared_classes(&config).filter(|_| !relabel_all));
                let task =
                    segment::Segmentation::new(&config, segment::Paths { scan, out, png }, keep.collect())?;
                let files = task.tiles.iter().fold(files, |files, tile| {
                    files.reading([&tile.scan]).writing([&tile.out]).writing(&tile.png)
                });
                return Reply::new(task.run(&files.admit(config)?, progress)?, scores::segmented).map(Some);
            }
            if !keep.is_empty() {
                return Err(Error::Usage(
                    "--keep spares classes of a scan, and this model takes volumes; drop it".into(),
                ));
            }
            // A volume may have its other channels in files beside it.
            let config = files
                .reading(&CasePaths::unlabelled(&scan).images)
                .writing([&out])
                .writing(&png)
                .admit(config)?;
            let model = config.supervised().expect("it was checked above");
            Reply::new(
                segment_volume::segment_volume(&config, model, [&scan, &out], png.as_deref(), progress)?,
                scores::segmented_volume,
            )
        }
        Command::Sample { model, out, count, seed } => {
            let config = files.admit(model.read()?)?;
            Reply::new(
                sample::sample(RunConfig { seed: seed.unwrap_or(config.seed), ..config }, count, &out)?,
                text::array,
            )
        }
        Command::Evaluate { model, data, pairs, keypoints } => Reply::new(
            evaluate::evaluate(
                files.admit(model.read_for(&data)?)?,
                data,
                pairs.as_deref(),
                keypoints.count,
                &mut Bar,
            )?,
            scores::evaluation,
        ),
        Command::Describe { model, scans, out, keypoints } => {
            let (config, progress) = (model.read_for(&scans)?, &mut Bar);
            let config = files.describing(&config, &out).admit(config)?;
            Reply::new(describe::describe(&config, scans, &out, keypoints.count, progress)?, scans::described)
        }
        Command::Register { model, source, target, out, png, keypoints } => {
            let task = register::Registration {
                scans: [source, target.expect("the paths are in their places")],
                keypoints: keypoints.count,
                out: out.as_deref(),
                png: png.as_deref(),
            };
            Reply::new(task.run(&files.admit(model.read_for(&task.scans)?)?, &mut Bar)?, scans::registered)
        }
        Command::Merge { model, scans, out, poses, png, keypoints } => {
            let outputs = merge::Outputs::new(out, poses, png);
            let config =
                files.writing([&outputs.out, &outputs.poses, &outputs.png]).admit(model.read_for(&scans)?)?;
            Reply::new(merge::merge(&config, &outputs, keypoints.count, &mut Bar)?, scans::merged)
        }
        Command::Info { file } => Reply::new(info::info(&file)?, scans::info),
        Command::Max(arguments) => Reply::new(files.check(None).and_then(|()| arguments.run())?, text::array),
        Command::WindowCount(arguments) => {
            Reply::new(files.check(None).and_then(|()| arguments.run())?, text::array)
        }
        Command::Patches { scan, out, count, config, overrides } => {
            let mut settings = overrides.over(config.as_deref())?;
            settings.set_paths("data.path", std::slice::from_ref(&scan));
            let config = files.admit(RunConfig::read_for_data(settings)?)?;
            Reply::new(
                patches::patches(&config, &scan, count.unwrap_or(config.train.batch), &out)?,
                text::array,
            )
        }
    };
    reply.map(Some)
}
