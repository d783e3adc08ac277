//! The steps that evaluate a sketch.

use std::fmt;

use super::lower::{Store, lower};
use super::roles::{Role, Roles};
use super::schedule::schedule;
use super::tasks::{Job, Task, tasks};
use super::{Instruction, Kernel, Matmul, Operand, Output, RowMix, Value};
use crate::dtype::DType;
use crate::graph::{Destination, Op, Sketch};
use crate::shape::{Axes, Layout};

/// Pooled memory is aligned at least this well.
const FRESH_ALIGNMENT: usize = 16;

#[derive(Clone, Debug)]
pub enum Work {
    Kernel(Kernel),
    Matmul(Box<Matmul>),
    MixRows(RowMix),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    /// An input's memory, or new memory for that item.
    Item(usize),
    /// The memory that the root of this number is assigned to.
    Destination(usize),
}

#[derive(Debug)]
pub struct Step {
    pub work: Work,
    /// The work's buffers are these, then `writes`.
    pub reads: Vec<Buffer>,
    pub writes: Vec<Buffer>,
    /// Items, in the order of the kernel's scalars.
    pub scalars: Vec<usize>,
    /// Items whose value is whole after this step, and where.
    pub completes: Vec<(usize, Buffer)>,
    /// Items whose memory no later step needs.
    pub releases: Vec<usize>,
}

#[derive(Debug)]
pub struct Plan {
    pub steps: Vec<Step>,
}

struct Planner<'a> {
    sketch: &'a Sketch,
    roles: Roles<'a>,
    is_root: Vec<bool>,
    /// The root number of each assignment that writes straight to its destination.
    in_place: Vec<Option<usize>>,
}

impl Step {
    fn new(work: Work, reads: Vec<Buffer>, writes: Vec<Buffer>, scalars: Vec<usize>) -> Self {
        Self { work, reads, writes, scalars, completes: Vec::new(), releases: Vec::new() }
    }
}

/// A kernel that stores one value at `to`, the launch's last buffer.
fn single_store(instruction: Instruction, dtype: DType, to: &Layout, alignment: usize) -> Work {
    let buffer = usize::from(matches!(instruction, Instruction::Load(_)));
    let values = vec![Value { instruction, lane: dtype.lane(), varies: Axes::NONE }];
    let to_operand = Operand { buffer, dtype, offset: to.offset, strides: to.strides, alignment };
    Work::Kernel(
        Kernel {
            shape: to.shape,
            values,
            outputs: vec![Output { value: 0, to: to_operand, reduction: None }],
        }
        .tidied(),
    )
}

