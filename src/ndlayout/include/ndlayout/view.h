// A typed view of an argument of a packed function: a plain tensor, or an ndlayout.Array handle.
//
//   void scale(tvm::ffi::AnyView array, double factor) {
//     ndlayout::View<float> x(array);
//     for (int64_t i = 0; i < x.shape(0); ++i) x(i) *= factor;
//   }
//
// C++17. Errors are tvm::ffi::Error, which reach Python as TypeError, ValueError or IndexError.
#ifndef NDLAYOUT_VIEW_H
#define NDLAYOUT_VIEW_H

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/reflection/accessor.h>

#include <array>
#include <complex>
#include <cstdint>
#include <type_traits>
#include <vector>

namespace ndlayout {

// C++17 has no such floats, so these hold their bits.
struct Float16 { uint16_t bits; };
struct BFloat16 { uint16_t bits; };

// Specialise this to view elements as a type of your own.
template <typename T>
constexpr DLDataType dtype_of() {
  constexpr uint8_t bits = 8 * sizeof(T);
  if constexpr (std::is_same_v<T, bool>) return {kDLBool, bits, 1};
  else if constexpr (std::is_same_v<T, BFloat16>) return {kDLBfloat, bits, 1};
  else if constexpr (std::is_same_v<T, Float16> || std::is_floating_point_v<T>) return {kDLFloat, bits, 1};
  else if constexpr (std::is_integral_v<T>) return {std::is_signed_v<T> ? kDLInt : kDLUInt, bits, 1};
  else {
    static_assert(std::is_same_v<T, std::complex<float>> || std::is_same_v<T, std::complex<double>>,
                  "ndlayout::dtype_of does not know this element type");
    return {kDLComplex, bits, 1};
  }
}

// View<const T> takes any array. View<T> refuses a read-only one. A view does not own the memory:
// it is valid while the argument is.
template <typename T>
class View {
 public:
  explicit View(tvm::ffi::AnyView argument) {
    if (auto tensor = argument.try_cast<DLTensor*>()) {
      ReadTensor(**tensor);
    } else if (argument.GetTypeKey() == kHandle) {
      ReadHandle(argument.cast<tvm::ffi::ObjectRef>());
    } else {
      TVM_FFI_THROW(TypeError) << "expected an array, but got " << argument.GetTypeKey();
    }
  }

  int ndim() const { return static_cast<int>(shape_.size()); }
  const std::vector<int64_t>& shape() const { return shape_; }  // logical, whatever the layout
  int64_t shape(int axis) const {
    if (axis < 0 || axis >= ndim())
      TVM_FFI_THROW(IndexError) << "axis " << axis << " of an array with " << ndim() << " axes";
    return shape_[axis];
  }

  // What offsets count from. In a tensor with negative strides, they can be negative.
  T* data() const { return data_; }

  // In elements. The number of indices is checked, but not their range.
  template <typename... Index>
  int64_t offset(Index... indices) const {
    const std::array<int64_t, sizeof...(Index)> index{static_cast<int64_t>(indices)...};
    if (index.size() != shape_.size())
      TVM_FFI_THROW(IndexError) << index.size() << " indices for an array with " << ndim() << " axes";
    int64_t total = base_;
    for (size_t number = 0; number < index.size(); ++number) {
      const Axis& axis = axes_[number];
      int64_t rest = axis.start + axis.step * index[number];
      for (const Digit& digit : axis.blocks) {
        total += rest / digit.weight * digit.stride;
        rest %= digit.weight;
      }
      total += rest * axis.stride;
    }
    return total;
  }

  template <typename... Index>
  T& operator()(Index... indices) const { return data_[offset(indices...)]; }

  // Like operator(), and checks the range too.
  template <typename... Index>
  T& at(Index... indices) const {
    [[maybe_unused]] int axis = 0;
    (CheckRange(static_cast<int64_t>(indices), axis++), ...);
    return (*this)(indices...);
  }

 private:
  static constexpr const char* kHandle = "ndlayout.Array";

  struct Digit { int64_t weight, stride; };
  // Index i is the number start + step * i, written in digits. The last has weight 1.
  struct Axis { int64_t start, step, stride; std::vector<Digit> blocks; };

  void CheckRange(int64_t index, int axis) const {
    if (index < 0 || index >= shape(axis))
      TVM_FFI_THROW(IndexError) << "index " << index << " is out of bounds for axis " << axis
                                << " with size " << shape(axis);
  }

  void ReadMemory(const DLTensor& tensor) {
    const DLDataType wanted = dtype_of<std::remove_const_t<T>>(), given = tensor.dtype;
    if (given.code != wanted.code || given.bits != wanted.bits || given.lanes != 1)
      TVM_FFI_THROW(TypeError) << "expected an array of " << tvm::ffi::DLDataTypeToString(wanted)
                               << ", but got " << tvm::ffi::DLDataTypeToString(given);
    if (tensor.device.device_type != kDLCPU) TVM_FFI_THROW(ValueError) << "the array is not on the CPU";
    data_ = reinterpret_cast<T*>(static_cast<char*>(tensor.data) + tensor.byte_offset);
    if (reinterpret_cast<uintptr_t>(data_) % alignof(T))
      TVM_FFI_THROW(ValueError) << "the array is not aligned to its elements; pass a copy";
  }

  void ReadTensor(const DLTensor& tensor) {
    ReadMemory(tensor);
    shape_.assign(tensor.shape, tensor.shape + tensor.ndim);
    axes_.resize(shape_.size());
    int64_t dense = 1;
    for (int axis = tensor.ndim - 1; axis >= 0; dense *= shape_[axis--])
      axes_[axis] = {0, 1, tensor.strides ? tensor.strides[axis] : dense, {}};
  }

  void ReadHandle(const tvm::ffi::ObjectRef& handle) {
    using Integers = tvm::ffi::Array<int64_t>;
    using Field = tvm::ffi::reflection::FieldGetter;
    static const Field storage(kHandle, "storage"), shape(kHandle, "shape"), base(kHandle, "base"),
        digits(kHandle, "digits"), readonly(kHandle, "readonly");
    if (!std::is_const_v<T> && readonly(handle).template cast<bool>())
      TVM_FFI_THROW(ValueError) << "the array is read-only, but this function writes to it";
    ReadMemory(*storage(handle).template cast<tvm::ffi::Tensor>().GetDLTensorPtr());
    base_ = base(handle).template cast<int64_t>();

    // For each axis: padded, start, step and count, then each digit's weight, stride and position.
    const Integers words = digits(handle).template cast<Integers>();
    int64_t next = 0;
    for (int64_t extent : shape(handle).template cast<Integers>()) {
      Axis axis{words[next + 1], words[next + 2], 0, {}};
      int64_t count = words[next + 3];
      for (next += 4; count > 1; --count, next += 3)
        axis.blocks.push_back({words[next], words[next + 1]});
      axis.stride = words[next + 1];
      next += 3;
      shape_.push_back(extent);
      axes_.push_back(std::move(axis));
    }
  }

  T* data_ = nullptr;
  int64_t base_ = 0;
  std::vector<int64_t> shape_;
  std::vector<Axis> axes_;
};

}  // namespace ndlayout

#endif
