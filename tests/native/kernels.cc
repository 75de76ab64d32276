// Native functions for test_ffi.py.
#include <ndlayout/view.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/function.h>

#include <thread>

using namespace tvm::ffi;

static Any kept;

static auto first_stride_ = +[](TensorView x) { return x.strides()[0]; };
TVM_FFI_DLL_EXPORT_TYPED_FUNC(first_stride, first_stride_);

static auto length_ = +[](Array<int64_t> numbers) { return int64_t(numbers.size()); };
TVM_FFI_DLL_EXPORT_TYPED_FUNC(length, length_);

static auto look_up_ = +[](Map<Any, Any> map, Any key) { return map.at(key); };
TVM_FFI_DLL_EXPORT_TYPED_FUNC(look_up, look_up_);

static auto swap_kept_ = +[](Any value) { return std::exchange(kept, value); };
TVM_FFI_DLL_EXPORT_TYPED_FUNC(swap_kept, swap_kept_);

static auto call_ = +[](Function function, Any value) { return function(value); };
TVM_FFI_DLL_EXPORT_TYPED_FUNC(call, call_);

static auto read_ = +[](AnyView x, int i, int j) {
  return ndlayout::View<const int32_t>(x).at(i, j);
};
TVM_FFI_DLL_EXPORT_TYPED_FUNC(read, read_);

static auto write_ = +[](AnyView x, int i, int j, int value) {
  ndlayout::View<int32_t>{x}.at(i, j) = value;
};
TVM_FFI_DLL_EXPORT_TYPED_FUNC(write, write_);

static auto unblocked_ = +[](AnyView x) {
  return Function::GetGlobalRequired("ndlayout.convert")(x, "F", "float32");
};
TVM_FFI_DLL_EXPORT_TYPED_FUNC(unblocked, unblocked_);

static auto swallow_ = +[](Function function, Any value) -> String {
  try {
    function(value);
  } catch (const Error& error) {
    return error.kind();
  }
  return "";
};
TVM_FFI_DLL_EXPORT_TYPED_FUNC(swallow, swallow_);

static auto call_on_a_thread_ = +[](Function function, Any value) {
  std::exception_ptr failure;
  std::thread([&] {
    try {
      function(value);
    } catch (...) {
      failure = std::current_exception();
    }
  }).join();
  if (failure) std::rethrow_exception(failure);
};
TVM_FFI_DLL_EXPORT_TYPED_FUNC(call_on_a_thread, call_on_a_thread_);
