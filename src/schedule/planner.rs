//! The fastest plan whose predicted peak fits.

use std::iter::successors;
use std::path::Path;

use super::plan::{Boundaries, MemoryConfig, Plan, Spill, Storage, Strategy};
use super::spill::refusal;
use crate::config::Choice;
use crate::error::{Error, Result};
use crate::memory::ledger::GpuNeeds;
use crate::size::{Bytes, MIB};
use crate::system::device::{Precision, Processor};
use crate::system::disk;
use crate::system::process;
use crate::system::ranks::{self, World};

/// A GPU prefers so many times the CPU's chunk, to fill the card with each launch.
const GPU_CHUNKS: usize = 16;

/// How the time of some work depends on its plan.
#[derive(Clone, Copy)]
pub(crate) struct CostModel {
    /// The chunk to use with memory to spare. It depends on neither the machine nor the threads, so
    /// that a run gives the same bits everywhere.
    pub(crate) preferred_chunk: usize,
    /// What each chunk costs besides its units, as a multiple of the time for one unit.
    pub(crate) overhead: f64,
    /// Whether a thread takes whole samples. Otherwise all threads share every unit.
    pub(crate) is_by_sample: bool,
}

impl CostModel {
    pub(crate) fn convolutional(preferred_chunk: usize, overhead: f64) -> Self {
        Self { preferred_chunk, overhead, is_by_sample: false }
    }

    fn time(self, plan: &Plan, job: &impl Job) -> f64 {
        let chunks = job.units().div_ceil(plan.chunk) as f64;
        if self.is_by_sample {
            return chunks * (self.overhead + plan.chunk.div_ceil(plan.threads) as f64);
        }
        (chunks * self.overhead + job.units() as f64) / plan.threads as f64
    }
}

/// Work that can be planned.
pub(crate) trait Job {
    /// What chunks count, in a whole batch or in one rank's share of it.
    fn units(&self) -> usize;
    fn cost_model(&self, strategy: Strategy) -> CostModel;
    /// Whether the plan makes its inputs again and again, at such a cost that keeping some of them pays.
    fn replays(&self, plan: &Plan) -> bool;
    fn cacheable_files(&self) -> usize;
    /// Of the RSS, or of a GPU's memory.
    fn peak_bytes(&self, plan: &Plan) -> usize;
    /// What work on a GPU needs besides.
    fn gpu_needs(&self, _plan: &Plan) -> GpuNeeds {
        GpuNeeds::default()
    }
    /// The same job, if it is training that follows a schedule with this strategy.
    fn scheduled(&self, _strategy: Strategy) -> Option<&dyn ScheduledJob> {
        None
    }
}

/// Training whose time depends on the memory that its boundaries get.
pub(crate) trait ScheduledJob {
    /// The units of one sample.
    fn slices(&self) -> usize;
    /// The folder that `memory.spill` names, checked and timed.
    fn disk(&self) -> Result<Option<Spill>>;
    /// The most that the plan spills at once.
    fn file_bytes(&self, plan: &Plan) -> usize;
    /// The room that a peak of `limit` leaves for the plan's schedules.
    fn room(&self, plan: &Plan, limit: usize) -> usize;
    /// Of a step, summed over the threads. `None` unless its schedules fit the plan's room and take less than `to_beat`.
    fn time(&self, plan: &Plan, to_beat: f64) -> Option<f64>;

    /// Refuses a spill folder for a `problem`, with what spilling all boundaries of such a `chunk` would need.
    fn refuse_folder(&self, folder: &Path, problem: &str, chunk: usize) -> Error {
        let storage = Storage { rule: Boundaries::Spill, spill: Some(Spill::USUAL_DISK), ..Storage::REPLAY };
        refusal(folder, problem, self.file_bytes(&Plan { storage, ..Plan::lean(Strategy::Fused, chunk, 1) }))
    }
}

/// What the user has fixed, and what the machine offers.
#[derive(Clone)]
pub(crate) struct Request {
    pub(crate) memory: MemoryConfig,
    pub(crate) threads: Option<usize>,
    pub(crate) cores: usize,
    /// Of the memory that `memory.budget` bounds.
    pub(crate) available: Option<usize>,
    pub(crate) gpu: Option<Gpu>,
}

