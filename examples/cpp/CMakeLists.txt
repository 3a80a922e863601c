# python -m gemmc.export --dense 256,512 --out-dtype f32 --name linear -o kernels
# cmake -S examples/cpp -B example -DCMAKE_PREFIX_PATH=PREFIX -DKERNELS=$PWD/kernels
# cmake --build example && example/linear
cmake_minimum_required(VERSION 3.22)
project(linear CXX)

set(KERNELS ${PROJECT_SOURCE_DIR}/kernels CACHE PATH "The folder that holds linear.h")
find_package(gemmc REQUIRED)

add_executable(linear linear.cpp)
target_compile_features(linear PRIVATE cxx_std_17)
target_include_directories(linear PRIVATE ${KERNELS})
target_link_libraries(linear PRIVATE gemmc::runtime)

# CUDA only allocates the example's memory. Without it, the kernels run on the emulator.
find_package(CUDAToolkit QUIET)
if(TARGET CUDA::cudart_static)
  target_compile_definitions(linear PRIVATE WITH_CUDA)
  target_link_libraries(linear PRIVATE CUDA::cudart_static)
endif()
