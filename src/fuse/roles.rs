//! Which nodes get memory. All others are recomputed inside each kernel that needs them.

use super::levels::{levels, sharing};
use crate::graph::{KeyNode, Op};

/// More would strain registers and compile time for no gain in traffic.
pub const MAX_OPS: usize = 160;
pub const MAX_LOADS: usize = 24;
/// A kernel waits for no more temporaries than this, unless together they are small.
const MAX_TERMS: usize = 4;
const MAX_SMALL_TERMS_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Inline,
    /// Stored, but nothing waits for it: a kernel that runs no later recomputes it.
    Optional,
    /// As `Optional` within its own level. Later levels wait for it, and read it from memory.
    Kept,
    /// Stored, and always read from memory.
    Materialised,
    /// In memory from the start.
    Given,
}

/// Sorted node numbers.
pub type Cone = Vec<usize>;

pub struct Roles<'a> {
    pub nodes: &'a [KeyNode],
    pub role: Vec<Role>,
    /// A reduction that some row needs another row's result of. Its users wait for its kernel to end.
    pub is_read_across_rows: Vec<bool>,
    /// A term of a sum that is stored in stages, so that its terms are not all in memory at once.
    pub is_term: Vec<bool>,
    uses: Vec<u32>,
    /// For each node, itself and all that computing it takes, down to what is read from memory.
    cones: Vec<Cone>,
    /// The same for a later level. Empty in a graph without layers.
    later_cones: Vec<Cone>,
    pub levels: Vec<u32>,
    sharing: Vec<usize>,
    /// The most elements in anything that it reads from memory.
    largest_source: Vec<i64>,
}

pub fn union(cones: impl Iterator<Item = usize>) -> Cone {
    let mut all: Cone = cones.collect();
    all.sort_unstable();
    all.dedup();
    all
}

impl<'a> Roles<'a> {
    pub fn new(nodes: &'a [KeyNode], roots: impl Iterator<Item = usize>) -> Self {
        let own_role = |node: &KeyNode| match node.op {
            Op::Input { .. } => Role::Given,
            ref op if op.needs_memory() => Role::Materialised,
            _ => Role::Inline,
        };
        let mut roles = Self {
            nodes,
            role: nodes.iter().map(own_role).collect(),
            is_read_across_rows: vec![false; nodes.len()],
            is_term: vec![false; nodes.len()],
            uses: vec![0; nodes.len()],
            cones: Vec::new(),
            later_cones: Vec::new(),
            levels: levels(nodes),
            sharing: Vec::new(),
            largest_source: Vec::new(),
        };
        roots.for_each(|root| roles.raise(root, Role::Optional));
        for (number, node) in nodes.iter().enumerate() {
            node.inputs.iter().for_each(|&input| roles.uses[input] += 1);
            let source = matches!(node.op, Op::Gather(_)).then(|| node.inputs[0]);
            source.into_iter().for_each(|source| roles.is_read_across_rows[source] = true);
            // A few elements of a layer's result must not keep all of it in memory.
            if source.is_some_and(|source| {
                nodes[source].op.is_layer() && nodes[source].bytes() > 64 * node.bytes()
            }) {
                roles.raise(number, Role::Materialised);
            }
            let stored = super::calls::operands(nodes, node).map(|(operand, _)| operand).chain(source);
            stored.for_each(|operand| roles.raise(operand, Role::Materialised));
        }
        if roles.levels.iter().any(|&level| level > 0) {
            roles.sharing = sharing(nodes, &roles.levels, &roles.role);
        }
        roles
    }

    pub fn raise(&mut self, node: usize, role: Role) {
        self.role[node] = self.role[node].max(role);
    }

    pub fn is_loaded(&self, node: usize) -> bool {
        self.role[node] >= Role::Materialised
    }

    /// Whether it is much larger than all that it is computed from, so that storing it is a waste.
    pub fn is_expansion(&self, node: usize) -> bool {
        self.nodes[node].shape.count() > 2 * self.largest_source[node]
    }

    /// Whether a kernel of `level` can only read it from memory.
    pub fn is_loaded_at(&self, node: usize, level: u32) -> bool {
        self.is_loaded(node) || self.role[node] == Role::Kept && self.levels[node] < level
    }

    /// What computing `node` takes, even if it has memory.
    pub fn cone(&self, node: usize) -> &Cone {
        &self.cones[node]
    }

    /// What a kernel of `level` takes in to use `node`.
    pub fn reach(&self, node: usize, level: u32) -> impl Iterator<Item = usize> + Clone {
        let cones = if self.levels[node] < level { &self.later_cones } else { &self.cones };
        let cone = if self.is_loaded_at(node, level) { &[][..] } else { &cones[node] };
        cone.iter().copied().chain([node])
    }

