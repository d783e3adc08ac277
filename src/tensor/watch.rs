//! Keeps lazy values true while the memory that they read is written.
//!
//! Running the readers before a write would store every temporary that still has a handle, however
//! large its broadcast. Instead they get a copy of the old bytes, which also serves backward.

use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::Context;

use super::evaluator::Evaluator;
use super::import::Export;
use super::indices::Doubts;
use crate::device::{Access, Span, Storage, Stream, Watcher};
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::small_list::CollectSmall;
use crate::graph::{Node, Place};
use crate::os::pages::overlap;
use crate::shape::Layout;
use crate::sync::pruning::{push_pruning, push_weak};

/// An assignment that its context has not started.
struct Deferred {
    bytes: Range<usize>,
    dtype: DType,
    layout: Layout,
    node: Weak<Node>,
    context: Weak<Context>,
}

#[derive(Default)]
struct WatchState {
    /// Stored nodes whose bytes lie here.
    readers: Vec<(Range<usize>, Weak<Node>)>,
    /// For the copies.
    stream: Option<Arc<Stream>>,
    deferred: Vec<Deferred>,
    exports: Vec<Weak<Export>>,
    /// For all of the storage.
    doubts: Doubts,
}

#[derive(Default)]
pub(super) struct Watch(Mutex<WatchState>);

/// Gives `readers` a copy of their bytes, which those that overlap share. The device's evaluator must be locked.
pub(super) fn preserve(readers: &[Arc<Node>], stream: &Arc<Stream>) -> Result<()> {
    let mut all: Vec<_> = readers.iter().filter_map(|reader| Some((reader.span()?, reader))).collect();
    all.sort_unstable_by_key(|(span, reader)| {
        (Arc::as_ptr(&span.storage), span.bytes.start, Arc::as_ptr(reader))
    });
    all.dedup_by_key(|(_, reader)| Arc::as_ptr(reader));
    let mut rest = &all[..];
    while let Some((first, _)) = rest.first() {
        let mut original = first.clone();
        let joins = |(span, _): &&(Span, _)| {
            let joins =
                Arc::ptr_eq(&span.storage, &original.storage) && span.bytes.start < original.bytes.end;
            original.bytes.end = original.bytes.end.max(if joins { span.bytes.end } else { 0 });
            joins
        };
        let sharers;
        (sharers, rest) = rest.split_at(1 + rest[1..].iter().take_while(joins).count());
        // Each keeps its alignment, on which a call that has been recorded may rely.
        let skipped = if sharers.len() > 1 { original.address() % 256 } else { 0 };
        let room = Span::whole(Storage::on_stream(stream, skipped + original.len())?);
        let copy = room.part(skipped..room.len());
        stream.copy_or_capture(&original, &copy)?;
        Watch::add_doubts(&copy, &Watch::doubts(&original), true);
        for (span, reader) in sharers {
            let start = span.bytes.start - original.bytes.start;
            reader.store(copy.part(start..start + span.len()), sharers.len() == 1);
        }
        let moved = FxHashSet::from_iter(sharers.iter().map(|(_, reader)| Arc::as_ptr(reader)));
        Watch::of(&original).0.lock().readers.retain(|(_, node)| !moved.contains(&node.as_ptr()));
    }
    Ok(())
}

impl Watch {
    pub fn of(span: &Span) -> &Self {
        span.storage.watcher()
    }

    /// `node` lies in `span`, and must keep its value whatever is written there.
    pub fn protect(node: &Arc<Node>, span: &Span, stream: &Arc<Stream>) {
        let WatchState { readers, stream: known, .. } = &mut *Self::of(span).0.lock();
        push_pruning(readers, (span.bytes.clone(), Arc::downgrade(node)), |(_, node)| {
            node.strong_count() > 0
        });
        if !known.as_ref().is_some_and(|known| Arc::ptr_eq(known, stream)) {
            *known = Some(Arc::clone(stream));
        }
    }

    /// The checks of indices that the contents of `span` depend on.
    pub fn doubts(span: &Span) -> Doubts {
        let watch = span.storage.installed_watcher::<Self>().filter(|_| Doubts::exist());
        watch.map(|watch| watch.0.lock().doubts.unsettled()).unwrap_or_default()
    }

