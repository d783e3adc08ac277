//! Folds an op into the one before it, where that can do both. Node numbers stay.

use crate::dtype::DType;
use crate::graph::{Call, GraphKey, KeyNode, Op, Part, Primitive, are_apart};
use crate::shape::{Dims, Layout};

const MAX_STORED_VERSIONS: usize = 8;
/// Adding without a sort keeps a sum for each element of the result. Past this, a sort takes less time and memory.
const MAX_SUMS_PER_KEY: i64 = 8;

struct Rewriter<'a> {
    key: &'a GraphKey,
    nodes: Vec<KeyNode>,
    uses: Vec<usize>,
    is_root: Vec<bool>,
    is_assigned: Vec<bool>,
    /// So many results of slice updates are held from outside that those in between stay unevaluated.
    has_many_versions: bool,
}

impl Rewriter<'_> {
    fn is_private(&self, node: usize) -> bool {
        self.uses[node] == 1 && !self.is_root[node]
    }

    /// Leaves in the node's place one that takes no work.
    fn take(&mut self, node: usize) -> KeyNode {
        let unused =
            KeyNode { op: Op::Scalar(0), inputs: Default::default(), shape: Dims::SCALAR, dtype: DType::F32 };
        std::mem::replace(&mut self.nodes[node], unused)
    }

    /// Ends one use of `node`. What then has none takes no work.
    fn release(&mut self, node: usize) {
        self.uses[node] -= 1;
        if self.uses[node] == 0 && !self.is_root[node] {
            self.take(node).inputs.into_iter().for_each(|input| self.release(input));
        }
    }

    /// A CPU thread stores single values in their order, which repeats without a sort and is far quicker.
    fn skip_sort(&mut self, number: usize) {
        let (nodes, scatter) = (&self.nodes, &self.nodes[number]);
        let Op::Call(Call::Scatter { adds, .. }) = scatter.op else { return };
        let mut sources = std::iter::successors(Some(scatter), |node| Some(&nodes[*node.inputs.first()?]));
        let Some(sort) = sources.find(|node| matches!(node.op, Op::Call(Call::Sort { .. }))) else { return };
        let (keys, count) = (sort.inputs[0], nodes[sort.inputs[0]].shape.count());
        let is_sparse = adds && scatter.shape.count() / MAX_SUMS_PER_KEY > count;
        if nodes[scatter.inputs[2]].shape.count() == count && !is_sparse {
            self.nodes[number].op = Op::Call(Call::Scatter { adds, is_sorted: false });
            self.uses[keys] += 2;
            for input in 0..2 {
                let sorted = std::mem::replace(&mut self.nodes[number].inputs[input], keys);
                self.release(sorted);
            }
        }
    }

    /// A result that is only rounded to another type is written in that type at once.
    fn fold_rounding(&mut self, number: usize) {
        let (cast, wide) = (self.nodes[number].dtype, self.nodes[number].inputs[0]);
        let rounds_once = match &self.nodes[wide].op {
            // Its users might have had it on the chip.
            Op::Reduce(..) => self.uses[number] == 0,
            Op::Concat { parts, .. } => parts.iter().all(|part| part.layer == 0),
            Op::Call(Call::Scatter { adds: true, .. }) => self.nodes[wide].inputs.len() == 3,
            _ => false,
        };
        let is_rounding = self.nodes[wide].dtype == cast.compute_type().dtype() && cast != DType::Bool;
        if rounds_once && is_rounding && self.is_private(wide) && !self.is_assigned[number] {
            self.nodes[number] = KeyNode { dtype: cast, ..self.take(wide) };
        }
    }

    /// Slice updates in a row share one copy of the buffer, until together they are as large as that.
    fn fold_updates(&mut self, last: usize) {
        let as_update = |node: &KeyNode| match &node.op {
            Op::Concat { parts, overwrites: true, .. } => Some((parts[1].layout, node.inputs[1])),
            _ => None,
        };
        let Some(update) = as_update(&self.nodes[last]) else { return };
        let (shape, mut base) = (self.nodes[last].shape, self.nodes[last].inputs[0]);
        let (mut room, mut updates) = (shape.count() - update.0.shape.count(), vec![update]);
        while let Some(update) = as_update(&self.nodes[base])
            && update.0.shape.count() <= room
            && self.is_private(base)
            && (self.has_many_versions || !self.key.is_held(base))
        {
            room -= update.0.shape.count();
            updates.push(update);
            base = self.take(base).inputs[0];
        }
        let (layouts, values): (Vec<_>, Vec<_>) = updates.into_iter().rev().unzip();
        let last_layer = if are_apart(&shape, &layouts) { 1 } else { layouts.len() };
        let parts = [Layout::dense(shape)].into_iter().chain(layouts).enumerate();
        let parts = parts.map(|(number, layout)| Part { layout, layer: number.min(last_layer) }).collect();
        self.nodes[last].op = Op::Concat { parts, gaps: false, overwrites: true };
        self.nodes[last].inputs = [base].into_iter().chain(values).collect();
    }

    /// A product plus a bias becomes one call.
    fn fold_bias(&mut self, number: usize) {
        let (nodes, sum) = (&self.nodes, &self.nodes[number]);
        let (Op::Apply(Primitive::Add), &[term, bias]) = (&sum.op, &sum.inputs[..]) else { return };
        let product = match &nodes[term].op {
            Op::View(layout) if layout.is_dense() && self.is_private(term) => nodes[term].inputs[0],
            _ => term,
        };
        let (Op::Call(Call::Matmul), &[rows, columns]) = (&nodes[product].op, &nodes[product].shape[..])
        else {
            return;
        };
        let is_aligned = !matches!(nodes[bias].op, Op::Input { alignment: ..16 }) && !self.is_assigned[bias];
        let fits = [sum.shape.last(), nodes[bias].shape.last()] == [Some(&columns); 2]
            && [sum.shape.count(), nodes[term].shape.count(), nodes[bias].shape.count() * rows]
                == [rows * columns; 3]
            && [product, bias, nodes[product].inputs[0]].iter().all(|&side| nodes[side].dtype == sum.dtype);
        let suits_library = sum.dtype != DType::F64 && rows > 1 && columns % 8 == 0 && is_aligned;
        if fits && suits_library && self.is_private(product) && !self.key.is_held(product) {
            let (shape, mut call) = (sum.shape, self.take(product));
            self.take(term);
            call.inputs.push(bias);
            self.nodes[number] = KeyNode { shape, ..call };
        }
    }
}

