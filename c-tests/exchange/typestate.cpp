// The C++ exchange types: what they do, and what does not compile.
#include <future>

#include "check.hpp"
#include "kit.h"

using namespace gpurdma;

COMPILES(reads_field, value->step);
COMPILES(dereferences, *value);
COMPILES(resizes, value.resize(0, 1));
COMPILES(imports, value.import_from(0, 0, "", 1));
COMPILES(exports, value.export_to(0, 0, 1, nullptr));
COMPILES(goes_to_device, std::move(value).to_device());
COMPILES(goes_to_device_unconsumed, value.to_device());
COMPILES(goes_to_host, std::move(value).to_host_async());
COMPILES(goes_to_host_unconsumed, value.to_host_async());
COMPILES(waits, std::move(value).wait());
COMPILES(waits_unconsumed, value.wait());
COMPILES(lends, value.lend());
COMPILES(writes_through, value.device->step = 1);

template <class T, bool host, bool device, bool pending>
constexpr bool allows_exactly =
    reads_field<T> == host &&dereferences<T> == host &&resizes<T> == host &&imports<T> == host &&exports<T> ==
        host &&goes_to_device<T> == host &&lends<T> == device &&goes_to_host<T> == device &&waits<T> ==
        pending &&
    !goes_to_device_unconsumed<T> && !goes_to_host_unconsumed<T> && !waits_unconsumed<T> &&
    !std::is_copy_constructible_v<T> && std::is_nothrow_move_constructible_v<T>;

static_assert(allows_exactly<OnHost<sample>, true, false, false>);
static_assert(allows_exactly<Pending<OnDevice<sample>>, false, true, true>);
static_assert(allows_exactly<OnDevice<sample>, false, true, false>);
static_assert(allows_exactly<Pending<OnHost<sample>>, false, false, true>);
static_assert(!std::is_constructible_v<OnHost<sample>, OnDevice<sample>>);
static_assert(!std::is_assignable_v<OnHost<sample> &, Pending<OnHost<sample>>>);
static_assert(!std::is_assignable_v<Exchange &, OnDevice<sample>>);
static_assert(writes_through<Loan<sample>> && !writes_through<Loan<const sample>>);

constexpr size_t BYTES = 1000;

static OnHost<sample> make(const Context &owner) {
  return {owner,
          {buffer(&sample::input, BYTES, GPURDMA_DIRECTION_TO_DEVICE),
           buffer<unsigned char>(offsetof(sample, nested.both), BYTES),
           buffer(&sample::output, BYTES, GPURDMA_DIRECTION_TO_HOST)}};
}

static void a_queued_round_trip() {
  Context owner;
  Stream stream(owner), follower = Stream::of(owner);
  OnHost<sample> host = make(owner);
  memset(host->input, 4, BYTES);
  stall(stream.get());

  auto going = std::move(host).to_device_async(stream);
  THROWS(host->step, INVALID_HANDLE);
  Loan<sample> loan = going.lend_mutable(stream);
  device_copy(stream.get(), loan.image->output, loan.image->input, BYTES);
  auto returning = std::move(going).to_host_async(stream);
  std::promise<gpurdma_status> told;
  auto telling = told.get_future();
  returning.notify([told = std::move(told)](gpurdma_status status) mutable { told.set_value(status); });
  returning.precede(follower);
  CHECK(!returning.poll());
  THROWS(follower.synchronize(Timeout(5)), TIMEOUT);
  THROWS(std::move(returning).wait(Timeout(5)), TIMEOUT);

  resume();
  host = std::move(returning).wait();
  CHECK(all_are(host->output, 4, BYTES) && telling.get() == GPURDMA_OK);
}

static void buffers_loans_and_streams() {
  Context owner;
  Stream stream(owner), other(owner);
  OnHost<sample> host = make(owner);
  char adopted[] = "adopted", seen[8] = {};
  host.adopt(BOTH, adopted, nullptr, sizeof adopted);
  host.resize(INPUT, 4);
  host.import_from(INPUT, 0, "abc", 4);
  CHECK(host.buffer_info(INPUT).bytes == 4 && host.info().buffer_count == 3);

  OnDevice<sample> device = std::move(host).to_device();
  Loan<sample> loan = device.lend_mutable(stream);
  device_copy(stream.get(), loan.image->nested.both, loan.image->input, 3);
  device.end_loan(stream);
  device.mark_rest_clean();
  device.mark_dirty(BOTH, 1, 2);
  CHECK(device.lend().device == loan.device);
  host = std::move(device).to_host();
  host.export_to(BOTH, 0, sizeof seen, seen);
  CHECK(!strcmp(seen, "abcpted") && (stream.native() != nullptr) == on_gpu);

  int order = 0;
  stream.launch_host([&] { order = 1; });
  other.wait_for(stream);
  other.launch_host([&] { order *= 2; });
  other.synchronize();
  CHECK(order == 2);
  Stream taken = std::move(other);
  THROWS(std::move(host).to_device_async(other), INVALID_HANDLE);
  THROWS(OnHost<sample>(owner, {buffer<double>(8, SIZE_MAX / 8 + 2)}), LIMIT);
  CHECK(host->step == 0);
}

int main(int argc, char **argv) {
  const test_case cases[] = {CASE(a_queued_round_trip), CASE(buffers_loans_and_streams)};
  return kit_main(cases, COUNT(cases), argc, argv);
}
