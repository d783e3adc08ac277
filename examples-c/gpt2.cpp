// Fine-tunes GPT-2 or distilgpt2 from Hugging Face's published weights, on any number of ranks, and samples
// text from it. scripts/finetune fetches the weights, tokenises your text and runs this.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <gpurdma.hpp>

using namespace gpurdma;

static const char USAGE[] = R"(usage: gpt2 --weights FILE --tokens FILE --out FOLDER [FLAG VALUE...]
  --steps 100   train until this step; a checkpoint in FOLDER is resumed
  --batch 4     sequences in a step, over all ranks
  --length 128  tokens in a sequence
  --rate 1e-4   the learning rate, after 10 steps of warm-up
  --dtype f32   or bf16, for the matrix products
  --shard 0     or 1, to divide the optimiser's state among the ranks
  --log 10      steps between lines of progress
  --save 100    steps between checkpoints
  --sample 40   tokens to write at the end)";

struct Flags : std::map<std::string, std::string> {
  Flags(int argc, char **argv)
      : map{{"--weights", ""}, {"--tokens", ""},    {"--out", ""},      {"--steps", "100"},
            {"--batch", "4"},  {"--length", "128"}, {"--rate", "1e-4"}, {"--dtype", "f32"},
            {"--log", "10"},   {"--save", "100"},   {"--sample", "40"}, {"--shard", "0"}} {
    for (int i = 1; i < argc; i += 2) {
      if (!count(argv[i]) || i + 1 == argc)
        throw std::invalid_argument(argv[i] + std::string(" is no flag with a value\n") + USAGE);
      at(argv[i]) = argv[i + 1];
    }
    for (const auto &[name, value] : *this)
      if (value.empty()) throw std::invalid_argument(name + " is missing\n" + USAGE);
    if (at("--dtype") != "f32" && at("--dtype") != "bf16")
      throw std::invalid_argument("--dtype takes f32 or bf16");
  }

  double number(const std::string &name, double least, double most = 1e9) const {
    char *end;
    double value = strtod(at(name).c_str(), &end);
    if (!*end && value >= least && value <= most) return value;
    throw std::invalid_argument(name + " takes a number from " + std::to_string(int(least)) + " to " +
                                std::to_string(int(most)));
  }

  int64_t whole(const std::string &name, int64_t least, int64_t most = 1e9) const {
    const double value = number(name, least, most);
    if (value != std::floor(value)) throw std::invalid_argument(name + " takes a whole number");
    return value;
  }
};

class Gpt2 {
 public:
  std::map<std::string, Tensor> named;  // as the file has them
  std::vector<Tensor> in_order_of_use;

  Gpt2(const Context &context, const Archive &file, gpurdma_dtype products) : products_(products) {
    std::vector<std::string> names = file.names();
    auto starts = [&](const std::string &start) {
      return std::any_of(names.begin(), names.end(), [&](auto &name) { return name.rfind(start, 0) == 0; });
    };
    const std::string prefix = starts("transformer.") ? "transformer." : "";
    auto load = [&](const std::string &name) {
      in_order_of_use.push_back(parameter(file.load(context, prefix + name).cast(GPURDMA_F32)));
      return named[prefix + name] = in_order_of_use.back();
    };
    auto affine = [&](const std::string &name) {
      return Affine{load(name + ".weight"), load(name + ".bias")};
    };
    words = load("wte.weight"), places = load("wpe.weight");
    for (std::string h; starts(prefix + (h = "h." + std::to_string(layers_.size()) + "."));)
      layers_.push_back({affine(h + "ln_1"), affine(h + "attn.c_attn"), affine(h + "attn.c_proj"),
                         affine(h + "ln_2"), affine(h + "mlp.c_fc"), affine(h + "mlp.c_proj")});
    last_norm_ = affine("ln_f");
  }