/// The other limits of work on a GPU.
#[derive(Clone, Copy)]
pub(crate) struct Gpu {
    device: Processor,
    largest_buffer: usize,
    host_available: usize,
    /// Whether the device's memory counts in the RSS.
    is_software: bool,
    /// Whether Burn's own matmul rounds there, where the precision asks for f32.
    rounds_unasked: bool,
}

impl Request {
    pub(crate) fn on_this_machine(
        mut memory: MemoryConfig,
        threads: Option<usize>,
        device: Processor,
        precision: Precision,
    ) -> Self {
        precision.adopt(device);
        let World { local, sharing_cores, .. } = ranks::world();
        let cores = (std::thread::available_parallelism().map_or(1, usize::from) / sharing_cores).max(1);
        let cores = cores.min(crate::system::limits::max_threads());
        let host_available = process::available_share(local.ranks, threads.unwrap_or(cores));
        let Some(facts) = device.facts().filter(|_| device.is_gpu()) else {
            // On the CPU both bound the RSS.
            memory.budget = memory.budget.into_iter().chain(memory.host_budget).min();
            return Self { memory, threads, cores, available: host_available, gpu: None };
        };
        if facts.free_bytes.or(memory.budget).is_none() {
            log::warn!("{device} does not say how much memory it has free; set memory.budget");
        }
        let [largest_buffer, host_available] =
            [facts.largest_buffer_bytes, host_available].map(|most| most.unwrap_or(usize::MAX));
        let rounds_unasked = precision == Precision::F32 && facts.tensor_cores.as_deref() == Some("tf32");
        let gpu = Some(Gpu {
            device,
            largest_buffer,
            host_available,
            is_software: facts.is_software,
            rounds_unasked,
        });
        // Threads only prepare data there, and cost the device nothing.
        Self {
            memory,
            threads: threads.or(Some(cores)),
            cores,
            available: facts.free_bytes.map(|all| all / crate::system::device::sharing_ranks()),
            gpu,
        }
    }

    /// Why the plan cannot run beside a GPU, whose own memory is not considered. It may take a `share` of what the host has free.
    fn gpu_refusal(&self, job: &impl Job, plan: &Plan, share: usize) -> Option<Error> {
        let (gpu, needs) = (self.gpu?, job.gpu_needs(plan));
        if needs.largest_buffer > gpu.largest_buffer {
            let (needed, most) = (Bytes(needs.largest_buffer), Bytes(gpu.largest_buffer));
            let advice = "use smaller chunks or samples, another strategy, or another device";
            return Some(Error::Usage(format!(
                "this needs {needed} in one buffer, and the largest on {} is {most}; {advice}",
                gpu.device
            )));
        }
        let needed = needs.host_bytes + if gpu.is_software { job.peak_bytes(plan) } else { 0 };
        let (limit, allowed) =
            match self.memory.host_budget.filter(|&budget| budget <= gpu.host_available / share) {
                Some(budget) => ("memory.host_budget", budget),
                None => (process::AVAILABLE, gpu.host_available / share),
            };
        let advice = "That is the host's memory, for the driver and the data.".into();
        (needed > allowed).then(|| Error::Budget {
            needed: (needed + MIB).next_multiple_of(MIB),
            allowed,
            limit,
            advice,
        })
    }

    pub(crate) fn most_threads(&self) -> usize {
        self.threads.unwrap_or(self.cores)
    }

    /// With nothing fixed but the budget.
    pub(crate) fn unpinned(&self) -> Self {
        let memory =
            MemoryConfig { strategy: None, chunk: None, boundaries: Boundaries::Auto, ..self.memory.clone() };
        Self { memory, threads: None, ..*self }
    }

    /// With no budget, on a machine without limit.
    pub(crate) fn unlimited(&self) -> Self {
        let gpu = self.gpu.map(|gpu| Gpu { largest_buffer: usize::MAX, host_available: usize::MAX, ..gpu });
        let memory = MemoryConfig { budget: None, host_budget: None, ..self.memory.clone() };
        Self { memory, available: None, gpu, ..*self }
    }

