//! The plan of a forward call: the dtype and the shape of each result.
//!
//! The host, a GPU and a tracing framework all use this one plan.

use super::definition::Instance;
use super::shapes::{Arithmetic, Lengths, Shapes};
use crate::DType;
use crate::error::{Result, bail};

impl<A: Arithmetic> Shapes<'_, A> {
    /// Checks the shapes of inputs that `instance` takes. Then it gives `visit` the place of each result
    /// among the function's tensors, its dtype and its shape. `index` gives the dtype of indices at
    /// such a place.
    #[inline(always)]
    pub fn plan(
        self,
        instance: &Instance,
        index: impl Fn(usize) -> DType,
        mut visit: impl FnMut(usize, DType, &[A::Length]) -> Result<(), A::Error>,
    ) -> Result<(), A::Error> {
        let function = self.function;
        let mut shape = Lengths::new();
        self.check(&mut shape)?;
        let rank = shape.len();
        for (at, result) in (function.reads..).zip(function.outputs()) {
            shape.truncate(rank);
            self.append_core(result, &mut shape)?;
            let dtype = function.dtype(instance, at, index(at));
            self.check_room_for_indices(at, dtype)?;
            visit(at, dtype, &shape)?;
        }
        Ok(())
    }

    /// Fails if a tensor is a result that holds indices, and `dtype` is too narrow for the indices of
    /// an input's core. The shapes decide this because the values may never be seen, as on a GPU.
    #[inline(always)]
    pub(super) fn check_room_for_indices(self, tensor: usize, dtype: DType) -> Result<()> {
        let function = self.function;
        let form = &function.instances[0].forms[tensor];
        if dtype != DType::INT32 || !form.holds_indices || !form.is_written {
            return Ok(());
        }
        for (input, shape) in function.inputs().iter().zip(self.given) {
            let core = shape.unwrap_or_default().iter().rev().take(input.core.len());
            let len =
                core.fold(1_usize, |len, axis| len.saturating_mul(self.arithmetic.known(axis)));
            if len > 1 << 31 {
                bail!(
                    Shape,
                    "result '{}': int32 cannot hold the indices of the {len} elements in a core of \
                     '{}'; use int64, which in JAX needs jax_enable_x64",
                    function.tensors[tensor].name,
                    input.name
                );
            }
        }
        Ok(())
    }
}
