// Transfers. Part of gpurdma.hpp.
// SPDX-License-Identifier: MIT OR Apache-2.0
#ifndef GPURDMA_TRANSFER_HPP
#define GPURDMA_TRANSFER_HPP

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "exchange.hpp"
#include "stream.hpp"
#include "tensor.hpp"

namespace gpurdma {

/// A list of byte ranges to transfer. You can use it with any memory and any peer.
class Pieces : public Handle<gpurdma_pieces, gpurdma_pieces_destroy> {
 public:
  using Handle::Handle;

  static Pieces ranges(const std::vector<gpurdma_piece> &ranges) {
    return Pieces(detail::get<gpurdma_pieces *>(gpurdma_pieces_create, ranges.data(), ranges.size()));
  }
  static Pieces strided(size_t bytes, size_t count, size_t local_stride, size_t remote_stride) {
    return Pieces(
        detail::get<gpurdma_pieces *>(gpurdma_pieces_strided, bytes, count, local_stride, remote_stride));
  }
  static Pieces pages(size_t bytes, const std::vector<uint32_t> &local, const std::vector<uint32_t> &remote) {
    if (local.size() != remote.size())
      throw Error(GPURDMA_ERROR_INVALID_ARGUMENT, "the two lists of pages differ in length");
    return Pieces(detail::get<gpurdma_pieces *>(gpurdma_pieces_pages, bytes, local.data(), remote.data(),
                                                local.size()));
  }

  gpurdma_pieces_info info() const { return detail::query<gpurdma_pieces_info>(gpurdma_pieces_query, get()); }
};

/// A read or a write that runs in the background. The destructor cancels it if it has not finished.
class [[nodiscard]] Transfer : public Handle<gpurdma_transfer, gpurdma_transfer_destroy> {
 public:
  using Handle::Handle;

  void wait(Timeout timeout = default_timeout) const { check(gpurdma_transfer_wait(get(), timeout.count())); }
  /// Returns whether the transfer has finished. Throws if it has failed.
  bool poll() const { return detail::get<bool>(gpurdma_transfer_poll, get()); }
  void cancel(Timeout timeout = default_timeout) const {
    check(gpurdma_transfer_cancel(get(), timeout.count()));
  }
  void precede(const Stream &stream) const { check(gpurdma_transfer_precede_stream(get(), stream.get())); }
};

/// Options for a read or a write. Chain the setters, as in `TransferOptions().notify("done").after(stream)`.
class TransferOptions {
 public:
  TransferOptions &offsets(size_t local, size_t remote) { return local_ = local, remote_ = remote, *this; }
  TransferOptions &notify(std::string_view bytes) { return notification_ = bytes, notifies_ = true, *this; }
  /// Starts the transfer after the work that is queued on `stream` when you post it. The stream must still
  /// exist then.
  TransferOptions &after(const Stream &stream) { return after_ = StreamRef(stream).get(), *this; }

  /// Returns the C struct, which points into this object.
  gpurdma_transfer_options raw() const {
    auto options = sized<gpurdma_transfer_options>();
    options.local_offset = local_, options.remote_offset = remote_, options.after = after_;
    if (notifies_)
      options.notification = notification_.data(), options.notification_bytes = notification_.size();
    return options;
  }

 private:
  size_t local_ = 0, remote_ = 0;
  // With std::optional, GCC 12 warns of an uninitialised value in sanitizer builds.
  std::string notification_;
  bool notifies_ = false;
  gpurdma_stream *after_ = nullptr;
};

/// Memory that a peer has published, and this side has opened.
class Remote : public Handle<gpurdma_remote, gpurdma_remote_destroy> {
 public:
  using Handle::Handle;
  gpurdma_remote_info info() const { return detail::query<gpurdma_remote_info>(gpurdma_remote_query, get()); }
};

/// A connection to another endpoint. The destructor does not disconnect it: call remove() for that.
class Peer : public Handle<gpurdma_peer, gpurdma_peer_destroy> {
 public:
  using Handle::Handle;

