//! The instructions for each formula. A primitive that has none here stays a step of its own.

use rustc_hash::FxHashMap;

use super::assembler::{Loop, assemble};
use super::listing::{
    Field, JitIsa, Lanes, Listing, MAX_INTERLEAVED, Opcode, UNUSED, Vector, VectorInstruction, packed,
};
use super::trace::{TRACED, trace};
use super::{avx2, avx512};
use crate::dtype::{ComputeType, DType};
use crate::graph::Primitive::{self, *};
use crate::kernel::cpu::pattern::Pattern;
use crate::kernel::cpu::scratch::LINE;
use crate::kernel::cpu::step::{Action, Formula, OperandLocation, Tile};

pub const TRANSLATED: &[Primitive] = &[
    Add,
    Sub,
    Mul,
    Div,
    Sqrt,
    Rsqrt,
    Maximum,
    Minimum,
    Clamp,
    Less,
    LessEqual,
    Equal,
    NotEqual,
    Where,
    Relu,
    Sign,
    Neg,
    Abs,
    TanhSlope,
    Sigmoid,
    SigmoidSlope,
];

/// Predicates of vcmpps.
const EQUAL: u8 = 0x00;
const UNORDERED: u8 = 0x03;
const NOT_EQUAL: u8 = 0x04;
pub const LESS: u8 = 0x11;
const LESS_EQUAL: u8 = 0x12;

const VPADDD: Opcode = packed(1, 0xfe);
pub const VPAND: Opcode = packed(1, 0xdb);
const VPANDN: Opcode = packed(1, 0xdf);
const VPOR: Opcode = packed(1, 0xeb);
const VPCMPEQD: Opcode = packed(1, 0x76);
const VPACKUSDW: Opcode = packed(2, 0x2b);
const VPERMQ: Opcode = Opcode { wide: true, ..packed(3, 0x00) };
pub const VPXOR: Opcode = packed(1, 0xef);
const VPTESTMB: Opcode = packed(2, 0x26);
const VPTESTMD: Opcode = packed(2, 0x27);
const VFIXUPIMMPS: Opcode = packed(3, 0x54);
const VCVTPH2PS: Opcode = packed(2, 0x13);
const VCVTPS2PH: Opcode = packed(3, 0x1d);
const VPMOVZXBD: Opcode = packed(2, 0x31);
const VPMOVZXWD: Opcode = packed(2, 0x33);
const VPMOVDW: Opcode = Opcode { prefix: 2, ..VPMOVZXWD };
const VBLENDMPS: Opcode = packed(2, 0x65);
/// The `reg` field says which.
const VPSHIFTD: Opcode = packed(1, 0x72);
const LEFT: Field = Field::Fixed(6);
const RIGHT: Field = Field::Fixed(2);

pub fn can_translate(set: JitIsa, Formula { action, out, operands, pattern }: &Formula) -> bool {
    let compute_type = out.dtype.compute_type();
    // The others would need too many registers.
    let has_room = set == JitIsa::Avx512 && compute_type == ComputeType::F32;
    let has_code = match *action {
        Action::Apply(primitive) if TRACED.contains(&primitive) => has_room,
        Action::Apply(primitive) => TRANSLATED.contains(&primitive),
        Action::Round(dtype) => dtype.is_half(),
        Action::NonTemporal { .. } => set.has_non_temporal_stores(),
        Action::Fold(_) => has_room,
        Action::Convert | Action::Merge(_) => true,
    };
    has_code
        && out.dtype.is_float()
        && pattern.is_none_or(|pattern| has_whole_vectors(&pattern, out.dtype))
        && operands.iter().all(|operand| operand.dtype.compute_type() == compute_type)
}

/// Whether a loop that is written out in full can reach each vector of `pattern` with one instruction.
fn has_whole_vectors(pattern: &Pattern, dtype: DType) -> bool {
    const MAX_VECTORS: usize = 64;
    let (row, lanes) = (pattern.run(0), lanes_of(dtype));
    let reach: usize = pattern.runs().iter().map(|run| run.count * run.stride.unsigned_abs()).sum();
    row.stride == dtype.size() as isize
        && row.count.is_multiple_of(lanes)
        && pattern.count() <= MAX_VECTORS * lanes
        && reach < i32::MAX as usize / 2
}

fn lanes_of(dtype: DType) -> usize {
    LINE / dtype.compute_type().dtype().size()
}

