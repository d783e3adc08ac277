/* gpurdma: training with autograd, RDMA transfers and collectives, and host/GPU exchanges.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * These rules apply to every function, unless its comment says otherwise:
 * - Errors. A function returns GPURDMA_OK or a GPURDMA_ERROR_* code, which gpurdma_last_error() explains.
 *   The "Errors:" lists leave that prefix out. A failed call sets its output handles to null and changes
 *   nothing else. A call that creates something or starts work can also give OUT_OF_MEMORY.
 * - Ops. A gpurdma_op_* function returns a tensor instead, or null if it fails. See gpurdma_scope for who
 *   owns that tensor, and for the errors that any op can give.
 * - Ownership. Pointers that you pass in are used only during the call. Destroy every handle that a call
 *   outputs, in any order. Destroying null succeeds, and using a destroyed handle gives INVALID_HANDLE.
 * - Threads. Any thread may use any handle at any time. In a forked child, calls fail with WRONG_STATE.
 * - Timeouts. A wait ends after its `timeout_ms`, or after the object's own timeout if it has no such
 *   argument. A `timeout_ms` of 0 polls without waiting.
 * - Structs. Set `struct_size` to the struct's sizeof. Passing null for the options selects the defaults.
 * - CUDA. Your thread's current CUDA context is never changed. You can evaluate tensors while a stream is
 *   being captured into a CUDA graph. Any other call that would use that stream fails with UNSUPPORTED, and
 *   does not invalidate the capture.
 */

#ifndef GPURDMA_H
#define GPURDMA_H

/* Generated from src/ffi by scripts/header. Do not edit. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* From dlpack.h, which you need only to access their fields. */
struct DLManagedTensor;
struct DLManagedTensorVersioned;

#ifndef __cplusplus
/* Expands a shape or a list of axes into the array and count that calls take: GPURDMA_DIMS(rows, 64). */
#define GPURDMA_DIMS(...) (const int64_t[]){__VA_ARGS__}, sizeof((const int64_t[]){__VA_ARGS__}) / sizeof(int64_t)
#endif

/**
 * As a `timeout_ms`, selects the object's own timeout. Unless you set that in its options, it is the
 * environment variable GPURDMA_TIMEOUT_MS, or five minutes.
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
 * Use the `cuda_stream` option even if it is null, which then means CUDA's default stream.
 */
#define GPURDMA_CONTEXT_USE_CUDA_STREAM 1

/**
 * Do not zero new buffer memory, which saves time.
 */
#define GPURDMA_EXCHANGE_UNINITIALIZED 1

/**
 * For debugging: any access through a host pointer crashes while the exchange is not on the host. Adopted
 * memory is not guarded. The environment variable GPURDMA_EXCHANGE_GUARD=1 sets this for all exchanges.
 */
#define GPURDMA_EXCHANGE_GUARD 2

/**
 * Also upload each chunk to the device as soon as it has been imported, on the context's stream. The import
 * must fill the whole buffer. The next move then copies only the ranges that you mark dirty afterwards. Call
 * gpurdma_exchange_host() before you write to the buffer again.
 */
#define GPURDMA_IMPORT_SEND 1

/**
 * Also copy the struct's own fields back from the device, except for the buffers' pointers.
 */
#define GPURDMA_MOVE_FIELDS 1

/**
 * Use `gid_index`, even if that is 0.
 */
#define GPURDMA_NIC_USE_GID_INDEX 1

/**
 * Put the card's timestamp in each completion.
 */
#define GPURDMA_CQ_TIMESTAMPS 1

/**
 * Only failures and messages sent with GPURDMA_SEND_SOLICITED make the file descriptor readable.
 */
#define GPURDMA_ARM_SOLICITED_ONLY 1

/**
 * Every send request gives a completion, as if it had GPURDMA_SEND_SIGNALED.
 */
#define GPURDMA_QP_SIGNAL_ALL 1

/**
 * The most axes that a tensor can have.
 */
#define GPURDMA_MAX_RANK 8

/**
 * The query at position i sees only the keys up to position i.
 */
#define GPURDMA_ATTENTION_CAUSAL 1

/**
 * Keep the graph, so that you can run backward through it again, like PyTorch's retain_graph.
 */
#define GPURDMA_GRAD_KEEP_GRAPH 1

/**
 * Make the gradients differentiable themselves, like PyTorch's create_graph. This also keeps the graph.
 */
#define GPURDMA_GRAD_DIFFERENTIABLE 2

/**
 * The input and the result have their channels on the last axis, and not on axis 1. That is faster.
 */
#define GPURDMA_SPATIAL_CHANNELS_LAST 1

/**
 * A transposed convolution. Its weight is [input channels, output channels / groups, kernel size...].
 */
#define GPURDMA_SPATIAL_TRANSPOSED 2

/**
 * Pooling keeps a last window that reaches past the padding, as PyTorch's ceil_mode does.
 */
#define GPURDMA_SPATIAL_ROUND_UP 4

/**
 * Average pooling does not count the padding among a window's elements.
 */
#define GPURDMA_SPATIAL_EXCLUDE_PADDING 8

/**
 * The most peers of an endpoint.
 */
#define GPURDMA_MAX_PEERS 4096

/**
 * The most pieces in a list.
 */
#define GPURDMA_MAX_PIECES 4194304

/**
 * The most bytes in a notification.
 */
#define GPURDMA_MAX_NOTIFICATION_BYTES 4096

/**
 * The most notifications that you can have sent to one peer before it receives them. Room is freed 256 at a
 * time.
 */
#define GPURDMA_MAX_PENDING_NOTIFICATIONS 4096

/**
 * A peer has sent these bytes.
 */
#define GPURDMA_NOTIFICATION_MESSAGE 1

/**
 * A peer has been lost. This comes after all of its delivered messages. `bytes` holds a C string that gives
 * the reason.
 */
#define GPURDMA_NOTIFICATION_PEER_LOST 2

/**
 * It has been added, and has not connected yet.
 */
#define GPURDMA_PEER_ADDED 1

/**
 * It is connected. A process that is merely stopped still counts as connected.
 */
#define GPURDMA_PEER_CONNECTED 2

/**
 * It has died, left or been removed.
 */
#define GPURDMA_PEER_LOST 3

/**
 * The memory is never written to, either by this side's reads or by peers.
 */
#define GPURDMA_MEMORY_READ_ONLY 1

/**
 * Copy the data through staging buffers, so that no card pins the memory and no peer maps it. This costs an
 * extra copy.
 */
#define GPURDMA_MEMORY_STAGED 2

/**
 * Pass collectives to NCCL without checking that all ranks made the same call. That check costs a blocking call a
 * round of messages, and a non-blocking call a copy of its output.
 */
#define GPURDMA_GROUP_UNCHECKED_NCCL 1

/**
 * Pass this as the `color` to join no subgroup.
 */
#define GPURDMA_NO_COLOR 4294967295

/**
 * As the `peer` of a messenger's `receive`, accepts a message from any rank.
 */
#define GPURDMA_MESSENGER_ANY_RANK 4294967295

/**
 * The library's own threads may call the messenger, at any time.
 */
#define GPURDMA_MESSENGER_ANY_THREAD 1

/**
 * As a payload's `count`, selects everything from `first` to the end of an exchange's buffer.
 */
#define GPURDMA_COUNT_ALL 18446744073709551615ull

/**
 * Accept a message from any rank, and ignore `peer`.
 */
#define GPURDMA_RECEIVE_ANY_RANK 1

/**
 * Accept a message with any tag, and ignore `tag`. Messages from one rank arrive in the order in which it
 * sent them.
 */
#define GPURDMA_RECEIVE_ANY_TAG 2

/**
 * Also accept a message that is shorter than the payload. The rest of the payload is left unchanged.
 */
#define GPURDMA_RECEIVE_UP_TO 4

/**
 * Compare-and-swap and fetch-and-add.
 */
#define GPURDMA_CAN_ATOMICS 1

/**
 * Shared receive queues.
 */
#define GPURDMA_CAN_SRQ 2

/**
 * Memory windows of type 1.
 */
#define GPURDMA_CAN_WINDOW_TYPE_1 4

/**
 * Memory windows of type 2, and invalidation.
 */
#define GPURDMA_CAN_WINDOW_TYPE_2 8

/**
 * XRC domains and queue pairs.
 */
#define GPURDMA_CAN_XRC 16

/**
 * Raw packet queue pairs. The process also needs CAP_NET_RAW.
 */
#define GPURDMA_CAN_RAW_PACKET 32

/**
 * GPURDMA_WR_FLUSH.
 */
#define GPURDMA_CAN_FLUSH 64

/**
 * GPURDMA_WR_ATOMIC_WRITE.
 */
#define GPURDMA_CAN_ATOMIC_WRITE 128

/**
 * GPURDMA_WR_TSO.
 */
#define GPURDMA_CAN_TSO 256

/**
 * GPURDMA_SEND_CHECKSUM.
 */
#define GPURDMA_CAN_CHECKSUM 512

/**
 * Queue pairs of the extended kind.
 */
#define GPURDMA_CAN_EXTENDED_QP 1024

/**
 * Completion queues of the extended kind.
 */
#define GPURDMA_CAN_EXTENDED_CQ 2048

/**
 * Timestamps on completions.
 */
#define GPURDMA_CAN_TIMESTAMPS 4096

/**
 * Multicast groups for UD.
 */
#define GPURDMA_CAN_MULTICAST 8192

/**
 * The port has no link.
 */
#define GPURDMA_PORT_DOWN 1

/**
 * The link is up, and the subnet manager has not configured it.
 */
#define GPURDMA_PORT_INIT 2

/**
 * The port is configured, and does not carry data yet.
 */
#define GPURDMA_PORT_ARMED 3

/**
 * The port carries data.
 */
#define GPURDMA_PORT_ACTIVE 4

/**
 * InfiniBand.
 */
#define GPURDMA_LINK_INFINIBAND 1

/**
 * Ethernet, which means RoCE or iWARP.
 */
#define GPURDMA_LINK_ETHERNET 2

/**
 * Shared memory within one host.
 */
#define GPURDMA_LINK_SHM 3

/**
 * An InfiniBand GID.
 */
#define GPURDMA_GID_INFINIBAND 0

/**
 * RoCE v1, which stays within one Ethernet segment.
 */
#define GPURDMA_GID_ROCE_V1 1

/**
 * RoCE v2, which is routed as UDP.
 */
#define GPURDMA_GID_ROCE_V2 2

/**
 * Identifies an open shm device.
 */
#define GPURDMA_GID_SHM 3

/**
 * A completion queue has failed.
 */
#define GPURDMA_EVENT_CQ_ERROR 0

/**
 * A queue pair has failed and is in ERR.
 */
#define GPURDMA_EVENT_QP_FATAL 1

/**
 * The peer sent an invalid request.
 */
#define GPURDMA_EVENT_QP_REQUEST_ERROR 2

/**
 * The peer violated the access rights or bounds of a region.
 */
#define GPURDMA_EVENT_QP_ACCESS_ERROR 3

/**
 * The first message reached a queue pair in RTR.
 */
#define GPURDMA_EVENT_ESTABLISHED 4

/**
 * A queue pair in SQD has finished the sends that it had begun.
 */
#define GPURDMA_EVENT_SQ_DRAINED 5

/**
 * A connection moved to its alternate path.
 */
#define GPURDMA_EVENT_PATH_MIGRATED 6

/**
 * A connection could not move to its alternate path.
 */
#define GPURDMA_EVENT_PATH_MIGRATION_ERROR 7

/**
 * The device has failed.
 */
#define GPURDMA_EVENT_DEVICE_FATAL 8

/**
 * A port's link came up.
 */
#define GPURDMA_EVENT_PORT_ACTIVE 9

/**
 * A port's link went down.
 */
#define GPURDMA_EVENT_PORT_ERROR 10

/**
 * A port's LID changed.
 */
#define GPURDMA_EVENT_LID_CHANGE 11

/**
 * A port's partition keys changed.
 */
#define GPURDMA_EVENT_PKEY_CHANGE 12

/**
 * A port has another subnet manager.
 */
#define GPURDMA_EVENT_SM_CHANGE 13

/**
 * A shared receive queue has failed.
 */
#define GPURDMA_EVENT_SRQ_ERROR 14

/**
 * A shared receive queue fell below its limit.
 */
#define GPURDMA_EVENT_SRQ_LIMIT 15

/**
 * A queue pair in ERR will take no more receives from its shared receive queue
 * (IBV_EVENT_QP_LAST_WQE_REACHED).
 */
#define GPURDMA_EVENT_LAST_RECEIVE 16

/**
 * The subnet manager asks its clients to register again.
 */
#define GPURDMA_EVENT_REREGISTER 17

/**
 * A port's GID table changed.
 */
#define GPURDMA_EVENT_GID_CHANGE 18

/**
 * This process's receives, reads and atomics may write to the memory. Local reading is always allowed.
 */
#define GPURDMA_ACCESS_LOCAL_WRITE 1

/**
 * Peers may write it. On a region this needs LOCAL_WRITE.
 */
#define GPURDMA_ACCESS_REMOTE_WRITE 2

/**
 * Peers may read it.
 */
#define GPURDMA_ACCESS_REMOTE_READ 4

/**
 * Peers may use atomics on it. On a region this needs LOCAL_WRITE.
 */
#define GPURDMA_ACCESS_REMOTE_ATOMIC 8

/**
 * The four rights above.
 */
#define GPURDMA_ACCESS_ALL 15

/**
 * Memory windows may be bound to it.
 */
#define GPURDMA_ACCESS_WINDOW_BIND 16

/**
 * Use on-demand paging, so that the memory is not pinned.
 */
#define GPURDMA_ACCESS_ON_DEMAND 64

/**
 * Peers may flush it to global visibility.
 */
#define GPURDMA_ACCESS_FLUSH_GLOBAL 256

/**
 * Peers may flush it to persistence.
 */
#define GPURDMA_ACCESS_FLUSH_PERSISTENT 512

/**
 * The card may reorder its writes, which is faster on some hosts.
 */
#define GPURDMA_ACCESS_RELAXED_ORDERING 1048576

/**
 * verbs: host memory that the card reads and writes.
 */
#define GPURDMA_PATH_HOST 1

/**
 * verbs: GPU memory, given to the card as a dma-buf.
 */
#define GPURDMA_PATH_DMA_BUF 2

/**
 * verbs: GPU memory, given to the card by the nvidia-peermem module.
 */
#define GPURDMA_PATH_PEER_MEMORY 3

/**
 * shm: host memory that peers map, so that a transfer is one copy.
 */
#define GPURDMA_PATH_SHARED 4

/**
 * shm: GPU memory that peers map by CUDA IPC, so that a transfer between GPUs is one copy.
 */
#define GPURDMA_PATH_CUDA_IPC 5

/**
 * shm: memory that peers cannot map. This process copies the data through a ring buffer in shared memory.
 */
#define GPURDMA_PATH_SERVED 6

/**
 * Writes the buffers to `remote_address`.
 */
#define GPURDMA_WR_WRITE 0

/**
 * A write that also consumes a receive, whose completion carries `immediate`.
 */
#define GPURDMA_WR_WRITE_IMMEDIATE 1

/**
 * Sends the buffers into the peer's next receive.
 */
#define GPURDMA_WR_SEND 2

/**
 * A send whose receive completion carries `immediate`.
 */
#define GPURDMA_WR_SEND_IMMEDIATE 3

/**
 * Reads from `remote_address` into the buffers.
 */
#define GPURDMA_WR_READ 4

/**
 * Stores `operand` at `remote_address` if that holds `compare`. One buffer of 8 bytes gets the old value.
 */
#define GPURDMA_WR_COMPARE_SWAP 5

/**
 * Adds `operand` to the value at `remote_address`. One buffer of 8 bytes gets the old value.
 */
#define GPURDMA_WR_FETCH_ADD 6

/**
 * Unbinds this process's type 2 window whose key is `remote_key`.
 */
#define GPURDMA_WR_INVALIDATE 7

/**
 * Binds a window. It is posted by gpurdma_mw_bind().
 */
#define GPURDMA_WR_BIND 8

/**
 * A send that also unbinds the peer's type 2 window whose key is `remote_key`.
 */
#define GPURDMA_WR_SEND_INVALIDATE 9

/**
 * A send that the card splits into packets of `segment_size` bytes, each prefixed with a copy of `header`.
 */
#define GPURDMA_WR_TSO 10

/**
 * Flushes `operand` bytes at `remote_address`, as the GPURDMA_FLUSH_* flags in `immediate` say.
 */
#define GPURDMA_WR_FLUSH 14

/**
 * Atomically stores `operand` in the 8 bytes at `remote_address`.
 */
#define GPURDMA_WR_ATOMIC_WRITE 15

/**
 * Flush until the bytes are visible to all.
 */
#define GPURDMA_FLUSH_GLOBAL 1

/**
 * Flush until the bytes are persistent.
 */
#define GPURDMA_FLUSH_PERSISTENT 2

/**
 * Flush the whole region, not a range.
 */
#define GPURDMA_FLUSH_WHOLE_REGION 4

/**
 * Starts only once earlier reads and atomics have ended.
 */
#define GPURDMA_SEND_FENCE 1

/**
 * Gives a completion on success too.
 */
#define GPURDMA_SEND_SIGNALED 2

/**
 * Wakes a receiver that is armed for solicited completions only.
 */
#define GPURDMA_SEND_SOLICITED 4

/**
 * Copies the data during the call, so you can reuse the buffers as soon as it returns. They must be in host
 * memory, and need no key.
 */
#define GPURDMA_SEND_INLINE 8

/**
 * The card fills in the IP and TCP or UDP checksums.
 */
#define GPURDMA_SEND_CHECKSUM 16

/**
 * The first bytes of a datagram's receive buffer are reserved for the global route header (GRH). The data
 * starts at this offset.
 */
#define GPURDMA_GRH_BYTES 40

/**
 * The request succeeded. gpurdma_completion_status_text() explains the other statuses.
 */
#define GPURDMA_WC_SUCCESS 0

/**
 * The message is too long for the receive or the port.
 */
#define GPURDMA_WC_LOCAL_LENGTH 1

/**
 * The queue pair cannot carry out the request.
 */
#define GPURDMA_WC_LOCAL_OPERATION 2

/**
 * A buffer has the wrong key, extends outside its region, or lacks an access right.
 */
#define GPURDMA_WC_LOCAL_PROTECTION 4

/**
 * The queue pair entered ERR before the request completed.
 */
#define GPURDMA_WC_FLUSHED 5

/**
 * A window could not be bound.
 */
#define GPURDMA_WC_BIND_ERROR 6

/**
 * The peer sent an unexpected response.
 */
#define GPURDMA_WC_BAD_RESPONSE 7

/**
 * A write with immediate data violated the access rights or bounds of a local region.
 */
#define GPURDMA_WC_LOCAL_ACCESS 8

/**
 * The peer found the request invalid.
 */
#define GPURDMA_WC_REMOTE_INVALID_REQUEST 9

/**
 * The remote key is wrong, or does not allow this range or kind of access.
 */
#define GPURDMA_WC_REMOTE_ACCESS 10

/**
 * The peer could not carry out the request.
 */
#define GPURDMA_WC_REMOTE_OPERATION 11

/**
 * The peer does not answer.
 */
#define GPURDMA_WC_RETRY_EXCEEDED 12

/**
 * The peer posted no receive in time.
 */
#define GPURDMA_WC_RNR_RETRY_EXCEEDED 13

/**
 * The peer aborted the request.
 */
#define GPURDMA_WC_REMOTE_ABORT 16

/**
 * The device has failed.
 */
#define GPURDMA_WC_FATAL 19

/**
 * The peer's answer timed out.
 */
#define GPURDMA_WC_RESPONSE_TIMEOUT 20

/**
 * Any other failure.
 */
#define GPURDMA_WC_GENERAL 21

/**
 * A send has completed.
 */
#define GPURDMA_WC_SEND 0

/**
 * A write has completed.
 */
#define GPURDMA_WC_WRITE 1

/**
 * A read has completed.
 */
#define GPURDMA_WC_READ 2

/**
 * A compare-and-swap has completed.
 */
#define GPURDMA_WC_COMPARE_SWAP 3

/**
 * A fetch-and-add has completed.
 */
#define GPURDMA_WC_FETCH_ADD 4

/**
 * A bind has completed.
 */
#define GPURDMA_WC_BIND 5

/**
 * A local invalidation has completed.
 */
#define GPURDMA_WC_INVALIDATE 6

/**
 * A segmented send has completed.
 */
#define GPURDMA_WC_TSO 7

/**
 * A flush has completed.
 */
#define GPURDMA_WC_FLUSH 8

/**
 * An atomic write has completed.
 */
#define GPURDMA_WC_ATOMIC_WRITE 9

/**
 * A receive has completed.
 */
#define GPURDMA_WC_RECEIVE 128

/**
 * A write with immediate data consumed a receive.
 */
#define GPURDMA_WC_RECEIVE_WRITE_IMMEDIATE 129

/**
 * The receive's first GPURDMA_GRH_BYTES hold a route header.
 */
#define GPURDMA_WC_HAS_GRH 1

/**
 * `immediate` is immediate data.
 */
#define GPURDMA_WC_HAS_IMMEDIATE 2

/**
 * The card has verified the packet's checksums.
 */
#define GPURDMA_WC_CHECKSUM_OK 4

/**
 * `immediate` is the key that the send invalidated.
 */
#define GPURDMA_WC_HAS_INVALIDATED 8

/**
 * New or reset. It accepts no requests.
 */
#define GPURDMA_QP_RESET 0

/**
 * You can post receives, but no messages are delivered yet.
 */
#define GPURDMA_QP_INIT 1

/**
 * Ready to receive.
 */
#define GPURDMA_QP_RTR 2

/**
 * Ready to send.
 */
#define GPURDMA_QP_RTS 3

/**
 * Send queue drained: sends that have started finish, and new ones wait.
 */
#define GPURDMA_QP_SQD 4

/**
 * A send failed on an unreliable queue pair. Sends are flushed; receives go on.
 */
#define GPURDMA_QP_SQE 5

/**
 * Failed. All requests are flushed.
 */
#define GPURDMA_QP_ERR 6

/**
 * Selects `state`.
 */
#define GPURDMA_ATTR_STATE 1

/**
 * Selects `current_state`.
 */
#define GPURDMA_ATTR_CURRENT_STATE 2

/**
 * Selects `notify_drained`.
 */
#define GPURDMA_ATTR_NOTIFY_DRAINED 4

/**
 * Selects `access`.
 */
#define GPURDMA_ATTR_ACCESS 8

/**
 * Selects `pkey_index`.
 */
#define GPURDMA_ATTR_PKEY_INDEX 16

/**
 * Selects `port`.
 */
#define GPURDMA_ATTR_PORT 32

/**
 * Selects `qkey`.
 */
#define GPURDMA_ATTR_QKEY 64

/**
 * Selects `route` (IBV_QP_AV).
 */
#define GPURDMA_ATTR_ROUTE 128

/**
 * Selects `path_mtu`.
 */
#define GPURDMA_ATTR_PATH_MTU 256

/**
 * Selects `timeout`.
 */
#define GPURDMA_ATTR_TIMEOUT 512

/**
 * Selects `retry_count`.
 */
#define GPURDMA_ATTR_RETRY_COUNT 1024

/**
 * Selects `rnr_retry`.
 */
#define GPURDMA_ATTR_RNR_RETRY 2048

/**
 * Selects `rq_psn`.
 */
#define GPURDMA_ATTR_RQ_PSN 4096

/**
 * Selects `max_rd_atomic`.
 */
#define GPURDMA_ATTR_MAX_RD_ATOMIC 8192

/**
 * Selects `alt_route`, `alt_pkey_index`, `alt_port` and `alt_timeout`.
 */
#define GPURDMA_ATTR_ALT_PATH 16384

/**
 * Selects `min_rnr_timer`.
 */
#define GPURDMA_ATTR_MIN_RNR_TIMER 32768

/**
 * Selects `sq_psn`.
 */
#define GPURDMA_ATTR_SQ_PSN 65536

/**
 * Selects `max_dest_rd_atomic`.
 */
#define GPURDMA_ATTR_MAX_DEST_RD_ATOMIC 131072

/**
 * Selects `migration_state`.
 */
#define GPURDMA_ATTR_MIGRATION_STATE 262144

/**
 * Selects `capacity`. Linux does not allow it in any transition.
 */
#define GPURDMA_ATTR_CAPACITY 524288

/**
 * Selects `dest_qp_number`.
 */
#define GPURDMA_ATTR_DEST_QP_NUMBER 1048576

/**
 * Selects `rate_limit`.
 */
#define GPURDMA_ATTR_RATE_LIMIT 33554432

/**
 * Every attribute, for queries.
 */
#define GPURDMA_ATTR_ALL 35651583

/**
 * Queue pairs use the extended API if the device supports it. Completion queues use the basic API, unless
 * you ask for timestamps.
 */
#define GPURDMA_KIND_AUTO 0

/**
 * The basic API: ibv_post_send() and ibv_poll_cq().
 */
#define GPURDMA_KIND_BASIC 1

/**
 * The extended API: ibv_wr_*() and ibv_start_poll(). On shm the two kinds are the same.
 */
#define GPURDMA_KIND_EXTENDED 2

/**
 * Reliable connection.
 */
#define GPURDMA_QP_RC 0

/**
 * Unreliable connection: sends and writes.
 */
#define GPURDMA_QP_UC 1

/**
 * Unreliable datagrams: sends of at most one MTU, to any peer.
 */
#define GPURDMA_QP_UD 2

/**
 * Whole Ethernet frames.
 */
#define GPURDMA_QP_RAW_PACKET 3

/**
 * The sending end of an extended reliable connection.
 */
#define GPURDMA_QP_XRC_SEND 4

/**
 * The receiving end of an extended reliable connection, which fills the shared receive queues of an XRC
 * domain.
 */
#define GPURDMA_QP_XRC_RECEIVE 5

/**
 * The Q_Key that gpurdma_qp_connect() gives UD queue pairs by default.
 */
#define GPURDMA_DEFAULT_QKEY 286331153

/**
 * An address handle: the destination of datagrams.
 */
typedef struct gpurdma_ah gpurdma_ah;

/**
 * An open safetensors file, or the shards of a checkpoint.
 */
typedef struct gpurdma_archive gpurdma_archive;

/**
 * Names a device and a stream on it, and holds the no-grad setting. Unlike CUDA, gpurdma has no current
 * device.
 */
typedef struct gpurdma_context gpurdma_context;

/**
 * A completion queue. It has an entry for every slot in its work queues, so it never overflows.
 */
typedef struct gpurdma_cq gpurdma_cq;

/**
 * A protection domain. Its queue pairs, and their peers, can access only its regions.
 */
typedef struct gpurdma_domain gpurdma_domain;

/**
 * A process's end of one-sided transfers. It has a name, a listening socket and a background thread. Its
 * peers can come and go.
 */
typedef struct gpurdma_endpoint gpurdma_endpoint;

/**
 * A plain struct and the buffers that it points to, owned by either the host or a device.
 */
typedef struct gpurdma_exchange gpurdma_exchange;

/**
 * A fixed set of processes, called ranks, that run collectives and exchange messages, like an NCCL or MPI
 * communicator.
 *
 * All ranks must make the same collective calls in the same order, so make them from one thread at a time. A
 * lost rank, a timeout or mismatched calls break the group: every later call on every rank gives that error.
 * To recover, call gpurdma_group_shrink().
 *
 * A failed call leaves its inputs unchanged, so you can repeat it. Its outputs are unspecified. An in-place
 * reduction needs extra memory to preserve its input. If that could not be allocated, the error message
 * tells you to fill the input again.
 */
typedef struct gpurdma_group gpurdma_group;

/**
 * Listens on a port of the RDMA connection manager, for peers that connect by IP address.
 */
typedef struct gpurdma_listener gpurdma_listener;

/**
 * Host or GPU memory that is registered with an endpoint. Peers can access it only after you publish it.
 */
typedef struct gpurdma_memory gpurdma_memory;

/**
 * A memory window, which gives peers access to part of a region, with its own key and access rights.
 */
typedef struct gpurdma_mw gpurdma_mw;

/**
 * An open network device: an RDMA card, or "shm", which uses shared memory between processes on one host.
 */
typedef struct gpurdma_nic gpurdma_nic;

/**
 * Updates named weights from their gradients. It also saves and loads the weights together with its own
 * state.
 */
typedef struct gpurdma_optimizer gpurdma_optimizer;

/**
 * A connection to another endpoint.
 *
 * Once the peer is lost, all calls on it and on its remotes and transfers give PEER_LOST. If no transport
 * can connect the two endpoints, they give UNAVAILABLE or MISMATCH. To reconnect, or to reach a restarted
 * process, add the peer again and use the new handle.
 */
typedef struct gpurdma_peer gpurdma_peer;

/**
 * A list of byte ranges to transfer. It is not tied to any memory or peer, and any number of transfers can
 * use it at once.
 *
 * Pieces that are contiguous on both sides are merged. Pieces can move in any order, so if two write the
 * same byte, its value is unspecified.
 */
typedef struct gpurdma_pieces gpurdma_pieces;

/**
 * A named range of registered memory, which the endpoint's peers can open.
 */
typedef struct gpurdma_publication gpurdma_publication;

/**
 * A queue pair: a send queue and a receive queue.
 */
typedef struct gpurdma_qp gpurdma_qp;

/**
 * Registered memory, on the host or on a GPU.
 */
