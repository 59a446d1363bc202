//! The options of a save: casts, ties, shards, variants and links.

use std::borrow::Borrow;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::save::Saving;
use crate::engine::Mode;
use crate::error::Result;
use crate::{DType, Tensor};

type ChooseDType = dyn Fn(&str, &Tensor) -> DType + Send + Sync;

/// How to [`save`](super::save()) a checkpoint.
///
/// ```
/// use dlferry::safetensors::{self, SaveOptions};
/// use dlferry::{DType, Tensor};
///
/// # let folder = tempfile::tempdir()?;
/// let embedding = Tensor::full([8, 4], 0.5_f32)?;
/// let ids = Tensor::full([8], 7_i64)?;
/// SaveOptions::new()
///     .cast(|dtype| if dtype.is_float() { DType::BFLOAT16 } else { dtype })
///     .ties_once(true)
///     .max_shard_size(64)
///     .save(&folder, [("embedding", &embedding), ("head", &embedding), ("ids", &ids)], &[])?;
///
/// let checkpoint = safetensors::load(&folder)?;
/// assert_eq!(checkpoint.get("head")?, &embedding.cast(DType::BFLOAT16)?);
/// assert_eq!(checkpoint.get("ids")?, &ids);
/// # Ok::<(), dlferry::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use = "options do nothing until save is called"]
pub struct SaveOptions {
    pub(super) cast: Option<Arc<ChooseDType>>,
    saturates: bool,
    pub(super) ties_once: bool,
    pub(super) max_shard_size: Option<usize>,
    pub(super) variant: Option<String>,
    pub(super) follows_symlinks: bool,
}

impl SaveOptions {
    /// The options of [`save`](super::save()).
    pub fn new() -> Self {
        Self::default()
    }

    /// Stores each tensor in the dtype that `choose` gives for its own. A tensor with no axes is
    /// left alone, since it is usually a counter or a scale that needs all its digits.
    ///
    /// The tensors are cast a piece at a time, as they are written. The save fails, and names the
    /// tensor, if an integer would change or a finite value would become infinite or NaN.
    pub fn cast(self, choose: impl Fn(DType) -> DType + Send + Sync + 'static) -> Self {
        self.cast_each(move |_, tensor| match tensor.ndim() {
            0 => tensor.dtype(),
            _ => choose(tensor.dtype()),
        })
    }

    /// Stores each tensor, whatever its rank, in the dtype that `choose` gives for its name and
    /// itself. The casts are checked as those of [`cast`](Self::cast) are, which this replaces.
    pub fn cast_each(
        self,
        choose: impl Fn(&str, &Tensor) -> DType + Send + Sync + 'static,
    ) -> Self {
        Self { cast: Some(Arc::new(choose)), ..self }
    }

    /// With `true`, a cast [clamps](Tensor::cast_saturating) the values that do not fit, and does
    /// not fail.
    pub fn saturate(self, saturates: bool) -> Self {
        Self { saturates, ..self }
    }

    /// Stores only the first of the tensors that have the same memory, dtype, shape and strides.
    /// By default each is stored, so that other programs find every name. This crate's readers tie
    /// them again in either case.
    pub fn ties_once(self, ties_once: bool) -> Self {
        Self { ties_once, ..self }
    }

    /// Splits the tensors, in their order, into files of at most this many bytes of data. A larger
    /// tensor gets a file of its own.
    ///
    /// The path is then a folder, which is made if it is missing, or the name of a `.safetensors`
    /// file or of its index. The layout is Hugging Face's: shards such as
    /// `model-00001-of-00002.safetensors` and an index, or `model.safetensors` alone if all fits
    /// in one. Symbolic links to shards or an index are replaced, and never followed.
    pub fn max_shard_size(self, bytes: usize) -> Self {
        Self { max_shard_size: Some(bytes), ..self }
    }

    /// Saves a variant of a folder's model, such as `"fp16"`, under the names that Hugging Face's
    /// libraries give it. The plain checkpoint and the other variants stay as they are.
    pub fn variant(self, variant: impl Into<String>) -> Self {
        Self { variant: Some(variant.into()), ..self }
    }

    /// With `true`, a path that is a symbolic link stays one, and the file that it leads to is
    /// replaced. By default the link itself is replaced, since it may lead into a shared cache.
    pub fn follow_symlinks(self, follows_symlinks: bool) -> Self {
        Self { follows_symlinks, ..self }
    }

    /// Writes the checkpoint. After a failure or a crash the old one is whole, sharded or not.
    pub fn save(
        &self,
        path: impl AsRef<Path>,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
        metadata: &[(&str, &str)],
    ) -> Result<()> {
        let owned: Vec<_> = tensors.into_iter().collect();
        Saving::new(self, &owned, metadata)?.save(path.as_ref(), None)
    }

    pub(super) fn cast_mode(&self) -> Mode {
        if self.saturates { Mode::Saturate } else { Mode::Checked }
    }
}

impl fmt::Debug for SaveOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SaveOptions")
            .field("casts", &self.cast.is_some())
            .field("saturate", &self.saturates)
            .field("ties_once", &self.ties_once)
            .field("max_shard_size", &self.max_shard_size)
            .field("variant", &self.variant)
            .field("follow_symlinks", &self.follows_symlinks)
            .finish()
    }
}
