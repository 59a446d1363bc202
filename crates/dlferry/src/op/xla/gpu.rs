//! Queues a function's kernels, or its CUDA body, on XLA's stream.

#![allow(unsafe_code)]

use arrayvec::ArrayVec;
use dlferry_kernel::launch::Liveness;

use super::frame::Frame;
use super::handler::mapped_axes;
use crate::cuda::Gpu;
use crate::error::{Result, bail};
use crate::op::definition::{Definition, Function, MAX_SCALARS, ScalarValue};
use crate::op::gpu::{GpuCall, GpuScalar, body};
use crate::op::host::{Operand, PerTensor};
use crate::{DType, Device};

pub(super) struct Buffers<'a> {
    pub tensors: &'a [Option<Operand<'a>>],
    /// The scalars that are on the device, each with its place among the scalars.
    pub traced: &'a [(usize, Operand<'a>)],
    pub liveness: Option<Operand<'a>>,
    pub workspace: Option<Operand<'a>>,
    /// Whether XLA's allocator can be asked for the workspace instead.
    pub may_allocate: bool,
}

/// # Safety
/// The buffers must be those of the frame, which must be for a GPU. No result may alias an operand.
pub(super) unsafe fn run(
    frame: Frame<'_>,
    (definition, function): (&Definition, &Function),
    Buffers { tensors, traced, liveness, workspace, may_allocate }: Buffers<'_>,
    scalars: &[ScalarValue],
) -> Result<()> {
    let (id, stream) = frame.device_and_stream()?;
    let device = Device::cuda(id);
    if !function.cuda.is_empty() {
        let gpu = Gpu::enter(device)?;
        // SAFETY: XLA lends the operands to the work on its stream, each result is its own, and the
        // stream's device has just been made current.
        return unsafe {
            body::run(definition, function, tensors, scalars, &gpu.borrow_stream(stream)?)
        };
    }
    let instance = function.instance(|at| Some(tensors[at]?.dtype))?;
    let mut scalars: ArrayVec<_, MAX_SCALARS> =
        scalars.iter().copied().map(GpuScalar::OnHost).collect();
    let mapped = mapped_axes(tensors, traced.iter().map(|(_, scalar)| scalar).chain(&liveness))?;
    for index in 0..mapped.iter().product() {
        for &(at, scalar) in traced {
            let scalar = scalar.part(&mapped, index);
            if scalar.len == 0 {
                bail!(Shape, "argument '{}' is empty", function.scalars[at].name);
            }
            scalars[at] = GpuScalar::OnDevice(scalar.data, scalar.dtype);
        }
        let liveness = match liveness.map(|it| it.part(&mapped, index)) {
            None => Liveness::ALWAYS,
            Some(it) if it.dtype == DType::INT32 && it.len > 0 => Liveness(it.data.addr()),
            Some(_) => bail!(Argument, "expected the liveness of each block, as int32"),
        };
        let operands: PerTensor<_> =
            tensors.iter().map(|it| it.map(|buffer| buffer.part(&mapped, index))).collect();
        let call = GpuCall {
            definition,
            function,
            instance,
            operands: &operands,
            scalars: &scalars,
            is_deterministic: false,
            liveness,
        };
        let mut allocated = None;
        let allocate = |bytes| match workspace {
            Some(given) if given.len * given.dtype.itemsize() >= bytes => Ok(given.data.addr()),
            _ if may_allocate => Ok(allocated.insert(frame.allocate(bytes)?).data.addr()),
            _ => bail!(
                Argument,
                "the call was compiled for another version of the operator; compile it again"
            ),
        };
        // SAFETY: XLA lends the operands to the work on its stream. Each result and the workspace have
        // memory of their own, and a part lies in its buffer.
        unsafe { call.queue::<crate::Error>(device, stream, allocate) }?;
    }
    Ok(())
}
