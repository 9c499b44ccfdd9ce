add_executable(train_example train.cpp)
target_link_libraries(train_example PRIVATE memopt)
memopt_glue(train_example)
