/* Two processes connect a queue pair and pass a message: over RDMA if there is a card, else over shm. */
#include <gpurdma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static void check(gpurdma_status status) {
  if (status == GPURDMA_OK) return;
  fprintf(stderr, "%s\n", gpurdma_last_error());
  exit(1);
}

/* Any channel can carry addresses: a socket, MPI, a file. */
static void swap(int channel, gpurdma_address *address) {
  if (write(channel, address, sizeof *address) < 0 ||
      recv(channel, address, sizeof *address, MSG_WAITALL) <= 0)
    exit(1);
}

static void talk(int channel, bool sends) {
  gpurdma_nic *nic;
  gpurdma_domain *domain;
  gpurdma_cq *cq;
  gpurdma_qp *qp;
  gpurdma_region *region;
  gpurdma_address address;
  gpurdma_completion done;
  char text[64] = "";
  if (sends) strcpy(text, "hello from the other process");

  check(gpurdma_nic_open(NULL, &nic));
  check(gpurdma_domain_create(nic, &domain));
  check(gpurdma_cq_create(nic, NULL, &cq));
  check(gpurdma_qp_create(domain, cq, NULL, &qp));
  check(gpurdma_qp_export(qp, &address));
  swap(channel, &address);
  check(gpurdma_qp_connect(qp, &address, NULL));
  check(gpurdma_region_register(domain, NULL, text, sizeof text, GPURDMA_ACCESS_LOCAL_WRITE, &region));
  check((sends ? gpurdma_qp_send : gpurdma_qp_receive)(qp, 1, region, 0, sizeof text));
  check(gpurdma_cq_wait(cq, 30000, 1, &done, NULL));

  check(gpurdma_completion_check(&done));
  if (!sends) puts(text);
  /* Neither side leaves before the other has its completion. */
  swap(channel, &address);
  gpurdma_region_destroy(region);
  gpurdma_qp_destroy(qp);
  gpurdma_cq_destroy(cq);
  gpurdma_domain_destroy(domain);
  gpurdma_nic_destroy(nic);
}

int main(void) {
  int channel[2], status = 0;
  pid_t child;
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, channel) || (child = fork()) < 0) return perror("connect"), 1;
  close(channel[child != 0]);
  talk(channel[child == 0], child == 0);
  if (child) wait(&status);
  return status != 0;
}
