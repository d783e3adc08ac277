//! Reduction in GPU memory, as a kernel for the tensor layer's CUDA back end.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Fold, Reduction};
use crate::device::{Memory, Span, Storage, Stream};
use crate::dtype::Lane;
use crate::error::Result;
use crate::fuse::{Instruction, Kernel, Operand, Output, Value, Work};
use crate::graph::Primitive;
use crate::group::buffer::Bytes;
use crate::kernel::Compiled;
use crate::shape::{Axes, Dims};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Shape {
    fold: Fold,
    sources: usize,
    count: usize,
    alignment: usize,
}

#[derive(Default)]
pub struct GpuReducer(FxHashMap<Shape, Compiled>);

fn kernel(Shape { fold, sources, count, alignment }: Shape) -> Kernel {
    let (dtype, lane) = (fold.from, fold.from.lane());
    let (stride, varies) = if count > 1 { (1, Axes::one(0)) } else { (0, Axes::NONE) };
    let operand = |buffer| Operand { buffer, dtype, offset: 0, strides: Dims::filled(1, stride), alignment };
    let mut values = Vec::new();
    let mut push = |instruction, varies| {
        values.push(Value { instruction, lane, varies });
        values.len() - 1
    };
    let primitive = match fold.reduction {
        Reduction::Sum | Reduction::Mean => Primitive::Add,
        Reduction::Max => Primitive::Maximum,
        Reduction::Min => Primitive::Minimum,
    };
    let mut value = push(Instruction::Load(operand(0)), varies);
    for buffer in 1..sources {
        let next = push(Instruction::Load(operand(buffer)), varies);
        value = push(Instruction::Apply(primitive, [value, next, 0]), varies);
    }
    if fold.divisor != 1 {
        let divisor = push(Instruction::Scalar(0), Axes::NONE);
        value = push(Instruction::Apply(Primitive::Div, [value, divisor, 0]), varies);
    }
    let outputs = vec![Output { value, to: operand(sources), reduction: None }];
    Kernel { shape: Dims::filled(1, count as i64), values, outputs }
}

impl GpuReducer {
    const MOST_KERNELS: usize = 256;

    /// Writes the fold of `sources` to `target`, and waits for that. All are memory of the stream's GPU.
    pub fn reduce(
        &mut self,
        stream: &Arc<Stream>,
        fold: Fold,
        sources: &[Bytes],
        target: Bytes,
    ) -> Result<()> {
        let (device, count) = (stream.device(), target.len() / fold.to.size());
        if count == 0 {
            return Ok(());
        }
        let all = || sources.iter().chain([&target]);
        assert!(
            all().all(|bytes| bytes.on_gpu() && bytes.len() == target.len()),
            "operands that fit together"
        );
        let alignment = if all().all(|bytes| bytes.address() % 16 == 0) { 16 } else { fold.from.size() };
        let shape = Shape { fold, sources: sources.len(), count, alignment };
        if self.0.len() == Self::MOST_KERNELS {
            self.0.clear();
        }
        let compiled = match self.0.entry(shape) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(Compiled::new(device, &Work::Kernel(kernel(shape)))?),
        };
        let divisor = match fold.from.lane() {
            Lane::F64 => (fold.divisor as f64).to_bits(),
            _ => (fold.divisor as f32).to_bits().into(),
        };
        let scalars = if fold.divisor == 1 { &[][..] } else { &[divisor] };
        let borrow = |bytes: &Bytes| {
            // SAFETY: the bytes are valid for this call, and the storage waits for the kernel when it is dropped.
            Span::whole(unsafe {
                Storage::borrowed(device, Memory::Device, bytes.address(), bytes.len(), None)
            })
        };
        let (reads, write) = (sources.iter().map(borrow).collect::<Vec<_>>(), borrow(&target));
        // SAFETY: the kernel was made for these lengths and this alignment.
        unsafe { compiled.launch(stream, &reads.iter().collect::<Vec<_>>(), &[&write], scalars) }?;
        stream.synchronize(&stream.deadline())
    }
}
