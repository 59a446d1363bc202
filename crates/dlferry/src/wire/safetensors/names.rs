//! The names of a checkpoint's files, as Hugging Face's libraries have them.
//!
//! A checkpoint called `model` is either the whole file `model.safetensors`, or shards such as
//! `model-00001-of-00002.safetensors` with the index `model.safetensors.index.json`. Its variant
//! `fp16` is the checkpoint called `model.fp16`.

use std::path::{Path, PathBuf};

pub(super) const FILE_SUFFIX: &str = ".safetensors";
/// What transformers and diffusers call the model of a folder. The first name is the default.
pub(super) const MODEL_NAMES: [&str; 2] = ["model", "diffusion_pytorch_model"];
/// What follows the count in the second name of a shard that is being replaced.
pub(super) const OLD_MARK: &str = ".old-";

/// What a file is to its checkpoint.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Whole,
    Index,
    Shard,
}

/// The name of the checkpoint that a file belongs to, going by the file's name alone.
pub(super) fn parse(file_name: &str) -> Option<(String, Role)> {
    if let Some(rest) = file_name.strip_suffix(".json") {
        let (stem, marks) = rest.rsplit_once(".safetensors.")?;
        return match marks.strip_prefix("index.").or(marks.strip_suffix(".index")) {
            Some(variant) => Some((format!("{stem}.{variant}"), Role::Index)),
            None => (marks == "index").then(|| (stem.to_owned(), Role::Index)),
        };
    }
    Some(match ShardName::parse(file_name) {
        // Older releases of transformers and diffusers put the variant after the count.
        Some(ShardName { stem, tail, .. }) => {
            (format!("{stem}{}", tail.split(OLD_MARK).next().unwrap_or(tail)), Role::Shard)
        }
        None => (file_name.strip_suffix(FILE_SUFFIX)?.to_owned(), Role::Whole),
    })
}

/// The parts of a file name of the form `{stem}-{number}-of-{count}{tail}.safetensors`. Some
/// programs put an underscore or a dot before the number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ShardName<'a> {
    pub stem: &'a str,
    /// How many digits the number is padded to.
    pub width: usize,
    pub count: &'a str,
    pub tail: &'a str,
}

impl<'a> ShardName<'a> {
    /// Splits a file name. The shards of one checkpoint give equal results,
    /// since the number is left out.
    pub(super) fn parse(file_name: &'a str) -> Option<Self> {
        let (start, end) = file_name.strip_suffix(FILE_SUFFIX)?.rsplit_once("-of-")?;
        let (stem, number) = start.rsplit_once(['-', '_', '.'])?;
        let (count, tail) = end.split_at(end.find('.').unwrap_or(end.len()));
        let is_number = |text: &str| !text.is_empty() && text.bytes().all(|it| it.is_ascii_digit());
        let name = Self { stem, width: number.len(), count, tail };
        (is_number(number) && is_number(count)).then_some(name)
    }
}

/// Whether a file has the name of a shard. It may be a whole checkpoint all the same.
pub fn has_shard_name(path: &Path) -> bool {
    ShardName::parse(&name_of(path)).is_some()
}

/// The paths at which one checkpoint's whole file and index are, or would be.
pub(super) struct Files {
    pub whole: PathBuf,
    /// Each spelling of the index's name. A save writes the first.
    spellings: Vec<PathBuf>,
}

impl Files {
    /// The checkpoint called `name`. An index that exists keeps its spelling.
    pub(super) fn named(folder: &Path, name: &str) -> Self {
        let mut spellings = vec![format!("{name}.safetensors.index.json")];
        for (dot, _) in name.match_indices('.') {
            let stem = &name[..dot];
            let variant = &name[dot + 1..];
            let place = if MODEL_NAMES.contains(&stem) { 0 } else { spellings.len() };
            spellings.insert(place, index_of_variant(stem, variant));
            // This is how diffusers spelled it before it followed transformers.
            spellings.push(format!("{stem}.safetensors.{variant}.index.json"));
        }
        let mut spellings: Vec<_> = spellings.iter().map(|file| folder.join(file)).collect();
        spellings.sort_by_cached_key(|path| !is_present(path));
        Self { whole: folder.join(format!("{name}{FILE_SUFFIX}")), spellings }
    }

