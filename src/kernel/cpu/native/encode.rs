//! Gives vectors their registers, and writes AVX-512 instructions and the loop around them as bytes.
//!
//! `rdi` and `rsi` point at the cursors of this tile and the next, `rax` counts elements, and `rdx`
//! is a spare. `k1` masks a partial vector, and `k2` holds comparisons.

use crate::kernel::cpu::scratch::LINE;
use crate::kernel::cpu::step::{Home, Place, Tile};

/// A vector that has no register yet.
pub type Vector = usize;

/// The fields of an EVEX instruction, as Intel's manual lists them.
#[derive(Clone, Copy)]
pub struct Opcode {
    /// None, 66, F3 or F2, as 0 to 3.
    pub prefix: u8,
    /// 0F, 0F38 or 0F3A, as 1 to 3.
    pub map: u8,
    pub wide: bool,
    pub byte: u8,
}

#[derive(Clone, Copy)]
pub enum Field {
    Vector(Vector),
    /// A mask, a general register or an extension of the opcode.
    Fixed(u8),
}

pub const COMPARISON: Field = Field::Fixed(2);
pub const UNUSED: Field = Field::Fixed(0);
const RAX: u8 = 0;
const RDX: u8 = 2;
const RSI: u8 = 6;
const RDI: u8 = 7;
/// The general registers that hold cursors. All but the first five must be saved.
const BASES: [u8; 11] = [1, 8, 9, 10, 11, 3, 5, 12, 13, 14, 15];

#[derive(Clone, Copy)]
pub enum Instruction {
    /// The fields are ModRM's `reg`, `vvvv` and ModRM's `r/m`.
    Compute {
        opcode: Opcode,
        fields: [Field; 3],
        bytes: usize,
        where_compared: bool,
        immediate: Option<u8>,
    },
    Constant(Vector, u64),
    Load(Vector, Tile),
    Store {
        from: Vector,
        to: Tile,
        bypasses: bool,
    },
    /// Of the same elements in the next tile.
    Prefetch(Tile),
}

impl Instruction {
    fn vectors(&self) -> impl Iterator<Item = Vector> {
        let fields = match *self {
            Self::Compute { fields, .. } => fields,
            Self::Constant(vector, _) | Self::Load(vector, _) | Self::Store { from: vector, .. } => {
                [Field::Vector(vector), UNUSED, UNUSED]
            }
            Self::Prefetch(_) => [UNUSED; 3],
        };
        fields
            .into_iter()
            .filter_map(|field| if let Field::Vector(vector) = field { Some(vector) } else { None })
    }
}

/// What a loop does once, and then for each vector of `lanes` among `len` elements.
pub struct Listing {
    pub setup: Vec<Instruction>,
    pub body: Vec<Instruction>,
    pub vector_count: usize,
    pub lanes: usize,
    pub len: usize,
    /// If there is one, each vector lies in one of its lines, and it has at least two lines' worth.
    pub leader: Option<Tile>,
}

/// Code that lacks only the offsets of its homes.
pub struct Loop {
    code: Vec<u8>,
    /// Where in the code each belongs.
    offsets: Vec<(usize, Home)>,
}

impl Loop {
    pub fn homes(&self) -> impl Iterator<Item = Home> {
        self.offsets.iter().map(|&(_, home)| home)
    }

    pub fn linked(mut self, mut place: impl FnMut(Home) -> Place) -> Vec<u8> {
        for (at, home) in self.offsets {
            self.code[at..at + 4].copy_from_slice(&place(home).offset.to_le_bytes());
        }
        self.code
    }
}

impl Listing {
    /// None if the registers do not suffice.
    pub fn encode(&self) -> Option<Loop> {
        let mut encoder = Encoder {
            made: Loop { code: Vec::new(), offsets: Vec::new() },
            registers: self.allocate()?,
            lanes: self.lanes,
            is_partial: false,
            cursors: self.busiest_cursors(),
        };
        encoder.bytes(&[0xf3, 0x0f, 0x1e, 0xfa, 0x31, 0xc0]); // endbr64; xor eax, eax
        let saved = BASES.get(5..encoder.cursors.len()).unwrap_or_default();
        saved.iter().for_each(|&base| encoder.bytes(&[0x40 | base >> 3, 0x50 | base & 7])); // push base
        for (base, cursor) in BASES.into_iter().zip(encoder.cursors.clone()) {
            encoder.load_cursor(base, RDI, cursor);
        }
        encoder.instructions(&self.setup);
        match self.leader {
            Some(leader) => encoder.along_lines(&self.body, leader),
            None => encoder.along_elements(&self.body, self.len),
        }
        saved.iter().rev().for_each(|&base| encoder.bytes(&[0x40 | base >> 3, 0x58 | base & 7])); // pop base
        encoder.bytes(&[0xc5, 0xf8, 0x77, 0xc3]); // vzeroupper; ret
        Some(encoder.made)
    }

