/* The two calls of libmlx5 that the library uses, over the stand-in card. */
#include <infiniband/mlx5dv.h>

#include "stand-in.h"

bool mlx5dv_is_supported(struct ibv_device *) { return stand_in_card.is_mlx5; }

struct ibv_qp *mlx5dv_create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *wanted,
                                struct mlx5dv_qp_init_attr *extras) {
  stand_in_card.pairs_without_scatter += extras->comp_mask == MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS &&
                                         extras->create_flags == MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE;
  return ibv_create_qp_ex(context, wanted);
}
