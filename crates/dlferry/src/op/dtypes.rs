//! Which instance of a function serves a call, and the dtypes of its results.

use super::definition::{Function, Instance};
use crate::DType;
use crate::error::{Error, Result, error};

impl Function {
    /// The instance that takes the inputs, or `None`. `dtype_of` gives the dtype of each input that is
    /// present.
    #[inline(always)]
    pub(crate) fn find_instance(
        &self,
        dtype_of: impl Fn(usize) -> Option<DType>,
    ) -> Option<&'static Instance> {
        let instance = self.instance_of_leader(&dtype_of).ok()?.0;
        for at in 0..self.reads {
            if dtype_of(at).is_some_and(|dtype| !self.takes(instance, at, dtype)) {
                return None;
            }
        }
        Some(instance)
    }

    /// [`find_instance`](Self::find_instance), with an error that names the input which is at fault.
    #[inline(always)]
    pub(crate) fn instance(
        &self,
        dtype_of: impl Fn(usize) -> Option<DType>,
    ) -> Result<&'static Instance> {
        self.find_instance(&dtype_of).ok_or_else(|| self.refusal(&dtype_of))
    }

    /// The instance that the first input of `T` chooses, and that input. It fails with the input and
    /// its dtype if there is no such instance.
    #[inline(always)]
    fn instance_of_leader(
        &self,
        dtype_of: &impl Fn(usize) -> Option<DType>,
    ) -> Result<(&'static Instance, Option<usize>), (usize, DType)> {
        for at in 0..self.reads {
            if let (true, Some(dtype)) = (self.tensors[at].is_generic, dtype_of(at)) {
                let instance = self.instances.iter().find(|it| it.dtype == Some(dtype));
                return Ok((instance.ok_or((at, dtype))?, Some(at)));
            }
        }
        Ok((&self.instances[0], None))
    }

    #[cold]
    fn refusal(&self, dtype_of: &dyn Fn(usize) -> Option<DType>) -> Error {
        let (instance, leader) = match self.instance_of_leader(&dtype_of) {
            Ok(found) => found,
            Err((at, dtype)) => return self.unsupported(at, dtype),
        };
        let mut present = (0..self.reads).filter_map(|at| Some((at, dtype_of(at)?)));
        let (at, got) =
            present.find(|&(at, dtype)| !self.takes(instance, at, dtype)).expect("one is refused");
        self.mismatch(instance, at, got, leader)
    }

    /// The dtype of a tensor, where indices have the dtype `index`.
    #[inline(always)]
    pub(crate) fn dtype(&self, instance: &Instance, tensor: usize, index: DType) -> DType {
        match instance.dtype {
            _ if self.instances[0].forms[tensor].holds_indices => index,
            Some(dtype) if self.tensors[tensor].is_generic => dtype,
            _ => instance.forms[tensor].dtype,
        }
    }

    #[inline(always)]
    pub(crate) fn takes(&self, instance: &Instance, tensor: usize, dtype: DType) -> bool {
        // The first instance's form is a constant, and all the instances agree on this.
        match self.instances[0].forms[tensor].holds_indices {
            true => dtype == DType::INT64 || dtype == DType::INT32,
            false => dtype == self.dtype(instance, tensor, DType::INT64),
        }
    }

    #[cold]
    fn unsupported(&self, tensor: usize, got: DType) -> Error {
        let names: Vec<_> =
            self.instances.iter().filter_map(|it| Some(it.dtype?.to_string())).collect();
        let name = self.tensors[tensor].name;
        let names = names.join(", ");
        error!(DType, "argument '{name}': expected one of {names}, got {got}; cast it first")
    }

    #[cold]
    fn mismatch(&self, instance: &Instance, at: usize, got: DType, leader: Option<usize>) -> Error {
        let tensor = &self.tensors[at];
        let wanted = self.dtype(instance, at, DType::INT64);
        let wanted = match leader.filter(|_| tensor.is_generic) {
            Some(leader) => format!("{wanted}, as '{}' is", self.tensors[leader].name),
            None if instance.forms[at].holds_indices => "indices of int64 or int32".to_owned(),
            None => wanted.to_string(),
        };
        error!(DType, "argument '{}': expected {wanted}, got {got}; cast it first", tensor.name)
    }
}