/// One loop for `formulas`, which have one length and compute type, unless they cannot share one.
///
/// It writes only homes that are `needed_elsewhere`, and prefetches the tiles that are `far`.
pub fn translate(
    set: JitIsa,
    formulas: &[&Formula],
    needed_elsewhere: impl Fn(OperandLocation) -> bool,
    far: &[Tile],
) -> Option<Loop> {
    let (len, lanes) = (formulas[0].loop_len(), lanes_of(formulas[0].out.dtype));
    let unaligned =
        formulas.iter().find(|formula| formula.action == Action::NonTemporal { is_aligned: false });
    let leader = unaligned.map(|formula| formula.out);
    let listing = Listing {
        set,
        setup: Vec::new(),
        body: Vec::new(),
        folds: Vec::new(),
        patterns: Vec::new(),
        vector_count: 0,
        lanes,
        len,
        leader,
    };
    let mut translator = Translator { listing, held: FxHashMap::default(), constants: FxHashMap::default() };
    translator.listing.body.extend(far.iter().copied().map(VectorInstruction::Prefetch));
    for formula in formulas {
        let (Some(from), to) = (translator.formula(formula), formula.out) else { continue };
        if let Some(pattern) = formula.pattern {
            let is_gather = matches!(to.home, OperandLocation::Register(_));
            translator
                .listing
                .patterns
                .push((if is_gather { formula.operands[0].home } else { to.home }, pattern));
        }
        translator.held.insert(to.home, from);
        if needed_elsewhere(to.home) {
            translator.listing.body.push(VectorInstruction::Store {
                from,
                to,
                is_non_temporal: matches!(formula.action, Action::NonTemporal { .. }),
            });
        }
    }
    // These need to know which elements a vector holds.
    if leader.is_some() && translator.listing.folds.len() + translator.listing.patterns.len() > 0 {
        return None;
    }
    // A load waits for an earlier store to the same place in another page, and streams keep in step.
    translator.listing.body.sort_by_key(|instruction| {
        !matches!(
            instruction,
            VectorInstruction::Prefetch(_)
                | VectorInstruction::Load(_, Tile { home: OperandLocation::Cursor(_), .. })
        )
    });
    // A function is a long chain of steps, each of which waits for the last.
    let is_traced =
        |formula: &&Formula| matches!(formula.action, Action::Apply(own) if TRACED.contains(&own));
    let most = if leader.is_none() && formulas.iter().any(is_traced) { MAX_INTERLEAVED } else { 1 };
    let write = if set == JitIsa::Avx2 { avx2::write } else { avx512::write };
    (1..=most)
        .rev()
        .filter(|count| count.is_power_of_two())
        .find_map(|count| assemble(&translator.listing, count, write))
}

pub struct Translator {
    pub listing: Listing,
    /// The elements that each home holds, or would.
    held: FxHashMap<OperandLocation, Vector>,
    constants: FxHashMap<u64, Vector>,
}

impl Translator {
    /// The result, unless that is complete only after the loop.
    fn formula(&mut self, Formula { action, out, operands, .. }: &Formula) -> Option<Vector> {
        let [a, b, c] = [0, 1, 2].map(|number| self.load(operands[number % operands.len()]));
        Some(match *action {
            Action::Apply(primitive) => self.apply(primitive, [a, b, c]),
            Action::NonTemporal { .. } => a,
            Action::Convert if operands[0].dtype == out.dtype => a,
            Action::Convert if out.dtype.is_half() => self.narrow(a, out.dtype),
            Action::Convert => self.widen(a, operands[0].dtype),
            Action::Round(DType::BF16) => {
                let (nearest, high_half) = (self.nearest_bf16(a), self.constant(0xffff_0000));
                self.binary(VPAND, nearest, high_half)
            }
            Action::Round(dtype) => {
                let narrow = self.narrow(a, dtype);
                self.widen(narrow, dtype)
            }
            Action::Merge(primitive) => {
                let term = if operands.len() == 2 { self.apply(Mul, [a, b, b]) } else { a };
                let partial = self.load(*out);
                self.apply(primitive, [partial, term, term])
            }
            Action::Fold(primitive) => {
                self.fold(primitive, a, *out);
                return None;
            }
        })
    }

    fn fold(&mut self, primitive: Primitive, term: Vector, out: Tile) {
        let (opcode, identity) = match primitive {
            Maximum => (0x5f, f32::NEG_INFINITY),
            Minimum => (0x5d, f32::INFINITY),
            _ => (0x58, 0.0),
        };
        let block = [self.fresh(), self.fresh()];
        self.listing
            .setup
            .extend(block.map(|half| VectorInstruction::Constant(half, identity.to_bits().into())));
        self.listing.folds.push((block[0], out));
        let (partials, term) = (Field::Partials(block[0]), Field::Vector(term));
        self.push(self.arithmetic(opcode), [partials, term, partials], Lanes::Present, None);
        if primitive != Add {
            self.push(
                self.arithmetic(0xc2),
                [Field::Comparison, term, term],
                Lanes::Present,
                Some(UNORDERED),
            );
            self.push(self.arithmetic(0x28), [partials, UNUSED, term], Lanes::Compared, None); // vmovaps
        }
    }