typedef struct gpurdma_region gpurdma_region;

/**
 * A peer's publication that this side has opened. It becomes unusable when the peer revokes it or is lost.
 */
typedef struct gpurdma_remote gpurdma_remote;

/**
 * A group's operation that runs in the background.
 *
 * If you pass null as a call's last argument, `request`, the call blocks until the operation has finished.
 * Otherwise it outputs a request, which the caller destroys. Either way, the operation starts after the work
 * that is already queued on the stream of the group's context.
 *
 * The library's later work on a collective's tensors and exchange buffers waits for the collective
 * automatically. Do not touch any other memory of an operation, or any memory of a send, receive, put or
 * get, until the request has finished. An exchange that holds such memory cannot be moved until then. Check
 * the request's status before you trust the result.
 */
typedef struct gpurdma_request gpurdma_request;

/**
 * Owns the results of ops and remembers the first error, so that you do not have to check and destroy each
 * temporary.
 *
 * A gpurdma_op_* call records an op, and returns a tensor that the scope owns, or null if it fails. Unless
 * its comment says otherwise, it computes nothing and does not block. After a failure, every call that takes
 * the scope fails with the same error until you reset the scope.
 *
 * Besides the errors that it lists, any op can give INVALID_HANDLE, INVALID_ARGUMENT and OUT_OF_MEMORY. It
 * gives WRONG_STATE if it uses an exchange's buffer while that is not allowed.
 */
typedef struct gpurdma_scope gpurdma_scope;

/**
 * A receive queue that several queue pairs draw from.
 */
typedef struct gpurdma_srq gpurdma_srq;

/**
 * An in-order queue of work on a device: a CUDA stream, or a thread on the CPU device.
 */
typedef struct gpurdma_stream gpurdma_stream;

/**
 * An array of up to GPURDMA_MAX_RANK axes on one device. Tensors are lazy: an op is only recorded, and runs
 * when its result is needed. An op always sees the contents that its inputs had when it was recorded.
 */
typedef struct gpurdma_tensor gpurdma_tensor;

/**
 * A read or a write that runs in the background. Transfers can complete in any order.
 */
typedef struct gpurdma_transfer gpurdma_transfer;

/**
 * As in MPI, memory on each rank that the other ranks can read and write without any call by its owner.
 *
 * Use notifications, messages or collectives to order the accesses. Lazy tensors over a window respect that
 * order: peers see every assignment made before such a call, and ops recorded before it do not see the
 * peers' later puts.
 */
typedef struct gpurdma_window gpurdma_window;

/**
 * An XRC domain: shared receive queues, and the XRC_RECEIVE queue pairs that fill them.
 */
typedef struct gpurdma_xrc_domain gpurdma_xrc_domain;

/**
 * What a call returns: GPURDMA_OK, or a GPURDMA_ERROR_* that gpurdma_last_error() explains.
 */
typedef int32_t gpurdma_status;

/**
 * How much is logged: a GPURDMA_LOG_*.
 */
typedef int32_t gpurdma_log_level;

/**
 * Receives one log message, on any thread. It must not call the library. `message` is valid only during the
 * call.
 */
typedef void (*gpurdma_log_callback)(gpurdma_log_level level, const char *message, void *user_data);

/**
 * An element type, such as GPURDMA_F32.
 */
typedef int32_t gpurdma_dtype;

/**
 * One of the GPURDMA_DEVICE_* constants.
 */
typedef int32_t gpurdma_device_kind;

/**
 * Options. Leave a field zero to get its default.
 */
typedef struct gpurdma_context_options {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * The kind of device.
   */
  gpurdma_device_kind device;
  /**
   * The GPU's index. Ignored if GPURDMA_DEVICE_AUTO chooses the CPU.
   */
  uint32_t device_index;
  /**
   * Your own cudaStream_t or CUstream, which must stay valid until the context's handle is destroyed. By
   * default the context creates its own stream.
   */
  void *cuda_stream;
  /**
   * The timeout of calls that have no timeout argument. 0 and GPURDMA_TIMEOUT_DEFAULT mean the environment
   * variable GPURDMA_TIMEOUT_MS, or five minutes if that is unset.
   */
  int64_t timeout_ms;
  /**
   * GPURDMA_CONTEXT_* flags.
   */
  uint32_t flags;
  /**
   * Reserved. Leave it zero.
   */
  uint32_t reserved;
} gpurdma_context_options;

/**
 * Describes a context's device and stream.
 */
