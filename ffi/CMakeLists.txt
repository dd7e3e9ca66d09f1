cmake_minimum_required(VERSION 3.18)
project(jaxmem_engine LANGUAGES CXX)

set(JAXMEM_CUDA AUTO CACHE STRING "Build the CUDA side: ON, OFF, or AUTO (if cuda.h is found)")
option(JAXMEM_WERROR "Treat compiler warnings as errors" OFF)

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)

function(ask_python result code)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${code}" OUTPUT_VARIABLE output
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
  set(${result} "${output}" PARENT_SCOPE)
endfunction()

ask_python(JAXLIB_DIR "import jaxlib; print(jaxlib.__path__[0])")
ask_python(JAXLIB_VERSION "import jaxlib.version as v; print(v.__version__)")
if(NOT EXISTS "${JAXLIB_DIR}/include/xla/ffi/api/ffi.h")
  message(FATAL_ERROR "jaxlib's FFI headers were not found. Install jaxlib, then build again.")
endif()

add_library(jaxmem_engine MODULE control.cc copies.cc cpu.cc engine.cc handlers.cc heap.cc
                                 parcels.cc pool.cc registry.cc spill.cc worker.cc)
set_target_properties(jaxmem_engine PROPERTIES CXX_VISIBILITY_PRESET hidden SUFFIX ".so")
target_compile_features(jaxmem_engine PRIVATE cxx_std_17)
target_compile_definitions(jaxmem_engine PRIVATE JAXMEM_JAXLIB_VERSION="${JAXLIB_VERSION}")
target_compile_options(jaxmem_engine PRIVATE -Wall -Wextra -Wshadow -Wconversion
                                             $<$<BOOL:${JAXMEM_WERROR}>:-Werror>)
target_include_directories(jaxmem_engine SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_link_libraries(jaxmem_engine PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# The driver is loaded at run time, so one header is all that the CUDA side needs.
if(JAXMEM_CUDA)
  ask_python(NVIDIA_WHEELS "import importlib.util as u; s = u.find_spec('nvidia'); \
print(*(s.submodule_search_locations if s else ()), sep=';')")
  find_path(CUDA_HEADER_DIR cuda.h
            HINTS ENV CUDA_HOME ENV CUDA_PATH ${NVIDIA_WHEELS}
            PATHS /usr/local/cuda /opt/cuda
            PATH_SUFFIXES include cu13/include cuda_runtime/include)
  if(CUDA_HEADER_DIR)
    message(STATUS "Building the CUDA side with ${CUDA_HEADER_DIR}/cuda.h")
    target_sources(jaxmem_engine PRIVATE cuda_platform.cc)
    target_compile_definitions(jaxmem_engine PRIVATE JAXMEM_CUDA)
    target_include_directories(jaxmem_engine SYSTEM PRIVATE "${CUDA_HEADER_DIR}")
  elseif(JAXMEM_CUDA STREQUAL "AUTO")
    message(STATUS "cuda.h was not found: building the CPU side only")
  else()
    message(FATAL_ERROR "cuda.h was not found. Install nvidia-cuda-runtime, or set CUDA_HOME.")
  endif()
endif()

install(TARGETS jaxmem_engine LIBRARY DESTINATION jaxmem/_transfer)
