//! Checks indices on their own device, so that the host need not wait for them.
//!
//! A check stays with all memory whose contents depend on it, and whoever is to see that memory asks it first.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::watch::Watch;
use super::{Context, Tensor};
use crate::autograd::Var;
use crate::device::{Access, Span, Storage, Stream};
use crate::dtype::{ComputeType, DType};
use crate::error::{Error, Result, ensure, error};
use crate::graph::Primitive::{Add, Equal, Less, LessEqual, Maximum, Mul};
use crate::graph::{Capture, Node, Number, Reduction};
use crate::shape::{Axes, Dims};

/// The checks that are not known to have passed. Without any, evaluation does not look for them.
static OPEN: AtomicUsize = AtomicUsize::new(0);

/// Which indices are good, and what an error says of them.
pub struct IndexRange<'a> {
    pub size: i64,
    /// Negative ones count from the end.
    pub wraps: bool,
    /// It stands for no element.
    pub ignored: Option<i64>,
    pub of: &'a dyn Display,
}

pub(super) struct IndexCheck {
    /// Host memory that gets a bad index, or 0, plus `i64::MIN`.
    answer: Span,
    stream: Arc<Stream>,
    of: String,
    verdict: OnceLock<Option<Error>>,
    is_reported: AtomicBool,
    /// It runs with each launch of the caller's CUDA graph, for as long as that holds the answer's memory.
    recurs: bool,
    /// What the answer is copied from.
    on_device: Span,
}

impl IndexCheck {
    /// The error for a bad index in the answer, which it clears. The device has ended its write.
    fn take_answer(&self) -> Option<Error> {
        // SAFETY: it is aligned host memory of one i64, which only this check reads.
        let index = unsafe { AtomicI64::from_ptr(self.answer.address() as *mut i64) }.swap(i64::MIN, Relaxed)
            ^ i64::MIN;
        (index != 0).then(|| error!(Shape, "index {index} is out of range for {}", self.of))
    }

    fn may_run_again(&self) -> bool {
        self.recurs && Arc::strong_count(&self.answer.storage) > 1
    }

    /// What it found, if anything. It waits for the device.
    fn finding(&self) -> Result<Option<&Error>> {
        if self.verdict.get().is_none() && !self.recurs {
            self.answer.storage.wait_for_streams(Access::Read, &self.stream.deadline())?;
        }
        let verdict = self.verdict.get_or_init(|| {
            let verdict = self.take_answer();
            OPEN.fetch_sub(usize::from(verdict.is_none()), Relaxed);
            verdict
        });
        Ok(verdict.as_ref())
    }

    /// Whether there is nothing to wait for, and no error so far. It does not wait.
    fn has_passed(&self) -> bool {
        let has_ended = self.verdict.get().is_some() || self.answer.storage.is_free_for(Access::Read);
        self.may_run_again() || has_ended && matches!(self.finding(), Ok(None))
    }

    fn report(&self) -> Result<()> {
        if self.may_run_again() {
            self.stream.synchronize(&self.stream.deadline())?;
            return self.take_answer().map_or(Ok(()), Err);
        }
        self.finding()?.map_or(Ok(()), |bad| {
            self.is_reported.store(true, Relaxed);
            Err(bad.clone())
        })
    }
}

impl Drop for IndexCheck {
    fn drop(&mut self) {
        OPEN.fetch_sub(usize::from(!matches!(self.verdict.get(), Some(None))), Relaxed);
    }
}

/// The checks that some memory depends on.
#[derive(Clone, Default)]
pub(super) struct Doubts(SmallVec<[Doubt; 1]>);

#[derive(Clone)]
struct Doubt {
    check: Arc<IndexCheck>,
    /// A result fails for good. Memory that is written in place, such as a weight, only until the error has been seen.
    lasts: bool,
}

impl Doubts {
    #[inline]
    pub fn exist() -> bool {
        OPEN.load(Relaxed) > 0
    }

    fn checks(&self) -> impl Iterator<Item = *const IndexCheck> {
        self.0.iter().map(|doubt| Arc::as_ptr(&doubt.check))
    }

    fn drop_settled(&mut self) {
        self.0.retain(|Doubt { check, lasts }| {
            !matches!(check.verdict.get(), Some(None)) && (*lasts || !check.is_reported.load(Relaxed))
        });
    }