    pub(crate) fn plan(&self, job: &impl Job) -> Result<Plan> {
        self.plan_spilling(job, self.spill(job)?)
    }

    /// With `spill` in place of whatever this machine offers.
    pub(crate) fn plan_spilling(&self, job: &impl Job, spill: Option<Spill>) -> Result<Plan> {
        let (budget, available) =
            (self.memory.budget.unwrap_or(usize::MAX), self.available.unwrap_or(usize::MAX));
        let limit = budget.min(available);
        let fits = |plan: &Plan| job.peak_bytes(plan) <= limit && self.gpu_refusal(job, plan, 1).is_none();
        let fastest = |strategy| match job.scheduled(strategy) {
            Some(scheduled) => self.fastest_scheduled(job, scheduled, strategy, spill, limit, &fits),
            None => self.candidates(job, strategy).into_iter().find(fits),
        };
        let Some(mut plan) = self.strategies().find_map(fastest) else {
            if let Some(refusal) = self.gpu_refusal(job, &self.smallest(job), 1) {
                return Err(refusal);
            }
            let limit_name = match self.gpu {
                _ if budget <= available => "memory.budget",
                Some(_) => "the free memory of the device",
                None => process::AVAILABLE,
            };
            let needed = job.peak_bytes(&self.smallest(job)).next_multiple_of(MIB);
            return Err(Error::Budget {
                needed,
                allowed: limit,
                limit: limit_name,
                advice: self.advice(job, needed, limit),
            });
        };
        self.check_spill_file(job, &plan)?;
        if self.gpu.is_some_and(|gpu| gpu.rounds_unasked) && plan.strategy != Strategy::Fused {
            log::warn!(
                "on this card the `{}` strategy rounds the inputs of Burn's matmuls to TF32, although precision is \"f32\"; `fused` does not",
                plan.strategy.name()
            );
        }
        // What is merely kept for speed leaves half of the machine to others.
        let fits = |plan: Plan| {
            job.peak_bytes(&plan) <= budget.min(available / 2) && self.gpu_refusal(job, &plan, 2).is_none()
        };
        plan.cached_files = most(job.cacheable_files(), |cached_files| fits(Plan { cached_files, ..plan }));
        if job.replays(&plan) && plan.strategy != Strategy::Plain {
            plan.kept_chunks =
                most(job.units().div_ceil(plan.chunk), |kept_chunks| fits(Plan { kept_chunks, ..plan }));
        }
        Ok(Plan { gpu: self.gpu.map(|gpu| (gpu.device, job.gpu_needs(&plan).largest_buffer)), ..plan })
    }

    /// The plan with the lowest peak, whether or not it fits.
    pub(crate) fn smallest(&self, job: &impl Job) -> Plan {
        let fewest = Self { cores: 1, ..self.clone() };
        let (spill, mut plans) = (self.spill(job).ok().flatten(), Vec::new());
        for strategy in self.strategies() {
            match job.scheduled(strategy) {
                Some(_) => {
                    plans.extend(self.tightest(job, Plan::lean(strategy, 1, fewest.most_threads()), spill))
                }
                None => plans.extend(fewest.candidates(job, strategy)),
            }
        }
        plans.into_iter().min_by_key(|plan| job.peak_bytes(plan)).expect("there is always a candidate")
    }

    /// Fastest first.
    fn strategies(&self) -> impl Iterator<Item = Strategy> {
        let all = [Strategy::Fused, Strategy::Chunked, Strategy::Plain].into_iter();
        all.filter(|&strategy| self.memory.strategy.is_none_or(|chosen| chosen == strategy))
    }

    /// From the most down.
    fn thread_counts(&self) -> impl Iterator<Item = usize> {
        let fewer =
            |threads: &usize| (*threads > 1 && self.threads.is_none()).then(|| threads - threads.div_ceil(8));
        successors(Some(self.most_threads()), fewer)
    }

