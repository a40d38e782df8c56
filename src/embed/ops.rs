//! The fused ops on arrays of any rank. The caller's autograd asks for their gradients, as often as it likes.

use burn::backend::TensorMetadata;
use burn::tensor::ops::MaxPoolOptions;
use burn::tensor::{Bool, Int, Tensor};
use burn_flex::Flex;

use super::array::{Array, Values, check_room};
use super::error::{Error, Result};
use crate::ops::stream_max::{Running, Winners};
use crate::ops::{self, Count, OpError, WindowOptions};

const MAX_RANK: usize = 6;

/// Calls a function whose one generic parameter is this `rank`.
macro_rules! with_rank {
    ($rank:expr, [$($known:literal),*], $function:ident $arguments:tt) => {
        match $rank {
            $($known => $function::<$known> $arguments,)*
            _ => unreachable!("the rank has been checked"),
        }
    };
}

fn check_rank(array: &Array, ranks: std::ops::RangeInclusive<usize>, expected: &str) -> Result<()> {
    if ranks.contains(&array.shape().len()) {
        return Ok(());
    }
    Err(array.refuse(format!("expected {expected}, found the shape {:?}", array.shape())))
}

/// Refuses what no max takes.
fn check_input(array: &Array) -> Result<()> {
    array.check_floats()?;
    check_rank(array, 1..=MAX_RANK, "at most 6 axes")
}

type Rule = dyn Fn(Tensor<1>, &[Array]) -> Vec<Values> + Send + Sync;

/// Gives the gradients of an op's inputs.
pub struct Pullback {
    rule: Box<Rule>,
    /// Of the op's output.
    len: usize,
}

impl Pullback {
    /// Of an op with one input of this `shape`.
    fn of_one(
        len: usize,
        shape: Vec<usize>,
        rule: impl Fn(Tensor<1>) -> Tensor<1> + Send + Sync + 'static,
    ) -> Self {
        Self { rule: Box::new(move |gradient, _| vec![Values::of(rule(gradient), shape.clone())]), len }
    }

    /// From the output's `gradient`. Only [`chamfer`]'s reads the op's `inputs` again.
    ///
    /// # Errors
    /// If the gradient is not of the output's size.
    pub fn apply(&self, gradient: &Array, inputs: &[Array]) -> Result<Vec<Values>> {
        gradient.check_floats()?;
        if gradient.tensor.shape().num_elements() != self.len {
            return Err(gradient.refuse(format!(
                "expected {} values, found {:?}",
                self.len,
                gradient.shape()
            )));
        }
        Ok((self.rule)(gradient.flat(), inputs))
    }
}

/// [`ops::stream_max`], fed by the caller.
#[derive(Default)]
pub struct RunningMax {
    running: Running<MAX_RANK>,
    /// The first map's shape and type.
    kind: Option<(Vec<usize>, burn::tensor::DType)>,
    winners: Option<Winners>,
}

impl RunningMax {
    /// # Errors
    /// If a map is not of floats, or is unlike the first.
    pub fn offer(&mut self, maps: &[Array]) -> Result<()> {
        for map in maps {
            check_input(map)?;
            let (shape, dtype) = self.kind.get_or_insert_with(|| (map.shape(), map.tensor.dtype()));
            map.check_type(&format!("{}, as the first map is", dtype.name()), |own| own == *dtype)?;
            if map.shape() != *shape {
                return Err(
                    map.refuse(format!("expected the first map's shape {shape:?}, found {:?}", map.shape()))
                );
            }
        }
        maps.iter().take(1).try_for_each(|map| check_room(map.bytes()))?;
        let tensors = maps.iter().map(|map| Tensor::from_primitive::<Flex>(map.padded(MAX_RANK)));
        self.running = std::mem::take(&mut self.running).raise(tensors.collect())?;
        Ok(())
    }