    pub fn add(&mut self, others: &Self, lasts: bool) {
        self.drop_settled();
        for Doubt { check, .. } in &others.0 {
            if !self.0.iter().any(|own| Arc::ptr_eq(&own.check, check)) {
                self.0.push(Doubt { check: Arc::clone(check), lasts });
            }
        }
    }

    pub fn note_overwriting(&mut self) {
        self.0.iter_mut().for_each(|doubt| doubt.lasts = false);
    }

    pub fn unsettled(&mut self) -> Self {
        self.drop_settled();
        self.clone()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Waits for the checks, and gives the first failure.
    pub fn report(&self) -> Result<()> {
        self.0.iter().try_for_each(|doubt| doubt.check.report())
    }
}

/// For each node of a capture, the checks that it depends on.
#[derive(Default)]
pub(super) struct NodeDoubts {
    /// Few are different, so a node has the number of its set. The first is empty.
    sets: Vec<Doubts>,
    of_nodes: Vec<usize>,
}

impl NodeDoubts {
    pub fn of(capture: &Capture) -> Self {
        if !Doubts::exist() {
            return Self::default();
        }
        let (mut sets, mut of_nodes) =
            (vec![Doubts::default()], Vec::<usize>::with_capacity(capture.nodes.len()));
        let mut unions = FxHashMap::default();
        for (node, span) in capture.spans.iter().enumerate() {
            let given = span.as_ref().map(Watch::doubts).filter(|doubts| !doubts.is_empty()).map(|doubts| {
                sets.iter().position(|set| set.checks().eq(doubts.checks())).unwrap_or_else(|| {
                    sets.push(doubts);
                    sets.len() - 1
                })
            });
            let own = capture.inputs(node).map(|input| of_nodes[input]).fold(
                given.unwrap_or(0),
                |first, second| {
                    if first == second || first.min(second) == 0 {
                        return first.max(second);
                    }
                    *unions.entry((first, second)).or_insert_with(|| {
                        let mut both = sets[first].clone();
                        both.add(&sets[second], true);
                        let has_all = |&set: &usize| {
                            both.checks().all(|check| sets[set].checks().any(|own| own == check))
                        };
                        let same = [first, second].into_iter().find(has_all);
                        same.unwrap_or_else(|| {
                            sets.push(both);
                            sets.len() - 1
                        })
                    })
                },
            );
            of_nodes.push(own);
        }
        Self { sets, of_nodes }
    }

    /// The value of `node` has gone to `span`.
    pub fn pass_on(&self, node: usize, span: &Span, lasts: bool) {
        if let Some(&set) = self.of_nodes.get(node) {
            Watch::add_doubts(span, &self.sets[set], lasts);
        }
    }
}

/// Checks that run with each launch of the graph that is being captured, so that the host cannot wait for them.
pub struct CapturedChecks(Doubts);

impl CapturedChecks {
    /// For each, a stored i64 that is `i64::MIN` if it has passed.
    pub fn outcomes(&self) -> impl Iterator<Item = Arc<Node>> {
        self.0
            .0
            .iter()
            .map(|doubt| Node::stored(doubt.check.on_device.clone(), Dims::SCALAR, DType::I64, false))
    }

    /// Whoever reads `tensor` hears of their failures.
    pub fn attach_to(&self, tensor: &Tensor) {
        tensor.place().into_iter().for_each(|place| Watch::add_doubts(&place.span, &self.0, false));
    }
}

impl Context {
    /// Fails if any of these stored nodes depends on a bad index. It waits for all checks but those that it gives.
    pub fn await_checks(&self, nodes: &[Arc<Node>]) -> Result<CapturedChecks> {
        let (mut all, spans) = (Doubts::default(), nodes.iter().filter_map(|node| node.span()));
        if Doubts::exist() {
            spans.for_each(|span| all.add(&Watch::doubts(&span), true));
        }
        let (captured, others) =
            all.0.into_iter().partition(|doubt| doubt.check.recurs && self.stream().is_captured());
        Doubts(others).report().map(|()| CapturedChecks(Doubts(captured)))
    }

    /// Waits for the checks of indices so far, and fails for one whose error nobody has seen.
    pub(super) fn report_bad_indices(&self) -> Result<()> {
        let open = self.index_checks.lock().unsettled();
        open.report()
    }

