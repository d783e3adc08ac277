//! The launches of running sums, sorting and stores by index, whose sources are written by hand.

use super::entry::Argument::{Buffer, Number, Scratch};
use super::entry::{EntryPoint, Generated};
use super::source::{computed_type, stored_type};
use super::tiling::{WARP, divide_up};
use crate::fuse::{Scan, Scatter, Sort};

const THREADS: i64 = 256;
/// The elements that one block sorts by itself.
const SORTED_IN_BLOCK: i64 = 2 * THREADS;
/// The sorted parts that one launch merges into one.
const WAYS: i64 = 8;
/// The rows that one thread of a scatter walks.
const CHUNK: i64 = 32;
const MANY_THREADS: i64 = 1 << 16;

pub fn scan(&Scan { dtype, outer, length, inner }: &Scan) -> Generated {
    let lines = outer * inner;
    let team = if inner >= 16 && lines >= 4096 || length < 16 { 1 } else { WARP };
    let source = format!(
        "typedef {} T;\nconstexpr int TEAM = {team};\n{}",
        stored_type(dtype),
        include_str!("scan.cuh")
    );
    let arguments = vec![Buffer(0, 0), Buffer(1, 0), Number(lines), Number(length), Number(inner)];
    Generated {
        entries: vec![EntryPoint::written(&source, divide_up(lines * team, THREADS), THREADS, arguments)],
        scratch_bytes: 0,
    }
}

/// Blocks sort pieces of each row, and each later launch merges several of those.
pub fn sort(sort @ &Sort { dtype, rows, length, descending, wanted }: &Sort) -> Generated {
    let (mut generated, count) = (Generated::default(), rows * length);
    let source = |merges: bool| {
        let constants = format!(
            "constexpr bool MERGES = {merges};\nconstexpr int ROOM = {SORTED_IN_BLOCK}, WAYS = {WAYS};"
        );
        format!("typedef {} S;\n{constants}\n{}", stored_type(dtype), include_str!("sort.cuh"))
    };
    let mut piece = ((length as u64).next_power_of_two() as i64).clamp(2, SORTED_IN_BLOCK);
    let entry_bytes = if piece < length { 16 } else { 0 };
    let mut lists = [(); 2].map(|()| Scratch(generated.take_scratch(count as usize * entry_bytes)));
    let mut blocks = divide_up(rows * divide_up(length, piece) * piece, SORTED_IN_BLOCK);
    loop {
        let buffers = [Buffer(0, 0), Buffer(1, 0), Buffer(1, sort.elements_offset() as i64)];
        let numbers = [rows, length, piece, descending.into(), wanted].map(Number);
        let merges = !generated.entries.is_empty();
        let arguments = [&buffers[..], &lists, &numbers].concat();
        generated.entries.push(EntryPoint::written(&source(merges), blocks, THREADS, arguments));
        if piece >= length {
            return generated;
        }
        (piece, blocks) = (piece * WAYS, divide_up(count, THREADS));
        lists.reverse();
    }
}

/// Each launch finishes the keys that lie within a chunk. The first and last of each chunk go to the next,
/// so a key that many rows have takes no longer than others.
pub fn scatter(
    &Scatter { from, to, mut count, width, adds, has_base, alignment, .. }: &Scatter,
) -> Generated {
    let (mut generated, compute_type) = (Generated::default(), to.compute_type());
    let mut inputs = [Buffer(0, 0), Buffer(1, 0), Buffer(2, 0)];
    loop {
        let (chunks, is_first) = (divide_up(count, CHUNK), generated.entries.is_empty());
        // Wider threads are fewer, so they pay only while there are many.
        let widest = if is_first && chunks * width >= MANY_THREADS {
            alignment / from.size().max(compute_type.dtype().size())
        } else {
            1
        };
        let columns = 1 << (width | widest.clamp(1, 4) as i64).trailing_zeros();
        let source = format!(
            "typedef {} S; typedef {} D; typedef {} T;\nconstexpr int CHUNK = {CHUNK}, COLUMNS = {columns};\n\
             constexpr bool ADDS = {adds}, HAS_BASE = {has_base};\n{}",
            if is_first { stored_type(from) } else { computed_type(compute_type) },
            stored_type(to),
            computed_type(compute_type),
            include_str!("scatter.cuh")
        );
        let [keys, values] = [8, width as usize * compute_type.dtype().size()]
            .map(|bytes| Scratch(generated.take_scratch(2 * chunks as usize * bytes)));
        let arguments = [&inputs[..], &[Buffer(3, 0), keys, values, Number(count), Number(width)]].concat();
        generated.entries.push(EntryPoint::written(
            &source,
            divide_up(chunks * width / columns, THREADS),
            THREADS,
            arguments,
        ));
        if chunks == 1 {
            return generated;
        }
        (inputs, count) = ([keys, Number(0), values], 2 * chunks);
    }
}
