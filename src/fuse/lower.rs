//! Writes the kernel for a group of targets: views and broadcasts become strides of its loads.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::tasks::Target;
use super::{Instruction, Kernel, Operand, Output, Value};
use crate::dtype::{DType, Lane};
use crate::graph::{Item, Op, Primitive};
use crate::shape::{Axes, Dims, Layout};

/// An item that more views than this look at, as in a chain of stencils, is cheaper stored.
const MOST_WINDOWS: usize = 4;

/// A target, with the item that it fills and the alignment of that item's memory.
pub struct Store<'a> {
    pub target: &'a Target,
    pub item: usize,
    pub alignment: usize,
}

pub struct Lowered {
    /// Its buffers are `reads`, then `writes`.
    pub kernel: Kernel,
    pub reads: Vec<usize>,
    pub writes: Vec<usize>,
    pub scalars: Vec<usize>,
    pub computed: Vec<usize>,
}

/// One way in which the kernel sees an item.
struct Demand {
    /// From the iteration space to the item's row-major numbers.
    window: Layout,
    loaded: bool,
    /// The item below the nearest view, whose storing would make `window` a plain load.
    below_view: Option<usize>,
    /// The demand on each input.
    inputs: SmallVec<[usize; 3]>,
    value: usize,
}

#[derive(Default)]
struct Builder {
    values: Vec<Value>,
    known: FxHashMap<Instruction, SmallVec<[usize; 1]>>,
}

impl Builder {
    fn add(&mut self, instruction: Instruction, lane: Lane) -> usize {
        let same = self.known.entry(instruction.clone()).or_default();
        if let Some(&number) = same.iter().find(|&&number| self.values[number].lane == lane) {
            return number;
        }
        same.push(self.values.len());
        self.values.push(Value { instruction, lane, varies: Axes::NONE });
        self.values.len() - 1
    }

    /// Masks stay in the lane of their comparison until another is asked for.
    fn in_lane(&mut self, value: usize, lane: Lane) -> usize {
        if self.values[value].lane == lane { value } else { self.add(Instruction::Convert(value), lane) }
    }

    fn narrowed(&mut self, value: usize, dtype: DType) -> usize {
        let exact = dtype == DType::Bool || dtype == dtype.lane().dtype();
        if exact { value } else { self.add(Instruction::Narrow(dtype, value), dtype.lane()) }
    }

    fn compute(&mut self, items: &[Item], item: &Item, inputs: &[usize]) -> usize {
        let source = items[item.inputs[item.inputs.len() - 1]].dtype;
        match item.op {
            Op::Apply(primitive) => {
                let mut operands = [0; 3];
                operands
                    .iter_mut()
                    .zip(inputs)
                    .for_each(|(operand, &input)| *operand = self.in_lane(input, source.lane()));
                let result = self.add(Instruction::Apply(primitive, operands), source.lane());
                let only_picks = matches!(
                    primitive,
                    Primitive::Neg
                        | Primitive::Abs
                        | Primitive::Relu
                        | Primitive::Where
                        | Primitive::Maximum
                        | Primitive::Minimum
                );
                if only_picks && item.dtype.is_float() { result } else { self.narrowed(result, item.dtype) }
            }
            Op::Cast if source != item.dtype => {
                let converted = self.in_lane(inputs[0], item.dtype.lane());
                self.narrowed(converted, item.dtype)
            }
            _ => inputs[0],
        }
    }
}

