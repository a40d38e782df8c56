//! Graphs for the tests: random ones with skips and every kind of reach, and a U-Net.

use crate::graph::{
    Add, BatchNorm, Concat, Conv, Divisor, Dropout, Function, Graph, GroupedConv, Init, LossKind, NodeId, Op,
    Operation, Padding, Reduction, Reshape, Role, Rule, Size, Sliding, Statistics, Stored, TensorSpec,
};
use crate::random::mix;

/// Norms over fewer positions of a sample would magnify rounding.
const FEWEST_NORMALISED: usize = 6;

/// A graph with one output and one loss.
pub(super) struct Network {
    pub(super) graph: Graph,
    /// Of one sample of the input and of the target.
    pub(super) shapes: Vec<Vec<usize>>,
    /// If the target has labels.
    pub(super) classes: Option<usize>,
}

struct Builder {
    graph: Graph,
    input: Vec<usize>,
    state: u64,
}

impl Builder {
    fn new(seed: u64, space: &[usize]) -> (Self, NodeId) {
        let mut builder = Self { graph: Graph::default(), input: [space, &[2]].concat(), state: mix(seed) };
        let input = builder.graph.input(0);
        (builder, input)
    }

    fn draw(&mut self, count: usize) -> usize {
        self.state = self.state.wrapping_add(1);
        mix(self.state) as usize % count
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.draw(options.len())]
    }

    fn name(&self) -> String {
        self.graph.nodes.len().to_string()
    }

    fn axes(&self) -> usize {
        self.input.len() - 1
    }

    fn try_shape(&self, node: NodeId) -> Option<Vec<usize>> {
        Some(self.graph.try_shapes(node, std::slice::from_ref(&self.input)).ok()?.swap_remove(node))
    }

    /// A node's axes of space, and its channels.
    fn shape(&self, node: NodeId) -> (Vec<usize>, usize) {
        let mut shape = self.try_shape(node).unwrap();
        let channels = shape.pop().unwrap();
        (shape, channels)
    }

    fn conv(&mut self, input: NodeId, outputs: usize, kernel: usize) -> NodeId {
        self.graph.layer(
            &self.name(),
            Conv::same_size(self.axes(), [self.shape(input).1, outputs], kernel),
            &[input],
        )
    }

    fn norm(&mut self, input: NodeId, statistics: Statistics) -> NodeId {
        self.graph.norm(
            &self.name(),
            BatchNorm { statistics, ..BatchNorm::new(self.shape(input).1, 1e-2) },
            input,
        )
    }

    fn window(&mut self) -> Sliding {
        let (kernel, stride) = (1 + self.draw(4), self.pick(&[1, 2, 2, 3]));
        Sliding { dilation: self.pick(&[1, 1, 2]), ..Sliding::new(kernel, stride, self.draw(kernel / 2 + 1)) }
    }

    /// Any window on the first axis, and a simple one on the others.
    fn strided_conv(&mut self, input: NodeId) -> NodeId {
        let (channels, is_transposed) = (self.shape(input).1, self.draw(2) == 0);
        let windows = [self.window(), Sliding::new(3, 1, 1), Sliding::POINT];
        let conv = Conv { is_transposed, ..Conv::new([channels, 4], &windows[..self.axes()]) };
        if channels % 2 == 1 || self.draw(3) > 0 {
            return self.graph.layer(&self.name(), conv, &[input]);
        }
        let groups = if channels == 4 { self.pick(&[2, 4]) } else { 2 };
        let grouped = self.graph.layer(&self.name(), GroupedConv::new(conv, groups), &[input]);
        let taps: usize = conv.windows.iter().map(|window| window.kernel).product();
        self.graph.nodes[grouped].tensors =
            vec![self.parameter(4 / groups * channels * taps), self.parameter(4)];
        grouped
    }

    fn parameter(&mut self, len: usize) -> usize {
        let (name, init) = (format!("{}.extra", self.name()), Init::Uniform { bound: 0.5, stream: len });
        self.graph.tensors.push(TensorSpec::new(name, vec![len], Role::Parameter, init));
        self.graph.tensors.len() - 1
    }

    fn stored(&mut self, shape: Vec<usize>) -> NodeId {
        let tensor = self.parameter(shape.iter().product());
        self.graph.add_node("", Op::Layer(std::sync::Arc::new(Stored(shape))), &[], vec![tensor])
    }

    fn resample(&mut self, input: NodeId) -> NodeId {
        let (window, size) =
            (self.window(), self.pick(&[Size::Scale(2.0), Size::Scale(3.0), Size::Fixed(5)]));
        let (choice, amounts) = (self.draw(2) == 0, [self.draw(4) as isize - 1, self.draw(3) as isize]);
        let padding = self.pick(&[Padding::Zeros, Padding::Reflect, Padding::Replicate, Padding::Circular]);
        let rule = self.pick(&[
            Rule::Pool {
                window: Sliding { dilation: 1, ..window },
                is_ceil: choice,
                divisor: Divisor::Padded,
            },
            Rule::Nearest { size, is_exact: choice },
            Rule::Linear { size, aligns_corners: choice },
            Rule::Pad { amounts, padding },
            Rule::Slice { start: 1, end: isize::MAX, step: window.stride },
            Rule::Flip,
        ]);
        self.graph.resample("", vec![(0, rule)], Reduction::Sum, input)
    }

    /// It adds noise first, since copies of a value can differ by rounding, which would then decide the winner.
    fn max_pool(&mut self, input: NodeId) -> NodeId {
        let (window, (space, _)) = (Sliding { dilation: 1, ..self.window() }, self.shape(input));
        let noise = self.stored([&space[..1], &vec![1; self.axes()]].concat());
        let noisy = self.graph.binary("", Operation::Add, input, noise);
        let rule = Rule::Pool { window, is_ceil: self.draw(2) == 0, divisor: Divisor::One };
        self.graph.resample("", vec![(0, rule)], Reduction::Max, noisy)
    }

    fn mean(&mut self, input: NodeId) -> NodeId {
        self.graph.mean("", &(0..self.axes()).collect::<Vec<_>>(), input)
    }

    fn instance_norm(&mut self, input: NodeId) -> NodeId {
        let mean = self.mean(input);
        let centred = self.graph.binary("", Operation::Subtract, input, mean);
        let squares = self.graph.function("", Function::Power(2.0), centred);
        let variance = self.mean(squares);
        let padded = self.graph.affine("", [1.0, 1e-2], variance);
        let deviation = self.graph.function("", Function::Power(0.5), padded);
        let normalised = self.graph.binary("", Operation::Divide, centred, deviation);
        let weight = self.stored([vec![1; self.axes()], vec![self.shape(input).1]].concat());
        self.graph.binary("", Operation::Multiply, normalised, weight)
    }

    /// A linear layer on the channels' means.
    fn head(&mut self, input: NodeId, outputs: usize) -> NodeId {
        let mean = self.mean(input);
        let flat = self.graph.layer("", Reshape(vec![(self.axes() + 1, vec![None])]), &[mean]);
        self.graph.layer(&self.name(), Conv::linear([self.shape(input).1, outputs]), &[flat])
    }

    fn squeeze_and_excite(&mut self, input: NodeId) -> NodeId {
        let logits = self.head(input, self.shape(input).1);
        let gates = self.graph.function("", Function::Sigmoid, logits);
        let gates = self.graph.layer(
            "",
            Reshape(vec![(1, [vec![Some(1); self.axes()], vec![None]].concat())]),
            &[gates],
        );
        self.graph.binary("", Operation::Multiply, input, gates)
    }

    /// Joins the `last` value and an `earlier` one, which is cropped or padded to its size.
    fn skip(&mut self, last: NodeId, mut earlier: NodeId) -> NodeId {
        let ((space, channels), (other_space, other_channels)) = (self.shape(last), self.shape(earlier));
        if space != other_space {
            let spare = space[0] as isize - other_space[0] as isize;
            let rule = Rule::Pad { amounts: [spare / 2, spare - spare / 2], padding: Padding::Zeros };
            earlier = self.graph.resample("", vec![(0, rule)], Reduction::Sum, earlier);
        }
        match self.draw(4) {
            0 | 1 if channels == other_channels => self.graph.layer("", Add, &[last, earlier]),
            2 if channels == other_channels => self.graph.binary("", Operation::Multiply, last, earlier),
            _ => self.graph.layer("", Concat::CHANNELS, &[earlier, last]),
        }
    }

    /// A layer or a few, after the last of those that are `made`. They change no size but the first.
    fn any(&mut self, made: &[NodeId]) -> NodeId {
        let (last, earlier) = (made[made.len() - 1], self.pick(made));
        let is_large = self.shape(last).0.iter().product::<usize>() >= FEWEST_NORMALISED;
        let (outputs, kernel, slope) =
            (self.pick(&[4, 4, 7]), self.pick(&[1, 3, 3, 5]), self.pick(&[0.0, 0.2]));
        match self.draw(22) {
            0..4 if is_large => self.norm(last, Statistics::Tracked { momentum: 0.1 }),
            4 => self.norm(last, Statistics::Frozen),
            5 if is_large => self.instance_norm(last),
            6 => self.graph.leaky_relu("", slope, last),
            7 if slope == 0.0 => self.graph.function("", Function::HardTanh { min: 0.0, max: 0.6 }, last),
            7 => self.graph.function("", Function::Tanh, last),
            8 | 9 => self.strided_conv(last),
            10 | 11 => self.resample(last),
            12 | 13 => self.max_pool(last),
            14 => self.squeeze_and_excite(last),
            15 => self.graph.layer(
                "",
                Dropout { probability: 0.25, shared: (0..kernel / 2).collect() },
                &[last],
            ),
            16..19 => self.skip(last, earlier),
            _ => self.conv(last, outputs, kernel),
        }
    }

    fn finish(mut self, output: NodeId, loss: LossKind) -> Network {
        let mut target = self.try_shape(output).unwrap();
        self.graph.add_output("", output);
        self.graph.add_loss_of(loss, output, &target, None).unwrap();
        let classes = (loss != LossKind::Mse).then(|| std::mem::replace(target.last_mut().unwrap(), 1));
        Network { graph: self.graph, shapes: vec![self.input, target], classes }
    }
}

