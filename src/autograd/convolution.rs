//! Convolutions with their histories. Both gradients of each of the three arrays are convolutions again.

use std::sync::Arc;

use super::{CustomRule, Var};
use crate::error::Result;
use crate::graph::{ConvolutionArray, Geometry, Node};
use crate::shape::Dims;

/// Says whether the device computes that array, of these three, with one call.
pub type Support = Arc<dyn Fn(ConvolutionArray, [Dims; 3]) -> Result<bool> + Send + Sync>;

/// As [`Node::convolution`] takes it.
#[derive(Clone)]
pub struct ConvolutionSpec {
    pub wanted: ConvolutionArray,
    pub geometry: Geometry,
    pub is_one_call: Support,
}

impl ConvolutionSpec {
    pub fn apply(self, given: [&Var; 2], shape: Dims) -> Result<Var> {
        let (nodes, is_one_call) =
            (given.map(|array| &array.node), |shapes| (self.is_one_call)(self.wanted, shapes));
        let node = Node::convolution(self.wanted, nodes, shape, self.geometry, is_one_call)?;
        Ok(Var::custom(node, &given, Arc::new(self)))
    }
}

impl CustomRule for ConvolutionSpec {
    fn backward(&self, inputs: &[Var], _: &Var, upstream: &Var, wanted: &[bool]) -> Result<Vec<Option<Var>>> {
        let arrays = self.wanted.among(upstream, [&inputs[0], &inputs[1]]);
        let gradient = |array: ConvolutionArray| {
            let given = array.others().map(|other| arrays[other as usize]);
            Self { wanted: array, ..self.clone() }.apply(given, *arrays[array as usize].shape())
        };
        self.wanted
            .others()
            .into_iter()
            .zip(wanted)
            .map(|(array, is_wanted)| is_wanted.then(|| gradient(array)).transpose())
            .collect()
    }

    fn is_differentiable(&self) -> bool {
        true
    }
}
