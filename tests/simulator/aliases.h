// CPU tensors over the device's memory, so that a CPU kernel can work on it.
#pragma once
#include <c10/core/CPUAllocator.h>

#include "backend.h"

// The aliases of one call. Tensors that share a storage on one side share one on the other.
class Aliases {
 public:
  Storage on_host(const Storage& storage) {
    for (auto& [device, host] : storages) {
      if (device.is_alias_of(storage)) return host;
    }
    DataPtr borrowed(const_cast<void*>(storage.data()), Device(kCPU));
    Storage host(Storage::use_byte_size_t(), storage.nbytes(), std::move(borrowed), GetCPUAllocator(), true);
    return storages.emplace_back(storage, host).second;
  }

  Tensor on_host(const Tensor& tensor) {
    if (tensor.is_cpu()) return tensor;
    for (auto& [device, host] : tensors) {
      if (device.is_same(tensor)) return host;
    }
    return tensors.emplace_back(tensor, over(on_host(tensor.storage()), DispatchKey::CPU, tensor)).second;
  }

  Tensor on_device(const Tensor& tensor) {
    for (auto& [device, host] : tensors) {
      if (host.is_same(tensor)) return device;
    }
    return over(on_device(tensor.storage()), DispatchKey::PrivateUse1, tensor);
  }

  // Repeat on the device what the kernel did to its arguments' storages and shapes.
  void write_back() {
    for (auto& [device, host] : storages) {
      if (host.data() != device.data() || host.nbytes() != device.nbytes()) {
        device.set_data_ptr_noswap(device_copy(host));
        device.set_nbytes(host.nbytes());
      }
    }
    for (auto& [device, host] : tensors) {
      auto* impl = device.unsafeGetTensorImpl();
      if (auto storage = on_device(host.storage()); !storage.is_alias_of(device.storage())) {
        impl->set_storage_keep_dtype(storage);
      }
      if (device.sizes() != host.sizes() || device.strides() != host.strides() ||
          device.storage_offset() != host.storage_offset()) {
        impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      }
    }
  }

 private:
  Storage on_device(const Storage& storage) {
    for (auto& [device, host] : storages) {
      if (host.is_alias_of(storage)) return device;
    }
    for (auto& [device, host] : results) {
      if (host.is_alias_of(storage)) return device;
    }
    Storage device(Storage::use_byte_size_t(), storage.nbytes(), device_copy(storage), &device_memory, true);
    return results.emplace_back(device, storage).first;
  }

  static DataPtr device_copy(const Storage& host) {
    auto copy = device_memory.allocate(host.nbytes());
    if (host.nbytes()) std::memcpy(copy.get(), host.data(), host.nbytes());
    return copy;
  }

  static Tensor over(const Storage& storage, DispatchKey key, const Tensor& like) {
    auto tensor = at::detail::make_tensor<TensorImpl>(Storage(storage), DispatchKeySet(key), like.dtype());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
    tensor._set_conj(like.is_conj());
    tensor._set_neg(like.is_neg());
    return tensor;
  }

  // Each pair is (device, host).
  std::vector<std::pair<Storage, Storage>> storages, results;
  std::vector<std::pair<Tensor, Tensor>> tensors;
};
