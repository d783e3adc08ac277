//! The instructions of a loop, and the registers that its vectors get.

use smallvec::{SmallVec, smallvec};

use crate::kernel::cpu::pattern::Pattern;
use crate::kernel::cpu::step::{OperandLocation, Tile};

/// The instruction sets that have loops.
#[derive(Clone, Copy, PartialEq)]
pub enum JitIsa {
    Avx2,
    Avx512,
}

impl JitIsa {
    pub fn vector_bytes(self) -> usize {
        if self == Self::Avx2 { 32 } else { 64 }
    }

    /// Whether its loops store around the caches. On a Zen 3, that stalls their loads and takes up to twice as long.
    pub fn has_non_temporal_stores(self) -> bool {
        self == Self::Avx512
    }

    fn registers(self) -> u8 {
        if self == Self::Avx2 { 16 } else { 32 }
    }
}

/// How many vectors a loop can work on at once, with their instructions taking turns.
pub const MAX_INTERLEAVED: usize = 4;

/// A vector that has no register yet.
pub type Vector = usize;

/// The fields of a VEX or EVEX instruction, as Intel's manual lists them.
#[derive(Clone, Copy)]
pub struct Opcode {
    /// None, 66, F3 or F2, as 0 to 3.
    pub prefix: u8,
    /// 0F, 0F38 or 0F3A, as 1 to 3.
    pub map: u8,
    pub wide: bool,
    pub byte: u8,
}

pub const fn packed(map: u8, byte: u8) -> Opcode {
    Opcode { prefix: 1, map, wide: false, byte }
}

#[derive(Clone, Copy)]
pub enum Field {
    Vector(Vector),
    /// This vector and the next hold a block of partial results. The elements at hand say which is meant.
    Partials(Vector),
    /// The mask register that holds the last comparison.
    Comparison,
    /// A general register or an extension of the opcode.
    Fixed(u8),
}

pub const UNUSED: Field = Field::Fixed(0);

/// Those that an instruction writes.
#[derive(Clone, Copy)]
pub enum Lanes {
    All,
    Compared,
    /// Those that hold elements of the tile.
    Present,
}

#[derive(Clone, Copy)]
pub enum VectorInstruction {
    /// The fields are ModRM's `reg`, `vvvv` and ModRM's `r/m`.
    Compute {
        opcode: Opcode,
        fields: [Field; 3],
        bytes: usize,
        lanes: Lanes,
        immediate: Option<u8>,
    },
    /// AVX2's, which has no mask registers.
    Blend {
        out: Vector,
        mask: Vector,
        yes: Vector,
        no: Vector,
    },
    Constant(Vector, u64),
    /// The same from memory, which is quick enough for the body.
    Broadcast(Vector, u32),
    Move {
        to: Vector,
        from: Vector,
    },
    Load(Vector, Tile),
    Store {
        from: Vector,
        to: Tile,
        is_non_temporal: bool,
    },
    /// Of the same elements in the next tile.
    Prefetch(Tile),
}

impl VectorInstruction {
    fn vectors(&self) -> SmallVec<[Vector; 4]> {
        let vector = |field| if let Field::Vector(vector) = field { Some(vector) } else { None };
        match *self {
            Self::Compute { fields, .. } => fields.into_iter().filter_map(vector).collect(),
            Self::Blend { out, mask, yes, no } => smallvec![out, mask, yes, no],
            Self::Move { to, from } => smallvec![to, from],
            Self::Constant(vector, _)
            | Self::Broadcast(vector, _)
            | Self::Load(vector, _)
            | Self::Store { from: vector, .. } => {
                smallvec![vector]
            }
            Self::Prefetch(_) => smallvec![],
        }
    }
}

/// What a loop does once, and then for each vector among `len` elements.
pub struct Listing {
    pub set: JitIsa,
    pub setup: Vec<VectorInstruction>,
    pub body: Vec<VectorInstruction>,
    /// The partial results of each fold, and where they go at the end.
    pub folds: Vec<(Vector, Tile)>,
    /// Of the streams that are not dense. With any, the loop is written out in full.
    pub patterns: Vec<(OperandLocation, Pattern)>,
    pub vector_count: usize,
    /// The elements of the compute type in a cache line.
    pub lanes: usize,
    pub len: usize,
    /// If there is one, each vector lies in one of its lines, and it has at least two lines' worth.
    pub leader: Option<Tile>,
}

impl Listing {
    /// In the order in which they get registers. Stores come first, since loads may have to wait for their addresses.
    pub fn busiest_cursors(&self) -> Vec<u32> {
        let mut cursors = Vec::new();
        for stores in [true, false] {
            for instruction in &self.body {
                if let (VectorInstruction::Store { to: tile, .. }, true)
                | (VectorInstruction::Load(_, tile), false) = (instruction, stores)
                    && !cursors.contains(&tile.home.cursor())
                {
                    cursors.push(tile.home.cursor());
                }
            }
        }
        cursors
    }

    /// Each vector's register in each of the `interleaved` copies of the body, if they suffice.
    ///
    /// The copies share their constants. Vectors of the setup keep their registers.
    pub fn allocate(&self, interleaved: usize) -> Option<Vec<Registers>> {
        let mut last_use = vec![0; self.vector_count];
        for (number, instruction) in self.body.iter().enumerate() {
            instruction.vectors().into_iter().for_each(|vector| last_use[vector] = number);
        }
        let mut free: Vec<u8> = (0..self.set.registers()).collect();
        let mut registers = vec![Registers::new(); self.vector_count];
        for vector in self.setup.iter().flat_map(VectorInstruction::vectors) {
            (registers[vector], last_use[vector]) = (smallvec![free.pop()?], usize::MAX);
        }
        for (number, instruction) in self.body.iter().enumerate() {
            // A move is then no instruction at all.
            if let &VectorInstruction::Move { to, from } = instruction
                && last_use[from] == number
                && registers[from].len() == interleaved
            {
                (registers[to], last_use[from]) = (registers[from].clone(), usize::MAX);
            }
            let count = if matches!(instruction, VectorInstruction::Broadcast(..)) { 1 } else { interleaved };
            for vector in instruction.vectors() {
                if registers[vector].is_empty() {
                    registers[vector] = free.drain(free.len().checked_sub(count)?..).collect();
                }
            }
            for vector in instruction.vectors() {
                if last_use[vector] == number {
                    last_use[vector] = usize::MAX;
                    free.extend(&registers[vector]);
                }
            }
        }
        Some(registers)
    }
}

/// One for all copies of the body, or one for each.
pub type Registers = SmallVec<[u8; MAX_INTERLEAVED]>;
