//! Finds the point MLPs of a graph: chains of linear layers on each point, with their norms and ReLUs, any max over
//! the points behind them, and the vectors that are concatenated to every point.
//!
//! Such a chain runs as one kernel from its `base`, and none of its inner values is ever stored. Chains may share
//! their first levels, which each then computes again. A norm's statistics come from a chain that ends at its input.

mod cost;
mod run;

use std::ops::Range;

pub(crate) use run::{ChainTensors, Upstream};

use super::{Concat, Conv, Graph, NodeId, Op, Resample};
use crate::ops::point_mlp::{MAX_POINTS, Reduce};

const MAX_LEVELS: usize = 16;
/// With fewer points in a sample, merging each sample's gradients takes longer than computing them.
const MIN_POINTS: usize = 32;
/// A chain that saves neither a max's backward pass nor a broadcast pays only while its weights stay in the cache.
const MAX_PLAIN_WEIGHTS: usize = 1 << 17;

/// A linear layer, and any norm and ReLU after it.
#[derive(Clone, Debug)]
pub(crate) struct Level {
    pub(crate) linear: NodeId,
    pub(crate) norm: Option<NodeId>,
    has_relu: bool,
    width: usize,
    /// The parts of its input, each with its columns of the weight: the chain's latest values, oldest first.
    own: Vec<(NodeId, Range<usize>)>,
    /// And the vectors that all points of a sample share.
    shared: Vec<(NodeId, Range<usize>)>,
    /// Its nodes from the output back, and any concatenation.
    nodes: Vec<NodeId>,
}

#[derive(Clone, Debug)]
pub(crate) struct PointChain {
    /// The node whose output it gives, or the norm whose statistics it does.
    pub(crate) end: NodeId,
    pub(crate) reduce: Reduce,
    pub(crate) levels: Vec<Level>,
    /// Of one sample of the base.
    points: usize,
}

impl PointChain {
    /// The base, and then each shared vector.
    pub(crate) fn inputs(&self) -> Vec<NodeId> {
        let shared = self.levels.iter().flat_map(|level| &level.shared);
        self.levels[0].own.iter().chain(shared).map(|&(node, _)| node).collect()
    }

    /// Those that it stands for, from its output back. A chain for a norm's statistics lists its last level's too.
    pub(crate) fn nodes(&self) -> impl Iterator<Item = NodeId> {
        let max = (self.reduce == Reduce::Max).then_some(self.end);
        max.into_iter().chain(self.levels.iter().rev().flat_map(|level| level.nodes.iter().copied()))
    }

    /// The norms that it applies.
    pub(crate) fn norms(&self) -> impl Iterator<Item = NodeId> {
        self.levels.iter().filter_map(|level| level.norm)
    }

    /// The chain for the statistics of a level's norm, if it has one.
    fn for_statistics(&self, level: usize) -> Option<Self> {
        let mut levels = self.levels[..=level].to_vec();
        let end = levels[level].norm.take()?;
        levels[level].has_relu = false;
        Some(Self { end, reduce: Reduce::Moments, levels, points: self.points })
    }
}

struct Finder<'a> {
    graph: &'a Graph,
    shapes: &'a [Vec<usize>],
    /// Whether a node's output must be stored, and so cannot lie inside a chain.
    is_stored: Vec<bool>,
}

