//! The steps that evaluate a key.

use super::batch::batched;
use super::lower::{Obstacle, Store, lower};
use super::order::{Moment, moments};
use super::rewrite::rewritten;
use super::roles::{Role, Roles};
use super::schedule::{TaskGroup, schedule};
use super::tasks::{Task, TaskKind, tasks};
use super::{Instruction, Kernel, Operand, Output, Value, Work};
use crate::device::heap;
use crate::dtype::DType;
use crate::error;
use crate::graph::{Capture, Destination, GraphKey, Op};
use crate::shape::{Axes, Layout};

/// Pooled memory is aligned at least this well.
const FRESH_ALIGNMENT: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PlanBuffer {
    /// An input's memory, or new memory for that node.
    Node(usize),
    /// The memory that the root of this number is assigned to.
    Destination(usize),
}

impl PlanBuffer {
    pub fn node(&self) -> Option<usize> {
        if let &Self::Node(node) = self { Some(node) } else { None }
    }
}

#[derive(Debug)]
pub struct PlanStep {
    pub work: Work,
    /// The work's buffers are these, then `writes`.
    pub reads: Vec<PlanBuffer>,
    pub writes: Vec<PlanBuffer>,
    /// Nodes, in the order of the kernel's scalars.
    pub scalars: Vec<usize>,
    /// Lasting nodes whose value is whole after this step, and where.
    pub completes: Vec<(usize, PlanBuffer)>,
    /// Later steps overwrite parts of what it writes.
    pub(super) fills: bool,
}

#[derive(Debug)]
pub struct Plan {
    pub steps: Vec<PlanStep>,
    /// For each node, whether anything can still reach it after the evaluation.
    pub lasts: Vec<bool>,
    /// For each node, whether it lasts only as a brief root.
    pub(super) is_brief: Vec<bool>,
}

struct Planner<'a> {
    key: &'a GraphKey,
    moments: Vec<Moment>,
    roles: Roles<'a>,
    lasts: Vec<bool>,
    is_brief: Vec<bool>,
    /// The root number of each assignment that writes straight to its destination.
    in_place: Vec<Option<usize>>,
}

impl PlanStep {
    pub(super) fn new(
        work: Work,
        reads: Vec<PlanBuffer>,
        writes: Vec<PlanBuffer>,
        scalars: Vec<usize>,
    ) -> Self {
        Self { work, reads, writes, scalars, completes: Vec::new(), fills: false }
    }
}

