//! Compiling CUDA C++ with whichever NVRTC is installed. cudarc looks only for the major version
//! that it was built for, or older ones, and panics if there is none.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::{null, null_mut};

use cudarc::nvrtc::Ptx;
use libloading::Library;

use super::driver::open_library;
use crate::error::{Result, bail, error};

const NAMES: &[&str] = if cfg!(windows) {
    &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]
} else {
    &["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"]
};

type Program = *mut c_void;
type Strings = *const *const c_char;
type Create = unsafe extern "C" fn(
    *mut Program,
    *const c_char,
    *const c_char,
    c_int,
    Strings,
    Strings,
) -> c_int;
/// A function for the size of a text, with its NUL, and one that writes the text.
type Text = (
    unsafe extern "C" fn(Program, *mut usize) -> c_int,
    unsafe extern "C" fn(Program, *mut c_char) -> c_int,
);

struct Nvrtc {
    create: Create,
    compile: unsafe extern "C" fn(Program, c_int, Strings) -> c_int,
    log: Text,
    ptx: Text,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
}

impl Nvrtc {
    fn of(library: ManuallyDrop<Library>) -> Result<Self, libloading::Error> {
        // SAFETY: the fields have the types in nvrtc.h, and the library stays loaded.
        unsafe {
            Ok(Self {
                create: *library.get("nvrtcCreateProgram")?,
                compile: *library.get("nvrtcCompileProgram")?,
                log: (*library.get("nvrtcGetProgramLogSize")?, *library.get("nvrtcGetProgramLog")?),
                ptx: (*library.get("nvrtcGetPTXSize")?, *library.get("nvrtcGetPTX")?),
                destroy: *library.get("nvrtcDestroyProgram")?,
            })
        }
    }
}

/// # Safety
/// `program` must be alive.
unsafe fn read(program: Program, (size_of, write): Text) -> Option<String> {
    let mut size = 0;
    // SAFETY: the caller keeps the program alive, and `size` is a place for the answer.
    (unsafe { size_of(program, &mut size) } == 0).then_some(())?;
    let mut text = vec![0_u8; size + 1];
    // SAFETY: the program is still alive, and the buffer has the size that NVRTC has just given.
    (unsafe { write(program, text.as_mut_ptr().cast()) } == 0).then_some(())?;
    Some(CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy().into_owned())
}

/// Compiles CUDA C++ to PTX with NVRTC 12 or 13, which needs no GPU. `options` are NVRTC's own.
///
/// Unlike cudarc's function of this name, it does not depend on the CUDA version that cudarc is
/// built for, and does not panic.
///
/// ```no_run
/// let source = r#"extern "C" __global__ void clear(float* x) { x[threadIdx.x] = 0; }"#;
/// let ptx = dlferry::cuda::compile_ptx(source, &["--use_fast_math"])?;
/// let clear = dlferry::cuda::context(0)?.load_module(ptx)?.load_function("clear")?;
/// # Ok::<(), dlferry::Error>(())
/// ```
///
/// # Errors
/// If NVRTC cannot be found, or with the compiler's messages if it rejects the source or an option.
pub fn compile_ptx(source: &str, options: &[&str]) -> Result<Ptx> {
    // The library is looked for in each call, since importing a framework may yet load it.
    let Some(nvrtc) = open_library(NAMES).and_then(|library| Nvrtc::of(library).ok()) else {
        bail!(
            Driver,
            "NVRTC was not found ({}); install it and put its folder on the library path, or \
             first import a PyTorch that is built for CUDA, which loads it",
            NAMES.join(", ")
        )
    };
    let c_string = |text: &str| {
        CString::new(text).map_err(|_| error!(Argument, "expected text without a NUL for NVRTC"))
    };
    let source = c_string(source)?;
    let options = options.iter().map(|option| c_string(option)).collect::<Result<Vec<_>>>()?;
    let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    let mut program = null_mut();
    // SAFETY: the strings outlive the calls, and the program is used only until it is destroyed.
    unsafe {
        let status = (nvrtc.create)(&mut program, source.as_ptr(), null(), 0, null(), null());
        if status != 0 {
            bail!(Driver, "NVRTC cannot start: error {status}");
        }
        let status = (nvrtc.compile)(program, pointers.len() as c_int, pointers.as_ptr());
        let ptx = if status == 0 { read(program, nvrtc.ptx) } else { None };
        let log = read(program, nvrtc.log).unwrap_or_default();
        (nvrtc.destroy)(&mut program);
        ptx.map(Ptx::from_src)
            .ok_or_else(|| error!(Argument, "NVRTC gave no PTX (error {status}): {}", log.trim()))
    }
}
