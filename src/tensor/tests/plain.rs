//! An unfused interpreter in f64, which shares no code with the library's graph or kernels.
//!
//! Each element carries a bound on how far a correct result in the tensor's type may lie from it.

use crate::dtype::DType;
use crate::graph::Primitive;

#[derive(Clone, Copy, Debug, Default)]
pub struct PlainElement {
    pub value: f64,
    pub slack: f64,
}

#[derive(Clone, Debug)]
pub struct PlainArray {
    pub shape: Vec<i64>,
    pub elements: Vec<PlainElement>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PlainReduction {
    Sum,
    Mean,
    Max,
    Min,
    LogSumExp,
}

#[derive(Clone, Debug)]
pub enum PlainOp {
    Apply(Primitive),
    /// With a plain number on the right.
    WithNumber(Primitive, f64),
    Cast(DType),
    Fold(PlainReduction, Vec<i64>, bool),
    Softmax(usize),
    Reshape(Vec<i64>),
    Permute(Vec<i64>),
    Slice {
        axis: usize,
        start: i64,
        count: i64,
        step: i64,
    },
    Broadcast(Vec<i64>),
    Concat(usize),
    Select(usize, Vec<i64>),
    Matmul,
}

pub fn broadcast(left: &[i64], right: &[i64]) -> Option<Vec<i64>> {
    let rank = left.len().max(right.len());
    let size =
        |shape: &[i64], axis: usize| (axis + shape.len()).checked_sub(rank).map_or(1, |own| shape[own]);
    let joined = |axis| match (size(left, axis), size(right, axis)) {
        (1, size) | (size, 1) => Some(size),
        (first, second) => (first == second).then_some(first),
    };
    (0..rank).map(joined).collect()
}

/// The primitives that only serve other ops.
pub const INTERNAL: &[Primitive] = {
    use Primitive::*;
    &[
        RandomBits,
        RoundToOdd,
        Exponent,
        Ldexp,
        UnitScale,
        IntegerPow,
        MulOrZero,
        TanhTail,
        TanhSlope,
        SigmoidTail,
        SigmoidSlope,
        GeluSlope,
        GeluTanhSlope,
    ]
};

fn primitive(primitive: Primitive, [a, b, c]: [f64; 3]) -> f64 {
    use Primitive::*;
    match primitive {
        Add => a + b,
        Sub => a - b,
        Mul => a * b,
        Div => a / b,
        Pow => a.powf(b),
        Maximum => a.max(b),
        Minimum => a.min(b),
        Clamp => a.max(b).min(c),
        Less => f64::from(a < b),
        LessEqual => f64::from(a <= b),
        Equal => f64::from(a == b),
        NotEqual => f64::from(a != b),
        Where => [c, b][usize::from(a > 0.5)],
        Neg => -a,
        Abs => a.abs(),
        Sign => f64::from(a > 0.0) - f64::from(a < 0.0),
        Relu => a.max(0.0),
        Exp => a.exp(),
        Log => a.ln(),
        Log1p => a.ln_1p(),
        Sqrt => a.sqrt(),
        Rsqrt => a.sqrt().recip(),
        Sin => a.sin(),
        Cos => a.cos(),
        Tanh => a.tanh(),
        Sigmoid => (1.0 + (-a).exp()).recip(),
        Erf => libm::erf(a),
        Gelu => a / 2.0 * libm::erfc(-a / 2_f64.sqrt()),
        Erfc => libm::erfc(a),
        Expm1 => a.exp_m1(),
        Floor => a.floor(),
        Round => a.round_ties_even(),
        Atan2 => a.atan2(b),
        GeluTanh => {
            a / 2.0 * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (a + 0.044715 * a.powi(3))).tanh())
        }
        Remainder => a - b * (a / b).floor(),
        RandomBits | RoundToOdd | Exponent | Ldexp | UnitScale | IntegerPow | MulOrZero | TanhTail
        | TanhSlope | SigmoidTail | SigmoidSlope | GeluSlope | GeluTanhSlope => {
            unreachable!("it is among the INTERNAL")
        }
    }
}

