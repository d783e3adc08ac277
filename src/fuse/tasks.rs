//! What it takes to fill each stored item: kernel outputs, or a call that no kernel can absorb.

use super::roles::{Cone, Role, Roles, union};
use super::{Matmul, RowMix, Work};
use crate::dtype::DType;
use crate::graph::{Item, Op, Reduction};
use crate::shape::{Dims, Layout};

/// One output of a fused kernel.
pub struct Target {
    /// The item that is computed. Its shape is the iteration space.
    pub value: usize,
    /// Where each element of that space goes in the task's item.
    pub to: Layout,
    pub reduction: Option<Reduction>,
}

pub enum Job {
    Fused(Target),
    Opaque(Work, [usize; 2]),
}

pub struct Task {
    /// The item that it fills, alone or with other tasks.
    pub item: usize,
    pub job: Job,
    pub cone: Cone,
}

impl Target {
    /// Without the axes of size 1, which would keep equal spaces apart.
    pub fn space(&self) -> Dims {
        self.to.shape.without(self.to.shape.axes_where(|size| size == 1))
    }
}

/// Whether BLAS can take the last two axes as a matrix.
fn is_matrix(layout: &Layout) -> bool {
    let ([.., rows, columns], [.., row_step, column_step]) = (&layout.shape[..], &layout.strides[..]) else {
        return false;
    };
    let lines = |count: i64, step: i64, length: i64, along: i64| {
        (length == 1 || along == 1) && (count == 1 || step >= length)
    };
    layout.strides.iter().all(|&stride| stride >= 0)
        && (lines(*rows, *row_step, *columns, *column_step)
            || lines(*columns, *column_step, *rows, *row_step))
}

/// The stored item from which an opaque op reads `input`, and how it lies there.
pub fn opaque_operand(items: &[Item], reader: &Op, input: usize) -> (usize, Layout) {
    let readable = |layout: &Layout| {
        if *reader == Op::Matmul { is_matrix(layout) } else { layout.is_dense() && layout.offset == 0 }
    };
    match &items[input].op {
        Op::View(layout) if readable(layout) => (items[input].inputs[0], **layout),
        _ => (input, Layout::dense(items[input].shape)),
    }
}

fn opaque_job(items: &[Item], item: &Item) -> Job {
    let [(first, left), (second, right)] =
        [0, 1].map(|side| opaque_operand(items, &item.op, item.inputs[side]));
    let (dtype, rank) = (item.dtype, item.shape.len());
    let work = if item.op == Op::Matmul {
        let (m, n, k) = (item.shape[rank - 2], item.shape[rank - 1], left.shape[rank - 1]);
        let batch = item.shape[..rank - 2].iter().copied().collect();
        Work::Matmul(Box::new(Matmul { dtype, batch, m, n, k, sides: [left, right].map(matrix_side) }))
    } else {
        Work::MixRows(RowMix { dtype, rows: item.shape[0], width: item.shape.count() / item.shape[0] })
    };
    Job::Opaque(work, [first, second])
}

/// Gives an axis of size 1, whose stride says nothing, the one that BLAS expects.
fn matrix_side(Layout { shape, mut strides, offset }: Layout) -> (i64, Dims) {
    let (row, column) = (shape.len() - 2, shape.len() - 1);
    for (axis, other) in [(column, row), (row, column)].into_iter().filter(|&(axis, _)| shape[axis] == 1) {
        strides[axis] = if shape[other] > 1 && strides[other] == 1 { shape[other] } else { 1 };
    }
    (offset, strides)
}

/// Moves a store to before any transposes, reshapes and final rounding, so that it can share a
/// kernel with the other values of that space.
fn peeled(roles: &Roles, item: usize, dtype: DType, mut value: usize, mut to: Layout) -> Target {
    while value == item || !roles.is_loaded(value) {
        let current = &roles.items[value];
        let Some((&input, source)) = current.inputs.first().map(|input| (input, &roles.items[*input])) else {
            break;
        };
        let through = match &current.op {
            Op::Cast if current.dtype == dtype && source.dtype.lane() == dtype.lane() => Some(to),
            Op::View(view) if view.shape.count() == source.shape.count() && !roles.is_loaded(input) => {
                let mut order: Dims = (0..view.shape.len() as i64).collect();
                order.sort_by_key(|&axis| -view.strides[axis as usize]);
                view.permute(&order).is_dense().then(|| to.permute(&order).reshape(&source.shape)).flatten()
            }
            _ => None,
        };
        let Some(through) = through else { break };
        (value, to) = (input, through);
    }
    Target { value, to, reduction: None }
}

fn reduction_target(items: &[Item], item: &Item) -> Option<Target> {
    let Op::Reduce(reduction, axes) = item.op else { return None };
    let space = items[item.inputs[0]].shape;
    let to = Layout::dense(space.replaced(axes, 1)).broadcast_to(&space);
    Some(Target { value: item.inputs[0], to, reduction: Some(reduction) })
}

/// The tasks in the items' order. `in_place` gives the layout of an item that goes to a destination.
pub fn tasks(roles: &Roles, is_root: &[bool], in_place: impl Fn(usize) -> Option<Layout>) -> Vec<Task> {
    let items = roles.items;
    let mut uses = vec![0; items.len()];
    items.iter().flat_map(|item| &item.inputs).for_each(|&input| uses[input] += 1);
    let mut absorbed = vec![false; items.len()];
    let mut tasks = Vec::new();
    for (number, item) in items.iter().enumerate().rev() {
        if matches!(roles.role[number], Role::Inline | Role::Given)
            || absorbed[number]
            || item.shape.count() == 0
        {
            continue;
        }
        // A sum that is only rounded to a half type is written in that type at once.
        let rounded = item.inputs.first().copied().filter(|&sum| {
            let alone = uses[sum] == 1 && !is_root[sum] && uses[number] == 0 && in_place(number).is_none();
            item.op == Op::Cast
                && alone
                && items[sum].dtype.lane() == item.dtype.lane()
                && matches!(items[sum].op, Op::Reduce(..))
        });
        rounded.into_iter().for_each(|sum| absorbed[sum] = true);
        let store = |value, to| Job::Fused(peeled(roles, number, item.dtype, value, to));
        let jobs = match (&item.op, reduction_target(items, rounded.map_or(item, |sum| &items[sum]))) {
            (_, Some(target)) => vec![Job::Fused(target)],
            (Op::Matmul | Op::MixRows, _) => vec![opaque_job(items, item)],
            (Op::Assemble { parts, .. }, _) => {
                item.inputs.iter().zip(parts.iter()).map(|(&part, &to)| store(part, to)).collect()
            }
            _ => vec![store(number, in_place(number).unwrap_or(Layout::dense(item.shape)))],
        };
        tasks.extend(jobs.into_iter().rev().map(|job| {
            let cone = match &job {
                Job::Fused(target) => {
                    union(roles.reach(target.value, target.value == number).filter(|&other| other != number))
                }
                Job::Opaque(_, operands) => union(operands.iter().copied()),
            };
            Task { item: number, job, cone }
        }));
    }
    tasks.reverse();
    tasks
}
