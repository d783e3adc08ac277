/* Trains a classifier across processes, on a GPU where there is one. scripts/demo runs it.
 *
 *   logits[n,k] = b[k] - sum over d of ((x[n,d] - mu[k,d]) / s[k,d])^2
 *
 * The default data are the UCI handwritten digits (E. Alpaydin and C. Kaynak, 1998; CC BY 4.0).
 * A scope owns each step's tensors and keeps its first error, so one check covers a whole step. */
#include "train_input.h"

typedef gpurdma_tensor *tensor;
enum { MU, S, B, PARAMETERS };

typedef struct {
  tensor x, y; /* [n,1,D] and [n] */
} share;

/* Reads this rank's rows into an exchange, moves that to the device, and looks at it as tensors. */
static share load_share(gpurdma_context *context, gpurdma_scope *scope, table all, gpurdma_group_info me) {
  int64_t first = all.rows * me.rank / me.size, rows = all.rows * (me.rank + 1) / me.size - first;
  size_t x_row = all.columns * sizeof(float), y_row = sizeof(int64_t);
  struct rows {
    float *x;
    int64_t *y;
  } * host;
  const gpurdma_buffer buffers[] = {{.offset = offsetof(struct rows, x), .bytes = rows * x_row},
                                    {.offset = offsetof(struct rows, y), .bytes = rows * y_row}};
  gpurdma_exchange *exchange;
  TRY(gpurdma_exchange_create(context, sizeof *host, buffers, 2, NULL, &exchange));
  TRY(gpurdma_exchange_host(exchange, (void **)&host));
  TRY(gpurdma_archive_read(all.file, all.x, first * x_row, rows * x_row, host->x));
  TRY(gpurdma_archive_read(all.file, all.y, first * y_row, rows * y_row, host->y));
  TRY(gpurdma_exchange_to_device(exchange, 0, GPURDMA_TIMEOUT_DEFAULT));
  share mine = {
      gpurdma_op_from_exchange(scope, exchange, 0, GPURDMA_SIDE_DEVICE, GPURDMA_F32,
                               GPURDMA_DIMS(rows, 1, all.columns)),
      gpurdma_op_from_exchange(scope, exchange, 1, GPURDMA_SIDE_DEVICE, GPURDMA_I64, GPURDMA_DIMS(rows))};
  TRY(gpurdma_exchange_destroy(exchange)); /* the tensors keep its memory */
  return mine;
}

/* The [n,K,D] values in here are never stored: each kernel computes what it needs of them. */
static tensor logits_of(gpurdma_scope *s, const tensor *model, tensor x) {
  tensor z = gpurdma_op_div(s, gpurdma_op_sub(s, x, model[MU]), model[S]);
  return gpurdma_op_sub(s, model[B], gpurdma_op_sum(s, gpurdma_op_mul(s, z, z), GPURDMA_DIMS(2), false));
}

/* This rank's part of the mean cross-entropy over all rows. */
static tensor loss_of(gpurdma_scope *s, const tensor *model, share mine, table all) {
  tensor classes = gpurdma_op_arange(s, GPURDMA_I64, 0, all.classes, 1);
  tensor is_label = gpurdma_op_equal(s, gpurdma_op_unsqueeze(s, mine.y, 1), classes);
  tensor log_odds = gpurdma_op_log_softmax(s, logits_of(s, model, mine.x), 1);
  tensor total =
      gpurdma_op_sum(s, gpurdma_op_where(s, is_label, log_odds, gpurdma_op_scalar(s, 0)), NULL, 0, false);
  return gpurdma_op_div(s, total, gpurdma_op_scalar(s, -all.rows));
}

static double sum_over_ranks(gpurdma_scope *s, gpurdma_group *group, tensor part) {
  double sum;
  TRY(gpurdma_tensor_item(s, gpurdma_op_all_reduce(s, group, part, GPURDMA_REDUCE_SUM), &sum));
  return sum;
}

int main(int argc, char **argv) {
  (void)argc;
  settings flags = parse_flags(argv);
  table train, test;
  open_tables(flags.data, &train, &test);

  gpurdma_group *group;
  gpurdma_group_info me = {.struct_size = sizeof me};
  gpurdma_context *context;
  gpurdma_context_info device = {.struct_size = sizeof device};
  gpurdma_scope *lasting, *s;
  TRY(gpurdma_group_join(NULL, &group));
  TRY(gpurdma_group_query(group, &me));
  TRY(gpurdma_group_context(group, &context));
  TRY(gpurdma_context_query(context, &device));
  TRY(gpurdma_scope_create(context, &lasting));
  TRY(gpurdma_scope_create(context, &s));
  if (me.rank == 0)
    printf("device %s (%s), provider %s, engine %s, %u rank(s)\n", device.device_name, device.product_name,
           me.provider_name, me.engine_name, me.size);

  share training = load_share(context, lasting, train, me), testing = load_share(context, lasting, test, me);
  int64_t k = train.classes, d = train.columns;
  tensor model[PARAMETERS] = {
      [MU] = gpurdma_op_parameter(lasting, gpurdma_op_full(lasting, GPURDMA_F32, GPURDMA_DIMS(k, d), 0.5)),
      [S] = gpurdma_op_parameter(lasting, gpurdma_op_ones(lasting, GPURDMA_F32, GPURDMA_DIMS(k, d))),
      [B] = gpurdma_op_parameter(lasting, gpurdma_op_zeros(lasting, GPURDMA_F32, GPURDMA_DIMS(k)))};
  TRY(gpurdma_scope_status(lasting));

  for (long step = 0; step <= flags.steps; step++) {
    tensor loss = loss_of(s, model, training, train);
    if (step < flags.steps) {
      gpurdma_tensor_backward(s, loss, NULL, 0);
      gpurdma_group_reduce_gradients(s, group, model, PARAMETERS, GPURDMA_REDUCE_SUM, 1);
    }
    if (step == 1 || step == 10 || step % 100 == 0 || step == flags.steps) {
      double value = sum_over_ranks(s, group, loss);
      if (!isfinite(value)) DIE(NOT_FINITE, step);
      if (me.rank == 0) printf("step %ld loss %.6f\n", step, value);
    }
    for (int i = 0; i < PARAMETERS && step < flags.steps; i++) {
      tensor change = gpurdma_op_mul(s, gpurdma_op_grad(s, model[i]), gpurdma_op_scalar(s, flags.rate));
      gpurdma_tensor_assign(s, model[i], gpurdma_op_sub(s, model[i], change));
      gpurdma_tensor_zero_grad(s, model[i]);
    }
    TRY(gpurdma_scope_reset(s));
  }

  tensor guesses = gpurdma_op_argmax(s, logits_of(s, model, testing.x), 1, false);
  double right =
      sum_over_ranks(s, group, gpurdma_op_sum(s, gpurdma_op_equal(s, guesses, testing.y), NULL, 0, false));
  if (me.rank == 0) printf("test %.0f/%" PRId64 "\n", right, test.rows);

  TRY(gpurdma_scope_destroy(s));
  TRY(gpurdma_scope_destroy(lasting));
  TRY(gpurdma_context_destroy(context));
  TRY(gpurdma_archive_destroy(train.file));
  TRY(gpurdma_group_destroy(group));
}