  Remote open(const std::string &name, Timeout timeout = default_timeout) const {
    return Remote(detail::get<gpurdma_remote *>(gpurdma_remote_open, get(), name.c_str(), timeout.count()));
  }
  void notify(std::string_view bytes) const { check(gpurdma_peer_notify(get(), bytes.data(), bytes.size())); }
  void flush(Timeout timeout = default_timeout) const { check(gpurdma_peer_flush(get(), timeout.count())); }
  /// Makes later work on `stream` wait until a total of `count` notifications have arrived from this peer.
  void precede(const Stream &stream, uint64_t count) const {
    check(gpurdma_peer_precede_stream(get(), count, stream.get()));
  }
  void remove() const { check(gpurdma_peer_remove(get())); }

  gpurdma_peer_info info() const { return detail::query<gpurdma_peer_info>(gpurdma_peer_query, get()); }
  gpurdma_transfer_counters counters() const {
    return detail::query<gpurdma_transfer_counters>(gpurdma_peer_counters, get());
  }
};

struct Notification {
  explicit Notification(const gpurdma_notification &raw)
      : peer_id(raw.peer_id),
        peer_name(raw.peer_name),
        is_peer_lost(raw.kind == GPURDMA_NOTIFICATION_PEER_LOST),
        bytes(reinterpret_cast<const char *>(raw.bytes), raw.length - is_peer_lost) {}

  uint64_t peer_id;
  std::string peer_name;
  bool is_peer_lost;
  /// What the peer sent, or why it is lost.
  std::string bytes;
};

/// A process's end of one-sided transfers.
class Endpoint : public Handle<gpurdma_endpoint, gpurdma_endpoint_destroy> {
 public:
  using Handle::Handle;
  explicit Endpoint(const std::string &name,
                    const gpurdma_endpoint_options &options = sized<gpurdma_endpoint_options>())
      : Handle(detail::get<gpurdma_endpoint *>(gpurdma_endpoint_create, name.c_str(), &options)) {}

  gpurdma_endpoint_address address() const {
    return detail::get<gpurdma_endpoint_address>(gpurdma_endpoint_export, get());
  }
  Peer add_peer(const gpurdma_endpoint_address &address) const {
    return Peer(detail::get<gpurdma_peer *>(gpurdma_endpoint_add_peer, get(), &address));
  }
  Peer connect(const std::string &host, uint32_t port, Timeout timeout = default_timeout) const {
    return Peer(
        detail::get<gpurdma_peer *>(gpurdma_endpoint_connect, get(), host.c_str(), port, timeout.count()));
  }
  Peer find_peer(const std::string &name) const {
    return Peer(detail::get<gpurdma_peer *>(gpurdma_endpoint_find_peer, get(), name.c_str()));
  }

  Notification receive(Timeout timeout = default_timeout) const {
    gpurdma_notification raw;
    check(gpurdma_endpoint_receive(get(), timeout.count(), &raw));
    return Notification(raw);
  }
  std::optional<Notification> poll() const {
    gpurdma_notification raw;
    if (!detail::get<bool>(gpurdma_endpoint_poll, get(), &raw)) return std::nullopt;
    return Notification(raw);
  }
  int fd() const { return detail::get<int>(gpurdma_endpoint_fd, get()); }

  gpurdma_endpoint_info info() const {
    return detail::query<gpurdma_endpoint_info>(gpurdma_endpoint_query, get());
  }
  /// The name and the counters of each card that it has opened.
  std::vector<std::pair<std::string, gpurdma_transfer_counters>> card_counters() const {
    std::vector<std::pair<std::string, gpurdma_transfer_counters>> all;
    for (uint32_t index = 0, count = info().card_count; index < count; index++) {
      gpurdma_card_name card;
      auto counters =
          detail::query<gpurdma_transfer_counters>(gpurdma_endpoint_card_counters, get(), index, &card);
      all.emplace_back(card.name, counters);
    }
    return all;
  }
};

/// A named range of memory that peers can open. The destructor revokes their access.
class [[nodiscard]] Publication : public Handle<gpurdma_publication, gpurdma_publication_destroy> {
 public:
  using Handle::Handle;
  void revoke(Timeout timeout = default_timeout) const {
    check(gpurdma_publication_revoke(get(), timeout.count()));
  }
};

/// Memory that is registered with an endpoint. `flags` has GPURDMA_MEMORY_* flags.
class Memory : public Handle<gpurdma_memory, gpurdma_memory_destroy> {
 public:
  using Handle::Handle;

