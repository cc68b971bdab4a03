# The runtime and the plugin as users build them, and the programs that test them. native.py drives this.
cmake_minimum_required(VERSION 3.18)
project(grpedge_tests LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(csrc ${PROJECT_SOURCE_DIR}/../../csrc)
add_compile_options(-Werror)
find_package(Threads REQUIRED)
find_path(CUDA_INCLUDE_DIR cuda.h HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include REQUIRED)
include_directories(${csrc} ${csrc}/include)
include_directories(SYSTEM ${CUDA_INCLUDE_DIR})

# Python loads these two, so they have no sanitizer.
add_library(cuda SHARED standin/libcuda.cpp driver_declarations.cpp)
set_target_properties(cuda PROPERTIES SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY driver)
add_library(host_kernels SHARED host_kernels.cpp)
target_compile_definitions(host_kernels PRIVATE GRPEDGE_NMS_THREADS=4)
target_link_libraries(host_kernels PRIVATE Threads::Threads)

add_executable(nms_threads nms_threads.cpp host_kernels.cpp)
target_compile_options(nms_threads PRIVATE -O1 -g1 -fsanitize=thread)
target_link_options(nms_threads PRIVATE -fsanitize=thread)

add_compile_options(-g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=address,undefined)
add_subdirectory(${csrc} runtime)

add_executable(runtime_checks runtime_checks.cpp)
target_link_libraries(runtime_checks PRIVATE grpedge cuda Threads::Threads)
add_executable(fuzz_reader fuzz_reader.cpp)
target_link_libraries(fuzz_reader PRIVATE grpedge_objects)
if(TARGET grpedge_plugin)
  add_executable(plugin_harness plugin_harness.cpp)
  target_include_directories(plugin_harness SYSTEM PRIVATE ${TENSORRT_INCLUDE_DIR})
  target_link_libraries(plugin_harness PRIVATE cuda ${CMAKE_DL_LIBS})
endif()
