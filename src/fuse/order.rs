//! Which task goes first among those that are ready.
//!
//! Layers run in the order in which the program recorded them, so each value is freed about when it would be
//! if every op ran at once. The terms of a long sum and the scatters into a buffer count as layers here.

use super::roles::{Role, Roles};
use super::tasks::{Task, TaskKind};
use crate::graph::{Call, Capture, Op};

/// A result that nothing waits for may wait to the end, or to the next recomputation, if its space is this small.
const MAX_IDLE_ELEMENTS: i64 = 1 << 18;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum TaskPriority {
    /// Others wait for it.
    Awaited,
    /// By waiting, it may find a kernel to join.
    Free,
    /// It starts to compute again what the forward pass has let go, so it waits until backward has come to it.
    Recomputation,
    /// It overwrites what others may have to read first.
    Assignment,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Priority {
    /// How many layers were recorded before it.
    pub epoch: usize,
    pub urgency: TaskPriority,
    rank: i64,
    pub is_twin: bool,
}

/// When a node counts as recorded. All twins of one recomputation come just before the first use of any.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment {
    time: u64,
    /// A twin's own time, and for any other node the highest.
    among_twins: u64,
}

pub fn moments(capture: &Capture) -> Vec<Moment> {
    let mut first_use = vec![u64::MAX; capture.nodes.len()];
    for (number, node) in capture.nodes.iter().enumerate().rev() {
        let time = if node.is_twin { first_use[number] } else { node.time };
        capture.inputs(number).for_each(|input| first_use[input] = first_use[input].min(time));
    }
    let mut moments = Vec::<Moment>::with_capacity(first_use.len());
    for (number, node) in capture.nodes.iter().enumerate() {
        let twins =
            capture.inputs(number).filter(|&input| capture.nodes[input].is_twin && !node.is_checkpoint);
        moments.push(match node.is_twin {
            true => {
                let time = twins.map(|input| moments[input].time).max().unwrap_or(first_use[number]);
                Moment { time, among_twins: node.time }
            }
            false => Moment { time: node.time, among_twins: u64::MAX },
        });
    }
    moments
}

/// For each task, with the urgency that it has in the graph.
pub fn priorities(
    roles: &Roles,
    tasks: &[Task],
    moments: &[Moment],
    urgency: impl Fn(usize) -> TaskPriority,
) -> Vec<Priority> {
    let nodes = roles.nodes;
    let is_layer = |node: usize| match &nodes[node].op {
        Op::Call(Call::Scatter { .. }) if nodes[node].inputs.len() > 3 => true,
        op => op.is_layer() || roles.is_term[node],
    };
    let mut layers: Vec<_> =
        (0..nodes.len()).filter(|&node| is_layer(node)).map(|node| moments[node]).collect();
    layers.sort_unstable();
    let epoch_at = |moment: Moment| layers.partition_point(|&layer| layer < moment);
    let starts_again = |node: usize| nodes[node].op == Op::Checkpoint { again: true };
    let mut recomputations: Vec<_> =
        (0..nodes.len()).filter(|&node| starts_again(node)).map(|node| epoch_at(moments[node])).collect();
    recomputations.sort_unstable();
    let priority = |(number, task): (usize, &Task)| {
        // Sums and parts of gradients are recorded long after their terms.
        let is_gathered = match nodes[task.node].op {
            Op::Concat { overwrites: true, .. } => true,
            Op::Reduce(..) | Op::Concat { .. } => task.level > 0 && !roles.is_term[task.node],
            _ => false,
        };
        let own = moments[task.node];
        let is_twin = own.among_twins < u64::MAX;
        let moment = match task.target().filter(|_| is_gathered) {
            // A twin may have parts in common with the forward pass, which would give it memory that early.
            Some(target) if is_twin => moments[target.value].max(Moment { among_twins: 0, ..own }),
            Some(target) => moments[target.value],
            None => own,
        };
        let epoch = epoch_at(moment);
        // Small work first, since a large kernel may take in what waits for it.
        let rank = match &task.job {
            _ if layers.is_empty() => 0,
            _ if is_layer(task.node) => i64::MAX,
            TaskKind::Fused(target) if task.cone.iter().any(|&node| roles.role[node] >= Role::Kept) => {
                target.to.shape.count()
            }
            // It frees nothing.
            TaskKind::Fused(_) if matches!(nodes[task.node].op, Op::Concat { .. }) => i64::MAX - 1,
            _ => 0,
        };
        let (epoch, urgency, rank) = match urgency(number) {
            _ if starts_again(task.node) => {
                (epoch, TaskPriority::Recomputation, own.time.try_into().unwrap_or(i64::MAX))
            }
            TaskPriority::Assignment => (layers.len(), TaskPriority::Assignment, 0),
            TaskPriority::Free if rank <= MAX_IDLE_ELEMENTS => {
                let next = recomputations.get(recomputations.partition_point(|&start| start < epoch));
                (next.copied().unwrap_or(layers.len()), TaskPriority::Free, 0)
            }
            urgency => (epoch, urgency, rank),
        };
        Priority { epoch, urgency, rank, is_twin }
    };
    tasks.iter().enumerate().map(priority).collect()
}
