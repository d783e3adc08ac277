/* usage: test-reload LIBRARY
 * A plug-in host loads and unloads the library again and again, while threads that used it live on. */
#undef NDEBUG
#include <assert.h>
#include <dirent.h>
#include <dlfcn.h>
#include <gpurdma.h>
#include <pthread.h>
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

int main(int argc, char **argv) {
  assert(argc == 2);
  path = argv[1];
  assert(!dlopen(path, RTLD_NOW | RTLD_NOLOAD));
  reload(5);
  int descriptors = entries("/proc/self/fd"), threads = entries("/proc/self/task");
  reload(100);
  for (int waited_ms = 0; entries("/proc/self/task") > threads; waited_ms += 10) {
    assert(waited_ms < 20000);
    usleep(10000);
  }
  assert(entries("/proc/self/fd") <= descriptors);
}
