//! Recording a node that is put together from parts: a concatenation, or the gradient of slices.

use std::sync::Arc;

use smallvec::smallvec;

use super::node::NodeState;
use super::{Node, Number, Op, Part, View};
use crate::dtype::DType;
use crate::shape::{Dims, Layout};

/// Clearing fewer takes no longer than a launch.
const MIN_FRAMED_ELEMENTS: i64 = 1 << 20;

/// The positions that a part takes along one axis.
#[derive(Clone, Copy)]
struct Positions {
    first: i64,
    last: i64,
    step: i64,
}

impl Positions {
    fn meets(self, other: Self) -> bool {
        let interleaves = self.step == other.step && (self.first - other.first) % self.step != 0;
        self.first <= other.last && other.first <= self.last && !interleaves
    }
}

/// Along each axis of `shape`, some positions that hold all of `part`'s, unless it wraps around an axis.
fn bounds(shape: &Dims, part: &Layout) -> Option<Vec<Positions>> {
    let along = |axis: usize| {
        let mut coordinate = Dims::filled(shape.len(), 0);
        coordinate[axis] = 1;
        let seen = Layout { shape: *shape, strides: coordinate, offset: 0 }.through(part)?;
        let mut steps =
            seen.shape.iter().zip(seen.strides.iter()).filter(|&(&size, &step)| size > 1 && step != 0);
        let step = match (steps.next(), steps.next()) {
            (Some((_, step)), None) => step.abs(),
            _ => 1,
        };
        Some(Positions { first: seen.extent().start, last: seen.extent().end - 1, step })
    };
    (0..shape.len()).map(along).collect()
}

/// For each part, the first layer in which it meets no other, as far as a sweep along one axis can tell.
fn layers(shape: &Dims, parts: &[Layout]) -> Vec<usize> {
    let flat =
        || parts.iter().map(|part| bounds(&[shape.count()].into(), part).expect("one axis has no end"));
    let boxes = parts.iter().map(|part| bounds(shape, part)).collect::<Option<Vec<_>>>();
    let boxes = boxes.filter(|_| !shape.is_empty()).unwrap_or_else(|| flat().collect());
    let starts =
        |&axis: &usize| std::collections::BTreeSet::from_iter(boxes.iter().map(|own| own[axis].first)).len();
    let axis = (0..boxes[0].len()).max_by_key(starts).expect("a box has an axis");
    let mut order: Vec<_> = (0..parts.len()).collect();
    order.sort_by_key(|&part| boxes[part][axis].first);
    let (mut layers, mut open) = (vec![0; parts.len()], Vec::<usize>::new());
    for part in order {
        open.retain(|&other| boxes[other][axis].last >= boxes[part][axis].first);
        let meets =
            |&&other: &&usize| boxes[other].iter().zip(&boxes[part]).all(|(theirs, own)| own.meets(*theirs));
        let mut is_taken = vec![false; open.len() + 1];
        open.iter().filter(meets).for_each(|&other| is_taken[layers[other].min(open.len())] = true);
        let free = is_taken[..open.len()].iter().position(|&is_taken| !is_taken);
        layers[part] = free.unwrap_or(open.len());
        open.push(part);
    }
    layers
}

/// Whether these parts take each element of `shape` once.
pub(super) fn tile(shape: &Dims, parts: &[Layout]) -> bool {
    parts.iter().map(|part| part.shape.count()).sum::<i64>() == shape.count()
        && parts.iter().all(Layout::is_injective)
        && are_apart(shape, parts)
}

/// Whether no two of these parts meet. There is at least one.
pub fn are_apart(shape: &Dims, parts: &[Layout]) -> bool {
    layers(shape, parts).iter().all(|&layer| layer == 0)
}

/// The node that `parts` view, if they would all go back to where they lie in it.
fn whole(parts: &[Arc<Node>], layouts: &[Layout]) -> Option<Arc<Node>> {
    let (first, _) = parts.get(1).and(parts[0].as_view())?;
    let stays = |(part, layout): (&Arc<Node>, &Layout)| {
        part.as_view().is_some_and(|(viewed, own)| {
            Arc::ptr_eq(&viewed, &first) && own.collapsed() == layout.collapsed()
        })
    };
    parts.iter().zip(layouts).all(stays).then_some(first)
}

/// The boxes around `part`, if that is a box which takes most of `shape`. Zeros there cost less than everywhere.
fn frame(shape: &Dims, part: &Layout) -> Option<Vec<Layout>> {
    let (sides, count) = (bounds(shape, part)?, part.shape.count());
    let is_box =
        sides.iter().map(|side| side.last - side.first + 1).product::<i64>() == count && part.is_injective();
    let (mut rest, mut boxes) = (Layout::dense(*shape), Vec::new());
    for (axis, Positions { first, last, .. }) in sides.into_iter().enumerate() {
        boxes.extend([rest.slice(axis, 0, first, 1), rest.slice(axis, last + 1, shape[axis] - last - 1, 1)]);
        rest = rest.slice(axis, first, last - first + 1, 1);
    }
    (is_box && count < shape.count() && 2 * count > shape.count()).then_some(boxes)
}

