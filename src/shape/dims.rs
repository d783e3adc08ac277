//! Small inline lists and sets of axes.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{BitAnd, BitOr, Deref, DerefMut, Sub};

use super::ShapeError;

pub const MAX_RANK: usize = 8;

/// One number per axis: a shape, or strides in elements.
#[derive(Clone, Copy, Default, Eq)]
pub struct Dims {
    /// Zero past `len`, as `to_array` promises.
    values: [i64; MAX_RANK],
    len: u8,
}

impl Dims {
    pub const SCALAR: Self = Self { values: [0; MAX_RANK], len: 0 };

    pub fn filled(rank: usize, value: i64) -> Self {
        std::iter::repeat_n(value, rank).collect()
    }

    pub fn push(&mut self, value: i64) {
        self.values[usize::from(self.len)] = value;
        self.len += 1;
    }

    /// With zeros past the last axis.
    pub fn to_array(self) -> [i64; MAX_RANK] {
        self.values
    }

    /// The number of elements in this shape.
    pub fn count(&self) -> i64 {
        self.iter().product()
    }

    /// Grown to `rank` with `value` in front, as broadcasting aligns shapes.
    pub fn padded(&self, rank: usize, value: i64) -> Self {
        let (mut padded, added) = (Self { len: rank as u8, ..Self::SCALAR }, rank - self.len());
        for (axis, own) in padded.iter_mut().enumerate() {
            *own = axis.checked_sub(added).map_or(value, |axis| self[axis]);
        }
        padded
    }

    /// Becomes the shape that it broadcasts to with `other`, which must not clash with it.
    #[inline]
    pub fn widen(&mut self, other: &Self) {
        if other.len > self.len {
            *self = self.padded(other.len(), 1);
        }
        self.iter_mut()
            .rev()
            .zip(other.iter().rev())
            .filter(|(own, _)| **own == 1)
            .for_each(|(own, other)| *own = *other);
    }

    pub fn without(&self, axes: Axes) -> Self {
        (0..self.len()).filter(|&axis| !axes.contains(axis)).map(|axis| self[axis]).collect()
    }

    pub fn replaced(&self, axes: Axes, value: i64) -> Self {
        (0..self.len()).map(|axis| if axes.contains(axis) { value } else { self[axis] }).collect()
    }

    /// The axes whose number passes `test`.
    pub fn axes_where(&self, test: impl Fn(i64) -> bool) -> Axes {
        (0..self.len()).filter(|&axis| test(self[axis])).collect()
    }

    /// The order of axes that undoes this one.
    pub fn inverse_order(&self) -> Self {
        let mut back = *self;
        self.iter().zip(0..).for_each(|(&from, to)| back[from as usize] = to);
        back
    }

    /// The row-major strides of this shape.
    pub fn dense_strides(&self) -> Self {
        let (mut strides, mut step) = (*self, 1);
        for axis in (0..self.len()).rev() {
            strides[axis] = step;
            step *= self[axis].max(1);
        }
        strides
    }
}

// These run many times in every step, and the derived ones call out of line.
impl PartialEq for Dims {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        let differences =
            self.values.iter().zip(&other.values).fold(0, |bits, (own, other)| bits | own ^ other);
        self.len == other.len && differences == 0
    }
}

impl Hash for Dims {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u8(self.len);
        self.iter().for_each(|&value| state.write_i64(value));
    }
}

impl Deref for Dims {
    type Target = [i64];
    fn deref(&self) -> &[i64] {
        &self.values[..usize::from(self.len)]
    }
}

impl DerefMut for Dims {
    fn deref_mut(&mut self) -> &mut [i64] {
        &mut self.values[..usize::from(self.len)]
    }
}

impl FromIterator<i64> for Dims {
    fn from_iter<I: IntoIterator<Item = i64>>(values: I) -> Self {
        let mut dims = Self::SCALAR;
        values.into_iter().for_each(|value| dims.push(value));
        dims
    }
}

impl<const N: usize> From<[i64; N]> for Dims {
    fn from(values: [i64; N]) -> Self {
        values.into_iter().collect()
    }
}

impl TryFrom<&[i64]> for Dims {
    type Error = ShapeError;
    fn try_from(values: &[i64]) -> Result<Self, ShapeError> {
        if values.len() > MAX_RANK {
            Err(ShapeError::Rank(values.len()))
        } else {
            Ok(values.iter().copied().collect())
        }
    }
}

impl fmt::Display for Dims {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbers: Vec<_> = self.iter().map(i64::to_string).collect();
        write!(out, "[{}]", numbers.join(","))
    }
}

impl fmt::Debug for Dims {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

/// A set of axes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Axes(u8);

impl Axes {
    pub const NONE: Self = Self(0);

    pub fn all(rank: usize) -> Self {
        (0..rank).collect()
    }

    pub fn one(axis: usize) -> Self {
        Self(1 << axis)
    }

    pub fn with(self, axis: usize) -> Self {
        self | Self::one(axis)
    }

    pub fn contains(self, axis: usize) -> bool {
        self.0 >> axis & 1 == 1
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn iter(self) -> impl DoubleEndedIterator<Item = usize> + Clone {
        (0..MAX_RANK).filter(move |&axis| self.contains(axis))
    }
}

impl FromIterator<usize> for Axes {
    fn from_iter<I: IntoIterator<Item = usize>>(axes: I) -> Self {
        axes.into_iter().fold(Self::NONE, Self::with)
    }
}

impl BitOr for Axes {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Axes {
    type Output = Self;
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for Axes {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}
