//! Bounds the memory that unevaluated values keep alive: those of tensors, and those that histories keep.
//!
//! Whenever the memory in use has grown by a margin, the values that alone keep much more than their
//! own size alive are evaluated. So laziness costs about that margin over running each op at once.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::Context;
use super::handle::Base;
use crate::autograd::{KeptValues, Tape};
use crate::device::{Storage, heap};
use crate::error::{Result, Status};
use crate::graph::{Capture, Node};
use crate::sync::pruning::{prune_now, push_weak};
use crate::sync::spin_lock::SpinLock;

const MIN_MARGIN: usize = 2 << 20;
/// A smaller source takes little more memory than the nodes that read it.
const MIN_SOURCE_ELEMENTS: i64 = 64;

#[derive(Default)]
pub(super) struct Backlog {
    tensors: SpinLock<Vec<Weak<Base>>>,
    histories: SpinLock<KeptValues>,
    /// The fewest bytes in use since the last look.
    low_water: AtomicUsize,
}

/// For each of `roots`, its share of the memory that nothing but the roots keeps alive.
/// Each root is held by its tensor or step and by that list, and the capture holds all that they need.
fn shares(capture: &Capture, roots: &[Arc<Node>], leaving: Option<&Arc<Storage>>) -> Vec<f64> {
    let count = capture.nodes.len();
    let (mut users, mut as_root) = (vec![0; count], vec![0; count]);
    (0..count).flat_map(|number| capture.inputs(number)).for_each(|input| users[input] += 1);
    roots.iter().filter_map(|root| capture.number(root)).for_each(|root| as_root[root] += 1);
    let mut pinned = vec![false; count];
    for (number, node) in capture.nodes.iter().enumerate().rev() {
        pinned[number] |= Arc::strong_count(node) > 1 + users[number] + 2 * as_root[number];
        let is_pinned = pinned[number];
        capture.inputs(number).for_each(|input| pinned[input] |= is_pinned);
    }
    let mut readers = FxHashMap::<_, usize>::default();
    let spans = capture.spans.iter().flatten();
    spans.for_each(|span| *readers.entry(Arc::as_ptr(&span.storage)).or_default() += 1);
    let mut shares = Vec::<f64>::with_capacity(count);
    for number in 0..count {
        let held = match &capture.spans[number] {
            _ if pinned[number] => 0.0,
            Some(span) if leaving.is_some_and(|leaving| Arc::ptr_eq(leaving, &span.storage)) => {
                span.len() as f64
            }
            Some(span) => match readers[&Arc::as_ptr(&span.storage)] {
                // A node and the capture each have the span.
                readers if Arc::strong_count(&span.storage) > 2 * readers => 0.0,
                readers => span.storage.len() as f64 / readers as f64,
            },
            None => capture.inputs(number).map(|input| shares[input]).sum(),
        };
        shares.push(held / (users[number] + as_root[number]).max(1) as f64);
    }
    roots.iter().map(|root| capture.number(root).map_or(0.0, |root| shares[root])).collect()
}

impl Context {
    /// What a new tensor has whose value is `node`.
    #[inline]
    pub(super) fn lazy_base(&self, node: Arc<Node>) -> Arc<Base> {
        let is_heavy = node.largest_input() >= MIN_SOURCE_ELEMENTS;
        let base = Base::value(node);
        if is_heavy {
            push_weak(&mut self.backlog.tensors.lock(), &base);
        }
        base
    }

    /// `tape` is the history of a new tensor whose value is `node`.
    #[inline]
    pub(super) fn list_history(&self, node: &Node, tape: &Arc<Tape>) {
        if node.largest_input() >= MIN_SOURCE_ELEMENTS {
            self.backlog.histories.lock().add(tape);
        }
    }