/// A matrix product reads what a plain copy was made from.
fn skip_copies(nodes: &mut [KeyNode], is_root: &[bool]) {
    let original = |nodes: &[KeyNode], copy: usize| {
        let source = (nodes[copy].op == Op::Cast && !is_root[copy]).then(|| nodes[copy].inputs[0])?;
        let is_plain =
            !matches!(&nodes[source].op, Op::View(layout) if !layout.is_dense() || layout.offset != 0);
        (is_plain && nodes[source].dtype == nodes[copy].dtype).then_some(source)
    };
    for product in 0..nodes.len() {
        for side in 0..if nodes[product].op == Op::Call(Call::Matmul) { 2 } else { 0 } {
            let operand = nodes[product].inputs[side];
            if let Some(source) = original(nodes, operand) {
                nodes[product].inputs[side] = source;
            } else if let Op::View(_) = nodes[operand].op
                && let Some(source) = original(nodes, nodes[operand].inputs[0])
            {
                nodes[operand].inputs[0] =
                    if let Op::View(_) = nodes[source].op { nodes[source].inputs[0] } else { source };
            }
        }
    }
}

/// The key's nodes, as they suit a GPU or else the CPU.
pub fn rewritten(key: &GraphKey, is_for_gpu: bool) -> Vec<KeyNode> {
    let count = key.nodes.len();
    let (mut uses, mut is_root, mut is_assigned) = (vec![0; count], vec![false; count], vec![false; count]);
    for root in &key.roots {
        (is_root[root.node], is_assigned[root.node]) = (true, root.destination.is_some());
    }
    let mut nodes = key.nodes.clone();
    skip_copies(&mut nodes, &is_root);
    nodes.iter().flat_map(|node| &node.inputs).for_each(|&input| uses[input] += 1);
    let is_version =
        |&node: &usize| matches!(nodes[node].op, Op::Concat { overwrites: true, .. }) && key.is_held(node);
    let has_many_versions = (0..count).filter(is_version).count() > MAX_STORED_VERSIONS;
    let mut rewriter = Rewriter { key, nodes, uses, is_root, is_assigned, has_many_versions };
    (0..count)
        .filter(|&number| key.nodes[number].op == Op::Cast)
        .for_each(|cast| rewriter.fold_rounding(cast));
    (0..count).rev().for_each(|node| rewriter.fold_updates(node));
    if !is_for_gpu {
        (0..count).for_each(|node| rewriter.skip_sort(node));
        return rewriter.nodes;
    }
    // Only a sum that is stored as it is gains: any other rides in the kernel that uses it.
    let operands = key.nodes.iter().flat_map(|node| super::calls::operands(&key.nodes, node));
    let stored = operands.map(|(operand, _)| operand).chain(key.roots.iter().map(|root| root.node));
    stored.for_each(|sum| rewriter.fold_bias(sum));
    rewriter.nodes
}
