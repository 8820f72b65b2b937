cmake_minimum_required(VERSION 3.18)
project(plimsoll LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_kernels NOMINSIZE shard/csrc/module.cpp shard/csrc/thread_pool.cpp)
target_link_libraries(_kernels PRIVATE Threads::Threads)

# The kernels are one source, compiled once for each instruction set.
function(add_instruction_set name)
  add_library(kernels_${name} OBJECT shard/csrc/kernels.cpp)
  target_compile_definitions(kernels_${name} PRIVATE PLIMSOLL_ENTRY=kernels_${name})
  target_compile_options(kernels_${name} PRIVATE -O3 -ffp-contract=fast -Wall -Wextra ${ARGN})
  target_link_libraries(_kernels PRIVATE kernels_${name})
endfunction()

add_instruction_set(portable)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 ${AVX2})
  add_instruction_set(avx512 ${AVX512})
  add_instruction_set(avx512_vnni ${AVX512} -mavx512vnni)
  add_instruction_set(avx512_bf16 ${AVX512} -mavx512vnni -mavx512bf16)
endif()

nanobind_add_module(_exchange NOMINSIZE shard/csrc/collectives.cpp)

install(TARGETS _kernels LIBRARY DESTINATION plimsoll_shard/kernels/cpu)
install(TARGETS _exchange LIBRARY DESTINATION plimsoll_shard/distributed)
