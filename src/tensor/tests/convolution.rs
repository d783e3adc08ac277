//! The two ways to compute a convolution agree. `c-tests/autograd/spatial.py` compares one with PyTorch's.

use super::context_on;
use crate::device::Device;
use crate::dtype::DType;
use crate::graph::{ConvolutionArray, Geometry, Node};
use crate::shape::Dims;
use crate::tensor::Tensor;

#[test]
fn the_call_and_the_composition_give_the_same_arrays() {
    let (context, mut random) = (context_on(Device::cpu()), fastrand::Rng::with_seed(5));
    for round in 0..60 {
        let (axes, groups) = (1 + round % 3, random.i64(1..=3));
        let [channels, filters] = [(); 2].map(|()| random.i64(1..=if round % 5 == 0 { 90 } else { 4 }));
        let mut geometry = Geometry { stride: [1; 3], padding: [0; 3], dilation: [1; 3] };
        let batch = random.i64(1..=3);
        let mut shapes = [batch, groups * filters, batch].map(|first| Dims::from([first]));
        for axis in 0..axes {
            let [size, stride, dilation, padding] =
                [1..=3, 1..=3, 1..=2, 0..=3].map(|range| random.u16(range));
            let extent = (size - 1) * dilation + 1;
            let length = extent + random.u16(0..[700, 30, 4][axes - 1]);
            (geometry.stride[axis], geometry.padding[axis], geometry.dilation[axis]) =
                (stride, padding, dilation);
            let sizes = [length, size, (length + 2 * padding - extent) / stride + 1];
            shapes.iter_mut().zip(sizes).for_each(|(shape, size)| shape.push(size.into()));
        }
        let lasts = [groups * channels, channels, groups * filters];
        shapes.iter_mut().zip(lasts).for_each(|(shape, last)| shape.push(last));
        // Sums of small integers are exact in any order.
        let arrays = shapes.map(|shape| {
            let values: Vec<_> = (0..shape.count()).map(|_| f32::from(random.i8(-3..=3))).collect();
            let tensor = Tensor::from_host(&context, DType::F32, shape, bytemuck::cast_slice(&values));
            tensor.unwrap().node().unwrap()
        });
        for wanted in [ConvolutionArray::Input, ConvolutionArray::Weight, ConvolutionArray::Output] {
            let [call, composed] = [true, false].map(|is_one_call| {
                let given = wanted.others().map(|other| &arrays[other as usize]);
                let node =
                    Node::convolution(wanted, given, shapes[wanted as usize], geometry, |_| Ok(is_one_call))
                        .unwrap();
                Tensor::from_var(&context, node.into()).unwrap().to_vec::<f32>(&context, DType::F32).unwrap()
            });
            assert!(call == composed, "{wanted:?} of {shapes:?} with {geometry:?}");
        }
    }
}