fn position_in(list: &mut Vec<usize>, item: usize) -> usize {
    list.iter().position(|&other| other == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

/// `layout` over the axes of its shape that are longer than 1.
fn squeezed(layout: &Layout) -> Layout {
    layout.without(layout.shape.axes_where(|size| size == 1))
}

/// The kernel, or the items that must be stored before one can be written.
/// `loaded` gives the alignment of each item that is read from memory.
pub fn lower(
    items: &[Item],
    stores: &[Store],
    loaded: impl Fn(usize) -> Option<usize>,
) -> Result<Lowered, Vec<usize>> {
    let mut demands: BTreeMap<usize, Vec<Demand>> = BTreeMap::new();
    let demand = |demands: &mut BTreeMap<usize, Vec<Demand>>,
                  item: usize,
                  window: Layout,
                  loaded: bool,
                  below_view| {
        let known = demands.entry(item).or_default();
        known.iter().position(|other| other.window == window && other.loaded == loaded).unwrap_or_else(|| {
            known.push(Demand { window, loaded, below_view, inputs: SmallVec::new(), value: 0 });
            known.len() - 1
        })
    };
    let root = |store: &Store| {
        let value = store.target.value;
        demand(
            &mut demands,
            value,
            squeezed(&Layout::dense(items[value].shape)),
            value != store.item && loaded(value).is_some(),
            None,
        )
    };
    let roots: Vec<_> = stores.iter().map(root).collect();

    let (mut settled, mut to_store) = (BTreeMap::new(), Vec::new());
    while let Some((number, mut seen)) = demands.pop_last() {
        let item = &items[number];
        if seen.len() > MOST_WINDOWS && matches!(item.op, Op::Apply(_)) && loaded(number).is_none() {
            to_store.push(number);
            continue;
        }
        for seen in seen.iter_mut().filter(|seen| !seen.loaded) {
            for &input in &item.inputs {
                let (layout, below_view) = match item.op {
                    Op::View(ref layout) => (**layout, Some(input)),
                    _ => (Layout::dense(items[input].shape).broadcast_to(&item.shape), seen.below_view),
                };
                match layout.through(&seen.window) {
                    Some(window) => seen.inputs.push(demand(
                        &mut demands,
                        input,
                        window,
                        loaded(input).is_some(),
                        below_view,
                    )),
                    None => to_store.push(
                        seen.below_view.expect("only a view makes a window that strides cannot follow"),
                    ),
                }
            }
        }
        settled.insert(number, seen);
    }
    if !to_store.is_empty() {
        return Err(to_store);
    }

    let mut builder = Builder::default();
    let (mut reads, mut writes, mut scalars, mut computed) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let mut done: FxHashMap<usize, Vec<Demand>> = FxHashMap::default();
    for (number, mut seen) in settled {
        let item = &items[number];
        for Demand { window: Layout { offset, strides, .. }, loaded: is_loaded, inputs, value, .. } in
            &mut seen
        {
            let (offset, strides, dtype) = (*offset, *strides, item.dtype);
            *value = match (loaded(number).filter(|_| *is_loaded), &item.op) {
                (Some(alignment), _) => {
                    let buffer = position_in(&mut reads, number);
                    builder.add(
                        Instruction::Load(Operand { buffer, dtype, offset, strides, alignment }),
                        dtype.lane(),
                    )
                }
                (None, Op::Scalar(_)) => {
                    builder.add(Instruction::Scalar(position_in(&mut scalars, number)), dtype.lane())
                }
                (None, Op::Index) => builder.add(Instruction::Index { offset, strides }, Lane::I64),
                (None, _) => {
                    position_in(&mut computed, number);
                    let inputs: SmallVec<[_; 3]> =
                        item.inputs.iter().zip(&*inputs).map(|(input, &at)| done[input][at].value).collect();
                    builder.compute(items, item, &inputs)
                }
            };
        }
        done.insert(number, seen);
    }

    let output = |(store, root): (&Store, usize)| {
        let (dtype, Layout { offset, strides, .. }) = (items[store.item].dtype, squeezed(&store.target.to));
        let value = builder.in_lane(done[&store.target.value][root].value, dtype.lane());
        let value = match builder.values[value].instruction {
            Instruction::Narrow(narrow, wide) if narrow == dtype && store.target.reduction.is_none() => wide,
            _ => value,
        };
        let buffer = reads.len() + position_in(&mut writes, store.item);
        Output {
            value,
            to: Operand { buffer, dtype, offset, strides, alignment: store.alignment },
            reduction: store.target.reduction,
        }
    };
    let outputs = stores.iter().zip(roots).map(output).collect();
    let shape: Dims = stores[0].target.space();
    Ok(Lowered {
        kernel: Kernel { shape, values: builder.values, outputs }.tidied(),
        reads,
        writes,
        scalars,
        computed,
    })
}
