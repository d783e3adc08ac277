//! Brings together the steps that can share a loop of machine code.

use super::{Draft, Phase, RoutinePart};
use crate::dtype::ComputeType;
use crate::kernel::cpu::jit;
use crate::kernel::cpu::op::BLOCK;
use crate::kernel::cpu::step::{Action, Formula, OperandLocation, Tile};

/// The pieces that stand for `drafts`, which are sorted by phase.
///
/// Loops take the streams that they prefetch out of `far`. With `in_place`, streams may overlap.
/// Several `passes` over a row share the streams out, so that memory is busy during all of them.
pub fn join(
    set: jit::JitIsa,
    drafts: &[Draft],
    in_place: bool,
    passes: usize,
    far: &mut Vec<OperandLocation>,
) -> Vec<(Phase, RoutinePart)> {
    let overlap = |a: OperandLocation, b: OperandLocation| {
        a == b || in_place && matches!((a, b), (OperandLocation::Cursor(_), OperandLocation::Cursor(_)))
    };
    let disturbs =
        |writer: &Draft, other: &Draft| other.homes.iter().any(|&home| overlap(writer.homes[0], home));
    let must_precede = |a: &Draft, b: &Draft| a.phase < b.phase || disturbs(a, b) || disturbs(b, a);
    let share = (passes > 1).then(|| far.len().div_ceil(passes));
    let (mut joiner, mut waiting): (_, Vec<_>) =
        (Joiner { set, drafts, far, share, pieces: Vec::new() }, (0..drafts.len()).collect());
    while let Some(&first) = waiting.first() {
        // Each round takes all that are ready among the other steps, or else among the short loops, or else among
        // those like the first.
        let ready = |kind: Option<LoopKind>| {
            let (mut taken, mut left) = (Vec::new(), Vec::<usize>::new());
            for &number in &waiting {
                let draft = &drafts[number];
                let is_ready = kind_of(set, draft) == kind
                    && !left.iter().any(|&earlier| must_precede(&drafts[earlier], draft));
                if is_ready && draft.phase == drafts[first].phase { &mut taken } else { &mut left }
                    .push(number);
            }
            (!taken.is_empty()).then_some((taken, left))
        };
        let short = [ComputeType::F32, ComputeType::F64].map(|compute_type| Some((BLOCK, compute_type)));
        let mut kinds = [None].into_iter().chain(short).chain([kind_of(set, &drafts[first])]);
        let (taken, left) = kinds.find_map(ready).expect("the first is ready");
        joiner.add(&taken);
        waiting = left;
    }
    joiner.pieces
}

/// What the formulas of a loop have in common.
type LoopKind = (usize, ComputeType);

fn kind_of(set: jit::JitIsa, draft: &Draft) -> Option<LoopKind> {
    let formula = draft.formula.as_ref().filter(|formula| jit::can_translate(set, formula))?;
    Some((formula.loop_len(), formula.out.dtype.compute_type()))
}

/// The elements at `home`, if `formula` brings them into the cache.
fn fetchable(formula: &Formula, home: OperandLocation) -> Option<Tile> {
    let out = (!matches!(formula.action, Action::NonTemporal { .. })).then_some(&formula.out);
    formula.operands.iter().chain(out).copied().find(|tile| tile.home == home)
}

struct Joiner<'a> {
    set: jit::JitIsa,
    drafts: &'a [Draft],
    far: &'a mut Vec<OperandLocation>,
    /// How many of those a loop prefetches, unless it takes the ones that it uses.
    share: Option<usize>,
    pieces: Vec<(Phase, RoutinePart)>,
}

impl Joiner<'_> {
    fn add(&mut self, group: &[usize]) {
        let (members, phase) =
            (|| group.iter().map(|&number| &self.drafts[number]), self.drafts[group[0]].phase);
        if kind_of(self.set, &self.drafts[group[0]]).is_none() {
            return self.pieces.extend(members().map(|draft| (phase, RoutinePart::Step(draft.clone()))));
        }
        let formulas: Vec<&Formula> = members().flat_map(|draft| &draft.formula).collect();
        let others = || self.drafts.iter().enumerate().filter(|(number, _)| !group.contains(number));
        let is_needed = |home| {
            matches!(home, OperandLocation::Cursor(_))
                || others().any(|(_, draft)| draft.homes.contains(&home))
        };
        let own = |home: OperandLocation| formulas.iter().find_map(|formula| fetchable(formula, home));
        let any = |home: OperandLocation| {
            let dense = self
                .drafts
                .iter()
                .flat_map(|draft| &draft.formula)
                .filter(|formula| formula.pattern.is_none());
            own(home).or_else(|| dense.filter_map(|formula| fetchable(formula, home)).next())
        };
        let far = self.far.iter().copied().filter(|_| phase == Phase::EachTile);
        let fetched: Vec<_> = match self.share {
            Some(share) => {
                far.filter_map(any).filter(|tile| tile.len == formulas[0].loop_len()).take(share).collect()
            }
            None => far.filter_map(own).collect(),
        };
        match jit::translate(self.set, &formulas, is_needed, &fetched) {
            Some(code) => {
                self.far.retain(|&home| fetched.iter().all(|tile| tile.home != home));
                self.pieces.push((phase, RoutinePart::Loop(code)));
            }
            None => group.chunks(group.len().div_ceil(2)).for_each(|half| self.add(half)),
        }
    }
}
