//! A `no_std` crate around the user's files, in which `dlferry-kernel` goes by the name `dlferry`.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde_json::json;

use crate::package::{Package, from_cargo, quoted};
use crate::{Result, TARGET, setting};

/// Every kernel must be in one file with all that it calls, which takes link-time optimisation. The double's
/// kernels check alignment and overflow instead, and are quick to compile.
const PROFILES: &str = r#"
[profile.gpu]
inherits = "release"
opt-level = 3
lto = "fat"
codegen-units = 1
debug = false
panic = "abort"

[profile.double]
inherits = "gpu"
opt-level = 1
lto = "off"
codegen-units = 16
debug-assertions = true
overflow-checks = true
"#;

/// An array stays in registers only if each loop over it is written out, however long its body is.
const UNROLLING: [&str; 2] =
    ["-Cllvm-args=-unroll-threshold=20000", "-Cllvm-args=-unroll-full-max-count=16"];

const ADVICE: &str = "\
The files that are given to `dlferry_build::gpu` are compiled for the GPU too, where there is no `std` and nothing can allocate.
- In place of `std`, use `core`, the maths of `dlferry::Number`, and `Scratch` for memory.
- To keep a function off the GPU, give its attribute the option `cpu_only`, or mark any other item `#[cfg(not(dlferry_gpu))]`.
- List a module of helpers in `dlferry_build::gpu`, and a `no_std` crate under `[target.nvptx64-nvidia-cuda.dependencies]`.";

pub struct Wrapper<'a> {
    package: &'a Package,
    name: String,
    /// Cargo's build folder for all such crates.
    target_dir: PathBuf,
}

/// The declarations of some modules, by their names. One with none inside it is declared as a file.
#[derive(Default)]
struct Modules(BTreeMap<String, Modules>);

impl Modules {
    fn source(&self) -> String {
        let declare = |(name, inner): (&String, &Self)| match inner.0.is_empty() {
            true => format!("pub mod r#{name};"),
            false => format!("pub mod r#{name} {{ {} }}", inner.source()),
        };
        self.0.iter().map(declare).collect()
    }
}

/// The modules that lead from the crate's root to a file.
fn module_path(package: &Package, file: &Path) -> Result<Vec<String>> {
    let shown = file.display();
    let file = package
        .folder
        .join(file)
        .canonicalize()
        .map_err(|error| format!("cannot find {shown}: {error}"))?;
    let root = package.root.canonicalize()?;
    if file == root {
        Err(format!(
            "{shown} is the root of the crate, which cannot be compiled for a GPU; move the operators to a module, such as src/operators.rs"
        ))?;
    }
    let sources = root.parent().unwrap_or(&root);
    let inside = file
        .strip_prefix(sources)
        .map_err(|_| format!("{shown} is not a module under {}", sources.display()))?;
    let inside = inside.with_extension("");
    Ok(inside
        .iter()
        .map(|name| name.to_string_lossy().into_owned())
        .filter(|name| name != "mod")
        .collect())
}