  /// Allocates zeroed memory on the host or, if you pass a context, on its device.
  static Memory allocate(const Endpoint &endpoint, size_t bytes, uint32_t flags = 0) {
    return make(gpurdma_memory_allocate, endpoint, nullptr, bytes, flags);
  }
  static Memory allocate(const Endpoint &endpoint, const Context &context, size_t bytes, uint32_t flags = 0) {
    return make(gpurdma_memory_allocate, endpoint, context.get(), bytes, flags);
  }

  /// Registers your own memory, which must outlive the result. For GPU memory, pass the context.
  static Memory over(const Endpoint &endpoint, void *address, size_t bytes, uint32_t flags = 0) {
    return make(gpurdma_memory_register, endpoint, nullptr, address, bytes, flags);
  }
  static Memory over(const Endpoint &endpoint, const Context &context, void *address, size_t bytes,
                     uint32_t flags = 0) {
    return make(gpurdma_memory_register, endpoint, context.get(), address, bytes, flags);
  }
  static Memory over(const Endpoint &endpoint, const Tensor &tensor, uint32_t flags = 0) {
    return make(gpurdma_memory_from_tensor, endpoint, tensor.get(), flags);
  }
  static Memory over(const Endpoint &endpoint, const Exchange &exchange, size_t buffer, gpurdma_side side,
                     uint32_t flags = 0) {
    return make(gpurdma_memory_from_exchange, endpoint, exchange.get(), buffer, side, flags);
  }

  Publication publish(const std::string &name, uint32_t access) const {
    return publish(name, 0, info().bytes, access);
  }
  Publication publish(const std::string &name, size_t offset, size_t bytes, uint32_t access) const {
    return Publication(detail::get<gpurdma_publication *>(gpurdma_memory_publish, get(), name.c_str(), offset,
                                                          bytes, access));
  }

  /// These start a transfer. Without `pieces`, it covers all of this memory.
  Transfer write(const Remote &to, const TransferOptions &options = {}) const {
    return post(gpurdma_transfer_write, to, nullptr, options);
  }
  Transfer write(const Remote &to, const Pieces &pieces, const TransferOptions &options = {}) const {
    return post(gpurdma_transfer_write, to, &pieces, options);
  }
  Transfer read(const Remote &from, const TransferOptions &options = {}) const {
    return post(gpurdma_transfer_read, from, nullptr, options);
  }
  Transfer read(const Remote &from, const Pieces &pieces, const TransferOptions &options = {}) const {
    return post(gpurdma_transfer_read, from, &pieces, options);
  }

  gpurdma_path_info path(const Remote &remote) const {
    return detail::query<gpurdma_path_info>(gpurdma_memory_path, get(), remote.get());
  }
  gpurdma_memory_info info() const { return detail::query<gpurdma_memory_info>(gpurdma_memory_query, get()); }
  template <class T = void>
  T *data() const {
    return static_cast<T *>(info().address);
  }
  void begin_read(Timeout timeout = default_timeout) const {
    check(gpurdma_memory_begin_read(get(), timeout.count()));
  }
  void begin_write(Timeout timeout = default_timeout) const {
    check(gpurdma_memory_begin_write(get(), timeout.count()));
  }

 private:
  template <class Function, class... Inputs>
  static Memory make(Function function, const Endpoint &endpoint, Inputs... inputs) {
    return Memory(detail::get<gpurdma_memory *>(function, endpoint.get(), inputs...));
  }

  template <class Function>
  Transfer post(Function function, const Remote &remote, const Pieces *pieces,
                const TransferOptions &options) const {
    if (pieces && !*pieces)
      throw Error(GPURDMA_ERROR_INVALID_HANDLE, "the pieces are empty, or were moved from");
    gpurdma_transfer_options raw = options.raw();
    return Transfer(detail::get<gpurdma_transfer *>(function, get(), remote.get(),
                                                    pieces ? pieces->get() : nullptr, &raw));
  }
};

}  // namespace gpurdma

#endif
