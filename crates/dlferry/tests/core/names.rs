//! Dtypes and devices.

use dlferry::{Bool, Complex, DType, Device, DeviceType, ErrorKind, Packing, dispatch};

use crate::refused;

#[test]
fn every_dtype_survives_its_name_and_its_parts() {
    for &lane in DType::ALL {
        assert_eq!(lane.name(), Some(&*lane.to_string()));
        assert_eq!(DType::from_name(&lane.to_string()), Some(lane));
        for dtype in [lane, lane.with_lanes(4).unwrap()] {
            let (code, bits, lanes) = dtype.parts();
            assert_eq!(DType::new(code, bits, lanes).unwrap(), dtype);
            assert_eq!(dtype.to_string().parse::<DType>().unwrap(), dtype);
            assert_eq!(dtype.to_string().to_uppercase().parse::<DType>().unwrap(), dtype);
            assert!(dtype.is_known());
        }
    }
}

#[test]
fn every_type_code_has_a_dtype() {
    assert!((0..=18).all(|code| DType::ALL.iter().any(|dtype| dtype.code() == code)));
}

#[test]
fn every_dtype_is_of_one_kind() {
    for dtype in DType::ALL {
        let name = dtype.to_string();
        assert_eq!(dtype.is_bool(), name == "bool");
        assert_eq!(dtype.is_signed_integer(), name.starts_with("int"));
        assert_eq!(dtype.is_unsigned_integer(), name.starts_with("uint"));
        assert_eq!(dtype.is_integer(), name.contains("int"));
        assert_eq!(dtype.is_float(), name.contains("float"));
        assert_eq!(dtype.is_complex(), name.contains("complex"));
        assert_eq!(dtype.is_handle(), name.contains("handle"));
    }
}

#[test]
fn parsing_forgives_and_from_name_does_not() {
    let spellings = [
        ("f32", DType::FLOAT32),
        ("Float32", DType::FLOAT32),
        (" np.float32\n", DType::FLOAT32),
        ("torch.bfloat16", DType::BFLOAT16),
        ("bf16", DType::BFLOAT16),
        ("i8", DType::INT8),
        ("fp8-e4m3fn", DType::FLOAT8_E4M3FN),
        ("torch.float4_e2m1fn_x2", DType::FLOAT4_E2M1FN.with_lanes(2).unwrap()),
    ];
    for (text, dtype) in spellings {
        assert_eq!(text.parse::<DType>().unwrap(), dtype);
        assert_eq!(DType::from_name(text), None);
    }
    for text in ["", "float", "f33", "float32_x0", "float32_x65536", "other.float32", "é8"] {
        refused(text.parse::<DType>(), ErrorKind::Argument, "valid names are bool, int4");
    }
}

#[test]
fn an_unknown_dtype_is_a_value_and_an_impossible_one_an_error() {
    let unknown = DType::new(99, 24, 1).unwrap();
    assert_eq!((unknown.is_known(), unknown.name(), unknown.itemsize()), (false, None, 3));
    for (code, bits, lanes) in [(2, 0, 1), (2, 32, 0), (17, 8, 1), (6, 32, 1)] {
        refused(DType::new(code, bits, lanes), ErrorKind::Malformed, "bits");
    }
}

#[test]
fn sizes_are_for_the_whole_tensor() {
    let sizes = |dtype: DType, count| {
        [Packing::Packed, Packing::Padded].map(|packing| dtype.nbytes(count, packing))
    };
    assert_eq!(sizes(DType::FLOAT4_E2M1FN, 5), [Some(3), Some(5)]);
    assert_eq!(sizes(DType::FLOAT6_E2M3FN, 5), [Some(4), Some(5)]);
    assert_eq!(sizes(DType::FLOAT4_E2M1FN.with_lanes(2).unwrap(), 4), [Some(4), Some(4)]);
    assert_eq!(sizes(DType::COMPLEX128, 2), [Some(32), Some(32)]);
    assert_eq!(sizes(DType::INT4, 1 << 63), [Some(1 << 62), None]);
}

#[test]
fn rust_types_have_their_dtypes() {
    assert_eq!(DType::of::<Bool>(), DType::BOOL);
    assert_eq!(DType::of::<Complex<f32>>(), DType::COMPLEX64);
    assert_eq!(DType::of::<[u8; 3]>().to_string(), "uint8_x3");
}

#[test]
fn dispatch_names_what_it_takes() {
    let size = |dtype| dispatch!(dtype, T in [u8, f64] => size_of::<T>());
    assert_eq!(size(DType::FLOAT64).unwrap(), 8);
    refused(size(DType::INT8), ErrorKind::DType, "uint8, float64, got int8");
}

#[test]
#[cfg(feature = "half")]
fn dispatch_reaches_every_real_dtype_that_has_a_rust_type() {
    for &dtype in DType::ALL {
        let has_type = !dtype.is_subbyte() && !dtype.is_handle() && !dtype.is_complex();
        let bound = dispatch!(dtype, T in real => DType::of::<T>());
        assert_eq!(bound.ok(), has_type.then_some(dtype));
    }
}

#[test]
fn devices_are_spelled_as_frameworks_spell_them() {
    assert_eq!(
        (Device::CPU.to_string(), Device::cuda(0).to_string()),
        ("cpu".into(), "cuda:0".into())
    );
    assert_eq!(" CUDA ".parse::<Device>().unwrap(), Device::cuda(0));
    for &device_type in DeviceType::ALL {
        let device = Device::new(device_type, 3);
        assert_eq!(device.to_string().parse::<Device>().unwrap(), device);
    }
    for text in ["gpu", "cuda:", "cuda:-1", "cuda:0:0"] {
        refused(text.parse::<Device>(), ErrorKind::Argument, "valid names are cpu, cuda");
    }
}

#[test]
fn only_host_memory_is_readable() {
    let device = |code| Device::new(DeviceType::new(code), 0);
    let hosts: Vec<i32> = (-1..1000).filter(|&code| device(code).is_host()).collect();
    let pinned = [DeviceType::CUDA_HOST, DeviceType::ROCM_HOST, DeviceType::TPU_HOST];
    assert_eq!(hosts[0], 1);
    assert_eq!(hosts[1..], pinned.map(DeviceType::code));
    assert!(
        Device::cuda(0).is_addressable() && !Device::new(DeviceType::METAL, 0).is_addressable()
    );
    assert!(!device(999).is_addressable() && DeviceType::new(999).name().is_none());
}

#[test]
fn long_input_gives_a_short_message_with_its_cause_and_remedy() {
    let name = "é\0".repeat(1 << 16);
    let numbers = vec![7; 1 << 16];
    let tensor = crate::counting(&[2]);
    let errors = [
        (name.parse::<DType>().unwrap_err(), "unknown dtype", "handle"),
        (name.parse::<Device>().unwrap_err(), "unknown device", "ascend"),
        (tensor.scalar(&numbers).unwrap_err(), "expected an index of 1", "7]"),
    ];
    for (error, start, end) in errors {
        let message = error.to_string();
        assert!(message.starts_with(start) && message.ends_with(end), "{message}");
        assert!(message.len() < 2000, "{}", message.len());
    }
    let others = [
        tensor.permute(&numbers),
        tensor.reshape(&numbers),
        tensor.broadcast(&numbers),
        tensor.as_strided([1], vec![7; 1 << 16], 0),
    ];
    assert!(others.into_iter().all(|result| result.unwrap_err().to_string().len() < 2000));
    assert_eq!(dlferry::Error::new(ErrorKind::Data, &name).to_string(), name);
}