    fn fixed_chunk(&self, job: &impl Job, strategy: Strategy) -> Option<usize> {
        if strategy == Strategy::Plain {
            Some(job.units())
        } else {
            self.memory.chunk.map(|chunk| chunk.min(job.units()))
        }
    }

    /// Where boundaries can go: the user's folder, or else a GPU's host.
    fn spill(&self, job: &impl Job) -> Result<Option<Spill>> {
        let Some(scheduled) = job.scheduled(Strategy::Fused) else { return Ok(None) };
        let to_host = |gpu: Gpu| {
            let held = job.gpu_needs(&Plan::lean(Strategy::Fused, 1, 1)).host_bytes;
            Spill::to_host(
                self.memory
                    .host_budget
                    .unwrap_or(usize::MAX)
                    .min(gpu.host_available / 2)
                    .saturating_sub(held),
            )
        };
        match scheduled.disk()?.or_else(|| self.gpu.map(to_host)) {
            None if self.memory.boundaries == Boundaries::Spill => Err(Error::Usage(
                "memory.boundaries: \"spill\" needs somewhere to write; set memory.spill to a folder on a disk".into(),
            )),
            found => Ok(found),
        }
    }

    /// Only a rule, or a `memory.spill_budget` above what the disk has free, can ask for too much.
    fn check_spill_file(&self, job: &impl Job, plan: &Plan) -> Result<()> {
        let (Some(scheduled), Some(folder), Some(spill)) =
            (job.scheduled(plan.strategy), &self.memory.spill, plan.storage.spill)
        else {
            return Ok(());
        };
        let (needed, free) = (scheduled.file_bytes(plan), disk::free_bytes(folder).unwrap_or(usize::MAX));
        let problem = match self.memory.spill_budget {
            _ if needed > free => format!("has only {} free", Bytes(free)),
            _ if needed <= spill.limit => return Ok(()),
            Some(budget) => format!("may hold only {}, by memory.spill_budget", Bytes(budget)),
            None => format!(
                "may hold only {}, half of what is free, unless memory.spill_budget allows more",
                Bytes(spill.limit)
            ),
        };
        Err(refusal(folder, &problem, needed))
    }

    /// The ways in which the user's rule allows a schedule to hold its boundaries, with no room yet.
    fn storages(&self, spill: Option<Spill>) -> Vec<Storage> {
        let rule = self.memory.boundaries;
        let spills = match rule {
            Boundaries::Auto => [None].into_iter().chain(spill.map(Some)).collect(),
            Boundaries::Spill => vec![spill],
            Boundaries::Keep | Boundaries::Replay => vec![None],
        };
        spills
            .into_iter()
            .map(|spill| Storage { rule, room: 0, spill, threads: self.most_threads() })
            .collect()
    }

    /// Of the scheduled plans with the strategy and threads of `plan`, those among which the smallest is.
    fn tightest(&self, job: &impl Job, plan: Plan, spill: Option<Spill>) -> Vec<Plan> {
        let chunks = self.fixed_chunk(job, plan.strategy).map_or(vec![1, job.units()], |chunk| vec![chunk]);
        let with_chunks = |storage| chunks.iter().map(move |&chunk| Plan { chunk, storage, ..plan });
        self.storages(spill).into_iter().flat_map(with_chunks).collect()
    }

