//! Emits the steps that move, convert and combine tiles.

use super::{Draft, Phase};
use crate::dtype::DType;
use crate::graph::Primitive;
use crate::kernel::cpu::isa::Level;
use crate::kernel::cpu::op::{BLOCK, Extent, StepFn};
use crate::kernel::cpu::partials::MAX_CHAIN;
use crate::kernel::cpu::pattern::{Pattern, Run};
use crate::kernel::cpu::reduce::Reducer;
use crate::kernel::cpu::scratch::LINE;
use crate::kernel::cpu::step::{Action, Formula, OperandLocation, Tile};
use crate::kernel::cpu::{elementwise, movement, shuffle};
use smallvec::{SmallVec, smallvec};

/// A tile's elements in a stream.
#[derive(Clone, Copy)]
pub struct TileMemory {
    pub home: OperandLocation,
    pub dtype: DType,
    pub pattern: Pattern,
}

impl TileMemory {
    /// The elements as they lie, if elementwise steps can work on them there.
    pub fn as_tile(&self) -> Option<Tile> {
        let len = self.pattern.count();
        (len >= BLOCK && self.pattern.is_dense(self.dtype.size())).then_some(Tile { len, ..self.first() })
    }

    fn first(&self) -> Tile {
        Tile { home: self.home, dtype: self.dtype, len: 1, is_uniform: false }
    }
}

/// What is reduced: a tile, or the product of two.
#[derive(Clone, Copy)]
pub struct ReductionInput(pub Tile, pub Option<Tile>);

pub struct RoutineBuilder {
    pub level: Level,
    /// Of the steps that are emitted next.
    pub phase: Phase,
    pub drafts: Vec<Draft>,
    pub register_sizes: Vec<usize>,
}

impl RoutineBuilder {
    pub fn register(&mut self, dtype: DType, len: usize, is_uniform: bool) -> Tile {
        // Few sizes, so that places are reused.
        let room = if is_uniform { BLOCK } else { len.next_multiple_of(4 * BLOCK) + BLOCK };
        self.register_sizes.push((room * dtype.size()).next_multiple_of(LINE));
        Tile { home: OperandLocation::Register(self.register_sizes.len() - 1), dtype, len, is_uniform }
    }

    fn emit(
        &mut self,
        op: StepFn,
        out: OperandLocation,
        operands: impl IntoIterator<Item = Tile>,
        mut extent: Extent,
    ) {
        let mut homes = smallvec![out];
        for (operand, mask) in operands.into_iter().zip(&mut extent.masks) {
            homes.push(operand.home);
            *mask = if operand.is_uniform { 0 } else { usize::MAX };
        }
        self.drafts.push(Draft { phase: self.phase, op, homes, extent, formula: None });
    }

    /// With an `action`, the step has a formula if `to` is dense.
    fn emit_into(
        &mut self,
        (op, extent): (StepFn, Extent),
        action: Option<Action>,
        to: TileMemory,
        operands: &[Tile],
    ) {
        self.emit(op, to.home, operands.iter().copied(), extent);
        if let Some(action) = action.filter(|_| to.pattern.is_dense(to.dtype.size())) {
            self.describe(action, Tile { len: to.pattern.count(), ..to.first() }, operands);
        }
    }

    /// Says what the last step computes.
    fn describe(&mut self, action: Action, out: Tile, operands: &[Tile]) {
        self.drafts.last_mut().expect("a step").formula =
            Some(Formula { action, out, operands: operands.into(), pattern: None });
    }

    /// Says that the last step copies a tile, of which one side lies in a stream as `pattern`.
    fn describe_copy(&mut self, out: Tile, from: Tile, pattern: Pattern) {
        self.drafts.last_mut().expect("a step").formula =
            Some(Formula { action: Action::Convert, out, operands: smallvec![from], pattern: Some(pattern) });
    }

    /// Emits a step that fills a new register with `len` elements like those of `from`.
    fn fill(&mut self, (op, extent): (StepFn, Extent), from: Tile, len: usize) -> Tile {
        let out = self.register(from.dtype, len, false);
        self.emit(op, out.home, [from], extent);
        out
    }

