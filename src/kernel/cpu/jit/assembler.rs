//! Writes the bytes that all instruction sets share: a loop's frame, its jumps and its addresses.
//!
//! `rdi` and `rsi` point at the cursors of this tile and the next, `rax` counts elements, and `rdx` is a spare.

use super::listing::{Field, Listing, Registers};
use crate::kernel::cpu::op::BLOCK;
use crate::kernel::cpu::pattern::Pattern;
use crate::kernel::cpu::step::{CursorOffset, OperandLocation, Tile};

pub const RAX: u8 = 0;
pub const RDX: u8 = 2;
const RSI: u8 = 6;
const RDI: u8 = 7;
/// The general registers that hold cursors. All but the first five must be saved.
const BASES: [u8; 11] = [1, 8, 9, 10, 11, 3, 5, 12, 13, 14, 15];

/// Code that lacks only the offsets of its homes.
pub struct Loop {
    code: Vec<u8>,
    /// Where in the code each belongs.
    offsets: Vec<(usize, OperandLocation)>,
}

impl Loop {
    pub fn homes(&self) -> impl Iterator<Item = OperandLocation> {
        self.offsets.iter().map(|&(_, home)| home)
    }

    pub fn linked(mut self, mut place: impl FnMut(OperandLocation) -> CursorOffset) -> Vec<u8> {
        for (at, home) in self.offsets {
            let word = self.code[at..].first_chunk_mut().expect("an offset has its word");
            *word = u32::from_le_bytes(*word).wrapping_add(place(home).offset).to_le_bytes();
        }
        self.code
    }
}

pub struct Assembler {
    made: Loop,
    registers: Vec<Registers>,
    /// Which one each of `BASES` holds.
    cursors: Vec<u32>,
    patterns: Vec<(OperandLocation, Pattern)>,
    /// The elements that the code so far goes past, with each loop counted once.
    advanced: usize,
    lanes: usize,
    /// How many vectors the body can work on at once, and which of them the next instruction is for.
    pub interleaved: usize,
    pub turn: usize,
    /// Each constant, after the word in the code that must point at it.
    constants: Vec<(usize, u32)>,
}

/// A function around the instructions that `write` gives for `listing`. None if the registers do not suffice.
pub fn assemble(listing: &Listing, interleaved: usize, write: fn(&mut Assembler, &Listing)) -> Option<Loop> {
    let mut cursors = listing.busiest_cursors();
    cursors.truncate(BASES.len());
    let made = Loop { code: Vec::new(), offsets: Vec::new() };
    let mut asm = Assembler {
        made,
        registers: listing.allocate(interleaved)?,
        cursors: cursors.clone(),
        patterns: listing.patterns.clone(),
        advanced: 0,
        lanes: listing.lanes,
        interleaved,
        turn: 0,
        constants: Vec::new(),
    };
    asm.bytes(&[0xf3, 0x0f, 0x1e, 0xfa]); // endbr64
    asm.rewind();
    let saved = BASES.get(5..cursors.len()).unwrap_or_default();
    saved.iter().for_each(|&base| asm.bytes(&[0x40 | base >> 3, 0x50 | base & 7])); // push base
    BASES.into_iter().zip(cursors).for_each(|(base, cursor)| asm.load_entry(base, RDI, cursor));
    write(&mut asm, listing);
    saved.iter().rev().for_each(|&base| asm.bytes(&[0x40 | base >> 3, 0x58 | base & 7])); // pop base
    asm.bytes(&[0xc5, 0xf8, 0x77, 0xc3]); // vzeroupper; ret
    for (end, bits) in std::mem::take(&mut asm.constants) {
        asm.made.code.resize(asm.made.code.len().next_multiple_of(size_of::<u32>()), 0);
        asm.point_here(end);
        asm.bytes(&bits.to_le_bytes());
    }
    Some(asm.made)
}

impl Assembler {
    pub fn bytes(&mut self, bytes: &[u8]) {
        self.made.code.extend(bytes);
    }

    pub fn with_word(&mut self, bytes: &[u8], word: i32) {
        self.bytes(bytes);
        self.bytes(&word.to_le_bytes());
    }

    pub fn number(&self, field: Field) -> u8 {
        match field {
            Field::Vector(vector) => self.registers[vector][self.turn % self.registers[vector].len()],
            Field::Partials(first) => self.registers[first + self.position() % BLOCK / self.lanes][0],
            Field::Comparison => 2 + self.turn as u8,
            Field::Fixed(number) => number,
        }
    }

    /// add rax, elements
    pub fn advance(&mut self, elements: usize) {
        self.bytes(&[0x48, 0x83, 0xc0, elements as u8]);
        self.advanced += elements;
    }

