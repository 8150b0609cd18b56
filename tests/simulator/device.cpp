// The simulated device's kernels. Each op runs its CPU kernel, under the rules that CUDA or MPS would apply.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "aliases.h"

using Names = std::set<std::string>;

static const Names LAUNCH_NOTHING = {
    "empty", "empty_strided", "as_strided", "view", "_reshape_alias", "unfold",
    "view_as_real", "view_as_complex", "set_", "resize_", "is_set_to"};
// The host needs their values, or the size of their result.
static const Names WAIT = {
    "_local_scalar_dense", "nonzero", "masked_select", "equal",
    "_unique2", "unique_dim", "unique_consecutive", "bincount"};
static const Names TAKE_HOST_INDICES = {"index", "index_put_", "_index_put_impl_", "_unsafe_index"};
static const Names TAKE_HOST_LENGTHS = {"_ctc_loss", "_ctc_loss_backward", "_pack_padded_sequence"};
static const Names REFUSE_HOST_SCALARS = {"cat", "stack", "dot", "mm", "gather", "take"};
// They check values inside the kernel.
static const Names ASSERT = {
    "_assert_async", "binary_cross_entropy", "multinomial", "bernoulli_", "bernoulli", "nll_loss_forward",
    "nll_loss2d_forward", "index", "index_select", "gather", "scatter", "scatter_", "_index_put_impl_"};

static const DispatchKeySet ABOVE_KERNELS =
    autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset | python_ks;

// Return `value` with `change` applied to each tensor in it.
template <class Change>
static IValue map_tensors(const IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto items = value.toListRef();
  if (std::none_of(items.begin(), items.end(), [](auto& item) { return item.isTensor(); })) return value;
  impl::GenericList changed(value.toList().elementType());
  for (auto& item : items) changed.push_back(map_tensors(item, change));
  return changed;
}

// A foreach op is one launch only if its tensors have one dtype. Otherwise CUDA loops over them.
static int64_t launches_of(const std::string& name, const Stack& arguments) {
  if (!name.starts_with("_foreach_")) return 1;
  std::set<ScalarType> dtypes;
  for (auto& item : arguments[0].toListRef()) dtypes.insert(item.toTensor().scalar_type());
  return dtypes.size() > 1 ? arguments[0].toListRef().size() : 1;
}

static Tensor operand_on_host(
    const std::string& name, const Argument& argument, const Tensor& tensor, Aliases& aliases) {
  const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
  const bool is_index = TAKE_HOST_INDICES.count(name) && argument.name() == "indices";
  if (is_index && (tensor.is_cpu() || tensor.scalar_type() == kBool)) sync(name);
  if (tensor.is_cpu()) {
    const bool is_scalar = !tensor.dim() && !is_written && !REFUSE_HOST_SCALARS.count(name);
    TORCH_CHECK(
        is_scalar || is_index || TAKE_HOST_LENGTHS.count(name),
        "Expected all tensors to be on the same device, but found at least two devices, sim:0 and cpu! (",
        argument.name(), " of ", name, ")");
  } else if (is_written && name.starts_with("_foreach_") && !tensor.is_inference()) {
    tensor.unsafeGetTensorImpl()->bump_version();  // CUDA's foreach kernels count their own writes.
  }
  return aliases.on_host(tensor);
}

// Swaps the CPU's random state with the device's, for as long as it lives.
struct DeviceRandomState {
  explicit DeviceRandomState(bool is_needed) : is_needed(is_needed) { swap(); }
  ~DeviceRandomState() { swap(); }

  void swap() {
    if (!is_needed) return;
    at::Generator host = at::detail::getDefaultCPUGenerator();
    auto state = host.get_state();
    host.set_state(generator.get_state());
    generator.set_state(state);
  }

  const bool is_needed;
};

// Run an op whose CPU kernel raises where CUDA's would return, and fail every later call.
static void run_with_asserts(const OperatorHandle& op, Stack* stack) {
  Stack arguments = *stack;
  try {
    op.callBoxed(stack);
  } catch (const Error& error) {
    if (std::strstr(error.what_without_backtrace(), "shape")) throw;  // The host checks shapes.
    auto valid = [](const Tensor& tensor) {
      return tensor.clone().fill_(tensor.is_floating_point() ? 0.5 : tensor.scalar_type() == kBool);
    };
    stack->clear();
    for (auto& argument : arguments) stack->push_back(map_tensors(argument, valid));
    op.callBoxed(stack);
    Lock lock(mutex);
    switches["dead"] = 1;
  }
}

// Metal's `max` returns the operand that is not NaN, and so may any kernel that is built on it.
static void drop_nans_from_inf_norm(Stack& arguments) {
  if (arguments[1].toScalar().toDouble() == INFINITY) {
    arguments[0] = arguments[0].toTensor().nan_to_num(0, INFINITY, -INFINITY);
  }
}