  /// From [batch, length] tokens to [batch, length, width] features.
  Tensor features(const Tensor &tokens) const {
    Tensor x = embedding(words, tokens) + places.slice(0, 0, tokens.shape()[1]);
    for (const Layer &layer : layers_) {
      x = x + dense(attend(dense(norm(x, layer.first_norm), layer.qkv)), layer.mix);
      x = x + dense(gelu_tanh(dense(norm(x, layer.second_norm), layer.up)), layer.down);
    }
    return norm(x, last_norm_);
  }

  Tensor logits(const Tensor &features) const {
    return matmul(features, words.cast(products_).permute({1, 0})).cast(GPURDMA_F32);
  }

  Tensor words, places;

 private:
  static constexpr int64_t HEAD_SIZE = 64;  // in every size of GPT-2
  struct Affine {
    Tensor weight, bias;
  };
  struct Layer {
    Affine first_norm, qkv, mix, second_norm, up, down;
  };

  Tensor norm(const Tensor &x, const Affine &by) const {
    return layer_norm(x, by.weight, by.bias).cast(products_);
  }
  Tensor dense(const Tensor &x, const Affine &by) const {
    return matmul(x, by.weight.cast(products_)) + by.bias.cast(products_);
  }

  static Tensor attend(const Tensor &qkv) {
    const int64_t batch = qkv.shape()[0], length = qkv.shape()[1];
    Tensor heads = qkv.reshape({batch, length, 3, -1, HEAD_SIZE}).permute({2, 0, 3, 1, 4});
    auto part = [&](int number) { return heads.slice(0, number, number + 1).squeeze(0); };
    Tensor mixed = attention(part(0), part(1), part(2), AttentionOptions().causal());
    return mixed.permute({0, 2, 1, 3}).reshape({batch, length, -1});
  }

  gpurdma_dtype products_;
  std::vector<Layer> layers_;
  Affine last_norm_;
};

/// What gpt2_prepare.py writes: the text's tokens, and the bytes that each token stands for.
struct Text {
  std::vector<int64_t> tokens, starts;
  std::vector<uint8_t> bytes;

  explicit Text(const Archive &file, const Context &host = Context::cpu())
      : tokens(file.load(host, "tokens").to_vector<int64_t>()),
        starts(file.load(host, "starts").to_vector<int64_t>()),
        bytes(file.load(host, "bytes").to_vector<uint8_t>()) {
    if (tokens.size() < 2) throw std::invalid_argument("the text has fewer than 2 tokens");
  }

  /// `count` tokens from number `first` on. The text repeats.
  std::vector<int64_t> run(int64_t first, int64_t count) const {
    std::vector<int64_t> part(count);
    for (int64_t i = 0; i < count; i++) part[i] = tokens[(first + i) % tokens.size()];
    return part;
  }

  void print(int64_t token) const {
    for (int64_t i = starts.at(token); i < starts.at(token + 1); i++) putchar(bytes.at(i));
    fflush(stdout);
  }
};

/// Goes on from the text's first tokens, and draws each next one from the 40 likeliest.
static void sample(const Context &context, const Gpt2 &model, const Text &text, int64_t length,
                   int64_t count) {
  NoGrad inference(context);
  std::vector<int64_t> window = text.run(0, length);
  int64_t used = std::min<int64_t>(8, length);
  for (int64_t i = 0; i < used; i++) text.print(window[i]);
  for (uint64_t seed = 0; count-- > 0; seed++) {
    // The window keeps its length, so one plan serves all tokens. What follows the last one has no effect.
    Tensor features = model.features(from_host(context, {1, length}, window));
    Tensor last = features.index_select(1, full(context, 1, used - 1, GPURDMA_I64));
    auto [logits, candidates] = model.logits(last).reshape(-1).topk(0, 40);
    Tensor gumbel = -log(-log(uniform(context, 40, 0, 1, seed)));
    int64_t token = candidates.index_select(0, (logits / 0.8 + gumbel).argmax(0)).item_integer();
    if (used == length) std::rotate(window.begin(), window.begin() + 1, window.begin() + used--);
    text.print(window[used++] = token);
  }
  putchar('\n');
}

