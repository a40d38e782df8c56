//! Fresh patches for every step, cut from one scan a step.

use super::{Footprint, PREVIEW_STEP, Piece, Source, listing_bytes};
use crate::cloud::{Cloud, FEATURES, FEWEST_NEIGHBOURS, Geometry, PatchMaker, Survey, Vector};
use crate::error::Result;
use crate::formats::scan::{ScanFile, Units};
use crate::ops::kernel::{for_each, workers};
use crate::random::{Key, Purpose};
use crate::schedule::plan::Plan;
use crate::size::{counted, grouped};

struct Scan {
    file: ScanFile,
    survey: Survey,
    cloud: Option<Cloud>,
}

pub(crate) struct Scans {
    scans: Vec<Scan>,
    geometry: Geometry,
    shapes: [Vec<usize>; 1],
    seed: u64,
    batch: usize,
    is_paired: bool,
    /// The first scans stay prepared. Of the others, only the latest does.
    cached: usize,
    latest: usize,
    current: usize,
    step: usize,
}

impl Scans {
    pub(crate) fn survey(
        files: impl ExactSizeIterator<Item = ScanFile>,
        geometry: Geometry,
        seed: u64,
        batch: usize,
    ) -> Result<Self> {
        let mut scans = Vec::with_capacity(files.len());
        for file in files {
            scans.push(Scan { survey: Survey::of(&file, geometry.voxel)?, file, cloud: None });
        }
        let shapes = [vec![geometry.points, FEATURES]];
        Ok(Self {
            scans,
            geometry,
            shapes,
            seed,
            batch,
            is_paired: false,
            cached: 0,
            latest: 0,
            current: 0,
            step: 0,
        })
    }

    /// See [`Schema::is_paired`](super::Schema::is_paired).
    pub(super) fn paired(self, is_paired: bool) -> Self {
        Self { is_paired, ..self }
    }

    /// The same scans, none of them prepared yet.
    pub(crate) fn unprepared(&self) -> Self {
        let scan = |scan: &Scan| Scan { file: scan.file.clone(), survey: scan.survey.clone(), cloud: None };
        Self { scans: self.scans.iter().map(scan).collect(), shapes: self.shapes.clone(), ..*self }
    }

    /// Turns the first scan's estimated normals towards its own middle, which moves with it.
    pub(crate) fn facing_the_middle(mut self) -> Self {
        self.geometry.sensor = Some(self.units().stored(self.scans[0].survey.centre.into()));
        self
    }

    /// The units that the current scan's coordinates are converted from.
    pub(crate) fn units(&self) -> Units {
        self.scans[self.current].survey.facts.read_in
    }

    /// No fewer than the points of any of the scans after thinning.
    pub(crate) fn most_points(&self) -> usize {
        self.scans.iter().map(|scan| scan.survey.thinned_bound).max().unwrap_or(0)
    }

    /// With a batch of all the patches of so many keypoints.
    pub(crate) fn with_keypoints(self, keypoints: usize) -> Self {
        Self { batch: keypoints * self.radii(), ..self }
    }

    pub(crate) fn keypoints(&self) -> usize {
        self.batch / self.radii()
    }

    /// The patches of a keypoint.
    pub(crate) fn radii(&self) -> usize {
        self.geometry.radii()
    }

    /// The place of a keypoint of the current batch.
    pub(crate) fn keypoint(&self, index: usize) -> Vector {
        self.cloud().keypoint(Key::new(self.seed, Purpose::Keypoints).with(self.step), index)
    }

    pub(crate) fn into_cloud(mut self) -> Cloud {
        self.scans.swap_remove(self.current).cloud.expect("a scan was selected")
    }

    /// Makes the current batch that of `step` from scan `index`.
    pub(crate) fn select(&mut self, index: usize, step: usize) -> Result<&Cloud> {
        (self.current, self.step) = (index, step);
        self.scans[index].file.check_unchanged()?;
        if self.scans[index].cloud.is_none() {
            if self.latest >= self.cached {
                self.scans[self.latest].cloud = None;
            }
            let scan = &mut self.scans[index];
            scan.cloud = Some(Cloud::prepare(&scan.file, &scan.survey, &self.geometry)?);
            self.latest = index;
        }
        Ok(self.cloud())
    }

    /// The current scan.
    pub(crate) fn cloud(&self) -> &Cloud {
        self.scans[self.current].cloud.as_ref().expect("a batch begins before it is filled")
    }

