//! Frees a graph without recursion, which a long chain would turn into a stack overflow, and without a large
//! allocation, since freeing is the cure for a full heap.

use std::collections::VecDeque;

use smallvec::{Array, SmallVec};

/// Depth first, a running sum would leave a term waiting at every level. So at this depth, those go first.
const DEPTH: usize = 64;

/// `open` drops an owner, and gives what that alone was holding.
#[inline]
pub fn dismantle<A: Array>(mut owners: SmallVec<A>, open: impl Fn(A::Item) -> Option<SmallVec<A>>) {
    let (mut waiting, mut later) = (SmallVec::<[_; 8]>::new(), VecDeque::new());
    loop {
        while let Some(owner) = owners.pop() {
            let Some(inner) = open(owner) else { continue };
            let siblings = std::mem::replace(&mut owners, inner);
            if !siblings.is_empty() {
                waiting.push(siblings);
            }
            if waiting.len() == DEPTH {
                later.extend(waiting.drain(..).chain([std::mem::take(&mut owners)]));
            }
        }
        let Some(next) = waiting.pop().or_else(|| later.pop_front()) else { return };
        owners = next;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use smallvec::smallvec;

    use super::*;

    /// How many are opened, and the most that wait at once, in a tree that `inputs` makes up as it goes.
    fn work<T>(root: T, inputs: impl Fn(T) -> Vec<T>) -> (usize, usize) {
        let (opened, found, most) = (Cell::new(0), Cell::new(1), Cell::new(0));
        dismantle::<[T; 2]>(smallvec![root], |owner| {
            let inner = inputs(owner);
            opened.set(opened.get() + 1);
            found.set(found.get() + inner.len());
            most.set(most.get().max(found.get() - opened.get()));
            Some(inner.into())
        });
        (opened.get(), most.get())
    }

    #[test]
    fn few_wait_in_a_running_sum_wherever_the_total_is_among_the_operands() {
        for place in 0..3 {
            let (opened, most) = work(100_000, |steps: usize| match steps {
                0 => Vec::new(),
                _ => (0..3).map(|at| if at == place { steps - 1 } else { 0 }).collect(),
            });
            assert!(opened == 300_001 && most <= 5 * DEPTH, "{opened}, {most}");
        }
    }

    #[test]
    fn few_wait_in_a_balanced_tree_or_a_running_sum_of_running_sums() {
        assert_eq!(
            work(18, |height: u32| height.checked_sub(1).map_or(Vec::new(), |less| vec![less; 2])).1,
            19
        );
        let (opened, most) = work((2000, 200), |(steps, inner): (usize, usize)| match steps {
            0 => Vec::new(),
            _ => vec![(inner, 0), (steps - 1, inner)],
        });
        assert!(opened == 804_001 && most <= 200 * DEPTH, "{opened}, {most}");
    }
}
