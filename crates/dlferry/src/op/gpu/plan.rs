//! All the steps of a call on a GPU, and queueing them.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::OnceLock;

use arrayvec::ArrayVec;
use dlferry_kernel::launch::{
    Core, Interface, Liveness, MOST_ARGUMENT_BYTES, Place, Scalar, Schedule, Transfer, ValueType,
};
use dlferry_kernel::memory::Format;

use super::array::{is_float, value_type};
use super::binding::Binding;
use super::kernels::{Kernel, TransferKernel, missing};
use super::sweep::{Sweep, sum_of_nothing};
use crate::cuda::{Gpu, Grid};
use crate::engine::walk::Role;
use crate::error::{Result, bail};
use crate::op::definition::{Definition, Function, Instance, MAX_SCALARS, ScalarKind, ScalarValue};
use crate::op::host::{Operand, PerTensor};
use crate::op::shapes::{Lengths, Plain, Shapes};
use crate::op::sources::unsuited;
use crate::{DType, Device, Stream};

/// The shared memory that every GPU gives a block without being asked for more.
pub(super) const SHARED_BYTES: usize = 48 << 10;
/// The most blocks in a launch, which is half of what the driver allows.
pub(super) const MOST_BLOCKS: usize = 1 << 30;
/// The alignment of each part of the workspace. The workspace itself needs only that of a pack.
const ALIGNMENT: usize = 256;

/// A scalar argument of a call on a GPU.
#[derive(Clone, Copy)]
pub(crate) enum GpuScalar {
    OnHost(ScalarValue),
    /// The kernel reads it, so that the host need not wait for the device.
    OnDevice(*const u8, DType),
}

/// One call of a function, on tensors in the memory of one GPU.
pub(crate) struct GpuCall<'a> {
    pub definition: &'a Definition,
    pub function: &'a Function,
    pub instance: &'a Instance,
    /// A result has the role `Overwrite` if it overlaps an input, and is then written only at the end.
    pub operands: &'a [Option<Operand<'a>>],
    pub scalars: &'a [GpuScalar],
    /// Whether an accumulator must do without atomic additions, whose order varies.
    pub is_deterministic: bool,
    pub liveness: Liveness,
}

/// One launch of an operator's kernel.
pub(super) struct Launch {
    pub kernel: &'static Kernel,
    pub schedule: Schedule,
    pub cores: Vec<Core>,
    pub places: Vec<Place>,
    pub grid: Grid,
}

pub(super) enum Step {
    Zero { address: usize, bytes: usize },
    Transfer(Box<Transfer>, Grid),
    Launch(Box<Launch>),
}

/// The steps of a call, and the device memory that they need beside its tensors.
pub(super) struct Plan {
    pub steps: Vec<Step>,
    workspace: usize,
    bytes: usize,
}

impl Plan {
    /// The address of a new part of the workspace.
    pub fn reserve(&mut self, bytes: usize) -> Result<usize> {
        let start = self.bytes;
        let end =
            bytes.checked_next_multiple_of(ALIGNMENT).and_then(|bytes| start.checked_add(bytes));
        match end.filter(|&end| end <= isize::MAX as usize) {
            Some(end) => self.bytes = end,
            None => bail!(OutOfMemory, "the call needs more memory on the GPU than there is"),
        }
        Ok(self.workspace + start)
    }

    pub fn zero(&mut self, address: usize, bytes: usize) {
        if bytes > 0 {
            self.steps.push(Step::Zero { address, bytes });
        }
    }
}

