memopt_layer(memopt_files memopt_checkpoint torch)
memopt_glue(memopt_files)