    /// Evaluates `safe`, and asks the device for `offender` without waiting for it.
    fn start_check(&self, safe: &Arc<Node>, mut offender: Arc<Node>, of: String) -> Result<Doubts> {
        let (stream, recurs) = (self.stream(), self.stream().is_captured());
        let pinned = stream
            .device()
            .gpu()
            .map(|_| Storage::pinned(stream.device(), 8).map(Span::whole))
            .transpose()?;
        if let Some(answer) = pinned.as_ref().filter(|_| recurs) {
            // SAFETY: it is idle, aligned host memory of one i64.
            unsafe { (answer.address() as *mut i64).write(i64::MIN) };
            // A launch of the graph must not clear what an earlier one has found.
            let earlier = Span::whole(Storage::on_stream(stream, 8)?);
            stream.copy_or_capture(answer, &earlier)?;
            offender = Node::apply(
                Maximum,
                &[&offender, &Node::stored(earlier, Dims::SCALAR, DType::I64, true)],
                DType::I64,
            );
        }
        self.store(&[Arc::clone(safe), Arc::clone(&offender)])?;
        let offender = offender.span().expect("it has just been stored");
        if let Some(answer) = &pinned {
            stream.copy_or_capture(&offender, answer)?;
            if !recurs {
                // So that whoever asks does not wait for later work too.
                stream.enqueue_fenced(&[(&answer.storage, Access::Write)], |_| Ok(()))?;
            }
        }
        let answer = pinned.unwrap_or_else(|| offender.clone());
        OPEN.fetch_add(1, Relaxed);
        let check = IndexCheck {
            answer,
            stream: Arc::clone(stream),
            of,
            verdict: OnceLock::new(),
            is_reported: false.into(),
            recurs,
            on_device: offender,
        };
        let doubts = Doubts(smallvec::smallvec![Doubt { check: Arc::new(check), lasts: true }]);
        let earlier = self.index_checks.lock().unsettled();
        // Checks end in order, so this finds all that have.
        earlier
            .0
            .iter()
            .filter(|doubt| doubt.check.verdict.get().is_none())
            .all(|doubt| doubt.check.has_passed());
        self.index_checks.lock().add(&doubts, false);
        Ok(doubts)
    }
}

impl Tensor {
    /// Its elements as i64 indices on the context's device, for `graph::indexing`. Bad and ignored ones are -1.
    /// With `waits` a bad one is an error here, and otherwise when something that depends on it is read.
    pub fn checked_indices(
        &self,
        context: &Arc<Context>,
        range: &IndexRange,
        waits: bool,
    ) -> Result<Arc<Node>> {
        ensure!(
            self.dtype().compute_type() == ComputeType::I64,
            Shape,
            "the indices, {self}, are not integers"
        );
        let (given, shape) = (Var::from(self.node()?.cast(DType::I64)), *self.shape());
        if shape.count() == 0 {
            return Ok(Node::full(Number::Integer(0), shape, DType::I64));
        }
        ensure!(range.size > 0, Shape, "no index is in range for {}, which is empty", range.of);
        let integer = |value| Var::from(Node::scalar(Number::Integer(value), DType::I64));
        let is_inside = integer(if range.wraps { -range.size } else { 0 })
            .with(LessEqual, &given)
            .with(Mul, &given.with(Less, &integer(range.size)));
        let wrapped = given.with(Less, &integer(0)).select(&given.with(Add, &integer(range.size)), &given);
        let (mut safe, mut bad) =
            (is_inside.select(&wrapped, &integer(-1)), is_inside.select(&integer(0), &given));
        if let Some(is_ignored) = range.ignored.map(|ignored| given.with(Equal, &integer(ignored))) {
            (safe, bad) = (is_ignored.select(&integer(-1), &safe), is_ignored.select(&integer(0), &bad));
        }
        // The sum wraps, and makes 0 the smallest.
        let offender =
            bad.with(Add, &integer(i64::MIN)).reduce(Reduction::Max, Axes::all(shape.len()), Dims::SCALAR);
        let (safe, offender) = (safe.node, offender.node.unshaped());

        let home = if self.device() == context.device() { context } else { self.context() };
        let doubts = home.start_check(&safe, offender, range.of.to_string())?;
        Watch::add_doubts(&safe.span().expect("it has just been stored"), &doubts, true);
        if waits {
            doubts.report()?;
        }
        if home.device() == context.device() {
            Ok(safe)
        } else {
            Self::from_var(home, safe.into())?.to_device(context)?.node()
        }
    }
}
