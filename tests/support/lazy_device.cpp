// An accelerator for torch that does its work as late as a GPU may: when something waits for it.
//
// A real GPU usually wins the race that a missing wait leaves open. This one always loses it, so
// the bug shows as stale data on every run. In the other ways that matter here it is like CUDA:
//
// - There are two devices. Each thread has a current one, and a current stream on each.
// - A copy to or from the host waits for its stream unless it is `non_blocking`, and one into
//   pageable memory always does. An op waits only if the host needs its result, as `item` does.
// - New memory holds garbage, and so does freed memory once its own stream has passed the free.
// - The host crashes if it follows a device's pointer.
//
// Every op is the CPU's own kernel, run on the memory behind the device's tensors. `devices.py`
// builds and loads this file.

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::IValue;
using c10::Stream;
using std::optional;

constexpr auto LAZY = c10::DeviceType::PrivateUse1;
constexpr DeviceIndex DEVICES = 2;
constexpr uintptr_t UNMAPPED = uintptr_t{1} << 54;  // added to each address on a device
constexpr int GARBAGE = 0x7B;

// Streams

// Queued work owns no tensor that Python has seen. Dropping one would take the GIL, which another
// thread may hold while it waits for the lock.
using Work = std::function<void()>;

struct Queue {
  std::deque<Work> waiting;
  size_t done = 0;
};

// A point in a stream, which is what an event records.
struct Mark {
  Stream stream;
  size_t count;
};

struct State {
  std::recursive_mutex lock;
  std::condition_variable_any resumed;
  std::deque<Queue> queues = std::deque<Queue>(DEVICES);  // by id; first the default streams
  std::map<const char*, size_t> pinned;
  std::map<std::string, int64_t> counters;
  bool is_paused = false;
};

State& state = *new State;  // never destroyed, as tensors are freed until the process ends
using Locked = std::unique_lock<std::recursive_mutex>;

thread_local DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[DEVICES] = {0, 1};

void count(const std::string& name, int64_t change) {
  Locked locked(state.lock);
  int64_t& peak = state.counters["peak " + name];
  peak = std::max(peak, state.counters[name] += change);
}

Device resolved(optional<Device> device) {
  return device && device->has_index() ? *device : Device(LAZY, current_device);
}

Stream stream_on(Device device) {
  device = resolved(device);
  return Stream(Stream::UNSAFE, device, current_streams[device.index()]);
}

Queue& queue_of(Stream stream) { return state.queues.at(static_cast<size_t>(stream.id())); }

Mark end_of(Stream stream) {
  Locked locked(state.lock);
  return {stream, queue_of(stream).done + queue_of(stream).waiting.size()};
}

void enqueue(Stream stream, Work work) {
  Locked locked(state.lock);
  queue_of(stream).waiting.push_back(std::move(work));
}

// Hides the calling thread's autograd and Python modes from the CPU's kernels.
struct OnHost {
  c10::impl::ForceDispatchKeyGuard keys{c10::DispatchKeySet(c10::DispatchKey::BackendSelect), {}};
  c10::InferenceMode inference;
};

void run_until(Mark mark) {
  OnHost on_host;
  Queue& queue = queue_of(mark.stream);
  while (queue.done < mark.count) {
    Work work = std::move(queue.waiting.front());
    queue.waiting.pop_front();
    queue.done++;
    work();
  }
}

void wait_for(Mark mark) {
  Locked locked(state.lock);
  count("waiting threads", 1);
  state.resumed.wait(locked, [] { return !state.is_paused; });
  count("waiting threads", -1);
  run_until(mark);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return LAZY; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return {LAZY, current_device}; }
  void uncheckedSetDevice(Device device) const noexcept override {
    current_device = resolved(device).index();
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < DEVICES, "there is no device ", device);
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return stream_on(device); }
  Stream getDefaultStream(Device device) const override {
    return Stream(Stream::UNSAFE, resolved(device), resolved(device).index());
  }
  Stream getNewStream(Device device, int) const override {
    Locked locked(state.lock);
    auto id = static_cast<c10::StreamId>(state.queues.size());
    state.queues.emplace_back();
    return Stream(Stream::UNSAFE, resolved(device), id);
  }
  Stream exchangeStream(Stream stream) const override {
    Stream before = stream_on(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return before;
  }
  void synchronizeStream(const Stream& stream) const override { wait_for(end_of(stream)); }
  void synchronizeDevice(DeviceIndex index) const override {
    Locked locked(state.lock);
    for (size_t id = 0; id < state.queues.size(); id++) {
      run_until(end_of(Stream(Stream::UNSAFE, {LAZY, index}, static_cast<c10::StreamId>(id))));
    }
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Mark*>(*event);
    *event = new Mark(end_of(stream));
  }
  void block(void* event, const Stream& stream) const override {
    enqueue(stream, [mark = *static_cast<Mark*>(event)] { run_until(mark); });
  }
  bool queryEvent(void* event) const override {
    Locked locked(state.lock);
    const Mark& mark = *static_cast<Mark*>(event);
    return queue_of(mark.stream).done >= mark.count;
  }
  void synchronizeEvent(void* event) const override { wait_for(*static_cast<Mark*>(event)); }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Mark*>(event);
  }
};