impl Finder<'_> {
    /// The level whose output is `node`. Only that may be stored.
    fn level(&self, mut node: NodeId, may_have_norm: bool) -> Option<Level> {
        let (graph, mut nodes) = (self.graph, Vec::new());
        let mut take = |is: fn(&Op) -> bool| {
            let found = is(&graph.nodes[node].op).then_some(node)?;
            nodes.push(found);
            node = graph.nodes[found].inputs[0];
            Some(found)
        };
        let has_relu = take(|op| matches!(op, Op::LeakyRelu(0.0))).is_some();
        let norm = take(|op| matches!(op, Op::Norm(_)));
        let conv = graph.nodes[node].layer::<Conv>().filter(|conv| conv.is_linear())?;
        let (&[points, width], input) = (&self.shapes[node][..], graph.nodes[node].inputs[0]) else {
            return None;
        };
        nodes.push(node);
        let mut level =
            Level { linear: node, norm, has_relu, width, own: Vec::new(), shared: Vec::new(), nodes };
        if graph.nodes[input].layer::<Concat>().is_some_and(|concat| concat.axis == 0)
            && !self.is_stored[input]
        {
            level.nodes.push(input);
            let mut first = 0;
            for &part in &graph.nodes[input].inputs {
                let (parts, columns) = (
                    if self.shapes[part][0] == points { &mut level.own } else { &mut level.shared },
                    first..first + self.shapes[part][1],
                );
                first = columns.end;
                parts.push((part, columns));
            }
        } else {
            level.own.push((input, 0..conv.channels[0]));
        }
        // A norm's statistics follow from those of its layer's one input.
        let allows_norm = may_have_norm && level.own.len() + level.shared.len() == 1;
        let is_inside = level.nodes[1..].iter().all(|&inner| !self.is_stored[inner]);
        (is_inside && (MIN_POINTS..=MAX_POINTS).contains(&points) && (norm.is_none() || allows_norm))
            .then_some(level)
    }

    /// The longest chain that gives `end`, if it is worth a kernel.
    fn chain(&self, end: NodeId) -> Option<PointChain> {
        let node = &self.graph.nodes[end];
        let has_max =
            node.layer::<Resample>().is_some_and(|max| max.is_max_over_points(&self.shapes[node.inputs[0]]));
        let (mut levels, mut output) = (Vec::<Level>::new(), if has_max { node.inputs[0] } else { end });
        // Without a max, a norm's stages would each run the whole chain again, for no gain.
        while (output == end || !self.is_stored[output])
            && levels.len() < MAX_LEVELS
            && let Some(level) = self.level(output, has_max)
        {
            output = level.own.last()?.0;
            levels.insert(0, level);
        }
        // A level that reads anything but the latest values is left out, with all before it.
        while let Some(stray) = (0..levels.len()).rfind(|&index| !reads_latest(&levels[..=index])) {
            levels.drain(..=stray);
        }
        let weights =
            levels.iter().flat_map(|level| level.own.iter().map(|(_, columns)| columns.len() * level.width));
        let pays = has_max
            || levels.iter().any(|level| !level.shared.is_empty())
            || levels.len() > 1 && weights.sum::<usize>() <= MAX_PLAIN_WEIGHTS;
        let (points, reduce) =
            (self.shapes[levels.first()?.linear][0], if has_max { Reduce::Max } else { Reduce::None });
        pays.then_some(PointChain { end, reduce, levels, points })
    }
}

/// Whether the last of these `levels` reads the latest values of their chain, in order.
fn reads_latest(levels: &[Level]) -> bool {
    let (last, earlier) = levels.split_last().expect("there is a level");
    let base = levels[0].own.last().map(|&(base, _)| base);
    let values: Vec<_> = base.into_iter().chain(earlier.iter().map(|level| level.nodes[0])).collect();
    values.ends_with(&last.own.iter().map(|&(node, _)| node).collect::<Vec<_>>())
}

impl Graph {
    /// The chains on the way to `end`, given the nodes' [`shapes`](Self::shapes), and one for each norm among them.
    /// Whatever else reads one of their nodes reads a chain's end.
    pub(crate) fn point_chains(&self, end: NodeId, shapes: &[Vec<usize>]) -> Vec<PointChain> {
        let mut finder = Finder { graph: self, shapes, is_stored: vec![false; self.nodes.len()] };
        // Storing a node shortens the chains that held it, which may store others.
        let mut chains = loop {
            let (mut chains, mut is_needed) = (Vec::new(), vec![false; self.nodes.len()]);
            is_needed[end] = true;
            for id in (0..=end).rev() {
                if !is_needed[id] {
                    continue;
                }
                finder.is_stored[id] = true;
                let chain = finder.chain(id);
                let inputs = chain.as_ref().map_or_else(|| self.nodes[id].inputs.clone(), PointChain::inputs);
                inputs.into_iter().for_each(|input| is_needed[input] = true);
                chains.extend(chain);
            }
            if chains.iter().all(|chain| chain.nodes().skip(1).all(|inner| !finder.is_stored[inner])) {
                break chains;
            }
        };
        for index in 0..chains.len() {
            for level in 0..chains[index].levels.len() {
                let found = chains[index].for_statistics(level);
                chains.extend(found.filter(|found| chains.iter().all(|known| known.end != found.end)));
            }
        }
        chains
    }
}
