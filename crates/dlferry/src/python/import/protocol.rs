//! The plain protocol: `__dlpack__` and `__dlpack_device__`.

use pyo3::exceptions::PyAttributeError;
use pyo3::intern;
use pyo3::prelude::*;

use super::Import;
use crate::error::bail;
use crate::python::route::qualified_name;
use crate::python::runtime::{Arguments, call_method};
use crate::python::{capsule, stream};
use crate::{Device, DeviceType};

/// `__dlpack_device__` costs as much as a whole import, so a `trusted` framework is not asked.
pub(super) fn import<'a>(object: &Bound<'_, PyAny>, trusted: bool) -> PyResult<Import<'a>> {
    let py = object.py();
    let claimed = if trusted { None } else { claimed_device(object)? };
    if let Some(device) = claimed.filter(|device| device.has_streams()) {
        return stream::import(object, device, None);
    }
    let capsule = match capsule::request(object) {
        Err(error)
            if error.is_instance_of::<PyAttributeError>(py) && !object.hasattr("__dlpack__")? =>
        {
            let got = qualified_name(&object.get_type());
            bail!(
                NotATensor,
                "expected a tensor (an object with __dlpack__ or a buffer), got {got}"
            )
        }
        result => result?,
    };
    let import = capsule::consume(&capsule, None)?;
    if let Some(claimed) = claimed {
        check_claim(claimed, import.descriptor.device)?;
    }
    // Dropping the capsule may run a destructor, but not change a tensor that is now ours.
    Ok(import)
}

pub(in crate::python) fn check_claim(claimed: Device, actual: Device) -> PyResult<()> {
    if claimed != actual && !(claimed.is_host() && actual.is_host()) {
        bail!(Malformed, "__dlpack_device__ says {claimed}, but the capsule says {actual}");
    }
    Ok(())
}

pub(in crate::python) fn claimed_device(object: &Bound<'_, PyAny>) -> PyResult<Option<Device>> {
    let (py, method) = (object.py(), intern!(object.py(), "__dlpack_device__"));
    let (device_type, id) = match call_method(object, method, Arguments::None) {
        Err(error)
            if error.is_instance_of::<PyAttributeError>(py) && !object.hasattr(method)? =>
        {
            return Ok(None);
        }
        answer => answer?.extract()?,
    };
    Ok(Some(Device::new(DeviceType::new(device_type), id)))
}