    /// Those that stay in `BASES`. Stores come first, since loads may have to wait for their addresses.
    fn busiest_cursors(&self) -> Vec<u32> {
        let mut cursors = Vec::new();
        for stores in [true, false] {
            for instruction in &self.body {
                if let (Instruction::Store { to: tile, .. }, true) | (Instruction::Load(_, tile), false) =
                    (instruction, stores)
                    && !cursors.contains(&tile.home.cursor())
                {
                    cursors.push(tile.home.cursor());
                }
            }
        }
        cursors.truncate(BASES.len());
        cursors
    }

    /// Each vector's register. Those of the setup keep theirs.
    fn allocate(&self) -> Option<Vec<u8>> {
        let mut last_use = vec![0; self.vector_count];
        for (number, instruction) in self.body.iter().enumerate() {
            instruction.vectors().for_each(|vector| last_use[vector] = number);
        }
        let (mut free, mut registers): (Vec<u8>, _) = ((0..32).collect(), vec![None; self.vector_count]);
        for vector in self.setup.iter().flat_map(Instruction::vectors) {
            (registers[vector], last_use[vector]) = (Some(free.pop()?), usize::MAX);
        }
        for (number, instruction) in self.body.iter().enumerate() {
            for vector in instruction.vectors() {
                registers[vector] = Some(registers[vector].or_else(|| free.pop())?);
            }
            for vector in instruction.vectors() {
                if last_use[vector] == number {
                    last_use[vector] = usize::MAX;
                    free.extend(registers[vector]);
                }
            }
        }
        registers.into_iter().collect()
    }
}

struct Encoder {
    made: Loop,
    registers: Vec<u8>,
    lanes: usize,
    is_partial: bool,
    /// Which one each of `BASES` holds.
    cursors: Vec<u32>,
}

impl Encoder {
    fn bytes(&mut self, bytes: &[u8]) {
        self.made.code.extend(bytes);
    }

    fn with_word(&mut self, bytes: &[u8], word: i32) {
        self.bytes(bytes);
        self.bytes(&word.to_le_bytes());
    }

    /// Whole vectors from the first of `len` elements, then the rest.
    fn along_elements(&mut self, body: &[Instruction], len: usize) {
        let rest = len % self.lanes;
        if len > rest {
            self.whole_vectors(body, len);
        }
        if rest > 0 {
            self.with_word(&[0xba], (1 << rest) - 1); // mov edx, mask
            self.partial_vector(body);
        }
    }

    /// The end of the line in which `leader` starts, its whole lines, and the start of its last.
    fn along_lines(&mut self, body: &[Instruction], leader: Tile) {
        const ONE_BIT: [u8; 5] = [0x31, 0xd2, 0x0f, 0xab, 0xc2]; // xor edx, edx; bts edx, eax
        assert!(self.lanes * leader.dtype.size() == LINE && leader.len >= 2 * self.lanes);
        self.load_cursor(RAX, RDI, leader.home.cursor());
        self.bytes(&[0x83, 0xe0, LINE as u8 - 1]); // and eax, LINE - 1
        self.bytes(&[0xc1, 0xe8, leader.dtype.size().ilog2() as u8]); // shr eax, log2(size)
        self.unless_zero(|this| {
            this.bytes(&ONE_BIT);
            this.bytes(&[0xf7, 0xda, 0x48, 0xf7, 0xd8]); // neg edx; neg rax
            this.partial_vector(body);
            this.next_vector();
        });
        self.whole_vectors(body, leader.len);
        // Turns the count of those done into that of those left, and back.
        let flip = |this: &mut Self| this.with_word(&[0xf7, 0xd8, 0x05], leader.len as i32); // neg eax; add eax, len
        flip(self);
        self.unless_zero(|this| {
            this.bytes(&ONE_BIT);
            this.bytes(&[0xff, 0xca]); // dec edx
            flip(this);
            this.partial_vector(body);
        });
    }

    /// One, and then as many as end within `len`.
    fn whole_vectors(&mut self, body: &[Instruction], len: usize) {
        let start = self.made.code.len();
        self.instructions(body);
        self.next_vector();
        self.with_word(&[0x48, 0x3d], (len - self.lanes) as i32); // cmp rax, len - lanes
        self.with_word(&[0x0f, 0x86], start as i32 - (self.made.code.len() + 6) as i32); // jbe start
    }

    /// Of the lanes whose bits `edx` has.
    fn partial_vector(&mut self, body: &[Instruction]) {
        self.bytes(&[0xc5, 0xf8, 0x92, 0xca]); // kmovw k1, edx
        self.is_partial = true;
        self.instructions(body);
        self.is_partial = false;
    }

    fn next_vector(&mut self) {
        self.bytes(&[0x48, 0x83, 0xc0, self.lanes as u8]); // add rax, lanes
    }

