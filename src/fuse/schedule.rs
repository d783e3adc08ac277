//! Orders the tasks, and joins those over one iteration space into one kernel.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::roles::{Role, Roles, union};
use super::tasks::{Job, Task};
use crate::shape::Dims;

const MOST_OUTPUTS: usize = 16;
/// Each takes accumulators, and on a GPU shared memory.
pub const MOST_REDUCTIONS: usize = 6;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    /// Others wait for it.
    Awaited,
    /// By waiting, it may find a kernel to join.
    Free,
    /// It overwrites what others may have to read first.
    Assignment,
}

fn space(task: &Task) -> Option<Dims> {
    if let Job::Fused(target) = &task.job { Some(target.space()) } else { None }
}

fn reduces(task: &Task) -> bool {
    matches!(&task.job, Job::Fused(target) if target.reduction.is_some())
}

#[derive(Default)]
struct Ready {
    all: BTreeSet<(Urgency, usize)>,
    by_space: FxHashMap<Option<Dims>, BTreeSet<(Urgency, usize)>>,
}

/// Groups of task numbers, in the order in which they run.
pub fn schedule(roles: &Roles, tasks: &[Task], is_assignment: impl Fn(usize) -> bool) -> Vec<Vec<usize>> {
    let mut unfinished = vec![0; roles.items.len()];
    tasks.iter().for_each(|task| unfinished[task.item] += 1);
    let mut waiters = vec![Vec::new(); roles.items.len()];
    let mut awaited = vec![0; tasks.len()];
    for (number, task) in tasks.iter().enumerate() {
        for &barrier in
            task.cone.iter().filter(|&&item| roles.role[item] == Role::Barrier && unfinished[item] > 0)
        {
            waiters[barrier].push(number);
            awaited[number] += 1;
        }
    }
    let entry = |number: usize| match tasks[number].item {
        item if !waiters[item].is_empty() => (Urgency::Awaited, number),
        item if is_assignment(item) => (Urgency::Assignment, number),
        _ => (Urgency::Free, number),
    };
    let admit = |ready: &mut Ready, number: usize| {
        ready.all.insert(entry(number));
        ready.by_space.entry(space(&tasks[number])).or_default().insert(entry(number));
    };
    let mut ready = Ready::default();
    (0..tasks.len()).filter(|&number| awaited[number] == 0).for_each(|number| admit(&mut ready, number));

    let mut groups = Vec::new();
    while let Some(&(urgency, first)) = ready.all.first() {
        let neighbours = ready.by_space.get_mut(&space(&tasks[first])).expect("it was admitted");
        let (mut group, mut cone) = (vec![first], tasks[first].cone.clone());
        let candidates =
            neighbours.iter().skip(1).take(if space(&tasks[first]).is_some() { 2 * MOST_OUTPUTS } else { 0 });
        for &(_, other) in
            candidates.filter(|&&(other, _)| urgency != Urgency::Awaited || other != Urgency::Assignment)
        {
            let joined = union(cone.iter().chain(&tasks[other].cone).copied());
            let reductions = group.iter().chain([&other]).filter(|&&member| reduces(&tasks[member])).count();
            if group.len() < MOST_OUTPUTS && reductions <= MOST_REDUCTIONS && roles.fits_a_kernel(&joined) {
                group.push(other);
                cone = joined;
            }
        }
        for &member in &group {
            neighbours.remove(&entry(member));
            ready.all.remove(&entry(member));
        }
        for item in group.iter().map(|&member| tasks[member].item) {
            unfinished[item] -= 1;
            for &waiter in waiters[item].iter().filter(|_| unfinished[item] == 0) {
                awaited[waiter] -= 1;
                if awaited[waiter] == 0 {
                    admit(&mut ready, waiter);
                }
            }
        }
        groups.push(group);
    }
    groups
}
