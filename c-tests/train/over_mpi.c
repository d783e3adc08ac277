/* Linked with --wrap into the training example, so that it takes its group from MPI. */
#include <gpurdma_mpi.h>

gpurdma_status __real_gpurdma_group_destroy(gpurdma_group *group);

gpurdma_status __wrap_gpurdma_group_join(const gpurdma_group_options *options, gpurdma_group **group) {
  MPI_Init(NULL, NULL);
  return gpurdma_group_from_mpi(MPI_COMM_WORLD, options, group);
}

gpurdma_status __wrap_gpurdma_group_destroy(gpurdma_group *group) {
  gpurdma_status status = __real_gpurdma_group_destroy(group);
  MPI_Finalize();
  return status;
}
