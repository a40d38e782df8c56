//! The max of maps that a network makes, with only one map alive at a time in both passes.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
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
    let untracked = module.clone().map(&mut Leaves(&HashSet::new()));
    let (mut running, mut has_autodiff) = (Running::default(), false);
    for index in 0..count {
        let map = map(&untracked, index);
        if map.is_tracked() {
            return Err(OpError::CapturedGradient { index });
        }
        let device = map.device();
        has_autodiff |= map.is_autodiff();
        running = running.raise(vec![map])?;
        if has_autodiff {
            sweep(&device);
        }
    }
    let (max, winners) = running.finish()?;

    let mut inputs = Inputs { fan: FanIn::new(), tracked: HashSet::new() };
    module.visit(&mut inputs);
    if inputs.tracked.is_empty() {
        return Ok(if has_autodiff { max.autodiff() } else { max });
    }
    // The round trip gives the replay running statistics of its own.
    let module = module.valid().train().map(&mut Leaves(&inputs.tracked));
    let replay = Mutex::new(Replay { module, map, count, max: max.clone().flatten(0, D - 1), winners });
    Ok(inputs.fan.finish(max, move |gradient| replay.lock().expect("the rule runs once").run(gradient)))
}

/// Burn keeps a kilobyte for every untracked op until some backward pass ends, so this runs an empty one.
fn sweep(device: &Device) {
    Tensor::<1>::zeros([1], device).autodiff().require_grad().backward();
}

/// Flattened, by parameter.
type Sums = HashMap<ParamId, Tensor<1>>;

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
                self.module.visit(&mut Collect { sums: &mut sums, found: root.backward() });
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

/// Cuts every parameter from its graph. Those listed become new leaves.
struct Leaves<'a>(&'a HashSet<ParamId>);

impl ModuleMapper for Leaves<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let is_leaf = self.0.contains(&param.id);
        param.map(|tensor| tensor.detach().set_require_grad(is_leaf))
    }
}

/// Joins the parameters that need a gradient to the max, shared ones once.
struct Inputs {
    fan: FanIn<Sums>,
    tracked: HashSet<ParamId>,
}

impl ModuleVisitor for Inputs {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let (id, tensor) = (param.id, param.base());
        if tensor.is_tracked() && self.tracked.insert(id) {
            let unused: Tensor<1> = tensor.clone().without_autodiff().flatten(0, D - 1);
            self.fan.add(tensor, move |sums| sums.get(&id).cloned().unwrap_or_else(|| unused.zeros_like()));
        }
    }
}

struct Collect<'a> {
    sums: &'a mut Sums,
    found: Gradients,
}

impl ModuleVisitor for Collect<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if param.is_require_grad()
            && let Some(gradient) = param.base().grad_remove(&mut self.found)
        {
            let gradient = gradient.flatten(0, D - 1);
            let sum = self.sums.remove(&param.id).into_iter().fold(gradient, |gradient, sum| sum + gradient);
            self.sums.insert(param.id, sum);
        }
    }
}