impl GpuCall<'_> {
    /// The bytes of workspace that the call needs.
    pub fn workspace_bytes(&self) -> Result<usize> {
        Ok(self.plan(ALIGNMENT)?.bytes)
    }

    /// Queues the call. If it needs a workspace, `allocate` is asked once for the address of so many bytes.
    ///
    /// # Safety
    /// Work on the stream must be able to read each input, each scalar and the liveness, and to write each result and the
    /// workspace. Nothing else may touch those that are written. They must not overlap each other or themselves.
    /// A result can overlap an input only if its role says so, or if each value replaces the one that it is
    /// computed from.
    pub unsafe fn queue<E: From<crate::Error>>(
        &self,
        device: Device,
        stream: Stream,
        allocate: impl FnOnce(usize) -> Result<usize, E>,
    ) -> Result<(), E> {
        let scalars = self.scalars()?;
        let mut plan = self.plan(ALIGNMENT)?;
        if plan.bytes > 0 {
            let workspace = allocate(plan.bytes)?;
            if workspace == 0 || !workspace.is_multiple_of(align_of::<u128>()) {
                bail!(
                    Layout,
                    "the framework has given a workspace that is not aligned to 16 bytes"
                );
            }
            // Only the addresses differ from those of the first plan.
            plan = self.plan(workspace)?;
        }
        // An allocator can run Python code, which may choose another device.
        let gpu = &Gpu::enter(device)?;
        for step in &plan.steps {
            // SAFETY: the plan keeps within the tensors and the workspace, which the caller vouches for. Each
            // argument has been made for its kernel and its grid.
            unsafe {
                match step {
                    &Step::Zero { address, bytes } => gpu.zero(address, bytes, stream)?,
                    Step::Transfer(argument, grid) => {
                        let kernel = self.transfer_kernel()?.0.on(gpu, stream)?;
                        let argument = Transfer { liveness: self.liveness, ..**argument };
                        gpu.launch(kernel, *grid, stream, (&raw const argument).cast())?;
                    }
                    Step::Launch(launch) => launch.queue(gpu, stream, &scalars, self.liveness)?,
                }
            }
        }
        Ok(())
    }

    /// Every operator has the same text for it, so the first one's is loaded for them all.
    fn transfer_kernel(&self) -> Result<&'static TransferKernel> {
        static FIRST: OnceLock<&TransferKernel> = OnceLock::new();
        let own = self.definition.gpu.map_err(|_| missing(self.definition, self.function))?;
        Ok(FIRST.get_or_init(own))
    }

    /// Checks all that a kernel takes on trust, since the frameworks let anyone call a function with any
    /// shapes. Then it plans the steps, for a workspace at that address.
    fn plan(&self, workspace: usize) -> Result<Plan> {
        let Self { definition, function, instance, .. } = *self;
        let kernel =
            function.kernel(instance, false).ok_or_else(|| missing(definition, function))?;
        if (self.operands.len(), self.scalars.len())
            != (function.tensors.len(), kernel.interface.scalars)
        {
            return Err(unsuited());
        }
        let mut leading = Lengths::new();
        self.with_shapes(|shapes| {
            shapes.check(&mut leading)?;
            let mut results = self.operands.iter().enumerate().skip(function.reads);
            results.try_for_each(|(at, it)| {
                it.map_or(Ok(()), |it| shapes.check_room_for_indices(at, it.dtype))
            })
        })?;
        let count = |count: usize, &len: &usize| count.checked_mul(len.max(1));
        if leading.iter().try_fold(1, count).is_none_or(|calls| calls > isize::MAX as usize / 2) {
            bail!(Shape, "the element count of the broadcast shape {leading:?} overflows");
        }

        let mut plan = Plan { steps: Vec::new(), workspace, bytes: 0 };
        let binding = Binding::new(self, kernel, &leading, &mut plan)?;
        let mut sums: PerTensor<_> =
            binding.written().map(|(_, it)| it.summed).filter(|&axes| axes != 0).collect();
        sums.sort_unstable();
        if binding.calls() == 0 {
            for (_, bound) in binding.written().filter(|(_, it)| it.summed != 0) {
                sum_of_nothing(&bound.array, &mut plan)?;
            }
        } else if binding.written().next().is_some() {
            let format = match instance.dtype {
                Some(DType::FLOAT16) if self.is_widened(&kernel.interface) => Format::Half,
                Some(DType::BFLOAT16) if self.is_widened(&kernel.interface) => Format::Bfloat,
                _ => Format::Native,
            };
            if sums.is_empty() {
                sums.push(0);
            }
            for (at, alike) in sums.chunk_by(PartialEq::eq).enumerate() {
                let sweep = Sweep::new(&binding, kernel, alike[0], at == 0);
                sweep.plan(function.kernel(instance, true), format, &mut plan)?;
            }
        }
        binding.deliver(&mut plan)?;
        Ok(plan)
    }

    /// Whether the function sees its generic tensors of 16-bit floats as `f32`.
    fn is_widened(&self, interface: &Interface) -> bool {
        interface.parameters.iter().any(|it| it.is_generic && it.unit == size_of::<f32>())
    }

    /// Gives `work` the rules for this call's shapes.
    pub(super) fn with_shapes<R>(&self, work: impl FnOnce(Shapes<'_, Plain>) -> R) -> R {
        let Self { definition, function, operands, scalars, .. } = *self;
        // Of a result that nobody wants only the core means anything, and not even that if it is optional.
        let mut given = PerTensor::new();
        for (at, (parameter, operand)) in function.tensors.iter().zip(operands).enumerate() {
            let operand =
                operand.filter(|it| it.role != Role::Discard || !function.is_optional(at));
            given.push(operand.map(|it| {
                if it.role == Role::Discard { parameter.core_of(it.shape) } else { it.shape }
            }));
        }
        let scalar = &|index: usize| match scalars[index] {
            GpuScalar::OnHost(value) => Ok(value.integer() as usize),
            GpuScalar::OnDevice(..) => bail!(
                Argument,
                "argument '{}': it sets a length, so on a GPU it must be known to the host; pass a Python \
                 number, and see static_argnums",
                function.scalars[index].name
            ),
        };
        work(Shapes { definition, function, arithmetic: &Plain, given: &given, scalar })
    }

    fn scalars(&self) -> Result<ArrayVec<Scalar, MAX_SCALARS>> {
        let mut all = ArrayVec::new();
        for (parameter, &scalar) in self.function.scalars.iter().zip(self.scalars) {
            let is_for_floats = parameter.kind == ScalarKind::Float;
            let on_host = |word| Scalar {
                word,
                stored: ValueType::U64,
                is_on_device: false,
                is_absent: false,
            };
            all.push(match scalar {
                GpuScalar::OnHost(ScalarValue::Absent) => Scalar { is_absent: true, ..on_host(0) },
                GpuScalar::OnHost(value) if is_for_floats => on_host(value.float().to_bits()),
                GpuScalar::OnHost(value) => on_host(value.integer() as u64),
                GpuScalar::OnDevice(data, dtype) => {
                    let is_suited = (is_for_floats || !is_float(dtype))
                        && data.addr().is_multiple_of(dtype.itemsize());
                    let Some(stored) = value_type(dtype).ok().filter(|_| is_suited) else {
                        bail!(
                            DType,
                            "argument '{}' cannot be {dtype} on a GPU; cast it first",
                            parameter.name
                        );
                    };
                    Scalar { stored, is_on_device: true, ..on_host(data.addr() as u64) }
                }
            });
        }
        Ok(all)
    }
}

