// A second torch device for the tests. It computes with the CPU's kernels, and is as strict as a GPU.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>
#include <thread>

namespace {

constexpr auto TOY = c10::DeviceType::PrivateUse1;

// Never destroyed: tensors are still freed while the process exits.
struct Machine {
  std::mutex lock;
  std::map<std::string, int64_t> figures;
  std::map<const void*, size_t> blocks, pinned;
  std::optional<at::Generator> generator;
  std::thread::id trainer;
}& machine = *new Machine;

thread_local c10::DeviceIndex current = 0;
thread_local int kernels_open = 0;

int64_t figure(std::string name) {
  std::lock_guard guard(machine.lock);
  return machine.figures[name];
}

void set_figure(std::string name, int64_t value) {
  std::lock_guard guard(machine.lock);
  machine.figures[name] = value;
}

// The first process and thread to use the device own it.
void touch() {
  std::lock_guard guard(machine.lock);
  auto& pid = machine.figures["pid"];
  if (pid == 0) {
    pid = getpid();
    machine.trainer = std::this_thread::get_id();
  }
  TORCH_CHECK(pid == getpid(), "toy error: the device was started before this process was forked");
  machine.figures["uses_by_other_threads"] += machine.trainer != std::this_thread::get_id();
}

void note_wait() {
  if (kernels_open == 0) set_figure("waits", figure("waits") + 1);
}

struct Memory final : c10::Allocator {
  explicit Memory(bool on_host) : on_host(on_host) {}

  c10::DataPtr allocate(size_t bytes) override {
    touch();
    void* data = c10::alloc_cpu(std::max<size_t>(bytes, 1));
    std::lock_guard guard(machine.lock);
    (on_host ? machine.pinned : machine.blocks)[data] = bytes;
    if (!on_host) {
      auto& peak = machine.figures["peak"];
      peak = std::max(peak, machine.figures["allocated"] += bytes);
    }
    return {data, data, release, on_host ? c10::Device(c10::kCPU) : c10::Device(TOY, current)};
  }

  static void release(void* data) {
    std::lock_guard guard(machine.lock);
    if (auto block = machine.blocks.extract(data)) machine.figures["allocated"] -= block.mapped();
    machine.pinned.erase(data);
    c10::free_cpu(data);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }

  bool on_host;
} device_memory(false), pinned_memory(true);

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard guard(machine.lock);
    return machine.pinned.count(data);
  }
};

// One stream for each device. While the figure "busy" is set, no event is reached.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return TOY; }
  c10::DeviceIndex deviceCount() const noexcept override { return figure("devices"); }
  c10::Device getDevice() const override { return {TOY, current}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  c10::Stream getStream(c10::Device device) const override { return c10::Stream(c10::Stream::DEFAULT, device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override { *event = &machine; }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return !figure("busy"); }
  void synchronizeEvent(void*) const override { note_wait(); }
  void synchronizeStream(const c10::Stream&) const override { note_wait(); }
  void synchronizeDevice(c10::DeviceIndex) const override { note_wait(); }
};

template <class Make>
at::Tensor make_on(std::optional<c10::Device> device, std::optional<c10::ScalarType> given, Make make) {
  auto dtype = given.value_or(c10::get_default_dtype_as_scalartype());
  TORCH_CHECK_TYPE(dtype != at::kDouble || !figure("lacks_float64"), "toy error: this device has no float64");
  c10::OptionalDeviceGuard guard(device);
  return make(c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), dtype);
}

at::Tensor new_dense(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                     std::optional<c10::Device> device, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  return make_on(device, dtype, [&](auto keys, auto type) {
    return at::detail::empty_generic(sizes, &device_memory, keys, type, format);
  });
}

at::Tensor new_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<c10::ScalarType> dtype,
                       std::optional<c10::Layout>, std::optional<c10::Device> device, std::optional<bool>) {
  return make_on(device, dtype, [&](auto keys, auto type) {
    return at::detail::empty_strided_generic(sizes, strides, &device_memory, keys, type);
  });
}

// The same bytes, as a CPU tensor.
at::Tensor mapped(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  touch();
  c10::DataPtr bytes(tensor.storage().mutable_data(), c10::Device(c10::kCPU));
  c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(bytes));
  auto alias = at::empty({0}, at::TensorOptions(tensor.dtype()));
  return alias.set_(storage, tensor.storage_offset(), tensor.sizes(), tensor.strides());
}

at::Tensor transfer(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  if (target.is_cpu() && !non_blocking) note_wait();
  mapped(target).copy_(mapped(source));
  return target;
}

const at::Tensor& reshape_storage(const at::Tensor& tensor, c10::IntArrayRef sizes, std::optional<c10::MemoryFormat>) {
  if (!tensor.sizes().equals(sizes)) {
    auto fresh = at::empty(sizes, tensor.options());
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, fresh.strides(), 0);
  }
  return tensor;
}

at::Tensor transfer_resized(const at::Tensor& source, const at::Tensor& target) {
  return transfer(source, target.resize_(source.sizes()), false);
}

c10::Scalar read_number(const at::Tensor& tensor) {
  note_wait();
  return mapped(tensor).item();
}

// While a kernel runs, the device's generator stands in for the CPU's.
struct Kernel {
  explicit Kernel(bool draws) : draws(draws) { ++kernels_open, swap(); }
  ~Kernel() { --kernels_open, swap(); }
  void swap() {
    if (!draws) return;
    auto host = at::detail::getDefaultCPUGenerator();
    auto state = host.get_state();
    host.set_state(machine.generator->get_state());
    machine.generator->set_state(state);
  }
  bool draws;
};

void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  for (const auto& argument : arguments) {
    bool stray = argument.isTensor() && argument.toTensor().defined() && argument.toTensor().is_cpu();
    TORCH_CHECK(!stray || argument.toTensor().dim() == 0, "toy error: ", name, " was given a tensor on the CPU");
  }
  // Two of the kernels that CUDA has no deterministic form of.
  if (name == "aten::_adaptive_avg_pool2d_backward")
    at::globalContext().alertNotDeterministic("adaptive_avg_pool2d_backward_toy");
  if (name == "aten::nll_loss2d_forward" && arguments[3].toInt() != at::Reduction::None)
    at::globalContext().alertNotDeterministic("nll_loss2d_forward_out_toy_template");
  Kernel kernel(op.hasTag(at::Tag::nondeterministic_seeded));
  at::native::cpu_fallback(op, stack);
}

void start(at::Generator generator) {
  machine.generator = generator;
  c10::SetAllocator(TOY, &device_memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace

TORCH_LIBRARY(toy, library) {
  library.def("start", start);
  library.def("figure", figure);
  library.def("set_figure", set_figure);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", new_dense);
  library.impl("empty_strided", new_strided);
  library.impl("resize_", reshape_storage);
  library.impl("_copy_from", transfer);
  library.impl("_copy_from_and_resize", transfer_resized);
  library.impl("_local_scalar_dense", read_number);
  library.impl("view", at::native::view);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_kernel>());
}
