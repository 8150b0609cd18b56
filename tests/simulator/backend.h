// What torch asks of any backend: memory, a device guard with streams, and a generator.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "state.h"

static std::set<const void*> pinned_addresses;
static at::Generator generator;

static void free_pinned(void* address) {
  Lock lock(mutex);
  pinned_addresses.erase(address);
  free(address);
}

struct Memory final : Allocator {
  explicit Memory(bool is_pinned) : is_pinned(is_pinned) {}

  DataPtr allocate(size_t size) override {
    void* address = size ? aligned_alloc(64, (size + 63) / 64 * 64) : nullptr;
    if (address) {
      std::memset(address, is_on("dirty") ? 0xff : 0, size);  // All ones are NaN in every float type.
    }
    if (!is_pinned) {
      return {address, address, free, DEVICE};
    }
    Lock lock(mutex);
    pinned_addresses.insert(address);
    return {address, address, free_pinned, Device(kCPU)};
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    std::memcpy(target, source, size);
  }

  const bool is_pinned;
};
static Memory device_memory(false), pinned_memory(true);

static bool is_pinned(const void* address) {
  Lock lock(mutex);
  return address && pinned_addresses.count(address);
}

// There is one device with one stream, and its work is done as soon as it is launched.
struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return DEVICE.type(); }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device exchangeDevice(Device) const override { return DEVICE; }
  Device getDevice() const override { return DEVICE; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, DEVICE); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override { sync("synchronize"); }
  void synchronizeDevice(const DeviceIndex) const override { sync("synchronize"); }
  void synchronizeEvent(void*) const override { sync("synchronize"); }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  Device getDeviceFromPtr(void*) const override { return DEVICE; }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override { return generator; }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }

  void resizePrivateUse1Bytes(const Storage& storage, size_t size) const override {
    auto resized = device_memory.allocate(size);
    if (size && storage.nbytes()) {
      std::memcpy(resized.get(), storage.data(), std::min(size, storage.nbytes()));
    }
    storage.set_data_ptr_noswap(std::move(resized));
    storage.set_nbytes(size);
  }
};