    /// Whether storing an activation moves fewer bytes than computing it at each level that needs it.
    fn is_worth_keeping(&self, number: usize) -> bool {
        let (node, cone) = (&self.nodes[number], &self.later_cones[number]);
        let sources =
            cone.iter().filter(|&&source| self.role[source] >= Role::Kept).map(|&source| &self.nodes[source]);
        let count = node.shape.count();
        let read: usize = sources
            .clone()
            .map(|source| source.shape.count().min(count) as usize * source.dtype.size())
            .sum();
        let is_cheaper = match self.sharing[number] {
            ..2 => false,
            2 => 4 * read >= 9 * node.bytes(),
            _ => 4 * read >= 5 * node.bytes(),
        };
        is_cheaper
            && sources
                .into_iter()
                .any(|source| matches!(source.op, Op::Call(_)) && source.shape.count() >= count)
    }

    pub fn fits_a_kernel(&self, cone: &Cone) -> bool {
        cone.len() <= MAX_OPS
            && cone.iter().filter(|&&node| self.role[node] >= Role::Kept).count() <= MAX_LOADS
    }

    /// Whether too many temporaries as large as `node` stay in memory only for its `cone`. It notes them.
    fn find_terms(&mut self, node: usize, cone: &Cone) -> bool {
        let nodes = self.nodes;
        let terms = cone.iter().copied().filter(|&term| {
            nodes[term].op.needs_memory()
                && self.uses[term] == 1
                && nodes[term].shape.count() >= nodes[node].shape.count()
        });
        let are_many = terms.clone().count() > MAX_TERMS
            && terms.clone().map(|term| nodes[term].bytes()).sum::<usize>() > MAX_SMALL_TERMS_BYTES;
        terms.filter(|_| are_many).for_each(|term| self.is_term[term] = true);
        are_many
    }

    /// Finds every cone, and cuts those that would not fit a kernel or would hold too much memory.
    pub fn measure(&mut self) {
        self.cones.clear();
        self.later_cones.clear();
        self.largest_source.clear();
        for (number, node) in self.nodes.iter().enumerate() {
            let is_elementwise = !matches!(node.op, Op::Reduce(..) | Op::Concat { .. } | Op::Call(_));
            let (inputs, level) = (if is_elementwise { &node.inputs[..] } else { &[] }, self.levels[number]);
            let cone = loop {
                let cone = union(inputs.iter().flat_map(|&input| self.reach(input, level)));
                let fits = !self.find_terms(number, &cone) && self.fits_a_kernel(&cone);
                let uncut = inputs.iter().copied().filter(|&input| !fits && !self.is_loaded_at(input, level));
                match uncut.max_by_key(|&input| {
                    (
                        self.cones[input].len() > MAX_LOADS / 2,
                        !self.is_expansion(input),
                        self.cones[input].len(),
                    )
                }) {
                    Some(heaviest) => self.raise(heaviest, Role::Materialised),
                    None => break cone,
                }
            };
            let sources = cone
                .iter()
                .filter(|&&source| self.role[source] >= Role::Kept)
                .map(|&source| self.nodes[source].shape.count());
            self.largest_source.push(sources.max().unwrap_or(1));
            self.cones.push(cone);
            if !self.sharing.is_empty() {
                self.later_cones.push(union(inputs.iter().flat_map(|&input| self.reach(input, u32::MAX))));
                if self.is_worth_keeping(number) {
                    self.raise(number, Role::Kept);
                }
            }
        }
    }

    /// Stores what several kernels compute, where reading it back is cheaper. Says if there was any.
    pub fn store_repeated(&mut self, kernels_computing: &[u32]) -> bool {
        const COSTLY_OPS: usize = 40;
        const COSTLY_STREAMS: usize = 3;
        const SHARERS: i64 = 32;
        let mut remaining: Vec<Cone> = Vec::with_capacity(self.nodes.len());
        let mut any = false;
        for (number, node) in self.nodes.iter().enumerate() {
            let inputs = node.inputs.iter().filter(|_| self.role[number] == Role::Inline);
            // A value that many elements share, as a channel's statistics are, is cheap whatever it takes.
            let behind = |input: usize| {
                let is_shared = self.nodes[input].shape.count() * SHARERS <= node.shape.count();
                if is_shared { &[][..] } else { &remaining[input] }
            };
            let mut cone = union(inputs.flat_map(|&input| behind(input).iter().copied().chain([input])));
            let is_stream = |&&source: &&usize| {
                self.role[source] != Role::Inline && self.nodes[source].shape.count() >= node.shape.count()
            };
            let costly = cone.len() > COSTLY_OPS || cone.iter().filter(is_stream).count() > COSTLY_STREAMS;
            if costly
                && kernels_computing[number] > 1
                && matches!(node.op, Op::Apply(_))
                && !self.is_expansion(number)
            {
                self.raise(number, Role::Optional);
                cone.clear();
                any = true;
            }
            remaining.push(cone);
        }
        any
    }
}
