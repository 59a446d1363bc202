//! Streams as Python passes them: as integers, or as objects that hold one.

#![allow(unsafe_code)]

use std::ptr::with_exposed_provenance_mut;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt};

use crate::error::bail;
use crate::python::interp::owners;
use crate::python::interp::values::qualified_name;
use crate::storage::KeptStream;
use crate::{Device, Stream};

/// Gives the stream on which a framework is queueing its work for a device.
pub(crate) type CurrentStream = fn(Python<'_>, Device) -> PyResult<KeptStream>;

/// The stream of a framework's stream object, whose attribute `handle` is the driver's.
pub(crate) fn of_object(object: Bound<'_, PyAny>, handle: &str) -> PyResult<KeptStream> {
    let handle = with_exposed_provenance_mut(object.getattr(handle)?.extract()?);
    // SAFETY: the framework is trusted to name a live stream, and its object is held with it.
    Ok((unsafe { Stream::from_raw(handle) }, Some(owners::of_object(object))))
}

/// The stream that the caller of our `__dlpack__` wants to wait, for memory on `device`.
pub(crate) fn requested(
    stream: Option<&Bound<'_, PyAny>>,
    device: Device,
) -> PyResult<Option<Stream>> {
    let Some(stream) = stream else { return Ok(device.has_streams().then_some(Stream::DEFAULT)) };
    if device.is_cpu() {
        bail!(Argument, "expected stream=None on cpu, got {stream}");
    }
    let is_integer = stream.is_instance_of::<PyInt>() && !stream.is_instance_of::<PyBool>();
    if device.has_streams() {
        if !is_integer {
            let got = qualified_name(&stream.get_type());
            let message = format!("expected stream to be None or an integer handle, got {got}");
            return Err(PyTypeError::new_err(message));
        }
        let Ok(number) = stream.extract() else { bail!(Argument, "invalid stream {stream}") };
        // SAFETY: by the protocol, the consumer names a stream that is alive.
        return Ok(unsafe { Stream::from_number(number, device) }?);
    }
    // Pinned memory is ready when its producer hands it over.
    let needs_nothing = device.is_host() || (is_integer && stream.eq(-1)?);
    if !needs_nothing {
        bail!(Unsupported, "cannot make stream {stream} wait on {device}; pass None or -1");
    }
    Ok(None)
}
