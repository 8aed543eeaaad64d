find_package(fmt REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(CLI11 REQUIRED)

deepnorm_library(theory FOLDERS theory PRIVATE fmt::fmt)
deepnorm_library(formats FOLDERS formats PUBLIC deepnorm::theory
                 PRIVATE fmt::fmt $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
# The installed commands need no data folder.
set(families_file ${PROJECT_SOURCE_DIR}/data/model_families.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${families_file})
file(READ ${families_file} model_families)
configure_file(formats/model_families.cpp.in model_families.cpp @ONLY)
target_sources(deepnorm_formats PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/model_families.cpp)
if(NOT DEEPNORM_SANITIZE)
  # Every byte of a checkpoint passes through this file's loop.
  set_source_files_properties(formats/moments.cpp PROPERTIES COMPILE_OPTIONS -O3)
endif()
deepnorm_library(audit FOLDERS audit PUBLIC deepnorm::formats PRIVATE fmt::fmt)

deepnorm_library(cli FOLDERS cli PUBLIC deepnorm::audit fmt::fmt PRIVATE CLI11::CLI11)
deepnorm_library(calc FOLDERS cli/calc PUBLIC deepnorm::cli)
add_executable(deepnorm-calc cli/calc/main.cpp)
target_link_libraries(deepnorm-calc PRIVATE deepnorm::calc)
deepnorm_configure(deepnorm-calc)

find_package(Eigen3 REQUIRED NO_MODULE)
find_package(hwy REQUIRED)
find_package(Threads REQUIRED)

if(deepnorm_has_cuda)
  deepnorm_library(cuda SOURCES backend/cuda/cuda.cu backend/cuda/cublas.cpp
                   PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
  set_target_properties(deepnorm_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY None)
  target_compile_definitions(deepnorm_cuda PRIVATE
                             DEEPNORM_CUBLAS_FOLDER="${CUDAToolkit_LIBRARY_DIR}")
  if(DEEPNORM_WERROR)
    target_compile_options(deepnorm_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>)
  endif()
else()
  deepnorm_library(cuda SOURCES backend/cuda/not_built.cpp)
endif()

deepnorm_library(backend HOT FOLDERS backend backend/reference backend/simd
                 PUBLIC deepnorm::formats
                 PRIVATE deepnorm::cuda fmt::fmt hwy::hwy Threads::Threads
                         $<BUILD_INTERFACE:Eigen3::Eigen>)
# Highway compiles simd.cpp once for each instruction set, and nothing else may share its flags.
set_source_files_properties(backend/simd/simd.cpp backend/reference/reference.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
deepnorm_library(model HOT FOLDERS model PUBLIC deepnorm::backend PRIVATE fmt::fmt)
deepnorm_library(experiment FOLDERS experiment PUBLIC deepnorm::model PRIVATE fmt::fmt)
deepnorm_library(report FOLDERS report PUBLIC deepnorm::experiment PRIVATE fmt::fmt)

deepnorm_library(sim FOLDERS cli/sim PUBLIC deepnorm::cli deepnorm::report)
add_executable(deepnorm-sim cli/sim/main.cpp)
target_link_libraries(deepnorm-sim PRIVATE deepnorm::sim)
deepnorm_configure(deepnorm-sim)