    fn warn_of_doubts(&self, Scan { file, survey, .. }: &Scan) {
        let Geometry { voxel, radius, .. } = self.geometry;
        let (finest, what) =
            if voxel > 0.0 { (voxel, "data.voxel") } else { (radius / 10.0, "a tenth of data.radius") };
        survey.facts.warn(&file.path, finest, what);
        if survey.facts.bad_normals > 0 {
            let (path, normals) = (file.path.display(), counted(survey.facts.bad_normals, "normal"));
            log::warn!("{path}: replaced {normals} of zero or no finite length by estimated ones");
        }
    }
}

impl Source for Scans {
    fn shapes(&self) -> &[Vec<usize>] {
        &self.shapes
    }

    fn batch(&self) -> usize {
        self.batch
    }

    fn steps_per_epoch(&self) -> usize {
        self.scans.len()
    }

    fn cacheable_files(&self) -> usize {
        self.scans.len()
    }

    fn footprint(&self, plan: &Plan) -> Footprint {
        let (cached, streamed) = self.scans.split_at(plan.cached_files);
        // A decoder's small blocks come on top of the pages that the allocator keeps from any earlier peak.
        let decoder = self.scans.iter().map(|scan| scan.survey.facts.reading_bytes).max().unwrap_or(0);
        let listing: usize = self.scans.iter().map(|scan| listing_bytes::<Scan>(&scan.file.path)).sum();
        let (mut held, mut opening) = (listing + decoder, 0);
        for scan in cached {
            opening = opening.max(held + Cloud::preparation_bytes(&scan.survey));
            held += Cloud::bytes(&scan.survey);
        }
        let with_largest = |bytes: fn(&Survey) -> usize| {
            held + streamed.iter().map(|scan| bytes(&scan.survey)).max().unwrap_or(0)
        };
        let (resident, preparing) = (with_largest(Cloud::bytes), with_largest(Cloud::preparation_bytes));
        Footprint {
            opening: opening.max(preparing),
            resident,
            // A lone streamed scan is never displaced.
            beginning: if streamed.len() > 1 { preparing } else { resident },
            filling: workers(plan.threads, plan.chunk) * PatchMaker::bytes(&self.geometry),
        }
    }

    fn open(&mut self, plan: &Plan) -> Result<()> {
        self.cached = plan.cached_files;
        let (mut thinned, mut strays, mut sensors) = (0, 0, Vec::new());
        for index in 0..self.scans.len() {
            self.warn_of_doubts(&self.scans[index]);
            let cloud = self.select(index, PREVIEW_STEP)?;
            (thinned, strays) = (thinned + cloud.points(), strays + cloud.strays());
            let survey = &self.scans[index].survey;
            for station in 0..survey.facts.stations.len().max(1) {
                let sensor = survey.sensor(&self.geometry, station).1;
                if !sensors.contains(&sensor) {
                    sensors.push(sensor);
                }
            }
        }
        let name = match &self.scans[..] {
            [scan] => scan.file.path.display().to_string(),
            scans => counted(scans.len(), "scan"),
        };
        let points: usize = self.scans.iter().map(|scan| scan.survey.facts.points).sum();
        let (points, thinned, sensors) = (counted(points, "point"), grouped(thinned), sensors.join(" or "));
        log::info!(
            "data: {name}, {points}, {thinned} after thinning; estimated normals turn towards {sensors}"
        );
        if strays > 0 {
            let (strays, radius) = (counted(strays, "point"), self.geometry.radius);
            log::info!(
                "data: skipped as patch centres: {strays} with under {FEWEST_NEIGHBOURS} neighbours within {radius}"
            );
        }
        if self.scans.len() - self.cached > 1 {
            log::info!(
                "data: {} do not fit in memory and are read again when due",
                counted(self.scans.len() - self.cached, "scan")
            );
        }
        Ok(())
    }

    fn begin(&mut self, step: usize) -> Result<usize> {
        let (count, steps_before) = (self.scans.len(), step.saturating_sub(1));
        let order = Key::new(self.seed, Purpose::EpochOrder).with(steps_before / count);
        self.select(order.shuffled(steps_before % count, count), step)?;
        Ok(self.batch)
    }

    fn fill(&self, piece: &Piece, values: &mut [f32]) -> Result<()> {
        let [centres, neighbours] = [Purpose::Keypoints, Purpose::Neighbours]
            .map(|purpose| Key::new(self.seed, purpose).with(self.step));
        let patches = piece.samples.clone().zip(values.chunks_exact_mut(self.geometry.points * FEATURES));
        let maker = || PatchMaker::new(self.cloud(), &self.geometry);
        let fill = if self.is_paired { PatchMaker::fill_view } else { PatchMaker::fill };
        for_each(patches, maker, |maker, (index, patch)| fill(maker, centres, neighbours, index, patch));
        Ok(())
    }
}
