//! A loop in AVX2, where two vectors fill a line. With no masks, the rest goes in pieces of 8, 4, 2 and 1.

use super::assembler::{Assembler, RDX, inverted};
use super::listing::{Field, Listing, Opcode, UNUSED, VectorInstruction, packed};
use crate::kernel::cpu::scratch::LINE;

pub fn write(asm: &mut Assembler, Listing { setup, body, lanes, len, .. }: &Listing) {
    let pass = |asm: &mut Assembler, elements: usize, prefetches: bool| {
        let is_due = |instruction: &&VectorInstruction| {
            prefetches || !matches!(instruction, VectorInstruction::Prefetch(_))
        };
        body.iter().filter(is_due).for_each(|&due| instruction(asm, due, *lanes, elements));
        asm.advance(elements);
    };
    setup.iter().for_each(|&once| instruction(asm, once, *lanes, lanes / 2));
    if len >= lanes {
        asm.for_each(*lanes, *len, |asm| {
            pass(asm, lanes / 2, true);
            pass(asm, lanes / 2, false);
        });
    }
    let pieces = (0..lanes.ilog2()).rev().map(|log2| 1 << log2);
    pieces.filter(|elements| len & elements != 0).for_each(|elements| pass(asm, elements, true));
}

/// For the next `elements`.
fn instruction(asm: &mut Assembler, instruction: VectorInstruction, lanes: usize, elements: usize) {
    match instruction {
        VectorInstruction::Compute { opcode, fields, bytes, immediate, .. } => {
            asm.between(fields, vex(opcode, bytes));
            asm.bytes(immediate.as_slice());
        }
        VectorInstruction::Blend { out, mask, yes, no } => {
            asm.between([out, no, yes].map(Field::Vector), vex(packed(3, 0x4a), 32)); // vblendvps
            asm.bytes(&[asm.number(Field::Vector(mask)) << 4]);
        }
        VectorInstruction::Constant(vector, bits) => {
            let (vmovq, vector) = (Opcode { wide: true, ..packed(1, 0x6e) }, Field::Vector(vector));
            asm.load_bits(bits);
            asm.between([vector, UNUSED, Field::Fixed(RDX)], vex(vmovq, 16));
            asm.between([vector, UNUSED, vector], vex(fill(LINE / lanes), 32));
        }
        VectorInstruction::Load(vector, from) => {
            asm.access(Field::Vector(vector), from, vex(fill(elements * from.dtype.size()), 32));
        }
        VectorInstruction::Store { from, to, .. } => {
            let bytes = elements * to.dtype.size();
            let (opcode, immediate) = match bytes {
                2 => (packed(3, 0x15), Some(0)),                      // vpextrw
                4 => (packed(1, 0x7e), None),                         // vmovd
                8 => (packed(1, 0xd6), None),                         // vmovq
                _ => (Opcode { prefix: 2, ..packed(1, 0x7f) }, None), // vmovdqu
            };
            asm.access(Field::Vector(from), to, vex(opcode, bytes));
            asm.bytes(immediate.as_slice());
        }
        VectorInstruction::Prefetch(tile) => asm.prefetch(tile),
        VectorInstruction::Broadcast(..) | VectorInstruction::Move { .. } => {
            unreachable!("AVX2 has no traced functions")
        }
    }
}

/// Repeats `bytes` all over a vector, so that no lane holds a stale subnormal, which would be slow.
fn fill(bytes: usize) -> Opcode {
    match bytes {
        1 => packed(2, 0x78),                         // vpbroadcastb
        2 => packed(2, 0x79),                         // vpbroadcastw
        4 => packed(2, 0x58),                         // vpbroadcastd
        8 => packed(2, 0x59),                         // vpbroadcastq
        16 => packed(2, 0x5a),                        // vbroadcasti128
        _ => Opcode { prefix: 2, ..packed(1, 0x6f) }, // vmovdqu
    }
}

/// Writes up to the opcode.
fn vex(opcode: Opcode, bytes: usize) -> impl FnOnce(&mut Assembler, [u8; 3]) {
    move |asm, [reg, vvvv, rm]| {
        asm.bytes(&[
            0xc4,
            inverted(reg, 3) << 7 | 1 << 6 | inverted(rm, 3) << 5 | opcode.map,
            u8::from(opcode.wide) << 7 | (!vvvv & 15) << 3 | u8::from(bytes == 32) << 2 | opcode.prefix,
            opcode.byte,
        ]);
    }
}
