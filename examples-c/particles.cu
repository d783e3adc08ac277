// Streams batches of particles through the GPU. Two exchanges take turns, so that one batch is on the
// bus while the kernel works on the other.
//
//   nvcc particles.cu $(pkg-config --cflags --libs gpurdma) -o particles && ./particles
#include <gpurdma.h>

#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>

#define TRY(call) ((call) == GPURDMA_OK ? (void)0 : fail(gpurdma_last_error()))

static void fail(const char *why) {
  fprintf(stderr, "particles: %s\n", why);
  exit(1);
}

struct Particles {
  int count;
  float step;
  struct {
    float *position, *velocity;
  } motion;
  float *stiffness;  // only read
  float *energy;     // only written
};

constexpr int COUNT = 1 << 20, STEPS = 4000, BATCHES = 16;

// Each particle swings on its own spring.
__global__ void swing(const Particles *particles) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= particles->count) return;
  float x = particles->motion.position[i], v = particles->motion.velocity[i];
  float k = particles->stiffness[i], dt = particles->step;
  for (int step = 0; step < STEPS; step++) {
    v -= k * x * dt;
    x += v * dt;
  }
  particles->motion.position[i] = x;
  particles->motion.velocity[i] = v;
  particles->energy[i] = (v * v + k * x * x) / 2;
}

struct Lane {
  cudaStream_t cuda_stream;
  gpurdma_stream *stream;
  gpurdma_exchange *exchange;
};

static gpurdma_buffer floats(size_t offset, gpurdma_direction direction) {
  gpurdma_buffer buffer{};
  buffer.offset = offset;
  buffer.bytes = COUNT * sizeof(float);
  buffer.direction = direction;
  return buffer;
}

// Waits for the lane's particles, and returns them.
static Particles *on_host(const Lane &lane) {
  Particles *host;
  TRY(gpurdma_exchange_wait(lane.exchange, GPURDMA_TIMEOUT_DEFAULT));
  TRY(gpurdma_exchange_host(lane.exchange, (void **)&host));
  return host;
}

static Lane make_lane(gpurdma_context *context) {
  const gpurdma_buffer buffers[] = {floats(offsetof(Particles, motion.position), GPURDMA_DIRECTION_BOTH),
                                    floats(offsetof(Particles, motion.velocity), GPURDMA_DIRECTION_BOTH),
                                    floats(offsetof(Particles, stiffness), GPURDMA_DIRECTION_TO_DEVICE),
                                    floats(offsetof(Particles, energy), GPURDMA_DIRECTION_TO_HOST)};
  Lane lane;
  if (cudaError_t error = cudaStreamCreate(&lane.cuda_stream)) fail(cudaGetErrorString(error));
  TRY(gpurdma_stream_wrap(context, lane.cuda_stream, &lane.stream));
  TRY(gpurdma_exchange_create(context, sizeof(Particles), buffers, 4, nullptr, &lane.exchange));
  Particles *host = on_host(lane);
  host->count = COUNT;
  host->step = 1e-3f;
  for (int i = 0; i < COUNT; i++) {
    host->motion.position[i] = 1;
    host->stiffness[i] = 1 + float(i) / COUNT;
  }
  return lane;
}

// Queues the copy in, the kernel and the copy out. None of it waits.
static void start_batch(const Lane &lane) {
  Particles *device;
  TRY(gpurdma_exchange_to_device_async(lane.exchange, lane.stream, 0));
  TRY(gpurdma_exchange_lend(lane.exchange, lane.stream, GPURDMA_LOAN_MUTABLE, (void **)&device, nullptr));
  swing<<<(COUNT + 255) / 256, 256, 0, lane.cuda_stream>>>(device);
  if (cudaError_t error = cudaGetLastError()) fail(cudaGetErrorString(error));
  TRY(gpurdma_exchange_to_host_async(lane.exchange, lane.stream, 0));
}

// Returns the milliseconds that a batch takes.
static double run(const Lane *lanes, int lane_count) {
  auto start = std::chrono::steady_clock::now();
  for (int batch = 0; batch < BATCHES; batch++) {
    const Lane &lane = lanes[batch % lane_count];
    on_host(lane);  // a real program reads its results and writes the next batch here
    start_batch(lane);
  }
  for (int lane = 0; lane < lane_count; lane++) on_host(lanes[lane]);
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count() /
         BATCHES;
}

// Compares a lane with the exact solution, after its number of batches.
static void verify(const Lane &lane, int batches) {
  const Particles *host = on_host(lane);
  double time = double(batches) * STEPS * host->step;
  for (int i = 0; i < COUNT; i++) {
    double k = host->stiffness[i];
    if (!(fabs(host->motion.position[i] - cos(sqrt(k) * time)) < 0.01)) fail("a position is wrong");
    if (!(fabs(host->energy[i] - k / 2) < 0.01)) fail("an energy is wrong");
  }
}

int main() {
  gpurdma_context_options options{};
  options.struct_size = sizeof options;
  options.device = GPURDMA_DEVICE_CUDA;
  gpurdma_context *context;
  TRY(gpurdma_context_create(&options, &context));
  const Lane lanes[] = {make_lane(context), make_lane(context)};

  run(lanes, 2);  // loads the kernel
  printf("one exchange:  %.2f ms a batch\n", run(lanes, 1));
  printf("two exchanges: %.2f ms a batch\n", run(lanes, 2));
  verify(lanes[0], 2 * BATCHES);
  verify(lanes[1], BATCHES);

  for (const Lane &lane : lanes) {
    TRY(gpurdma_exchange_destroy(lane.exchange));
    TRY(gpurdma_stream_destroy(lane.stream));
    cudaStreamDestroy(lane.cuda_stream);
  }
  TRY(gpurdma_context_destroy(context));
}
