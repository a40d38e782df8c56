//! The number types that binary files store.

use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Element {
    Bool,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    Bf16,
    F32,
    F64,
}

/// `with_element!(element, T => expression)` evaluates the expression with `T` as the element's Rust type.
macro_rules! with_element {
    ($element:expr, $type:ident => $body:expr) => {
        $crate::formats::element::with_element!($element, $type, $body;
            Bool u8, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64,
            F16 half::f16, Bf16 half::bf16, F32 f32, F64 f64)
    };
    ($element:expr, $type:ident, $body:expr; $($variant:ident $rust:ty),*) => {
        match $element {$(
            $crate::formats::element::Element::$variant => {
                type $type = $rust;
                $body
            }
        )*}
    };
}
pub(crate) use with_element;

impl Element {
    pub(crate) fn size(self) -> usize {
        with_element!(self, T => size_of::<T>())
    }

    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    /// The one element that `bytes` starts with.
    #[inline]
    pub(crate) fn decode(self, bytes: &[u8], big_endian: bool) -> f64 {
        with_element!(self, T => T::decode(bytes, big_endian).widen())
    }

    /// As many elements as `values` has room for.
    pub(crate) fn decode_into(self, bytes: &[u8], big_endian: bool, values: &mut [f32]) {
        with_element!(self, T => for (value, bytes) in values.iter_mut().zip(bytes.chunks_exact(size_of::<T>())) {
            *value = T::decode(bytes, big_endian).widen() as f32;
        });
    }
}

pub(crate) trait Number: bytemuck::Pod + PartialOrd + Send + Sync {
    fn decode(bytes: &[u8], big_endian: bool) -> Self;
    fn widen(self) -> f64;
}

macro_rules! numbers {
    ($($type:ty),* => $widen:expr) => {$(
        impl Number for $type {
            #[inline(always)]
            fn decode(bytes: &[u8], big_endian: bool) -> Self {
                let bytes = *bytes.first_chunk().expect("a whole element");
                if big_endian { Self::from_be_bytes(bytes) } else { Self::from_le_bytes(bytes) }
            }

            #[inline(always)]
            fn widen(self) -> f64 {
                $widen(self)
            }
        }
    )*};
}

numbers!(i8, i16, i32, u8, u16, u32, f16, bf16, f32, f64 => f64::from);
numbers!(i64, u64 => |value| value as f64);