/// A kernel that stores one value at `to`, the launch's last buffer.
fn single_store(instruction: Instruction, dtype: DType, to: &Layout, alignment: usize) -> Work {
    let buffer = usize::from(matches!(instruction, Instruction::Load(_)));
    let values = vec![Value { instruction, compute_type: dtype.compute_type(), varies: Axes::NONE }];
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
    fn destination(&self, node: usize) -> Option<&'a Destination> {
        self.key.roots[self.in_place[node]?].destination.as_deref()
    }

    fn buffer(&self, node: usize) -> PlanBuffer {
        self.in_place[node].map_or(PlanBuffer::Node(node), PlanBuffer::Destination)
    }

    fn alignment(&self, node: usize) -> usize {
        match self.key.nodes[node].op {
            Op::Input { alignment } => alignment,
            _ => self.destination(node).map_or(FRESH_ALIGNMENT, |destination| destination.alignment),
        }
    }

    /// A node lasts if it is held from outside, or by the recipe of a lasting node that gets no memory.
    fn find_lasting(&mut self) {
        self.lasts = (0..self.key.nodes.len()).map(|node| self.key.is_held(node)).collect();
        self.key.roots.iter().for_each(|root| self.lasts[root.node] |= !root.is_brief);
        for (number, node) in self.key.nodes.iter().enumerate().rev() {
            if self.lasts[number] && (self.roles.role[number] == Role::Inline || node.shape.count() == 0) {
                node.inputs.iter().for_each(|&input| self.lasts[input] = true);
            }
        }
        for root in &self.key.roots {
            self.is_brief[root.node] = !std::mem::replace(&mut self.lasts[root.node], true);
        }
    }

    /// One attempt. `None` if it found more that must be stored or staged, and has noted that.
    fn attempt(&mut self) -> error::Result<Option<Vec<PlanStep>>> {
        let nodes = self.roles.nodes;
        self.roles.measure();
        self.find_lasting();
        let tasks = tasks(&self.roles, |node| Some(self.destination(node)?.layout));
        let (mut unfinished, mut users) = (vec![0; nodes.len()], vec![0; nodes.len()]);
        tasks.iter().for_each(|task| unfinished[task.node] += 1);
        tasks.iter().flat_map(|task| &task.cone).for_each(|&node| users[node] += 1);
        let mut finished = vec![false; nodes.len()];
        let (mut steps, mut obstacles, mut kernels_computing) =
            (Vec::new(), Vec::new(), vec![0; nodes.len()]);
        for group in schedule(&self.roles, &tasks, &self.moments, |node| self.in_place[node].is_some()) {
            let members = || group.tasks.iter().map(|&number| &tasks[number]);
            members().flat_map(|task| &task.cone).for_each(|&node| users[node] -= 1);
            let mut step = match self.step(&tasks, &group, &finished, &users, &mut kernels_computing) {
                Ok(step) => step,
                Err(more) => {
                    obstacles.extend(more);
                    continue;
                }
            };
            step.fills |= members().any(|task| task.is_overwritten(nodes));
            for &Task { node, .. } in members() {
                unfinished[node] -= 1;
                finished[node] = unfinished[node] == 0;
                let is_complete = finished[node] && self.lasts[node];
                step.completes.extend(is_complete.then(|| (node, self.buffer(node))));
            }
            steps.push(step);
            heap::check()?;
        }
        for obstacle in &obstacles {
            match *obstacle {
                Obstacle::Unstored(node) => self.roles.raise(node, Role::Materialised),
                Obstacle::ReadAcrossRows(node) => self.roles.is_read_across_rows[node] = true,
            }
        }
        let again = !obstacles.is_empty()
            || self.roles.store_repeated(&kernels_computing)
            || self.stage_unsafe_assignments(&steps);
        Ok((!again).then_some(steps))
    }

    /// `later_users` counts, for each node, the tasks after `group` that may need it.
    fn step(
        &self,
        tasks: &[Task],
        group: &TaskGroup,
        finished: &[bool],
        later_users: &[u32],
        kernels_computing: &mut [u32],
    ) -> Result<PlanStep, Vec<Obstacle>> {
        let buffers = |nodes: &[usize]| nodes.iter().map(|&node| self.buffer(node)).collect();
        let mut stores = Vec::new();
        for &number in &group.tasks {
            let Task { node, ref job, .. } = tasks[number];
            match job {
                TaskKind::Call(work, operands) => {
                    let mut work = work.clone();
                    if let Work::Matmul(product) = &mut work {
                        product.alignments = [0, 1].map(|side| self.alignment(operands[side]));
                        product.allows_tf32 = self.key.allows_tf32;
                    }
                    if let Work::Convolution(convolution) = &mut work {
                        convolution.allows_tf32 = self.key.allows_tf32;
                    }
                    if let Work::Scatter(scatter) = &mut work {
                        scatter.alignment = self.alignment(operands[2]);
                    }
                    return Ok(PlanStep::new(work, buffers(operands), buffers(&[node]), Vec::new()));
                }
                TaskKind::Clear => {
                    let (dtype, layout) =
                        (self.roles.nodes[node].dtype, Layout::dense(self.roles.nodes[node].shape));
                    let work = single_store(Instruction::Scalar(0), dtype, &layout, FRESH_ALIGNMENT);
                    // Only scalar nodes have bits other than 0, so the node itself supplies the zero.
                    return Ok(PlanStep {
                        fills: true,
                        ..PlanStep::new(work, Vec::new(), buffers(&[node]), vec![node])
                    });
                }
                TaskKind::Fused(target) => {
                    let is_kept = group.keeps(tasks, number);
                    let is_written = !is_kept || later_users[node] > 0 || self.lasts[node];
                    stores.push(Store { target, node, alignment: self.alignment(node), is_kept, is_written });
                }
            }
        }
        // What an assignment was computed from may be gone, so it is read back even if that costs more.
        let worth_loading = |node: usize| {
            let must_load = self.roles.role[node] == Role::Kept || self.in_place[node].is_some();
            finished[node] && (must_load || !self.roles.is_expansion(node))
        };
        let lowered = lower(self.roles.nodes, &group.space, &stores, |node| {
            (self.roles.is_loaded(node) || worth_loading(node)).then(|| self.alignment(node))
        })?;
        lowered.computed.iter().for_each(|&node| kernels_computing[node] += 1);
        Ok(PlanStep::new(
            Work::Kernel(lowered.kernel),
            buffers(&lowered.reads),
            buffers(&lowered.writes),
            lowered.scalars,
        ))
    }

    /// Sends assignments through new memory where they would overwrite what is still to be read.
    fn stage_unsafe_assignments(&mut self, steps: &[PlanStep]) -> bool {
        let mut last_read = vec![None; self.key.nodes.len()];
        for (number, step) in steps.iter().enumerate() {
            step.reads.iter().filter_map(PlanBuffer::node).for_each(|node| last_read[node] = Some(number));
        }
        let mut any = false;
        for (number, step) in steps.iter().enumerate() {
            let Work::Kernel(kernel) = &step.work else { continue };
            for Output { to, .. } in &kernel.outputs {
                let PlanBuffer::Destination(root) = step.writes[to.buffer - step.reads.len()] else {
                    continue;
                };
                let node = self.key.roots[root].node;
                let is_safe = |&(alias, same_origin): &(usize, bool)| {
                    let is_alias = |from: &&Operand| step.reads[from.buffer] == PlanBuffer::Node(alias);
                    let mut loads = kernel.loads().filter(is_alias);
                    last_read[alias] <= Some(number)
                        && !kernel.gathers().any(|from| is_alias(&from))
                        && loads
                            .all(|load| same_origin && (load.offset, load.strides) == (to.offset, to.strides))
                };
                if !self.destination(node).is_none_or(|destination| destination.aliases.iter().all(is_safe)) {
                    self.in_place[node] = None;
                    any = true;
                }
            }
        }
        any
    }

    /// The copies that end staged assignments, once nothing reads the old values any more.
    fn staged_copies(&self) -> impl Iterator<Item = PlanStep> {
        self.key.roots.iter().enumerate().filter_map(|(number, root)| {
            let destination = root.destination.as_ref().filter(|_| self.in_place[root.node].is_none())?;
            let (dtype, strides) =
                (self.key.nodes[root.node].dtype, destination.layout.shape.dense_strides());
            let load = Instruction::Load(Operand {
                buffer: 0,
                dtype,
                offset: 0,
                strides,
                alignment: FRESH_ALIGNMENT,
            });
            let work = single_store(load, dtype, &destination.layout, destination.alignment);
            Some(PlanStep::new(
                work,
                vec![PlanBuffer::Node(root.node)],
                vec![PlanBuffer::Destination(number)],
                Vec::new(),
            ))
        })
    }
}

impl Plan {
    /// No root is empty.
    pub fn new(key: &GraphKey, capture: &Capture, is_for_gpu: bool) -> error::Result<Self> {
        let (nodes, count) = (rewritten(key, is_for_gpu), key.nodes.len());
        let roles = Roles::new(&nodes, key.roots.iter().map(|root| root.node));
        let mut planner = Planner {
            key,
            moments: moments(capture),
            roles,
            lasts: Vec::new(),
            is_brief: vec![false; count],
            in_place: vec![None; count],
        };
        for (number, root) in key.roots.iter().enumerate() {
            planner.in_place[root.node] = root.destination.as_ref().map(|_| number);
        }
        // Each failed attempt raises a role, ends a kernel or stages an assignment, and none is ever undone.
        let mut steps = std::iter::repeat_with(|| planner.attempt())
            .find_map(Result::transpose)
            .expect("an endless iterator")?;
        // Batching copies kernels, and where values lie is still to be planned.
        heap::check_room(steps.len() + count, 2 << 10)?;
        steps.extend(planner.staged_copies());
        let steps = if steps.len() > 1 { batched(key, steps) } else { steps };
        Ok(Self { steps, lasts: planner.lasts, is_brief: planner.is_brief })
    }
}
