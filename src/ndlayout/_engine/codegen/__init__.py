"""From a kernel's description to LLVM IR."""
