// A kernel that works on (N, C, H, W) in any layout. native_kernel.py builds and calls it.
#include <ndlayout/view.h>
#include <tvm/ffi/function.h>

void ChannelMeans(tvm::ffi::AnyView source, tvm::ffi::AnyView destination) {
  ndlayout::View<const float> x(source);
  ndlayout::View<float> means(destination);
  for (int64_t c = 0; c < x.shape(1); ++c) {
    double total = 0;
    for (int64_t n = 0; n < x.shape(0); ++n)
      for (int64_t h = 0; h < x.shape(2); ++h)
        for (int64_t w = 0; w < x.shape(3); ++w) total += x(n, c, h, w);
    means.at(c) = total / (x.shape(0) * x.shape(2) * x.shape(3));
  }
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(channel_means, ChannelMeans);
