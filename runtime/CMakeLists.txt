add_subdirectory(optimizer)
