// What the simulated device remembers: its switches, its counts, and the copies that have not landed.
#pragma once
#include <ATen/core/Tensor.h>

#include <cstring>
#include <map>
#include <mutex>
#include <set>

using namespace c10;
using at::Tensor;
using Lock = std::lock_guard<std::recursive_mutex>;

static const Device DEVICE(DeviceType::PrivateUse1, 0);
static std::recursive_mutex mutex;
static std::map<std::string, int64_t> counts, switches;
// Non-blocking copies to the host, as (target, values).
static std::vector<std::pair<Tensor, Tensor>> in_flight;

static bool is_on(const std::string& name) {
  Lock lock(mutex);
  return switches[name];
}

static void count(const std::string& kind, const std::string& detail, int64_t times = 1) {
  Lock lock(mutex);
  counts[kind] += times;
  counts[kind + ":" + detail] += times;
}

// After a device-side assert, CUDA fails every later call with this message.
static void check_alive() {
  TORCH_CHECK(
      !is_on("dead"),
      "CUDA error: device-side assert triggered\n"
      "CUDA kernel errors might be asynchronously reported at some other API call, "
      "so the stacktrace below might be incorrect.");
}

static void launch(const std::string& name, int64_t times = 1) {
  check_alive();
  count("launch", name, times);
}

static void sync(const std::string& why) {
  check_alive();
  count("sync", why);
  TORCH_CHECK(!is_on("capturing"), "CUDA error: operation not permitted when stream is capturing");
  Lock lock(mutex);
  for (auto& [target, values] : in_flight) {
    std::memcpy(target.data_ptr(), values.data_ptr(), target.nbytes());
  }
  in_flight.clear();
}