    /// xor eax, eax
    pub fn rewind(&mut self) {
        self.bytes(&[0x31, 0xc0]);
        self.advanced = 0;
    }

    /// Runs `code`, which advances by `step`, as often as that fits into `len`: at least once.
    pub fn for_each(&mut self, step: usize, len: usize, mut code: impl FnMut(&mut Self)) {
        if !self.patterns.is_empty() {
            return (0..len / step).for_each(|_| code(self));
        }
        let start = self.made.code.len();
        code(self);
        self.with_word(&[0x48, 0x3d], (len - step) as i32); // cmp rax, last
        self.with_word(&[0x0f, 0x86], start as i32 - (self.made.code.len() + 6) as i32); // jbe start
    }

    /// The number of the first element at hand, in the first round of a loop.
    fn position(&self) -> usize {
        self.advanced + self.turn * self.lanes
    }

    /// From `rax` elements into `tile`, to those at hand.
    fn displacement(&self, tile: Tile) -> i32 {
        let dense = |elements: usize| (elements * tile.dtype.size()) as isize;
        let pattern = self.patterns.iter().find(|(home, _)| *home == tile.home);
        let offset =
            pattern.map_or(dense(self.position()), |(_, pattern)| pattern.offset_of(self.position()));
        (offset - dense(self.advanced)) as i32
    }

    /// Skips `code` if the last result was zero.
    pub fn unless_zero(&mut self, code: impl FnOnce(&mut Self)) {
        self.with_word(&[0x0f, 0x84], 0); // jz end
        let start = self.made.code.len();
        code(self);
        self.point_here(start);
    }

    /// Fills in the relative address that comes before `end`.
    fn point_here(&mut self, end: usize) {
        let distance = (self.made.code.len() - end) as i32;
        self.made.code[end - 4..end].copy_from_slice(&distance.to_le_bytes());
    }

    /// An instruction between a register and a constant that follows the code. `prefix` is as for [`Self::between`].
    pub fn with_constant(&mut self, field: Field, bits: u32, prefix: impl FnOnce(&mut Self, [u8; 3])) {
        let reg = self.number(field);
        prefix(self, [reg, 0, 0]);
        self.with_word(&[0x05 | (reg & 7) << 3], 0); // [rip + distance]
        self.constants.push((self.made.code.len(), bits));
    }

    /// mov rdx, bits
    pub fn load_bits(&mut self, bits: u64) {
        self.bytes(&[0x48, 0xba]);
        self.bytes(&bits.to_le_bytes());
    }

    pub fn load_cursor(&mut self, to: u8, of: Tile) {
        self.load_entry(to, RDI, of.home.cursor());
    }

    /// mov to, [table + cursor * 8]
    fn load_entry(&mut self, to: u8, table: u8, cursor: u32) {
        self.with_word(&[0x48 | to >> 3 << 2, 0x8b, 0x80 | (to & 7) << 3 | table], cursor as i32 * 8);
    }

    /// Of the same elements in the next tile.
    pub fn prefetch(&mut self, tile: Tile) {
        self.load_entry(RDX, RSI, tile.home.cursor());
        // prefetcht0 [rdx + rax * size + displacement]
        self.with_word(&[0x0f, 0x18, 0x8c, scaled_index(RDX, tile)], self.displacement(tile));
    }

    /// An instruction between two registers. `prefix` writes it up to its opcode, from the three fields.
    pub fn between(&mut self, fields: [Field; 3], prefix: impl FnOnce(&mut Self, [u8; 3])) {
        let numbers @ [reg, _, rm] = fields.map(|field| self.number(field));
        prefix(self, numbers);
        self.bytes(&[0xc0 | (reg & 7) << 3 | rm & 7]);
    }

    /// The same between a register and `tile`, at `[base + rax * size + offset]`.
    pub fn access(&mut self, field: Field, tile: Tile, prefix: impl FnOnce(&mut Self, [u8; 3])) {
        let held = self.cursors.iter().position(|&cursor| cursor == tile.home.cursor());
        let (base, reg) = (held.map_or(RDX, |position| BASES[position]), self.number(field));
        if base == RDX {
            self.load_cursor(RDX, tile);
        }
        prefix(self, [reg, 0, base]);
        self.with_word(&[0x84 | (reg & 7) << 3, scaled_index(base, tile)], self.displacement(tile));
        self.made.offsets.push((self.made.code.len() - 4, tile.home));
    }
}

/// The SIB byte of `base + rax * size`.
fn scaled_index(base: u8, tile: Tile) -> u8 {
    (tile.dtype.size().ilog2() as u8) << 6 | base & 7
}

/// A bit of a register's number, as prefixes hold it.
pub fn inverted(number: u8, bit: u8) -> u8 {
    !number >> bit & 1
}
