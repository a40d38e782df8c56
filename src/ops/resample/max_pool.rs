//! A max over windows of whole vectors. It applies its input's deferred norm and activation as it reads.

use burn::backend::TensorMetadata;
use burn_flex::{Flex, FlexTensor};

use super::{MaxPoolKernels, Resampling};
use crate::ops::deferred::Activation;
use crate::ops::deferred::cpu::Lanes;
use crate::ops::kernel::{
    Dense, Isa, RUN, Simd, dispatch, for_each, lanes, prefetch_beyond, to_flex, unfilled,
};

struct Input {
    values: Dense<f32>,
    norm_act: Option<Lanes>,
}

impl Input {
    fn new(raw: FlexTensor, coefficients: FlexTensor, activation: Option<Activation>) -> Self {
        Self { values: Dense::new(raw), norm_act: activation.map(|_| Lanes::new(coefficients, activation)) }
    }

    /// Lists where the taps of an output position start, and asks for those of later positions.
    fn find_taps(&self, resampling: &Resampling, place: [usize; 4], offsets: &mut Vec<usize>) {
        offsets.clear();
        resampling.for_each_tap(place, |offset, _| {
            prefetch_beyond(&self.values[offset..][..resampling.inner]);
            offsets.push(offset);
        });
    }

    /// One vector of channels of the max over the taps at these `offsets`, and the index of the first tap to have it.
    #[inline(always)]
    fn max<S: Simd>(&self, simd: S, offsets: &[usize], channel: usize) -> [S::Vector; 2] {
        let [mut best, mut winner, mut tap] =
            [simd.splat(f32::NEG_INFINITY), simd.splat(0.0), simd.splat(0.0)];
        for offset in offsets {
            let mut value = simd.load(&self.values[offset + channel..]);
            if let Some(norm_act) = &self.norm_act {
                value = norm_act.vector(simd, channel).apply(value);
            }
            let wins = simd.beats(value, best);
            (best, winner) = (simd.select(wins, value, best), simd.select(wins, tap, winner));
            tap = simd.add(tap, simd.splat(1.0));
        }
        [best, winner]
    }
}

impl MaxPoolKernels for Flex {
    fn max_pool(
        raw: FlexTensor,
        coefficients: FlexTensor,
        activation: Option<Activation>,
        resampling: Resampling,
        dims: [usize; 5],
    ) -> FlexTensor {
        let (isa, input, inner) =
            (Isa::current(), Input::new(raw, coefficients, activation), resampling.inner);
        let (mut output, positions) =
            (unfilled(dims.iter().product()), (4 * RUN).div_ceil(resampling.widest() * inner));
        for_each(output.chunks_mut(positions * inner).enumerate(), Vec::new, |offsets, (piece, output)| {
            let mut place = resampling.place(piece * positions);
            for output in output.chunks_exact_mut(inner) {
                input.find_taps(&resampling, place, offsets);
                dispatch!(isa, |simd| for channel in (0..inner).step_by(lanes(simd)) {
                    simd.store(&mut output[channel..], input.max(simd, offsets, channel)[0]);
                });
                resampling.advance(&mut place);
            }
        });
        to_flex(output, dims)
    }

    fn max_pool_gradient(
        gradient: FlexTensor,
        raw: FlexTensor,
        coefficients: FlexTensor,
        activation: Option<Activation>,
        resampling: Resampling,
    ) -> FlexTensor {
        let (isa, shape, gradient) = (Isa::current(), raw.shape(), Dense::<f32>::new(gradient));
        let (input, inner) = (Input::new(raw, coefficients, activation), resampling.inner);
        let ([plane, planes], mut found) = (resampling.gradient_pieces(), unfilled(shape.num_elements()));
        for_each(found.chunks_mut(planes * plane).enumerate(), Vec::new, |offsets, (piece, own)| {
            let positions = resampling.positions_reaching(piece * planes..piece * planes + own.len() / plane);
            let (mut place, start) = (resampling.place(positions.start), piece * planes * plane);
            // Values are cleared just before they are first added to, so that they cross the cache once.
            let mut cleared = 0;
            for position in positions {
                input.find_taps(&resampling, place, offsets);
                let reached = offsets.iter().fold(start, |end, offset| end.max(offset + inner)) - start;
                if reached > cleared {
                    let end = own.len().min(reached + RUN / 16);
                    own[std::mem::replace(&mut cleared, end)..end].fill(0.0);
                }
                dispatch!(isa, |simd| for channel in (0..inner).step_by(lanes(simd)) {
                    let [_, mut winner] = input.max(simd, offsets, channel);
                    let mut left = simd.load(&gradient[position * inner + channel..]);
                    for offset in offsets.iter() {
                        // `winner` counts down to the winning tap, which takes all of the gradient.
                        let wins = simd.less(winner, simd.splat(0.5));
                        if let Some(sums) =
                            own.get_mut(offset.wrapping_sub(start)..).filter(|sums| !sums.is_empty())
                        {
                            let sum = simd.load(&sums[channel..]);
                            simd.store(&mut sums[channel..], simd.select(wins, simd.add(sum, left), sum));
                        }
                        (left, winner) =
                            (simd.select(wins, simd.splat(0.0), left), simd.sub(winner, simd.splat(1.0)));
                    }
                });
                resampling.advance(&mut place);
            }
            own[cleared..].fill(0.0);
        });
        to_flex(found, shape)
    }
}
