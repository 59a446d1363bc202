//! Compiles the operators of [dlferry](https://docs.rs/dlferry) for NVIDIA GPUs. Call [`gpu`] in `build.rs`.
//!
//! It needs stable Rust with the target `nvptx64-nvidia-cuda`, and no CUDA toolkit. The kernels are embedded
//! as PTX, which the driver compiles when each is first used.

// | Module | Job |
// |---|---|
// | `package` | what Cargo knows about the user's package |
// | `wrapper` | a `no_std` crate around the user's files, and compiling it |
// | `ptx` | from the compiler's text to a module for each kernel |

#![forbid(unsafe_code)]

mod package;
mod ptx;
mod wrapper;

use std::path::{Path, PathBuf};
use std::{env, fs, thread};

use package::Package;
use wrapper::Wrapper;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const TARGET: &str = "nvptx64-nvidia-cuda";

/// Compiles the operators in these source files for the GPU.
///
/// ```no_run
/// // In the `main` of build.rs:
/// dlferry_build::gpu(["src/operators.rs"]);
/// ```
///
/// Each file is a module of the package, and its submodules come with it. List the modules that have helper
/// functions too. Together they are compiled a second time, without `std` and without an allocator, so keep
/// PyO3 and the like in other modules. An operator with the option `cpu_only` is left out, and so is an item
/// with `#[cfg(not(dlferry_gpu))]`.
///
/// The files can use the crates that the manifest lists under `[target.nvptx64-nvidia-cuda.dependencies]`.
///
/// | Environment variable | Effect |
/// |---|---|
/// | `DLFERRY_GPU=auto`, the default | without the target, the build warns and the operators run only on the CPU |
/// | `DLFERRY_GPU=required` | without the target, the build fails; use it for the wheels that you release |
/// | `DLFERRY_GPU=off` | nothing is compiled for the GPU, which makes a build quicker |
/// | `DLFERRY_GPU_PTX=FOLDER` | each kernel's PTX is also written to that folder |
///
/// Any failure is reported to Cargo, which then stops the build.
pub fn gpu(files: impl IntoIterator<Item: AsRef<Path>>) {
    println!("cargo::rustc-check-cfg=cfg(dlferry_gpu)");
    let files: Vec<_> = files.into_iter().map(|file| file.as_ref().to_owned()).collect();
    if let Err(error) = build(&files) {
        error.to_string().lines().for_each(|line| println!("cargo::error={line}"));
    }
}

/// An environment variable, whose change runs the build script again.
fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// Tells the attributes why there are no kernels. They put that in the error for a GPU tensor.
fn go_without(reason: &str) {
    println!("cargo::rustc-env=DLFERRY_GPU_ABSENCE=its extension was built {reason}");
}

fn build(files: &[PathBuf]) -> Result<()> {
    let is_required = match setting("DLFERRY_GPU").as_deref() {
        None | Some("auto") => false,
        Some("required") => true,
        Some("off") => {
            go_without("with DLFERRY_GPU=off; build it again without that");
            return Ok(());
        }
        Some(other) => Err(format!("DLFERRY_GPU must be auto, required or off, and is {other:?}"))?,
    };
    if !wrapper::is_target_installed()? {
        let remedy = format!("run `rustup target add {TARGET}`, and build again");
        if is_required {
            Err(format!("DLFERRY_GPU=required, but Rust's GPU target is not installed; {remedy}"))?;
        }
        println!("cargo::warning=the operators will run only on the CPU; for the GPU, {remedy}");
        go_without(&format!("without Rust's GPU target; {remedy}"));
        return Ok(());
    }

    let package = Package::current()?;
    let wrapper = Wrapper::write(&package, files)?;
    // dlferry's own tests run the same kernels on the host, under a double of the driver.
    let twin = setting("DLFERRY_GPU_DOUBLE");
    let (text, twin) = thread::scope(|scope| {
        let compile = |folder: String| {
            wrapper.compile_for_double(Path::new(&folder)).map_err(|error| error.to_string())
        };
        let twin = twin.map(|folder| scope.spawn(move || compile(folder)));
        (
            wrapper.compile_for_gpu(),
            twin.map(|thread| thread.join().expect("compiling does not panic")),
        )
    });

    let folder = package.out_dir.join("dlferry-kernels");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    let modules = ptx::modules(&text?)?;
    for folder in
        [Some(folder.clone()), setting("DLFERRY_GPU_PTX").map(PathBuf::from)].into_iter().flatten()
    {
        fs::create_dir_all(&folder)?;
        for module in &modules {
            fs::write(folder.join(&module.name).with_extension("ptx"), &module.text)?;
        }
    }
    twin.transpose()?;
    println!("cargo::rustc-env=DLFERRY_GPU_KERNELS={}", folder.display());
    println!("cargo::rustc-env=DLFERRY_GPU_PACKAGE={}", package.folder.display());
    Ok(())
}
