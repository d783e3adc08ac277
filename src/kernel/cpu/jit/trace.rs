//! Runs the elementary functions of `math` on a stand-in for f32, whose arithmetic writes AVX-512 instructions.

use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Neg, Sub};

use super::listing::{Field, Lanes, Vector, VectorInstruction, packed};
use super::translate::{LESS, Translator, VPAND, VPXOR};
use crate::graph::Primitive::{self, Exp, Gelu, GeluSlope, GeluTanh, GeluTanhSlope, SigmoidTail, TanhTail};
use crate::kernel::cpu::isa::Isa;
use crate::kernel::cpu::math::{self, Ieee, Real, tails};

pub const TRACED: &[Primitive] = &[Exp, SigmoidTail, TanhTail, Gelu, GeluSlope, GeluTanh, GeluTanhSlope];

struct WithFma;

impl Isa for WithFma {
    const FUSES: bool = true;
}

pub fn trace(translator: &mut Translator, primitive: Primitive, operand: Vector) -> Vector {
    let translator = RefCell::new(translator);
    let x = Traced::Vector(operand, &translator);
    let result = match primitive {
        Exp => math::exp::<WithFma, _>(x),
        SigmoidTail => tails::sigmoid_tail::<WithFma, _>(x),
        TanhTail => tails::tanh_tail::<WithFma, _>(x),
        Gelu => tails::gelu::<WithFma, _>(x),
        GeluSlope => tails::gelu_slope::<WithFma, _>(x),
        GeluTanh => tails::gelu_tanh::<WithFma, _>(x),
        GeluTanhSlope => tails::gelu_tanh_slope::<WithFma, _>(x),
        _ => unreachable!("{primitive:?} is not written for any `Real`"),
    };
    let Traced::Vector(vector, _) = result else { unreachable!("a function depends on its operand") };
    vector
}

#[derive(Clone, Copy)]
enum Traced<'a, 'b> {
    Bits(u32),
    Vector(Vector, &'a RefCell<&'b mut Translator>),
}

impl Traced<'_, '_> {
    /// Not all `operands` may be constants.
    fn emit<const N: usize>(
        operands: [Self; N],
        write: impl FnOnce(&mut Translator, [Vector; N]) -> Vector,
    ) -> Self {
        let owner = |operand: &Self| if let Self::Vector(_, owner) = *operand { Some(owner) } else { None };
        let owner = operands.iter().find_map(owner).expect("constants are folded beforehand");
        let translator = &mut **owner.borrow_mut();
        let vectors = operands.map(|operand| match operand {
            Self::Vector(vector, _) => vector,
            // There are too many to keep them all in registers.
            Self::Bits(bits) => {
                let vector = translator.fresh();
                translator.listing.body.push(VectorInstruction::Broadcast(vector, bits));
                vector
            }
        });
        Self::Vector(write(translator, vectors), owner)
    }
}

macro_rules! operators {
    ($($name:ident $method:ident),+) => {
        $(impl $name for Traced<'_, '_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                Self::emit([self, other], |translator, [a, b]| translator.apply(Primitive::$name, [a, b, b]))
            }
        })+
    };
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl Neg for Traced<'_, '_> {
    type Output = Self;

    fn neg(self) -> Self {
        Self::emit([self, Self::Bits(1 << 31)], |translator, [a, sign]| translator.binary(VPXOR, a, sign))
    }
}

impl Real for Traced<'_, '_> {
    type Format = f32;

    fn constant(value: impl Into<f64>) -> Self {
        Self::Bits((value.into() as f32).to_bits())
    }

    fn absolute(self) -> Self {
        Self::emit([self, Self::Bits(u32::MAX >> 1)], |translator, [a, rest]| {
            translator.binary(VPAND, a, rest)
        })
    }

    fn at_most(self, limit: Self) -> Self {
        Self::emit([limit, self], |translator, [a, b]| translator.binary(translator.arithmetic(0x5d), a, b)) // vminps
    }

    fn if_below(self, limit: Self, yes: Self, no: Self) -> Self {
        Self::emit([self, limit, yes, no], |translator, [a, b, yes, no]| {
            translator.select(LESS, [a, b], yes, no)
        })
    }

    fn fused(self, factor: Self, addend: Self) -> Self {
        Self::emit([self, factor, addend], |translator, [from, factor, addend]| {
            let to = translator.fresh();
            translator.listing.body.push(VectorInstruction::Move { to, from });
            translator.push(packed(2, 0xa8), [to, factor, addend].map(Field::Vector), Lanes::All, None); // vfmadd213ps
            to
        })
    }

    fn scaled(self, shifted: Self) -> Self {
        let exponent = shifted - Self::constant(f32::rounder());
        Self::emit([self, exponent], |translator, [a, b]| translator.binary(packed(2, 0x2c), a, b)) // vscalefps
    }

    fn scaled_down(self, shifted: Self) -> Self {
        self.scaled(shifted)
    }
}
