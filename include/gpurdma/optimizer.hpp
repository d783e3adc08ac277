// Optimisers. Part of gpurdma.hpp.
// SPDX-License-Identifier: MIT OR Apache-2.0
#ifndef GPURDMA_OPTIMIZER_HPP
#define GPURDMA_OPTIMIZER_HPP

#include "create.hpp"
#include "group.hpp"

namespace gpurdma {

/// Chain the setters, as in `OptimizerOptions().clip(1).scale_loss()`.
struct OptimizerOptions : gpurdma_optimizer_options {
  OptimizerOptions() : gpurdma_optimizer_options(sized<gpurdma_optimizer_options>()) {}

  OptimizerOptions &clip(double max_norm) {
    max_gradient_norm = max_norm;
    return *this;
  }
  /// Shards the optimiser's state over the ranks. All ranks must then call step() and save().
  OptimizerOptions &shard(const Group &ranks) {
    group = ranks.get();
    return *this;
  }
  /// Gives bf16 weights moments in bf16 and no master copy.
  OptimizerOptions &keep_state_in_bf16() {
    bf16_state = 1;
    return *this;
  }
  OptimizerOptions &scale_loss(double first_scale = 65536, uint64_t interval = 2000) {
    loss_scale = first_scale;
    growth_interval = interval;
    return *this;
  }
};

/// Updates named weights from their gradients. It also saves and loads the weights together with its own
/// state.
class Optimizer : public Handle<gpurdma_optimizer, gpurdma_optimizer_destroy> {
 public:
  Optimizer() noexcept = default;
  /// Takes ownership of `raw`. Its steps are recorded in the context of `site`.
  Optimizer(Site site, gpurdma_optimizer *raw) noexcept : Handle(raw), site_(std::move(site)) {}

  static Optimizer sgd(const Context &context, double momentum = 0, const OptimizerOptions &options = {},
                       bool nesterov = false) {
    return {context, detail::get<gpurdma_optimizer *>(gpurdma_optimizer_create_sgd, context.get(), momentum,
                                                      nesterov, &options)};
  }
  static Optimizer adamw(const Context &context, const OptimizerOptions &options = {}, double beta1 = 0.9,
                         double beta2 = 0.999, double epsilon = 1e-8) {
    return {context, detail::get<gpurdma_optimizer *>(gpurdma_optimizer_create_adamw, context.get(), beta1,
                                                      beta2, epsilon, &options)};
  }

  /// Adds a tensor to train. One that does not require a gradient is only saved and loaded.
  void add(const std::string &name, const Tensor &tensor, double weight_decay = 0,
           double rate_factor = 1) const {
    check(gpurdma_optimizer_add(get(), name.c_str(), tensor.get(), weight_decay, rate_factor));
  }

  /// Like `loss.backward()`, but applies the loss scale if there is one.
  void backward(const Tensor &loss) const {
    check(gpurdma_optimizer_backward(site_.get(), get(), loss.get()));
  }
  /// Updates the weights, and clears their gradients.
  void step(double learning_rate) const { check(gpurdma_optimizer_step(site_.get(), get(), learning_rate)); }

  /// Describes the optimiser's progress. Waits until the last step has run.
  gpurdma_optimizer_info info() const {
    return detail::query<gpurdma_optimizer_info>(gpurdma_optimizer_query, get());
  }

  void save(const std::string &path, const std::map<std::string, std::string> &metadata = {}) const {
    check(gpurdma_optimizer_save(get(), path.c_str(), detail::Metadata(metadata).get()));
  }
  void load(const Archive &archive) const { check(gpurdma_optimizer_load(get(), archive.get())); }

 private:
  Site site_;
};

}  // namespace gpurdma

#endif
