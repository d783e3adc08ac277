//! Prepares a step for a GPU, and launches it.

use std::ffi::c_void;

use cudarc::driver::sys::{self, CUstream};
use smallvec::SmallVec;

use super::blas::Product;
use super::module::Module;
use super::source::{self, Argument, Entry, Generated, PRELUDE, lane_type, stored_type};
use super::{search, tiling};
use crate::device::Device;
use crate::device::cuda::check;
use crate::error::{Result, ensure};
use crate::fuse::{RowMix, Work};

pub enum Launcher {
    Kernels { functions: Vec<(usize, Entry)>, scratch_bytes: usize },
    Matmul(Box<Product>),
}

fn row_mix(&RowMix { dtype, rows, width }: &RowMix) -> Generated {
    let mut entry =
        Entry { threads: 256, blocks: tiling::divide_up(rows * width, 256).min(1 << 20), ..Entry::default() };
    let (stored, lane) = (stored_type(dtype), lane_type(dtype.lane()));
    let kinds = [format!("const {stored} *"), "const i64 *".into(), format!("{stored} *")];
    let [from, table, to] =
        [0, 1, 2].map(|buffer| entry.parameter(&kinds[buffer], Argument::Buffer(buffer, 0)));
    let [rows, width] = [rows, width].map(|size| entry.parameter("i64", Argument::Number(size)));
    let body = format!(
        "  const i64 *numbers = {table} + {rows} + 1;
  for (i64 at = blockIdx.x * 256ll + threadIdx.x; at < {rows} * {width}; at += gridDim.x * 256ll) {{
    const i64 row = at / {width}, column = at - row * {width}, first = {table}[row], end = {table}[row + 1];
    if (end - first == 1) {{ {to}[at] = {from}[numbers[first] * {width} + column]; continue; }}
    {lane} total = 0;
    for (i64 term = first; term < end; term++) total += widen({from}[numbers[term] * {width} + column]);
    {to}[at] = narrow<{stored}>(total);
  }}\n"
    );
    Generated { source: entry.function("gpurdma_kernel", &body), entries: vec![entry], scratch_bytes: 0 }
}

/// `None` for work that is not a kernel of ours.
pub(super) fn generate(work: &Work, multiprocessors: u32) -> Option<Generated> {
    match work {
        Work::Kernel(kernel) => Some(source::generate(kernel, &search::choose(kernel, multiprocessors))),
        Work::MixRows(mix) => Some(row_mix(mix)),
        Work::Matmul(_) => None,
    }
}

/// The launches and source of `work` on a GPU. The CPU runs no generated source.
pub fn describe(device: &Device, work: &Work) -> String {
    let Some(generated) = device.gpu().and_then(|gpu| generate(work, gpu.multiprocessors)) else {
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
        generated.source
    )
}

impl Launcher {
    pub fn all(device: &'static Device, works: &[&Work]) -> Result<Vec<Self>> {
        let gpu = device.gpu().expect("a GPU");
        let generated = works.iter().filter_map(|work| generate(work, gpu.multiprocessors));
        let mut kernels = Self::of_sources(device, generated.collect())?.into_iter();
        let launcher = |work: &&Work| match work {
            Work::Matmul(product) => Ok(Self::Matmul(Box::new(Product::new(gpu, product)?))),
            _ => Ok(kernels.next().expect("it has been generated")),
        };
        works.iter().map(launcher).collect()
    }

    pub(super) fn of_sources(device: &'static Device, generated: Vec<Generated>) -> Result<Vec<Self>> {
        let gpu = device.gpu().expect("a GPU");
        let sources: Vec<_> = generated.iter().map(|generated| generated.source.as_str()).collect();
        let modules = Module::all(device, gpu, &sources)?;
        let launcher = |(Generated { entries, scratch_bytes, .. }, module): (_, Module)| {
            let function = |(name, entry): (_, Entry)| {
                let blocks = entry.blocks;
                ensure!(
                    blocks <= i32::MAX.into(),
                    Limit,
                    "a kernel of {blocks} blocks is more than one launch can hold"
                );
                Ok((module.function(gpu, name)?, entry))
            };
            let functions = [c"gpurdma_kernel", c"gpurdma_fold"].into_iter().zip(entries).map(function);
            Ok(Self::Kernels { functions: functions.collect::<Result<_>>()?, scratch_bytes })
        };
        generated.into_iter().zip(modules).map(launcher).collect()
    }

    pub fn scratch_bytes(&self) -> usize {
        if let Self::Kernels { scratch_bytes, .. } = self { *scratch_bytes } else { 0 }
    }

    pub fn launches(&self) -> u64 {
        match self {
            Self::Kernels { functions, .. } => functions.len() as u64,
            Self::Matmul(product) => product.calls(),
        }
    }

    /// # Safety
    /// The GPU's context is current, and the addresses cover what the work touches until it ends.
    pub unsafe fn launch(
        &self,
        stream: CUstream,
        buffers: &[usize],
        scalars: &[u64],
        scratch: usize,
    ) -> Result<()> {
        let functions = match self {
            Self::Kernels { functions, .. } => functions,
            // SAFETY: as the caller promises.
            Self::Matmul(product) => return unsafe { product.launch(stream, buffers) },
        };
        for (function, entry) in functions {
            let word = |argument: &Argument| match *argument {
                Argument::Buffer(buffer, bytes) => (buffers[buffer] as u64).wrapping_add_signed(bytes),
                Argument::Scratch(bytes) => scratch as u64 + bytes as u64,
                Argument::Scalar(scalar) => scalars[scalar],
                Argument::Number(number) => number as u64,
            };
            // A narrower parameter takes the low end of its word.
            let mut words: SmallVec<[u64; 48]> = entry.arguments.iter().map(word).collect();
            let mut pointers: SmallVec<[*mut c_void; 48]> =
                words.iter_mut().map(|word| std::ptr::from_mut(word).cast()).collect();
            let (function, blocks, threads) =
                (*function as sys::CUfunction, entry.blocks as u32, entry.threads as u32);
            // SAFETY: the arguments were made with the function's parameters; the rest the caller promises.
            let code = unsafe {
                sys::cuLaunchKernel(
                    function,
                    blocks,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    0,
                    stream,
                    pointers.as_mut_ptr(),
                    std::ptr::null_mut(),
                )
            };
            check(code, "cuLaunchKernel")?;
        }
        Ok(())
    }
}
