# The emulator, as a library for pytest, and the kernels' own tests. `make test-kernels` runs this.
cmake_minimum_required(VERSION 3.24)
project(fulmen_tests CXX)

set(TORCH_INCLUDE "" CACHE PATH "PyTorch's headers, for c10::Half and c10::BFloat16")
option(KERNEL_TESTS "Build the GoogleTest suite, under sanitizers, instead of the library" OFF)
option(COUNTING "Instrument the library's loads and stores, for `make cuda-costs`" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
get_filename_component(ROOT "${CMAKE_CURRENT_SOURCE_DIR}/.." ABSOLUTE)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fno-math-errno)
if("$ENV{FULMEN_WERROR}" STREQUAL "1")
  add_compile_options(-Werror)
endif()
# The emulator's twin of ptx.cuh comes first.
include_directories("${ROOT}/test/emulator" "${ROOT}")
include_directories(SYSTEM "${TORCH_INCLUDE}")

file(GLOB_RECURSE DEVICE_SOURCES CONFIGURE_DEPENDS "${ROOT}/csrc/cuda/*.cu")
file(GLOB_RECURSE HOST_SOURCES CONFIGURE_DEPENDS "${ROOT}/csrc/cuda/*.cpp" emulator/*.cpp)
set(DEVICE_OPTIONS -xc++ -fno-strict-aliasing)
if(COUNTING)
  list(APPEND DEVICE_SOURCES costs/known_kernels.cu)
  list(APPEND HOST_SOURCES costs/hooks.cpp)
  list(APPEND DEVICE_OPTIONS -fsanitize=thread --param=tsan-instrument-func-entry-exit=0
       -fno-tree-vectorize)
endif()
# nvcc does not reorder accesses by their types, and the kernels rely on that for shared memory.
set_source_files_properties(${DEVICE_SOURCES} PROPERTIES LANGUAGE CXX
                            COMPILE_OPTIONS "${DEVICE_OPTIONS}")
set(EMULATED ${DEVICE_SOURCES} ${HOST_SOURCES} "${ROOT}/csrc/matmul.cpp")

if(NOT KERNEL_TESTS)
  add_library(fulmen_emulator MODULE ${EMULATED})
  target_compile_options(fulmen_emulator PRIVATE -O2)
  set_source_files_properties(emulator/warp_ops.cpp PROPERTIES COMPILE_OPTIONS -O3)
  return()
endif()

include(FetchContent)
FetchContent_Declare(googletest
  URL https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz
  FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

file(GLOB CPU_SOURCES CONFIGURE_DEPENDS "${ROOT}/csrc/cpu/isa_*.cpp" "${ROOT}/csrc/cpu/*/*.cpp")
file(GLOB TESTS CONFIGURE_DEPENDS kernels/*.cpp)
if(NOT CMAKE_CROSSCOMPILING)  # they do not run under qemu-user
  # AddressSanitizer reports what the three checks would. Its calls compile faster than its inline code.
  set(SANITIZERS -fsanitize=address,undefined -fno-sanitize=null,object-size,vptr
      -fno-sanitize-recover=all --param=asan-instrumentation-with-call-threshold=0)
endif()
# Instrumenting an instruction set takes minutes, which is wasted if this machine cannot run it.
if(NOT CMAKE_CROSSCOMPILING AND EXISTS /proc/cpuinfo)
  file(STRINGS /proc/cpuinfo FLAGS REGEX "^flags" LIMIT_COUNT 1)
  if(NOT FLAGS MATCHES "avx512bw")
    list(FILTER CPU_SOURCES EXCLUDE REGEX "isa_avx512.cpp")
    set_property(SOURCE kernels/harness.cpp APPEND PROPERTY COMPILE_DEFINITIONS NO_AVX512)
  endif()
  if(NOT FLAGS MATCHES "avx512_bf16")
    list(FILTER CPU_SOURCES EXCLUDE REGEX "isa_avx512_bf16.cpp")
    set_property(SOURCE kernels/harness.cpp APPEND PROPERTY COMPILE_DEFINITIONS NO_AVX512_BF16)
  endif()
endif()
add_executable(kernel_tests ${TESTS} ${CPU_SOURCES} ${EMULATED})
target_compile_options(kernel_tests PRIVATE -O1 -g1 ${SANITIZERS})
target_link_options(kernel_tests PRIVATE ${SANITIZERS})
target_link_libraries(kernel_tests PRIVATE GTest::gtest_main)

enable_testing()
include(GoogleTest)
gtest_discover_tests(kernel_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