fn rustc(arguments: &[&str]) -> Result<String> {
    let output = Command::new(from_cargo("RUSTC")?).args(arguments).output()?;
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// What Cargo adds to the compiler's flags for the GPU. It can name another sysroot.
fn flags_for_target() -> String {
    setting("CARGO_TARGET_NVPTX64_NVIDIA_CUDA_RUSTFLAGS").unwrap_or_default()
}

pub fn is_target_installed() -> Result<bool> {
    let flags = flags_for_target();
    let arguments: Vec<_> =
        flags.split_whitespace().chain(["--print=target-libdir", "--target", TARGET]).collect();
    let libraries = PathBuf::from(rustc(&arguments)?);
    let is_installed = libraries.read_dir().is_ok_and(|mut files| files.next().is_some());
    if let Some(all_targets) = libraries.ancestors().nth(2).filter(|_| !is_installed) {
        println!("cargo::rerun-if-changed={}", all_targets.display());
    }
    Ok(is_installed)
}

/// Cargo would take a file that is written again for a change.
fn write_if_changed(path: &Path, text: &str) -> Result<()> {
    if fs::read_to_string(path).ok().as_deref() != Some(text) {
        fs::write(path, text)?;
    }
    Ok(())
}

impl<'a> Wrapper<'a> {
    pub fn write(package: &'a Package, files: &[PathBuf]) -> Result<Self> {
        let paths: Vec<_> =
            files.iter().map(|file| module_path(package, file)).collect::<Result<_>>()?;
        let mut modules = Modules::default();
        // A module brings its submodules with it.
        for path in paths.iter().filter(|path| {
            !paths.iter().any(|outer| path.len() > outer.len() && path.starts_with(outer))
        }) {
            path.iter().fold(&mut modules, |outer, name| outer.0.entry(name.clone()).or_default());
        }
        let sources = quoted(package.root.parent().unwrap_or(&package.folder));
        let root = format!(
            "#![no_std]\n#[path = {sources}]\nmod package {{ {} }}\nuse package::*;\n",
            modules.source()
        );

        let hash =
            BuildHasherDefault::<DefaultHasher>::default().hash_one((&root, &package.features));
        let name = format!("{}_{:08x}", package.name.replace('-', "_"), hash as u32);
        // In a checkout the kernel crate lies beside this one, and otherwise it comes from the registry.
        let sibling = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("dlferry-kernel");
        let source = match sibling.is_dir() {
            true => format!("path = {}", quoted(sibling)),
            false => concat!("version = \"=", env!("CARGO_PKG_VERSION"), "\"").to_owned(),
        };
        let manifest = format!(
            "[workspace]\n\n[package]\nname = \"{name}\"\nedition = \"{}\"\n\n[lib]\npath = \"lib.rs\"\n\n[dependencies]\n\
             dlferry = {{ package = \"dlferry-kernel\", {source}, default-features = false, features = [\"stand-in\"] }}\n{}\n{PROFILES}",
            package.edition,
            package.dependencies.join("\n"),
        );

        // The kernels are the same for every profile of the host, so all of those share one build of them.
        let outer = package.out_dir.ancestors().find(|it| it.join("CACHEDIR.TAG").exists());
        let wrapper = Self {
            package,
            name,
            target_dir: outer.unwrap_or(&package.out_dir).join("dlferry-gpu"),
        };
        let folder = wrapper.folder();
        fs::create_dir_all(&folder)?;
        write_if_changed(&folder.join("Cargo.toml"), &manifest)?;
        // The GPU gets the very releases of its dependencies that the host has.
        if !package.lock.is_empty() {
            fs::write(folder.join("Cargo.lock"), &package.lock)?;
        }
        // Cargo remembers a build for each of these, and would take an old one for fresh, but there is only
        // one file of PTX. So a change of any is made a change of the source.
        let compiler = rustc(&["-vV"])?;
        let settings = BuildHasherDefault::<DefaultHasher>::default().hash_one((
            manifest,
            &package.lock,
            compiler,
            flags_for_target(),
        ));
        write_if_changed(&folder.join("lib.rs"), &format!("{root}// {settings:x}\n"))?;
        Ok(wrapper)
    }

    fn folder(&self) -> PathBuf {
        self.target_dir.join(&self.name)
    }

    /// The command that compiles the crate. `flags` are for its dependencies too.
    fn cargo(
        &self,
        target: &str,
        profile: &str,
        crate_type: &str,
        flags: &[&str],
    ) -> Result<Command> {
        let flags = json!([&["--cfg", "dlferry_gpu"], flags].concat());
        let mut cargo = Command::new(from_cargo("CARGO")?);
        cargo
            .args([
                "rustc",
                "--quiet",
                "--color=never",
                "--target",
                target,
                "--profile",
                profile,
                "--crate-type",
                crate_type,
            ])
            .args(["--config", &format!("target.{target}.rustflags = {flags}")])
            .arg("--manifest-path")
            .arg(self.folder().join("Cargo.toml"))
            .arg("--target-dir")
            .arg(&self.target_dir)
            // The host's compilation gives any warnings.
            .args(["--", "--cap-lints=allow"])
            .arg(format!("--remap-path-prefix={}=", self.package.folder.display()))
            .args(
                self.package
                    .features
                    .iter()
                    .map(|feature| format!("--cfg=feature={}", quoted(feature))),
            )
            .env("DLFERRY_GPU_PACKAGE", &self.package.folder)
            // The outer Cargo holds a lock on its own folder for what it builds along the way.
            .env("CARGO_BUILD_BUILD_DIR", &self.target_dir);
        // These are for the host, and the last is how Clippy takes the compiler's place.
        for name in ["RUSTFLAGS", "CARGO_ENCODED_RUSTFLAGS", "RUSTC_WORKSPACE_WRAPPER"] {
            cargo.env_remove(name);
        }
        Ok(cargo)
    }

    /// The PTX of all the kernels.
    pub fn compile_for_gpu(&self) -> Result<String> {
        let ptx = self.folder().join("kernels.ptx");
        // Every GPU since 2018 runs code for this one.
        let mut cargo = self.cargo(TARGET, "gpu", "staticlib", &["-Ctarget-cpu=sm_75"])?;
        let output = cargo.arg(format!("--emit=asm={}", ptx.display())).args(UNROLLING).output()?;
        let errors = String::from_utf8_lossy(&output.stderr);
        if !output.status.success() {
            Err(format!("the operators do not compile for the GPU:\n{errors}\n{ADVICE}"))?;
        }
        let listed = fs::read_to_string(
            self.target_dir.join(TARGET).join(format!("gpu/lib{}.d", self.name)),
        )?;
        // It is a rule of a makefile, where a backslash protects a space in a path.
        for source in listed.replace("\\ ", "\0").split_whitespace().skip(1) {
            let source = source.replace('\0', " ");
            if !Path::new(&source).starts_with(&self.target_dir) {
                println!("cargo::rerun-if-changed={source}");
            }
        }
        self.package
            .expect_same_releases(&fs::read_to_string(self.folder().join("Cargo.lock"))?)?;
        Ok(fs::read_to_string(ptx)?)
    }

    /// Compiles the same kernels for the host, as a library in `folder`.
    pub fn compile_for_double(&self, folder: &Path) -> Result<()> {
        let host = from_cargo("HOST")?;
        // These can ask for a sanitizer.
        let flags = env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
        let flags: Vec<_> = flags.split_terminator('\x1f').collect();
        let output = self.cargo(&host, "double", "cdylib", &flags)?.output()?;
        if !output.status.success() {
            Err(String::from_utf8_lossy(&output.stderr))?;
        }
        let library = self.target_dir.join(host).join(format!("double/lib{}.so", self.name));
        fs::create_dir_all(folder)?;
        fs::copy(library, folder.join(&self.package.name).with_extension("so"))?;
        Ok(())
    }
}
