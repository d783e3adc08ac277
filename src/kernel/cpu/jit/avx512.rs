//! A loop in AVX-512, where a vector fills a line. `k1` masks a partial vector, and `k2` to `k5` hold comparisons.

use super::assembler::{Assembler, RAX, RDX, inverted};
use super::listing::{Field, Lanes, Listing, Opcode, UNUSED, VectorInstruction, packed};
use crate::kernel::cpu::op::BLOCK;
use crate::kernel::cpu::scratch::LINE;
use crate::kernel::cpu::step::Tile;

const VBROADCASTSS: Opcode = packed(2, 0x18);
const VMOVAPS: Opcode = Opcode { prefix: 0, ..packed(1, 0x28) };
const VMOVNTDQ: Opcode = packed(1, 0xe7);

pub fn write(asm: &mut Assembler, listing: &Listing) {
    instructions(asm, &listing.setup, listing.lanes, false);
    match listing.leader {
        Some(leader) => along_lines(asm, listing, leader),
        None => along_elements(asm, listing),
    }
}

/// Whole vectors from the first element, then the rest.
fn along_elements(asm: &mut Assembler, listing: &Listing) {
    let Listing { len, lanes, folds, .. } = listing;
    let (together, rest) = (asm.interleaved * lanes, len % lanes);
    let step = if folds.is_empty() { together } else { together.max(BLOCK) };
    if *len >= step {
        asm.for_each(step, *len, |asm| {
            (0..step / together).for_each(|_| whole_vectors(asm, listing, asm.interleaved))
        });
    }
    (0..len % step / lanes).for_each(|_| whole_vectors(asm, listing, 1));
    if rest > 0 {
        asm.with_word(&[0xba], (1 << rest) - 1); // mov edx, mask
        partial_vector(asm, listing);
    }
    for &(first, to) in folds {
        asm.rewind();
        for from in [first, first + 1] {
            instructions(
                asm,
                &[VectorInstruction::Store { from, to, is_non_temporal: false }],
                *lanes,
                false,
            );
            asm.advance(*lanes);
        }
    }
}

/// The end of the line in which `leader` starts, its whole lines, and the start of its last.
fn along_lines(asm: &mut Assembler, listing: &Listing, leader: Tile) {
    const ONE_BIT: [u8; 5] = [0x31, 0xd2, 0x0f, 0xab, 0xc2]; // xor edx, edx; bts edx, eax
    assert!(listing.lanes * leader.dtype.size() == LINE && listing.len >= 2 * listing.lanes);
    asm.load_cursor(RAX, leader);
    asm.bytes(&[0x83, 0xe0, LINE as u8 - 1]); // and eax, LINE - 1
    asm.bytes(&[0xc1, 0xe8, leader.dtype.size().ilog2() as u8]); // shr eax, log2(size)
    asm.unless_zero(|asm| {
        asm.bytes(&ONE_BIT);
        asm.bytes(&[0xf7, 0xda, 0x48, 0xf7, 0xd8]); // neg edx; neg rax
        partial_vector(asm, listing);
        asm.advance(listing.lanes);
    });
    asm.for_each(listing.lanes, listing.len, |asm| whole_vectors(asm, listing, 1));
    // Turns the count of those done into that of those left, and back.
    let flip = |asm: &mut Assembler| asm.with_word(&[0xf7, 0xd8, 0x05], listing.len as i32); // neg eax; add eax, len
    flip(asm);
    asm.unless_zero(|asm| {
        asm.bytes(&ONE_BIT);
        asm.bytes(&[0xff, 0xca]); // dec edx
        flip(asm);
        partial_vector(asm, listing);
    });
}

fn whole_vectors(asm: &mut Assembler, listing: &Listing, count: usize) {
    for &instruction in &listing.body {
        let turns = if matches!(instruction, VectorInstruction::Broadcast(..)) { 1 } else { count };
        for turn in 0..turns {
            asm.turn = turn;
            instructions(asm, &[instruction], listing.lanes, false);
        }
    }
    asm.turn = 0;
    asm.advance(count * listing.lanes);
}

/// Of the lanes whose bits `edx` has.
fn partial_vector(asm: &mut Assembler, listing: &Listing) {
    asm.bytes(&[0xc5, 0xf8, 0x92, 0xca]); // kmovw k1, edx
    instructions(asm, &listing.body, listing.lanes, true);
}

fn instructions(asm: &mut Assembler, instructions: &[VectorInstruction], lanes: usize, is_partial: bool) {
    let access = |asm: &mut Assembler, opcode, vector, tile: Tile, masking| {
        asm.access(Field::Vector(vector), tile, evex(opcode, lanes * tile.dtype.size(), masking));
    };
    for &instruction in instructions {
        match instruction {
            VectorInstruction::Compute { opcode, fields, bytes, lanes, immediate } => {
                let masking = match lanes {
                    Lanes::All => 0,
                    Lanes::Compared => asm.number(Field::Comparison),
                    Lanes::Present => is_partial.into(),
                };
                asm.between(fields, evex(opcode, bytes, masking));
                asm.bytes(immediate.as_slice());
            }
            VectorInstruction::Blend { .. } => unreachable!("AVX-512 blends by a mask register"),
            VectorInstruction::Constant(vector, bits) => {
                asm.load_bits(bits);
                let broadcast = Opcode { wide: lanes == 8, ..packed(2, 0x7c) };
                asm.between([Field::Vector(vector), UNUSED, Field::Fixed(RDX)], evex(broadcast, 64, 0));
            }
            VectorInstruction::Broadcast(vector, bits) => {
                asm.with_constant(Field::Vector(vector), bits, evex(VBROADCASTSS, 64, 0));
            }
            VectorInstruction::Move { to, from } => {
                let fields @ [to, _, from] = [Field::Vector(to), UNUSED, Field::Vector(from)];
                if asm.number(to) != asm.number(from) {
                    asm.between(fields, evex(VMOVAPS, 64, 0));
                }
            }
            // Lanes past the ends become zeros, since stale subnormals would be slow.
            VectorInstruction::Load(vector, from) => {
                access(asm, move_unaligned(from, 0x6f), vector, from, u8::from(is_partial) * 0x81);
            }
            VectorInstruction::Store { from, to, is_non_temporal: true } if !is_partial => {
                access(asm, VMOVNTDQ, from, to, 0)
            }
            VectorInstruction::Store { from, to, .. } => {
                access(asm, move_unaligned(to, 0x7f), from, to, is_partial.into())
            }
            VectorInstruction::Prefetch(tile) => asm.prefetch(tile),
        }
    }
}

/// Writes up to the opcode. `masking` has the mask in its low bits, and zeroing in its top bit.
fn evex(opcode: Opcode, bytes: usize, masking: u8) -> impl FnOnce(&mut Assembler, [u8; 3]) {
    move |asm, [reg, vvvv, rm]| {
        asm.bytes(&[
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
}

/// vmovdqu8, 16, 32 or 64, so that a mask counts the tile's elements.
fn move_unaligned(tile: Tile, byte: u8) -> Opcode {
    let size = tile.dtype.size();
    Opcode { prefix: if size < 4 { 3 } else { 2 }, map: 1, wide: matches!(size, 2 | 8), byte }
}
