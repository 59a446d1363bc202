//! Files that are mistaken for safetensors.

use crate::error::{Result, bail};

/// Signatures of at most 8 bytes, since a stream has given no more when its length is refused.
const SIGNATURES: &[(&[u8], &str)] = &[
    (b"version ", "a Git LFS pointer; fetch the real file with `git lfs pull`"),
    (b"\x93NUMPY", "a NumPy .npy file; read it with numpy.load"),
    (
        b"PK\x03\x04",
        "a zip archive, such as a PyTorch checkpoint or a NumPy .npz file; read it with \
         torch.load or numpy.load",
    ),
    (b"\x80\x02", PICKLE),
    (b"\x80\x03", PICKLE),
    (b"\x80\x04", PICKLE),
    (b"\x80\x05", PICKLE),
    (b"GGUF", "a GGUF file"),
    (b"\x89HDF", "an HDF5 file"),
    (b"\x1f\x8b\x08", "gzip data; decompress it first"),
    (b"\xff\xfe{\0", UTF_16),
    (b"\xfe\xff\0{", UTF_16),
    (b"<!DOCTYP", HTML),
    (b"<!doctyp", HTML),
    (b"<html", HTML),
];

const PICKLE: &str = "a Python pickle, such as an old PyTorch checkpoint";
const UTF_16: &str = "JSON in UTF-16; if it is an index, save it as UTF-8";
const HTML: &str = "an HTML page; download the raw file instead";

/// Says what input that starts with these bytes is, and the remedy, if that is known.
pub(super) fn refuse(start: &[u8]) -> Result<()> {
    match SIGNATURES.iter().find(|(signature, _)| start.starts_with(signature)) {
        Some((_, what)) => bail!(Data, "expected safetensors, got {what}"),
        None => Ok(()),
    }
}

/// UTF-8 without the byte order mark that Windows editors put before it.
pub(super) fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

/// Whether input starts as a JSON object does.
pub(super) fn is_json(start: &[u8]) -> bool {
    let text = without_bom(start).trim_ascii_start();
    let rest = text.strip_prefix(b"{").map(<[u8]>::trim_ascii_start);
    matches!(rest, Some([] | [b'"' | b'}', ..])) && !start.contains(&0)
}