    fn fastest_scheduled(
        &self,
        job: &impl Job,
        scheduled: &dyn ScheduledJob,
        strategy: Strategy,
        spill: Option<Spill>,
        mut limit: usize,
        fits: &dyn Fn(&Plan) -> bool,
    ) -> Option<Plan> {
        let (fixed, storages) = (self.fixed_chunk(job, strategy), self.storages(spill));
        // Once each thread has samples of its own, a larger chunk only takes more memory.
        let most = match job.cost_model(strategy).is_by_sample && self.gpu.is_none() {
            true => job.units().min(self.preferred_chunk(job, strategy)),
            false => job.units(),
        };
        let largest = Plan::lean(strategy, fixed.unwrap_or(most), self.most_threads());
        if self.memory.chunk.is_some()
            && self.memory.budget.is_none()
            && self.memory.boundaries == Boundaries::Auto
        {
            // Whoever names a chunk and no budget wants the memory of that chunk.
            limit = limit.min(job.peak_bytes(&largest));
        }
        // With memory to spare there is nothing to search for, and the plan is the same on every machine.
        let rule = if storages[0].rule == Boundaries::Auto { Boundaries::Keep } else { storages[0].rule };
        let preferred = Plan { storage: Storage { rule, room: usize::MAX, ..storages[0] }, ..largest };
        if rule != Boundaries::Replay && job.peak_bytes(&preferred) <= limit && fits(&preferred) {
            return Some(preferred);
        }
        let chunks = fixed.map_or_else(|| even_chunks(most, scheduled.slices()), |chunk| vec![chunk]);
        let fastest_with = |threads| {
            let (mut found, mut to_beat) = (Vec::new(), f64::INFINITY);
            for &storage in storages.iter().rev() {
                // Of two equally fast plans, the one that needs no spill file wins.
                to_beat = to_beat.next_up();
                for &chunk in &chunks {
                    let mut plan = Plan { chunk, threads, storage, ..largest };
                    plan.storage.room = scheduled.room(&plan, limit);
                    if let Some(time) = scheduled.time(&plan, to_beat) {
                        found.push(plan);
                        to_beat = time;
                    }
                }
            }
            found.into_iter().rev().find(fits)
        };
        let tightest =
            |threads| self.tightest(job, Plan { threads, ..largest }, spill).into_iter().find(fits);
        fastest_with(largest.threads).or_else(|| {
            // Each thread has its scratch, so fewer may fit.
            let counts: Vec<_> = self.thread_counts().collect();
            let (&fewest, more) = counts.split_last()?;
            tightest(fewest)?;
            let threads = counts[more.partition_point(|&threads| tightest(threads).is_none())];
            fastest_with(threads).or_else(|| tightest(threads))
        })
    }

    pub(crate) fn preferred_chunk(&self, job: &impl Job, strategy: Strategy) -> usize {
        job.cost_model(strategy).preferred_chunk.saturating_mul(if self.gpu.is_some() {
            GPU_CHUNKS
        } else {
            1
        })
    }

    /// For work without a schedule, fastest first.
    fn candidates(&self, job: &impl Job, strategy: Strategy) -> Vec<Plan> {
        let (fixed, cost_model) = (self.fixed_chunk(job, strategy), job.cost_model(strategy));
        let largest = fixed.unwrap_or(self.preferred_chunk(job, strategy).min(job.units()));
        let mut plans = Vec::new();
        for threads in self.thread_counts() {
            let even_shares =
                successors(Some(threads), |chunk| Some(chunk * 2)).take_while(|&chunk| chunk < largest);
            let smaller = even_shares.chain([1]).filter(|_| fixed.is_none());
            plans.extend(smaller.chain([largest]).map(|chunk| Plan::lean(strategy, chunk, threads)));
        }
        plans.sort_by(|a, b| cost_model.time(a, job).total_cmp(&cost_model.time(b, job)));
        plans.insert(0, Plan::lean(strategy, largest, self.most_threads()));
        plans
    }

    fn advice(&self, job: &impl Job, needed: usize, limit: usize) -> String {
        let raise = match self.available {
            Some(available) if available < needed => {
                "Free some memory, or make the model or its samples smaller".into()
            }
            _ => format!("The smallest budget that works is \"{} MiB\"", needed / MIB),
        };
        let unpinned = self.unpinned().smallest(job);
        let pinned = [
            ("memory.strategy", self.memory.strategy.is_some()),
            ("memory.chunk", self.memory.chunk.is_some()),
            ("memory.boundaries", self.memory.boundaries != Boundaries::Auto),
            ("threads", self.threads.is_some() && self.gpu.is_none()),
        ];
        let pinned: Vec<_> = pinned.into_iter().filter_map(|(key, is_set)| is_set.then_some(key)).collect();
        match job.peak_bytes(&unpinned) <= limit {
            true => format!("{raise}; or leave {} to the planner, and it fits.", pinned.join(" and ")),
            false => format!("{raise}."),
        }
    }
}

