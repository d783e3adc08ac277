/* gpurdma: host/GPU exchanges, RDMA queue pairs and fused broadcast autograd.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * These hold for every call unless its comment says otherwise:
 * - Errors. It returns GPURDMA_OK or a GPURDMA_ERROR_*, which gpurdma_last_error() explains. A failed
 *   call nulls its output handles and changes nothing. "Errors:" lists codes without their prefix.
 * - Ownership. Pointer arguments are only borrowed for the call. A handle that a call outputs is the
 *   caller's to destroy, in any order. Destroying null succeeds; a stale handle is an error.
 * - Threads. Any thread may use any handle at any time. A forked child gets WRONG_STATE.
 * - Blocking. Every wait ends at its `timeout_ms`, or at the object's own time-out. 0 only polls.
 * - Structs. Set `struct_size` to the struct's sizeof. Null options are all defaults.
 * - CUDA. The caller's current context is left as it was. A call that would use a stream while it
 *   is being captured into a CUDA graph fails with UNSUPPORTED, and leaves the capture intact.
 */

#ifndef GPURDMA_H
#define GPURDMA_H

/* Generated from src/ffi by scripts/header. Do not edit. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/**
 * As a `timeout_ms`: the object's own time-out, which is GPURDMA_TIMEOUT_MS or five minutes unless set.
 */
#define GPURDMA_TIMEOUT_DEFAULT -1

/**
 * The major version of this header. It changes only if the ABI breaks, and is in the SONAME.
 */
#define GPURDMA_VERSION_MAJOR 0

/**
 * The minor version of this header. It grows when calls are added.
 */
#define GPURDMA_VERSION_MINOR 1

/**
 * The patch version of this header.
 */
#define GPURDMA_VERSION_PATCH 0

/**
 * Allocations of device, pinned and host storage.
 */
#define GPURDMA_FAULT_ALLOCATION 1

/**
 * Registrations of memory, with CUDA or a network card.
 */
#define GPURDMA_FAULT_REGISTRATION 2

/**
 * Other calls to a queue pair provider.
 */
#define GPURDMA_FAULT_VERBS 4

/**
 * Kernel compilations.
 */
#define GPURDMA_FAULT_COMPILATION 8

/**
 * Kernel launches.
 */
#define GPURDMA_FAULT_LAUNCH 16

/**
 * Work on `cuda_stream`, even if that is null, CUDA's default stream.
 */
#define GPURDMA_CONTEXT_USE_CUDA_STREAM 1

/**
 * A device, a stream on it, and the no-grad mode. There is no current device.
 */
typedef struct gpurdma_context gpurdma_context;

/**
 * What a call returns: GPURDMA_OK, or a GPURDMA_ERROR_* that gpurdma_last_error() explains.
 */
typedef int32_t gpurdma_status;

/**
 * How much is logged: a GPURDMA_LOG_*.
 */
typedef int32_t gpurdma_log_level;

/**
 * Receives one record, on any thread. It must not call the library. The message is only lent.
 */
typedef void (*gpurdma_log_callback)(gpurdma_log_level level, const char *message, void *user_data);

/**
 * An element type: GPURDMA_F32 and its like.
 */
typedef int32_t gpurdma_dtype;

/**
 * A GPURDMA_DEVICE_*.
 */
typedef int32_t gpurdma_device_kind;

/**
 * Zeros are the defaults.
 */
typedef struct gpurdma_context_options {
  /**
   * sizeof this struct.
   */
  size_t struct_size;
  /**
   * The kind of device.
   */
  gpurdma_device_kind device;
  /**
   * Which GPU. Ignored when auto picks the CPU.
   */
  uint32_t device_index;
  /**
   * The caller's cudaStream_t or CUstream, which must stay valid until this handle is destroyed.
   */
  void *cuda_stream;
  /**
   * Bounds the waits of calls that take no time-out. 0 is GPURDMA_TIMEOUT_MS, or five minutes.
   */
  uint64_t timeout_ms;
  /**
   * GPURDMA_CONTEXT_* flags.
   */
  uint32_t flags;
  /**
   * Zero.
   */
  uint32_t reserved;
} gpurdma_context_options;

/**
 * What a context runs on.
 */
typedef struct gpurdma_context_info {
  /**
   * sizeof this struct, set by the caller.
   */
  size_t struct_size;
  /**
   * CPU or CUDA.
   */
  gpurdma_device_kind device;
  /**
   * Which GPU.
   */
  uint32_t device_index;
  /**
   * Its cudaStream_t, for the caller's own kernels. Null on the CPU.
   */
  void *cuda_stream;
  /**
   * "cpu", or "cuda:0" and so on.
   */
  char device_name[32];
  /**
   * Such as "NVIDIA H100 80GB HBM3".
   */
  char product_name[128];
  /**
   * Why this device was picked.
   */
  char reason[256];
} gpurdma_context_info;

