#include "runtime/device/AllocatorHook.h"

#include "runtime/device/Segment.h"

#include <c10/core/CPUAllocator.h>

#include <cassert>

namespace memopt::runtime {
namespace {

thread_local AllocationScope *currentScope = nullptr;

class CpuHook final : public c10::Allocator {
public:
  static inline c10::Allocator *stock = nullptr;

  c10::DataPtr allocate(size_t size) override {
    AllocationScope *scope = AllocationScope::serving(c10::kCPU, size);
    return scope ? scope->allocateData(size) : stock->allocate(size);
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return [](void *address) {
      if (!AllocationScope::releaseIfOwned(address))
        stock->raw_deallocate(address);
    };
  }

  void copy_data(void *to, const void *from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

} // namespace

AllocationScope::AllocationScope(c10::Device device) : device(device) {
  assert(!currentScope);
  currentScope = this;
}

AllocationScope::~AllocationScope() { currentScope = nullptr; }

AllocationScope *AllocationScope::serving(c10::DeviceType type, size_t size) {
  return currentScope && size > 0 && currentScope->device.type() == type ? currentScope : nullptr;
}

bool AllocationScope::releaseIfOwned(void *address) {
  return (currentScope && currentScope->release(address)) || Segment::give(address);
}

c10::DataPtr AllocationScope::allocateData(size_t size) {
  void *address = allocate({static_cast<int64_t>(size)});
  return {address, address, [](void *freed) { releaseIfOwned(freed); }, device};
}

void hookCpuAllocator() {
  // Never destroyed: tensors keep a pointer to their allocator until the process ends.
  [[maybe_unused]] static const CpuHook *const hook = [] {
    auto *made = new CpuHook;
    CpuHook::stock = c10::GetCPUAllocator();
    c10::SetCPUAllocator(made, UINT8_MAX);
    return made;
  }();
}

Bytes FirstFit::take(Bytes size) {
  Bytes offset;
  for (const auto &[start, end] : taken) {
    if (offset + size <= start)
      break;
    offset = end;
  }
  taken.emplace(offset, offset + aligned(size));
  highest = std::max(highest, offset + aligned(size));
  return offset;
}

} // namespace memopt::runtime
