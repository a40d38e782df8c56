//! The max of maps that a network makes, with only one map alive at a time in both passes.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;

use burn::backend::DispatchTensor;
use burn::module::{Flag, Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{Device, Gradients, Tensor};

use super::{Running, Winners};
use crate::ops::OpError;
use crate::ops::custom_gradient::{FanIn, with_gradient};

/// The element-wise max of `map(module, 0)` to `map(module, count - 1)`, in memory that does not depend
/// on `count`. Values, ties and NaN are as in [`list_max`](super::list_max).
///
/// The forward pass saves nothing of a map. `backward()` on any loss calls `map` again for each index
/// and goes back through it at once, and the gradients of `module`'s parameters come out as usual.
/// Running statistics are updated by the forward pass only.
///
/// Everything that needs a gradient must come from `map`'s first argument. For a tensor made by earlier
/// layers, pass `(module, Param::initialized(ParamId::new(), tensor))`. Plain data may be captured.
///
/// # Errors
/// As `list_max`, and if a map depends on a captured tensor that needs a gradient.
///
/// # Panics
/// In the backward pass, if `map` gives other values the second time, as it does with dropout.
///
/// # Example
/// ```
/// use burn::nn::LinearConfig;
/// use burn::tensor::{Device, Tensor};
///
/// let device = Device::flex().autodiff();
/// let layer = LinearConfig::new(3, 8).init(&device);
/// let view = move |index: usize| Tensor::<2>::full([4, 3], index as f32, &device);
/// let max = leanburn::ops::recomputed_max(&layer, 100, move |layer, index| layer.forward(view(index)))?;
/// assert!(layer.weight.grad(&max.sum().backward()).is_some());
/// # Ok::<(), leanburn::ops::OpError>(())
/// ```
pub fn recomputed_max<M: Module + 'static, const D: usize>(
    module: &M,
    count: usize,
    map: impl Fn(&M, usize) -> Tensor<D> + Send + 'static,
) -> Result<Tensor<D>, OpError> {
    let untracked = module.clone().map(&mut Untrack);
    let (mut running, mut inputs) =
        (Running::default(), Inputs { fan: FanIn::new(), leaves: Leaves::default() });
    for index in 0..count {
        let map = map(&untracked, index);
        if map.is_tracked() {
            return Err(OpError::CapturedGradient { index });
        }
        let device = map.device();
        if index == 0 {
            // Even with nothing to train, the result has the maps' kind of autodiff.
            inputs.fan.add(map.clone(), |_| unreachable!("an untracked input gets no gradient"));
        }
        running = running.raise(vec![map])?;
        if device.is_autodiff() {
            sweep(&device);
        }
    }
    let (max, winners) = running.finish()?;

    module.visit(&mut inputs);
    // `valid` gives the replay running statistics of its own. The leaves undo all else that it does.
    let module = module.valid().map(&mut inputs.leaves);
    let replay = Mutex::new(Replay { module, map, count, max: max.clone().flatten(0, D - 1), winners });
    Ok(inputs.fan.finish(max, move |gradient| replay.lock().expect("the rule runs once").run(gradient)))
}

/// Burn keeps a kilobyte for every untracked op until some backward pass ends, so this runs an empty one.
fn sweep(device: &Device) {
    Tensor::<1>::zeros([1], device).require_grad().backward();
}

/// Flattened gradients, by each parameter's place in the module. Its id would not do: a frozen clone
/// shares that.
type Sums = HashMap<usize, Tensor<1>>;

/// All that the op holds until its backward pass.
struct Replay<M, F> {
    module: M,
    map: F,
    count: usize,
    max: Tensor<1>,
    winners: Winners,
}

impl<M: Module, F: Fn(&M, usize) -> Tensor<D>, const D: usize> Replay<M, F> {
    /// Each map has a graph of its own, which shares no node with the one that is going back meanwhile.
    fn run(&self, gradient: Tensor<1>) -> Sums {
        let mut sums = Sums::new();
        for index in 0..self.count {
            let map: Tensor<1> = (self.map)(&self.module, index).flatten(0, D - 1);
            self.check(map.clone().without_autodiff(), index);
            if map.is_tracked() {
                let share = self.winners.share(gradient.clone(), index);
                let root =
                    with_gradient(map, Tensor::<1>::zeros([1], &share.device()), move |_| share.clone());
                self.module.visit(&mut Collect { sums: &mut sums, found: root.backward(), place: 0 });
            }
        }
        sums
    }

    /// A gradient through other values than those that won would be silently wrong.
    fn check(&self, map: Tensor<1>, index: usize) {
        let [now, before] = [map, self.max.clone()].map(|values| self.winners.share(values, index));
        let [drift, size] =
            [now - before.clone(), before].map(|values| values.abs().sum().into_scalar::<f64>());
        // Infinite and NaN values cannot be compared, and show in the loss anyway.
        assert!(
            drift <= 1e-3 * size || !size.is_finite(),
            "recomputed_max: map {index} gave other values the second time; it must not be random"
        );
    }
}

struct Untrack;

impl ModuleMapper for Untrack {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|tensor| tensor.detach().set_require_grad(false))
    }
}

/// A module's tensors as leaves of a new graph, and its training flags, to put into its twin.
#[derive(Default)]
struct Leaves {
    tensors: VecDeque<DispatchTensor>,
    flags: VecDeque<Param<Flag>>,
}

impl ModuleMapper for Leaves {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|_| Tensor::from_dispatch(self.tensors.pop_front().expect("a twin has the same tensors")))
    }

    fn map_flag(&mut self, _: Param<Flag>) -> Param<Flag> {
        self.flags.pop_front().expect("a twin has the same flags")
    }
}

/// Joins the parameters that need a gradient to the max.
struct Inputs {
    fan: FanIn<Sums>,
    leaves: Leaves,
}

impl ModuleVisitor for Inputs {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let (tensor, place) = (param.base(), self.leaves.tensors.len());
        let is_tracked = tensor.is_tracked();
        self.leaves.tensors.push_back(tensor.clone().detach().set_require_grad(is_tracked).into_dispatch());
        if is_tracked {
            let values = tensor.clone().without_autodiff();
            let unused = move || values.zeros_like().flatten(0, D - 1);
            self.fan.add(tensor, move |sums| sums.get(&place).cloned().unwrap_or_else(&unused));
        }
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.leaves.flags.push_back(flag.clone());
    }
}

struct Collect<'a> {
    sums: &'a mut Sums,
    found: Gradients,
    place: usize,
}

impl ModuleVisitor for Collect<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let leaf = param.base();
        if leaf.is_tracked()
            && let Some(gradient) = leaf.grad_remove(&mut self.found)
        {
            let earlier = self.sums.remove(&self.place);
            let sum = earlier.into_iter().fold(gradient.flatten(0, D - 1), |gradient, sum| sum + gradient);
            self.sums.insert(self.place, sum);
        }
        self.place += 1;
    }
}
