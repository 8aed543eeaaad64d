find_package(Catch2 REQUIRED)
find_package(fmt REQUIRED)

file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
# Catch2's main takes long to compile, so its ready-made one is used where there is one.
set(catch Catch2::Catch2)
if(TARGET Catch2::Catch2WithMain AND NOT CMAKE_CROSSCOMPILING)
  set(catch Catch2::Catch2WithMain)
  list(FILTER support EXCLUDE REGEX "/main\\.cpp$")
endif()
add_library(test_support STATIC ${support})
deepnorm_configure(test_support)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_support PUBLIC deepnorm::deepnorm fmt::fmt ${catch})
target_compile_definitions(test_support PRIVATE
    DEEPNORM_ROOT="${PROJECT_SOURCE_DIR}" DEEPNORM_BIN="$<TARGET_FILE_DIR:deepnorm-calc>"
    DEEPNORM_EMULATOR="${CMAKE_CROSSCOMPILING_EMULATOR}")
target_compile_options(test_support PUBLIC -O0)
set_source_files_properties(support/main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# One program for each folder. The label `quick` marks what also runs under the sanitizers: all but
# the cases tagged [slow], which are a second ctest test where SLOW is given.
function(deepnorm_tests folder)
  cmake_parse_arguments(PARSE_ARGV 1 arg "SLOW" "" "LINK")
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(test_${folder} ${sources})
  deepnorm_configure(test_${folder})
  target_link_libraries(test_${folder} PRIVATE test_support ${arg_LINK})
  set_target_properties(test_${folder} PROPERTIES
      UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  add_test(NAME ${folder} COMMAND test_${folder} "~[slow]")
  set_tests_properties(${folder} PROPERTIES LABELS quick)
  if(arg_SLOW)
    add_test(NAME ${folder}-slow COMMAND test_${folder} "[slow]")
  endif()
endfunction()

deepnorm_tests(theory)
deepnorm_tests(formats)
deepnorm_tests(audit SLOW)
deepnorm_tests(cli SLOW)
add_dependencies(test_cli deepnorm-calc deepnorm-sim)
deepnorm_tests(commands)
add_dependencies(test_commands deepnorm-calc deepnorm-sim)
deepnorm_tests(backend)
deepnorm_tests(model)
deepnorm_tests(experiment SLOW)
deepnorm_tests(report)

# The CUDA source, compiled as plain C++ against a stand-in for the runtime and for cuBLAS. The
# test's own copy of the back end is linked first, and so replaces the library's.
add_library(standin_cublas SHARED cuda/standin/cublas.cpp)
deepnorm_configure(standin_cublas HOT)
set_target_properties(standin_cublas PROPERTIES OUTPUT_NAME cublas SOVERSION 0)
add_library(standin_cuda OBJECT cuda/standin/runtime.cpp cuda/standin/kernels.cpp
                                ${PROJECT_SOURCE_DIR}/src/backend/cuda/cublas.cpp)
deepnorm_configure(standin_cuda HOT)
target_include_directories(standin_cuda PUBLIC cuda/standin PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(standin_cuda PRIVATE DEEPNORM_SANITIZE=$<BOOL:${DEEPNORM_SANITIZE}>
                           DEEPNORM_CUBLAS_FOLDER="$<TARGET_FILE_DIR:standin_cublas>")
deepnorm_tests(cuda LINK standin_cuda ${CMAKE_DL_LIBS})
add_dependencies(test_cuda standin_cublas)

foreach(script layers schemas docs)
  add_test(NAME ${script} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/scripts/run ${script}
                                  $<TARGET_FILE_DIR:deepnorm-sim>)
  set_tests_properties(${script} PROPERTIES LABELS scripts)
endforeach()
if(DEEPNORM_PYTHON AND NOT DEEPNORM_SANITIZE)
  add_test(NAME python COMMAND ${Python_EXECUTABLE} -m pytest -q
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  # It is the longest, so it starts first. glibc would hand torch's memory back after every step.
  set_tests_properties(python PROPERTIES COST 100 ENVIRONMENT
      "MALLOC_TRIM_THRESHOLD_=4000000000;MALLOC_MMAP_THRESHOLD_=4000000000")
  set_tests_properties(python PROPERTIES LABELS scripts ENVIRONMENT_MODIFICATION
      "PYTHONPATH=set:${PROJECT_BINARY_DIR}/python;PATH=path_list_prepend:${PROJECT_BINARY_DIR}/bin")
endif()
add_test(NAME cuda-on-a-gpu
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/cuda/on_a_gpu $<TARGET_FILE:deepnorm-sim>)
set_tests_properties(cuda-on-a-gpu PROPERTIES SKIP_RETURN_CODE 77 LABELS scripts)

# What each release offered: its commands' answers, and the C++ names that its manual shows.
add_test(NAME release-commands
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/release/check.py $<TARGET_FILE_DIR:deepnorm-sim>)
set_tests_properties(release-commands PROPERTIES
                     LABELS scripts ENVIRONMENT PYTHONDONTWRITEBYTECODE=1)
add_executable(test_release release/headers.cpp)
deepnorm_configure(test_release)
target_link_libraries(test_release PRIVATE deepnorm::deepnorm)
set_target_properties(test_release PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_test(NAME release-headers COMMAND test_release)
set_tests_properties(release-headers PROPERTIES LABELS quick)

add_executable(deepnorm-bench bench/main.cpp bench/kernels.cpp bench/process.cpp bench/workloads.cpp)
deepnorm_configure(deepnorm-bench)
target_include_directories(deepnorm-bench PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(deepnorm-bench PRIVATE deepnorm::cli deepnorm::simulator fmt::fmt)
add_dependencies(deepnorm-bench deepnorm-sim)
set_target_properties(deepnorm-bench PROPERTIES EXCLUDE_FROM_ALL ${DEEPNORM_SANITIZE})
set_target_properties(deepnorm-bench PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON
                                                INSTALL_RPATH "${bundled_rpath}")
install(TARGETS deepnorm-bench COMPONENT bundled EXCLUDE_FROM_ALL)
