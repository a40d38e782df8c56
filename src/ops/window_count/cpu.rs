//! The window count of a Flex tensor.

use std::convert::Infallible;

use burn::tensor::Element;
use burn_flex::{Flex, FlexTensor};

use super::pack::NonZero;
use super::slide::{self, Mask, Part};
use super::{Count, WindowCountOps, Windows};
use crate::ops::kernel::to_flex;

impl WindowCountOps for Flex {
    fn count_in_floats(mask: FlexTensor, windows: Windows) -> FlexTensor {
        count(mask, windows)
    }

    fn count_in_integers(mask: FlexTensor, windows: Windows) -> FlexTensor {
        count(mask, windows)
    }

    fn count_in_booleans(mask: FlexTensor, windows: Windows) -> FlexTensor {
        count(mask, windows)
    }
}

fn count(mask: FlexTensor, windows: Windows) -> FlexTensor {
    let mask = if mask.is_contiguous() { mask } else { mask.to_contiguous() };
    let test = NonZero::new(mask.dtype().size(), mask.dtype().is_float(), false);
    let planes = Planes { bytes: &mask.bytes()[mask.layout().start_offset() * test.size..], test, windows };
    let most =
        windows.channels * if windows.count == Count::Ones { windows.size[0] * windows.size[1] } else { 1 };
    if i32::try_from(most).is_ok() {
        collect(&planes, |count| count as i32)
    } else {
        collect(&planes, |count| count as i64)
    }
}

fn collect<T: Element>(planes: &Planes, narrow: impl Fn(u64) -> T) -> FlexTensor {
    let (images, [rows, columns]) = (planes.windows.images, planes.windows.outputs());
    let mut all = Vec::with_capacity(images * rows * columns);
    let Ok(()) = slide::count(planes, planes.windows, |counts| {
        all.extend(counts.iter().map(|&count| narrow(count)));
        Ok(())
    });
    to_flex(all, [images, rows, columns])
}

struct Planes<'a> {
    bytes: &'a [u8],
    test: NonZero,
    windows: Windows,
}

impl Mask for Planes<'_> {
    type Error = Infallible;
    type Scratch = Vec<u32>;

    fn pack(&self, halves: &mut Vec<u32>, part: Part, words: &mut [u64]) -> Result<(), Infallible> {
        let size = self.test.size;
        let plane =
            |channel| &self.bytes[self.windows.position(&part, channel) * size..][..part.pixels.len() * size];
        self.test.pack_channels(part.channels.clone(), words, halves, |channels, first_bit, halves| {
            self.test.pack_planes(&channels.map(plane).collect::<Vec<_>>(), first_bit, halves);
            Ok(())
        })
    }
}