impl Network {
    /// Of images or grids with these sides.
    pub(super) fn random(seed: u64, layers: usize, space: &[usize]) -> Self {
        let (mut builder, input) = Builder::new(seed, space);
        let mut made = vec![builder.conv(input, 4, 3)];
        while made.len() <= layers {
            let before = builder.graph.clone();
            match builder.any(&made) {
                node if builder.try_shape(node).is_some_and(|shape| shape[0] <= 3 * space[0]) => {
                    made.push(node)
                }
                _ => builder.graph = before,
            }
        }
        let last = made[layers];
        let (output, loss) = match builder.draw(6) {
            0 => (builder.head(last, 3), LossKind::CrossEntropy),
            1 => (last, LossKind::CrossEntropy),
            2 => (last, LossKind::DiceCrossEntropy),
            _ => (last, LossKind::Mse),
        };
        builder.finish(output, loss)
    }

    /// Of clouds of so many `points`: linear layers, norms, ReLUs and maxima in any order, with concatenations of
    /// earlier layers and of vectors that the points share.
    pub(super) fn of_points(seed: u64, layers: usize, points: usize) -> Self {
        let (mut builder, input) = Builder::new(seed, &[points]);
        let (mut made, mut vectors) = (vec![input], Vec::new());
        // Only a layer with one input has its norm in a chain, so the first few have one.
        let simple = builder.draw(layers + 1);
        for layer in 0..layers {
            let mut parts = made[made.len() - made.len().min(builder.pick(&[1, 1, 1, 2, 3]))..].to_vec();
            if !vectors.is_empty() && builder.draw(2) == 0 {
                parts.insert(builder.draw(parts.len() + 1), builder.pick(&vectors));
            }
            if builder.draw(8) == 0 {
                parts.insert(0, builder.pick(&made));
            }
            if layer < simple {
                parts = vec![made[layer]];
            }
            let joined =
                if parts.len() > 1 { builder.graph.layer("", Concat::CHANNELS, &parts) } else { parts[0] };
            let (inputs, width) = (builder.shape(joined).1, builder.pick(&[5, 16, 19]));
            let linear = Conv { has_bias: builder.draw(4) > 0, ..Conv::linear([inputs, width]) };
            let mut value = builder.graph.layer(&builder.name(), linear, &[joined]);
            value = match builder.draw(6) {
                0..3 => builder.norm(value, Statistics::Tracked { momentum: 0.1 }),
                3 => builder.norm(value, Statistics::Frozen),
                _ => value,
            };
            value = match builder.draw(8) {
                0 => value,
                1 => builder.graph.function("", Function::Tanh, value),
                _ => builder.graph.leaky_relu("", 0.0, value),
            };
            made.push(value);
            if builder.draw(3) == 0 || layer + 1 == simple || layer + 1 == layers {
                vectors.push(builder.graph.reduce("", &[0], Reduction::Max, value));
            }
        }
        let output = if builder.draw(4) == 0 { made[layers] } else { vectors[vectors.len() - 1] };
        builder.finish(output, LossKind::Mse)
    }