    fn shape(&self) -> Vec<usize> {
        self.kind.as_ref().map_or_else(Vec::new, |(shape, _)| shape.clone())
    }

    /// # Errors
    /// If no map was offered.
    pub fn finish(&mut self) -> Result<Values> {
        let (max, winners) =
            std::mem::take(&mut self.running).finish().map_err(|error| Error::from(error).of("maps"))?;
        self.winners = Some(winners);
        Ok(Values::of(max, self.shape()))
    }

    /// The gradient of the map at `index`, from that of the finished max.
    ///
    /// # Errors
    /// If the gradient is not of the max's shape.
    pub fn gradient(&self, gradient: &Array, index: usize) -> Result<Values> {
        gradient.check_floats()?;
        let winners = self.winners.as_ref().filter(|_| gradient.shape() == self.shape());
        let winners = winners.ok_or_else(|| gradient.refuse("it is not that of the max"))?;
        Ok(Values::of(winners.share(gradient.flat(), index), self.shape()))
    }
}

/// [`ops::masked_max`]. A negative `axis` counts from the end.
///
/// # Errors
/// If the arguments do not fit each other.
pub fn masked_max(input: &Array, mask: &Array, axis: isize) -> Result<(Values, Pullback)> {
    fn of_rank<const D: usize>(input: &Array, mask: &Array, axis: usize) -> Result<(Values, Pullback)> {
        let values = Tensor::<D>::from_primitive::<Flex>(input.tensor.clone());
        let found = match mask.shape().len() {
            1 => ops::masked_max::with_winners(
                values,
                Tensor::<1, Bool>::from_primitive::<Flex>(mask.tensor.clone()),
                axis,
            ),
            rank if rank == D => ops::masked_max::with_winners(
                values,
                Tensor::<D, Bool>::from_primitive::<Flex>(mask.tensor.clone()),
                axis,
            ),
            _ => Err(OpError::MaskShape { mask: mask.shape(), shape: input.shape(), axis }),
        };
        let (max, winners) = found.map_err(|error| mask.refuse(error.to_string()))?;
        let pullback = Pullback::of_one(max.shape().num_elements(), input.shape(), move |gradient| {
            winners.spread(gradient)
        });
        let shape = max.dims().into();
        Ok((Values::of(max, shape), pullback))
    }

    check_input(input)?;
    mask.check_type("booleans", |dtype| dtype.is_bool())?;
    let rank = input.shape().len();
    let place = if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis as usize) };
    let place = place.filter(|&place| place < rank);
    let axis = place
        .ok_or_else(|| Error::value(format!("dim: the shape {:?} has no axis {axis}", input.shape())))?;
    check_room(input.bytes() / input.shape()[axis])?;
    with_rank!(rank, [1, 2, 3, 4, 5, 6], of_rank(input, mask, axis))
}

/// [`ops::sliding_max`] over as many last axes as the `window` has sides. The other lists are as long.
///
/// # Errors
/// If the arguments do not fit each other.
pub fn sliding_max(
    input: &Array,
    [window, stride, padding, dilation]: [Vec<usize>; 4],
) -> Result<(Values, Pullback)> {
    fn of_rank<const N: usize>(input: &Array, lists: [&[usize]; 4]) -> Result<(Values, Pullback)> {
        let [window, stride, padding, dilation] =
            lists.map(|list| <[usize; N]>::try_from(list).expect("their lengths have been checked"));
        let padding = padding.map(|side| (side, side));
        let options = MaxPoolOptions { stride, padding, dilation, ..MaxPoolOptions::new(window) };
        let values = Tensor::<MAX_RANK>::from_primitive::<Flex>(input.padded(MAX_RANK));
        let (max, winners) = ops::sliding_max::with_winners(values, &options)
            .map_err(|error| Error::from(error).of("window"))?;
        let pullback = Pullback::of_one(max.shape().num_elements(), input.shape(), move |gradient| {
            winners.spread(gradient)
        });
        let shape = max.dims()[MAX_RANK - input.shape().len()..].into();
        Ok((Values::of(max, shape), pullback))
    }

    check_input(input)?;
    let sides = window.len();
    if !(1..=input.shape().len().min(3)).contains(&sides) {
        return Err(Error::value(format!(
            "window: expected 1 to 3 sides that {:?} has, found {window:?}",
            input.shape()
        )));
    }
    for (name, list) in [("stride", &stride), ("padding", &padding), ("dilation", &dilation)] {
        if list.len() != sides {
            return Err(Error::value(format!("{name}: expected one number or {sides}, found {list:?}")));
        }
    }
    let image = &input.shape()[input.shape().len() - sides..];
    let padded = |bytes: usize, (len, side): (&usize, &usize)| {
        (bytes / len).saturating_mul(len.saturating_add(side.saturating_mul(2)))
    };
    check_room(image.iter().zip(&padding).fold(input.bytes(), padded))?;
    with_rank!(sides, [1, 2, 3], of_rank(input, [&window, &stride, &padding, &dilation]))
}