// Memory

// Queued work shares the bytes, so that a use after a free reads garbage and does not crash.
struct Allocation {
  std::shared_ptr<char[]> bytes;
  size_t size;
  optional<Stream> stream;  // none for pinned memory
};

void release(void* context) {
  std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
  auto size = static_cast<int64_t>(allocation->size);
  Locked locked(state.lock);
  if (allocation->stream) {
    count("device bytes", -size);
    enqueue(*allocation->stream, [freed = *allocation] {
      std::memset(freed.bytes.get(), GARBAGE, freed.size);
    });
  } else {
    count("pinned bytes", -size);
    state.pinned.erase(allocation->bytes.get());
  }
}

struct Allocator final : c10::Allocator {
  explicit Allocator(bool pins) : is_pinned(pins) {}

  c10::DataPtr allocate(size_t size) override {
    auto* allocation = new Allocation{std::shared_ptr<char[]>(new char[size + 1]), size, {}};
    char* start = allocation->bytes.get();
    std::memset(start, GARBAGE, size);
    Locked locked(state.lock);
    // Even pinning memory makes CUDA open the current device, which takes much of its memory.
    count("allocations on " + std::to_string(current_device), 1);
    count(is_pinned ? "pinned bytes" : "device bytes", static_cast<int64_t>(size));
    if (is_pinned) {
      state.pinned[start] = size;
      return {start, allocation, release, Device(c10::kCPU)};
    }
    Device device(LAZY, current_device);
    allocation->stream = stream_on(device);
    auto address = reinterpret_cast<uintptr_t>(start) + UNMAPPED;
    return {reinterpret_cast<void*>(address), allocation, release, device};
  }
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "not needed"); }

  const bool is_pinned;
};

Allocator device_allocator(false), pinned_allocator(true);

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* pointer) const override {
    Locked locked(state.lock);
    auto* address = static_cast<const char*>(pointer);
    auto next = state.pinned.upper_bound(address);
    if (next == state.pinned.begin()) {
      return false;
    }
    auto [start, size] = *std::prev(next);
    return address <= start + size;
  }
};

Allocation* allocation_of(const Tensor& tensor) {
  return tensor.storage().data_ptr().cast_context<Allocation>(release);
}

// Returns a new CPU tensor over the same memory. It owns that memory if it is ours.
Tensor host_view(const Tensor& tensor) {
  OnHost on_host;
  Allocation* allocation = allocation_of(tensor);
  auto bytes = allocation ? allocation->bytes : nullptr;
  auto address = reinterpret_cast<uintptr_t>(tensor.storage().data());
  auto* start = reinterpret_cast<char*>(address & ~UNMAPPED);
  start += tensor.storage_offset() * tensor.element_size();
  auto options = c10::TensorOptions().dtype(tensor.dtype());
  Tensor view = at::from_blob(start, tensor.sizes(), tensor.strides(), [bytes](void*) {}, options);
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

Tensor snapshot(const Tensor& tensor) {
  OnHost on_host;
  return host_view(tensor).clone();
}

// Ops

Tensor empty_strided(c10::IntArrayRef shape, c10::IntArrayRef strides,
                     optional<c10::ScalarType> dtype, optional<c10::Layout>,
                     optional<Device> device, optional<bool>) {
  c10::DeviceGuard guard(resolved(device));
  c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  auto type = c10::dtype_or_default(dtype);
  return at::detail::empty_strided_generic(shape, strides, &device_allocator, keys, type);
}

Tensor empty(c10::IntArrayRef shape, optional<c10::ScalarType> dtype, optional<c10::Layout>,
             optional<Device> device, optional<bool>, optional<c10::MemoryFormat> format) {
  c10::DeviceGuard guard(resolved(device));
  c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  auto type = c10::dtype_or_default(dtype);
  return at::detail::empty_generic(shape, &device_allocator, keys, type, format);
}

Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  Stream stream = stream_on(source.is_cpu() ? target.device() : source.device());
  bool crosses = target.device() != source.device();
  bool is_pageable = source.is_cpu() && !allocation_of(source);
  Tensor from = is_pageable ? snapshot(source) : host_view(source);
  enqueue(stream, [to = host_view(target), from, crosses] {
    to.copy_(from);
    count("transfers", crosses);
  });
  if (crosses && !(non_blocking && allocation_of(target))) {
    wait_for(end_of(stream));
  }
  return target;
}