    /// The values that histories keep, and that could free memory by being evaluated.
    fn kept_for_backward(&self) -> Result<Vec<Arc<Node>>> {
        let mut histories = std::mem::take(&mut *self.backlog.histories.lock());
        // What a checkpoint computes again is lazy on purpose.
        let kept = histories.find(|node| {
            !node.is_twin && node.needs_work() && 2 * node.shape.count() <= node.largest_input()
        });
        self.backlog.histories.lock().merge(histories);
        kept
    }

    /// Runs an op. The look comes first, since an op holds its operands, and what is held is not evaluated.
    #[inline]
    pub fn record<T>(self: &Arc<Self>, op: impl FnOnce(&Arc<Self>) -> Result<T>) -> Result<T> {
        self.check_backlog()?;
        op(self)
    }

    /// Fails if the heap is full even without what the lists hold of destroyed tensors.
    #[inline]
    pub(super) fn check_heap(&self) -> Result<()> {
        heap::check().or_else(|_| {
            prune_now(&mut self.backlog.tensors.lock());
            self.backlog.histories.lock().prune();
            heap::check()
        })
    }

    /// Comes before work is recorded.
    #[inline]
    pub(super) fn check_backlog(&self) -> Result<()> {
        self.check_heap()?;
        let (in_use, low_water) = (self.device().bytes_in_storage(), self.backlog.low_water.load(Relaxed));
        if in_use < low_water {
            self.backlog.low_water.store(in_use, Relaxed);
        }
        if in_use <= low_water + MIN_MARGIN.max(low_water / 8) {
            return Ok(());
        }
        self.backlog.low_water.store(in_use, Relaxed);
        self.shrink_backlog(None)
    }

    /// Evaluates what frees memory by that. What reads `leaving` counts as its only user.
    #[cold]
    pub(super) fn shrink_backlog(&self, leaving: Option<&Arc<Storage>>) -> Result<()> {
        let count = self.backlog.tensors.lock().len();
        heap::check_room(count, 128)?;
        let listed = std::mem::take(&mut *self.backlog.tensors.lock());
        let lazy = |base: Arc<Base>| Some((base.lazy_node().filter(|node| node.depth() > 0)?, base));
        let (mut roots, bases): (Vec<_>, Vec<_>) =
            listed.iter().filter_map(Weak::upgrade).filter_map(lazy).unzip();
        self.backlog.tensors.lock().extend(bases.iter().map(Arc::downgrade));
        roots.extend(self.kept_for_backward()?);
        let values = roots.len();
        roots.extend(self.agenda.lock().assignments.iter().map(|assignment| Arc::clone(&assignment.node)));
        if roots.is_empty() {
            return Ok(());
        }
        let mut capture = Capture::default();
        let evaluator = self.evaluator.lock(self.stream().timeout())?;
        // A value that is lost gives its error when it is read.
        let mut failures = roots.iter().filter_map(|root| capture.visit(root).err());
        failures.find(|cause| cause.status() == Status::OutOfMemory).map_or(Ok(()), Err)?;
        heap::check_room(capture.nodes.len() + roots.len(), 128)?;
        let shares = shares(&capture, &roots, leaving);
        drop(evaluator);
        drop(capture);

        let expected = FxHashSet::from_iter(self.agenda.lock().expected.iter().map(Weak::as_ptr));
        let (mut gain, mut wanted) = (shares[values..].iter().sum::<f64>(), SmallVec::new());
        // One gradient by itself would leave the activations in memory for the others.
        let mut has_gradient = false;
        for (number, (root, share)) in roots.into_iter().zip(shares).take(values).enumerate() {
            let Some(root) = root.into_work() else { continue };
            let bytes = root.bytes() as f64;
            if share >= 2.0 * bytes {
                gain += share - bytes;
                has_gradient |= bases.get(number).is_some_and(|base| expected.contains(&Arc::as_ptr(base)));
                wanted.push(root);
            }
        }
        if gain < (MIN_MARGIN / 2) as f64 { Ok(()) } else { self.evaluate_nodes(wanted, has_gradient) }
    }
}