/**
 * What a device has done since the process began, over all its contexts.
 */
typedef struct gpurdma_counters {
  /**
   * sizeof this struct, set by the caller.
   */
  size_t struct_size;
  /**
   * Kernels launched.
   */
  uint64_t launches;
  /**
   * Graphs planned, because no plan of that structure was cached.
   */
  uint64_t plans;
  /**
   * Kernels compiled by NVRTC.
   */
  uint64_t compilations;
  /**
   * Kernels loaded from the disk cache.
   */
  uint64_t disk_cache_hits;
  /**
   * Copies enqueued.
   */
  uint64_t copies;
  /**
   * Bytes in those copies.
   */
  uint64_t bytes_copied;
} gpurdma_counters;

/**
 * One of a device's two memory pools, which all its contexts share.
 */
typedef int32_t gpurdma_pool;

/**
 * What a pool holds.
 */
typedef struct gpurdma_pool_info {
  /**
   * sizeof this struct, set by the caller.
   */
  size_t struct_size;
  /**
   * Bytes that live objects hold.
   */
  uint64_t bytes_in_use;
  /**
   * The most that they have held since the last gpurdma_pool_trim().
   */
  uint64_t peak_bytes_in_use;
  /**
   * Bytes kept for reuse.
   */
  uint64_t bytes_cached;
  /**
   * Blocks that had to come from the system.
   */
  uint64_t allocations;
} gpurdma_pool_info;

/**
 * Success.
 */
#define GPURDMA_OK 0

/**
 * An argument or an environment variable has a value that the call does not take.
 */
#define GPURDMA_ERROR_INVALID_ARGUMENT 1

/**
 * A handle is null, destroyed or of another kind.
 */
#define GPURDMA_ERROR_INVALID_HANDLE 2

/**
 * Shapes, axes or element types do not fit together.
 */
#define GPURDMA_ERROR_SHAPE 3

/**
 * The object does not allow this call in its present state.
 */
#define GPURDMA_ERROR_WRONG_STATE 4

/**
 * A device, driver or library is not on this machine.
 */
#define GPURDMA_ERROR_UNAVAILABLE 5

/**
 * The device, provider or engine cannot do this.
 */
#define GPURDMA_ERROR_UNSUPPORTED 6

/**
 * Memory ran out. The library stays usable.
 */
#define GPURDMA_ERROR_OUT_OF_MEMORY 7

/**
 * The input is past a stated limit.
 */
#define GPURDMA_ERROR_LIMIT 8

/**
 * The time-out passed. What was waited for may still happen.
 */
#define GPURDMA_ERROR_TIMEOUT 9

/**
 * A queue has no room. Poll for completions and try again.
 */
#define GPURDMA_ERROR_QUEUE_FULL 10

/**
 * Another process has died, left or stopped answering.
 */
#define GPURDMA_ERROR_PEER_LOST 11

/**
 * Processes disagree on a call, or on the version of a format.
 */
#define GPURDMA_ERROR_MISMATCH 12

/**
 * The operating system refused a file, socket or thread.
 */
#define GPURDMA_ERROR_IO 13

/**
 * A file or message is cut off or malformed.
 */
#define GPURDMA_ERROR_FORMAT 14

/**
 * CUDA, or one of its libraries, failed.
 */
#define GPURDMA_ERROR_DEVICE 15

/**
 * libibverbs, NCCL or MPI failed.
 */
#define GPURDMA_ERROR_NETWORK 16

/**
 * A callback of the caller's reported a failure.
 */
#define GPURDMA_ERROR_CALLBACK 17

/**
 * A fault in the library. Please report it.
 */
#define GPURDMA_ERROR_INTERNAL 18

/**
 * Failures that no call could return.
 */
#define GPURDMA_LOG_ERROR 1

/**
 * Things that work, but not as they should.
 */
#define GPURDMA_LOG_WARN 2

/**
 * Which paths were chosen, and why.
 */
#define GPURDMA_LOG_INFO 3

/**
 * Plans, compilations and connections.
 */
#define GPURDMA_LOG_DEBUG 4

/**
 * 32-bit float.
 */
#define GPURDMA_F32 1

/**
 * 64-bit float.
 */
#define GPURDMA_F64 2

/**
 * IEEE half precision.
 */
#define GPURDMA_F16 3

/**
 * bfloat16.
 */
#define GPURDMA_BF16 4

/**
 * One byte, 0 or 1. Any other byte reads as 1.
 */
#define GPURDMA_BOOL 5

/**
 * 8-bit unsigned integer.
 */
#define GPURDMA_U8 6

/**
 * 32-bit signed integer.
 */
#define GPURDMA_I32 7

/**
 * 64-bit signed integer.
 */
#define GPURDMA_I64 8

