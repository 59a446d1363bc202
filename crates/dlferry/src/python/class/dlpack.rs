//! `Tensor.__dlpack__`.

use dlferry_sys::DLPACK_FLAG_BITMASK_IS_COPIED;
use pyo3::prelude::*;

use super::PyTensor;
use crate::error::bail;
use crate::python::capsule;
use crate::python::copy::detach_if_large;
use crate::{CopyMode, Device, DeviceType, Packing};

pub(super) fn export<'py>(
    py: Python<'py>,
    source: &PyTensor,
    stream: Option<&Bound<'py, PyAny>>,
    is_versioned: bool,
    dl_device: Option<(i32, i32)>,
    copy: CopyMode,
) -> PyResult<Bound<'py, PyAny>> {
    let mut tensor = source.tensor.clone();
    let device = tensor.device();
    match dl_device.map(|(device_type, id)| Device::new(DeviceType::new(device_type), id)) {
        Some(Device::CPU) if device.is_host() => tensor = tensor.unpinned(),
        Some(wanted) if wanted != device => bail!(Unsupported, "cannot move {tensor} to {wanted}"),
        _ => {}
    }
    match stream {
        Some(stream) if device.is_cpu() => {
            bail!(Argument, "expected stream=None on cpu, got {stream}")
        }
        Some(stream) if !device.is_host() && stream.ne(-1)? && stream.ne(1)? => {
            bail!(Unsupported, "cannot make stream {stream} wait for {tensor}")
        }
        _ => {}
    }
    if source.for_reader && !is_versioned {
        // SAFETY: the one consumer of this object never writes.
        tensor = unsafe { tensor.assume_writable() };
    }
    let obstacle = tensor.legacy_obstacle().filter(|_| !is_versioned);
    let is_copied = copy.decide(&tensor, obstacle)?;
    if is_copied {
        if !device.is_host() {
            bail!(
                Unsupported,
                "cannot copy {tensor}: {}",
                obstacle.unwrap_or("copy=True was passed")
            );
        }
        let packing = if is_versioned { tensor.packing() } else { Packing::Packed };
        tensor = detach_if_large(py, tensor.nbytes(), || tensor.repacked(packing))?;
    }
    if is_versioned {
        let flags = if is_copied { DLPACK_FLAG_BITMASK_IS_COPIED } else { 0 };
        capsule::versioned(py, tensor.into_dlpack_flagged(flags))
    } else {
        capsule::legacy(py, tensor.into_dlpack_legacy(CopyMode::Never)?)
    }
}