static void kernel(const OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const std::string name = schema.name().substr(schema.name().find("::") + 2);
  Stack values = torch::jit::pop(*stack, schema.arguments().size());
  TORCH_CHECK_NOT_IMPLEMENTED(
      !is_on("lacks:" + name), "The operator '", schema.name(), "' is not implemented for this device.");
  if (!LAUNCH_NOTHING.count(name)) launch(name, launches_of(name, values));
  if (WAIT.count(name)) sync(name);

  Aliases aliases;
  for (size_t at = 0; at < values.size(); at++) {
    auto& value = values[at];
    if (value.isDevice()) {
      value = Device(kCPU);
    } else if (value.isStorage()) {
      value = aliases.on_host(value.toStorage());
    } else {
      value = map_tensors(value, [&](const Tensor& tensor) {
        return operand_on_host(name, schema.arguments()[at], tensor, aliases);
      });
    }
  }
  {
    impl::ExcludeDispatchKeyGuard below(ABOVE_KERNELS);
    DeviceRandomState random(is_on("own_rng") && op.hasTag(at::Tag::nondeterministic_seeded));
    if (name == "linalg_vector_norm" && is_on("max_drops_nan")) drop_nans_from_inf_norm(values);
    if (ASSERT.count(name) && is_on("asserts")) {
      run_with_asserts(op, &values);
    } else {
      op.callBoxed(&values);
    }
  }
  aliases.write_back();
  for (auto& result : values) {
    stack->push_back(map_tensors(result, [&](const Tensor& tensor) {
      const bool is_double = tensor.scalar_type() == kDouble || tensor.scalar_type() == kComplexDouble;
      TORCH_CHECK_TYPE(!(is_double && is_on("no_float64")), "This device does not support float64.");
      return aliases.on_device(tensor);
    }));
  }
}

static Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  launch("copy");
  if (source.is_cpu() != target.is_cpu() && !non_blocking) sync(target.is_cpu() ? "to_host" : "to_device");
  impl::ExcludeDispatchKeyGuard below(ABOVE_KERNELS);
  Aliases aliases;
  Tensor from = aliases.on_host(source), to = aliases.on_host(target);
  if (non_blocking && target.is_cpu() && target.is_contiguous() && is_pinned(target.storage().data())) {
    auto values = to.clone().copy_(from);
    Lock lock(mutex);
    in_flight.emplace_back(to, values);
  } else {
    to.copy_(from);
  }
  return target;
}

template <ScalarType DTYPE>
static void autocast(const OperatorHandle& op, Stack* stack) {
  impl::ExcludeDispatchKeyGuard off(DispatchKey::AutocastPrivateUse1);
  for (size_t at = stack->size() - op.schema().arguments().size(); at < stack->size(); at++) {
    (*stack)[at] = map_tensors((*stack)[at], [](const Tensor& tensor) {
      const bool is_cast = !tensor.is_cpu() && tensor.is_floating_point() && tensor.scalar_type() != kDouble;
      return is_cast ? tensor.to(DTYPE) : tensor;
    });
  }
  op.callBoxed(stack);
}

using torch::CppFunction;
using torch::Library;
TORCH_LIBRARY_IMPL(_, PrivateUse1, all) { all.fallback(CppFunction::makeFromBoxedFunction<&kernel>()); }
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, all) { all.fallback(CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, PrivateUse1, aten) { aten.impl("_copy_from", &copy_from); }

// Python calls these through ctypes, so that no dispatch mode sees them.
extern "C" {

void start(GeneratorImpl* device_generator) {
  generator = at::Generator(intrusive_ptr<GeneratorImpl>::reclaim_copy(device_generator));
  SetAllocator(DEVICE.type(), &device_memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

void use_cpu_kernel(const char* op) {
  static Library library(Library::IMPL, "aten", DispatchKey::PrivateUse1, __FILE__, __LINE__);
  library.impl(op, CppFunction::makeFromBoxedFunction<&kernel>());
}

void autocast_op(const char* op, bool to_half) {
  static Library library(Library::IMPL, "aten", DispatchKey::AutocastPrivateUse1, __FILE__, __LINE__);
  library.impl(
      op,
      to_half ? CppFunction::makeFromBoxedFunction<&autocast<kHalf>>()
              : CppFunction::makeFromBoxedFunction<&autocast<kFloat>>());
}

void set_switch(const char* name, bool value) {
  Lock lock(mutex);
  switches[name] = value;
}

bool get_switch(const char* name) { return is_on(name); }

const char* take_counts() {
  static std::string text;
  Lock lock(mutex);
  text.clear();
  for (auto& [name, number] : counts) text += name + " " + std::to_string(number) + "\n";
  counts.clear();
  return text.c_str();
}
}
