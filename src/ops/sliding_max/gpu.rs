//! The sliding max on a GPU: small windows directly, and large ones by van Herk's method.
//!
//! A winner is its place along the axis, counted from 1, or 0 for a window of padding. Floats are passed as their bits.

use burn::tensor::DType;
use burn_cubecl::kernel::cast;
use cubecl::prelude::*;

use super::{Slide, SlidingMaxOps};
use crate::ops::gpu::order::{NEGATIVE_INFINITY, rank};
use crate::ops::gpu::{Buffer, Cube, CubeTensor, launch};

/// Up to so many reads of each element, the cache beats two more arrays.
const FEW_READS: usize = 8;

/// A [`Slide`] over `[lines, length, inner]`.
#[derive(CubeLaunch, CubeType)]
struct Window {
    lines: usize,
    length: usize,
    inner: usize,
    outputs: usize,
    size: usize,
    stride: usize,
    dilation: usize,
    padding: usize,
}

fn window(slide: Slide, lines: usize, inner: usize) -> WindowLaunch {
    WindowLaunch::new(
        lines,
        slide.length,
        inner,
        slide.outputs,
        slide.size,
        slide.stride,
        slide.dilation,
        slide.padding,
    )
}

impl SlidingMaxOps for Cube {
    fn slide_max(input: CubeTensor, slide: Slide, inner: usize) -> (CubeTensor, CubeTensor) {
        let (dtype, input) = (input.dtype, input.floats());
        let (lines, is_direct) =
            (input.len() / (slide.length * inner), slide.size <= FEW_READS * slide.stride);
        let [max, winners] =
            [DType::F32, DType::U32].map(|dtype| input.empty([lines * slide.outputs * inner], dtype));
        let [prefixes, suffixes] =
            [(); 2].map(|()| if is_direct { input.clone() } else { input.empty([input.len()], DType::U32) });
        if !is_direct {
            let segments = slide.length.div_ceil(slide.size * slide.dilation) * slide.dilation;
            launch!(scan[input, lines * segments * inner](input.arg(), prefixes.arg(), suffixes.arg(), window(slide, lines, inner), segments));
        }
        launch!(choose[max, max.len()](
            input.arg(),
            prefixes.arg(),
            suffixes.arg(),
            max.arg(),
            winners.arg(),
            window(slide, lines, inner),
            NEGATIVE_INFINITY,
            is_direct,
        ));
        (cast(max, dtype), winners)
    }

    fn slide_max_backward(
        gradient: CubeTensor,
        winners: CubeTensor,
        slide: Slide,
        inner: usize,
    ) -> CubeTensor {
        let (gradient, lines) = (gradient.floats(), winners.len() / (slide.outputs * inner));
        let found = gradient.zeros(lines * slide.length * inner, DType::F32);
        let step = (1..=slide.dilation)
            .find(|step| (step * slide.stride).is_multiple_of(slide.dilation))
            .expect("the last one is");
        launch!(collect[found, winners.len()](gradient.arg(), winners.arg(), found.arg(), window(slide, lines, inner), step));
        found
    }
}

/// A segment is a window's worth of elements, a dilation apart. Each gets the leader up to it, and from it on.
#[cube(launch)]
fn scan(input: &[u32], prefixes: &mut [u32], suffixes: &mut [u32], window: Window, segments: usize) {
    let (line, segment) = (ABSOLUTE_POS / window.inner / segments, ABSOLUTE_POS / window.inner % segments);
    let first = segment / window.dilation * window.size * window.dilation + segment % window.dilation;
    if line >= window.lines || first >= window.length {
        terminate!();
    }
    let start = line * window.length * window.inner + ABSOLUTE_POS % window.inner;
    let count = (window.length - first).div_ceil(window.dilation).min(window.size);
    let (mut best, mut leader) = (0u32.runtime(), 0u32.runtime());
    for index in 0..count {
        let place = first + index * window.dilation;
        let found = rank(input[start + place * window.inner]);
        leader = select(found > best, place as u32, leader);
        best = best.max(found);
        prefixes[start + place * window.inner] = leader;
    }
    best = 0;
    for index in 0..count {
        let place = first + (count - 1 - index) * window.dilation;
        let found = rank(input[start + place * window.inner]);
        leader = select(found >= best, place as u32, leader);
        best = best.max(found);
        suffixes[start + place * window.inner] = leader;
    }
}

#[cube(launch)]
fn choose(
    input: &[u32],
    prefixes: &[u32],
    suffixes: &[u32],
    max: &mut [u32],
    winners: &mut [u32],
    window: Window,
    nothing: u32,
    #[comptime] is_direct: bool,
) {
    let (line, corner) = (
        ABSOLUTE_POS / window.inner / window.outputs,
        ABSOLUTE_POS / window.inner % window.outputs * window.stride,
    );
    if line >= window.lines {
        terminate!();
    }
    let (start, end) =
        (line * window.length * window.inner + ABSOLUTE_POS % window.inner, window.padding + window.length);
    // The taps that lie on the input.
    let from = (window.padding - corner.min(window.padding)).div_ceil(window.dilation);
    let to = (end - corner.min(end)).div_ceil(window.dilation).min(window.size);
    if from >= to {
        max[ABSOLUTE_POS] = nothing;
        winners[ABSOLUTE_POS] = 0;
        terminate!();
    }
    let (low, high) = (
        corner + from * window.dilation - window.padding,
        corner + (to - 1) * window.dilation - window.padding,
    );
    let mut leader = low;
    if is_direct {
        let mut best = 0u32;
        for tap in 0..to - from {
            let found = rank(input[start + (low + tap * window.dilation) * window.inner]);
            leader = select(found > best, low + tap * window.dilation, leader);
            best = best.max(found);
        }
    } else {
        // A window within one segment reaches that segment's start or its end.
        let (tail, head) =
            (suffixes[start + low * window.inner] as usize, prefixes[start + high * window.inner] as usize);
        let offset = low / window.dilation % window.size;
        let is_head_greater =
            rank(input[start + head * window.inner]) > rank(input[start + tail * window.inner]);
        leader = select(offset == 0 || offset + to - from > window.size && is_head_greater, head, tail);
    }
    max[ABSOLUTE_POS] = input[start + leader * window.inner];
    winners[ABSOLUTE_POS] = leader as u32 + 1;
}

/// Windows that can share an element lie `step` apart, and those that it wins follow each other. The first adds them up.
#[cube(launch)]
fn collect(gradient: &[f32], winners: &[u32], found: &mut [f32], window: Window, step: usize) {
    let (line, mut output) =
        (ABSOLUTE_POS / window.inner / window.outputs, ABSOLUTE_POS / window.inner % window.outputs);
    if line >= window.lines {
        terminate!();
    }
    let (winner, mut index, mut sum) = (winners[ABSOLUTE_POS], ABSOLUTE_POS, 0.0f32.runtime());
    if winner == 0 || output >= step && winners[index - output.min(step) * window.inner] == winner {
        terminate!();
    }
    while output < window.outputs {
        if winners[index] != winner {
            break;
        }
        sum += gradient[index];
        output += step;
        index += step * window.inner;
    }
    found[(line * window.length + winner as usize - 1) * window.inner + ABSOLUTE_POS % window.inner] = sum;
}
