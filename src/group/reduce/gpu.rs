//! Reduction in GPU memory, as a kernel for the tensor layer's CUDA back end.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Fold, OrderKeys, ReduceOp, SecondTry};
use crate::device::{Device, MemoryKind, Span, Storage, Stream};
use crate::dtype::{ComputeType, DType};
use crate::error::Result;
use crate::fuse::{Instruction, Kernel, Operand, Output, Value, Work};
use crate::graph::Primitive;
use crate::group::buffer::{BlockingCopier, Bytes};
use crate::kernel::Compiled;
use crate::shape::{Axes, Dims};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum KernelKind {
    Fold(Fold),
    Keys(OrderKeys),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Shape {
    job: KernelKind,
    sources: usize,
    count: usize,
    alignment: usize,
}

#[derive(Default)]
pub struct GpuReducer(FxHashMap<Shape, Arc<Compiled>>);

/// A kernel with its operands.
pub struct ReduceLaunch {
    compiled: Arc<Compiled>,
    sources: Vec<Span>,
    target: Span,
    scalars: Vec<u64>,
}

/// The divisor, if there is one, and then what redoes a sum that has overflowed, if it can.
fn scalars(fold: Fold, sources: usize) -> Vec<u64> {
    let for_overflow = |SecondTry { factor, divisor, .. }| [factor, divisor, f64::INFINITY];
    let rest = fold.second_try(sources).into_iter().flat_map(for_overflow);
    fold.divisor().into_iter().chain(rest).map(f64::to_bits).collect()
}

fn kernel(Shape { job, sources, count, alignment }: Shape) -> Kernel {
    let (stride, varies) = if count > 1 { (1, Axes::one(0)) } else { (0, Axes::NONE) };
    let operand = |buffer, dtype: DType| {
        let alignment = alignment.max(dtype.size());
        Operand { buffer, dtype, offset: 0, strides: Dims::filled(1, stride), alignment }
    };
    let fold = match job {
        KernelKind::Fold(fold) => fold,
        KernelKind::Keys(keys) => {
            return OrderKeys::kernel(count, [0, 1].map(|buffer| operand(buffer, keys.dtype)));
        }
    };
    let compute_type = if fold.is_wide(sources) { ComputeType::F64 } else { fold.from.compute_type() };
    let mut values = Vec::new();
    let mut push = |instruction, compute_type, varies| {
        values.push(Value { instruction, compute_type, varies });
        values.len() - 1
    };
    let primitive = match fold.reduction {
        ReduceOp::Sum | ReduceOp::Mean => Primitive::Add,
        ReduceOp::Max => Primitive::Maximum,
        ReduceOp::Min => Primitive::Minimum,
    };
    let mut terms = Vec::new();
    for buffer in 0..sources {
        let mut next = push(Instruction::Load(operand(buffer, fold.from)), fold.from.compute_type(), varies);
        if compute_type != fold.from.compute_type() {
            next = push(Instruction::Convert(next), compute_type, varies);
        }
        terms.push(next);
    }
    let scalars = Vec::from_iter(
        (0..scalars(fold, sources).len()).map(|at| push(Instruction::Scalar(at), compute_type, Axes::NONE)),
    );
    let mut apply = |primitive, operands| push(Instruction::Apply(primitive, operands), compute_type, varies);
    let mut value = terms[1..fold.terms(sources)]
        .iter()
        .fold(terms[0], |total, &term| apply(primitive, [total, term, 0]));
    if let [divisor, ..] = scalars[..] {
        value = apply(Primitive::Div, [value, divisor, 0]);
    }
    if let (Some(second_try), &[_, shrink, shrunk_divisor, infinity]) =
        (fold.second_try(sources), &scalars[..])
    {
        let terms = Vec::from_iter(
            terms[second_try.first_source..].iter().map(|&term| apply(Primitive::Mul, [term, shrink, 0])),
        );
        let sum = terms[1..].iter().fold(terms[0], |total, &term| apply(primitive, [total, term, 0]));
        let (redone, size) =
            (apply(Primitive::Div, [sum, shrunk_divisor, 0]), apply(Primitive::Abs, [value, 0, 0]));
        let fits = apply(Primitive::Less, [size, infinity, 0]);
        value = apply(Primitive::Where, [fits, value, redone]);
    }
    if compute_type != fold.to.compute_type() {
        if fold.to.is_half() {
            value = push(Instruction::Apply(Primitive::RoundToOdd, [value, 0, 0]), compute_type, varies);
        }
        value = push(Instruction::Convert(value), fold.to.compute_type(), varies);
    }
    let outputs = vec![Output { value, to: operand(sources, fold.to), reduction: None }];
    Kernel { shape: Dims::filled(1, count as i64), values, outputs }
}

/// # Safety
/// `bytes` are memory of `device`, and valid until the result is dropped, which waits for the work on it.
pub unsafe fn borrow(device: &'static Device, bytes: Bytes) -> Span {
    assert!(bytes.on_gpu(), "a kernel works on GPU memory");
    // SAFETY: the caller keeps `bytes` valid on `device` until the span is dropped.
    Span::whole(unsafe { Storage::borrowed(device, MemoryKind::Device, bytes.address(), bytes.len(), None) })
}

impl ReduceLaunch {
    pub fn enqueue(&self, stream: &Arc<Stream>) -> Result<()> {
        let sources: Vec<_> = self.sources.iter().collect();
        // SAFETY: the kernel was made for these lengths and this alignment.
        unsafe { self.compiled.launch(stream, &sources, &[&self.target], &self.scalars) }
    }
}

impl GpuReducer {
    const MAX_KERNELS: usize = 256;

    /// What writes the fold of `sources` to `target`, which is not empty.
    pub fn prepare(&mut self, fold: Fold, sources: Vec<Span>, target: Span) -> Result<ReduceLaunch> {
        let scalars = scalars(fold, sources.len());
        self.launch(KernelKind::Fold(fold), sources, target, scalars)
    }

    /// What turns floats into their keys for a reduction, or with `None` keys into floats.
    pub fn prepare_keys(
        &mut self,
        keys: OrderKeys,
        reduction: Option<ReduceOp>,
        source: Span,
        target: Span,
    ) -> Result<ReduceLaunch> {
        self.launch(KernelKind::Keys(keys), vec![source], target, keys.scalars(reduction))
    }

    fn launch(
        &mut self,
        job: KernelKind,
        sources: Vec<Span>,
        target: Span,
        scalars: Vec<u64>,
    ) -> Result<ReduceLaunch> {
        let (from, to) = match job {
            KernelKind::Fold(fold) => (fold.from, fold.to),
            KernelKind::Keys(keys) => (keys.dtype, keys.dtype),
        };
        let (device, count) = (target.storage.device(), target.len() / to.size());
        assert!(sources.iter().all(|span| span.len() == count * from.size()), "operands that fit together");
        let is_aligned = sources.iter().chain([&target]).all(|span| span.address() % 16 == 0);
        let shape = Shape { job, sources: sources.len(), count, alignment: if is_aligned { 16 } else { 1 } };
        if self.0.len() == Self::MAX_KERNELS {
            self.0.clear();
        }
        let compiled = Arc::clone(match self.0.entry(shape) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                place.insert(Arc::new(Compiled::new(device, &Work::Kernel(kernel(shape)))?))
            }
        });
        Ok(ReduceLaunch { compiled, sources, target, scalars })
    }

    /// Writes the fold of `sources` to `target`, and waits for that. All are memory of the copier's GPU.
    pub fn reduce(
        &mut self,
        copier: &BlockingCopier,
        fold: Fold,
        sources: &[Bytes],
        target: Bytes,
    ) -> Result<()> {
        if target.len() == 0 {
            return Ok(());
        }
        let stream = copier.stream()?;
        // SAFETY: the bytes are valid for this call.
        let borrow = |&bytes: &Bytes| unsafe { borrow(stream.device(), bytes) };
        let launch = self.prepare(fold, sources.iter().map(borrow).collect(), borrow(&target))?;
        launch.enqueue(stream).and(copier.finish())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::group::reduce::reduce_on_host;

    #[test]
    fn keys_keep_the_order_and_put_a_nan_beyond_it() {
        let stream = Stream::new(Device::cpu(), std::time::Duration::from_secs(60)).unwrap();
        let floats =
            [f32::NEG_INFINITY, -2.0, -1e-45, -0.0, 0.0, 1e-45, 3.0, f32::INFINITY, f32::NAN, -f32::NAN];
        for reduction in [ReduceOp::Max, ReduceOp::Min] {
            let span = Span::whole(Storage::idle(Device::cpu(), size_of_val(&floats)).unwrap());
            // SAFETY: the span holds the array, and the stream is idle whenever we touch it.
            unsafe { (span.address() as *mut [f32; 10]).write(floats) };
            let convert = |reduction| {
                let launch = GpuReducer::default().prepare_keys(
                    OrderKeys::of(DType::F32),
                    reduction,
                    span.clone(),
                    span.clone(),
                );
                launch
                    .unwrap()
                    .enqueue(&stream)
                    .and_then(|()| stream.synchronize(&stream.deadline()))
                    .unwrap();
                // SAFETY: the span holds the array, and the stream is idle.
                unsafe { (span.address() as *const [i32; 10]).read() }
            };
            let keys = convert(Some(reduction));
            assert!(keys[..8].is_sorted_by(|a, b| a < b), "{keys:?}");
            assert_eq!(keys[8..], [if reduction == ReduceOp::Max { i32::MAX } else { i32::MIN }; 2]);
            for (bits, float) in convert(None).map(i32::cast_unsigned).into_iter().zip(floats) {
                assert!(if float.is_nan() { f32::from_bits(bits).is_nan() } else { bits == float.to_bits() });
            }
        }
    }

    /// The CPU's back end runs the same kernel.
    #[test]
    fn the_kernel_gives_the_bits_of_the_host_loops() {
        const COUNT: usize = 20_011;
        let stream = Stream::new(Device::cpu(), std::time::Duration::from_secs(60)).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        // SAFETY: the spans outlive both uses, and nothing else works on them meanwhile.
        let bytes = |span: &Span| unsafe { Bytes::of(&span.storage) };
        // SAFETY: the spans outlive the slices, and nothing else works on them meanwhile.
        let slice =
            |span: &Span| unsafe { std::slice::from_raw_parts_mut(span.address() as *mut u8, span.len()) };
        for dtype in DType::ALL.into_iter().filter(|&dtype| dtype != DType::Bool) {
            for reduction in ReduceOp::ALL.into_iter().filter(|reduction| reduction.check(dtype).is_ok()) {
                let spans: Vec<_> = (0..5)
                    .map(|_| Span::whole(Storage::idle(Device::cpu(), COUNT * dtype.size()).unwrap()))
                    .collect();
                for element in spans.iter().flat_map(|span| slice(span).chunks_mut(dtype.size())) {
                    random.fill(element);
                    // Finite, positive, and close enough for every term to matter.
                    element[dtype.size() - 1] = 0x30 + random.u8(..16);
                }
                if dtype == DType::F64 {
                    // Their sum overflows.
                    spans.iter().for_each(|span| slice(span)[6..8].copy_from_slice(&[0xe8, 0x7f]));
                }
                let compare = |fold, sources: &[Span]| {
                    reduce_on_host(fold, &sources.iter().map(bytes).collect::<Vec<_>>(), bytes(&spans[3]));
                    let launch =
                        GpuReducer::default().prepare(fold, sources.to_vec(), spans[4].clone()).unwrap();
                    launch.enqueue(&stream).and_then(|()| stream.synchronize(&stream.deadline())).unwrap();
                    assert!(slice(&spans[3]) == slice(&spans[4]), "{fold:?}");
                };
                let fold = Fold::new(reduction, dtype, 3);
                compare(fold, &spans[..3]);
                if fold.two_sums().is_some() {
                    slice(&spans[0])[8..16].copy_from_slice(&f64::INFINITY.to_le_bytes());
                    compare(fold.of_two_sums(), &spans[..2]);
                }
            }
        }
    }
}
