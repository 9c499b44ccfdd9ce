memopt_layer(memopt_support LLVMSupport Threads::Threads)