/// `function` of the operands, and the most that it moves between the corners of their bounds.
fn spread(operands: &[PlainElement], function: impl Fn([f64; 3]) -> f64) -> PlainElement {
    let at = |side: &dyn Fn(usize) -> f64| {
        function(std::array::from_fn(|n| operands.get(n).map_or(0.0, |own| own.value + own.slack * side(n))))
    };
    let value = at(&|_| 0.0);
    let moves = (0..1 << operands.len())
        .map(|corner| (at(&|n| f64::from(corner >> n & 1) * 2.0 - 1.0) - value).abs());
    PlainElement {
        value,
        slack: moves.fold(0.0, |most, moved| if moved.is_nan() { f64::INFINITY } else { moved.max(most) }),
    }
}

fn fold(kind: PlainReduction, terms: &[PlainElement]) -> PlainElement {
    let (values, count) = (terms.iter().map(|term| term.value), terms.len() as f64);
    let largest_slack = terms.iter().map(|term| term.slack).fold(0.0, f64::max);
    let sum = PlainElement { value: values.clone().sum(), slack: terms.iter().map(|term| term.slack).sum() };
    match kind {
        PlainReduction::Sum => sum,
        PlainReduction::Mean => PlainElement { value: sum.value / count, slack: sum.slack / count },
        PlainReduction::Max => PlainElement { value: values.fold(f64::MIN, f64::max), slack: largest_slack },
        PlainReduction::Min => PlainElement { value: values.fold(f64::MAX, f64::min), slack: largest_slack },
        PlainReduction::LogSumExp => {
            PlainElement { value: values.map(f64::exp).sum::<f64>().ln(), slack: largest_slack }
        }
    }
}

fn indices(shape: &[i64]) -> impl Iterator<Item = [i64; 8]> {
    (0..shape.iter().product()).map(|mut number: i64| {
        let mut index = [0; 8];
        for (axis, size) in shape.iter().enumerate().rev() {
            (index[axis], number) = (number % size, number / size);
        }
        index
    })
}

impl PlainArray {
    fn build(shape: Vec<i64>, mut element: impl FnMut(&mut [i64]) -> PlainElement) -> Self {
        let elements = indices(&shape).map(|mut index| element(&mut index[..shape.len()])).collect();
        Self { shape, elements }
    }

    /// `index` may be one of any shape that this broadcasts to.
    fn at(&self, index: &[i64]) -> PlainElement {
        let own = self.shape.iter().zip(&index[index.len() - self.shape.len()..]);
        self.elements
            [own.fold(0, |number, (&size, &at)| number * size + if size == 1 { 0 } else { at }) as usize]
    }

    fn resized(&self, axis: usize, size: i64) -> Vec<i64> {
        let mut shape = self.shape.clone();
        shape[axis] = size;
        shape
    }

    /// Each term is given `rounding` of its size first, as the additions round.
    fn folded(&self, kind: PlainReduction, axes: &[i64], rounding: f64) -> Self {
        let split = |wanted: bool| -> Vec<_> {
            (0..)
                .zip(&self.shape)
                .map(|(axis, &size)| if axes.contains(&axis) == wanted { size } else { 1 })
                .collect()
        };
        let within = split(true);
        Self::build(split(false), |kept| {
            let term = |mut index: [i64; 8]| {
                index.iter_mut().zip(&*kept).for_each(|(at, kept)| *at += kept);
                let PlainElement { value, slack } = self.at(&index[..kept.len()]);
                PlainElement { value, slack: slack + rounding * (value.abs() + 1.0) }
            };
            fold(kind, &indices(&within).map(term).collect::<Vec<_>>())
        })
    }

    fn combined(inputs: &[&Self], function: impl Fn([f64; 3]) -> f64) -> Option<Self> {
        let shape = inputs.iter().try_fold(Vec::new(), |shape, input| broadcast(&shape, &input.shape))?;
        let element = |index: &mut [i64]| {
            let operands: [_; 3] = std::array::from_fn(|n| {
                inputs.get(n).map_or(PlainElement::default(), |input| input.at(index))
            });
            spread(&operands[..inputs.len()], &function)
        };
        Some(Self::build(shape, element))
    }

