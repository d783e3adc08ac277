/* What needs a second user, or a mount of our own. */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <stddef.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kit.h"
#include "under_valgrind.h"

enum { NOBODY = 65534, LENGTH = 4 << 20 };

/* Connects to our own device as `user`, without the library, and says whether the device hangs up. */
static bool is_turned_away(const end *own, uid_t user, int wait_ms) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  gpurdma_gid_entry entry;
  char gid[INET6_ADDRSTRLEN];
  size_t count;
  int status;
  OK(gpurdma_nic_query_gids(own->nic, 1, 1, &entry, &count));
  int length =
      1 + sprintf(address.sun_path + 1, "gpurdma-%s", inet_ntop(AF_INET6, entry.gid, gid, sizeof gid));
  pid_t child = fork_beside_threads();
  if (!child) {
    struct pollfd link = {.fd = setuid(user) ? -1 : socket(AF_UNIX, SOCK_SEQPACKET, 0), .events = POLLIN};
    if (connect(link.fd, (void *)&address, offsetof(struct sockaddr_un, sun_path) + length)) _exit(2);
    _exit(poll(&link, 1, wait_ms) == 1 && read(link.fd, gid, 1) == 0);
  }
  CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) != 2);
  return WEXITSTATUS(status);
}

static void another_user_cannot_attach(void) {
  if (geteuid() || setreuid(NOBODY, -1) || setreuid(0, -1)) skip("root", "only root can become another user");
  end own = open_end(LIBRARY, 8);
  peer other = start_peer(&own, (peer_plan){.user = NOBODY, .length = 8});
  FAILS(gpurdma_qp_connect(own.qp, &other.card.address, NULL), NETWORK, "runs as user 65534");
  CHECK(is_turned_away(&own, NOBODY, PATIENCE_MS) && !is_turned_away(&own, 0, 100));
  dismiss(&other, LEAVE);
  close_end(&own);
}

static void a_full_dev_shm_does_not_matter(void) {
  if (unshare(CLONE_NEWNS | (geteuid() ? CLONE_NEWUSER : 0)) ||
      mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL) ||
      mount("none", "/dev/shm", "tmpfs", 0, "size=4k,nr_inodes=1"))
    skip("mount", strerror(errno));
  CHECK(open("/dev/shm/more", O_CREAT | O_RDWR, 0600) < 0);
  end own = open_end(LIBRARY, LENGTH);
  peer other = start_peer(&own, (peer_plan){.length = LENGTH, .receives = 1});
  fill_randomly(own.bytes, LENGTH, &(uint64_t){7});
  CHECK(!status_of(&own, GPURDMA_WR_SEND, 0, 0, LENGTH / 2));
  CHECK(!status_of(&own, GPURDMA_WR_WRITE, LENGTH / 2, LENGTH / 2, LENGTH / 2));
  unsigned char *theirs = bytes_of(&other, LENGTH);
  CHECK(!memcmp(theirs, own.bytes, LENGTH));
  free(theirs);
  dismiss(&other, LEAVE);
  close_end(&own);
}

int main(int argc, char **argv) {
  static const test_case cases[] = {CASE(a_full_dev_shm_does_not_matter), CASE(another_user_cannot_attach)};
  return run_suite(cases, COUNT(cases), argc, argv);
}
