//! Which items get memory. All others are recomputed inside each kernel that needs them.

use crate::graph::{Item, Op, Sketch};

/// More would strain registers and compile time for no gain in traffic.
pub const MOST_OPS: usize = 160;
pub const MOST_LOADS: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Inline,
    /// Stored, but nothing waits for it: a kernel that runs no later recomputes it.
    Optional,
    /// Stored, and always read from memory.
    Barrier,
    /// In memory from the start.
    Given,
}

/// Sorted item numbers.
pub type Cone = Vec<usize>;

pub struct Roles<'a> {
    pub items: &'a [Item],
    pub role: Vec<Role>,
    /// For each item, itself and all that computing it takes, down to what is read from memory.
    cones: Vec<Cone>,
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
    pub fn new(sketch: &'a Sketch) -> Self {
        let items = &sketch.items[..];
        let own_role = |item: &Item| match item.op {
            Op::Input { .. } => Role::Given,
            Op::Reduce(..) | Op::Assemble { .. } | Op::Matmul | Op::MixRows => Role::Barrier,
            _ => Role::Inline,
        };
        let mut roles = Self {
            items,
            role: items.iter().map(own_role).collect(),
            cones: Vec::new(),
            largest_source: Vec::new(),
        };
        sketch.roots.iter().for_each(|root| roles.raise(root.item, Role::Optional));
        for item in items.iter().filter(|item| matches!(item.op, Op::Matmul | Op::MixRows)) {
            item.inputs.iter().for_each(|&input| {
                roles.raise(super::tasks::opaque_operand(items, &item.op, input).0, Role::Barrier)
            });
        }
        roles
    }

    pub fn raise(&mut self, item: usize, role: Role) {
        self.role[item] = self.role[item].max(role);
    }

    pub fn is_loaded(&self, item: usize) -> bool {
        self.role[item] >= Role::Barrier
    }

    /// Whether it is much larger than all that it is computed from, so that storing it is a waste.
    pub fn is_expansion(&self, item: usize) -> bool {
        self.items[item].shape.count() > 2 * self.largest_source[item]
    }

    /// What a kernel takes in to use `item`, which it computes even if it has memory when `afresh`.
    pub fn reach(&self, item: usize, afresh: bool) -> impl Iterator<Item = usize> + Clone {
        let cone = if self.is_loaded(item) && !afresh { &[][..] } else { &self.cones[item] };
        cone.iter().copied().chain([item])
    }

    pub fn fits_a_kernel(&self, cone: &Cone) -> bool {
        cone.len() <= MOST_OPS && cone.iter().filter(|&&item| self.is_loaded(item)).count() <= MOST_LOADS
    }

    /// Finds every cone, and cuts those that would not fit a kernel.
    pub fn measure(&mut self) {
        self.cones.clear();
        self.largest_source.clear();
        for item in self.items {
            let elementwise = matches!(item.op, Op::Apply(_) | Op::Cast | Op::View(_));
            let inputs = if elementwise { &item.inputs[..] } else { &[] };
            let cone = loop {
                let cone = union(inputs.iter().flat_map(|&input| self.reach(input, false)));
                let uncut = inputs
                    .iter()
                    .copied()
                    .filter(|&input| !self.is_loaded(input) && !self.fits_a_kernel(&cone));
                match uncut.max_by_key(|&input| {
                    (
                        self.cones[input].len() > MOST_LOADS / 2,
                        !self.is_expansion(input),
                        self.cones[input].len(),
                    )
                }) {
                    Some(heaviest) => self.raise(heaviest, Role::Barrier),
                    None => break cone,
                }
            };
            let sources = cone
                .iter()
                .filter(|&&source| self.is_loaded(source))
                .map(|&source| self.items[source].shape.count());
            self.largest_source.push(sources.max().unwrap_or(1));
            self.cones.push(cone);
        }
    }

    /// Stores what several kernels compute, where reading it back is cheaper. Says if there was any.
    pub fn store_repeated(&mut self, kernels_computing: &[u32]) -> bool {
        const COSTLY_OPS: usize = 40;
        const COSTLY_STREAMS: usize = 3;
        let mut remaining: Vec<Cone> = Vec::with_capacity(self.items.len());
        let mut any = false;
        for (number, item) in self.items.iter().enumerate() {
            let inputs = item.inputs.iter().filter(|_| self.role[number] == Role::Inline);
            let mut cone = union(inputs.flat_map(|&input| remaining[input].iter().copied().chain([input])));
            let is_stream = |&&source: &&usize| {
                self.role[source] != Role::Inline && self.items[source].shape.count() >= item.shape.count()
            };
            let costly = cone.len() > COSTLY_OPS || cone.iter().filter(is_stream).count() > COSTLY_STREAMS;
            if costly
                && kernels_computing[number] > 1
                && matches!(item.op, Op::Apply(_))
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
