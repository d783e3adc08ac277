//! Orders the tasks, and joins those over one iteration space into one kernel.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::order::{Moment, Priority, TaskPriority, priorities};
use super::roles::{Cone, Roles, union};
use super::tasks::{Target, Task};
use crate::shape::{Axes, Dims, common_refinement};

const MAX_OUTPUTS: usize = 16;
/// Each takes accumulators, and on a GPU shared memory.
pub const MAX_REDUCTIONS: usize = 6;
const MAX_ROW_REDUCTIONS: usize = 12;
/// No chip holds a longer row, and few such rows could not keep a device busy.
const LONGEST_ROW: i64 = 1 << 18;

/// Task numbers, the most urgent first.
type ReadyQueue = BTreeSet<(Priority, usize)>;

/// The tasks of one step.
#[derive(Clone)]
pub struct TaskGroup {
    pub tasks: Vec<usize>,
    /// The shape of each task's own space can be had from it by merging axes.
    pub space: Dims,
    /// One of the reductions whose results the kernel itself goes on with.
    row_model: Option<usize>,
    cone: Cone,
}

fn reduced_axes(target: &Target, space: &Dims) -> Option<Axes> {
    target.reduction.map(|_| target.within(space).strides.axes_where(|stride| stride == 0))
}

impl TaskGroup {
    /// Whether `task` is a reduction over the kernel's rows, whose result stays on the chip.
    pub fn keeps(&self, tasks: &[Task], task: usize) -> bool {
        let axes = |task: usize| reduced_axes(tasks[task].target()?, &self.space);
        self.row_model.is_some_and(|model| axes(model) == axes(task))
    }
}

/// The tasks that must end before others can start: those of one phase of a node.
#[derive(Default)]
struct Prerequisite {
    unfinished: usize,
    waiters: Vec<usize>,
}

struct Scheduler<'a> {
    roles: &'a Roles<'a>,
    tasks: &'a [Task],
    priorities: Vec<Priority>,
    gates: Vec<Prerequisite>,
    /// For each task, its own gate, and how many others it still waits for.
    gate_of: Vec<usize>,
    awaited: Vec<usize>,
    ready: ReadyQueue,
    /// The ready kernel tasks, by the number of elements in their space, and then by what they use.
    by_count: FxHashMap<i64, ReadyQueue>,
    by_use: FxHashMap<(i64, usize), ReadyQueue>,
    /// How many kernel tasks, ready or not, have each number of elements.
    peers: FxHashMap<i64, usize>,
}

impl<'a> Scheduler<'a> {
    fn new(
        roles: &'a Roles,
        tasks: &'a [Task],
        moments: &[Moment],
        is_assignment: impl Fn(usize) -> bool,
    ) -> Self {
        let (mut gates, mut gate_of) = (Vec::<Prerequisite>::new(), Vec::new());
        let (mut last_gate, mut awaited) = (vec![None; roles.nodes.len()], Vec::new());
        for (number, task) in tasks.iter().enumerate() {
            let previous = number.checked_sub(1).map(|previous| &tasks[previous]);
            if previous.is_none_or(|previous| (previous.node, previous.phase) != (task.node, task.phase)) {
                gates.push(Prerequisite::default());
            }
            let own = gates.len() - 1;
            let inputs = task.cone.iter().filter(|&&node| roles.is_loaded_at(node, task.level));
            let earlier_phase = (task.phase > 0).then(|| own - 1);
            let waits = inputs.filter_map(|&node| last_gate[node]).chain(earlier_phase);
            awaited.push(waits.map(|gate: usize| gates[gate].waiters.push(number)).count());
            gates[own].unfinished += 1;
            gate_of.push(own);
            last_gate[task.node] = Some(own);
        }
        let urgency = |task: usize| match tasks[task].node {
            _ if !gates[gate_of[task]].waiters.is_empty() => TaskPriority::Awaited,
            node if is_assignment(node) => TaskPriority::Assignment,
            _ => TaskPriority::Free,
        };
        let priorities = priorities(roles, tasks, moments, urgency);
        let (ready, by_count, by_use) = Default::default();
        let mut peers = FxHashMap::default();
        tasks
            .iter()
            .filter_map(Task::target)
            .for_each(|own| *peers.entry(own.to.shape.count()).or_default() += 1);
        Self { roles, tasks, priorities, gates, gate_of, awaited, ready, by_count, by_use, peers }
    }