impl<'a> Planner<'a> {
    fn destination(&self, item: usize) -> Option<&'a Destination> {
        self.sketch.roots[self.in_place[item]?].destination.as_deref()
    }

    fn buffer(&self, item: usize) -> Buffer {
        self.in_place[item].map_or(Buffer::Item(item), Buffer::Destination)
    }

    fn alignment(&self, item: usize) -> usize {
        match self.sketch.items[item].op {
            Op::Input { alignment } => alignment,
            _ => self.destination(item).map_or(FRESH_ALIGNMENT, |destination| destination.alignment),
        }
    }

    /// One attempt. `None` if it found more that must be stored or staged, and has noted that.
    fn attempt(&mut self) -> Option<Vec<Step>> {
        let items = &self.sketch.items[..];
        self.roles.measure();
        let tasks = tasks(&self.roles, &self.is_root, |item| Some(self.destination(item)?.layout));
        let mut unfinished = vec![0; items.len()];
        tasks.iter().for_each(|task| unfinished[task.item] += 1);
        let (mut begun, mut finished) = (vec![false; items.len()], vec![false; items.len()]);
        let (mut steps, mut to_store, mut kernels_computing) = (Vec::new(), Vec::new(), vec![0; items.len()]);
        for group in schedule(&self.roles, &tasks, |item| self.in_place[item].is_some()) {
            let group: Vec<&Task> = group.into_iter().map(|number| &tasks[number]).collect();
            for &&Task { item, .. } in &group {
                if !std::mem::replace(&mut begun[item], true)
                    && matches!(items[item].op, Op::Assemble { gaps: true, .. })
                {
                    let zeros = Instruction::Scalar(0);
                    let work = single_store(
                        zeros,
                        items[item].dtype,
                        &Layout::dense(items[item].shape),
                        FRESH_ALIGNMENT,
                    );
                    // Only scalar items have bits other than 0, so the item itself supplies the zero.
                    steps.push(Step::new(work, Vec::new(), vec![Buffer::Item(item)], vec![item]));
                }
            }
            let mut step = match self.step(&group, &finished, &mut kernels_computing) {
                Ok(step) => step,
                Err(more) => {
                    to_store.extend(more);
                    continue;
                }
            };
            for &&Task { item, .. } in &group {
                unfinished[item] -= 1;
                finished[item] = unfinished[item] == 0;
                step.completes.extend(finished[item].then(|| (item, self.buffer(item))));
            }
            steps.push(step);
        }
        to_store.iter().for_each(|&item| self.roles.raise(item, Role::Barrier));
        let again = !to_store.is_empty()
            || self.roles.store_repeated(&kernels_computing)
            || self.stage_unsafe_assignments(&steps);
        (!again).then_some(steps)
    }

    fn step(
        &self,
        group: &[&Task],
        finished: &[bool],
        kernels_computing: &mut [u32],
    ) -> Result<Step, Vec<usize>> {
        let buffers = |items: &[usize]| items.iter().map(|&item| self.buffer(item)).collect();
        let mut stores = Vec::new();
        for &&Task { item, ref job, .. } in group {
            match job {
                Job::Opaque(work, operands) => {
                    return Ok(Step::new(work.clone(), buffers(operands), buffers(&[item]), Vec::new()));
                }
                Job::Fused(target) => stores.push(Store { target, item, alignment: self.alignment(item) }),
            }
        }
        // What an assignment was computed from may be gone, so it is read back even if that costs more.
        let worth_loading =
            |item: usize| finished[item] && (!self.roles.is_expansion(item) || self.in_place[item].is_some());
        let lowered = lower(&self.sketch.items, &stores, |item| {
            (self.roles.is_loaded(item) || worth_loading(item)).then(|| self.alignment(item))
        })?;
        lowered.computed.iter().for_each(|&item| kernels_computing[item] += 1);
        Ok(Step::new(
            Work::Kernel(lowered.kernel),
            buffers(&lowered.reads),
            buffers(&lowered.writes),
            lowered.scalars,
        ))
    }

    /// Sends assignments through new memory where they would overwrite what is still to be read.
    fn stage_unsafe_assignments(&mut self, steps: &[Step]) -> bool {
        let mut last_read = vec![None; self.sketch.items.len()];
        for (number, step) in steps.iter().enumerate() {
            step.reads.iter().for_each(|read| {
                if let &Buffer::Item(item) = read {
                    last_read[item] = Some(number)
                }
            });
        }
        let mut any = false;
        for (number, step) in steps.iter().enumerate() {
            let Work::Kernel(kernel) = &step.work else { continue };
            for Output { to, .. } in &kernel.outputs {
                let Buffer::Destination(root) = step.writes[to.buffer - step.reads.len()] else { continue };
                let item = self.sketch.roots[root].item;
                let is_safe = |&(alias, same_origin): &(usize, bool)| {
                    let mut loads =
                        kernel.loads().filter(|load| step.reads[load.buffer] == Buffer::Item(alias));
                    last_read[alias] <= Some(number)
                        && loads
                            .all(|load| same_origin && (load.offset, load.strides) == (to.offset, to.strides))
                };
                if !self.destination(item).is_none_or(|destination| destination.aliases.iter().all(is_safe)) {
                    self.in_place[item] = None;
                    any = true;
                }
            }
        }
        any
    }

    /// The copies that end staged assignments, once nothing reads the old values any more.
    fn staged_copies(&self) -> impl Iterator<Item = Step> {
        self.sketch.roots.iter().enumerate().filter_map(|(number, root)| {
            let destination = root.destination.as_ref().filter(|_| self.in_place[root.item].is_none())?;
            let (dtype, strides) =
                (self.sketch.items[root.item].dtype, destination.layout.shape.dense_strides());
            let load = Instruction::Load(Operand {
                buffer: 0,
                dtype,
                offset: 0,
                strides,
                alignment: FRESH_ALIGNMENT,
            });
            let work = single_store(load, dtype, &destination.layout, destination.alignment);
            Some(Step::new(
                work,
                vec![Buffer::Item(root.item)],
                vec![Buffer::Destination(number)],
                Vec::new(),
            ))
        })
    }
}

impl Plan {
    /// No root is empty.
    pub fn new(sketch: &Sketch) -> Self {
        let count = sketch.items.len();
        let mut planner = Planner {
            sketch,
            roles: Roles::new(sketch),
            is_root: vec![false; count],
            in_place: vec![None; count],
        };
        for (number, root) in sketch.roots.iter().enumerate() {
            planner.is_root[root.item] = true;
            planner.in_place[root.item] = root.destination.as_ref().map(|_| number);
        }
        // Each failed attempt raises a role or stages an assignment, and neither is ever undone.
        let mut steps =
            std::iter::repeat_with(|| planner.attempt()).flatten().next().expect("an endless iterator");
        steps.extend(planner.staged_copies());
        let mut needed_later = vec![false; count];
        for Step { reads, writes, releases, .. } in steps.iter_mut().rev() {
            for buffer in reads.iter().chain(&*writes) {
                if let &Buffer::Item(item) = buffer
                    && !std::mem::replace(&mut needed_later[item], true)
                {
                    releases.push(item);
                }
            }
        }
        Self { steps }
    }
}

impl fmt::Display for Work {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Matmul(product) => {
                let Matmul { dtype, batch, m, n, k, .. } = **product;
                write!(out, "matmul in {dtype}: {batch} x [{m},{k}] @ [{k},{n}]")
            }
            Self::MixRows(RowMix { dtype, rows, width }) => {
                write!(out, "rows by index: [{rows},{width}] of {dtype}")
            }
            Self::Kernel(kernel) => {
                let read: u64 = kernel.loads().map(|load| load.bytes(&kernel.shape)).sum();
                let written: u64 = kernel.outputs.iter().map(|output| output.to.bytes(&kernel.shape)).sum();
                write!(
                    out,
                    "kernel over {}: {} values, reads {read} bytes, writes {written} bytes",
                    kernel.shape,
                    kernel.values.len()
                )?;
                kernel.outputs.iter().try_for_each(|output| match output.reduction {
                    Some(reduction) => write!(
                        out,
                        "; {reduction:?} over {:?}",
                        kernel.reduced_axes(output).iter().collect::<Vec<_>>()
                    ),
                    None => write!(out, "; store"),
                })
            }
        }
    }
}