impl Launch {
    /// # Safety
    /// Work on the stream must be able to use the memory that the places and the scalars name, as the kernel
    /// does. The device must be current.
    unsafe fn queue(
        &self,
        gpu: &Gpu,
        stream: Stream,
        scalars: &[Scalar],
        liveness: Liveness,
    ) -> Result<()> {
        let kernel = self.kernel.module.on(gpu, stream)?;
        let mut schedule = Schedule { liveness, ..self.schedule };
        let mut grid = self.grid;
        // Only a block that is one group can be too large. A smaller group takes more of the row each.
        while grid.threads > kernel.largest_block
            && schedule.workers_in_block == 1
            && schedule.group_shift > 5
        {
            grid.threads /= 2;
            schedule.group_shift -= 1;
        }
        let mut argument = Argument { words: [MaybeUninit::uninit(); _], len: 0 };
        argument.append(&[schedule]);
        argument.append(scalars);
        argument.append(&self.cores);
        argument.append(&self.places);
        // SAFETY: the parts are those of the kernel's `Arguments`, in order and with its counts.
        unsafe { gpu.launch(kernel, grid, stream, argument.words.as_ptr().cast()) }
    }
}

/// A struct whose parts are whole words, and whose size is known only at run time.
struct Argument {
    words: [MaybeUninit<u64>; MOST_ARGUMENT_BYTES / size_of::<u64>()],
    len: usize,
}

impl Argument {
    fn append<T: Copy>(&mut self, parts: &[T]) {
        const { assert!(align_of::<T>() == align_of::<u64>()) };
        let room = &mut self.words[self.len..][..size_of_val(parts) / size_of::<u64>()];
        self.len += room.len();
        // SAFETY: the room has the size and the alignment of the parts.
        unsafe {
            room.as_mut_ptr().cast::<T>().copy_from_nonoverlapping(parts.as_ptr(), parts.len())
        };
    }
}
