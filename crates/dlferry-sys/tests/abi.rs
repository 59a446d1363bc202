//! Compiles C against the real header and compares every size, offset and constant.

use std::fmt::Write;
use std::mem::offset_of;
use std::path::Path;
use std::process::Command;

use dlferry_sys::*;

const INCLUDE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../third_party/dlpack");

/// C expressions, each with the value that the Rust definitions give it.
fn expectations() -> Vec<(String, u64)> {
    fn size_of_field<S, F>(_: fn(&S) -> &F) -> u64 {
        size_of::<F>() as u64
    }
    let mut all = Vec::new();
    macro_rules! structs {
        ($($name:ident { $($field:ident)* })*) => {$(
            let name = stringify!($name);
            all.push((format!("sizeof({name})"), size_of::<$name>() as u64));
            all.push((format!("_Alignof({name})"), align_of::<$name>() as u64));
            $(
                let field = stringify!($field);
                all.push((format!("offsetof({name}, {field})"), offset_of!($name, $field) as u64));
                let size = size_of_field(|value: &$name| &value.$field);
                all.push((format!("sizeof((({name}*)0)->{field})"), size));
            )*
        )*};
    }
    macro_rules! constants {
        ($value:expr; $($name:ident)*) => {$(
            all.push((stringify!($name).to_owned(), $value($name)));
        )*};
    }
    structs! {
        DLPackVersion { major minor }
        DLDevice { device_type device_id }
        DLDataType { code bits lanes }
        DLTensor { data device ndim dtype shape strides byte_offset }
        DLManagedTensor { dl_tensor manager_ctx deleter }
        DLManagedTensorVersioned { version manager_ctx deleter flags dl_tensor }
        DLPackExchangeAPIHeader { version prev_api }
        DLPackExchangeAPI {
            header managed_tensor_allocator managed_tensor_from_py_object_no_sync
            managed_tensor_to_py_object_no_sync dltensor_from_py_object_no_sync current_work_stream
        }
    }
    constants! { u64::from;
        DLPACK_MAJOR_VERSION DLPACK_MINOR_VERSION DLPACK_FLAG_BITMASK_READ_ONLY
        DLPACK_FLAG_BITMASK_IS_COPIED DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED
    }
    constants! { |device: DLDeviceType| device.0 as u64;
        kDLCPU kDLCUDA kDLCUDAHost kDLOpenCL kDLVulkan kDLMetal kDLVPI kDLROCM kDLROCMHost
        kDLExtDev kDLCUDAManaged kDLOneAPI kDLWebGPU kDLHexagon kDLMAIA kDLTrn kDLTPU kDLTPUHost
        kDLAscend
    }
    constants! { |code: DLDataTypeCode| u64::from(code.0);
        kDLInt kDLUInt kDLFloat kDLOpaqueHandle kDLBfloat kDLComplex kDLBool kDLFloat8_e3m4
        kDLFloat8_e4m3 kDLFloat8_e4m3b11fnuz kDLFloat8_e4m3fn kDLFloat8_e4m3fnuz kDLFloat8_e5m2
        kDLFloat8_e5m2fnuz kDLFloat8_e8m0fnu kDLFloat6_e2m3fn kDLFloat6_e3m2fn kDLFloat4_e2m1fn
        kDLBcomplex
    }
    all
}

#[test]
#[cfg_attr(miri, ignore = "runs a C compiler")]
fn sizes_offsets_and_constants_match_the_header() {
    let mut source = "#include <dlpack.h>\n".to_owned();
    for (expression, value) in expectations() {
        writeln!(source, "_Static_assert({expression} == {value}, \"{expression}\");").unwrap();
    }
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("abi.c");
    std::fs::write(&path, source).unwrap();
    let compiler = std::env::var("CC").unwrap_or_else(|_| "cc".to_owned());
    let output = Command::new(compiler)
        .args(["-std=c11", "-fsyntax-only", "-I", INCLUDE])
        .arg(path)
        .output()
        .expect("a C compiler is needed; set CC to name one");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
#[cfg_attr(miri, ignore = "reads a file")]
fn no_constant_of_the_header_is_missing() {
    let header = std::fs::read_to_string(Path::new(INCLUDE).join("dlpack.h")).unwrap();
    let declared: Vec<&str> = header
        .lines()
        .filter_map(|line| line.trim().split_once(" = "))
        .map(|(name, _)| name)
        .filter(|name| name.starts_with("kDL"))
        .collect();
    let expectations = expectations();
    let checked: Vec<&str> = expectations
        .iter()
        .map(|(name, _)| name.as_str())
        .filter(|name| name.starts_with("kDL"))
        .collect();
    assert_eq!(declared, checked);
}
