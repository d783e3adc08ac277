//! Prepares a step for a GPU, and launches it.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUstream};
use smallvec::SmallVec;

use super::blas::Product;
use super::cudnn;
use super::entry::{Argument, EntryPoint, Generated};
use super::generate::generate;
use super::module::{Loaded, side_by_side};
use super::source::PRELUDE;
use crate::device::Device;
use crate::device::cuda::{CudaGraph, KernelNode, check, driver_version};
use crate::error::{Result, ensure};
use crate::fuse::Work;
use crate::kernel::StepArguments;

pub struct Function {
    kernel: Loaded,
    arguments: Vec<Argument>,
    blocks: u32,
    threads: u32,
    shared_bytes: u32,
    /// It can wait for the plan's launch before it by itself, which hides the gap between the two.
    can_start_early: bool,
}

pub enum Launcher {
    Kernels { functions: Vec<Function>, scratch_bytes: usize },
    Matmul(Box<Product>),
    Cudnn(Arc<cudnn::ExecutionPlan>),
}

/// The launches and source of `work` on a GPU. The CPU runs no generated source.
pub fn describe(device: &Device, work: &Work) -> String {
    let Some(generated) = device.gpu().and_then(|gpu| generate(work, gpu.into())) else {
        return String::new();
    };
    let launches: Vec<_> = generated
        .entries
        .iter()
        .map(|entry| format!("{} blocks of {} threads", entry.blocks, entry.threads))
        .collect();
    format!(
        "// {}; {} bytes of scratch\n{PRELUDE}{}",
        launches.join(", then "),
        generated.scratch_bytes,
        generated.entries.iter().map(|entry| entry.source.as_str()).collect::<String>()
    )
}

impl Function {
    fn new(device: &Device, entry: &EntryPoint) -> Result<Self> {
        let (gpu, &EntryPoint { blocks, threads, shared_bytes, .. }) = (device.gpu().expect("a GPU"), entry);
        ensure!(
            blocks <= i32::MAX.into(),
            Limit,
            "a kernel of {blocks} blocks is more than one launch can hold"
        );
        let kernel = Loaded::of(device, gpu, &entry.source)?;
        kernel.allow_shared_bytes(gpu, shared_bytes as i32)?;
        Ok(Self {
            kernel,
            arguments: entry.arguments.clone(),
            blocks: blocks as u32,
            threads: threads as u32,
            shared_bytes: shared_bytes as u32,
            // Older drivers cannot capture such a launch.
            can_start_early: gpu.architecture >= 90 && driver_version()? >= 12_030,
        })
    }

    /// Gives `call` a pointer to each parameter's value.
    fn with_parameters<T>(&self, given: StepArguments, call: impl FnOnce(*mut *mut c_void) -> T) -> T {
        let word = |argument: &Argument| match *argument {
            Argument::Buffer(buffer, bytes) => (given.buffers[buffer] as u64).wrapping_add_signed(bytes),
            Argument::Scratch(bytes) => given.scratch as u64 + bytes as u64,
            Argument::Scalar(scalar) => given.scalars[scalar],
            Argument::Number(number) => number as u64,
        };
        // A narrower parameter takes the low end of its word, and a struct the words from there on.
        let mut words: SmallVec<[u64; 48]> = self.arguments.iter().map(word).collect();
        let mut pointers: SmallVec<[*mut c_void; 48]> =
            words.iter_mut().map(|word| std::ptr::from_mut(word).cast()).collect();
        call(pointers.as_mut_ptr())
    }

    /// # Safety
    /// As for [`Launcher::launch`].
    unsafe fn launch(&self, stream: CUstream, arguments: StepArguments, is_first: bool) -> Result<()> {
        let mut early = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        early.value.programmaticStreamSerializationAllowed = 1;
        let launch = sys::CUlaunchConfig {
            gridDimX: self.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            hStream: stream,
            attrs: &mut early,
            numAttrs: (self.can_start_early && !is_first).into(),
        };
        // SAFETY: the arguments were made with the function's parameters, and their addresses cover all that it touches.
        let code = self.with_parameters(arguments, |parameters| unsafe {
            sys::cuLaunchKernelEx(&launch, self.kernel.raw(), parameters, std::ptr::null_mut())
        });
        check(code, "cuLaunchKernelEx")
    }

    /// # Safety
    /// The GPU's context is current, and `node` is a launch of this function in `graph`.
    pub(super) unsafe fn update(
        &self,
        graph: &CudaGraph,
        node: KernelNode,
        arguments: StepArguments,
    ) -> Result<()> {
        self.with_parameters(arguments, |parameters| {
            let launch = sys::CUDA_KERNEL_NODE_PARAMS {
                func: self.kernel.raw(),
                gridDimX: self.blocks,
                gridDimY: 1,
                gridDimZ: 1,
                blockDimX: self.threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: self.shared_bytes,
                kernelParams: parameters,
                extra: std::ptr::null_mut(),
                kern: std::ptr::null_mut(),
                ctx: std::ptr::null_mut(),
            };
            // SAFETY: the arguments were made with the function's parameters, and the node is a launch of it.
            unsafe { graph.update(node, &launch) }
        })
    }
}

impl Launcher {
    pub fn all(device: &'static Device, works: &[&Work]) -> Result<Vec<Self>> {
        let gpu = device.gpu().expect("a GPU");
        side_by_side(works, |work| match work {
            Work::Matmul(product) => Ok(Self::Matmul(Box::new(Product::new(gpu, product)?))),
            Work::Convolution(sizes) => cudnn::convolution(gpu, sizes).map(Self::Cudnn),
            Work::Attention(attention) => cudnn::attention(gpu, attention).map(Self::Cudnn),
            _ => Self::of_source(
                device,
                &generate(work, gpu.into()).expect("any other work is a kernel of ours"),
            ),
        })
    }

    pub(super) fn of_source(device: &Device, generated: &Generated) -> Result<Self> {
        let functions = generated.entries.iter().map(|entry| Function::new(device, entry));
        Ok(Self::Kernels {
            functions: functions.collect::<Result<_>>()?,
            scratch_bytes: generated.scratch_bytes,
        })
    }

    /// Its kernels, or `None` if a library launches them.
    pub(in crate::kernel) fn functions(&self) -> Option<&[Function]> {
        if let Self::Kernels { functions, .. } = self { Some(functions) } else { None }
    }

    pub fn scratch_bytes(&self) -> usize {
        match self {
            Self::Kernels { scratch_bytes, .. } => *scratch_bytes,
            Self::Matmul(product) => product.scratch_bytes(),
            Self::Cudnn(plan) => plan.scratch_bytes(),
        }
    }

    pub fn launches(&self) -> u64 {
        match self {
            Self::Kernels { functions, .. } => functions.len() as u64,
            Self::Matmul(product) => product.calls(),
            Self::Cudnn(_) => 1,
        }
    }

    /// It `is_first` unless a step of the same plan precedes it. `launched` is called after each of its functions.
    ///
    /// # Safety
    /// The GPU's context is current, and the addresses cover what the work touches until it ends.
    pub unsafe fn launch(
        &self,
        stream: CUstream,
        arguments: StepArguments,
        is_first: bool,
        mut launched: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        // SAFETY: each of these asks for that promise and no other.
        unsafe {
            match self {
                Self::Kernels { functions, .. } => {
                    functions.iter().enumerate().try_for_each(|(number, function)| {
                        function.launch(stream, arguments, is_first && number == 0).and_then(|()| launched())
                    })
                }
                Self::Matmul(product) => product.launch(stream, arguments),
                Self::Cudnn(plan) => plan.launch(stream, arguments),
            }
        }
    }
}
