//! Views, which share their tensor's elements.

use std::sync::Arc;

use super::handle::Base;
use super::{Context, Tensor};
use crate::autograd::Tape;
use crate::device::cuts_so_far;
use crate::error::{Result, ensure};
use crate::graph::{Place, View};
use crate::shape::{self, Axes, Dims, Layout};

impl Tensor {
    /// Another tensor over the same elements.
    pub(super) fn alias(&self, context: &Arc<Context>, tape: Option<Arc<Tape>>) -> Arc<Self> {
        let mut alias = Self::new(context, Arc::clone(&self.base), *self.shape(), self.dtype(), tape);
        (alias.window, alias.literal) = (self.window.clone(), self.literal);
        alias.detached_after = cuts_so_far();
        Arc::new(alias)
    }

    pub fn detach(&self, context: &Arc<Context>) -> Result<Arc<Self>> {
        self.check_device(context)?;
        Ok(self.alias(context, None))
    }

    pub(super) fn view(&self, context: &Arc<Context>, view: View) -> Result<Arc<Self>> {
        self.check_device(context)?;
        let place = self.place();
        let own = place.as_ref().map_or_else(
            || self.window.as_deref().copied().unwrap_or(Layout::dense(*self.shape())),
            |place| place.layout,
        );
        let Some(layout) = view.of(&own) else {
            return Self::from_var(context, self.var(context)?.view(view));
        };
        let tape = self.notes.lock().tape.clone().filter(|_| context.grad_enabled());
        let tape = tape.map(|tape| tape.viewed(view, layout.shape));
        let base = place.as_ref().map_or_else(
            || Arc::clone(&self.base),
            |place| Base::memory(Place::new(&place.span, self.dtype(), layout), self.base.1.clone()),
        );
        let mut viewed = Self::new(context, base, layout.shape, self.dtype(), tape);
        viewed.detached_after = self.detached_after;
        viewed.window = place.is_none().then(|| Box::new(layout));
        Ok(Arc::new(viewed))
    }

    /// One size may be -1, for whatever remains.
    pub fn reshape(&self, context: &Arc<Context>, sizes: &[i64]) -> Result<Arc<Self>> {
        let (given, count) = (Dims::try_from(sizes)?, self.shape().count());
        let open = given.axes_where(|size| size == -1);
        ensure!(open.iter().count() <= 1, Shape, "shape {given} leaves more than one size open");
        let known = shape::checked(&given.replaced(open, 1))?.count();
        let shape = given.replaced(open, count.checked_div(known).unwrap_or(-1));
        ensure!(
            !shape.contains(&-1) && shape.count() == count,
            Shape,
            "{self} has {count} elements, which do not fit shape {given}"
        );
        self.view(context, View::Reshape(shape))
    }

    pub fn permute(&self, context: &Arc<Context>, order: &[i64]) -> Result<Arc<Self>> {
        ensure!(
            self.axes(order)? == Axes::all(self.shape().len()),
            Shape,
            "{self} has {} axes, but the order names {}",
            self.shape().len(),
            order.len()
        );
        let order = order.iter().map(|&axis| Ok(self.axis(axis)? as i64)).collect::<Result<_>>()?;
        self.view(context, View::Permute(order))
    }

    /// As Python's `start:stop:step`: negative positions count from the end, and all are clipped.
    pub(super) fn slice_view(&self, axis: i64, [start, stop, step]: [i64; 3]) -> Result<View> {
        ensure!(step != 0, InvalidArgument, "the step of a slice is 0");
        let axis = self.axis(axis)?;
        let (size, backwards) = (self.shape()[axis], i64::from(step < 0));
        let [start, stop] =
            [start, stop].map(|at| if at < 0 { at + size } else { at }.clamp(-backwards, size - backwards));
        let count =
            ((stop - start) * step.signum()).max(0).unsigned_abs().div_ceil(step.unsigned_abs()) as i64;
        Ok(View::Slice { axis, start, count, step })
    }

    pub fn slice(
        &self,
        context: &Arc<Context>,
        axis: i64,
        start: i64,
        stop: i64,
        step: i64,
    ) -> Result<Arc<Self>> {
        self.view(context, self.slice_view(axis, [start, stop, step])?)
    }

    pub fn squeeze(&self, context: &Arc<Context>, axis: i64) -> Result<Arc<Self>> {
        let index = self.axis(axis)?;
        ensure!(self.shape()[index] == 1, Shape, "axis {axis} of {self} does not have size 1");
        self.view(context, View::Reshape(self.shape().without(Axes::one(index))))
    }

    pub fn unsqueeze(&self, context: &Arc<Context>, axis: i64) -> Result<Arc<Self>> {
        let mut sizes = self.shape().to_vec();
        sizes.insert(shape::axis(axis, sizes.len() + 1)?, 1);
        self.view(context, View::Reshape(shape::checked(&sizes)?))
    }

    pub fn broadcast_to(&self, context: &Arc<Context>, sizes: &[i64]) -> Result<Arc<Self>> {
        let shape = shape::checked(sizes)?;
        ensure!(
            shape::broadcasts_to(self.shape(), &shape),
            Shape,
            "{self} does not broadcast to shape {shape}"
        );
        self.view(context, View::Broadcast(shape))
    }
}
