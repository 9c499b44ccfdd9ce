memopt_layer(memopt_files memopt_support torch)
memopt_glue(memopt_files)
