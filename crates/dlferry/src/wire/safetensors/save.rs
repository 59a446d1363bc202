//! Saves a checkpoint: the options, and what a path means to a save.

use std::borrow::Borrow;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use super::encode::{self, Encoded};
use super::interrupt::Interrupt;
use super::mapping::is_mapped;
use super::names::{Files, Role, folder_of, link_chain};
use super::{folder, replace};
use crate::error::{Result, bail};
use crate::{DType, Tensor};

/// Writes a file as [`write`](super::write()) does, and replaces any old checkpoint of that name,
/// sharded or not. After a failure or a crash the old checkpoint is whole, and tensors that map it
/// keep their values. In a folder it writes `model`, unless the checkpoint that
/// [`load`](super::load) reads there has another name that libraries look for, such as
/// `adapter_model`.
///
/// The bytes go to a hidden file in the same folder, which is synced to disk and then renamed. The
/// old file's permissions are kept, and a write-protected file is refused. A symbolic link is
/// itself replaced, so that the file that it leads to stays as it is.
///
/// A device, a pipe or an open descriptor, such as `/dev/stdout` or `/dev/fd/3`, is written to
/// directly, as by [`File::create`]. That is refused for a file that [`map`](super::map) has
/// mapped.
///
/// [`SaveOptions`] adds casts, shards and variants.
pub fn save(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
    metadata: &[(&str, &str)],
) -> Result<()> {
    SaveOptions::new().save(path, tensors, metadata)
}

type ChooseDType = dyn Fn(&str, &Tensor) -> DType + Send + Sync;

/// How to [`save`] a checkpoint.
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
    pub(super) saturates: bool,
    pub(super) ties_once: bool,
    max_shard_size: Option<usize>,
    variant: Option<String>,
    follows_symlinks: bool,
}

impl SaveOptions {
    /// The options of [`save`].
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
    /// itself. This replaces any [`cast`](Self::cast), and its casts are checked in the same way.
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

    /// With `true`, a symbolic link at the path stays, and the file that it leads to is
    /// replaced. By default the link itself is replaced, since it may lead into a shared cache.
    pub fn follow_symlinks(self, follows_symlinks: bool) -> Self {
        Self { follows_symlinks, ..self }
    }

    /// Writes the checkpoint. After a failure or a crash the old checkpoint is whole, sharded or
    /// not.
    pub fn save(
        &self,
        path: impl AsRef<Path>,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
        metadata: &[(&str, &str)],
    ) -> Result<()> {
        save_interruptibly(self, path.as_ref(), tensors, metadata, &Interrupt::never())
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

/// [`SaveOptions::save`], which `interrupt` can stop until the old checkpoint is replaced.
pub fn save_interruptibly(
    options: &SaveOptions,
    path: &Path,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
    metadata: &[(&str, &str)],
    interrupt: &Interrupt,
) -> Result<()> {
    let SaveOptions { max_shard_size, variant, .. } = options;
    let tensors = encode::prepare(tensors, options)?;
    let shards = encode::split(tensors, metadata, max_shard_size.unwrap_or(usize::MAX))?;
    let (mut files, mut role) = Files::at(path);
    let needs_folder = variant.is_some() || max_shard_size.is_some();
    let is_folder = path.is_dir()
        || path.to_string_lossy().ends_with(std::path::is_separator)
        || (needs_folder && files.index().is_none() && !path.exists());
    if is_folder {
        files = folder::to_save(path, variant.as_deref())?;
        role = Role::Whole;
    } else if variant.is_some() {
        return Err(folder::variant_of_file(path));
    }
    if is_folder || needs_folder {
        fs::create_dir_all(files.folder())?;
    }
    match files.index() {
        Some(index) if shards.len() > 1 || role != Role::Whole => {
            replace::with_shards(&files, index, &shards, metadata, interrupt)
        }
        None if max_shard_size.is_some() => bail!(
            Argument,
            "shards need a folder, or a name that ends in .safetensors; {} is neither",
            path.display()
        ),
        _ => save_whole(files, &shards[0], options.follows_symlinks, interrupt),
    }
}

fn save_whole(
    files: Files,
    encoded: &Encoded,
    follows_symlinks: bool,
    interrupt: &Interrupt,
) -> Result<()> {
    let path = &files.whole;
    let old = fs::metadata(path).ok();
    let target = follow_links(path)?.filter(|_| old.as_ref().is_none_or(|old| old.is_file()));
    let Some(target) = target else {
        if old.is_some_and(|old| is_mapped(&old)) {
            bail!(
                Borrowed,
                "cannot write to {} in place, because loaded tensors still map that file; drop \
                 them, or save under the file's name",
                path.display()
            );
        }
        return encoded.write(File::create(path)?, |_| interrupt.check_if_due());
    };
    if !follows_symlinks || target == *path {
        return replace::with_whole(&files, encoded, interrupt);
    }
    if let Some(index) = files.present_indices().next() {
        bail!(
            Argument,
            "{} would go on leading to the old weights if the link {} were followed; remove the \
             index, or let the link be replaced",
            index.display(),
            path.display()
        );
    }
    let mut linked = Files::at(&target).0;
    linked.whole = target;
    replace::with_whole(&linked, encoded, interrupt)
}

/// The name that `path` leads to, or `None` if it leads to an open descriptor. Unlike
/// `canonicalize`, this follows a link to a file that does not exist yet.
fn follow_links(path: &Path) -> io::Result<Option<PathBuf>> {
    for path in link_chain(path) {
        // A link in /proc only looks like a name: its file may be deleted, or may never have had a
        // name. On macOS, /dev/fd is a folder of its own.
        let folder = fs::canonicalize(folder_of(&path)).unwrap_or_default();
        if (folder.starts_with("/proc") && path.is_symlink()) || folder == Path::new("/dev/fd") {
            return Ok(None);
        } else if !path.is_symlink() {
            return Ok(Some(path));
        }
    }
    // The links form a loop, which the system has an error for.
    fs::canonicalize(path).map(Some)
}
