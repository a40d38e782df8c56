//! A matrix product for each of many pairs. On a GPU the op is its reference.

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::Tensor;
use burn_flex::{Flex, FlexTensor};

use super::kernel::{Dense, Isa, Matrix, Scratch, Start, filled, for_each, matmul, to_flex, workers};

/// Of the output, at a time.
const ROWS: usize = 96;

/// `[pairs, rows, depth]` by `[pairs, depth, columns]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Products {
    pub(crate) pairs: usize,
    /// Rows, depth and columns.
    pub(crate) sizes: [usize; 3],
    /// Whether the left and the right matrices are stored transposed.
    pub(crate) is_transposed: [bool; 2],
}

impl Products {
    /// The products, as a tensor of `dims`.
    pub(crate) fn apply(self, [left, right]: [Tensor<5>; 2], dims: [usize; 5]) -> Tensor<5> {
        #[cfg(feature = "gpu")]
        if super::is_on_gpu(&left.device()) {
            return self.on_gpu([left, right], dims);
        }
        Tensor::from_dispatch(Dispatch::batched_matmul(
            left.into_dispatch(),
            right.into_dispatch(),
            self,
            dims,
        ))
    }

    #[cfg(feature = "gpu")]
    fn on_gpu(self, [left, right]: [Tensor<5>; 2], dims: [usize; 5]) -> Tensor<5> {
        use super::gpu::matmul::{Matrix, Product};
        use super::gpu::{Buffer, unwrap, wrap};

        let first = |side: usize, tensor: Tensor<5>| match self.is_transposed[side] {
            true => Matrix::new(&unwrap(tensor), 0, [self.sizes[side + 1], self.sizes[side]]).transposed(),
            false => Matrix::new(&unwrap(tensor), 0, [self.sizes[side], self.sizes[side + 1]]),
        };
        let (left, right) = (first(0, left), first(1, right));
        let (output, mut product) = (
            Matrix::empty(&left.tensor, [self.pairs * self.sizes[0], self.sizes[2]]),
            Product::new(left, right),
        );
        product.pairs = self.pairs;
        product.write(&output);
        wrap(output.tensor.shaped(dims))
    }

    /// [`apply`](Self::apply) in Burn's own ops.
    pub(crate) fn reference(self, [left, right]: [Tensor<5>; 2], dims: [usize; 5]) -> Tensor<5> {
        let matrices = |side: usize, tensor: Tensor<5>| match self.is_transposed[side] {
            true => tensor.reshape([self.pairs, self.sizes[side + 1], self.sizes[side]]).swap_dims(1, 2),
            false => tensor.reshape([self.pairs, self.sizes[side], self.sizes[side + 1]]),
        };
        matrices(0, left).matmul(matrices(1, right)).reshape(dims)
    }

    pub(crate) fn scratch_bytes(self, threads: usize) -> usize {
        let [rows, depth, columns] = self.sizes;
        workers(threads, self.pairs)
            * (Scratch::bytes(depth, columns) + Scratch::bytes(ROWS.min(rows), columns))
    }

    fn matrix(self, side: usize, values: &[f32], pair: usize) -> Matrix<'_> {
        let [rows, columns] = [self.sizes[side], self.sizes[side + 1]];
        let values = &values[pair * rows * columns..][..rows * columns];
        if self.is_transposed[side] {
            Matrix::row_major(values, rows).transposed()
        } else {
            Matrix::row_major(values, columns)
        }
    }
}

#[backend_extension(Flex)]
trait MatmulKernels: Backend {
    fn batched_matmul(
        left: FloatTensor<Self>,
        right: FloatTensor<Self>,
        products: Products,
        dims: [usize; 5],
    ) -> FloatTensor<Self>;
}

impl MatmulKernels for Flex {
    fn batched_matmul(
        left: FlexTensor,
        right: FlexTensor,
        products: Products,
        dims: [usize; 5],
    ) -> FlexTensor {
        let (isa, [left, right], [rows, _, columns]) =
            (Isa::current(), [left, right].map(Dense::<f32>::new), products.sizes);
        let mut output = filled(0.0, products.pairs * rows * columns);
        for_each(
            output.chunks_mut(rows * columns).enumerate(),
            || Scratch::zeros(ROWS.min(rows), columns),
            |tile, (pair, output)| {
                let right = Scratch::from_matrix(products.matrix(1, &right, pair));
                for (output, first) in output.chunks_mut(ROWS * columns).zip((0..).step_by(ROWS)) {
                    let own = first..first + output.len() / columns;
                    let left = products.matrix(0, &left, pair).transposed().columns(own).transposed();
                    matmul(isa, tile, Start::Zero, left, &right, false);
                    for (row, output) in output.chunks_exact_mut(columns).enumerate() {
                        output.copy_from_slice(tile.row(row));
                    }
                }
            },
        );
        to_flex(output, dims)
    }
}
