//! Element types.

use std::fmt;

/// The order is that of promotion, apart from f16 and bf16, which meet in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum DType {
    Bool,
    U8,
    I32,
    I64,
    F16,
    BF16,
    F32,
    F64,
}

/// The type in which kernels compute on an element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lane {
    F32,
    F64,
    I64,
}

impl DType {
    pub const ALL: [Self; 8] =
        [Self::Bool, Self::U8, Self::I32, Self::I64, Self::F16, Self::BF16, Self::F32, Self::F64];

    pub const fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }

    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    pub const fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// Masks are 0 and 1 in f32, since they mostly meet f32 data.
    pub const fn lane(self) -> Lane {
        match self {
            Self::Bool | Self::F16 | Self::BF16 | Self::F32 => Lane::F32,
            Self::F64 => Lane::F64,
            Self::U8 | Self::I32 | Self::I64 => Lane::I64,
        }
    }

    /// The type in which values of this one are summed.
    pub const fn accumulator(self) -> Self {
        match self {
            Self::F16 | Self::BF16 | Self::F32 => Self::F32,
            Self::F64 => Self::F64,
            Self::Bool | Self::U8 | Self::I32 | Self::I64 => Self::I64,
        }
    }

    /// The type of a result over operands of both types.
    pub fn promote(self, other: Self) -> Self {
        if self != other && self.is_half() && other.is_half() { Self::F32 } else { self.max(other) }
    }

    pub const fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::U8 => "u8",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::F32 => "f32",
            Self::F64 => "f64",
        }
    }
}

impl Lane {
    /// The element type that holds a lane exactly.
    pub const fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F64 => DType::F64,
            Self::I64 => DType::I64,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name())
    }
}