    pub fn elementwise(&mut self, action: Action, out: Tile, operands: &[Tile]) -> Tile {
        let op = match action {
            Action::Apply(primitive) => elementwise::apply(self.level, primitive, out.dtype.compute_type()),
            Action::Round(dtype) => elementwise::round(self.level, dtype),
            _ => elementwise::convert(self.level, operands[0].dtype, out.dtype),
        };
        self.emit(op, out.home, operands.iter().copied(), Extent::flat(out.stored_len()));
        self.describe(action, out, operands);
        out
    }

    fn convert_into(&mut self, out: Tile, from: Tile) -> Tile {
        self.elementwise(Action::Convert, out, &[from])
    }

    /// Into a register that holds every element.
    pub fn copy(&mut self, from: Tile, dtype: DType) -> Tile {
        let out = self.register(dtype, from.len, false);
        self.convert_into(out, from)
    }

    /// The elements in their compute type.
    pub fn load(&mut self, from: TileMemory) -> Tile {
        let (pattern, size, compute_type) =
            (from.pattern, from.dtype.size(), from.dtype.compute_type().dtype());
        let (len, distinct) = (pattern.count(), pattern.without_repeats());
        let raw = if let Some(tile) = from.as_tile() {
            tile
        } else if distinct.count() == 1 {
            let out = self.register(from.dtype, len, true);
            self.emit(movement::splat(self.level, size), out.home, [from.first()], Extent::flat(BLOCK));
            out
        } else if let Some(step) = shuffle::gather(self.level, pattern, size, false) {
            self.fill(step, from.first(), len)
        } else if distinct.count() < len
            && let Some(repeat) = shuffle::gather(
                self.level,
                pattern.packed(compute_type.size()),
                compute_type.size(),
                distinct.count() < BLOCK,
            )
        {
            let distinct = self.load(TileMemory { pattern: distinct, ..from });
            return self.fill(repeat, distinct, len);
        } else {
            let out =
                self.fill((movement::gather(self.level, size), Extent::over(pattern)), from.first(), len);
            self.describe_copy(out, Tile { len, ..from.first() }, pattern);
            out
        };
        if from.dtype == compute_type {
            return raw;
        }
        let out = self.register(compute_type, len, raw.is_uniform);
        self.convert_into(out, raw)
    }

    /// The elements that lie `step` further on for each unit of `indices`, in their compute type.
    pub fn load_by_index(&mut self, from: TileMemory, indices: Tile, step: i64) -> Tile {
        let (size, compute_type) = (from.dtype.size(), from.dtype.compute_type().dtype());
        let out = self.register(from.dtype, from.pattern.count(), false);
        let extent = Extent { len: (step * size as i64) as usize, ..Extent::over(from.pattern) };
        self.emit(movement::gather_by_index(size), out.home, [from.first(), indices], extent);
        if from.dtype == compute_type { out } else { self.copy(out, compute_type) }
    }

    /// The positions of the elements, rather than what is there.
    pub fn index(&mut self, of: TileMemory) -> Tile {
        let is_uniform = of.pattern.without_repeats().count() == 1;
        let out = self.register(DType::I64, of.pattern.count(), is_uniform);
        let pattern = if is_uniform { Pattern::new(&[BLOCK as i64], &[0]) } else { of.pattern };
        self.emit(movement::enumerate(self.level), out.home, [of.first()], Extent::over(pattern));
        out
    }

    pub fn store(&mut self, to: TileMemory, value: Tile) {
        if let Some(out) = to.as_tile() {
            self.convert_into(out, value);
            return;
        }
        let value = self.in_full(value, to.dtype);
        self.emit(movement::scatter(self.level, to.dtype.size()), to.home, [value], Extent::over(to.pattern));
        if matches!(to.home, OperandLocation::Cursor(_)) {
            self.describe_copy(Tile { len: to.pattern.count(), ..to.first() }, value, to.pattern);
        }
    }

    /// With every element in memory, in `dtype`.
    fn in_full(&mut self, value: Tile, dtype: DType) -> Tile {
        if dtype != value.dtype || value.is_uniform { self.copy(value, dtype) } else { value }
    }