int main(int argc, char **argv) try {
  if (argc == 2 && std::string(argv[1]) == "--help") return puts(USAGE), 0;
  const Flags flags(argc, argv);
  Group group = Group::join();
  Context context = group.context();
  const bool leads = group.rank() == 0;
  const Text text(Archive(flags.at("--tokens")));
  const Gpt2 model(context, Archive(flags.at("--weights")),
                   flags.at("--dtype") == "bf16" ? GPURDMA_BF16 : GPURDMA_F32);
  const int64_t steps = flags.whole("--steps", 0), batch = flags.whole("--batch", group.size()),
                length = flags.whole("--length", 1, model.places.shape()[0]),
                samples = flags.whole("--sample", 0), log_every = flags.whole("--log", 1),
                save_every = flags.whole("--save", 1);
  const double rate = flags.number("--rate", 0, 1);

  const bool shards = flags.whole("--shard", 0, 1);
  OptimizerOptions options = OptimizerOptions().clip(1);
  Optimizer optimizer = Optimizer::adamw(context, shards ? options.shard(group) : options);
  for (const auto &[name, weights] : model.named)
    optimizer.add(name, weights, weights.shape().size() > 1 ? 0.01 : 0);
  const std::string folder = flags.at("--out"), checkpoint = folder + "/checkpoint.safetensors";
  if (leads) std::filesystem::create_directories(folder);
  if (std::filesystem::exists(checkpoint)) optimizer.load(Archive(checkpoint));
  int64_t step = optimizer.info().steps, logged_step = step;
  if (all_reduce(group, from_host<int64_t>(context, 2, {step, -step}), GPURDMA_REDUCE_MAX).sum().item() != 0)
    throw std::runtime_error("the ranks see different checkpoints; --out must be a folder that they share");
  if (leads)
    printf("from step %ld, on %s with %u rank(s)\n", step, context.info().product_name, group.size());
  if (leads && step > 0 && step >= steps)
    puts("the checkpoint has had all its steps; raise --steps to train further");

  const int64_t first_row = batch * group.rank() / group.size(),
                rows = batch * (group.rank() + 1) / group.size() - first_row;
  for (auto logged_time = std::chrono::steady_clock::now(); step < steps;) {
    Tensor tokens = from_host(context, -1, text.run((step * batch + first_row) * length, rows * length + 1));
    Tensor features = model.features(tokens.slice(0, 0, -1).reshape({rows, length}));
    Tensor loss = cross_entropy(model.logits(features), tokens.slice(0, 1).reshape({rows, length}));
    features = {};  // The step would keep a copy of the old weights for it.
    optimizer.backward(loss);
    // It sends each bucket of gradients while it computes the next.
    if (group.size() > 1) group.reduce_gradients(model.in_order_of_use, GPURDMA_REDUCE_MEAN, rows);
    step++;
    optimizer.step(rate * std::min(step / 10.0, 1.0));

    if (step % log_every == 0 || step == 1 || step == steps) {
      double mean = all_reduce(group, loss.detach() * rows, GPURDMA_REDUCE_SUM).item() / batch;
      context.synchronize();
      auto now = std::chrono::steady_clock::now();
      double seconds = std::chrono::duration<double>(now - logged_time).count() / (step - logged_step);
      if (leads)
        printf("step %ld loss %.6f, %.0f tokens a second, %.0f s left\n", step, mean,
               batch * length / seconds, (steps - step) * seconds);
      fflush(stdout);
      logged_time = now, logged_step = step;
    }
    if ((leads || shards) && (step % save_every == 0 || step == steps)) optimizer.save(checkpoint);
  }
  if (leads) save(folder + "/model.safetensors", model.named, {{"format", "pt"}});
  group.barrier();
  if (leads && samples) sample(context, model, text, length, samples);
} catch (const std::exception &failure) {
  fprintf(stderr, "gpt2: %s\n", failure.what());
  return 1;
}
