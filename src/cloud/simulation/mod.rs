//! Simulated scans: a generated scene, seen by a noisy sensor from two poses. Both scans are in the scene's frame,
//! so a place in one is the same place in the other.

pub(crate) mod aerial;
mod scene;
mod sensor;
mod solid;

use scene::{Scene, Setting};
use sensor::{RAYS, Sensor};

use super::thin::{self, Thinner};
use super::{Cloud, Geometry, Vector};
use crate::random::Key;
use crate::size::{KIB, resident};

/// Scenes are scaled so that a patch has about this radius in a room, in metres. In a street it has four times that.
const PATCH_RADIUS: f64 = 0.6;
/// Two points are the same place within this share of a patch's radius.
const SAME_PLACE: f64 = 0.08;
const FEWEST_PLACES: usize = 500;
const ATTEMPTS: usize = 50;

/// A stream of random numbers.
struct Draws(Key);

impl Draws {
    fn key(&mut self) -> Key {
        self.0 = self.0.with(1);
        self.0
    }

    fn between(&mut self, least: f64, most: f64) -> f64 {
        least + (most - least) * f64::from(self.key().unit())
    }

    /// Evenly spread on a logarithmic scale.
    fn magnitude(&mut self, least: f64, most: f64) -> f64 {
        self.between(least.ln(), most.ln()).exp()
    }

    fn below(&mut self, count: usize) -> usize {
        self.key().below(count)
    }

    fn chance(&mut self, share: f64) -> bool {
        self.between(0.0, 1.0) < share
    }

    fn normal(&mut self) -> f64 {
        self.key().normal().into()
    }

    fn direction(&mut self) -> Vector {
        Vector::from_fn(|_, _| self.normal()).try_normalize(0.0).unwrap_or(Vector::x())
    }
}

/// A smooth random displacement of space: each wave's wave vector, phase and amplitude.
struct Waves([(Vector, f64, Vector); 5]);

impl Waves {
    /// Of about this wave `length`, and with an RMS displacement of about `height`.
    fn new(length: f64, height: f64, draws: &mut Draws) -> Self {
        Self([(); 5].map(|()| {
            let wave = draws.direction() * std::f64::consts::TAU / (length * draws.between(0.5, 1.6));
            (wave, draws.between(0.0, std::f64::consts::TAU), draws.direction() * 0.63 * height)
        }))
    }

    fn at(&self, point: Vector) -> Vector {
        self.0
            .iter()
            .map(|(wave, phase, amplitude)| amplitude * f64::from(((wave.dot(&point) + phase) as f32).sin()))
            .sum()
    }
}

pub(crate) struct ScanPair {
    pub(crate) clouds: [Cloud; 2],
    /// The places that both scans saw, as an index into each one's tree.
    places: Vec<[u32; 2]>,
}

impl ScanPair {
    /// The most that a pair holds.
    pub(crate) fn bytes() -> usize {
        2 * Cloud::bytes_of(RAYS) + resident(RAYS * size_of::<[u32; 2]>())
    }

    /// What [`generate`](Self::generate) holds besides: a scan that is being thinned, and the scene.
    pub(crate) fn generating_bytes() -> usize {
        thin::index_bytes(RAYS) + 512 * KIB
    }

    /// `None` if no scene has patches of this `geometry`.
    pub(crate) fn generate(key: Key, geometry: &Geometry) -> Option<Self> {
        let mut attempts =
            (0..ATTEMPTS).map(|attempt| Self::attempt(&mut Draws(key.with(attempt)), geometry));
        attempts.find(|pair| pair.places.len() >= FEWEST_PLACES)
    }

    fn attempt(draws: &mut Draws, geometry: &Geometry) -> Self {
        let scene = Scene::generate(draws);
        let is_street = scene.setting == Setting::Street;
        let scale =
            geometry.radius / PATCH_RADIUS * draws.between(0.8, 1.25) / if is_street { 4.0 } else { 1.0 };
        // Bending both scans alike turns boxes into the less regular shapes of real things.
        let bending = if draws.chance(0.35) { draws.between(0.0, 0.05) } else { 0.0 };
        let (bend, is_laser) = (Waves::new(1.2, bending, draws), is_street || draws.chance(0.12));
        let target = scene.solids[draws.below(scene.solids.len())].centre;
        let clouds = [(); 2].map(|()| {
            let (sensor, mut thinner) =
                (Sensor::place(&scene, target, is_laser, draws), Thinner::new(geometry.voxel, RAYS, false));
            sensor.scan(&scene, draws, |point| thinner.add((point + bend.at(point)) * scale, [0.0; 3]));
            Cloud::new(thinner.finish(), geometry, |_| sensor.position * scale).0
        });
        let partner = |&place: &u32| {
            let other =
                clouds[1].tree.closest(clouds[0].position(place as usize), SAME_PLACE * geometry.radius)?;
            clouds[1].has_patch(other).then_some([place, other as u32])
        };
        let mut places = Vec::with_capacity(clouds[0].centres());
        places.extend(clouds[0].centres.iter().filter_map(partner));
        Self { clouds, places }
    }

    /// Place `index` of a shuffle, in the tree of each scan. Places repeat only once all are used.
    pub(crate) fn place(&self, shuffle: Key, index: usize) -> [usize; 2] {
        self.places[shuffle.shuffled(index % self.places.len(), self.places.len())]
            .map(|place| place as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Purpose;

    const GEOMETRY: Geometry =
        Geometry { points: 64, radius: 600.0, voxel: 40.0, sensor: None, smoothing: 0.0, radius_ratio: 1.0 };

    #[test]
    fn both_scans_of_a_pair_hold_its_places_and_neither_is_a_copy_of_the_other() {
        for seed in 0..6 {
            let key = Key::new(seed, Purpose::Scenes);
            let pair = ScanPair::generate(key, &GEOMETRY).unwrap();
            let [first, second] = &pair.clouds;
            let gap = |index| {
                let [ours, theirs] = pair.place(key, index);
                (first.position(ours) - second.position(theirs)).norm()
            };
            assert!((0..200).map(gap).all(|gap| 0.0 < gap && gap <= SAME_PLACE * GEOMETRY.radius));
            assert!(pair.places.len() < first.points());
            assert_eq!(ScanPair::generate(key, &GEOMETRY).unwrap().places, pair.places);
        }
    }
}