    fn product(&self, right: &Self, rounding: f64) -> Option<Self> {
        let (left_rank, right_rank) = (self.shape.len(), right.shape.len());
        if left_rank.min(right_rank) < 2
            || left_rank.max(right_rank) > 7
            || self.shape[left_rank - 1] != right.shape[right_rank - 2]
        {
            return None;
        }
        let (mut left, mut right) = (self.clone(), right.clone());
        left.shape.push(1);
        right.shape.insert(right_rank - 2, 1);
        let terms = Self::combined(&[&left, &right], |[a, b, _]| a * b)?;
        PlainOp::Fold(PlainReduction::Sum, vec![terms.shape.len() as i64 - 2], false)
            .apply(&[&terms], rounding)
    }

    /// Widens the bounds by what rounding a result to `dtype`, and the library's functions, may add.
    pub fn rounded(mut self, dtype: DType) -> Self {
        let (relative, least) = match dtype {
            DType::BF16 => (2_f64.powi(-8), 1e-6),
            DType::F16 => (2_f64.powi(-11), 1e-6),
            DType::F32 => (5e-7, 5e-7),
            DType::F64 => (1e-15, 1e-15),
            _ => (0.0, 0.0),
        };
        self.elements
            .iter_mut()
            .for_each(|own| own.slack += (own.value.abs() + own.slack) * relative * 1.01 + least);
        self
    }
}

impl PlainOp {
    /// `None` if the shapes do not fit. Sums may be off by `rounding` of each term.
    pub fn apply(&self, inputs: &[&PlainArray], rounding: f64) -> Option<PlainArray> {
        let first = inputs[0];
        let moved = |shape, axis: usize, position: &dyn Fn(i64) -> i64| {
            PlainArray::build(shape, |index| {
                index[axis] = position(index[axis]);
                first.at(index)
            })
        };
        Some(match *self {
            Self::Apply(kind) => PlainArray::combined(inputs, |operands| primitive(kind, operands))?,
            Self::WithNumber(kind, number) => {
                PlainArray::combined(inputs, |[a, ..]| primitive(kind, [a, number, 0.0]))?
            }
            Self::Cast(DType::Bool) => PlainArray::combined(inputs, |[a, ..]| f64::from(a != 0.0))?,
            Self::Cast(DType::I32 | DType::I64) => PlainArray::combined(inputs, |[a, ..]| a.trunc())?,
            Self::Cast(_) => first.clone(),
            Self::Fold(kind, ref axes, keeps) => {
                let mut result = first.folded(kind, axes, rounding);
                let kept = (0..).zip(&result.shape).filter(|(axis, _)| keeps || !axes.contains(axis));
                result.shape = kept.map(|(_, &size)| size).collect();
                result
            }
            Self::Softmax(axis) => {
                let totals = first.folded(PlainReduction::LogSumExp, &[axis as i64], rounding);
                PlainArray::combined(&[first, &totals], |[a, total, _]| (a - total).exp())?
            }
            Self::Reshape(ref shape) => PlainArray { shape: shape.clone(), elements: first.elements.clone() },
            Self::Permute(ref order) => {
                PlainArray::build(order.iter().map(|&axis| first.shape[axis as usize]).collect(), |index| {
                    let mut own = [0; 8];
                    order.iter().zip(&*index).for_each(|(&axis, &at)| own[axis as usize] = at);
                    first.at(&own[..order.len()])
                })
            }
            Self::Slice { axis, start, count, step } => {
                moved(first.resized(axis, count), axis, &|at| start + at * step)
            }
            Self::Select(axis, ref picks) => {
                moved(first.resized(axis, picks.len() as i64), axis, &|at| picks[at as usize])
            }
            Self::Broadcast(ref shape) => PlainArray::build(shape.clone(), |index| first.at(index)),
            Self::Concat(axis) => {
                let (second, size) = (inputs[1], first.shape[axis]);
                if second.shape.len() != first.shape.len() || second.resized(axis, size) != first.shape {
                    return None;
                }
                PlainArray::build(first.resized(axis, size + second.shape[axis]), |index| {
                    let is_second = index[axis] >= size;
                    index[axis] -= size * i64::from(is_second);
                    inputs[usize::from(is_second)].at(index)
                })
            }
            Self::Matmul => first.product(inputs[1], rounding)?,
        })
    }
}