    /// With a step that moves every element as it is.
    pub fn store_by(&mut self, step: (StepFn, Extent), action: Option<Action>, to: TileMemory, value: Tile) {
        let value = self.in_full(value, to.dtype);
        self.emit_into(step, action, to, &[value]);
    }

    /// A register of `len` identities.
    pub fn cleared(&mut self, reducer: Reducer, len: usize) -> Tile {
        let out = self.register(reducer.compute_type.dtype(), len, false);
        self.emit(reducer.clear(), out.home, [], Extent::flat(len));
        out
    }

    /// Combines each term into the partial result at its place in `to`.
    pub fn accumulate(&mut self, reducer: Reducer, terms: ReductionInput, to: TileMemory) {
        let (ReductionInput(first, second), pattern) = self.fold(reducer, terms, to.pattern);
        let step = reducer.accumulate(pattern, to.dtype.compute_type(), second.is_some());
        let terms: SmallVec<[Tile; 2]> = std::iter::once(first).chain(second).collect();
        self.emit_into(step, Some(Action::Merge(reducer.primitive())), TileMemory { pattern, ..to }, &terms);
    }

    /// Combines the terms that share a place in `pattern`.
    pub fn total(&mut self, reducer: Reducer, terms: ReductionInput, pattern: Pattern) -> Tile {
        let dtype = reducer.compute_type.dtype();
        let (terms, pattern) = self.fold(reducer, terms, pattern.packed(dtype.size()));
        let len = pattern.without_repeats().count();
        if len == pattern.count() {
            return self.in_register(terms);
        }
        let totals = self.cleared(reducer, len);
        self.accumulate(reducer, terms, TileMemory { home: totals.home, dtype, pattern });
        totals
    }

    /// The total of all `terms`, in each of their places.
    pub fn spread_total(&mut self, reducer: Reducer, terms: Tile) -> Tile {
        if terms.len > BLOCK * MAX_CHAIN as usize {
            let pattern = Pattern::new(&[terms.len as i64], &[0]);
            let total = self.total(reducer, ReductionInput(terms, None), pattern);
            return self.load(TileMemory { home: total.home, dtype: terms.dtype, pattern });
        }
        let partials = self.register(terms.dtype, BLOCK, false);
        self.emit(reducer.fold_to_block(), partials.home, [terms], Extent::flat(terms.len));
        self.describe(Action::Fold(reducer.primitive()), partials, &[terms]);
        let total = self.register(terms.dtype, terms.len, true);
        self.emit(reducer.block_total(), total.home, [partials], Extent::flat(BLOCK));
        total
    }

    fn in_register(&mut self, ReductionInput(first, second): ReductionInput) -> Tile {
        match second {
            Some(second) => {
                let out = self.register(first.dtype, first.len, false);
                self.elementwise(Action::Apply(Primitive::Mul), out, &[first, second])
            }
            None if first.is_uniform || !matches!(first.home, OperandLocation::Register(_)) => {
                self.copy(first, first.dtype)
            }
            None => first,
        }
    }

    /// Combines terms that share a place, until the step that accumulates can do the rest well.
    fn fold(
        &mut self,
        reducer: Reducer,
        mut terms: ReductionInput,
        mut pattern: Pattern,
    ) -> (ReductionInput, Pattern) {
        while let Some(depth) = pattern.runs().iter().rposition(|run| run.stride == 0) {
            let runs = pattern.runs();
            if depth == 0 && Reducer::totals_rows(pattern.count() / runs[0].count, runs[0].count) {
                break;
            }
            let count = |runs: &[Run]| runs.iter().map(|run| run.count).product();
            let (step, factor) =
                reducer.fold(count(&runs[depth + 1..]), runs[depth].count, count(&runs[..depth]));
            let from = self.in_register(terms);
            terms = ReductionInput(self.fill(step, from, from.len / factor), None);
            let shrunk = |(at, run): (usize, &Run)| Run {
                count: run.count / if at == depth { factor } else { 1 },
                ..*run
            };
            pattern = runs.iter().enumerate().map(shrunk).collect();
        }
        (terms, pattern)
    }
}
