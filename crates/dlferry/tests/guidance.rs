//! What the compiler and rustdoc tell a user, seen from a crate that depends on this one.

#![cfg(not(miri))]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

/// Runs cargo in a crate that consists of `source`, and returns its target folder too.
fn cargo_in(name: &str, source: &str, arguments: &[&str]) -> (Output, PathBuf) {
    let library = Path::new(env!("CARGO_MANIFEST_DIR"));
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join("guidance");
    let folder = root.join(name);
    let target = root.join("target");
    fs::create_dir_all(folder.join("src")).unwrap();
    let manifest = format!(
        "package = {{ name = {name:?}, edition = '2024' }}\nworkspace = {{}}\n\
         dependencies.dlferry = {{ path = {library:?}, features = ['bytes'] }}"
    );
    fs::write(folder.join("Cargo.toml"), manifest).unwrap();
    fs::write(folder.join("src/lib.rs"), source).unwrap();
    fs::copy(library.join("../../Cargo.lock"), folder.join("Cargo.lock")).unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(arguments).current_dir(folder).env("CARGO_TARGET_DIR", &target);
    cargo.env_remove("RUSTFLAGS").env_remove("CARGO_BUILD_TARGET");
    // As on docs.rs, which uses a nightly compiler.
    cargo.env("RUSTC_BOOTSTRAP", "dlferry").env("RUSTDOCFLAGS", "--cfg docsrs");
    (cargo.output().unwrap(), target)
}

#[test]
fn a_wrong_element_or_index_type_gets_a_remedy() {
    let source = "pub fn f(x: dlferry::Tensor, view: dlferry::View2<'_, u8>) {
        x.read::<bool>();
        x.read::<usize>();
        view.get([0_i32, 0]);
        dlferry::Zip::new(&x);
    }";
    let (output, _) = cargo_in("mistaken", source, &["check"]);
    let errors = String::from_utf8_lossy(&output.stderr);
    for words in [
        "`bool` cannot be the element type",
        "use `dlferry::Bool`",
        "`usize` cannot be the element type",
        "use `u64` or `i64`",
        "indices are `usize`, one for each axis",
        "borrow a `Tensor` first",
    ] {
        assert!(errors.contains(words), "{words:?} is missing from {errors}");
    }
}

#[test]
fn the_reference_names_features_and_hides_helpers() {
    let (output, target) = cargo_in("reader", "", &["doc", "--no-deps", "-p", "dlferry"]);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let page = |name: &str| fs::read_to_string(target.join("doc/dlferry").join(name)).unwrap();
    assert!(page("struct.Tensor.html").contains("crate feature <code>bytes</code>"));
    for name in ["enum.AnyRank.html", "enum.Fixed.html", "trait.Rank.html", "trait.Shape.html"] {
        for helper in ["blank", "parts_mut", "from_slices", "expose", "counter"] {
            assert!(!page(name).contains(&format!("method.{helper}")), "{name} shows {helper}");
        }
    }
}