    /// With three levels. Each convolution is followed by BatchNorm, or else by an instance norm.
    pub(super) fn unet(space: &[usize], width: usize, has_batch_norm: bool) -> Self {
        let (mut builder, mut value) = Builder::new(0, space);
        let block = |builder: &mut Builder, mut value, width| {
            for _ in 0..2 {
                value = builder.conv(value, width, 3);
                value = match has_batch_norm {
                    true => builder.norm(value, Statistics::Tracked { momentum: 0.1 }),
                    false => builder.instance_norm(value),
                };
                value = builder.graph.function("", Function::Silu, value);
            }
            value
        };
        let (halving, mut skips) = (Sliding::new(2, 2, 0), Vec::new());
        let pool = Rule::Pool { window: halving, is_ceil: false, divisor: Divisor::One };
        for level in 0..2 {
            skips.push(block(&mut builder, value, width << level));
            let rules = (0..space.len()).map(|axis| (axis, pool)).collect();
            value = builder.graph.resample("", rules, Reduction::Max, skips[level]);
        }
        value = block(&mut builder, value, 4 * width);
        for level in [1, 0] {
            let up = Conv::new([(2 * width) << level, width << level], &[halving; 3][..space.len()]);
            value = builder.graph.layer(&builder.name(), Conv { is_transposed: true, ..up }, &[value]);
            value = builder.graph.layer("", Concat::CHANNELS, &[skips[level], value]);
            value = block(&mut builder, value, width << level);
        }
        let logits = builder.conv(value, 3, 1);
        builder.finish(logits, LossKind::DiceCrossEntropy)
    }
}