    pub fn apply(&mut self, primitive: Primitive, [a, b, c]: [Vector; 3]) -> Vector {
        let sign = if self.is_wide() { 1 << 63 } else { 1 << 31 };
        match primitive {
            Add => self.binary(self.arithmetic(0x58), a, b),
            Mul => self.binary(self.arithmetic(0x59), a, b),
            Sub => self.binary(self.arithmetic(0x5c), a, b),
            Div => self.binary(self.arithmetic(0x5e), a, b),
            Sqrt => self.unary(self.arithmetic(0x51), a),
            Rsqrt => {
                let (one, root) = (self.one(), self.apply(Sqrt, [a; 3]));
                self.apply(Div, [one, root, root])
            }
            Maximum | Minimum => {
                let extreme =
                    self.binary(self.arithmetic(if primitive == Maximum { 0x5f } else { 0x5d }), a, b);
                self.select(UNORDERED, [a, a], a, extreme)
            }
            Clamp => {
                let raised = self.apply(Maximum, [a, b, b]);
                self.apply(Minimum, [raised, c, c])
            }
            Less | LessEqual | Equal | NotEqual => {
                let predicate = match primitive {
                    Less => LESS,
                    LessEqual => LESS_EQUAL,
                    Equal => EQUAL,
                    _ => NOT_EQUAL,
                };
                let (one, zero) = (self.one(), self.constant(0));
                self.select(predicate, [a, b], one, zero)
            }
            Where | Relu => {
                let zero = self.constant(0);
                if primitive == Where {
                    self.select(NOT_EQUAL, [a, zero], b, c)
                } else {
                    self.select(LESS, [a, zero], zero, a)
                }
            }
            Sign => {
                let zero = self.constant(0);
                let [above, below] = [[zero, a, a], [a, zero, a]].map(|operands| self.apply(Less, operands));
                self.apply(Sub, [above, below, below])
            }
            TanhSlope | Sigmoid | SigmoidSlope => {
                let whole = self.number(if primitive == TanhSlope { 2.0 } else { 1.0 });
                let rest = self.apply(Sub, [whole, b, b]);
                if primitive == Sigmoid {
                    let zero = self.constant(0);
                    self.select(LESS, [a, zero], b, rest)
                } else {
                    self.apply(Mul, [b, rest, rest])
                }
            }
            Neg | Abs => {
                let (opcode, bits) = if primitive == Neg { (VPXOR, sign) } else { (VPAND, sign - 1) };
                let bits = self.constant(bits);
                self.binary(opcode, a, bits)
            }
            _ => trace(self, primitive, a),
        }
    }

    /// From a half type or bool to f32.
    fn widen(&mut self, a: Vector, from: DType) -> Vector {
        match from {
            DType::F16 => self.unary(VCVTPH2PS, a),
            DType::BF16 => {
                let low = self.unary(VPMOVZXWD, a);
                self.shift_by_half(LEFT, low)
            }
            _ if !self.has_masks() => {
                let (wide, zero, one) = (self.unary(VPMOVZXBD, a), self.constant(0), self.one());
                let is_false = self.binary(VPCMPEQD, wide, zero);
                self.binary(VPANDN, is_false, one)
            }
            _ => {
                let fields = [Field::Comparison, Field::Vector(a), Field::Vector(a)];
                let test = VectorInstruction::Compute {
                    opcode: VPTESTMB,
                    fields,
                    bytes: 16,
                    lanes: Lanes::All,
                    immediate: None,
                };
                self.listing.body.push(test);
                let (one, zero) = (self.one(), self.constant(0));
                self.blend(one, zero)
            }
        }
    }

    fn narrow(&mut self, a: Vector, to: DType) -> Vector {
        const TO_NEAREST: u8 = 0;
        let (opcode, from, immediate) = if to == DType::F16 {
            (VCVTPS2PH, a, Some(TO_NEAREST))
        } else {
            let nearest = self.nearest_bf16(a);
            let low = self.shift_by_half(RIGHT, nearest);
            if !self.has_masks() {
                return self.low_halves(low);
            }
            (VPMOVDW, low, None)
        };
        let out = self.fresh();
        self.push(opcode, [Field::Vector(from), UNUSED, Field::Vector(out)], Lanes::All, immediate);
        out
    }

    /// Of words whose high halves are zero, side by side.
    fn low_halves(&mut self, a: Vector) -> Vector {
        const FIRST_AND_THIRD: u8 = 0b10_00;
        let (twice, out) = (self.binary(VPACKUSDW, a, a), self.fresh());
        self.push(
            VPERMQ,
            [Field::Vector(out), UNUSED, Field::Vector(twice)],
            Lanes::All,
            Some(FIRST_AND_THIRD),
        );
        out
    }