/// [`ops::window_count`] of `[images, channels, height, width]`, or of that without its first axis or its first two.
///
/// # Errors
/// If the arguments do not fit each other.
pub fn window_count(mask: &Array, size: [usize; 2], stride: [usize; 2], counts_ones: bool) -> Result<Values> {
    check_rank(mask, 2..=4, "[images, channels, height, width], or its last 3 or 2 axes")?;
    check_room(if mask.tensor.is_contiguous() { 0 } else { mask.bytes() })?;
    let count = if counts_ones { Count::Ones } else { Count::Channels };
    let (options, padded) = (WindowOptions::new(size).with_stride(stride).with_count(count), mask.padded(4));
    let counts = match padded.dtype() {
        dtype if dtype.is_float() => ops::window_count(Tensor::<4>::from_primitive::<Flex>(padded), options),
        dtype if dtype.is_bool() => {
            ops::window_count(Tensor::<4, Bool>::from_primitive::<Flex>(padded), options)
        }
        _ => ops::window_count(Tensor::<4, Int>::from_primitive::<Flex>(padded), options),
    };
    let counts = counts.map_err(|error| Error::from(error).of("window"))?;
    Ok(Values(if mask.shape().len() == 4 {
        counts.into_data()
    } else {
        counts.squeeze_dim::<2>(0).into_data()
    }))
}

/// [`ops::chamfer`].
///
/// # Errors
/// If the arguments do not fit each other.
pub fn chamfer(a: &Array, b: &Array) -> Result<(Values, Pullback)> {
    fn sets(arrays: [&Array; 2]) -> [Tensor<3>; 2] {
        arrays.map(|array| Tensor::from_primitive::<Flex>(array.tensor.clone()))
    }

    for array in [a, b] {
        array.check_floats()?;
        check_rank(array, 3..=3, "[sets, points, dimensions]")?;
    }
    b.check_type(&format!("{}, as `a` is", a.tensor.dtype().name()), |dtype| dtype == a.tensor.dtype())?;
    let both = sets([a, b]);
    ops::chamfer::check(&both[0], &both[1]).map_err(|error| b.refuse(error.to_string()))?;
    let pairs = if ops::chamfer::has_kernel(&both[0], &both[1]) { 0 } else { a.bytes() / a.shape()[2] };
    check_room(pairs.saturating_mul(2 * b.shape()[1]).saturating_add(a.bytes()).saturating_add(b.bytes()))?;
    let ((distances, nearest), len) = (ops::chamfer::with_nearest(both), a.shape()[0]);
    let rule = move |gradient, inputs: &[Array]| {
        let found = nearest.spread(sets([&inputs[0], &inputs[1]]), gradient);
        found.map(|gradient| Values(gradient.into_data())).into()
    };
    Ok((Values(distances.into_data()), Pullback { rule: Box::new(rule), len }))
}
