memopt_layer(memopt_ir memopt_support)
# GCC warns falsely inside LLVM 14's formatv.
target_compile_options(memopt_ir PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