/**
 * What GPURDMA_DEVICE says; without that, a GPU if there is one and else the CPU.
 */
#define GPURDMA_DEVICE_AUTO 0

/**
 * The CPU, with SIMD, threads and asynchronous streams.
 */
#define GPURDMA_DEVICE_CPU 1

/**
 * An NVIDIA GPU, in its primary context.
 */
#define GPURDMA_DEVICE_CUDA 2

/**
 * The memory that its kernels work on.
 */
#define GPURDMA_POOL_DEVICE 1

/**
 * The host memory that it copies from and to.
 */
#define GPURDMA_POOL_PINNED 2

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * A few words for a status, such as "timeout". The text is static. Never blocks or fails.
 */
const char *gpurdma_status_name(gpurdma_status status);

/**
 * The message of this thread's latest failure: the call, the cause and, if there is one, the remedy.
 *
 * It is "" before any failure, and stays valid until this thread's next one. Never blocks or fails.
 */
const char *gpurdma_last_error(void);

/**
 * The status of this thread's latest failure, for calls that return a tensor. Never blocks or fails.
 */
gpurdma_status gpurdma_last_status(void);

/**
 * The version of the loaded library, such as "0.1.0". The text is static. Never blocks or fails.
 */
const char *gpurdma_version(void);

/**
 * Checks that the loaded library has all that a header declares. Never blocks.
 *
 * Pass GPURDMA_VERSION_MAJOR and GPURDMA_VERSION_MINOR.
 *
 * Errors: MISMATCH.
 */
gpurdma_status gpurdma_version_check(uint32_t major, uint32_t minor);

/**
 * Sends the process's records up to `level` to `callback`. Null returns to what GPURDMA_LOG says.
 *
 * A record that another thread is delivering may still reach the earlier callback. Never blocks.
 *
 * Errors: INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_log_set_callback(gpurdma_log_level level,
                                        gpurdma_log_callback callback,
                                        void *user_data);

/**
 * How many handles of any kind are alive in the process, for finding leaks. Never blocks.
 *
 * Errors: INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_handle_count(uint64_t *count);

/**
 * For testing error paths: after `spared` operations of the GPURDMA_FAULT_* kinds in `sites`, one fails.
 *
 * It holds for the whole process and replaces any earlier request; `sites` 0 only withdraws that.
 * The optional `was_pending` tells whether the earlier request had not struck yet. Never blocks.
 *
 * Errors: INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_fault_inject(uint32_t sites, uint64_t spared, bool *was_pending);

/**
 * The bytes in one element. Never blocks.
 *
 * Errors: INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_dtype_size(gpurdma_dtype dtype, size_t *size);

/**
 * Creates a context, which the caller destroys. `options` may be null.
 *
 * The first context on a GPU blocks while the driver starts.
 *
 * Errors: UNAVAILABLE if the device asked for is not there, DEVICE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_context_create(const struct gpurdma_context_options *options,
                                      struct gpurdma_context **context);

/**
 * Destroys the handle, and lets go of the caller's stream. What was made from it stays usable.
 *
 * Does not wait for enqueued work. Errors: INVALID_HANDLE, DEVICE.
 */
gpurdma_status gpurdma_context_destroy(struct gpurdma_context *context);

/**
 * Starts deferred assignments, then blocks until all work on the context's stream has ended.
 *
 * Errors: TIMEOUT, DEVICE.
 */
gpurdma_status gpurdma_context_synchronize(struct gpurdma_context *context, int64_t timeout_ms);

/**
 * Describes the context. Never blocks.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_context_query(struct gpurdma_context *context, struct gpurdma_context_info *info);

/**
 * Reads the counters of the context's device. Never blocks.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_context_counters(struct gpurdma_context *context, struct gpurdma_counters *counters);

/**
 * Describes a pool of the context's device. Never blocks.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_pool_query(struct gpurdma_context *context,
                                  gpurdma_pool pool,
                                  struct gpurdma_pool_info *info);

/**
 * Returns a pool's idle memory to the system, and starts its peak afresh. CUDA may block meanwhile.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_pool_trim(struct gpurdma_context *context, gpurdma_pool pool);

/**
 * Caps the bytes that a pool keeps for reuse, and trims it to that. CUDA may block meanwhile.
 *
 * The default is half the device's memory, and for pinned memory an eighth of the host's, at most 4 GiB.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_pool_set_cache_limit(struct gpurdma_context *context, gpurdma_pool pool, size_t bytes);

/**
 * Caps the bytes that live objects may hold of a pool; past it, calls give OUT_OF_MEMORY.
 *
 * The default is SIZE_MAX. Never blocks. Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_pool_set_memory_limit(struct gpurdma_context *context,
                                             gpurdma_pool pool,
                                             size_t bytes);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* GPURDMA_H */