    /// What two tasks gain by sharing a kernel: all but single numbers.
    fn uses(&self, task: usize) -> impl Iterator<Item = usize> + use<'a> {
        let (nodes, task) = (self.roles.nodes, &self.tasks[task]);
        task.cone.iter().copied().chain([task.node]).filter(move |&node| nodes[node].shape.count() > 1)
    }

    fn set_ready(&mut self, task: usize, is_ready: bool) {
        let entry = (self.priorities[task], task);
        let update =
            |queue: &mut ReadyQueue| if is_ready { queue.insert(entry) } else { queue.remove(&entry) };
        update(&mut self.ready);
        if let Some(count) = self.tasks[task].target().map(|target| target.to.shape.count()) {
            update(self.by_count.entry(count).or_default());
            self.uses(task).for_each(|node| _ = update(self.by_use.entry((count, node)).or_default()));
        }
    }

    fn alone(&self, task: usize) -> TaskGroup {
        let space = self.tasks[task].target().map_or(Dims::SCALAR, Target::space);
        TaskGroup { tasks: vec![task], space, row_model: None, cone: self.tasks[task].cone.clone() }
    }

    /// Both as one kernel, if that is within the limits.
    fn joined(&self, group: &TaskGroup, other: &TaskGroup) -> Option<TaskGroup> {
        let both = TaskGroup {
            space: common_refinement(&group.space, &other.space)?,
            tasks: [&group.tasks[..], &other.tasks].concat(),
            row_model: group.row_model,
            cone: union(group.cone.iter().chain(&other.cone).copied()),
        };
        let reduces = |&&task: &&usize| self.tasks[task].target().is_some_and(|own| own.reduction.is_some());
        let kept = both.tasks.iter().filter(|&&task| both.keeps(self.tasks, task)).count();
        let fits = both.tasks.len() - kept <= MAX_OUTPUTS
            && kept <= MAX_ROW_REDUCTIONS
            && both.tasks.iter().filter(reduces).count() - kept <= MAX_REDUCTIONS
            && self.roles.fits_a_kernel(&both.cone);
        fits.then_some(both)
    }

    /// An assignment does not join what others wait for, since they may still need what it overwrites.
    /// And no part of a recomputation comes early, which would give its result memory until it is due.
    fn may_follow(&self, first: usize, other: usize) -> bool {
        let (first, other) = (self.priorities[first], self.priorities[other]);
        (first.urgency, other.urgency) != (TaskPriority::Awaited, TaskPriority::Assignment)
            && other.urgency != TaskPriority::Recomputation
            && !(other.is_twin && other.epoch > first.epoch)
    }

    /// `group` with the tasks that wait for nothing but its rows, if `reduction` can be one of those.
    fn with_row_users(&self, mut group: TaskGroup, reduction: usize) -> TaskGroup {
        let Some(target) = self.tasks[reduction].target() else { return group };
        let Some(axes) = reduced_axes(target, &group.space) else { return group };
        let (earlier, members) = (group.row_model, group.tasks.len());
        group.row_model.get_or_insert(reduction);
        let is_short = axes.iter().map(|axis| group.space[axis]).product::<i64>() <= LONGEST_ROW;
        let waiters = if is_short { &self.gates[self.gate_of[reduction]].waiters[..] } else { &[] };
        for &waiter in waiters.iter().take(2 * MAX_OUTPUTS) {
            let is_supplied = |&&task: &&usize| {
                let node = self.tasks[task].node;
                self.tasks[waiter].cone.binary_search(&node).is_ok()
                    && !self.roles.is_read_across_rows[node]
                    && group.keeps(self.tasks, task)
            };
            let is_due = self.tasks[waiter].target().is_some()
                && !group.tasks.contains(&waiter)
                && group.tasks.iter().filter(is_supplied).count() == self.awaited[waiter];
            if let Some(larger) = is_due.then(|| self.joined(&group, &self.alone(waiter))).flatten() {
                group = larger;
            }
        }
        if group.tasks.len() == members {
            group.row_model = earlier;
        }
        group
    }

    /// `first` with the tasks that share its data or use its rows, apart from those that are `taken`.
    fn family(&self, first: usize, taken: &[usize]) -> TaskGroup {
        let mut group = self.alone(first);
        let Some(count) = self.tasks[first].target().map(|target| target.to.shape.count()) else {
            return group;
        };
        let (mut tried, mut next) = (BTreeSet::from_iter(taken.iter().copied().chain([first])), 0);
        while let Some(&member) = group.tasks.get(next) {
            let users = self.uses(member).filter_map(|node| self.by_use.get(&(count, node)));
            for &(_, other) in users.flat_map(|users| users.iter().take(2 * MAX_OUTPUTS)) {
                if self.may_follow(first, other) && tried.insert(other) {
                    group = self.joined(&group, &self.alone(other)).unwrap_or(group);
                }
            }
            group = self.with_row_users(group, member);
            next += 1;
        }
        group
    }

    fn next_group(&self, first: usize) -> TaskGroup {
        let mut group = self.family(first, &[]);
        // A few strangers save a launch each. Many are better off as a batch, and rows need their registers.
        let count = self.tasks[first].target().map(|_| group.space.count());
        let count = count.filter(|count| self.peers[count] <= MAX_OUTPUTS && group.row_model.is_none());
        let strangers = count.map(|count| &self.by_count[&count]);
        for &(priority, other) in strangers.into_iter().flatten() {
            if priority.epoch <= self.priorities[first].epoch
                && self.may_follow(first, other)
                && !group.tasks.contains(&other)
            {
                let family =
                    Some(self.family(other, &group.tasks)).filter(|family| family.row_model.is_none());
                group = family.and_then(|family| self.joined(&group, &family)).unwrap_or(group);
            }
        }
        group
    }

    fn finish(&mut self, group: &TaskGroup) {
        for &member in &group.tasks {
            let gate = &mut self.gates[self.gate_of[member]];
            gate.unfinished -= 1;
            for waiter in if gate.unfinished == 0 { std::mem::take(&mut gate.waiters) } else { Vec::new() } {
                self.awaited[waiter] -= 1;
                if self.awaited[waiter] == 0 {
                    self.set_ready(waiter, true);
                }
            }
        }
        group.tasks.iter().for_each(|&member| self.set_ready(member, false));
    }
}

/// The groups, in the order in which they run. `tasks` are in the order of their nodes and phases.
pub fn schedule(
    roles: &Roles,
    tasks: &[Task],
    moments: &[Moment],
    is_assignment: impl Fn(usize) -> bool,
) -> Vec<TaskGroup> {
    let mut scheduler = Scheduler::new(roles, tasks, moments, is_assignment);
    for task in 0..tasks.len() {
        if scheduler.awaited[task] == 0 {
            scheduler.set_ready(task, true);
        }
    }
    let mut groups = Vec::new();
    while let Some(&(_, first)) = scheduler.ready.first() {
        let group = scheduler.next_group(first);
        scheduler.finish(&group);
        groups.push(group);
    }
    groups
}