typedef struct gpurdma_context_info {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * CPU or CUDA.
   */
  gpurdma_device_kind device;
  /**
   * The GPU's index.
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
 * Counts the work of all contexts on a device since the process started.
 */
typedef struct gpurdma_counters {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * Kernels launched.
   */
  uint64_t launches;
  /**
   * Expression graphs that had to be planned, because no plan for their structure was cached.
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
  /**
   * Evaluations that ran as one CUDA graph. Their kernels count as launches too.
   */
  uint64_t replays;
} gpurdma_counters;

/**
 * One of a device's two memory pools, which all its contexts share.
 */
typedef int32_t gpurdma_pool;

/**
 * The memory use of a pool.
 */
typedef struct gpurdma_pool_info {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * Bytes that live objects hold.
   */
  uint64_t bytes_in_use;
  /**
   * The highest `bytes_in_use` since the last gpurdma_pool_trim().
   */
  uint64_t peak_bytes_in_use;
  /**
   * Bytes kept for reuse.
   */
  uint64_t bytes_cached;
  /**
   * How many blocks the pool has had to allocate from the system.
   */
  uint64_t allocations;
} gpurdma_pool_info;

/**
 * The parts of CUDA that the library finds at run time. Versions are 1000 * major + 10 * minor.
 */
typedef struct gpurdma_cuda_info {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * How many GPUs can be used.
   */
  uint32_t device_count;
  /**
   * The newest CUDA that the driver supports, or 0 without a GPU.
   */
  uint32_t driver_version;
  /**
   * NVRTC's version, or 0 if it is missing. Tensor expressions on a GPU need it.
   */
  uint32_t nvrtc_version;
  /**
   * 1 if cuBLAS was found, and otherwise 0. Matrix products of floats on a GPU need it.
   */
  uint32_t has_cublas;
  /**
   * Why no GPU can be used and how to fix that, or "".
   */
  char device_problem[256];
  /**
   * Why NVRTC cannot be used and how to fix that, or "".
   */
  char nvrtc_problem[256];
  /**
   * cuDNN's version as 10000 * major + 100 * minor + patch, or 0 if it is missing. Without it,
   * convolutions and attention on a GPU are slower.
   */
  uint64_t cudnn_version;
} gpurdma_cuda_info;

/**
 * A host function for a stream to run. It runs on another thread, and must not call gpurdma or CUDA.
 */
typedef void (*gpurdma_host_function)(void *user_data);

/**
 * Which moves copy a buffer: a GPURDMA_DIRECTION_*.
 */
typedef int32_t gpurdma_direction;

/**
 * Declares one buffer. Only `offset` and `bytes` need a value.
 */
typedef struct gpurdma_buffer {
  /**
   * The offset of the buffer's pointer in the struct, such as `offsetof(scene, camera.rays)`.
   */
  size_t offset;
  /**
   * Its size. An empty buffer's pointers are null.
   */
  size_t bytes;
  /**
   * Which moves copy it.
   */
  gpurdma_direction direction;
  /**
   * Reserved. Leave it zero.
   */
  uint32_t reserved;
  /**
   * Null, or host memory to adopt, as gpurdma_exchange_adopt() does.
   */
  void *host_memory;
  /**
   * Null, or device memory to adopt.
   */
  void *device_memory;
  /**
   * Reserved. Leave it zero.
   */
  uint64_t reserved2;
} gpurdma_buffer;

/**
 * Options. Leave a field zero to get its default.
 */
typedef struct gpurdma_exchange_options {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * GPURDMA_EXCHANGE_* flags.
   */
  uint32_t flags;
  /**
   * Reserved. Leave it zero.
   */
  uint32_t reserved;
} gpurdma_exchange_options;

/**
 * Who owns an exchange: a GPURDMA_STATE_*.
 */
typedef int32_t gpurdma_exchange_state;

/**
 * Describes an exchange and its current state.
 */
typedef struct gpurdma_exchange_info {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * The size of the caller's struct.
   */
  size_t struct_bytes;
  /**
   * How many buffers it has.
   */
  size_t buffer_count;
  /**
   * Who owns it.
   */
  gpurdma_exchange_state state;
  /**
   * How many streams it is lent to.
   */
  uint32_t loan_count;
} gpurdma_exchange_info;

/**
 * Describes one buffer of an exchange.
 */
typedef struct gpurdma_buffer_info {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * The offset of the buffer's pointer in the struct.
   */
  size_t offset;
  /**
   * The buffer's current size.
   */
  size_t bytes;
  /**
   * Which moves copy it.
   */
  gpurdma_direction direction;
  /**
   * Reserved. Leave it zero.
   */
  uint32_t reserved;
} gpurdma_buffer_info;

/**
 * Receives the result of a move: GPURDMA_OK, TIMEOUT or DEVICE. Within the callback, gpurdma_last_error()
 * explains a failure.
 *
 * It runs on one of the library's threads, after earlier callbacks for the same stream. It may call gpurdma
 * and CUDA.
 */
typedef void (*gpurdma_move_callback)(gpurdma_status status, void *user_data);

/**
 * What a loan allows: a GPURDMA_LOAN_*.
 */
typedef int32_t gpurdma_loan_kind;

/**
 * The name of a network device.
 */
typedef struct gpurdma_nic_name {
  /**
   * Such as "mlx5_0" or "shm".
   */
  char name[64];
} gpurdma_nic_name;

/**
 * What implements queue pairs: a GPURDMA_PROVIDER_*.
 */
typedef int32_t gpurdma_provider;

/**
 * Options. Leave a field zero to get its default.
 */
typedef struct gpurdma_nic_options {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * The provider that implements the queue pairs.
   */
  gpurdma_provider provider;
  /**
   * The port to use for connections. 0 means the one in GPURDMA_NIC, or else the first active one.
   */
  uint32_t port;
  /**
   * The device's name. Null means the one in GPURDMA_NIC, or else the best card with an active port.
   */
  const char *name;
  /**
   * Prefers the card nearest this context's GPU. May be null.
   */
  struct gpurdma_context *near;
  /**
   * The index of the GID to use for connections. 0 means GPURDMA_GID_INDEX or, if that is unset, the best
   * GID: it prefers RoCE v2, then a routable address, then IPv4.
   */
  uint32_t gid_index;
  /**
   * GPURDMA_NIC_* flags.
   */
  uint32_t flags;
  /**
   * The timeout of all objects that are created from this device. 0 and GPURDMA_TIMEOUT_DEFAULT mean the
   * environment variable GPURDMA_TIMEOUT_MS, or five minutes if that is unset.
   */
  int64_t timeout_ms;
} gpurdma_nic_options;

/**
 * A network device, and what it can do.
 */
typedef struct gpurdma_nic_info {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * VERBS or SHM.
   */
  gpurdma_provider provider;
  /**
   * GPURDMA_CAN_* flags.
   */
  uint32_t capabilities;
  /**
   * Ports are numbered from 1 to this.
   */
  uint32_t port_count;
  /**
   * The port that gpurdma_qp_connect() uses.
   */
  uint32_t port;
  /**
   * The index of the GID that gpurdma_qp_connect() uses.
   */
  uint32_t gid_index;
  /**
   * The most requests in a send or receive queue.
   */
  uint32_t max_queue_depth;
  /**
   * The most buffers in a request.
   */
  uint32_t max_buffers;
  /**
   * The most entries in a completion queue.
   */
  uint32_t max_cq_depth;
  /**
   * The most requests in a shared receive queue.
   */
  uint32_t max_srq_depth;
  /**
   * The most queue pairs.
   */
  uint32_t max_qps;
  /**
   * The most regions.
   */
  uint32_t max_regions;
  /**
   * The largest `max_rd_atomic`.
   */
  uint32_t max_rd_atomic;
  /**
   * The largest `max_dest_rd_atomic`.
   */
  uint32_t max_dest_rd_atomic;
  /**
   * The vendor's IEEE ID.
   */
  uint32_t vendor_id;
  /**
   * The most bytes in a message on `port`.
   */
  uint64_t max_message;
  /**
   * The most bytes in a region.
   */
  uint64_t max_region;
  /**
   * The node GUID, in host byte order.
   */
  uint64_t guid;
  /**
   * The `struct ibv_context *`, valid while the handle is. Null on shm.
   */
  void *raw;
  /**
   * Such as "mlx5_0" or "shm".
   */
  char name[64];
  /**
   * The firmware's version.
   */
  char firmware[64];
  /**
   * Why this device was picked.
   */
  char reason[256];
} gpurdma_nic_info;

/**
 * A port.
 */
typedef struct gpurdma_port_info {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * One of the GPURDMA_PORT_* constants.
   */
  uint32_t state;
  /**
   * One of the GPURDMA_LINK_* constants.
   */
  uint32_t link;
  /**
   * The MTU in use, in bytes.
   */
  uint32_t mtu;
  /**
   * The largest MTU, in bytes.
   */
  uint32_t max_mtu;
  /**
   * The local identifier on InfiniBand.
   */
  uint32_t lid;
  /**
   * The number of entries in the GID table, including empty ones.
   */
  uint32_t gid_count;
  /**
   * The number of entries in the partition key table.
   */
  uint32_t pkey_count;
  /**
   * The link's nominal rate, or 0 if it is unknown.
   */
  uint32_t megabits_per_second;
  /**
   * The most bytes in a message.
   */
  uint64_t max_message;
} gpurdma_port_info;

/**
 * An entry of a port's GID table.
 */
typedef struct gpurdma_gid_entry {
  /**
   * The GID, laid out as an IPv6 address.
   */
  uint8_t gid[16];
  /**
   * Its index in the table.
   */
  uint32_t index;
  /**
   * One of the GPURDMA_GID_* constants.
   */
  uint32_t kind;
  /**
   * The index of its network interface, or 0.
   */
  uint32_t interface_index;
  /**
   * Reserved. Leave it zero.
   */
  uint32_t reserved;
} gpurdma_gid_entry;

/**
 * An asynchronous event, which does not belong to any work request.
 */
typedef struct gpurdma_nic_event {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * One of the GPURDMA_EVENT_* constants.
   */
  uint32_t kind;
  /**
   * The number of the port or queue pair that it concerns, or 0.
   */
  uint32_t number;
  /**
   * The `tag` in the options of the queue that it concerns, or 0.
   */
  uint64_t tag;
} gpurdma_nic_event;

/**
 * One of a buffer's two copies: a GPURDMA_SIDE_*.
 */
typedef int32_t gpurdma_side;

/**
 * A registered region.
 */
typedef struct gpurdma_region_info {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * Its address, in host or GPU memory.
   */
  void *address;
  /**
   * Its size in bytes.
   */
  uint64_t length;
  /**
   * The key for this process's buffers (lkey).
   */
  uint32_t local_key;
  /**
   * The key for peers (rkey).
   */
  uint32_t remote_key;
  /**
   * GPURDMA_ACCESS_* flags.
   */
  uint32_t access;
  /**
   * How its bytes travel: a GPURDMA_PATH_*.
   */
  uint32_t path;
  /**
   * The `struct ibv_mr *`, valid while the handle is. Null on shm.
   */
  void *raw;
} gpurdma_region_info;

/**
 * A scatter/gather element: a range of registered memory, with the layout of `struct ibv_sge`.
 */
typedef struct gpurdma_sge {
  /**
   * The range's address.
   */
  uint64_t address;
  /**
   * Its size in bytes.
   */
  uint32_t length;
  /**
   * The local key of its region. Inline data needs none.
   */
  uint32_t key;
} gpurdma_sge;

/**
 * Everything that a peer needs to access a region or a memory window. You can send these bytes to any
 * machine, in any way.
 */
typedef struct gpurdma_descriptor {
  /**
   * A versioned format with a checksum.
   */
  uint8_t bytes[32];
} gpurdma_descriptor;

/**
 * A peer's region or memory window, as the target of one-sided requests.
 */
typedef struct gpurdma_remote_region {
  /**
   * Its address in the peer's address space.
   */
  uint64_t address;
  /**
   * Its size in bytes.
   */
  uint64_t length;
  /**
   * Its remote key.
   */
  uint32_t key;
  /**
   * Reserved. Leave it zero.
   */
  uint32_t reserved;
} gpurdma_remote_region;

/**
 * A request that binds a window.
 */
typedef struct gpurdma_bind_request {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * Any value. It is returned in the request's completion.
   */
  uint64_t id;
  /**
   * A region with GPURDMA_ACCESS_WINDOW_BIND.
   */
  struct gpurdma_region *region;
  /**
   * The window's offset in the region.
   */
  size_t offset;
  /**
   * The window's size.
   */
  size_t bytes;
  /**
   * The GPURDMA_ACCESS_REMOTE_* rights of peers.
   */
  uint32_t access;
  /**
   * GPURDMA_SEND_SIGNALED and GPURDMA_SEND_FENCE.
   */
  uint32_t flags;
} gpurdma_bind_request;

/**
 * Options. Leave a field zero to get its default.
 */
typedef struct gpurdma_cq_options {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * The number of entries, which must be at least the sum of its work queues' depths. With 0, it grows as
   * you create them.
   */
  uint32_t depth;
  /**
   * One of the GPURDMA_KIND_* constants.
   */
  uint32_t kind;
  /**
   * The completion vector, which selects the interrupt for its events.
   */
  uint32_t vector;
  /**
   * GPURDMA_CQ_* flags.
   */
  uint32_t flags;
  /**
   * Any value. It is returned in this queue's asynchronous events.
   */
  uint64_t tag;
} gpurdma_cq_options;

/**
 * Describes a completion queue.
 */
typedef struct gpurdma_cq_info {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * The number of entries.
   */
  uint32_t depth;
  /**
   * How many of them are reserved for its work queues.
   */
  uint32_t taken;
  /**
   * GPURDMA_KIND_BASIC or GPURDMA_KIND_EXTENDED.
   */
  uint32_t kind;
  /**
   * Reserved. Leave it zero.
   */
  uint32_t reserved;
  /**
   * The `struct ibv_cq *`, valid while the handle is. Null on shm.
   */
  void *raw;
} gpurdma_cq_info;

/**
 * The result of a work request. After a failure, only `id`, `status`, `opcode`, `vendor_error` and
 * `qp_number` are valid.
 */
typedef struct gpurdma_completion {
  /**
   * The request's `id`.
   */
  uint64_t id;
  /**
   * GPURDMA_WC_SUCCESS, or the failure.
   */
  uint32_t status;
  /**
   * The kind of request: GPURDMA_WC_SEND to GPURDMA_WC_RECEIVE_WRITE_IMMEDIATE.
   */
  uint32_t opcode;
  /**
   * The card's own code for a failure.
   */
  uint32_t vendor_error;
  /**
   * The bytes received or read.
   */
  uint32_t length;
  /**
   * Immediate data in host byte order, or an invalidated key, as `flags` say.
   */
  uint32_t immediate;
  /**
   * The local queue pair.
   */
  uint32_t qp_number;
  /**
   * UD: the sender's queue pair.
   */
  uint32_t source_qp_number;
  /**
   * GPURDMA_WC_HAS_* flags and GPURDMA_WC_CHECKSUM_OK.
   */
  uint32_t flags;
  /**
   * The partition key's index, on basic completion queues.
   */
  uint16_t pkey_index;
  /**
   * UD on InfiniBand: the sender's LID.
   */
  uint16_t source_lid;
  /**
   * UD on InfiniBand: the service level.
   */
  uint8_t service_level;
  /**
   * UD on InfiniBand: the low bits of the destination LID.
   */
  uint8_t path_bits;
  /**
   * Unspecified.
   */
  uint16_t padding;
  /**
   * The card's timestamp if the queue has GPURDMA_CQ_TIMESTAMPS, and otherwise 0.
   */
  uint64_t timestamp;
  /**
   * Reserved. Leave it zero.
   */
  uint64_t reserved;
} gpurdma_completion;

/**
 * Options. Leave a field zero to get its default.
 */
typedef struct gpurdma_srq_options {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * The most receives in flight. The default is 128.
   */
  uint32_t depth;
  /**
   * The most buffers in one receive. The default is 1.
   */
  uint32_t max_buffers;
  /**
   * For XRC, the queue's XRC domain.
   */
  struct gpurdma_xrc_domain *xrc_domain;
  /**
   * For XRC, the completion queue for its receives.
   */
  struct gpurdma_cq *xrc_cq;
  /**
   * Any value. It is returned in this queue's asynchronous events.
   */
  uint64_t tag;
} gpurdma_srq_options;

/**
 * A shared receive queue.
 */
typedef struct gpurdma_srq_info {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * The most receives in flight.
   */
  uint32_t depth;
  /**
   * The most buffers in one receive.
   */
  uint32_t max_buffers;
  /**
   * For XRC, the number that senders put in `remote_number`.
   */
  uint32_t number;
  /**
   * Reserved. Leave it zero.
   */
  uint32_t reserved;
  /**
   * The `struct ibv_srq *`, valid while the handle is. Null on shm.
   */
  void *raw;
} gpurdma_srq_info;

/**
 * Options. Leave a field zero to get its default.
 */
typedef struct gpurdma_qp_options {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * One of GPURDMA_QP_RC to GPURDMA_QP_XRC_RECEIVE.
   */
  uint32_t qp_type;
  /**
   * One of the GPURDMA_KIND_* constants.
   */
  uint32_t kind;
  /**
   * The most send requests in flight. The default is 128.
   */
  uint32_t send_depth;
  /**
   * The most receives in flight. The default is 128.
   */
  uint32_t receive_depth;
  /**
   * The most buffers in one send request. The default is 1.
   */
  uint32_t max_send_buffers;
  /**
   * The most buffers in one receive. The default is 1.
   */
  uint32_t max_receive_buffers;
  /**
   * The most bytes of inline data in one request.
   */
  uint32_t max_inline;
  /**
   * The most bytes in a TSO header.
   */
  uint32_t max_tso_header;
  /**
   * The opcodes to allow, as `1 << opcode` for each GPURDMA_WR_*. The default allows all except FLUSH,
   * ATOMIC_WRITE, and memory window operations on UC. On an RDMA card it also leaves out BIND and
   * INVALIDATE, which make every request larger.
   */
  uint32_t operations;
  /**
   * GPURDMA_QP_SIGNAL_ALL, or 0.
   */
  uint32_t flags;
  /**
   * The completion queue for receives. Null means the same one as for sends.
   */
  struct gpurdma_cq *receive_cq;
  /**
   * For RC and UD, a shared receive queue to use instead of the queue pair's own. May be null.
   */
  struct gpurdma_srq *srq;
  /**
   * For XRC_RECEIVE, the queue pair's XRC domain.
   */
  struct gpurdma_xrc_domain *xrc_domain;
  /**
   * Any value. It is returned in this queue's asynchronous events.
   */
  uint64_t tag;
} gpurdma_qp_options;

/**
 * The sizes of a queue pair.
 */
typedef struct gpurdma_qp_capacity {
  /**
   * The most send requests in flight.
   */
  uint32_t send_depth;
  /**
   * The most receives in flight.
   */
  uint32_t receive_depth;
  /**
   * The most buffers in one send request.
   */
  uint32_t max_send_buffers;
  /**
   * The most buffers in one receive.
   */
  uint32_t max_receive_buffers;
  /**
   * The most bytes of inline data in one request.
   */
  uint32_t max_inline;
} gpurdma_qp_capacity;

/**
 * A queue pair.
 */
typedef struct gpurdma_qp_info {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * One of GPURDMA_QP_RC to GPURDMA_QP_XRC_RECEIVE.
   */
  uint32_t qp_type;
  /**
   * GPURDMA_KIND_BASIC or GPURDMA_KIND_EXTENDED.
   */
  uint32_t kind;
  /**
   * Its number on the device.
   */
  uint32_t number;
  /**
   * One of GPURDMA_QP_RESET to GPURDMA_QP_ERR.
   */
  uint32_t state;
  /**
   * The opcodes that it allows, as `1 << opcode` for each GPURDMA_WR_*.
   */
  uint32_t operations;
  /**
   * Its actual sizes.
   */
  struct gpurdma_qp_capacity capacity;
  /**
   * The `struct ibv_qp *`, valid while the handle is. Null on shm.
   */
  void *raw;
} gpurdma_qp_info;

/**
 * The route to a peer's port, as in `struct ibv_ah_attr`.
 */
typedef struct gpurdma_route {
  /**
   * The destination's GID. If it is all zeros, only `lid` is used, which works only on InfiniBand.
   */
  uint8_t gid[16];
  /**
   * The local port.
   */
  uint32_t port;
  /**
   * The index of the source GID in that port's table.
   */
  uint32_t source_gid_index;
  /**
   * The destination's LID, on InfiniBand.
   */
  uint32_t lid;
  /**
   * 0 to 15.
   */
  uint32_t service_level;
  /**
   * The low bits of the source LID.
   */
  uint32_t source_path_bits;
  /**
   * An `enum ibv_rate`. 0 means the port's rate.
   */
  uint32_t static_rate;
  /**
   * 20 bits.
   */
  uint32_t flow_label;
  /**
   * 0 to 255. RoCE v2 uses it as the time to live.
   */
  uint32_t hop_limit;
  /**
   * 0 to 255. RoCE v2 uses it as the DSCP and ECN byte.
   */
  uint32_t traffic_class;
  /**
   * Reserved. Leave it zero.
   */
  uint32_t reserved;
} gpurdma_route;

/**
 * All attributes of `struct ibv_qp_attr`. The fields are wider, so that an out-of-range value is rejected
 * instead of truncated.
 */
typedef struct gpurdma_qp_attributes {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * GPURDMA_ATTR_* flags that select the fields to use.
   */
  uint32_t mask;
  /**
   * One of GPURDMA_QP_RESET to GPURDMA_QP_ERR.
   */
  uint32_t state;
  /**
   * The state that the driver should assume the queue pair is in.
   */
  uint32_t current_state;
  /**
   * 1 asks for GPURDMA_EVENT_SQ_DRAINED.
   */
  uint32_t notify_drained;
  /**
   * Set by queries: 1 while a queue pair in SQD is still sending.
   */
  uint32_t draining;
  /**
   * The GPURDMA_ACCESS_REMOTE_* rights of the peer.
   */
  uint32_t access;
  /**
   * The partition key's index.
   */
  uint32_t pkey_index;
  /**
   * The local port, from 1.
   */
  uint32_t port;
  /**
   * For UD, the Q_Key that incoming datagrams must carry.
   */
  uint32_t qkey;
  /**
   * In bytes: 256, 512, 1024, 2048 or 4096.
   */
  uint32_t path_mtu;
  /**
   * The retransmission timeout, which is 4.096 us times 2 to this power. 0 to 31, where 0 means no
   * timeout.
   */
  uint32_t timeout;
  /**
   * How many times a packet is retransmitted. 0 to 7.
   */
  uint32_t retry_count;
  /**
   * How many times a message is retried if the peer has posted no receive. 0 to 7, where 7 means
   * indefinitely.
   */
  uint32_t rnr_retry;
  /**
   * How long the peer must wait before such a retry. 1 (0.01 ms) to 31 (491 ms), or 0 for 655 ms.
   */
  uint32_t min_rnr_timer;
  /**
   * The peer's first packet sequence number, 24 bits.
   */
  uint32_t rq_psn;
  /**
   * This side's first packet sequence number, 24 bits.
   */
  uint32_t sq_psn;
  /**
   * The peer's queue pair number, 24 bits.
   */
  uint32_t dest_qp_number;
  /**
   * The most reads and atomics that this side may have in flight.
   */
  uint32_t max_rd_atomic;
  /**
   * The most reads and atomics that the peer may have in flight.
   */
  uint32_t max_dest_rd_atomic;
  /**
   * The path migration state: 0 is migrated, 1 is rearm and 2 is armed.
   */
  uint32_t migration_state;
  /**
   * For raw packet queue pairs, the rate limit in kilobits per second.
   */
  uint32_t rate_limit;
  /**
   * The alternate path's partition key index.
   */
  uint32_t alt_pkey_index;
  /**
   * The alternate path's port.
   */
  uint32_t alt_port;
  /**
   * The alternate path's `timeout`.
   */
  uint32_t alt_timeout;
  /**
   * The route to the peer.
   */
  struct gpurdma_route route;
  /**
   * The alternate path's route.
   */
  struct gpurdma_route alt_route;
  /**
   * Set by queries: the queue pair's actual sizes.
   */
  struct gpurdma_qp_capacity capacity;
  /**
   * Reserved. Leave it zero.
   */
  uint32_t reserved;
} gpurdma_qp_attributes;

/**
 * Everything that a peer needs to connect to a queue pair. You can send these bytes to any machine, in any
 * way.
 */
typedef struct gpurdma_address {
  /**
   * A versioned format with a checksum.
   */
  uint8_t bytes[64];
} gpurdma_address;

/**
 * The decoded contents of a queue pair's address.
 */
typedef struct gpurdma_address_info {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * One of GPURDMA_QP_RC to GPURDMA_QP_XRC_RECEIVE.
   */
  uint32_t qp_type;
  /**
   * The queue pair's number.
   */
  uint32_t qp_number;
  /**
   * Its first packet sequence number, if it is connected with gpurdma_qp_connect().
   */
  uint32_t psn;
  /**
   * UD: its Q_Key.
   */
  uint32_t qkey;
  /**
   * Its port's MTU, in bytes.
   */
  uint32_t mtu;
  /**
   * How many incoming reads and atomics it can serve at once.
   */
  uint32_t max_dest_rd_atomic;
  /**
   * The route to it from the device that you passed.
   */
  struct gpurdma_route route;
} gpurdma_address_info;

/**
 * A request for a send queue. Leave the fields that its opcode does not use zero.
 */
typedef struct gpurdma_send_request {
  /**
   * Any value. It is returned in the request's completion.
   */
  uint64_t id;
  /**
   * One of the GPURDMA_WR_* constants.
   */
  uint32_t opcode;
  /**
   * GPURDMA_SEND_* flags.
   */
  uint32_t flags;
  /**
   * The local buffers. The array is read only during the call, but the memory is in use until the request
   * completes.
   */
  const struct gpurdma_sge *buffers;
  /**
   * The length of that list.
   */
  uint32_t buffer_count;
  /**
   * Reserved. Leave it zero.
   */
  uint32_t reserved;
  /**
   * The address in the peer's memory, for one-sided requests.
   */
  uint64_t remote_address;
  /**
   * The remote key for that address, or the key to invalidate.
   */
  uint32_t remote_key;
  /**
   * Immediate data, in host byte order.
   */
  uint32_t immediate;
  /**
   * What an atomic adds or stores.
   */
  uint64_t operand;
  /**
   * What compare-and-swap expects.
   */
  uint64_t compare;
  /**
   * UD: the destination. Keep it until the request completes.
   */
  struct gpurdma_ah *ah;
  /**
   * UD: the number of the destination's queue pair. XRC: that of its shared receive queue.
   */
  uint32_t remote_number;
  /**
   * UD: the destination's Q_Key.
   */
  uint32_t remote_qkey;
  /**
   * TSO: the packet header, which is copied during the call.
   */
  const void *header;
  /**
   * TSO: the header's size in bytes.
   */
  uint32_t header_length;
  /**
   * TSO: the most payload in a packet.
   */
  uint32_t segment_size;
} gpurdma_send_request;

/**
 * A request for a receive queue.
 */
typedef struct gpurdma_receive_request {
  /**
   * Any value. It is returned in the request's completion.
   */
  uint64_t id;
  /**
   * The local buffers. The array is read only during the call, but the memory is in use until the request
   * completes.
   */
  const struct gpurdma_sge *buffers;
  /**
   * The length of that list.
   */
  uint32_t buffer_count;
  /**
   * Reserved. Leave it zero.
   */
  uint32_t reserved;
} gpurdma_receive_request;

/**
 * Describes a tensor.
 */
typedef struct gpurdma_tensor_info {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * The number of axes.
   */
  size_t rank;
  /**
   * The size of each axis.
   */
  int64_t shape[GPURDMA_MAX_RANK];
  /**
   * The stride of each axis in elements, for the address that gpurdma_tensor_begin_read() gives.
   */
  int64_t strides[GPURDMA_MAX_RANK];
  /**
   * The number of elements.
   */
  int64_t count;
  /**
   * Their type.
   */
  gpurdma_dtype dtype;
  /**
   * CPU or CUDA.
   */
  gpurdma_device_kind device;
  /**
   * The GPU's index.
   */
  uint32_t device_index;
  /**
   * 1 if it requires a gradient or was computed from a tensor that does, else 0.
   */
  uint32_t requires_grad;
  /**
   * Its name, truncated to fit, or "".
   */
  char name[128];
} gpurdma_tensor_info;

/**
 * A tensor in a file.
 */
typedef struct gpurdma_archive_entry {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * The number of axes.
   */
  size_t rank;
  /**
   * The size of each axis.
   */
  int64_t shape[GPURDMA_MAX_RANK];
  /**
   * Its size in the file.
   */
  size_t bytes;
  /**
   * Its element type, or 0 if gpurdma does not support that type. gpurdma_archive_read() can still read
   * its bytes.
   */
  gpurdma_dtype dtype;
  /**
   * Reserved. Leave it zero.
   */
  uint32_t reserved;
  /**
   * Its element type as the format names it, such as "BF16" or "F8_E4M3".
   */
  char stored_type[32];
} gpurdma_archive_entry;

/**
 * Options. Leave a field zero to get its default.
 */
typedef struct gpurdma_archive_save_options {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * The keys of the file's metadata, in UTF-8.
   */
  const char *const *metadata_keys;
  /**
   * The value for each key.
   */
  const char *const *metadata_values;
  /**
   * The number of keys.
   */
  size_t metadata_count;
} gpurdma_archive_save_options;

/**
 * Options. Leave a field zero to get its default.
 */
typedef struct gpurdma_attention_options {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * Null, or a tensor that broadcasts to [batch, heads, queries, keys]. It holds either bools that are
   * true where a query may see a key, or floats that are added to the scores.
   */
  struct gpurdma_tensor *mask;
  /**
   * The factor by which the scores are multiplied. The default is 1 / sqrt(size of the queries' last
   * axis).
   */
  double scale;
  /**
   * The probability with which each weight is dropped, as by gpurdma_op_dropout().
   */
  double dropout;
  /**
   * The seed for the dropout.
   */
  uint64_t seed;
  /**
   * GPURDMA_ATTENTION_* flags.
   */
  uint32_t flags;
  /**
   * Reserved. Leave it zero.
   */
  uint32_t reserved;
} gpurdma_attention_options;

/**
 * Called when the library has finished with something that you passed to it. It runs once, on any thread,
 * and must not call the library.
 */
typedef void (*gpurdma_release_callback)(void *user_data);

/**
 * Computes a custom op's result from the inputs, and stores it in `*output`. Returns 0 for success, and
 * anything else for a failure.
 *
 * It runs on the calling thread, and may call the library. Typically it calls gpurdma_tensor_begin_read(),
 * gpurdma_op_empty() and gpurdma_tensor_begin_write(), and then launches a kernel on the context's stream.
 * The scope and the tensor handles are valid only during the call.
 */
typedef int32_t (*gpurdma_forward_callback)(struct gpurdma_scope *scope,
                                            struct gpurdma_tensor *const *inputs,
                                            size_t count,
                                            void *user_data,
                                            struct gpurdma_tensor **output);

/**
 * Computes a custom op's gradients, under the same rules as gpurdma_forward_callback. It sets `gradients[i]`
 * wherever `wanted[i]` is true. A gradient that it leaves null counts as zeros.
 *
 * The inputs and the output have the values that they had in the forward pass, even if they have been
 * overwritten since.
 */
typedef int32_t (*gpurdma_backward_callback)(struct gpurdma_scope *scope,
                                             struct gpurdma_tensor *const *inputs,
                                             size_t count,
                                             struct gpurdma_tensor *output,
                                             struct gpurdma_tensor *upstream,
                                             const bool *wanted,
                                             void *user_data,
                                             struct gpurdma_tensor **gradients);

/**
 * A differentiable op that you implement with callbacks.
 */
typedef struct gpurdma_custom_op {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * The op's name, for error messages. May be null.
   */
  const char *name;
  /**
   * Runs within gpurdma_op_custom().
   */
  gpurdma_forward_callback forward;
  /**
   * Runs within each backward pass that needs it.
   */
  gpurdma_backward_callback backward;
  /**
   * Optional. If `forward` has run, this is called once the library has finished with the other callbacks.
   * Unlike other release callbacks, it may destroy handles.
   */
  gpurdma_release_callback release;
  /**
   * Passed to the three callbacks.
   */
  void *user_data;
} gpurdma_custom_op;

/**
 * How gpurdma_op_pad() fills the padding: a GPURDMA_PAD_*.
 */
typedef int32_t gpurdma_pad_mode;

/**
 * Options. Leave a field zero to get its default. Each array has one entry for each spatial axis, and an
 * entry can be at most 65535.
 */
typedef struct gpurdma_convolution_options {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * The distance between windows; by default 1.
   */
  int64_t stride[3];
  /**
   * The number of zeros that are added at each end of the axis.
   */
  int64_t padding[3];
  /**
   * The distance between a window's elements; by default 1.
   */
  int64_t dilation[3];
  /**
   * The extra size at the end of a transposed convolution's result. It must be less than the stride or the
   * dilation.
   */
  int64_t output_padding[3];
  /**
   * The number of independent groups of channels; by default 1.
   */
  int64_t groups;
  /**
   * GPURDMA_SPATIAL_CHANNELS_LAST and GPURDMA_SPATIAL_TRANSPOSED.
   */
  uint32_t flags;
  /**
   * Reserved. Leave it zero.
   */
  uint32_t reserved;
} gpurdma_convolution_options;

/**
 * Options. Leave a field zero to get its default. Each array has one entry for each spatial axis, and an
 * entry can be at most 65535.
 */
typedef struct gpurdma_pooling_options {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * The distance between windows; by default their size.
   */
  int64_t stride[3];
  /**
   * The padding at each end of the axis. It can be at most half of the window's size.
   */
  int64_t padding[3];
  /**
   * For max pooling, the distance between a window's elements; by default 1.
   */
  int64_t dilation[3];
  /**
   * GPURDMA_SPATIAL_CHANNELS_LAST, GPURDMA_SPATIAL_ROUND_UP and GPURDMA_SPATIAL_EXCLUDE_PADDING.
   */
  uint32_t flags;
  /**
   * Reserved. Leave it zero.
   */
  uint32_t reserved;
} gpurdma_pooling_options;

/**
 * What carries the data between two endpoints: a GPURDMA_TRANSPORT_*.
 */
typedef int32_t gpurdma_transport;

/**
 * Options. Leave a field zero to get its default.
 */
typedef struct gpurdma_endpoint_options {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * Requires this transport for all peers.
   */
  gpurdma_transport transport;
  /**
   * The TCP port to listen on. 0 means any free port.
   */
  uint32_t port;
  /**
   * The interface, host name or IP address to listen on. Null means GPURDMA_LISTEN, or else all.
   */
  const char *listen;
  /**
   * The secret that both sides of gpurdma_endpoint_connect() must share. Null means GPURDMA_TOKEN, or else
   * no token.
   */
  const char *token;
  /**
   * The RDMA cards to use, such as "mlx5_0,mlx5_1". Null means GPURDMA_NIC, or else all.
   */
  const char *cards;
  /**
   * Prefers the cards closest to this context's GPU. May be null.
   */
  struct gpurdma_context *near;
  /**
   * The endpoint's own timeout, for calls that pass GPURDMA_TIMEOUT_DEFAULT or have no timeout argument. 0
   * means the environment variable GPURDMA_TIMEOUT_MS, or five minutes if that is unset.
   */
  int64_t timeout_ms;
  /**
   * How long a peer's host may be unreachable before the peer counts as lost. The default is 30 s.
   */
  int64_t outage_ms;
  /**
   * Attributes for the endpoint's queue pairs, as in gpurdma_qp_connect(). May be null.
   */
  const struct gpurdma_qp_attributes *overrides;
} gpurdma_endpoint_options;

/**
 * Describes an endpoint.
 */
typedef struct gpurdma_endpoint_info {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * The TCP port that it listens on, or 0 if it takes only peers on this host.
   */
  uint32_t port;
  /**
   * The number of its peers, whether connected or not. Lost peers are not counted.
   */
  uint32_t peer_count;
  /**
   * The number of network cards that it has opened. It opens them when a peer first needs them.
   */
  uint32_t card_count;
  /**
   * Its name.
   */
  char name[64];
  /**
   * Reserved. Leave it zero.
   */
  uint32_t reserved;
} gpurdma_endpoint_info;

/**
 * The name of a card, or of a network interface.
 */
typedef struct gpurdma_card_name {
  /**
   * Such as "mlx5_0" or "eth0".
   */
  char name[64];
} gpurdma_card_name;

/**
 * Counts the traffic with one peer, or through one card.
 */
typedef struct gpurdma_transfer_counters {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * This side's transfers that succeeded. For a card, the slices that they were split into.
   */
  uint64_t transfers;
  /**
   * The bytes that they wrote to peers.
   */
  uint64_t bytes_written;
  /**
   * The bytes that they read from peers.
   */
  uint64_t bytes_read;
  /**
   * The sum of their times, from posting to the last byte.
   */
  uint64_t nanoseconds;
  /**
   * Bytes that this process copied through staging buffers, for its own transfers and the peer's. 0 for a
   * card.
   */
  uint64_t bytes_staged;
  /**
   * Notifications to the peer. 0 for a card.
   */
  uint64_t notifications_sent;
  /**
   * Notifications that have arrived from the peer, including those that you have not received yet. 0 for a
   * card.
   */
  uint64_t notifications_received;
  /**
   * Slices that were sent again because a link failed.
   */
  uint64_t retries;
  /**
   * Transfers that failed or were cancelled. For a card, connections that failed.
   */
  uint64_t errors;
} gpurdma_transfer_counters;

/**
 * Everything that another endpoint needs to add this one as a peer. It contains a secret: anyone who has it
 * can access the published memory.
 */
typedef struct gpurdma_endpoint_address {
  /**
   * A versioned format with a checksum. You can send it to any machine, in any way.
   */
  uint8_t bytes[256];
} gpurdma_endpoint_address;

/**
 * A message from a peer, or the news that a peer has been lost.
 */
typedef struct gpurdma_notification {
  /**
   * The `id` in the peer's gpurdma_peer_info.
   */
  uint64_t peer_id;
  /**
   * One of the GPURDMA_NOTIFICATION_* constants.
   */
  uint32_t kind;
  /**
   * The number of valid bytes in `bytes`.
   */
  uint32_t length;
  /**
   * The peer's name.
   */
  char peer_name[64];
  /**
   * What the peer sent.
   */
  uint8_t bytes[4096];
} gpurdma_notification;

/**
 * Describes a peer.
 */
typedef struct gpurdma_peer_info {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * An ID that is unique within this endpoint. A restarted peer with the same name gets a new one.
   */
  uint64_t id;
  /**
   * One of the GPURDMA_PEER_* constants.
   */
  uint32_t state;
  /**
   * The name of its endpoint.
   */
  char name[64];
  /**
   * Reserved. Leave it zero.
   */
  uint32_t reserved;
} gpurdma_peer_info;

/**
 * Registered memory.
 */
typedef struct gpurdma_memory_info {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * Its address.
   */
  void *address;
  /**
   * Its size.
   */
  size_t bytes;
  /**
   * Whether it is a GPU's memory.
   */
  bool is_on_gpu;
  /**
   * Reserved. Leave it zero.
   */
  uint8_t reserved[7];
} gpurdma_memory_info;

/**
 * Describes the memory that a peer has published.
 */
typedef struct gpurdma_remote_info {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * Its size.
   */
  size_t bytes;
  /**
   * GPURDMA_ACCESS_REMOTE_READ, GPURDMA_ACCESS_REMOTE_WRITE or both.
   */
  uint32_t access;
  /**
   * Reserved. Leave it zero.
   */
  uint32_t reserved;
} gpurdma_remote_info;

/**
 * Describes how data moves between local memory and a remote.
 */
typedef struct gpurdma_path_info {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * SHM, VERBS or LIBFABRIC.
   */
  gpurdma_transport transport;
  /**
   * The number of cards that the data is currently striped over. 0 on SHM.
   */
  uint32_t card_count;
  /**
   * Whether this side copies the data through staging buffers.
   */
  bool stages_local;
  /**
   * Whether the peer copies the data through staging buffers.
   */
  bool stages_remote;
  /**
   * A description of the path, and why no faster one can be used.
   */
  char reason[1024];
  /**
   * Reserved. Leave it zero.
   */
  uint8_t reserved[6];
} gpurdma_path_info;

/**
 * One range of bytes to transfer.
 */
typedef struct gpurdma_piece {
  /**
   * Its offset in the local memory.
   */
  size_t local_offset;
  /**
   * Its offset in the remote.
   */
  size_t remote_offset;
  /**
   * Its size.
   */
  size_t bytes;
} gpurdma_piece;

/**
 * A list of pieces.
 */
typedef struct gpurdma_pieces_info {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * The number of pieces after merging.
   */
  size_t count;
  /**
   * The sum of their sizes.
   */
  size_t bytes;
} gpurdma_pieces_info;

/**
 * Options for a read or a write. Leave a field zero to get its default.
 */
typedef struct gpurdma_transfer_options {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * Added to the local offset of each piece, so that one list serves every layer of a cache.
   */
  size_t local_offset;
  /**
   * Added to the remote offset of each piece.
   */
  size_t remote_offset;
  /**
   * If this is not null, the peer receives a copy of it as a notification, but only after the transfer has
   * succeeded.
   */
  const void *notification;
  /**
   * The notification's size, which can be 0.
   */
  size_t notification_bytes;
  /**
   * If this is not null, the transfer starts after the work that is already queued on this stream.
   */
  struct gpurdma_stream *after;
} gpurdma_transfer_options;

/**
 * The back end that moves a group's data: a GPURDMA_ENGINE_*.
 */
typedef int32_t gpurdma_engine;

/**
 * Options. Leave a field zero to get its default.
 */
typedef struct gpurdma_group_options {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * The context whose device and stream the group uses. If it is null, the group creates one.
   */
  struct gpurdma_context *context;
  /**
   * The kind of device for a context that the group creates. A GPU is chosen by local rank.
   */
  gpurdma_device_kind device;
  /**
   * The engine, which must be the same on all ranks.
   */
  gpurdma_engine engine;
  /**
   * The timeout for joining, and for each wait within an operation. 0 and GPURDMA_TIMEOUT_DEFAULT mean the
   * environment variable GPURDMA_TIMEOUT_MS, or five minutes if that is unset.
   */
  int64_t timeout_ms;
  /**
   * Rank 0's host. Overrides MASTER_ADDR.
   */
  const char *address;
  /**
   * The secret that a rank must know to join. Overrides GPURDMA_TOKEN.
   */
  const char *token;
  /**
   * Rank 0's port. Overrides MASTER_PORT.
   */
  uint32_t port;
  /**
   * GPURDMA_GROUP_* flags, the same on all ranks.
   */
  uint32_t flags;
} gpurdma_group_options;

/**
 * Describes a group, and this rank's position in it.
 */
typedef struct gpurdma_group_info {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * This process's rank, from 0 to size - 1.
   */
  uint32_t rank;
  /**
   * The number of ranks.
   */
  uint32_t size;
  /**
   * The rank among those on this host.
   */
  uint32_t local_rank;
  /**
   * The number of ranks on this host.
   */
  uint32_t local_size;
  /**
   * The engine in use, which is never GPURDMA_ENGINE_AUTO.
   */
  gpurdma_engine engine;
  /**
   * Reserved. Leave it zero.
   */
  uint32_t reserved;
  /**
   * "queue-pairs", "nccl" or "mpi".
   */
  char engine_name[32];
  /**
   * How this rank reaches the others: "shm", "verbs", "libfabric", "shm+verbs", "shm+libfabric" or "none".
   */
  char provider_name[32];
  /**
   * The launcher that started the job, such as "torchrun", or "none".
   */
  char launcher[32];
  /**
   * Why this engine was picked.
   */
  char reason[256];
} gpurdma_group_info;

/**
 * Counts this rank's traffic in a group, including the parent and subgroups that share its connections. Data
 * that NCCL's collectives move is not counted.
 */
typedef struct gpurdma_traffic_counters {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * Collective calls, in this group alone.
   */
  uint64_t collectives;
  /**
   * Sequential rounds of communication in collectives.
   */
  uint64_t steps;
  /**
   * Messages to other ranks.
   */
  uint64_t messages_sent;
  /**
   * Bytes of data that went from this rank's memory to another's.
   */
  uint64_t bytes_sent;
  /**
   * Bytes that this rank copied through the library's host buffers, because there was no direct path or
   * the message was small.
   */
  uint64_t bytes_staged;
  /**
   * How often memory was registered for direct access. Tensors stay registered while they are in use.
   */
  uint64_t registrations;
  /**
   * The number of ranks that this rank is connected to.
   */
  uint64_t connections;
  /**
   * The most host and GPU memory that this rank's mailbox can use. The mailbox receives data from ranks on
   * the same host.
   */
  uint64_t mailbox_bytes;
} gpurdma_traffic_counters;

/**
 * Counts this rank's traffic with one peer.
 */
typedef struct gpurdma_rank_counters {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * Messages sent to the peer.
   */
  uint64_t messages_sent;
  /**
   * Bytes of data that went from this rank's memory to the peer's.
   */
  uint64_t bytes_sent;
  /**
   * The time that this rank's calls have waited for the peer, not counting the first few microseconds of
   * each wait.
   */
  uint64_t nanoseconds_waited;
} gpurdma_rank_counters;

/**
 * Callbacks for non-blocking messages in host memory, which the MPI engine uses to move data.
 *
 * Messages with the same peer and tag must arrive in order. The tags are below 32768, and nothing else may
 * use them. The callbacks return 0 for success, and must not call gpurdma.
 */
typedef struct gpurdma_messenger {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * Passed to each function.
   */
  void *user_data;
  /**
   * Starts a send, and stores an ID for it in `request`.
   */
  int32_t (*send)(void *user_data, uint32_t peer, int32_t tag, void *data, size_t bytes, uint64_t *request);
  /**
   * Starts a receive of at most `bytes`.
   */
  int32_t (*receive)(void *user_data, uint32_t peer, int32_t tag, void *data, size_t bytes, uint64_t *request);
  /**
   * Sets `done` to whether the request has finished, and if so frees the request.
   */
  int32_t (*test)(void *user_data, uint64_t request, bool *done);
  /**
   * Cancels and frees a request without waiting. Returns 0 only if its memory is no longer in use.
   */
  int32_t (*cancel)(void *user_data, uint64_t request);
  /**
   * Called once, after all other callbacks, even if creating the group failed. If `is_quiet` is false,
   * messages for the group may still arrive. May be null.
   */
  void (*release)(void *user_data, bool is_quiet);
  /**
   * GPURDMA_MESSENGER_* flags.
   */
  uint32_t flags;
  /**
   * Reserved. Leave it zero.
   */
  uint32_t reserved;
} gpurdma_messenger;

/**
 * Describes ranks that can already communicate, for gpurdma_group_create().
 */
typedef struct gpurdma_bootstrap {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * This process's rank, from 0 to size - 1.
   */
  uint32_t rank;
  /**
   * The number of ranks.
   */
  uint32_t size;
  /**
   * Gathers `bytes` from every rank's `own` into `all`, in rank order, and returns 0 for success. It is
   * called only during gpurdma_group_create(), and must have a timeout of its own.
   */
  int32_t (*all_gather)(void *user_data, const void *own, size_t bytes, void *all);
  /**
   * Passed to `all_gather`.
   */
  void *user_data;
  /**
   * Makes the MPI engine available. It must be null on all ranks or on none.
   */
  const struct gpurdma_messenger *messenger;
} gpurdma_bootstrap;

/**
 * Describes a received message.
 */
typedef struct gpurdma_envelope {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * Its sender.
   */
  uint32_t peer;
  /**
   * Reserved. Leave it zero.
   */
  uint32_t reserved;
  /**
   * Its tag.
   */
  uint64_t tag;
  /**
   * The number of elements in it.
   */
  size_t count;
} gpurdma_envelope;

/**
 * How the ranks' elements are combined. Integer sums wrap on overflow.
 */
typedef int32_t gpurdma_reduction;

/**
 * The data of an operation, in host memory or on the group's GPU. Fill it in one of three ways, and zero the
 * other fields: {.tensor}, {.data, .count, .dtype} or {.exchange, .buffer, .side, .count, .dtype}.
 */
typedef struct gpurdma_payload {
  /**
   * A whole tensor. If the operation writes to it, it must be contiguous.
   */
  struct gpurdma_tensor *tensor;
  /**
   * Your own memory, which must stay valid until the operation has finished. It is written only if it is
   * an output.
   */
  void *data;
  /**
   * The number of elements at `data` or in the buffer. For a buffer, it may be GPURDMA_COUNT_ALL.
   */
  size_t count;
  /**
   * The elements' type.
   */
  gpurdma_dtype dtype;
  /**
   * Which copy of the buffer.
   */
  gpurdma_side side;
  /**
   * The exchange that has the buffer.
   */
  struct gpurdma_exchange *exchange;
  /**
   * The buffer's index.
   */
  size_t buffer;
  /**
   * The index of the first element to use in the buffer.
   */
  size_t first;
  /**
   * Reserved. Leave it zero.
   */
  uint64_t reserved[2];
} gpurdma_payload;

/**
 * One of the GPURDMA_MESSAGE_* constants.
 */
typedef int32_t gpurdma_message_kind;

/**
 * A send or a receive in a batch.
 */
typedef struct gpurdma_message {
  /**
   * GPURDMA_MESSAGE_SEND or GPURDMA_MESSAGE_RECEIVE.
   */
  gpurdma_message_kind kind;
  /**
   * The other rank.
   */
  uint32_t peer;
  /**
   * The tag, which must be the same on both sides.
   */
  uint64_t tag;
  /**
   * What is sent, or where it arrives.
   */
  struct gpurdma_payload payload;
} gpurdma_message;

/**
 * Options. Leave a field zero to get its default.
 */
typedef struct gpurdma_optimizer_options {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * Clips the gradients so that their global L2 norm is at most this. By default there is no clipping.
   */
  double max_gradient_norm;
  /**
   * The initial loss scale for f16 training, such as 65536. A step whose gradients are not finite is then
   * skipped, and the scale is halved. It stays between 2^-14 and 2^127. By default there is no loss
   * scaling.
   */
  double loss_scale;
  /**
   * The loss scale doubles after this many steps in a row that were not skipped; by default 2000.
   */
  uint64_t growth_interval;
  /**
   * Shards the moments and master weights over this group's ranks. By default each rank stores all of
   * them. The ranks must add the same tensors and have the same gradients. All ranks must then call step
   * and save, which block.
   */
  struct gpurdma_group *group;
  /**
   * If it is not 0, bf16 weights get moments in bf16 and no master copy, as in PyTorch. That takes a third of
   * the memory, but rounds small updates away. By default all state is in f32 or f64.
   */
  uint64_t bf16_state;
} gpurdma_optimizer_options;

/**
 * Describes an optimiser's progress.
 */
typedef struct gpurdma_optimizer_info {
  /**
   * Set this to the struct's sizeof.
   */
  size_t struct_size;
  /**
   * The number of steps so far, including skipped ones and those from a loaded file.
   */
  uint64_t steps;
  /**
   * How many of them loss scaling has skipped.
   */
  uint64_t skipped_steps;
  /**
   * The next step's loss scale, or 1.
   */
  double loss_scale;
  /**
   * The global norm of the last step's gradients, before clipping. It is 0 if neither clipping nor loss
   * scaling is on.
   */
  double gradient_norm;
  /**
   * The memory of its moments and master weights, on this rank.
   */
  size_t state_bytes;
} gpurdma_optimizer_info;

/**
 * Success.
 */
#define GPURDMA_OK 0

/**
 * An argument or an environment variable has an invalid value.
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
 * The input exceeds a documented limit.
 */
#define GPURDMA_ERROR_LIMIT 8

/**
 * A wait timed out. The operation may still complete.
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
 * A system call on a file, socket or thread failed.
 */
#define GPURDMA_ERROR_IO 13

/**
 * A file or message is truncated or malformed.
 */
#define GPURDMA_ERROR_FORMAT 14

/**
 * CUDA, or one of its libraries, failed.
 */
#define GPURDMA_ERROR_DEVICE 15

/**
 * libibverbs, libfabric, NCCL or MPI failed.
 */
#define GPURDMA_ERROR_NETWORK 16

/**
 * One of your callbacks reported a failure.
 */
#define GPURDMA_ERROR_CALLBACK 17

/**
 * A bug in the library. Please report it.
 */
#define GPURDMA_ERROR_INTERNAL 18

/**
 * Failures that no call could return.
 */
#define GPURDMA_LOG_ERROR 1

/**
 * Problems that do not cause a failure.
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
 * The device that the environment variable GPURDMA_DEVICE names. If that is unset, a GPU if there is one,
 * and otherwise the CPU.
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
 * The device's own memory, which kernels use.
 */
#define GPURDMA_POOL_DEVICE 1

/**
 * Pinned host memory, for copies to and from the device.
 */
#define GPURDMA_POOL_PINNED 2

/**
 * Copied to the device, and back to the host.
 */
#define GPURDMA_DIRECTION_BOTH 0

/**
 * An input: copied to the device, but never back.
 */
#define GPURDMA_DIRECTION_TO_DEVICE 1

/**
 * An output: copied to the host, but never to the device.
 */
#define GPURDMA_DIRECTION_TO_HOST 2

/**
 * Never copied. It exists only on the device, and its host pointer is null.
 */
#define GPURDMA_DIRECTION_SCRATCH 3

/**
 * The host may read and write it.
 */
#define GPURDMA_STATE_ON_HOST 1

/**
 * It is moving to the device. You can already lend it or move it back, because streams keep those steps in
 * order.
 */
#define GPURDMA_STATE_MOVING_TO_DEVICE 2

/**
 * The device owns it. You can lend it to a stream, or move it back.
 */
#define GPURDMA_STATE_ON_DEVICE 3

/**
 * It is moving to the host. Neither side may use it.
 */
#define GPURDMA_STATE_MOVING_TO_HOST 4

/**
 * The copy in host memory, usable while the exchange is on the host.
 */
#define GPURDMA_SIDE_HOST 1

/**
 * The copy on the device. It is usable from the start of the move to the device until the start of the move
 * back.
 */
#define GPURDMA_SIDE_DEVICE 2

/**
 * The stream may only read. Several streams can hold such a loan at once, and nothing has to be copied back
 * after it.
 */
#define GPURDMA_LOAN_READ_ONLY 1

/**
 * The stream may read and write. Only one stream can hold such a loan.
 */
#define GPURDMA_LOAN_MUTABLE 2

/**
 * Fill with a constant.
 */
#define GPURDMA_PAD_CONSTANT 0

/**
 * Mirror the elements, without repeating the edge. Each width must be less than the size of the axis.
 */
#define GPURDMA_PAD_REFLECT 1

/**
 * Repeat the element at the edge.
 */
#define GPURDMA_PAD_REPLICATE 2

/**
 * Wrap around to the other end. Each width can be at most the size of the axis.
 */
#define GPURDMA_PAD_CIRCULAR 3

/**
 * The transport that the environment variable GPURDMA_TRANSPORT names. If that is unset, each peer uses the
 * first of SHM, VERBS and LIBFABRIC that can reach it.
 */
#define GPURDMA_TRANSPORT_AUTO 0

/**
 * Shared memory and CUDA IPC, between the processes of one user on one host.
 */
#define GPURDMA_TRANSPORT_SHM 1

/**
 * InfiniBand and RoCE cards, through libibverbs.
 */
#define GPURDMA_TRANSPORT_VERBS 2

/**
 * EFA, Slingshot or plain TCP, through libfabric.
 */
#define GPURDMA_TRANSPORT_LIBFABRIC 3

/**
 * The engine that the environment variable GPURDMA_ENGINE names. If that is unset, the first of NCCL, the
 * built-in engine and MPI that can connect all ranks. A group made with gpurdma_mpi.h prefers MPI to
 * libfabric.
 */
#define GPURDMA_ENGINE_AUTO 0

/**
 * The built-in engine: shared memory within a host, and verbs or libfabric between hosts.
 */
#define GPURDMA_ENGINE_QUEUE_PAIRS 1

/**
 * NCCL, loaded at run time. Each rank needs its own GPU.
 */
#define GPURDMA_ENGINE_NCCL 2

/**
 * The program's MPI library, through gpurdma_mpi.h.
 */
#define GPURDMA_ENGINE_MPI 3

/**
 * The sum, for every type except bool.
 */
#define GPURDMA_REDUCE_SUM 1

/**
 * The mean, for float types. It is computed in f64 and rounded once, except that NCCL sums in its own
 * precision.
 */
#define GPURDMA_REDUCE_MEAN 2

/**
 * The maximum. NaN propagates.
 */
#define GPURDMA_REDUCE_MAX 3

/**
 * The minimum. NaN propagates.
 */
#define GPURDMA_REDUCE_MIN 4

/**
 * As gpurdma_group_send().
 */
#define GPURDMA_MESSAGE_SEND 1

/**
 * As gpurdma_group_receive().
 */
#define GPURDMA_MESSAGE_RECEIVE 2

/**
 * The provider that the environment variable GPURDMA_PROVIDER names. If that is unset, verbs if a card has
 * an active port, and otherwise shm.
 */
#define GPURDMA_PROVIDER_AUTO 0

/**
 * An RDMA card, through libibverbs.
 */
#define GPURDMA_PROVIDER_VERBS 1

/**
 * Shared memory and CUDA IPC, between the processes of one user on one host.
 */
#define GPURDMA_PROVIDER_SHM 2

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Returns a short name for a status, such as "timeout". The text is static. Never blocks or fails.
 */
const char *gpurdma_status_name(gpurdma_status status);

/**
 * Returns the message of this thread's latest failure. It names the function and the cause, and suggests a
 * fix where there is one.
 *
 * It is "" before any failure, and stays valid until this thread's next one. Never blocks or fails.
 */
const char *gpurdma_last_error(void);

/**
 * Returns the status of this thread's latest failure. Use it after a call that returns a tensor instead of a
 * status. Never blocks or fails.
 */
gpurdma_status gpurdma_last_status(void);

/**
 * Makes `status` and `message` this thread's latest failure, for wrappers such as gpurdma_mpi.h.
 *
 * Returns `status`. Never blocks. Errors: INVALID_ARGUMENT if that is not an error, or the message is null.
 */
gpurdma_status gpurdma_error_set(gpurdma_status status, const char *message);

/**
 * The version of the loaded library, such as "0.1.0". The text is static. Never blocks or fails.
 */
const char *gpurdma_version(void);

/**
 * Checks that the loaded library provides everything that your header declares. Never blocks.
 *
 * Pass GPURDMA_VERSION_MAJOR and GPURDMA_VERSION_MINOR.
 *
 * Errors: MISMATCH.
 */
gpurdma_status gpurdma_version_check(uint32_t major, uint32_t minor);

/**
 * Sends the whole process's log messages, up to `level`, to `callback`. A null callback restores the setting
 * of the environment variable GPURDMA_LOG.
 *
 * A message that another thread is already delivering may still reach the previous callback. Never blocks.
 *
 * Errors: INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_log_set_callback(gpurdma_log_level level,
                                        gpurdma_log_callback callback,
                                        void *user_data);

/**
 * Gets the number of live handles of all kinds in the process, for finding leaks. A destroyed handle counts
 * until the calls that other threads or callbacks are making with it have returned. Never blocks.
 *
 * Errors: INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_handle_count(uint64_t *count);

/**
 * Makes one future operation fail, to test error handling. Of the operations that the GPURDMA_FAULT_* flags
 * in `sites` select, the next `spared` succeed and the one after them fails.
 *
 * This applies to the whole process, and replaces any earlier injection. To only cancel that, pass 0 for
 * `sites`. The optional `was_pending` is set to true if the earlier fault had not happened yet. Never
 * blocks.
 *
 * Errors: INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_fault_inject(uint32_t sites, uint64_t spared, bool *was_pending);

/**
 * Gets the size of one element, in bytes. Never blocks.
 *
 * Errors: INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_dtype_size(gpurdma_dtype dtype, size_t *size);

/**
 * Checks that all of the library's GPURDMA_* environment variables have valid values. Never blocks.
 *
 * Other calls check only the variables that they need. This one opens no device and loads no library.
 *
 * Errors: INVALID_ARGUMENT. The message has a line for each invalid variable.
 */
gpurdma_status gpurdma_environment_check(void);

/**
 * Creates a context, which the caller destroys. `options` may be null.
 *
 * The first context on a GPU blocks while the driver starts.
 *
 * Errors: UNAVAILABLE if the requested device is missing; DEVICE; INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_context_create(const struct gpurdma_context_options *options,
                                      struct gpurdma_context **context);

/**
 * Destroys the handle, and stops using your CUDA stream if you passed one. Objects that were created from
 * the context stay usable.
 *
 * Launches deferred assignments, but does not wait for enqueued work.
 *
 * Errors: INVALID_HANDLE, DEVICE; UNSUPPORTED while your stream is being captured, or OUT_OF_MEMORY if
 * the CUDA driver has no room, and the handle then stays valid.
 */
gpurdma_status gpurdma_context_destroy(struct gpurdma_context *context);

/**
 * Launches deferred assignments, and then blocks until all work on the context's stream has finished.
 *
 * Errors: TIMEOUT, DEVICE; SHAPE if an op on a GPU has found an out-of-range index.
 */
gpurdma_status gpurdma_context_synchronize(struct gpurdma_context *context, int64_t timeout_ms);

/**
 * Lets f32 matrix products and convolutions on a GPU round their operands to TF32, which has a 10-bit
 * mantissa and is several times faster. This applies to everything that the context evaluates from now on.
 *
 * By default they use full f32 precision. Never blocks.
 *
 * Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_context_set_tf32(struct gpurdma_context *context, bool allowed);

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
 * Returns a pool's cached memory to the system, and resets its `peak_bytes_in_use`.
 *
 * To free memory, CUDA first waits for all work on the GPU. That wait has no timeout.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_pool_trim(struct gpurdma_context *context, gpurdma_pool pool);

/**
 * Limits the bytes that a pool caches for reuse, and frees any excess. Blocks like gpurdma_pool_trim().
 *
 * The default is half of the device's memory. For pinned memory it is an eighth of the host's, up to 4 GiB.
 * A block that enqueued work still uses is trimmed only after that work has finished.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_pool_set_cache_limit(struct gpurdma_context *context, gpurdma_pool pool, size_t bytes);

/**
 * Limits the bytes that live objects may hold from a pool. A call that would exceed the limit fails with
 * OUT_OF_MEMORY.
 *
 * The default is SIZE_MAX. Never blocks.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_pool_set_memory_limit(struct gpurdma_context *context,
                                             gpurdma_pool pool,
                                             size_t bytes);

/**
 * Sets how many threads run each CPU kernel, for the whole process. The count never changes a result, and
 * can be up to 1024. Never blocks.
 *
 * 0 restores the default. That is the environment variable GPURDMA_THREADS, or else the number of cores that
 * the affinity mask and the cgroup allowed when the first kernel ran.
 *
 * Errors: LIMIT.
 */
gpurdma_status gpurdma_cpu_set_threads(uint32_t count);

/**
 * Gets the number of threads that run each CPU kernel. Never blocks.
 *
 * Errors: INVALID_ARGUMENT, LIMIT. A bad value of GPURDMA_THREADS can cause either.
 */
gpurdma_status gpurdma_cpu_threads(uint32_t *count);

/**
 * Gets the instruction set that CPU kernels use: "avx512", "avx2", "neon" or "baseline". Never blocks.
 *
 * It is the best that the CPU supports, unless the environment variable GPURDMA_SIMD names another. The
 * string is static.
 *
 * Errors: INVALID_ARGUMENT, also for an unknown GPURDMA_SIMD; UNAVAILABLE if the CPU does not support the
 * one named.
 */
gpurdma_status gpurdma_cpu_simd(const char **name);

/**
 * Looks for the driver, NVRTC, cuBLAS and cuDNN. A missing one is not an error. Blocks while it loads them.
 *
 * Errors: INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_cuda_query(struct gpurdma_cuda_info *info);

/**
 * Creates a stream on the context's device, which the caller destroys. Never blocks.
 *
 * It has the context's timeout. On a GPU it does not synchronise with CUDA's default stream.
 *
 * Errors: INVALID_HANDLE, DEVICE.
 */
gpurdma_status gpurdma_stream_create(struct gpurdma_context *context, struct gpurdma_stream **stream);

/**
 * Wraps your own cudaStream_t or CUstream in a handle, which the caller destroys. Never blocks.
 *
 * Null means CUDA's legacy default stream. The CUDA stream must stay valid until the handle is destroyed.
 *
 * Errors: INVALID_ARGUMENT if the stream does not belong to the context's GPU; UNSUPPORTED for
 * cudaStreamPerThread; DEVICE.
 */
gpurdma_status gpurdma_stream_wrap(struct gpurdma_context *context,
                                   void *cuda_stream,
                                   struct gpurdma_stream **stream);

/**
 * Gets a new handle to the context's stream. The caller destroys that handle. Never blocks.
 *
 * Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_context_stream(struct gpurdma_context *context, struct gpurdma_stream **stream);

/**
 * Destroys the handle, and stops using your CUDA stream if it wraps one. Enqueued work still runs. Never
 * blocks.
 *
 * Errors: INVALID_HANDLE, DEVICE; UNSUPPORTED during a capture, or OUT_OF_MEMORY if the CUDA driver has no
 * room, and then the handle stays valid.
 */
gpurdma_status gpurdma_stream_destroy(struct gpurdma_stream *stream);

/**
 * Gets the cudaStream_t, for launching your own kernels. It is null on the CPU device. Never blocks.
 *
 * It is valid while the handle is. Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_stream_native(struct gpurdma_stream *stream, void **cuda_stream);

/**
 * Blocks until all work that is already queued on the stream has finished, including your own kernels.
 *
 * Errors: TIMEOUT, DEVICE.
 */
gpurdma_status gpurdma_stream_synchronize(struct gpurdma_stream *stream, int64_t timeout_ms);

/**
 * Makes later work on `stream` wait for the work that is already queued on `earlier`.
 *
 * Blocks only if a GPU stream has to wait for a CPU stream.
 *
 * Errors: INVALID_HANDLE, TIMEOUT, DEVICE.
 */
gpurdma_status gpurdma_stream_wait_stream(struct gpurdma_stream *stream, struct gpurdma_stream *earlier);

/**
 * Runs `function` in stream order. On the CPU device this is how a program launches its own kernels.
 *
 * It blocks only while the stream's queue is full. A GPU that has faulted never runs it.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT, TIMEOUT, DEVICE.
 */
gpurdma_status gpurdma_stream_launch_host(struct gpurdma_stream *stream,
                                          gpurdma_host_function function,
                                          void *user_data);

/**
 * Creates an exchange for the context's device, which the caller destroys. `options` may be null.
 *
 * The exchange starts on the host. Everything in it is zero, except for the buffers' pointers. Other calls
 * identify a buffer by its index in `buffers`. Blocks if the pools have to allocate memory.
 *
 * Errors: INVALID_ARGUMENT if offsets overlap, are misaligned or lie outside the struct; OUT_OF_MEMORY;
 * LIMIT beyond 2^20 buffers, 8 TiB in a buffer or 1 GiB in the struct; DEVICE.
 */
gpurdma_status gpurdma_exchange_create(struct gpurdma_context *context,
                                       size_t struct_bytes,
                                       const struct gpurdma_buffer *buffers,
                                       size_t buffer_count,
                                       const struct gpurdma_exchange_options *options,
                                       struct gpurdma_exchange **exchange);

/**
 * Destroys the exchange in any state, and ends its loans. Its pointers become invalid.
 *
 * Its memory is not reused until enqueued work has finished, and tensors over the owning side stay usable.
 * If the memory is adopted or guarded, the call blocks until work on it has finished. CUDA waits for the
 * whole GPU, with no timeout, when it unpins such memory or frees memory that exceeds a pool's cache limit.
 *
 * Errors: INVALID_HANDLE, DEVICE; TIMEOUT, after which the handle is destroyed but adopted memory may still
 * be in use. That also comes at once if it cannot wait, as when the work's stream is being captured.
 */
gpurdma_status gpurdma_exchange_destroy(struct gpurdma_exchange *exchange);

/**
 * Describes the exchange, after polling its pending move. Allowed in any state. Never blocks.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT, DEVICE.
 */
gpurdma_status gpurdma_exchange_query(struct gpurdma_exchange *exchange, struct gpurdma_exchange_info *info);

/**
 * Gets the struct's address on the host. You may read and write the struct and its buffers until the next
 * move to the device. The exchange must be on the host.
 *
 * The address never changes. Do not change the buffers' pointers. Unevaluated tensors that were computed
 * from the host copy keep the values that it has at this call. Blocks while enqueued work still uses the
 * host copy.
 *
 * Errors: WRONG_STATE, TIMEOUT, DEVICE.
 */
gpurdma_status gpurdma_exchange_host(struct gpurdma_exchange *exchange, void **host_struct);

/**
 * Describes a buffer. Allowed in any state. Never blocks.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_exchange_query_buffer(struct gpurdma_exchange *exchange,
                                             size_t buffer,
                                             struct gpurdma_buffer_info *info);

/**
 * Changes the size of a buffer. The exchange must be on the host.
 *
 * The host copy keeps its contents, and any new bytes are zeroed unless the exchange has
 * GPURDMA_EXCHANGE_UNINITIALIZED. The device copy's contents are not kept. If the buffer outgrows its
 * memory, it gets new addresses, and tensors and regions over the old memory then give WRONG_STATE. Blocks
 * while enqueued work still uses the buffer.
 *
 * Errors: WRONG_STATE, also while a transfer uses the exchange; OUT_OF_MEMORY, LIMIT, INVALID_ARGUMENT,
 * TIMEOUT.
 */
gpurdma_status gpurdma_exchange_resize(struct gpurdma_exchange *exchange, size_t buffer, size_t bytes);

/**
 * Uses `bytes` of your own memory as a buffer, without a copy. The exchange must be on the host.
 *
 * If you pass null for one side, the library allocates that side as gpurdma_exchange_resize() would.
 * Pageable host memory is pinned while it is adopted. You still own the memory. Keep it valid until the
 * exchange is destroyed or the buffer gets other memory, and for as long as a region over it exists. Blocks
 * while enqueued work still uses the buffer.
 *
 * Errors: as for gpurdma_exchange_resize(); INVALID_ARGUMENT for memory of the wrong kind; DEVICE.
 */
gpurdma_status gpurdma_exchange_adopt(struct gpurdma_exchange *exchange,
                                      size_t buffer,
                                      void *host_memory,
                                      void *device_memory,
                                      size_t bytes);

/**
 * Marks `bytes` of a buffer, starting at `offset`, as changed by the side that owns the exchange. Never
 * blocks.
 *
 * If a buffer has any marks, the next move copies only the marked ranges. Mark 0 bytes to say that a buffer
 * is unchanged. A buffer's first move, and its first after a resize, always copies all of it. Not allowed
 * during a move to the host.
 *
 * Errors: WRONG_STATE; INVALID_ARGUMENT, also if the buffer's direction excludes it from the next move.
 */
gpurdma_status gpurdma_exchange_mark_dirty(struct gpurdma_exchange *exchange,
                                           size_t buffer,
                                           size_t offset,
                                           size_t bytes);

/**
 * Makes the next move copy only the ranges that are marked dirty by then, and skip buffers that have no
 * marks. Never blocks.
 *
 * Not allowed during a move to the host.
 *
 * Errors: WRONG_STATE.
 */
gpurdma_status gpurdma_exchange_mark_rest_clean(struct gpurdma_exchange *exchange);

/**
 * Copies `bytes` of host memory into a buffer at `offset`, and marks that range dirty. The exchange must be
 * on the host.
 *
 * Large copies use several threads. Blocks until `source` has been read.
 *
 * Errors: WRONG_STATE, INVALID_ARGUMENT, TIMEOUT; DEVICE, after which the range is undefined.
 */
gpurdma_status gpurdma_exchange_import(struct gpurdma_exchange *exchange,
                                       size_t buffer,
                                       size_t offset,
                                       const void *source,
                                       size_t bytes,
                                       uint32_t flags);

/**
 * Copies `bytes` of a buffer, starting at `offset`, to host memory. The exchange must be on the host.
 *
 * Large copies use several threads. Blocks until the copy has finished.
 *
 * Errors: WRONG_STATE, INVALID_ARGUMENT, TIMEOUT.
 */
gpurdma_status gpurdma_exchange_export(struct gpurdma_exchange *exchange,
                                       size_t buffer,
                                       size_t offset,
                                       size_t bytes,
                                       void *destination);

/**
 * Moves the exchange from the host to the device on the context's stream, and blocks until it has arrived.
 *
 * The struct's own fields are copied on every move to the device. `flags` must be 0.
 *
 * Errors: WRONG_STATE, also while a transfer uses the exchange; INVALID_ARGUMENT if a buffer's pointer was
 * changed; DEVICE; TIMEOUT, after which the move is still pending.
 */
gpurdma_status gpurdma_exchange_to_device(struct gpurdma_exchange *exchange,
                                          uint32_t flags,
                                          int64_t timeout_ms);

/**
 * Starts moving the exchange from the host to the device on `stream`. A null stream means the context's.
 *
 * Blocks only while CPU tensor work is using the host copy, or while the stream's queue is full.
 *
 * Errors: as for gpurdma_exchange_to_device(); INVALID_ARGUMENT for a stream of another device.
 */
gpurdma_status gpurdma_exchange_to_device_async(struct gpurdma_exchange *exchange,
                                                struct gpurdma_stream *stream,
                                                uint32_t flags);

/**
 * Moves the exchange to the host on the context's stream, and blocks until it has arrived. The exchange must
 * be on the device, or moving there.
 *
 * This ends all loans, and the move runs after everything that is already queued on their streams. A buffer
 * is copied back only if a mutable loan, an assignment or a transfer may have written to it.
 *
 * Errors: WRONG_STATE, also while a transfer uses the exchange; INVALID_ARGUMENT; DEVICE; TIMEOUT, after
 * which the move is still pending.
 */
gpurdma_status gpurdma_exchange_to_host(struct gpurdma_exchange *exchange,
                                        uint32_t flags,
                                        int64_t timeout_ms);

/**
 * Like gpurdma_exchange_to_host(), but only starts the move, on `stream`. A null stream means the context's.
 *
 * Blocks in the same cases as gpurdma_exchange_to_device_async().
 *
 * Errors: as for gpurdma_exchange_to_host(); INVALID_ARGUMENT for a stream of another device.
 */
gpurdma_status gpurdma_exchange_to_host_async(struct gpurdma_exchange *exchange,
                                              struct gpurdma_stream *stream,
                                              uint32_t flags);

/**
 * Sets `arrived` to true if no move is pending, and otherwise to false. Allowed in any state. Never blocks.
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT, DEVICE.
 */
gpurdma_status gpurdma_exchange_poll(struct gpurdma_exchange *exchange, bool *arrived);

/**
 * Blocks until the pending move, if there is one, has finished. Allowed in any state. Errors: TIMEOUT, after
 * which the move is still pending; DEVICE.
 */
gpurdma_status gpurdma_exchange_wait(struct gpurdma_exchange *exchange, int64_t timeout_ms);

/**
 * Calls `callback` once when the pending move has finished, or soon if no move is pending. Allowed in any
 * state.
 *
 * The callback runs even if you destroy the exchange first. Never blocks.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT, IO, DEVICE; the callback is then never called.
 */
gpurdma_status gpurdma_exchange_notify(struct gpurdma_exchange *exchange,
                                       gpurdma_move_callback callback,
                                       void *user_data);

/**
 * Makes later work on `stream` wait for the exchange's pending move, if there is one. Allowed in any state.
 *
 * Blocks only if a GPU stream has to wait for the CPU device.
 *
 * Errors: INVALID_HANDLE, TIMEOUT, DEVICE.
 */
gpurdma_status gpurdma_stream_wait_exchange(struct gpurdma_stream *stream, struct gpurdma_exchange *exchange);

/**
 * Lets the work that you enqueue next on `stream` use the exchange. A null stream means the context's. The
 * exchange must be on the device, or moving there.
 *
 * The stream waits for the move and for any conflicting work. `device_struct` gets the struct's address on
 * the device, to pass to a kernel. The optional `image` gets a host copy of the struct as it was sent, with
 * the device pointers in it. Both are valid until gpurdma_exchange_end_loan(), a move to the host or a
 * conflicting loan ends the loan. Blocks only while the stream's queue is full.
 *
 * Errors: WRONG_STATE, also while a transfer conflicts; INVALID_ARGUMENT; DEVICE.
 */
gpurdma_status gpurdma_exchange_lend(struct gpurdma_exchange *exchange,
                                     struct gpurdma_stream *stream,
                                     gpurdma_loan_kind kind,
                                     void **device_struct,
                                     const void **image);

/**
 * Ends the loan to `stream`. Call it after you have enqueued all work that uses the exchange. A null stream
 * means the context's.
 *
 * Tensors and regions can then use the device copy again, and later moves do not wait for work that you add
 * to that stream. Blocks only while the stream's queue is full.
 *
 * Errors: WRONG_STATE if there is no such loan, DEVICE.
 */
gpurdma_status gpurdma_exchange_end_loan(struct gpurdma_exchange *exchange, struct gpurdma_stream *stream);

/**
 * Lists the RDMA cards, and then "shm". It writes up to `capacity` names, and sets `count` to the total
 * number.
 *
 * Blocks briefly. Errors: INVALID_ARGUMENT, NETWORK.
 */
gpurdma_status gpurdma_nic_list(size_t capacity, struct gpurdma_nic_name *names, size_t *count);

/**
 * Opens a network device, which the caller destroys. `options` may be null. Blocks briefly.
 *
 * Errors: UNAVAILABLE if the requested provider or device is missing; INVALID_ARGUMENT, NETWORK, IO.
 */
gpurdma_status gpurdma_nic_open(const struct gpurdma_nic_options *options, struct gpurdma_nic **nic);

/**
 * Destroys the handle. Objects that were created from it stay usable. May block briefly.
 * Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_nic_destroy(struct gpurdma_nic *nic);

/**
 * Describes the device, and says why it was picked. Never blocks. Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_nic_query(struct gpurdma_nic *nic, struct gpurdma_nic_info *info);

/**
 * Describes a port's current state. Ports are numbered from 1. Blocks briefly. Errors: INVALID_ARGUMENT,
 * NETWORK.
 */
gpurdma_status gpurdma_nic_query_port(struct gpurdma_nic *nic, uint32_t port, struct gpurdma_port_info *info);

/**
 * Lists a port's GIDs, skipping empty and unreadable entries. It writes up to `capacity` entries, and sets
 * `count` to the total number.
 *
 * Blocks briefly. Errors: INVALID_ARGUMENT, NETWORK.
 */
gpurdma_status gpurdma_nic_query_gids(struct gpurdma_nic *nic,
                                      uint32_t port,
                                      size_t capacity,
                                      struct gpurdma_gid_entry *entries,
                                      size_t *count);

/**
 * Blocks until there is an asynchronous event, and takes it. It needs no acknowledgement.
 *
 * Errors: TIMEOUT, NETWORK.
 */
gpurdma_status gpurdma_nic_next_event(struct gpurdma_nic *nic,
                                      int64_t timeout_ms,
                                      struct gpurdma_nic_event *event);

/**
 * Gets a file descriptor for poll(), which is readable while events are waiting. Do not read or close it.
 *
 * Never blocks. Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_nic_event_fd(struct gpurdma_nic *nic, int *fd);

/**
 * Creates a protection domain, which the caller destroys. Blocks briefly. Errors: OUT_OF_MEMORY, NETWORK.
 */
gpurdma_status gpurdma_domain_create(struct gpurdma_nic *nic, struct gpurdma_domain **domain);

/**
 * Destroys the handle. Objects that were created from it stay usable. May block briefly.
 * Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_domain_destroy(struct gpurdma_domain *domain);

/**
 * Gets the `struct ibv_pd *`, which is valid while the handle is. It is null on shm. Never blocks.
 * Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_domain_raw(struct gpurdma_domain *domain, void **raw);

/**
 * Opens an XRC domain, which the caller destroys. Blocks briefly.
 *
 * Processes that pass a file descriptor for the same file share the domain. An `fd` of -1 makes a private
 * one.
 *
 * Errors: UNSUPPORTED, INVALID_ARGUMENT, NETWORK.
 */
gpurdma_status gpurdma_xrc_domain_open(struct gpurdma_nic *nic, int fd, struct gpurdma_xrc_domain **domain);

/**
 * Destroys the handle. Objects that were created from it stay usable. May block briefly.
 * Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_xrc_domain_destroy(struct gpurdma_xrc_domain *domain);

/**
 * Gets the `struct ibv_xrcd *`, which is valid while the handle is. Never blocks. Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_xrc_domain_raw(struct gpurdma_xrc_domain *domain, void **raw);

/**
 * Allocates and registers `bytes` of zeroed memory. The caller destroys the region. This is the fastest kind
 * of region on shm.
 *
 * The memory is on the GPU if `context` is a GPU's, and on the host if it is the CPU's or null. `access`
 * takes GPURDMA_ACCESS_* flags. Blocks while the memory is zeroed and pinned.
 *
 * Errors: OUT_OF_MEMORY; LIMIT, also if `ulimit -l` is exceeded; UNSUPPORTED if the card cannot reach the
 * GPU; INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_region_allocate(struct gpurdma_domain *domain,
                                       struct gpurdma_context *context,
                                       size_t bytes,
                                       uint32_t access,
                                       struct gpurdma_region **region);

/**
 * Registers the caller's memory, which must stay valid until the region is destroyed.
 *
 * GPU memory needs a `context` on a GPU; for host memory it may be null. Blocks while the memory is pinned.
 *
 * Errors: as for gpurdma_region_allocate(); INVALID_ARGUMENT for memory that is unmapped or read-only.
 */
gpurdma_status gpurdma_region_register(struct gpurdma_domain *domain,
                                       struct gpurdma_context *context,
                                       void *memory,
                                       size_t bytes,
                                       uint32_t access,
                                       struct gpurdma_region **region);

/**
 * Registers the memory of a contiguous, row-major tensor, without a copy. The region keeps that memory
 * alive.
 *
 * Posting a request on the region first launches any pending tensor work that conflicts with it, and waits
 * for that work. This call blocks while the memory is pinned.
 *
 * Errors: as for gpurdma_region_allocate() and gpurdma_tensor_eval(); SHAPE; WRONG_STATE for LOCAL_WRITE on
 * read-only memory.
 */
gpurdma_status gpurdma_region_from_tensor(struct gpurdma_domain *domain,
                                          struct gpurdma_tensor *tensor,
                                          uint32_t access,
                                          struct gpurdma_region **region);

/**
 * Registers one side of an exchange's buffer, in any state and without a copy.
 *
 * Posting a request on the region gives WRONG_STATE unless that side owns the exchange, and waits for
 * enqueued work on the buffer. Until you poll the request's completion, a move that conflicts with it gives
 * WRONG_STATE.
 *
 * Errors: as for gpurdma_region_allocate().
 */
gpurdma_status gpurdma_region_from_exchange(struct gpurdma_domain *domain,
                                            struct gpurdma_exchange *exchange,
                                            size_t buffer,
                                            gpurdma_side side,
                                            uint32_t access,
                                            struct gpurdma_region **region);

/**
 * Destroys the region, and blocks until no peer or request can access its memory, not even through a memory
 * window.
 *
 * Requests that still refer to it complete with an error. Errors: INVALID_HANDLE; NETWORK, after which the
 * card may still use the memory; TIMEOUT as for gpurdma_qp_destroy().
 */
gpurdma_status gpurdma_region_destroy(struct gpurdma_region *region);

/**
 * Describes the region. Never blocks. Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_region_query(struct gpurdma_region *region, struct gpurdma_region_info *info);

/**
 * Fills in a scatter/gather element for `bytes` of the region, starting at `offset`. Never blocks.
 *
 * Errors: INVALID_ARGUMENT if the range is outside the region; LIMIT if it exceeds the maximum message size.
 */
gpurdma_status gpurdma_region_sge(struct gpurdma_region *region,
                                  size_t offset,
                                  size_t bytes,
                                  struct gpurdma_sge *buffer);

/**
 * Waits until pending writes to the underlying tensor or exchange have finished. Call it before you let a
 * peer read the memory. Errors: TIMEOUT; WRONG_STATE if the exchange's other side owns it.
 */
gpurdma_status gpurdma_region_begin_read(struct gpurdma_region *region, int64_t timeout_ms);

/**
 * Waits until all pending work that uses the underlying tensor or exchange has finished with the old
 * contents. Call it before you let a peer write to the memory. Errors: as for gpurdma_region_begin_read().
 */
gpurdma_status gpurdma_region_begin_write(struct gpurdma_region *region, int64_t timeout_ms);

/**
 * Makes what a card has written to GPU memory visible to kernels that are launched from now on.
 *
 * Polling the completion of a receive or a read already does this. Call it only if you find out about a
 * peer's write in another way. Blocks briefly. Errors: DEVICE.
 */
gpurdma_status gpurdma_region_flush(struct gpurdma_region *region);

/**
 * Gets the region's descriptor, to send to a peer. Never blocks. Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_region_export(struct gpurdma_region *region, struct gpurdma_descriptor *descriptor);

/**
 * Decodes a peer's descriptor. Never blocks.
 *
 * Errors: FORMAT if it is corrupted or is not a descriptor; MISMATCH if it has a different version.
 */
gpurdma_status gpurdma_descriptor_parse(const struct gpurdma_descriptor *descriptor,
                                        struct gpurdma_remote_region *remote);

/**
 * Creates an unbound window, which the caller destroys. Blocks briefly.
 *
 * A window of type 1 works with all queue pairs of the domain, and you unbind it by binding 0 bytes. One of
 * type 2 works only with the queue pair that bound it, and you must invalidate it before you bind it again.
 *
 * Errors: UNSUPPORTED, INVALID_ARGUMENT, NETWORK.
 */
gpurdma_status gpurdma_mw_create(struct gpurdma_domain *domain,
                                 uint32_t window_type,
                                 struct gpurdma_mw **window);

/**
 * Destroys the window, which invalidates its key. Blocks briefly. Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_mw_destroy(struct gpurdma_mw *window);

/**
 * Binds the window, by posting a request to the send queue of `qp`. `descriptor` gets a new key, which is
 * valid once that request has completed.
 *
 * On a card, `qp` needs GPURDMA_WR_BIND among its `operations`. Never blocks.
 *
 * Errors: as for gpurdma_qp_post_send().
 */
gpurdma_status gpurdma_mw_bind(struct gpurdma_mw *window,
                               struct gpurdma_qp *qp,
                               const struct gpurdma_bind_request *request,
                               struct gpurdma_descriptor *descriptor);

/**
 * Creates a completion queue, which the caller destroys. `options` may be null. Blocks briefly.
 *
 * Errors: LIMIT, UNSUPPORTED, INVALID_ARGUMENT, OUT_OF_MEMORY, IO, NETWORK.
 */
gpurdma_status gpurdma_cq_create(struct gpurdma_nic *nic,
                                 const struct gpurdma_cq_options *options,
                                 struct gpurdma_cq **cq);

/**
 * Destroys the handle. Its queue pairs keep the queue alive. May block briefly. Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_cq_destroy(struct gpurdma_cq *cq);

/**
 * Describes the queue. Never blocks. Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_cq_query(struct gpurdma_cq *cq, struct gpurdma_cq_info *info);

/**
 * Changes the queue's depth, without losing completions. Blocks briefly.
 *
 * Errors: INVALID_ARGUMENT if its work queues need more entries; LIMIT, UNSUPPORTED, NETWORK.
 */
gpurdma_status gpurdma_cq_resize(struct gpurdma_cq *cq, uint32_t depth);

/**
 * Takes up to `capacity` completions, oldest first, and frees their requests' queue slots. Never blocks.
 *
 * A failed request does not make this call fail, so check each completion's `status`.
 *
 * Errors: NETWORK, DEVICE.
 */
gpurdma_status gpurdma_cq_poll(struct gpurdma_cq *cq,
                               size_t capacity,
                               struct gpurdma_completion *completions,
                               size_t *count);

/**
 * Like gpurdma_cq_poll(), but blocks until there is at least one completion. It spins for 0.1 ms, and then
 * sleeps.
 *
 * `count` may be null if `capacity` is 1. It uses the queue's file descriptor, so if you also wait on that
 * yourself, call gpurdma_cq_arm() again afterwards.
 *
 * Errors: TIMEOUT, NETWORK, DEVICE.
 */
gpurdma_status gpurdma_cq_wait(struct gpurdma_cq *cq,
                               int64_t timeout_ms,
                               size_t capacity,
                               struct gpurdma_completion *completions,
                               size_t *count);

/**
 * Gets a file descriptor for poll(). After gpurdma_cq_arm(), the next completion makes it readable. Do not
 * read or close it.
 *
 * Never blocks. Errors: INVALID_HANDLE, IO.
 */
gpurdma_status gpurdma_cq_fd(struct gpurdma_cq *cq, int *fd);

/**
 * Clears the queue's file descriptor, and arms it so that the next completion makes it readable. Never
 * blocks.
 *
 * It also becomes readable when a send queue that gave QUEUE_FULL has room again. To miss no completion, arm
 * the queue, poll until it is empty, and only then sleep. Wake-ups can be spurious.
 *
 * Errors: INVALID_ARGUMENT, NETWORK, IO.
 */
gpurdma_status gpurdma_cq_arm(struct gpurdma_cq *cq, uint32_t flags);

/**
 * Returns the meaning and the likely cause of a GPURDMA_WC_* status. The text is static. Never blocks or
 * fails.
 */
const char *gpurdma_completion_status_text(uint32_t status);

/**
 * Turns a failed completion into a status and a message. Never blocks.
 *
 * Errors: PEER_LOST if the peer does not answer; NETWORK for any other failure.
 */
gpurdma_status gpurdma_completion_check(const struct gpurdma_completion *completion);

/**
 * Creates a shared receive queue, which the caller destroys. `options` may be null. Blocks briefly.
 *
 * Errors: UNSUPPORTED, LIMIT, INVALID_ARGUMENT, OUT_OF_MEMORY, NETWORK.
 */
gpurdma_status gpurdma_srq_create(struct gpurdma_domain *domain,
                                  const struct gpurdma_srq_options *options,
                                  struct gpurdma_srq **srq);

/**
 * Destroys the handle. Its queue pairs keep the queue alive, with its receives. May block briefly.
 *
 * Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_srq_destroy(struct gpurdma_srq *srq);

/**
 * Describes the queue. Never blocks. Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_srq_query(struct gpurdma_srq *srq, struct gpurdma_srq_info *info);

/**
 * Asks for one GPURDMA_EVENT_SRQ_LIMIT, when fewer than `limit` receives are left. 0 cancels that.
 *
 * Blocks briefly. Errors: INVALID_ARGUMENT, NETWORK.
 */
gpurdma_status gpurdma_srq_set_limit(struct gpurdma_srq *srq, uint32_t limit);

/**
 * Creates a queue pair in RESET, which the caller destroys. Blocks briefly.
 *
 * `options` may be null, and for XRC_RECEIVE so may `cq`.
 *
 * Errors: LIMIT, also if a completion queue does not have enough entries; UNSUPPORTED, INVALID_ARGUMENT,
 * OUT_OF_MEMORY, NETWORK.
 */
gpurdma_status gpurdma_qp_create(struct gpurdma_domain *domain,
                                 struct gpurdma_cq *cq,
                                 const struct gpurdma_qp_options *options,
                                 struct gpurdma_qp **qp);

/**
 * Destroys the queue pair, and blocks until nothing can access the buffers of its requests.
 *
 * Unfinished requests may produce no completions. A receive that it has already taken from a shared receive
 * queue still completes.
 *
 * Errors: INVALID_HANDLE; TIMEOUT if an shm peer is stopped in the middle of a copy on GPU memory. The
 * handle is then destroyed, but the peer may still access that memory.
 */
gpurdma_status gpurdma_qp_destroy(struct gpurdma_qp *qp);

/**
 * Gets the queue pair's number, its current state and its actual sizes. Blocks briefly.
 * Errors: INVALID_ARGUMENT, NETWORK.
 */
gpurdma_status gpurdma_qp_query(struct gpurdma_qp *qp, struct gpurdma_qp_info *info);

/**
 * Reads at least the GPURDMA_ATTR_* attributes in `mask`. Blocks briefly. Errors: INVALID_ARGUMENT, NETWORK.
 */
gpurdma_status gpurdma_qp_query_attributes(struct gpurdma_qp *qp,
                                           uint32_t mask,
                                           struct gpurdma_qp_attributes *attributes);

/**
 * Sets the attributes that the struct's `mask` selects, following Linux's rules for state transitions.
 * Blocks while a route is resolved.
 *
 * If the call is rejected, `missing` and `forbidden` get the masks of the offending attributes. Otherwise
 * they get 0. Either may be null.
 *
 * A transition to ERR or RESET blocks and times out like gpurdma_qp_destroy(). You can repeat it after a
 * timeout.
 *
 * Errors: WRONG_STATE if there is no such transition; INVALID_ARGUMENT; TIMEOUT or NETWORK if there is no
 * route.
 */
gpurdma_status gpurdma_qp_modify(struct gpurdma_qp *qp,
                                 const struct gpurdma_qp_attributes *attributes,
                                 uint32_t *missing,
                                 uint32_t *forbidden);

/**
 * Like gpurdma_qp_modify(), but takes a `struct ibv_qp_attr` and its mask, such as those from
 * rdma_init_qp_attr.
 *
 * Errors: as for gpurdma_qp_modify().
 */
gpurdma_status gpurdma_qp_modify_raw(struct gpurdma_qp *qp,
                                     const void *ibv_qp_attr,
                                     uint32_t mask,
                                     uint32_t *missing,
                                     uint32_t *forbidden);

/**
 * Gets the masks of the GPURDMA_ATTR_* attributes that a state transition requires, and of those that it
 * also allows. Never blocks.
 *
 * Errors: WRONG_STATE if there is no such transition; INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_qp_transition(uint32_t qp_type,
                                     uint32_t from_state,
                                     uint32_t to_state,
                                     uint32_t *required,
                                     uint32_t *optional);

/**
 * Attaches a UD queue pair to the multicast group that has this route's `gid` and `lid`. Blocks briefly.
 *
 * Errors: UNSUPPORTED, INVALID_ARGUMENT, NETWORK.
 */
gpurdma_status gpurdma_qp_attach_multicast(struct gpurdma_qp *qp, const struct gpurdma_route *group);

/**
 * Undoes gpurdma_qp_attach_multicast(), as destroying the queue pair does. Errors: as for that call.
 */
gpurdma_status gpurdma_qp_detach_multicast(struct gpurdma_qp *qp, const struct gpurdma_route *group);

/**
 * Lets a raw packet queue pair receive the frames that are sent to the 6-byte address `mac`, until it is
 * destroyed.
 *
 * The queue pair must be in INIT or a later state. Blocks briefly. Errors: WRONG_STATE, UNSUPPORTED,
 * INVALID_ARGUMENT, NETWORK.
 */
gpurdma_status gpurdma_qp_attach_mac(struct gpurdma_qp *qp, const uint8_t *mac);

/**
 * Gets the queue pair's address, to send to a peer. Allowed in any state. Blocks briefly.
 * Errors: UNAVAILABLE if the port has no GID; NETWORK.
 */
gpurdma_status gpurdma_qp_export(struct gpurdma_qp *qp, struct gpurdma_address *address);

/**
 * Connects a queue pair to `peer`, taking it from RESET or INIT to RTS. The library chooses the port, GID
 * and MTU. The peer must make the same call. Blocks while the route is resolved.
 *
 * `peer` may be null for UD and raw packet queue pairs. On UD, it is the destination of requests that have
 * no `ah`.
 *
 * The attributes that the mask of `overrides` selects replace the library's choices. `overrides` may be
 * null. Of its route, only the service level, rate, flow label, hop limit and traffic class are used. By
 * default, an RC send retries for about 4 s if the peer has not connected yet, and indefinitely if the peer
 * has not posted a receive.
 *
 * Errors: FORMAT; MISMATCH if the peer has a different type, provider, link layer or version; those of
 * gpurdma_qp_modify().
 */
gpurdma_status gpurdma_qp_connect(struct gpurdma_qp *qp,
                                  const struct gpurdma_address *peer,
                                  const struct gpurdma_qp_attributes *overrides);

/**
 * Decodes a peer's address, for gpurdma_qp_modify(), gpurdma_ah_create() and datagrams. Blocks briefly.
 *
 * Errors: FORMAT; MISMATCH if it has a different provider, link layer or version.
 */
gpurdma_status gpurdma_address_parse(struct gpurdma_nic *nic,
                                     const struct gpurdma_address *address,
                                     struct gpurdma_address_info *info);

/**
 * Creates an address handle, which the caller destroys. Blocks while the route is resolved.
 *
 * Errors: INVALID_ARGUMENT; TIMEOUT or NETWORK if there is no route.
 */
gpurdma_status gpurdma_ah_create(struct gpurdma_domain *domain,
                                 const struct gpurdma_route *route,
                                 struct gpurdma_ah **ah);

/**
 * Creates an address handle for replying to a datagram, from its completion and the first GPURDMA_GRH_BYTES
 * of its receive buffer.
 *
 * `header` points to those bytes, and must be in host memory.
 *
 * Errors: as for gpurdma_ah_create().
 */
gpurdma_status gpurdma_ah_create_reply(struct gpurdma_domain *domain,
                                       const struct gpurdma_completion *completion,
                                       const void *header,
                                       struct gpurdma_ah **ah);

/**
 * Destroys the address handle. Poll the completions of its requests first: some cards read it until then.
 *
 * Blocks briefly. Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_ah_destroy(struct gpurdma_ah *ah);

/**
 * Gets the `struct ibv_ah *`, which is valid while the handle is. It is null on shm. Never blocks.
 * Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_ah_raw(struct gpurdma_ah *ah, void **raw);

/**
 * Connects an RC queue pair to the peer that listens at `host` and `port`, through the RDMA connection
 * manager. This takes it from RESET or INIT to RTS.
 *
 * The peer can be any program that uses librdmacm. Destroying or resetting the queue pair disconnects.
 * Blocks until the peer has accepted. A failure can leave the queue pair in RESET.
 *
 * Errors: TIMEOUT; NETWORK if nobody listens or there is no route; MISMATCH if the route goes through a
 * different card; UNSUPPORTED on shm; UNAVAILABLE without librdmacm; IO if the host is unknown; WRONG_STATE;
 * INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_qp_connect_ip(struct gpurdma_qp *qp,
                                     const char *host,
                                     uint32_t port,
                                     int64_t timeout_ms);

/**
 * Creates a listener, which the caller destroys. A null `host` means all IPv4 addresses, and port 0 means
 * any free port.
 *
 * Blocks briefly. Errors: UNSUPPORTED on shm; UNAVAILABLE without librdmacm; NETWORK; IO; INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_listener_create(struct gpurdma_nic *nic,
                                       const char *host,
                                       uint32_t port,
                                       struct gpurdma_listener **listener);

/**
 * Gets the port that the listener uses. Never blocks. Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_listener_port(struct gpurdma_listener *listener, uint32_t *port);

/**
 * Blocks until a peer connects, and then connects `qp` to it, which takes `qp` to RTS. It must be an RC
 * queue pair on the listener's device.
 *
 * Errors: as for gpurdma_qp_connect_ip().
 */
gpurdma_status gpurdma_listener_accept(struct gpurdma_listener *listener,
                                       struct gpurdma_qp *qp,
                                       int64_t timeout_ms);

/**
 * Stops listening. Accepted connections stay open. Blocks briefly. Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_listener_destroy(struct gpurdma_listener *listener);

/**
 * Posts `count` send requests in order, ringing the doorbell once. The queue pair must be in RTS, SQD, SQE
 * or ERR.
 *
 * `posted`, which may be null, gets the number of requests that were accepted, even if the call fails. Those
 * will complete, and the rest have no effect. Blocks only while enqueued work uses a tensor or an exchange
 * that a request refers to.
 *
 * Errors: QUEUE_FULL; INVALID_ARGUMENT, LIMIT or UNSUPPORTED if a request is invalid; WRONG_STATE or
 * INVALID_HANDLE if the queue pair cannot be used; NETWORK.
 */
gpurdma_status gpurdma_qp_post_send(struct gpurdma_qp *qp,
                                    const struct gpurdma_send_request *requests,
                                    size_t count,
                                    size_t *posted);

/**
 * Posts receive requests, in the same way as gpurdma_qp_post_send(). The queue pair can be in any state
 * except RESET. Errors: as for gpurdma_qp_post_send().
 */
gpurdma_status gpurdma_qp_post_receive(struct gpurdma_qp *qp,
                                       const struct gpurdma_receive_request *requests,
                                       size_t count,
                                       size_t *posted);

/**
 * Posts receive requests, in the same way as gpurdma_qp_post_send(). Errors: as for that call.
 */
gpurdma_status gpurdma_srq_post_receive(struct gpurdma_srq *srq,
                                        const struct gpurdma_receive_request *requests,
                                        size_t count,
                                        size_t *posted);

/**
 * Posts one signaled send of `bytes` of a region, from `offset`. Errors: as for gpurdma_qp_post_send().
 */
gpurdma_status gpurdma_qp_send(struct gpurdma_qp *qp,
                               uint64_t id,
                               struct gpurdma_region *region,
                               size_t offset,
                               size_t bytes);

/**
 * Posts one receive into `bytes` of a region, from `offset`. Errors: as for gpurdma_qp_post_send().
 */
gpurdma_status gpurdma_qp_receive(struct gpurdma_qp *qp,
                                  uint64_t id,
                                  struct gpurdma_region *region,
                                  size_t offset,
                                  size_t bytes);

/**
 * Gets another handle to the same tensor. The caller destroys that handle. Never blocks.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_tensor_retain(struct gpurdma_tensor *tensor, struct gpurdma_tensor **other);

/**
 * Destroys the handle, even if a scope owns it. Tensors that were computed from this one keep their values.
 *
 * Blocks only if this is the last tensor over memory that is imported, or exported through DLPack,
 * until the library has finished with that memory.
 *
 * Errors: INVALID_HANDLE; TIMEOUT, after which the handle is gone but you must keep that memory unchanged
 * until the context has synchronised. An import's `release` is then called when the work ends. TIMEOUT also
 * comes at once if it cannot wait, as when the work's stream is being captured.
 */
gpurdma_status gpurdma_tensor_destroy(struct gpurdma_tensor *tensor);

/**
 * Describes the tensor without evaluating it. Never blocks.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_tensor_query(struct gpurdma_tensor *tensor, struct gpurdma_tensor_info *info);

/**
 * Gives the tensor a name, which errors then use. The text is copied; null removes it. Never blocks.
 *
 * Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_tensor_set_name(struct gpurdma_scope *scope,
                                       struct gpurdma_tensor *tensor,
                                       const char *name);

/**
 * Enqueues the kernels that compute `tensors`, fused with pending gradients and deferred assignments.
 *
 * Reading a tensor does this automatically. Call it to compute several results together, or to compute a
 * long-lived result only once. Blocks only while kernels compile, and on the CPU to run kernels that take
 * a few milliseconds at most.
 *
 * If it fails, the calling thread's deferred assignments are dropped, and the message says how many. Other
 * threads' assignments either still run, or those threads get their own error.
 *
 * Errors: OUT_OF_MEMORY; UNAVAILABLE without NVRTC or cuBLAS; DEVICE; UNSUPPORTED; INVALID_HANDLE.
 */
gpurdma_status gpurdma_tensor_eval(struct gpurdma_scope *scope,
                                   struct gpurdma_tensor *const *tensors,
                                   size_t count);

/**
 * Describes what gpurdma_tensor_eval() would run: the kernels, the bytes that they move and, on a GPU, their
 * source.
 *
 * As with snprintf, `text` is truncated to fit `capacity`, and the optional `length` gets its full length.
 * Nothing is compiled or run. Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_tensor_explain(struct gpurdma_scope *scope,
                                      struct gpurdma_tensor *const *tensors,
                                      size_t count,
                                      size_t capacity,
                                      char *text,
                                      size_t *length);

/**
 * Blocks until the tensor is computed, and copies it to the host in row-major order.
 *
 * Errors: SHAPE if `bytes` is not the tensor's size; TIMEOUT; those of gpurdma_tensor_eval().
 */
gpurdma_status gpurdma_tensor_read(struct gpurdma_scope *scope,
                                   struct gpurdma_tensor *tensor,
                                   size_t bytes,
                                   void *data);

/**
 * Gets the value of a tensor that has one element. Blocks until it has been computed.
 *
 * Errors: LIMIT for an integer that a double cannot hold exactly; those of gpurdma_tensor_read().
 */
gpurdma_status gpurdma_tensor_item(struct gpurdma_scope *scope, struct gpurdma_tensor *tensor, double *value);

/**
 * Gets the value of an integer or bool tensor that has one element. Blocks until it has been computed.
 *
 * Errors: SHAPE for a float; those of gpurdma_tensor_read().
 */
gpurdma_status gpurdma_tensor_item_integer(struct gpurdma_scope *scope,
                                           struct gpurdma_tensor *tensor,
                                           int64_t *value);

/**
 * Formats the tensor as text, and blocks until it has been computed. If it has more than 1000 elements, only
 * the first and last few along each axis are shown.
 *
 * As with snprintf, `text` is truncated to fit `capacity`, and the optional `length` gets its full length.
 * Errors: as for gpurdma_tensor_read().
 */
gpurdma_status gpurdma_tensor_format(struct gpurdma_scope *scope,
                                     struct gpurdma_tensor *tensor,
                                     size_t capacity,
                                     char *text,
                                     size_t *length);

/**
 * Overwrites the tensor with row-major host data. Blocks while it copies, so you can reuse `data` as soon as
 * it returns.
 *
 * Errors: SHAPE if `bytes` is not the tensor's size; TIMEOUT; those of gpurdma_tensor_assign().
 */
gpurdma_status gpurdma_tensor_write(struct gpurdma_scope *scope,
                                    struct gpurdma_tensor *tensor,
                                    const void *data,
                                    size_t bytes);

/**
 * Overwrites `tensor` in place with `source`, which is broadcast and cast to fit. The tensor's address does
 * not change. Ops that were recorded earlier still see the old values, and all later calls see the new ones.
 *
 * Gradients do not flow through an assignment. A backward pass that would need them to fails, unless
 * `tensor` is a parameter.
 *
 * The write is deferred, so that an optimiser's many updates can be fused. It is launched by the context's
 * next evaluation, scope reset or synchronize, or when anything else in the library uses the memory. If the
 * memory was imported, exported or registered, the write starts immediately, and on the CPU the call waits
 * for it. Otherwise the call blocks only as gpurdma_tensor_eval() does.
 *
 * Errors: SHAPE; WRONG_STATE if `tensor` was computed from a tensor that requires a gradient, except in
 * no-grad mode; those of gpurdma_tensor_eval().
 */
gpurdma_status gpurdma_tensor_assign(struct gpurdma_scope *scope,
                                     struct gpurdma_tensor *tensor,
                                     struct gpurdma_tensor *source);

/**
 * Gets the address of the tensor's first element, so that your own code can read it. Use the strides from
 * gpurdma_tensor_query().
 *
 * Call it before each use, although the address stays the same for the tensor's lifetime. On a GPU, the
 * contents are ready for work that you enqueue next on the context's stream. On the CPU, the call blocks
 * until they are ready.
 *
 * Errors: TIMEOUT; WRONG_STATE; those of gpurdma_tensor_eval().
 */
gpurdma_status gpurdma_tensor_begin_read(struct gpurdma_scope *scope,
                                         struct gpurdma_tensor *tensor,
                                         const void **data);

/**
 * Like gpurdma_tensor_begin_read(), but also tells the library that you are about to write to the tensor.
 *
 * Call it before each write through a pointer, through DLPack or by a remote peer, so that ops that were
 * recorded earlier still see the old values. `data` may be null. Blocks as that call does.
 *
 * Errors: TIMEOUT; WRONG_STATE, also if the tensor was computed from one that requires a gradient, except in
 * no-grad mode; those of gpurdma_tensor_eval().
 */
gpurdma_status gpurdma_tensor_begin_write(struct gpurdma_scope *scope,
                                          struct gpurdma_tensor *tensor,
                                          void **data);

/**
 * Opens a safetensors file and checks its header. The caller destroys the archive. Blocks while it reads the
 * header.
 *
 * `path` may also be the index of a sharded checkpoint, such as model.safetensors.index.json, whose name
 * ends in ".json". The archive then has the tensors that the index names, and keeps each shard open.
 *
 * Errors: IO; FORMAT if it is truncated, malformed or another kind of file.
 */
gpurdma_status gpurdma_archive_open(const char *path, struct gpurdma_archive **archive);

/**
 * Closes the file. Tensors that were loaded from it stay valid. Never blocks.
 *
 * Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_archive_destroy(struct gpurdma_archive *archive);

/**
 * Gets the number of tensors in the file. Never blocks.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_archive_count(struct gpurdma_archive *archive, size_t *count);

/**
 * Gets the name of tensor number `index`, in sorted order.
 *
 * As with snprintf, `text` is truncated to fit `capacity`, and the optional `length` gets its full length.
 * Never blocks. Errors: INVALID_ARGUMENT, INVALID_HANDLE.
 */
gpurdma_status gpurdma_archive_name(struct gpurdma_archive *archive,
                                    size_t index,
                                    size_t capacity,
                                    char *text,
                                    size_t *length);

/**
 * Gets the value of `key` in the file's metadata. For a sharded checkpoint, the index's metadata takes
 * priority over the shards'.
 *
 * As with snprintf, `text` is truncated to fit `capacity`, and the optional `length` gets its full length.
 * Never blocks. Errors: INVALID_ARGUMENT if there is no such key; INVALID_HANDLE.
 */
gpurdma_status gpurdma_archive_metadata(struct gpurdma_archive *archive,
                                        const char *key,
                                        size_t capacity,
                                        char *text,
                                        size_t *length);

/**
 * Describes the tensor `name`. Never blocks.
 *
 * Errors: INVALID_ARGUMENT if there is no such tensor; LIMIT; INVALID_HANDLE.
 */
gpurdma_status gpurdma_archive_find(struct gpurdma_archive *archive,
                                    const char *name,
                                    struct gpurdma_archive_entry *entry);

/**
 * Reads `bytes` of the tensor `name`, from `offset` within it, into host memory. Blocks while it reads.
 *
 * This also works for element types that gpurdma does not support. Errors: SHAPE if the range extends past
 * the tensor's end; IO; INVALID_ARGUMENT if there is no such tensor; INVALID_HANDLE.
 */
gpurdma_status gpurdma_archive_read(struct gpurdma_archive *archive,
                                    const char *name,
                                    size_t offset,
                                    size_t bytes,
                                    void *data);

/**
 * Loads the tensor `name` from the file, and gives the result that name. Blocks while it reads.
 *
 * Errors: UNSUPPORTED for a type that gpurdma does not support; LIMIT; those of gpurdma_archive_read().
 */
struct gpurdma_tensor *gpurdma_op_load(struct gpurdma_scope *scope,
                                       struct gpurdma_archive *archive,
                                       const char *name);

/**
 * Writes the tensors, from any devices, to a safetensors file under `names`. `options` may be null.
 *
 * Blocks until the file is on disk. If it fails, any existing file at `path` is left intact.
 *
 * Errors: IO; INVALID_ARGUMENT for a name given twice; those of gpurdma_tensor_read().
 */
gpurdma_status gpurdma_archive_save(struct gpurdma_scope *scope,
                                    const char *path,
                                    const char *const *names,
                                    struct gpurdma_tensor *const *tensors,
                                    size_t count,
                                    const struct gpurdma_archive_save_options *options);

/**
 * Scaled dot-product attention: softmax(q @ k^T * scale + mask) @ v. Its memory use is linear in the
 * sequence lengths. `options` may be null.
 *
 * Each operand has the shape [batch, heads, length, size], and the first two axes may be omitted. Keys and
 * values may have a different length from the queries. They may also have fewer heads, for grouped-query
 * attention. A query with no visible key gives zeros. gpurdma_tensor_explain() tells you whether cuDNN runs
 * the op.
 *
 * On a GPU, the first use of each shape blocks while cuDNN builds its kernels.
 *
 * Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_attention(struct gpurdma_scope *scope,
                                            struct gpurdma_tensor *q,
                                            struct gpurdma_tensor *k,
                                            struct gpurdma_tensor *v,
                                            const struct gpurdma_attention_options *options);

/**
 * Makes a plain number to use as an operand. Like a Python float in PyTorch, it takes the float type of the
 * other operand. With integers, or on its own, it is f32. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_scalar(struct gpurdma_scope *scope, double value);

/**
 * Makes a plain integer to use as an operand. It takes the type of the other operand. With bools, or on its
 * own, it is i64. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_integer(struct gpurdma_scope *scope, int64_t value);

/**
 * Makes a tensor from a copy of the row-major `data`. Blocks while it copies, so you can reuse `data` as
 * soon as it returns. Errors: SHAPE, LIMIT.
 */
struct gpurdma_tensor *gpurdma_op_from_host(struct gpurdma_scope *scope,
                                            gpurdma_dtype dtype,
                                            const int64_t *shape,
                                            size_t rank,
                                            const void *data);

/**
 * Makes a tensor over your own memory on the scope's device, without a copy.
 *
 * `strides` are in elements, and may be negative. Null means row-major.
 *
 * The memory must stay valid until the library calls the optional `release`. It is not called if this call
 * fails. Without `release`, the memory must stay valid until you have destroyed the tensor and its views.
 * Any unevaluated tensor that still needs it then is either computed or given a copy.
 *
 * Call gpurdma_tensor_begin_write() before each of your own writes.
 *
 * Errors: SHAPE, LIMIT.
 */
struct gpurdma_tensor *gpurdma_op_from_memory(struct gpurdma_scope *scope,
                                              gpurdma_dtype dtype,
                                              const int64_t *shape,
                                              size_t rank,
                                              const int64_t *strides,
                                              void *data,
                                              gpurdma_release_callback release,
                                              void *user_data);

/**
 * Allocates an uninitialised tensor, for your own kernel to fill. Errors: SHAPE, LIMIT.
 */
struct gpurdma_tensor *gpurdma_op_empty(struct gpurdma_scope *scope,
                                        gpurdma_dtype dtype,
                                        const int64_t *shape,
                                        size_t rank);

/**
 * A tensor of zeros. It takes no memory until it is written or read. Errors: SHAPE, LIMIT.
 */
struct gpurdma_tensor *gpurdma_op_zeros(struct gpurdma_scope *scope,
                                        gpurdma_dtype dtype,
                                        const int64_t *shape,
                                        size_t rank);

/**
 * Zeros, in the shape and type of `model`. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_zeros_like(struct gpurdma_scope *scope, struct gpurdma_tensor *model);

/**
 * A tensor of ones. It takes no memory until it is written or read. Errors: SHAPE, LIMIT.
 */
struct gpurdma_tensor *gpurdma_op_ones(struct gpurdma_scope *scope,
                                       gpurdma_dtype dtype,
                                       const int64_t *shape,
                                       size_t rank);

/**
 * Ones, in the shape and type of `model`. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_ones_like(struct gpurdma_scope *scope, struct gpurdma_tensor *model);

/**
 * A tensor filled with `value`. It takes no memory until it is written or read. Errors: SHAPE, LIMIT.
 */
struct gpurdma_tensor *gpurdma_op_full(struct gpurdma_scope *scope,
                                       gpurdma_dtype dtype,
                                       const int64_t *shape,
                                       size_t rank,
                                       double value);

/**
 * A tensor filled with `value`, in the shape and type of `model`. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_full_like(struct gpurdma_scope *scope,
                                            struct gpurdma_tensor *model,
                                            double value);

/**
 * The sequence start, start + step and so on, up to but not including `stop`. Errors: LIMIT.
 */
struct gpurdma_tensor *gpurdma_op_arange(struct gpurdma_scope *scope,
                                         gpurdma_dtype dtype,
                                         double start,
                                         double stop,
                                         double step);

/**
 * Uniform random floats from `low` to `high`. The kernel is enqueued immediately. A seed gives the same
 * values on every device. Errors: SHAPE, LIMIT.
 */
struct gpurdma_tensor *gpurdma_op_uniform(struct gpurdma_scope *scope,
                                          gpurdma_dtype dtype,
                                          const int64_t *shape,
                                          size_t rank,
                                          double low,
                                          double high,
                                          uint64_t seed);

/**
 * Normally distributed random floats. The kernel is enqueued immediately. A seed gives the same values on
 * every device, up to rounding. Errors: SHAPE, LIMIT.
 */
struct gpurdma_tensor *gpurdma_op_normal(struct gpurdma_scope *scope,
                                         gpurdma_dtype dtype,
                                         const int64_t *shape,
                                         size_t rank,
                                         double mean,
                                         double deviation,
                                         uint64_t seed);

/**
 * Copies `a` to the scope's device. The copy is enqueued immediately, and gradients flow back to the
 * original device. When copying from the CPU to a GPU, it blocks until the CPU has computed `a`. Errors: as
 * for gpurdma_tensor_eval().
 */
struct gpurdma_tensor *gpurdma_op_to_device(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * Runs the forward callback of `custom` on the inputs now, and records its backward callback.
 *
 * The struct is copied. Blocks as the callback does. Errors: CALLBACK, or the first failure in the scope
 * that the callback was given.
 */
struct gpurdma_tensor *gpurdma_op_custom(struct gpurdma_scope *scope,
                                         const struct gpurdma_custom_op *custom,
                                         struct gpurdma_tensor *const *inputs,
                                         size_t count);

/**
 * Imports a DLPack 1.x tensor on the scope's device, without a copy.
 *
 * On success, the library calls its deleter when it has finished with it. On failure, you still own it. Its
 * contents must be ready on the context's stream, so pass that stream to the producer's `__dlpack__`. Call
 * gpurdma_tensor_begin_write() before each later write by the producer.
 *
 * Errors: UNSUPPORTED, SHAPE, LIMIT.
 */
struct gpurdma_tensor *gpurdma_op_from_dlpack(struct gpurdma_scope *scope,
                                              struct DLManagedTensorVersioned *managed);

/**
 * Exports the tensor as a DLPack 1.0 tensor, without a copy. The consumer calls its deleter.
 *
 * It blocks, and makes the contents ready, as gpurdma_tensor_begin_read() does. So a consumer on another
 * stream must first wait for the context's stream. Read-only imports, broadcast views and other memory that
 * the library would not write to get the read-only flag.
 *
 * Errors: as for gpurdma_tensor_begin_read().
 */
gpurdma_status gpurdma_tensor_to_dlpack(struct gpurdma_scope *scope,
                                        struct gpurdma_tensor *tensor,
                                        struct DLManagedTensorVersioned **managed);

/**
 * Like gpurdma_op_from_dlpack(), for the struct from before DLPack 1.0. Errors: as for that call.
 */
struct gpurdma_tensor *gpurdma_op_from_dlpack_legacy(struct gpurdma_scope *scope,
                                                     struct DLManagedTensor *managed);

/**
 * Like gpurdma_tensor_to_dlpack(), with the struct from before DLPack 1.0. It blocks as that call does.
 *
 * Errors: WRONG_STATE for a read-only tensor, because this struct has no read-only flag; those of that call.
 */
gpurdma_status gpurdma_tensor_to_dlpack_legacy(struct gpurdma_scope *scope,
                                               struct gpurdma_tensor *tensor,
                                               struct DLManagedTensor **managed);

/**
 * a + b, with broadcasting. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_add(struct gpurdma_scope *scope,
                                      struct gpurdma_tensor *a,
                                      struct gpurdma_tensor *b);

/**
 * a - b, with broadcasting. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_sub(struct gpurdma_scope *scope,
                                      struct gpurdma_tensor *a,
                                      struct gpurdma_tensor *b);

/**
 * a * b, with broadcasting. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_mul(struct gpurdma_scope *scope,
                                      struct gpurdma_tensor *a,
                                      struct gpurdma_tensor *b);

/**
 * a / b, as floats, with broadcasting. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_div(struct gpurdma_scope *scope,
                                      struct gpurdma_tensor *a,
                                      struct gpurdma_tensor *b);

/**
 * a to the power b, with broadcasting. Integers give an integer. With a negative b, that is truncated
 * towards zero.
 *
 * Errors: SHAPE; INVALID_ARGUMENT for integers if b is a negative gpurdma_op_integer().
 */
struct gpurdma_tensor *gpurdma_op_pow(struct gpurdma_scope *scope,
                                      struct gpurdma_tensor *a,
                                      struct gpurdma_tensor *b);

/**
 * a - b * floor(a / b), which has the sign of b, with broadcasting. For integers it is 0 where b is 0.
 *
 * Errors: SHAPE, also for bools; INVALID_ARGUMENT for integers if b is a gpurdma_op_integer() of 0.
 */
struct gpurdma_tensor *gpurdma_op_remainder(struct gpurdma_scope *scope,
                                            struct gpurdma_tensor *a,
                                            struct gpurdma_tensor *b);

/**
 * The larger of a and b, or NaN if either is, with broadcasting. Errors: SHAPE; INVALID_ARGUMENT for a plain
 * integer above the result type's range.
 */
struct gpurdma_tensor *gpurdma_op_maximum(struct gpurdma_scope *scope,
                                          struct gpurdma_tensor *a,
                                          struct gpurdma_tensor *b);

/**
 * The smaller of a and b, or NaN if either is, with broadcasting. Errors: SHAPE; INVALID_ARGUMENT for a
 * plain integer below the result type's range.
 */
struct gpurdma_tensor *gpurdma_op_minimum(struct gpurdma_scope *scope,
                                          struct gpurdma_tensor *a,
                                          struct gpurdma_tensor *b);

/**
 * a == b, as bool, with broadcasting. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_equal(struct gpurdma_scope *scope,
                                        struct gpurdma_tensor *a,
                                        struct gpurdma_tensor *b);

/**
 * a != b, as bool, with broadcasting. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_not_equal(struct gpurdma_scope *scope,
                                            struct gpurdma_tensor *a,
                                            struct gpurdma_tensor *b);

/**
 * a < b, as bool, with broadcasting. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_less(struct gpurdma_scope *scope,
                                       struct gpurdma_tensor *a,
                                       struct gpurdma_tensor *b);

/**
 * a <= b, as bool, with broadcasting. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_less_equal(struct gpurdma_scope *scope,
                                             struct gpurdma_tensor *a,
                                             struct gpurdma_tensor *b);

/**
 * a > b, as bool, with broadcasting. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_greater(struct gpurdma_scope *scope,
                                          struct gpurdma_tensor *a,
                                          struct gpurdma_tensor *b);

/**
 * a >= b, as bool, with broadcasting. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_greater_equal(struct gpurdma_scope *scope,
                                                struct gpurdma_tensor *a,
                                                struct gpurdma_tensor *b);

/**
 * Whether neither a nor b is zero, as bool, with broadcasting. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_logical_and(struct gpurdma_scope *scope,
                                              struct gpurdma_tensor *a,
                                              struct gpurdma_tensor *b);

/**
 * Whether a or b is not zero, as bool, with broadcasting. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_logical_or(struct gpurdma_scope *scope,
                                             struct gpurdma_tensor *a,
                                             struct gpurdma_tensor *b);

/**
 * Whether exactly one of a and b is zero, as bool, with broadcasting. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_logical_xor(struct gpurdma_scope *scope,
                                              struct gpurdma_tensor *a,
                                              struct gpurdma_tensor *b);

/**
 * Whether a is zero, as bool. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_logical_not(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * Whether a is NaN, as bool. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_isnan(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * Whether a is neither infinite nor NaN, as bool. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_isfinite(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * a where `condition` is not zero, and else b, with broadcasting. Errors: SHAPE; INVALID_ARGUMENT for a
 * plain integer outside the result type's range.
 */
struct gpurdma_tensor *gpurdma_op_where(struct gpurdma_scope *scope,
                                        struct gpurdma_tensor *condition,
                                        struct gpurdma_tensor *a,
                                        struct gpurdma_tensor *b);

/**
 * Clamps a to the range from `low` to `high`, with broadcasting. One of the bounds may be null.
 * Errors: SHAPE; INVALID_ARGUMENT if the bounds are plain integers that leave no value of the result's type.
 */
struct gpurdma_tensor *gpurdma_op_clamp(struct gpurdma_scope *scope,
                                        struct gpurdma_tensor *a,
                                        struct gpurdma_tensor *low,
                                        struct gpurdma_tensor *high);

/**
 * -a. Errors: SHAPE for a bool.
 */
struct gpurdma_tensor *gpurdma_op_neg(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * |a|. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_abs(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * -1, 0 or 1, by the sign of a; 0 for a NaN. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_sign(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * a, rounded down, in its own type. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_floor(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * a, rounded up, in its own type. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_ceil(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * a, rounded to the nearest integer with ties to even, in its own type. Errors: only those that any op can
 * give.
 */
struct gpurdma_tensor *gpurdma_op_round(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * a, or 0 where that is negative. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_relu(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * Converts a to another type. Conversions to a float type round to nearest. A float that is converted to an
 * integer is truncated towards zero and saturated to i64, and then wraps to a narrower type. NaN gives 0.
 * Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_cast(struct gpurdma_scope *scope,
                                       struct gpurdma_tensor *a,
                                       gpurdma_dtype dtype);

/**
 * A contiguous copy of a's current value, which later writes to a do not affect. Gradients flow through it.
 * Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_copy(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * Makes a row-major tensor over the start of one side of an exchange's buffer, without a copy. Allowed in
 * any state.
 *
 * The scope must be on the CPU for the host side, and on the exchange's device for the device side. The
 * tensor always shows the buffer's current contents, and using it gives WRONG_STATE unless its side owns the
 * exchange. Tensors that were computed from it keep their values through later moves and loans. It keeps the
 * buffer's memory alive, unless that is adopted.
 *
 * Errors: SHAPE if the buffer is too small; LIMIT.
 */
struct gpurdma_tensor *gpurdma_op_from_exchange(struct gpurdma_scope *scope,
                                                struct gpurdma_exchange *exchange,
                                                size_t buffer,
                                                gpurdma_side side,
                                                gpurdma_dtype dtype,
                                                const int64_t *shape,
                                                size_t rank);

/**
 * e to the power a. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_exp(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * exp(a) - 1, accurate even for a small a. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_expm1(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * The natural logarithm. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_log(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * log(1 + a), accurate even for a small a. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_log1p(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * The square root. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_sqrt(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * 1 / sqrt(a). Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_rsqrt(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * The sine, of radians. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_sin(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * The cosine, of radians. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_cos(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * The tangent, of radians. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_tan(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * The angle of the point with x = b and y = a, from -pi to pi, with broadcasting. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_atan2(struct gpurdma_scope *scope,
                                        struct gpurdma_tensor *a,
                                        struct gpurdma_tensor *b);

/**
 * The hyperbolic tangent. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_tanh(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * 1 / (1 + exp(-a)). Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_sigmoid(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * log(1 + exp(a)), which does not overflow. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_softplus(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * a * sigmoid(a). Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_silu(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * The error function. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_erf(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * 1 - erf(a), accurate even for a large a. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_erfc(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * The exact GELU: a * (1 + erf(a / sqrt(2))) / 2. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_gelu(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * a * (1 + tanh(sqrt(2 / pi) * (a + 0.044715 * a^3))) / 2, which approximates gelu.
 *
 * Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_gelu_tanh(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * Turns gradient recording on or off for the calling thread. It is on by default.
 *
 * While it is off (no-grad mode), backward cannot reach through the ops that this thread records in the
 * context's scopes. The optional `previous` gets the earlier setting. Never blocks.
 *
 * Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_context_set_grad_enabled(struct gpurdma_context *context,
                                                bool enabled,
                                                bool *previous);

/**
 * Sets whether backward passes accumulate a gradient for this tensor. On an intermediate result, true keeps
 * its gradient, like PyTorch's retain_grad.
 *
 * Never blocks. Errors: SHAPE unless it is a float; WRONG_STATE for false on an intermediate result, and
 * for true on a buffer that was filled piece by piece with values that have a history, or on a result
 * computed from one (pass gpurdma_op_detach() of it instead); INVALID_HANDLE.
 */
gpurdma_status gpurdma_tensor_set_requires_grad(struct gpurdma_scope *scope,
                                                struct gpurdma_tensor *tensor,
                                                bool required);

/**
 * Makes a trainable copy of a. The copy has its own memory and requires a gradient, and no gradient flows
 * back to a. It is enqueued immediately. Errors: SHAPE unless it is a float; those of gpurdma_tensor_eval().
 */
struct gpurdma_tensor *gpurdma_op_parameter(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * A view of a through which no gradient flows. Errors: only those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_detach(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * The gradient that a has accumulated, which is initially zeros. Writing to the result changes a's gradient,
 * but a later backward pass does not change the result. Errors: WRONG_STATE unless a requires a gradient. An
 * intermediate result needs gpurdma_tensor_set_requires_grad() first.
 */
struct gpurdma_tensor *gpurdma_op_grad(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * Resets the tensor's gradient to zeros, without launching a kernel. Blocks only if the old gradient is
 * exported through DLPack, as gpurdma_tensor_destroy() does.
 *
 * Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_tensor_zero_grad(struct gpurdma_scope *scope, struct gpurdma_tensor *tensor);

/**
 * Computes the gradients of `output`, and adds them to those of all tensors that it depends on and that
 * require one.
 *
 * `upstream` is the gradient of `output`, and has its shape. Null means all ones. `flags` may be
 * GPURDMA_GRAD_KEEP_GRAPH. The gradients are only recorded here. They run at the next evaluation, fused with
 * the forward pass. Blocks only in custom ops and collectives, and as gpurdma_tensor_eval() does.
 *
 * Errors: WRONG_STATE if `output` does not depend on any tensor that requires a gradient, or an earlier pass
 * has freed the graph; SHAPE; CALLBACK; those of gpurdma_tensor_eval().
 */
gpurdma_status gpurdma_tensor_backward(struct gpurdma_scope *scope,
                                       struct gpurdma_tensor *output,
                                       struct gpurdma_tensor *upstream,
                                       uint32_t flags);

/**
 * Outputs the gradients of `output` with respect to `inputs`, as `count` new tensors that the scope owns.
 * The inputs' accumulated gradients do not change.
 *
 * An input that the output does not depend on gets zeros. `upstream` may be null, and `flags` are
 * GPURDMA_GRAD_*. Otherwise it works and blocks like gpurdma_tensor_backward().
 *
 * Errors: as for that call; UNSUPPORTED for GPURDMA_GRAD_DIFFERENTIABLE through a custom op.
 */
gpurdma_status gpurdma_tensor_differentiate(struct gpurdma_scope *scope,
                                            struct gpurdma_tensor *output,
                                            struct gpurdma_tensor *upstream,
                                            struct gpurdma_tensor *const *inputs,
                                            size_t count,
                                            uint32_t flags,
                                            struct gpurdma_tensor **gradients);

/**
 * Returns the same value, marked as an activation checkpoint. Backward keeps this value, and recomputes the
 * values between it and the previous checkpoint, except those that have already been evaluated.
 *
 * Mark the input of the first layer and the output of every layer. The gradients do not change. Errors: only
 * those that any op can give.
 */
struct gpurdma_tensor *gpurdma_op_checkpoint(struct gpurdma_scope *scope, struct gpurdma_tensor *a);

/**
 * Selects the slices `indices` along `axis` of a. In the result's shape, the axes of `indices` replace that
 * axis. Negative indices count from the end.
 *
 * Indices must have an integer type, and can be on any device. In host memory they are checked immediately,
 * and the call blocks until they have been computed. On a GPU they are checked there, and the call does not
 * wait. An out-of-range index then accesses no memory, and gives SHAPE when you read a result that depends
 * on it or call gpurdma_context_synchronize().
 *
 * Errors: SHAPE; LIMIT; those of gpurdma_tensor_eval().
 */
struct gpurdma_tensor *gpurdma_op_index_select(struct gpurdma_scope *scope,
                                               struct gpurdma_tensor *a,
                                               int64_t axis,
                                               struct gpurdma_tensor *indices);

/**
 * Looks up the rows `indices` of the matrix `table`. The result has the shape of `indices`, plus a last axis
 * for the row.
 *
 * Indices count from 0, and are checked as by gpurdma_op_index_select(). Errors: as for that call.
 */
struct gpurdma_tensor *gpurdma_op_embedding(struct gpurdma_scope *scope,
                                            struct gpurdma_tensor *table,
                                            struct gpurdma_tensor *indices);

/**
 * Gathers elements along `axis`, like PyTorch's gather. For a matrix and axis 0,
 * `result[i][j] = a[indices[i][j]][j]`.
 *
 * `indices` must have a's rank, and be no larger than a on the other axes. The result has its shape. Indices
 * count from 0, and are checked as by gpurdma_op_index_select().
 *
 * Errors: as for that call.
 */
struct gpurdma_tensor *gpurdma_op_gather(struct gpurdma_scope *scope,
                                         struct gpurdma_tensor *a,
                                         int64_t axis,
                                         struct gpurdma_tensor *indices);

/**
 * A copy of a, with `values` written to the positions that gpurdma_op_gather() would read.
 *
 * `values` must either have rank 0 or be at least as large as `indices` on every axis. It is cast to a's
 * type. If several values go to the same position, the last along `axis` wins.
 *
 * Errors: as for gpurdma_op_gather().
 */
struct gpurdma_tensor *gpurdma_op_scatter(struct gpurdma_scope *scope,
                                          struct gpurdma_tensor *a,
                                          int64_t axis,
                                          struct gpurdma_tensor *indices,
                                          struct gpurdma_tensor *values);

/**
 * Like gpurdma_op_scatter(), but adds all values to the elements of a. They are added in a fixed order, so
 * the result is deterministic. Errors: as for gpurdma_op_gather().
 */
struct gpurdma_tensor *gpurdma_op_scatter_add(struct gpurdma_scope *scope,
                                              struct gpurdma_tensor *a,
                                              int64_t axis,
                                              struct gpurdma_tensor *indices,
                                              struct gpurdma_tensor *values);

/**
 * A copy of a with slice i of `values` along `axis` added to slice `indices[i]`.
 *
 * `indices` is a vector, as for gpurdma_op_embedding(). Along `axis`, `values` has one slice for each index.
 * It has a's sizes on the other axes, and is cast to a's type. Errors: as for gpurdma_op_index_select().
 */
struct gpurdma_tensor *gpurdma_op_index_add(struct gpurdma_scope *scope,
                                            struct gpurdma_tensor *a,
                                            int64_t axis,
                                            struct gpurdma_tensor *indices,
                                            struct gpurdma_tensor *values);

/**
 * One-hot encodes `indices` as i64, along a new last axis of size `classes`.
 *
 * Indices count from 0, and are checked as by gpurdma_op_index_select(). Errors: as for that call.
 */
struct gpurdma_tensor *gpurdma_op_one_hot(struct gpurdma_scope *scope,
                                          struct gpurdma_tensor *indices,
                                          int64_t classes);

/**
 * Zeros each element with this `probability`, and divides the others by 1 - probability.
 *
 * The mask depends only on the seed and each element's position, is the same on every device, and takes no
 * memory. Use a different seed for each call and each step. Changing the seed does not recompile anything.
 * Errors: SHAPE unless a is of a float type.
 */
struct gpurdma_tensor *gpurdma_op_dropout(struct gpurdma_scope *scope,
                                          struct gpurdma_tensor *a,
                                          double probability,
                                          uint64_t seed);

/**
 * (a - mean) / sqrt(variance + epsilon) * scale + bias, with the statistics over a's last `axis_count` axes.
 *
 * `scale` and `bias` have the shape of those axes, or are null. The result has a's float type, and half
 * types are computed in f32. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_layer_norm(struct gpurdma_scope *scope,
                                             struct gpurdma_tensor *a,
                                             size_t axis_count,
                                             struct gpurdma_tensor *scale,
                                             struct gpurdma_tensor *bias,
                                             double epsilon);

/**
 * a / sqrt(mean(a * a) + epsilon) * scale, and otherwise as gpurdma_op_layer_norm(). `scale` may be null.
 *
 * Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_rms_norm(struct gpurdma_scope *scope,
                                           struct gpurdma_tensor *a,
                                           size_t axis_count,
                                           struct gpurdma_tensor *scale,
                                           double epsilon);

/**
 * Normalises each channel over all other axes, like PyTorch's batch_norm. `axis` is the channel axis.
 *
 * `scale`, `bias`, `running_mean` and `running_variance` each have one element for each channel, or are
 * null. If `training` is true, it uses the batch's statistics, and updates the running ones to `(1 -
 * momentum) * running + momentum * batch`, with the unbiased variance. Otherwise it uses the running
 * statistics, which are then required.
 *
 * Errors: SHAPE; those of gpurdma_tensor_assign().
 */
struct gpurdma_tensor *gpurdma_op_batch_norm(struct gpurdma_scope *scope,
                                             struct gpurdma_tensor *a,
                                             int64_t axis,
                                             struct gpurdma_tensor *scale,
                                             struct gpurdma_tensor *bias,
                                             struct gpurdma_tensor *running_mean,
                                             struct gpurdma_tensor *running_variance,
                                             bool training,
                                             double momentum,
                                             double epsilon);

/**
 * The cross-entropy loss: for each target, the negative log_softmax of its class. `axis` is the class axis
 * of `logits`.
 *
 * `targets` has the shape of `logits` without that axis. A target that equals `ignored` has no loss and no
 * gradient. The others are checked as by gpurdma_op_embedding(). If `averages` is true, the result is the
 * mean over the targets that are not ignored.
 *
 * The result has the logits' type. For a more accurate loss, cast f16 or bf16 logits to f32 first. That cast
 * takes no memory.
 *
 * Errors: as for gpurdma_op_index_select().
 */
struct gpurdma_tensor *gpurdma_op_cross_entropy(struct gpurdma_scope *scope,
                                                struct gpurdma_tensor *logits,
                                                int64_t axis,
                                                struct gpurdma_tensor *targets,
                                                int64_t ignored,
                                                bool averages);

/**
 * The running sums along `axis`. Half types accumulate in f32, and integers and bools give i64.
 * Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_cumsum(struct gpurdma_scope *scope, struct gpurdma_tensor *a, int64_t axis);

/**
 * Sorts the elements along `axis`. The sort is stable, and NaN counts as the largest. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_sort(struct gpurdma_scope *scope,
                                       struct gpurdma_tensor *a,
                                       int64_t axis,
                                       bool descending);

/**
 * The i64 indices that sort a along `axis`, in the order of gpurdma_op_sort(). Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_argsort(struct gpurdma_scope *scope,
                                          struct gpurdma_tensor *a,
                                          int64_t axis,
                                          bool descending);

/**
 * The `k` largest or smallest elements along `axis` and their i64 positions, as tensors that the scope owns.
 *
 * They are the first `k` results of gpurdma_op_sort() and gpurdma_op_argsort(). Never blocks.
 *
 * Errors: SHAPE, and those that any op can give.
 */
gpurdma_status gpurdma_tensor_topk(struct gpurdma_scope *scope,
                                   struct gpurdma_tensor *a,
                                   int64_t axis,
                                   int64_t k,
                                   bool largest,
                                   struct gpurdma_tensor **values,
                                   struct gpurdma_tensor **positions);

/**
 * The tensors joined along `axis`. Errors: SHAPE, LIMIT.
 */
struct gpurdma_tensor *gpurdma_op_concat(struct gpurdma_scope *scope,
                                         struct gpurdma_tensor *const *parts,
                                         size_t count,
                                         int64_t axis);

/**
 * Tensors of one shape, joined along a new axis at position `axis`. Errors: SHAPE, LIMIT.
 */
struct gpurdma_tensor *gpurdma_op_stack(struct gpurdma_scope *scope,
                                        struct gpurdma_tensor *const *parts,
                                        size_t count,
                                        int64_t axis);

/**
 * Splits a along `axis` into `count` views that the scope owns. Their `sizes` must add up to the size of the
 * axis.
 *
 * Never blocks. Errors: SHAPE, and those that any op can give.
 */
gpurdma_status gpurdma_tensor_split(struct gpurdma_scope *scope,
                                    struct gpurdma_tensor *a,
                                    int64_t axis,
                                    const int64_t *sizes,
                                    size_t count,
                                    struct gpurdma_tensor **parts);

/**
 * A copy of a with `values` in place of the slice that gpurdma_op_slice() would give.
 *
 * `values` is broadcast and cast. Unlike an assignment, this passes gradients on to both a and `values`.
 * Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_slice_update(struct gpurdma_scope *scope,
                                               struct gpurdma_tensor *a,
                                               int64_t axis,
                                               int64_t start,
                                               int64_t stop,
                                               int64_t step,
                                               struct gpurdma_tensor *values);

/**
 * Pads a copy of a. `value` is the fill value for GPURDMA_PAD_CONSTANT.
 *
 * As in PyTorch, the `count` widths are pairs of (before, after), starting with the last axis and going
 * backwards. A negative width crops.
 *
 * Errors: SHAPE, LIMIT.
 */
struct gpurdma_tensor *gpurdma_op_pad(struct gpurdma_scope *scope,
                                      struct gpurdma_tensor *a,
                                      const int64_t *widths,
                                      size_t count,
                                      gpurdma_pad_mode mode,
                                      double value);

/**
 * A copy of a in reverse order along `axes`, or along all axes if the list is empty. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_flip(struct gpurdma_scope *scope,
                                       struct gpurdma_tensor *a,
                                       const int64_t *axes,
                                       size_t axis_count);

/**
 * A copy of a with each element `shift` positions further along `axis`, wrapping around. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_roll(struct gpurdma_scope *scope,
                                       struct gpurdma_tensor *a,
                                       int64_t axis,
                                       int64_t shift);

/**
 * The lower triangle of each matrix in a's last two axes: elements above the diagonal become zero.
 * `diagonal` is 0 for the main diagonal, and positive for those above it. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_tril(struct gpurdma_scope *scope,
                                       struct gpurdma_tensor *a,
                                       int64_t diagonal);

/**
 * As gpurdma_op_tril(), but with zeros below the diagonal. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_triu(struct gpurdma_scope *scope,
                                       struct gpurdma_tensor *a,
                                       int64_t diagonal);

/**
 * The sum over `axes`, or over all axes if the list is empty. Negative axes count from the end. If
 * `keep_axes` is true, the reduced axes stay, with size 1. Half types accumulate in f32, and integers and
 * bools in i64. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_sum(struct gpurdma_scope *scope,
                                      struct gpurdma_tensor *a,
                                      const int64_t *axes,
                                      size_t axis_count,
                                      bool keep_axes);

/**
 * The mean, over axes as for gpurdma_op_sum(). Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_mean(struct gpurdma_scope *scope,
                                       struct gpurdma_tensor *a,
                                       const int64_t *axes,
                                       size_t axis_count,
                                       bool keep_axes);

/**
 * The maximum, over axes as for gpurdma_op_sum(). NaN propagates, and tied elements share the gradient.
 * Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_max(struct gpurdma_scope *scope,
                                      struct gpurdma_tensor *a,
                                      const int64_t *axes,
                                      size_t axis_count,
                                      bool keep_axes);

/**
 * The minimum, over axes as for gpurdma_op_sum(). NaN propagates, and tied elements share the gradient.
 * Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_min(struct gpurdma_scope *scope,
                                      struct gpurdma_tensor *a,
                                      const int64_t *axes,
                                      size_t axis_count,
                                      bool keep_axes);

/**
 * log(sum(exp(a))) without overflow, over axes as for gpurdma_op_sum(). Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_logsumexp(struct gpurdma_scope *scope,
                                            struct gpurdma_tensor *a,
                                            const int64_t *axes,
                                            size_t axis_count,
                                            bool keep_axes);

/**
 * The product, over axes as for gpurdma_op_sum(). Integers and bools give i64. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_prod(struct gpurdma_scope *scope,
                                       struct gpurdma_tensor *a,
                                       const int64_t *axes,
                                       size_t axis_count,
                                       bool keep_axes);

/**
 * The variance, over axes as for gpurdma_op_sum(). The sum of squares is divided by the number of elements
 * minus `correction`, which is 1 for a sample and 0 for a whole population. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_var(struct gpurdma_scope *scope,
                                      struct gpurdma_tensor *a,
                                      const int64_t *axes,
                                      size_t axis_count,
                                      bool keep_axes,
                                      double correction);

/**
 * Whether any element is not zero, as a bool, over axes as for gpurdma_op_sum(). Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_any(struct gpurdma_scope *scope,
                                      struct gpurdma_tensor *a,
                                      const int64_t *axes,
                                      size_t axis_count,
                                      bool keep_axes);

/**
 * Whether no element is zero, as a bool, over axes as for gpurdma_op_sum(). Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_all(struct gpurdma_scope *scope,
                                      struct gpurdma_tensor *a,
                                      const int64_t *axes,
                                      size_t axis_count,
                                      bool keep_axes);

/**
 * exp(a), scaled to sum to 1 along `axis`. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_softmax(struct gpurdma_scope *scope,
                                          struct gpurdma_tensor *a,
                                          int64_t axis);

/**
 * The logarithm of gpurdma_op_softmax(), computed without underflow. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_log_softmax(struct gpurdma_scope *scope,
                                              struct gpurdma_tensor *a,
                                              int64_t axis);

/**
 * The i64 index of the first maximum along `axis`, or of the first NaN if there is one. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_argmax(struct gpurdma_scope *scope,
                                         struct gpurdma_tensor *a,
                                         int64_t axis,
                                         bool keep_axis);

/**
 * The i64 index of the first minimum along `axis`, or of the first NaN if there is one. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_argmin(struct gpurdma_scope *scope,
                                         struct gpurdma_tensor *a,
                                         int64_t axis,
                                         bool keep_axis);

/**
 * Undoes a broadcast: sums a down to `shape`, which must broadcast to a's. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_sum_to_shape(struct gpurdma_scope *scope,
                                               struct gpurdma_tensor *a,
                                               const int64_t *shape,
                                               size_t rank);

/**
 * Creates a scope, which the caller destroys. Its tensors are on the context's device. Never blocks.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_scope_create(struct gpurdma_context *context, struct gpurdma_scope **scope);

/**
 * Creates a scope that does not own tensors or remember errors. The caller destroys it. Never blocks.
 *
 * It is for bindings to languages with destructors and exceptions: each tensor that a call makes with it is
 * the caller's to destroy, and each call reports only its own failure.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_scope_create_unmanaged(struct gpurdma_context *context, struct gpurdma_scope **scope);

/**
 * Destroys the scope and its tensors. It does not report the scope's failure.
 *
 * Blocks only if this releases imported or exported memory that pending work still uses.
 *
 * Errors: as for gpurdma_tensor_destroy().
 */
gpurdma_status gpurdma_scope_destroy(struct gpurdma_scope *scope);

/**
 * Returns the first error since the last reset, or GPURDMA_OK. gpurdma_last_error() then gives that error's
 * message again. Never blocks.
 *
 * Errors: that failure, or INVALID_HANDLE.
 */
gpurdma_status gpurdma_scope_status(struct gpurdma_scope *scope);

/**
 * Makes the scope fail with CALLBACK and `message`, so that a custom op's callback can say what went wrong.
 *
 * Never blocks. Errors: always CALLBACK, or the scope's earlier failure; INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_scope_fail(struct gpurdma_scope *scope, const char *message);

/**
 * Ends a step: destroys the scope's tensors, then enqueues pending gradients and deferred assignments.
 *
 * It returns and clears the first error since the last reset, so one check covers the whole step. Blocks
 * only as gpurdma_tensor_destroy() and gpurdma_tensor_eval() do. Errors: that error, or those of these two calls.
 */
gpurdma_status gpurdma_scope_reset(struct gpurdma_scope *scope);

/**
 * Takes `tensor` out of the scope. The handle stays the same, and is now the caller's to destroy.
 *
 * Never blocks. Errors: the scope's failure; INVALID_ARGUMENT if the scope does not own it; INVALID_HANDLE.
 */
gpurdma_status gpurdma_scope_keep(struct gpurdma_scope *scope, struct gpurdma_tensor *tensor);

/**
 * A convolution over 1 to 3 spatial axes, like PyTorch's conv1d, conv2d, conv3d and their transposed forms.
 *
 * a is [batch, channels, spatial...], of a float type. `weight` is [output channels, channels / groups,
 * kernel size...], even with GPURDMA_SPATIAL_CHANNELS_LAST. `bias` is [output channels] or null, and
 * `options` may be null. Errors: SHAPE, LIMIT.
 */
struct gpurdma_tensor *gpurdma_op_convolution(struct gpurdma_scope *scope,
                                              struct gpurdma_tensor *a,
                                              struct gpurdma_tensor *weight,
                                              struct gpurdma_tensor *bias,
                                              const struct gpurdma_convolution_options *options);

/**
 * Max pooling: the largest element of each window. `window` gives the window's size along each of 1 to 3
 * spatial axes.
 *
 * a has the same layout as in gpurdma_op_convolution(), and `options` may be null. If several elements tie,
 * the first gets the gradient. Errors: SHAPE, LIMIT.
 */
struct gpurdma_tensor *gpurdma_op_max_pool(struct gpurdma_scope *scope,
                                           struct gpurdma_tensor *a,
                                           const int64_t *window,
                                           size_t axis_count,
                                           const struct gpurdma_pooling_options *options);

/**
 * Average pooling: the mean of each window. The arguments are as for gpurdma_op_max_pool(). `options` may be
 * null. Errors: SHAPE, LIMIT.
 */
struct gpurdma_tensor *gpurdma_op_avg_pool(struct gpurdma_scope *scope,
                                           struct gpurdma_tensor *a,
                                           const int64_t *window,
                                           size_t axis_count,
                                           const struct gpurdma_pooling_options *options);

/**
 * Computes the shape to which two shapes broadcast, by NumPy's rule. `shape` needs room for the larger rank,
 * and `rank` is set to it.
 *
 * Never blocks. Errors: SHAPE, LIMIT, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_shape_broadcast(const int64_t *left,
                                       size_t left_rank,
                                       const int64_t *right,
                                       size_t right_rank,
                                       int64_t *shape,
                                       size_t *rank);

/**
 * A view that repeats a to fill `shape`. It cannot be written. Errors: SHAPE, LIMIT.
 */
struct gpurdma_tensor *gpurdma_op_broadcast_to(struct gpurdma_scope *scope,
                                               struct gpurdma_tensor *a,
                                               const int64_t *shape,
                                               size_t rank);

/**
 * The same elements with a new `shape`, in which one size may be -1. The result is a view if strides can
 * express the new shape, and a copy otherwise. Errors: SHAPE, LIMIT.
 */
struct gpurdma_tensor *gpurdma_op_reshape(struct gpurdma_scope *scope,
                                          struct gpurdma_tensor *a,
                                          const int64_t *shape,
                                          size_t rank);

/**
 * A view whose axis i is a's axis `order[i]`. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_permute(struct gpurdma_scope *scope,
                                          struct gpurdma_tensor *a,
                                          const int64_t *order,
                                          size_t rank);

/**
 * A view of `start:stop:step` along `axis`, as in Python: negative positions count from the end, and
 * positions past an end, such as INT64_MAX or INT64_MIN, mean that end. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_slice(struct gpurdma_scope *scope,
                                        struct gpurdma_tensor *a,
                                        int64_t axis,
                                        int64_t start,
                                        int64_t stop,
                                        int64_t step);

/**
 * A view without `axis`, which must have size 1. Errors: SHAPE.
 */
struct gpurdma_tensor *gpurdma_op_squeeze(struct gpurdma_scope *scope,
                                          struct gpurdma_tensor *a,
                                          int64_t axis);

/**
 * A view with a new axis of size 1 at position `axis`. Errors: SHAPE, LIMIT.
 */
struct gpurdma_tensor *gpurdma_op_unsqueeze(struct gpurdma_scope *scope,
                                            struct gpurdma_tensor *a,
                                            int64_t axis);

/**
 * The matrix product, as in NumPy: batch axes broadcast, and a vector is a row on the left and a column on
 * the right. Integers keep their type, and bools give i64. Floats on a GPU need cuBLAS. Errors: SHAPE,
 * LIMIT.
 */
struct gpurdma_tensor *gpurdma_op_matmul(struct gpurdma_scope *scope,
                                         struct gpurdma_tensor *a,
                                         struct gpurdma_tensor *b);

/**
 * A sum of products in Einstein's notation, such as "bij,bjk->bik", like PyTorch's einsum.
 *
 * Subscripts are letters, and "..." stands for axes that broadcast. Without "->" the result has those axes
 * and then, in alphabetical order, the subscripts that occur once. Operands are multiplied two at a time,
 * starting with the pair whose product is smallest. Errors: SHAPE; LIMIT for more than 64 operands.
 */
struct gpurdma_tensor *gpurdma_op_einsum(struct gpurdma_scope *scope,
                                         const char *equation,
                                         struct gpurdma_tensor *const *operands,
                                         size_t count);

/**
 * Creates an endpoint, which the caller destroys. Its name has 1 to 63 bytes. Blocks briefly.
 *
 * Errors: INVALID_ARGUMENT, LIMIT; IO if it cannot listen; UNAVAILABLE if the transport that was asked for
 * is missing.
 */
gpurdma_status gpurdma_endpoint_create(const char *name,
                                       const struct gpurdma_endpoint_options *options,
                                       struct gpurdma_endpoint **endpoint);

/**
 * Destroys the handle. The endpoint closes once all objects that were created from it have been destroyed
 * too.
 *
 * Closing blocks for up to 2 s while notifications are still being delivered.
 *
 * Errors: INVALID_HANDLE; TIMEOUT if this call closed the endpoint, and a peer may have missed notifications.
 */
gpurdma_status gpurdma_endpoint_destroy(struct gpurdma_endpoint *endpoint);

/**
 * Describes the endpoint. Never blocks. Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_endpoint_query(struct gpurdma_endpoint *endpoint, struct gpurdma_endpoint_info *info);

/**
 * Gets the name and the counters of one card. `index` must be less than the endpoint's `card_count`. Never
 * blocks.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_endpoint_card_counters(struct gpurdma_endpoint *endpoint,
                                              uint32_t index,
                                              struct gpurdma_card_name *name,
                                              struct gpurdma_transfer_counters *counters);

/**
 * Gets the endpoint's address, which is valid for as long as the endpoint lives. Never blocks.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_endpoint_export(struct gpurdma_endpoint *endpoint,
                                       struct gpurdma_endpoint_address *address);

/**
 * Blocks until there is a notification from any peer, and takes it.
 *
 * If it was attached to a transfer, that transfer's data has arrived, and is visible to kernels that you
 * launch from now on.
 *
 * Errors: TIMEOUT, INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_endpoint_receive(struct gpurdma_endpoint *endpoint,
                                        int64_t timeout_ms,
                                        struct gpurdma_notification *notification);

/**
 * Takes a notification if there is one, and sets `found` to whether there was. Never blocks.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_endpoint_poll(struct gpurdma_endpoint *endpoint,
                                     struct gpurdma_notification *notification,
                                     bool *found);

/**
 * Gets a file descriptor for an event loop. The endpoint owns it. Never blocks.
 *
 * It becomes readable when a notification arrives, a transfer finishes, or a peer that was full has room for
 * notifications again. Then call gpurdma_endpoint_poll() until it finds nothing, which clears the descriptor,
 * and after that poll your transfers. Do not read it.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT, IO.
 */
gpurdma_status gpurdma_endpoint_fd(struct gpurdma_endpoint *endpoint, int *fd);

/**
 * Adds the endpoint at `address` as a peer, and outputs a handle that the caller destroys. Never blocks.
 *
 * The peer connects when you first use it, and then replaces any other peer with the same name. The other
 * side does not have to add this one. If the peer has already been added, you just get another handle to it.
 *
 * Errors: FORMAT if the address is corrupted; MISMATCH if it has a different version; LIMIT beyond
 * GPURDMA_MAX_PEERS.
 */
gpurdma_status gpurdma_endpoint_add_peer(struct gpurdma_endpoint *endpoint,
                                         const struct gpurdma_endpoint_address *address,
                                         struct gpurdma_peer **peer);

/**
 * Like gpurdma_endpoint_add_peer(), for the endpoint that listens at `host` and `port`. Blocks until that
 * endpoint answers.
 *
 * Both endpoints need the same token.
 *
 * Errors: TIMEOUT; MISMATCH if the tokens or the versions differ; INVALID_ARGUMENT without a token; IO if
 * the host is unknown; FORMAT; LIMIT.
 */
gpurdma_status gpurdma_endpoint_connect(struct gpurdma_endpoint *endpoint,
                                        const char *host,
                                        uint32_t port,
                                        int64_t timeout_ms,
                                        struct gpurdma_peer **peer);

/**
 * Looks up a peer by name, and outputs a handle that the caller destroys. Never blocks.
 *
 * It also finds peers that connected to this endpoint without being added here.
 *
 * Errors: UNAVAILABLE if there is no such peer, or it has been lost.
 */
gpurdma_status gpurdma_endpoint_find_peer(struct gpurdma_endpoint *endpoint,
                                          const char *name,
                                          struct gpurdma_peer **peer);

/**
 * Destroys the handle. This does not disconnect or remove the peer. Never blocks. Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_peer_destroy(struct gpurdma_peer *peer);

/**
 * Closes the connection and forgets the peer. Unfinished transfers fail on both sides with PEER_LOST.
 *
 * Blocks for up to 2 s while notifications are still being delivered, and while this side's GPU finishes its
 * copies.
 *
 * Errors: INVALID_HANDLE; TIMEOUT if the peer may have missed notifications. It is removed all the same.
 */
gpurdma_status gpurdma_peer_remove(struct gpurdma_peer *peer);

/**
 * Describes the peer, even if it has been lost. Never blocks. Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_peer_query(struct gpurdma_peer *peer, struct gpurdma_peer_info *info);

/**
 * Reads the peer's counters, even if it has been lost. Never blocks. Errors: INVALID_HANDLE,
 * INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_peer_counters(struct gpurdma_peer *peer, struct gpurdma_transfer_counters *counters);

/**
 * Sends a copy of `data` to the peer as a notification, without waiting for any transfer. Never blocks.
 *
 * Notifications that you send this way arrive exactly once, and in order.
 *
 * Errors: LIMIT beyond GPURDMA_MAX_NOTIFICATION_BYTES; QUEUE_FULL beyond GPURDMA_MAX_PENDING_NOTIFICATIONS;
 * PEER_LOST.
 */
gpurdma_status gpurdma_peer_notify(struct gpurdma_peer *peer, const void *data, size_t bytes);

/**
 * Connects if necessary, and blocks until the notifications that you have sent so far are certain to arrive,
 * even if this process dies.
 *
 * Errors: TIMEOUT, PEER_LOST, UNAVAILABLE, MISMATCH.
 */
gpurdma_status gpurdma_peer_flush(struct gpurdma_peer *peer, int64_t timeout_ms);

/**
 * Makes later work on `stream` wait until a total of `count` notifications have arrived from the peer. Never
 * blocks.
 *
 * The stream also continues if the peer is lost, or after the endpoint's timeout. So receive the
 * notifications before you trust the results.
 *
 * Errors: PEER_LOST, DEVICE.
 */
gpurdma_status gpurdma_peer_precede_stream(struct gpurdma_peer *peer,
                                           uint64_t count,
                                           struct gpurdma_stream *stream);

/**
 * Allocates and registers `bytes` of zeroed memory, which the caller destroys. Peers on this host can map
 * it.
 *
 * The memory is on the GPU if `context` is a GPU's, and on the host if it is the CPU's or null. `flags`
 * takes GPURDMA_MEMORY_* flags. Blocks while the memory is zeroed.
 *
 * Errors: OUT_OF_MEMORY, INVALID_ARGUMENT, DEVICE.
 */
gpurdma_status gpurdma_memory_allocate(struct gpurdma_endpoint *endpoint,
                                       struct gpurdma_context *context,
                                       size_t bytes,
                                       uint32_t flags,
                                       struct gpurdma_memory **memory);

/**
 * Registers the caller's memory, which must stay valid until gpurdma_memory_destroy() has succeeded.
 *
 * GPU memory needs a `context` on a GPU; for host memory it may be null. Blocks briefly.
 *
 * Errors: INVALID_ARGUMENT, also for memory that is unmapped, or read-only without GPURDMA_MEMORY_READ_ONLY;
 * DEVICE.
 */
gpurdma_status gpurdma_memory_register(struct gpurdma_endpoint *endpoint,
                                       struct gpurdma_context *context,
                                       void *address,
                                       size_t bytes,
                                       uint32_t flags,
                                       struct gpurdma_memory **memory);

/**
 * Registers the memory of a contiguous, row-major tensor, without a copy, and keeps that memory alive.
 *
 * A transfer that this side posts starts after the library's earlier work on the tensor. Do not touch the
 * tensor until the transfer has finished. Blocks while the tensor's evaluation is enqueued.
 *
 * Errors: as for gpurdma_tensor_eval(); SHAPE.
 */
gpurdma_status gpurdma_memory_from_tensor(struct gpurdma_endpoint *endpoint,
                                          struct gpurdma_tensor *tensor,
                                          uint32_t flags,
                                          struct gpurdma_memory **memory);

/**
 * Registers one side of an exchange's buffer, in any state and without a copy. Blocks briefly.
 *
 * Posting a transfer on it gives WRONG_STATE unless that side owns the exchange. Until the transfer has
 * ended, moves that conflict with it give WRONG_STATE.
 *
 * Errors: INVALID_ARGUMENT, DEVICE.
 */
gpurdma_status gpurdma_memory_from_exchange(struct gpurdma_endpoint *endpoint,
                                            struct gpurdma_exchange *exchange,
                                            size_t buffer,
                                            gpurdma_side side,
                                            uint32_t flags,
                                            struct gpurdma_memory **memory);

/**
 * Cancels the memory's transfers, revokes its publications and destroys the handle. After it succeeds,
 * nothing accesses the memory any more. To learn if part of a write may still land at a stopped peer, cancel
 * that transfer.
 *
 * Blocks for up to 10 s. If a peer does not answer within half of that, its access is removed by force.
 *
 * Errors: INVALID_HANDLE; NETWORK; TIMEOUT as for gpurdma_publication_revoke(), except that the handle is
 * destroyed, so you cannot repeat the call.
 */
gpurdma_status gpurdma_memory_destroy(struct gpurdma_memory *memory);

/**
 * Describes the memory. Never blocks. Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_memory_query(struct gpurdma_memory *memory, struct gpurdma_memory_info *info);

/**
 * Waits until pending writes to the underlying tensor or exchange have finished. Call it before you let a
 * peer read the memory. Errors: TIMEOUT; WRONG_STATE if the exchange's other side owns it.
 */
gpurdma_status gpurdma_memory_begin_read(struct gpurdma_memory *memory, int64_t timeout_ms);

/**
 * Waits until all pending work that uses the underlying tensor or exchange has finished with the old
 * contents. Call it before you let a peer write to the memory. Errors: as for gpurdma_memory_begin_read().
 */
gpurdma_status gpurdma_memory_begin_write(struct gpurdma_memory *memory, int64_t timeout_ms);

/**
 * Publishes `bytes` of the memory from `offset`, until the caller revokes or destroys the result. Never
 * blocks.
 *
 * The name must have 1 to 63 bytes. `access` takes GPURDMA_ACCESS_REMOTE_READ, GPURDMA_ACCESS_REMOTE_WRITE
 * or both.
 *
 * Errors: INVALID_ARGUMENT, also if the name is in use; WRONG_STATE if you allow writes to read-only memory;
 * LIMIT.
 */
gpurdma_status gpurdma_memory_publish(struct gpurdma_memory *memory,
                                      const char *name,
                                      size_t offset,
                                      size_t bytes,
                                      uint32_t access,
                                      struct gpurdma_publication **publication);

/**
 * Ends all access through the publication, so that you can reuse its name. After it succeeds, no late write
 * can reach the memory.
 *
 * The peers' unfinished transfers through it fail with WRONG_STATE. Blocks until the peers have answered. If
 * one does not answer within half the timeout, or 5 s at most, its access is removed by force. On libfabric,
 * that peer is then lost.
 *
 * Errors: TIMEOUT if a stopped peer is in the middle of a copy that cannot be interrupted. The library then
 * does not reuse the memory, and you must not either. The revocation continues, and you can repeat this
 * call.
 */
gpurdma_status gpurdma_publication_revoke(struct gpurdma_publication *publication, int64_t timeout_ms);

/**
 * Revokes the publication and destroys the handle. Blocks for up to 10 s.
 *
 * Errors: INVALID_HANDLE; TIMEOUT as for gpurdma_publication_revoke(), except that the handle is destroyed,
 * so you cannot repeat the call.
 */
gpurdma_status gpurdma_publication_destroy(struct gpurdma_publication *publication);

/**
 * Opens the memory that the peer has published under `name`. The caller destroys the result. Blocks until
 * the peer answers.
 *
 * Errors: UNAVAILABLE if the peer has no such publication, or no transport can reach the peer; TIMEOUT;
 * PEER_LOST; MISMATCH; NETWORK if its card cannot register the memory; LIMIT.
 */
gpurdma_status gpurdma_remote_open(struct gpurdma_peer *peer,
                                   const char *name,
                                   int64_t timeout_ms,
                                   struct gpurdma_remote **remote);

/**
 * Destroys the handle. Transfers that have already been started continue. Never blocks.
 * Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_remote_destroy(struct gpurdma_remote *remote);

/**
 * Describes the remote. Never blocks. Errors: WRONG_STATE if it has been revoked; PEER_LOST;
 * INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_remote_query(struct gpurdma_remote *remote, struct gpurdma_remote_info *info);

/**
 * Describes the path between `memory` and the remote. It also maps and pins whatever the first transfer
 * would, and blocks while it does.
 *
 * Errors: as for gpurdma_remote_query(); LIMIT if `ulimit -l` is exceeded; NETWORK.
 */
gpurdma_status gpurdma_memory_path(struct gpurdma_memory *memory,
                                   struct gpurdma_remote *remote,
                                   struct gpurdma_path_info *info);

/**
 * Creates a list from a copy of the `count` ranges. The caller destroys the list. Never blocks.
 *
 * Errors: LIMIT beyond GPURDMA_MAX_PIECES; INVALID_ARGUMENT; OUT_OF_MEMORY.
 */
gpurdma_status gpurdma_pieces_create(const struct gpurdma_piece *ranges,
                                     size_t count,
                                     struct gpurdma_pieces **pieces);

/**
 * Creates a list of `count` pieces of `bytes` each. Piece i starts at byte `i * local_stride` locally, and
 * at byte `i * remote_stride` in the remote. Never blocks.
 *
 * Errors: as for gpurdma_pieces_create().
 */
gpurdma_status gpurdma_pieces_strided(size_t bytes,
                                      size_t count,
                                      size_t local_stride,
                                      size_t remote_stride,
                                      struct gpurdma_pieces **pieces);

/**
 * Creates a list of `count` pages of `bytes` each, which pairs the local page `local_pages[i]` with the
 * remote page `remote_pages[i]`. Never blocks.
 *
 * Both arrays are in host memory. Errors: as for gpurdma_pieces_create().
 */
gpurdma_status gpurdma_pieces_pages(size_t bytes,
                                    const uint32_t *local_pages,
                                    const uint32_t *remote_pages,
                                    size_t count,
                                    struct gpurdma_pieces **pieces);

/**
 * Destroys the handle. Transfers that have already been started continue. Never blocks.
 * Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_pieces_destroy(struct gpurdma_pieces *pieces);

/**
 * Describes the list. Never blocks. Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_pieces_query(struct gpurdma_pieces *pieces, struct gpurdma_pieces_info *info);

/**
 * Starts writing pieces of `memory` to the remote. If `pieces` is null, it writes all of `memory`. Do not
 * change the local data until the transfer has finished.
 *
 * It returns immediately, and outputs a transfer that the caller destroys. If `transfer` is null, it instead
 * blocks until the transfer has finished. After the endpoint's timeout it gives the transfer up, as
 * gpurdma_transfer_destroy() does, and the error says if a part may still land at the peer.
 *
 * Errors: INVALID_ARGUMENT if a piece is outside either memory, or the publication does not allow this
 * access; WRONG_STATE if the remote has been revoked; PEER_LOST; LIMIT; QUEUE_FULL as for
 * gpurdma_peer_notify(); those of gpurdma_transfer_wait().
 */
gpurdma_status gpurdma_transfer_write(struct gpurdma_memory *memory,
                                      struct gpurdma_remote *remote,
                                      struct gpurdma_pieces *pieces,
                                      const struct gpurdma_transfer_options *options,
                                      struct gpurdma_transfer **transfer);

/**
 * Starts reading pieces of the remote into `memory`. A null `pieces` or `transfer` has the same meaning as
 * in gpurdma_transfer_write().
 *
 * Errors: as for gpurdma_transfer_write(); WRONG_STATE if `memory` is read-only.
 */
gpurdma_status gpurdma_transfer_read(struct gpurdma_memory *memory,
                                     struct gpurdma_remote *remote,
                                     struct gpurdma_pieces *pieces,
                                     const struct gpurdma_transfer_options *options,
                                     struct gpurdma_transfer **transfer);

/**
 * Blocks until the transfer has finished, and returns its status.
 *
 * After a success, all its data has arrived, and its notification will be delivered even if this process
 * dies. After a failure, any part of the data may have been moved.
 *
 * Errors: TIMEOUT, after which the transfer continues; PEER_LOST; WRONG_STATE if it was cancelled or the
 * remote was revoked; LIMIT if `ulimit -l` is exceeded; NETWORK; DEVICE.
 */
gpurdma_status gpurdma_transfer_wait(struct gpurdma_transfer *transfer, int64_t timeout_ms);

/**
 * Sets `done` to whether the transfer has finished, and if so returns its status. Never blocks.
 *
 * Errors: those of gpurdma_transfer_wait().
 */
gpurdma_status gpurdma_transfer_poll(struct gpurdma_transfer *transfer, bool *done);

/**
 * Makes later work on `stream` wait until the transfer has finished. Never blocks.
 *
 * The stream also continues if the transfer fails, or after the endpoint's timeout. So check the transfer's
 * status before you trust the results.
 *
 * Errors: DEVICE; those of gpurdma_transfer_wait() if it has failed already.
 */
gpurdma_status gpurdma_transfer_precede_stream(struct gpurdma_transfer *transfer,
                                               struct gpurdma_stream *stream);

/**
 * Cancels the transfer, and waits for the parts that are already in flight. After it succeeds, the transfer
 * writes no more data on either side.
 *
 * Unless all its data had already been moved, the transfer finishes with WRONG_STATE and sends no
 * notification.
 *
 * Errors: TIMEOUT if a stopped peer is holding up a part, and you can then repeat the call; PEER_LOST if the
 * peer was lost before it confirmed part of a write. After either error, that part may still be written.
 */
gpurdma_status gpurdma_transfer_cancel(struct gpurdma_transfer *transfer, int64_t timeout_ms);

/**
 * Destroys the handle, and cancels the transfer if it has not finished.
 *
 * It waits up to 10 s for the peer, or not at all if gpurdma_transfer_cancel() has already timed out on this
 * transfer. Then it resets the connection if need be, so that the transfer uses the local memory no more.
 *
 * Errors: INVALID_HANDLE; TIMEOUT if part of a write may still land at the peer, or a GPU does not finish its
 * copy.
 */
gpurdma_status gpurdma_transfer_destroy(struct gpurdma_transfer *transfer);

/**
 * Joins the other processes of this job. It finds them from the environment variables of torchrun, mpirun or
 * srun, or from RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. If none are set, the process forms a group of
 * one.
 *
 * Blocks until all ranks are connected. The caller destroys the group. `options` may be null.
 *
 * Errors: TIMEOUT and PEER_LOST, which name the rank; UNAVAILABLE if no engine can connect the ranks;
 * MISMATCH; LIMIT above 1024 ranks; INVALID_ARGUMENT; IO; NETWORK; DEVICE.
 */
gpurdma_status gpurdma_group_join(const struct gpurdma_group_options *options, struct gpurdma_group **group);

/**
 * Creates a new group from the surviving ranks, in the same order and on the same context.
 *
 * All survivors must call it, and it blocks until they have. A rank is left out if it has not called within
 * twice the timeout, or fails in the meantime. The old group is unusable afterwards, even if this call
 * fails. The caller destroys both groups.
 *
 * The new group needs a majority: more than half of the ranks that are not known to have died or left. So at
 * most one group continues after a network partition.
 *
 * Errors: PEER_LOST without that majority, or if the others have left this rank out; WRONG_STATE on a second
 * call; UNSUPPORTED on the MPI engine and for a subgroup; those of gpurdma_group_join().
 */
gpurdma_status gpurdma_group_shrink(struct gpurdma_group *group, struct gpurdma_group **survivors);

/**
 * Like MPI_Comm_split, creates a subgroup from the ranks that pass the same `color`, ordered by `key` and
 * then by rank. With GPURDMA_NO_COLOR the output is null. The caller destroys the subgroup.
 *
 * A subgroup has its own rank numbers, tags and windows, and shares its parent's connections, threads and
 * context. Call collectives from one thread at a time, across the parent and all its subgroups. Two ranks
 * that are both in several of these groups must use them in the same order. A failure breaks them all.
 * Errors and reports use the rank numbers of the top-level group.
 *
 * All ranks must call it, and it blocks.
 *
 * Errors: as for gpurdma_group_all_reduce().
 */
gpurdma_status gpurdma_group_split(struct gpurdma_group *group,
                                   uint32_t color,
                                   int64_t key,
                                   struct gpurdma_group **subgroup);

/**
 * Destroys the handle. The rank leaves the group once its requests and windows have been destroyed too,
 * and disconnects once it has also left all subgroups. A rank that exits before that counts as lost.
 *
 * Blocks until everything that this rank has sent is delivered, or the group is broken. It also finalises
 * NCCL, which may wait for the other ranks on this host, for at most the group's timeout, and then up to 10
 * s for NCCL to free its communicator.
 *
 * Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_group_destroy(struct gpurdma_group *group);

/**
 * Gets a new handle to the context whose device and stream the group uses. The caller destroys that handle.
 *
 * Never blocks. Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_group_context(struct gpurdma_group *group, struct gpurdma_context **context);

/**
 * Describes the group. Never blocks.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_group_query(struct gpurdma_group *group, struct gpurdma_group_info *info);

/**
 * Maps `rank` to the number that it had before the group was shrunk. For a subgroup, maps it to its number
 * in the top-level group. In any other group, the result is `rank` itself.
 *
 * Never blocks.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_group_former_rank(struct gpurdma_group *group, uint32_t rank, uint32_t *former);

/**
 * Returns the error that broke the group, or GPURDMA_OK if it is not broken. Never blocks.
 *
 * Errors: PEER_LOST, TIMEOUT, MISMATCH, NETWORK, WRONG_STATE, INVALID_HANDLE.
 */
gpurdma_status gpurdma_group_check(struct gpurdma_group *group);

/**
 * Lists what every rank is doing: its current calls with their peers and tags, its last call, and which
 * ranks wait for each other. In a broken group it lists what they were doing when it broke.
 *
 * Any thread on any rank can call it, even while that rank is in another call, and the other ranks need not
 * call anything. It blocks for about 100 ms. As with snprintf, `text` is truncated to fit `capacity`, and
 * the optional `length` gets its full length.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_group_report(struct gpurdma_group *group, size_t capacity, char *text, size_t *length);

/**
 * Reads the group's counters. Never blocks.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_group_counters(struct gpurdma_group *group, struct gpurdma_traffic_counters *traffic);

/**
 * Reads the counters for one `peer`. To find a slow rank, compare the peers' `nanoseconds_waited`. Never
 * blocks.
 *
 * Errors: INVALID_HANDLE, INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_group_rank_counters(struct gpurdma_group *group,
                                           uint32_t peer,
                                           struct gpurdma_rank_counters *counters);

/**
 * Creates a group using your all-gather callback, instead of a launcher's environment variables.
 *
 * Blocks until all ranks are connected. The caller destroys the group. `options` may be null.
 *
 * Errors: CALLBACK, and those of gpurdma_group_join().
 */
gpurdma_status gpurdma_group_create(const struct gpurdma_bootstrap *bootstrap,
                                    const struct gpurdma_group_options *options,
                                    struct gpurdma_group **group);

/**
 * Describes the message that a finished receive got. Never blocks.
 *
 * Errors: WRONG_STATE if the receive has not finished; INVALID_ARGUMENT if the request is not a single
 * receive; those of the receive.
 */
gpurdma_status gpurdma_request_envelope(struct gpurdma_request *request, struct gpurdma_envelope *envelope);

/**
 * Blocks until the operation has finished, and returns its status.
 *
 * If an explicit `timeout_ms` expires, the operation continues. With GPURDMA_TIMEOUT_DEFAULT, the wait
 * behaves like a blocking call, so a timeout breaks the group.
 *
 * Errors: TIMEOUT, and those of the operation.
 */
gpurdma_status gpurdma_request_wait(struct gpurdma_request *request, int64_t timeout_ms);

/**
 * Sets `done` to whether the operation has finished, and if so returns its status. Never blocks.
 *
 * Errors: those of the operation.
 */
gpurdma_status gpurdma_request_poll(struct gpurdma_request *request, bool *done);

/**
 * Makes later work on the stream of the group's context, including your own kernels, wait for the operation.
 *
 * The stream also continues if the operation fails, so check the request before you trust the results.
 *
 * Does not block on the CPU device, or for a collective that runs on NCCL. For any other operation on a GPU, and
 * if the group's engine is MPI without `MPI_THREAD_MULTIPLE`, it blocks the host until that has finished.
 *
 * Errors: DEVICE, and those of the operation if it has finished.
 */
gpurdma_status gpurdma_request_precede_stream(struct gpurdma_request *request);

/**
 * Cancels a send or receive that has not been matched yet, and sets `cancelled` to whether that succeeded.
 * It does not block, except that a receive that is just being matched waits up to 250 ms for the sender to
 * confirm.
 *
 * A cancelled request finishes with WRONG_STATE, and other messages match as if it had never been made.
 * Otherwise the operation is unaffected. Batches and other kinds of operation cannot be cancelled.
 *
 * Errors: DEVICE, NETWORK.
 */
gpurdma_status gpurdma_request_cancel(struct gpurdma_request *request, bool *cancelled);

/**
 * Destroys the request, after which the library no longer uses the operation's memory. It waits for an
 * unfinished collective, and aborts any other operation.
 *
 * The message of an unfinished receive goes to the next receive. If a send has already started to move data,
 * the matching receive fails with WRONG_STATE.
 *
 * Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_request_destroy(struct gpurdma_request *request);

/**
 * Reduces all ranks' `input` into every rank's `output`, or in place if `output` is null. All ranks get
 * identical bits.
 *
 * All ranks must call it. Blocks unless you pass `request`.
 *
 * Errors: MISMATCH, PEER_LOST, TIMEOUT and NETWORK, which break the group; SHAPE, WRONG_STATE and
 * INVALID_ARGUMENT, which do not. Collectives are numbered, and a rejected call still uses up its number. So
 * if it is rejected on only some ranks, their next collective gives MISMATCH.
 */
gpurdma_status gpurdma_group_all_reduce(struct gpurdma_group *group,
                                        gpurdma_reduction reduction,
                                        const struct gpurdma_payload *input,
                                        const struct gpurdma_payload *output,
                                        struct gpurdma_request **request);

/**
 * Reduces all ranks' `input`, splits the result into equal parts, and gives part r to rank r. To work in
 * place, make `output` this rank's part of `input`.
 *
 * All ranks must call it. Blocks unless you pass `request`. Errors: as for gpurdma_group_all_reduce().
 */
gpurdma_status gpurdma_group_reduce_scatter(struct gpurdma_group *group,
                                            gpurdma_reduction reduction,
                                            const struct gpurdma_payload *input,
                                            const struct gpurdma_payload *output,
                                            struct gpurdma_request **request);

/**
 * Concatenates all ranks' `input` in rank order, into every rank's `output`. To work in place, make `input`
 * this rank's part of `output`.
 *
 * All ranks must call it. Blocks unless you pass `request`. Errors: as for gpurdma_group_all_reduce().
 */
gpurdma_status gpurdma_group_all_gather(struct gpurdma_group *group,
                                        const struct gpurdma_payload *input,
                                        const struct gpurdma_payload *output,
                                        struct gpurdma_request **request);

/**
 * Copies the root's `payload` to every other rank's. If a receiver's payload is readable but not writable,
 * the call fails on all ranks and the group stays usable.
 *
 * All ranks must call it. Blocks unless you pass `request`. Errors: as for gpurdma_group_all_reduce().
 */
gpurdma_status gpurdma_group_broadcast(struct gpurdma_group *group,
                                       uint32_t root,
                                       const struct gpurdma_payload *payload,
                                       struct gpurdma_request **request);

/**
 * Completes once every rank has made this call, and has finished the work that was queued on its stream
 * before the call.
 *
 * All ranks must call it. Blocks unless you pass `request`. Errors: as for gpurdma_group_all_reduce().
 */
gpurdma_status gpurdma_group_barrier(struct gpurdma_group *group, struct gpurdma_request **request);

/**
 * Reduces all ranks' `input` into the root's `output`, or into the root's `input` if its `output` is null.
 * The other ranks' `output` is ignored. If the root's is invalid, the call fails on all ranks and the group
 * stays usable.
 *
 * All ranks must call it. Blocks unless you pass `request`. Errors: as for gpurdma_group_all_reduce().
 */
gpurdma_status gpurdma_group_reduce(struct gpurdma_group *group,
                                    gpurdma_reduction reduction,
                                    uint32_t root,
                                    const struct gpurdma_payload *input,
                                    const struct gpurdma_payload *output,
                                    struct gpurdma_request **request);

/**
 * Concatenates all ranks' `input` in rank order, into the root's `output`. The root's `input` may be its own
 * part of `output`. The other ranks' `output` is ignored, and may be null.
 *
 * All ranks must call it. Blocks unless you pass `request`. Errors: as for gpurdma_group_reduce().
 */
gpurdma_status gpurdma_group_gather(struct gpurdma_group *group,
                                    uint32_t root,
                                    const struct gpurdma_payload *input,
                                    const struct gpurdma_payload *output,
                                    struct gpurdma_request **request);

/**
 * Splits the root's `input` into equal parts, and gives part r to rank r. The root's `output` may be its own
 * part of `input`. The other ranks' `input` is ignored, and may be null.
 *
 * All ranks must call it. Blocks unless you pass `request`. Errors: as for gpurdma_group_reduce().
 */
gpurdma_status gpurdma_group_scatter(struct gpurdma_group *group,
                                     uint32_t root,
                                     const struct gpurdma_payload *input,
                                     const struct gpurdma_payload *output,
                                     struct gpurdma_request **request);

/**
 * Splits `input` and `output` into equal parts. Sends part r of `input` to rank r, and receives part r of
 * `output` from it. The two payloads must not overlap.
 *
 * All ranks must call it. Blocks unless you pass `request`. Errors: as for gpurdma_group_all_reduce().
 */
gpurdma_status gpurdma_group_all_to_all(struct gpurdma_group *group,
                                        const struct gpurdma_payload *input,
                                        const struct gpurdma_payload *output,
                                        struct gpurdma_request **request);

/**
 * Like gpurdma_group_all_to_all(), with parts of any size. This rank sends `input_counts[r]` elements to
 * rank r, and receives `output_counts[r]` from it. The parts are contiguous and in rank order. `count` is
 * the number of ranks.
 *
 * All ranks must call it. Blocks unless you pass `request`.
 *
 * Errors: MISMATCH, naming both ranks, if a sender and a receiver disagree on a count; those of
 * gpurdma_group_reduce().
 */
gpurdma_status gpurdma_group_all_to_all_v(struct gpurdma_group *group,
                                          const struct gpurdma_payload *input,
                                          const struct gpurdma_payload *output,
                                          const size_t *input_counts,
                                          const size_t *output_counts,
                                          size_t count,
                                          struct gpurdma_request **request);

/**
 * Like gpurdma_group_all_gather(), but rank r contributes `counts[r]` elements. `count` is the number of
 * ranks.
 *
 * All ranks must call it. Blocks unless you pass `request`. Errors: as for gpurdma_group_all_to_all_v().
 */
gpurdma_status gpurdma_group_all_gather_v(struct gpurdma_group *group,
                                          const struct gpurdma_payload *input,
                                          const struct gpurdma_payload *output,
                                          const size_t *counts,
                                          size_t count,
                                          struct gpurdma_request **request);

/**
 * Returns `x` reduced over all ranks. All ranks must call it, and it blocks. The same holds for its backward
 * pass.
 *
 * Backward computes the gradient of the sum of all ranks' losses. So the gradient of a sum or mean is the
 * sum or mean of the ranks' upstream gradients. For a max or min, their sum is divided among the ranks that
 * hold the max or min. If the scope has already failed, nothing is sent, but the call still uses up its
 * number in the sequence of collectives.
 *
 * Errors: as for gpurdma_group_all_reduce().
 */
struct gpurdma_tensor *gpurdma_op_all_reduce(struct gpurdma_scope *scope,
                                             struct gpurdma_group *group,
                                             struct gpurdma_tensor *x,
                                             gpurdma_reduction reduction);

/**
 * Returns the root's `x` on every rank. The root gets the sum of all ranks' gradients, and the others get
 * zero.
 *
 * All ranks must call it, and it blocks. Errors: as for gpurdma_group_all_reduce().
 */
struct gpurdma_tensor *gpurdma_op_broadcast_from(struct gpurdma_scope *scope,
                                                 struct gpurdma_group *group,
                                                 struct gpurdma_tensor *x,
                                                 uint32_t root);

/**
 * Returns all ranks' `x`, concatenated along axis 0. Scalars give a vector. Its gradient is a
 * reduce-scatter.
 *
 * All ranks must call it, and it blocks. Errors: as for gpurdma_group_all_reduce().
 */
struct gpurdma_tensor *gpurdma_op_all_gather(struct gpurdma_scope *scope,
                                             struct gpurdma_group *group,
                                             struct gpurdma_tensor *x);

/**
 * Reduces `x` over all ranks, splits the result equally along axis 0, and returns this rank's part. Its
 * gradient is an all-gather.
 *
 * All ranks must call it, and it blocks. Errors: as for gpurdma_group_all_reduce().
 */
struct gpurdma_tensor *gpurdma_op_reduce_scatter(struct gpurdma_scope *scope,
                                                 struct gpurdma_group *group,
                                                 struct gpurdma_tensor *x,
                                                 gpurdma_reduction reduction);

/**
 * Reduces `x` over all ranks. The root gets the result, and the others get zeros. Its gradient is a
 * broadcast.
 *
 * All ranks must call it, and it blocks. Errors: as for gpurdma_group_all_reduce().
 */
struct gpurdma_tensor *gpurdma_op_reduce_to(struct gpurdma_scope *scope,
                                            struct gpurdma_group *group,
                                            struct gpurdma_tensor *x,
                                            gpurdma_reduction reduction,
                                            uint32_t root);

/**
 * Concatenates all ranks' `x` along axis 0. The root gets the result, and the others get zeros of the same
 * shape. Its gradient is a scatter.
 *
 * All ranks must call it, and it blocks. Errors: as for gpurdma_group_all_reduce().
 */
struct gpurdma_tensor *gpurdma_op_gather_to(struct gpurdma_scope *scope,
                                            struct gpurdma_group *group,
                                            struct gpurdma_tensor *x,
                                            uint32_t root);

/**
 * Splits the root's `x` equally along axis 0, and returns this rank's part. On the other ranks, only the
 * shape of `x` is used. Its gradient is a gather.
 *
 * All ranks must call it, and it blocks. Errors: as for gpurdma_group_all_reduce().
 */
struct gpurdma_tensor *gpurdma_op_scatter_from(struct gpurdma_scope *scope,
                                               struct gpurdma_group *group,
                                               struct gpurdma_tensor *x,
                                               uint32_t root);

/**
 * Splits `x` equally along axis 0, and sends part r to rank r. Returns the parts received, concatenated in
 * rank order. Its gradient is an all-to-all.
 *
 * All ranks must call it, and it blocks. Errors: as for gpurdma_group_all_reduce().
 */
struct gpurdma_tensor *gpurdma_op_all_to_all(struct gpurdma_scope *scope,
                                             struct gpurdma_group *group,
                                             struct gpurdma_tensor *x);

/**
 * Like gpurdma_op_all_to_all(), but sends `input_rows[r]` rows of `x` to rank r, and receives
 * `output_rows[r]` from it. `count` is the number of ranks. Its gradient is the reverse all-to-all.
 *
 * All ranks must call it, and it blocks. Errors: as for gpurdma_group_all_to_all_v().
 */
struct gpurdma_tensor *gpurdma_op_all_to_all_v(struct gpurdma_scope *scope,
                                               struct gpurdma_group *group,
                                               struct gpurdma_tensor *x,
                                               const size_t *input_rows,
                                               const size_t *output_rows,
                                               size_t count);

/**
 * Like gpurdma_op_all_gather(), but on rank r, `x` has `rows[r]` rows. `count` is the number of ranks.
 *
 * All ranks must call it, and it blocks. Errors: as for gpurdma_group_all_to_all_v().
 */
struct gpurdma_tensor *gpurdma_op_all_gather_v(struct gpurdma_scope *scope,
                                               struct gpurdma_group *group,
                                               struct gpurdma_tensor *x,
                                               const size_t *rows,
                                               size_t count);

/**
 * Replaces each parameter's gradient with its weighted sum (SUM) or weighted mean (MEAN) over the ranks. If
 * each rank's loss is a mean over its own batch, use MEAN and pass the batch size as `weight`. A mean with
 * equal weights, or a sum with weights of 1, is a plain all-reduce. Any other weights are applied in f64,
 * and the result is rounded once.
 *
 * Call it right after backward. It computes the gradients in buckets, starting with the last parameter, and
 * sends each bucket while it computes the next. All ranks must call it, and it blocks. If it fails, the
 * gradients are unchanged. If the scope has already failed, nothing is sent, but the call still uses up its
 * number in the sequence of collectives.
 *
 * Errors: MISMATCH if the ranks' shapes differ; WRONG_STATE for a parameter that keeps no gradient; and as
 * for gpurdma_group_all_reduce().
 */
gpurdma_status gpurdma_group_reduce_gradients(struct gpurdma_scope *scope,
                                              struct gpurdma_group *group,
                                              struct gpurdma_tensor *const *parameters,
                                              size_t count,
                                              gpurdma_reduction reduction,
                                              double weight);

/**
 * Sends a message to `peer`, which may be this rank. Sends and receives are matched by peer and tag, in
 * order.
 *
 * Even a small send completes only once it has been delivered, so two ranks that swap data must use requests
 * or a batch. Blocks until earlier work on the stream has finished and, unless you pass `request`, until the
 * send has.
 *
 * Errors: MISMATCH on both ranks if the counts or types differ, and the group stays usable; PEER_LOST;
 * TIMEOUT; QUEUE_FULL if 65536 operations are unfinished; SHAPE; WRONG_STATE; INVALID_ARGUMENT.
 */
gpurdma_status gpurdma_group_send(struct gpurdma_group *group,
                                  uint32_t peer,
                                  uint64_t tag,
                                  const struct gpurdma_payload *input,
                                  struct gpurdma_request **request);

/**
 * Receives what `peer` sends with `tag`.
 *
 * Blocks as gpurdma_group_send() does. Errors: as for that call.
 */
gpurdma_status gpurdma_group_receive(struct gpurdma_group *group,
                                     uint32_t peer,
                                     uint64_t tag,
                                     const struct gpurdma_payload *output,
                                     struct gpurdma_request **request);

/**
 * Like gpurdma_group_receive(), with GPURDMA_RECEIVE_* `flags`. A message goes to the oldest receive that
 * matches it.
 *
 * A blocking call describes the message in `envelope`, which may be null. If you pass `request`, call
 * gpurdma_request_envelope() instead.
 *
 * Blocks as gpurdma_group_send() does. Errors: as for that call; PEER_LOST also once all the other ranks
 * have left.
 */
gpurdma_status gpurdma_group_receive_matching(struct gpurdma_group *group,
                                              uint32_t peer,
                                              uint64_t tag,
                                              uint32_t flags,
                                              const struct gpurdma_payload *output,
                                              struct gpurdma_envelope *envelope,
                                              struct gpurdma_request **request);

/**
 * Starts a batch of sends and receives in order, and runs them concurrently, so that ranks that swap data
 * cannot deadlock. They can also match other ranks' single sends and receives.
 *
 * A receive's memory must not overlap another message's. If any message has invalid arguments, none is
 * started. The batch finishes when all its messages have, with the status of the first that failed.
 *
 * Blocks as gpurdma_group_send() does. Errors: as for that call; LIMIT for more than 65536 messages.
 */
gpurdma_status gpurdma_group_send_receive(struct gpurdma_group *group,
                                          const struct gpurdma_message *messages,
                                          size_t count,
                                          struct gpurdma_request **request);

/**
 * Lets the other ranks access this rank's `memory` until the caller destroys the window. Each rank's memory
 * can have any size.
 *
 * All ranks must call it, and it blocks. Errors: as for gpurdma_group_all_reduce().
 */
gpurdma_status gpurdma_window_create(struct gpurdma_group *group,
                                     const struct gpurdma_payload *memory,
                                     struct gpurdma_window **window);

/**
 * Destroys this rank's window, and ends all access to its memory. The other ranks need not call it. It waits
 * only for a peer that is in the middle of a copy, or whose direct access has to be revoked.
 *
 * Errors: INVALID_HANDLE; TIMEOUT after 10 s if a stopped peer is in the middle of a copy that cannot be locked
 * out, such as one on a GPU. That copy may still land.
 */
gpurdma_status gpurdma_window_destroy(struct gpurdma_window *window);

/**
 * Writes `input` to the peer's window, at the byte `offset`. It finishes when the data has arrived.
 *
 * If `notification` is not null, the peer then receives that value from gpurdma_window_wait(). Puts to one
 * peer arrive in order. Blocks until earlier work on the stream has finished and, unless you pass `request`,
 * until the put has.
 *
 * Errors: INVALID_ARGUMENT if the range extends past the window's end, or if `input` partly overlaps it;
 * WRONG_STATE if the peer has destroyed its window; QUEUE_FULL if 65536 notifications are waiting there;
 * PEER_LOST; TIMEOUT.
 */
gpurdma_status gpurdma_window_put(struct gpurdma_window *window,
                                  uint32_t peer,
                                  size_t offset,
                                  const struct gpurdma_payload *input,
                                  const uint64_t *notification,
                                  struct gpurdma_request **request);

/**
 * Reads from the peer's window, at the byte `offset`, into `output`.
 *
 * Blocks as gpurdma_window_put() does. Errors: as for that call.
 */
gpurdma_status gpurdma_window_get(struct gpurdma_window *window,
                                  uint32_t peer,
                                  size_t offset,
                                  const struct gpurdma_payload *output,
                                  struct gpurdma_request **request);

/**
 * Blocks until a put with a notification has arrived, and outputs the oldest notification and its sender.
 * Either output may be null.
 *
 * Errors: TIMEOUT, which does not break the group; PEER_LOST, also once all the other ranks have left.
 */
gpurdma_status gpurdma_window_wait(struct gpurdma_window *window,
                                   int64_t timeout_ms,
                                   uint32_t *peer,
                                   uint64_t *notification);

/**
 * Creates an SGD optimiser with PyTorch's formula, without dampening. The caller destroys it. `options` may
 * be null.
 *
 * With a momentum of 0 it stores no momentum buffers. Never blocks.
 *
 * Errors: INVALID_ARGUMENT, INVALID_HANDLE, OUT_OF_MEMORY.
 */
gpurdma_status gpurdma_optimizer_create_sgd(struct gpurdma_context *context,
                                            double momentum,
                                            bool nesterov,
                                            const struct gpurdma_optimizer_options *options,
                                            struct gpurdma_optimizer **optimizer);

/**
 * Creates an AdamW optimiser with PyTorch's formula. The usual `beta1`, `beta2` and `epsilon` are 0.9, 0.999
 * and 1e-8. The caller destroys it.
 *
 * `options` may be null. Never blocks. Errors: INVALID_ARGUMENT, INVALID_HANDLE, OUT_OF_MEMORY.
 */
gpurdma_status gpurdma_optimizer_create_adamw(struct gpurdma_context *context,
                                              double beta1,
                                              double beta2,
                                              double epsilon,
                                              const struct gpurdma_optimizer_options *options,
                                              struct gpurdma_optimizer **optimizer);

/**
 * Destroys the optimiser and frees its state. The weights stay valid. Never blocks.
 *
 * Errors: INVALID_HANDLE.
 */
gpurdma_status gpurdma_optimizer_destroy(struct gpurdma_optimizer *optimizer);

/**
 * Adds a tensor to train under `name`, and allocates its state. The optimiser keeps the tensor alive.
 *
 * The tensor's learning rate is the step's rate times `rate_factor`. Weights in f16 or bf16 are updated
 * through an f32 master copy by default. A tensor that does not require a gradient, such as a running mean or a
 * frozen weight, is saved and loaded. It gets its state and is updated once it has a gradient. Never blocks.
 *
 * Errors: INVALID_ARGUMENT if the name or any element of the tensor has already been added, or if the name
 * is "__metadata__" or starts with "optimizer."; those of gpurdma_tensor_assign().
 */
gpurdma_status gpurdma_optimizer_add(struct gpurdma_optimizer *optimizer,
                                     const char *name,
                                     struct gpurdma_tensor *tensor,
                                     double weight_decay,
                                     double rate_factor);

/**
 * Runs backward from `loss` times the loss scale. With loss scaling, call this instead of
 * gpurdma_tensor_backward().
 *
 * Blocks as that call does. Errors: as for that call.
 */
gpurdma_status gpurdma_optimizer_backward(struct gpurdma_scope *scope,
                                          struct gpurdma_optimizer *optimizer,
                                          struct gpurdma_tensor *loss);

/**
 * Enqueues the pending backward pass and the update of every weight that has a gradient, and clears the
 * gradients. Changing the learning rate does not recompile anything. It blocks as gpurdma_tensor_eval()
 * does, and until the device has checked the indices that the gradients depend on.
 *
 * If the arguments are rejected, an index is out of range or memory runs out, the weights and the state are
 * unchanged, but the gradients may have been cleared. With sharded state, the call blocks until every rank has
 * all the new weights. A failure then breaks the group, and may leave the weights partly updated.
 *
 * Errors: SHAPE for a bad index; as for gpurdma_tensor_eval(), gpurdma_tensor_assign() and gpurdma_group_all_gather().
 */
gpurdma_status gpurdma_optimizer_step(struct gpurdma_scope *scope,
                                      struct gpurdma_optimizer *optimizer,
                                      double learning_rate);

/**
 * Describes the optimiser. Blocks until its last step has run.
 *
 * Errors: as for gpurdma_tensor_read().
 */
gpurdma_status gpurdma_optimizer_query(struct gpurdma_optimizer *optimizer,
                                       struct gpurdma_optimizer_info *info);

/**
 * Saves the optimiser's tensors and state to one safetensors file. The tensors keep their names, and the
 * names of the state start with "optimizer.".
 *
 * With sharded state, all ranks must call it. Rank 0 writes the same file as an unsharded optimiser would.
 *
 * `options` may be null. Blocks until the file is on disk. Errors: as for gpurdma_archive_save().
 */
gpurdma_status gpurdma_optimizer_save(struct gpurdma_optimizer *optimizer,
                                      const char *path,
                                      const struct gpurdma_archive_save_options *options);

/**
 * Restores the optimiser's tensors and state from a file that gpurdma_optimizer_save() wrote, and clears
 * their gradients. Later steps are bit-identical to those of the run that saved it.
 *
 * Everything is first read into host memory, so a bad file changes nothing. Blocks while it reads.
 *
 * Errors: INVALID_ARGUMENT if the file lacks a tensor, or has one that was not added; SHAPE if a shape or
 * type differs; IO; OUT_OF_MEMORY.
 */
gpurdma_status gpurdma_optimizer_load(struct gpurdma_optimizer *optimizer, struct gpurdma_archive *archive);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* GPURDMA_H */