impl Node {
    /// Zeros of `shape`, with each node added at its layout. Only floats may overlap.
    pub fn concat_at(
        shape: Dims,
        dtype: DType,
        parts: impl IntoIterator<Item = (Arc<Self>, Layout)>,
    ) -> Arc<Self> {
        let (nodes, layouts): (Vec<_>, Vec<_>) =
            parts.into_iter().filter(|(node, _)| node.shape.count() > 0).unzip();
        if nodes.is_empty() {
            return Self::full(Number::Integer(0), shape, dtype);
        }
        let layers = layers(&shape, &layouts);
        let are_apart = layers.iter().all(|&layer| layer == 0);
        let narrow: Option<Vec<_>> = nodes.iter().map(|node| are_apart.then(|| node.unwidened())?).collect();
        if let Some(narrow) = narrow.filter(|all| all.iter().all(|node| node.dtype == all[0].dtype)) {
            return Self::concat_at(shape, narrow[0].dtype, narrow.into_iter().zip(layouts)).cast(dtype);
        }
        if let ([node], [layout], true) = (&nodes[..], &layouts[..], shape.count() >= MIN_FRAMED_ELEMENTS)
            && let Some(boxes) = frame(&shape, layout)
        {
            let zeros = boxes.into_iter().map(|own| (Self::full(Number::Integer(0), own.shape, dtype), own));
            return Self::concat_at(shape, dtype, Vec::from_iter(zeros.chain([(Arc::clone(node), *layout)])));
        }
        let is_whole = |source: &Arc<Self>| source.shape.count() == shape.count() && tile(&shape, &layouts);
        if let Some(source) = whole(&nodes, &layouts).filter(is_whole) {
            return source.view(&View::Reshape(shape));
        }
        let parts = layouts.iter().zip(layers).map(|(&layout, layer)| Part { layout, layer });
        let mut placed: Vec<_> = nodes.into_iter().zip(parts).collect();
        placed.sort_by_key(|(_, part)| part.layer);
        let (inputs, parts): (_, Vec<Part>) = placed.into_iter().unzip();
        let filled: i64 =
            parts.iter().filter(|part| part.layer == 0).map(|part| part.layout.shape.count()).sum();
        let op = Op::Concat { parts: parts.into(), gaps: filled < shape.count(), overwrites: false };
        Self::lazy(op, inputs, shape, dtype)
    }

    /// With `values` in place of its elements at `layout`.
    pub fn updated(self: &Arc<Self>, layout: Layout, values: &Arc<Self>) -> Arc<Self> {
        if values.shape.count() == 0 {
            return self.copy();
        }
        if layout.shape == self.shape && layout.is_dense() {
            return values.copy();
        }
        let parts = [Part { layout: Layout::dense(self.shape), layer: 0 }, Part { layout, layer: 1 }].into();
        let inputs = smallvec![Arc::clone(self), Arc::clone(values)];
        Self::lazy(Op::Concat { parts, gaps: false, overwrites: true }, inputs, self.shape, self.dtype)
    }

    /// The base, the place and the values of an unevaluated update.
    fn as_update(&self) -> Option<(Arc<Self>, Layout, Arc<Self>)> {
        match &*self.state.lock() {
            NodeState::Lazy { op: Op::Concat { parts, overwrites: true, .. }, inputs } => {
                Some((Arc::clone(&inputs[0]), parts[1].layout, Arc::clone(&inputs[1])))
            }
            _ => None,
        }
    }

    /// The elements at `window`, if one recent unevaluated update wrote just those, or if none touched them.
    /// Anything else is left to this node, since reading a version in between would give that a copy of its own.
    pub(super) fn pick_past_updates(&self, window: &Layout) -> Option<Arc<Self>> {
        /// Bounds the time that recording a read takes.
        const MAX_UPDATES: usize = 128;
        let mut update = self.as_update().filter(|_| window.shape.count() > 0)?;
        let (wanted, strides) = (bounds(&self.shape, window), self.shape.dense_strides());
        for _ in 0..MAX_UPDATES {
            let (base, written, values) = update;
            // An update takes whole slices across one axis.
            let misses = |(axis, own): (usize, &Positions)| {
                let first = written.offset / strides[axis];
                let last = first + (written.shape[axis] - 1) * (written.strides[axis] / strides[axis]);
                written.shape[axis] < self.shape[axis]
                    && (first.max(last) < own.first || own.last < first.min(last))
            };
            if !wanted.iter().flatten().enumerate().any(misses) {
                return (written.collapsed() == window.collapsed()).then(|| values.reshaped(window.shape));
            }
            let Some(earlier) = base.as_update() else { return Some(base.pick(window)) };
            update = earlier;
        }
        None
    }
}

#[cfg(test)]
#[test]
fn parts_of_one_layer_never_meet_and_a_tiling_takes_one() {
    let mut random = fastrand::Rng::with_seed(2);
    let whole = Layout::dense([6, 8].into());
    for _ in 0..500 {
        let mut slice = |layout: Layout, axis: usize| {
            let (start, step) = (random.i64(0..layout.shape[axis]), random.i64(1..3));
            layout.slice(axis, start, random.i64(1..=(layout.shape[axis] - start + step - 1) / step), step)
        };
        let mut parts: Vec<_> = (0..6).map(|number| slice(whole, number % 2)).collect();
        parts[4] = slice(parts[4], 1);
        parts[5] = slice(Layout::dense([[48].into(), [12, 4].into()][(parts[0].offset % 2) as usize]), 0);
        let mut seen = std::collections::BTreeSet::new();
        let layers = layers(&whole.shape, &parts);
        for (part, &layer) in parts.iter().zip(&layers) {
            assert!(part.positions().all(|position| seen.insert((layer, position))), "{parts:?}");
            assert!(layer == 0 || layers.contains(&(layer - 1)));
        }
    }
    let columns: Vec<_> = (0..8).rev().map(|column| whole.slice(1, column, 1, 1)).collect();
    assert_eq!(layers(&whole.shape, &columns), [0; 8]);
    assert_eq!(layers(&whole.shape, &[whole.slice(1, 0, 4, 2), whole.slice(1, 7, 4, -2)]), [0; 2]);
}