    /// The checkpoint called `stem`, or a variant of it in the spelling that `from_pretrained`
    /// reads.
    pub(super) fn of_variant(folder: &Path, stem: &str, variant: Option<&str>) -> Self {
        let Some(variant) = variant else { return Self::named(folder, stem) };
        let index = folder.join(index_of_variant(stem, variant));
        Self::named(folder, &format!("{stem}.{variant}")).preferring(&index)
    }

    /// The checkpoint whose index or whole file is at `path`, and which of the two `path` is.
    pub(super) fn at(path: &Path) -> (Self, Role) {
        let folder = path.parent().unwrap_or(path);
        let file_name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        match (file_name.strip_suffix(FILE_SUFFIX), parse(file_name)) {
            (Some(name), _) => (Self::named(folder, name), Role::Whole),
            (None, Some((name, role))) => (Self::named(folder, &name).preferring(path), role),
            (None, None) => (Self { whole: path.to_owned(), spellings: Vec::new() }, Role::Whole),
        }
    }

    fn preferring(mut self, index: &Path) -> Self {
        self.spellings.sort_by_key(|path| path.file_name() != index.file_name());
        self
    }

    pub(super) fn folder(&self) -> &Path {
        folder_of(&self.whole)
    }

    /// Whether a path from the folder is that of the whole file.
    pub(super) fn is_whole(&self, name: &Path) -> bool {
        self.whole.file_name() == Some(name.as_os_str())
    }

    /// Where to write an index, or `None` if the whole file's name is of no known form.
    pub(super) fn index(&self) -> Option<&Path> {
        self.spellings.first().map(PathBuf::as_path)
    }

    /// The indices that exist. There is at most one, unless programs have spelled its name
    /// differently.
    pub(super) fn present_indices(&self) -> impl Iterator<Item = &Path> {
        self.spellings.iter().map(PathBuf::as_path).filter(|path| is_present(path))
    }

    pub(super) fn exist(&self) -> bool {
        is_present(&self.whole) || self.present_indices().next().is_some()
    }

    /// The file names of `count` shards, with numbers of `width` digits.
    pub(super) fn shards(&self, count: usize, width: usize) -> Vec<String> {
        let whole = name_of(&self.whole);
        let name = whole.strip_suffix(FILE_SUFFIX).unwrap_or(&whole);
        let shard = |number| format!("{name}-{number:0width$}-of-{count:0width$}{FILE_SUFFIX}");
        (1..=count).map(shard).collect()
    }
}

fn index_of_variant(stem: &str, variant: &str) -> String {
    format!("{stem}.safetensors.index.{variant}.json")
}

/// Whether anything but a folder has this name. A link that leads nowhere counts.
pub(super) fn is_present(path: &Path) -> bool {
    path.symlink_metadata().is_ok() && !path.is_dir()
}

pub(super) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}

pub(super) fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// `path`, and then each path that its symbolic links lead to. The last path need not exist. If the
/// links form a loop, the chain ends where Linux would give up.
pub(super) fn link_chain(path: &Path) -> impl Iterator<Item = PathBuf> {
    const MOST_LINKS: usize = 40;
    let follow = |link: &PathBuf| Some(folder_of(link).join(link.read_link().ok()?));
    std::iter::successors(Some(path.to_owned()), follow).take(MOST_LINKS + 1)
}

/// The names in a folder. Names that are not Unicode are left out, since no index can hold them.
pub(super) fn names_in(folder: &Path) -> std::io::Result<Vec<String>> {
    let name = |entry: std::fs::DirEntry| entry.file_name().into_string().ok();
    folder.read_dir()?.filter_map(|entry| entry.map(name).transpose()).collect()
}
