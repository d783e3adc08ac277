// Neural network layers and losses. Part of gpurdma.hpp. To omit a scale or a bias, pass an empty Tensor.
// SPDX-License-Identifier: MIT OR Apache-2.0
#ifndef GPURDMA_LAYERS_HPP
#define GPURDMA_LAYERS_HPP

#include <limits>

#include "tensor.hpp"

namespace gpurdma {

inline Tensor embedding(const Tensor &table, const Tensor &indices) {
  return table.apply(gpurdma_op_embedding, indices.get());
}

inline Tensor dropout(const Tensor &a, double probability, uint64_t seed) {
  return a.apply(gpurdma_op_dropout, probability, seed);
}

/// These normalise the last `axis_count` axes.
inline Tensor layer_norm(const Tensor &a, const Tensor &scale = {}, const Tensor &bias = {},
                         double epsilon = 1e-5, size_t axis_count = 1) {
  return a.apply(gpurdma_op_layer_norm, axis_count, scale.get(), bias.get(), epsilon);
}
inline Tensor rms_norm(const Tensor &a, const Tensor &scale = {}, double epsilon = 1e-5,
                       size_t axis_count = 1) {
  return a.apply(gpurdma_op_rms_norm, axis_count, scale.get(), epsilon);
}

/// `axis` is the channel axis. If `training` is true, it updates the running statistics. Otherwise it
/// normalises with them.
inline Tensor batch_norm(const Tensor &a, const Tensor &scale, const Tensor &bias, const Tensor &running_mean,
                         const Tensor &running_variance, bool training, int64_t axis = 1,
                         double momentum = 0.1, double epsilon = 1e-5) {
  return a.apply(gpurdma_op_batch_norm, axis, scale.get(), bias.get(), running_mean.get(),
                 running_variance.get(), training, momentum, epsilon);
}

namespace detail {

/// The options that convolution and pooling share. A single number applies to all spatial axes.
template <class Self, class Raw>
class SlidingOptions {
 public:
  Self &stride(const Dims &values) { return set(raw_.stride, values); }
  Self &padding(const Dims &values) { return set(raw_.padding, values); }
  Self &dilation(const Dims &values) { return set(raw_.dilation, values); }
  Self &channels_last() { return with(GPURDMA_SPATIAL_CHANNELS_LAST); }

  const Raw *get() const noexcept { return &raw_; }

  /// Like get(), but first checks that each list of numbers has one for every spatial axis of `input`.
  const Raw *get(const Tensor &input) const {
    if (list_length_ && list_length_ + 2 != input.info().rank)
      throw Error(GPURDMA_ERROR_SHAPE, "an option needs one number for each spatial axis, or one for all");
    return &raw_;
  }

 protected:
  Self &set(int64_t (&field)[3], const Dims &values) {
    if (values.size() > 3) throw Error(GPURDMA_ERROR_SHAPE, "there are at most 3 spatial axes");
    if (values.size() > 1 && list_length_ && values.size() != list_length_)
      throw Error(GPURDMA_ERROR_SHAPE, "two options differ in their number of spatial axes");
    if (values.size() > 1) list_length_ = values.size();
    for (size_t i = 0; i < 3; i++)
      field[i] = values.size() == 1 ? values[0] : i < values.size() ? values[i] : 0;
    return with(0);
  }
  Self &with(uint32_t flag) {
    raw_.flags |= flag;
    return static_cast<Self &>(*this);
  }

  Raw raw_ = sized<Raw>();
  size_t list_length_ = 0;
};

}  // namespace detail

/// Chain the setters, as in `ConvolutionOptions().stride(2).padding({1, 0})`.
struct ConvolutionOptions : detail::SlidingOptions<ConvolutionOptions, gpurdma_convolution_options> {
  ConvolutionOptions &groups(int64_t count) {
    raw_.groups = count;
    return *this;
  }
  ConvolutionOptions &transposed(const Dims &output_padding = {}) {
    return set(raw_.output_padding, output_padding).with(GPURDMA_SPATIAL_TRANSPOSED);
  }
};

struct PoolingOptions : detail::SlidingOptions<PoolingOptions, gpurdma_pooling_options> {
  PoolingOptions &round_up() { return with(GPURDMA_SPATIAL_ROUND_UP); }
  PoolingOptions &exclude_padding() { return with(GPURDMA_SPATIAL_EXCLUDE_PADDING); }
};

inline Tensor convolution(const Tensor &a, const Tensor &weight, const Tensor &bias = {},
                          const ConvolutionOptions &options = {}) {
  return a.apply(gpurdma_op_convolution, weight.get(), bias.get(), options.get(a));
}

/// `window` has a size for each spatial axis.
inline Tensor max_pool(const Tensor &a, const Dims &window, const PoolingOptions &options = {}) {
  return a.apply(gpurdma_op_max_pool, window.data(), window.size(), options.get(a));
}
inline Tensor avg_pool(const Tensor &a, const Dims &window, const PoolingOptions &options = {}) {
  return a.apply(gpurdma_op_avg_pool, window.data(), window.size(), options.get(a));
}

/// Chain the setters, as in `AttentionOptions().causal().dropout(0.1, seed)`.
class AttentionOptions {
 public:
  AttentionOptions &causal(bool is_causal = true) {
    return raw_.flags = is_causal ? GPURDMA_ATTENTION_CAUSAL : 0, *this;
  }
  /// Bools that are true where a query sees a key, or floats that are added to the scores.
  AttentionOptions &mask(const Tensor &mask) { return mask_ = mask, *this; }
  AttentionOptions &scale(double factor) {
    // In the C struct, 0 selects the default. This factor has the effect of 0.
    return raw_.scale = factor == 0 ? std::numeric_limits<double>::min() : factor, *this;
  }
  AttentionOptions &dropout(double probability, uint64_t seed) {
    return raw_.dropout = probability, raw_.seed = seed, *this;
  }

  gpurdma_attention_options get() const noexcept {
    gpurdma_attention_options all = raw_;
    return all.mask = mask_.get(), all;
  }

 private:
  gpurdma_attention_options raw_ = sized<gpurdma_attention_options>();
  Tensor mask_;
};

/// Scaled dot-product attention on tensors of shape [batch, heads, length, size]. Keys and values may have
/// fewer heads than the queries, and a different length.
inline Tensor attention(const Tensor &q, const Tensor &k, const Tensor &v,
                        const AttentionOptions &options = {}) {
  const gpurdma_attention_options given = options.get();
  return q.apply(gpurdma_op_attention, k.get(), v.get(), &given);
}

/// Marks an activation checkpoint. Backward keeps this value, and recomputes the values between it and the
/// previous checkpoint.
inline Tensor checkpoint(const Tensor &a) { return a.apply(gpurdma_op_checkpoint); }

/// The mean loss over the targets that do not equal `ignored`. `axis` is the class axis.
inline Tensor cross_entropy(const Tensor &logits, const Tensor &targets, int64_t axis = -1,
                            int64_t ignored = -100) {
  return logits.apply(gpurdma_op_cross_entropy, axis, targets.get(), ignored, true);
}
/// The loss of each target.
inline Tensor cross_entropies(const Tensor &logits, const Tensor &targets, int64_t axis = -1,
                              int64_t ignored = -100) {
  return logits.apply(gpurdma_op_cross_entropy, axis, targets.get(), ignored, false);
}

}  // namespace gpurdma

#endif
