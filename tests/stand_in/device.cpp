// What Python cannot do for the stand-in: label host memory as a CUDA device's, and let autograd run on it.
#include <ATen/core/Tensor.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <map>

// The size of each allocation that is alive, by its address. It is never destroyed, since tensors outlive statics.
static auto& allocations = *new std::map<uintptr_t, int64_t>;

extern "C" {
// The start and the size of the allocation that holds an address. The size is 0 if there is none.
void allocation_at(uintptr_t address, int64_t* found) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return;
  auto [start, size] = *std::prev(after);
  found[0] = start;
  found[1] = address < start + size ? size : 0;
}

int64_t allocated_bytes = 0, peak_bytes = 0;

void install_guard() {
  static c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> guard;
  c10::impl::device_guard_impl_registry[static_cast<int>(c10::DeviceType::CUDA)].store(&guard);
}
}

// These take the place of torch's own, so that the autograd engine looks for no stream and no driver.
namespace at::accelerator {
bool isAccelerator(c10::DeviceType) { return false; }
std::optional<c10::DeviceType> getAccelerator(bool) { return std::nullopt; }
}

namespace {

// One allocation on the device. The bytes belong to `host`, which can outlive it, as freed memory does on a card.
struct Block {
  c10::Storage host;
  int64_t bytes;
};

void release(void* context) {
  auto* block = static_cast<Block*>(context);
  allocated_bytes -= block->bytes;
  allocations.erase(reinterpret_cast<uintptr_t>(block->host.data()));
  delete block;
}

at::Tensor view(c10::Storage storage, const at::Tensor& like) {
  auto key = storage.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
  auto out = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  out.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  return out;
}

at::Tensor allocate(const at::Tensor& host, bool counted) {
  const c10::Storage& bytes = host.storage();
  auto* block = new Block{bytes, counted ? static_cast<int64_t>(bytes.nbytes() + 511) / 512 * 512 : 0};
  allocated_bytes += block->bytes;
  allocations[reinterpret_cast<uintptr_t>(bytes.data())] = bytes.nbytes();
  peak_bytes = std::max(peak_bytes, allocated_bytes);
  c10::DataPtr pointer(bytes.mutable_data(), block, release, c10::Device(c10::kCUDA, 0));
  return view(c10::Storage(c10::Storage::use_byte_size_t(), bytes.nbytes(), std::move(pointer)), host);
}

at::Tensor on_host(const at::Tensor& tensor) {
  return view(static_cast<Block*>(tensor.storage().data_ptr().get_context())->host, tensor);
}

at::Tensor view_of(const at::Tensor& owner, const at::Tensor& like) { return view(owner.storage(), like); }

// For an operation that has resized its argument.
void rebind(const at::Tensor& tensor, const at::Tensor& host) {
  auto* impl = tensor.unsafeGetTensorImpl();
  if (tensor.storage().data() != host.storage().data()) impl->set_storage_keep_dtype(allocate(host, true).storage());
  impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
}

}  // namespace

TORCH_LIBRARY(stand_in, m) {
  m.def("allocate", allocate);
  m.def("on_host", on_host);
  m.def("view_of", view_of);
  m.def("rebind", rebind);
}
