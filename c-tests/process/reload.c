/* usage: test-reload LIBRARY
 * A plug-in host loads and unloads the library again and again, while threads that used it live on. */
#undef NDEBUG
#include <assert.h>
#include <dirent.h>
#include <dlfcn.h>
#include <gpurdma.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#define CALL(function, ...) ((__typeof__(function) *)dlsym(library, #function))(__VA_ARGS__)

static const char *path;

static void nap(void *unused) {
  (void)unused;
  usleep(2000);
}

/* Unloads with work in flight, and the thread's own last error is freed only after that. */
static void *use_and_unload(void *unused) {
  void *library = dlopen(path, RTLD_NOW);
  assert(library);
  gpurdma_context *context;
  gpurdma_stream *stream;
  assert(CALL(gpurdma_context_create, NULL, &context) == GPURDMA_OK);
  assert(CALL(gpurdma_stream_create, context, &stream) == GPURDMA_OK);
  assert(CALL(gpurdma_stream_launch_host, stream, nap, NULL) == GPURDMA_OK);
  assert(CALL(gpurdma_stream_destroy, stream) == GPURDMA_OK);
  assert(CALL(gpurdma_context_destroy, context) == GPURDMA_OK);
  assert(CALL(gpurdma_context_destroy, context) == GPURDMA_ERROR_INVALID_HANDLE);
  assert(!dlclose(library));
  return unused;
}

static void reload(int times) {
  while (times--) {
    pthread_t thread;
    assert(!pthread_create(&thread, NULL, use_and_unload, NULL) && !pthread_join(thread, NULL));
  }
}

static int entries(const char *folder) {
  DIR *listing = opendir(folder);
  int count = 0;
  while (readdir(listing)) count++;
  closedir(listing);
  return count;
}

/* The host's fork handlers are older than the library's, so they take this lock after those have run. */
static pthread_mutex_t host_lock = PTHREAD_MUTEX_INITIALIZER;
static void lock(void) { pthread_mutex_lock(&host_lock); }
static void unlock(void) { pthread_mutex_unlock(&host_lock); }
static atomic_int large_calls;

static void *call_under_the_lock(void *library) {
  gpurdma_context *context;
  gpurdma_scope *scope;
  gpurdma_tensor *parts[1000];
  assert(!CALL(gpurdma_context_create, NULL, &context) &&
         !CALL(gpurdma_scope_create_unmanaged, context, &scope));
  for (int at = 0; at < 1000; at++) parts[at] = CALL(gpurdma_op_ones, scope, GPURDMA_F32, GPURDMA_DIMS(1));
  while (large_calls++ < 50) {
    lock(), usleep(1000);
    assert(!CALL(gpurdma_tensor_destroy, CALL(gpurdma_op_stack, scope, parts, 1000, 0)));
    unlock(), usleep(200);
  }
  for (int at = 0; at < 1000; at++) CALL(gpurdma_tensor_destroy, parts[at]);
  CALL(gpurdma_scope_destroy, scope), CALL(gpurdma_context_destroy, context);
  return NULL;
}

static void fork_during_calls(void) {
  pthread_t thread;
  assert(!pthread_create(&thread, NULL, call_under_the_lock, dlopen(path, RTLD_NOW)));
  while (!large_calls) usleep(1000);
  while (large_calls < 50) {
    if (!fork()) _exit(0);
    wait(NULL);
  }
  assert(!pthread_join(thread, NULL));
}

int main(int argc, char **argv) {
  assert(argc == 2);
  path = argv[1];
  assert(!dlopen(path, RTLD_NOW | RTLD_NOLOAD));
  pthread_atfork(lock, unlock, unlock);
  reload(5);
  int descriptors = entries("/proc/self/fd"), threads = entries("/proc/self/task");
  reload(100);
  for (int waited_ms = 0; entries("/proc/self/task") > threads; waited_ms += 10) {
    assert(waited_ms < 20000);
    usleep(10000);
  }
  assert(entries("/proc/self/fd") <= descriptors);
  fork_during_calls();
}
