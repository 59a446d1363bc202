//! Any bytes as the index of a sharded checkpoint. It must be refused with a short message, or
//! give the tensors that another JSON parser finds in it, each from a shard in its own folder.

#![no_main]
#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use dlferry::{ErrorKind, Tensor, safetensors};
use serde_json::Value;

/// Each file, from the index's folder, and its tensors, which hold the file's number.
const SHARDS: [(&str, &[&str]); 5] = [
    ("a.safetensors", &["w", "b"]),
    ("b.safetensors", &["é", ""]),
    ("more/c.safetensors", &["c"]),
    ("twin.safetensors", &["w"]),
    ("../outside.safetensors", &["secret"]),
];
const OUTSIDE: u8 = 4;

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap().keep().join("checkpoint");
    fs::create_dir_all(folder.join("more")).unwrap();
    for (number, (file, names)) in (0_u8..).zip(SHARDS) {
        let tensors = names.iter().map(|name| (name, Tensor::full([], number).unwrap()));
        fs::write(folder.join(file), safetensors::to_bytes(tensors, &[]).unwrap()).unwrap();
    }
    folder
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let path = FOLDER.join("model.safetensors.index.json");
    // Overwriting a file makes some file systems wait for the disk.
    let _ = fs::remove_file(&path);
    fs::write(&path, bytes).unwrap();
    let contents = match safetensors::load(&*FOLDER.join("model.safetensors")) {
        Ok(contents) => contents,
        Err(error) => {
            assert!(matches!(error.kind(), ErrorKind::Data | ErrorKind::Io), "{error}");
            assert!(error.to_string().len() < 4000, "{error}");
            return;
        }
    };
    let number = |tensor: &Tensor| tensor.to_vec::<u8>().unwrap()[0];
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    // Not every index that is read is strict JSON, and a whole file under this name is read too.
    let Ok(index) = serde_json::from_slice::<Value>(text) else {
        return assert!(contents.get("secret").is_err());
    };
    let mut expected = BTreeSet::new();
    let weight_map = index["weight_map"].as_object().unwrap();
    for (name, shard) in weight_map.iter().filter(|(name, _)| *name != "__metadata__") {
        let found = number(contents.get(name).unwrap());
        assert_ne!(found, OUTSIDE);
        let (file, names) = SHARDS[usize::from(found)];
        let resolved =
            |file: &str| FOLDER.join(file.trim_end_matches(['/', '.'])).canonicalize().unwrap();
        assert_eq!(resolved(shard.as_str().unwrap()), resolved(file));
        expected.extend(names.iter().copied());
    }
    assert!(contents.tensors.len() == expected.len());
    assert!(contents.tensors.iter().all(|(name, _)| expected.contains(&**name)));
});