    pub fn add_doubts(span: &Span, doubts: &Doubts, lasts: bool) {
        if !doubts.is_empty() {
            Self::of(span).0.lock().doubts.add(doubts, lasts);
        }
    }

    pub fn readers(&self, bytes: &Range<usize>) -> SmallVec<[Arc<Node>; 2]> {
        self.0
            .lock()
            .readers
            .iter()
            .filter(|(own, _)| overlap(own, bytes))
            .filter_map(|(_, node)| node.upgrade())
            .gather()
    }

    pub fn add_export(&self, export: &Arc<Export>) {
        push_weak(&mut self.0.lock().exports, export);
    }

    pub fn exports(&self) -> Vec<Arc<Export>> {
        self.0.lock().exports.iter().filter_map(Weak::upgrade).collect()
    }

    /// Gives how many assignments to that storage are deferred now.
    pub fn defer(place: &Place, node: &Arc<Node>, context: &Arc<Context>) -> usize {
        let Place { span, dtype, layout } = place;
        let (node, context) = (Arc::downgrade(node), Arc::downgrade(context));
        let mut state = Self::of(span).0.lock();
        state.doubts.note_overwriting();
        state.deferred.push(Deferred {
            bytes: span.bytes.clone(),
            dtype: *dtype,
            layout: *layout,
            node,
            context,
        });
        span.storage.note_write();
        state.deferred.len()
    }

    /// The assignment to `place` has been started, or has failed.
    pub fn settle(place: &Place) {
        Self::of(&place.span).0.lock().deferred.retain(|deferred| deferred.bytes != place.span.bytes);
        place.span.storage.note_write();
    }

    /// The assignment to `place` has failed. It stays listed, so that a read asks its context.
    pub fn forget_value(place: &Place) {
        let deferred = &mut Self::of(&place.span).0.lock().deferred;
        deferred
            .iter_mut()
            .filter(|own| own.bytes == place.span.bytes)
            .for_each(|own| own.node = Weak::new());
        place.span.storage.note_write();
    }

    /// The value that `place` has once all that has been asked for is done.
    pub fn value(place: &Place, stream: &Arc<Stream>) -> Result<Arc<Node>> {
        let Place { span, dtype, layout } = place;
        let watch = Self::of(span);
        let is_same = |deferred: &&Deferred| {
            (&deferred.bytes, deferred.dtype, &deferred.layout) == (&span.bytes, *dtype, layout)
        };
        let assigned =
            watch.0.lock().deferred.iter().find(is_same).and_then(|deferred| deferred.node.upgrade());
        if let Some(node) = assigned.filter(|_| layout.is_dense()) {
            return Ok(node);
        }
        span.storage.announce(Access::Read, &span.bytes)?;
        let (stored, value) = Node::in_place(place);
        Self::protect(&stored, span, stream);
        Ok(value)
    }
}

impl Watcher for Watch {
    fn vouch(&self, access: Access) -> Result<()> {
        if !Doubts::exist() {
            return Ok(());
        }
        let mut state = self.0.lock();
        if access == Access::Write {
            state.doubts.note_overwriting();
        }
        let doubts = state.doubts.unsettled();
        drop(state);
        doubts.report()
    }

    fn prepare(&self, access: Access, bytes: &Range<usize>) -> Result<()> {
        let owners: Vec<_> = self
            .0
            .lock()
            .deferred
            .iter()
            .filter(|deferred| overlap(&deferred.bytes, bytes))
            .map(|deferred| deferred.context.clone())
            .collect();
        owners.iter().filter_map(Weak::upgrade).try_for_each(|context| context.start_assignments())?;
        if access == Access::Read || self.readers(bytes).is_empty() {
            return Ok(());
        }
        let stream = self.0.lock().stream.clone().expect("a reader has left its stream");
        // An evaluation on another thread may have taken a reader's address and not yet launched.
        let evaluator = Evaluator::of(stream.device()).lock(stream.timeout())?;
        let readers = self.readers(bytes);
        let preserved = preserve(&readers, &stream);
        drop(evaluator);
        preserved
    }
}
