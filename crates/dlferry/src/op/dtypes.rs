//! Which instance of a function serves a call, and the dtypes of its results.

use super::definition::{Function, Instance};
use crate::DType;
use crate::error::{Error, Result, error};

impl Function {
    /// The instance for inputs of these dtypes, which are `None` for those that are absent.
    #[inline(always)]
    pub(crate) fn instance(
        &self,
        dtypes: impl Iterator<Item = Option<DType>> + Clone,
    ) -> Result<&'static Instance> {
        let present = dtypes.enumerate().filter_map(|(at, dtype)| Some((at, dtype?)));
        let leader = present.clone().find(|&(at, _)| self.tensors[at].is_generic);
        let instance = match leader {
            None => &self.instances[0],
            Some((at, dtype)) => (self.instances.iter().find(|it| it.dtype == Some(dtype)))
                .ok_or_else(|| self.unsupported(at, dtype))?,
        };
        match present.into_iter().find(|&(at, dtype)| !self.takes(instance, at, dtype)) {
            None => Ok(instance),
            Some((at, got)) => Err(self.mismatch(instance, at, got, leader.map(|(at, _)| at))),
        }
    }

    /// The dtype of a tensor, where indices have the dtype `index`.
    #[inline(always)]
    pub(crate) fn dtype(&self, instance: &Instance, tensor: usize, index: DType) -> DType {
        let form = &instance.forms[tensor];
        match instance.dtype {
            _ if form.holds_indices => index,
            Some(dtype) if self.tensors[tensor].is_generic => dtype,
            _ => form.dtype,
        }
    }

    #[inline(always)]
    pub(crate) fn takes(&self, instance: &Instance, tensor: usize, dtype: DType) -> bool {
        [DType::INT64, DType::INT32].into_iter().any(|it| self.dtype(instance, tensor, it) == dtype)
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