/// Chunks that divide a sample, or the samples, about evenly, and differ by at least a fifth. Those in the middle
/// come first, since the sooner a good plan is known, the fewer others are timed in full.
fn even_chunks(units: usize, slices: usize) -> Vec<usize> {
    let even = |count: usize| {
        successors(Some(1), move |&size: &usize| (size < count).then(|| (size + size.div_ceil(5)).min(count)))
            .map(move |size| count.div_ceil(count.div_ceil(size)))
    };
    let mut chunks: Vec<_> = even(slices.min(units))
        .chain(even(units.div_ceil(slices)).map(|samples| units.min(samples * slices)))
        .collect();
    chunks.dedup();
    let mut order: Vec<_> = (0..chunks.len()).collect();
    order.sort_by_key(|&place| std::cmp::Reverse((place + 1).trailing_zeros()));
    order.into_iter().map(|place| chunks[place]).collect()
}

/// The largest count up to `limit` that `fits`, or 0. Where more takes less, it may be a smaller one that fits.
fn most(limit: usize, fits: impl Fn(usize) -> bool) -> usize {
    if fits(limit) {
        return limit;
    }
    let (mut low, mut high) = (0, limit);
    while high - low > 1 {
        let middle = low.midpoint(high);
        if fits(middle) { low = middle } else { high = middle }
    }
    low
}

#[cfg(test)]
mod tests {
    use proptest::prelude::{prop_assert, prop_assert_eq, proptest};

    use super::*;

    struct Toy;

    impl Job for Toy {
        fn units(&self) -> usize {
            1000
        }
        fn cost_model(&self, _: Strategy) -> CostModel {
            CostModel { preferred_chunk: 64, overhead: 1.0, is_by_sample: true }
        }
        fn replays(&self, _: &Plan) -> bool {
            true
        }
        fn cacheable_files(&self) -> usize {
            5
        }
        fn peak_bytes(&self, plan: &Plan) -> usize {
            let each = if plan.strategy == Strategy::Fused { 1 } else { 30 };
            (20 + 4 * plan.threads + each * plan.chunk + plan.kept_chunks + 3 * plan.cached_files) * MIB
        }
    }

    fn request(budget: Option<usize>, cores: usize) -> Request {
        let memory = MemoryConfig { budget: budget.map(|budget| budget * MIB), ..MemoryConfig::default() };
        Request { memory, threads: None, cores, available: Some(2000 * MIB), gpu: None }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded_cases(64))]

        #[test]
        fn a_plan_fits_and_a_refusal_names_the_smallest_budget(budget in 1..400usize, cores in 1..70usize) {
            match request(Some(budget), cores).plan(&Toy) {
                Ok(plan) => prop_assert!(Toy.peak_bytes(&plan) <= budget * MIB && budget >= 25),
                Err(Error::Budget { needed, .. }) => prop_assert_eq!((needed, budget < 25), (25 * MIB, true)),
                Err(other) => panic!("{other}"),
            }
        }
    }

    #[test]
    fn with_memory_to_spare_the_chunk_does_not_depend_on_the_cores() {
        for threads in [1, 3, 100] {
            let expected =
                Plan { kept_chunks: 16, cached_files: 5, ..Plan::lean(Strategy::Fused, 64, threads) };
            assert_eq!(request(None, threads).plan(&Toy).unwrap(), expected);
        }
    }

    #[test]
    fn a_tight_budget_gives_up_chunk_size_before_threads() {
        let plan = request(Some(54), 4).plan(&Toy).unwrap();
        assert_eq!(plan, Plan { kept_chunks: 2, ..Plan::lean(Strategy::Fused, 16, 4) });
    }

    #[test]
    fn what_the_machine_cannot_hold_is_refused_without_a_budget() {
        let mut request = request(None, 2);
        request.memory.strategy = Some(Strategy::Plain);
        let message = request.plan(&Toy).unwrap_err().to_string();
        assert!(
            ["29.3 GiB", "cgroup is 2 GiB", "leave memory.strategy"]
                .iter()
                .all(|part| message.contains(part)),
            "{message}"
        );
    }
}