// Maps the tensors in an op's argument or result, and puts the CPU in place of a device.
IValue mapped(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) {
    return change(value.toTensor());
  }
  if (value.isList()) {
    c10::impl::GenericList items(value.toList().elementType());
    for (const IValue& item : value.toListRef()) {
      items.push_back(mapped(item, change));
    }
    return items;
  }
  return value.isDevice() ? IValue(Device(c10::kCPU)) : value;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// For ops that touch no element, such as views, the CPU's kernels serve any device.
void change_metadata(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// Queues any other op. A trial on copies of the stale arguments first shows its results' shapes.
void queue_op(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& parameters = op.schema().arguments();
  const auto& returns = op.schema().returns();
  torch::jit::Stack arguments = torch::jit::pop(*stack, parameters.size());
  optional<Device> device;
  for (const IValue& argument : arguments) {
    mapped(argument, [&](const Tensor& tensor) {
      if (!tensor.is_cpu() || tensor.dim()) {
        TORCH_CHECK(device.value_or(tensor.device()) == tensor.device(), op.schema().name(),
                    " got tensors on ", *device, " and on ", tensor.device());
        device = tensor.device();
      }
      return tensor;
    });
  }
  c10::DeviceGuard guard(resolved(device));
  Stream stream = stream_on(resolved(device));
  if (op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output)) {
    wait_for(end_of(stream));
  }

  Locked locked(state.lock);
  torch::jit::Stack trial;
  for (const IValue& argument : arguments) {
    trial.push_back(mapped(argument, snapshot));
  }
  torch::jit::Stack results = trial;
  {
    OnHost on_host;
    op.callBoxed(results);
  }
  locked.unlock();

  torch::jit::Stack views, written, outputs;
  for (size_t index = 0; index < arguments.size(); index++) {
    const IValue& argument = arguments[index];
    if (is_written(parameters[index]) && argument.isTensor()) {
      argument.toTensor().resize_(trial[index].toTensor().sizes());
      written.push_back(argument);
    }
    views.push_back(mapped(argument, [](const Tensor& tensor) {
      return tensor.is_cpu() ? snapshot(tensor) : host_view(tensor);
    }));
  }
  auto allocate = [](const Tensor& like) {
    return empty_strided(like.sizes(), like.strides(), like.scalar_type(), {}, {}, {});
  };
  for (size_t index = 0; index < returns.size(); index++) {
    bool is_new = !is_written(returns[index]);
    stack->push_back(is_new ? mapped(results[index], allocate) : written.at(index));
    outputs.push_back(is_new ? mapped(stack->back(), host_view) : IValue());
  }
  enqueue(stream, [op, views, outputs]() mutable {
    op.callBoxed(views);
    for (size_t index = 0; index < outputs.size(); index++) {
      TORCH_CHECK(!outputs[index].isList(), op.schema().name(), " is not supported");
      if (outputs[index].isTensor() && outputs[index].toTensor().defined()) {
        outputs[index].toTensor().copy_(views[index].toTensor());
      }
    }
  });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::SetAllocator(LAZY, &device_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy);
  for (const char* name :
       {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
        "resize_", "is_set_to", "set_.source_Tensor", "set_.source_Storage",
        "set_.source_Storage_storage_offset"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<change_metadata>());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<queue_op>());
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard)

}  // namespace

// What tests may ask, through ctypes

extern "C" int64_t lazy_counter(const char* name) {
  Locked locked(state.lock);
  return state.counters[name];
}

extern "C" void lazy_reset_peak(const char* name) {
  Locked locked(state.lock);
  state.counters[std::string("peak ") + name] = state.counters[name];
}

// While the devices are paused, a wait for a stream or an event blocks.
extern "C" void lazy_pause(bool is_paused) {
  Locked locked(state.lock);
  state.is_paused = is_paused;
  state.resumed.notify_all();
}