    /// In the high half. The low half is of no use.
    fn nearest_bf16(&mut self, a: Vector) -> Vector {
        /// For vfixupimmps: both kinds of NaN give the source, made quiet, and all else the destination.
        const KEEP_NAN: u64 = 0x22;
        if !self.has_masks() {
            let [lowest, below_half, quiet] = [1, 0x7fff, 0x40_0000].map(|bits| self.constant(bits));
            let high = self.shift_by_half(RIGHT, a);
            let (odd, down) = (self.binary(VPAND, high, lowest), self.binary(VPADDD, a, below_half));
            let (nearest, nan) = (self.binary(VPADDD, down, odd), self.binary(VPOR, a, quiet));
            return self.select(UNORDERED, [a, a], nan, nearest);
        }
        let [odd, below_half, half, keep_nan] =
            [0x1_0000, 0x7fff, 0x8000, KEEP_NAN].map(|bits| self.constant(bits));
        self.push(VPTESTMD, [Field::Comparison, Field::Vector(a), Field::Vector(odd)], Lanes::All, None);
        let out = self.binary(VPADDD, a, below_half);
        self.push(VPADDD, [out, a, half].map(Field::Vector), Lanes::Compared, None);
        self.push(VFIXUPIMMPS, [out, a, keep_nan].map(Field::Vector), Lanes::All, Some(0));
        out
    }

    fn shift_by_half(&mut self, direction: Field, a: Vector) -> Vector {
        let out = self.fresh();
        self.push(VPSHIFTD, [direction, Field::Vector(out), Field::Vector(a)], Lanes::All, Some(16));
        out
    }

    pub fn select(&mut self, predicate: u8, [a, b]: [Vector; 2], yes: Vector, no: Vector) -> Vector {
        let mask = (!self.has_masks()).then(|| self.fresh());
        let fields = [mask.map_or(Field::Comparison, Field::Vector), Field::Vector(a), Field::Vector(b)];
        self.push(self.arithmetic(0xc2), fields, Lanes::All, Some(predicate));
        let Some(mask) = mask else { return self.blend(yes, no) };
        let out = self.fresh();
        self.listing.body.push(VectorInstruction::Blend { out, mask, yes, no });
        out
    }

    /// By the last comparison.
    fn blend(&mut self, yes: Vector, no: Vector) -> Vector {
        let out = self.fresh();
        self.push(
            Opcode { wide: self.is_wide(), ..VBLENDMPS },
            [out, no, yes].map(Field::Vector),
            Lanes::Compared,
            None,
        );
        out
    }

    fn unary(&mut self, opcode: Opcode, a: Vector) -> Vector {
        let out = self.fresh();
        self.push(opcode, [Field::Vector(out), UNUSED, Field::Vector(a)], Lanes::All, None);
        out
    }

    pub fn binary(&mut self, opcode: Opcode, a: Vector, b: Vector) -> Vector {
        let out = self.fresh();
        self.push(opcode, [out, a, b].map(Field::Vector), Lanes::All, None);
        out
    }

    pub fn push(&mut self, opcode: Opcode, fields: [Field; 3], lanes: Lanes, immediate: Option<u8>) {
        let bytes = self.listing.set.vector_bytes();
        self.listing.body.push(VectorInstruction::Compute { opcode, fields, bytes, lanes, immediate });
    }

    fn has_masks(&self) -> bool {
        self.listing.set == JitIsa::Avx512
    }

    fn is_wide(&self) -> bool {
        self.listing.lanes == 8
    }

    /// The `ps` or `pd` form of an instruction. In AVX2, processors ignore `wide`, but valgrind aborts on it.
    pub fn arithmetic(&self, byte: u8) -> Opcode {
        Opcode { prefix: self.is_wide().into(), map: 1, wide: self.is_wide() && self.has_masks(), byte }
    }

    pub fn fresh(&mut self) -> Vector {
        self.listing.vector_count += 1;
        self.listing.vector_count - 1
    }

    fn one(&mut self) -> Vector {
        self.number(1.0)
    }

    fn number(&mut self, value: f32) -> Vector {
        self.constant(if self.is_wide() { f64::from(value).to_bits() } else { value.to_bits().into() })
    }

    fn constant(&mut self, bits: u64) -> Vector {
        self.constants.get(&bits).copied().unwrap_or_else(|| {
            let vector = self.fresh();
            self.listing.setup.push(VectorInstruction::Constant(vector, bits));
            self.constants.insert(bits, vector);
            vector
        })
    }

    fn load(&mut self, tile: Tile) -> Vector {
        self.held.get(&tile.home).copied().unwrap_or_else(|| {
            let vector = self.fresh();
            let part = if tile.is_uniform { &mut self.listing.setup } else { &mut self.listing.body };
            part.push(VectorInstruction::Load(vector, tile));
            self.held.insert(tile.home, vector);
            vector
        })
    }
}