    /// Skips `code` if the last result was zero.
    fn unless_zero(&mut self, code: impl FnOnce(&mut Self)) {
        self.with_word(&[0x0f, 0x84], 0); // jz end
        let start = self.made.code.len();
        code(self);
        let distance = (self.made.code.len() - start) as i32;
        self.made.code[start - 4..start].copy_from_slice(&distance.to_le_bytes());
    }

    fn number(&self, field: Field) -> u8 {
        match field {
            Field::Vector(vector) => self.registers[vector],
            Field::Fixed(number) => number,
        }
    }

    fn instructions(&mut self, instructions: &[Instruction]) {
        for &instruction in instructions {
            match instruction {
                Instruction::Compute { opcode, fields, bytes, where_compared, immediate } => {
                    self.compute(
                        opcode,
                        fields,
                        bytes,
                        if where_compared { self.number(COMPARISON) } else { 0 },
                    );
                    self.bytes(immediate.as_slice());
                }
                Instruction::Constant(vector, bits) => {
                    self.bytes(&[0x48, 0xba]); // mov rdx, bits
                    self.bytes(&bits.to_le_bytes());
                    let broadcast = Opcode { prefix: 1, map: 2, wide: self.lanes == 8, byte: 0x7c };
                    self.compute(broadcast, [Field::Vector(vector), UNUSED, Field::Fixed(RDX)], 64, 0);
                }
                Instruction::Load(vector, from) => {
                    // Lanes past the ends become zeros, since stale subnormals would be slow.
                    self.access(move_unaligned(from, 0x6f), vector, from, u8::from(self.is_partial) * 0x81);
                }
                Instruction::Store { from, to, bypasses: true } if !self.is_partial => {
                    self.access(Opcode { prefix: 1, map: 1, wide: false, byte: 0xe7 }, from, to, 0); // vmovntdq
                }
                Instruction::Store { from, to, .. } => {
                    self.access(move_unaligned(to, 0x7f), from, to, self.is_partial.into())
                }
                Instruction::Prefetch(tile) => {
                    self.load_cursor(RDX, RSI, tile.home.cursor());
                    self.bytes(&[0x0f, 0x18, 0x0c, scaled_index(RDX, tile)]); // prefetcht0 [rdx + rax * size]
                }
            }
        }
    }

    /// Up to the opcode. `masking` has the mask in its low bits, and zeroing in its top bit.
    fn evex(&mut self, opcode: Opcode, [reg, vvvv, rm]: [u8; 3], bytes: usize, masking: u8) {
        let inverted = |number: u8, bit: u8| !number >> bit & 1;
        self.bytes(&[
            0x62,
            inverted(reg, 3) << 7
                | inverted(rm, 4) << 6
                | inverted(rm, 3) << 5
                | inverted(reg, 4) << 4
                | opcode.map,
            u8::from(opcode.wide) << 7 | (!vvvv & 15) << 3 | 4 | opcode.prefix,
            (bytes.ilog2() as u8 - 4) << 5 | inverted(vvvv, 4) << 3 | masking,
            opcode.byte,
        ]);
    }

    fn compute(&mut self, opcode: Opcode, fields: [Field; 3], bytes: usize, masking: u8) {
        let numbers @ [reg, _, rm] = fields.map(|field| self.number(field));
        self.evex(opcode, numbers, bytes, masking);
        self.bytes(&[0xc0 | (reg & 7) << 3 | rm & 7]);
    }

    /// mov to, [table + cursor * 8]
    fn load_cursor(&mut self, to: u8, table: u8, cursor: u32) {
        self.with_word(&[0x48 | to >> 3 << 2, 0x8b, 0x80 | (to & 7) << 3 | table], cursor as i32 * 8);
    }

    /// At `[base + rax * size + offset]`.
    fn access(&mut self, opcode: Opcode, vector: Vector, tile: Tile, masking: u8) {
        let (cursor, reg) = (tile.home.cursor(), self.registers[vector]);
        let base =
            self.cursors.iter().position(|&held| held == cursor).map_or(RDX, |position| BASES[position]);
        if base == RDX {
            self.load_cursor(RDX, RDI, cursor);
        }
        self.evex(opcode, [reg, 0, base], self.lanes * tile.dtype.size(), masking);
        self.with_word(&[0x84 | (reg & 7) << 3, scaled_index(base, tile)], 0);
        self.made.offsets.push((self.made.code.len() - 4, tile.home));
    }
}

/// The SIB byte of `base + rax * size`.
fn scaled_index(base: u8, tile: Tile) -> u8 {
    (tile.dtype.size().ilog2() as u8) << 6 | base & 7
}

/// vmovdqu8, 16, 32 or 64, so that a mask counts the tile's elements.
fn move_unaligned(tile: Tile, byte: u8) -> Opcode {
    let size = tile.dtype.size();
    Opcode { prefix: if size < 4 { 3 } else { 2 }, map: 1, wide: matches!(size, 2 | 8), byte }
}
