//! The update of some weights, as elementwise ops. It works on any part of a tensor as on the whole.

use crate::autograd::Var;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::graph::Primitive::{Add, Div, Mul, Pow, Sqrt, Sub};

/// Both follow PyTorch's.
#[derive(Clone, Copy)]
pub enum UpdateRule {
    Sgd { momentum: f64, nesterov: bool },
    AdamW { betas: [f64; 2], epsilon: f64 },
}

/// The single numbers in one step's updates of all weights with equal settings.
pub enum Factors {
    Sgd { rate: Var, decay: Option<Var>, momentum: Var, nesterov: bool },
    AdamW { step_size: Var, correction: Var, kept: Var, betas: [[Var; 2]; 2], epsilon: Var },
}

impl UpdateRule {
    pub fn check(self) -> Result<()> {
        let (name, fractions) = match self {
            Self::Sgd { momentum, .. } => ("momentum", [momentum; 2]),
            Self::AdamW { betas, epsilon } => {
                super::check_amount("epsilon", epsilon)?;
                ("beta", betas)
            }
        };
        fractions.iter().try_for_each(|fraction| {
            ensure!(
                (0.0..1.0).contains(fraction),
                InvalidArgument,
                "the {name} {fraction} is not at least 0 and less than 1"
            );
            Ok(())
        })
    }

    /// The names of the arrays that it keeps for each weight. They start as zeros.
    pub fn moments(self) -> &'static [&'static str] {
        match self {
            Self::Sgd { momentum: 0.0, .. } => &[],
            Self::Sgd { .. } => &["momentum_buffer"],
            Self::AdamW { .. } => &["exp_avg", "exp_avg_sq"],
        }
    }

    /// Whether an update depends on how many the weight has had.
    pub fn counts_updates(self) -> bool {
        matches!(self, Self::AdamW { .. })
    }

    /// For update `number`, an f64 that counts from 1. All that changes from step to step goes through `stored`.
    pub fn factors(
        self,
        number: &Var,
        rate: &Var,
        decay: f64,
        dtype: DType,
        mut stored: impl FnMut(Var) -> Var,
    ) -> Factors {
        let (constant, exact) = (|value| Var::number(value, dtype), |value| Var::number(value, DType::F64));
        let mut changing = |value: Var| stored(value.cast(dtype));
        match self {
            Self::Sgd { momentum, nesterov } => Factors::Sgd {
                rate: changing(rate.clone()),
                decay: (decay != 0.0).then(|| constant(decay)),
                momentum: constant(momentum),
                nesterov,
            },
            Self::AdamW { betas, epsilon } => {
                let [first, second] = betas.map(|beta| exact(1.0).with(Sub, &exact(beta).with(Pow, number)));
                Factors::AdamW {
                    step_size: changing(rate.with(Div, &first)),
                    correction: changing(exact(1.0).with(Div, &second.map(Sqrt))),
                    kept: changing(exact(1.0).with(Sub, &rate.with(Mul, &exact(decay)))),
                    betas: betas.map(|beta| [beta, 1.0 - beta].map(constant)),
                    epsilon: constant(epsilon),
                }
            }
        }
    }
}

impl Factors {
    /// The new weights. It also moves `moments` on. All have the factors' type.
    pub fn update(&self, weights: &Var, gradient: &Var, moments: &mut [Var]) -> Var {
        match self {
            Self::Sgd { rate, decay, momentum, nesterov } => {
                let mut direction = decay
                    .iter()
                    .fold(gradient.clone(), |sum, decay| sum.with(Add, &weights.with(Mul, decay)));
                if let [velocity] = moments {
                    *velocity = velocity.with(Mul, momentum).with(Add, &direction);
                    direction = if *nesterov {
                        direction.with(Add, &velocity.with(Mul, momentum))
                    } else {
                        velocity.clone()
                    };
                }
                weights.with(Sub, &direction.with(Mul, rate))
            }
            Self::AdamW { step_size, correction, kept, betas, epsilon } => {
                for ((moment, term), [old, new]) in
                    moments.iter_mut().zip([gradient, &gradient.with(Mul, gradient)]).zip(betas)
                {
                    *moment = moment.with(Mul, old).with(Add, &term.with(Mul, new));
                }
                let spread = moments[1].map(Sqrt).with(Mul, correction).with(Add, epsilon);
                weights.with(Mul, kept).with(Sub, &moments[0].with(Mul, step_size).with(Div, &spread))
            }
        }
    }
}
