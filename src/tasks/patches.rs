//! `leanburn patches`: the features that the model eats, as an array.

use std::path::Path;
use std::time::Instant;

use super::ArrayReport;
use crate::chunk::Split;
use crate::data::{DataConfig, Piece, Preparation, Scans, Source};
use crate::error::{Error, Result};
use crate::formats::element::Element;
use crate::formats::{BUFFER_BYTES, npy};
use crate::schedule::plan::{MemoryConfig, Plan, Strategy};
use crate::schedule::planner::{CostModel, Job, Request};
use crate::size::FLOAT;
use crate::system::device::Processor;
use crate::system::process;
use crate::train::RunConfig;

/// `[count, points, 4]` from a scan, which are the first step's batch. A folder adds an axis of scans.
pub(crate) fn patches(config: &RunConfig, scan: &Path, count: usize, out: &Path) -> Result<ArrayReport> {
    let start = Instant::now();
    let data = DataConfig { path: Some(vec![scan.into()]), ..config.data.clone() };
    let Preparation::Patches(geometry) = data.preparation else {
        return Err(Error::Usage(format!(
            "model.kind: a {} takes no patches; use a ppf-foldnet config",
            config.model.kind
        )));
    };
    let files =
        data.scan_files()?.ok_or_else(|| Error::file(scan, "expected scans, found arrays; name a scan"))?;
    let mut scans = Scans::survey(files, geometry, config.seed, count)?;
    // Preparing data is the host's work on any device.
    let budget = config.memory.budget.filter(|_| !config.device.is_gpu());
    let memory =
        MemoryConfig { budget, strategy: Some(Strategy::Fused), chunk: None, ..config.memory.clone() };
    let plan = Request::on_this_machine(memory, config.threads, Processor::Cpu, config.precision)
        .plan(&Cutting(&scans))?;
    let files = scans.steps_per_epoch();
    let shape = [&[files, count][usize::from(!scan.is_dir())..], scans.sample_shape()].concat();

    let mut file = npy::create(out, Element::F32, &shape, false)?;
    plan.run(|| {
        scans.open(&plan)?;
        let patch: usize = scans.sample_shape().iter().product();
        for index in 0..files {
            scans.select(index, 1)?;
            for samples in Split::by_samples(count, plan.chunk).chunks() {
                crate::system::interrupt::check()?;
                let mut features = vec![0.0; samples.len() * patch];
                scans.fill(&Piece { array: 0, samples, slices: 0..geometry.points }, &mut features)?;
                file.append(bytemuck::cast_slice(&features))?;
            }
        }
        Ok(())
    })?;
    file.commit()?;
    Ok(ArrayReport::new(shape, start, out))
}

struct Cutting<'a>(&'a Scans);

impl Job for Cutting<'_> {
    fn units(&self) -> usize {
        self.0.batch()
    }

    fn cost_model(&self, _: Strategy) -> CostModel {
        CostModel { preferred_chunk: 256, overhead: 1.0, is_by_sample: true }
    }

    fn replays(&self, _: &Plan) -> bool {
        false
    }

    fn cacheable_files(&self) -> usize {
        self.0.cacheable_files()
    }

    fn peak_bytes(&self, plan: &Plan) -> usize {
        let (data, patch) = (self.0.footprint(plan), self.0.sample_shape().iter().product::<usize>() * FLOAT);
        let cutting = data.resident + data.filling + plan.chunk * patch;
        process::floor(plan.threads, plan.threads.min(plan.chunk)) + BUFFER_BYTES + data.opening.max(cutting)
    }
}
